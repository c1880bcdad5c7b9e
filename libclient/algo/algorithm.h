/* What an algorithm provides. Each is one file in node/ or net/, and one row of algorithms.def. */
#pragma once

#include "ipc/status_page.h"
#include "libclient/algo/builder.h"

struct network_planner;

/* Who runs a schedule. All that it may depend on is here. */
struct team {
    uint32_t size, me, root;
    const uint8_t *ring; /* the members, in an order that keeps neighbours close */
    bool may_push;       /* to peers' outputs: no signal can stop this executor between a check and a write */

    /* Across nodes, where the members are the ranks of this node and `root` is a rank of the job. */
    const struct network_planner *network;
    uint32_t rails;     /* that carry data */
    uint32_t scattered; /* how many levels of the tree divide the data among their nodes */
    bool direct;        /* the network may use registered buffers in place */
    bool ahead;         /* ranks that only give data finish without those that take it */
};

/* How the caller's element count becomes blocks. */
enum block_cut {
    BLOCKS_OF_COUNT,        /* each block is `count` elements */
    BLOCKS_SLICES,          /* `count` elements are cut into a slice for each member, or for each rail */
    BLOCKS_NON_ROOT_SLICES, /* the same, but the root has no slice */
};

/* Of the busiest rank, so that all get the same figure. */
struct algorithm_cost {
    double exchanges; /* within the node */
    double moved;     /* blocks that it reads */

    /* Across nodes. */
    double pulled;   /* of `moved`, from other ranks of the node */
    double spared;   /* of `moved`, if the buffers are registered */
    double combined; /* of `moved`: partial results, which may be wider than the elements */
    double rounds, messages;
    double sent, sent_partials; /* blocks, and those of them that are partial results */
};

struct algorithm {
    const char *name; /* unique among those of its kind */
    enum operation_kind kind;
    enum block_cut cut;
    bool has_ll;         /* it can use the LL protocol as well as Simple */
    bool reorders;       /* it does not combine a node's inputs in rank order, so its last bits may differ */
    bool clobbers_input; /* in place, it overwrites input that peers have yet to read */

    /* NULL if it takes every call of its kind. */
    bool (*supports)(const struct signature *signature, uint32_t ranks);
    struct algorithm_cost (*cost)(const struct team *team);
    void (*emit)(struct builder *builder, const struct team *team);
};

#define ALGORITHM(name) extern const struct algorithm name;
#include "libclient/algo/algorithms.def"
#undef ALGORITHM

/* These have no rival. */
extern const struct algorithm send_receive, alone_copy, alone_scale;

/* Every row of algorithms.def, and then NULL. */
extern const struct algorithm *const algorithms[];

/* The member `steps` after this one. Going through its peers in this order, each rank starts with another. */
static inline uint32_t team_after(const struct team *team, uint32_t steps)
{
    return (team->me + steps) % team->size;
}

/* The member `steps` further along the ring. */
uint32_t team_along_ring(const struct team *team, uint32_t steps);

/* The slice of a member other than the root, with BLOCKS_NON_ROOT_SLICES. */
static inline uint32_t team_non_root_slice(const struct team *team, uint32_t member)
{
    return member - (member > team->root);
}

/* Moves at lag 0: stage every peer's block of the input for it to pull, or push that block to it. */
void emit_stage_blocks(struct builder *builder, const struct team *team);
void emit_push_blocks(struct builder *builder, const struct team *team);

/* A move at lag 1 that pulls each member's input into that member's block of the output. */
void emit_gather_inputs(struct builder *builder, const struct team *team);
