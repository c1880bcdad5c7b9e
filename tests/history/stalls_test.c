/* Jobs that hang, until a scheduler kills them. */
#include <signal.h>
#include <stdio.h>

#include "tests/history/history.h"
#include "tests/support/process.h"

static void stalls_open(void)
{
    history_open();
    CHECK(!setenv("FERRY_WAIT_WARNING", "1", 1)); /* so that daemons look at a wait sooner */
}

TestSuite(stalls, .init = stalls_open, .timeout = TEST_SECONDS);

/* Whether that many history files hold the text. */
static bool files_say(const char *text, int count)
{
    char line[PATH_MAX + 128];
    snprintf(line, sizeof line, "grep -laF '%s' %s/*.history | wc -l", text, history_folder().text);
    struct command command = command_run((const char *const[]){"sh", "-c", line, NULL});
    bool has = strtol(command.out, NULL, 10) == count;
    command_free(&command);
    return has;
}

/* The daemons are stopped first, so that they learn of no rank's death. */
static void all_kill(struct job *job, int nodes, int ranks)
{
    pid_t daemons[2];
    for (int node = 0; node < nodes; node++) {
        node_enter(node);
        daemon_stop(daemons[node] = ferryctl_daemon_pid());
    }
    for (int rank = 0; rank < ranks; rank++)
        job_kill(job, rank);
    for (int node = 0; node < nodes; node++)
        CHECK(!kill(daemons[node], SIGKILL));
}

static void hanging_run(struct rank *rank)
{
    ncclComm_t comm = comm_open(rank, NULL);
    float value = 0;
    all_reduce_repeat(comm, 4);
    if (rank->index != 2)
        ncclAllReduce(&value, &value, 1, ncclFloat, ncclSum, comm, NULL);
    job_await(rank->job, EVENT_PROCEED, 1);
}

static void straggler_check(const json_t *list, struct job *job)
{
    CHECK_TEXT(list, "0/diagnosis/verdict", "straggler");
    CHECK_CONTAINS(json_string_value(json_at(list, "0/diagnosis/sentence")), "has not entered AllReduce #5");
    CHECK_NUMBER(list, "0/diagnosis/rank", 2);
    CHECK_NUMBER(list, "0/diagnosis/pid", job_pid(job, 2));
    CHECK_EQ(json_array_size(json_at(list, "0/comms/0/ranks/2/operations")), 4);
    CHECK(json_is_null(json_at(list, "0/comms/0/ranks/3/operations/4/ended")));
    CHECK_TEXT(list, "0/comms/0/ranks/3/waiting", "AllReduce");
}

Test(stalls, one_is_named_after_ranks_and_daemons_were_killed_together)
{
    struct job *job = job_start(&(struct job_options){.ranks = 4, .body = hanging_run, .nodes = 2});
    CHECK_EVENTUALLY(files_say("has not entered AllReduce #5", 2), SOON);
    all_kill(job, 2, 4);
    json_t *list = history_await(1, 4);
    CHECK_TEXT(list, "0/ending", "killed");
    CHECK_TEXT(list, "0/comms/0/ranks/0/state", "killed");
    CHECK(json_is_null(json_at(list, "0/first_failure")));
    straggler_check(list, job);

    struct command command = ferryctl("trace");
    CHECK_CONTAINS(command.out, "\"state\": \"unfinished\"");
    command_free(&command);
    json_decref(list);
    job_free(job);
}

Test(stalls, one_stays_the_diagnosis_when_a_waiting_rank_is_killed_first)
{
    struct job *job = job_start(&(struct job_options){.ranks = 4, .body = hanging_run, .nodes = 1});
    CHECK_EVENTUALLY(files_say("has not entered AllReduce #5", 1), SOON);
    for (int rank = 0; rank < 4; rank++) {
        job_kill(job, rank);
        CHECK_EVENTUALLY(files_say("died", 1), SOON);
    }
    json_t *list = history_await(1, 4);
    CHECK_TEXT(list, "0/ending", "failed");
    CHECK_NUMBER(list, "0/first_failure/rank", 0);
    straggler_check(list, job);
    json_decref(list);
    job_free(job);
}

static void resuming_run(struct rank *rank)
{
    ncclComm_t comm = comm_open(rank, NULL);
    if (rank->index == 1)
        job_await(rank->job, EVENT_READY, 1);
    all_reduce_repeat(comm, 1);
    job_await(rank->job, EVENT_PROCEED, 1);
}

Test(stalls, one_that_has_ended_is_not_blamed)
{
    struct job *job = job_start(&(struct job_options){.ranks = 2, .body = resuming_run, .nodes = 1});
    CHECK_EVENTUALLY(files_say("has not entered", 1), SOON);
    job_post(job, EVENT_READY);
    CHECK_EVENTUALLY(files_say("has not entered", 0), SOON);
    all_kill(job, 1, 2);
    json_t *list = history_await(1, 2);
    CHECK_TEXT(list, "0/ending", "killed");
    CHECK(json_is_null(json_at(list, "0/diagnosis")));
    json_decref(list);
    job_free(job);
}

static void absent_run(struct rank *rank)
{
    ncclUniqueId id = context_share_id(rank);
    ncclComm_t comm;
    if (rank->index != 1)
        ncclCommInitRank(&comm, rank->count, id, rank->index);
    job_await(rank->job, EVENT_PROCEED, 1);
}

Test(stalls, an_init_names_the_rank_that_never_joined)
{
    struct job *job = job_start(&(struct job_options){.ranks = 3, .body = absent_run, .nodes = 1});
    CHECK_EVENTUALLY(files_say("rank 1 has not joined", 1), SOON);
    all_kill(job, 1, 3);
    json_t *list = history_await(1, 2);
    CHECK_TEXT(list, "0/diagnosis/verdict", "forming");
    CHECK_NUMBER(list, "0/diagnosis/rank", 1);
    CHECK_NUMBER(list, "0/nranks", 3);
    json_decref(list);
    job_free(job);
}

/* Rank 0 waits for rank 1, which waits in another communicator for rank 2. */
static void chaining_run(struct rank *rank)
{
    ncclComm_t world = comm_open(rank, NULL), pair;
    CHECK_NCCL(ncclCommSplit(world, rank->index ? 0 : NCCL_SPLIT_NOCOLOR, 0, &pair, NULL));
    if (rank->index == 0)
        CHECK_NCCL(ncclRecv(&(char){0}, 1, ncclChar, 1, world, NULL));
    if (rank->index == 1) {
        job_await(rank->job, EVENT_READY, 1);
        all_reduce_repeat(pair, 1);
    }
    job_await(rank->job, EVENT_PROCEED, 1);
}

Test(stalls, the_one_at_the_end_of_a_chain_is_named_though_it_is_the_later)
{
    struct job *job = job_start(&(struct job_options){.ranks = 3, .body = chaining_run, .nodes = 1});
    char expected[128];
    CHECK_EVENTUALLY(files_say("straggler", 1), SOON);
    job_post(job, EVENT_READY);
    CHECK_EVENTUALLY(files_say("has not entered AllReduce #1", 1), SOON);
    all_kill(job, 1, 3);
    json_t *list = history_await(1, 3);
    CHECK_NUMBER(list, "0/diagnosis/pid", job_pid(job, 2));
    snprintf(expected, sizeof expected, "in %s, rank 1 on node node0, pid %d, has not entered",
             json_string_value(json_at(list, "0/comms/1/comm")), job_pid(job, 2));
    struct command command = ferryctl("history");
    CHECK_CONTAINS(command.out, expected);
    command_free(&command);
    json_decref(list);
    job_free(job);
}
