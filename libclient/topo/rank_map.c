/* Builds the rank map, and each rank's view of it. */
#include "libclient/topo/rank_map.h"

#include <stdlib.h>

/* While nodes are being counted, `tables` holds each label's node plus one, and then each node's size. */
bool rank_map_init(struct rank_map *rank_map, const uint32_t *labels, uint32_t ranks)
{
    struct rank_location *locations = calloc(ranks, sizeof(*locations));
    uint32_t *tables = calloc(2 * (size_t)ranks + 1, sizeof(*tables)), nodes = 0;

    *rank_map = (struct rank_map){.ranks = ranks, .locations = locations, .tables = tables};
    if (!locations || !tables)
        return false;
    for (uint32_t rank = 0, *sizes = tables + ranks; rank < ranks; rank++) {
        if (!tables[labels[rank]])
            tables[labels[rank]] = ++nodes;
        locations[rank].node = tables[labels[rank]] - 1;
        locations[rank].member = sizes[locations[rank].node]++;
    }
    for (uint32_t node = 0, start = 0; node <= nodes; node++) {
        uint32_t size = tables[ranks + node];
        tables[node] = start;
        start += size;
    }
    for (uint32_t rank = 0; rank < ranks; rank++)
        tables[nodes + 1 + tables[locations[rank].node] + locations[rank].member] = rank;
    rank_map->nodes = nodes;
    return true;
}

void rank_map_clear(struct rank_map *rank_map)
{
    free(rank_map->locations);
    free(rank_map->tables);
    *rank_map = (struct rank_map){0};
}

/* Before the round of a distance, block j sums up the nodes an even multiple of it back, as far as N - j. */
static void round_weigh(struct round *round, const struct topology *topology, uint32_t distance)
{
    uint32_t nodes = topology->nodes, split = nodes % distance;

    for (uint32_t high = split == 0; high < 2; high++) {
        for (uint32_t back = 0; back < nodes - (high ? split : 0); back += distance) {
            uint32_t *weights = back & distance ? round->incoming_weights : round->own_weights;
            weights[high] +=
                topology_node_size(topology, topology_node_after(topology, topology->node, nodes - back));
        }
    }
}

void topology_init(struct topology *topology, const struct rank_map *rank_map, uint32_t rank)
{
    struct rank_location own = rank_map->locations[rank];
    uint32_t nodes = rank_map->nodes;

    *topology = (struct topology){.ranks = rank_map->ranks,
                                  .nodes = nodes,
                                  .rails = UINT32_MAX,
                                  .rank = rank,
                                  .node = own.node,
                                  .starts = rank_map->tables,
                                  .members = rank_map->tables + nodes + 1};
    for (uint32_t node = 0; node < nodes; node++) {
        uint32_t size = topology_node_size(topology, node);
        topology->rails = size < topology->rails ? size : topology->rails;
        topology->widest = size > topology->widest ? size : topology->widest;
    }
    for (uint32_t distance = 1; distance < nodes; distance *= 2) {
        struct round *round = &topology->rounds[topology->round_count++];
        if (own.member >= topology->rails)
            continue;
        round->to = topology_member(topology, topology_node_after(topology, own.node, distance), own.member);
        round->from =
            topology_member(topology, topology_node_after(topology, own.node, nodes - distance), own.member);
        round_weigh(round, topology, distance);
    }
}
