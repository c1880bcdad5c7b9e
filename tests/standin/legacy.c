/* hipMalloc(), its IPC handles, and pinned host memory. Giving any of them back waits for all kernels. */
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/standin/memory.h"

struct ipc_handle {
    pid_t pid;
    int fd;
    ino_t inode;
    off_t offset;
    size_t size;
};

/* Takes the allocation's handle. */
static hipError_t allocation_map(allocation_t *allocation, enum mapping_kind kind, void **memory)
{
    if (!allocation)
        return hipErrorOutOfMemory;
    char *base =
        mmap(NULL, allocation->size, PROT_READ | PROT_WRITE, MAP_SHARED, allocation->fd, allocation->offset);
    uint32_t granted = kind == MAPPING_HOST ? UINT32_MAX : 1u << self.device;
    if (base != MAP_FAILED)
        *memory = mapping_add((struct mapping){base, allocation->size, kind, self.device, granted,
                                               .allocation = allocation})
                      ->base;
    allocation->handles--;
    allocation_settle(allocation);
    return base == MAP_FAILED ? hipErrorOutOfMemory : hipSuccess;
}

static hipError_t memory_new(size_t size, enum mapping_kind kind, void **memory)
{
    hipError_t code = capture_permits();
    *memory = NULL;
    if (code != hipSuccess || !size)
        return code;
    return allocation_map(
        allocation_new(size, kind == MAPPING_HOST ? ON_HOST : machine.physical[self.device]), kind, memory);
}

static hipError_t memory_free(void *memory, enum mapping_kind kind)
{
    hipError_t code = capture_permits();
    if (code != hipSuccess)
        return code;
    (void)tasks_drain(true);

    struct mapping *mapping = mapping_find(memory, 1);
    if (!mapping || mapping->base != memory || mapping->kind != kind)
        return kind == MAPPING_REGISTERED ? hipErrorHostMemoryNotRegistered : hipErrorInvalidValue;
    struct mapping *own = kind == MAPPING_REGISTERED ? mapping->alias : mapping;
    if (own)
        munmap(own->base, own->size);
    if (mapping->alias)
        mapping_remove(mapping->alias);
    mapping_remove(mapping);
    return hipSuccess;
}

hipError_t hipMalloc(void **ptr, size_t size)
{
    BEGIN();
    return call_end(memory_new(size, MAPPING_LEGACY, ptr));
}

hipError_t hipExtMallocWithFlags(void **ptr, size_t sizeBytes, unsigned flags)
{
    BEGIN();
    REQUIRE(flags <= hipDeviceMallocUncached, hipErrorInvalidValue);
    return call_end(memory_new(sizeBytes, MAPPING_LEGACY, ptr));
}

hipError_t hipFree(void *ptr)
{
    BEGIN();
    return call_end(ptr ? memory_free(ptr, MAPPING_LEGACY) : hipSuccess);
}

hipError_t hipHostMalloc(void **ptr, size_t size, unsigned flags)
{
    BEGIN();
    (void)flags;
    return call_end(memory_new(size, MAPPING_HOST, ptr));
}

hipError_t hipHostFree(void *ptr)
{
    BEGIN();
    return call_end(ptr ? memory_free(ptr, MAPPING_HOST) : hipSuccess);
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t *handle, void *devPtr)
{
    struct stat status;

    BEGIN();
    const struct mapping *mapping = mapping_find(devPtr, 1);
    REQUIRE(mapping && mapping->kind == MAPPING_LEGACY && fstat(mapping->allocation->fd, &status) == 0,
            hipErrorInvalidValue);
    *handle = (hipIpcMemHandle_t){0};
    memcpy(handle,
           &(struct ipc_handle){getpid(), mapping->allocation->fd, status.st_ino, mapping->allocation->offset,
                                mapping->size},
           sizeof(struct ipc_handle));
    return call_end(hipSuccess);
}

/* Fails once the exporter has freed the memory, or has ended. */
static allocation_t *handle_import(const struct ipc_handle *handle)
{
    char path[64];
    struct stat status;

    snprintf(path, sizeof(path), "/proc/%d/fd/%d", handle->pid, handle->fd);
    if (stat(path, &status) != 0 || status.st_ino != handle->inode)
        return NULL;
    return allocation_import(allocation_open(path, handle->offset, handle->size));
}

hipError_t hipIpcOpenMemHandle(void **devPtr, hipIpcMemHandle_t handle, unsigned flags)
{
    struct ipc_handle opened;

    BEGIN();
    memcpy(&opened, &handle, sizeof(opened));
    REQUIRE(flags == hipIpcMemLazyEnablePeerAccess, hipErrorInvalidValue);
    REQUIRE(opened.pid != getpid(), hipErrorInvalidContext);
    STEP(capture_permits());
    allocation_t *allocation = handle_import(&opened);
    REQUIRE(allocation, hipErrorInvalidDevicePointer);
    if (device_can_reach(self.device, allocation->physical))
        return call_end(allocation_map(allocation, MAPPING_OPENED, devPtr));
    allocation->handles--;
    allocation_settle(allocation);
    return call_end(hipErrorInvalidDevicePointer);
}

hipError_t hipIpcCloseMemHandle(void *devPtr)
{
    BEGIN();
    return call_end(memory_free(devPtr, MAPPING_OPENED));
}

/* Devices get an address of their own for shared pages, and may then not use the host's. */
hipError_t hipHostRegister(void *hostPtr, size_t sizeBytes, unsigned flags)
{
    BEGIN();
    REQUIRE(hostPtr && sizeBytes, hipErrorInvalidValue);
    REQUIRE(!mapping_find(hostPtr, sizeBytes), hipErrorHostMemoryAlreadyRegistered);
    STEP(capture_permits());
    uint32_t granted = flags & hipHostRegisterPortable ? UINT32_MAX : 1u << self.device;
    struct mapping pinned = {hostPtr, sizeBytes, MAPPING_REGISTERED, self.device, .granted = granted};
    char *alias = mremap(hostPtr, 0, sizeBytes, MREMAP_MAYMOVE);
    if (alias != MAP_FAILED) {
        pinned.alias =
            mapping_add((struct mapping){alias, sizeBytes, MAPPING_ALIAS, self.device, .granted = granted});
        pinned.granted = 0;
    }
    mapping_add(pinned);
    return call_end(hipSuccess);
}

hipError_t hipHostUnregister(void *hostPtr)
{
    BEGIN();
    return call_end(memory_free(hostPtr, MAPPING_REGISTERED));
}

hipError_t hipHostGetDevicePointer(void **devPtr, void *hstPtr, unsigned flags)
{
    BEGIN();
    const struct mapping *mapping = mapping_find(hstPtr, 1);
    REQUIRE(!flags && mapping && mapping->kind >= MAPPING_HOST, hipErrorInvalidValue);
    *devPtr = mapping->alias ? mapping->alias->base + ((char *)hstPtr - mapping->base) : hstPtr;
    return call_end(hipSuccess);
}
