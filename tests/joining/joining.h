/* What the tests of joining share. They call the public API, on host. */
#pragma once

#include "tests/support/clock.h"
#include "tests/support/context.h"
#include "tests/support/ferryctl.h"
#include "tests/support/process.h"
#include "tests/support/sandbox.h"

#include <criterion/criterion.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TEST_SECONDS = 120, SOON = 20 /* seconds, on a loaded machine */ };

void host_choose(void);

/* Collective: an id that rank `creator` makes. */
ncclUniqueId id_from(struct rank *rank, int creator);

/* Checks an AllReduce, and destroys the communicator. */
void comm_finish(ncclComm_t comm);

/* Waits while a non-blocking call is in progress, and returns its result. */
ncclResult_t comm_await(ncclComm_t comm);

/* Whether this node's daemon listens for other daemons. */
bool daemon_listens(void);

/* How many ranks this node's daemon shows as joining its first communicator. */
int ranks_joining(void);

/* A loopback port that stays free for sockets with SO_REUSEADDR, and that the kernel gives to no other. */
int port_pick(void);

/* Whether a socket with SO_REUSEADDR can listen at that loopback port. */
bool port_is_free(int port);
