/* The enqueue path: finds the regions that hold a work's buffers, and keeps them while the work needs them.
 */
#include <inttypes.h>

#include "ipc/log.h"
#include "ipc/settings.h"
#include "kernels/task.h"
#include "libclient/registry/captures.h"
#include "libclient/registry/handles.h"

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

/* The application may have freed the memory and got the address again, without deregistering. */
static struct region *launch_find(struct registry *registry, const void *address, uint64_t size)
{
    for (struct region *region = NULL;;) {
        pthread_mutex_lock(&registry->lock);
        if (region)
            region_expire(registry, region);
        region = region_find(registry, (uintptr_t)address, (uintptr_t)address + size);
        if (region)
            launch_hold(registry, region);
        pthread_mutex_unlock(&registry->lock);

        if (!region || memory_unchanged(&region->range, address, size))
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

static struct region_id buffer_bind(struct registry *registry, struct work *work, const void *address,
                                    uint64_t size, struct capture *capture)
{
    if (size == 0)
        return (struct region_id){0};

    struct region *region = launch_find(registry, address, size);
    if (region && region->offered && !work->is_remote && log_enabled(LOG_REG))
        reuse_log(registry, region, "IPC", address, size);
    if (region && region->exposure && (work->is_remote || work_family(work) == FAMILY_COLLECTIVE) &&
        log_enabled(LOG_REG))
        reuse_log(registry, region, "NET", address, size);
    if (!region && capture && registry->watches_captures && captures_register())
        region = launch_register(registry, address, size);

    bool held = region != NULL;
    if (region && capture) {
        pthread_mutex_lock(&registry->lock);
        held = capture_hold(capture, region);
        pthread_mutex_unlock(&registry->lock);
    }
    if (held && work->is_remote) {
        work->remote.key = region->key;
        work->span = (uintptr_t)address - region->interval.begin;
    }
    if (held && work->is_remote && region->key) {
        registry->lends = true;
        registry->graph_lends |= capture != NULL;
        registry->lent_until = UINT64_MAX;
    }
    return held && region->offered ? region->id : (struct region_id){0};
}

void registry_bind(struct registry *registry, struct work *work, uint64_t in_bytes, uint64_t out_bytes,
                   void *stream)
{
    struct capture *capture;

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
    if (registry->lends && !registry->graph_lends)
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
