/* Where a daemon listens: the rules that the library, ferryd and ferryctl share. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/un.h>

#define PLACE_SYSTEM_FOLDER "/run/ferry"

enum { PLACE_NAME_BYTES = 72, PLACE_FAULT_BYTES = 1024 };

/* The daemon's files are FOLDER/NAME.sock, .lock and .log. */
struct place {
    enum { PLACE_SYSTEM, PLACE_CHOSEN, PLACE_DEFAULT } kind;
    char folder[PATH_MAX]; /* absolute */
    char name[PLACE_NAME_BYTES];
};

struct place_file {
    char text[PLACE_NAME_BYTES + 8];
};

/* What fails below returns a negative errno, and says why in `fault`, which has PLACE_FAULT_BYTES. */

/* The daemon that this process's settings and environment select. */
int place_find(struct place *place, char *fault);

/* As place_find(), but never the system's. */
int place_find_private(struct place *place, char *fault);

/* Makes the folder, for this user alone, unless it exists. */
int place_make(const struct place *place, char *fault);

/* Returns a descriptor of the folder. */
int place_open(const struct place *place, char *fault);

/* Returns a connected, non-blocking socket. -ECONNREFUSED means that the folder is there and no daemon is. */
int place_connect(const struct place *place, char *fault);

struct place_file place_file(const struct place *place, const char *suffix);

/* The socket's address by way of the open folder, whose own path may be too long for an address. */
struct sockaddr_un place_address(const struct place *place, int folder);
