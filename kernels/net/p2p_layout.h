/*
 * The memory of sends and receives between nodes. The network arena has a control slot and eager buffers for
 * each rank of the job and direction. The pool has the slots of large transfers.
 */
#pragma once

#include "kernels/portable.h"

#define P2P_WINDOW 4 /* chunks of one transfer in flight */
#define P2P_SLOTS 32 /* for each direction */

/* What one end of the transfers in one direction receives from the other. */
struct p2p_control {
    uint64_t headers[2];         /* by parity: the size, plus one */
    uint64_t chunks[P2P_WINDOW]; /* grants at the sender, arrivals at the receiver */
    uint64_t high_offset;
    uint64_t failure;
};

static_assert(sizeof(struct p2p_control) == 64, "it is a cache line");

/* The same on all ranks. */
struct p2p_layout {
    uint32_t slot_bytes, eager_bytes;
    uint32_t controls, eager; /* offsets in the arena */
    uint32_t slots;           /* an offset in the pool */
};

struct p2p_counters {
    uint64_t slots_free[P2P_SLOTS]; /* for sending: each is free once `completed` has reached this */
};

/* The transfers with one peer in one direction. */
struct transfer {
    uint64_t bytes, moved;
    uint64_t grant; /* of the receiver's own buffer, or 0 */
    uint64_t until; /* the sender's buffer is free once `completed` has reached this */
    uint32_t high_offset;
    uint32_t work, end;
    uint32_t next;    /* the engine's next transfer, plus one */
    uint32_t granted; /* chunks */
    uint8_t slots[P2P_WINDOW];
    uint8_t stage;
    uint8_t parity;
    uint8_t told; /* of this rank's failure */
};

/* What a rank remembers between operations. It lives where graphs can advance it. */
struct p2p_state {
    struct p2p_counters *counters;
    struct transfer *transfers; /* by rank of the job: to it, and from it */
};

PORTABLE size_t p2p_state_bytes(uint32_t ranks)
{
    return sizeof(struct p2p_counters) + 2 * sizeof(struct transfer) * ranks;
}

/* `memory` has p2p_state_bytes() zeros. */
PORTABLE void p2p_state_place(struct p2p_state *state, void *memory)
{
    state->counters = (struct p2p_counters *)memory;
    state->transfers = (struct transfer *)((uintptr_t)memory + sizeof(struct p2p_counters));
}

/* These two give offsets in the arena. `receives` is as the arena's owner sees it. */

PORTABLE uint32_t p2p_control_offset(const struct p2p_layout *layout, uint32_t peer, bool receives)
{
    return layout->controls + (2 * peer + receives) * (uint32_t)sizeof(struct p2p_control);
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
