/* Draws layouts. */
#include "tests/plan/layouts.h"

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

struct network_tuning network_tuning_shrunken(const struct rank_map *rank_map, uint32_t lanes, uint32_t room)
{
    return (struct network_tuning){
        .lanes = lanes,
        .area_bytes = 16 * room * (3 * rank_map->nodes + 1),
        .staging_bytes = 1024 * (1 + rank_map->nodes / 128),
        .direct_bytes = 48 * rank_map->nodes,
        .rail_bytes = 64,
        .lane_bytes = 64,
    };
}
