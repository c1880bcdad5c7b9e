/* The GPU engine's state. */
#pragma once

#include "kernels/gpu/network.h"
#include "libclient/exec/engine.h"
#include "libclient/exec/gpu_norm.h"
#include "libclient/exec/gpu_order.h"
#include "libclient/exec/gpu_park.h"
#include "libclient/exec/gpu_program.h"
#include "libclient/exec/gpu_share.h"
#include "libclient/exec/stream_watch.h"
#include "libclient/memory/deferred_free.h"

struct engine {
    struct device *device;
    struct status_page *status;
    struct planner *planner;
    struct net_queue *queue;        /* NULL on one node */
    struct gpu_kernel run, preload; /* across nodes, `run` is the network's kernel */
    struct gpu_kernel lone, small;  /* only on one node */
    struct gpu_norm norm;
    struct network_launch
        arguments; /* of which the kernels of one node take `launch`, whose context is set once */
    struct gpu_program program;
    void *memory; /* one device allocation, for everything in the launch context but host pages */
    size_t memory_bytes;

    /* Only on one node. */
    struct gpu_kernel stream_ops_kernel;
    const struct gpu_kernel *stream_ops; /* that one, unless the device needs none */
    struct stream_watch stream_watch;
    struct copy_executor *copier;
    struct gpu_parking parking;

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

/* Replaces the GPU's copy of the peers' words in one row of the region table. Any thread may call it. */
ncclResult_t gpu_engine_copy_peer_offsets(struct engine *engine, uint32_t row, const uint64_t *links);

/* The `run` of engine_gpu. */
ncclResult_t gpu_engine_run(struct batch *batches, size_t count);

/* Launches a part of the current batch, on the engine's stream. */
ncclResult_t gpu_kernels_run(const struct batch *batch);

typedef ncclResult_t stage_function(const struct batch *batch);

/* Launches the caller's own kernels with the same stream ordering. `launch` must put them on the engine's
 * `stream` and, unless its `capture` is active, make them record `order.event`. */
ncclResult_t gpu_engine_run_with(struct batch *batches, size_t count, stage_function *launch);
