/* Keeps the live allocations of ncclMemAlloc(): slots of slabs on `host`, and whole segments on a GPU. */
#include "libclient/memory/heap.h"

#include <search.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "ipc/log.h"
#include "libclient/memory/deferred_free.h"
#include "libclient/memory/segment.h"
#include "libclient/memory/shared_alloc.h"
#include "libclient/runtime/error.h"

#define LARGEST_ALLOCATION ((size_t)1 << 47)

struct heap_entry {
    struct segment segment; /* on `host`, only its base and size */
    struct device *device;
};

static void *tree;
static void (*_Atomic free_hook)(void *memory, size_t size);

/* Allocations that overlap are equal. */
static int allocation_compare(const void *left, const void *right)
{
    const struct segment *a = &((const struct heap_entry *)left)->segment,
                         *b = &((const struct heap_entry *)right)->segment;
    return ((uintptr_t)a->base >= (uintptr_t)b->base + b->size) -
           ((uintptr_t)b->base >= (uintptr_t)a->base + a->size);
}

/* Needs the lock. */
static struct heap_entry *allocation_at(const void *address)
{
    struct heap_entry key = {.segment = {.base = (char *)address, .size = 1}};
    struct heap_entry **node = (struct heap_entry **)tfind(&key, &tree, allocation_compare);
    return node ? *node : NULL;
}

static bool memory_take(struct heap_entry *allocation, size_t size)
{
    struct device_scope scope;
    if (!allocation->device->is_gpu) {
        allocation->segment.size = size;
        return slab_alloc(size, (void **)&allocation->segment.base);
    }
    if (!device_visit(allocation->device, &scope))
        return false;
    bool taken = segment_new_device(allocation->device, size, false, &allocation->segment);
    if (!taken && deferred_free_bytes() > 0) {
        deferred_free_run();
        deferred_free_run_after_sync();
        taken = segment_new_device(allocation->device, size, false, &allocation->segment);
    }
    device_leave(&scope);
    return taken;
}

/* Memory is freed at once, even where that waits as hipFree() does. */
static bool memory_return(const struct heap_entry *allocation)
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
    struct heap_entry taken = {.device = device};
    if (size > LARGEST_ALLOCATION)
        return error_set(ncclInvalidArgument, "ncclMemAlloc: a size of %zu bytes exceeds the address space",
                         size);
    if (!memory_take(&taken, size))
        return cause_report("allocate %zu bytes for ncclMemAlloc", size);

    struct heap_entry *allocation = malloc(sizeof *allocation);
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
    heap_lock();
    struct heap_entry *allocation = allocation_at(memory);
    if (allocation && allocation->segment.base == memory)
        tdelete(allocation, &tree, allocation_compare);
    else
        allocation = NULL;
    heap_unlock();
    if (!allocation)
        return error_set(ncclInvalidArgument,
                         "ncclMemFree: ptr %p is not from ncclMemAlloc, or has been freed", memory);

    /* Where freeing waits for kernels, the application may count on that, and the hook must follow them too.
     */
    bool waits = segment_free_waits(allocation->segment.type);
    if (waits)
        device_wait_for_kernels(allocation->device);
    void (*hook)(void *, size_t) = atomic_load(&free_hook);
    if (hook)
        hook(memory, allocation->segment.size);
    bool freed = memory_return(allocation);
    free(allocation);
    if (!freed)
        return cause_report("free the memory at %p", memory);
    if (waits)
        deferred_free_run_after_sync();
    return ncclSuccess;
}

bool heap_holds(const void *address, size_t size)
{
    heap_lock();
    const struct heap_entry *allocation = allocation_at(address);
    bool holds = allocation && size <= allocation->segment.size -
                                           (size_t)((const char *)address - allocation->segment.base);
    heap_unlock();
    return holds;
}

void heap_on_free(void (*hook)(void *memory, size_t size))
{
    atomic_store(&free_hook, hook);
}
