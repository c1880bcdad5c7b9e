/* The enqueue path: finds the regions that hold an operation's buffers, and keeps them until it has ended. */
#include <inttypes.h>

#include "ipc/log.h"
#include "ipc/settings.h"
#include "kernels/net/layout.h"
#include "kernels/task.h"
#include "libclient/memory/deferred_free.h"
#include "libclient/memory/heap.h"
#include "libclient/reg/graph.h"
#include "libclient/reg/handle.h"

/* Takes a reference until registry_launched(). Needs the lock. */
static void launch_add_region(struct registry *registry, struct region *region)
{
    if (region->in_launch)
        return;
    region->in_launch = region->used = true;
    region->references++;
    region->next = registry->in_launch;
    registry->in_launch = region;
}

/* On `host`, ncclMemFree() itself invalidates the regions on its memory, so those need no check. */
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
            handle_invalidate_region(registry, region);
            graphs_revoke(registry, region, 0, 0, &revoked);
        }
        region = (window_only ? region_find_window : region_find)(registry, (uintptr_t)address,
                                                                  (uintptr_t)address + size);
        if (region)
            launch_add_region(registry, region);
        pthread_mutex_unlock(&registry->lock);
        revoked_finish(registry, revoked);

        if (!region || region_is_current(region, address, size))
            return region;
        log_info(LOG_REG, "rank %d drops the registration at %#" PRIx64 ", whose memory has been freed",
                 registry->setup.rank, region->interval.begin);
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

    if (region_register(registry, address, size, REGION_GRAPH, &region) != ncclSuccess)
        return NULL;
    pthread_mutex_lock(&registry->lock);
    launch_add_region(registry, region);
    region_unref(registry, region);
    pthread_mutex_unlock(&registry->lock);
    return region;
}

static void reuse_log(const struct registry *registry, const struct region *region, const char *side,
                      const void *address, uint64_t size)
{
    log_info(LOG_REG, "rank %d %s reuse buffer %p size %" PRIu64 " numSegments %zu", registry->setup.rank,
             side, address, size,
             segments_spanned(&region->range, (uintptr_t)address, (uintptr_t)address + size));
}

/* Only the process's first capture reads the environment. */
static bool graph_registration_enabled(void)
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

    if (region && region->shared && !work->is_remote && log_enabled(LOG_REG))
        reuse_log(registry, region, "IPC", address, size);
    if (region && region->net_reg && (work->is_remote || work_family(work) == FAMILY_COLLECTIVE) &&
        log_enabled(LOG_REG))
        reuse_log(registry, region, "NET", address, size);
    return region;
}

static void staging_log(const struct registry *registry, const char *side, const void *address, uint64_t size)
{
    log_info(LOG_REG,
             "rank %d failed to %s register %p size %" PRIu64 " (graph): its pages could change between "
             "replays: allocate it with ncclMemAlloc, or make it a window",
             registry->setup.rank, side, address, size);
}

/* The GPU gets the peer offsets now, so that no kernel is copying one when deregistering clears it. */
static struct region *lookup_window_for_graph(struct registry *registry, const struct work *work,
                                              const void *address, uint64_t size)
{
    struct region *region = work_find(registry, work, address, size, true);

    if (region && region->shared && !region->graphs_need_handle &&
        registry->setup.copy_peer_offsets(*registry->setup.engine, region->id.row,
                                          region_peer_offsets(registry, region)) != ncclSuccess)
        return NULL;
    if (region || !registry->registers_in_graphs || !graph_registration_enabled())
        return region;
    if (registry->setup.local_ranks > 1)
        staging_log(registry, "IPC", address, size);
    if (registry->setup.net_context)
        staging_log(registry, "NET", address, size);
    return NULL;
}

/*
 * No replay can check that its buffers still have the pages that peers mapped. So a graph uses only
 * memory whose freeing the library sees.
 */
static struct region *lookup_for_graph(struct registry *registry, const struct work *work,
                                       const void *address, uint64_t size, struct graph_regions *graph)
{
    bool in_heap = heap_contains(address, size);
    struct region *region = in_heap ? work_find(registry, work, address, size, false)
                                    : lookup_window_for_graph(registry, work, address, size);

    if (!region && in_heap && registry->registers_in_graphs && graph_registration_enabled())
        region = launch_register(registry, address, size);
    if (!region)
        return NULL;
    pthread_mutex_lock(&registry->lock);
    bool added = !region->revoked && (in_heap || region->handle) && graph_add_region(graph, region);
    region->graphs_need_handle |= added && !in_heap;
    pthread_mutex_unlock(&registry->lock);
    return added ? region : NULL;
}

/* Returns whether the network can use the region in place, and if so notes that it may. */
static bool key_take(struct registry *registry, const struct region *region, bool captured)
{
    if (captured ? !region_has_key_for_graphs(region) : !region->key)
        return false;
    if (captured)
        registry->graphs_have_keys = true;
    else
        registry->net_until = UINT64_MAX;
    return true;
}

static struct region_id lookup_buffer(struct registry *registry, struct work *work, const void *address,
                                      uint64_t size, struct graph_regions *graph)
{
    if (size == 0)
        return (struct region_id){0};

    const struct region *region = graph ? lookup_for_graph(registry, work, address, size, graph)
                                        : work_find(registry, work, address, size, false);
    if (region && work->is_remote && key_take(registry, region, graph)) {
        work->remote.key = region->key;
        work->span = (uintptr_t)address - region->interval.begin;
    }
    return region && (region->shared || (graph && region->key)) ? region->id : (struct region_id){0};
}

void registry_lookup(struct registry *registry, struct work *work, uint64_t in_bytes, uint64_t out_bytes,
                     void *stream)
{
    struct graph_regions *graph;

    deferred_free_run_before_launch();
    work->regions[0] = work->regions[1] = (struct region_id){0};
    if (!registry->registers_in_graphs && !atomic_load_explicit(&registry->index_count, memory_order_relaxed))
        return;
    if (!graph_of_stream(registry, stream, &graph) || (!graph && !registry->index_count))
        return;
    work->regions[0] = lookup_buffer(registry, work, work->in, in_bytes, graph);
    work->regions[1] = lookup_buffer(registry, work, work->out, out_bytes, graph);
}

/* A captured call may use only the region that its graph keeps. */
static bool net_address_find(struct registry *registry, const void *address, uint64_t size,
                             const struct region_id *captured, uint64_t *found)
{
    const struct region *region = size && !captured ? launch_find(registry, address, size, false) : NULL;

    if (captured) {
        pthread_mutex_lock(&registry->lock);
        region = region_by_id(registry, *captured);
        pthread_mutex_unlock(&registry->lock);
    }
    uint64_t offset = region ? (uintptr_t)address - region->interval.begin : 0;
    if (!region || !NET_ADDRESS_FITS(offset) || !key_take(registry, region, captured))
        return false;
    *found = NET_ADDRESS(region->key, offset);
    return true;
}

void registry_lookup_network(struct registry *registry, struct work *work, uint64_t in_bytes,
                             uint64_t out_bytes, void *stream)
{
    struct graph_regions *graph;
    uint32_t wanted = work->direct;

    work->direct = 0;
    if (!registry->index_count || !graph_of_stream(registry, stream, &graph))
        return;
    if ((wanted & BUFFER_BIT(BUFFER_IN)) &&
        net_address_find(registry, work->in, in_bytes, graph ? &work->regions[0] : NULL, &work->net_in))
        work->direct |= BUFFER_BIT(BUFFER_IN);
    if ((wanted & BUFFER_BIT(BUFFER_OUT)) &&
        net_address_find(registry, work->out, out_bytes, graph ? &work->regions[1] : NULL, &work->net_out))
        work->direct |= BUFFER_BIT(BUFFER_OUT);
}

bool registry_has_net_key(struct registry *registry, uint64_t begin, uint64_t end)
{
    pthread_mutex_lock(&registry->lock);
    const struct region *region = region_find(registry, begin, end);
    bool has_key = region && region->key;
    pthread_mutex_unlock(&registry->lock);
    return has_key;
}

void registry_launched(struct registry *registry)
{
    if (!registry->in_launch)
        return;

    uint64_t enqueued = __atomic_load_n(&registry->setup.status->enqueued, __ATOMIC_RELAXED);
    if (registry->net_until == UINT64_MAX)
        registry->net_until = enqueued;
    pthread_mutex_lock(&registry->lock);
    for (struct region *region; (region = registry->in_launch);) {
        registry->in_launch = region->next;
        region->in_launch = false;
        region->last_use = enqueued;
        region_unref(registry, region);
    }
    pthread_mutex_unlock(&registry->lock);
}

bool registry_net_is_using_buffers(const struct registry *registry)
{
    return registry &&
           (registry->graphs_have_keys ||
            registry->net_until > __atomic_load_n(&registry->setup.status->completed, __ATOMIC_ACQUIRE));
}
