/* Ways to deal ranks to nodes, and what the tests need to know of the result. */
#pragma once

#include "libclient/algo/network.h"
#include "tests/support/random.h"

/* Nodes of `fewest` to `most` ranks. Unless `shuffled`, each node's ranks are consecutive. */
void rank_map_draw(struct random *random, uint32_t nodes, uint32_t fewest, uint32_t most, bool shuffled,
                   struct rank_map *rank_map);

/* Gives small calls the structure of large ones. A chunk has `room` times the least that the job needs. */
struct network_tuning network_tuning_shrunken(const struct rank_map *rank_map, uint32_t channels,
                                              uint32_t room);

/* The end of the region that holds this offset of a network buffer. */
uint64_t region_end(const struct network_planner *network, uint64_t offset);

/*
 * The order of summation that topo/node_tree.h promises, without its code: how many adjacent results join
 * `index` takes at a level that starts with `count` of them.
 */
uint32_t join_width(uint32_t nodes, uint32_t count, uint32_t index);
