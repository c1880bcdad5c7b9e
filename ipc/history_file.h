/*
 * The files in which ferryd keeps jobs for ferryctl: ROOT/history-UID/NAME.history. While a job runs, its
 * daemon holds an exclusive flock() on the file, so an unfinished one without a lock has lost its daemon.
 */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>

#include "ipc/hash.h"
#include "proto/history.pb-c.h"

#define HISTORY_SYSTEM_ROOT "/var/lib/ferry"
#define HISTORY_FOLDER_PREFIX "history-"
#define HISTORY_SUFFIX ".history"
#define HISTORY_MAGIC "FerryJob"

enum { HISTORY_VERSION = 1, HISTORY_MAX_BYTES = 64 << 20 };

/* Little-endian. A packed History (proto/history.proto) follows. All versions start with the first two. */
struct history_header {
    char magic[8];
    uint32_t version;
    uint32_t size;     /* of what follows */
    uint64_t checksum; /* its hash_bytes(), from 0 */
};

/* The root of a private daemon without FERRY_RUNTIME_DIR. Returns false if the user has no home. */
bool history_user_root(char root[static PATH_MAX]);

/* These append to a field of packed messages, and return its data, or NULL if memory is short. */
void *packed_append(ProtobufCBinaryData *field, const ProtobufCMessage *message);
void *packed_append_links(ProtobufCBinaryData *field, const Ferry__CommReport *piece);
