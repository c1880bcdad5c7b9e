/*
 * The layout of an arena: the memory that a rank shares with the other ranks of its node.
 *
 *   doorbell          CPU only: where its owner sleeps
 *   signals           one for each peer: how often it has called ncclSignal or ncclPutSignal for the owner
 *   mailboxes         written by one peer each: its header and its signal, for one operation
 *   LL buffers        written by one peer each
 *   group LL buffers  the same, for a whole group of small collectives
 *   staging buffers   written by the owner or its peers, as the schedule says; need no zeroing
 *   send buffer       written by the owner: the inputs of operations that ran ahead; needs none either
 *
 * A *channel* is one thread block's share of the collectives, or of the transfers from one rank to another.
 * Its operations alternate between two LL buffers and two staging buffers. That is enough, because a rank
 * uses them only once it has seen every header of the operation before. Mailboxes form a longer ring, for the
 * headers of a rank that runs ahead.
 */
#pragma once

#include "kernels/portable.h"

/* Covers this layout, the header words and the schedules: ranks that differ cannot work together. */
#define ARENA_VERSION 2

#define MAX_LOCAL_RANKS 64
#define MAX_CHANNELS 64
#define MAX_NETWORK_CHANNELS 32 /* in a communicator that spans nodes */
#define MAX_QUEUES (1 + 2 * MAX_LOCAL_RANKS)
#define MAX_MAILBOX_RING 128
#define SEND_BUFFER_PAGES 64 /* in each part */

/* FAMILY_SENT has mailboxes only, in which a sender keeps its own headers. */
enum channel_family { FAMILY_COLLECTIVE, FAMILY_SEND, FAMILY_RECV, FAMILY_SENT, FAMILY_COUNT };

/*
 * The words of a mailbox. Those of the header keep the operation's number in their top byte, so each is valid
 * by itself and none needs a fence.
 */
enum mailbox_word {
    WORD_COUNT,
    WORD_CALL, /* the rest of the signature, the scalar's top byte, and flags */
    WORD_IN,   /* the reader's address of a zero-copy input, or the arena offset of a buffered one, or 0 */
    WORD_OUT,
    WORD_SCALAR,
    WORD_GROUP,   /* a digest of the group that the writer offers to run as one, or 0 */
    WORD_SIGNAL,  /* the operation's number above that of its last barrier */
    WORD_FAILURE, /* the writer's error word, if it gave this operation up */
    MAILBOX_WORDS,
};

#define HEADER_WORDS WORD_FAILURE
#define MAILBOX_BYTES (MAILBOX_WORDS * 8)
#define ARENA_DOORBELL_BYTES 128
#define ARENA_MAILBOXES (ARENA_DOORBELL_BYTES + MAX_LOCAL_RANKS * 8)

/* An LL word is 4 bytes of data below a 4-byte flag. */
#define LL_EXPANSION 2

struct channel_shape {
    uint32_t channels;
    uint32_t ll_bytes, staging_bytes;
    uint32_t ll, staging; /* offsets in the arena */
};

struct arena_layout {
    uint32_t ranks;
    uint32_t bytes;
    uint32_t ring; /* mailboxes for each channel and writer: a power of two */
    uint32_t group_ll, group_ll_bytes;
    uint32_t send_buffer, page_bytes; /* it has a part for each channel of a pair */
    uint32_t reserved;
    struct channel_shape collective, pair;
};

/* A channel's `parities`. The bits below these are for the exchanges with other nodes. */
#define PARITY_STAGING_SHIFT 16
#define PARITY_GROUP_SHIFT 17
#define PARITY_OWED_DOWN (1u << 18) /* no parity: `owed` is for both phases */

/* What a rank remembers of a channel between operations. It lives where graphs can advance it. */
struct channel_counters {
    uint64_t operations;
    uint32_t parities;
    uint32_t backlog; /* its last operations that ran ahead, and whose peers' headers it has yet to check */
    uint64_t skipped; /* collectives that were no operation of this channel, for the numbers in diagnoses */
    uint64_t owed;    /* the signal that other nodes owe its last operation, or 0: see net/message.h */
};

PORTABLE uint32_t arena_channel_index(const struct arena_layout *layout, uint32_t family, uint32_t channel,
                                      uint32_t rank)
{
    uint32_t first = family ? layout->collective.channels + (family - 1) * layout->pair.channels : 0;
    return (first + channel) * layout->ranks + rank;
}

PORTABLE uint32_t arena_counter_count(const struct arena_layout *layout)
{
    return arena_channel_index(layout, FAMILY_SENT, 0, 0);
}

PORTABLE const struct channel_shape *arena_shape(const struct arena_layout *layout, uint32_t family)
{
    return family == FAMILY_COLLECTIVE ? &layout->collective : &layout->pair;
}

/* The rest give offsets in the arena. `family` is as the arena's owner sees it. */

PORTABLE uint32_t arena_signal(uint32_t writer)
{
    return ARENA_DOORBELL_BYTES + writer * 8;
}

PORTABLE uint32_t arena_mailbox(const struct arena_layout *layout, uint32_t family, uint32_t channel,
                                uint32_t writer, uint64_t operation)
{
    uint32_t first = arena_channel_index(layout, family, channel, writer) * layout->ring;
    return ARENA_MAILBOXES + (first + ((uint32_t)operation & (layout->ring - 1))) * MAILBOX_BYTES;
}

PORTABLE uint32_t arena_ll(const struct arena_layout *layout, uint32_t family, uint32_t channel,
                           uint32_t writer, uint32_t parity)
{
    const struct channel_shape *shape = arena_shape(layout, family);
    return shape->ll + ((channel * layout->ranks + writer) * 2 + parity) * shape->ll_bytes;
}

/* Transfers have staging for each `reader`, which counts the owner's peers; collectives pass 0. */
PORTABLE uint32_t arena_staging(const struct arena_layout *layout, uint32_t family, uint32_t channel,
                                uint32_t reader, uint32_t parity)
{
    const struct channel_shape *shape = arena_shape(layout, family);
    return shape->staging + ((reader * shape->channels + channel) * 2 + parity) * shape->staging_bytes;
}

PORTABLE uint32_t arena_group_ll(const struct arena_layout *layout, uint32_t writer, uint32_t parity)
{
    return layout->group_ll + (writer * 2 + parity) * layout->group_ll_bytes;
}

PORTABLE uint32_t arena_send_page(const struct arena_layout *layout, uint32_t part, uint32_t page)
{
    return layout->send_buffer + (part * SEND_BUFFER_PAGES + page) * layout->page_bytes;
}
