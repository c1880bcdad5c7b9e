/* Launches a kernel for each round of one-sided calls, in order with the communicator's other kernels. */
#include <stdlib.h>

#include "kernels/gpu/one_sided.h"
#include "libclient/exec/gpu.h"
#include "libclient/exec/record.h"
#include "libclient/rma/state.h"
#include "libclient/runtime/error.h"

static uint32_t round_blocks(const struct rma_round *round, uint32_t most)
{
    uint64_t tiles = 0;

    for (const struct rma_op *op = round->ops; op < round->ops + round->count; op++)
        if (op->kind == RMA_COPY)
            tiles += (op->amount + RMA_TILE_BYTES - 1) / RMA_TILE_BYTES;
    return tiles > most ? most : tiles ? (uint32_t)tiles : 1;
}

/* Tells the daemon until when this rank may write to peers' windows, in case one aborts. A graph may be
 * replayed at any time, so it sets no limit. */
static void copies_note(struct status_page *status, const struct rma_launch *launch)
{
    const struct rma_round *round = &launch->round;
    uint64_t until = launch->completed ? launch->completed : UINT64_MAX;

    for (const struct rma_op *op = round->ops; op < round->ops + round->count; op++)
        if (op->kind == RMA_COPY && op->amount && status->copies_until < until)
            __atomic_store_n(&status->copies_until, until, __ATOMIC_SEQ_CST);
}

static ncclResult_t round_launch(struct engine *engine, struct rma_batch *calls)
{
    struct rma_launch launch = {.context = engine->arguments.launch.context};
    uint64_t *enqueued = &engine->status->enqueued, before = *enqueued;

    round_take(&launch.round, calls);
    launch.work_count = launch.round.count;
    launch.blocks = round_blocks(&launch.round, launch.context.layout.collective.channels);
    launch.record = round_summarise(&launch.round);
    if (!engine->capture.active) {
        record_begin(engine->status, &launch.record, false);
        launch.completed = before + launch.work_count;
        __atomic_store_n(enqueued, launch.completed, __ATOMIC_RELEASE);
    }
    copies_note(engine->status, &launch);
    ncclResult_t result = gpu_launch(&calls->rma->kernel, launch.blocks, GPU_THREADS, &launch, engine->stream,
                                     engine->capture.active ? NULL : engine->order.event);
    if (result != ncclSuccess && launch.completed) {
        record_cancel(engine->status);
        __atomic_store_n(enqueued, before, __ATOMIC_RELEASE);
    }
    return result;
}

static ncclResult_t batch_launch(const struct batch *batch)
{
    struct engine *engine = batch->engine;
    struct rma_batch *calls = batch->own_calls;

    for (const struct rma_call *call = calls->next; call < calls->end && engine->capture.active; call++) {
        TRY(window_capture(call->windows[0], &engine->capture));
        TRY(window_capture(call->windows[1], &engine->capture));
    }
    while (calls->next < calls->end)
        TRY(round_launch(engine, calls));
    if (calls->rma->queue && !engine->capture.active)
        queue_ring(calls->rma->queue);
    return ncclSuccess;
}

/* `streams` has room for each call's. */
static struct batch batch_of(struct rma_batch *calls, void **streams)
{
    struct batch batch = {.engine = calls->rma->comm->engine, .streams = streams, .own_calls = calls};

    for (const struct rma_call *call = calls->next; call < calls->end; call++)
        batch_add_stream(&batch, streams, call->stream);
    return batch;
}

ncclResult_t batches_run_on_gpu(struct rma_batch *calls, size_t count)
{
    size_t total = (size_t)(calls[count - 1].end - calls->next);

    if (total == 1) {
        void *stream;
        struct batch batch = batch_of(calls, &stream);
        return gpu_engine_run_with(&batch, 1, batch_launch);
    }

    struct batch *batches = malloc(count * sizeof *batches + total * sizeof(void *));
    if (!batches)
        return error_from_errno("cannot allocate a group of %zu one-sided operations", total);
    for (size_t index = 0; index < count; index++)
        batches[index] =
            batch_of(&calls[index], (void **)(batches + count) + (calls[index].next - calls->next));
    ncclResult_t result = gpu_engine_run_with(batches, count, batch_launch);
    free(batches);
    return result;
}
