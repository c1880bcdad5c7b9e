/* What the data plane (daemon/rma) needs from the cluster. Call these from the control thread. */
#pragma once

#include "daemon/core/comm.h"

struct comm_layout {
    uint32_t ranks, nodes;   /* of the whole communicator */
    uint32_t node;           /* this one; every daemon numbers them alike */
    const uint32_t *node_of; /* by rank, or NULL if there is one node */
    const uint8_t *gone;     /* likewise: 0, or a cause from FAILURE_PEER_ABORTED on */
    uint64_t job;            /* equal for a communicator and its splits */
    int timeout_ms;          /* FERRY_PEER_TIMEOUT, if there are other nodes */
    const char *interface;   /* for data sockets, or empty */
};

/* The communicator must have formed. The caller copies what it keeps. */
struct comm_layout cluster_layout(const struct comm *comm);

/* A connection for the data plane. The cluster only passes on `tag` and `epoch`. */
struct data_socket {
    int fd;
    uint32_t node, tag, epoch;
    uint64_t started; /* of the daemon at the other end; a node's later daemon has a higher one */
};

/*
 * Opens an authenticated TCP connection to a node's daemon. Both daemons then get cluster_events.connected
 * with `tag`, or this one gets .connect_failed or .refused. Events come from the event loop, and only while
 * .is_active holds. A daemon that is being restarted is waited for.
 */
void data_socket_connect(struct comm *comm, uint32_t node, uint32_t tag, uint32_t epoch);

/* Takes over an accepted socket. */
void data_socket_accept(struct comm *comm, const struct data_socket *socket);

/* Records which daemon a connection has reached, and warns if it is a new one. */
void node_note_daemon(struct comm *comm, uint32_t node, uint64_t started);

enum route_action { ROUTE_NOTE, ROUTE_IF_STALLED, ROUTE_RECONNECT };

/*
 * For sockets to the node that have stalled. Finds an address of it that answers, for both ends' next data
 * sockets, and then calls cluster_events.rerouted. If that is an alternate, it does so again once the first
 * address answers.
 */
void data_route_search(struct comm *comm, uint32_t node);
bool data_route_is_alternate(const struct comm *comm, uint32_t node);

/* The data plane has failed a local rank, for which others may be waiting. Fails the other nodes too. */
void cluster_note_link_error(struct comm *comm, uint64_t word);

/* cluster_events.is_delivering has become false for the rank. */
void cluster_note_delivered(struct comm *comm, uint32_t rank);

/* cluster_events.is_active has become false. */
void cluster_note_idle(struct comm *comm);

/* Cancels the connects in progress, unless the data plane is still active for the communicator. */
void data_connects_cancel(struct comm *comm);

/*
 * For a node that has been silent for silence_warning_ms(). Has each local process print a warning, unless it
 * just has, and probes the node with new connections. When one succeeds, the node's timeouts are extended.
 */
void silence_warn(struct comm *comm, uint32_t silent_node);

/* Likewise warns that a new connection on `path` has got round a fault. `cause` follows the node's name. */
void reconnect_warn(struct comm *comm, uint32_t node, const char *cause, uint32_t path);

/* The same for RDMA, and once for all the nodes that one NIC has lost. Takes over `predicate`. */
void failover_warn(struct comm *comm, uint32_t node, char *predicate);
