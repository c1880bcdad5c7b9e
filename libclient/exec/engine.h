/*
 * An *engine* runs one rank's planned operations: in kernels on a GPU, or on the calling thread for `host`.
 * It uses the kernels' words: a *work* is an operation, an *arena* is a rank's scratch
 * memory, and a *port* is a kernel's network context.
 */
#pragma once

#include "libclient/algo/planner.h"
#include "nccl.h"

struct channel_counters;
struct engine;
struct device;
struct norm;
struct port;
struct net_queue;
struct rank_flags;

/* All of it, and all that it points to, outlives the engine. */
struct engine_setup {
    struct device *device;
    struct planner *planner; /* only `run` changes it */
    char *const *arenas;     /* by rank, zeroed, as this rank's executor addresses them */
    /* The engine keeps `enqueued` and `completed` up to date: each work of a batch counts as one. */
    struct status_page *status;
    uint64_t *regions; /* the region table */
    /* The same two as the executor addresses them: pinned, on a GPU. */
    void *device_status, *device_regions;
    /* The flag page, for the host and for the GPU. NULL on `host`, and across nodes. */
    struct rank_flags *flags, *device_flags;

    /*
     * NULL on one node. The engine copies the port, in which it supplies the status page, the counters and
     * the transfers, and on a GPU its own copy of the topology's tables.
     */
    const struct port *port;
    struct net_queue *queue; /* which the port's page belongs to; only `run` uses it */
};

/* The operations of one call or group on one communicator. */
struct batch {
    struct engine *engine;
    struct work *works; /* planned and sorted into queues, with `queue_end` set; an engine may change them */
    uint32_t work_count;
    void *const *streams; /* the distinct streams of the calls, one at least */
    uint32_t stream_count;
    void *own_calls;   /* for gpu_engine_run_with(), in place of works */
    struct norm *norm; /* if its only work is an AllReduceRmsNorm */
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
    /* May load kernels, but waits for no peer. */
    ncclResult_t (*open)(const struct engine_setup *setup, struct engine **engine);

    /*
     * Runs batches of distinct engines concurrently. The caller holds their launch locks. On a GPU it returns
     * when all are enqueued. On `host` it returns when all have ended; a failed batch leaves its error word
     * in the status page, for the caller to report.
     */
    ncclResult_t (*run)(struct batch *batches, size_t count);

    /* Whether no launch is in flight, not counting graphs. Any thread may call it. */
    bool (*idle)(struct engine *engine);

    /* As its executor addresses them. */
    const struct channel_counters *(*counters)(const struct engine *engine);

    /* For ferryCommOutstandingSends(), under the launch lock. A GPU has no such function. */
    size_t (*outstanding_sends)(const struct engine *engine);

    /* Makes waiting operations check the error word, which another thread has just set. */
    void (*wake)(struct engine *engine);

    /* Makes kernels that have yet to start fail with that error word at once. `host` has no such function. */
    ncclResult_t (*cancel)(struct engine *engine);

    /* Faults a stream that has waited too long for its failure to be read. Kernels do that themselves, and
     * `host` has no such function. */
    void (*fault_if_due)(struct engine *engine);

    /* Does not block. Calls `released`, now or later and on any thread, once no kernel or graph can access
     * the memory in the engine_setup. */
    void (*close)(struct engine *engine, void (*released)(void *context), void *context);

    /* What it has allocated on its GPU. `host` has no such function. */
    size_t (*device_bytes)(const struct engine *engine);
};

extern const struct engine_table engine_host, engine_gpu;
