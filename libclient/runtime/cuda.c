/* Binds the table of calls to CUDA's driver, on the primary contexts that CUDA's runtime also uses. */
#include <cuda.h>
#include <cudaTypedefs.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ipc/settings.h"
#include "libclient/runtime/calls.h"
#include "libclient/runtime/library.h"

_Static_assert(sizeof(CUipcMemHandle) == GPU_IPC_HANDLE_BYTES, "the size of a legacy handle");
_Static_assert((int)CU_STREAM_CAPTURE_MODE_RELAXED == GPU_CAPTURE_RELAXED, "the relaxed mode");

/* clang-format off */
#define FUNCTIONS(X) \
    X(cuInit) X(cuGetErrorName) X(cuGetErrorString) X(cuDeviceGetCount) X(cuDeviceGetAttribute) \
    X(cuDeviceGetPCIBusId) X(cuDeviceGetUuid_v2) X(cuDeviceCanAccessPeer) X(cuDevicePrimaryCtxRetain) \
    X(cuCtxGetCurrent) X(cuCtxSetCurrent) X(cuCtxGetDevice) X(cuCtxEnablePeerAccess) \
    X(cuThreadExchangeStreamCaptureMode) X(cuModuleLoadData) X(cuModuleGetFunction) X(cuFuncGetAttribute) \
    X(cuLaunchKernelEx) X(cuStreamDestroy) \
    X(cuStreamSynchronize) X(cuStreamWaitEvent) X(cuMemsetD8Async) X(cuMemcpyAsync) X(cuEventCreate) \
    X(cuEventDestroy) X(cuEventQuery) X(cuEventRecord) X(cuUserObjectCreate) X(cuUserObjectRelease) \
    X(cuGraphRetainUserObject) X(cuMemAlloc) X(cuMemFree) X(cuIpcGetMemHandle) X(cuIpcOpenMemHandle) \
    X(cuIpcCloseMemHandle) X(cuMemHostRegister) X(cuMemHostUnregister) X(cuMemHostGetDevicePointer) \
    X(cuMemGetAllocationGranularity) X(cuMemCreate) X(cuMemRetainAllocationHandle) X(cuMemRelease) \
    X(cuMemExportToShareableHandle) X(cuMemImportFromShareableHandle) X(cuMemAddressReserve) \
    X(cuMemAddressFree) X(cuMemMap) X(cuMemUnmap) X(cuMemSetAccess) X(cuMemGetAccess) \
    X(cuMemGetAllocationPropertiesFromHandle) X(cuPointerGetAttribute) X(cuMemGetAddressRange) \
    X(cuGraphAddEventRecordNode) X(cuGraphAddEventWaitNode) X(cuStreamCreateWithPriority) \
    X(cuMemGetHandleForAddressRange) X(cuFuncSetAttribute) X(cuDriverGetVersion) X(cuStreamBatchMemOp)

static struct {
    FUNCTIONS(LIBRARY_FIELD)
    /* Named with their versions, because CUDA 13's header picks ones that drivers before 12.3 lack. */
    PFN_cuStreamGetCaptureInfo_v11030 cuStreamGetCaptureInfo_v2;
    PFN_cuStreamUpdateCaptureDependencies_v11030 update_dependencies;
    PFN_cuGraphAddDependencies_v10000 add_dependencies;
    PFN_cuGraphRemoveDependencies_v10000 remove_dependencies;
} api;

static const struct library_symbol symbols[] = {
    FUNCTIONS(LIBRARY_ROW) LIBRARY_ROW(cuStreamGetCaptureInfo_v2)
    {"cuStreamUpdateCaptureDependencies", (void *)&api.update_dependencies},
    {"cuGraphAddDependencies", (void *)&api.add_dependencies},
    {"cuGraphRemoveDependencies", (void *)&api.remove_dependencies},
    {0},
};
/* clang-format on */

static bool settle(const char *call, CUresult code)
{
    const char *name = NULL, *text = NULL;
    if (code == CUDA_SUCCESS)
        return true;
    api.cuGetErrorName(code, &name);
    api.cuGetErrorString(code, &text);
    return cause_set(ncclUnhandledCudaError, "%s: %s (%s, %d)", call, text ? text : "unknown error",
                     name ? name : "no name", (int)code);
}

#define CALL(name, ...) settle(#name, api.name(__VA_ARGS__))

static bool cuda_open(int *device_count)
{
    return library_bind(&library_cuda, symbols) && CALL(cuInit, 0) && CALL(cuDeviceGetCount, device_count);
}

static int attribute(int ordinal, CUdevice_attribute which)
{
    int value = 0;
    return api.cuDeviceGetAttribute(&value, which, ordinal) == CUDA_SUCCESS ? value : 0;
}

/* Drivers before 12.3 do not say whether MPS is on, and then it may be. */
static void describe_scheduling(struct device *device)
{
    enum { ATTRIBUTE_MPS_ENABLED = 133, USUAL_CONNECTIONS = 8 };
    const char *connections = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    int has_mps = 1;

    api.cuDeviceGetAttribute(&has_mps, (CUdevice_attribute)ATTRIBUTE_MPS_ENABLED, device->ordinal);
    device->takes_turns = !has_mps;
    device->has_stream_ops = attribute(device->ordinal, CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS);
    device->streams_share = connections && strtol(connections, NULL, 10) < USUAL_CONNECTIONS;
}

static bool describe(struct device *device)
{
    int ordinal = device->ordinal;
    CUuuid uuid;
    if (!CALL(cuDeviceGetUuid_v2, &uuid, ordinal) ||
        !CALL(cuDeviceGetPCIBusId, device->bus_id, sizeof device->bus_id, ordinal))
        return false;
    memcpy(device->uuid, uuid.bytes, sizeof device->uuid);
    snprintf(device->arch, sizeof device->arch, "sm_%d%d",
             attribute(ordinal, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
             attribute(ordinal, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
    device->multiprocessors = attribute(ordinal, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    device->warp_size = attribute(ordinal, CU_DEVICE_ATTRIBUTE_WARP_SIZE);
    device->shared_bytes = attribute(ordinal, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    device->wall_clock_khz = 1000000;
    device->orders_rdma = attribute(ordinal, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) >= 9;
    /* From Hopper on, only a GPU with a C2C link shares the CPU's page tables. */
    device->has_c2c = device->orders_rdma &&
                      attribute(ordinal, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES);
    device->vmm = attribute(ordinal, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) &&
                  attribute(ordinal, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
    describe_scheduling(device);
    return true;
}

static bool current(int *ordinal)
{
    CUcontext context = NULL;
    *ordinal = 0;
    return CALL(cuCtxGetCurrent, &context) && (!context || CALL(cuCtxGetDevice, ordinal));
}

/* The context is never released, so threads that race here get the same one and leak nothing. */
static bool primary_context(int ordinal, CUcontext *context)
{
    static _Atomic(CUcontext) contexts[GPU_MAX_DEVICES];
    if ((*context = atomic_load(&contexts[ordinal])))
        return true;
    if (!CALL(cuDevicePrimaryCtxRetain, context, ordinal))
        return false;
    atomic_store(&contexts[ordinal], *context);
    return true;
}

static bool enter(int ordinal, struct device_scope *scope)
{
    CUcontext wanted, previous = NULL;
    if (!primary_context(ordinal, &wanted) || !CALL(cuCtxGetCurrent, &previous))
        return false;
    if (previous == wanted)
        return true;
    scope->previous = previous;
    scope->switched = CALL(cuCtxSetCurrent, wanted);
    return scope->switched;
}

static bool restore(void *previous)
{
    return CALL(cuCtxSetCurrent, previous);
}

static bool capture_mode_swap(int *mode)
{
    CUstreamCaptureMode swapped = (CUstreamCaptureMode)*mode;
    if (!CALL(cuThreadExchangeStreamCaptureMode, &swapped))
        return false;
    *mode = (int)swapped;
    return true;
}

static bool peer_query(int ordinal, int peer, int *reachable)
{
    return CALL(cuDeviceCanAccessPeer, reachable, ordinal, peer);
}

static bool peer_enable(int peer)
{
    CUcontext context;
    if (!primary_context(peer, &context))
        return false;
    CUresult code = api.cuCtxEnablePeerAccess(context, 0);
    return code == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED || settle("cuCtxEnablePeerAccess", code);
}

static bool module_load(const void *image, void **module)
{
    return CALL(cuModuleLoadData, (CUmodule *)module, image);
}

/*
 * Code for GPUs before Hopper cannot wait for its predecessor, and drivers before 12.3 cannot capture it.
 *
 * A fence waits for the earlier writes of all kernels in its memory sync domain. In the remote one, which
 * came with Hopper and 12.0, ours do not wait for a neighbouring matmul's writes, nor its fences for ours.
 */
static bool kernel_ask_launch(struct gpu_kernel *kernel)
{
    int code, driver;
    if (!CALL(cuFuncGetAttribute, &code, CU_FUNC_ATTRIBUTE_PTX_VERSION, kernel->function) ||
        !CALL(cuDriverGetVersion, &driver))
        return false;
    kernel->can_start_early = code >= 90 && driver >= 12030;
    kernel->remote_domain = code >= 90 && driver >= 12000 && setting_int(SETTING_NCCL_MEM_SYNC_DOMAIN);
    return true;
}

/* Under lazy loading, it is cuModuleGetFunction() that loads a kernel. */
static bool kernel_find(void *module, const char *name, struct gpu_kernel *kernel)
{
    return CALL(cuModuleGetFunction, (CUfunction *)&kernel->function, module, name) &&
           CALL(cuFuncGetAttribute, &kernel->max_threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                kernel->function) &&
           CALL(cuFuncGetAttribute, &kernel->registers, CU_FUNC_ATTRIBUTE_NUM_REGS, kernel->function) &&
           CALL(cuFuncGetAttribute, &kernel->shared_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
                kernel->function) &&
           CALL(cuFuncGetAttribute, &kernel->local_bytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES,
                kernel->function) &&
           kernel_ask_launch(kernel);
}

static bool kernel_configure(const struct gpu_kernel *kernel, int carveout)
{
    return (!kernel->dynamic_bytes ||
            CALL(cuFuncSetAttribute, kernel->function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                 (int)kernel->dynamic_bytes)) &&
           (!carveout || CALL(cuFuncSetAttribute, kernel->function,
                              CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, carveout));
}

static bool launch(const struct gpu_kernel *kernel, unsigned blocks, unsigned threads, void **parameters,
                   void *stream, void *event)
{
    CUlaunchAttribute attributes[2];
    CUlaunchConfig config = {blocks, 1, 1, threads, 1, 1, kernel->dynamic_bytes, stream, attributes, 0};

    if (kernel->starts_early)
        attributes[config.numAttrs++] =
            (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                .value.programmaticStreamSerializationAllowed = 1};
#if CUDA_VERSION >= 12000
    if (kernel->remote_domain)
        attributes[config.numAttrs++] =
            (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN,
                                .value.memSyncDomain = CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE};
#endif
    return CALL(cuLaunchKernelEx, &config, kernel->function, parameters, NULL) &&
           (!event || CALL(cuEventRecord, event, stream));
}

static bool stream_new(bool urgent, void **stream)
{
    return CALL(cuStreamCreateWithPriority, (CUstream *)stream, CU_STREAM_NON_BLOCKING,
                urgent ? GPU_PRIORITY_URGENT : 0);
}

static bool stream_free(void *stream)
{
    return CALL(cuStreamDestroy, stream);
}

static bool stream_wait(void *stream)
{
    return CALL(cuStreamSynchronize, stream);
}

static bool fill(void *to, unsigned char byte, size_t size, void *stream)
{
    return CALL(cuMemsetD8Async, (CUdeviceptr)to, byte, size, stream);
}

static bool copy(void *to, const void *from, size_t size, void *stream)
{
    return CALL(cuMemcpyAsync, (CUdeviceptr)to, (CUdeviceptr)from, size, stream);
}

static bool stream_ops(const struct stream_ops *list, void *stream)
{
    CUstreamBatchMemOpParams ops[STREAM_MAX_OPS];

    memset(ops, 0, list->count * sizeof *ops);
    for (size_t index = 0; index < list->count; index++) {
        const struct stream_op *op = &list->ops[index];
        if (op->kind == STREAM_WAIT)
            ops[index].waitValue = (struct CUstreamMemOpWaitValueParams_st){
                CU_STREAM_MEM_OP_WAIT_VALUE_64, (CUdeviceptr)op->word, .value64 = op->value,
                .flags = CU_STREAM_WAIT_VALUE_EQ};
        else
            ops[index].writeValue = (struct CUstreamMemOpWriteValueParams_st){
                CU_STREAM_MEM_OP_WRITE_VALUE_64, (CUdeviceptr)op->word, .value64 = op->value};
    }
    return CALL(cuStreamBatchMemOp, stream, (unsigned)list->count, ops, 0);
}

static bool event_new(void **event)
{
    return CALL(cuEventCreate, (CUevent *)event, CU_EVENT_DISABLE_TIMING);
}

static bool event_free(void *event)
{
    return CALL(cuEventDestroy, event);
}

static bool event_pending(void *event)
{
    return api.cuEventQuery(event) == CUDA_ERROR_NOT_READY;
}

static bool event_record(void *event, void *stream)
{
    return CALL(cuEventRecord, event, stream);
}

static bool event_wait(void *event, void *stream)
{
    return CALL(cuStreamWaitEvent, stream, event, CU_EVENT_WAIT_DEFAULT);
}

static bool stream_follow(void *stream, void *leader, void *event)
{
    return event_record(event, leader) && event_wait(event, stream);
}

static bool capture_tail(void *stream, void **node)
{
    CUstreamCaptureStatus status;
    const CUgraphNode *nodes = NULL;
    size_t count = 0;
    if (!CALL(cuStreamGetCaptureInfo_v2, stream, &status, NULL, NULL, &nodes, &count))
        return false;
    *node = count ? nodes[0] : NULL;
    return true;
}

static bool capture_follow(void *stream, void *node)
{
    return settle(
        "cuStreamUpdateCaptureDependencies",
        api.update_dependencies(stream, (CUgraphNode *)&node, 1, CU_STREAM_ADD_CAPTURE_DEPENDENCIES));
}

static bool graph_add_event(void *graph, void *event, bool records, void **node)
{
    return records ? CALL(cuGraphAddEventRecordNode, (CUgraphNode *)node, graph, NULL, 0, event)
                   : CALL(cuGraphAddEventWaitNode, (CUgraphNode *)node, graph, NULL, 0, event);
}

static bool graph_link(void *graph, void *from, void *to, bool linked)
{
    CUgraphNode ends[] = {from, to};
    return linked ? settle("cuGraphAddDependencies", api.add_dependencies(graph, ends, ends + 1, 1))
                  : settle("cuGraphRemoveDependencies", api.remove_dependencies(graph, ends, ends + 1, 1));
}

static bool capture_wait(struct gpu_graph_order *order, void *stream)
{
    void *wait, *tail;

    if (!order->last) {
        if (!graph_add_event(order->graph, order->event, false, &wait) ||
            !graph_add_event(order->graph, order->event, true, &order->record) ||
            !graph_link(order->graph, wait, order->record, true))
            return false;
        order->last = wait;
    }
    return capture_tail(stream, &tail) && (tail == order->last || capture_follow(stream, order->last));
}

/* The record stays off the stream's own chain, where each such node would delay the next kernel. */
static bool capture_record(struct gpu_graph_order *order, void *stream)
{
    void *kernel, *previous = order->last;

    if (!capture_tail(stream, &kernel) || !graph_link(order->graph, kernel, order->record, true))
        return false;
    order->last = kernel;
    return graph_link(order->graph, previous, order->record, false);
}

static bool capture_query(void *stream, struct gpu_capture *capture, bool *invalidated)
{
    CUstreamCaptureStatus status;
    if (!CALL(cuStreamGetCaptureInfo_v2, stream, &status, &capture->id, (CUgraph *)&capture->graph, NULL,
              NULL))
        return false;
    capture->active = status == CU_STREAM_CAPTURE_STATUS_ACTIVE;
    *invalidated = status == CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    return true;
}

static bool object_new(void (*destroy)(void *context), void *context, void **object)
{
    return CALL(cuUserObjectCreate, (CUuserObject *)object, context, destroy, 1,
                CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
}

static bool object_attach(void *object, void *graph)
{
    return CALL(cuGraphRetainUserObject, graph, object, 1, 0);
}

static bool object_release(void *object)
{
    return CALL(cuUserObjectRelease, object, 1);
}

/* All device memory is coherent for accesses at system scope. */
static bool legacy_alloc(size_t size, bool coherent, void **memory)
{
    CUdeviceptr address = 0;
    (void)coherent;
    bool done = CALL(cuMemAlloc, &address, size);
    *memory = (void *)address;
    return done;
}

static bool legacy_export(void *base, unsigned char handle[GPU_IPC_HANDLE_BYTES])
{
    return CALL(cuIpcGetMemHandle, (CUipcMemHandle *)handle, (CUdeviceptr)base);
}

static bool legacy_open(const unsigned char handle[GPU_IPC_HANDLE_BYTES], void **memory)
{
    CUdeviceptr address = 0;
    bool done = CALL(cuIpcOpenMemHandle, &address, *(const CUipcMemHandle *)handle,
                     CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    *memory = (void *)address;
    return done;
}

static bool host_pin(void *pages, size_t size)
{
    return CALL(cuMemHostRegister, pages, size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
}

static bool host_address(void *pages, void **device_address)
{
    CUdeviceptr address = 0;
    bool done = CALL(cuMemHostGetDevicePointer, &address, pages, 0);
    *device_address = (void *)address;
    return done;
}

static bool legacy_free(void *memory)
{
    return CALL(cuMemFree, (CUdeviceptr)memory);
}

static bool legacy_close(void *memory)
{
    return CALL(cuIpcCloseMemHandle, (CUdeviceptr)memory);
}

static bool host_unpin(void *pages)
{
    return CALL(cuMemHostUnregister, pages);
}

static CUmemAllocationProp vmm_properties(int ordinal)
{
    return (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal},
        .allocFlags.gpuDirectRDMACapable =
            attribute(ordinal, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0,
    };
}

static bool vmm_granularity(int ordinal, size_t *bytes)
{
    CUmemAllocationProp properties = vmm_properties(ordinal);
    return CALL(cuMemGetAllocationGranularity, bytes, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
}

static bool vmm_create(int ordinal, size_t size, bool coherent, gpu_handle *handle)
{
    CUmemAllocationProp properties = vmm_properties(ordinal);
    (void)coherent;
    return CALL(cuMemCreate, handle, size, &properties, 0);
}

static bool vmm_retain(void *address, gpu_handle *handle)
{
    return CALL(cuMemRetainAllocationHandle, handle, address);
}

static bool vmm_release(gpu_handle handle)
{
    return CALL(cuMemRelease, handle);
}

static bool vmm_export(gpu_handle handle, int *fd)
{
    return CALL(cuMemExportToShareableHandle, fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
}

static bool vmm_import(int fd, gpu_handle *handle)
{
    return CALL(cuMemImportFromShareableHandle, handle, (void *)(intptr_t)fd,
                CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
}

static bool dmabuf_export(void *pages, size_t size, bool over_pcie, int *fd, uint64_t *offset)
{
    enum { MAPPING_TYPE_PCIE = 1 }; /* which headers before CUDA 12.8 lack */
    *offset = 0;
    return CALL(cuMemGetHandleForAddressRange, fd, (CUdeviceptr)pages, size,
                CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, over_pcie ? MAPPING_TYPE_PCIE : 0);
}

static bool vmm_reserve(size_t size, void **base)
{
    CUdeviceptr address = 0;
    bool done = CALL(cuMemAddressReserve, &address, size, 0, 0, 0);
    *base = (void *)address;
    return done;
}

static bool vmm_unreserve(void *base, size_t size)
{
    return CALL(cuMemAddressFree, (CUdeviceptr)base, size);
}

static bool vmm_map(void *address, size_t size, gpu_handle handle)
{
    return CALL(cuMemMap, (CUdeviceptr)address, size, 0, handle, 0);
}

static bool vmm_unmap(void *address, size_t size)
{
    return CALL(cuMemUnmap, (CUdeviceptr)address, size);
}

static bool vmm_grant(void *address, size_t size, int ordinal)
{
    CUmemAccessDesc access = {.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal},
                              .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return CALL(cuMemSetAccess, (CUdeviceptr)address, size, &access, 1);
}

static bool vmm_granted(void *address, int ordinal)
{
    CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal};
    unsigned long long flags = 0;
    return api.cuMemGetAccess(&flags, &location, (CUdeviceptr)address) == CUDA_SUCCESS &&
           flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
}

/* The driver writes as many bytes as the attribute has. */
static bool pointer_attribute(const void *address, CUpointer_attribute which, uint64_t *value)
{
    *value = 0;
    return CALL(cuPointerGetAttribute, value, which, (CUdeviceptr)address);
}

static bool buffer_id(const void *address, uint64_t *id)
{
    return pointer_attribute(address, CU_POINTER_ATTRIBUTE_BUFFER_ID, id);
}

/* cuMemGetAddressRange() gives no base for a segment that is located in host memory. */
static bool inspect_vmm(void *address, gpu_handle handle, struct gpu_memory *memory)
{
    CUmemAllocationProp properties = {0};
    uint64_t base, size;
    if (!CALL(cuMemGetAllocationPropertiesFromHandle, &properties, handle) ||
        !pointer_attribute(address, CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, &base) ||
        !pointer_attribute(address, CU_POINTER_ATTRIBUTE_MAPPING_SIZE, &size))
        return false;
    *memory = (struct gpu_memory){
        .type = GPU_MEMORY_VMM,
        .base = (void *)base,
        .size = size,
        .ordinal = properties.location.type == CU_MEM_LOCATION_TYPE_DEVICE ? properties.location.id : -1,
        .exportable = properties.requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
    };
    return true;
}

static bool inspect_other(void *address, struct gpu_memory *memory)
{
    uint64_t type, managed, capable, ordinal;
    CUdeviceptr base = 0;
    if (!pointer_attribute(address, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, &type) ||
        !pointer_attribute(address, CU_POINTER_ATTRIBUTE_IS_MANAGED, &managed))
        return false;
    if (managed || type == CU_MEMORYTYPE_HOST) {
        memory->type = managed ? GPU_MEMORY_MANAGED : GPU_MEMORY_PINNED;
        return true;
    }
    if (!pointer_attribute(address, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, &capable) ||
        !pointer_attribute(address, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, &ordinal) ||
        (capable && !CALL(cuMemGetAddressRange, &base, &memory->size, (CUdeviceptr)address)))
        return false;
    memory->type = capable ? GPU_MEMORY_LEGACY : GPU_MEMORY_OTHER;
    memory->base = (void *)base;
    memory->ordinal = (int)ordinal;
    return true;
}

static bool inspect(void *address, struct gpu_memory *memory)
{
    gpu_handle handle;
    if (api.cuMemRetainAllocationHandle(&handle, address) != CUDA_SUCCESS)
        return inspect_other(address, memory);
    bool done = inspect_vmm(address, handle, memory);
    api.cuMemRelease(handle);
    return done;
}

const struct gpu_calls cuda_calls = {
    .name = "cuda",
    .vmm_by_default = true,
    .open = cuda_open,
    .stream_follow = stream_follow,
    .stream_ops = stream_ops,
    .capture_query = capture_query,
    .capture_wait = capture_wait,
    .capture_record = capture_record,
    GPU_CALLS_BY_NAME,
};
