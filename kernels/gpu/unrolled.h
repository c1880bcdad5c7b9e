/*
 * A small collective across nodes, *unrolled* by the host: with one channel and one chunk, each step of its
 * schedule runs once, so all but the channel's counters is known before the launch.
 *
 * Addresses are those for parities of 0, and each comes with a *shift*: the bit of the parities that it
 * depends on, and above that what is added to it if the bit is set.
 */
#pragma once

#include "kernels/operand.h"

#define SHIFT_BIT_BITS 5

PORTABLE int32_t shift_bytes(int32_t shift, uint32_t parities)
{
    return parities >> (shift & ((1 << SHIFT_BIT_BITS) - 1)) & 1 ? shift >> SHIFT_BIT_BITS : 0;
}

struct unrolled_operand {
    struct operand operand;
    int32_t source, target, staged; /* shifts */
};

struct unrolled_move {
    struct reduction reduction;
    uint8_t first, count; /* of the operands */
    uint8_t flags;        /* theirs */
    uint8_t stages_each;
};

/* `from` and `to` are offsets in pools, and `signal` and `reply` in network arenas. */
struct unrolled_message {
    uint32_t peer, bytes;
    uint32_t from, to, signal, reply;
    int32_t from_shift, to_shift, word_shift;
};

/* All but the last end with a wait. */
struct unrolled_iteration {
    struct progress waiting; /* with which the executor can take that wait over */
    uint16_t peers;
    uint8_t barrier;
    uint8_t signals, releases;
    uint8_t move_end, message_end; /* each starts where the iteration before ends */
};

/* The offsets of its arrays count from its start. */
struct unrolled {
    uint64_t header[MAILBOX_WORDS]; /* without their tags */
    uint64_t signal;                /* of its messages, without the operation's number */
    uint32_t parities;              /* the bits that it flips */
    uint16_t operands, moves, messages, iterations;
    uint8_t operand_count, move_count, message_count, iteration_count;
};
