/* Follows graphs from their capture to their destruction. */
#include "libclient/reg/graph.h"

#include <stdlib.h>

#include "libclient/exec/gpu.h"
#include "libclient/runtime/gpu.h"

struct graph_regions {
    uint64_t id;
    struct region **regions;
    size_t count, capacity;
    /* Set by the graph's end and by the registry's, whichever comes first. The second frees the capture. */
    atomic_bool abandoned;
    struct graph_regions *next;
};

static void capture_on_graph_gone(void *context)
{
    struct graph_regions *capture = context;

    if (atomic_exchange(&capture->abandoned, true))
        free(capture);
    else
        registries_tend();
}

static struct graph_regions *capture_new(struct registry *registry, const struct gpu_capture *state)
{
    struct graph_regions *capture = calloc(1, sizeof(*capture));

    if (!capture || gpu_graph_watch(state->graph, capture_on_graph_gone, capture) != ncclSuccess) {
        free(capture);
        return NULL;
    }
    capture->id = state->id;
    pthread_mutex_lock(&registry->lock);
    capture->next = registry->captures;
    registry->captures = capture;
    pthread_mutex_unlock(&registry->lock);
    return capture;
}

bool capture_of_stream(struct registry *registry, void *stream, struct graph_regions **capture)
{
    struct gpu_capture state = {0};

    if (registry->setup.device->is_gpu && gpu_capture_query(stream, &state) != ncclSuccess)
        return false;
    *capture = NULL;
    if (!state.active)
        return true;

    pthread_mutex_lock(&registry->lock);
    struct graph_regions *found = registry->captures;
    while (found && found->id != state.id)
        found = found->next;
    pthread_mutex_unlock(&registry->lock);
    *capture = found ? found : capture_new(registry, &state);
    return *capture != NULL;
}

bool capture_hold(struct graph_regions *capture, struct region *region)
{
    if (region->capture == capture->id + 1)
        return true;
    if (capture->count == capture->capacity) {
        size_t capacity = 2 * capture->capacity + 8;
        struct region **regions = reallocarray(capture->regions, capacity, sizeof(struct region *));
        if (!regions)
            return false;
        capture->regions = regions;
        capture->capacity = capacity;
    }
    capture->regions[capture->count++] = region;
    region->capture = capture->id + 1;
    region->holds++;
    return true;
}

/* The list takes a hold of its own. */
static void region_revoke(struct registry *registry, struct region *region, struct region **revoked)
{
    if (region->revoked)
        return;
    region->revoked = true;
    region->holds++;
    region->next_revoked = *revoked;
    *revoked = region;
    region_hide(registry, region);
    for (uint32_t rank = 0; region->offered && rank < registry->setup.ranks; rank++)
        __atomic_store_n(region_row(registry, region) + 1 + rank, 0, __ATOMIC_RELEASE);
}

void captures_revoke(struct registry *registry, const struct region *region, uint64_t begin, uint64_t end,
                     struct region **revoked)
{
    for (struct graph_regions *capture = registry->captures; capture; capture = capture->next) {
        for (size_t index = capture->count; index-- > 0;) {
            struct region *held = capture->regions[index];
            if (held != region && (held->interval.end <= begin || end <= held->interval.begin))
                continue;
            region_revoke(registry, held, revoked);
            capture->regions[index] = capture->regions[--capture->count];
            region_release(registry, held);
        }
    }
}

static void revoked_add(struct registry *registry, struct region *list)
{
    pthread_mutex_lock(&registry->lock);
    for (struct region *region; (region = list);) {
        list = region->next_revoked;
        region->next_revoked = registry->revoked;
        registry->revoked = region;
    }
    pthread_mutex_unlock(&registry->lock);
}

/* A GPU that cannot be written to replays nothing either. */
static void revoked_tell_gpu(const struct registry *registry, const struct region *list)
{
    for (; list; list = list->next_revoked)
        if (list->offered)
            (void)gpu_engine_copy_peer_offsets(*registry->setup.engine, list->id.row,
                                               region_row(registry, list) + 1);
}

static void revoked_release(struct registry *registry, struct region *list)
{
    for (struct region *region; (region = list);) {
        list = region->next_revoked;
        region_release(registry, region);
    }
}

void revoked_finish(struct registry *registry, struct region *revoked)
{
    if (!revoked)
        return;
    revoked_tell_gpu(registry, revoked);
    revoked_add(registry, revoked);
    registries_tend();
}

/* A replay that was running may have copied a link once more, so the GPU is told again before peers unmap. */
bool revoked_sweep(struct registry *registry)
{
    pthread_mutex_lock(&registry->lock);
    struct region *list = registry->revoked;
    registry->revoked = NULL;
    pthread_mutex_unlock(&registry->lock);
    if (!list)
        return false;
    if (!engine_gpu.idle(*registry->setup.engine)) {
        revoked_add(registry, list);
        return true;
    }
    revoked_tell_gpu(registry, list);
    pthread_mutex_lock(&registry->lock);
    revoked_release(registry, list);
    pthread_mutex_unlock(&registry->lock);
    return false;
}

void captures_sweep(struct registry *registry)
{
    if (registry->closing) {
        revoked_release(registry, registry->revoked);
        registry->revoked = NULL;
    }
    for (struct graph_regions **link = &registry->captures; *link;) {
        struct graph_regions *capture = *link;
        if (!registry->closing && !capture->abandoned) {
            link = &capture->next;
            continue;
        }
        *link = capture->next;
        for (size_t index = 0; index < capture->count; index++)
            region_release(registry, capture->regions[index]);
        free(capture->regions);
        if (atomic_exchange(&capture->abandoned, true))
            free(capture);
    }
}
