/* Modules and launches. A kernel must be in the AMD code object, but what runs is its build for the CPU. */
#include <elf.h>
#include <string.h>

#include "tests/standin/work.h"

enum { MAX_KERNELS = 64, MAX_MODULES = 256 };

struct ihipModuleSymbol_t {
    const struct emulated_kernel *kernel;
    int device;
};

struct ihipModule_t {
    const Elf64_Ehdr *image;
    int device;
};

static struct ihipModuleSymbol_t functions[MAX_KERNELS][MAX_DEVICES];
static struct ihipModule_t modules[MAX_MODULES];
static size_t kernel_count, module_count;

void kernel_register(const struct emulated_kernel *kernel)
{
    if (kernel_count == MAX_KERNELS)
        standin_abort("there are more than %d kernels", MAX_KERNELS);
    for (int device = 0; device < MAX_DEVICES; device++)
        functions[kernel_count][device] = (struct ihipModuleSymbol_t){kernel, device};
    kernel_count++;
}

/* Its section headers come last. */
static bool image_mentions(const Elf64_Ehdr *image, const char *text, size_t length)
{
    return memmem(image, image->e_shoff, text, length) != NULL;
}

hipError_t hipModuleLoadData(hipModule_t *module, const void *image)
{
    const Elf64_Ehdr *header = image;

    BEGIN();
    REQUIRE(memcmp(header->e_ident, ELFMAG, SELFMAG) == 0 && header->e_machine == EM_AMDGPU &&
                image_mentions(header, machine.arch, strlen(machine.arch)),
            hipErrorInvalidImage);
    STEP(capture_permits());
    REQUIRE(module_count < MAX_MODULES, hipErrorOutOfMemory);
    *module = &modules[module_count++];
    **module = (struct ihipModule_t){header, self.device};
    return call_end(hipSuccess);
}

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *kname)
{
    size_t row = 0;

    BEGIN();
    REQUIRE(image_mentions(module->image, kname, strlen(kname) + 1), hipErrorNotFound);
    while (row < kernel_count && strcmp(functions[row]->kernel->name, kname) != 0)
        row++;
    if (row == kernel_count)
        standin_abort("%s is not emulated: add its file to STANDIN_KERNELS in tests/standin/suite.mk", kname);
    *function = &functions[row][module->device];
    return call_end(hipSuccess);
}

hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute attrib, hipFunction_t hfunc)
{
    BEGIN();
    REQUIRE(hfunc, hipErrorInvalidHandle);
    *value = attrib == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? BLOCK_MAX_THREADS : 0;
    return call_end(hipSuccess);
}

hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int *numBlocks, hipFunction_t f, int blockSize,
                                                              size_t dynSharedMemPerBlk)
{
    BEGIN();
    REQUIRE(f, hipErrorInvalidHandle);
    *numBlocks = blockSize <= BLOCK_MAX_THREADS && dynSharedMemPerBlk <= SHARED_BYTES;
    return call_end(hipSuccess);
}

/* From hip_ext.h, which is C++. The grid is in threads, and `stop` is tied to the kernel but to no stream. */
STANDIN_API hipError_t hipExtModuleLaunchKernel(hipFunction_t f, uint32_t gridX, uint32_t gridY,
                                                uint32_t gridZ, uint32_t blockX, uint32_t blockY,
                                                uint32_t blockZ, size_t sharedBytes, hipStream_t stream,
                                                void **parameters, void **extra, hipEvent_t start,
                                                hipEvent_t stop, uint32_t flags)
{
    BEGIN();
    if (gridY * gridZ * blockY * blockZ != 1 || sharedBytes || extra || start || flags)
        standin_abort("only plain launches in one dimension, with no dynamic shared memory, are emulated");
    stream = stream_resolve(stream);
    REQUIRE(f && f->device == stream->device && f->device == self.device, hipErrorInvalidHandle);
    REQUIRE(gridX && blockX && blockX <= BLOCK_MAX_THREADS && gridX % blockX == 0 &&
                f->kernel->argument_bytes <= ARGUMENT_MOST_BYTES &&
                !(stop && capture_active(&stream->captured)),
            hipErrorInvalidValue);
    struct action launch = {ACTION_KERNEL,  f->kernel, f->device,
                            gridX / blockX, blockX,    .argument = *parameters};
    STEP(stream_submit(stream, &launch));
    if (stop)
        task_assign(&event_resolve(stop)->last, stream->last);
    return call_end(hipSuccess);
}

hipError_t hipModuleLaunchKernel(hipFunction_t f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                                 unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                                 unsigned sharedMemBytes, hipStream_t stream, void **kernelParams,
                                 void **extra)
{
    return hipExtModuleLaunchKernel(f, gridDimX * blockDimX, gridDimY * blockDimY, gridDimZ * blockDimZ,
                                    blockDimX, blockDimY, blockDimZ, sharedMemBytes, stream, kernelParams,
                                    extra, NULL, NULL, 0);
}
