/* The enqueue path: finds the regions that hold a work's buffers, and keeps them while the work needs them.
 */
#include <inttypes.h>

#include "ipc/log.h"
#include "ipc/settings.h"
#include "kernels/task.h"
#include "libclient/exec/gpu.h"
#include "libclient/memory/deferred_free.h"
#include "libclient/memory/heap.h"
#include "libclient/reg/graph.h"
#include "libclient/reg/handle.h"

/* Holds the region until registry_launched(). Needs the lock. */
static void launch_hold(struct registry *registry, struct region *region)
{
    if (region->bound)
        return;
    region->bound = region->named = true;
    region->holds++;
    region->next = registry->bound;
    registry->bound = region;
}

/* On `host`, ncclMemFree() itself ends the regions on its memory, so those need no check. */
static bool region_is_current(const struct region *region, const void *address, uint64_t size)
{
    const struct memory_range *range = &region->range;

    return (!range->device->is_gpu && !range->identities) || memory_unchanged(range, address, size);
}

/* The application may have put other pages at the address, without deregistering. */
static struct region *launch_find(struct registry *registry, const void *address, uint64_t size,
                                  bool window_only)
{
    for (struct region *region = NULL;;) {
        struct region *revoked = NULL;

        pthread_mutex_lock(&registry->lock);
        if (region) {
            region_expire(registry, region);
            captures_revoke(registry, region, 0, 0, &revoked);
        }
        region = (window_only ? region_find_window : region_find)(registry, (uintptr_t)address,
                                                                  (uintptr_t)address + size);
        if (region)
            launch_hold(registry, region);
        pthread_mutex_unlock(&registry->lock);
        revoked_finish(registry, revoked);

        if (!region || region_is_current(region, address, size))
            return region;
        log_info(LOG_REG, "rank %d drops the registration at %#" PRIx64 ", whose memory has been freed",
                 registry->setup.job_rank, region->interval.begin);
    }
}

static size_t segments_spanned(const struct memory_range *range, uint64_t begin, uint64_t end)
{
    uint64_t at = range->base;
    size_t count = 0;

    for (size_t index = 0; index < range->segment_count && at < end; index++) {
        at += range->segments[index].size;
        count += at > begin;
    }
    return count;
}

/* A region that turns out staged is kept too, for ferryctl to say why. */
static struct region *launch_register(struct registry *registry, const void *address, uint64_t size)
{
    struct region *region;

    if (buffer_register(registry, address, size, REGION_GRAPH, &region) != ncclSuccess)
        return NULL;
    pthread_mutex_lock(&registry->lock);
    launch_hold(registry, region);
    region_release(registry, region);
    pthread_mutex_unlock(&registry->lock);
    return region;
}

static void reuse_log(const struct registry *registry, const struct region *region, const char *side,
                      const void *address, uint64_t size)
{
    log_info(LOG_REG, "rank %d %s reuse buffer %p size %" PRIu64 " numSegments %zu", registry->setup.job_rank,
             side, address, size,
             segments_spanned(&region->range, (uintptr_t)address, (uintptr_t)address + size));
}

/* Only the process's first capture reads the environment. */
static bool captures_register(void)
{
    setting_refresh(SETTING_NCCL_GRAPH_REGISTER);
    if (!setting_int(SETTING_NCCL_GRAPH_REGISTER))
        return false;
    setting_refresh(SETTING_NCCL_LOCAL_REGISTER);
    return setting_int(SETTING_NCCL_LOCAL_REGISTER);
}

static struct region *work_find(struct registry *registry, const struct work *work, const void *address,
                                uint64_t size, bool window_only)
{
    struct region *region = launch_find(registry, address, size, window_only);

    if (region && region->offered && !work->is_remote && log_enabled(LOG_REG))
        reuse_log(registry, region, "IPC", address, size);
    if (region && region->net_reg && (work->is_remote || work_family(work) == FAMILY_COLLECTIVE) &&
        log_enabled(LOG_REG))
        reuse_log(registry, region, "NET", address, size);
    return region;
}

static struct region *eager_bind(struct registry *registry, struct work *work, const void *address,
                                 uint64_t size)
{
    struct region *region = work_find(registry, work, address, size, false);

    if (region && work->is_remote) {
        work->remote.key = region->key;
        work->span = (uintptr_t)address - region->interval.begin;
    }
    if (region && work->is_remote && region->key) {
        registry->lends = true;
        registry->lent_until = UINT64_MAX;
    }
    return region;
}

static void staging_log(const struct registry *registry, const char *side, const void *address, uint64_t size)
{
    log_info(LOG_REG,
             "rank %d failed to %s register %p size %" PRIu64 " (graph): its pages could change between "
             "replays: allocate it with ncclMemAlloc, or make it a window",
             registry->setup.job_rank, side, address, size);
}

/* The GPU gets the links now, so that no kernel is copying one when deregistering clears it. */
static struct region *graph_bind_window(struct registry *registry, const struct work *work,
                                        const void *address, uint64_t size)
{
    struct region *region = work_find(registry, work, address, size, true);

    if (region && region->offered && !region->graphs_need_handle &&
        gpu_engine_copy_peer_offsets(*registry->setup.engine, region->id.row,
                                     region_row(registry, region) + 1) != ncclSuccess)
        return NULL;
    if (region || !registry->watches_captures || !captures_register())
        return region;
    if (registry->setup.ranks > 1)
        staging_log(registry, "IPC", address, size);
    if (registry->setup.net_context)
        staging_log(registry, "NET", address, size);
    return NULL;
}

/*
 * No replay can check that its buffers still have the pages that peers mapped. So a graph names only memory
 * whose end the library sees, and no network key, which could not be taken back from its kernels.
 */
static struct region *graph_bind(struct registry *registry, const struct work *work, const void *address,
                                 uint64_t size, struct graph_regions *capture)
{
    bool in_heap = heap_holds(address, size);
    struct region *region = in_heap ? work_find(registry, work, address, size, false)
                                    : graph_bind_window(registry, work, address, size);

    if (!region && in_heap && registry->watches_captures && captures_register())
        region = launch_register(registry, address, size);
    if (!region)
        return NULL;
    pthread_mutex_lock(&registry->lock);
    bool held = !region->revoked && (in_heap || region->handle) && capture_hold(capture, region);
    region->graphs_need_handle |= held && !in_heap;
    pthread_mutex_unlock(&registry->lock);
    return held ? region : NULL;
}

static struct region_id buffer_bind(struct registry *registry, struct work *work, const void *address,
                                    uint64_t size, struct graph_regions *capture)
{
    if (size == 0)
        return (struct region_id){0};

    const struct region *region = capture ? graph_bind(registry, work, address, size, capture)
                                          : eager_bind(registry, work, address, size);
    return region && region->offered ? region->id : (struct region_id){0};
}

void registry_bind(struct registry *registry, struct work *work, uint64_t in_bytes, uint64_t out_bytes,
                   void *stream)
{
    struct graph_regions *capture;

    deferred_free_run_before_launch();
    work->regions[0] = work->regions[1] = (struct region_id){0};
    if (!registry->watches_captures && !atomic_load_explicit(&registry->findable_count, memory_order_relaxed))
        return;
    if (!capture_of_stream(registry, stream, &capture) || (!capture && !registry->findable_count))
        return;
    work->regions[0] = buffer_bind(registry, work, work->in, in_bytes, capture);
    work->regions[1] = buffer_bind(registry, work, work->out, out_bytes, capture);
}

void registry_launched(struct registry *registry)
{
    if (!registry->bound)
        return;

    uint64_t enqueued = __atomic_load_n(&registry->setup.status->enqueued, __ATOMIC_RELAXED);
    if (registry->lends)
        registry->lent_until = enqueued;
    registry->lends = false;
    pthread_mutex_lock(&registry->lock);
    for (struct region *region; (region = registry->bound);) {
        registry->bound = region->next;
        region->bound = false;
        region->last_use = enqueued;
        region_release(registry, region);
    }
    pthread_mutex_unlock(&registry->lock);
}

bool registry_is_lending(const struct registry *registry)
{
    return registry &&
           registry->lent_until > __atomic_load_n(&registry->setup.status->completed, __ATOMIC_ACQUIRE);
}
