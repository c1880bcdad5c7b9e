/* How the library finds its daemon and its back end. */
#include "tests/conformance/conformance.h"

#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"
#include "tests/support/process.h"
#include "tests/support/sandbox.h"

#include <poll.h>
#include <sched.h>
#include <unistd.h>

static bool gpu_asked_for;

/* None of this depends on the back end, so it spares itself the GPU. */
static void host_choose(void)
{
    gpu_asked_for = device_probe() != DEVICE_HOST;
    setenv("FERRY_BACKEND", "host", 1);
    unsetenv("NCCL_HOSTID");
    unsetenv("TEST_NODES");
    unsetenv("SLURM_JOB_ID");
    unsetenv("SLURM_STEP_ID");
    sandbox_open();
}

TestSuite(finding, .init = host_choose, .timeout = TEST_SECONDS);

static void comm_try(struct rank *rank)
{
    struct context context = context_open(rank);
    context_exercise(&context);
    context_close(&context);
}

/* Every rank needs a daemon at the same moment. A communicator on each one's id shows that they got the same.
 */
static void race_check(struct rank *rank)
{
    ncclUniqueId own;
    rank_barrier(rank);
    CHECK_NCCL(ncclGetUniqueId(&own));
    for (int root = 0; root < rank->count; root++) {
        ncclUniqueId id = own;
        ncclComm_t comm = NULL;
        rank_broadcast(rank, root, &id, sizeof(id));
        CHECK_NCCL(ncclCommInitRank(&comm, rank->count, id, rank->index));
        CHECK_NCCL(ncclCommDestroy(comm));
    }
}

Test(finding, racing_ranks_start_one_daemon_which_ends_with_its_folder)
{
    processes_run(12, race_check);
    pid_t daemon = ferryctl_daemon_pid();
    processes_run(2, comm_try);
    CHECK_EQ(ferryctl_daemon_pid(), daemon);
    sandbox_close();
    CHECK_EVENTUALLY(!process_alive(daemon), 5);
}

static int job_pipe[2];

static void bound_and_piped_check(struct rank *rank)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK(!sched_setaffinity(0, sizeof(one), &one));
    for (int standard = STDIN_FILENO; standard <= STDERR_FILENO; standard++)
        CHECK(dup2(job_pipe[1], standard) >= 0);
    comm_try(rank);
}

Test(finding, the_daemon_keeps_neither_pipes_nor_binding_of_its_starter)
{
    CHECK(!pipe(job_pipe));
    processes_run(1, bound_and_piped_check);
    close(job_pipe[1]);
    pid_t daemon = ferryctl_daemon_pid();
    struct pollfd reader = {.fd = job_pipe[0]};
    CHECKF(poll(&reader, 1, 5000) == 1 && process_alive(daemon), "the job's pipe stayed open");

    cpu_set_t own, daemons, both;
    CHECK(!sched_getaffinity(0, sizeof(own), &own) && !sched_getaffinity(daemon, sizeof(daemons), &daemons));
    CPU_AND(&both, &own, &daemons);
    CHECK_EQ(CPU_COUNT(&both), CPU_COUNT(&own));
}

Test(finding, the_daemon_exits_10_seconds_after_its_last_client)
{
    SKIP_IF(gpu_asked_for, "the run on host covers it, and it takes long");
    processes_run(2, comm_try);
    double start = clock_now();
    pid_t daemon = ferryctl_daemon_pid();
    CHECK_EVENTUALLY(!process_alive(daemon), 30);
    CHECKF(clock_now() - start > 5, "it left after %.1f s", clock_now() - start);
    processes_run(2, comm_try);
}

static pid_t daemon_of(const char *variable, const char *value)
{
    setenv(variable, value, 1);
    processes_run(2, comm_try);
    return ferryctl_daemon_pid();
}

Test(finding, each_host_id_and_slurm_step_has_its_own_daemon)
{
    pid_t daemons[5];
    daemons[0] = daemon_of("NCCL_HOSTID", "node-a");
    daemons[1] = daemon_of("NCCL_HOSTID", "rack 1/node b");
    CHECK_EQ(daemon_of("NCCL_HOSTID", "node-a"), daemons[0]);
    setenv("SLURM_JOB_ID", "7", 1);
    daemons[2] = daemon_of("SLURM_STEP_ID", "0");
    daemons[3] = daemon_of("SLURM_STEP_ID", "1");
    daemons[4] = daemon_of("SLURM_JOB_ID", "8");
    for (size_t i = 0; i < LENGTH(daemons); i++)
        for (size_t earlier = 0; earlier < i; earlier++)
            CHECKF(daemons[i] != daemons[earlier], "jobs %zu and %zu shared a daemon", earlier, i);
}

static void bad_ids_check(struct rank *rank)
{
    ncclUniqueId id = {0};
    ncclComm_t comm = NULL;
    CHECK_REFUSED(ncclCommInitRank(&comm, 2, id, rank->index), ncclInvalidArgument, "id");
    memset(&id, 0xff, sizeof(uint64_t));
    CHECK_REFUSED(ncclCommInitRank(&comm, 2, id, rank->index), ncclInvalidArgument, "id");
    comm_try(rank);
}

Test(finding, an_id_that_ferry_did_not_make_is_refused_at_once)
{
    job_finish(job_start(&(struct job_options){.ranks = 1, .body = bad_ids_check, .seconds = 20}));
}

static void bad_backend_check(struct rank *rank)
{
    ncclComm_t comm = NULL;
    CHECK_REFUSED(ncclCommInitAll(&comm, rank->count, NULL), ncclInvalidArgument, "FERRY_BACKEND");
}

Test(finding, a_bad_back_end_is_named)
{
    setenv("FERRY_BACKEND", "tpu", 1);
    processes_run(1, bad_backend_check);
}

/* The buffers are on the back end that the tests' own device layer chooses. */
Test(finding, auto_takes_a_gpu_if_there_is_one_and_else_host)
{
    setenv("FERRY_BACKEND", "auto", 1);
    SKIP_IF(!gpu_asked_for && device_probe() != DEVICE_HOST, "a run on host leaves the GPU alone");
    processes_run(1, comm_try);
}

static void no_stream_check(struct rank *rank)
{
    struct context context = context_open(rank);
    int mine = rank->index + 1, sum = 0, most = 0;
    void *nonsense = (void *)0x10;
    CHECK_NCCL(ncclAllReduce(&mine, &sum, 1, ncclInt32, ncclSum, context.comm, nonsense));
    CHECK_EQ(sum, 6);
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(ncclAllReduce(&mine, &most, 1, ncclInt32, ncclMax, context.comm, nonsense));
    CHECK_EQ(most, 0);
    CHECK_NCCL(ncclGroupEnd());
    CHECK_EQ(most, 3);
    context_close(&context);
}

Test(finding, host_ignores_the_stream_and_returns_with_the_result)
{
    processes_run(3, no_stream_check);
}
