/* Draws layouts. */
#include "tests/schedule/layouts.h"

#include <stdlib.h>

#include "tests/support/check.h"

void rank_map_draw(struct random *random, uint32_t nodes, uint32_t fewest, uint32_t most, bool shuffled,
                   struct rank_map *rank_map)
{
    uint32_t *labels = calloc((size_t)nodes * most, sizeof(*labels)), ranks = 0;

    CHECK(labels);
    for (uint32_t node = 0; node < nodes; node++) {
        for (uint64_t left = random_between(random, fewest, most); left > 0; left--, ranks++) {
            uint64_t place = shuffled ? random_below(random, ranks + 1) : ranks;
            labels[ranks] = labels[place];
            labels[place] = node;
        }
    }
    CHECK(rank_map_init(rank_map, labels, ranks));
    CHECK_EQ(rank_map->nodes, nodes);
    free(labels);
}

struct network_tuning network_tuning_shrunken(const struct rank_map *rank_map, uint32_t channels,
                                              uint32_t room)
{
    return (struct network_tuning){
        .channels = channels,
        .chunk_bytes = 64 * room * rank_map->nodes,
        .staging_bytes = 16 * room * (rank_map->ranks + rank_map->widest),
        .oneshot_bytes = 128 * room,
        .rail_bytes = 64,
        .channel_bytes = 64,
        .direct_bytes = 100 * room,
    };
}

uint64_t region_end(const struct network_planner *network, uint64_t offset)
{
    for (uint32_t level = 0; level <= network->rank_map->tree.levels; level++)
        for (uint32_t kind = 0; kind < NET_REGIONS; kind++)
            if (network->regions[level][kind] > offset)
                return network->regions[level][kind];
    return network->forwarded_from > offset ? network->forwarded_from : network->layout.buffer_bytes;
}

uint32_t join_width(uint32_t nodes, uint32_t count, uint32_t index)
{
    uint32_t groups = 1;

    if (count < nodes)
        return count < 8 ? count : 8;
    while (nodes >= 9 * groups)
        groups *= 2;
    return nodes / groups + (index < nodes % groups);
}
