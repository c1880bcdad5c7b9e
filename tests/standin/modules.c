/* Modules and launches. A kernel must be in the AMD code object, but what runs is its build for the CPU. */
#include <elf.h>
#include <string.h>

#include "tests/standin/work.h"

enum { MAX_KERNELS = 64, MAX_MODULES = 256 };

struct ihipModuleSymbol_t {
    const struct emulated_kernel *kernel;
    int device;
    struct kernel_needs {
        uint32_t shared_bytes, stack_bytes;
    } needs; /* as a kernel's descriptor begins */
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
        functions[kernel_count][device] = (struct ihipModuleSymbol_t){.kernel = kernel, .device = device};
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

static struct kernel_needs needs_read(const Elf64_Ehdr *image, const char *name)
{
    const char *bytes = (const char *)image;
    const Elf64_Shdr *sections = (const void *)(bytes + image->e_shoff);
    size_t length = strlen(name);

    for (const Elf64_Shdr *table = sections; table < sections + image->e_shnum; table++) {
        const Elf64_Sym *symbols = (const void *)(bytes + table->sh_offset);
        for (size_t i = 0; table->sh_type == SHT_DYNSYM && i < table->sh_size / sizeof(*symbols); i++) {
            const char *symbol = bytes + sections[table->sh_link].sh_offset + symbols[i].st_name;
            if (strncmp(symbol, name, length) != 0 || strcmp(symbol + length, ".kd") != 0)
                continue;
            const Elf64_Shdr *home = &sections[symbols[i].st_shndx];
            return *(const struct kernel_needs *)(bytes + home->sh_offset + symbols[i].st_value -
                                                  home->sh_addr);
        }
    }
    standin_abort("the code object has no descriptor for %s", name);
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
    (*function)->needs = needs_read(module->image, kname);
    return call_end(hipSuccess);
}

hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute attrib, hipFunction_t hfunc)
{
    BEGIN();
    REQUIRE(hfunc, hipErrorInvalidHandle);
    *value = attrib == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? BLOCK_MAX_THREADS
             : attrib == HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES   ? (int)hfunc->needs.shared_bytes
             : attrib == HIP_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES    ? (int)hfunc->needs.stack_bytes
                                                                : 0;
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
    if (gridY * gridZ * blockY * blockZ != 1 || extra || start || flags)
        standin_abort("only plain launches in one dimension are emulated");
    stream = stream_resolve(stream);
    REQUIRE(f && f->device == stream->device && f->device == self.device, hipErrorInvalidHandle);
    REQUIRE(gridX && blockX && blockX <= BLOCK_MAX_THREADS && gridX % blockX == 0 &&
                f->kernel->argument_bytes <= ARGUMENT_MOST_BYTES &&
                f->needs.shared_bytes + sharedBytes <= SHARED_BYTES &&
                !(stop && capture_active(&stream->captured)),
            hipErrorInvalidValue);
    struct action launch = {ACTION_KERNEL,          f->kernel, f->device,
                            gridX / blockX,         blockX,    (uint32_t)sharedBytes,
                            .argument = *parameters};
    STEP(stream_submit(stream, &launch));
    tally_add(f->kernel->name);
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

int kernel_launch(const struct emulated_kernel *kernel, uint32_t blocks, uint32_t threads, void *stream,
                  void *argument)
{
    struct ihipModuleSymbol_t function = {.kernel = kernel, .device = self.device};

    return (int)hipModuleLaunchKernel(&function, blocks, 1, 1, threads, 1, 1, 0, stream, &argument, NULL);
}
