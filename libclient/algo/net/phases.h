/*
 * What the algorithms across nodes share: the two phases along a rail, through the tree of topo/node_tree.h.
 *
 * Going *up*, the nodes of each join exchange partial results and combine them in the order of their digits.
 * A level that is *scattered* gives each owner a piece of the data; the others give every node all of it,
 * which saves a round. Going *down*, the scattered levels gather the pieces again. Level 0 has the largest
 * messages and the nearest nodes. Each level takes one iteration, so all are busy at once on successive
 * chunks.
 *
 * In a `direct` call, the regions of level 0 stand for the caller's buffers: what goes up for the input, and
 * what comes down for the output.
 */
#pragma once

#include "libclient/algo/algorithm.h"
#include "libclient/algo/network.h"

enum phase_goal {
    GOAL_COMBINE,   /* every node contributes, and needs the result */
    GOAL_TO_ROOT,   /* only the root's node needs it */
    GOAL_FROM_ROOT, /* only the root's node has data */
};

/* Where a move puts its result. */
struct destination {
    struct block_ref target, staged;
};

struct phases {
    struct builder *builder;
    const struct team *team;
    enum phase_goal goal;
    bool by_rank; /* a cell is one rank's block; otherwise it is a part of the rail's slice */
    uint32_t lag; /* of the last move, and of the messages that follow it */
};

struct cells {
    uint32_t first, count;
};

/* Those that this node holds before `level`, counted from the rail's first. */
struct cells phases_held(const struct phases *phases, uint32_t level);

/* In a direct call that will go down the tree, the nodes of level 0 first grant each other their outputs. */
void phases_grant(const struct phases *phases);

/* Where the first phase takes them from, as partial results. */
struct block_ref phases_up_input(const struct phases *phases);

/* Exchanges and combines at every level. The result goes to `last`, unless this node is an extra one. */
void phases_up(struct phases *phases, struct destination last);

/* Where the second phase takes this owner's piece from, and where it leaves all cells. */
struct block_ref phases_down_input(const struct phases *phases);
struct block_ref phases_down_output(const struct phases *phases);

void phases_down(struct phases *phases);

/* In a tree of one level, the messages of both phases from a node that has all the data, and needs none. */
void phases_give(const struct phases *phases);

/* Likewise for the first phase, without its combining. The messages are empty unless `has_data`. */
void phases_contribute(const struct phases *phases, bool has_data);

/* The two regions for a leaf's cells, and the message from the first to the second of the hop partner. */
struct block_ref phases_hop_region(const struct phases *phases, bool incoming, uint32_t cell);
void phases_hop(struct phases *phases, uint32_t first, uint32_t count);

/* Adds an operand that is a run of cells. */
struct schedule_operand *emit_run(struct builder *builder, struct block_ref source, struct block_ref target,
                                  uint32_t cells);

/* In blocks copied. A reduction writes less than it reads, and takes about half as long for each source. */
static inline double reduction_cost(double blocks, uint32_t sources)
{
    return sources > 1 ? blocks * sources / 2 : blocks;
}

/* Adds what a phase costs on a rail that carries that many blocks. */
void phases_add_cost(const struct team *team, enum net_phase phase, double blocks,
                     struct algorithm_cost *cost);
