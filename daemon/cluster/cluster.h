/* A communicator that has formed over several nodes: where its ranks are, and which of them are gone. */
#pragma once

#include "daemon/cluster/data_sockets.h"
#include "daemon/cluster/tree.h"
#include "daemon/core/comm.h"
#include "daemon/peer/connection.h"

struct node_info {
    uint64_t identity;
    struct address address;
    struct alternates alternates;
    uint64_t started;   /* of the latest daemon that this node has met there, or 0 */
    uint32_t path;      /* on which this node last opened a control link to it (see struct connect_request) */
    uint32_t resets;    /* of control links in a row, with nothing received in between */
    uint32_t data_path; /* on which its data sockets are dialled first */
    int64_t
        quiet_until; /* until then, reconnecting only returns to its first address, and gives no warning */
    char *host;
    uint32_t *ranks, size; /* ascending */
    uint32_t live;         /* ranks that are not gone */
    bool lost;             /* it became unreachable while it had live ranks */
};

struct cluster {
    struct comm *comm;
    uint32_t node, nodes;
    struct node_info *node_info;
    uint32_t *ranks_by_node; /* holds each node's `ranks` */

    /* This node's place in the tree. */
    uint32_t parent;
    struct subtree subtree;
    uint32_t subtree_live; /* ranks in it that are not gone */

    /* By rank. */
    uint32_t *node_of;
    int *pids;
    uint64_t *processes;
    uint8_t *gone; /* 0, or an enum failure_cause from FAILURE_PEER_ABORTED on */

    uint32_t *departures, departure_count; /* ranks, in the order that this node learnt of them */
    uint32_t *failures, failure_count;     /* the same for ranks that have failed (fail_seq.h) */
    uint64_t link_error;                   /* 0, or the error word with which a data link or a queue failed */
    uint64_t error;                        /* 0, or the error word for this node's ranks */
    char *error_text;                      /* describes the most severe departure on another node */
    enum failure_cause error_cause;
    bool isolated; /* the other nodes count this one as lost */

    struct control_links *control_links;
    struct allgather_state *allgather;
};

/* The cluster's calls to the layers above, mostly to the data plane. server/events.c fills it in. */
extern struct cluster_events {
    /* Whether the data plane still has work for the communicator, or puts of a departed local rank to
     * deliver. */
    bool (*is_active)(const struct comm *comm);
    bool (*is_delivering)(const struct comm *comm, uint32_t rank);
    /* A data socket to the node is open, or could not be opened, or a local limit refused one. */
    void (*connected)(struct comm *comm, const struct data_socket *socket);
    void (*connect_failed)(struct comm *comm, const struct data_socket *socket, const char *why);
    void (*refused)(struct comm *comm, uint32_t node, const char *why);
    /* The node is lost, or has answered a probe after a silence. */
    void (*unreachable)(struct comm *comm, uint32_t node, const char *why);
    void (*recovered)(struct comm *comm, uint32_t node);
    /* An address of the node has answered. Returns whether the data sockets are being replaced. */
    bool (*rerouted)(struct comm *comm, uint32_t node, enum route_action action, bool fails_over);
    void (*rank_gone)(struct comm *comm, uint32_t rank, enum failure_cause cause);
    /* Handles a message from another node. Returns NULL, or the protocol error. */
    const char *(*missing_ranks)(struct comm *comm, uint32_t sender, const Ferry__MissingRanks *message);
} cluster_events;

static inline bool cluster_subtree_has(const struct cluster *cluster, uint32_t other)
{
    return other >= cluster->subtree.first && other < cluster->subtree.end;
}

/* For a communicator that has just formed. `own` is this node's index in `nodes`. */
void cluster_start(struct comm *comm, Ferry__NodeInfo *const *nodes, size_t count, uint32_t own);

/* Follows that under a new daemon. `departures` is a copy of a status page's STATUS_REMOTE_DEPARTURES. */
void cluster_restore_departures(struct cluster *cluster, ProtobufCBinaryData departures);

/* For a communicator that formed under an earlier daemon, and cannot be resumed. */
void cluster_start_isolated(struct comm *comm, const char *why);

/* Gives up all other nodes, because a limit of this daemon keeps it from connecting to them. */
void cluster_refuse(struct cluster *cluster, const char *refusal);

/* Takes NULL. */
void cluster_free(struct cluster *cluster);

/* Writes the failures so far into the status page of a rank that connects late. */
void cluster_replay_failures(const struct cluster *cluster, const struct local_rank *local_rank);

/* Records a local rank's departure. Other nodes are told only once its puts have been delivered. */
void cluster_note_departure(struct cluster *cluster, uint32_t rank, enum failure_cause cause);

/* Applies another node's update. Returns NULL, or the protocol error. */
const char *cluster_receive_update(struct cluster *cluster, const Ferry__FailureUpdate *update);

/* Marks a node as lost, unless all its ranks are gone already. */
void cluster_lose_node(struct cluster *cluster, uint32_t lost, const char *why, bool silent);

/* Likewise for a silent daemon, in each communicator of the job. */
void clusters_lose_daemon(uint64_t job, uint64_t identity, const char *why);

/* Whether a healthy multi-node communicator of that user uses this local address. */
bool clusters_use_address(uid_t uid, struct address address);

/* A live node of such a communicator with that daemon, or NULL. */
const struct node_info *clusters_find_daemon(uid_t uid, uint64_t identity);

struct connect_request cluster_connect_request(const struct cluster *cluster, uint32_t target,
                                               Ferry__PeerHello__Purpose purpose);
