/* Virtual memory management, and what the versions before 7.12 lack or get wrong in it. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "tests/standin/memory.h"

#define RESERVED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

enum { GRANULARITY = 4096, RECOMMENDED_GRANULARITY = 2 << 20, ALLOCATION_UNCACHED = 0x40000000 };

static struct set reservations;

static bool vmm_is_mature(void)
{
    return machine.version >= HIP_VERSION_OF(7, 12);
}

static struct address_range *reservation_find(const void *address, size_t size)
{
    for (size_t i = 0; i < reservations.count; i++) {
        struct address_range *range = reservations.items[i];
        if ((uintptr_t)address >= range->base && (uintptr_t)address + size <= range->base + range->size)
            return range;
    }
    return NULL;
}

static bool properties_are_valid(const hipMemAllocationProp *prop)
{
    if (prop->type != hipMemAllocationTypePinned &&
        ((int)prop->type != ALLOCATION_UNCACHED || !vmm_is_mature()))
        return false;
    return prop->location.type == hipMemLocationTypeDevice ? device_exists(prop->location.id)
                                                           : vmm_is_mature();
}

hipError_t hipMemGetAllocationGranularity(size_t *granularity, const hipMemAllocationProp *prop,
                                          hipMemAllocationGranularity_flags option)
{
    BEGIN();
    REQUIRE(properties_are_valid(prop), hipErrorInvalidValue);
    *granularity = option == hipMemAllocationGranularityMinimum ? GRANULARITY : RECOMMENDED_GRANULARITY;
    return call_end(hipSuccess);
}

hipError_t hipMemCreate(hipMemGenericAllocationHandle_t *handle, size_t size,
                        const hipMemAllocationProp *prop, unsigned long long flags)
{
    BEGIN();
    REQUIRE(!flags && size && size % GRANULARITY == 0 && properties_are_valid(prop), hipErrorInvalidValue);
    bool on_device = prop->location.type == hipMemLocationTypeDevice;
    allocation_t *allocation =
        allocation_new(size, on_device ? machine.physical[prop->location.id] : ON_HOST);
    REQUIRE(allocation, hipErrorOutOfMemory);
    allocation->properties = *prop;
    *handle = allocation;
    return call_end(hipSuccess);
}

hipError_t hipMemRelease(hipMemGenericAllocationHandle_t handle)
{
    BEGIN();
    REQUIRE(handle, hipErrorInvalidValue);
    if (!handle->handles--)
        standin_abort("an allocation was released more often than it was retained");
    allocation_settle(handle);
    return call_end(hipSuccess);
}

/* Early versions follow a null pointer for other memory, and take no reference. */
hipError_t hipMemRetainAllocationHandle(hipMemGenericAllocationHandle_t *handle, void *addr)
{
    BEGIN();
    const struct mapping *mapping = mapping_find(addr, 1);
    if (mapping && mapping->kind != MAPPING_VMM && !vmm_is_mature())
        standin_abort("before 7.12, hipMemRetainAllocationHandle() may crash on memory that is not VMM");
    REQUIRE(mapping && mapping->kind == MAPPING_VMM, hipErrorInvalidValue);
    mapping->allocation->handles += vmm_is_mature();
    *handle = mapping->allocation;
    return call_end(hipSuccess);
}

hipError_t hipMemGetAllocationPropertiesFromHandle(hipMemAllocationProp *prop,
                                                   hipMemGenericAllocationHandle_t handle)
{
    BEGIN();
    *prop = handle->properties;
    return call_end(hipSuccess);
}

hipError_t hipMemExportToShareableHandle(void *shareableHandle, hipMemGenericAllocationHandle_t handle,
                                         hipMemAllocationHandleType handleType, unsigned long long flags)
{
    BEGIN();
    REQUIRE(!flags && handleType == hipMemHandleTypePosixFileDescriptor &&
                handle->properties.requestedHandleType == handleType,
            hipErrorInvalidValue);
    char path[32];
    snprintf(path, sizeof(path), "/proc/self/fd/%d", handle->fd);
    int fd = allocation_open(path, handle->offset, handle->size);
    REQUIRE(fd >= 0, hipErrorOutOfMemory);
    *(int *)shareableHandle = fd;
    return call_end(hipSuccess);
}

/* HIP 6 takes the descriptor's address, and later versions its value. It stays the caller's. */
hipError_t hipMemImportFromShareableHandle(hipMemGenericAllocationHandle_t *handle, void *osHandle,
                                           hipMemAllocationHandleType shHandleType)
{
    BEGIN();
    REQUIRE(osHandle && shHandleType == hipMemHandleTypePosixFileDescriptor, hipErrorInvalidValue);
    int fd = machine.version < HIP_VERSION_OF(7, 1) ? *(int *)osHandle : (int)(intptr_t)osHandle;
    allocation_t *allocation = allocation_import(fcntl(fd, F_DUPFD_CLOEXEC, 0));
    REQUIRE(allocation, hipErrorInvalidValue);
    allocation->properties = (hipMemAllocationProp){.type = hipMemAllocationTypePinned,
                                                    .location = {hipMemLocationTypeDevice, self.device}};
    *handle = allocation;
    return call_end(hipSuccess);
}

hipError_t hipMemAddressReserve(void **ptr, size_t size, size_t alignment, void *addr,
                                unsigned long long flags)
{
    BEGIN();
    REQUIRE(!flags && size && size % GRANULARITY == 0 && alignment <= GRANULARITY, hipErrorInvalidValue);
    void *base = mmap(addr, size, PROT_NONE, RESERVED, -1, 0);
    REQUIRE(base != MAP_FAILED, hipErrorOutOfMemory);
    struct address_range *range = allocate(sizeof(*range));
    *range = (struct address_range){(uintptr_t)base, size};
    set_add(&reservations, range);
    counts.reservations++;
    *ptr = base;
    return call_end(hipSuccess);
}

hipError_t hipMemAddressFree(void *devPtr, size_t size)
{
    BEGIN();
    struct address_range *range = reservation_find(devPtr, size);
    REQUIRE(range && range->size == size && !mapping_find(devPtr, size), hipErrorInvalidValue);
    munmap(devPtr, size);
    set_remove(&reservations, range);
    free(range);
    counts.reservations--;
    return call_end(hipSuccess);
}

hipError_t hipMemMap(void *ptr, size_t size, size_t offset, hipMemGenericAllocationHandle_t handle,
                     unsigned long long flags)
{
    BEGIN();
    REQUIRE(!flags && !offset && handle && size == handle->size && reservation_find(ptr, size) &&
                !mapping_find(ptr, size),
            hipErrorInvalidValue);
    REQUIRE(mmap(ptr, size, PROT_NONE, MAP_SHARED | MAP_FIXED, handle->fd, handle->offset) == ptr,
            hipErrorOutOfMemory);
    mapping_add(
        (struct mapping){ptr, size, MAPPING_VMM, handle->properties.location.id, .allocation = handle});
    return call_end(hipSuccess);
}

static bool range_is_segments(const char *address, size_t size)
{
    const char *end = address + size;
    for (const struct mapping *mapping; address < end; address += mapping->size) {
        mapping = mapping_find(address, 1);
        if (!mapping || mapping->kind != MAPPING_VMM || mapping->base != address)
            return false;
    }
    return size && address == end;
}

/* Unlike CUDA's, this waits for running kernels. */
hipError_t hipMemUnmap(void *ptr, size_t size)
{
    BEGIN();
    (void)tasks_drain(false);
    REQUIRE(range_is_segments(ptr, size), hipErrorInvalidValue);
    for (struct mapping *mapping; (mapping = mapping_find(ptr, size));)
        mapping_remove(mapping);
    REQUIRE(mmap(ptr, size, PROT_NONE, RESERVED | MAP_FIXED, -1, 0) == ptr, hipErrorOutOfMemory);
    return call_end(hipSuccess);
}

hipError_t hipMemSetAccess(void *ptr, size_t size, const hipMemAccessDesc *desc, size_t count)
{
    BEGIN();
    if (count != 1 || desc->flags != hipMemAccessFlagsProtReadWrite)
        standin_abort("only read and write access for one device at a time is emulated");
    REQUIRE(range_is_segments(ptr, size) && device_exists(desc->location.id), hipErrorInvalidValue);
    for (char *at = ptr; at < (char *)ptr + size;) {
        struct mapping *mapping = mapping_find(at, 1);
        int physical = mapping->allocation->physical;
        REQUIRE(physical == ON_HOST || device_can_reach(desc->location.id, physical), hipErrorInvalidValue);
        mapping->granted |= 1u << desc->location.id;
        at += mapping->size;
    }
    return call_end(mprotect(ptr, size, PROT_READ | PROT_WRITE) ? hipErrorOutOfMemory : hipSuccess);
}

hipError_t hipMemGetAccess(unsigned long long *flags, const hipMemLocation *location, void *ptr)
{
    BEGIN();
    const struct mapping *mapping = mapping_find(ptr, 1);
    REQUIRE(mapping && mapping->kind == MAPPING_VMM && device_exists(location->id), hipErrorInvalidValue);
    *flags =
        mapping->granted >> location->id & 1 ? hipMemAccessFlagsProtReadWrite : hipMemAccessFlagsProtNone;
    return call_end(hipSuccess);
}
