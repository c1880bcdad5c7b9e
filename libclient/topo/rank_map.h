/* Which node each rank is on, and which ranks it exchanges data with across nodes. */
#pragma once

#include "kernels/net/layout.h"

struct rank_location {
    uint32_t node, member; /* `member` is the local rank */
};

/* Nodes are numbered in the order of their lowest ranks, and list their ranks in ascending order. */
struct rank_map {
    uint32_t ranks, nodes;
    struct rank_location *locations;
    uint32_t *tables; /* a topology's `starts`, followed by its `members` */
};

/* `labels` has a number below `ranks` for each rank, equal on one node. False if memory ran out. */
bool rank_map_init(struct rank_map *rank_map, const uint32_t *labels, uint32_t ranks);
void rank_map_clear(struct rank_map *rank_map);

/* Finds `rank`'s partners on other nodes. The topology points into the map's tables. */
void topology_init(struct topology *topology, const struct rank_map *rank_map, uint32_t rank);

static inline size_t topology_table_bytes(const struct topology *topology)
{
    return ((size_t)topology->nodes + 1 + topology->ranks) * sizeof(uint32_t);
}
