/*
 * Distributes a new communicator's table of nodes and ranks. The root sends it to the top two levels of the
 * tree (cluster/tree.h), and tells each other node to fetch it from its parent. A node that cannot do so asks
 * the root after all. Each daemon then sends it to its own ranks.
 */
#pragma once

#include "daemon/core/comm.h"
#include "daemon/peer/connection.h"

/* For the root. Takes over the connections, which are by node and NULL for the root's own. */
void rank_table_distribute(Ferry__NodeInfo **nodes, struct peer_conn **conns, uint32_t count, uint8_t *salt);

/* Takes over the socket of a child that fetches the table. The communicator has a cluster. */
void rank_table_serve(const struct comm *comm, const Ferry__PeerHello *hello, int socket);

/*
 * For a root that has formed. Until the first all-gather, a node may join again because a daemon or a
 * connection was lost with the table. Returns whether it has taken over the socket.
 */
bool rank_table_accept_late(const struct comm *comm, const Ferry__PeerHello *hello, int socket);

/* Queues the table for a local rank. It is packed only as fast as the rank reads it. */
void rank_table_post(struct local_rank *local_rank);
