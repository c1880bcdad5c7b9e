/* The all-gather through which ranks swap set-up data and descriptors. */
#pragma once

#include "daemon/comm.h"

const char *exchange_serve_share(struct client *client, const Ferry__Share *message, struct frame_fds *fds);
const char *exchange_serve_received(struct client *client, uint64_t number);

/* Takes the step, if any, that the state of the seats now allows. */
void exchange_advance(struct comm *comm);

/* Notes that a rank finished `rounds` exchanges under an earlier daemon. */
void exchange_resume(struct comm *comm, uint64_t rounds);

/* A rank of this node, counted there, that the exchange of `member` still needs. Else the node's size. */
uint32_t exchange_awaited(const struct member *member);

/* Whether the exchange under way needs the rank in this seat to enter it, or to read its result. */
bool exchange_awaits_seat(const struct comm *comm, uint32_t seat);

/* Whether the member is in an exchange across nodes that some rank has yet to enter. */
bool exchange_awaits_nodes(const struct member *member);

void exchange_forget(struct member *member);
