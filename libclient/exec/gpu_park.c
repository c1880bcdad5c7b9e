#include "libclient/exec/gpu_park.h"

#include <sys/param.h>

#include "ipc/status_departure.h"
#include "libclient/exec/gpu.h"
#include "libclient/exec/stream_writer.h"
#include "libclient/runtime/error.h"

enum {
    /* A longer operation spins for the rest, rather than fill the stream's queue and block its caller. */
    MOST_ROUNDS = 160,

    /* A wait costs the GPU's other work a tenth or so of its length, so this much repays a second round. */
    WAIT_FOR_ROUND_US = 100,
    MOST_CREDIT = 1000,
    CREDIT_FOR_GRAPHS = 20,
    LARGE_IN_GRAPH_BYTES = 16 << 20,
};

/* In a graph, which cannot adapt, the second round must be a small part of the operation, or the operation
 * a receive, which often comes early. */
static bool batch_has_large_work(const struct batch *batch)
{
    bool is_captured = batch->engine->capture.active;

    for (uint32_t first = 0; first < batch->work_count; first = batch->works[first].queue_end) {
        const struct work *work = &batch->works[first];
        if (work_is_large(work) && !work->wait_us &&
            (!is_captured || work->total >= LARGE_IN_GRAPH_BYTES || work_family(batch->works) == FAMILY_RECV))
            return true;
    }
    return false;
}

/*
 * A second round delays a punctual operation by microseconds, so recent waits must have paid for it. The
 * first capture decides for all, since a graph can be updated only from one of the same shape.
 */
static bool credit_take(struct engine *engine)
{
    struct gpu_parking *parking = &engine->parking;
    uint64_t late_us = __atomic_exchange_n(&engine->status->late, 0, __ATOMIC_RELAXED) /
                       engine->arguments.launch.context.ticks_per_us;

    parking->credit = (uint32_t)MIN(parking->credit + late_us / WAIT_FOR_ROUND_US, MOST_CREDIT);
    if (engine->capture.active) {
        parking->in_graphs =
            parking->has_captured ? parking->in_graphs : parking->credit >= CREDIT_FOR_GRAPHS;
        parking->has_captured = true;
        return parking->in_graphs;
    }
    if (!parking->credit)
        return false;
    parking->credit--;
    return true;
}

bool gpu_park_wanted(const struct batch *batch)
{
    struct engine *engine = batch->engine;
    const struct tuning *tuning = &engine->planner->tuning;

    if (engine->queue)
        return tuning->streams_may_wait && batch->work_count == 1 &&
               work_family(batch->works) == FAMILY_COLLECTIVE && batch->works->channels > 1 &&
               !engine->capture.active && batch_has_large_work(batch) && credit_take(engine);
    if (engine->stream_watch.ranks == 1)
        return false;
    if (!tuning->run_at_once)
        return true;
    return tuning->streams_may_wait && !tuning->sizes_may_differ && batch_has_large_work(batch) &&
           credit_take(engine);
}

/* Ranks that take turns need at most one round for each wait, and none if they run ahead. */
static uint32_t rounds_count(const struct batch *batch)
{
    struct engine *engine = batch->engine;
    uint64_t waits = 0, channels = 0;

    if (engine->queue)
        return 2;
    for (uint32_t first = 0; first < batch->work_count; first = batch->works[first].queue_end)
        channels += queue_channels(batch->works, first);
    for (const struct work *work = batch->works; work < batch->works + batch->work_count; work++)
        waits += work->wait_us ? 0 : divide_up(work->span, MAX(work->chunk, 1)) + work->schedule->depth;
    if (!waits || (!engine->capture.active && !gpu_share_claim_queue(&engine->share)))
        return 1;
    if (engine->planner->tuning.run_at_once)
        return 2;
    return (uint32_t)MIN(waits * divide_up(channels, engine->arguments.launch.blocks) + 1, MOST_ROUNDS);
}

/* Waits for the doorbells that the batch's queues can need, or else clears them. */
static void doorbells_enqueue(const struct batch *batch, struct stream_writer *stream, bool waits)
{
    const struct launch_context *context = &batch->engine->arguments.launch.context;
    struct rank_flags *own = context->flags + context->rank;
    void (*enqueue)(struct stream_writer *, uint64_t *, uint64_t) = waits ? stream_await : stream_write;

    for (uint32_t first = 0; first < batch->work_count; first = batch->works[first].queue_end) {
        const struct work *work = &batch->works[first];
        uint32_t family = work_family(work);
        for (uint32_t peer = 0; peer < context->layout.ranks; peer++)
            if (peer != context->rank && (family == FAMILY_COLLECTIVE || peer == work->signature.root))
                enqueue(stream, &own->doorbells[family][peer], waits);
    }
    enqueue(stream, &own->any_doorbell, waits);
    if (waits)
        stream_write(stream, &own->parked, 0);
}

ncclResult_t gpu_park_launch(const struct batch *batch, const struct gpu_kernel *kernel, void *event)
{
    struct engine *engine = batch->engine;
    struct launch *launch = &engine->arguments.launch;
    struct stream_writer stream;
    ncclResult_t result = engine->queue ? ncclSuccess : stream_watch_add(&engine->stream_watch);

    stream_open(&stream, engine->stream_ops, engine->stream);
    for (uint32_t round = 0, rounds = rounds_count(batch); round < rounds && result == ncclSuccess; round++) {
        bool is_last = round + 1 == rounds;
        if (round > 0 && !engine->queue)
            doorbells_enqueue(batch, &stream, true);
        if (!is_last && !engine->queue)
            doorbells_enqueue(batch, &stream, false);
        launch->round = ROUND_ANY | (round > 0 ? ROUND_RESUMES : 0) | (is_last ? 0 : ROUND_PARKS);
        result = stream_flush(&stream, NULL);
        if (result == ncclSuccess)
            result = gpu_launch(kernel, launch->blocks, GPU_THREADS, &engine->arguments, engine->stream,
                                is_last ? event : NULL);
        /* The rounds that are in the stream could park for good. */
        if (result != ncclSuccess && round > 0)
            status_set_error(engine->status, FAILURE_WORD(FAILURE_ABORTED, launch->context.rank));
    }
    launch->round = 0;
    return result;
}
