/* Where a daemon listens: the rules that the library, ferryd and ferryctl share. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/un.h>

#include "ipc/version.h"

#define PLACE_SYSTEM_FOLDER "/run/ferry"

enum { PLACE_NAME_BYTES = 72, PLACE_FAULT_BYTES = 1024 };

/* The daemon's files are FOLDER/NAME.vN.sock, .lock and .log, where N is the protocol's version. */
struct place {
    enum { PLACE_SYSTEM, PLACE_CHOSEN, PLACE_DEFAULT } kind;
    char folder[PATH_MAX]; /* absolute */
    char name[PLACE_NAME_BYTES];
};

struct place_file {
    char text[PLACE_NAME_BYTES + 12];
};

/* What fails below returns a negative errno, and says why in `fault`, which has PLACE_FAULT_BYTES. */

/* The daemon that this process's settings and environment select. */
int place_find(struct place *place, char *fault);

/* As place_find(), but never the system's. */
int place_find_private(struct place *place, char *fault);

/* Makes the folder, for this user alone, unless it exists. The default folder's path may change. */
int place_make(struct place *place, char *fault);

/* Returns a descriptor of the folder. */
int place_open(const struct place *place, char *fault);

/* Returns a connected, non-blocking socket. -ECONNREFUSED means that the folder is there and no daemon is. */
int place_connect(const struct place *place, char *fault);

/* Whether a system daemon of another version has a socket. If so, it gives the file's path. */
bool place_find_other_version(char path[static PATH_MAX]);

/* Shows, for as long as this process and its children live, that a daemon serves the place. Needs no file. */
void place_mark(const struct place *place);

/* If a daemon serves the place and its socket has been removed, waits up to 2 s until it has a new one. */
void place_await_restore(const struct place *place);

struct place_file place_file(const struct place *place, const char *suffix);

/* The socket's address by way of the open folder, whose own path may be too long for an address. */
struct sockaddr_un place_address(const struct place *place, int folder);
