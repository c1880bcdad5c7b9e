/*
 * The memory of sends and receives between nodes. The network arena has a control slot and eager buffers for
 * each rank of the job, and a further control slot for each further channel. The pool has the slots of large
 * transfers.
 */
#pragma once

#include "ipc/buffered_sends.h"
#include "ipc/queue.h"
#include "kernels/portable.h"

#define P2P_WINDOW 6 /* chunks of one transfer in flight */
#define P2P_SLOTS 32 /* for each direction */
#define P2P_MAX_CHANNELS(ranks) ((ranks) <= 8192 ? 4u : 1u)
#define P2P_BITMAP_WORDS (BUFFERED_PAGES / 64)

/* The signals from one peer, each laid out as a set_signal. p2p_op.h gives their formats. */
struct p2p_control {
    /* From its sends. */
    struct set_signal headers[2];   /* by parity: the size, plus one */
    uint64_t arrived, arrived_mark; /* chunks */
    uint64_t buffered, buffered_mark;

    /* From its receives. */
    uint64_t ready, ready_mark;
    uint64_t grant, grant_mark;
    uint64_t high_offset, high_offset_mark;

    uint64_t failure, failure_mark; /* an error word */
};

static_assert(sizeof(struct p2p_control) == 128, "peers share no cache line");
static_assert(BUFFERED_PAGES % 64 == 0, "bitmaps are whole words");

/* The same on all ranks. */
struct p2p_layout {
    uint32_t slot_bytes, eager_bytes;
    uint32_t channels;        /* among which a transfer is cut, if it is too large to be buffered */
    uint32_t controls, eager; /* offsets in the arena */
    uint32_t slots;           /* an offset in the pool */
};

/* What all of a rank's engines share. */
struct p2p_counters {
    uint64_t slots_free[P2P_SLOTS]; /* for sending: each is free once `completed` has reached this */

    /* The pages of buffered sends. */
    uint64_t lock;
    uint64_t used_count;
    uint64_t sweep; /* the page at which to go on looking for acknowledgements */
    uint64_t used[P2P_BITMAP_WORDS], extent_starts[P2P_BITMAP_WORDS];
};

/* What a rank remembers of a peer between operations. The counts wrap. */
struct p2p_peer {
    uint64_t last_extent; /* under the lock: its first page plus one, or 0 if the peer has no list */
    uint64_t receiving;   /* 1 during a receive, for the block that sends */

    uint16_t sent, buffered;
    uint16_t ready; /* the receives that the peer has begun, as last seen */
    uint16_t list;  /* the first page of the latest list, with LIST_PARITY */

    uint16_t received, fetched;
    uint16_t peer_list; /* the peer's `list`, as last seen */
    uint16_t next_page; /* of the peer's next extent */
};

/* One queue of a launch, and its current send or receive. */
struct transfer {
    uint64_t bytes; /* that the two ends have agreed on; in a mismatch or a fetch, the peer's size */
    uint64_t moved;
    uint64_t grant, description;
    uint64_t deadline;          /* of a send's wait for its receiver, or 0 */
    uint64_t until[P2P_WINDOW]; /* values of the queue's `completed` that it waits for */
    uint32_t high_offset;
    uint32_t chunks_begun, chunks_done;
    uint32_t work, end;
    uint32_t next; /* the engine's next transfer */
    uint16_t page;
    uint8_t slots[P2P_WINDOW];
    uint8_t stage;
};

struct p2p_state {
    /* Followed by a p2p_peer for each channel and rank, and then the transfers. It lives where graphs can
     * advance it. */
    struct p2p_counters *counters;
    struct buffered_sends *buffer; /* without one, sends that are not eager wait for their receivers */
};

/* The state starts as zeros. A launch has at most `max_works`. */
PORTABLE size_t p2p_state_bytes(uint32_t ranks, uint32_t max_works)
{
    uint32_t peers = P2P_MAX_CHANNELS(ranks) * ranks;

    return sizeof(struct p2p_counters) + peers * sizeof(struct p2p_peer) +
           (2 * peers < max_works ? 2 * peers : max_works) * sizeof(struct transfer);
}

/* These two give offsets in the arena. `receives` is as the arena's owner sees it. Control slots go by
 * channel, and then by rank. */

PORTABLE uint32_t p2p_control_offset(const struct p2p_layout *layout, uint32_t peer)
{
    return layout->controls + peer * (uint32_t)sizeof(struct p2p_control);
}

PORTABLE uint32_t p2p_eager_offset(const struct p2p_layout *layout, uint32_t peer, bool receives,
                                   uint32_t parity)
{
    return layout->eager + ((2 * peer + receives) * 2 + parity) * layout->eager_bytes;
}

/* In the pool. */
PORTABLE uint32_t p2p_slot_offset(const struct p2p_layout *layout, bool receives, uint32_t slot)
{
    return layout->slots + (receives * P2P_SLOTS + slot) * layout->slot_bytes;
}
