/* Where a daemon listens: the rules that the library, ferryd and ferryctl share. */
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

/* What fails below returns a negative errno, and says why in `reason`, which has LOCATION_ERROR_BYTES. */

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

/* Shows, for as long as this process and its children live, that a daemon serves the place. Needs no file. */
void location_mark(const struct location *location);

/* If a daemon serves the place and its socket has been removed, waits up to 2 s until it has a new one. */
void location_await_restore(const struct location *location);

struct location_file location_file(const struct location *location, const char *suffix);

/* The socket's address by way of the open folder, whose own path may be too long for an address. */
struct sockaddr_un location_address(const struct location *location, int folder);
