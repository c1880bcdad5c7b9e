/* An engine runs one rank's works: on the calling thread for `host`, in kernels on a GPU. */
#pragma once

#include "libclient/algo/planner.h"
#include "nccl.h"

struct engine;
struct device;
struct port;
struct net_queue;

/* All of it, and all that it points to, outlives the engine. */
struct engine_setup {
    struct device *device;
    const struct planner *planner;
    uint32_t rank;       /* within the node */
    char *const *arenas; /* by rank, zeroed, as this rank's executor addresses them */
    /* The engine keeps `enqueued` and `completed` up to date: each work of a batch counts as one. */
    struct status_page *status;
    uint64_t *regions; /* the region table */
    /* The same two as the executor addresses them: pinned, on a GPU. */
    void *device_status, *device_regions;

    /*
     * NULL on one node. The engine copies the port, in which it supplies the status page, the counters and
     * the transfers, and on a GPU its own copy of the topology's tables.
     */
    const struct port *port;
    struct net_queue *queue; /* which the port's page belongs to; only `run` uses it */
};

/* What one call, or one group, asks of one communicator. */
struct batch {
    struct engine *engine;
    struct work *works; /* planned and sorted into queues, with `queue_end` set; an engine may change them */
    uint32_t work_count;
    void *const *streams; /* the distinct streams of the calls, one at least */
    uint32_t stream_count;
    void *own_calls; /* for gpu_engine_run_with(), in place of works */
};

/* `streams` is the batch's own array, with room for one more. */
static inline void batch_add_stream(struct batch *batch, void **streams, void *stream)
{
    for (uint32_t index = 0; index < batch->stream_count; index++)
        if (streams[index] == stream)
            return;
    streams[batch->stream_count++] = stream;
}

struct engine_table {
    /* Collective only in that it may load code: it waits for no peer. */
    ncclResult_t (*open)(const struct engine_setup *setup, struct engine **engine);

    /*
     * Runs batches of distinct engines side by side; the caller lets one thread at a time use an engine. On
     * `host` it returns when all have ended, and a batch that failed leaves the error word in its status
     * page: that is for the caller to report. On a GPU it returns when all are enqueued.
     */
    ncclResult_t (*run)(struct batch *batches, size_t count);

    /* Whether nothing that was run is still in flight, graphs aside. Any thread may ask. */
    bool (*idle)(struct engine *engine);

    /* Makes waits look at the status page, whose error word another thread has just set. */
    void (*wake)(struct engine *engine);

    /* Makes kernels that have yet to start fail with that error word at once. `host` has no such function. */
    ncclResult_t (*cancel)(struct engine *engine);

    /*
     * Waits for nothing. Calls `released`, now or later and on any thread, once no kernel and no graph can
     * touch what the setup names.
     */
    void (*close)(struct engine *engine, void (*released)(void *context), void *context);

    /* What it has allocated on its GPU. `host` has no such function. */
    size_t (*device_bytes)(const struct engine *engine);
};

extern const struct engine_table engine_host, engine_gpu;
