/* Tracks the regions that graphs use, from their capture to their destruction. */
#include "libclient/reg/graph.h"

#include <stdlib.h>

#include "libclient/runtime/gpu.h"

struct graph_regions {
    uint64_t id; /* of its capture */
    struct region **regions;
    size_t count, capacity;
    /* Set when the graph is destroyed or the registry closes. Whichever comes second frees this. */
    atomic_bool abandoned;
    struct graph_regions *next;
};

static void graph_on_destroyed(void *context)
{
    struct graph_regions *graph = context;

    if (atomic_exchange(&graph->abandoned, true))
        free(graph);
    else
        registries_wake_sweep();
}

static struct graph_regions *graph_new(struct registry *registry, const struct gpu_capture *capture)
{
    struct graph_regions *graph = calloc(1, sizeof(*graph));

    if (!graph || gpu_graph_watch(capture->graph, graph_on_destroyed, graph) != ncclSuccess) {
        free(graph);
        return NULL;
    }
    graph->id = capture->id;
    pthread_mutex_lock(&registry->lock);
    graph->next = registry->graphs;
    registry->graphs = graph;
    pthread_mutex_unlock(&registry->lock);
    return graph;
}

bool graph_of_stream(struct registry *registry, void *stream, struct graph_regions **graph)
{
    struct gpu_capture capture = {0};

    if (registry->setup.device->is_gpu && gpu_capture_query(stream, &capture) != ncclSuccess)
        return false;
    *graph = NULL;
    if (!capture.active)
        return true;

    pthread_mutex_lock(&registry->lock);
    struct graph_regions *found = registry->graphs;
    while (found && found->id != capture.id)
        found = found->next;
    pthread_mutex_unlock(&registry->lock);
    *graph = found ? found : graph_new(registry, &capture);
    return *graph != NULL;
}

bool graph_add_region(struct graph_regions *graph, struct region *region)
{
    if (region->capture == graph->id + 1)
        return true;
    if (graph->count == graph->capacity) {
        size_t capacity = 2 * graph->capacity + 8;
        struct region **regions = reallocarray(graph->regions, capacity, sizeof(struct region *));
        if (!regions)
            return false;
        graph->regions = regions;
        graph->capacity = capacity;
    }
    graph->regions[graph->count++] = region;
    region->capture = graph->id + 1;
    region->references++;
    return true;
}

/* The list takes a reference of its own. */
static void region_revoke(struct registry *registry, struct region *region, struct region **revoked)
{
    if (region->revoked)
        return;
    region->revoked = true;
    region->references++;
    region->next_revoked = *revoked;
    *revoked = region;
    region_unindex(registry, region);
    for (uint32_t rank = 0; region->id.generation && rank < registry->setup.local_ranks; rank++)
        __atomic_store_n(region_peer_offsets(registry, region) + rank, 0, __ATOMIC_RELEASE);
}

void graphs_revoke(struct registry *registry, const struct region *region, uint64_t begin, uint64_t end,
                   struct region **revoked)
{
    for (struct graph_regions *graph = registry->graphs; graph; graph = graph->next) {
        for (size_t index = graph->count; index-- > 0;) {
            struct region *used = graph->regions[index];
            if (used != region && (used->interval.end <= begin || end <= used->interval.begin))
                continue;
            region_revoke(registry, used, revoked);
            graph->regions[index] = graph->regions[--graph->count];
            region_unref(registry, used);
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
static void revoked_copy_to_gpu(const struct registry *registry, const struct region *list)
{
    for (; list; list = list->next_revoked)
        if (list->shared)
            (void)registry->setup.copy_peer_offsets(*registry->setup.engine, list->id.row,
                                                    region_peer_offsets(registry, list));
}

static void revoked_unref(struct registry *registry, struct region *list)
{
    for (struct region *region; (region = list);) {
        list = region->next_revoked;
        region_unref(registry, region);
    }
}

void revoked_finish(struct registry *registry, struct region *revoked)
{
    if (!revoked)
        return;
    revoked_copy_to_gpu(registry, revoked);
    revoked_add(registry, revoked);
    registries_wake_sweep();
}

/* A running replay may have cached an offset again, so the GPU's copy is cleared again before peers unmap. */
bool revoked_sweep(struct registry *registry)
{
    pthread_mutex_lock(&registry->lock);
    struct region *list = registry->revoked;
    registry->revoked = NULL;
    pthread_mutex_unlock(&registry->lock);
    if (!list)
        return false;
    if (!registry->setup.engine_is_idle(*registry->setup.engine)) {
        revoked_add(registry, list);
        return true;
    }
    revoked_copy_to_gpu(registry, list);
    pthread_mutex_lock(&registry->lock);
    revoked_unref(registry, list);
    pthread_mutex_unlock(&registry->lock);
    return false;
}

void graphs_sweep(struct registry *registry)
{
    if (registry->closing) {
        revoked_unref(registry, registry->revoked);
        registry->revoked = NULL;
    }
    for (struct graph_regions **link = &registry->graphs; *link;) {
        struct graph_regions *graph = *link;
        if (!registry->closing && !graph->abandoned) {
            link = &graph->next;
            continue;
        }
        *link = graph->next;
        for (size_t index = 0; index < graph->count; index++)
            region_unref(registry, graph->regions[index]);
        free(graph->regions);
        if (atomic_exchange(&graph->abandoned, true))
            free(graph);
    }
}
