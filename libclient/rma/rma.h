/*
 * One-sided operations: ncclPutSignal, ncclSignal and ncclWaitSignal.
 *
 * Within a node they copy through the windows' peer mappings. The network is used, and windows are registered
 * with it, only if the communicator spans nodes or its GPUs have no peer access.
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

/* On a multi-node communicator, open the network first. It may set *rma on failure too. */
ncclResult_t rma_open(struct ncclComm *comm, const struct rma_setup *setup, struct rma **rma);

/* The context for network registrations. Registered buffers and the network pool use it too. */
struct net_reg_context *gin_net_reg_context(struct rma *rma);

/* Ends all use of the communicator and its registry. It follows network_close(), and takes NULL. */
void rma_close(struct rma *rma);

/* Frees what kernels touch, once none can run any more. Takes NULL. */
void rma_free(struct rma *rma);

/* What it has allocated on a GPU. Not for `host`. */
size_t rma_device_bytes(const struct rma *rma);

/* Whether GIN is enabled on every rank. */
bool rma_gin_enabled(const struct rma *rma);

/* Registers all present and future windows with the network, since device code may use GIN with any peer. */
ncclResult_t rma_enable_device_api(struct rma *rma);

/* Windows. */

/* Allocates a window's network key. Every rank must call it once per registration, even one that fails. */
uint32_t rma_next_key(struct rma *rma);

/* If it sets *window, that must be closed, even after a failure. */
ncclResult_t rma_window_open(struct rma *rma, const struct reg_handle *handle, uint32_t key,
                             struct rma_window **window);

/* Call it once all ranks have registered. `size_of` gives the window's size on each rank. */
void rma_window_start(struct rma_window *window, const struct reg_handle *handle,
                      uint64_t (*size_of)(const void *context, int rank), const void *context);

/* Calls that are already enqueued still run. An unknown handle is ignored. */
void rma_window_close(struct rma *rma, const void *value);

/* Calls. */

/* A validated call. It has references to its windows, but not to its communicator. */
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

/* These complete a call whose `comm` and `op.peer` are set and valid. */
ncclResult_t rma_resolve_put(struct rma_call *call, const struct rma_put *put);
ncclResult_t rma_resolve_wait(struct rma_call *call, uint64_t signals);

/* Runs each communicator's calls in order, and different communicators concurrently. May reorder `calls`. */
ncclResult_t rma_run(struct rma_call *calls, size_t count);

/* Releases a call's windows, whether or not it ran. */
void rma_call_release(const struct rma_call *call);
