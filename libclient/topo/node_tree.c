#include "libclient/topo/node_tree.h"

#include <sys/param.h>

struct node_tree node_tree_of(uint32_t nodes)
{
    struct node_tree tree = {.groups = 1, .levels = 1};

    while (nodes / tree.groups > TREE_MAX_RADIX)
        tree.groups *= 2;
    tree.radices[0] = nodes / tree.groups;
    tree.extras = nodes % tree.groups;
    for (uint32_t left = tree.groups; left > 1; left /= tree.radices[tree.levels++])
        tree.radices[tree.levels] = MIN(left, TREE_MAX_RADIX);
    return tree;
}

static uint32_t group_start(const struct node_tree *tree, uint32_t group)
{
    return group * tree->radices[0] + MIN(group, tree->extras);
}

static uint32_t group_of(const struct node_tree *tree, uint32_t node)
{
    uint32_t owners = tree->radices[0];
    return node < tree->extras * (owners + 1) ? node / (owners + 1) : (node - tree->extras) / owners;
}

/* How many groups one digit of `level`, above 0, stands for. */
static uint32_t groups_per_digit(const struct node_tree *tree, uint32_t level)
{
    uint32_t groups = 1;

    for (uint32_t below = 1; below < level; below++)
        groups *= tree->radices[below];
    return groups;
}

uint32_t tree_digit(const struct node_tree *tree, uint32_t node, uint32_t level)
{
    uint32_t group = group_of(tree, node);
    return level ? group / groups_per_digit(tree, level) % tree->radices[level]
                 : node - group_start(tree, group);
}

bool tree_is_extra(const struct node_tree *tree, uint32_t node)
{
    return tree_digit(tree, node, 0) == tree->radices[0];
}

uint32_t tree_width(const struct node_tree *tree, uint32_t node, uint32_t level)
{
    if (level == 0)
        return tree->radices[0] + (group_of(tree, node) < tree->extras);
    return tree_is_extra(tree, node) ? 0 : tree->radices[level];
}

uint32_t tree_partner(const struct node_tree *tree, uint32_t node, uint32_t level, uint32_t digit)
{
    uint32_t group = group_of(tree, node);

    if (level == 0)
        return group_start(tree, group) + digit;
    group += (digit - tree_digit(tree, node, level)) * groups_per_digit(tree, level);
    return group_start(tree, group) + tree_digit(tree, node, 0);
}

uint32_t tree_partner_index(const struct node_tree *tree, uint32_t level, uint32_t digit)
{
    for (uint32_t below = 0; below < level; below++)
        digit += tree->radices[below] + (below == 0 && tree->extras);
    return digit;
}

uint32_t tree_covered(const struct node_tree *tree, uint32_t node, uint32_t level, uint32_t *count)
{
    *count = 1;
    if (level == 0)
        return node;

    uint32_t groups = groups_per_digit(tree, level), first = group_of(tree, node) / groups * groups;
    *count = group_start(tree, first + groups) - group_start(tree, first);
    return group_start(tree, first);
}

uint32_t tree_leaves_before(const struct node_tree *tree, uint32_t level)
{
    uint32_t leaves = 1;

    for (; level < tree->levels; level++)
        leaves *= tree->radices[level];
    return leaves;
}

uint32_t tree_leaf(const struct node_tree *tree, uint32_t owner)
{
    uint32_t leaf = 0;

    for (uint32_t level = 0; level < tree->levels; level++)
        leaf = leaf * tree->radices[level] + tree_digit(tree, owner, level);
    return leaf;
}

uint32_t tree_leaf_owner(const struct node_tree *tree, uint32_t leaf)
{
    uint32_t group = 0;

    for (uint32_t level = tree->levels - 1; level > 0; leaf /= tree->radices[level--])
        group = group * tree->radices[level] + leaf % tree->radices[level];
    return group_start(tree, group) + leaf;
}

/* Successive groups use different owners, which spreads the extra blocks over the digits of level 0. */
uint32_t tree_hop_partner(const struct node_tree *tree, uint32_t node)
{
    uint32_t group = group_of(tree, node), owners = tree->radices[0];
    uint32_t owner = group_start(tree, group) + group % owners, extra = group_start(tree, group) + owners;

    if (group >= tree->extras)
        return node;
    return node == owner ? extra : node == extra ? owner : node;
}
