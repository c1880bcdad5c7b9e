/* Windows take slots in device slabs that are never freed. The longest-free slot is reused first. */
#include "libclient/reg/device_window.h"

#include <assert.h>
#include <pthread.h>
#include <stdlib.h>

#include "ipc/fork.h"
#include "ipc/table.h"
#include "libclient/memory/shared_alloc.h"
#include "libclient/runtime/error.h"
#include "libclient/runtime/gpu.h"

enum { SLOT_BYTES = 768, SLAB_BYTES = 170 * SLOT_BYTES };
#define ONE_USE ((uintptr_t)1 << FERRY_WINDOW_ADDRESS_BITS)

static_assert(sizeof(struct ncclWindow_vidmem) <= SLOT_BYTES, "a window fits its slot");

/* `alloc_lock` is taken first, and guards the fresh slots. Allocating holds it, so freeing avoids it. */
static pthread_mutex_t alloc_lock = PTHREAD_MUTEX_INITIALIZER, lock = PTHREAD_MUTEX_INITIALIZER;
static struct table published;
static struct device_window_pool {
    struct device_window *oldest, *newest;
    char *fresh, *end; /* of the latest slab */
} pools[GPU_MAX_DEVICES];
FORK_RESET(alloc_lock);
FORK_RESET(lock);
FORK_RESET(published);
FORK_RESET(pools);

/* Needs `alloc_lock`. Nothing else takes a slot, so the pool still has one afterwards. */
static ncclResult_t pool_refill(struct device *device, struct device_window_pool *pool)
{
    void *slab;

    pthread_mutex_lock(&lock);
    bool has_slot = pool->fresh != pool->end || pool->oldest;
    pthread_mutex_unlock(&lock);
    if (has_slot)
        return ncclSuccess;
    TRY(private_alloc(device, SLAB_BYTES, &slab));
    pool->fresh = slab;
    pool->end = pool->fresh + SLAB_BYTES;
    return ncclSuccess;
}

static void *slot_take(struct device_window_pool *pool)
{
    if (pool->fresh != pool->end) {
        pool->fresh += SLOT_BYTES;
        return (void *)((uintptr_t)pool->fresh - SLOT_BYTES + ONE_USE);
    }
    pthread_mutex_lock(&lock);
    struct device_window *unused = pool->oldest;
    pool->oldest = unused->next;
    pthread_mutex_unlock(&lock);
    uintptr_t value = (uintptr_t)unused->value + ONE_USE;
    free(unused);
    return (void *)value;
}

/* Without `value` it only makes sure that there is a slot. */
static ncclResult_t slot_new(struct device *device, void **value)
{
    struct device_window_pool *pool = &pools[device->ordinal];

    if (!device->is_gpu)
        return ncclSuccess;
    pthread_mutex_lock(&alloc_lock);
    ncclResult_t result = pool_refill(device, pool);
    if (result == ncclSuccess && value)
        *value = slot_take(pool);
    pthread_mutex_unlock(&alloc_lock);
    return result;
}

ncclResult_t device_windows_prepare(struct device *device)
{
    return slot_new(device, NULL);
}

ncclResult_t device_window_new(struct device *device, void *serial, struct device_window **window)
{
    struct device_window *made = malloc(sizeof *made);

    if (!made)
        return error_from_errno("cannot allocate a window");
    *made = (struct device_window){.value = serial, .device = device};
    ncclResult_t result = slot_new(device, &made->value);
    if (result == ncclSuccess)
        *window = made;
    else
        free(made);
    return result;
}

ncclResult_t device_window_publish(struct device_window *window)
{
    if (window->device->is_gpu)
        TRY(gpu_copy(window->device, (void *)((uintptr_t)window->value % ONE_USE), &window->contents,
                     sizeof window->contents));
    pthread_mutex_lock(&lock);
    bool added = table_add(&published, (uintptr_t)window->value, window);
    pthread_mutex_unlock(&lock);
    return added ? ncclSuccess : error_set(ncclSystemError, "cannot allocate a window: out of memory");
}

bool device_window_read(const void *value, struct device_window *copy)
{
    pthread_mutex_lock(&lock);
    const struct device_window *window = table_find(&published, (uintptr_t)value);
    if (window)
        *copy = *window;
    pthread_mutex_unlock(&lock);
    return window;
}

void device_window_unpublish(const struct device_window *window)
{
    if (!window)
        return;
    pthread_mutex_lock(&lock);
    table_remove(&published, (uintptr_t)window->value);
    pthread_mutex_unlock(&lock);
}

/* A slot whose count of uses would wrap is given up. */
void device_window_free(struct device_window *window)
{
    device_window_unpublish(window);
    if (!window || !window->device->is_gpu || (uintptr_t)window->value > UINTPTR_MAX - ONE_USE) {
        free(window);
        return;
    }
    struct device_window_pool *pool = &pools[window->device->ordinal];
    window->next = NULL;
    pthread_mutex_lock(&lock);
    *(pool->oldest ? &pool->newest->next : &pool->oldest) = window;
    pool->newest = window;
    pthread_mutex_unlock(&lock);
}
