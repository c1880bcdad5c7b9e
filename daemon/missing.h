/* Tells a rank that has waited long in a join or an exchange which ranks it is waiting for. */
#pragma once

#include "daemon/comm.h"
#include "daemon/peers/channel.h"

/* The answer comes at once, later, or not at all if the wait ends or another daemon is silent. */
const char *missing_serve_query(struct client *client, uint64_t number);

/* At the root: answers another node's question about a join. */
void missing_answer(const struct comm *comm, struct channel *channel);

/* Passes an answer on to this node's ranks that have asked. */
void missing_deliver(struct comm *comm, const char *ranks);

/* Takes another node's message about an exchange. Returns NULL, or what is wrong with it. */
const char *missing_hear(struct comm *comm, const Ferry__MissingRanks *message);

void missing_free(struct comm *comm);
