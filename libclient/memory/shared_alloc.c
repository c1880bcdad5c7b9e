/* The library's own memory: shared allocations, private device memory and pinned pages. */
#include "libclient/memory/shared_alloc.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ipc/fork.h"
#include "ipc/log.h"
#include "libclient/memory/deferred_free.h"
#include "libclient/memory/segment.h"
#include "libclient/runtime/error.h"

struct shared_alloc {
    struct deferred_free_job job; /* first, so that a job is its allocation */
    struct shared_alloc *next;
    unsigned references; /* its owner's, and one for each mapping within this process */
    struct device *device;
    struct segment segment;
    void *address;
    size_t zeroed; /* bytes at its start */
    bool pinned;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
FORK_RESET(lock);
static struct shared_alloc *allocs;

static void alloc_destroy(struct deferred_free_job *job)
{
    struct shared_alloc *alloc = (struct shared_alloc *)job;
    struct device_scope scope;
    bool freed = device_visit(alloc->device, &scope);
    if (freed) {
        freed =
            (!alloc->pinned || gpu_calls->host_unpin(alloc->segment.base)) && segment_free(&alloc->segment);
        device_leave(&scope);
    }
    if (!freed)
        log_info(LOG_ALLOC, "could not free %zu bytes at %p: %s", alloc->segment.size, alloc->address,
                 cause_text());
    free(alloc);
}

static void alloc_close_file(struct shared_alloc *alloc)
{
    if (alloc->segment.fd >= 0)
        close(alloc->segment.fd);
    alloc->segment.fd = -1;
}

static void alloc_dispose(struct shared_alloc *alloc)
{
    alloc_close_file(alloc);
    alloc->job = (struct deferred_free_job){.run = alloc_destroy, .bytes = alloc->segment.size};
    if (alloc->pinned || segment_free_waits(alloc->segment.type))
        deferred_free_add(&alloc->job);
    else
        alloc_destroy(&alloc->job);
}

/* Leaves the segment without a base if it could not be made. */
static bool alloc_segment(struct shared_alloc *alloc, size_t size, bool on_host, bool coherent)
{
    struct segment *segment = &alloc->segment;
    if (!(on_host ? segment_new_file("ferry-arena", size, segment)
                  : segment_new_device(alloc->device, size, coherent, segment)))
        return false;
    segment->serial = serial_next();
    alloc->address = segment->base;
    if (!on_host || !alloc->device->is_gpu)
        return true;
    alloc->pinned = gpu_calls->host_pin(segment->base, segment->size);
    return alloc->pinned && gpu_calls->host_address(segment->base, &alloc->address);
}

static ncclResult_t alloc_zeroed(struct shared_alloc *alloc, size_t size, bool on_host, bool coherent)
{
    struct device_scope scope;
    TRY(device_enter_relaxed(alloc->device, &scope));
    ncclResult_t result = ncclSuccess;
    if (!alloc_segment(alloc, size, on_host, coherent))
        result = cause_report("allocate %zu bytes of %s memory", size, on_host ? "shared host" : "device");
    else if (!on_host)
        result = gpu_fill(alloc->device, alloc->address, 0, alloc->zeroed);
    device_leave(&scope);
    return result;
}

static ncclResult_t alloc_new(struct device *device, size_t size, size_t zeroed, bool on_host, bool coherent,
                              struct shared_alloc **out)
{
    struct shared_alloc *alloc = malloc(sizeof *alloc);
    if (!alloc)
        return error_from_errno("cannot keep track of an allocation");
    *alloc = (struct shared_alloc){.references = 1, .device = device, .zeroed = zeroed};
    ncclResult_t result = alloc_zeroed(alloc, size, on_host, coherent);
    if (result != ncclSuccess) {
        if (alloc->segment.base)
            alloc_dispose(alloc);
        else
            free(alloc);
        return result;
    }
    pthread_mutex_lock(&lock);
    alloc->next = allocs;
    allocs = alloc;
    pthread_mutex_unlock(&lock);
    *out = alloc;
    return ncclSuccess;
}

ncclResult_t shared_alloc_new_partly_zeroed(struct device *device, size_t size, size_t zeroed,
                                            enum shared_alloc_place place, struct shared_alloc **alloc)
{
    /* A process that makes communicators in a loop may never look idle to the service thread. */
    deferred_free_run();
    return alloc_new(device, size, zeroed, place == SHARED_ON_HOST || !device->is_gpu, true, alloc);
}

ncclResult_t shared_alloc_new(struct device *device, size_t size, enum shared_alloc_place place,
                              struct shared_alloc **alloc)
{
    return shared_alloc_new_partly_zeroed(device, size, size, place, alloc);
}

void *shared_alloc_address(const struct shared_alloc *alloc)
{
    return alloc->address;
}

ncclResult_t shared_alloc_export(struct shared_alloc *alloc, struct shared_segment *out)
{
    struct device_scope scope;
    TRY(device_enter_relaxed(alloc->device, &scope));
    bool exported = segment_export(&alloc->segment, true, &out->exported);
    device_leave(&scope);
    if (!exported)
        return cause_report("export %zu bytes of shared memory", alloc->segment.size);
    alloc_close_file(alloc);
    out->segment = (struct segment_info){alloc->segment.serial, alloc->segment.size};
    return ncclSuccess;
}

size_t shared_alloc_device_bytes(const struct shared_alloc *alloc)
{
    return alloc->pinned ? 0 : alloc->segment.size;
}

bool shared_alloc_can_release(const struct shared_alloc *alloc)
{
    return alloc->segment.type == SEGMENT_VMM;
}

ncclResult_t shared_alloc_release(struct shared_alloc *alloc)
{
    struct device_scope scope;
    if (!shared_alloc_can_release(alloc))
        return ncclSuccess;
    TRY(device_enter_relaxed(alloc->device, &scope));
    bool released = segment_release(&alloc->segment);
    device_leave(&scope);
    return released ? ncclSuccess : cause_report("give %zu bytes of device memory back", alloc->segment.size);
}

ncclResult_t shared_alloc_restore(struct shared_alloc *alloc)
{
    struct device_scope scope;
    if (!shared_alloc_can_release(alloc))
        return ncclSuccess;
    deferred_free_run();
    TRY(device_enter_relaxed(alloc->device, &scope));
    bool restored = segment_restore(&alloc->segment, true);
    device_leave(&scope);
    return restored ? gpu_fill(alloc->device, alloc->address, 0, alloc->zeroed)
                    : cause_report("allocate %zu bytes of device memory", alloc->segment.size);
}

bool shared_alloc_regrant(const struct shared_alloc *alloc, const struct device *device)
{
    const struct segment *segment = &alloc->segment;
    return !shared_alloc_can_release(alloc) ||
           segment_grant(device, segment->type, segment->base, segment->size, segment->device);
}

void shared_alloc_free(struct shared_alloc *alloc)
{
    if (!alloc)
        return;
    pthread_mutex_lock(&lock);
    bool last = --alloc->references == 0;
    for (struct shared_alloc **link = &allocs; last && *link; link = &(*link)->next)
        if (*link == alloc) {
            *link = alloc->next;
            break;
        }
    pthread_mutex_unlock(&lock);
    if (last)
        alloc_dispose(alloc);
}

struct shared_alloc *shared_alloc_ref(const struct device *device, uint64_t serial, void **address)
{
    pthread_mutex_lock(&lock);
    struct shared_alloc *alloc = allocs;
    while (alloc && alloc->segment.serial != serial)
        alloc = alloc->next;
    if (alloc)
        alloc->references++;
    pthread_mutex_unlock(&lock);
    if (!alloc) {
        cause_set(ncclRemoteError, "its owner has freed it");
        return NULL;
    }
    const struct segment *segment = &alloc->segment;
    *address = segment->base;
    if (alloc->pinned ? gpu_calls->host_address(segment->base, address)
                      : segment_grant(device, segment->type, segment->base, segment->size, segment->device))
        return alloc;
    shared_alloc_free(alloc);
    return NULL;
}

/* Small private allocations are kept for reuse, since freeing them would have to wait. */
enum { SMALL_MIN_BYTES = 512, SMALL_MAX_BYTES = 1 << 20 };

static struct cached_alloc {
    struct cached_alloc *next;
    const struct device *device;
    size_t size;
    void *memory;
} *cache;

static size_t small_size(size_t size)
{
    size_t rounded = SMALL_MIN_BYTES;
    while (rounded < size)
        rounded *= 2;
    return rounded;
}

static void *cache_take(const struct device *device, size_t size)
{
    pthread_mutex_lock(&lock);
    struct cached_alloc **link = &cache;
    while (*link && ((*link)->device != device || (*link)->size != size))
        link = &(*link)->next;
    struct cached_alloc *cached = *link;
    if (cached)
        *link = cached->next;
    pthread_mutex_unlock(&lock);
    void *memory = cached ? cached->memory : NULL;
    free(cached);
    return memory;
}

static void cache_put(const struct device *device, void *memory, size_t size)
{
    struct cached_alloc *cached = malloc(sizeof *cached);
    if (!cached)
        return;
    pthread_mutex_lock(&lock);
    *cached = (struct cached_alloc){cache, device, size, memory};
    cache = cached;
    pthread_mutex_unlock(&lock);
}

static ncclResult_t private_alloc_small(struct device *device, size_t size, void **out)
{
    struct device_scope scope;
    TRY(device_enter_relaxed(device, &scope));
    void *memory = cache_take(device, size);
    ncclResult_t result = ncclSuccess;
    if (!memory && !gpu_calls->legacy_alloc(size, false, &memory))
        result = cause_report("allocate %zu bytes of device memory", size);
    else if ((result = gpu_fill(device, memory, 0, size)) != ncclSuccess)
        cache_put(device, memory, size);
    else
        *out = memory;
    device_leave(&scope);
    return result;
}

ncclResult_t private_alloc(struct device *device, size_t size, void **memory)
{
    struct shared_alloc *alloc = NULL;
    if (size <= SMALL_MAX_BYTES)
        return private_alloc_small(device, small_size(size), memory);
    ncclResult_t result = alloc_new(device, size, size, false, false, &alloc);
    if (alloc)
        *memory = alloc->address;
    return result;
}

static struct shared_alloc *alloc_at(const void *address)
{
    pthread_mutex_lock(&lock);
    struct shared_alloc *alloc = allocs;
    while (alloc && alloc->address != address)
        alloc = alloc->next;
    pthread_mutex_unlock(&lock);
    return alloc;
}

void private_free(struct device *device, void *memory, size_t size)
{
    if (!memory)
        return;
    if (size <= SMALL_MAX_BYTES) {
        cache_put(device, memory, small_size(size));
        return;
    }
    shared_alloc_free(alloc_at(memory));
}

size_t private_bytes(const void *memory, size_t size)
{
    return size <= SMALL_MAX_BYTES ? small_size(size) : shared_alloc_device_bytes(alloc_at(memory));
}

/* Freeing waits for all kernels, and unlike synchronising the device it breaks no other thread's capture. */
void device_wait_for_kernels(struct device *device)
{
    struct device_scope scope;
    void *memory;
    if (!device_visit(device, &scope))
        return;
    if (gpu_calls->legacy_alloc(SMALL_MIN_BYTES, false, &memory))
        gpu_calls->legacy_free(memory);
    device_leave(&scope);
}

ncclResult_t pages_pin(struct device *device, void *pages, size_t size, void **device_address)
{
    struct device_scope scope;
    void *address = pages;
    TRY(device_enter_relaxed(device, &scope));
    bool pinned = !device->is_gpu || gpu_calls->host_pin(pages, size);
    /* The caller unmaps the pages after a failure, so this cannot be deferred. */
    if (pinned && device->is_gpu && !gpu_calls->host_address(pages, &address)) {
        gpu_calls->host_unpin(pages);
        pinned = false;
    }
    device_leave(&scope);
    if (!pinned)
        return cause_report("pin %zu bytes of shared memory", size);
    *device_address = address;
    return ncclSuccess;
}

void pages_release(struct device *device, void *pages, size_t size)
{
    if (!device->is_gpu) {
        munmap(pages, size);
        return;
    }
    /* Without memory for the job, the pages can only stay as they are. */
    struct shared_alloc *alloc = malloc(sizeof *alloc);
    if (!alloc)
        return;
    *alloc = (struct shared_alloc){
        .device = device,
        .segment = {.type = SEGMENT_FILE, .base = pages, .size = size, .fd = -1},
        .address = pages,
        .pinned = true,
    };
    alloc_dispose(alloc);
}
