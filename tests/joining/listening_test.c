/* When a daemon listens for other daemons, and the system daemon's port. */
#include "tests/joining/joining.h"

#include "tests/support/system_daemon.h"

TestSuite(listening, .init = host_choose, .timeout = TEST_SECONDS);

/* A filter that matches nothing fails every attempt to listen. */
static void init_all(struct rank *rank)
{
    ncclComm_t comms[2];
    (void)rank;
    setenv("NCCL_SOCKET_IFNAME", "no-such", 1);
    CHECK_NCCL(ncclCommInitAll(comms, 2, NULL));
    CHECK(!daemon_listens());
    CHECK_NCCL(ncclCommDestroy(comms[0]));
    CHECK_NCCL(ncclCommDestroy(comms[1]));
}

Test(listening, never_for_init_all)
{
    job_run(1, init_all, NULL);
}

static void listening_check(struct rank *rank, bool expected)
{
    rank_barrier(rank);
    if (expected)
        CHECK(daemon_listens());
    else
        CHECK_EVENTUALLY(!daemon_listens(), SOON);
    rank_barrier(rank);
}

static void one_node(struct rank *rank)
{
    ncclComm_t comm, child;
    ncclUniqueId ids[3] = {id_from(rank, 0)};
    listening_check(rank, true);
    CHECK_NCCL(ncclCommInitRank(&comm, 3, ids[0], rank->index));
    CHECK(!daemon_listens());
    CHECK_NCCL(ncclCommSplit(comm, 0, 0, &child, NULL));
    CHECK(!daemon_listens());
    comm_finish(child);
    comm_finish(comm);

    for (int creator = 0; creator < 3; creator++)
        ids[creator] = id_from(rank, creator);
    CHECK_NCCL(ncclCommInitRankScalable(&comm, 3, rank->index, 3, ids, NULL));
    listening_check(rank, false);
    comm_finish(comm);

    CHECK_REFUSED(ncclCommInitRank(&comm, 3, id_from(rank, 0), 0), ncclInvalidUsage, "taken twice");
    listening_check(rank, false);
}

Test(listening, on_one_node_only_until_the_ids_are_used)
{
    job_run(3, one_node, NULL);
}

/* Ranks 0 and 1 start on one node, grow to rank 2's, and keep only a child of that. */
static void grow(struct rank *rank)
{
    ncclUniqueId id = id_from(rank, 0);
    ncclComm_t small = NULL, large, child;
    if (rank->index < 2) {
        CHECK_NCCL(ncclCommInitRank(&small, 2, id, rank->index));
        CHECK(!daemon_listens());
    }
    rank_barrier(rank);
    if (rank->index == 0)
        CHECK_NCCL(ncclCommGetUniqueId(small, &id));
    rank_broadcast(rank, 0, &id, sizeof id);
    CHECK_NCCL(ncclCommGrow(small, 3, &id, small ? -1 : 2, &large, NULL));
    CHECK_NCCL(ncclCommSplit(large, 0, 0, &child, NULL));
    comm_finish(large);
    clock_sleep(2.5);
    listening_check(rank, true);
    struct command comms = ferryctl("comms", "--json");
    CHECK_CONTAINS(comms.out, rank->index < 2 ? "node1" : "node0");
    CHECK(!strstr(comms.out, "silent"));
    command_free(&comms);
    rank_barrier(rank);
    comm_finish(child);
    listening_check(rank, false);
    if (small)
        comm_finish(small);
}

Test(listening, while_a_communicator_spans_nodes)
{
    job_finish(job_start(&(struct job_options){.ranks = 3, .body = grow, .node_of = (const int[]){0, 0, 1}}));
}

/* Rank 2 is no creator, and keeps the daemon running. */
static void abandon(struct rank *rank)
{
    ncclComm_t comm;
    setenv("FERRY_CONNECT_TIMEOUT", "0.3", 1);
    id_from(rank, 0);
    id_from(rank, 1);
    if (rank->index < 2) {
        job_await(rank->job, 0, 1);
        return;
    }
    CHECK_NCCL(ncclCommInitAll(&comm, 1, NULL));
    clock_sleep(0.6);
    job_kill(rank->job, 0);
    clock_sleep(0.6);
    CHECK(daemon_listens());
    job_post(rank->job, 0);
    CHECK_EVENTUALLY(!daemon_listens(), SOON);
    comm_finish(comm);
}

Test(listening, for_an_unused_id_until_its_creator_has_ended)
{
    job_run(3, abandon, NULL);
}

static void reduce(struct rank *rank)
{
    ncclComm_t comm;
    CHECK_NCCL(ncclCommInitRank(&comm, rank->count, id_from(rank, 0), rank->index));
    comm_finish(comm);
}

/* The second daemon starts while the first one's closed connections still have the port. */
Test(listening, the_system_daemon_holds_its_port_from_its_start)
{
    int port = port_pick();
    sandbox_open();
    for (int run = 0; run < 2; run++) {
        system_daemon_run("bin/ferryd", 0, port);
        CHECK(!daemon_listens() && !port_is_free(port));
        job_run_on(2, 2, reduce, NULL);
        pid_t daemon = ferryctl_daemon_pid();
        CHECK(!kill(daemon, SIGTERM));
        CHECK_EVENTUALLY(!process_alive(daemon), SOON);
    }
}

static void default_daemon_run(int node)
{
    char name[32];
    snprintf(name, sizeof name, "ferryd+host=node%d", node);
    node_enter(node);
    struct path program = build_path("bin/ferryd");
    struct command command = command_run((const char *const[]){
        program.text, "--system", "--detach", "--folder", sandbox_dir(), "--name", name, NULL});
    CHECKF(command.status == 0, "ferryd failed: %s", command.err);
    command_free(&command);
}

Test(listening, two_system_daemons_take_a_port_each)
{
    sandbox_open();
    default_daemon_run(0);
    default_daemon_run(1);
    job_run_on(2, 2, reduce, NULL);
}
