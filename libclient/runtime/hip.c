/* Binds the table of calls to HIP's runtime, version 6.2 or newer. */
#include <hip/hip_runtime_api.h>
#include <stdio.h>
#include <string.h>

#include "libclient/runtime/calls.h"
#include "libclient/runtime/library.h"

_Static_assert(sizeof(hipIpcMemHandle_t) == GPU_IPC_HANDLE_BYTES, "the size of a legacy handle");
_Static_assert((int)hipStreamCaptureModeRelaxed == GPU_CAPTURE_RELAXED, "the relaxed mode");

enum {
    /* Before 6.2, a graph's user objects end with it even if an instance of it lives on. */
    FIRST_VERSION = 6 * 10000000 + 2 * 100000,
    /* Before 7.12, VMM cannot be relied on: even asking whether memory is VMM may crash or free it. */
    FIRST_VERSION_WITH_VMM = 7 * 10000000 + 12 * 100000,
    ALLOCATION_UNCACHED = 0x40000000, /* hipMemAllocationTypeUncached, which HIP 6's headers lack */
};

/* From hip_ext.h, which only C++ can include. The grid is counted in threads. */
hipError_t hipExtModuleLaunchKernel(hipFunction_t function, uint32_t grid_x, uint32_t grid_y, uint32_t grid_z,
                                    uint32_t block_x, uint32_t block_y, uint32_t block_z, size_t shared_bytes,
                                    hipStream_t stream, void **parameters, void **extra, hipEvent_t start,
                                    hipEvent_t stop, uint32_t flags);

/* clang-format off */
#define FUNCTIONS(X) \
    X(hipInit) X(hipRuntimeGetVersion) X(hipGetErrorName) X(hipGetErrorString) X(hipGetLastError) \
    X(hipPeekAtLastError) X(hipGetDeviceCount) X(hipGetDeviceProperties) X(hipDeviceGetAttribute) \
    X(hipDeviceGetPCIBusId) X(hipGetDevice) X(hipSetDevice) X(hipDeviceCanAccessPeer) \
    X(hipDeviceEnablePeerAccess) X(hipThreadExchangeStreamCaptureMode) X(hipModuleLoadData) \
    X(hipModuleGetFunction) X(hipFuncGetAttribute) X(hipModuleOccupancyMaxActiveBlocksPerMultiprocessor) \
    X(hipExtModuleLaunchKernel) X(hipStreamCreateWithPriority) X(hipStreamDestroy) X(hipStreamSynchronize) \
    X(hipStreamWaitEvent) X(hipStreamGetCaptureInfo_v2) X(hipStreamUpdateCaptureDependencies) \
    X(hipMemsetD8Async) X(hipMemcpyAsync) X(hipEventCreateWithFlags) X(hipEventDestroy) X(hipEventQuery) \
    X(hipEventRecord) X(hipGraphAddEventRecordNode) X(hipGraphAddEventWaitNode) X(hipUserObjectCreate) \
    X(hipUserObjectRelease) X(hipGraphRetainUserObject) X(hipExtMallocWithFlags) X(hipFree) \
    X(hipIpcGetMemHandle) X(hipIpcOpenMemHandle) X(hipIpcCloseMemHandle) X(hipHostRegister) \
    X(hipHostUnregister) X(hipHostGetDevicePointer) X(hipMemGetAllocationGranularity) X(hipMemCreate) \
    X(hipMemRetainAllocationHandle) X(hipMemRelease) X(hipMemExportToShareableHandle) \
    X(hipMemImportFromShareableHandle) X(hipMemAddressReserve) X(hipMemAddressFree) X(hipMemMap) X(hipMemUnmap) \
    X(hipMemSetAccess) X(hipMemGetAccess) X(hipMemGetAllocationPropertiesFromHandle) X(hipPointerGetAttribute) \
    X(hipPointerGetAttributes) X(hipMemGetAddressRange) X(hipGraphAddDependencies) \
    X(hipGraphRemoveDependencies) X(hipGraphAddEmptyNode)

static struct {
    FUNCTIONS(LIBRARY_FIELD)
} api;

static const struct library_symbol symbols[] = {FUNCTIONS(LIBRARY_ROW) {0}};
/* clang-format on */

static int version;

/* Takes back an error of ours. One of the application's, which ours did not replace, stays. */
static hipError_t forget(hipError_t code)
{
    if (code != hipSuccess && api.hipPeekAtLastError() == code)
        (void)api.hipGetLastError();
    return code;
}

static bool settle(const char *call, hipError_t code)
{
    return forget(code) == hipSuccess ||
           fault_set(ncclUnhandledCudaError, "%s: %s (%s, %d)", call, api.hipGetErrorString(code),
                     api.hipGetErrorName(code), (int)code);
}

#define CALL(name, ...) settle(#name, api.name(__VA_ARGS__))

static bool hip_open(int *device_count)
{
    return library_bind(&library_hip, symbols) && CALL(hipGetDeviceCount, device_count) && CALL(hipInit, 0) &&
           CALL(hipRuntimeGetVersion, &version) &&
           (version >= FIRST_VERSION ||
            fault_set(ncclSystemError, "the HIP runtime is version %d.%d, and Ferry needs 6.2 or newer",
                      version / 10000000, version / 100000 % 100));
}

static int attribute(int ordinal, hipDeviceAttribute_t which)
{
    int value = 0;
    return forget(api.hipDeviceGetAttribute(&value, which, ordinal)) == hipSuccess ? value : 0;
}

/* Consumer cards and partitions may have no UUID of their own, so the bus id is mixed in. */
static void uuid_make(const hipDeviceProp_t *properties, struct device *device)
{
    memcpy(device->uuid, properties->uuid.bytes, sizeof device->uuid);
    for (size_t i = 0; device->bus_id[i]; i++)
        device->uuid[i % sizeof device->uuid] ^= (unsigned char)device->bus_id[i];
}

static bool describe(struct device *device)
{
    hipDeviceProp_t properties;
    if (!CALL(hipGetDeviceProperties, &properties, device->ordinal) ||
        !CALL(hipDeviceGetPCIBusId, device->bus_id, sizeof device->bus_id, device->ordinal))
        return false;
    uuid_make(&properties, device);
    /* Features follow the name, as in "gfx942:sramecc+:xnack-". */
    snprintf(device->arch, sizeof device->arch, "%.*s", (int)strcspn(properties.gcnArchName, ":"),
             properties.gcnArchName);
    device->multiprocessors = properties.multiProcessorCount;
    device->warp_size = properties.warpSize;
    device->shared_bytes = (int)properties.sharedMemPerBlock;
    device->wall_clock_khz = attribute(device->ordinal, hipDeviceAttributeWallClockRate);
    device->vmm = version >= FIRST_VERSION_WITH_VMM &&
                  attribute(device->ordinal, hipDeviceAttributeVirtualMemoryManagementSupported);
    return true;
}

static bool current(int *ordinal)
{
    return CALL(hipGetDevice, ordinal);
}

static bool enter(int ordinal, struct device_scope *scope)
{
    int previous;
    if (!current(&previous))
        return false;
    scope->previous = (void *)(intptr_t)previous;
    scope->switched = previous != ordinal && CALL(hipSetDevice, ordinal);
    return previous == ordinal || scope->switched;
}

static bool restore(void *previous)
{
    return CALL(hipSetDevice, (int)(intptr_t)previous);
}

static bool capture_mode_swap(int *mode)
{
    hipStreamCaptureMode swapped = (hipStreamCaptureMode)*mode;
    bool done = CALL(hipThreadExchangeStreamCaptureMode, &swapped);
    *mode = (int)swapped;
    return done;
}

static bool peer_query(int ordinal, int peer, int *reachable)
{
    return CALL(hipDeviceCanAccessPeer, reachable, ordinal, peer);
}

static bool peer_enable(int peer)
{
    hipError_t code = forget(api.hipDeviceEnablePeerAccess(peer, 0));
    return code == hipErrorPeerAccessAlreadyEnabled || settle("hipDeviceEnablePeerAccess", code);
}

static bool module_load(const void *image, void **module)
{
    return CALL(hipModuleLoadData, (hipModule_t *)module, image);
}

static bool kernel_find(void *module, const char *name, struct gpu_kernel *kernel)
{
    return CALL(hipModuleGetFunction, (hipFunction_t *)&kernel->function, module, name) &&
           CALL(hipFuncGetAttribute, &kernel->max_threads, HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                kernel->function) &&
           CALL(hipFuncGetAttribute, &kernel->registers, HIP_FUNC_ATTRIBUTE_NUM_REGS, kernel->function) &&
           CALL(hipFuncGetAttribute, &kernel->shared_bytes, HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
                kernel->function) &&
           CALL(hipFuncGetAttribute, &kernel->local_bytes, HIP_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES,
                kernel->function);
}

/* Any launch may have all of LDS, which is no part of a cache. */
static bool kernel_configure(const struct gpu_kernel *kernel, int carveout)
{
    (void)kernel, (void)carveout;
    return true;
}

static bool occupancy(void *function, unsigned threads, unsigned shared_bytes, int *blocks)
{
    return CALL(hipModuleOccupancyMaxActiveBlocksPerMultiprocessor, blocks, function, (int)threads,
                shared_bytes);
}

/*
 * An event from hipEventRecord() refers to its stream for good. Querying it later reads that stream even if
 * it has been destroyed, and invalidates any capture that has begun on it. A launch's own event has no
 * stream.
 */
static bool launch(const struct gpu_kernel *kernel, unsigned blocks, unsigned threads, void **parameters,
                   void *stream, void *event)
{
    return CALL(hipExtModuleLaunchKernel, kernel->function, blocks * threads, 1, 1, threads, 1, 1,
                kernel->dynamic_bytes, stream, parameters, NULL, NULL, event, 0);
}

static bool stream_new(bool urgent, void **stream)
{
    return CALL(hipStreamCreateWithPriority, (hipStream_t *)stream, hipStreamNonBlocking,
                urgent ? GPU_PRIORITY_URGENT : 0);
}

static bool stream_free(void *stream)
{
    return CALL(hipStreamDestroy, stream);
}

static bool stream_wait(void *stream)
{
    return CALL(hipStreamSynchronize, stream);
}

static bool fill(void *to, unsigned char byte, size_t size, void *stream)
{
    return CALL(hipMemsetD8Async, to, byte, size, stream);
}

static bool copy(void *to, const void *from, size_t size, void *stream)
{
    return CALL(hipMemcpyAsync, to, from, size, hipMemcpyDefault, stream);
}

static bool event_new(void **event)
{
    return CALL(hipEventCreateWithFlags, (hipEvent_t *)event, hipEventDisableTiming);
}

static bool event_free(void *event)
{
    return CALL(hipEventDestroy, event);
}

static bool event_pending(void *event)
{
    return forget(api.hipEventQuery(event)) == hipErrorNotReady;
}

static bool event_record(void *event, void *stream)
{
    return CALL(hipEventRecord, event, stream);
}

static bool event_wait(void *event, void *stream)
{
    return CALL(hipStreamWaitEvent, stream, event, 0);
}

struct capture_info {
    hipStreamCaptureStatus status;
    unsigned long long id;
    hipGraph_t graph;
    const hipGraphNode_t *tail;
    size_t tail_count;
};

/* The legacy stream never captures, and some versions refuse to be asked about it. */
static bool capture_read(void *stream, struct capture_info *info)
{
    *info = (struct capture_info){.status = hipStreamCaptureStatusNone};
    return !stream || stream == (void *)1 ||
           CALL(hipStreamGetCaptureInfo_v2, stream, &info->status, &info->id, &info->graph, &info->tail,
                &info->tail_count);
}

static bool capture_tail(void *stream, void **node)
{
    struct capture_info info;
    bool done = capture_read(stream, &info);
    *node = info.tail_count ? info.tail[0] : NULL;
    return done;
}

static bool capture_follow(void *stream, void *node)
{
    return CALL(hipStreamUpdateCaptureDependencies, stream, (hipGraphNode_t *)&node, 1,
                hipStreamAddCaptureDependencies);
}

static bool graph_add_event(void *graph, void *event, bool records, void **node)
{
    return records ? CALL(hipGraphAddEventRecordNode, (hipGraphNode_t *)node, graph, NULL, 0, event)
                   : CALL(hipGraphAddEventWaitNode, (hipGraphNode_t *)node, graph, NULL, 0, event);
}

static bool graph_link(void *graph, void *from, void *to, bool linked)
{
    hipGraphNode_t ends[] = {from, to};
    return linked ? CALL(hipGraphAddDependencies, graph, ends, ends + 1, 1)
                  : CALL(hipGraphRemoveDependencies, graph, ends, ends + 1, 1);
}

static bool capture_query(void *stream, struct gpu_capture *capture, bool *invalidated)
{
    struct capture_info info;
    bool done = capture_read(stream, &info);
    *capture = (struct gpu_capture){info.status == hipStreamCaptureStatusActive, info.id, info.graph};
    *invalidated = info.status == hipStreamCaptureStatusInvalidated;
    return done;
}

/*
 * Events do badly in HIP 6's captures. Two forked streams that wait for each other make the end of the
 * capture recurse for ever, and an event that is recorded before any node keeps the nodes of an earlier
 * graph.
 */
static bool stream_follow(void *stream, void *leader, void *event)
{
    struct capture_info own, lead;
    hipGraphNode_t first;
    if (!capture_read(stream, &own) || !capture_read(leader, &lead))
        return false;
    if (own.graph && own.graph == lead.graph)
        return !lead.tail_count ||
               CALL(hipStreamUpdateCaptureDependencies, stream, (hipGraphNode_t *)lead.tail, lead.tail_count,
                    hipStreamAddCaptureDependencies);
    if (lead.graph && !lead.tail_count &&
        !(CALL(hipGraphAddEmptyNode, &first, lead.graph, NULL, 0) && capture_follow(leader, first)))
        return false;
    return event_record(event, leader) && event_wait(event, stream);
}

static bool object_new(void (*destroy)(void *context), void *context, void **object)
{
    return CALL(hipUserObjectCreate, (hipUserObject_t *)object, context, destroy, 1,
                hipUserObjectNoDestructorSync);
}

static bool object_attach(void *object, void *graph)
{
    return CALL(hipGraphRetainUserObject, graph, object, 1, 0);
}

static bool object_release(void *object)
{
    return CALL(hipUserObjectRelease, object, 1);
}

/* Ordinary memory is coherent only between kernels. */
static bool legacy_alloc(size_t size, bool coherent, void **memory)
{
    return CALL(hipExtMallocWithFlags, memory, size,
                coherent ? hipDeviceMallocUncached : hipDeviceMallocDefault);
}

static bool legacy_export(void *base, unsigned char handle[GPU_IPC_HANDLE_BYTES])
{
    return CALL(hipIpcGetMemHandle, (hipIpcMemHandle_t *)handle, base);
}

static bool legacy_open(const unsigned char handle[GPU_IPC_HANDLE_BYTES], void **memory)
{
    return CALL(hipIpcOpenMemHandle, memory, *(const hipIpcMemHandle_t *)handle,
                hipIpcMemLazyEnablePeerAccess);
}

/* Registered memory is fine-grained unless asked otherwise. */
static bool host_pin(void *pages, size_t size)
{
    return CALL(hipHostRegister, pages, size, hipHostRegisterPortable | hipHostRegisterMapped);
}

static bool host_address(void *pages, void **device_address)
{
    return CALL(hipHostGetDevicePointer, device_address, pages, 0);
}

static bool legacy_free(void *memory)
{
    return CALL(hipFree, memory);
}

static bool legacy_close(void *memory)
{
    return CALL(hipIpcCloseMemHandle, memory);
}

static bool host_unpin(void *pages)
{
    return CALL(hipHostUnregister, pages);
}

static hipMemAllocationProp vmm_properties(int ordinal, bool coherent)
{
    return (hipMemAllocationProp){
        .type = coherent ? (hipMemAllocationType)ALLOCATION_UNCACHED : hipMemAllocationTypePinned,
        .requestedHandleType = hipMemHandleTypePosixFileDescriptor,
        .location = {.type = hipMemLocationTypeDevice, .id = ordinal},
    };
}

static bool vmm_granularity(int ordinal, size_t *bytes)
{
    hipMemAllocationProp properties = vmm_properties(ordinal, false);
    return CALL(hipMemGetAllocationGranularity, bytes, &properties, hipMemAllocationGranularityRecommended);
}

static bool vmm_create(int ordinal, size_t size, bool coherent, gpu_handle *handle)
{
    hipMemAllocationProp properties = vmm_properties(ordinal, coherent);
    hipMemGenericAllocationHandle_t created = NULL;
    bool done = CALL(hipMemCreate, &created, size, &properties, 0);
    *handle = (gpu_handle)created;
    return done;
}

static bool vmm_retain(void *address, gpu_handle *handle)
{
    hipMemGenericAllocationHandle_t retained = NULL;
    bool done = CALL(hipMemRetainAllocationHandle, &retained, address);
    *handle = (gpu_handle)retained;
    return done;
}

static bool vmm_release(gpu_handle handle)
{
    return CALL(hipMemRelease, (void *)handle);
}

static bool vmm_export(gpu_handle handle, int *fd)
{
    return CALL(hipMemExportToShareableHandle, fd, (void *)handle, hipMemHandleTypePosixFileDescriptor, 0);
}

/* HIP's own export cannot be relied on before 7.12, so this asks the HSA runtime beneath it. */
static bool dmabuf_export(void *pages, size_t size, int *fd, uint64_t *offset)
{
    int (*export)(const void *, size_t, int *, uint64_t *) = NULL;
    const struct library_symbol wanted[] = {{"hsa_amd_portable_export_dmabuf", (void *)&export}, {0}};
    if (!library_bind(&(struct gpu_library){.stem = "libhsa-runtime64", .files = {"libhsa-runtime64.so.1"}},
                      wanted))
        return false;
    int status = export(pages, size, fd, offset);
    return status == 0 || fault_set(ncclUnhandledCudaError, "%s: status %#x", wanted->name, (unsigned)status);
}

/* The versions whose VMM is used take the descriptor's value. HIP 6 took its address. */
static bool vmm_import(int fd, gpu_handle *handle)
{
    hipMemGenericAllocationHandle_t imported = NULL;
    bool done = CALL(hipMemImportFromShareableHandle, &imported, (void *)(intptr_t)fd,
                     hipMemHandleTypePosixFileDescriptor);
    *handle = (gpu_handle)imported;
    return done;
}

static bool vmm_reserve(size_t size, void **base)
{
    return CALL(hipMemAddressReserve, base, size, 0, NULL, 0);
}

static bool vmm_unreserve(void *base, size_t size)
{
    return CALL(hipMemAddressFree, base, size);
}

static bool vmm_map(void *address, size_t size, gpu_handle handle)
{
    return CALL(hipMemMap, address, size, 0, (void *)handle, 0);
}

static bool vmm_unmap(void *address, size_t size)
{
    return CALL(hipMemUnmap, address, size);
}

static bool vmm_grant(void *address, size_t size, int ordinal)
{
    hipMemAccessDesc access = {.location = {.type = hipMemLocationTypeDevice, .id = ordinal},
                               .flags = hipMemAccessFlagsProtReadWrite};
    return CALL(hipMemSetAccess, address, size, &access, 1);
}

static bool vmm_granted(void *address, int ordinal)
{
    hipMemLocation location = {.type = hipMemLocationTypeDevice, .id = ordinal};
    unsigned long long flags = 0;
    return forget(api.hipMemGetAccess(&flags, &location, address)) == hipSuccess &&
           flags == hipMemAccessFlagsProtReadWrite;
}

/* Some versions write only the low 32 bits. */
static bool buffer_id(const void *address, uint64_t *id)
{
    *id = 0;
    return CALL(hipPointerGetAttribute, id, HIP_POINTER_ATTRIBUTE_BUFFER_ID, (void *)address);
}

static bool inspect_vmm(hipMemGenericAllocationHandle_t handle, struct gpu_memory *memory)
{
    hipMemAllocationProp properties = {0};
    bool done = CALL(hipMemGetAllocationPropertiesFromHandle, &properties, handle);
    forget(api.hipMemRelease(handle));
    memory->type = GPU_MEMORY_VMM;
    memory->ordinal = properties.location.type == hipMemLocationTypeDevice ? properties.location.id : -1;
    memory->exportable = properties.requestedHandleType & hipMemHandleTypePosixFileDescriptor;
    return done;
}

/* Pools, and VMM in a version that cannot be asked, pass for legacy memory and then fail to export. */
static bool inspect(void *address, struct gpu_memory *memory)
{
    hipMemGenericAllocationHandle_t handle;
    hipPointerAttribute_t attributes = {0};
    if (version >= FIRST_VERSION_WITH_VMM &&
        forget(api.hipMemRetainAllocationHandle(&handle, address)) == hipSuccess)
        return inspect_vmm(handle, memory) &&
               CALL(hipMemGetAddressRange, &memory->base, &memory->size, address);
    if (!CALL(hipPointerGetAttributes, &attributes, address))
        return false;
    if (attributes.isManaged || attributes.type != hipMemoryTypeDevice) {
        memory->type = attributes.isManaged ? GPU_MEMORY_MANAGED : GPU_MEMORY_PINNED;
        return true;
    }
    memory->type = GPU_MEMORY_LEGACY;
    memory->ordinal = attributes.device;
    return CALL(hipMemGetAddressRange, &memory->base, &memory->size, address);
}

const struct gpu_calls hip_calls = {.name = "hip", .unmap_waits = true, .open = hip_open, GPU_CALLS_BY_NAME};
