/*
 * The layout of an arena: the memory that a rank shares with the other ranks of its node.
 *
 *   doorbell   CPU only: where its owner sleeps
 *   signals    written by one peer each: how often it has called ncclSignal or ncclPutSignal for the owner
 *   mailboxes  written by one peer each: its header and its signals
 *   inboxes    written by one peer each: packets
 *   slots      written by the owner, read by peers: staging
 *
 * A *channel* is one lane of the collectives, or of the transfers from one rank to another. Its mailboxes and
 * inboxes come in pairs that operations use by turns. That is enough, because an operation ends only once it
 * has seen every header, so no rank is ever two operations ahead of another.
 */
#pragma once

#include "kernels/portable.h"

/* Covers this layout, the header words and the choice of plans: ranks that differ cannot work together. */
#define ARENA_VERSION 2

#define MAX_LOCAL_RANKS 64
#define MAX_LANES 32
#define MAX_QUEUES (1 + 2 * MAX_LOCAL_RANKS)

enum channel_family { FAMILY_COLLECTIVE, FAMILY_SEND, FAMILY_RECV, FAMILY_COUNT };

/*
 * The words of a mailbox. Those of the header keep the operation's number in their top byte, so each is valid
 * by itself and none needs a fence.
 */
enum mailbox_word {
    WORD_COUNT,
    WORD_CALL, /* the rest of the signature */
    WORD_IN,   /* the reader's address of the input if it is lent, else 0 */
    WORD_OUT,
    WORD_SCALAR_LOW,
    WORD_SCALAR_HIGH, /* and HEADER_STAGES */
    WORD_FAILURE,     /* the writer's error word, if it gave this operation up */
    WORD_SIGNALS,     /* how many it has sent on this channel */
    MAILBOX_WORDS,
};

#define HEADER_WORDS WORD_FAILURE
#define HEADER_TAG_SHIFT 56
#define HEADER_VALUE(word) ((word) & ((1ull << HEADER_TAG_SHIFT) - 1))
#define HEADER_STAGES (1ull << 32)
#define MAILBOX_BYTES (MAILBOX_WORDS * 8)
#define ARENA_DOORBELL_BYTES 128
#define ARENA_MAILBOXES (ARENA_DOORBELL_BYTES + MAX_LOCAL_RANKS * 8)

/* A packet is 4 bytes of data below a 4-byte tag, written as one word. */
#define PACKET_EXPANSION 2

struct channel_shape {
    uint32_t lanes;
    uint32_t inbox_bytes, slot_bytes;
    uint32_t inboxes, slots; /* offsets in the arena */
};

struct arena_layout {
    uint32_t ranks;
    uint32_t bytes;
    struct channel_shape collective, pair;
};

/* What a rank remembers of a channel between operations. It lives where graphs can advance it. */
struct channel_state {
    uint64_t operations;
    uint64_t signals;
};

PORTABLE uint32_t arena_channel_count(const struct arena_layout *layout)
{
    return FAMILY_COUNT * layout->collective.lanes * layout->ranks;
}

PORTABLE uint32_t arena_channel(const struct arena_layout *layout, uint32_t family, uint32_t lane,
                                uint32_t rank)
{
    return (family * layout->collective.lanes + lane) * layout->ranks + rank;
}

PORTABLE const struct channel_shape *arena_shape(const struct arena_layout *layout, uint32_t family)
{
    return family == FAMILY_COLLECTIVE ? &layout->collective : &layout->pair;
}

PORTABLE uint32_t arena_signal(uint32_t writer)
{
    return ARENA_DOORBELL_BYTES + writer * 8;
}

/* `family` is as the arena's owner sees it. */
PORTABLE uint32_t arena_mailbox(const struct arena_layout *layout, uint32_t family, uint32_t lane,
                                uint32_t writer, uint32_t turn)
{
    return ARENA_MAILBOXES + (arena_channel(layout, family, lane, writer) * 2 + turn) * MAILBOX_BYTES;
}

PORTABLE uint32_t arena_inbox(const struct arena_layout *layout, uint32_t family, uint32_t lane,
                              uint32_t writer, uint32_t turn)
{
    const struct channel_shape *shape = arena_shape(layout, family);
    return shape->inboxes + ((lane * layout->ranks + writer) * 2 + turn) * shape->inbox_bytes;
}

/* Transfers have slots for each `reader`, which counts the owner's peers; collectives pass 0. */
PORTABLE uint32_t arena_slot(const struct arena_layout *layout, uint32_t family, uint32_t lane,
                             uint32_t reader, uint32_t turn)
{
    const struct channel_shape *shape = arena_shape(layout, family);
    return shape->slots + ((reader * shape->lanes + lane) * 2 + turn) * shape->slot_bytes;
}
