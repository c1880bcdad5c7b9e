/* The state behind rma.h. */
#pragma once

#include "ipc/table.h"
#include "libclient/reg/interval_tree.h"
#include "libclient/reg/net_registration.h"
#include "libclient/rma/rma.h"
#include "libclient/runtime/gpu.h"

struct rma {
    struct ncclComm *comm;
    struct rma_setup setup;
    struct net_reg_context net_context;
    bool networked; /* some peer is reached through the daemon */
    bool device_api;
    bool network_is_open; /* on one node, not before the first window */
    struct pages signals; /* one counter for each rank, which ranks of other nodes increment */
    struct gpu_kernel kernel;

    /* Allocated on first use, under the communicator's launch lock. */
    struct rma_counters *counters; /* in the executor's memory */
    size_t counter_bytes;
    struct pages queue_pages;
    struct net_queue *queue;

    /* These are windows.c's. */
    uint32_t registrations;
    struct table windows; /* by the application's handle */
    struct interval *sources;
};

struct rma_counters {
    struct ferry_tickets tickets;
    struct rma_tally tallies[];
};

/* One communicator's part of rma_run(). */
struct rma_batch {
    struct rma *rma;
    const struct rma_call *next, *end;
    bool failed; /* on `host`, where the error word then says why */
};

/* Fills a round with a batch's next calls. At least one must be left. */
void round_take(struct rma_round *round, struct rma_batch *batch);

/* The caller holds each communicator's launch lock, and has allocated its counters and queue. */
ncclResult_t batches_run_on_host(struct rma_batch *batches, size_t count);
ncclResult_t batches_run_on_gpu(struct rma_batch *batches, size_t count);

/* Opens the network, unless it is open. */
ncclResult_t rma_open_network(struct rma *rma);

/* windows.c */

/* Sets the addresses and keys of a call whose peer and kind are set, and takes references to its windows. */
ncclResult_t windows_resolve(struct rma_call *call, const struct rma_put *put);

/* Keeps a window for the life of the graph that is being captured. */
ncclResult_t window_capture(struct rma_window *window, const struct gpu_capture *capture);

/* Registers with the network the windows that have not needed it so far. */
ncclResult_t windows_net_register(struct rma *rma);

void windows_close(struct rma *rma);
