/* Keeps the live allocations of ncclMemAlloc(): slots of slabs on `host`, and whole segments on a GPU. */
#include "libclient/memory/heap.h"

#include <search.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "ipc/log.h"
#include "libclient/error.h"
#include "libclient/memory/reaper.h"
#include "libclient/memory/segment.h"

#define LARGEST_ALLOCATION ((size_t)1 << 47)

struct allocation {
    struct segment segment; /* on `host`, only its base and size */
    struct device *device;
};

static void *tree;
static void (*_Atomic free_hook)(void *memory, size_t size);

static int allocation_compare(const void *left, const void *right)
{
    uintptr_t a = (uintptr_t)((const struct allocation *)left)->segment.base;
    uintptr_t b = (uintptr_t)((const struct allocation *)right)->segment.base;
    return (a > b) - (a < b);
}

static bool memory_take(struct allocation *allocation, size_t size)
{
    struct device_scope scope;
    if (!allocation->device->is_gpu) {
        allocation->segment.size = size;
        return slab_alloc(size, (void **)&allocation->segment.base);
    }
    if (!device_visit(allocation->device, &scope))
        return false;
    bool taken = segment_new_device(allocation->device, size, false, &allocation->segment);
    if (!taken && reaper_deferred_bytes() > 0 && reaper_drain())
        taken = segment_new_device(allocation->device, size, false, &allocation->segment);
    device_leave(&scope);
    return taken;
}

/*
 * Legacy memory is freed at once, waiting as hipFree() does. Left to the reaper, it would stay in use for as
 * long as any graph lives.
 */
static bool memory_return(const struct allocation *allocation)
{
    struct device_scope scope;
    if (!allocation->device->is_gpu) {
        slab_free(allocation->segment.base);
        return true;
    }
    if (!device_visit(allocation->device, &scope))
        return false;
    bool freed = segment_free(&allocation->segment);
    device_leave(&scope);
    return freed;
}

ncclResult_t heap_alloc(struct device *device, size_t size, void **memory)
{
    struct allocation taken = {.device = device};
    if (size > LARGEST_ALLOCATION)
        return error_set(ncclInvalidArgument, "ncclMemAlloc: a size of %zu bytes exceeds the address space",
                         size);
    if (!memory_take(&taken, size))
        return fault_report("allocate %zu bytes for ncclMemAlloc", size);

    struct allocation *allocation = malloc(sizeof *allocation);
    if (allocation)
        *allocation = taken;
    heap_lock();
    bool listed = allocation && tsearch(allocation, &tree, allocation_compare);
    heap_unlock();
    if (!listed) {
        ncclResult_t result = error_from_errno("cannot keep track of an allocation");
        memory_return(&taken);
        free(allocation);
        return result;
    }
    *memory = taken.segment.base;
    log_info(LOG_ALLOC, "ncclMemAlloc: %zu bytes at %p", size, *memory);
    return ncclSuccess;
}

ncclResult_t heap_free(void *memory)
{
    struct allocation key = {.segment.base = memory};
    heap_lock();
    struct allocation **node = (struct allocation **)tfind(&key, &tree, allocation_compare);
    struct allocation *allocation = node ? *node : NULL;
    tdelete(&key, &tree, allocation_compare);
    heap_unlock();
    if (!allocation)
        return error_set(ncclInvalidArgument,
                         "ncclMemFree: ptr %p is not from ncclMemAlloc, or has been freed", memory);

    void (*hook)(void *, size_t) = atomic_load(&free_hook);
    if (hook)
        hook(memory, allocation->segment.size);
    bool freed = memory_return(allocation);
    free(allocation);
    return freed ? ncclSuccess : fault_report("free the memory at %p", memory);
}

void heap_on_free(void (*hook)(void *memory, size_t size))
{
    atomic_store(&free_hook, hook);
}
