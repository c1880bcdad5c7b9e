/* Asks a communicator's other nodes about their ranks, for ferryctl. */
#pragma once

#include "daemon/comm.h"
#include "daemon/peers/wire.h"

/* Sends the viewer what is known of other nodes' ranks, then their answers, and then a report with `next`. */
void survey_start(struct client *viewer, const struct comm *comm, uint64_t next);
bool survey_is_running(const struct client *viewer);
void survey_forget(struct client *viewer);

/* Takes over a caller's socket. The root of a communicator that is forming also tells of the other nodes. */
void survey_answer(const struct comm *comm, const Ferry__Greeting *greeting, int socket);
