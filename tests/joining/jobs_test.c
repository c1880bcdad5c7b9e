/* Jobs of one user that share a machine. Each has its own private daemon, and their ranks meet as one node.
 */
#include "ipc/limits.h"
#include "kernels/include/nccl_device.h"
#include "tests/joining/joining.h"
#include "tests/support/brief.h"

TestSuite(jobs, .init = host_choose, .timeout = TEST_SECONDS);

enum { COUNT = 1 << 18, BYTES = COUNT * sizeof(int) };

/* Even ranks are one Slurm step, and odd ranks another. Returns the pids of all ranks' own daemons. */
static const pid_t *steps_enter(struct rank *rank)
{
    pid_t *daemons = job_shared(rank->job);
    ncclComm_t comm;
    CHECK(!setenv("SLURM_JOB_ID", "7", 1) && !setenv("SLURM_STEP_ID", rank->index % 2 ? "1" : "0", 1));
    CHECK_NCCL(ncclCommInitAll(&comm, 1, NULL));
    CHECK_NCCL(ncclCommDestroy(comm));
    daemons[rank->index] = ferryctl_daemon_pid();
    rank_barrier(rank);
    CHECK(daemons[0] != daemons[1]);
    return daemons;
}

static ncclComm_t comm_of_all(struct rank *rank, int creator)
{
    ncclComm_t comm;
    CHECK_NCCL(ncclCommInitRank(&comm, rank->count, id_from(rank, creator), rank->index));
    return comm;
}

static void sum_check(ncclComm_t comm, int *data)
{
    int own = 0, ranks = 0;
    CHECK_NCCL(ncclCommUserRank(comm, &own));
    CHECK_NCCL(ncclCommCount(comm, &ranks));
    for (int at = 0; at < COUNT; at++)
        data[at] = at + own;
    CHECK_NCCL(ncclAllReduce(data, data, COUNT, ncclInt32, ncclSum, comm, NULL));
    for (int at = 0; at < COUNT; at++)
        CHECK_EQ(data[at], at * ranks + ranks * (ranks - 1) / 2);
}

/* A window exists only once every local peer has mapped it, through the daemon that serves the communicator.
 */
static void window_check(ncclComm_t comm, int *data)
{
    ncclWindow_t window;
    CHECK_NCCL(ncclCommWindowRegister(comm, data, BYTES, &window, 0));
    sum_check(comm, data);
    CHECK_NCCL(ncclCommWindowDeregister(comm, window));
}

static int *buffer_new(void)
{
    void *data;
    CHECK_NCCL(ncclMemAlloc(&data, BYTES));
    return data;
}

/* One buffer is registered at once with both daemons. */
static void meet(struct rank *rank)
{
    int creator = *(const int *)rank->argument, *data = buffer_new();
    ncclComm_t own, shared, again;
    void *handle;
    steps_enter(rank);
    shared = comm_of_all(rank, creator);
    CHECK_EQ(ncclTeamLsa(shared).nRanks, 4);
    CHECK_NCCL(ncclCommSplit(shared, rank->index % 2, 0, &own, NULL));
    CHECK_NCCL(ncclCommSplit(shared, rank->index ? 0 : NCCL_SPLIT_NOCOLOR, -rank->index, &again, NULL));
    CHECK_NCCL(ncclCommRegister(own, data, BYTES, &handle));
    window_check(shared, data);
    window_check(own, data);
    if (again)
        comm_finish(again);
    comm_finish(shared);
    comm_finish(own);
    CHECK_NCCL(ncclMemFree(data));
    CHECK_EVENTUALLY(!daemon_listens(), SOON);
    rank_barrier(rank);
}

Test(jobs, two_steps_meet_as_one_node)
{
    job_run(4, meet, &(int){0});
}

Test(jobs, also_if_the_root_is_the_daemon_that_gives_up_its_ranks)
{
    job_run(4, meet, &(int){1});
}

Test(jobs, and_on_each_of_several_nodes)
{
    job_run_on(2, 8, meet, &(int){5});
}

static void meet_at_own_ports(struct rank *rank)
{
    char port[16];
    snprintf(port, sizeof port, "%d", port_pick());
    CHECK(!setenv("FERRY_PORT_RANGE", port, 1));
    steps_enter(rank);
    comm_finish(comm_of_all(rank, 1));
}

Test(jobs, and_with_one_port_each)
{
    job_run(2, meet_at_own_ports, NULL);
}

/* Nodes 2, 4, 6 and 8 get the rank table from a parent, and need its homes to find the odd ranks' root. */
static void meet_in_tree(struct rank *rank)
{
    ncclComm_t child;
    steps_enter(rank);
    ncclComm_t shared = comm_of_all(rank, 0);
    CHECK_EQ(ncclTeamLsa(shared).nRanks, 2);
    CHECK_NCCL(ncclCommSplit(shared, rank->index % 2, 0, &child, NULL));
    comm_finish(child);
    comm_finish(shared);
}

Test(jobs, and_in_a_tree_of_nodes)
{
    job_run_on(10, 20, meet_in_tree, NULL);
}

/* The even ranks' step is killed with its daemons, which serve the shared communicator. */
static void lose_step(struct rank *rank)
{
    static const int even[] = {0, 2};
    const pid_t *daemons = steps_enter(rank);
    int *data = buffer_new();
    ncclComm_t shared = comm_of_all(rank, 0), own, shrunk;
    CHECK_NCCL(ncclCommSplit(shared, rank->index % 2, 0, &own, NULL));
    sum_check(own, data);
    rank_barrier(rank);
    if (rank->index % 2 == 0)
        job_await(rank->job, 0, 1);
    if (rank->index == 1) {
        for (int at = 0; at < 2; at++)
            job_kill(rank->job, even[at]);
        for (int at = 0; at < 2; at++)
            kill(daemons[even[at]], SIGKILL);
    }
    CHECK_EVENTUALLY(!process_alive(daemons[0]) && !process_alive(daemons[2]), SOON);
    CHECK_EQ(ncclAllReduce(data, data, COUNT, ncclInt32, ncclSum, shared, NULL), ncclRemoteError);
    window_check(own, data);
    CHECK_NCCL(ncclCommShrink(shared, (int *)even, 2, &shrunk, NULL, NCCL_SHRINK_ABORT));
    CHECK_NCCL(ncclCommAbort(shared));
    window_check(shrunk, data);
    comm_finish(shrunk);
    comm_finish(own);
    CHECK_NCCL(ncclMemFree(data));
}

Test(jobs, the_end_of_one_fails_only_what_they_shared)
{
    job_run(4, lose_step, NULL);
}

Test(jobs, also_across_nodes)
{
    job_run_on(2, 4, lose_step, NULL);
}

static void suspend_step(struct rank *rank)
{
    const pid_t *daemons = steps_enter(rank);
    int *data = buffer_new();
    ncclComm_t shared = comm_of_all(rank, 0), own, child;
    CHECK_NCCL(ncclCommSplit(shared, rank->index % 2, 0, &own, NULL));
    window_check(shared, data);
    rank_barrier(rank);
    if (rank->index % 2) {
        job_stop(rank->job, rank->index - 1);
        daemon_stop(daemons[rank->index - 1]);
        CHECK_NCCL(ncclCommSplit(own, 0, 0, &child, NULL));
        window_check(child, data);
        comm_finish(child);
        CHECK(!kill(daemons[rank->index - 1], SIGCONT));
        job_continue(rank->job, rank->index - 1);
    }
    rank_barrier(rank);
    window_check(shared, data);
    comm_finish(shared);
    comm_finish(own);
    CHECK_NCCL(ncclMemFree(data));
}

Test(jobs, one_works_on_while_the_other_is_suspended)
{
    job_run_on(2, 4, suspend_step, NULL);
}

/* The second time, the daemon's own job cannot start it again. */
static void restart_server(struct rank *rank)
{
    steps_enter(rank);
    int *data = buffer_new();
    ncclComm_t shared = comm_of_all(rank, 0);
    void *handle;
    for (int round = 0; round < 2; round++) {
        pid_t daemon = rank->index == 0 ? ferryctl_daemon_pid() : 0;
        rank_broadcast(rank, 0, &daemon, sizeof daemon);
        if (rank->index == 1) {
            if (round)
                job_stop(rank->job, 0);
            CHECK(!kill(daemon, SIGKILL));
            CHECK_EVENTUALLY(!process_alive(daemon), SOON);
            CHECK_NCCL(ncclCommRegister(shared, data, BYTES, &handle));
            CHECK_NCCL(ncclCommDeregister(shared, handle));
            if (round)
                job_continue(rank->job, 0);
        }
        rank_barrier(rank);
        window_check(shared, data);
    }
    comm_finish(shared);
    CHECK_NCCL(ncclMemFree(data));
}

Test(jobs, a_shared_node_survives_a_restart_of_its_daemon)
{
    job_run(2, restart_server, NULL);
}

static bool has_rank_0(void)
{
    json_t *comms = ferryctl_json("comms");
    const json_t *row = json_array_get(json_object_get(json_array_get(comms, 0), "ranks"), 0);
    bool has = row && strcmp(json_member_string(row, "state"), "joining") == 0;
    json_decref(comms);
    return has;
}

/* Rank 1 is stopped when it is told to move, and then either goes on or dies. */
static void stop_guest(struct rank *rank)
{
    bool dies = rank->argument;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm;
    steps_enter(rank);
    ncclUniqueId id = id_from(rank, 0);
    config.blocking = 0;
    if (rank->index == 0) {
        job_await(rank->job, 0, 1);
        job_stop(rank->job, 1);
    }
    CHECK_EQ(ncclCommInitRankConfig(&comm, 2, id, rank->index, &config), ncclInProgress);
    if (rank->index == 1) {
        CHECK_EVENTUALLY(ranks_joining() == 1, SOON);
        job_post(rank->job, 0);
    } else {
        CHECK_EVENTUALLY(has_rank_0(), SOON);
        (dies ? job_kill : job_continue)(rank->job, 1);
    }
    if (!dies) {
        comm_finish(comm);
        return;
    }
    CHECK_EQ(comm_await(comm), ncclRemoteError);
    CHECK_CONTAINS(ncclGetLastError(NULL), "died before all ranks had joined");
    CHECK_NCCL(ncclCommAbort(comm));
}

Test(jobs, a_rank_that_is_slow_to_move_is_waited_for)
{
    job_run(2, stop_guest, NULL);
}

Test(jobs, and_one_that_dies_then_fails_the_join)
{
    job_run(2, stop_guest, "dies");
}

static void crowd(struct rank *rank)
{
    enum { EACH = 33 };
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comms[EACH];
    steps_enter(rank);
    ncclUniqueId id = id_from(rank, 0);
    config.blocking = 0;
    for (int at = 0; at < EACH; at++)
        CHECK_EQ(ncclCommInitRankConfig(&comms[at], 2 * EACH, id, 2 * at + rank->index, &config),
                 ncclInProgress);
    for (int at = 0; at < EACH; at++)
        CHECK_EQ(comm_await(comms[at]), ncclInvalidUsage);
    CHECK_CONTAINS(ncclGetLastError(NULL), "at most 64 ranks on one node");
    for (int at = 0; at < EACH; at++)
        CHECK_NCCL(ncclCommAbort(comms[at]));
}

Test(jobs, together_they_have_the_limit_of_one_node)
{
    job_run(2, crowd, NULL);
}

/* Every rank is a job. The last is a guest of each other one, and so of one too many. */
static void visit_all(struct rank *rank)
{
    ncclComm_t comms[LIMIT_PROCESS_DAEMONS] = {0};
    bool is_guest = rank->index == LIMIT_PROCESS_DAEMONS;
    char job[16];
    snprintf(job, sizeof job, "%d", rank->index);
    CHECK(!setenv("JOB_ID", job, 1));
    ncclUniqueId *ids = job_shared(rank->job);
    if (!is_guest)
        CHECK_NCCL(ncclGetUniqueId(&ids[rank->index]));
    rank_barrier(rank);
    for (int at = 0; at < LIMIT_PROCESS_DAEMONS; at++) {
        if (!is_guest && at != rank->index)
            continue;
        if (at < LIMIT_PROCESS_DAEMONS - 1)
            CHECK_NCCL(ncclCommInitRank(&comms[at], 2, ids[at], is_guest));
        else if (is_guest)
            CHECK_REFUSED(ncclCommInitRank(&comms[at], 2, ids[at], 1), ncclSystemError, "at most 64 jobs");
        else
            CHECK_REFUSED(ncclCommInitRank(&comms[at], 2, ids[at], 0), ncclRemoteError, "aborted before");
    }
    for (int at = 0; at < LIMIT_PROCESS_DAEMONS - 1; at++)
        if (comms[at])
            comm_finish(comms[at]);
}

Test(jobs, a_process_uses_a_limited_number_of_daemons)
{
    if (is_brief())
        cr_skip_test("TEST_BRIEF is set");
    job_run(LIMIT_PROCESS_DAEMONS + 1, visit_all, NULL);
}

/* Rank 0 is one job, whose clean-up kills its daemon. Ranks 1 and 2 are another, on that node and a second.
 */
static void clean_up_other(struct rank *rank)
{
    ncclComm_t comm = NULL;
    CHECK(!setenv(rank->argument, rank->index ? "102" : "101", 1));
    if (rank->index == 0)
        CHECK_NCCL(ncclCommInitAll(&comm, 1, NULL));
    rank_barrier(rank);
    ncclUniqueId id = id_from(rank, 1);
    if (rank->index)
        CHECK_NCCL(ncclCommInitRank(&comm, 2, id, rank->index - 1));
    rank_barrier(rank);
    if (rank->index == 0) {
        pid_t daemon = ferryctl_daemon_pid();
        CHECK_NCCL(ncclCommDestroy(comm));
        CHECK(!kill(daemon, SIGKILL));
        CHECK_EVENTUALLY(!process_alive(daemon), SOON);
    }
    rank_barrier(rank);
    if (rank->index)
        comm_finish(comm);
}

Test(jobs, every_schedulers_clean_up_spares_other_jobs)
{
    static const char *const variables[] = {"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID",           "FLUX_JOB_ID",
                                            "OAR_JOB_ID",   "PJM_JOBID", "_CONDOR_SCRATCH_DIR", "JOB_ID"};
    for (size_t at = 0; at < sizeof variables / sizeof *variables; at++)
        job_finish(job_start(&(struct job_options){.ranks = 3,
                                                   .body = clean_up_other,
                                                   .argument = variables[at],
                                                   .node_of = (const int[]){0, 0, 1}}));
}
