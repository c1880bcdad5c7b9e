/*
 * The schedule format: one rank's part in an algorithm, as libclient/algo emits it and all executors run it.
 *
 * Buffers are seen as equal *blocks*, of which a channel takes one *chunk* after another. In iteration i, a
 * step works on chunk i - lag, so the stages of an algorithm overlap. Each iteration is:
 *
 *   1. the *moves*, which copy or reduce and do not depend on each other;
 *   2. a signal to the ranks of the node, if some rank has staged data for others;
 *   3. the *messages*, each a put to a rank of another node;
 *   4. a wait for those ranks' signals, and for a message back from each.
 *
 * A rank makes data readable by *staging* it under a buffer's name, and a peer reads it in the next
 * iteration. What that costs is settled when the operation runs:
 *
 *   zero-copy   peers have mapped that buffer and read it in place, so staging does nothing
 *   Simple      it is copied to a *cell* of a staging buffer, of which each channel alternates between two
 *   LL          it is written to the reader's LL buffer with a flag in each word, so it needs no signal
 */
#pragma once

#include "kernels/portable.h"

#define SCHEDULE_MAX_MOVES 80
#define SCHEDULE_MAX_OPERANDS 256
#define SCHEDULE_MAX_MESSAGES 96
#define SCHEDULE_MAX_LAG 63
#define NET_REGION_UNIT 256

enum buffer {
    BUFFER_NONE,
    BUFFER_IN,
    BUFFER_OUT,
    BUFFER_TEMP, /* has no memory of its own, so it is always staged */
    BUFFER_BIAS,
    BUFFER_NET, /* a region of the network buffer */
};

#define BUFFER_BIT(buffer) (1u << (buffer))

/* Ranks are the *members* of a team: the node's ranks, or a transfer's sender (0) and receiver (1). */
struct block_ref {
    uint32_t block : 20; /* of BUFFER_NET: the region's offset in NET_REGION_UNITs */
    uint32_t member : 6; /* a source's owner, or the reader of what is staged */
    uint32_t holder : 6; /* whose staging buffer has it; of BUFFER_NET: the cells between its rows */
    uint32_t cell : 20;  /* of that staging buffer, or of the region */
    uint32_t buffer : 3;
    uint32_t listed : 1;   /* `block` indexes the topology's `order` */
    uint32_t exchange : 4; /* of BUFFER_NET: whose parity chooses between the region's two copies */
    uint32_t wide : 1;     /* of BUFFER_NET: it holds partial results, which may be wider than the elements */
    uint32_t direct
        : 2; /* of BUFFER_NET: the caller's buffer that it stands for, if any; see location_direct() */
    uint32_t skips : 1; /* and there, it comes after a block that has no cell */
};

enum operand_condition { WHEN_ALWAYS, WHEN_INPUT_STAGED, WHEN_INPUT_ZERO_COPY };

/* One source of a move. Unless it is a run, it is one chunk, or one for each of `cells` rows. */
struct schedule_operand {
    struct block_ref source, target, staged;
    uint32_t cells : 20;
    uint32_t lag : 6;
    uint32_t slice : 6;   /* the block that gives its size, where the last ones may be short */
    uint32_t weight : 20; /* the ranks behind a partial result */
    uint32_t is_run : 1;  /* `cells` adjacent cells */
    uint32_t when : 2;    /* enum operand_condition */
    uint32_t is_copy : 1;
    uint32_t piece : 4; /* if not 0, the run is this one of a chunk's equal pieces, and ends with the chunk */
    uint32_t reserved : 4;
};

enum move_kind {
    MOVE_COPY,    /* each operand to its own destinations */
    MOVE_REDUCE,  /* the operands, which are inputs, in their order; all have the same target */
    MOVE_COMBINE, /* the same for partial results */
    MOVE_ADD,     /* the same with a sum, whatever the call's operator */
};

struct move {
    uint16_t first, count; /* of the operands */
    uint8_t kind;
    uint8_t lag;
    uint8_t stages;      /* it may write something that another rank reads */
    uint8_t stages_each; /* a reduction stages for each operand's reader, and not just once */
    uint32_t rows;       /* more than 1 if it repeats for successive blocks and cells */
    uint32_t population; /* the ranks behind a reduction's result, or 0 within a node */
};

/* A put with a signal, which may have no data. The partner sends one back in the same iteration. */
struct message {
    struct block_ref from, to;
    uint32_t cells;
    uint8_t lag;
    uint8_t phase;   /* enum net_phase */
    uint8_t partner; /* in this rank's topology */
    uint8_t reserved;
};

/* The moves follow, then the operands, then the messages by rising lag. Masks have a bit for each member. */
struct schedule {
    uint32_t bytes;
    uint16_t move_count, operand_count, message_count;

    /* The same for all members. */
    uint8_t depth;         /* the greatest lag */
    uint8_t is_ll;         /* it then has one chunk */
    uint32_t cells;        /* that a staging buffer must hold */
    uint64_t barrier_lags; /* a bit for each lag at which some member stages */
    uint8_t pushes; /* if nobody stages, results go straight to all outputs, in place of the last stage */

    uint8_t staged;         /* BUFFER_BITs of this rank that peers read */
    uint16_t exchanges;     /* a bit for each that has messages */
    uint8_t input_blocks;   /* how many of them it stages */
    uint8_t input_strided;  /* each reader gets its own block */
    uint8_t output_strided; /* each source has its own block */
    uint8_t reduces;
    uint64_t readers;    /* for whom it stages */
    uint64_t sources;    /* whose data it reads, perhaps its own */
    uint64_t neighbours; /* who must meet it between the first barrier and the last */
};

#define SCHEDULE_MAX_BYTES                                                                                   \
    (sizeof(struct schedule) + SCHEDULE_MAX_MOVES * sizeof(struct move) +                                    \
     SCHEDULE_MAX_OPERANDS * sizeof(struct schedule_operand) +                                               \
     SCHEDULE_MAX_MESSAGES * sizeof(struct message))

static_assert(sizeof(struct schedule) == 56 && sizeof(struct move) == 16 &&
                  sizeof(struct schedule_operand) == 32 && sizeof(struct message) == 24,
              "device code copies a schedule in 8-byte words");

PORTABLE const struct move *schedule_moves(const struct schedule *schedule)
{
    return (const struct move *)(schedule + 1);
}

PORTABLE const struct schedule_operand *schedule_operands(const struct schedule *schedule)
{
    return (const struct schedule_operand *)(schedule_moves(schedule) + schedule->move_count);
}

PORTABLE const struct message *schedule_messages(const struct schedule *schedule)
{
    return (const struct message *)(schedule_operands(schedule) + schedule->operand_count);
}
