/*
 * The connections over which a communicator's daemons send allgathers, failure updates and heartbeats.
 *
 * Each node connects to the *coordinator*, at first node 0, and every daemon forwards new failures on all its
 * links. A node that loses its coordinator connects to the lowest node that still has ranks, which takes
 * over. A coordinator stays after its own ranks are gone, so that nodes leaving one by one do not cause a
 * reconnection each.
 */
#pragma once

#include "daemon/cluster/cluster.h"

struct control_links *control_links_new(struct cluster *cluster);

/* Connects to a coordinator, or becomes it. The cluster's node table must be filled in. */
void control_links_connect(struct control_links *links);

/* What has been sent is still delivered. */
void control_links_free(struct control_links *links);

/* On the next loop iteration, sends failure updates and reconnects lost links. That may free the cluster. */
void control_links_schedule(struct control_links *links);

/* For a silent node that has answered a probe. */
void control_links_extend_timeouts(struct control_links *links, uint32_t node);

void control_links_send(struct control_links *links, const struct msg_batch *batch);

/* Takes over an accepted socket. The communicator has formed, but its cluster may have been freed. */
void control_links_accept(struct comm *comm, const Ferry__PeerHello *hello, int socket);
