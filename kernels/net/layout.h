/*
 * Where the ranks of a job are, and the layout of a network arena: the memory that a rank shares with its
 * daemon, and that ranks of other nodes put into.
 *
 *   channel mailboxes   signals and grants of the collectives, and notices of failure
 *   the rest            sends and receives: see p2p_layout.h
 *
 * The *pool* has a key of its own, as it may be in device memory: two network buffers for each channel of the
 * collectives, then the slots of large transfers.
 *
 * A signal word is 0 until its one sender sets it. Its reader sets it to 0 again, before it sends whatever
 * allows the next use.
 */
#pragma once

#include "ipc/queue.h"
#include "ipc/status_page.h"
#include "kernels/arena.h"
#include "kernels/net/p2p_layout.h"

#define MAX_PARTNERS 52
#define NO_PARTNER UINT32_MAX

/* Where a registered buffer is, for the daemons: its region's key and an offset. It is never 0. */
#define NET_ADDRESS_UNIT 16
#define NET_ADDRESS_BITS 34
#define NET_ADDRESS(key, offset) ((uint64_t)(key) << NET_ADDRESS_BITS | ((offset) / NET_ADDRESS_UNIT + 1))
#define NET_ADDRESS_FITS(offset)                                                                             \
    ((offset) % NET_ADDRESS_UNIT == 0 && !(NET_ADDRESS(0, offset) >> NET_ADDRESS_BITS))
#define NET_ADDRESS_KEY(word) (KEY_OF_REGION | (uint32_t)((word) >> NET_ADDRESS_BITS))
#define NET_ADDRESS_OFFSET(word) ((((word) & ((1ull << NET_ADDRESS_BITS) - 1)) - 1) * NET_ADDRESS_UNIT)

static_assert(KEY_OF_REGION == 1ull << (64 - NET_ADDRESS_BITS),
              "only the bit that all such keys have is lost");

/* Two partners may exchange messages in each of these at once. */
enum net_phase { NET_UP, NET_DOWN, NET_HOP, NET_GRANT, NET_PHASES };

struct topology {
    uint32_t ranks, nodes;
    uint32_t rails, widest; /* the fewest ranks on a node, up to a limit, and the most */
    uint32_t rank, node;
    const uint32_t *starts;  /* by node, and one more: where its ranks begin in `members` */
    const uint32_t *members; /* the ranks of the job, node by node */
    const uint32_t *order;   /* the same, in the order in which the rails carry their blocks */
    uint32_t partner_count;
    uint8_t places[MAX_PARTNERS];    /* this rank's among each partner's partners */
    uint32_t partners[MAX_PARTNERS]; /* the ranks with which it exchanges messages, or NO_PARTNER */
};

/* Why a channel gave up. Ranks are marked with RANK_OF_JOB. */
struct notice {
    uint64_t operation; /* of the channel */
    uint64_t failure;   /* an error word */
    /* After a mismatch, the calls of the rank in `failure` and of `peer_rank`; or zeros. */
    struct signature own, peer;
    uint64_t peer_rank;
    uint64_t reserved;
};

struct channel_mailbox {
    struct set_signal signals[NET_PHASES][2][MAX_PARTNERS]; /* by phase, parity and partner: its call */
    struct set_signal noticed[MAX_PARTNERS];
    uint64_t grants[MAX_PARTNERS]; /* the NET_ADDRESS() of each partner's output, or 0 */
    uint64_t reserved[12];
    struct notice notices[MAX_PARTNERS];
    struct notice outgoing;
};

/* The same on all ranks. */
struct network_layout {
    uint32_t channels;
    uint32_t buffer_bytes;
    struct p2p_layout p2p;
};

/* What a rank remembers between operations. It lives where graphs can advance it. */
struct port_counters {
    uint64_t tickets;
    uint64_t completed; /* as last seen in the queue */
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
static_assert(sizeof(struct channel_mailbox) % 128 == 0, "channels share no cache line");

PORTABLE uint32_t topology_node_size(const struct topology *topology, uint32_t node)
{
    return topology->starts[node + 1] - topology->starts[node];
}

PORTABLE uint32_t topology_member(const struct topology *topology, uint32_t node, uint32_t member)
{
    return topology->members[topology->starts[node] + member];
}

/* In the arena. */
PORTABLE uint32_t network_mailbox(uint32_t channel)
{
    return channel * (uint32_t)sizeof(struct channel_mailbox);
}

/* In the pool. */
PORTABLE uint32_t network_buffer(const struct network_layout *layout, uint32_t channel, uint32_t parity)
{
    return (2 * channel + parity) * layout->buffer_bytes;
}
