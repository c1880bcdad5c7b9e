/*
 * Bootstrap across nodes. The *root* is the daemon named in the unique id. Every daemon reports its ranks to
 * the root as they join, and once all have, the root distributes the rank table (rank_table.h). The
 * connections then close, since the root need not have a rank itself.
 */
#pragma once

#include "daemon/core/comm.h"
#include "daemon/peer/connection.h"

/* The root's side, in root.c. */

/* Adds a rank of the root's own node, which gave `ranks` as nranks. May form or fail the communicator. */
void root_add_local_rank(struct local_rank *local_rank, uint32_t ranks);

/* Takes over a joining node's socket. */
void root_accept(struct comm *comm, const Ferry__PeerHello *hello, int socket);

/* Sends the communicator's `failure`, if any, to the other nodes, and frees the root's state. */
void root_end(struct comm *comm);

/* Iterates over the other nodes that have ranks waiting. Start with a NULL cursor. */
const Ferry__NodeInfo *root_next_node(const struct comm *comm, const void **cursor);

/* A bit for each rank that has joined. At least one has. */
const uint64_t *root_joined_ranks(const struct comm *comm);

/* The other nodes' side, in root_client.c. */

/* Connects to the root, once per communicator. */
void root_client_open(struct comm *comm, const Ferry__Join *join);
void root_client_add_rank(const struct local_rank *local_rank);

/* The request with which to ask the root which ranks have joined. */
struct connect_request root_query_request(const struct comm *comm);

/* Asks the root which ranks have not joined. Returns false if the root has not been reached. */
bool root_client_ask_missing(const struct comm *comm);

/* Such as "host a, pid 4711", for the caller to free. NULL for NULL. */
char *creator_describe(const Ferry__IdCreator *creator);

/* Describes a failure to connect to a root, for the caller to free. `creator` may be NULL. */
char *root_describe_unreachable(const struct connect_request *request, const char *creator,
                                const struct conn_loss *loss);

/* Sends the communicator's `failure`, if any, to the root, and frees this side's state. */
void root_client_end(struct comm *comm);

/*
 * spare_ids.c: the ids of ncclCommInitRankScalable after the first. Ranks join under the first only, but the
 * join must fail if another id's creator dies, and that id's root must learn when to stop listening.
 */

/* Connects to the roots of the join's spare ids. */
void spare_ids_watch(struct comm *comm, const Ferry__Join *join);

/* Tells those roots that the communicator has formed or failed. */
void spare_ids_withdraw(struct comm *comm);

/* For both sides. */

/* The message that reports a local rank to the root. It points into itself and into the communicator. */
struct rank_joined_msg {
    Ferry__RankJoined message;
    Ferry__NodeInfo node_info;
    Ferry__RankInfo rank_info, *ranks;
};
void rank_joined_describe(const struct local_rank *local_rank, struct rank_joined_msg *joined);

/* Sends the communicator's `failure`, if any, and closes. NULL stands for one that has ended. */
void conn_close_with_refusal(struct peer_conn *conn, const struct comm *comm);

/* Likewise, for a connection that has taken part in the join. */
void conn_end_join(struct peer_conn *conn, const struct comm *comm);
