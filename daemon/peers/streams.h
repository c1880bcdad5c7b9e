/* What the GIN engine needs of the daemon's dealings with other daemons. All of it is on the control thread.
 */
#pragma once

#include "daemon/comm.h"

struct layout {
    uint32_t ranks, nodes;   /* of the whole communicator */
    uint32_t node;           /* this one; every daemon numbers them alike */
    const uint32_t *node_of; /* by rank, or NULL if there is one node */
    uint64_t job;            /* equal for a communicator and its splits */
    int timeout_ms;          /* FERRY_PEER_TIMEOUT, if there are other nodes */
    const char *interface;   /* through which its streams go, or empty */
};

/* Of a communicator that has formed. The caller copies what it keeps. */
struct layout peers_layout(const struct comm *comm);

/* A member's rank in the whole communicator. */
uint32_t peers_rank(const struct member *member);

/*
 * Opens a TCP connection to a node's daemon, on which each proves to the other that it belongs to the
 * communicator. Both then call rma_connected() with `tag`, having read nothing beyond the handshake. If
 * that cannot be done in time, this end calls rma_unreachable(). Neither is called from within this
 * function, nor once rma_serves() is false.
 */
void peers_dial(struct comm *comm, uint32_t node, uint32_t tag);

/* Calls a silent node only to find when it answers again, and then extends the time-outs that concern it. */
void peers_probe(struct comm *comm, uint32_t node);

/* The engine has set the error word of a rank here, and other ranks may be waiting for that one. */
void peers_note_breach(struct comm *comm, uint64_t word);

/* rma_is_delivering() has become false for the rank. */
void peers_note_delivered(struct comm *comm, uint32_t rank);

/* Gives up the dials under way, unless rma_serves() the communicator. */
void peers_hang_up(struct comm *comm);
