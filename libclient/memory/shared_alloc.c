/* The library's own memory: shared blocks, private device memory and pinned pages. */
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
    struct deferred_free_job job; /* first, so that a job is its block */
    struct shared_alloc *next;
    unsigned references; /* its owner's, and one for each mapping within this process */
    struct device *device;
    struct segment segment;
    void *address;
    bool pinned;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
FORK_RESET(lock);
static struct shared_alloc *blocks;

static void block_destroy(struct deferred_free_job *job)
{
    struct shared_alloc *block = (struct shared_alloc *)job;
    struct device_scope scope;
    bool freed = device_visit(block->device, &scope);
    if (freed) {
        freed =
            (!block->pinned || gpu_calls->host_unpin(block->segment.base)) && segment_free(&block->segment);
        device_leave(&scope);
    }
    if (!freed)
        log_info(LOG_ALLOC, "could not free %zu bytes at %p: %s", block->segment.size, block->address,
                 cause_text());
    free(block);
}

static void block_close_file(struct shared_alloc *block)
{
    if (block->segment.fd >= 0)
        close(block->segment.fd);
    block->segment.fd = -1;
}

static void block_dispose(struct shared_alloc *block)
{
    block_close_file(block);
    block->job = (struct deferred_free_job){.run = block_destroy, .bytes = block->segment.size};
    if (block->pinned || segment_free_waits(block->segment.type))
        deferred_free_add(&block->job);
    else
        block_destroy(&block->job);
}

/* Leaves the segment without a base if it could not be made. */
static bool block_allocate(struct shared_alloc *block, size_t size, bool on_host, bool coherent)
{
    struct segment *segment = &block->segment;
    if (!(on_host ? segment_new_file("ferry-arena", size, segment)
                  : segment_new_device(block->device, size, coherent, segment)))
        return false;
    segment->serial = serial_next();
    block->address = segment->base;
    if (!on_host || !block->device->is_gpu)
        return true;
    block->pinned = gpu_calls->host_pin(segment->base, segment->size);
    return block->pinned && gpu_calls->host_address(segment->base, &block->address);
}

static ncclResult_t block_fill(struct shared_alloc *block, size_t size, bool on_host, bool coherent)
{
    struct device_scope scope;
    TRY(device_enter_relaxed(block->device, &scope));
    ncclResult_t result = ncclSuccess;
    if (!block_allocate(block, size, on_host, coherent))
        result = cause_report("allocate %zu bytes of %s memory", size, on_host ? "shared host" : "device");
    else if (!on_host)
        result = gpu_fill(block->device, block->address, 0, block->segment.size);
    device_leave(&scope);
    return result;
}

static ncclResult_t block_make(struct device *device, size_t size, bool on_host, bool coherent,
                               struct shared_alloc **out)
{
    struct shared_alloc *block = malloc(sizeof *block);
    if (!block)
        return error_from_errno("cannot allocate a block");
    *block = (struct shared_alloc){.references = 1, .device = device};
    ncclResult_t result = block_fill(block, size, on_host, coherent);
    if (result != ncclSuccess) {
        if (block->segment.base)
            block_dispose(block);
        else
            free(block);
        return result;
    }
    pthread_mutex_lock(&lock);
    block->next = blocks;
    blocks = block;
    pthread_mutex_unlock(&lock);
    *out = block;
    return ncclSuccess;
}

ncclResult_t shared_alloc_new(struct device *device, size_t size, enum shared_alloc_place place,
                              struct shared_alloc **block)
{
    /* A process that makes communicators in a loop may never look idle to the service thread. */
    deferred_free_run();
    return block_make(device, size, place == SHARED_ON_HOST || !device->is_gpu, true, block);
}

void *shared_alloc_address(const struct shared_alloc *block)
{
    return block->address;
}

ncclResult_t shared_alloc_export(struct shared_alloc *block, struct shared_segment *out)
{
    struct device_scope scope;
    TRY(device_enter_relaxed(block->device, &scope));
    bool exported = segment_export(&block->segment, true, &out->exported);
    device_leave(&scope);
    if (!exported)
        return cause_report("export %zu bytes of shared memory", block->segment.size);
    block_close_file(block);
    out->segment = (struct segment_info){block->segment.serial, block->segment.size};
    return ncclSuccess;
}

size_t shared_alloc_device_bytes(const struct shared_alloc *block)
{
    return block->pinned ? 0 : block->segment.size;
}

bool shared_alloc_can_release(const struct shared_alloc *block)
{
    return block->segment.type == SEGMENT_VMM;
}

ncclResult_t shared_alloc_release(struct shared_alloc *block)
{
    struct device_scope scope;
    if (!shared_alloc_can_release(block))
        return ncclSuccess;
    TRY(device_enter_relaxed(block->device, &scope));
    bool vacated = segment_release(&block->segment);
    device_leave(&scope);
    return vacated ? ncclSuccess : cause_report("give %zu bytes of device memory back", block->segment.size);
}

ncclResult_t shared_alloc_restore(struct shared_alloc *block)
{
    struct device_scope scope;
    if (!shared_alloc_can_release(block))
        return ncclSuccess;
    deferred_free_run();
    TRY(device_enter_relaxed(block->device, &scope));
    bool filled = segment_restore(&block->segment, true);
    device_leave(&scope);
    return filled ? gpu_fill(block->device, block->address, 0, block->segment.size)
                  : cause_report("allocate %zu bytes of device memory", block->segment.size);
}

bool shared_alloc_regrant(const struct shared_alloc *block, const struct device *device)
{
    const struct segment *segment = &block->segment;
    return !shared_alloc_can_release(block) ||
           segment_grant(device, segment->type, segment->base, segment->size, segment->device);
}

void shared_alloc_free(struct shared_alloc *block)
{
    if (!block)
        return;
    pthread_mutex_lock(&lock);
    bool last = --block->references == 0;
    for (struct shared_alloc **link = &blocks; last && *link; link = &(*link)->next)
        if (*link == block) {
            *link = block->next;
            break;
        }
    pthread_mutex_unlock(&lock);
    if (last)
        block_dispose(block);
}

struct shared_alloc *shared_alloc_ref(const struct device *device, uint64_t serial, void **address)
{
    pthread_mutex_lock(&lock);
    struct shared_alloc *block = blocks;
    while (block && block->segment.serial != serial)
        block = block->next;
    if (block)
        block->references++;
    pthread_mutex_unlock(&lock);
    if (!block) {
        cause_set(ncclRemoteError, "its owner has freed it");
        return NULL;
    }
    const struct segment *segment = &block->segment;
    *address = segment->base;
    if (block->pinned ? gpu_calls->host_address(segment->base, address)
                      : segment_grant(device, segment->type, segment->base, segment->size, segment->device))
        return block;
    shared_alloc_free(block);
    return NULL;
}

/* Small private allocations are kept for reuse, since freeing them would have to wait. */
enum { SPARE_MIN_BYTES = 512, SPARE_MAX_BYTES = 1 << 20 };

static struct cached_alloc {
    struct cached_alloc *next;
    const struct device *device;
    size_t size;
    void *memory;
} *spares;

static size_t spare_size(size_t size)
{
    size_t rounded = SPARE_MIN_BYTES;
    while (rounded < size)
        rounded *= 2;
    return rounded;
}

static void *spare_take(const struct device *device, size_t size)
{
    pthread_mutex_lock(&lock);
    struct cached_alloc **link = &spares;
    while (*link && ((*link)->device != device || (*link)->size != size))
        link = &(*link)->next;
    struct cached_alloc *spare = *link;
    if (spare)
        *link = spare->next;
    pthread_mutex_unlock(&lock);
    void *memory = spare ? spare->memory : NULL;
    free(spare);
    return memory;
}

static void spare_keep(const struct device *device, void *memory, size_t size)
{
    struct cached_alloc *spare = malloc(sizeof *spare);
    if (!spare)
        return;
    pthread_mutex_lock(&lock);
    *spare = (struct cached_alloc){spares, device, size, memory};
    spares = spare;
    pthread_mutex_unlock(&lock);
}

static ncclResult_t private_alloc_small(struct device *device, size_t size, void **out)
{
    struct device_scope scope;
    TRY(device_enter_relaxed(device, &scope));
    void *memory = spare_take(device, size);
    ncclResult_t result = ncclSuccess;
    if (!memory && !gpu_calls->legacy_alloc(size, false, &memory))
        result = cause_report("allocate %zu bytes of device memory", size);
    else if ((result = gpu_fill(device, memory, 0, size)) != ncclSuccess)
        spare_keep(device, memory, size);
    else
        *out = memory;
    device_leave(&scope);
    return result;
}

ncclResult_t private_alloc(struct device *device, size_t size, void **memory)
{
    struct shared_alloc *block = NULL;
    if (size <= SPARE_MAX_BYTES)
        return private_alloc_small(device, spare_size(size), memory);
    ncclResult_t result = block_make(device, size, false, false, &block);
    if (block)
        *memory = block->address;
    return result;
}

static struct shared_alloc *block_at(const void *address)
{
    pthread_mutex_lock(&lock);
    struct shared_alloc *block = blocks;
    while (block && block->address != address)
        block = block->next;
    pthread_mutex_unlock(&lock);
    return block;
}

void private_free(struct device *device, void *memory, size_t size)
{
    if (!memory)
        return;
    if (size <= SPARE_MAX_BYTES) {
        spare_keep(device, memory, spare_size(size));
        return;
    }
    shared_alloc_free(block_at(memory));
}

size_t private_bytes(const void *memory, size_t size)
{
    return size <= SPARE_MAX_BYTES ? spare_size(size) : shared_alloc_device_bytes(block_at(memory));
}

/* Freeing waits for them all, and unlike synchronising the device it breaks no other thread's capture. */
void device_wait_for_kernels(struct device *device)
{
    struct device_scope scope;
    void *memory;
    if (!device_visit(device, &scope))
        return;
    if (gpu_calls->legacy_alloc(SPARE_MIN_BYTES, false, &memory))
        gpu_calls->legacy_free(memory);
    device_leave(&scope);
}

ncclResult_t pages_pin(struct device *device, void *pages, size_t size, void **device_address)
{
    struct device_scope scope;
    void *address = pages;
    TRY(device_enter_relaxed(device, &scope));
    bool pinned = !device->is_gpu || gpu_calls->host_pin(pages, size);
    /* The caller unmaps the pages after a failure, so this cannot be left to the reaper. */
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
    struct shared_alloc *block = malloc(sizeof *block);
    if (!block)
        return;
    *block = (struct shared_alloc){
        .device = device,
        .segment = {.type = SEGMENT_FILE, .base = pages, .size = size, .fd = -1},
        .address = pages,
        .pinned = true,
    };
    block_dispose(block);
}
