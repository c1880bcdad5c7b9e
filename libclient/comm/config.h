/* What Ferry uses of an ncclConfig_t, after the settings that override it, and of an ncclCollConfig_t. */
#pragma once

#include <stdbool.h>

#include "ipc/limits.h"
#include "nccl.h"

struct comm_config {
    bool blocking;
    bool zero_ctas; /* NCCL_CTA_POLICY_ZERO */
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

struct call_config {
    uint8_t max_channels;   /* 0 for no limit */
    void *launch_event;     /* or NULL */
    const char *algorithms; /* the same */
    bool forces_algorithms;
    bool has_policy, zero_ctas;
};

/* Takes the structure of any release of NCCL. */
ncclResult_t call_config_read(const ncclCollConfig_t *given, const char *call, struct call_config *config);
