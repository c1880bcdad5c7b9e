/*
 * Turns batches into kernel launches. The kernels of one group may wait for each other, so none may be
 * ordered after another. Hence each stage runs for all batches before the next: wait for the callers'
 * streams, launch, and make the callers' streams wait.
 */
#include <string.h>

#include "kernels/task.h"
#include "libclient/exec/gpu.h"
#include "libclient/rpc/network.h"
#include "libclient/runtime/error.h"

static ncclResult_t stream_follow(const struct engine *engine, void *stream, void *leader)
{
    return stream == leader ? ncclSuccess : gpu_stream_follow(stream, leader, engine->join);
}

/* The first batch on each device uses its caller's stream. The others use side streams, since their callers'
 * streams may be the same one, or ordered after it. */
static void batches_assign_streams(const struct batch *batches, size_t count)
{
    for (const struct batch *batch = batches; batch < batches + count; batch++) {
        const struct batch *first = batches;
        while (first->engine->device != batch->engine->device)
            first++;
        batch->engine->on_side_stream = first != batch;
    }
}

static ncclResult_t batch_choose_stream(const struct batch *batch)
{
    struct engine *engine = batch->engine;
    void **side = &engine->side_streams[engine->capture.active];

    if (engine->on_side_stream && !*side)
        TRY(gpu_stream_new(engine->device, side));
    engine->stream = engine->on_side_stream ? *side : batch->streams[0];
    return ncclSuccess;
}

static ncclResult_t batch_check(const struct batch *batch)
{
    struct engine *engine = batch->engine;

    if (batch->work_count > LAUNCH_MAX_WORKS)
        return error_set(ncclInvalidUsage,
                         "a group has %u operations on one communicator, and the limit is %d",
                         batch->work_count, LAUNCH_MAX_WORKS);
    TRY(gpu_capture_query(batch->streams[0], &engine->capture));
    for (uint32_t index = 1; index < batch->stream_count; index++) {
        struct gpu_capture other;
        TRY(gpu_capture_query(batch->streams[index], &other));
        if (other.active != engine->capture.active || other.id != engine->capture.id)
            return error_set(ncclInvalidUsage,
                             "a group uses streams %p and %p on one communicator, but they are not captured "
                             "into the same graph",
                             batch->streams[0], batch->streams[index]);
    }
    return batch_choose_stream(batch);
}

static bool batch_preloads(const struct batch *batch)
{
    return batch->work_count > LAUNCH_INLINE_WORKS || (batch->work_count && batch->works->is_ordered);
}

static ncclResult_t works_preload(const struct batch *batch)
{
    const struct engine *engine = batch->engine;
    struct preload preload;

    for (uint32_t first = 0; first < batch->work_count; first += PRELOAD_WORKS) {
        preload.to = engine->launch.context.preloaded + first;
        preload.count = least(batch->work_count - first, PRELOAD_WORKS);
        memcpy(preload.works, batch->works + first, preload.count * sizeof(struct work));
        TRY(gpu_launch(&engine->preload, 1, GPU_THREADS, &preload, engine->stream, NULL));
    }
    return ncclSuccess;
}

/* Partitions the works into local and network ones. This modifies them, so it comes before any copy. */
static void batch_divide(const struct batch *batch)
{
    struct engine *engine = batch->engine;

    work_partition_init(batch->works, batch->work_count, engine->launch.context.layout.collective.lanes,
                        &engine->network_launch.partition);
}

static ncclResult_t batch_gather(const struct batch *batch)
{
    struct engine *engine = batch->engine;

    for (uint32_t index = 0; index < batch->stream_count; index++)
        TRY(stream_follow(engine, engine->stream, batch->streams[index]));
    TRY(gpu_order_before(&engine->order, engine->stream, &engine->capture));
    if (engine->queue)
        batch_divide(batch);
    return batch_preloads(batch) ? works_preload(batch) : ncclSuccess;
}

/* Assigns the queues' lanes to blocks round-robin, so that queues share a block only when they must. */
static void launch_assign_blocks(struct launch *launch, const struct work *works, uint32_t count,
                                 uint32_t most)
{
    uint32_t assigned = 0;

    launch->queue_count = 0;
    for (uint32_t index = 0; index < count;) {
        struct launch_queue queue = {(uint16_t)works[index].queue_end, (uint8_t)(assigned % most), 0};
        for (; index < queue.end; index++)
            if (works[index].lanes > queue.lanes)
                queue.lanes = works[index].lanes;
        launch->queues[launch->queue_count++] = queue;
        assigned += queue.lanes;
    }
    launch->blocks = (uint16_t)least(assigned, most);
}

static ncclResult_t kernel_launch(const struct engine *engine, const struct gpu_kernel *kernel,
                                  void *argument)
{
    return gpu_launch(kernel, engine->launch.blocks, GPU_THREADS, argument, engine->stream,
                      engine->capture.active ? NULL : engine->order.event);
}

static ncclResult_t launch_single_node(struct engine *engine, const struct work *works)
{
    if (gpu_quick_prepare(engine, works))
        return kernel_launch(engine, &engine->quick, &engine->quick_launch);
    return kernel_launch(engine, &engine->run, &engine->launch);
}

/* Adds blocks for the network lanes of collectives, and for the p2p engines, which run remote sends and
 * receives. */
static ncclResult_t launch_multi_node(struct engine *engine, const struct work *works)
{
    struct network_launch *whole = &engine->network_launch;
    struct launch *launch = &engine->launch;

    launch->blocks = (uint16_t)least(launch->blocks + whole->partition.lanes + whole->partition.p2p_engines,
                                     launch->context.layout.collective.lanes);
    if (gpu_quick_route_prepare(engine, works))
        return kernel_launch(engine, &engine->quick, &engine->quick_route);
    whole->launch = *launch;
    return kernel_launch(engine, &engine->run, whole);
}

static ncclResult_t batch_launch(const struct batch *batch)
{
    struct engine *engine = batch->engine;
    struct launch *launch = &engine->launch;
    uint64_t *enqueued = &engine->status->enqueued, before = *enqueued;
    uint32_t lanes = launch->context.layout.collective.lanes;

    launch_assign_blocks(launch, batch->works,
                         engine->queue ? engine->network_launch.partition.routed : batch->work_count, lanes);
    /* The network's kernel needs a block for each lane. */
    uint32_t blocks = gpu_share_claim(&engine->share, engine->queue ? lanes : launch->blocks, engine->stream,
                                      &engine->capture);
    if (!engine->queue && blocks < launch->blocks)
        launch_assign_blocks(launch, batch->works, batch->work_count, blocks);
    launch->work_count = batch->work_count;
    launch->preloads = batch_preloads(batch);
    if (!launch->preloads)
        memcpy(launch->works, batch->works, batch->work_count * sizeof(struct work));
    launch->completed = engine->capture.active ? 0 : before + batch->work_count;
    if (launch->completed)
        __atomic_store_n(enqueued, launch->completed, __ATOMIC_RELEASE);
    gpu_share_launched(&engine->share);

    ncclResult_t result =
        engine->queue ? launch_multi_node(engine, batch->works) : launch_single_node(engine, batch->works);
    if (result != ncclSuccess)
        __atomic_store_n(enqueued, before, __ATOMIC_RELEASE);
    else if (engine->queue && !engine->capture.active)
        queue_ring(engine->queue);
    return result;
}

static ncclResult_t batch_mark(const struct batch *batch)
{
    return gpu_order_after(&batch->engine->order, batch->engine->stream, &batch->engine->capture);
}

static ncclResult_t batch_scatter(const struct batch *batch)
{
    for (uint32_t index = 0; index < batch->stream_count; index++)
        TRY(stream_follow(batch->engine, batch->streams[index], batch->engine->stream));
    return ncclSuccess;
}

/* Runs a stage on *count batches, and sets *count to how many passed. The first's device is current. */
static ncclResult_t stage_run(stage_function *stage, const struct batch *batches, size_t *count)
{
    for (size_t index = 0; index < *count; index++) {
        const struct device *device = batches[index].engine->device;
        struct device_scope scope;
        bool elsewhere = device != batches->engine->device;
        ncclResult_t result = elsewhere ? device_enter(device, &scope) : ncclSuccess;

        if (result == ncclSuccess) {
            result = stage(batches + index);
            if (elsewhere)
                device_leave(&scope);
        }
        if (result != ncclSuccess) {
            *count = index;
            return result;
        }
    }
    return ncclSuccess;
}

/* Launched kernels are recorded even if a later launch fails, since their memory must outlive them. */
static ncclResult_t stages_run(const struct batch *batches, size_t count, stage_function *launch)
{
    batches_assign_streams(batches, count);
    TRY(stage_run(batch_check, batches, &count));
    TRY(stage_run(batch_gather, batches, &count));
    ncclResult_t result = stage_run(launch, batches, &count);
    TRY(stage_run(batch_mark, batches, &count));
    TRY(stage_run(batch_scatter, batches, &count));
    return result;
}

ncclResult_t gpu_engine_run_with(struct batch *batches, size_t count, stage_function *launch)
{
    struct device_scope scope;

    TRY(device_enter(batches->engine->device, &scope));
    deferred_free_launch_begin();
    ncclResult_t result = stages_run(batches, count, launch);
    deferred_free_launch_end();
    device_leave(&scope);
    return result;
}

ncclResult_t gpu_engine_run(struct batch *batches, size_t count)
{
    return gpu_engine_run_with(batches, count, batch_launch);
}
