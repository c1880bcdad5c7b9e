/* Creating, initializing and destroying a communicator. init.c lists the steps. */
#pragma once

#include "libclient/comm/comm.h"
#include "libclient/comm/resources.h"

/* Makes a communicator in COMM_INITIALIZING. Its one reference is the application's handle. */
ncclResult_t comm_new(const struct comm_config *config, struct ncclComm **comm);

/*
 * Collective. `rank`, `ranks` and `device` must be set. If `result` is a failure, with its message in this
 * thread's error_text(), the rank joins only to report it to its peers.
 */
ncclResult_t comm_init(struct ncclComm *comm, const ncclUniqueId *id, ncclResult_t result);

/* Only the first step of comm_init(). It is enough for bootstrap_allgather() and failure_report(). */
ncclResult_t comm_join(struct ncclComm *comm, const ncclUniqueId *id, ncclResult_t result);

struct net_reg_context;

/* How ranks may reach each other. All ranks derive the same policy from each other's settings. */
struct access_policy {
    int forbidden_by;     /* a rank that forbids peer access (NCCL_P2P_DISABLE), or -1 */
    enum p2p_level level; /* the lowest NCCL_P2P_LEVEL, */
    int level_set_by;     /* and a rank that has it */
    bool several_gpus;    /* this node's ranks do not all share one GPU */
    bool required;        /* some rank requires peer access (FERRY_REQUIRE) */
    int gin_off_by;       /* a rank whose settings disable GIN, or -1 */
    uint32_t transports;  /* between nodes: a bit for each that every rank has */
};

/* link_discovery.c */

/* Collective within the node: sets the distances in comm->resources->links. */
ncclResult_t links_discover(struct ncclComm *comm, const struct access_policy *policy);
void links_log(const struct ncclComm *comm);

/* selection.c */

/* Follows resources_connect(). `arch` is that of the node's first rank. Waits for no peer. */
ncclResult_t selection_set_up(struct ncclComm *comm, const char *arch);

/* For a communicator on one node: fails unless all ranks have the same selection_hash(). */
ncclResult_t selections_compare(const struct ncclComm *comm, const uint64_t hashes[LIMIT_LOCAL_RANKS]);

/* stream_tuning.c */

/* Sets what a rank's tuning says of stream operations and copy engines, before the ranks compare theirs. */
void stream_tuning_offer(const struct ncclComm *comm, struct tuning *tuning);

/* Fits the agreed tuning to ranks that take turns on a GPU. */
void stream_tuning_take_turns(struct tuning *tuning);

/* resources.c */

/* Collective: opens any network, finds the node's links, and allocates and maps the arenas. Sets
 * comm->planner and comm->network. */
ncclResult_t resources_connect(struct ncclComm *comm, const struct tuning *tuning,
                               const struct access_policy *policy);

/* Then opens the queue, the registry and the engine. Waits for no peer. */
ncclResult_t resources_start(struct ncclComm *comm, const struct access_policy *policy);

/* The `release` of struct comm_resources. Takes NULL. */
void resources_release(void *resources);

/* net_resources.c. These set up comm->resources->net, in this order. */

/* Collective: opens the network, and sets up the planners for it and for this node. */
ncclResult_t net_resources_new(struct ncclComm *comm, const struct tuning *tuning, uint32_t transports);

/* Shares the network arena and the queue with the daemon. Adds them to `engine`. */
ncclResult_t net_resources_connect(struct ncclComm *comm, struct engine_setup *engine);

/* Allocates the pool: in device memory with GPUDirect, and otherwise in pinned host memory. */
ncclResult_t net_resources_open_pool(struct net_resources *net, struct net_reg_context *net_context);

/* Whether a send to another node has finished, and is yet to be fetched. */
bool net_resources_have_sends(const struct net_resources *net);
