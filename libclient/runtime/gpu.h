/*
 * Kernels, streams, events and graph capture, the same for HIP and CUDA. Not for `host`.
 *
 * A call that takes a device enters it by itself, in relaxed capture mode. The others are for the launch
 * path: their caller has entered the device. Streams, events and graphs are the runtime's own handles.
 */
#pragma once

#include "kernels/gpu/stream_ops.h"
#include "libclient/runtime/kernel_names.h"
#include "libclient/runtime/runtime.h"

struct gpu_kernel {
    void *function;
    void *labelled[KERNEL_LABELS]; /* the same under each collective's name, if its own has ANY_COLLECTIVE */
    int max_threads;
    int registers;
    int shared_bytes;       /* static */
    unsigned dynamic_bytes; /* of shared memory, for every launch */
    int local_bytes;        /* stack or scratch, per thread */
    bool can_start_early;   /* while the kernel before it in the stream is ending */
    bool starts_early;      /* the caller may set this, if the kernel calls predecessor_await() */
    bool remote_domain;     /* it is launched in CUDA's memory sync domain for communication */
};

/*
 * Finds an `extern "C"` kernel in the device's row of gpu_images, which stays loaded for good. The kernel is
 * loaded on return, so its first launch does not wait for others to end. The first lookup of a name may.
 *
 * Gives ncclSystemError if its static shared memory and `dynamic_bytes` together are more than the device
 * has.
 */
ncclResult_t gpu_kernel_find(struct device *device, const char *name, unsigned dynamic_bytes,
                             struct gpu_kernel *kernel);

/* The kernel as profilers should see it when it runs that operation. */
static inline struct gpu_kernel gpu_kernel_for(const struct gpu_kernel *kernel, enum operation_kind kind)
{
    struct gpu_kernel labelled = *kernel;
    void *function = kernel->labelled[kernel_label_of(kind)];

    labelled.function = function ? function : kernel->function;
    return labelled;
}

/* Logs the largest use of stack and of shared memory among the kernels found so far. */
void gpu_kernels_log(const struct device *device);

/*
 * The kernel has one parameter, which is copied from `parameter` before this returns. `event` is recorded
 * after it, and is NULL in a capture. Only an event that is recorded in this way may be queried or waited for
 * once the application has had its stream back.
 */
ncclResult_t gpu_launch(const struct gpu_kernel *kernel, unsigned blocks, unsigned threads,
                        const void *parameter, void *stream, void *event);

/* Enqueues the list, in `kernel` unless that is NULL. `event` is as for gpu_launch(). */
ncclResult_t gpu_stream_ops(const struct gpu_kernel *kernel, const struct stream_ops *list, void *stream,
                            void *event);
ncclResult_t gpu_stream_copy(void *to, const void *from, size_t size, void *stream);

/* Makes all of the process's work on the device fail. `kernel` is the one for stream operations. */
ncclResult_t gpu_fault(struct device *device, const struct gpu_kernel *kernel);

/* These two have finished when they return. They use a stream of their own, which waits for no other. */
ncclResult_t gpu_fill(struct device *device, void *to, unsigned char byte, size_t size);
/* Either side may be device or host memory. */
ncclResult_t gpu_copy(struct device *device, void *to, const void *from, size_t size);

/* The stream does not wait for the legacy one. Freeing takes NULL and waits for nothing, as for events. */
ncclResult_t gpu_stream_new(struct device *device, void **stream);
void gpu_stream_free(struct device *device, void *stream);

/* The event has timing disabled. */
ncclResult_t gpu_event_new(struct device *device, void **event);
void gpu_event_free(struct device *device, void *event);

/* False only while work before its latest record is in flight: after a fault, nothing is. */
bool gpu_event_done(struct device *device, void *event);

/* On a capturing stream these two only make edges within the capture. */
ncclResult_t gpu_event_record(void *event, void *stream);
ncclResult_t gpu_event_wait(void *event, void *stream);

/* Makes `stream` wait for the work enqueued on `leader`, also in a capture. Overwrites `event`. */
ncclResult_t gpu_stream_follow(void *stream, void *leader, void *event);

struct gpu_capture {
    bool active; /* if not, the rest is zero */
    uint64_t id; /* never repeated in the process */
    void *graph;
};

/* A capture that has been invalidated gives ncclInvalidUsage. */
ncclResult_t gpu_capture_query(void *stream, struct gpu_capture *capture);

/* Makes each replay of a graph wait for an event before some launches, and record it after the last. */
struct gpu_graph_order {
    void *graph, *event;
    /* The rest is private to hip.c or cuda.c. */
    struct gpu_kernel empty;
    void *last; /* the node that the next launch must follow */
    void *launch, *record;
};

ncclResult_t gpu_graph_order_init(struct gpu_graph_order *order, struct device *device, void *graph,
                                  void *event);

/* These two go around each of those launches, which then also run in the order of their capture. */
ncclResult_t gpu_capture_wait(struct gpu_graph_order *order, void *stream);
ncclResult_t gpu_capture_record(struct gpu_graph_order *order, void *stream);

/*
 * Calls `on_destroy` once the graph and all its instances are destroyed and their launches have ended. It
 * runs on a thread of the runtime, and must not block or call the runtime; pass such work to service_wake().
 * It is never called if this function fails.
 */
ncclResult_t gpu_graph_watch(void *graph, void (*on_destroy)(void *context), void *context);
