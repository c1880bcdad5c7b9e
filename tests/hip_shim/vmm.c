/*
 * Builds the virtual memory management of HIP 7.14 on that of 6.3, which has no host-located or uncached
 * memory and does not count references. Both kinds are ordinary memory of a device here.
 */
#include <stdlib.h>

#include "tests/hip_shim/state.h"

enum { RECOMMENDED_GRANULARITY = 2 << 20, ALLOCATION_UNCACHED = 0x40000000 };

/* What a handle points to. */
struct ihipMemGenericAllocationHandle {
    hipMemGenericAllocationHandle_t real;
    hipMemAllocationProp properties;
    _Atomic int references; /* handles and mappings */
};

static struct mapping {
    struct mapping *next;
    char *base;
    size_t size;
    hipMemGenericAllocationHandle_t allocation;
} *mappings;

static bool is_recent(void)
{
    return settings.version >= HIP_VERSION_OF(7, 14);
}

static hipMemAllocationProp properties_for_6_3(const hipMemAllocationProp *wanted)
{
    hipMemAllocationProp properties = *wanted;
    if (is_recent() && (int)properties.type == ALLOCATION_UNCACHED)
        properties.type = hipMemAllocationTypePinned;
    if (is_recent() && properties.location.type != hipMemLocationTypeDevice) {
        properties.location.type = hipMemLocationTypeDevice;
        (void)REAL(hipGetDevice)(&properties.location.id);
    }
    return properties;
}

static hipMemGenericAllocationHandle_t allocation_new(hipMemGenericAllocationHandle_t real,
                                                      hipMemAllocationProp properties)
{
    hipMemGenericAllocationHandle_t allocation = allocate(sizeof(*allocation));
    *allocation = (struct ihipMemGenericAllocationHandle){real, properties, 1};
    count_add(&counts.allocations, 1);
    return allocation;
}

static hipError_t allocation_release(hipMemGenericAllocationHandle_t allocation)
{
    if (--allocation->references > 0)
        return hipSuccess;
    hipError_t code = REAL(hipMemRelease)(allocation->real);
    free(allocation);
    count_add(&counts.allocations, -1);
    return code;
}

/* Has no base if there is none. */
static struct mapping mapping_find(const void *address, bool removes)
{
    struct mapping **link = &mappings, found = {0};

    pthread_mutex_lock(&lock);
    while (*link && (uintptr_t)address - (uintptr_t)(*link)->base >= (*link)->size)
        link = &(*link)->next;
    if (*link)
        found = **link;
    if (*link && removes) {
        free(*link);
        *link = found.next;
        counts.mappings--;
    }
    pthread_mutex_unlock(&lock);
    return found;
}

hipError_t hipMemGetAllocationGranularity(size_t *granularity, const hipMemAllocationProp *prop,
                                          hipMemAllocationGranularity_flags option)
{
    BEGIN();
    hipMemAllocationProp properties = properties_for_6_3(prop);
    STEP(REAL(hipMemGetAllocationGranularity)(granularity, &properties, option));
    if (option == hipMemAllocationGranularityRecommended)
        *granularity = RECOMMENDED_GRANULARITY;
    return call_end(hipSuccess);
}

hipError_t hipMemCreate(hipMemGenericAllocationHandle_t *handle, size_t size,
                        const hipMemAllocationProp *prop, unsigned long long flags)
{
    BEGIN();
    hipMemAllocationProp properties = properties_for_6_3(prop);
    STEP(REAL(hipMemCreate)(handle, size, &properties, flags));
    *handle = allocation_new(*handle, *prop);
    return call_end(hipSuccess);
}

hipError_t hipMemRelease(hipMemGenericAllocationHandle_t handle)
{
    BEGIN();
    return call_end(allocation_release(handle));
}

hipError_t hipMemRetainAllocationHandle(hipMemGenericAllocationHandle_t *handle, void *addr)
{
    BEGIN();
    struct mapping mapping = mapping_find(addr, false);
    if (!mapping.base || !is_recent())
        hip_shim_abort("hipMemRetainAllocationHandle() is safe only on VMM memory, in recent versions");
    mapping.allocation->references++;
    *handle = mapping.allocation;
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
    return call_end(REAL(hipMemExportToShareableHandle)(shareableHandle, handle->real, handleType, flags));
}

/* From 7.1 this takes the descriptor's value, and before that its address. */
hipError_t hipMemImportFromShareableHandle(hipMemGenericAllocationHandle_t *handle, void *osHandle,
                                           hipMemAllocationHandleType shHandleType)
{
    hipMemAllocationProp properties;

    BEGIN();
    int fd = settings.version < HIP_VERSION_OF(7, 1) ? *(int *)osHandle : (int)(intptr_t)osHandle;
    STEP(REAL(hipMemImportFromShareableHandle)(handle, &fd, shHandleType));
    STEP(REAL(hipMemGetAllocationPropertiesFromHandle)(&properties, *handle));
    *handle = allocation_new(*handle, properties);
    return call_end(hipSuccess);
}

hipError_t hipMemMap(void *ptr, size_t size, size_t offset, hipMemGenericAllocationHandle_t handle,
                     unsigned long long flags)
{
    BEGIN();
    STEP(REAL(hipMemMap)(ptr, size, offset, handle->real, flags));
    struct mapping *mapping = allocate(sizeof(*mapping));
    handle->references++;
    pthread_mutex_lock(&lock);
    *mapping = (struct mapping){mappings, ptr, size, handle};
    mappings = mapping;
    counts.mappings++;
    pthread_mutex_unlock(&lock);
    return call_end(hipSuccess);
}

/* Freeing does, and unlike synchronizing the device it breaks no capture. */
static void kernels_await(void)
{
    void *memory;
    if (REAL(hipMalloc)(&memory, 1) == hipSuccess)
        (void)REAL(hipFree)(memory);
}

/* Version 6.3 takes one mapping at a time, and does not wait for running kernels. */
hipError_t hipMemUnmap(void *ptr, size_t size)
{
    BEGIN();
    if (is_recent())
        kernels_await();
    for (char *at = ptr; at < (char *)ptr + size;) {
        struct mapping mapping = mapping_find(at, true);
        REQUIRE(mapping.allocation && mapping.base == at, hipErrorInvalidValue);
        STEP(REAL(hipMemUnmap)(at, mapping.size));
        STEP(allocation_release(mapping.allocation));
        at += mapping.size;
    }
    return call_end(hipSuccess);
}

/*
 * Version 6.3 can lose track of a reservation that has the address of a freed one, and then crashes when it
 * is freed. So none goes back to the runtime, and this list hands them out again.
 */
static struct mapping *free_reservations;

hipError_t hipMemAddressReserve(void **ptr, size_t size, size_t alignment, void *addr,
                                unsigned long long flags)
{
    BEGIN();
    pthread_mutex_lock(&lock);
    struct mapping **link = &free_reservations;
    while (*link && (*link)->size != size)
        link = &(*link)->next;
    struct mapping *found = *link;
    if (found)
        *link = found->next;
    pthread_mutex_unlock(&lock);

    if (found)
        *ptr = found->base;
    else
        STEP(REAL(hipMemAddressReserve)(ptr, size, alignment, addr, flags));
    free(found);
    count_add(&counts.reservations, 1);
    return call_end(hipSuccess);
}

hipError_t hipMemAddressFree(void *devPtr, size_t size)
{
    BEGIN();
    struct mapping *reservation = allocate(sizeof(*reservation));
    pthread_mutex_lock(&lock);
    *reservation = (struct mapping){.next = free_reservations, .base = devPtr, .size = size};
    free_reservations = reservation;
    pthread_mutex_unlock(&lock);
    count_add(&counts.reservations, -1);
    return call_end(hipSuccess);
}
