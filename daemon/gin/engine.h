/* The GIN engine, as the control thread sees it. A communicator's part is made when it is first needed. */
#pragma once

#include "daemon/comm.h"

/* What daemon/peers tells it, of a communicator that has formed. */

/* Takes over a socket that this node or `node` dialled. One that is early must wait until the forming. */
void engine_connected(struct comm *comm, uint32_t node, uint32_t tag, int socket);

/* This daemon had no room for a socket to the node. Fails the link, naming the limit. */
void engine_refused(struct comm *comm, uint32_t node, const char *refusal);

/* A silent node has answered a new call, so the queues that wait for it get the time that TCP may need. */
void engine_extend_timeouts(struct comm *comm, uint32_t node);

/* A dial failed, or the node is silent or has lost its daemon. Fails what is in flight to it. */
void engine_unreachable(struct comm *comm, uint32_t node, const char *why);

/*
 * A rank that is not connected here is gone: by FAILURE_ABORTED, FAILURE_DIED, or FAILURE_NONE if it
 * destroyed its communicator, by when its puts have landed. This settles descriptors that name the rank, and
 * sets no other rank's error word.
 */
void engine_note_departure(struct comm *comm, uint32_t rank, enum failure_cause cause);

/* For member_free(), before the status page goes. The links close soon after the last rank. */
void engine_forget(struct member *member, enum failure_cause cause);

/* Whether a rank of this node that has left has messages yet to land. peers_note_delivered() follows. */
bool engine_is_delivering(const struct comm *comm, uint32_t rank);

/* Whether the communicator has a rank here, or one that is delivering. */
bool engine_serves(const struct comm *comm);

/* What the rest of the daemon calls. */

const char *engine_serve(struct client *client, const Ferry__NetworkCall *message, struct frame_fds *fds);

/* Each sends one page of a report. A member's queues are one, and NULL gives the last. */
void engine_report_nics(struct client *viewer, uint64_t cursor);
void engine_report_queues(struct client *viewer, const struct member *member);

/* Drops a segment's reference to its mapping, if any. */
struct mapping;
void mapping_put(struct mapping *mapping);
