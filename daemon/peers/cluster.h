/* A communicator that has formed over several nodes: where its ranks are, and which of them are gone. */
#pragma once

#include "daemon/comm.h"
#include "daemon/peers/channel.h"

struct site {
    uint64_t identity;
    struct address address;
    char *host;
    uint32_t live; /* ranks */
    uint32_t ties;
    bool lost; /* with ranks that had not left */
};

struct cluster {
    struct comm *comm;
    uint32_t node, nodes;
    struct site *sites;

    /* By rank. */
    uint32_t *node_of;
    int *pids;
    uint8_t *gone; /* 0, or an enum failure_cause from FAILURE_PEER_ABORTED on */

    uint32_t *departures, departure_count; /* ranks, in the order that this node learnt of them */
    uint64_t breach;                       /* 0, or the error word with which a link or a queue ended */
    uint64_t error;                        /* for the error words of this node's ranks */
    char *blame;                           /* the gravest loss on another node, in words */
    enum failure_cause blamed;
    bool severed; /* the other nodes count this one as lost */

    struct ties *ties;
    struct gather *gather;
};

/* For a communicator that has just formed, with sites that are whole and this node's among them. */
void cluster_start(struct comm *comm, Ferry__Site *const *sites, size_t count, uint32_t own);

/* For one that formed under an earlier daemon. Its other nodes have given this one up. */
void cluster_start_severed(struct comm *comm);

/* Takes NULL. */
void cluster_free(struct cluster *cluster);

/* Tells a rank that is seated late what the others were told. */
void cluster_brief(const struct cluster *cluster, const struct member *member);

/* A rank of this node is gone. Other nodes are not told while its messages have yet to land. */
void cluster_note_departure(struct cluster *cluster, uint32_t rank, enum failure_cause cause);

/* As other nodes are told it. */
enum failure_cause cause_abroad(enum failure_cause cause);

/* Returns NULL, or what is wrong with the message. */
const char *cluster_hear(struct cluster *cluster, const Ferry__Departures *departures);

/* Gives up a node, unless all its ranks are gone. */
void cluster_lose(struct cluster *cluster, uint32_t lost, const char *why, bool silent);

/* A link or a queue has ended over a lost rank or node, which fails the communicator on all nodes. */
void cluster_note_breach(struct cluster *cluster, uint64_t word);

/* Whether a sound communicator of that user spans nodes from this address, or has ranks under that daemon. */
bool clusters_use_address(uid_t uid, struct address address);
bool clusters_reach_daemon(uid_t uid, uint64_t identity);

struct summons cluster_summons(const struct cluster *cluster, uint32_t callee,
                               Ferry__Greeting__Purpose purpose);
