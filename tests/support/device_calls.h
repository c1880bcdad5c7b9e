/* The table of runtime calls beneath device.h, in the shape and with the constants that CUDA and HIP share.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum {
    DEVICE_NOT_READY = 600,
    DEVICE_STREAM_NON_BLOCKING = 1,
    DEVICE_CAPTURE_THREAD_LOCAL = 1,
    DEVICE_ALLOCATION_PINNED = 1,
    DEVICE_HANDLE_DESCRIPTOR = 1,
    DEVICE_LOCATION_DEVICE = 1,
    DEVICE_LOCATION_HOST = 2,
    DEVICE_LOCATION_HOST_NUMA = 3,
    DEVICE_ACCESS_READ_WRITE = 3,
};

struct device_location {
    int type;
    int id;
};

struct device_allocation {
    int type;
    int handle_types;
    struct device_location location;
    void *windows_metadata;
    unsigned char flags[8];
};

struct device_access {
    struct device_location location;
    int flags;
};

/* Each call returns 0 or a code that error_name() knows. */
struct device_calls {
    int host_location;
    const char *(*error_name)(int code);
    int (*take_last_error)(void);

    int (*init)(unsigned flags);
    int (*count)(int *count);
    int (*set)(int index);
    int (*get)(int *index);
    int (*clear)(void);
    int (*name)(char *name, int capacity, int index);
    int (*memory_info)(size_t *available, size_t *total);
    int (*synchronize)(void);

    int (*alloc)(void **memory, size_t size);
    int (*release)(void *memory);
    int (*pinned_alloc)(void **memory, size_t size, unsigned flags);
    int (*pinned_release)(void *memory);
    int (*copy)(void *to, const void *from, size_t size, void *stream);
    int (*fill)(void *to, unsigned char byte, size_t size, void *stream);

    int (*stream_create)(void **stream, unsigned flags);
    int (*stream_destroy)(void *stream);
    int (*stream_synchronize)(void *stream);
    int (*stream_query)(void *stream);
    int (*stream_wait_event)(void *stream, void *event, unsigned flags);

    int (*capture_begin)(void *stream, int mode);
    int (*capture_end)(void *stream, void **graph);
    int (*graph_instantiate)(void **instance, void *graph, unsigned long long flags);
    int (*graph_launch)(void *instance, void *stream);
    int (*graph_destroy)(void *graph);
    int (*instance_destroy)(void *instance);

    int (*event_create)(void **event, unsigned flags);
    int (*event_destroy)(void *event);
    int (*event_record)(void *event, void *stream);
    int (*event_synchronize)(void *event);
    int (*event_elapsed)(float *milliseconds, void *start, void *end);

    int (*granularity)(size_t *bytes, const struct device_allocation *allocation, int option);
    int (*address_reserve)(void **base, size_t size, size_t alignment, void *hint, unsigned long long flags);
    int (*address_free)(void *base, size_t size);
    int (*segment_create)(unsigned long long *handle, size_t size, const struct device_allocation *allocation,
                          unsigned long long flags);
    int (*segment_release)(unsigned long long handle);
    int (*map)(void *address, size_t size, size_t offset, unsigned long long handle,
               unsigned long long flags);
    int (*unmap)(void *address, size_t size);
    int (*set_access)(void *address, size_t size, const struct device_access *access, size_t count);
};

/* Records the text for device_error(), and returns false. */
__attribute__((format(printf, 1, 2))) bool device_fail(const char *format, ...);

bool device_load_cuda(struct device_calls *calls);
bool device_load_hip(struct device_calls *calls);
bool device_load_host(struct device_calls *calls);
