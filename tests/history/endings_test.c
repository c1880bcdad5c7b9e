/* What `ferryctl history` says of real jobs that end in different ways. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>

#include "tests/history/history.h"
#include "tests/support/process.h"

TestSuite(endings, .init = history_open, .timeout = TEST_SECONDS);

static void splitting_run(struct rank *rank)
{
    ncclComm_t world = comm_open(rank, HOSTILE_NAME), half;
    char bytes[5] = {0};
    all_reduce_repeat(world, 20);
    CHECK_NCCL(ncclCommSplit(world, rank->index % 2, 0, &half, NULL));
    CHECK_NCCL(rank->index < 2 ? ncclSend(bytes, 5, ncclChar, 1, half, NULL)
                               : ncclRecv(bytes, 5, ncclChar, 0, half, NULL));
    rank_barrier(rank);
    CHECK_NCCL(ncclCommDestroy(half));
    CHECK_NCCL(ncclCommDestroy(world));
}

Test(endings, a_job_on_two_nodes_is_listed_once_with_its_communicators_and_operations)
{
    CHECK(!setenv("SLURM_JOB_ID", "4711", 1) && !setenv("SLURM_STEP_ID", "2", 1));
    CHECK(!setenv("KUBERNETES_SERVICE_HOST", "any", 1) && !setenv("HOSTNAME", "trainer-0", 1));
    struct job *job = job_start(&(struct job_options){.ranks = 4, .body = splitting_run, .nodes = 2});
    job_wait(job);
    json_t *list = history_await(1, 4);
    CHECK_TEXT(list, "0/ending", "completed");
    CHECK_TEXT(list, "0/scheduler_job", "4711.2");
    CHECK_TEXT(list, "0/pod", "trainer-0");
    CHECK_TEXT(list, "0/program", program_invocation_short_name);
    CHECK_NUMBER(list, "0/uid", geteuid());
    CHECK_NUMBER(list, "0/nranks", 4);
    CHECK(json_is_null(json_at(list, "0/diagnosis")) && json_is_null(json_at(list, "0/first_failure")));
    CHECK(strcmp(json_string_value(json_at(list, "0/started")), json_string_value(json_at(list, "0/ended"))) <
          0);
    CHECK_EQ(json_array_size(json_at(list, "0/comms")), 3);
    CHECK_TEXT(list, "0/comms/0/name", HOSTILE_IN_JSON);
    const json_t *last = json_at(list, "0/comms/0/ranks/3");
    CHECK_TEXT(last, "host", "node1");
    CHECK_TEXT(last, "state", "destroyed");
    CHECK_NUMBER(last, "pid", job_pid(job, 3));
    CHECK_TEXT(last, "operations/15/operation", "AllReduce");
    CHECK_NUMBER(last, "operations/15/number", 20);
    CHECK_NUMBER(last, "operations/15/bytes", 4LL * VALUES);
    CHECK_TEXT(list, "0/comms/2/ranks/1/operations/0/operation", "Recv");
    CHECK_NUMBER(list, "0/comms/2/ranks/1/operations/0/peer", 0);

    const char *names[] = {"4711", "4711.2", "trainer-0", json_string_value(json_at(list, "0/comms/1/comm"))};
    for (size_t at = 0; at < sizeof names / sizeof *names; at++) {
        struct command command = ferryctl("history", names[at]);
        CHECK_CONTAINS(command.out, "4 ranks  a\"}],\\x0a\\x1b[2J<b>\xef\xbf\xbd\n");
        CHECK_CONTAINS(command.out, "AllReduce #19 of 256 B, AllReduce #20 of 256 B\n");
        CHECK_CONTAINS(command.out, "Send with rank 1 of 5 B\n");
        command_free(&command);
    }
    struct command command = ferryctl("history", "471", "--json");
    CHECK_EQ(command.status, 1);
    CHECK_CONTAINS(command.err, "the history has no job `471`");
    command_free(&command);
    json_decref(list);
    job_free(job);
}

static void exiting_run(struct rank *rank)
{
    all_reduce_repeat(comm_open(rank, NULL), 1);
    rank_barrier(rank);
}

Test(endings, ranks_that_exit_with_0_and_destroy_nothing_have_completed)
{
    job_run(2, exiting_run, NULL);
    json_t *list = history_await(1, 2);
    CHECK_TEXT(list, "0/ending", "completed");
    CHECK_TEXT(list, "0/comms/0/ranks/1/state", "exited");
    json_decref(list);
}

/* Rank 0 learns of the death from the first communicator, and takes the second down. */
static void dying_run(struct rank *rank)
{
    float values[VALUES] = {0};
    ncclComm_t world = comm_open(rank, NULL), pair;
    CHECK_NCCL(ncclCommSplit(world, rank->index / 2, 0, &pair, NULL));
    all_reduce_repeat(world, 3);
    rank_barrier(rank);
    if (rank->index == 3)
        job_kill(rank->job, 3);
    CHECK(ncclAllReduce(values, values, VALUES, ncclFloat, ncclSum, world, NULL) != ncclSuccess);
    if (rank->index == 0)
        job_kill(rank->job, 0);
    CHECK_NCCL(ncclCommAbort(pair));
    CHECK_NCCL(ncclCommAbort(world));
}

Test(endings, the_first_rank_that_failed_is_named_and_not_those_that_followed)
{
    struct job *job = job_start(&(struct job_options){.ranks = 4, .body = dying_run, .nodes = 2});
    job_wait(job);
    json_t *list = history_await(1, 4);
    CHECK_TEXT(list, "0/ending", "failed");
    CHECK_NUMBER(list, "0/first_failure/pid", job_pid(job, 3));
    CHECK_TEXT(list, "0/first_failure/host", "node1");
    CHECK_CONTAINS(json_string_value(json_at(list, "0/diagnosis/sentence")), "died");
    CHECK_TEXT(list, "0/comms/0/ranks/3/state", "died");
    CHECK_TEXT(list, "0/comms/0/ranks/1/state", "aborted");
    json_decref(list);
    job_free(job);
}

/* Rank 2 takes six times as long for a step, for 7 s. With an argument, rank 0 then dies. */
static void dawdling_run(struct rank *rank)
{
    ncclComm_t world = comm_open(rank, NULL), pair;
    CHECK_NCCL(ncclCommSplit(world, rank->index / 2, 0, &pair, NULL));
    for (int step = 0; step < 24; step++) {
        clock_sleep(rank->index == 2 ? 0.3 : 0.05);
        all_reduce_repeat(pair, 1);
        all_reduce_repeat(world, 1);
    }
    rank_barrier(rank);
    if (rank->argument && rank->index == 0)
        job_kill(rank->job, 0);
    ncclCommDestroy(pair);
    ncclCommDestroy(world);
}

static void slow_rank_check(bool dies)
{
    char expected[128];
    struct job *job = job_start(
        &(struct job_options){.ranks = 4, .body = dawdling_run, .argument = dies ? "" : NULL, .nodes = 2});
    job_wait(job);
    json_t *list = history_await(1, 4);
    CHECK_TEXT(list, "0/diagnosis/verdict", (dies ? "failed" : "slow"));
    CHECK_TEXT(list, "0/slow/verdict", "slow");
    CHECK_NUMBER(list, "0/slow/pid", job_pid(job, 2));
    CHECK(json_real_value(json_at(list, "0/slow/share")) > 0.2);
    snprintf(expected, sizeof expected,
             "%srank 2 on node node1, pid %d, is slow: ", dies ? "\nBefore that: " : "completed  ",
             job_pid(job, 2));
    struct command command = ferryctl("history", json_string_value(json_at(list, "0/job")));
    CHECK_CONTAINS(command.out, expected);
    command_free(&command);
    json_decref(list);
    job_free(job);
}

Test(endings, a_slow_rank_is_the_diagnosis_of_a_job_that_completed)
{
    slow_rank_check(false);
}

Test(endings, a_slow_rank_is_named_beside_a_failure)
{
    slow_rank_check(true);
}

static void mismatching_run(struct rank *rank)
{
    float values[VALUES] = {0};
    ncclComm_t comm = comm_open(rank, NULL);
    CHECK(ncclAllReduce(values, values, 7 + (size_t)rank->index, ncclFloat, ncclSum, comm, NULL) !=
          ncclSuccess);
    rank_barrier(rank);
    CHECK_NCCL(ncclCommAbort(comm));
}

static void aborting_run(struct rank *rank)
{
    ncclComm_t comm = comm_open(rank, NULL);
    if (rank->index == 0)
        job_await(rank->job, EVENT_PROCEED, 1);
    CHECK_NCCL(ncclCommAbort(comm));
    job_post(rank->job, EVENT_PROCEED);
}

static void misjoining_run(struct rank *rank)
{
    ncclComm_t comm;
    CHECK_EQ(ncclCommInitRank(&comm, 2 + rank->index, context_share_id(rank), rank->index), ncclInvalidUsage);
}

Test(endings, a_mismatch_an_abort_and_a_failed_init_each_give_their_cause)
{
    job_run(2, mismatching_run, NULL);
    job_run(2, aborting_run, NULL);
    job_run(2, misjoining_run, NULL);
    json_t *list = history_await(3, 1);
    CHECK_TEXT(list, "0/ending", "failed");
    CHECK_CONTAINS(json_string_value(json_at(list, "0/diagnosis/sentence")), "called AllReduce");
    CHECK_TEXT(list, "1/ending", "aborted");
    CHECK_NUMBER(list, "1/first_failure/rank", 1);
    CHECK_TEXT(list, "2/ending", "failed");
    CHECK_CONTAINS(json_string_value(json_at(list, "2/diagnosis/sentence")), "nranks");
    json_decref(list);
}

static bool job_has_completed(size_t comms)
{
    json_t *list = history_await(1, 1);
    bool has = strcmp(json_string_value(json_at(list, "0/ending")), "completed") == 0 &&
               json_array_size(json_at(list, "0/comms")) == comms;
    json_decref(list);
    return has;
}

Test(endings, a_running_job_is_not_listed_and_a_restart_of_its_daemon_does_not_split_it)
{
    struct job *job = job_start(&(struct job_options){.ranks = 2, .body = job_pausing});
    job_await(job, EVENT_READY, 2);
    CHECK_EVENTUALLY(history_files(NULL) == 1, SOON);
    struct command command = ferryctl("history");
    CHECK_CONTAINS(command.out, "No jobs have ended.");
    command_free(&command);

    CHECK(!kill(ferryctl_daemon_pid(), SIGKILL));
    CHECK_EVENTUALLY(history_files(NULL) == 2, SOON);
    job_post(job, EVENT_PROCEED);
    job_finish(job);
    CHECK_EVENTUALLY(job_has_completed(1), SOON);
}

static void unseen_leaving_run(struct rank *rank)
{
    job_pausing(rank);
    job_completing(rank);
}

/* The first communicator is destroyed before the next daemon has started. */
Test(endings, a_process_that_went_on_under_a_later_daemon_was_not_killed)
{
    struct job *job = job_start(&(struct job_options){.ranks = 1, .body = unseen_leaving_run});
    job_await(job, EVENT_READY, 1);
    CHECK_EVENTUALLY(history_files(NULL) == 1, SOON);
    job_stop(job, 0);
    pid_t daemon = ferryctl_daemon_pid();
    CHECK(!kill(daemon, SIGKILL));
    CHECK_EVENTUALLY(!process_alive(daemon), SOON);
    job_post(job, EVENT_PROCEED);
    job_continue(job, 0);
    job_finish(job);
    CHECK_EVENTUALLY(job_has_completed(2), SOON);
}

static void looping_run(struct rank *rank)
{
    for (int round = 0; round < 30; round++)
        job_completing(rank);
}

Test(endings, communicators_that_follow_each_other_in_a_process_are_one_job)
{
    job_run(2, looping_run, NULL);
    CHECK_EVENTUALLY(job_has_completed(30), SOON);
}
