/* Fills the table of device calls from CUDA's driver or HIP's runtime. */
#include "tests/support/device_calls.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <string.h>

enum { MAX_DEVICES = 64, INVALID_DEVICE = 101, HIP_COPY_DEFAULT = 4 };

#define SLOT(field) offsetof(struct device_calls, field)

/* The calls that differ only in name. NULL marks one that needs an adapter below. */
static const struct {
    size_t slot;
    const char *cuda;
    const char *hip;
} symbols[] = {
    {SLOT(error_name), NULL, "hipGetErrorName"},
    {SLOT(take_last_error), NULL, "hipGetLastError"},
    {SLOT(init), "cuInit", "hipInit"},
    {SLOT(count), "cuDeviceGetCount", "hipGetDeviceCount"},
    {SLOT(set), NULL, "hipSetDevice"},
    {SLOT(get), "cuCtxGetDevice", "hipGetDevice"},
    {SLOT(name), "cuDeviceGetName", "hipDeviceGetName"},
    {SLOT(memory_info), "cuMemGetInfo_v2", "hipMemGetInfo"},
    {SLOT(synchronize), "cuCtxSynchronize", "hipDeviceSynchronize"},
    {SLOT(alloc), "cuMemAlloc_v2", "hipMalloc"},
    {SLOT(release), "cuMemFree_v2", "hipFree"},
    {SLOT(pinned_alloc), "cuMemHostAlloc", "hipHostMalloc"},
    {SLOT(pinned_release), "cuMemFreeHost", "hipHostFree"},
    {SLOT(copy), "cuMemcpyAsync", NULL},
    {SLOT(fill), "cuMemsetD8Async", "hipMemsetD8Async"},
    {SLOT(stream_create), "cuStreamCreate", "hipStreamCreateWithFlags"},
    {SLOT(stream_destroy), "cuStreamDestroy_v2", "hipStreamDestroy"},
    {SLOT(stream_synchronize), "cuStreamSynchronize", "hipStreamSynchronize"},
    {SLOT(stream_query), "cuStreamQuery", "hipStreamQuery"},
    {SLOT(stream_wait_event), "cuStreamWaitEvent", "hipStreamWaitEvent"},
    {SLOT(capture_begin), "cuStreamBeginCapture_v2", "hipStreamBeginCapture"},
    {SLOT(capture_end), "cuStreamEndCapture", "hipStreamEndCapture"},
    {SLOT(graph_instantiate), "cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags"},
    {SLOT(graph_launch), "cuGraphLaunch", "hipGraphLaunch"},
    {SLOT(graph_destroy), "cuGraphDestroy", "hipGraphDestroy"},
    {SLOT(instance_destroy), "cuGraphExecDestroy", "hipGraphExecDestroy"},
    {SLOT(event_create), "cuEventCreate", "hipEventCreateWithFlags"},
    {SLOT(event_destroy), "cuEventDestroy_v2", "hipEventDestroy"},
    {SLOT(event_record), "cuEventRecord", "hipEventRecord"},
    {SLOT(event_synchronize), "cuEventSynchronize", "hipEventSynchronize"},
    {SLOT(event_elapsed), "cuEventElapsedTime", "hipEventElapsedTime"},
    {SLOT(granularity), "cuMemGetAllocationGranularity", "hipMemGetAllocationGranularity"},
    {SLOT(address_reserve), "cuMemAddressReserve", "hipMemAddressReserve"},
    {SLOT(address_free), "cuMemAddressFree", "hipMemAddressFree"},
    {SLOT(segment_create), "cuMemCreate", "hipMemCreate"},
    {SLOT(segment_release), "cuMemRelease", "hipMemRelease"},
    {SLOT(map), "cuMemMap", "hipMemMap"},
    {SLOT(unmap), "cuMemUnmap", "hipMemUnmap"},
    {SLOT(set_access), "cuMemSetAccess", "hipMemSetAccess"},
};

static int (*cuda_get_error_name)(int code, const char **name);
static int (*cuda_retain_context)(void **context, int device);
static int (*cuda_set_context)(void *context);
static int (*hip_set_device)(int index);
static int (*hip_copy_async)(void *to, const void *from, size_t size, int kind, void *stream);

static bool symbol_bind(void *library, const char *name, void *slot)
{
    void *address = dlsym(library, name);
    if (!address)
        return device_fail("the GPU runtime lacks %s", name);
    memcpy(slot, (void *)&address, sizeof(address));
    return true;
}

static bool symbols_bind(void *library, bool hip, struct device_calls *calls)
{
    for (size_t i = 0; i < sizeof(symbols) / sizeof(*symbols); i++) {
        const char *name = hip ? symbols[i].hip : symbols[i].cuda;
        if (name && !symbol_bind(library, name, (char *)calls + symbols[i].slot))
            return false;
    }
    return true;
}

static const char *cuda_error_name(int code)
{
    const char *name = NULL;
    return cuda_get_error_name(code, &name) ? "unknown error" : name;
}

/* A primary context is retained for the life of the process, as CUDA's runtime does. */
static int cuda_set(int index)
{
    static void *_Atomic contexts[MAX_DEVICES];
    if (index < 0 || index >= MAX_DEVICES)
        return INVALID_DEVICE;
    void *context = contexts[index];
    if (!context) {
        int code = cuda_retain_context(&context, index);
        if (code)
            return code;
        contexts[index] = context;
    }
    return cuda_set_context(context);
}

static int cuda_clear(void)
{
    return cuda_set_context(NULL);
}

bool device_load_cuda(struct device_calls *calls)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return device_fail("cannot load the CUDA driver: %s", dlerror());
    *calls = (struct device_calls){.host_location = DEVICE_LOCATION_HOST_NUMA,
                                   .error_name = cuda_error_name,
                                   .set = cuda_set,
                                   .clear = cuda_clear};
    return symbols_bind(library, false, calls) &&
           symbol_bind(library, "cuGetErrorName", (void *)&cuda_get_error_name) &&
           symbol_bind(library, "cuDevicePrimaryCtxRetain", (void *)&cuda_retain_context) &&
           symbol_bind(library, "cuCtxSetCurrent", (void *)&cuda_set_context);
}

static int hip_clear(void)
{
    return hip_set_device(0);
}

static int hip_copy(void *to, const void *from, size_t size, void *stream)
{
    return hip_copy_async(to, from, size, HIP_COPY_DEFAULT, stream);
}

static void *hip_open(void)
{
    static const char *const names[] = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so",
                                        "/opt/rocm/lib/libamdhip64.so"};
    void *library = NULL;
    for (size_t i = 0; !library && i < sizeof(names) / sizeof(*names); i++)
        library = dlopen(names[i], RTLD_NOW | RTLD_LOCAL);
    return library;
}

bool device_load_hip(struct device_calls *calls)
{
    void *library = hip_open();
    if (!library)
        return device_fail("cannot load the HIP runtime: %s", dlerror());
    *calls =
        (struct device_calls){.host_location = DEVICE_LOCATION_HOST, .clear = hip_clear, .copy = hip_copy};
    return symbols_bind(library, true, calls) &&
           symbol_bind(library, "hipSetDevice", (void *)&hip_set_device) &&
           symbol_bind(library, "hipMemcpyAsync", (void *)&hip_copy_async);
}
