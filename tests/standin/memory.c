/* Keeps the allocations and mappings, answers questions about addresses, and copies. */
#include "tests/standin/memory.h"

#include <fcntl.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define DEVICE_BYTES ((size_t)64 << 30)
#define SLOT_BYTES ((size_t)1 << 32)
#define FILE_NAME "standin-device:"

enum { OWN_FILES = 256, POISONED_BYTES = 16384, POISON = 0xa5 };

static void *mappings;
static size_t used[1 + MAX_DEVICES]; /* by this process, of the host and of each physical device */

static struct pool {
    int fd;
    size_t slots; /* in use */
} pools[1 + MAX_DEVICES];

static allocation_t *allocation_adopt(int fd, off_t offset, size_t size, int physical)
{
    allocation_t *allocation = allocate(sizeof(*allocation));
    *allocation =
        (allocation_t){.fd = fd, .offset = offset, .size = size, .physical = physical, .handles = 1};
    counts.allocations++;
    return allocation;
}

/* The file's name tells an importer where it is. It starts with rubbish, as nothing promises zeros. */
static int file_new(size_t size, int physical)
{
    char name[32], poison[POISONED_BYTES];

    snprintf(name, sizeof(name), FILE_NAME "%d", physical);
    int fd = memfd_create(name, MFD_CLOEXEC);
    memset(poison, POISON, sizeof(poison));
    if (fd >= 0 && (pwrite(fd, poison, sizeof(poison), 0) < 0 || ftruncate(fd, (off_t)size) != 0))
        standin_abort("cannot size a memfd");
    return fd;
}

/*
 * Real allocations cost no descriptor, so beyond a few hundred they are slots of one file. Unlike the others,
 * such a one loses its contents for importers too when its owner frees it.
 */
allocation_t *allocation_new(size_t size, int physical)
{
    static off_t slots;
    bool pooled = counts.allocations >= OWN_FILES && size < SLOT_BYTES;
    struct pool *pool = &pools[1 + physical];

    if (size > DEVICE_BYTES - used[1 + physical])
        return NULL;
    if (pooled && !pool->slots)
        pool->fd = file_new((size_t)1 << 62, physical);
    int fd = pooled ? pool->fd : file_new(size, physical);
    if (fd < 0)
        return NULL;
    used[1 + physical] += size;
    pool->slots += pooled;
    return allocation_adopt(fd, pooled ? ++slots * (off_t)SLOT_BYTES : 0, size, physical);
}

/* A slot's descriptor is positioned at the end of its bytes. */
int allocation_open(const char *path, off_t offset, size_t size)
{
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd >= 0 && offset)
        lseek(fd, offset + (off_t)size, SEEK_SET);
    return fd;
}

allocation_t *allocation_import(int fd)
{
    char path[32], target[64] = "";
    struct stat file;

    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    const char *name = readlink(path, target, sizeof(target) - 1) > 0 ? strstr(target, FILE_NAME) : NULL;
    if (!name || fstat(fd, &file) != 0) {
        close(fd);
        return NULL;
    }
    off_t end = lseek(fd, 0, SEEK_CUR), offset = end - end % (off_t)SLOT_BYTES;
    allocation_t *allocation = allocation_adopt(fd, offset, (size_t)(offset ? end - offset : file.st_size),
                                                (int)strtol(name + strlen(FILE_NAME), NULL, 10));
    allocation->imported = true;
    return allocation;
}

/* An import is not exported again, so its descriptor goes with its last handle. */
void allocation_settle(allocation_t *allocation)
{
    if (allocation->handles || (allocation->mappings && !allocation->imported))
        return;
    if (allocation->offset && !allocation->imported && --pools[1 + allocation->physical].slots)
        fallocate(allocation->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, allocation->offset, SLOT_BYTES);
    else if (allocation->fd >= 0)
        close(allocation->fd);
    allocation->fd = -1;
    if (allocation->mappings)
        return;
    if (!allocation->imported)
        used[1 + allocation->physical] -= allocation->size;
    free(allocation);
    counts.allocations--;
}

static int mapping_compare(const void *left, const void *right)
{
    const struct mapping *a = left, *b = right;
    return ((uintptr_t)a->base >= (uintptr_t)b->base + b->size) -
           ((uintptr_t)b->base >= (uintptr_t)a->base + a->size);
}

struct mapping *mapping_add(struct mapping mapping)
{
    static uint32_t last_id;
    struct mapping *added = allocate(sizeof(*added));

    *added = mapping;
    added->id = ++last_id;
    if (*(struct mapping **)tsearch(added, &mappings, mapping_compare) != added)
        standin_abort("%p was unmapped while it was pinned", (void *)mapping.base);
    if (mapping.allocation)
        mapping.allocation->mappings++;
    counts.mappings++;
    return added;
}

struct mapping *mapping_find(const void *address, size_t size)
{
    void *node = tfind(&(struct mapping){.base = (char *)address, .size = size}, &mappings, mapping_compare);
    return node ? *(struct mapping **)node : NULL;
}

void mapping_remove(struct mapping *mapping)
{
    tdelete(mapping, &mappings, mapping_compare);
    if (mapping->allocation) {
        mapping->allocation->mappings--;
        allocation_settle(mapping->allocation);
    }
    free(mapping);
    counts.mappings--;
}

bool memory_reachable(int device, uintptr_t address, struct address_range *range)
{
    pthread_mutex_lock(&lock);
    const struct mapping *mapping = mapping_find((void *)address, 1);
    bool reachable =
        mapping && (mapping->granted >> device & 1 ||
                    (mapping->kind == MAPPING_LEGACY && device_has_enabled(device, mapping->device)));
    if (reachable)
        *range = (struct address_range){(uintptr_t)mapping->base, mapping->size};
    pthread_mutex_unlock(&lock);
    return reachable;
}

hipError_t hipMemGetInfo(size_t *free, size_t *total)
{
    BEGIN();
    *total = DEVICE_BYTES;
    *free = DEVICE_BYTES - used[1 + machine.physical[self.device]];
    return call_end(hipSuccess);
}

hipError_t hipMemGetAddressRange(hipDeviceptr_t *pbase, size_t *psize, hipDeviceptr_t dptr)
{
    BEGIN();
    const struct mapping *mapping = mapping_find(dptr, 1);
    REQUIRE(mapping, hipErrorNotFound);
    *pbase = mapping->base;
    *psize = mapping->size;
    return call_end(hipSuccess);
}

/* The id has 32 bits. */
hipError_t hipPointerGetAttribute(void *data, hipPointer_attribute attribute, hipDeviceptr_t ptr)
{
    BEGIN();
    if (attribute != HIP_POINTER_ATTRIBUTE_BUFFER_ID)
        standin_abort("pointer attribute %d is not emulated", attribute);
    const struct mapping *mapping = mapping_find(ptr, 1);
    REQUIRE(mapping, hipErrorInvalidValue);
    *(uint32_t *)data = mapping->id;
    return call_end(hipSuccess);
}

hipError_t hipPointerGetAttributes(hipPointerAttribute_t *attributes, const void *ptr)
{
    BEGIN();
    const struct mapping *mapping = mapping_find(ptr, 1);
    *attributes = (hipPointerAttribute_t){.type = hipMemoryTypeUnregistered, .device = hipInvalidDeviceId};
    if (mapping) {
        attributes->type = mapping->kind >= MAPPING_HOST ? hipMemoryTypeHost : hipMemoryTypeDevice;
        attributes->device = mapping->device;
    }
    return call_end(hipSuccess);
}

/* A range that starts in the runtime's memory must not run out of it. */
static bool range_is_whole(const char *address, size_t size)
{
    const char *end = address + size;
    for (const struct mapping *mapping; address < end && (mapping = mapping_find(address, 1));)
        address = mapping->base + mapping->size;
    return address >= end || address == end - size;
}

/* A copy from or to pageable memory has ended on return. */
hipError_t hipMemcpyAsync(void *dst, const void *src, size_t sizeBytes, hipMemcpyKind kind,
                          hipStream_t stream)
{
    BEGIN();
    (void)kind;
    stream = stream_resolve(stream);
    REQUIRE(sizeBytes, hipSuccess);
    REQUIRE(dst && src && range_is_whole(dst, sizeBytes) && range_is_whole(src, sizeBytes),
            hipErrorInvalidValue);
    STEP(stream_submit(stream, &(struct action){ACTION_COPY, .to = dst, .from = src, .size = sizeBytes}));
    bool waits = (!mapping_find(dst, 1) || !mapping_find(src, 1)) && !capture_active(&stream->captured);
    return call_end(waits ? task_await(stream->last) : hipSuccess);
}

hipError_t hipMemsetD8Async(hipDeviceptr_t dest, unsigned char value, size_t count, hipStream_t stream)
{
    BEGIN();
    REQUIRE(mapping_find(dest, 1) && range_is_whole(dest, count), hipErrorInvalidValue);
    struct action fill = {ACTION_FILL, .to = dest, .size = count, .byte = value};
    return call_end(stream_submit(stream_resolve(stream), &fill));
}
