/* Plans for a communicator that spans nodes: a pure function of a call's signature and of where the ranks
 * are. */
#pragma once

#include "kernels/net/layout.h"
#include "libclient/algo/planner.h"
#include "libclient/topo/rank_map.h"

/* What suits an executor across nodes. The ranks of a communicator must all use the same. */
struct network_tuning {
    uint32_t lanes;
    uint32_t area_bytes, staging_bytes;
    uint32_t direct_bytes; /* the most that a rail gathers to spare a second sweep */
    uint32_t rail_bytes;   /* a further rail is worth it for each this many bytes, */
    uint32_t lane_bytes;   /* and a further lane for each this many on a rail */
};

extern const struct network_tuning network_tuning_cpu, network_tuning_gpu;

struct network_planner {
    struct network_tuning tuning;
    const struct rank_map *rank_map;
    struct topology topology;
    struct network_layout layout;
    uint32_t arena_bytes, pool_bytes;
};

/* Plans for `rank`, and makes `planner` that of its node. There are two nodes at least. */
void network_planner_init(struct network_planner *network, struct planner *planner,
                          const struct tuning *tuning, const struct network_tuning *network_tuning,
                          const struct rank_map *rank_map, uint32_t rank);

/* Names the peer of a transfer as executors do: by its place on this node, if it is here. */
void network_address(const struct network_planner *network, struct work *work);

/*
 * As planner_plan(), for a work that has been addressed. Gather, Scatter and AlltoAll only compare
 * signatures: their data goes as transfers.
 */
void network_plan(const struct network_planner *network, const struct planner *planner, struct work *work);
