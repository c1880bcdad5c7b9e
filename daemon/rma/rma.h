/*
 * The control thread's interface to the RMA layer, which executes ranks' puts, gets and signals. Its state
 * for a communicator is created on first use.
 */
#pragma once

#include "daemon/cluster/data_sockets.h"

/* Cluster events, for a communicator that has formed. */

/* Takes over a socket that either node dialled. The caller holds back any that arrive before forming. */
void rma_connected(struct comm *comm, const struct data_socket *socket);

/* A limit of this daemon refused a socket to the node. Fails the link, naming the limit. */
void rma_refused(struct comm *comm, uint32_t node, const char *refusal);

/* A silent node has accepted a new connection. Gives waiting queues time for TCP to retransmit. */
void rma_extend_timeouts(struct comm *comm, uint32_t node);

/* As in struct cluster_events. */
bool rma_rerouted(struct comm *comm, uint32_t node, enum route_action action, bool fails_over);

/* The node is silent or has lost its daemon. Fails what is in flight to it. */
void rma_unreachable(struct comm *comm, uint32_t node, const char *why);

/* The same for a dial that failed, if the link needs it. */
void rma_connect_failed(struct comm *comm, const struct data_socket *socket, const char *why);

/*
 * A rank that is not connected here is gone. `cause` is FAILURE_ABORTED, FAILURE_DIED, or FAILURE_NONE if it
 * destroyed its communicator, in which case its puts have landed. WQEs that name the rank are dropped or
 * failed, but no other rank's error word is set.
 */
void rma_note_departure(struct comm *comm, uint32_t rank, enum failure_cause cause);

/* Call before a rank's status page is unmapped. The links close soon after the last rank leaves. */
void rma_forget(struct local_rank *local_rank, enum failure_cause cause);

/* Whether a local rank that has left still has messages in flight. The cluster is told when they land. */
bool rma_is_delivering(const struct comm *comm, uint32_t rank);

/* Whether the communicator has a local rank that is present, or whose messages or buffered sends remain. */
bool rma_serves(const struct comm *comm);

/* Requests and reports. */

const char *rma_serve(struct client *client, const Ferry__NetworkCall *message, struct frame_fds *fds);

/* Each sends one page of a report. One rank's queues are a page, and NULL gives the last page. */
void rma_report_nics(struct client *viewer, uint64_t cursor);
void rma_report_queues(struct client *viewer, const struct local_rank *local_rank);

/* Whether the rank's queues are empty, and not still to be reopened after a restart.
 * *completed is set to the work that they have done. */
bool rma_rank_is_idle(const struct local_rank *local_rank, uint64_t *completed);

enum { LINK_SAMPLES = 64 };

/* Samples the totals of each pair of NICs that has carried something since the last call. */
void rma_sample_links(const struct comm *comm);

/* Describes each such pair with its last LINK_SAMPLES samples. A report lasts only for the call. */
void rma_visit_links(const struct comm *comm, void (*visit)(void *context, Ferry__LinkReport *link),
                     void *context);

/* Returns static storage, or NULL if there has been no failover. */
Ferry__PathsReport *rma_report_paths(const struct comm *comm);

/* Drops a segment's reference to its mapping, if any. */
struct segment_mapping;
void mapping_put(struct segment_mapping *mapping);
