/*
 * The connections over which a communicator's daemons exchange, tell of departures and watch each other.
 *
 * Each node is tied to the *hub*, at first node 0, and every daemon passes news on to all its ties. A node
 * that loses its hub calls the lowest that still has ranks, and that one becomes the hub. A hub stays when
 * its own ranks are gone, so that nodes which leave one after another do not each make the rest call again.
 */
#pragma once

#include "daemon/peers/cluster.h"

struct ties *ties_new(struct cluster *cluster);

/* Calls the hub. The cluster must have its sites. */
void ties_start(struct ties *ties);

/* What has been sent is still delivered. */
void ties_free(struct ties *ties);

/* Has news sent and ties mended on the next turn of the loop. That frees a cluster which is of no more use.
 */
void ties_stir(struct ties *ties);

/* For a silent node that has answered a new call. */
void ties_extend_timeouts(struct ties *ties, uint32_t node);

void ties_send(struct ties *ties, const struct bundle *bundle);

/* Takes over a caller's socket. The communicator has formed, and may have no cluster any more. */
void ties_admit(struct comm *comm, const Ferry__Greeting *greeting, int socket);
