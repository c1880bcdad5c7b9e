/* What a job is told when RDMA is not to be had, or stops working. */
#include <fcntl.h>
#include <linux/capability.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "tests/support/clock.h"
#include "tests/support/process.h"
#include "tests/support/sandbox.h"
#include "tests/support/system_daemon.h"
#include "tests/verbs/fabric.h"

TestSuite(faults, .timeout = TEST_SECONDS, .init = fabric_require);

struct refusal {
    ncclResult_t result;
    const char *text;
};

static void refusal_check(struct rank *rank)
{
    const struct refusal *refusal = rank->argument;
    ncclComm_t comm;
    context_choose_device(rank->index);
    ncclUniqueId id = context_share_id(rank);
    CHECK_REFUSED(ncclCommInitRank(&comm, rank->count, id, rank->index), refusal->result, refusal->text);
}

Test(faults, a_filter_that_matches_nothing_lists_what_exists)
{
    setenv("NCCL_IB_HCA", "=rxe", 1);
    setenv("NCCL_NET", "IB", 1);
    nodes_run(2, refusal_check,
              &(struct refusal){ncclInvalidUsage,
                                machine_count() > 1 ? "this node has rxe0:1 rxe1:1" : "this node has"});
}

static void demands_check(struct rank *rank)
{
    static const char *const names[] = {"IB", "rocm-ib", "Socket"};
    for (int i = 0; i < 3; i++) {
        setenv("NCCL_NET", names[i], 1);
        struct context context = context_open(rank);
        context_reduce(&context);
        queues_check(i < 2 ? "verbs" : "tcp");
        context_close(&context);
    }
    ncclComm_t comm;
    setenv("NCCL_NET", rank->index ? "Socket" : "IB", 1);
    CHECK_REFUSED(ncclCommInitRank(&comm, rank->count, context_share_id(rank), rank->index), ncclInvalidUsage,
                  "asks for Socket");
}

Test(faults, each_communicator_gets_the_network_that_is_asked_for)
{
    nodes_run(2, demands_check, NULL);
}

/* Rank 0 has turned RDMA off on purpose, rank 1 names a GID that is not there, and rank 2 could have had it.
 */
static void warnings_check(struct rank *rank)
{
    static const char *const settings[][2] = {
        {"NCCL_IB_DISABLE", "1"}, {"NCCL_IB_GID_INDEX", "250"}, {"NCCL_IB_DISABLE", "0"}};
    static const char *const reasons[] = {NULL, "has no GID at NCCL_IB_GID_INDEX",
                                          "another rank can use no RDMA"};
    setenv(settings[rank->index][0], settings[rank->index][1], 1);
    char name[32];
    snprintf(name, sizeof name, "stderr.%d", rank->index);
    CHECK(freopen(sandbox_path(name).text, "w", stderr));
    for (int round = 0; round < 2; round++) {
        struct context context = context_open(rank);
        case_check(&context, &(struct test_case){ALL_TO_ALL, ncclUint8, .count = 1000});
        if (round == 0)
            queues_check("tcp");
        context_close(&context);
    }
    fflush(stderr);
    char *said = file_read(sandbox_path(name).text);
    const char *warning = strstr(said, "goes over TCP");
    if (reasons[rank->index])
        CHECK_CONTAINS(warning, reasons[rank->index]);
    CHECKF(reasons[rank->index] ? !strstr(warning + 1, "goes over TCP") : !warning, "too many warnings: %s",
           said);
    free(said);
}

Test(faults, falling_back_to_tcp_warns_once_with_the_cause)
{
    nodes_run(3, warnings_check, NULL);
}

Test(faults, a_job_may_refuse_to_fall_back)
{
    setenv("FERRY_REQUIRE", "rdma", 1);
    setenv("NCCL_IB_GID_INDEX", "250", 1);
    nodes_run(2, refusal_check, &(struct refusal){ncclSystemError, "has no GID at NCCL_IB_GID_INDEX"});
}

/* The daemon inherits the limit. Root's would be exempt from it, but for the capability that is dropped. */
static void locked_limit_check(struct rank *rank)
{
    CHECK(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){64 << 10, 256 << 10}));
    CHECK(getuid() != 0 || !prctl(PR_CAPBSET_DROP, CAP_IPC_LOCK));
    refusal_check(rank);
}

Test(faults, running_out_of_locked_memory_names_the_limit)
{
    nodes_run(2, locked_limit_check, &(struct refusal){ncclSystemError, "(RLIMIT_MEMLOCK) is 256 KiB"});
}

/* Init or the first collective needs them. */
static void pairs_limit_check(struct rank *rank)
{
    ncclComm_t comm = NULL;
    int value = 1;
    user_become(60001);
    ncclResult_t result = ncclCommInitRank(&comm, rank->count, context_share_id(rank), rank->index);
    if (result == ncclSuccess)
        result = ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, NULL);
    CHECK_EQ(result, ncclRemoteError);
    if (rank->index == 0)
        CHECK_CONTAINS(ncclGetLastError(NULL), "user 60001 may have at most 0 RDMA queue pairs");
    rank_barrier(rank);
    CHECK_NCCL(ncclCommAbort(comm));
}

Test(faults, a_users_queue_pairs_are_limited)
{
    SKIP_UNLESS_IN_GUESTS();
    setenv("FERRY_USER_QUEUE_PAIRS", machine_index() ? "100" : "0", 1);
    system_daemon_run("bin/ferryd", machine_index(), 28470);
    nodes_run(2, pairs_limit_check, NULL);
}

static void interface_set(const char *state)
{
    struct command command = command_run((const char *const[]){"ip", "link", "set", "eth1", state, NULL});
    CHECKF(command.status == 0, "ip gave status %d: %s", command.status, command.err);
    command_free(&command);
}

enum { EVENT_UNDER_WAY };

static void outage_check(struct rank *rank)
{
    enum { COUNT = 1 << 18 };
    struct context context = context_open(rank);
    void *memory = context_take(&context, COUNT * sizeof(int));
    context_reduce(&context);
    job_post(rank->job, EVENT_UNDER_WAY);
    ncclResult_t result = ncclSuccess;
    while (result == ncclSuccess)
        result = ncclAllReduce(memory, memory, COUNT, ncclInt32, ncclMax, context.comm, context.stream);
    CHECK_REFUSED(result, ncclRemoteError, "the link to its node failed");
    json_t *row = nic_row("rxe0:1");
    CHECK_CONTAINS(json_member_string(row, "state"), rank->index ? "down" : "up");
    json_decref(row);
    CHECK_NCCL(ncclCommAbort(context.comm));
    context.comm = NULL;
    context_close(&context);

    context = context_open(rank);
    context_reduce(&context);
    CHECK_CONTAINS(queues_check("verbs").text, rank->index ? "rxe1:1" : "rxe0:1");
    context_close(&context);
}

static void interface_restore(void)
{
    if (machine_index() == 1)
        interface_set("up");
}

/* The daemons can still talk over eth0, so only the NIC can tell that the link is gone. */
Test(faults, without_failover_a_dead_link_fails_the_operation_and_is_then_avoided, .fini = interface_restore)
{
    SKIP_UNLESS_IN_GUESTS();
    setenv("FERRY_FAILOVER_TIME", "0", 1);
    setenv("NCCL_IB_TIMEOUT", "17", 1);
    setenv("NCCL_IB_RETRY_CNT", "4", 1);
    struct job *job = job_start(
        &(struct job_options){.ranks = 2, .nodes = 2, .body = outage_check, .seconds = JOB_SECONDS});
    job_await(job, EVENT_UNDER_WAY, 2);
    if (machine_index() == 1)
        interface_set("down");
    job_finish(job);
}
