/* Binds the table of calls to HIP's runtime, version 6.2 or newer. */
#include "libclient/runtime/hip.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

_Static_assert(sizeof(hipIpcMemHandle_t) == GPU_IPC_HANDLE_BYTES, "the size of a legacy handle");
_Static_assert((int)hipStreamCaptureModeRelaxed == GPU_CAPTURE_RELAXED, "the relaxed mode");

enum {
    /* Before 6.2, a graph's user objects end with it even if an instance of it lives on. */
    FIRST_VERSION = 6 * 10000000 + 2 * 100000,
    FIRST_VERSION_THAT_CLOSES = 7 * 10000000, /* see legacy_close() */
    /* Before 7.14, hipMemMap() can deadlock, and VMM memory may be cached whatever was asked for. */
    FIRST_VERSION_WITH_VMM = 7 * 10000000 + 14 * 100000,
    ALLOCATION_UNCACHED = 0x40000000, /* hipMemAllocationTypeUncached, which HIP 6's headers lack */
};

struct hip_api hip_api;

/* clang-format off */
#define ROW(name) {LIBRARY_TEXT(name), (void *)&hip_api.name},
static const struct library_symbol symbols[] = {HIP_FUNCTIONS(ROW) {0}};
/* clang-format on */

static int version;

/* Clears HIP's last error if it is ours. An application's error that we did not overwrite stays. */
static hipError_t forget(hipError_t code)
{
    if (code != hipSuccess && hip_api.hipPeekAtLastError() == code)
        (void)hip_api.hipGetLastError();
    return code;
}

bool hip_settle(const char *call, hipError_t code)
{
    return forget(code) == hipSuccess ||
           cause_set(ncclUnhandledCudaError, "%s: %s (%s, %d)", call, hip_api.hipGetErrorString(code),
                     hip_api.hipGetErrorName(code), (int)code);
}

static bool hip_open(int *device_count)
{
    return library_bind(&library_hip, symbols) && CALL(hipGetDeviceCount, device_count) && CALL(hipInit, 0) &&
           CALL(hipRuntimeGetVersion, &version) &&
           (version >= FIRST_VERSION ||
            cause_set(ncclSystemError, "the HIP runtime is version %d.%d, and Ferry needs 6.2 or newer",
                      version / 10000000, version / 100000 % 100));
}

static int attribute(int ordinal, hipDeviceAttribute_t which)
{
    int value = 0;
    return forget(hip_api.hipDeviceGetAttribute(&value, which, ordinal)) == hipSuccess ? value : 0;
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
    /* On gfx1200 and gfx1201, that version too ignores the request for uncached memory. */
    device->vmm = version >= FIRST_VERSION_WITH_VMM &&
                  strncmp(device->arch, "gfx120", strlen("gfx120")) != 0 &&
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
    hipError_t code = forget(hip_api.hipDeviceEnablePeerAccess(peer, 0));
    return code == hipErrorPeerAccessAlreadyEnabled || hip_settle("hipDeviceEnablePeerAccess", code);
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

/* Any launch may use all of LDS, which is separate from the caches. */
static bool kernel_configure(const struct gpu_kernel *kernel, int carveout)
{
    (void)kernel, (void)carveout;
    return true;
}

/*
 * An event from hipEventRecord() keeps referring to its stream. A later query reads that stream even if it
 * has been destroyed, and invalidates any capture that has begun on it. An event recorded by a launch has no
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
    return forget(hip_api.hipEventQuery(event)) == hipErrorNotReady;
}

static bool event_record(void *event, void *stream)
{
    return CALL(hipEventRecord, event, stream);
}

static bool event_wait(void *event, void *stream)
{
    return CALL(hipStreamWaitEvent, stream, event, 0);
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

/* Binds a function of the HSA runtime beneath HIP. */
static bool hsa_bind(const char *name, void *slot)
{
    static const struct gpu_library hsa = {.stem = "libhsa-runtime64", .files = {"libhsa-runtime64.so.1"}};
    return library_bind(&hsa, (const struct library_symbol[]){{name, slot}, {0}});
}

static bool hsa_settle(const char *call, int status)
{
    return status == 0 || cause_set(ncclUnhandledCudaError, "%s: status %#x", call, (unsigned)status);
}

/* HIP reports the kind of memory that was asked for. Only HSA knows which it gave. */
static bool coherence_query(void *memory, bool *coherent)
{
    enum { UNCACHED = 1, FINE_GRAINED = 2, EXTENDED_FINE_GRAINED = 8 };
    struct pointer_info { /* hsa_amd_pointer_info_t */
        uint32_t size, type;
        uint64_t unused[5];
        uint32_t flags;
    } info = {.size = sizeof info};
    int (*query)(const void *, struct pointer_info *, void *, void *, void *) = NULL;

    if (!hsa_bind("hsa_amd_pointer_info", (void *)&query) ||
        !hsa_settle("hsa_amd_pointer_info", query(memory, &info, NULL, NULL, NULL)))
        return false;
    *coherent = info.flags & (UNCACHED | FINE_GRAINED | EXTENDED_FINE_GRAINED);
    return true;
}

/*
 * Where a GPU lacks a kind of memory, HIP silently gives coarse-grained memory. Freeing that waits for the
 * device's kernels, but none is the library's: this happens before its first communicator there.
 */
static bool coherent_alloc(size_t size, void **memory)
{
    static const unsigned kinds[] = {hipDeviceMallocUncached, hipDeviceMallocFinegrained};
    static _Atomic size_t first_kinds[GPU_MAX_DEVICES];
    int ordinal;

    if (!current(&ordinal))
        return false;
    for (size_t kind = first_kinds[ordinal]; kind < sizeof kinds / sizeof *kinds;
         first_kinds[ordinal] = ++kind) {
        bool coherent = false;
        if (!CALL(hipExtMallocWithFlags, memory, size, kinds[kind]))
            return false;
        bool known = coherence_query(*memory, &coherent);
        if (!coherent)
            forget(hip_api.hipFree(*memory));
        if (coherent || !known)
            return known;
    }
    device_by_ordinal(ordinal)->incoherent = true;
    return cause_set(ncclSystemError, "HIP has neither uncached nor fine-grained memory on device %d",
                     ordinal);
}

/* Ordinary memory is coherent only between kernels. */
static bool legacy_alloc(size_t size, bool coherent, void **memory)
{
    return coherent ? coherent_alloc(size, memory)
                    : CALL(hipExtMallocWithFlags, memory, size, hipDeviceMallocDefault);
}

static bool legacy_export(void *base, unsigned char handle[GPU_IPC_HANDLE_BYTES])
{
    return CALL(hipIpcGetMemHandle, (hipIpcMemHandle_t *)handle, base);
}

/*
 * HIP refuses a handle whose owner has the caller's pid, as a process in another container may. The library
 * never opens its own handles, so it hides such a pid. It does not if ROCr, with
 * HSA_ENABLE_IPC_MODE_LEGACY=0, finds the owner by its pid too, since that would lead to this process.
 */
static bool legacy_open(const unsigned char handle[GPU_IPC_HANDLE_BYTES], void **memory)
{
    enum { ROCR_OWNER = 2, HIP_OWNER = 12 };
    union {
        hipIpcMemHandle_t handle;
        pid_t words[GPU_IPC_HANDLE_BYTES / sizeof(pid_t)];
    } copy;

    memcpy(&copy, handle, sizeof copy);
    if (copy.words[HIP_OWNER] == getpid() && copy.words[ROCR_OWNER] == getpid())
        return cause_set(ncclSystemError,
                         "its owner has this process's pid, in another PID namespace, and HIP "
                         "can open its memory only with HSA_ENABLE_IPC_MODE_LEGACY=1");
    if (copy.words[HIP_OWNER] == getpid())
        copy.words[HIP_OWNER] = 0;
    return CALL(hipIpcOpenMemHandle, memory, copy.handle, hipIpcMemLazyEnablePeerAccess);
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

/* HIP 6's own close unmaps the address before it forgets it. If another thread's allocation gets the address
 * in between, HIP takes it for the memory that it has just freed. hipFree() does both in the right order. */
static bool legacy_close(void *memory)
{
    return version < FIRST_VERSION_THAT_CLOSES ? legacy_free(memory) : CALL(hipIpcCloseMemHandle, memory);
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

/* This is the only call that tells VMM from other memory safely in every HIP version. It counts the address
 * just past a mapping as inside it, so query an odd address, which is never such an end. */
static bool is_vmm(void *address)
{
    hipMemLocation location = {.type = hipMemLocationTypeDevice};
    unsigned long long flags;
    return forget(hip_api.hipMemGetAccess(&flags, &location, (void *)((uintptr_t)address | 1))) == hipSuccess;
}

/* The descriptor that shares VMM memory is a dma-buf of the whole allocation. */
static bool vmm_dmabuf_export(void *pages, int *fd, uint64_t *offset)
{
    gpu_handle handle;
    void *base;
    size_t size;

    if (!CALL(hipMemGetAddressRange, &base, &size, pages) || !vmm_retain(pages, &handle))
        return false;
    bool exported = vmm_export(handle, fd);
    forget(hip_api.hipMemRelease((void *)handle));
    *offset = (uintptr_t)pages - (uintptr_t)base;
    return exported;
}

/* Older versions of HIP have no export of their own, and HSA's does not know VMM memory. */
static bool dmabuf_export(void *pages, size_t size, bool over_pcie, int *fd, uint64_t *offset)
{
    (void)over_pcie;
    static const char call[] = "hsa_amd_portable_export_dmabuf";
    int (*export)(const void *, size_t, int *, uint64_t *) = NULL;

    if (version >= FIRST_VERSION_WITH_VMM && is_vmm(pages))
        return vmm_dmabuf_export(pages, fd, offset);
    return hsa_bind(call, (void *)&export) && hsa_settle(call, export(pages, size, fd, offset));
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
    return forget(hip_api.hipMemGetAccess(&flags, &location, address)) == hipSuccess &&
           flags == hipMemAccessFlagsProtReadWrite;
}

/* Some versions write only the low 32 bits. */
static bool buffer_id(const void *address, uint64_t *id)
{
    *id = 0;
    return CALL(hipPointerGetAttribute, id, HIP_POINTER_ATTRIBUTE_BUFFER_ID, (void *)address);
}

/* Retaining a handle crashes some versions if the memory is not VMM, and in others takes no reference. */
static bool inspect_vmm(void *address, struct gpu_memory *memory)
{
    hipMemAllocationProp properties = {0};
    gpu_handle handle;

    memory->type = GPU_MEMORY_VMM;
    if (version < FIRST_VERSION_WITH_VMM)
        return true;
    if (!vmm_retain(address, &handle)) {
        memory->type = GPU_MEMORY_OTHER;
        return true;
    }
    bool done = CALL(hipMemGetAllocationPropertiesFromHandle, &properties, (void *)handle);
    forget(hip_api.hipMemRelease((void *)handle));
    memory->ordinal = properties.location.type == hipMemLocationTypeDevice ? properties.location.id : -1;
    memory->exportable = properties.requestedHandleType & hipMemHandleTypePosixFileDescriptor;
    return done && CALL(hipMemGetAddressRange, &memory->base, &memory->size, address);
}

static bool inspect(void *address, struct gpu_memory *memory)
{
    hipPointerAttribute_t attributes = {0};
    if (is_vmm(address))
        return inspect_vmm(address, memory);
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

const struct gpu_calls hip_calls = {
    .name = "hip",
    .unmap_waits = true,
    .module_keeps_image = true,
    .empty_kernel = "ncclKernel_ferry_empty",
    .open = hip_open,
    .stream_follow = hip_stream_follow,
    .capture_query = hip_capture_query,
    .capture_wait = hip_capture_wait,
    .capture_record = hip_capture_record,
    GPU_CALLS_BY_NAME,
};
