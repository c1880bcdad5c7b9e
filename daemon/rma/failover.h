/*
 * Moves traffic round a pair of RDMA NICs that has stopped working, and back.
 *
 *   1. A worker finds that a path has completed nothing for FERRY_FAILOVER_TIME (timeout.c).
 *   2. The control thread probes the pair and its backups with new connections (failover.c). The first that
 *      works is the pair's *detour*, or else TCP is.
 *   3. Both ends stop posting, and let the link's other paths finish. Then the link is replaced (resume.c),
 *      and the queues repeat what they have lost. A link keeps its detours for life (detour.c), so order
 *      never has to be kept across two of them.
 *   4. The pair is probed until it works, and then returns by the same step.
 *
 * Workers use this state under links_lock(), and the control thread under rma_lock().
 */
#pragma once

#include "daemon/rma/queue.h"

static inline bool way_leaves_own_nic(enum way way)
{
    return way == WAY_BACKUPS || way == WAY_OWN_BACKUP;
}

static inline bool way_leaves_peers_nic(enum way way)
{
    return way == WAY_BACKUPS || way == WAY_PEERS_BACKUP;
}

/* A pair of NICs that has stalled, or is avoided. */
struct failover {
    LIST_ENTRY(failover) entry;
    uint32_t node;
    struct detour detour; /* for the node's next link */
    bool lacks_backup;    /* some memory is not pinned on a backup, so neither is used */
    char *cause;          /* of a move that the ranks have yet to be warned of */

    /* The path that has stalled, until it completes more than this or its link is replaced. */
    struct rma_path *stalled;
    uint64_t completions;
    bool is_guess;    /* it has not stalled, but another path of its NIC has */
    bool is_new;      /* no round has started since that, or since the detour was chosen */
    unsigned strikes; /* links on which its queue has already stalled at the same WQE */

    /* The current round of probes. Its time runs from the answer to a ping. */
    struct rma_link *link; /* NULL between rounds */
    struct rma_path *probes[WAY_TCP];
    uint64_t ping;
    int round_ms, proven_ms, rest_ms;
    struct probe_target targets[2]; /* on the pair's NIC there, and on its backup */
};

/* failover.c */

/* For the control thread. failover_run() does what is due, and goes on from a timer while need be. */
void failover_run(struct rma_comm *rma);
void failover_stop(struct rma_comm *rma);

/* With the lock, for the end of the rma_comm. */
void failover_end(struct rma_comm *rma);

/* Returns the state of a pair of NICs, made if need be. */
struct failover *failover_get(struct rma_comm *rma, uint32_t node, uint32_t nic, uint32_t remote);

/* For a worker, whenever it finds an operation on a stalled path. */
void failover_note_stall(const struct rma_queue *queue, const struct inflight_op *op, unsigned strikes);

/* detour.c */

/* As text that can follow "over". */
const char *way_name(enum way way);

/* Gives a new link the detours that have been chosen. */
void detours_copy(struct rma_link *link);
enum way link_way(const struct rma_link *link, uint32_t nic, uint32_t remote);

/* Replaces a route on the rank's own NIC by the link's detour. Returns false if the move must wait. */
bool detour_choose(struct rma_queue *queue, const struct rma_import *target, struct transfer_route *route);

/* Tells the other end, and starts to drain the link. `cause` is NULL for a return, and is taken over. */
void detour_switch(struct failover *failover, struct rma_link *link, enum way way, char *cause);
const char *detour_on_message(struct rma_link *link, const Ferry__Reroute *message);

/* For the control thread. Replaces a draining link once both ends are ready. */
void link_drain(struct rma_link *link, int elapsed_ms);

/* adds.c */

/* Whether a transfer with an add may be posted. One `off_nic` does not arrive at its target's own NIC. */
bool adds_may_post(struct rma_link *link, bool off_nic);
void adds_on_message(struct rma_link *link, Ferry__AddsStep step);

/* Tells a new link's other end how it may add. */
void adds_announce(struct rma_link *link);

/* For the control thread. Returns whether it must be called again. */
bool adds_advance(struct rma_comm *rma);
