/* Handles are serial numbers that are looked up, so that a stale or foreign one is never followed. */
#include "libclient/reg/handle.h"

#include <search.h>
#include <stdlib.h>

#include "ipc/settings.h"
#include "libclient/memory/deferred_free.h"
#include "libclient/memory/heap.h"
#include "libclient/reg/device_window.h"
#include "libclient/reg/graph.h"
#include "libclient/reg/import.h"
#include "libclient/runtime/error.h"

/* Values look like aligned pointers, for callers that keep flags in the low bits. */
enum { HANDLE_STEP = 256 };

static _Atomic uintptr_t handles_made;

static int handle_compare(const void *a, const void *b)
{
    uintptr_t left = (uintptr_t)((const struct reg_handle *)a)->value;
    uintptr_t right = (uintptr_t)((const struct reg_handle *)b)->value;
    return (left > right) - (left < right);
}

static ncclResult_t handle_allocate(struct registry *registry, struct region *region,
                                    struct reg_handle **handle)
{
    uint32_t parts = region->purpose == REGION_WINDOW ? registry->setup.ranks : 0;
    struct reg_handle *made = *handle = calloc(1, sizeof(*made) + parts * sizeof(struct window_part));

    if (!made)
        return error_from_errno("cannot allocate a registration");
    made->value = (void *)(++handles_made * HANDLE_STEP);
    made->region = region;
    made->part_count = parts;
    if (!parts)
        return ncclSuccess;
    TRY(device_window_new(registry->setup.device, made->value, &made->record));
    made->value = made->record->value;
    return ncclSuccess;
}

ncclResult_t handle_new(struct registry *registry, struct region *region, struct reg_handle **handle)
{
    struct reg_handle *made;
    ncclResult_t result = handle_allocate(registry, region, &made);

    pthread_mutex_lock(&registry->lock);
    if (result == ncclSuccess && !tsearch(made, &registry->handles, handle_compare))
        result = error_set(ncclSystemError, "cannot allocate a registration: out of memory");
    if (result == ncclSuccess)
        *handle = region->handle = made;
    else
        region_release(registry, region);
    pthread_mutex_unlock(&registry->lock);

    if (result != ncclSuccess && made) {
        device_window_free(made->record);
        free(made);
    }
    return result;
}

/* Reports why, with ncclInvalidUsage, if it returns NULL. */
static struct reg_handle *handle_find(struct registry *registry, const char *call, const void *value,
                                      enum handle_kind kind)
{
    static const char *const names[] = {[HANDLE_BUFFER] = "registered buffer", [HANDLE_WINDOW] = "window"};
    struct reg_handle key = {.value = (void *)value};
    struct reg_handle **listed = tfind(&key, &registry->handles, handle_compare);

    if (!listed) {
        error_set(ncclInvalidUsage, "%s: %p is no %s of this communicator, or has been deregistered", call,
                  value, names[kind]);
        return NULL;
    }
    enum handle_kind actual = (*listed)->part_count ? HANDLE_WINDOW : HANDLE_BUFFER;
    if (actual != kind) {
        error_set(ncclInvalidUsage, "%s: %p is a %s, not a %s", call, value, names[actual], names[kind]);
        return NULL;
    }
    return *listed;
}

static void handle_let_go(struct registry *registry, struct reg_handle *handle)
{
    struct region *region = handle->region;

    if (!region)
        return;
    handle->region = NULL;
    region->handle = NULL;
    region_hide(registry, region);
    region_release(registry, region);
}

ncclResult_t handle_close(struct registry *registry, const char *call, const void *value,
                          enum handle_kind kind)
{
    pthread_mutex_lock(&registry->lock);
    struct reg_handle *handle = handle_find(registry, call, value, kind);
    struct region *revoked = NULL;
    if (handle) {
        tdelete(handle, &registry->handles, handle_compare);
        if (handle->region && handle->region->graphs_need_handle)
            captures_revoke(registry, handle->region, 0, 0, &revoked);
        handle_let_go(registry, handle);
    }
    pthread_mutex_unlock(&registry->lock);
    revoked_finish(registry, revoked);
    if (!handle)
        return ncclInvalidUsage;

    for (uint32_t rank = 0; rank < handle->part_count; rank++)
        import_release(registry, handle->parts[rank].import);
    device_window_free(handle->record);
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

static const char *buffer_switched_off(const struct region *region)
{
    setting_refresh(SETTING_NCCL_LOCAL_REGISTER);
    if (!setting_int(SETTING_NCCL_LOCAL_REGISTER))
        return "NCCL_LOCAL_REGISTER is 0";
    if (region->range.segment_count > 1)
        setting_refresh(SETTING_NCCL_MULTI_SEGMENT_REGISTER);
    if (region->range.segment_count > 1 && !setting_int(SETTING_NCCL_MULTI_SEGMENT_REGISTER))
        return "it spans several segments, and NCCL_MULTI_SEGMENT_REGISTER is 0";
    /* ncclMemFree() waits for kernels in any case, and then unmaps what peers have freed. */
    if (region->range.unmap_waits && deferred_free_has_device_comms() &&
        !heap_holds((void *)region->interval.begin, region->interval.end - region->interval.begin))
        return "peers could not unmap it while a device communicator lives: allocate it with ncclMemAlloc";
    return NULL;
}

ncclResult_t buffer_register(struct registry *registry, const void *address, size_t size,
                             enum region_purpose purpose, struct region **region)
{
    TRY(region_new(registry, address, size, purpose, region));
    region_offer(registry, *region, buffer_switched_off(*region));
    return ncclSuccess;
}

void region_expire(struct registry *registry, struct region *region)
{
    region_hide(registry, region);
    if (region->handle && region->purpose == REGION_BUFFER)
        handle_let_go(registry, region->handle);
}

void handles_free(struct registry *registry)
{
    while (registry->handles) {
        struct reg_handle *handle = *(struct reg_handle **)registry->handles; /* a node begins with its key */
        tdelete(handle, &registry->handles, handle_compare);
        handle_let_go(registry, handle);
        if (handle->record) {
            device_window_unpublish(handle->record);
            handle->record->next = registry->records;
            registry->records = handle->record;
        }
        free(handle);
    }
}
