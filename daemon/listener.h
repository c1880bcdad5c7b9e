/* The daemon's socket, and the rules for when the daemon exits. */
#pragma once

#include <stdbool.h>

#include "ipc/place.h"

/*
 * Takes the place's lock for life and binds its socket, which other users may reach only if it is the
 * system's. Returns the socket, -EWOULDBLOCK if another daemon has the place, or another errno with a
 * `fault`.
 */
int listener_claim(const struct place *place, char *fault);

/* Removes the claimed socket's file, if any. */
void listener_release(void);

/* Accepts clients on a listening, non-blocking socket, claimed or not. */
void listener_start(int socket);

/* Ends the loop as soon as there is no client. */
void listener_retire(void);

/* Says whether there are clients now. A private daemon that has none for long ends its loop. */
void listener_note_clients(bool any);

/* Counts, up or down, the other reasons to stay. */
void listener_hold(bool held);
