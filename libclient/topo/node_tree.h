/*
 * The tree in which nodes combine their results. It depends on their number alone, so every algorithm, size
 * and position sums in the same order.
 *
 * Neighbouring nodes form a power of two of *groups*, each with the same number of *owners*, at most 8. The
 * first groups may have one *extra* node, so that any number of nodes fits. Level 0 joins the nodes of a
 * group in their order, and each further level joins up to 8 results of the level below. An owner's *digit*
 * at a level is its place in that level's join, and its partners there are the owners that differ only in it.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define TREE_MAX_RADIX 8
#define TREE_MAX_LEVELS 6

struct node_tree {
    uint32_t groups, extras;
    uint32_t levels;
    uint32_t radices[TREE_MAX_LEVELS]; /* the first is the number of owners in a group */
};

struct node_tree node_tree_of(uint32_t nodes);

/* An extra node's digit at level 0 is the radix. */
uint32_t tree_digit(const struct node_tree *tree, uint32_t node, uint32_t level);

bool tree_is_extra(const struct node_tree *tree, uint32_t node);

/* How many nodes take part in the join of `node` at `level`; 0 if it does not. */
uint32_t tree_width(const struct node_tree *tree, uint32_t node, uint32_t level);

/* The node that has `digit` in that join. */
uint32_t tree_partner(const struct node_tree *tree, uint32_t node, uint32_t level, uint32_t digit);

/* Where that partner is among all of a node's partners. With `level` as the number of levels, their count. */
uint32_t tree_partner_index(const struct node_tree *tree, uint32_t level, uint32_t digit);

/* The first of the adjacent nodes whose data `node` brings to `level`, and their number. */
uint32_t tree_covered(const struct node_tree *tree, uint32_t node, uint32_t level, uint32_t *count);

/*
 * When each level divides data among its digits, each owner ends with one *leaf*. Leaves are numbered by
 * their digits, from level 0 down, so what an owner holds before any level is a run of them.
 */
uint32_t tree_leaves_before(const struct node_tree *tree, uint32_t level);
uint32_t tree_leaf(const struct node_tree *tree, uint32_t owner);
uint32_t tree_leaf_owner(const struct node_tree *tree, uint32_t leaf);

/* An extra node's blocks travel in the leaf of one owner of its group. Gives each the other, or else `node`.
 */
uint32_t tree_hop_partner(const struct node_tree *tree, uint32_t node);
