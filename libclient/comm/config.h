/* What Ferry uses of an ncclConfig_t, with the settings that override it applied. */
#pragma once

#include <stdbool.h>

#include "ipc/limits.h"
#include "nccl.h"

struct comm_config {
    bool blocking;
    int min_blocks, max_blocks;
    int traffic_class; /* negative for the default */
    char name[LIMIT_NAME_BYTES];
    char network[LIMIT_NAME_BYTES]; /* the requested network; empty for any */
    const char *network_source;     /* the setting or field that requested it, for messages */
};

/* Takes the structure of any release of NCCL, or NULL for the defaults. `call` is for messages. */
ncclResult_t config_read(const ncclConfig_t *given, const char *call, struct comm_config *config);

/* For a child that is given no config. */
void config_inherit(const struct comm_config *parent, struct comm_config *config);
