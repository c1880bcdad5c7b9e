/* Ways to deal ranks to nodes, and a tuning that gives small calls the structure of large ones. */
#pragma once

#include "libclient/algo/network.h"
#include "tests/support/random.h"

/* Nodes of `fewest` to `most` ranks. Unless `shuffled`, each node's ranks are consecutive. */
void rank_map_draw(struct random *random, uint32_t nodes, uint32_t fewest, uint32_t most, bool shuffled,
                   struct rank_map *rank_map);

/* `room` is in blocks of 16 bytes, for each node and rail. */
struct network_tuning network_tuning_shrunken(const struct rank_map *rank_map, uint32_t lanes, uint32_t room);
