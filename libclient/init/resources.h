/* The memory that a communicator's executor touches. It lasts until the engine has released it, which on a
 * GPU can be after the communicator has gone. */
#pragma once

#include "libclient/comm/comm.h"

/* How ranks reach each other: first, whether GPUs may or must map each other's memory. All have the same. */
struct access_policy {
    int forbidden_by; /* a rank with NCCL_P2P_DISABLE, or -1 */
    bool required;
    int gin_off_by;      /* a rank whose settings turn GIN off, or -1 */
    uint32_t transports; /* between nodes: a bit for each that every rank has */
};

/* The arenas of a node, as one rank has them. */
struct arenas {
    struct shared_alloc *own;
    char *addresses[MAX_LOCAL_RANKS];
    struct mapping *mappings[MAX_LOCAL_RANKS]; /* NULL for its own */

    /* These two are suspension.c's. */
    void *saved_head;
    bool released;
};

/* Sets `resources` and `status` in a communicator that has its member. */
ncclResult_t resources_new(struct ncclComm *comm);

/* Collective within the node: gives every rank an arena, and maps them all. Sets `planner` and `network`. */
ncclResult_t resources_connect(struct ncclComm *comm, const struct tuning *tuning,
                               const struct access_policy *policy);

/* Opens the network, the registry and the engine of a connected communicator. Waits for no peer. */
ncclResult_t resources_start(struct ncclComm *comm, const struct access_policy *policy);

/* Ends its use of the member, whose network has been closed. Takes NULL. */
void resources_close(struct comm_resources *resources);

struct arenas *fabric_arenas(struct comm_resources *resources);

/* NULL on one node. */
const struct net_resources *fabric_span(const struct comm_resources *resources);

bool fabric_has_peer_access(const struct comm_resources *resources);

/* The status page, as the device addresses it. */
void *fabric_device_status(const struct comm_resources *resources);

/* Has it take one more resources_release() to go. */
struct comm_resources *resources_retain(struct comm_resources *resources);

/* Follows comm_leave(), and the engine's release. Takes NULL. */
void resources_release(void *resources);
