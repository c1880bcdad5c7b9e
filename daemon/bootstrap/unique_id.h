/* The unique ids whose root is this daemon: who created each, and how long to listen for other daemons. */
#pragma once

#include "daemon/peer/listener.h"

const char *ids_serve_create(struct client *client, const Ferry__CreateId *create);

/* For a closing client: fails its ids' unformed communicators, unless it exited normally. */
void ids_forget(struct client *client);

/* Records a local rank's request to join a communicator that has not formed. */
void id_note_join(struct comm *comm, const Ferry__Join *join);

/* Replaces the communicator's listener, and closes those at its alternates. Takes over the reference. */
void id_set_listener(struct comm *comm, struct peer_listener *listener);

/* Closes the listener, now or on a timer, if it is no longer needed. Call it after any change of state. */
void id_update(struct comm *comm);

/* Fails a spare id of ncclCommInitRankScalable, whose ranks have joined under another id. */
void id_withdraw(struct comm *comm);

/* A daemon of another version tried to join. As that is unauthenticated, it only starts a timeout. */
void id_note_other_version(struct comm *comm, uint32_t version);

void id_free(struct comm *comm);
