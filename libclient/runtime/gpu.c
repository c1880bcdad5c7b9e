/* Kernels, streams, events and graph capture, written once above the table of calls. */
#include "libclient/runtime/gpu.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ipc/hash.h"
#include "ipc/log.h"
#include "ipc/settings.h"
#include "ipc/table.h"
#include "kernels/gpu/images.h"
#include "libclient/runtime/calls.h"
#include "libclient/runtime/error.h"

/* Loading a module may wait for running kernels, so it has a lock that copies do not need. */
static pthread_mutex_t module_lock = PTHREAD_MUTEX_INITIALIZER, stream_lock = PTHREAD_MUTEX_INITIALIZER;
static void *modules[GPU_MAX_DEVICES], *streams[GPU_MAX_DEVICES];
static struct labelled_modules labelled_modules[GPU_MAX_DEVICES];

/* In bytes, under `module_lock`. */
static struct peak {
    int stack;
    long long shared;
} peaks[GPU_MAX_DEVICES];

static ncclResult_t outcome(bool succeeded, const char *action)
{
    return succeeded ? ncclSuccess : cause_report("%s", action);
}

static ncclResult_t leave_with(const struct device_scope *scope, bool succeeded, const char *action)
{
    ncclResult_t result = outcome(succeeded, action);
    device_leave(scope);
    return result;
}

static const struct gpu_image *image_find(const struct device *device)
{
    for (const struct gpu_image *image = gpu_images; image->backend; image++)
        if (strcmp(image->backend, device->backend) == 0 &&
            (!image->arch[0] || strcmp(image->arch, device->arch) == 0))
            return image;
    cause_set(ncclSystemError, "this library was built with no kernels for %s", device->arch);
    return NULL;
}

/* Checks a kernel's shared memory against the limit that the runtime reports, if it reports one. */
static bool kernel_admit(const struct device *device, const struct gpu_kernel *kernel)
{
    struct peak *peak = &peaks[device->ordinal];
    long long shared = (long long)kernel->shared_bytes + kernel->dynamic_bytes;

    if (device->shared_bytes > 0 && shared > device->shared_bytes)
        return cause_set(
            ncclSystemError,
            "it needs %lld bytes of shared memory, %d static and %u dynamic, and the device has %d", shared,
            kernel->shared_bytes, kernel->dynamic_bytes, device->shared_bytes);
    if (peak->stack < kernel->local_bytes)
        peak->stack = kernel->local_bytes;
    if (peak->shared < shared)
        peak->shared = shared;
    return gpu_calls->kernel_configure(kernel, (int)setting_int(SETTING_NCCL_L1_SHARED_MEMORY_CARVEOUT));
}

/* Remembers what it finds, since that takes many calls. */
static bool labelled_find(const struct device *device, const char *name, struct gpu_kernel *kernel)
{
    static struct table known;
    uint64_t key =
        hash_bytes(hash_word(kernel->dynamic_bytes, (uint64_t)device->ordinal), name, strlen(name));
    struct gpu_kernel *kept = table_find(&known, key);

    if (kept) {
        *kernel = *kept;
        return true;
    }
    for (enum kernel_label label = 0; label < KERNEL_LABELS; label++) {
        char labelled[128];
        snprintf(labelled, sizeof labelled, "%s", name);
        kernel_label_write(labelled, strlen(labelled), label);
        if (!gpu_calls->kernel_find(labelled_modules[device->ordinal].modules[label], labelled, kernel) ||
            !kernel_admit(device, kernel))
            return false;
        kernel->labelled[label] = kernel->function;
    }
    if ((kept = malloc(sizeof *kept)) && table_add(&known, key, kept))
        *kept = *kernel;
    else
        free(kept);
    return true;
}

static bool kernel_load(const struct device *device, const char *name, struct gpu_kernel *kernel)
{
    void **module = &modules[device->ordinal];
    bool is_labelled = strstr(name, ANY_COLLECTIVE) && setting_int(SETTING_FERRY_KERNEL_NAMES);
    const struct gpu_image *image;

    if (is_labelled) {
        if (!(image = image_find(device)) ||
            !labelled_modules_load(image, &labelled_modules[device->ordinal]))
            return false;
        if (!labelled_modules[device->ordinal].are_missing)
            return labelled_find(device, name, kernel);
    }
    if (!*module && (!(image = image_find(device)) || !gpu_calls->module_load(image->data, module)))
        return false;
    return gpu_calls->kernel_find(*module, name, kernel) && kernel_admit(device, kernel);
}

ncclResult_t gpu_kernel_find(struct device *device, const char *name, unsigned dynamic_bytes,
                             struct gpu_kernel *kernel)
{
    struct device_scope scope;
    struct gpu_kernel found = {.dynamic_bytes = dynamic_bytes};
    TRY(device_enter_relaxed(device, &scope));
    pthread_mutex_lock(&module_lock);
    bool ready = kernel_load(device, name, &found);
    pthread_mutex_unlock(&module_lock);
    device_leave(&scope);
    if (!ready)
        return cause_report("load the kernel %s on device %d (%s)", name, device->ordinal, device->arch);
    *kernel = found;
    return ncclSuccess;
}

void gpu_kernels_log(const struct device *device)
{
    pthread_mutex_lock(&module_lock);
    struct peak peak = peaks[device->ordinal];
    pthread_mutex_unlock(&module_lock);
    log_info(
        LOG_INIT,
        "device %d: kernels use at most %d bytes of stack a thread, and %lld of %d bytes of shared memory",
        device->ordinal, peak.stack, peak.shared, device->shared_bytes);
}

ncclResult_t gpu_launch(const struct gpu_kernel *kernel, unsigned blocks, unsigned threads,
                        const void *parameter, void *stream, void *event)
{
    void *parameters[] = {(void *)parameter};
    if (gpu_calls->launch(kernel, blocks, threads, parameters, stream, event))
        return ncclSuccess;
    return cause_report("launch %u blocks of %u threads on stream %p", blocks, threads, stream);
}

ncclResult_t gpu_stream_ops(const struct gpu_kernel *kernel, const struct stream_ops *list, void *stream,
                            void *event)
{
    if (kernel)
        return gpu_launch(kernel, 1, 1, list, stream, event);
    return outcome(gpu_calls->stream_ops(list, stream) && (!event || gpu_calls->event_record(event, stream)),
                   "enqueue writes and waits");
}

ncclResult_t gpu_stream_copy(void *to, const void *from, size_t size, void *stream)
{
    if (gpu_calls->copy(to, from, size, stream))
        return ncclSuccess;
    return cause_report("enqueue a copy of %zu bytes from %p to %p", size, from, to);
}

static bool own_stream(const struct device *device, void **stream)
{
    void **slot = &streams[device->ordinal];
    pthread_mutex_lock(&stream_lock);
    bool ready = *slot || gpu_calls->stream_new(true, slot);
    *stream = *slot;
    pthread_mutex_unlock(&stream_lock);
    return ready;
}

ncclResult_t gpu_fill(struct device *device, void *to, unsigned char byte, size_t size)
{
    struct device_scope scope;
    void *stream;
    TRY(device_enter_relaxed(device, &scope));
    bool done = own_stream(device, &stream) && gpu_calls->fill(to, byte, size, stream) &&
                gpu_calls->stream_wait(stream);
    return leave_with(&scope, done, "fill device memory");
}

ncclResult_t gpu_copy(struct device *device, void *to, const void *from, size_t size)
{
    struct device_scope scope;
    void *stream;
    TRY(device_enter_relaxed(device, &scope));
    bool done = own_stream(device, &stream) && gpu_calls->copy(to, from, size, stream) &&
                gpu_calls->stream_wait(stream);
    return leave_with(&scope, done, "copy memory");
}

ncclResult_t gpu_fault(struct device *device, const struct gpu_kernel *kernel)
{
    struct stream_ops list = {1, {{.kind = STREAM_FAULT}}};
    struct device_scope scope;
    void *stream;
    TRY(device_enter_relaxed(device, &scope));
    bool done =
        own_stream(device, &stream) && gpu_calls->launch(kernel, 1, 1, (void *[]){&list}, stream, NULL);
    return leave_with(&scope, done, "fault the device");
}

static void handle_free(const struct device *device, bool (*destroy)(void *handle), void *handle)
{
    struct device_scope scope;
    if (!handle || !device_visit(device, &scope))
        return;
    destroy(handle);
    device_leave(&scope);
}

ncclResult_t gpu_stream_new(struct device *device, void **stream)
{
    struct device_scope scope;
    TRY(device_enter_relaxed(device, &scope));
    return leave_with(&scope, gpu_calls->stream_new(false, stream), "make a stream");
}

void gpu_stream_free(struct device *device, void *stream)
{
    handle_free(device, gpu_calls->stream_free, stream);
}

ncclResult_t gpu_event_new(struct device *device, void **event)
{
    struct device_scope scope;
    TRY(device_enter_relaxed(device, &scope));
    return leave_with(&scope, gpu_calls->event_new(event), "make an event");
}

void gpu_event_free(struct device *device, void *event)
{
    handle_free(device, gpu_calls->event_free, event);
}

bool gpu_event_done(struct device *device, void *event)
{
    struct device_scope scope;
    if (!device_visit(device, &scope))
        return true;
    bool pending = gpu_calls->event_pending(event);
    device_leave(&scope);
    return !pending;
}

ncclResult_t gpu_event_record(void *event, void *stream)
{
    return outcome(gpu_calls->event_record(event, stream), "record an event");
}

ncclResult_t gpu_stream_follow(void *stream, void *leader, void *event)
{
    return outcome(gpu_calls->stream_follow(stream, leader, event), "make a stream wait for another");
}

ncclResult_t gpu_event_wait(void *event, void *stream)
{
    return outcome(gpu_calls->event_wait(event, stream), "make a stream wait for an event");
}

ncclResult_t gpu_graph_order_init(struct gpu_graph_order *order, struct device *device, void *graph,
                                  void *event)
{
    *order = (struct gpu_graph_order){.graph = graph, .event = event};
    return gpu_calls->empty_kernel ? gpu_kernel_find(device, gpu_calls->empty_kernel, 0, &order->empty)
                                   : ncclSuccess;
}

ncclResult_t gpu_capture_wait(struct gpu_graph_order *order, void *stream)
{
    return outcome(gpu_calls->capture_wait(order, stream), "order a captured kernel");
}

ncclResult_t gpu_capture_record(struct gpu_graph_order *order, void *stream)
{
    return outcome(gpu_calls->capture_record(order, stream), "record an event after a captured kernel");
}

ncclResult_t gpu_capture_query(void *stream, struct gpu_capture *capture)
{
    struct gpu_capture found = {0};
    bool invalidated = false;
    if (!gpu_calls->capture_query(stream, &found, &invalidated))
        return cause_report("ask whether stream %p is capturing", stream);
    if (invalidated)
        return error_set(ncclInvalidUsage, "an earlier error has invalidated the capture of stream %p",
                         stream);
    *capture = found.active ? found : (struct gpu_capture){0};
    return ncclSuccess;
}

struct graph_watch {
    void (*on_destroy)(void *context); /* NULL unless the graph took the object */
    void *context;
};

static void graph_watch_end(void *context)
{
    struct graph_watch *watch = context;
    if (watch->on_destroy)
        watch->on_destroy(watch->context);
    free(watch);
}

ncclResult_t gpu_graph_watch(void *graph, void (*on_destroy)(void *context), void *context)
{
    void *object;
    struct graph_watch *watch = calloc(1, sizeof *watch);
    if (!watch)
        return error_from_errno("cannot watch a graph");
    if (!gpu_calls->object_new(graph_watch_end, watch, &object)) {
        free(watch);
        return cause_report("watch a graph");
    }
    ncclResult_t result = outcome(gpu_calls->object_attach(object, graph), "watch a graph");
    if (result == ncclSuccess)
        *watch = (struct graph_watch){on_destroy, context};
    gpu_calls->object_release(object);
    return result;
}
