/* Tells a rank that has waited long in a join or an allgather which ranks it is waiting for. */
#pragma once

#include "daemon/core/comm.h"
#include "daemon/peer/connection.h"

/* The reply may come later, or never if the wait ends or another daemon is silent. */
const char *missing_serve_query(struct client *client, uint64_t member_id);

/* At the root: answers another node's question about a join. */
void missing_answer(const struct comm *comm, struct peer_conn *conn);

/* Sends the list to the local ranks that have asked for it. */
void missing_deliver(struct comm *comm, const char *ranks);

/* Handles another node's message about an allgather. Returns NULL, or the protocol error. */
const char *missing_receive(struct comm *comm, uint32_t sender, const Ferry__MissingRanks *message);

void missing_free(struct comm *comm);
