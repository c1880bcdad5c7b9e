/* Replaces the part of libdrm that ROCr uses: to identify a GPU, and for virtual memory management. */
#include <amdgpu.h>
#include <amdgpu_drm.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xf86drm.h>

#include "tests/emulator/driver/driver.h"

struct amdgpu_device {
    int gpu, fd;
};

struct amdgpu_bo {
    int gpu;
    uint64_t handle;
};

EXPORTED int drmOpenRender(int minor)
{
    return device_open(minor - FIRST_RENDER_MINOR);
}

EXPORTED int drmClose(int fd)
{
    return close(fd);
}

/* The one command in use asks at which offset a buffer can be mapped. */
EXPORTED int drmCommandWriteRead(int fd, unsigned long command, void *data, unsigned long size)
{
    union drm_amdgpu_gem_mmap *args = data;
    (void)fd, (void)size;
    if (command != DRM_AMDGPU_GEM_MMAP)
        return -EINVAL;
    args->out.addr_ptr = memory_mmap_offset(args->in.handle);
    return 0;
}

EXPORTED int amdgpu_device_initialize(int fd, uint32_t *major, uint32_t *minor, amdgpu_device_handle *device)
{
    *major = 3;
    *minor = 59;
    *device = allocate(sizeof **device);
    **device = (struct amdgpu_device){device_of(fd), device_open(device_of(fd))};
    return 0;
}

EXPORTED int amdgpu_device_deinitialize(amdgpu_device_handle device)
{
    close(device->fd);
    free(device);
    return 0;
}

EXPORTED int amdgpu_device_get_fd(amdgpu_device_handle device)
{
    return device->fd;
}

EXPORTED const char *amdgpu_get_marketing_name(amdgpu_device_handle device)
{
    (void)device;
    return "Emulated MI300X";
}

EXPORTED int amdgpu_query_gpu_info(amdgpu_device_handle device, struct amdgpu_gpu_info *info)
{
    (void)device;
    *info = (struct amdgpu_gpu_info){.family_id = AMDGPU_FAMILY_AI,
                                     .gpu_counter_freq = 1000000 / WALL_CLOCK_NANOSECONDS};
    return 0;
}

EXPORTED int amdgpu_bo_import(amdgpu_device_handle device, enum amdgpu_bo_handle_type type, uint32_t fd,
                              struct amdgpu_bo_import_result *result)
{
    struct stat file;
    uint64_t handle;
    if (type != amdgpu_bo_handle_type_dma_buf_fd || fstat((int)fd, &file) != 0 ||
        memory_import((int)fd, 0, &handle) != 0)
        return -EINVAL;
    result->alloc_size = (uint64_t)file.st_size;
    result->buf_handle = allocate(sizeof *result->buf_handle);
    *result->buf_handle = (struct amdgpu_bo){device->gpu, handle};
    return 0;
}

EXPORTED int amdgpu_bo_export(amdgpu_bo_handle buffer, enum amdgpu_bo_handle_type type, uint32_t *shared)
{
    *shared = (uint32_t)buffer->handle;
    return type == amdgpu_bo_handle_type_dma_buf_fd ? -memory_export(buffer->handle, shared) : 0;
}

EXPORTED int amdgpu_bo_free(amdgpu_bo_handle buffer)
{
    int error = memory_free(buffer->handle);
    free(buffer);
    return -error;
}

EXPORTED int amdgpu_bo_cpu_map(amdgpu_bo_handle buffer, void **address)
{
    *address = memory_mmap(NULL, 0, PROT_READ | PROT_WRITE, MAP_SHARED, memory_mmap_offset(buffer->handle));
    return *address == MAP_FAILED ? -errno : 0;
}

EXPORTED int amdgpu_bo_va_op(amdgpu_bo_handle buffer, uint64_t offset, uint64_t size, uint64_t address,
                             uint64_t flags, uint32_t operation)
{
    (void)size, (void)flags;
    if (offset)
        fatal("only whole buffers can be mapped");
    return -memory_alias(buffer->handle, address, buffer->gpu, operation == AMDGPU_VA_OP_MAP);
}
