/*
 * Where the ranks of a job are, and the layout of a network arena: the memory that a rank shares with its
 * daemon, and that ranks of other nodes put into.
 *
 *   lane mailboxes   signals of the collectives, and notices of failure
 *   the rest         sends and receives: see p2p_layout.h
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
#include "kernels/net/p2p_layout.h"

#define MAX_ROUNDS 16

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

/* The same on all ranks. */
struct network_layout {
    uint32_t lanes;
    uint32_t area_bytes;
    uint32_t staging_bytes; /* of a slot of the node's arenas */
    struct p2p_layout p2p;
};

/* What a rank remembers between operations. It lives where graphs can advance it. */
struct port_counters {
    uint64_t tickets;
    uint64_t completed; /* as last seen in the queue */
    uint8_t turns[MAX_LANES];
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
    struct p2p_state p2p;
};

static_assert(sizeof(struct notice) == 64, "it is a cache line");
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

/* In the arena. */
PORTABLE uint32_t network_lane_mailbox(uint32_t lane)
{
    return lane * (uint32_t)sizeof(struct lane_mailbox);
}

/* In the pool. */
PORTABLE uint32_t network_area(const struct network_layout *layout, uint32_t lane, uint32_t turn)
{
    return (2 * lane + turn) * layout->area_bytes;
}
