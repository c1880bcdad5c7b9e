/* What a communicator that spans nodes has beyond one that does not. It belongs to the fabric. */
#pragma once

#include "libclient/algo/network.h"
#include "libclient/comm/comm.h"
#include "libclient/reg/pages.h"
#include "libclient/rpc/network.h"

struct net_reg_context;
struct net_resources;

/*
 * Plans for a joined communicator, and makes `planner` that of its node. `lanes` is the most that a GPU has
 * room for. Sets `network` in the communicator, and *span even on failure.
 */
ncclResult_t net_resources_new(struct ncclComm *comm, const struct tuning *tuning, struct planner *planner,
                               struct net_resources **net);

/* Opens the network, and gives the daemon the arena and the queue. Sets what `engine` needs of them. */
ncclResult_t net_resources_connect(struct net_resources *net, struct ncclComm *comm, uint32_t transports,
                                   struct engine_setup *engine);

/* Completes that with the pool: in device memory if the NIC reaches it, and else in pinned host memory. */
ncclResult_t net_resources_open_pool(struct net_resources *net, struct net_reg_context *net_context);

const struct network_info *span_info(const struct net_resources *net);

/* What it has where the executor runs: on a GPU, that leaves pinned pages out. Takes NULL. */
size_t net_device_bytes(const struct net_resources *net);

/* The pool if neither a GPU nor a NIC has pinned it, and else no pages. Takes NULL. */
struct pages net_unpinned_pool(const struct net_resources *net);

/* As resources_close(). Takes NULL. */
void net_resources_close(struct net_resources *net);

/* Follows comm_leave(), and the engine's release. Takes NULL. */
void net_resources_free(struct net_resources *net);
