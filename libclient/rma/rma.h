/*
 * What a communicator needs for ncclPutSignal, ncclSignal and ncclWaitSignal.
 *
 * Within a node they use the mappings that windows have anyway. So the network comes into it, and windows get
 * keys, only if the communicator spans nodes or its GPUs cannot map each other's memory.
 */
#pragma once

#include "kernels/one_sided.h"
#include "libclient/comm/comm.h"

struct rma;
struct rma_window;
struct reg_handle;

/* What it points to lasts until rma_free(). */
struct rma_setup {
    char *const *arenas; /* by local rank, as the executor addresses them */
    void *device_status;
    bool peer_access;
    bool reaches_gpu; /* as network_open() said, if the communicator spans nodes */
    int off_by;       /* a rank whose settings turn GIN off, or -1 */
};

/* Follows the opening of the network, if the communicator spans nodes. It may set
 * *gin on failure too. */
ncclResult_t rma_open(struct ncclComm *comm, const struct rma_setup *setup, struct rma **rma);

/* On a communicator that spans nodes, registered buffers and the pool get their keys from it too. */
struct net_reg_context *gin_net_reg_context(struct rma *rma);

/* Ends all use of the communicator and its registry. It follows network_close(), and takes NULL. */
void rma_close(struct rma *rma);

/* Frees what kernels touch, once none can run any more. Takes NULL. */
void rma_free(struct rma *rma);

/* What it has allocated on a GPU. Not for `host`. */
size_t rma_device_bytes(const struct rma *rma);

/* Whether every rank's settings allow applications the network. */
bool rma_gin_enabled(const struct rma *rma);

/* From now on descriptors may name every window, as those of the application's kernels do for any peer. */
ncclResult_t rma_enable_device_api(struct rma *rma);

/* Windows, as the registry makes them. */

/* Every rank calls it once for each registration, also one that fails. */
uint32_t rma_next_key(struct rma *rma);

/* Leaves a window to be closed, if it gets that far, also after a failure. */
ncclResult_t rma_window_open(struct rma *rma, const struct reg_handle *handle, uint32_t key,
                             struct rma_window **window);

/* Once all ranks have registered. `size_of` gives the size of each rank's part. */
void rma_window_start(struct rma_window *window, const struct reg_handle *handle,
                      uint64_t (*size_of)(const void *context, int rank), const void *context);

/* Calls that were made before still run. It ignores what is no window. */
void rma_window_close(struct rma *rma, const void *value);

/* Calls. */

/* A checked call. It holds its windows, but not its communicator. */
struct rma_call {
    struct rma_op op;
    struct ncclComm *comm;
    void *stream;
    const void *source;            /* of a put */
    struct rma_window *windows[2]; /* or NULL */
    size_t serial;                 /* ascends in call order */
};

struct rma_put {
    const char *name; /* of the API function */
    const void *source;
    uint64_t bytes;
    const void *window;
    uint64_t offset;
};

/* These fill in a call that has its communicator, and a peer that is one of its ranks. */
ncclResult_t rma_resolve_put(struct rma_call *call, const struct rma_put *put);
ncclResult_t rma_resolve_wait(struct rma_call *call, uint64_t signals);

/* Runs each communicator's calls in order, and the communicators side by side. It may reorder the array. */
ncclResult_t rma_run(struct rma_call *calls, size_t count);

/* Lets go of a call's windows, whether or not it ran. */
void rma_call_release(const struct rma_call *call);
