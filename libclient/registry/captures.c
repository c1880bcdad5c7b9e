/* Follows graphs from their capture to their destruction. */
#include "libclient/registry/captures.h"

#include <stdlib.h>

#include "libclient/runtime/gpu.h"

struct capture {
    uint64_t id;
    struct region **regions;
    size_t count, capacity;
    /* Set by the graph's end and by the registry's, whichever comes first. The second frees the capture. */
    atomic_bool abandoned;
    struct capture *next;
};

static void capture_on_graph_gone(void *context)
{
    struct capture *capture = context;

    if (atomic_exchange(&capture->abandoned, true))
        free(capture);
    else
        registries_tend();
}

static struct capture *capture_new(struct registry *registry, const struct gpu_capture *state)
{
    struct capture *capture = calloc(1, sizeof(*capture));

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

bool capture_of_stream(struct registry *registry, void *stream, struct capture **capture)
{
    struct gpu_capture state = {0};

    if (registry->setup.device->is_gpu && gpu_capture_query(stream, &state) != ncclSuccess)
        return false;
    *capture = NULL;
    if (!state.active)
        return true;

    pthread_mutex_lock(&registry->lock);
    struct capture *found = registry->captures;
    while (found && found->id != state.id)
        found = found->next;
    pthread_mutex_unlock(&registry->lock);
    *capture = found ? found : capture_new(registry, &state);
    return *capture != NULL;
}

bool capture_hold(struct capture *capture, struct region *region)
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

void captures_sweep(struct registry *registry)
{
    for (struct capture **link = &registry->captures; *link;) {
        struct capture *capture = *link;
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
