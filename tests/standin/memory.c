/* Keeps the allocations and mappings, answers questions about addresses, and copies. */
#include "tests/standin/memory.h"

#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define DEVICE_BYTES ((size_t)16 << 30)
#define FILE_NAME "standin-device:"

enum { POISONED_BYTES = 16384, POISON = 0xa5 };

static void *mappings;
static size_t used[MAX_DEVICES]; /* by this process, of each physical device */

static allocation_t *allocation_adopt(int fd, size_t size, int physical)
{
    allocation_t *allocation = allocate(sizeof(*allocation));
    *allocation = (allocation_t){.fd = fd, .size = size, .physical = physical, .handles = 1};
    counts.allocations++;
    return allocation;
}

/* The file's name tells an importer where it is. It starts with rubbish, as nothing promises zeros. */
allocation_t *allocation_new(size_t size, int physical)
{
    char name[32], poison[POISONED_BYTES];

    if (size > DEVICE_BYTES - (physical == ON_HOST ? 0 : used[physical]))
        return NULL;
    snprintf(name, sizeof(name), FILE_NAME "%d", physical);
    int fd = memfd_create(name, MFD_CLOEXEC);
    if (fd < 0)
        return NULL;
    if (write(fd, memset(poison, POISON, sizeof(poison)), sizeof(poison)) < 0 || ftruncate(fd, (off_t)size))
        standin_abort("cannot size a memfd");
    if (physical != ON_HOST)
        used[physical] += size;
    return allocation_adopt(fd, size, physical);
}

allocation_t *allocation_import(int fd)
{
    char path[32], target[64] = "";

    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    const char *name = readlink(path, target, sizeof(target) - 1) > 0 ? strstr(target, FILE_NAME) : NULL;
    if (!name) {
        close(fd);
        return NULL;
    }
    int physical = (int)strtol(name + strlen(FILE_NAME), NULL, 10);
    allocation_t *allocation = allocation_adopt(fd, (size_t)lseek(fd, 0, SEEK_END), physical);
    allocation->imported = true;
    return allocation;
}

/* An import is not exported again, so its descriptor goes with its last handle. */
void allocation_settle(allocation_t *allocation)
{
    if (allocation->handles || (allocation->mappings && !allocation->imported))
        return;
    if (allocation->fd >= 0)
        close(allocation->fd);
    allocation->fd = -1;
    if (allocation->mappings)
        return;
    if (!allocation->imported && allocation->physical != ON_HOST)
        used[allocation->physical] -= allocation->size;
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
    *free = DEVICE_BYTES - used[machine.physical[self.device]];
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
