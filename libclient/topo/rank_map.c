/* Builds the rank map, and each rank's view of it. */
#include "libclient/topo/rank_map.h"

#include <stdlib.h>
#include <sys/param.h>

static uint32_t node_size(const struct rank_map *rank_map, uint32_t node)
{
    return rank_map->tables[node + 1] - rank_map->tables[node];
}

uint32_t rank_map_served(const struct rank_map *rank_map, uint32_t node, uint32_t rail)
{
    return (node_size(rank_map, node) - rail + rank_map->rails - 1) / rank_map->rails;
}

uint32_t rank_map_leaf_blocks(const struct rank_map *rank_map, uint32_t leaf, uint32_t rail)
{
    uint32_t owner = tree_leaf_owner(&rank_map->tree, leaf), extra = tree_hop_partner(&rank_map->tree, owner);
    return rank_map_served(rank_map, owner, rail) +
           (extra != owner ? rank_map_served(rank_map, extra, rail) : 0);
}

/* Appends the ranks of `node` that `rail` serves to the order, which has `count` so far. */
static uint32_t order_append(struct rank_map *rank_map, uint32_t count, uint32_t node, uint32_t rail)
{
    uint32_t *members = rank_map->tables + rank_map->nodes + 1, *order = members + rank_map->ranks;

    for (uint32_t member = rail; member < node_size(rank_map, node); member += rank_map->rails)
        order[count++] = members[rank_map->tables[node] + member];
    return count;
}

static void rails_init(struct rank_map *rank_map)
{
    const struct node_tree *tree = &rank_map->tree;

    rank_map->rails = MAX_RAILS;
    for (uint32_t node = 0; node < rank_map->nodes; node++) {
        rank_map->rails = MIN(rank_map->rails, node_size(rank_map, node));
        rank_map->widest = MAX(rank_map->widest, node_size(rank_map, node));
    }
    for (uint32_t rail = 0, count = 0; rail < rank_map->rails; rank_map->rail_starts[++rail] = count) {
        for (uint32_t leaf = 0; leaf < tree_leaves_before(tree, 0); leaf++) {
            uint32_t owner = tree_leaf_owner(tree, leaf), extra = tree_hop_partner(tree, owner);
            count = order_append(rank_map, count, owner, rail);
            if (extra != owner)
                count = order_append(rank_map, count, extra, rail);
        }
    }
}

/* No rail serves more of a node's ranks than the first. */
static void holdings_measure(struct rank_map *rank_map)
{
    const struct node_tree *tree = &rank_map->tree;
    uint32_t held[TREE_MAX_LEVELS + 1] = {0};

    for (uint32_t leaf = 0; leaf < tree_leaves_before(tree, 0); leaf++) {
        uint32_t blocks = rank_map_leaf_blocks(rank_map, leaf, 0);
        for (uint32_t level = 0; level <= tree->levels; level++) {
            held[level] = (leaf % tree_leaves_before(tree, level) ? held[level] : 0) + blocks;
            rank_map->most_held[level] = MAX(rank_map->most_held[level], held[level]);
        }
    }
}

/* While nodes are being counted, `tables` holds each label's node plus one, and then each node's size. */
bool rank_map_init(struct rank_map *rank_map, const uint32_t *labels, uint32_t ranks)
{
    struct rank_location *locations = calloc(ranks, sizeof(*locations));
    uint32_t *tables = calloc(3 * (size_t)ranks + 1, sizeof(*tables)), nodes = 0;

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
    rank_map->tree = node_tree_of(nodes);
    rails_init(rank_map);
    holdings_measure(rank_map);
    return true;
}

void rank_map_clear(struct rank_map *rank_map)
{
    free(rank_map->locations);
    free(rank_map->tables);
    *rank_map = (struct rank_map){0};
}

uint32_t rank_map_node_partner(const struct rank_map *rank_map, uint32_t node)
{
    const struct node_tree *tree = &rank_map->tree;
    return (tree->levels > 1 ? tree_partner_index(tree, tree->levels, 0) : 0) + node;
}

void topology_init(struct topology *topology, const struct rank_map *rank_map, uint32_t rank)
{
    const struct node_tree *tree = &rank_map->tree;
    struct rank_location own = rank_map->locations[rank];
    const uint32_t *members = rank_map->tables + rank_map->nodes + 1;

    *topology = (struct topology){.ranks = rank_map->ranks,
                                  .nodes = rank_map->nodes,
                                  .rails = rank_map->rails,
                                  .widest = rank_map->widest,
                                  .rank = rank,
                                  .node = own.node,
                                  .starts = rank_map->tables,
                                  .members = members,
                                  .order = members + rank_map->ranks};
    if (own.member >= rank_map->rails)
        return;
    topology->partner_count = tree_partner_index(tree, tree->levels, 0);
    for (uint32_t index = 0; index < topology->partner_count; index++)
        topology->partners[index] = NO_PARTNER;
    for (uint32_t level = 0; level < tree->levels; level++) {
        uint32_t place = tree_partner_index(tree, level, tree_digit(tree, own.node, level));
        for (uint32_t digit = 0; digit < tree_width(tree, own.node, level); digit++) {
            uint32_t index = tree_partner_index(tree, level, digit);
            if (index == place)
                continue;
            topology->partners[index] =
                topology_member(topology, tree_partner(tree, own.node, level, digit), own.member);
            topology->places[index] = (uint8_t)place;
        }
    }
    for (uint32_t node = 0; node < rank_map->nodes && rank_map_forwards(rank_map); node++) {
        uint32_t index = rank_map_node_partner(rank_map, node);
        topology->partners[index] =
            node == own.node ? NO_PARTNER : topology_member(topology, node, own.member);
        topology->places[index] = (uint8_t)rank_map_node_partner(rank_map, own.node);
        topology->partner_count = index + 1;
    }
}
