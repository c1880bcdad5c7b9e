/* The daemon's top layer, which accepts clients and connects the layers below to each other. */
#pragma once

#include "daemon/core/client.h"
#include "ipc/location.h"

/* events.c: installs the tables through which lower layers call higher ones. Call it first. */
void events_install(void);

/* listener.c: accepts clients on a listening, non-blocking socket. With `watch_files`, it recreates the
 * daemon's files if they are removed, and the daemon then exits once its clients have closed. */
void listener_start(int socket, bool watch_files);

/* exit_wait.c */
const char *exit_wait_serve(struct client *client, bool for_sends);
void exit_wait_forget(const struct client *client);

/* requests.c */
extern const struct client_handlers request_handlers;

/* runtime_files.c: the daemon's lock, socket and log. */

/* Takes the lock and binds the socket, which other users may use only under a system daemon. Returns the
 * socket, -EWOULDBLOCK if another daemon holds the lock, or another negative errno with `errmsg`. */
int runtime_files_create(const struct location *location, char *errmsg);

/* Sends stdout and stderr to the log's file, now and after each runtime_files_restore(). */
void runtime_files_open_log(void);

/* Whether the lock or the socket has been removed or replaced. */
bool runtime_files_are_lost(void);

/* Recreates the files and their folder. Returns the new socket, or a negative errno. */
int runtime_files_restore(void);

/* Removes the socket. After a clean-up, it removes all that runtime_files_restore() made. */
void runtime_files_remove(void);
