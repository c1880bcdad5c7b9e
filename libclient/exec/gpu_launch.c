/*
 * Turns batches into kernel launches. The kernels of one group may wait for each other, so none may be
 * ordered after another. Hence each stage runs for all batches before the next: wait for the callers'
 * streams, launch, and make the callers' streams wait.
 */
#include <string.h>

#include "kernels/run_ahead.h"
#include "libclient/exec/copy.h"
#include "libclient/exec/gpu.h"
#include "libclient/exec/gpu_park.h"
#include "libclient/exec/gpu_unroll.h"
#include "libclient/exec/record.h"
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

static ncclResult_t program_preload(const struct engine *engine)
{
    const struct gpu_program *program = &engine->program;
    struct preload preload;

    for (size_t at = 0; at < program->size; at += sizeof preload.words) {
        preload.to = (uint64_t *)((char *)engine->arguments.launch.context.preloaded + at);
        preload.count = least(program->size - at, sizeof preload.words) / sizeof *preload.words;
        memcpy(preload.words, program->bytes + at, preload.count * sizeof *preload.words);
        TRY(gpu_launch(&engine->preload, 1, GPU_THREADS, &preload, engine->stream, NULL));
    }
    return ncclSuccess;
}

/*
 * Each block of a replay checks the network keys in its own copy of the program. Blocks share a preloaded
 * one, so that stages. An eager transfer would gain nothing for the time that the check takes.
 */
static void captured_keys_prepare(struct engine *engine)
{
    struct network_launch *arguments = &engine->arguments;
    struct launch *launch = &arguments->launch;
    struct work *works =
        (struct work *)(launch->is_preloaded ? engine->program.bytes : (char *)launch->program);

    arguments->checks_keys = false;
    for (struct work *work = works; engine->capture.active && work < works + launch->work_count; work++) {
        if (launch->is_preloaded)
            work->direct = 0;
        if (work->is_remote &&
            (launch->is_preloaded || work->signature.count <= arguments->port.layout.p2p.eager_bytes))
            work->remote.key = 0;
        arguments->checks_keys |= work->is_remote ? work->remote.key != 0 : work->direct != 0;
    }
    launch->has_one_task_each &= !arguments->checks_keys;
}

/* Builds the program for at most that many blocks. Across nodes, it adds those of the p2p engines. */
static ncclResult_t batch_build(const struct batch *batch, uint32_t most_blocks)
{
    struct engine *engine = batch->engine;
    struct work_partition *partition = &engine->arguments.partition;
    struct launch *launch = &engine->arguments.launch;

    work_partition_init(batch->works, batch->work_count, most_blocks, partition);
    TRY(gpu_program_build(&engine->program, engine->planner, batch->works, batch->work_count,
                          partition->remote, most_blocks, launch));
    launch->blocks = (uint16_t)least(launch->blocks + partition->p2p_engines, most_blocks);
    if (!engine->queue)
        return ncclSuccess;
    gpu_unroll(&engine->arguments, engine->program.size, engine->planner->network, launch->ll_arenas,
               batch->works);
    captured_keys_prepare(engine);
    return ncclSuccess;
}

/* A kernel does not look at the status page before it stages and runs ahead, so it is told here not to. */
static void batch_hold_senders(const struct batch *batch)
{
    const struct status_page *status = batch->engine->status;
    uint64_t gone = __atomic_load_n(&status->departed, __ATOMIC_RELAXED) |
                    __atomic_load_n(&status->failed, __ATOMIC_RELAXED);

    for (struct work *work = batch->works; gone && work < batch->works + batch->work_count; work++)
        if (work->wait_us && !work->is_remote && !work_readers_are_present(work, work->schedule, gone))
            work->wait_us = 0;
}

/* Across nodes the grid is not cut for other communicators: it is small, and the network needs all of it. */
static ncclResult_t batch_prepare(const struct batch *batch)
{
    struct engine *engine = batch->engine;
    const struct launch *launch = &engine->arguments.launch;
    uint32_t channels = launch->context.layout.collective.channels;

    batch_hold_senders(batch);
    engine->program.parks = !(batch->norm && !batch->norm->sum) && gpu_park_wanted(batch);
    TRY(batch_build(batch, channels));
    uint32_t blocks = gpu_share_claim(&engine->share, engine->queue ? channels : launch->blocks,
                                      engine->stream, &engine->capture);
    if (!engine->queue && blocks < launch->blocks)
        TRY(batch_build(batch, blocks));
    return launch->is_preloaded ? program_preload(engine) : ncclSuccess;
}

static ncclResult_t batch_gather(const struct batch *batch)
{
    struct engine *engine = batch->engine;

    for (uint32_t index = 0; index < batch->stream_count; index++)
        TRY(stream_follow(engine, engine->stream, batch->streams[index]));
    TRY(gpu_order_before(&engine->order, engine->stream, &engine->capture));
    return batch->works && !batch_uses_copy_engines(batch) ? batch_prepare(batch) : ncclSuccess;
}

static ncclResult_t program_launch(const struct batch *batch, void *event)
{
    const struct engine *engine = batch->engine;
    const struct gpu_kernel *kernels[] = {
        [KERNEL_RUN] = &engine->run, [KERNEL_LONE] = &engine->lone, [KERNEL_LL] = &engine->small};

    if (batch->norm && gpu_norm_can_fuse(batch))
        return gpu_norm_launch_fused(batch, event);
    const struct gpu_kernel kernel =
        gpu_kernel_for(kernels[engine->program.kernel], engine->arguments.launch.record.summary.kind);
    if (engine->program.parks)
        return gpu_park_launch(batch, &kernel, event);
    return gpu_launch(&kernel, engine->arguments.launch.blocks, GPU_THREADS, &engine->arguments,
                      engine->stream, event);
}

static ncclResult_t kernel_launch(const struct batch *batch)
{
    struct engine *engine = batch->engine;
    struct launch *launch = &engine->arguments.launch;
    uint64_t *enqueued = &engine->status->enqueued, before = *enqueued;

    launch->completed = engine->capture.active ? 0 : before + batch->work_count;
    launch->record = works_summarise(batch->works, batch->work_count);
    if (launch->completed) {
        record_begin(engine->status, &launch->record, false);
        __atomic_store_n(enqueued, launch->completed, __ATOMIC_RELEASE);
    }
    gpu_share_launched(&engine->share);

    ncclResult_t result = program_launch(batch, engine->capture.active ? NULL : engine->order.event);
    if (result != ncclSuccess && launch->completed) {
        record_cancel(engine->status);
        __atomic_store_n(enqueued, before, __ATOMIC_RELEASE);
    } else if (engine->queue && launch->completed) {
        queue_ring(engine->queue);
    }
    return result;
}

ncclResult_t gpu_kernels_run(const struct batch *batch)
{
    TRY(batch_prepare(batch));
    return kernel_launch(batch);
}

static ncclResult_t batch_launch(const struct batch *batch)
{
    copy_calls_log(batch);
    return batch_uses_copy_engines(batch) ? copy_batch_begin(batch) : kernel_launch(batch);
}

static ncclResult_t batch_advance(const struct batch *batch)
{
    return copy_batch_is_open(batch->engine->copier) ? copy_batch_advance(batch) : ncclSuccess;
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

/* Takes the batches that use the copy engines in turn, until all have been enqueued or have failed. */
static ncclResult_t batches_finish(const struct batch *batches, size_t count, ncclResult_t result)
{
    for (size_t open = 0; open < count;) {
        if (!copy_batch_is_open(batches[open].engine->copier)) {
            open++;
            continue;
        }
        ncclResult_t advanced = stage_run(batch_advance, batches, &(size_t){count});
        result = result == ncclSuccess ? advanced : result;
    }
    return result;
}

/* Launched kernels are recorded even if a later launch fails, since their memory must outlive them. */
static ncclResult_t stages_run(const struct batch *batches, size_t count, stage_function *launch)
{
    batches_assign_streams(batches, count);
    TRY(stage_run(batch_check, batches, &count));
    TRY(stage_run(batch_gather, batches, &count));
    ncclResult_t result = stage_run(launch, batches, &count);
    result = batches_finish(batches, count, result);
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
