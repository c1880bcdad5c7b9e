/* Jobs whose first interface goes down for good, while a second one works. */
#include "tests/namespaces/wire.h"
#include "tests/support/clock.h"
#include "tests/support/context.h"
#include "tests/support/ferryctl.h"
#include "tests/support/sandbox.h"

#include <criterion/criterion.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

TestSuite(failover, .init = wire_require, .timeout = 120);

enum { PEER_TIMEOUT = 12 };

/* Between the two comes a bridge that has the same address on both nodes, and leads nowhere. */
static ncclComm_t comm_open(struct rank *rank, const char *interfaces)
{
    ncclComm_t comm;
    wire_make(rank, rank->index ? "192.0.2.2/24" : "192.0.2.1/24");
    IP("link", "add", "bridge0", "up", "type", "veth", "peer", "name", "bridge1");
    IP("link", "set", "bridge1", "up");
    IP("address", "add", "203.0.113.1/24", "dev", "bridge0");
    wire_add(rank, "spare", rank->index ? "198.51.100.2/24" : "198.51.100.1/24");
    CHECK(!(interfaces ? setenv("NCCL_SOCKET_IFNAME", interfaces, 1) : unsetenv("NCCL_SOCKET_IFNAME")));
    CHECK(!setenv("FERRY_PEER_TIMEOUT", "12", 1));
    CHECK_NCCL(ncclCommInitRank(&comm, 2, context_share_id(rank), rank->index));
    return comm;
}

static bool listens_at(const char *prefix)
{
    json_t *status = ferryctl_json("status");
    bool listens = strstr(json_member_string(status, "listening"), prefix);
    json_decref(status);
    return listens;
}

/* The split needs the parent's control link, a join and new links. The parent stays idle, past the timeout.
 */
static void lose_wire(struct rank *rank)
{
    ncclComm_t comm = comm_open(rank, NULL), child;
    ncclResult_t state;
    int sum = rank->index + 1;
    CHECK(listens_at("192.0.2.") && listens_at("198.51.100."));
    stderr_capture();
    rank_barrier(rank);
    if (rank->index == *(const int *)rank->argument)
        IP("link", "set", "wire", "down");
    rank_barrier(rank);
    double end = clock_now() + PEER_TIMEOUT + 1;
    CHECK_NCCL(ncclCommSplit(comm, 0, 0, &child, NULL));
    CHECK_NCCL(ncclAllReduce(&sum, &sum, 1, ncclInt32, ncclSum, child, NULL));
    CHECK_EQ(sum, 3);
    while (clock_now() < end)
        clock_sleep(0.1);
    CHECK_NCCL(ncclCommGetAsyncError(comm, &state));
    CHECK_NCCL(state);
    CHECK_EQ(stderr_count("The job goes on over a new connection to 198.51.100."), 1);
    CHECK_EQ(stderr_count("WARN"), 1);

    /* Failures are still named. */
    rank_barrier(rank);
    if (rank->index == 0)
        CHECK_REFUSED(ncclCommSplit(comm, NCCL_SPLIT_NOCOLOR, 0, &(ncclComm_t){0}, NULL), ncclRemoteError,
                      "aborted");
    CHECK_NCCL(ncclCommAbort(comm));
    CHECK_NCCL(ncclCommDestroy(child));
}

Test(failover, control_links_move_to_another_interface_with_one_warning)
{
    job_run_on(2, 2, lose_wire, &(int){0});
}

Test(failover, whichever_node_loses_its_own)
{
    job_run_on(2, 2, lose_wire, &(int){1});
}

static void sum_check(struct rank *rank, ncclComm_t comm)
{
    int sum = rank->index + 1;
    CHECK_NCCL(ncclAllReduce(&sum, &sum, 1, ncclInt32, ncclSum, comm, NULL));
    CHECK_EQ(sum, 3);
}

/* The argument has a bit for each node whose daemon is killed, once node 1 has lost its first interface. */
static void restart_without_wire(struct rank *rank)
{
    ncclComm_t comm = comm_open(rank, NULL), child;
    pid_t daemon = ferryctl_daemon_pid();
    sum_check(rank, comm);
    stderr_capture();
    rank_barrier(rank);
    if (rank->index == 1)
        IP("link", "set", "wire", "down");
    rank_barrier(rank);
    sum_check(rank, comm);
    rank_barrier(rank);
    if (*(const int *)rank->argument >> rank->index & 1)
        CHECK(!kill(daemon, SIGKILL));
    rank_barrier(rank);
    sum_check(rank, comm);
    CHECK_NCCL(ncclCommSplit(comm, 0, 0, &child, NULL));
    sum_check(rank, child);
    CHECK_NCCL(ncclCommDestroy(child));
    CHECK_NCCL(ncclCommDestroy(comm));
}

Test(failover, survives_a_restart_on_the_node_whose_first_interface_is_down)
{
    job_run_on(2, 2, restart_without_wire, &(int){1 << 1});
}

Test(failover, or_on_the_other)
{
    job_run_on(2, 2, restart_without_wire, &(int){1 << 0});
}

Test(failover, or_on_both)
{
    job_run_on(2, 2, restart_without_wire, &(int){3});
}

static void restrict_interfaces(struct rank *rank)
{
    ncclComm_t comm = comm_open(rank, "wire,bridge");
    CHECK(listens_at("192.0.2.") && listens_at("203.0.113.") && !listens_at("198.51.100."));
    CHECK_NCCL(ncclCommDestroy(comm));
}

Test(failover, uses_no_interface_that_the_settings_exclude)
{
    job_run_on(2, 2, restrict_interfaces, NULL);
}
