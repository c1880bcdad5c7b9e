/* Chooses a back end, and gives device.h over its table of calls. */
#include "tests/support/device.h"

#include "tests/support/device_calls.h"

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/wait.h>
#include <unistd.h>

struct device_graph {
    void *graph;
    void *instance;
};

static const struct {
    const char *name;
    bool (*load)(struct device_calls *calls);
} backends[] = {
    [DEVICE_HOST] = {"host", device_load_host},
    [DEVICE_CUDA] = {"cuda", device_load_cuda},
    [DEVICE_HIP] = {"hip", device_load_hip},
};

static pthread_mutex_t open_lock = PTHREAD_MUTEX_INITIALIZER;
static struct device_calls calls;
static enum device_backend chosen;
static int devices; /* 0 until a back end is open */
static _Thread_local char last_error[256];

#define CALL(name, ...) succeeded(#name, calls.name(__VA_ARGS__))

bool device_fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof(last_error), format, arguments);
    va_end(arguments);
    return false;
}

const char *device_error(void)
{
    return last_error;
}

static bool succeeded(const char *call, int code)
{
    return !code || device_fail("%s %s: %s (%d)", backends[chosen].name, call, calls.error_name(code), code);
}

static bool backend_open(enum device_backend backend)
{
    int count = 0;
    chosen = backend;
    if (!backends[backend].load(&calls) || !CALL(init, 0) || !CALL(count, &count))
        return false;
    devices = count;
    return count > 0 || device_fail("%s has no device", backends[backend].name);
}

static int backend_find(const char *name)
{
    for (int i = 0; name && i <= DEVICE_HIP; i++)
        if (!strcasecmp(name, backends[i].name))
            return i;
    return -1;
}

static bool backend_choose(void)
{
    const char *name = getenv("FERRY_BACKEND");
    if (!name || !*name || !strcasecmp(name, "auto"))
        return backend_open(DEVICE_HIP) || backend_open(DEVICE_CUDA) || backend_open(DEVICE_HOST);
    int backend = backend_find(name);
    if (backend < 0)
        return device_fail("FERRY_BACKEND is \"%s\"; use auto, hip, cuda or host", name);
    return backend_open((enum device_backend)backend);
}

bool device_open(void)
{
    pthread_mutex_lock(&open_lock);
    bool open = devices > 0 || backend_choose();
    pthread_mutex_unlock(&open_lock);
    return open;
}

enum device_backend device_probe(void)
{
    if (devices > 0)
        return chosen;
    int named = backend_find(getenv("FERRY_BACKEND"));
    if (named >= 0)
        return (enum device_backend)named;
    pid_t child = fork();
    if (child == 0)
        _exit(device_open() ? (int)chosen : DEVICE_HOST);
    int status = 0;
    while (child > 0 && waitpid(child, &status, 0) < 0 && errno == EINTR)
        ;
    return WIFEXITED(status) && WEXITSTATUS(status) <= DEVICE_HIP ? WEXITSTATUS(status) : DEVICE_HOST;
}

enum device_backend device_backend(void)
{
    return chosen;
}

const char *device_backend_name(enum device_backend backend)
{
    return backends[backend].name;
}

int device_count(void)
{
    return devices;
}

bool device_set(int index)
{
    return CALL(set, index);
}

int device_get(void)
{
    int index = -1;
    return calls.get(&index) ? -1 : index;
}

bool device_clear(void)
{
    return succeeded("clear", calls.clear());
}

bool device_name(char *name, size_t capacity)
{
    return CALL(name, name, (int)capacity, device_get());
}

bool device_free_memory(size_t *bytes)
{
    size_t total = 0;
    return CALL(memory_info, bytes, &total);
}

int device_take_last_error(void)
{
    return calls.take_last_error ? calls.take_last_error() : 0;
}

bool device_alloc(size_t size, void **memory)
{
    *memory = NULL;
    return !size || CALL(alloc, memory, size);
}

void device_free(void *memory)
{
    if (memory)
        calls.release(memory);
}

bool device_pinned_alloc(size_t size, void **memory)
{
    return CALL(pinned_alloc, memory, size, 0);
}

void device_pinned_free(void *memory)
{
    if (memory)
        calls.pinned_release(memory);
}

bool device_copy_async(void *to, const void *from, size_t size, void *stream)
{
    return !size || CALL(copy, to, from, size, stream);
}

bool device_memset_async(void *to, int byte, size_t size, void *stream)
{
    return !size || CALL(fill, to, (unsigned char)byte, size, stream);
}

bool device_upload(void *to, const void *from_host, size_t size)
{
    return device_copy_async(to, from_host, size, NULL) && device_stream_synchronize(NULL);
}

bool device_download(void *to_host, const void *from, size_t size)
{
    return device_copy_async(to_host, from, size, NULL) && device_stream_synchronize(NULL);
}

bool device_memset(void *to, int byte, size_t size)
{
    return device_memset_async(to, byte, size, NULL) && device_stream_synchronize(NULL);
}

bool device_stream_create(void **stream)
{
    return CALL(stream_create, stream, DEVICE_STREAM_NON_BLOCKING);
}

void device_stream_free(void *stream)
{
    if (stream)
        calls.stream_destroy(stream);
}

bool device_stream_synchronize(void *stream)
{
    return CALL(stream_synchronize, stream);
}

bool device_stream_query(void *stream, bool *idle)
{
    int code = calls.stream_query(stream);
    *idle = code == 0;
    return code == DEVICE_NOT_READY || succeeded("stream_query", code);
}

bool device_synchronize(void)
{
    return succeeded("synchronize", calls.synchronize());
}

bool device_capture_begin(void *stream)
{
    return CALL(capture_begin, stream, DEVICE_CAPTURE_THREAD_LOCAL);
}

bool device_capture_end(void *stream, struct device_graph **graph)
{
    struct device_graph *made = calloc(1, sizeof(*made));
    if (!made)
        return device_fail("out of memory");
    if (!CALL(capture_end, stream, &made->graph) ||
        !CALL(graph_instantiate, &made->instance, made->graph, 0)) {
        device_graph_free(made);
        return false;
    }
    *graph = made;
    return true;
}

bool device_graph_launch(struct device_graph *graph, void *stream)
{
    return CALL(graph_launch, graph->instance, stream);
}

void device_graph_free(struct device_graph *graph)
{
    if (graph && graph->instance)
        calls.instance_destroy(graph->instance);
    if (graph && graph->graph)
        calls.graph_destroy(graph->graph);
    free(graph);
}

bool device_event_create(void **event)
{
    return CALL(event_create, event, 0);
}

void device_event_free(void *event)
{
    if (event)
        calls.event_destroy(event);
}

bool device_event_record(void *event, void *stream)
{
    return CALL(event_record, event, stream);
}

bool device_stream_wait_event(void *stream, void *event)
{
    return CALL(stream_wait_event, stream, event, 0);
}

bool device_event_elapsed(void *start, void *end, double *seconds)
{
    float milliseconds = 0;
    if (!CALL(event_synchronize, end) || !CALL(event_elapsed, &milliseconds, start, end))
        return false;
    *seconds = milliseconds / 1e3;
    return true;
}

static struct device_allocation allocation_describe(bool on_host)
{
    return (struct device_allocation){
        .type = DEVICE_ALLOCATION_PINNED,
        .handle_types = DEVICE_HANDLE_DESCRIPTOR,
        .location = {on_host ? calls.host_location : DEVICE_LOCATION_DEVICE, on_host ? 0 : device_get()},
    };
}

bool device_segment_granularity(size_t *bytes)
{
    struct device_allocation allocation = allocation_describe(false);
    return CALL(granularity, bytes, &allocation, 0);
}

static bool range_append(struct device_range *range, const struct device_segment *segment, char *address)
{
    struct device_allocation allocation = allocation_describe(segment->on_host);
    struct device_access access = {{DEVICE_LOCATION_DEVICE, device_get()}, DEVICE_ACCESS_READ_WRITE};
    unsigned long long handle = 0;
    if (!CALL(segment_create, &handle, segment->size, &allocation, 0))
        return false;
    if (!CALL(map, address, segment->size, 0, handle, 0)) {
        calls.segment_release(handle);
        return false;
    }
    range->handles[range->count] = handle;
    range->sizes[range->count++] = segment->size;
    return CALL(set_access, address, segment->size, &access, 1);
}

bool device_range_create(const struct device_segment *segments, int count, struct device_range *range)
{
    if (count < 1 || count > DEVICE_RANGE_MAX_SEGMENTS)
        return device_fail("a range has 1 to %d segments, not %d", DEVICE_RANGE_MAX_SEGMENTS, count);
    struct device_range made = {0};
    for (int i = 0; i < count; i++)
        made.size += segments[i].size;
    if (!CALL(address_reserve, &made.base, made.size, 0, NULL, 0))
        return false;
    char *address = made.base;
    for (int i = 0; i < count; address += segments[i++].size) {
        if (!range_append(&made, &segments[i], address)) {
            device_range_free(&made);
            return false;
        }
    }
    *range = made;
    return true;
}

bool device_range_replace(struct device_range *range, int index)
{
    struct device_range fresh = {0};
    char *address = range->base;
    for (int i = 0; i < index; i++)
        address += range->sizes[i];
    if (!CALL(unmap, address, range->sizes[index]) || !CALL(segment_release, range->handles[index]) ||
        !range_append(&fresh, &(struct device_segment){.size = range->sizes[index]}, address))
        return false;
    range->handles[index] = fresh.handles[0];
    return true;
}

void device_range_free(struct device_range *range)
{
    char *address = range->base;
    for (int i = 0; i < range->count; address += range->sizes[i++]) {
        calls.unmap(address, range->sizes[i]);
        calls.segment_release(range->handles[i]);
    }
    if (range->base)
        calls.address_free(range->base, range->size);
    *range = (struct device_range){0};
}
