/* Which node each rank is on, and which ranks it exchanges data with across nodes. */
#pragma once

#include "kernels/net/layout.h"
#include "libclient/topo/node_tree.h"

#define MAX_RAILS 16
#define MAX_FORWARDING_NODES 32

struct rank_location {
    uint32_t node, member; /* `member` is the local rank */
};

/*
 * Nodes are numbered in the order of their lowest ranks, and list their ranks in ascending order. The i-th
 * ranks of all nodes form *rail* i, which carries the blocks of local ranks i, i + rails, and so on.
 */
struct rank_map {
    uint32_t ranks, nodes;
    uint32_t rails, widest;
    struct node_tree tree;
    struct rank_location *locations;
    uint32_t *tables;                        /* a topology's `starts`, `members` and `order` */
    uint32_t rail_starts[MAX_RAILS + 1];     /* in `order`, which goes by leaf within a rail */
    uint32_t most_held[TREE_MAX_LEVELS + 1]; /* blocks of one rail that a node has before each level */
};

/* `labels` has a number below `ranks` for each rank, equal on one node. False if memory ran out. */
bool rank_map_init(struct rank_map *rank_map, const uint32_t *labels, uint32_t ranks);
void rank_map_clear(struct rank_map *rank_map);

/* How many ranks of `node` have their blocks on `rail`. */
uint32_t rank_map_served(const struct rank_map *rank_map, uint32_t node, uint32_t rail);

/* The same for a leaf of the tree: its owner, and any extra node whose blocks travel with it. */
uint32_t rank_map_leaf_blocks(const struct rank_map *rank_map, uint32_t leaf, uint32_t rail);

/* Whether there is no extra node, and every rank is on a rail. */
static inline bool rank_map_leaves_are_blocks(const struct rank_map *rank_map)
{
    return rank_map->most_held[rank_map->tree.levels] == 1;
}

/* Whether an AlltoAll keeps to the rails. Then every rank is on one, and has a partner on each other node. */
static inline bool rank_map_forwards(const struct rank_map *rank_map)
{
    return rank_map->widest == rank_map->rails && rank_map->nodes <= MAX_FORWARDING_NODES;
}

/* Where that partner is among all. They follow those of the tree, unless that has them all in one join. */
uint32_t rank_map_node_partner(const struct rank_map *rank_map, uint32_t node);

/* Finds `rank`'s partners on other nodes. The topology points into the map's tables. */
void topology_init(struct topology *topology, const struct rank_map *rank_map, uint32_t rank);

static inline size_t topology_table_bytes(const struct topology *topology)
{
    return ((size_t)topology->nodes + 1 + 2 * (size_t)topology->ranks) * sizeof(uint32_t);
}
