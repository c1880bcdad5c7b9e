/*
 * The connections over which a communicator's daemons send allgathers, failure updates and heartbeats.
 *
 * Each node connects to its parent in the tree (tree.h), and forwards new failures on all its links. When the
 * root of a subtree has no ranks left or is silent, the subtree's next node takes its place. A parent also
 * connects to children that have not connected to it, so that every live node is watched by another.
 *
 * A link that is reset or stalls is replaced, over another interface if need be. Each end starts a new link
 * by sending all that the other may lack, so no message needs an acknowledgement. That also serves a node
 * whose daemon is restarted.
 *
 * A node whose own ranks are gone stays until its whole subtree's are, and a lower node has sent that back.
 * Otherwise nodes that leave together could drop each other's last updates.
 */
#pragma once

#include "daemon/cluster/cluster.h"

struct control_links *control_links_new(struct cluster *cluster);

/* Connects to the parent. The cluster's node table must be filled in. */
void control_links_start(struct control_links *links);

/* What has been sent is still delivered. */
void control_links_free(struct control_links *links);

/* On the next loop iteration, sends failure updates and replaces lost links. That may free the cluster. */
void control_links_schedule(struct control_links *links);

/* For a silent node that has answered a probe. */
void control_links_extend_timeouts(struct control_links *links, uint32_t node);

/* These send to the parent and the children that the node had when the communicator formed. */
void control_links_send_up(struct control_links *links, const struct msg_batch *batch);
void control_links_send_down(struct control_links *links, const struct msg_batch *batch);

/* Sends on every link but those to node `except`. */
void control_links_send_all(struct control_links *links, const struct msg_batch *batch, uint32_t except);

/* Takes over an accepted socket. The communicator has formed, but its cluster may have been freed. */
void control_links_accept(struct comm *comm, const Ferry__PeerHello *hello, int socket);
