/* Loads the GPU runtimes as a job would, and compares them with the drivers and with this build. */
#include <dlfcn.h>
#include <glob.h>
#include <string.h>
#include <unistd.h>

#include "daemon/ctl/commands/doctor.h"

struct gpu_vendor {
    const char *backend, *device;
    const char *files[5];
    const char *init, *version, *count;
    int major_unit, minor_unit, oldest_major;
    const char *install, *permit;
};

static const struct gpu_vendor vendors[] = {
    {"hip",
     "/dev/kfd",
     {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so", "/opt/rocm/lib/libamdhip64.so"},
     "hipInit",
     "hipRuntimeGetVersion",
     "hipGetDeviceCount",
     10000000,
     100000,
     6,
     "install ROCm 6 or newer, unless the framework brings its own",
     "join the group that owns /dev/kfd and /dev/dri, and check HIP_VISIBLE_DEVICES"},
    {"cuda",
     "/dev/nvidiactl",
     {"libcuda.so.1"},
     "cuInit",
     "cuDriverGetVersion",
     "cuDeviceGetCount",
     1000,
     10,
     12,
     "install NVIDIA's driver for CUDA 12 or newer, or pass it into the container",
     "see what nvidia-smi says, and check CUDA_VISIBLE_DEVICES"},
};

/* Returns what the function wrote, or 0. */
static int int_query(void *library, const char *name)
{
    int (*function)(int *) = (int (*)(int *))dlsym(library, name);
    int number = 0;
    return function && function(&number) == 0 ? number : 0;
}

/* Where NCCL would have GPUDirect by a peer memory module, says what Ferry needs instead. */
static void peermem_check(void *library)
{
    enum { ATTRIBUTE_DMA_BUF_SUPPORTED = 124 };
    glob_t found;
    bool loaded =
        glob("/sys/{module/nvidia_peermem,kernel/mm/memory_peers/*}", GLOB_BRACE, NULL, &found) == 0;
    globfree(&found);
    int (*attribute)(int *, int, int) = (int (*)(int *, int, int))dlsym(library, "cuDeviceGetAttribute");
    int exports = 1;
    if (loaded && attribute && attribute(&exports, ATTRIBUTE_DMA_BUF_SUPPORTED, 0) == 0 && !exports)
        finding("gpu", VERDICT_WARNING, "install NVIDIA's open kernel modules, on Linux 5.12 or newer",
                "no GPUDirect: the driver exports no dma-bufs, and Ferry cannot use peermem");
    else if (loaded)
        finding("gpu", VERDICT_OK, NULL,
                "Ferry does not use peermem, so GPUDirect needs NICs that take dma-bufs");
}

/* Returns whether the node has such GPUs. */
static bool vendor_check(const struct gpu_vendor *vendor)
{
    void *library = NULL;
    for (const char *const *file = vendor->files; *file && !library; file++)
        library = dlopen(*file, RTLD_NOW | RTLD_LOCAL);
    int (*init)(unsigned) = library ? (int (*)(unsigned))dlsym(library, vendor->init) : NULL;
    if (init)
        init(0);
    int count = library ? int_query(library, vendor->count) : 0;
    if (!count && access(vendor->device, F_OK) != 0)
        return false;
    int version = library ? int_query(library, vendor->version) : 0;
    int major = version / vendor->major_unit, minor = version % vendor->major_unit / vendor->minor_unit;
    if (!library)
        finding("gpu", VERDICT_WARNING, vendor->install, "%s exists, and %s does not load", vendor->device,
                vendor->files[0]);
    else if (major < vendor->oldest_major)
        finding("gpu", VERDICT_ERROR, vendor->install, "%s %d.%d is too old", vendor->backend, major, minor);
    else if (!count)
        finding("gpu", VERDICT_WARNING, vendor->permit, "%s exists, and %s %d.%d finds no GPU",
                vendor->device, vendor->backend, major, minor);
    else if (!strstr(BUILT_BACKENDS, vendor->backend))
        finding("gpu", VERDICT_ERROR, "build Ferry again; `make backends` says what that needs",
                "%s %d.%d has GPUs, and Ferry was built without that back end", vendor->backend, major,
                minor);
    else
        finding("gpu", VERDICT_OK, NULL, "%s %d.%d has %d GPU%s", vendor->backend, major, minor, count,
                count == 1 ? "" : "s");
    if (count)
        peermem_check(library);
    return true;
}

void gpus_check(void)
{
    bool any = false;
    for (size_t i = 0; i < sizeof vendors / sizeof *vendors; i++)
        any |= vendor_check(&vendors[i]);
    if (!any)
        finding("gpu", VERDICT_OK, NULL, "none, so jobs use the host back end");
}
