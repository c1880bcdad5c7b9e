/*
 * The memory that a communicator's kernels use, which init/resources.c sets up. It is freed once the engine
 * and every device communicator have released it. On a GPU that can be after the communicator is destroyed.
 */
#pragma once

#include "libclient/algo/network.h"
#include "libclient/algo/plan_cache.h"
#include "libclient/reg/pages.h"
#include "libclient/topo/links.h"

/* Each rank has an *arena*: scratch memory for flags and staging, which all ranks of its node map. */
struct arenas {
    struct shared_alloc *own;
    char *addresses[MAX_LOCAL_RANKS];
    struct mapping *mappings[MAX_LOCAL_RANKS]; /* NULL for its own */

    /* For init/suspend.c. */
    void *saved_head;
    bool released;
    bool kept; /* since they hold data that some rank has yet to receive */
};

/* For a multi-node communicator: `arena` holds flags, `queue` the WQEs, and the *pool* the staged data. */
struct net_resources {
    struct device *device;
    struct rank_map rank_map;
    struct network_planner planner;
    struct network_info info;
    struct pages arena, queue, host_pool;
    struct pages buffered; /* sends whose receivers are late */
    struct shared_alloc *device_pool;
    struct net_registration *net_reg; /* of `device_pool` */
    struct port port;                 /* the kernels' network context */
};

struct comm_resources {
    _Atomic uint32_t refs;
    void (*release)(void *resources); /* drops a reference */
    struct device *device;
    struct planner planner;
    struct plan_cache plans; /* under the communicator's `launch_lock` */
    struct pages status, regions;
    struct pages flags; /* the flag page, on a GPU and one node */
    int regions_fd;
    struct registry *registry;
    struct rma *rma;
    struct net_resources *net; /* NULL on one node */

    struct links links;
    struct arenas arenas;
    char no_peer_access[2 * LIMIT_REASON_BYTES]; /* why some GPU arena is in host memory, or empty */
};
