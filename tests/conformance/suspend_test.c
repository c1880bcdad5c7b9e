/* Suspending and resuming. TEST_NODES runs the same across nodes. */
#include "tests/conformance/conformance.h"

#include "tests/support/clock.h"

#include <sys/mman.h>
#include <unistd.h>

TestSuite(suspend, .timeout = TEST_SECONDS);

enum { EVENT_CALLING };
enum { WINDOW_BYTES = 4096 };

static uint64_t stat_of(ncclComm_t comm, ncclCommMemStat_t stat)
{
    uint64_t value = UINT64_MAX;
    CHECK_NCCL(ncclCommMemStats(comm, stat, &value));
    return value;
}

static int64_t resident_bytes(char *start, const char *end)
{
    int64_t page = getpagesize(), bytes = 0;
    for (unsigned char resident = 0; start < end && mincore(start, (size_t)page, &resident) == 0;
         start += page)
        bytes += (resident & 1) * page;
    return bytes;
}

/* Only differences mean anything. On host it counts the pages of the library's memfds, whoever maps them. */
static int64_t memory_used(void)
{
    size_t free_bytes = 0;
    if (on_gpu()) {
        CHECK_DEVICE(device_free_memory(&free_bytes));
        return -(int64_t)free_bytes;
    }
    FILE *maps = fopen("/proc/self/maps", "r");
    int64_t bytes = 0;
    void *start, *end;
    CHECK(maps);
    for (char line[512]; fgets(line, sizeof line, maps);)
        if ((strstr(line, "ferry-arena") || strstr(line, "ferry-pool")) &&
            sscanf(line, "%p-%p", &start, &end) == 2)
            bytes += resident_bytes(start, end);
    fclose(maps);
    return bytes;
}

static int64_t memory_used_by_all(struct rank *rank)
{
    rank_barrier(rank);
    int64_t bytes = memory_used();
    rank_barrier(rank);
    return bytes;
}

/* On a GPU they must be in its own memory, and made by VMM. */
static bool arenas_can_go(void)
{
    const char *no_peers = getenv("NCCL_P2P_DISABLE"), *vmm = getenv("NCCL_CUMEM_ENABLE");
    return !on_gpu() ||
           ((!no_peers || *no_peers == '0') && (vmm ? *vmm == '1' : device_backend() == DEVICE_CUDA));
}

static void cycle_check(struct context *context)
{
    ncclComm_t comm = context->comm;
    int64_t suspendable = (int64_t)stat_of(comm, ncclStatGpuMemSuspend),
            before = memory_used_by_all(context->rank);

    CHECK_EQ(stat_of(comm, ncclStatGpuMemSuspended), 0);
    CHECK_NCCL(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    int64_t during = memory_used();
    CHECK_EQ(stat_of(comm, ncclStatGpuMemSuspended), 1);
    CHECK_EQ(stat_of(comm, ncclStatGpuMemSuspend), suspendable);
    CHECK_EQ(stat_of(comm, ncclStatGpuMemTotal), suspendable + stat_of(comm, ncclStatGpuMemPersist));
    if (on_gpu())
        CHECKF(before - during >= suspendable || !suspendable, "%lld of %lld bytes were freed",
               (long long)(before - during), (long long)suspendable);
    else
        CHECKF(before - during > 256 * (int64_t)KIB &&
                   during <= context->count * (int64_t)stat_of(comm, ncclStatGpuMemPersist),
               "%lld of %lld bytes are left", (long long)during, (long long)before);

    CHECK_NCCL(ncclCommResume(comm));
    CHECK_EQ(stat_of(comm, ncclStatGpuMemSuspended), 0);
    int64_t after = memory_used_by_all(context->rank);
    CHECK(!on_gpu() || !suspendable || after - during >= suspendable);
}

static void cycles_check(struct rank *rank)
{
    struct context context = context_open(rank);
    uint64_t suspendable = stat_of(context.comm, ncclStatGpuMemSuspend);

    CHECK(stat_of(context.comm, ncclStatGpuMemPersist) > 0);
    if (arenas_can_go())
        CHECK(suspendable >= 512 * KIB);
    else if (!job_spans_nodes(rank->job))
        CHECK_EQ(suspendable, 0);
    for (int cycle = 0; cycle < 3; cycle++) {
        context_exercise(&context);
        cycle_check(&context);
    }
    context_exercise(&context);
    context_close(&context);
}

Test(suspend, frees_what_it_reports)
{
    processes_run(3, cycles_check);
}

Test(suspend, frees_across_nodes)
{
    nodes_run(2, 3, cycles_check);
}

Test(suspend, frees_with_ranks_as_threads)
{
    job_finish(job_start(
        &(struct job_options){.ranks = 3, .body = cycles_check, .seconds = JOB_SECONDS, .threads = true}));
}

Test(suspend, reports_legacy_memory_as_staying)
{
    SKIP_ON_HOST("host has one kind of memory");
    setenv("NCCL_CUMEM_ENABLE", "0", 1);
    processes_run(2, cycles_check);
}

static void *registered_take(const struct allocator *allocator, struct context *context, size_t bytes)
{
    void *memory = NULL, *handle = NULL;
    (void)allocator;
    CHECK_NCCL(ncclMemAlloc(&memory, bytes));
    CHECK_NCCL(ncclCommRegister(context->comm, memory, bytes, &handle));
    return memory;
}

/* Each rank puts its number into the next one's window. */
static void ring_put(struct context *context, int *memory, ncclWindow_t window, int value)
{
    context_upload(context, memory, &value, sizeof value);
    CHECK_NCCL(ncclPutSignal(memory, 1, ncclInt32, (context->index + 1) % context->count, window,
                             sizeof value, 0, 0, 0, context->comm, context->stream));
}

static int ring_await(struct context *context, const int *memory)
{
    ncclWaitSignalDesc_t wait = {.opCnt = 1, .peer = (context->index + context->count - 1) % context->count};
    int value = 0;
    CHECK_NCCL(ncclWaitSignal(1, &wait, context->comm, context->stream));
    context_wait(context);
    context_download(context, &value, memory + 1, sizeof value);
    return value;
}

static void cycle(struct context *context)
{
    CHECK_NCCL(ncclCommSuspend(context->comm, NCCL_SUSPEND_MEM));
    CHECK_NCCL(ncclCommResume(context->comm));
}

/* The first signal is sent before a cycle, and waited for after it. */
static void window_check(struct context *context)
{
    ncclWindow_t window = NULL;
    void *memory = NULL;
    CHECK_NCCL(ncclMemAlloc(&memory, WINDOW_BYTES));
    CHECK_NCCL(ncclCommWindowRegister(context->comm, memory, WINDOW_BYTES, &window, NCCL_WIN_COLL_SYMMETRIC));
    for (int round = 1; round <= 2; round++) {
        ring_put(context, memory, window, 100 * round + (context->index + 1) % context->count);
        if (round == 1)
            cycle(context);
        CHECK_EQ(ring_await(context, memory), 100 * round + context->index);
        rank_barrier(context->rank);
    }
    CHECK_NCCL(ncclCommWindowDeregister(context->comm, window));
}

/* Work that is still in flight when the call is made ends first. */
static void trial_check(struct context *context, const struct test_case *test)
{
    struct trial *trial = trial_open(context, test);
    struct device_graph *graph = NULL;
    if (on_gpu()) {
        CHECK_DEVICE(device_capture_begin(context->stream));
        trial_enqueue(trial);
        CHECK_DEVICE(device_capture_end(context->stream, &graph));
    }
    for (int round = 0; round < 3; round++) {
        trial_reload(trial);
        if (graph && round != 1)
            CHECK_DEVICE(device_graph_launch(graph, context->stream));
        else
            trial_enqueue(trial);
        cycle(context);
        trial_verify(trial);
    }
    device_graph_free(graph);
    trial_close(trial);
}

static void survivors_check(struct rank *rank)
{
    static const struct allocator registered = {.take = registered_take};
    struct context context = context_open(rank);

    trial_check(&context, &(struct test_case){ALL_REDUCE, ncclFloat32, .count = 9});
    trial_check(&context, &(struct test_case){EXCHANGE, ncclInt32, .count = 70001});
    trial_check(&context, &(struct test_case){ALL_REDUCE, ncclInt32, .count = 150001,
                                              .allocators = {&registered, &registered}});
    window_check(&context);
    context_close(&context);
}

Test(suspend, keeps_graphs_registrations_windows_and_signals)
{
    processes_run(3, survivors_check);
}

static void refusals_check(struct rank *rank)
{
    struct context context = context_open(rank);
    ncclComm_t comm = context.comm;
    ncclWindow_t window;
    uint64_t value;

    CHECK_REFUSED(ncclCommSuspend(NULL, NCCL_SUSPEND_MEM), ncclInvalidArgument, "comm is NULL");
    CHECK_REFUSED(ncclCommSuspend(comm, 2), ncclInvalidArgument, "flags");
    CHECK_REFUSED(ncclCommResume(comm), ncclInvalidUsage, "not suspended");
    CHECK_REFUSED(ncclCommMemStats(comm, 4, &value), ncclInvalidArgument, "stat 4");
    CHECK_REFUSED(ncclCommMemStats(comm, ncclStatGpuMemTotal, NULL), ncclInvalidArgument, "value");
    CHECK_NCCL(ncclCommSuspend(comm, 0));
    CHECK_EQ(stat_of(comm, ncclStatGpuMemSuspended), 0);

    /* A group's operations come after its suspension. */
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(element_sum(&context, ncclInt8));
    CHECK_NCCL(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    CHECK_REFUSED(ncclGroupEnd(), ncclInvalidUsage, "suspended");

    CHECK_REFUSED(ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclInvalidUsage, "suspended already");
    CHECK_REFUSED(ncclAllGather(NULL, NULL, 0, ncclInt8, comm, context.stream), ncclInvalidUsage,
                  "ncclCommResume");
    CHECK_REFUSED(ncclSignal(0, 0, 0, 0, comm, context.stream), ncclInvalidUsage, "suspended");
    CHECK_REFUSED(ncclCommWindowRegister(comm, &value, sizeof value, &window, 0), ncclInvalidUsage,
                  "suspended");

    struct context child = context_split(&context, 0, 0);
    context_exercise(&child);
    CHECK_NCCL(ncclCommResume(comm));
    context_exercise(&context);
    CHECK_NCCL(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    context_close(&context);
    context_exercise(&child);
    context_close(&child);
}

Test(suspend, refuses_work_but_can_be_split_and_destroyed)
{
    processes_run(2, refusals_check);
}

static void flags_differ(struct rank *rank)
{
    struct context context = context_open(rank);

    CHECK_REFUSED(ncclCommSuspend(context.comm, rank->index ? 2 : NCCL_SUSPEND_MEM), ncclInvalidArgument,
                  "flags");
    CHECK_REFUSED(ncclCommSuspend(context.comm, rank->index ? 0 : NCCL_SUSPEND_MEM), ncclInvalidUsage,
                  "other flags");
    CHECK_EQ(stat_of(context.comm, ncclStatGpuMemSuspended), 0);
    context_exercise(&context);
    context_close(&context);
}

Test(suspend, fails_on_every_rank_if_one_has_other_flags)
{
    processes_run(2, flags_differ);
}

static void settled_await(ncclComm_t comm)
{
    ncclResult_t state = ncclInProgress;
    for (; state == ncclInProgress; clock_sleep(0.001))
        CHECK_NCCL(ncclCommGetAsyncError(comm, &state));
    CHECK_NCCL(state);
}

static void background_check(struct rank *rank)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm = NULL;

    config.blocking = 0;
    context_choose_device(rank->index);
    CHECK_EQ(ncclCommInitRankConfig(&comm, rank->count, context_share_id(rank), rank->index, &config),
             ncclInProgress);
    settled_await(comm);
    /* Rank 0's call returns before rank 1 has made its own. */
    job_await(rank->job, EVENT_CALLING, (unsigned)rank->index);
    CHECK_EQ(ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclInProgress);
    job_post(rank->job, EVENT_CALLING);
    settled_await(comm);
    CHECK_EQ(stat_of(comm, ncclStatGpuMemSuspended), 1);
    CHECK_EQ(ncclCommResume(comm), ncclInProgress);
    settled_await(comm);

    struct context context = context_adopt(rank, comm);
    context_exercise(&context);
    context_close(&context);
}

Test(suspend, goes_on_in_the_background_if_non_blocking)
{
    processes_run(2, background_check);
}

static void one_thread_check(struct rank *rank)
{
    int device = context_choose_device(0);
    ncclComm_t comms[2];
    struct context contexts[2];
    struct trial *trials[2];

    CHECK_NCCL(ncclCommInitAll(comms, 2, (int[]){device, device}));
    CHECK_NCCL(ncclGroupStart());
    for (int i = 0; i < 2; i++) {
        CHECK_NCCL(ncclCommSuspend(comms[i], NCCL_SUSPEND_MEM));
        CHECK_NCCL(ncclCommResume(comms[i]));
    }
    CHECK_NCCL(ncclGroupEnd());
    for (int i = 0; i < 2; i++) {
        contexts[i] = context_adopt(rank, comms[i]);
        trials[i] = trial_open(&contexts[i], &(struct test_case){ALL_REDUCE, ncclInt32, .count = 50001});
    }
    CHECK_NCCL(ncclGroupStart());
    for (int i = 0; i < 2; i++)
        trial_enqueue(trials[i]);
    CHECK_NCCL(ncclGroupEnd());
    for (int i = 0; i < 2; i++)
        trial_finish(trials[i]);
    for (int i = 0; i < 2; i++)
        context_close(&contexts[i]);
}

Test(suspend, one_thread_groups_its_ranks)
{
    processes_run(1, one_thread_check);
}

/* The last rank dies while the others wait for it, in ncclCommResume if the argument says so. */
static void death_check(struct rank *rank)
{
    struct context context = context_open(rank);
    bool suspended = *(const bool *)rank->argument;
    int last = rank->count - 1;
    ncclComm_t shrunk = NULL;

    if (suspended)
        CHECK_NCCL(ncclCommSuspend(context.comm, NCCL_SUSPEND_MEM));
    job_post(rank->job, EVENT_CALLING);
    if (rank->index == last) {
        job_await(rank->job, EVENT_CALLING, (unsigned)rank->count);
        clock_sleep(0.02);
        job_kill(rank->job, last);
    }
    CHECK_REFUSED(suspended ? ncclCommResume(context.comm) : ncclCommSuspend(context.comm, NCCL_SUSPEND_MEM),
                  ncclRemoteError, "rank 2");
    CHECK_EQ(stat_of(context.comm, ncclStatGpuMemSuspended), suspended);
    CHECK_NCCL(ncclCommShrink(context.comm, &last, 1, &shrunk, NULL, NCCL_SHRINK_ABORT));
    context_close(&context);
    context = context_adopt(rank, shrunk);
    context_exercise(&context);
    context_close(&context);
}

/* Tests that kill a rank belong to that suite, which runs without MPS. */
Test(faults, a_death_ends_suspending_and_resuming, .timeout = TEST_SECONDS)
{
    for (int suspended = 0; suspended < 2; suspended++)
        job_finish(job_start(&(struct job_options){
            .ranks = 3, .body = death_check, .argument = &(bool){suspended}, .seconds = JOB_SECONDS}));
}
