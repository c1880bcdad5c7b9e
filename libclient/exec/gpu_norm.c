#include "libclient/exec/gpu_norm.h"

#include "kernels/gpu/norm.h"
#include "kernels/reduction.h"
#include "libclient/exec/gpu.h"
#include "libclient/runtime/error.h"

/* Enough to fill any GPU. These blocks wait for nobody, so they need not be resident together. */
enum { LOCAL_MAX_BLOCKS = 4096 };

ncclResult_t gpu_norm_open(struct engine *engine)
{
    if (!engine->queue)
        TRY(gpu_kernel_find(engine->device, GPU_FUSED_NORM_KERNEL, 0, &engine->fused_norm));
    TRY(gpu_kernel_find(engine->device, GPU_LOCAL_NORM_KERNEL, 0, &engine->local_norm));
    engine->fused_norm.starts_early = engine->local_norm.starts_early = engine->run.starts_early;
    return ncclSuccess;
}

ncclResult_t gpu_norm_launch_fused(const struct batch *batch, void *event)
{
    const struct engine *engine = batch->engine;
    const struct fused_norm_launch arguments = {*batch->norm, engine->arguments.launch};

    return gpu_launch(&engine->fused_norm, arguments.launch.blocks, GPU_THREADS, &arguments, engine->stream,
                      event);
}

static ncclResult_t local_launch(const struct batch *batch)
{
    const struct engine *engine = batch->engine;
    const struct norm *norm = batch->norm;
    uint32_t tile_rows =
        NORM_TILE_STRIPS >> norm_row_shift(norm->hidden * element_bytes((enum element_type)norm->type));
    const struct local_norm_launch arguments = {
        *norm, &engine->arguments.launch.context.counters->failure,
        (uint32_t)least(divide_up(norm->rows, tile_rows), LOCAL_MAX_BLOCKS)};

    return gpu_launch(&engine->local_norm, arguments.blocks, GPU_THREADS, &arguments, engine->stream,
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
