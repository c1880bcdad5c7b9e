/* The daemon's lock, socket and log in its folder. */
#pragma once

#include <stdbool.h>

#include "ipc/place.h"

/*
 * Takes the place's lock and binds its socket, which other users may reach only if it is the system's.
 * Returns the socket, -EWOULDBLOCK if another daemon has the place, or another errno with a `fault`.
 */
int runtime_files_create(const struct place *place, char *fault);

/* Sends stdout and stderr to the log's file, now and after each runtime_files_restore(). */
void runtime_files_open_log(void);

/* Whether the lock or the socket has been removed or replaced. */
bool runtime_files_are_lost(void);

/* Makes lost files again, and the folder too. Returns the new socket, or a negative errno. */
int runtime_files_restore(void);

/* Removes the socket. After a clean-up, it removes all that runtime_files_restore() made. */
void runtime_files_remove(void);
