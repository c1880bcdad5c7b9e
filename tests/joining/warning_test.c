/* What a call that forms a communicator prints after 10 s. Each test makes many calls wait at once. */
#include "tests/joining/joining.h"

#include <errno.h>

TestSuite(warning, .init = host_choose, .timeout = TEST_SECONDS);

static ncclComm_t init_start(int ranks, ncclUniqueId id, int rank)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm;
    config.blocking = 0;
    CHECK_EQ(ncclCommInitRankConfig(&comm, ranks, id, rank, &config), ncclInProgress);
    return comm;
}

static ncclComm_t parent_make(struct rank *rank)
{
    ncclComm_t comm = init_start(rank->count, id_from(rank, 0), rank->index);
    CHECK_NCCL(comm_await(comm));
    return comm;
}

/* Rank 2 is late, and shares its node with rank 1, which is not. In the shrunk communicator it is rank 1. */
static void wait_for_rank_2(struct rank *rank)
{
    ncclComm_t split = parent_make(rank), grown = parent_make(rank), shrunk = parent_make(rank);
    ncclComm_t children[3] = {0}, newcomer = NULL, fresh;
    ncclUniqueId id = id_from(rank, 0), crowd = id_from(rank, 3), bigger;
    stderr_capture();
    if (rank->index == 0)
        CHECK_NCCL(ncclCommGetUniqueId(grown, &bigger));
    rank_broadcast(rank, 0, &bigger, sizeof bigger);
    if (rank->index == 2)
        job_await(rank->job, 0, 3);

    double start = clock_now();
    fresh = init_start(4, id, rank->index);
    CHECK_EQ(ncclCommSplit(split, 0, 0, &children[0], NULL), ncclInProgress);
    CHECK_EQ(ncclCommGrow(grown, 5, &bigger, -1, &children[1], NULL), ncclInProgress);
    if (rank->index != 1)
        CHECK_EQ(ncclCommShrink(shrunk, &(int){1}, 1, &children[2], NULL, 0), ncclInProgress);
    if (rank->index != 2) {
        ncclComm_t more[3];
        for (int at = 0; at < 3; at++)
            more[at] = init_start(100, crowd, 2 * (3 * (rank->index - (rank->index > 2)) + at));
        int lines = rank->index == 1 ? 6 : 7;
        CHECK_EVENTUALLY(stderr_count("waiting"), 10 + SOON);
        CHECK(clock_now() - start > 9.9);
        CHECK_EVENTUALLY(stderr_count("waiting") == lines, SOON);
        CHECK_EQ(stderr_count("init is still waiting for rank 2 after 10 s"), 1);
        CHECK_EQ(stderr_count("ncclCommSplit is still waiting for rank 2 after 10 s"), 1);
        CHECK_EQ(stderr_count("ncclCommGrow is still waiting for rank 2 after 10 s"), 1);
        CHECK_EQ(stderr_count("init is still waiting for rank 1 after 10 s"), rank->index != 1);
        CHECK_EQ(stderr_count("waiting for ranks 1, 3, 5, 7, 9, 11, 13, 15 and 83 more after"), 3);
        clock_sleep(2.5);
        CHECK_EQ(stderr_count("waiting"), lines);
        job_post(rank->job, 0);
        job_await(rank->job, 0, 3);
        for (int at = 0; at < 3; at++)
            CHECK_NCCL(ncclCommAbort(more[at]));
    }
    if (rank->index == 0)
        newcomer = init_start(5, bigger, 4);
    comm_finish(fresh);
    CHECK_NCCL(comm_await(split));
    CHECK_NCCL(comm_await(grown));
    CHECK_NCCL(comm_await(shrunk));
    comm_finish(children[0]);
    if (children[2])
        comm_finish(children[2]);
    if (newcomer)
        CHECK_NCCL(comm_await(newcomer));
    CHECK(rank->index != 2 || !stderr_count("waiting"));
    rank_barrier(rank);
    ncclComm_t all[] = {newcomer, children[1], split, grown, shrunk};
    for (size_t at = 0; at < sizeof all / sizeof(ncclComm_t); at++)
        CHECK_NCCL(ncclCommAbort(all[at]));
}

Test(warning, names_the_missing_ranks_on_every_node_once)
{
    job_finish(job_start(
        &(struct job_options){.ranks = 4, .body = wait_for_rank_2, .node_of = (const int[]){0, 1, 1, 2}}));
}

/* In the tree of 12 nodes, node 4 is a child of node 3. */
static void wait_for_rank_4(struct rank *rank)
{
    ncclComm_t parent = parent_make(rank), child;
    stderr_capture();
    if (rank->index == 4)
        job_await(rank->job, 0, (unsigned)rank->count - 1);
    CHECK_EQ(ncclCommSplit(parent, NCCL_SPLIT_NOCOLOR, 0, &child, NULL), ncclInProgress);
    if (rank->index != 4)
        CHECK_EVENTUALLY(stderr_count("ncclCommSplit is still waiting for rank 4 after"), 10 + SOON);
    job_post(rank->job, 0);
    CHECK_NCCL(comm_await(parent));
    CHECK_NCCL(ncclCommAbort(parent));
}

Test(warning, names_them_across_the_levels_of_the_tree)
{
    job_run_on(12, 12, wait_for_rank_4, NULL);
}

/* With no secret, rank 0 prints a warning during its init. Rank 1's first descriptor is that of a buffer. */
static void warn_without_stderr(struct rank *rank)
{
    char address[32];
    ncclComm_t comm;
    ncclUniqueId id;
    void *buffer;
    snprintf(address, sizeof address, "127.0.0.1:%d", port_pick());
    rank_broadcast(rank, 0, address, sizeof address);
    setenv("NCCL_COMM_ID", address, 1);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        close(fd);
    if (rank->index == 1)
        CHECK_NCCL(ncclMemAlloc(&buffer, 4096));
    CHECK_NCCL(ncclGetUniqueId(&id));
    CHECK_NCCL(ncclCommInitRank(&comm, 2, id, rank->index));
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        CHECK(write(fd, "", 1) < 0 && errno == EBADF);
    comm_finish(comm);
    if (rank->index == 1)
        CHECK_NCCL(ncclMemFree(buffer));
}

Test(warning, to_a_closed_stream_reaches_no_descriptor_of_the_library)
{
    job_run_on(1, 2, warn_without_stderr, NULL);
}

/* Rank 1 makes four calls that no other rank makes. The daemon of rank 3 is stopped. */
static void wait_for_roots(struct rank *rank)
{
    char address[32], line[96];
    ncclComm_t parent = parent_make(rank), child, comms[3];
    ncclUniqueId local = id_from(rank, 1), fixed;
    ncclUniqueId stopped = id_from(rank, 3);
    if (rank->index == 3) {
        pid_t daemon = ferryctl_daemon_pid();
        daemon_stop(daemon);
        job_post(rank->job, 0);
        job_await(rank->job, 1, 1);
        CHECK(!kill(daemon, SIGCONT));
    }
    if (rank->index == 1) {
        job_await(rank->job, 0, 1);
        stderr_capture();
        snprintf(address, sizeof address, "127.0.0.1:%d", port_pick());
        setenv("NCCL_COMM_ID", address, 1);
        CHECK_NCCL(ncclGetUniqueId(&fixed));
        comms[0] = init_start(2, fixed, 1);
        comms[1] = init_start(2, stopped, 1);
        comms[2] = init_start(4, local, 0);
        CHECK_EQ(ncclCommShrink(parent, &(int){3}, 1, &child, NULL, 0), ncclInProgress);
        CHECK_EVENTUALLY(stderr_count("waiting") == 4, 10 + SOON);
        snprintf(line, sizeof line, "waiting for rank 0 to answer at %s (NCCL_COMM_ID)", address);
        CHECK_EQ(stderr_count(line), 1);
        CHECK_EQ(stderr_count("waiting for the root daemon of host node3 to answer at 127.0.0.1 port"), 1);
        CHECK_EQ(stderr_count("waiting for ranks 1-3 after"), 1);
        CHECK_EQ(stderr_count("waiting for rank 0, whose node"), 1);
        job_post(rank->job, 1);
        for (int at = 0; at < 3; at++)
            CHECK_NCCL(ncclCommAbort(comms[at]));
        CHECK_NCCL(ncclCommAbort(parent));
        CHECK_NCCL(ncclCommAbort(child));
    }
    rank_barrier(rank);
    CHECK_NCCL(ncclCommAbort(rank->index == 1 ? NULL : parent));
}

Test(warning, names_a_root_that_does_not_answer)
{
    job_run_on(4, 4, wait_for_roots, NULL);
}
