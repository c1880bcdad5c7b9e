/* Handles are serial numbers that are looked up, so that a stale or foreign one is never dereferenced. */
#include "libclient/reg/handle.h"

#include <stdlib.h>

#include "libclient/reg/device_window.h"
#include "libclient/reg/graph.h"
#include "libclient/reg/import.h"
#include "libclient/runtime/error.h"

/* Values look like aligned pointers, for callers that keep flags in the low bits. */
enum { HANDLE_STEP = 256 };

static _Atomic uintptr_t handles_made;

static ncclResult_t handle_allocate(struct registry *registry, struct region *region,
                                    struct reg_handle **handle)
{
    uint32_t parts = region->purpose == REGION_WINDOW ? registry->setup.local_ranks : 0;
    struct reg_handle *made = *handle = calloc(1, sizeof *made + parts * sizeof(struct window_part));

    if (!made)
        return error_from_errno("cannot allocate a registration");
    made->value = (void *)(++handles_made * HANDLE_STEP);
    made->region = region;
    made->part_count = parts;
    if (!parts)
        return ncclSuccess;
    TRY(device_window_new(registry->setup.device, made->value, &made->device_window));
    made->value = made->device_window->value;
    return ncclSuccess;
}

ncclResult_t handle_new(struct registry *registry, struct region *region, struct reg_handle **handle)
{
    struct reg_handle *made;
    ncclResult_t result = handle_allocate(registry, region, &made);

    pthread_mutex_lock(&registry->lock);
    if (result == ncclSuccess && !table_add(&registry->handles, (uintptr_t)made->value, made))
        result = error_set(ncclSystemError, "cannot allocate a registration: out of memory");
    if (result == ncclSuccess)
        *handle = region->handle = made;
    else
        region_unref(registry, region);
    pthread_mutex_unlock(&registry->lock);

    if (result != ncclSuccess && made) {
        device_window_free(made->device_window);
        free(made);
    }
    return result;
}

/* Reports why, with ncclInvalidUsage, if it returns NULL. */
static struct reg_handle *handle_find(struct registry *registry, const char *call, const void *value,
                                      enum handle_kind kind)
{
    static const char *const names[] = {[HANDLE_BUFFER] = "registered buffer", [HANDLE_WINDOW] = "window"};
    struct reg_handle *handle = table_find(&registry->handles, (uintptr_t)value);

    if (!handle) {
        error_set(ncclInvalidUsage, "%s: %p is no %s of this communicator, or has been deregistered", call,
                  value, names[kind]);
        return NULL;
    }
    enum handle_kind actual = handle->part_count ? HANDLE_WINDOW : HANDLE_BUFFER;
    if (actual != kind) {
        error_set(ncclInvalidUsage, "%s: %p is a %s, not a %s", call, value, names[actual], names[kind]);
        return NULL;
    }
    return handle;
}

static void handle_detach(struct registry *registry, struct reg_handle *handle)
{
    struct region *region = handle->region;

    if (!region)
        return;
    handle->region = NULL;
    region->handle = NULL;
    region_unindex(registry, region);
    region_unref(registry, region);
}

ncclResult_t handle_close(struct registry *registry, const char *call, const void *value,
                          enum handle_kind kind)
{
    pthread_mutex_lock(&registry->lock);
    struct reg_handle *handle = handle_find(registry, call, value, kind);
    struct region *revoked = NULL;
    if (handle) {
        table_remove(&registry->handles, (uintptr_t)value);
        if (handle->region && handle->region->graphs_need_handle)
            graphs_revoke(registry, handle->region, 0, 0, &revoked);
        handle_detach(registry, handle);
    }
    pthread_mutex_unlock(&registry->lock);
    revoked_finish(registry, revoked);
    if (!handle)
        return ncclInvalidUsage;

    for (uint32_t rank = 0; rank < handle->part_count; rank++)
        import_unref(registry, handle->parts[rank].import);
    device_window_free(handle->device_window);
    free(handle);
    return ncclSuccess;
}

ncclResult_t handle_window_part(struct registry *registry, const char *call, const void *value, uint32_t rank,
                                struct window_part *part)
{
    pthread_mutex_lock(&registry->lock);
    const struct reg_handle *handle = handle_find(registry, call, value, HANDLE_WINDOW);
    if (handle)
        *part = handle->parts[rank];
    pthread_mutex_unlock(&registry->lock);
    return handle ? ncclSuccess : ncclInvalidUsage;
}

void handle_invalidate_region(struct registry *registry, struct region *region)
{
    region_unindex(registry, region);
    if (region->handle && region->purpose == REGION_BUFFER)
        handle_detach(registry, region->handle);
}

void handles_free(struct registry *registry)
{
    struct reg_handle *handle;

    TABLE_EACH (&registry->handles, handle) {
        handle_detach(registry, handle);
        if (handle->device_window) {
            device_window_unpublish(handle->device_window);
            handle->device_window->next = registry->closed_windows;
            registry->closed_windows = handle->device_window;
        }
        free(handle);
    }
    table_free(&registry->handles);
}
