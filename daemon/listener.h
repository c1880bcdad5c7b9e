/* The accepting of clients, and the rules for when the daemon exits. */
#pragma once

#include <stdbool.h>

/* Accepts clients on a listening, non-blocking socket. */
void listener_start(int socket);

/* If the daemon's files are removed, makes them again for the clients that it has, and retires. */
void listener_watch_files(void);

/* Ends the loop as soon as there is no client and no other reason to stay. */
void listener_retire(void);

/* Says whether there are clients now. A private daemon that has none for long ends its loop. */
void listener_note_clients(bool any);

/* Counts, up or down, the other reasons to stay. */
void listener_hold(bool held);

/* Called as a client goes: idleness does not end the daemon within this time. A signal or a clean-up does. */
void listener_stay(int milliseconds);
