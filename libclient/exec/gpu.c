/* Sets up what a communicator's kernels need, and takes it down once none can run any more. */
#include "libclient/exec/gpu.h"

#include <pthread.h>
#include <stdlib.h>

#include "ipc/settings.h"
#include "kernels/run_ahead.h"
#include "libclient/algo/network.h"
#include "libclient/exec/copy.h"
#include "libclient/memory/shared_alloc.h"
#include "libclient/rpc/service.h"
#include "libclient/runtime/error.h"

enum { CLOSED_POLL_MILLISECONDS = 5 };

static pthread_mutex_t closed_lock = PTHREAD_MUTEX_INITIALIZER;
static struct engine *closed;

static int closed_sweep(void);
static struct service_task sweeper = {.run = closed_sweep};

static void sweeper_wake(void)
{
    service_wake(&sweeper);
}

static bool engine_idle(struct engine *engine)
{
    return gpu_order_idle(&engine->order);
}

static bool engine_busy(void *engine)
{
    return !engine_idle(engine);
}

static void engine_free(struct engine *engine)
{
    deferred_free_watch_remove(&engine->watch);
    stream_watch_remove(&engine->stream_watch);
    copy_executor_free(engine->copier, engine->device);
    gpu_share_remove(&engine->share);
    gpu_order_close(&engine->order);
    gpu_event_free(engine->device, engine->join);
    gpu_stream_free(engine->device, engine->side_streams[0]);
    gpu_stream_free(engine->device, engine->side_streams[1]);
    private_free(engine->device, engine->memory, engine->memory_bytes);
    gpu_program_clear(&engine->program);
    if (engine->released)
        engine->released(engine->released_context);
    free(engine);
}

/* Allocates the next part of the engine's device memory. */
static void *memory_take(struct engine *engine, size_t bytes)
{
    uintptr_t part = (uintptr_t)engine->memory + engine->memory_bytes;

    engine->memory_bytes += (bytes + 255) & ~(size_t)255;
    return (void *)part;
}

/* Without `memory`, this only counts its bytes. */
static void memory_divide(struct engine *engine)
{
    struct launch_context *context = &engine->arguments.launch.context;
    uint32_t ranks = context->layout.ranks;

    engine->memory_bytes = 0;
    context->arenas = (char *const *)memory_take(engine, ranks * sizeof(char *));
    context->counters = memory_take(engine, sizeof(struct gpu_counters));
    context->channels =
        memory_take(engine, arena_counter_count(&context->layout) * sizeof(struct channel_counters));
    context->send_buffer =
        memory_take(engine, context->layout.pair.channels * sizeof(struct send_buffer_part));
    context->peer_words = memory_take(engine, REGION_TABLE_BYTES(ranks));
    context->preloaded = memory_take(engine, LAUNCH_MAX_BYTES);
    engine->norm.segments = memory_take(engine, sizeof(struct norm_segments));
    context->parked = memory_take(engine, (size_t)MAX_CHANNELS * parked_block_bytes(ranks));
    if (!engine->queue)
        return;

    struct port *port = &engine->arguments.port;
    port->status = context->status;
    port->first_failure = (uint64_t *)((uintptr_t)context->counters + offsetof(struct gpu_counters, failure));
    port->counters = memory_take(engine, sizeof(struct port_counters));
    port->p2p.counters = memory_take(engine, p2p_state_bytes(port->topology.ranks, LAUNCH_MAX_WORKS));
    port->topology.starts = memory_take(engine, topology_table_bytes(&port->topology));
    port->topology.members = port->topology.starts + port->topology.nodes + 1;
    port->topology.order = port->topology.members + port->topology.ranks;
}

/* A rank that may use the copy engines must tell its peers of a failure even before it has. */
static ncclResult_t streams_prepare(struct engine *engine, const struct engine_setup *setup)
{
    const struct planner *planner = setup->planner;

    engine->stream_watch = (struct stream_watch){.status = setup->status,
                                                 .flags = setup->flags,
                                                 .rank = planner->rank,
                                                 .ranks = planner->layout.ranks};
    TRY(gpu_kernel_find(setup->device, GPU_STREAM_OPS_KERNEL, 0, &engine->stream_ops_kernel));
    engine->stream_ops = setup->device->has_stream_ops ? NULL : &engine->stream_ops_kernel;
    TRY(copy_executor_new(setup, &engine->copier));
    return planner->tuning.zero_ctas ? stream_watch_add(&engine->stream_watch) : ncclSuccess;
}

static ncclResult_t engine_prepare(struct engine *engine, const struct engine_setup *setup)
{
    struct device *device = setup->device;
    struct launch_context *context = &engine->arguments.launch.context;

    *context = (struct launch_context){
        .status = setup->device_status,
        .regions = setup->device_regions,
        .flags = setup->device_flags,
        .takes_turns = !setup->planner->tuning.run_at_once,
        .grace = (uint64_t)setting_int(SETTING_FERRY_ERROR_GRACE) * (uint64_t)device->wall_clock_khz,
        .layout = setup->planner->layout,
        .rank = setup->planner->rank,
        .ticks_per_us = (uint16_t)divide_up((uint64_t)device->wall_clock_khz, 1000),
    };
    for (uint32_t rank = 0; rank < least(context->layout.ranks, LL_MAX_MEMBERS); rank++)
        engine->arguments.launch.ll_arenas[rank] = setup->arenas[rank];
    setup->status->clock_khz = (uint32_t)device->wall_clock_khz;
    if (setup->port)
        engine->arguments.port = *setup->port;
    TRY(gpu_kernel_find(device, setup->port ? GPU_NETWORK_KERNEL : GPU_RUN_KERNEL, 0, &engine->run));
    if (!setup->port) {
        TRY(gpu_kernel_find(device, GPU_LONE_KERNEL, 0, &engine->lone));
        TRY(gpu_kernel_find(device, GPU_LL_KERNEL, 0, &engine->small));
    }
    TRY(gpu_kernel_find(device, GPU_PRELOAD_KERNEL, 0, &engine->preload));
    engine->run.starts_early = engine->lone.starts_early = engine->small.starts_early =
        engine->preload.starts_early = engine->run.can_start_early && setting_int(SETTING_FERRY_EARLY_LAUNCH);
    TRY(gpu_norm_open(engine));
    if (setup->flags)
        TRY(streams_prepare(engine, setup));
    TRY(gpu_event_new(device, &engine->join));
    memory_divide(engine);
    TRY(private_alloc(device, engine->memory_bytes, &engine->memory));
    memory_divide(engine);
    if (setup->port)
        TRY(gpu_copy(device, (void *)engine->arguments.port.topology.starts, setup->port->topology.starts,
                     topology_table_bytes(&setup->port->topology)));
    return gpu_copy(device, (void *)context->arenas, (const void *)setup->arenas,
                    context->layout.ranks * sizeof(char *));
}

static ncclResult_t engine_open(const struct engine_setup *setup, struct engine **opened)
{
    struct engine *engine = calloc(1, sizeof(*engine));

    if (!engine)
        return error_from_errno("cannot make a GPU engine");
    engine->device = setup->device;
    engine->status = setup->status;
    engine->queue = setup->queue;
    engine->planner = setup->planner;
    engine->share = (struct gpu_share){.device = setup->device,
                                       .status = setup->status,
                                       .team = setup->arenas[0],
                                       .room = setup->planner->tuning.room,
                                       .min_blocks = setup->planner->tuning.min_blocks};
    gpu_share_add(&engine->share);
    engine->watch = (struct deferred_free_watch){.busy = engine_busy, .context = engine};

    ncclResult_t result = gpu_order_open(&engine->order, setup->device, sweeper_wake);
    deferred_free_watch_add(&engine->watch);
    if (result == ncclSuccess)
        result = engine_prepare(engine, setup);
    if (result == ncclSuccess)
        *opened = engine;
    else
        engine_free(engine);
    return result;
}

static const struct channel_counters *engine_counters(const struct engine *engine)
{
    return engine->arguments.launch.context.channels;
}

/* Running kernels poll the status page themselves. */
static void engine_wake(struct engine *engine)
{
    (void)engine;
    stream_watch_wake();
}

static void engine_fault_if_due(struct engine *engine)
{
    if (engine->stream_watch.must_fault &&
        !__atomic_exchange_n(&engine->status->trapped, 1, __ATOMIC_RELAXED))
        (void)gpu_fault(engine->device, &engine->stream_ops_kernel);
}

/* A kernel reads the status page only during a long wait, but checks this word of device memory on entry. */
static ncclResult_t engine_cancel(struct engine *engine)
{
    uint64_t word = __atomic_load_n(&engine->status->error, __ATOMIC_ACQUIRE);

    return gpu_copy(engine->device, &engine->arguments.launch.context.counters->failure, &word, sizeof word);
}

static void closed_push(struct engine *engine)
{
    pthread_mutex_lock(&closed_lock);
    engine->next_closed = closed;
    closed = engine;
    pthread_mutex_unlock(&closed_lock);
}

/* Frees closed engines. A graph's destruction wakes this task, but a kernel's end does not, so it polls. */
static int closed_sweep(void)
{
    int delay = -1;

    pthread_mutex_lock(&closed_lock);
    struct engine *next = closed;
    closed = NULL;
    pthread_mutex_unlock(&closed_lock);

    for (struct engine *engine; (engine = next);) {
        next = engine->next_closed;
        if (gpu_order_has_graphs(&engine->order)) {
            closed_push(engine);
        } else if (!engine_idle(engine)) {
            closed_push(engine);
            delay = CLOSED_POLL_MILLISECONDS;
        } else {
            engine_free(engine);
        }
    }
    return delay;
}

static void engine_close(struct engine *engine, void (*released)(void *context), void *context)
{
    engine->released = released;
    engine->released_context = context;
    if (!gpu_order_has_graphs(&engine->order) && engine_idle(engine)) {
        engine_free(engine);
        return;
    }
    closed_push(engine);
    sweeper_wake();
}

static size_t engine_device_bytes(const struct engine *engine)
{
    return private_bytes(engine->memory, engine->memory_bytes);
}

ncclResult_t gpu_engine_copy_peer_offsets(struct engine *engine, uint32_t row, const uint64_t *links)
{
    const struct launch_context *context = &engine->arguments.launch.context;
    uint32_t ranks = context->layout.ranks;

    return gpu_copy(engine->device, context->peer_words + (size_t)row * REGION_ROW_WORDS(ranks) + 1, links,
                    ranks * sizeof *links);
}

const struct engine_table engine_gpu = {
    .open = engine_open,
    .run = gpu_engine_run,
    .idle = engine_idle,
    .counters = engine_counters,
    .wake = engine_wake,
    .cancel = engine_cancel,
    .fault_if_due = engine_fault_if_due,
    .close = engine_close,
    .device_bytes = engine_device_bytes,
};
