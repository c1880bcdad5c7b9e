/* Device memory for records comes in slabs, which stay. The slot that has been free for longest is used
 * first. */
#include "libclient/registry/records.h"

#include <pthread.h>
#include <stdlib.h>

#include "ipc/table.h"
#include "libclient/error.h"
#include "libclient/memory/block.h"
#include "libclient/runtime/gpu.h"

enum { SLOT_BYTES = 768, SLAB_SLOTS = 170 };
#define ONE_USE ((uintptr_t)1 << FERRY_WINDOW_ADDRESS_BITS)

static_assert(sizeof(struct ncclWindow_vidmem) <= SLOT_BYTES, "a record fits its slot");

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct table published;
static struct pool {
    struct record *oldest, *newest;
    char *fresh, *end; /* of the latest slab */
} pools[GPU_MAX_DEVICES];

/* Needs the lock. It gives NULL if there is no slot without a new slab. */
static void *slot_take(struct pool *pool)
{
    struct record *spent = pool->oldest;
    uintptr_t value = 0;

    if (pool->fresh != pool->end) {
        value = (uintptr_t)pool->fresh + ONE_USE;
        pool->fresh += SLOT_BYTES;
    } else if (spent) {
        value = (uintptr_t)spent->value + ONE_USE;
        pool->oldest = spent->next;
        free(spent);
    }
    return (void *)value;
}

/* Threads that race for a new slab wait for each other, but not under the lock that deregistering takes. */
static ncclResult_t slot_new(struct device *device, void **value)
{
    static pthread_mutex_t growing = PTHREAD_MUTEX_INITIALIZER;
    struct pool *pool = &pools[device->ordinal];
    ncclResult_t result = ncclSuccess;

    pthread_mutex_lock(&growing);
    for (void *slab = NULL; result == ncclSuccess;
         result = private_alloc(device, SLAB_SLOTS * SLOT_BYTES, &slab)) {
        pthread_mutex_lock(&lock);
        if (slab) {
            pool->fresh = slab;
            pool->end = pool->fresh + SLAB_SLOTS * SLOT_BYTES;
        }
        *value = slot_take(pool);
        pthread_mutex_unlock(&lock);
        if (*value)
            break;
    }
    pthread_mutex_unlock(&growing);
    return result;
}

ncclResult_t record_new(struct device *device, void *serial, struct record **record)
{
    struct record *made = malloc(sizeof *made);

    if (!made)
        return error_from_errno("cannot allocate a window");
    *made = (struct record){.value = serial, .device = device};
    ncclResult_t result = device->is_gpu ? slot_new(device, &made->value) : ncclSuccess;
    if (result == ncclSuccess)
        *record = made;
    else
        free(made);
    return result;
}

ncclResult_t record_publish(struct record *record)
{
    if (record->device->is_gpu)
        TRY(gpu_copy(record->device, (void *)((uintptr_t)record->value % ONE_USE), &record->contents,
                     sizeof record->contents));
    pthread_mutex_lock(&lock);
    bool listed = table_add(&published, (uintptr_t)record->value, record);
    pthread_mutex_unlock(&lock);
    return listed ? ncclSuccess : error_set(ncclSystemError, "cannot allocate a window: out of memory");
}

bool record_read(const void *value, struct record *copy)
{
    pthread_mutex_lock(&lock);
    const struct record *record = table_find(&published, (uintptr_t)value);
    if (record)
        *copy = *record;
    pthread_mutex_unlock(&lock);
    return record;
}

void record_hide(const struct record *record)
{
    if (!record)
        return;
    pthread_mutex_lock(&lock);
    table_remove(&published, (uintptr_t)record->value);
    pthread_mutex_unlock(&lock);
}

/* A slot whose count of uses would wrap is given up. */
void record_free(struct record *record)
{
    record_hide(record);
    if (!record || !record->device->is_gpu || (uintptr_t)record->value > UINTPTR_MAX - ONE_USE) {
        free(record);
        return;
    }
    struct pool *pool = &pools[record->device->ordinal];
    record->next = NULL;
    pthread_mutex_lock(&lock);
    *(pool->oldest ? &pool->newest->next : &pool->oldest) = record;
    pool->newest = record;
    pthread_mutex_unlock(&lock);
}
