/*
 * The plan format: an algorithm as a few steps over symbolic operands, for any executor to run.
 *
 * A team of ranks runs the same plan. Buffers are seen as equal blocks, and the steps are looped over chunks
 * of those blocks: in iteration i a step works on chunk i - lag, so the stages of an algorithm overlap.
 *
 * Unless a plan pushes, ranks write only their own buffers. A rank makes data readable by *publishing* it
 * under a buffer's name, and a peer reads it by naming that rank as the owner of its source. What that costs
 * is settled at run time:
 *
 *   lent     the owner's buffer is mapped by its peers, which read it in place; publishing does nothing
 *   staged   publishing copies it to the owner's staging slot, where it is readable between the next two
 * barriers packets  publishing writes it to the reader's inbox, each word tagged, so that no barrier is
 * needed
 */
#pragma once

#include "kernels/portable.h"

#define PLAN_MAX_STEPS 6

enum step_kind {
    STEP_COPY,   /* for each rank of `over`: source to target */
    STEP_REDUCE, /* the sources of all ranks, in rank order, into one target */
    STEP_ADD,    /* for each rank of `over`: source plus that block of the bias, to target */
    STEP_SIGNAL, /* tells the team that all earlier steps are done */
    STEP_WAIT,   /* for the team's headers, and for as many signals from each rank as this one has sent */
};

enum plan_buffer {
    BUFFER_NONE,
    BUFFER_IN,
    BUFFER_OUT,
    BUFFER_TEMP, /* has no memory of its own, so it is always staged */
};

#define BUFFER_BIT(buffer) (1u << (buffer))

enum plan_rank {
    RANK_NONE, /* as a block: the buffer is a single block */
    RANK_ME,
    RANK_ROOT,
    RANK_EACH, /* the rank of `over` that is being served */
};

enum plan_set {
    SET_ALL,
    SET_ME,
    SET_ROOT,
    SET_OTHERS,    /* all but this rank */
    SET_NON_ROOTS, /* as `over`: this rank is left out too */
};

enum step_condition {
    WHEN_ALWAYS,
    WHEN_GUARDING, /* another iteration follows, or a lent buffer may still be read */
};

struct step {
    uint8_t kind;    /* enum step_kind */
    uint8_t when;    /* enum step_condition */
    uint8_t runs_on; /* SET_ALL, SET_ROOT or SET_NON_ROOTS */
    uint8_t over;    /* enum plan_set */
    uint8_t lag;
    uint8_t source;                     /* enum plan_buffer */
    uint8_t source_owner, source_block; /* enum plan_rank */
    uint8_t target;                     /* BUFFER_OUT or BUFFER_NONE */
    uint8_t target_block;
    uint8_t publish; /* the buffer as whose `source_block` peers will read the result, or BUFFER_NONE */
    uint8_t reserved;
};

/* How the caller's element count becomes blocks. */
enum plan_blocks {
    BLOCKS_OF_COUNT,        /* each block is `count` elements */
    BLOCKS_SLICES,          /* `count` elements are cut into one slice per rank */
    BLOCKS_NON_ROOT_SLICES, /* the same, but the root has no slice */
};

struct plan {
    uint8_t step_count;
    uint8_t depth;          /* the greatest lag */
    uint8_t packets;        /* publishes as packets, in one iteration */
    uint8_t blocks;         /* enum plan_blocks */
    uint8_t published[2];   /* BUFFER_BITs that peers read: of other ranks, and of the root */
    uint8_t stages_blocks;  /* a staging slot holds a chunk of every block, not of one */
    uint8_t clobbers_input; /* in place, it overwrites input that peers have yet to read */
    uint8_t pushes; /* if nobody stages, results go straight to all outputs, in place of the last stage */
    uint8_t reserved[47];
    struct step steps[PLAN_MAX_STEPS];
};

static_assert(sizeof(struct plan) == 128, "a GPU fetches a plan as one cache line");
