/* Device memory for records comes in slabs, which stay. The slot that has been free for longest is used
 * first. */
#include "libclient/reg/device_window.h"

#include <pthread.h>
#include <stdlib.h>

#include "ipc/fork.h"
#include "ipc/table.h"
#include "libclient/memory/shared_alloc.h"
#include "libclient/runtime/error.h"
#include "libclient/runtime/gpu.h"

enum { SLOT_BYTES = 768, SLAB_BYTES = 170 * SLOT_BYTES };
#define ONE_USE ((uintptr_t)1 << FERRY_WINDOW_ADDRESS_BITS)

static_assert(sizeof(struct ncclWindow_vidmem) <= SLOT_BYTES, "a record fits its slot");

/* `taking` comes first and guards the fresh slots. It is held around an allocation, so deregistering avoids
 * it. */
static pthread_mutex_t taking = PTHREAD_MUTEX_INITIALIZER, lock = PTHREAD_MUTEX_INITIALIZER;
static struct table published;
static struct device_window_pool {
    struct device_window *oldest, *newest;
    char *fresh, *end; /* of the latest slab */
} pools[GPU_MAX_DEVICES];
FORK_RESET(taking);
FORK_RESET(lock);
FORK_RESET(published);
FORK_RESET(pools);

/* Needs `taking`. Nothing else takes a slot, so the pool still has one afterwards. */
static ncclResult_t pool_stock(struct device *device, struct device_window_pool *pool)
{
    void *slab;

    pthread_mutex_lock(&lock);
    bool stocked = pool->fresh != pool->end || pool->oldest;
    pthread_mutex_unlock(&lock);
    if (stocked)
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
    struct device_window *spent = pool->oldest;
    pool->oldest = spent->next;
    pthread_mutex_unlock(&lock);
    uintptr_t value = (uintptr_t)spent->value + ONE_USE;
    free(spent);
    return (void *)value;
}

/* Without `value` it only makes sure that there is a slot. */
static ncclResult_t slot_new(struct device *device, void **value)
{
    struct device_window_pool *pool = &pools[device->ordinal];

    if (!device->is_gpu)
        return ncclSuccess;
    pthread_mutex_lock(&taking);
    ncclResult_t result = pool_stock(device, pool);
    if (result == ncclSuccess && value)
        *value = slot_take(pool);
    pthread_mutex_unlock(&taking);
    return result;
}

ncclResult_t device_windows_prepare(struct device *device)
{
    return slot_new(device, NULL);
}

ncclResult_t device_window_new(struct device *device, void *serial, struct device_window **record)
{
    struct device_window *made = malloc(sizeof *made);

    if (!made)
        return error_from_errno("cannot allocate a window");
    *made = (struct device_window){.value = serial, .device = device};
    ncclResult_t result = slot_new(device, &made->value);
    if (result == ncclSuccess)
        *record = made;
    else
        free(made);
    return result;
}

ncclResult_t device_window_publish(struct device_window *record)
{
    if (record->device->is_gpu)
        TRY(gpu_copy(record->device, (void *)((uintptr_t)record->value % ONE_USE), &record->contents,
                     sizeof record->contents));
    pthread_mutex_lock(&lock);
    bool listed = table_add(&published, (uintptr_t)record->value, record);
    pthread_mutex_unlock(&lock);
    return listed ? ncclSuccess : error_set(ncclSystemError, "cannot allocate a window: out of memory");
}

bool device_window_read(const void *value, struct device_window *copy)
{
    pthread_mutex_lock(&lock);
    const struct device_window *record = table_find(&published, (uintptr_t)value);
    if (record)
        *copy = *record;
    pthread_mutex_unlock(&lock);
    return record;
}

void device_window_unpublish(const struct device_window *record)
{
    if (!record)
        return;
    pthread_mutex_lock(&lock);
    table_remove(&published, (uintptr_t)record->value);
    pthread_mutex_unlock(&lock);
}

/* A slot whose count of uses would wrap is given up. */
void device_window_free(struct device_window *record)
{
    device_window_unpublish(record);
    if (!record || !record->device->is_gpu || (uintptr_t)record->value > UINTPTR_MAX - ONE_USE) {
        free(record);
        return;
    }
    struct device_window_pool *pool = &pools[record->device->ordinal];
    record->next = NULL;
    pthread_mutex_lock(&lock);
    *(pool->oldest ? &pool->newest->next : &pool->oldest) = record;
    pool->newest = record;
    pthread_mutex_unlock(&lock);
}
