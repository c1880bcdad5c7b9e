/* What becomes of an id when the process that made it ends. */
#include "tests/joining/joining.h"

#include <sys/wait.h>

TestSuite(creator, .init = host_choose, .timeout = TEST_SECONDS);

static void creator_check_named(struct rank *rank, int creator)
{
    char name[64];
    snprintf(name, sizeof name, "made the unique id (host node%d, pid %d)", job_node(rank->job, creator),
             job_pid(rank->job, creator));
    CHECK_CONTAINS(ncclGetLastError(NULL), name);
}

/* Ranks 1 and 2 join before the death, and ranks 3 and 4 after it. One of each is on the creator's node. */
static void die(struct rank *rank)
{
    ncclUniqueId id = id_from(rank, 0);
    ncclComm_t comm;
    if (rank->index == 0) {
        CHECK_EVENTUALLY(ranks_joining() == 2, SOON);
        job_kill(rank->job, 0);
    }
    if (rank->index > 2)
        job_await(rank->job, 0, 2);
    CHECK_REFUSED(ncclCommInitRank(&comm, 5, id, rank->index), ncclRemoteError, "died before all ranks had");
    creator_check_named(rank, 0);
    job_post(rank->job, 0);
    job_await(rank->job, 0, 4);
}

Test(creator, that_is_killed_fails_early_and_late_ranks_on_every_node)
{
    job_finish(
        job_start(&(struct job_options){.ranks = 5, .body = die, .node_of = (const int[]){0, 0, 1, 0, 2}}));
}

/* Ends with a status in a child, since a rank must return. */
static ncclUniqueId id_from_child(int status)
{
    ncclUniqueId id;
    int ends[2];
    CHECK(!pipe(ends));
    pid_t child = fork();
    if (child == 0) {
        CHECK_NCCL(ncclGetUniqueId(&id));
        CHECK_EQ(write(ends[1], &id, sizeof id), sizeof id);
        exit(status);
    }
    CHECK_EQ(read(ends[0], &id, sizeof id), sizeof id);
    CHECK_EQ(waitpid(child, NULL, 0), child);
    close(ends[0]);
    close(ends[1]);
    return id;
}

static ncclUniqueId id_left_behind(struct rank *rank, int status)
{
    ncclUniqueId id = rank->index ? (ncclUniqueId){0} : id_from_child(status);
    rank_broadcast(rank, 0, &id, sizeof id);
    return id;
}

static void launch(struct rank *rank)
{
    ncclComm_t comm;
    CHECK_NCCL(ncclCommInitRank(&comm, 2, id_left_behind(rank, 0), rank->index));
    comm_finish(comm);
    CHECK_REFUSED(ncclCommInitRank(&comm, 3, id_left_behind(rank, 1), rank->index), ncclRemoteError,
                  "made the unique id");
    CHECK_CONTAINS(ncclGetLastError(NULL), "died");
    rank_barrier(rank);
}

Test(creator, that_exits_leaves_a_usable_id_only_with_status_0)
{
    job_run_on(2, 2, launch, NULL);
}

static void desert(struct rank *rank)
{
    ncclComm_t comm;
    setenv("FERRY_CONNECT_TIMEOUT", "2", 1);
    CHECK_REFUSED(ncclCommInitRank(&comm, 3, id_left_behind(rank, 0), rank->index), ncclRemoteError,
                  "has ended, and no rank has joined for 2 s");
    rank_barrier(rank);
}

Test(creator, that_has_exited_limits_the_wait_for_a_missing_rank)
{
    job_run_on(2, 2, desert, NULL);
}

/* The root's daemon is stopped for longer than the timeout while it waits for rank 1. */
static void suspend(struct rank *rank)
{
    ncclComm_t comm;
    setenv("FERRY_CONNECT_TIMEOUT", "3", 1);
    ncclUniqueId id = id_left_behind(rank, 0);
    if (rank->index == 1) {
        CHECK_EVENTUALLY(ranks_joining() == 1, SOON);
        pid_t daemon = ferryctl_daemon_pid();
        daemon_stop(daemon);
        sleep(4);
        CHECK(!kill(daemon, SIGCONT));
        usleep(100000);
    }
    CHECK_NCCL(ncclCommInitRank(&comm, 2, id, rank->index));
    comm_finish(comm);
}

Test(creator, that_has_exited_does_not_count_time_spent_suspended)
{
    job_run_on(1, 2, suspend, NULL);
}

/* Rank 0 stands for a launcher's node, whose daemon has no client and would be idle after 10 s. */
static void start_slowly(struct rank *rank)
{
    ncclComm_t comm;
    ncclUniqueId id = id_left_behind(rank, 0);
    if (rank->index == 1) {
        sleep(11);
        CHECK_NCCL(ncclCommInitRank(&comm, 1, id, 0));
        CHECK_NCCL(ncclCommDestroy(comm));
    }
    rank_barrier(rank);
}

Test(creator, that_has_exited_keeps_an_idle_daemon_for_slow_ranks)
{
    job_run_on(2, 2, start_slowly, NULL);
}

/* Rank 2 finds no daemon on the creator's node, and rank 1 then starts one that never saw the creator. */
static void die_with_daemon(struct rank *rank)
{
    ncclComm_t comm;
    setenv("FERRY_CONNECT_TIMEOUT", "0.5", 1);
    ncclUniqueId id = id_from(rank, 0);
    if (rank->index == 0)
        job_await(rank->job, 1, 1);
    if (rank->index == 1) {
        pid_t daemon = ferryctl_daemon_pid();
        job_kill(rank->job, 0);
        CHECK(!kill(daemon, SIGKILL));
        CHECK_EVENTUALLY(!process_alive(daemon), SOON);
        job_post(rank->job, 0);
    }
    job_await(rank->job, 0, rank->index == 1 ? 2 : 1);
    CHECK_REFUSED(ncclCommInitRank(&comm, 3, id, rank->index),
                  rank->index == 1 ? ncclRemoteError : ncclSystemError, "ended");
    creator_check_named(rank, 0);
    job_post(rank->job, 0);
}

Test(creator, is_named_when_its_daemon_has_gone_too)
{
    job_finish(job_start(
        &(struct job_options){.ranks = 3, .body = die_with_daemon, .node_of = (const int[]){0, 0, 1}}));
}

static void die_with_second_id(struct rank *rank)
{
    ncclUniqueId ids[] = {id_from(rank, 0), {{0}}};
    ncclComm_t comm;
    ids[1] = id_from(rank, 2);
    if (rank->index == 2) {
        job_await(rank->job, 0, 1);
        job_kill(rank->job, 2);
    }
    job_post(rank->job, 0);
    CHECK_REFUSED(ncclCommInitRankScalable(&comm, 3, rank->index, 2, ids, NULL), ncclRemoteError, "died");
    creator_check_named(rank, 2);
    job_post(rank->job, 1);
    job_await(rank->job, 1, 2);
}

Test(creator, of_any_id_of_a_scalable_init_is_watched)
{
    job_run_on(3, 3, die_with_second_id, NULL);
}

/* Rank 1 is a member that dies in place of its part in a grow, and rank 2 is the newcomer. */
static void grow_after_death(struct rank *rank, bool parent_has_failed)
{
    ncclUniqueId id = id_from(rank, 0);
    ncclComm_t parent = NULL, child;
    if (rank->index < 2)
        CHECK_NCCL(ncclCommInitRank(&parent, 2, id, rank->index));
    if (rank->index == 0)
        CHECK_NCCL(ncclCommGetUniqueId(parent, &id));
    rank_broadcast(rank, 0, &id, sizeof id);
    if (rank->index == 1) {
        job_await(rank->job, 0, 2);
        job_kill(rank->job, 1);
    }
    job_post(rank->job, 0);
    if (parent && parent_has_failed)
        CHECK_EQ(ncclAllReduce(&(int){0}, &(int){0}, 1, ncclInt, ncclSum, parent, NULL), ncclRemoteError);
    CHECK_REFUSED(ncclCommGrow(parent, 3, &id, parent ? -1 : 2, &child, NULL), ncclRemoteError,
                  parent ? "rank 1" : "rank 0");
    job_post(rank->job, 1);
    job_await(rank->job, 1, 2);
    CHECK_NCCL(ncclCommAbort(parent));
}

static void die_in_grow(struct rank *rank)
{
    grow_after_death(rank, false);
}

static void die_before_grow(struct rank *rank)
{
    grow_after_death(rank, true);
}

Test(creator, whose_grow_is_refused_at_once_tells_the_newcomers)
{
    job_run_on(3, 3, die_before_grow, NULL);
}

Test(creator, whose_grow_fails_tells_the_newcomers)
{
    job_run_on(3, 3, die_in_grow, NULL);
}
