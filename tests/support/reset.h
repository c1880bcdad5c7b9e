/* Resets the connections of one of the test's own daemons, which takes root. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

/*
 * Disconnects established TCP sockets, so that both ends see a reset: those whose number, modulo 64, is a bit
 * of `chosen`. Returns how many.
 */
int connections_reset(pid_t daemon, uint64_t chosen);

/* The same for all of them, so that both ends see a close, as they do once a write has taken the reset. */
int connections_shut_down(pid_t daemon);
