/* What the tests of several nodes share. Nodes are emulated, and their daemons talk over loopback. */
#pragma once

#include "tests/daemon/fixture.h"

/* Waits until the member's page says that a rank of another node is gone, and returns how. */
enum remote_departure remote_await(const struct member *member, int rank);
enum remote_departure remote_departure(const struct member *member, int rank);

uint64_t error_await(const struct member *member);
uint64_t error_word(const struct member *member);

/* Tries an exchange that is expected to fail. */
ncclResult_t exchange_try(struct member *member);

/* The pids of each rank's daemon, which last for the job. Collective. */
const pid_t *daemons_share(struct rank *rank);

/* How many ranks `ferryctl comms` shows as joining the first communicator. */
int ranks_joining(void);

/* The port at which this node's daemon listens, if it is one. */
int daemon_port(void);

/* A loopback socket that is bound to a port of the kernel's choice, and does not listen. */
int port_reserve(int *port);

/* Skips the test unless the loopback interface has ::1. */
void ipv6_require(void);
