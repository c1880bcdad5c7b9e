/* What an application does with its GPU, for the tests and the benchmark: CUDA, HIP or plain memory.
 *
 * This shares no code with the library's runtime layer and needs no toolkit to build. Nothing touches a GPU
 * runtime before device_open(), so a process may fork its ranks until then. Calls that return bool give
 * true on success; after false, device_error() says what failed. Calls act on the thread's current device. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum device_backend { DEVICE_HOST, DEVICE_CUDA, DEVICE_HIP };

/* Loads the back end that FERRY_BACKEND names; `auto` is a GPU runtime that has a device, else host.
 * Any thread may call it, any number of times. It makes no device current. */
bool device_open(void);

/* The back end that device_open() would choose, without initialising a GPU in this process: a child is forked
 * to find out where FERRY_BACKEND leaves it open. Host if the choice fails. */
enum device_backend device_probe(void);

enum device_backend device_backend(void);
const char *device_backend_name(enum device_backend backend);

/* This thread's last failure. */
const char *device_error(void);

/* Host counts as one device, and accepts any index. */
int device_count(void);
bool device_set(int index);
/* The current device, or -1 for none. HIP always has one, and host reports what was last set. */
int device_get(void);
/* Leaves this thread as if it had never chosen a device. */
bool device_clear(void);
bool device_name(char *name, size_t capacity);
/* Free memory of the whole device, whoever uses the rest. On host, the system's available memory. */
bool device_free_memory(size_t *bytes);
/* Takes the error that the application's next hipGetLastError() would see: 0 for none, and always 0 where the
 * runtime keeps none. */
int device_take_last_error(void);

/* Memory as from cudaMalloc, hipMalloc or malloc, aligned to 256 bytes. Size 0 gives NULL. */
bool device_alloc(size_t size, void **memory);
/* Takes NULL. On a GPU this waits for every kernel of the process. */
void device_free(void *memory);

/* Host memory that the device copies to and from at full speed. Freeing takes NULL, and waits as above. */
bool device_pinned_alloc(size_t size, void **memory);
void device_pinned_free(void *memory);

/* These have finished when they return. They wait for no stream from device_stream_create(). */
bool device_upload(void *to, const void *from_host, size_t size);
bool device_download(void *to_host, const void *from, size_t size);
bool device_memset(void *to, int byte, size_t size);

/* A stream is the runtime's own handle, fit to pass to the library; it does not wait for the NULL stream.
 * On host it is NULL, and work on it is done at once. */
bool device_stream_create(void **stream);
void device_stream_free(void *stream);
bool device_stream_synchronize(void *stream);
bool device_stream_query(void *stream, bool *idle);
/* Waits for all streams. */
bool device_synchronize(void);

/* Either side may be device or host memory. */
bool device_copy_async(void *to, const void *from, size_t size, void *stream);
bool device_memset_async(void *to, int byte, size_t size, void *stream);

/* Graphs exist only on GPUs: on host these fail. Capture is thread-local, so ranks may be threads. */
struct device_graph;
bool device_capture_begin(void *stream);
/* Ends the capture and instantiates the graph. */
bool device_capture_end(void *stream, struct device_graph **graph);
bool device_graph_launch(struct device_graph *graph, void *stream);
/* Destroys the graph and its instance. Takes NULL. */
void device_graph_free(struct device_graph *graph);

bool device_event_create(void **event);
void device_event_free(void *event);
bool device_event_record(void *event, void *stream);
bool device_stream_wait_event(void *stream, void *event);
/* Waits for `end`. */
bool device_event_elapsed(void *start, void *end, double *seconds);

/* One range of addresses over several physical segments, each of which can be exported as a descriptor: VMM
 * allocations on a GPU, and on host sealable memfds that stay open. */
enum { DEVICE_RANGE_MAX_SEGMENTS = 64 };

struct device_segment {
    size_t size;  /* a multiple of device_segment_granularity() */
    bool on_host; /* located in host memory; makes no difference on the host back end */
};

struct device_range {
    void *base;
    size_t size;
    int count; /* segments mapped */
    size_t sizes[DEVICE_RANGE_MAX_SEGMENTS];
    unsigned long long handles[DEVICE_RANGE_MAX_SEGMENTS];
};

bool device_segment_granularity(size_t *bytes);
/* The range is readable and writable from the current device. */
bool device_range_create(const struct device_segment *segments, int count, struct device_range *range);
/* Gives one segment new pages at the same address, located on the current device. */
bool device_range_replace(struct device_range *range, int index);
/* Takes a zeroed range, and leaves one. */
void device_range_free(struct device_range *range);
