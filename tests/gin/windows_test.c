/* ncclPutSignal, ncclSignal and ncclWaitSignal. Rank r's sources hold the data of key r. */
#include "tests/gin/gin.h"

#include <string.h>

#include "tests/support/clock.h"

TestSuite(windows, .timeout = TEST_SECONDS);

enum { BLANK = 1000, GAP = 64 };

static int ring(const struct context *context, int steps)
{
    return (context->index + context->count + steps) % context->count;
}

static void all_await(struct context *context, int signals)
{
    ncclWaitSignalDesc_t wanted[JOB_MAX_RANKS];

    for (int peer = 0; peer < context->count; peer++)
        wanted[peer] = (ncclWaitSignalDesc_t){.opCnt = signals, .peer = peer};
    CHECK_NCCL(ncclWaitSignal(context->count, wanted, context->comm, context->stream));
}

/* A block to every rank, checked after the wait alone. `skew` is how the two sides' alignments differ. */
static void exchange(struct context *context, enum memory_kind kind, size_t size, size_t skew, bool grouped)
{
    size_t stride = (size + GAP + 15) / 16 * 16, me = (size_t)context->index;
    struct area source = window_area(context, kind, stride, me);
    struct area target = window_area(context, kind, (size_t)context->count * stride, BLANK);

    if (grouped)
        CHECK_NCCL(ncclGroupStart());
    for (int peer = 0; peer < context->count; peer++) {
        CHECK_NCCL(window_put(context, &source, 3, size, peer, &target, me * stride + 3 + skew));
        area_expect(&target, (size_t)peer * stride + 3 + skew, (uint64_t)peer, 3, size);
    }
    all_await(context, 1);
    if (grouped)
        CHECK_NCCL(ncclGroupEnd());
    context_wait(context);
    area_check(&target);
    window_retire(context, &target);
    window_retire(context, &source);
}

static void sizes(struct context *context)
{
    for (size_t index = 0; index < COUNT(test_sizes); index++) {
        exchange(context, MEMORY_LIBRARY, test_sizes[index], 0, false);
        exchange(context, MEMORY_LIBRARY, test_sizes[index], 4, true);
    }
    for (size_t skew = 0; skew < 3; skew++) {
        exchange(context, MEMORY_LIBRARY, 1 + skew, skew, false);
        exchange(context, MEMORY_LIBRARY, 70001, skew, true);
    }
    exchange(context, device_backend() == DEVICE_HOST ? MEMORY_MEMFD : MEMORY_PLAIN, 64 * KIB, 16, false);
    if (device_backend() != DEVICE_HIP) /* whose VMM is shared only from release 7.12 */
        exchange(context, MEMORY_SEGMENTS, 64 * KIB, 0, false);
}

TEST_PLACED(windows, puts_to_every_rank, comm_run, sizes)

/* Counts are in elements, and a put of none only signals. */
static void elements(struct context *context)
{
    struct area area = window_area(context, MEMORY_LIBRARY, 4 * KIB, (uint64_t)context->index);

    CHECK_NCCL(ncclPutSignal(area.base, 5, ncclFloat64, ring(context, 1), area.handle, KIB, 0, 0, 0,
                             context->comm, context->stream));
    CHECK_NCCL(ncclPutSignal(NULL, 0, ncclFloat16, ring(context, 1), area.handle, 4 * KIB, 0, 0, 0,
                             context->comm, context->stream));
    CHECK_NCCL(signals_await(context, ring(context, -1), 2));
    area_expect(&area, KIB, (uint64_t)ring(context, -1), 0, 40);
    window_retire(context, &area);
}

TEST_PLACED(windows, counts_are_elements, comm_run, elements)

/* It needs no window. The last wait is one signal short until its sender has noted the time. */
static void counting(struct context *context)
{
    enum { GROUPED = 1500, SINGLE = 50, LATE = 0 };
    struct job *job = context->rank->job;

    CHECK_NCCL(ncclGroupStart());
    for (int index = 0; index < GROUPED; index++)
        CHECK_NCCL(signal_send(context, ring(context, 1)));
    CHECK_NCCL(ncclGroupEnd());
    for (int index = 0; index < SINGLE; index++)
        CHECK_NCCL(signal_send(context, ring(context, 1)));
    CHECK_NCCL(signals_await(context, ring(context, -1), 7));
    CHECK_NCCL(signals_await(context, ring(context, -1), GROUPED + SINGLE - 8));
    context_wait(context);
    rank_barrier(context->rank);

    if (context->index == 0) {
        clock_sleep(0.1);
        job_post(job, LATE);
    } else {
        CHECK_NCCL(signals_await(context, ring(context, -1), 2));
        context_wait(context);
        CHECK_EQ(job_posted(job, LATE), 1);
    }
    CHECK_NCCL(signal_send(context, ring(context, 1)));
    if (context->index == 0)
        CHECK_NCCL(signals_await(context, ring(context, -1), 2));
}

TEST_PLACED(windows, signals_are_counted_exactly, comm_run, counting)

/* Rank 0's block goes round the ring and on, one cell further each time, with no wait on the host. */
static void relay_enqueue(struct context *context, const struct area *area, size_t cell, int laps)
{
    for (int hop = 0; hop < laps * context->count; hop++) {
        if (hop % context->count == context->index)
            CHECK_NCCL(window_put(context, area, (size_t)hop * cell, cell, ring(context, 1), area,
                                  (size_t)(hop + 1) * cell));
        else if (hop % context->count == ring(context, -1))
            CHECK_NCCL(signals_await(context, ring(context, -1), 1));
    }
}

static void relay_expect(struct context *context, struct area *area, size_t cell, int laps, uint64_t key)
{
    for (int hop = ring(context, -1); hop < laps * context->count; hop += context->count)
        area_expect(area, (size_t)(hop + 1) * cell, key, 0, cell);
}

static void relay(struct context *context)
{
    enum { LAPS = 4, CELL = 64 * 1024 };

    for (int grouped = 0; grouped < 2; grouped++) {
        struct area area = window_area(context, MEMORY_LIBRARY, (size_t)(LAPS * context->count + 1) * CELL,
                                       (uint64_t)context->index);
        if (grouped)
            CHECK_NCCL(ncclGroupStart());
        relay_enqueue(context, &area, CELL, LAPS);
        if (grouped)
            CHECK_NCCL(ncclGroupEnd());
        relay_expect(context, &area, CELL, LAPS, 0);
        window_retire(context, &area);
    }
}

TEST_PLACED(windows, a_put_follows_the_wait_before_it, comm_run, relay)

/* The source is filled before the put and wiped after it, and a collective reads the target: all in order. */
static void stream_order(struct context *context)
{
    size_t size = 256 * KIB;
    struct area source = window_area(context, MEMORY_LIBRARY, size, 0);
    struct area target = window_area(context, MEMORY_LIBRARY, size, BLANK);

    for (int round = 1; round <= 4; round++) {
        CHECK_DEVICE(device_memset_async(source.base, round * (context->index + 1), size, context->stream));
        if (round % 2)
            CHECK_NCCL(ncclGroupStart());
        CHECK_NCCL(window_put(context, &source, 0, size, ring(context, 1), &target, 0));
        CHECK_NCCL(signals_await(context, ring(context, -1), 1));
        CHECK_NCCL(ncclAllReduce(target.base, target.base, size, ncclUint8, ncclSum, context->comm,
                                 context->stream));
        if (round % 2)
            CHECK_NCCL(ncclGroupEnd());
        CHECK_DEVICE(device_memset_async(source.base, 0, size, context->stream));
        context_wait(context);
        memset(target.model, round * context->count * (context->count + 1) / 2, size);
        area_check(&target);
        rank_barrier(context->rank);
    }
    memset(source.model, 0, size);
    window_retire(context, &target);
    window_retire(context, &source);
}

TEST_PLACED(windows, in_order_with_copies_and_collectives, comm_run, stream_order)

/* The graph's counts go on from those of eager calls, and it keeps the windows that it names. */
static void replay(struct context *context)
{
    enum { CELL = 64 * 1024 };
    struct area area = window_area(context, MEMORY_LIBRARY, (size_t)(context->count + 1) * CELL, BLANK);
    struct device_graph *graph;

    CHECK_DEVICE(device_capture_begin(context->stream));
    relay_enqueue(context, &area, CELL, 1);
    CHECK_DEVICE(device_capture_end(context->stream, &graph));
    for (uint64_t round = 0; round < 6; round++) {
        if (context->index == 0) {
            area_expect(&area, 0, round, 0, CELL);
            context_upload(context, area.base, area.model, CELL);
        }
        if (round == 4)
            CHECK_NCCL(ncclCommWindowDeregister(context->comm, area.handle));
        if (round == 2)
            relay_enqueue(context, &area, CELL, 1);
        else
            CHECK_DEVICE(device_graph_launch(graph, context->stream));
        context_wait(context);
        relay_expect(context, &area, CELL, 1, round);
        area_check(&area);
        rank_barrier(context->rank);
    }
    device_graph_free(graph);
    area_free(&area);
}

static void graph_run(int nodes, void (*body)(struct context *context))
{
    if (device_probe() == DEVICE_HOST)
        cr_skip_test("only GPUs have graphs");
    comm_run(nodes, body);
}

TEST_PLACED(windows, graphs_replay, graph_run, replay)

/* Both ends let go of their windows while a wait holds the put back. */
static void deregistering(struct context *context)
{
    struct area source = window_area(context, MEMORY_LIBRARY, 64 * KIB, (uint64_t)context->index);
    struct area target = window_area(context, MEMORY_LIBRARY, 64 * KIB, BLANK);

    CHECK_NCCL(ncclGroupStart());
    if (context->index > 0)
        CHECK_NCCL(signals_await(context, ring(context, -1), 1));
    else
        clock_sleep(0.1);
    CHECK_NCCL(window_put(context, &source, 0, source.size, ring(context, 1), &target, 0));
    if (context->index == 0)
        CHECK_NCCL(signals_await(context, ring(context, -1), 1));
    CHECK_NCCL(ncclCommWindowDeregister(context->comm, source.handle));
    CHECK_NCCL(ncclGroupEnd());
    CHECK_NCCL(ncclCommWindowDeregister(context->comm, target.handle));
    context_wait(context);
    area_expect(&target, 0, (uint64_t)ring(context, -1), 0, target.size);
    area_check(&target);
    area_free(&target);
    area_free(&source);
}

TEST_PLACED(windows, deregistering_with_work_in_flight, comm_run, deregistering)

/* Rank 0's wait comes first in the group, and only rank 1's later put can end it. */
static void one_thread(struct rank *rank)
{
    struct context contexts[2];
    struct area areas[2];
    ncclWindow_t windows[2];
    ncclComm_t comms[2];

    int devices[] = {context_choose_device(0), context_choose_device(1)};
    CHECK_NCCL(ncclCommInitAll(comms, 2, devices));
    CHECK_NCCL(ncclGroupStart());
    for (int index = 0; index < 2; index++) {
        contexts[index] = context_adopt(rank, comms[index]);
        areas[index] = area_new(MEMORY_LIBRARY, 12 * KIB, (uint64_t)index);
        CHECK_NCCL(ncclCommWindowRegister(comms[index], areas[index].base, 12 * KIB, &windows[index], 0));
    }
    CHECK_NCCL(ncclGroupEnd());

    CHECK_NCCL(ncclGroupStart());
    for (int index = 0; index < 2; index++) {
        areas[index].handle = windows[index];
        size_t from = index == 0 ? 4 * KIB : 0;
        if (index == 0)
            CHECK_NCCL(signals_await(&contexts[0], 1, 1));
        CHECK_NCCL(window_put(&contexts[index], &areas[index], from, 4 * KIB, 1 - index, &areas[index],
                              from + 4 * KIB));
        area_expect(&areas[1 - index], from + 4 * KIB, 1, 0, 4 * KIB);
    }
    CHECK_NCCL(signals_await(&contexts[1], 0, 1));
    CHECK_NCCL(ncclGroupEnd());
    for (int index = 2; index-- > 0;) {
        window_retire(&contexts[index], &areas[index]);
        context_close(&contexts[index]);
    }
}

Test(windows, one_thread_drives_two_ranks)
{
    job_finish(placed_start(1, 1, one_thread, NULL));
}
