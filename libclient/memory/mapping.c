/* Imports other ranks' segments, and keeps one mapping of each sequence of them per device. */
#include "libclient/memory/mapping.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ipc/fork.h"
#include "ipc/hash.h"
#include "libclient/memory/deferred_free.h"
#include "libclient/memory/segment.h"
#include "libclient/memory/shared_alloc.h"
#include "libclient/memory/slot_map.h"
#include "libclient/runtime/error.h"

enum { BUCKETS = 1 << 14 };

/* One segment of a mapping. A segment that is part of several mappings has one of these in each. */
struct mapped_segment {
    struct mapped_segment *next; /* in its bucket */
    struct mapping *mapping;
    struct segment_info segment;
    size_t offset;
};

struct mapping {
    struct deferred_free_job job; /* first, so that a job is its mapping */
    struct device *device;
    uint64_t process;
    enum segment_type type;
    unsigned references;
    bool deferred; /* its free is deferred, and until then it can still be found and used */
    bool pinned;
    bool released;                  /* its addresses have no memory behind them; under `import_lock` */
    struct slot_map *slots;         /* of a slab */
    struct shared_alloc *own_alloc; /* of this process, kept alive by the mapping */
    char *base;                     /* NULL until it is reserved, and for memory of this process */
    char *address;                  /* of `base`, for the device */
    size_t size;
    size_t count; /* pieces that are mapped */
    struct mapped_segment pieces[];
};

/* `import_lock` keeps a handle from being opened twice, or while it is being closed. It is taken first. */
static pthread_mutex_t import_lock = PTHREAD_MUTEX_INITIALIZER, lock = PTHREAD_MUTEX_INITIALIZER;
FORK_RESET(import_lock);
FORK_RESET(lock);
static struct mapped_segment *buckets[BUCKETS];
static struct mapping_counts counts;

static struct segment_handle handle_of(const struct shared_segment *segment)
{
    struct segment_handle handle;
    memcpy(&handle, segment->exported.handle, sizeof handle);
    return handle;
}

static struct mapped_segment **bucket_of(uint64_t process, uint64_t serial)
{
    return &buckets[hash_word(process, serial) % BUCKETS];
}

static bool pieces_match(const struct mapped_segment *first, const struct shared_segment *segments,
                         size_t count)
{
    if (count > first->mapping->count - (size_t)(first - first->mapping->pieces))
        return false;
    for (size_t i = 0; i < count; i++)
        if (first[i].segment.serial != segments[i].segment.serial ||
            first[i].segment.size != segments[i].segment.size)
            return false;
    return true;
}

static struct mapping *cache_take(const struct device *device, const struct shared_segment *segments,
                                  size_t count, void **address)
{
    uint64_t process = handle_of(segments).process;
    struct mapping *found = NULL;
    pthread_mutex_lock(&lock);
    for (struct mapped_segment *piece = *bucket_of(process, segments->segment.serial); piece && !found;
         piece = piece->next)
        if (piece->mapping->device == device && piece->mapping->process == process &&
            pieces_match(piece, segments, count)) {
            found = piece->mapping;
            found->references++;
            *address = found->address + piece->offset;
        }
    pthread_mutex_unlock(&lock);
    return found;
}

static void cache_add(struct mapping *mapping)
{
    pthread_mutex_lock(&lock);
    for (struct mapped_segment *piece = mapping->pieces; piece < mapping->pieces + mapping->count; piece++) {
        struct mapped_segment **bucket = bucket_of(mapping->process, piece->segment.serial);
        piece->next = *bucket;
        *bucket = piece;
    }
    counts.imports += mapping->count;
    counts.live++;
    pthread_mutex_unlock(&lock);
}

/* Under `lock`. */
static void cache_remove(struct mapping *mapping)
{
    for (struct mapped_segment *piece = mapping->pieces; piece < mapping->pieces + mapping->count; piece++) {
        struct mapped_segment **link = bucket_of(mapping->process, piece->segment.serial);
        while (*link != piece)
            link = &(*link)->next;
        *link = piece->next;
    }
    counts.live--;
}

static void mapping_unmap(const struct mapping *mapping)
{
    if (mapping->type == SEGMENT_LEGACY) {
        gpu_calls->legacy_close(mapping->base);
    } else if (mapping->type == SEGMENT_VMM) {
        for (size_t i = 0; i < mapping->count && !mapping->released; i++)
            gpu_calls->vmm_unmap(mapping->base + mapping->pieces[i].offset, mapping->pieces[i].segment.size);
        gpu_calls->vmm_unreserve(mapping->base, mapping->size);
    } else if (!mapping->pinned || gpu_calls->host_unpin(mapping->base)) {
        munmap(mapping->base, mapping->size);
    }
}

static void mapping_destroy(struct mapping *mapping)
{
    struct device_scope scope;
    if (mapping->base && device_visit(mapping->device, &scope)) {
        mapping_unmap(mapping);
        device_leave(&scope);
    }
    shared_alloc_free(mapping->own_alloc);
    slot_map_free(mapping->slots);
    free(mapping);
}

static void mapping_free_deferred(struct deferred_free_job *job)
{
    struct mapping *mapping = (struct mapping *)job;
    pthread_mutex_lock(&import_lock);
    pthread_mutex_lock(&lock);
    bool unused = mapping->references == 0;
    mapping->deferred = false;
    if (unused)
        cache_remove(mapping);
    pthread_mutex_unlock(&lock);
    if (unused)
        mapping_destroy(mapping);
    pthread_mutex_unlock(&import_lock);
}

void mapping_close(struct mapping *mapping)
{
    if (!mapping)
        return;
    pthread_mutex_lock(&lock);
    bool last = --mapping->references == 0 && !mapping->deferred;
    bool waits = mapping->base && (mapping->pinned || segment_free_waits(mapping->type));
    if (last && waits)
        mapping->deferred = true;
    else if (last && mapping->base)
        cache_remove(mapping);
    pthread_mutex_unlock(&lock);
    if (last && waits)
        deferred_free_add(&mapping->job);
    else if (last)
        mapping_destroy(mapping);
}

static struct mapping *mapping_new(struct device *device, const struct shared_segment *segments, size_t count)
{
    struct segment_handle handle = handle_of(segments);
    struct mapping *mapping = malloc(sizeof *mapping + count * sizeof *mapping->pieces);
    if (!mapping) {
        cause_from_errno("malloc");
        return NULL;
    }
    *mapping =
        (struct mapping){.device = device, .process = handle.process, .type = handle.type, .references = 1};
    for (size_t i = 0; i < count; i++) {
        mapping->pieces[i] = (struct mapped_segment){
            .mapping = mapping, .segment = segments[i].segment, .offset = mapping->size};
        mapping->size += segments[i].segment.size;
    }
    mapping->job = (struct deferred_free_job){.run = mapping_free_deferred, .bytes = mapping->size};
    return mapping;
}

/* Touching a page beyond a file's end kills the process, so the file must never be too short. */
static bool file_map(struct mapping *mapping, char *address, const struct shared_segment *segment)
{
    int fd = segment->exported.fd, seals = fcntl(fd, F_GET_SEALS);
    uint64_t offset = handle_of(segment).offset, size = segment->segment.size;
    struct stat file;
    if (seals < 0 || !(seals & F_SEAL_SHRINK))
        return cause_set(ncclInvalidArgument, "the segment is not a memfd sealed against shrinking");
    if (fstat(fd, &file) != 0 || offset > (uint64_t)file.st_size ||
        size > size_round_up((size_t)file.st_size, (size_t)getpagesize()) - offset)
        return cause_set(ncclInvalidArgument, "the segment reaches beyond the end of its memfd");
    if (handle_of(segment).slot_size)
        return (mapping->slots = slot_map_new(address, size, handle_of(segment).slot_size)) != NULL;
    return mmap(address, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, (off_t)offset) !=
               MAP_FAILED ||
           cause_from_errno("mmap");
}

static bool import_files(struct mapping *mapping, const struct shared_segment *segments, size_t count)
{
    void *address = mmap(NULL, mapping->size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (address == MAP_FAILED)
        return cause_from_errno("mmap");
    mapping->base = address;
    for (; mapping->count < count; mapping->count++)
        if (!file_map(mapping, mapping->base + mapping->pieces[mapping->count].offset,
                      &segments[mapping->count]))
            return false;
    if (mapping->device->is_gpu) {
        mapping->pinned = gpu_calls->host_pin(address, mapping->size);
        if (!mapping->pinned || !gpu_calls->host_address(mapping->base, &address))
            return false;
    }
    mapping->address = address;
    return true;
}

static bool import_vmm(struct mapping *mapping, const struct shared_segment *segments, size_t count)
{
    void *base;
    if (!mapping->device->vmm)
        return cause_set(ncclSystemError, "this rank does not use VMM (see NCCL_CUMEM_ENABLE)");
    if (!gpu_calls->vmm_reserve(mapping->size, &base))
        return false;
    mapping->address = mapping->base = base;
    for (; mapping->count < count; mapping->count++) {
        const struct mapped_segment *piece = &mapping->pieces[mapping->count];
        gpu_handle handle;
        if (!gpu_calls->vmm_import(segments[mapping->count].exported.fd, &handle) ||
            !segment_map_vmm(mapping->device, mapping->base + piece->offset, piece->segment.size, handle))
            return false;
    }
    return true;
}

static bool import_legacy(struct mapping *mapping, const struct shared_segment *segment)
{
    struct segment_handle handle = handle_of(segment);
    void *base;
    if (!gpu_calls->legacy_open(handle.legacy, &base))
        return false;
    mapping->address = mapping->base = base;
    mapping->count = 1;
    return true;
}

static struct mapping *import_new(struct device *device, const struct shared_segment *segments, size_t count)
{
    if (segment_free_waits(handle_of(segments).type) && deferred_free_is_full()) {
        cause_set(ncclSystemError, "%zu MiB of memory cannot be released while kernels may be running",
                  deferred_free_bytes() >> 20);
        return NULL;
    }
    struct mapping *mapping = mapping_new(device, segments, count);
    if (!mapping)
        return NULL;
    if (mapping->type == SEGMENT_FILE  ? import_files(mapping, segments, count)
        : mapping->type == SEGMENT_VMM ? import_vmm(mapping, segments, count)
                                       : import_legacy(mapping, segments)) {
        cache_add(mapping);
        return mapping;
    }
    if (!mapping->pinned) {
        mapping_destroy(mapping);
        return NULL;
    }
    /* Unpinning must wait. With no pieces, the cache cannot return the mapping meanwhile. */
    mapping->count = 0;
    cache_add(mapping);
    mapping_close(mapping);
    return NULL;
}

static struct mapping *open_remote(struct device *device, const struct shared_segment *segments, size_t count,
                                   void **address)
{
    pthread_mutex_lock(&import_lock);
    struct mapping *mapping = cache_take(device, segments, count, address);
    if (!mapping && (mapping = import_new(device, segments, count)))
        *address = mapping->address;
    pthread_mutex_unlock(&import_lock);
    return mapping;
}

/* A shared_alloc or a legacy allocation, each of which is one segment. */
static struct mapping *open_own(struct device *device, char *base, const struct shared_segment *segments,
                                size_t count, void **address)
{
    struct segment_handle handle = handle_of(segments);
    struct mapping *mapping = mapping_new(device, segments, count);
    if (!mapping)
        return NULL;
    *address = base;
    if (handle.is_shared_alloc
            ? (mapping->own_alloc = shared_alloc_ref(device, segments->segment.serial, address)) != NULL
            : segment_grant(device, mapping->type, base, mapping->size,
                            handle.on_device ? device_by_uuid(handle.uuid) : NULL))
        return mapping;
    free(mapping);
    return NULL;
}

static bool segments_check(const struct device *device, const struct shared_segment *segments, size_t count)
{
    if (count < 1 || count > LIMIT_REGION_SEGMENTS)
        return cause_set(ncclInvalidArgument, "a range has 1 to %d segments, not %zu", LIMIT_REGION_SEGMENTS,
                         count);
    struct segment_handle first = handle_of(segments);
    for (size_t i = 0; i < count; i++) {
        struct segment_handle handle = handle_of(&segments[i]);
        if (segments[i].exported.handle_size < sizeof handle || handle.version < 1 ||
            handle.type < SEGMENT_FILE || handle.type > SEGMENT_LEGACY)
            return cause_set(ncclInvalidArgument, "segment %zu has a handle that this release cannot read",
                             i);
        if (segments[i].segment.size - 1 >= 1ull << 48 || handle.type != first.type ||
            handle.process != first.process ||
            ((handle.type == SEGMENT_LEGACY || handle.slot_size) && count > 1))
            return cause_set(ncclInvalidArgument, "segment %zu cannot be part of one range with the others",
                             i);
        if (handle.type != SEGMENT_FILE && !device->is_gpu)
            return cause_set(ncclInvalidUsage, "it is GPU memory, and this rank's back end is host");
        if (handle.on_device && !device_may_reach(device, handle.uuid))
            return cause_set(ncclSystemError, "GPU %s has no peer access to the GPU that holds it",
                             device->bus_id);
    }
    return true;
}

static struct mapping *open_any(struct device *device, uint64_t base, const struct shared_segment *segments,
                                size_t count, void **address)
{
    struct segment_handle handle = handle_of(segments);
    /* After a failure the application may unmap its memory while another thread's rank still reads it, so
     * that rank gets a mapping of its own. A process cannot open its own legacy handles. */
    if (handle.process == process_token() && (handle.is_shared_alloc || handle.type == SEGMENT_LEGACY))
        return open_own(device, (char *)base, segments, count, address);
    struct mapping *mapping = open_remote(device, segments, count, address);
    if (mapping || handle.type != SEGMENT_LEGACY)
        return mapping;
    /* A driver may refuse a handle while one for freed memory at the same address is still open. */
    deferred_free_run();
    return open_remote(device, segments, count, address);
}

struct mapping *mapping_open(struct device *device, uint64_t base, const struct shared_segment *segments,
                             size_t count, void **address, char failure[LIMIT_REASON_BYTES])
{
    struct mapping *mapping = NULL;
    struct device_scope scope;
    void *found = NULL;
    if (segments_check(device, segments, count) && device_visit(device, &scope)) {
        mapping = open_any(device, base, segments, count, &found);
        device_leave(&scope);
    }
    if (mapping)
        *address = found;
    else
        snprintf(failure, LIMIT_REASON_BYTES, "%s", cause_text());
    return mapping;
}

bool mapping_add_slot(struct mapping *mapping, const struct shared_segment *segment, uint64_t offset,
                      char failure[LIMIT_REASON_BYTES])
{
    if (!mapping->slots || slot_map_add(mapping->slots, offset, segment->exported.fd))
        return true;
    snprintf(failure, LIMIT_REASON_BYTES, "%s", cause_text());
    return false;
}

void mapping_remove_slot(struct mapping *mapping, uint64_t offset)
{
    if (mapping->slots)
        slot_map_remove(mapping->slots, offset);
}

/* Ranks of this process on one device share the mapping, so the first of them does the work. */
ncclResult_t mapping_release(struct mapping *mapping)
{
    struct device_scope scope;
    if (!mapping || mapping->type != SEGMENT_VMM || mapping->own_alloc)
        return ncclSuccess;
    TRY(device_enter_relaxed(mapping->device, &scope));
    pthread_mutex_lock(&import_lock);
    bool released = mapping->released =
        mapping->released || gpu_calls->vmm_unmap(mapping->base, mapping->size);
    pthread_mutex_unlock(&import_lock);
    device_leave(&scope);
    return released ? ncclSuccess : cause_report("unmap %zu bytes of a peer's memory", mapping->size);
}

static bool import_again(struct mapping *mapping, int fd)
{
    gpu_handle handle;
    if (mapping->released && gpu_calls->vmm_import(fd, &handle))
        mapping->released = !segment_map_vmm(mapping->device, mapping->base, mapping->size, handle);
    return !mapping->released;
}

ncclResult_t mapping_restore(struct mapping *mapping, int fd)
{
    struct device_scope scope;
    if (!mapping || mapping->type != SEGMENT_VMM)
        return ncclSuccess;
    TRY(device_enter_relaxed(mapping->device, &scope));
    pthread_mutex_lock(&import_lock);
    bool restored = mapping->own_alloc ? shared_alloc_regrant(mapping->own_alloc, mapping->device)
                                       : import_again(mapping, fd);
    pthread_mutex_unlock(&import_lock);
    device_leave(&scope);
    return restored ? ncclSuccess : cause_report("map %zu bytes of a peer's memory again", mapping->size);
}

struct mapping_counts mapping_count(void)
{
    pthread_mutex_lock(&lock);
    struct mapping_counts result = counts;
    pthread_mutex_unlock(&lock);
    return result;
}
