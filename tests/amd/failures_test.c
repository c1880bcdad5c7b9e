/*
 * Fails each of the runtime's calls under a call of the library in turn, on rank 0. The library must work
 * round it or name it, and must leave neither a resource nor an error behind.
 */
#include "tests/amd/amd.h"

#include <stdio.h>
#include <string.h>

TestSuite(failures, .timeout = TEST_SECONDS);

static const struct test_case small = {ALL_REDUCE, ncclFloat32, .count = 7};

struct attempt {
    struct context *context;
    unsigned skipped;
    char failed[64]; /* the call that has, or empty */
    bool refused;
};

static void attempt_begin(const struct attempt *attempt)
{
    rank_note(attempt->context->rank, "failing the runtime's call number %u", attempt->skipped);
    if (attempt->context->index == 0)
        hip_shim.fail(NULL, attempt->skipped);
}

/* The failure of a probe is an answer: no such memory, no such access, or not VMM. */
static bool error_names(const char *call)
{
    const char *text = ncclGetLastError(NULL);

    if (strcmp(call, "hipPointerGetAttribute") == 0)
        return strstr(text, "knows no memory");
    if (strcmp(call, "hipDeviceCanAccessPeer") == 0)
        return strstr(text, "no peer access");
    if (strcmp(call, "hipMemGetAccess") == 0)
        return strstr(text, "hipIpcGetMemHandle");
    return strstr(text, call) ||
           (strcmp(call, "hipMemRetainAllocationHandle") == 0 && strstr(text, "no IPC handle"));
}

/* Collective. Returns whether rank 0's call has succeeded. */
static bool attempt_end(struct attempt *attempt, ncclResult_t result)
{
    if (attempt->context->index == 0) {
        const char *failed = hip_shim.fail_end();
        snprintf(attempt->failed, sizeof(attempt->failed), "%s", failed ? failed : "");
        attempt->refused = result != ncclSuccess;
        CHECKF(!attempt->refused || (failed && error_names(failed)), "the failure of %s gave %d, \"%s\"",
               failed, result, ncclGetLastError(NULL));
        CHECKF(device_take_last_error() == 0, "the failure of %s is left for hipGetLastError()", failed);
    }
    rank_broadcast(attempt->context->rank, 0, attempt->failed, sizeof(attempt->failed));
    rank_broadcast(attempt->context->rank, 0, &attempt->refused, sizeof(attempt->refused));
    return !attempt->refused;
}

/* Until `body` has made fewer calls than are skipped. At least `least` attempts must be refused. */
static void sweep(struct context *context, void (*body)(struct attempt *attempt), int least)
{
    struct attempt attempt = {context, .failed = "nothing"};
    int refusals = 0;

    case_check(context, &small);
    for (struct hip_shim_counts before = hip_shim.count(); attempt.failed[0]; attempt.skipped++) {
        rank_barrier(context->rank);
        body(&attempt);
        refusals += attempt.refused;
        rank_barrier(context->rank);
        counts_await(before, attempt.failed);
    }
    CHECKF(refusals >= least, "only %d of %u attempts were refused", refusals, attempt.skipped);
    case_check(context, &small);
}

/* The context's memory and stream, with another communicator. */
static struct context context_lend(const struct context *context, ncclComm_t comm)
{
    struct context lent = *context;
    lent.comm = comm;
    return lent;
}

static void init_attempt(struct attempt *attempt)
{
    struct context *context = attempt->context;
    ncclUniqueId id = context_share_id(context->rank);
    ncclComm_t comm = NULL;

    attempt_begin(attempt);
    ncclResult_t result = ncclCommInitRank(&comm, context->count, id, context->index);
    CHECK_EQ(attempt_end(attempt, result), result == ncclSuccess);
    if (result == ncclSuccess) {
        struct context lent = context_lend(context, comm);
        case_check(&lent, &small);
        CHECK_NCCL(ncclCommDestroy(comm));
    }
}

static void alloc_attempt(struct attempt *attempt)
{
    void *memory = NULL;

    attempt_begin(attempt);
    ncclResult_t result = ncclMemAlloc(&memory, MIB);
    attempt_end(attempt, result);
    if (result == ncclSuccess)
        CHECK_NCCL(ncclMemFree(memory));
}

/* A window covers describing, exporting and importing. Whatever becomes of it, results must be right. */
static void window_attempt(struct attempt *attempt)
{
    struct context *context = attempt->context;
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, MIB);
    struct buffer in = buffer_half(&buffer, 0), out = buffer_half(&buffer, 1);
    struct test_case test = case_between(ALL_REDUCE, 16 * KIB, &in, &out);
    ncclWindow_t window = NULL;

    attempt_begin(attempt);
    ncclResult_t result =
        ncclCommWindowRegister(context->comm, buffer.base, buffer.size, &window, NCCL_WIN_COLL_SYMMETRIC);
    CHECK_EQ(attempt_end(attempt, result), result == ncclSuccess);
    case_check(context, &test);
    if (window)
        CHECK_NCCL(ncclCommWindowDeregister(context->comm, window));
    rank_barrier(context->rank);
    buffer_free(&buffer);
}

/* Rank 1 makes its call only if rank 0's has succeeded. */
static void launch_attempt(struct attempt *attempt, bool captured)
{
    struct context own = context_split(attempt->context, 0, 0);
    struct trial *trial = trial_open(&own, &small);
    struct device_graph *graph = NULL;

    CHECK_DEVICE(!captured || device_capture_begin(own.stream));
    attempt_begin(attempt);
    bool launched = attempt_end(attempt, own.index == 0 ? trial_call(trial, own.stream) : ncclSuccess);
    if (launched && own.index != 0)
        trial_enqueue(trial);
    CHECK_DEVICE(!captured || device_capture_end(own.stream, &graph));
    CHECK_DEVICE(!captured || !launched || device_graph_launch(graph, own.stream));
    if (launched)
        trial_verify(trial);
    trial_close(trial);
    device_graph_free(graph);
    rank_barrier(own.rank);
    CHECK_NCCL(ncclCommAbort(own.comm));
    own.comm = NULL;
    context_close(&own);
}

static void eager_attempt(struct attempt *attempt)
{
    launch_attempt(attempt, false);
}

static void captured_attempt(struct attempt *attempt)
{
    launch_attempt(attempt, true);
}

/* Wherever it fails, all ranks agree on how the communicator stands, and it can be resumed. */
static void suspend_attempt(struct attempt *attempt)
{
    ncclComm_t comm = attempt->context->comm;

    attempt_begin(attempt);
    ncclResult_t result = ncclCommSuspend(comm, NCCL_SUSPEND_MEM);
    CHECK_EQ(attempt_end(attempt, result), result == ncclSuccess);
    CHECK_NCCL(ncclCommResume(comm));
    case_check(attempt->context, &small);
}

/* One that fails holds no more memory than before. */
static void resume_attempt(struct attempt *attempt)
{
    ncclComm_t comm = attempt->context->comm;

    int allocations = hip_shim.count().allocations;
    CHECK_NCCL(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    struct hip_shim_counts suspended = hip_shim.count();
    CHECK_EQ(allocations - suspended.allocations,
             attempt->context->count); /* its own arena, and its peers' */
    attempt_begin(attempt);
    ncclResult_t result = ncclCommResume(comm);
    CHECK_EQ(attempt_end(attempt, result), result == ncclSuccess);
    if (result != ncclSuccess) {
        counts_await(suspended, attempt->failed);
        CHECK_NCCL(ncclCommResume(comm));
    }
    case_check(attempt->context, &small);
}

static void sweeps_run(struct context *context)
{
    sweep(context, init_attempt, 10);
    sweep(context, alloc_attempt, 1);
    sweep(context, window_attempt, 0);
    sweep(context, eager_attempt, 3);
    sweep(context, captured_attempt, 8);
}

Test(failures, with_legacy_ipc)
{
    packets_shrink();
    hip_shim_use("7.1");
    ranks_run(2, sweeps_run);
}

Test(failures, with_vmm)
{
    packets_shrink();
    hip_shim_use_vmm();
    ranks_run(2, sweeps_run);
}

static void suspension_sweeps(struct context *context)
{
    sweep(context, suspend_attempt, 1);
    sweep(context, resume_attempt, 8);
}

Test(failures, around_a_suspension)
{
    hip_shim_use_vmm();
    ranks_run(2, suspension_sweeps);
}

static void init_sweep(struct context *context)
{
    sweep(context, init_attempt, 10);
}

Test(failures, without_peer_access)
{
    hip_shim_use("7.1");
    setenv("EMULATOR_PEERS", "0", 1);
    ranks_run(2, init_sweep);
}
