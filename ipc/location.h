/* The location of a daemon's socket. The library, ferryd and ferryctl all find it by these rules. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/un.h>

#include "ipc/version.h"

#define LOCATION_SYSTEM_FOLDER "/run/ferry"

enum { LOCATION_NAME_BYTES = 72, LOCATION_ERROR_BYTES = 1024 };

/* The daemon's files are FOLDER/NAME.vN.sock, .lock and .log, where N is the protocol's version. */
struct location {
    enum { LOCATION_SYSTEM, LOCATION_CHOSEN, LOCATION_DEFAULT } kind;
    char folder[PATH_MAX]; /* absolute */
    char name[LOCATION_NAME_BYTES];
};

struct location_file {
    char text[LOCATION_NAME_BYTES + 12];
};

/* On failure these return a negative errno, and write a message to `reason` (LOCATION_ERROR_BYTES). */

/* The daemon that this process's settings and environment select. */
int location_find(struct location *location, char *reason);

/* As location_find(), but never the system's. */
int location_find_private(struct location *location, char *reason);

/* Makes the folder, for this user alone, unless it exists. The default folder's path may change. */
int location_make(struct location *location, char *reason);

/* Returns a descriptor of the folder. */
int location_open(const struct location *location, char *reason);

/* Returns a connected, non-blocking socket. -ECONNREFUSED means that the folder is there and no daemon is. */
int location_connect(const struct location *location, char *reason);

/* Whether a system daemon of another version has a socket. If so, it gives the file's path. */
bool location_find_other_version(char path[static PATH_MAX]);

/* Marks the location as served for as long as this process or its children live. The mark needs no file. */
void location_mark(const struct location *location);

/* If the location is marked and its socket was removed, waits up to 2 s for the daemon to make a new one. */
void location_await_restore(const struct location *location);

/* The scheduler's ids for this process's job, such as "4711.0", or "". Returns whether it is a Slurm step. */
bool location_job(char ids[static PATH_MAX]);

/* The length of a daemon's name without the part that names its job. */
size_t location_machine_length(const char *name);

/* Whether `other` is a valid name for the daemon of another job on the same machine. */
bool location_is_sibling(const char *own, const char *other);

struct location_file location_file(const struct location *location, const char *suffix);

/* The socket's address through /proc/self/fd, since the folder's own path may not fit in a sockaddr_un. */
struct sockaddr_un location_address(const struct location *location, int folder);
