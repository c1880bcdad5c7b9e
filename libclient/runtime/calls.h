/*
 * The table of GPU runtime calls, which hip.c and cuda.c implement. Only runtime/ and memory/ use it.
 *
 * A call that returns false has saved its cause (cause.h). From `peer_enable` on, the device must be current.
 */
#pragma once

#include "libclient/runtime/cause.h"
#include "libclient/runtime/gpu.h"

enum {
    GPU_IPC_HANDLE_BYTES = 64,
    GPU_CAPTURE_RELAXED = 2,
    GPU_PRIORITY_URGENT = -100, /* a runtime uses the closest that it supports */
};

/* Of a physical allocation. */
typedef unsigned long long gpu_handle;

enum gpu_memory_type {
    GPU_MEMORY_VMM,
    GPU_MEMORY_LEGACY, /* as from hipMalloc() */
    GPU_MEMORY_PINNED,
    GPU_MEMORY_MANAGED,
    GPU_MEMORY_OTHER, /* device memory with no handle, as from a stream-ordered pool */
};

/* The memory at an address. Fields other than `type` are set only for legacy and usable VMM memory. */
struct gpu_memory {
    enum gpu_memory_type type;
    void *base;
    size_t size;
    int ordinal;     /* -1 if it is located in host memory */
    bool exportable; /* whether VMM memory was made to be exported as a descriptor */
};

struct gpu_calls {
    const char *name;
    bool unmap_waits;         /* whether vmm_unmap, too, waits for every running kernel */
    bool vmm_by_default;      /* whether VMM is used if NCCL_CUMEM_ENABLE is not set */
    bool module_keeps_image;  /* whether a module goes on referring to what it was loaded from */
    const char *empty_kernel; /* the name of a kernel that capture_record needs, or NULL */

    /* Loads and starts the runtime. */
    bool (*open)(int *device_count);
    /* Fills in the properties of the device whose ordinal is set, without making a context. */
    bool (*describe)(struct device *device);
    bool (*current)(int *ordinal);
    /* Sets the scope's `switched` and `previous`. */
    bool (*enter)(int ordinal, struct device_scope *scope);
    bool (*restore)(void *previous);
    bool (*capture_mode_swap)(int *mode);
    bool (*peer_query)(int ordinal, int peer, int *reachable);

    /* Succeeds if it is enabled already. */
    bool (*peer_enable)(int peer);

    bool (*module_load)(const void *image, void **module);
    bool (*kernel_find)(void *module, const char *name, struct gpu_kernel *kernel);
    /* Enables dynamic shared memory. `carveout` is the percentage of L1 to prefer as shared memory, or 0. */
    bool (*kernel_configure)(const struct gpu_kernel *kernel, int carveout);
    bool (*launch)(const struct gpu_kernel *kernel, unsigned blocks, unsigned threads, void **parameters,
                   void *stream, void *event);

    /* An `urgent` stream has the highest priority, and so shares no hardware queue with ordinary ones. */
    bool (*stream_new)(bool urgent, void **stream);
    bool (*stream_free)(void *stream);
    bool (*stream_wait)(void *stream);
    bool (*fill)(void *to, unsigned char byte, size_t size, void *stream);
    bool (*copy)(void *to, const void *from, size_t size, void *stream);
    /* Only for a device that `has_stream_ops`. */
    bool (*stream_ops)(const struct stream_ops *list, void *stream);

    bool (*event_new)(void **event);
    bool (*event_free)(void *event);
    /* Cannot fail. */
    bool (*event_pending)(void *event);
    bool (*event_record)(void *event, void *stream);
    bool (*event_wait)(void *event, void *stream);
    bool (*stream_follow)(void *stream, void *leader, void *event);

    bool (*capture_query)(void *stream, struct gpu_capture *capture, bool *invalidated);
    bool (*capture_wait)(struct gpu_graph_order *order, void *stream);
    bool (*capture_record)(struct gpu_graph_order *order, void *stream);
    /* A user object starts with one reference, and the graph takes its own. */
    bool (*object_new)(void (*destroy)(void *context), void *context, void **object);
    bool (*object_attach)(void *object, void *graph);
    bool (*object_release)(void *object);

    /* In `coherent` memory, a running kernel sees other GPUs' writes. */
    bool (*legacy_alloc)(size_t size, bool coherent, void **memory);
    bool (*legacy_export)(void *base, unsigned char handle[GPU_IPC_HANDLE_BYTES]);
    bool (*legacy_open)(const unsigned char handle[GPU_IPC_HANDLE_BYTES], void **memory);
    bool (*host_pin)(void *pages, size_t size);
    bool (*host_address)(void *pages, void **device_address);

    /* These three wait for every running kernel, so only deferred frees call them. */
    bool (*legacy_free)(void *memory);
    bool (*legacy_close)(void *memory);
    bool (*host_unpin)(void *pages);

    bool (*vmm_granularity)(int ordinal, size_t *bytes);
    bool (*vmm_create)(int ordinal, size_t size, bool coherent, gpu_handle *handle);
    bool (*vmm_retain)(void *address, gpu_handle *handle);
    bool (*vmm_release)(gpu_handle handle);
    bool (*vmm_export)(gpu_handle handle, int *fd);
    bool (*vmm_import)(int fd, gpu_handle *handle);
    bool (*vmm_reserve)(size_t size, void **base);
    bool (*vmm_unreserve)(void *base, size_t size);
    bool (*vmm_map)(void *address, size_t size, gpu_handle handle);
    bool (*vmm_unmap)(void *address, size_t size);
    bool (*vmm_grant)(void *address, size_t size, int ordinal);
    /* Cannot fail. */
    bool (*vmm_granted)(void *address, int ordinal);

    /* Exports whole pages of device memory, which start at *offset in the dma-buf. */
    bool (*dmabuf_export)(void *pages, size_t size, bool over_pcie, int *fd, uint64_t *offset);

    /* An id is never used for another allocation of the process. */
    bool (*buffer_id)(const void *address, uint64_t *id);
    /* For an address that has a buffer id. */
    bool (*inspect)(void *address, struct gpu_memory *memory);
};

/* A back end names most functions after these fields, so that a missing one fails the build. */
#define GPU_CALLS_BY_NAME                                                                                    \
    .describe = describe, .current = current, .enter = enter, .restore = restore,                            \
    .capture_mode_swap = capture_mode_swap, .peer_query = peer_query, .peer_enable = peer_enable,            \
    .module_load = module_load, .kernel_find = kernel_find, .kernel_configure = kernel_configure,            \
    .launch = launch, .stream_new = stream_new, .stream_free = stream_free, .stream_wait = stream_wait,      \
    .fill = fill, .copy = copy, .event_new = event_new, .event_free = event_free,                            \
    .event_pending = event_pending, .event_record = event_record, .event_wait = event_wait,                  \
                                                                                                             \
    .object_new = object_new, .object_attach = object_attach, .object_release = object_release,              \
    .legacy_alloc = legacy_alloc, .legacy_export = legacy_export, .legacy_open = legacy_open,                \
    .host_pin = host_pin, .host_address = host_address, .legacy_free = legacy_free,                          \
    .legacy_close = legacy_close, .host_unpin = host_unpin, .vmm_granularity = vmm_granularity,              \
    .vmm_create = vmm_create, .vmm_retain = vmm_retain, .vmm_release = vmm_release,                          \
    .vmm_export = vmm_export, .vmm_import = vmm_import, .vmm_reserve = vmm_reserve,                          \
    .vmm_unreserve = vmm_unreserve, .vmm_map = vmm_map, .vmm_unmap = vmm_unmap, .vmm_grant = vmm_grant,      \
    .vmm_granted = vmm_granted, .dmabuf_export = dmabuf_export, .buffer_id = buffer_id, .inspect = inspect

extern const struct gpu_calls hip_calls, cuda_calls;

/* The chosen binding, after runtime_open(). NULL on `host`. */
extern const struct gpu_calls *gpu_calls;

/* As device_enter_relaxed(), but only saves a failure's cause (cause.h). */
bool device_visit(const struct device *device, struct device_scope *scope);

/* The process's device with that ordinal or UUID, or NULL. */
struct device *device_by_ordinal(int ordinal);
struct device *device_by_uuid(const unsigned char uuid[DEVICE_UUID_BYTES]);
