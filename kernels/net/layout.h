/*
 * Where the ranks of a job are, and the layout of a network arena: the memory that a rank shares with its
 * daemon, and that ranks of other nodes put into.
 *
 *   lane mailboxes   signals of the collectives, and notices of failure
 *   peer mailboxes   signals of the transfers with each rank of the job
 *   eager buffers    small transfers; a fixed budget, divided among the ranks
 *
 * The *pool* has a key of its own, as it may be in device memory: two areas for each lane of the collectives,
 * then the slots of large transfers.
 *
 * A signal word is 0 until its one sender adds a value to it. Its reader sets it to 0 again, before it sends
 * whatever allows the next use.
 */
#pragma once

#include "ipc/status_page.h"
#include "kernels/arena.h"

#define MAX_ROUNDS 16
#define TRANSFER_WINDOW 4 /* chunks of one transfer in flight */
#define TRANSFER_SLOTS 32 /* for each direction */

/* In round k a rank sends to its own rail of the node 2^k further on. */
struct round {
    uint32_t to, from;
    /* For each of the two runs of blocks that route.h combines: the ranks summed up here, and in what comes.
     */
    uint32_t own_weights[2], incoming_weights[2];
};

struct topology {
    uint32_t ranks, nodes;
    uint32_t rails, widest; /* the fewest and the most ranks on a node */
    uint32_t round_count;
    uint32_t rank, node, reserved;
    const uint32_t *starts;  /* by node, and one more: where its ranks begin in `members` */
    const uint32_t *members; /* the ranks of the job, node by node */
    struct round rounds[MAX_ROUNDS];
};

/* Why a lane gave up. Ranks are marked with RANK_OF_JOB. */
struct notice {
    uint64_t operation; /* of the lane */
    uint64_t failure;   /* an error word */
    /* After a mismatch, the calls of the rank in `failure` and of `peer_rank`; or zeros. */
    struct signature own, peer;
    uint64_t peer_rank;
    uint64_t reserved;
};

struct lane_mailbox {
    uint64_t heard[2][2][MAX_ROUNDS]; /* by turn, sweep and round: the sender's signature */
    uint64_t noticed[MAX_ROUNDS];
    struct notice notices[MAX_ROUNDS];
    struct notice outgoing;
    uint64_t reserved[8];
};

/* What one end of the transfers in one direction hears from the other. */
struct peer_mailbox {
    uint64_t headers[2];              /* by turn: the size, plus one */
    uint64_t chunks[TRANSFER_WINDOW]; /* grants at the sender, arrivals at the receiver */
    uint64_t high_offset;
    uint64_t failure;
};

/* The same on all ranks. */
struct network_layout {
    uint32_t lanes;
    uint32_t area_bytes, slot_bytes, eager_bytes;
    uint32_t staging_bytes;         /* of a slot of the node's arenas */
    uint32_t peer_mailboxes, eager; /* offsets in the arena */
};

/* What a rank remembers between operations. It lives where graphs can advance it, as does the next. */
struct port_counters {
    uint64_t tickets;
    uint64_t completed;                  /* as last seen in the queue */
    uint64_t slots_free[TRANSFER_SLOTS]; /* for sending: each is free once `completed` has reached this */
    uint8_t turns[MAX_LANES];
};

/* The transfers with one peer in one direction. */
struct transfer {
    uint64_t bytes, moved;
    uint64_t grant; /* of the receiver's own buffer, or 0 */
    uint64_t until; /* the sender's buffer is free once `completed` has reached this */
    uint32_t high_offset;
    uint32_t work, end;
    uint32_t next;    /* the courier's next transfer, plus one */
    uint32_t granted; /* chunks */
    uint8_t slots[TRANSFER_WINDOW];
    uint8_t stage;
    uint8_t turn;
    uint8_t told; /* of this rank's failure */
};

/* All that a rank's executor needs to cross nodes, as that executor addresses it. */
struct port {
    struct topology topology;
    struct network_layout layout;
    struct queue_page *queue;
    char *arena, *pool;
    struct status_page *status;
    uint64_t *first_failure; /* the error word of the first block to fail */
    struct port_counters *counters;
    struct transfer *transfers; /* by rank of the job: to it, and from it */
};

static_assert(sizeof(struct notice) == 64 && sizeof(struct peer_mailbox) == 64, "each is a cache line");
static_assert(sizeof(struct lane_mailbox) % 128 == 0, "lanes share no cache line");

PORTABLE uint32_t topology_node_size(const struct topology *topology, uint32_t node)
{
    return topology->starts[node + 1] - topology->starts[node];
}

PORTABLE uint32_t topology_member(const struct topology *topology, uint32_t node, uint32_t member)
{
    return topology->members[topology->starts[node] + member];
}

/* `steps` is at most the number of nodes. */
PORTABLE uint32_t topology_node_after(const struct topology *topology, uint32_t node, uint32_t steps)
{
    return node + steps >= topology->nodes ? node + steps - topology->nodes : node + steps;
}

PORTABLE uint32_t topology_distance(const struct topology *topology, uint32_t from, uint32_t to)
{
    return topology_node_after(topology, to, topology->nodes - from);
}

/* These three give offsets in the arena. `receives` is as the arena's owner sees it. */

PORTABLE uint32_t network_lane_mailbox(uint32_t lane)
{
    return lane * (uint32_t)sizeof(struct lane_mailbox);
}

PORTABLE uint32_t network_peer_mailbox(const struct network_layout *layout, uint32_t peer, bool receives)
{
    return layout->peer_mailboxes + (2 * peer + receives) * (uint32_t)sizeof(struct peer_mailbox);
}

PORTABLE uint32_t network_eager(const struct network_layout *layout, uint32_t peer, bool receives,
                                uint32_t turn)
{
    return layout->eager + ((2 * peer + receives) * 2 + turn) * layout->eager_bytes;
}

/* These two give offsets in the pool. */

PORTABLE uint32_t network_area(const struct network_layout *layout, uint32_t lane, uint32_t turn)
{
    return (2 * lane + turn) * layout->area_bytes;
}

PORTABLE uint32_t network_slot(const struct network_layout *layout, bool receives, uint32_t slot)
{
    return network_area(layout, layout->lanes, 0) + (receives * TRANSFER_SLOTS + slot) * layout->slot_bytes;
}
