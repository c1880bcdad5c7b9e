/* The GPU engine's state. `run` is the interpreter kernel, and `quick` the fast path for simple launches. */
#pragma once

#include "kernels/gpu/network.h"
#include "kernels/gpu/quick.h"
#include "kernels/gpu/quick_route.h"
#include "libclient/exec/engine.h"
#include "libclient/exec/gpu_order.h"
#include "libclient/exec/gpu_share.h"
#include "libclient/memory/deferred_free.h"

struct engine {
    struct device *device;
    struct status_page *status;
    const struct plan *plans;
    char *const *arenas;
    struct gpu_kernel run, quick, preload;
    struct quick_launch quick_launch;
    struct launch launch; /* its context is set once, and the rest for each launch */
    void *memory;         /* one device allocation, for everything in the launch context but host pages */
    size_t memory_bytes;

    /* Only if the communicator spans nodes: then `run` and `quick` are the network's kernels. */
    struct net_queue *queue;
    struct network_launch network_launch;
    struct quick_route quick_route;
    struct topology topology; /* with the host's tables */

    struct gpu_order order;
    struct gpu_share share;
    struct deferred_free_watch watch;
    void *join;            /* an event, for edges between the streams of one launch */
    void *side_streams[2]; /* eager and captured, made on first use */

    /* The current launch. */
    bool on_side_stream;
    void *stream;
    struct gpu_capture capture;

    /* Once it is closed. */
    void (*released)(void *context);
    void *released_context;
    struct engine *next_closed;
};

/* Fills in `quick_launch` from `launch` and its works. Returns false if the fast path cannot run them. */
bool gpu_quick_prepare(struct engine *engine, const struct work *works);

/* The same for `quick_route`, in a communicator that spans nodes. */
bool gpu_quick_route_prepare(struct engine *engine, const struct work *works);

/* Replaces the GPU's copy of the links in one row of the region table. Any thread may call it. */
ncclResult_t gpu_engine_copy_peer_offsets(struct engine *engine, uint32_t row, const uint64_t *links);

/* The `run` of engine_gpu. */
ncclResult_t gpu_engine_run(struct batch *batches, size_t count);

typedef ncclResult_t stage_function(const struct batch *batch);

/* Launches the caller's own kernels with the same stream ordering. `launch` must put them on the engine's
 * `stream` and, unless its `capture` is active, make them record `order.event`. */
ncclResult_t gpu_engine_run_with(struct batch *batches, size_t count, stage_function *launch);
