/*
 * The tree over a communicator's nodes. They are numbered in preorder, so a subtree is a range of nodes, and
 * its root is the first. The rest of the range is cut into at most TREE_FANOUT subtrees.
 */
#pragma once

#include <stdint.h>
#include <sys/param.h>

enum { TREE_FANOUT = 8, TREE_MAX_LEVELS = 12 /* for any number of nodes that fits in 32 bits */ };

struct subtree {
    uint32_t first, end;
};

/* The subtrees that contain a node: first the whole tree, and at `depth` the node's own. */
struct tree_path {
    struct subtree levels[TREE_MAX_LEVELS];
    uint32_t depth;
};

/* The subtree one level down that contains `member`, which is not the root. */
static inline struct subtree subtree_child(struct subtree tree, uint32_t member)
{
    uint32_t size = (tree.end - tree.first - 2) / TREE_FANOUT + 1;
    uint32_t first = member - (member - tree.first - 1) % size;
    return (struct subtree){first, MIN(first + size, tree.end)};
}

static inline struct tree_path tree_path(uint32_t nodes, uint32_t member)
{
    struct tree_path path = {.levels = {{0, nodes}}};
    for (; path.levels[path.depth].first != member; path.depth++)
        path.levels[path.depth + 1] = subtree_child(path.levels[path.depth], member);
    return path;
}

/* Node 0 is its own parent. */
static inline uint32_t tree_parent(uint32_t nodes, uint32_t member)
{
    struct tree_path path = tree_path(nodes, member);
    return path.depth ? path.levels[path.depth - 1].first : 0;
}
