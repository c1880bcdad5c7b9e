#include "libclient/exec/gpu_norm.h"

#include "libclient/exec/gpu.h"
#include "libclient/runtime/error.h"

/* Enough to fill any GPU. These blocks wait for nobody, so they need not be resident together. */
enum { LOCAL_MAX_BLOCKS = 4096 };

ncclResult_t gpu_norm_open(struct engine *engine)
{
    struct gpu_norm *norm = &engine->norm;

    if (!engine->queue) {
        TRY(gpu_kernel_find(engine->device, GPU_LL_NORM_KERNEL, 0, &norm->ll));
        TRY(gpu_kernel_find(engine->device, GPU_STAGED_NORM_KERNEL, 0, &norm->staged));
    }
    TRY(gpu_kernel_find(engine->device, GPU_LOCAL_NORM_KERNEL, 0, &norm->local));
    /* The local kernel's grid may fill the GPU. If that waited for the AllReduce, it could keep out a peer
     * that has parked, and that the AllReduce waits for. */
    norm->ll.starts_early = norm->staged.starts_early = engine->run.starts_early;
    return ncclSuccess;
}

/* What kernels/gpu/norm_ll.cuh needs beside what the small-message kernel does. */
static bool ll_can_normalise(const struct work *work, const struct norm *norm)
{
    uint64_t row_bytes = norm_row_bytes(norm);
    uintptr_t buffers = (uintptr_t)norm->residual | (uintptr_t)norm->weight | (uintptr_t)norm->residual_out |
                        (uintptr_t)norm->out;

    return buffers % 16 == 0 && (row_bytes | work->stride | work->span) % NORM_SEGMENT_BYTES == 0 &&
           work->span <= row_bytes && row_bytes <= NORM_FUSED_ROW_BYTES &&
           work->total <= least(work->stride * NORM_MAX_PIECES, (uint64_t)NORM_SEGMENTS * NORM_SEGMENT_BYTES);
}

bool gpu_norm_can_fuse(const struct batch *batch)
{
    return !batch->norm->sum ||
           (batch->engine->arguments.launch.planned_members && ll_can_normalise(batch->works, batch->norm));
}

ncclResult_t gpu_norm_launch_fused(const struct batch *batch, void *event)
{
    const struct engine *engine = batch->engine;
    struct fused_norm_launch arguments = {*batch->norm, engine->norm.segments, 0, engine->arguments.launch};

    while (batch->works->stride << arguments.piece_shift < batch->works->total)
        arguments.piece_shift++;
    batch->norm->sum = NULL;
    return gpu_launch(arguments.norm.sum ? &engine->norm.ll : &engine->norm.staged, arguments.launch.blocks,
                      GPU_THREADS, &arguments, engine->stream, event);
}

static ncclResult_t local_launch(const struct batch *batch)
{
    const struct engine *engine = batch->engine;
    const struct local_norm_launch arguments = {*batch->norm,
                                                &engine->arguments.launch.context.counters->failure,
                                                (uint32_t)least(batch->norm->rows, LOCAL_MAX_BLOCKS)};

    return gpu_launch(&engine->norm.local, arguments.blocks, GPU_THREADS, &arguments, engine->stream,
                      engine->capture.active ? NULL : engine->order.event);
}

ncclResult_t gpu_norms_run(struct batch *batches, size_t count)
{
    for (struct batch *batch = batches; batch < batches + count; batch++) {
        batch->works = NULL;
        batch->work_count = 0;
    }
    return gpu_engine_run_with(batches, count, local_launch);
}
