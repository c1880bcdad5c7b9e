/*
 * Confirms that a rank has left. After an abort that also says that its neighbours write its windows no more:
 * they start no put once they have been told, so the answer is put off for the copies that they have begun.
 */
#pragma once

#include "daemon/comm.h"

/* `aborted` is the communicator that the rank has just aborted, or else NULL. */
void farewell_give(struct client *client, uint64_t number, const struct comm *aborted);

void farewells_forget(const struct client *client);
