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
static int entry_compare(const void *left, const void *right)
{
    const struct segment *a = &((const struct heap_entry *)left)->segment,
                         *b = &((const struct heap_entry *)right)->segment;
    return ((uintptr_t)a->base >= (uintptr_t)b->base + b->size) -
           ((uintptr_t)b->base >= (uintptr_t)a->base + a->size);
}

/* Needs the lock. */
static struct heap_entry *entry_at(const void *address)
{
    struct heap_entry key = {.segment = {.base = (char *)address, .size = 1}};
    struct heap_entry **node = (struct heap_entry **)tfind(&key, &tree, entry_compare);
    return node ? *node : NULL;
}

static bool memory_alloc(struct heap_entry *entry, size_t size)
{
    struct device_scope scope;
    if (!entry->device->is_gpu) {
        entry->segment.size = size;
        return slab_alloc(size, (void **)&entry->segment.base);
    }
    if (!device_visit(entry->device, &scope))
        return false;
    bool made = segment_new_device(entry->device, size, false, &entry->segment);
    if (!made && deferred_free_bytes() > 0) {
        deferred_free_run();
        deferred_free_run_after_sync();
        made = segment_new_device(entry->device, size, false, &entry->segment);
    }
    device_leave(&scope);
    return made;
}

/* Memory is freed at once, even where that waits as hipFree() does. */
static bool memory_free(const struct heap_entry *entry)
{
    struct device_scope scope;
    if (!entry->device->is_gpu) {
        slab_free(entry->segment.base);
        return true;
    }
    if (!device_visit(entry->device, &scope))
        return false;
    bool freed = segment_free(&entry->segment);
    device_leave(&scope);
    return freed;
}

ncclResult_t heap_alloc(struct device *device, size_t size, void **memory)
{
    struct heap_entry made = {.device = device};
    if (size > LARGEST_ALLOCATION)
        return error_set(ncclInvalidArgument, "ncclMemAlloc: a size of %zu bytes exceeds the address space",
                         size);
    if (!memory_alloc(&made, size))
        return cause_report("allocate %zu bytes for ncclMemAlloc", size);

    struct heap_entry *entry = malloc(sizeof *entry);
    if (entry)
        *entry = made;
    heap_lock();
    bool listed = entry && tsearch(entry, &tree, entry_compare);
    heap_unlock();
    if (!listed) {
        ncclResult_t result = error_from_errno("cannot keep track of an allocation");
        memory_free(&made);
        free(entry);
        return result;
    }
    *memory = made.segment.base;
    log_info(LOG_ALLOC, "ncclMemAlloc: %zu bytes at %p", size, *memory);
    return ncclSuccess;
}

ncclResult_t heap_free(void *memory)
{
    heap_lock();
    struct heap_entry *entry = entry_at(memory);
    if (entry && entry->segment.base == memory)
        tdelete(entry, &tree, entry_compare);
    else
        entry = NULL;
    heap_unlock();
    if (!entry)
        return error_set(ncclInvalidArgument,
                         "ncclMemFree: ptr %p is not from ncclMemAlloc, or has been freed", memory);

    /* The application may rely on a free that waits for its kernels, so the hook runs after them too. */
    bool waits = segment_free_waits(entry->segment.type);
    if (waits)
        device_wait_for_kernels(entry->device);
    void (*hook)(void *, size_t) = atomic_load(&free_hook);
    if (hook)
        hook(memory, entry->segment.size);
    bool freed = memory_free(entry);
    free(entry);
    if (!freed)
        return cause_report("free the memory at %p", memory);
    if (waits)
        deferred_free_run_after_sync();
    return ncclSuccess;
}

bool heap_contains(const void *address, size_t size)
{
    heap_lock();
    const struct heap_entry *entry = entry_at(address);
    bool contains =
        entry && size <= entry->segment.size - (size_t)((const char *)address - entry->segment.base);
    heap_unlock();
    return contains;
}

void heap_on_free(void (*hook)(void *memory, size_t size))
{
    atomic_store(&free_hook, hook);
}
