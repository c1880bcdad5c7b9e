/* The part of the planner for a communicator that spans nodes. */
#pragma once

#include "kernels/net/layout.h"
#include "libclient/algo/planner.h"
#include "libclient/topo/rank_map.h"

/* What suits an executor across nodes. The ranks of a communicator must all use the same. */
struct network_tuning {
    bool gpu;
    uint32_t megabits; /* of a rank's NICs, or 0 without RDMA */
    uint32_t channels;
    uint32_t chunk_bytes;   /* at most, on one rail and channel, */
    uint32_t staging_bytes; /* and on all rails */
    uint32_t oneshot_bytes; /* the most that a node receives at one level to spare a round */
    uint32_t rail_bytes;    /* a further rail is worth it for each this many bytes, */
    uint32_t channel_bytes; /* and a further channel for each this many on a rail */
    uint32_t direct_bytes;  /* from this many on a rail, registered buffers are worth granting */
};

extern const struct network_tuning network_tuning_cpu, network_tuning_gpu;

/* One of those, for at most that many channels, and for ranks whose RDMA NICs add up to `megabits`, or 0. */
struct network_tuning network_tuning_for(bool gpu, uint32_t channels, const struct rank_map *rank_map,
                                         uint32_t megabits);

/* A network buffer has these for each level of the tree, and the first two for the hop of an extra node. */
enum net_region { REGION_OUTGOING, REGION_INCOMING, REGION_GATHERED, NET_REGIONS };

struct network_planner {
    struct network_tuning tuning; /* as fitted to the job */
    enum partial_sums partial_sums;
    bool sizes_may_differ;
    uint32_t ahead_bytes; /* the largest block of a rooted call that runs ahead; 0 if the tree has several
                             levels */
    const struct rank_map *rank_map;
    struct topology topology;
    struct network_layout layout;
    uint32_t regions[TREE_MAX_LEVELS + 1][NET_REGIONS]; /* offsets in a network buffer */
    uint32_t block_bytes;     /* for each rank's block, in the region that has the least */
    uint32_t ahead_chunk;     /* the largest chunk of such a call */
    uint32_t forwarded_bytes; /* for each block of an AlltoAll, if the rank map forwards those */
    uint32_t forwarded_from;  /* the region that it sends from; it receives in that of level 0 */
    uint32_t arena_bytes, pool_bytes;
};

/* Plans for `rank`, and makes `planner` that of its node. There are two nodes at least. */
void network_planner_init(struct network_planner *network, struct planner *planner,
                          const struct tuning *tuning, const struct network_tuning *network_tuning,
                          const struct rank_map *rank_map, uint32_t rank);

/* Names the peer of a transfer as executors do: by its place on this node, if it is here. Otherwise it sets
 * the channels, as p2p_cut(). */
void network_address(const struct network_planner *network, struct work *work);

/* Whether a collective's schedule only compares signatures, while its data goes as transfers. */
bool network_needs_transfers(const struct network_planner *network, const struct signature *signature);

/* As planner_cut() for a collective. It sets the chunks too, and the buffers that could be direct, and
 * whether the rank runs ahead. */
struct plan network_cut(const struct network_planner *network, struct team team, struct work *work,
                        uint32_t channels);
