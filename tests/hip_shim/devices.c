/* Acts as another version of HIP and as another GPU, and counts launches and user objects. */
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/hip_shim/state.h"

hipError_t hipRuntimeGetVersion(int *runtimeVersion)
{
    BEGIN();
    *runtimeVersion = settings.version;
    return call_end(hipSuccess);
}

hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_t *prop, int deviceId)
{
    BEGIN();
    STEP(REAL(hipGetDevicePropertiesR0600)(prop, deviceId));
    snprintf(prop->gcnArchName, sizeof(prop->gcnArchName), "%s:sramecc+:xnack-", settings.arch);
    return call_end(hipSuccess);
}

hipError_t hipDeviceGetName(char *name, int len, hipDevice_t device)
{
    BEGIN();
    STEP(REAL(hipDeviceGetName)(name, len, device));
    if (strcmp(settings.arch, "gfx942") != 0)
        snprintf(name, (size_t)len, "Emulated %s", settings.arch);
    return call_end(hipSuccess);
}

/* HIP 6.3 does not know gfx950, so it gets a copy of that machine code under the name of gfx942. */
static const void *image_relabel(const Elf64_Ehdr *image)
{
    enum { MACHINE_MASK = 0xff, MACHINE_GFX942 = 0x4c, MACHINE_GFX950 = 0x4f };
    static const char target[] = "amdhsa--gfx950", replacement[] = "amdhsa--gfx942";

    if ((image->e_flags & MACHINE_MASK) != MACHINE_GFX950)
        return image;
    size_t size = image->e_shoff + image->e_shnum * sizeof(Elf64_Shdr), length = strlen(target);
    Elf64_Ehdr *copy = memcpy(allocate(size), image, size);
    copy->e_flags ^= MACHINE_GFX950 ^ MACHINE_GFX942;
    for (char *name; (name = memmem(copy, size, target, length));)
        memcpy(name, replacement, length);
    return copy;
}

hipError_t hipModuleLoadData(hipModule_t *module, const void *image)
{
    BEGIN();
    return call_end(REAL(hipModuleLoadData)(module, image_relabel(image)));
}

/* From hip_ext.h, which is C++. */
HIP_SHIM_API hipError_t hipExtModuleLaunchKernel(hipFunction_t function, uint32_t grid_x, uint32_t grid_y,
                                                 uint32_t grid_z, uint32_t block_x, uint32_t block_y,
                                                 uint32_t block_z, size_t shared_bytes, hipStream_t stream,
                                                 void **parameters, void **extra, hipEvent_t start,
                                                 hipEvent_t stop, uint32_t flags)
{
    BEGIN();
    STEP(REAL(hipExtModuleLaunchKernel)(function, grid_x, grid_y, grid_z, block_x, block_y, block_z,
                                        shared_bytes, stream, parameters, extra, start, stop, flags));
    tally_add(REAL(hipKernelNameRef)(function));
    return call_end(hipSuccess);
}

/* As on a GPU that lacks a kind of memory. */
hipError_t hipExtMallocWithFlags(void **ptr, size_t sizeBytes, unsigned flags)
{
    BEGIN();
    if (strstr(settings.coarse, flags == hipDeviceMallocUncached ? "uncached" : "fine"))
        flags = hipDeviceMallocDefault;
    STEP(REAL(hipExtMallocWithFlags)(ptr, sizeBytes, flags));
    count_add(&counts.allocations, 1);
    count_add(&counts.mappings, 1);
    return call_end(hipSuccess);
}

struct user_object {
    hipHostFn_t destroy;
    void *context;
};

static void user_object_end(void *argument)
{
    struct user_object *object = argument;
    object->destroy(object->context);
    free(object);
    count_add(&counts.user_objects, -1);
}

hipError_t hipUserObjectCreate(hipUserObject_t *object_out, void *ptr, hipHostFn_t destroy,
                               unsigned initialRefcount, unsigned flags)
{
    BEGIN();
    struct user_object *object = allocate(sizeof(*object));
    *object = (struct user_object){destroy, ptr};
    hipError_t code = REAL(hipUserObjectCreate)(object_out, object, user_object_end, initialRefcount, flags);
    if (code == hipSuccess)
        count_add(&counts.user_objects, 1);
    else
        free(object);
    return call_end(code);
}
