/* Windows within one node. */
#include "tests/registration/registration.h"

#include "tests/support/ferryctl.h"

#include <stdio.h>

TestSuite(windows, .timeout = TEST_SECONDS, .init = log_keep);

/* Its types belong to the device API. */
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const void *requirements, void *device_comm);

static void window_check_base(ncclComm_t comm, ncclWindow_t window, const void *expected)
{
    void *base = &base;

    CHECK_NCCL(ncclWinGetUserPtr(comm, window, &base));
    CHECK(base == expected);
}

/* No test waits for a window to be ready: it is so on return. */
static void collectives_check(struct context *context, enum memory_kind kind)
{
    static const enum collective collectives[] = {ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER};
    size_t size = large_room(context) + (size_t)context->index * 4 * KIB;
    struct buffer in = buffer_new(kind, size), out = buffer_new(kind, size);
    ncclWindow_t windows[] = {buffer_window(context, &in), buffer_window(context, &out)};

    for (int which = 0; which < 3; which++) {
        for (int mix = 4; mix >= 0; mix--) {
            struct test_case test =
                case_between(collectives[which], large_bytes(), mix & 5 ? &in : NULL, mix & 2 ? &out : NULL);
            test.in_place = mix == 4;
            bool lends = case_lends(context, &test);
            CHECKF(mix == 2 || lends == (mix != 0), "%s in mix %d %s zero-copy", case_name(&test).text, mix,
                   lends ? "was" : "was not");
            test.count = 37;
            case_check(context, &test);
        }
    }
    for (int i = 0; i < 2; i++)
        CHECK_NCCL(ncclCommWindowDeregister(context->comm, windows[i]));
    listings_await(NULL, 0);
    buffer_free(&in);
    buffer_free(&out);
}

static void segments_check(struct context *context, uint64_t on_host)
{
    struct buffer buffer = buffer_of_segments(6, large_bytes() / 2, on_host);
    int lines = log_count("window", "numSegments 6");
    ncclWindow_t window = buffer_window(context, &buffer);

    CHECK(halves_lend(context, &buffer));
    CHECK(log_count("window", "numSegments 6") > lines);
    CHECK_EQ(listing_await(buffer.base, "ready").segments, 6);
    CHECK_NCCL(ncclCommWindowDeregister(context->comm, window));
    listings_await(NULL, 0);
    buffer_free(&buffer);
}

static void collectives(struct context *context)
{
    collectives_check(context, MEMORY_LIBRARY);
    if (device_backend() != DEVICE_HOST)
        collectives_check(context, MEMORY_PLAIN);
    if (segments_are_shared())
        segments_check(context, 0);
}

Test(windows, collectives_with_both_buffers_in_windows_one_or_neither)
{
    segments_are_shared();
    neighbours_run(4, collectives);
}

static void elastic(struct context *context)
{
    segments_check(context, 0x12);
    segments_check(context, context->index == 0 ? 0x3f : 0x01);
}

Test(windows, elastic)
{
    SKIP_ON_HOST("all memory of the host back end is located on the host");
    SKIP_WITHOUT_SEGMENTS();
    neighbours_run(2, elastic);
}

/* Only the last rank is at fault, and gets `result` with `cause`. */
static void refusal_check(struct context *context, const struct buffer *good, void *base, size_t size,
                          int flags, const char *cause)
{
    ncclWindow_t window = (ncclWindow_t)context;
    char culprit[32];

    snprintf(culprit, sizeof(culprit), "rank %d", context->count - 1);
    if (context->index == context->count - 1) {
        CHECK_REFUSED(ncclCommWindowRegister(context->comm, base, size, &window, flags), ncclInvalidArgument,
                      cause);
    } else {
        CHECK(ncclCommWindowRegister(context->comm, good->base, good->size, &window, 0) != ncclSuccess);
        CHECK_CONTAINS(ncclGetLastError(NULL), culprit);
    }
    CHECK(!window);
    listings_await(NULL, 0);
}

static void one_fails(struct context *context)
{
    struct buffer good = buffer_new(MEMORY_LIBRARY, 2 * large_room(context));
    void *heap = malloc(MIB);

    refusal_check(context, &good, NULL, MIB, 0, "buff");
    refusal_check(context, &good, good.base, 0, 0, "size");
    refusal_check(context, &good, good.base, good.size, 1 << 20, "winFlags");
    refusal_check(context, &good, heap, MIB, 0, "cannot map");
    if (device_backend() != DEVICE_HOST && segments_are_shared()) {
        struct buffer mixed = buffer_of_segments(2, MIB, 2);
        refusal_check(context, &good, mixed.base, mixed.size, 0, "NCCL_ELASTIC_BUFFER_REGISTER");
        buffer_free(&mixed);
    }
    buffer_window(context, &good);
    CHECK(halves_lend(context, &good));
    buffer_free(&good);
    free(heap);
}

Test(windows, a_failure_on_one_rank_is_a_failure_on_all)
{
    segments_are_shared();
    setenv("NCCL_ELASTIC_BUFFER_REGISTER", "0", 1);
    neighbours_run(3, one_fails);
}

static long long daemon_segments(void)
{
    json_t *status = ferryctl_json("status");
    long long segments = json_member_integer(status, "segments");

    json_decref(status);
    return segments;
}

static int pointer_compare(const void *a, const void *b)
{
    uintptr_t left = *(const uintptr_t *)a, right = *(const uintptr_t *)b;
    return (left > right) - (left < right);
}

static void thousands(struct context *context)
{
    enum { COUNT = 3000, GROUP = 100 };
    static ncclWindow_t windows[2 * COUNT];
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, (size_t)COUNT * NCCL_WIN_REQUIRED_ALIGNMENT);

    for (size_t first = 0; first < COUNT; first += GROUP) {
        CHECK_NCCL(ncclGroupStart());
        for (size_t i = first; i < first + GROUP; i++)
            CHECK_NCCL(ncclCommWindowRegister(context->comm, buffer.base + i * NCCL_WIN_REQUIRED_ALIGNMENT, 4,
                                              &windows[i], NCCL_WIN_COLL_SYMMETRIC));
        CHECK_NCCL(ncclGroupEnd());
    }
    listings_await("ready", COUNT);
    CHECK_EQ(daemon_segments(), context->count);
    rank_barrier(context->rank);

    /* The ranks take turns to deregister, which therefore waits for nobody. */
    job_await(context->rank->job, 0, (unsigned)context->index);
    for (size_t i = 0; i < COUNT; i++) {
        window_check_base(context->comm, windows[i], buffer.base + i * NCCL_WIN_REQUIRED_ALIGNMENT);
        CHECK_NCCL(ncclCommWindowDeregister(context->comm, windows[i]));
    }
    job_post(context->rank->job, 0);

    for (size_t i = COUNT; i < 2 * (size_t)COUNT; i++) {
        windows[i] = buffer_window(context, &buffer);
        if (i > COUNT)
            CHECK_NCCL(ncclCommWindowDeregister(context->comm, windows[i]));
    }
    listings_await(NULL, 1);
    qsort((void *)windows, 2 * (size_t)COUNT, sizeof(ncclWindow_t), pointer_compare);
    for (size_t i = 1; i < 2 * (size_t)COUNT; i++)
        CHECK(windows[i - 1] && windows[i - 1] != windows[i]);
    rank_barrier(context->rank);
    buffer_free(&buffer);
}

Test(windows, thousands_on_one_allocation_and_thousands_in_turn)
{
    unsetenv("NCCL_DEBUG");
    ranks_run(2, thousands);
}

static void lone_rank(struct context *context)
{
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, 2 * large_room(context));

    buffer_register(context, &buffer);
    window_check_base(context->comm, buffer_window(context, &buffer), buffer.base);
    CHECK(!halves_lend(context, &buffer));
    CHECK_EQ(log_count("IPC", NULL), 0);
    buffer_free(&buffer);
}

static void one_thread(struct context *lone)
{
    enum { RANKS = 3 };
    struct context contexts[RANKS];
    struct buffer buffers[RANKS];
    struct trial *trials[RANKS];
    ncclWindow_t windows[RANKS];
    ncclComm_t comms[RANKS];
    int devices[RANKS];

    lone_rank(lone);
    for (int i = 0; i < RANKS; i++)
        devices[i] = i % device_count();
    CHECK_NCCL(ncclCommInitAll(comms, RANKS, devices));
    for (int i = 0; i < RANKS; i++) {
        contexts[i] = context_adopt(lone->rank, comms[i]);
        buffers[i] = buffer_new(MEMORY_LIBRARY, large_room(&contexts[i]));
        struct test_case test = case_between(ALL_GATHER, large_bytes(), &buffers[i], NULL);
        trials[i] = trial_open(&contexts[i], &test);
    }

    CHECK_NCCL(ncclGroupStart());
    for (int i = 0; i < RANKS; i++)
        CHECK_NCCL(ncclCommWindowRegister(comms[i], buffers[i].base, buffers[i].size, &windows[i],
                                          NCCL_WIN_COLL_SYMMETRIC));
    for (int i = 0; i < RANKS; i++)
        trial_enqueue(trials[i]);
    CHECK_NCCL(ncclGroupEnd());

    for (int i = 0; i < RANKS; i++)
        trial_finish(trials[i]);
    CHECK_EQ(counter_total("zero_copy"), RANKS);
    for (int i = 0; i < RANKS; i++) {
        window_check_base(comms[i], windows[i], buffers[i].base);
        context_close(&contexts[i]);
        buffer_free(&buffers[i]);
    }
}

Test(windows, one_thread_drives_one_rank_or_several)
{
    ranks_run(1, one_thread);
}

static void switched_off(struct context *context)
{
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, 2 * large_room(context));
    ncclWindow_t window = (ncclWindow_t)context;
    static char requirements[1024], device_comm[1024];

    CHECK_NCCL(
        ncclCommWindowRegister(context->comm, buffer.base, buffer.size, &window, NCCL_WIN_COLL_SYMMETRIC));
    CHECK(!window);
    CHECK_EQ(log_count("no window", "NCCL_WIN_ENABLE"), 1);
    window_check_base(context->comm, window, NULL);
    CHECK_REFUSED(ncclDevCommCreate(context->comm, requirements, device_comm), ncclInvalidUsage, NULL);
    CHECK(!halves_lend(context, &buffer));
    CHECK_NCCL(ncclCommWindowDeregister(context->comm, window));

    buffer_register(context, &buffer);
    listing_await(buffer.base, "ready");
    CHECK(halves_lend(context, &buffer));
    buffer_free(&buffer);
}

Test(windows, win_enable_off)
{
    setenv("NCCL_WIN_ENABLE", "0", 1);
    ranks_run(2, switched_off);
}

static void without_vmm(struct context *context)
{
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, 2 * large_room(context));
    ncclWindow_t window = buffer_window(context, &buffer);

    window_check_base(context->comm, window, buffer.base);
    CHECK(halves_lend(context, &buffer));
    CHECK_NCCL(ncclCommWindowDeregister(context->comm, window));
    rank_barrier(context->rank);
    buffer_free(&buffer);
}

Test(windows, work_with_cumem_enable_off)
{
    setenv("NCCL_CUMEM_ENABLE", "0", 1);
    neighbours_run(2, without_vmm);
}

static void off_on_last_rank(struct rank *rank)
{
    ncclWindow_t window = (ncclWindow_t)rank;

    if (rank->index == 1)
        setenv("NCCL_WIN_ENABLE", "0", 1);
    struct context context = context_open(rank);
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, 2 * large_room(&context));

    CHECK_NCCL(ncclCommWindowRegister(context.comm, buffer.base, buffer.size, &window, 0));
    CHECK(!window);
    CHECK_EQ(log_count("no window", "NCCL_WIN_ENABLE is 0 on rank 1"), 1);
    window_check_base(context.comm, window, NULL);
    CHECK(!halves_lend(&context, &buffer));
    buffer_free(&buffer);
    context_close(&context);
}

Test(windows, a_switch_on_one_rank_turns_them_off_on_all)
{
    job_run(2, off_on_last_rank, NULL);
    job_run_on(2, 2, off_on_last_rank, NULL);
}

/* The put shows that the ranks still agree on the keys of windows. */
static void group_fails_on_last_rank(struct rank *rank)
{
    struct context context = context_open(rank);
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, 8 * KIB);
    ncclWindow_t windows[2];
    int peer = 1 - rank->index, received = -1;

    CHECK_NCCL(ncclGroupStart());
    for (int i = 0; i < 2; i++)
        CHECK_NCCL(ncclCommWindowRegister(context.comm, buffer.base, buffer.size, &windows[i], 0));
    if (rank->index == 1)
        CHECK_EQ(ncclBcast(buffer.base, 1, ncclInt8, 7, context.comm, context.stream), ncclInvalidArgument);
    CHECK_REFUSED(ncclGroupEnd(), ncclInvalidArgument, "root");
    CHECK(!windows[0] && !windows[1]);

    windows[0] = buffer_window(&context, &buffer);
    context_upload(&context, buffer.base, &rank->index, sizeof(int));
    CHECK_NCCL(ncclPutSignal(buffer.base, 1, ncclInt32, peer, windows[0], 4 * KIB, 0, 0, 0, context.comm,
                             context.stream));
    CHECK_NCCL(
        ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1, .peer = peer}, context.comm, context.stream));
    context_download(&context, &received, buffer.base + 4 * KIB, sizeof received);
    CHECK_EQ(received, peer);
    rank_barrier(rank);
    context_close(&context);
    buffer_free(&buffer);
}

Test(windows, a_group_that_fails_on_one_rank_fails_its_peers_windows)
{
    job_run(2, group_fails_on_last_rank, NULL);
    job_run_on(2, 2, group_fails_on_last_rank, NULL);
}
