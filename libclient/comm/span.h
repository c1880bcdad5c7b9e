/* What a communicator that spans nodes has beyond one that does not. It belongs to the fabric. */
#pragma once

#include "libclient/comm/comm.h"
#include "libclient/plan/network.h"
#include "libclient/reg/pages.h"
#include "libclient/session/network.h"

struct net_reg_context;
struct span;

/*
 * Plans for a joined communicator, and makes `planner` that of its node. `lanes` is the most that a GPU has
 * room for. Sets `network` in the communicator, and *span even on failure.
 */
ncclResult_t span_new(struct ncclComm *comm, const struct tuning *tuning, struct planner *planner,
                      struct span **span);

/* Opens the network, and gives the daemon the arena and the queue. Sets what `engine` needs of them. */
ncclResult_t span_connect(struct span *span, struct ncclComm *comm, uint32_t transports,
                          struct engine_setup *engine);

/* Completes that with the pool: in device memory if the NIC reaches it, and else in pinned host memory. */
ncclResult_t span_open_pool(struct span *span, struct net_reg_context *net_context);

const struct network_info *span_info(const struct span *span);

/* What it has where the executor runs: on a GPU, that leaves pinned pages out. Takes NULL. */
size_t span_device_bytes(const struct span *span);

/* The pool if neither a GPU nor a NIC has pinned it, and else no pages. Takes NULL. */
struct pages span_loose_pool(const struct span *span);

/* As fabric_close(). Takes NULL. */
void span_close(struct span *span);

/* Follows comm_leave(), and the engine's release. Takes NULL. */
void span_free(struct span *span);
