/* Checks, on the host, the operations of a rank that ran ahead of their peers: see kernels/run_ahead.h. */
#pragma once

#include "kernels/arena.h"
#include "nccl.h"

struct device;
struct status_page;

/* The last two are as the rank's executor addresses them. */
struct backlog {
    struct device *device;
    struct status_page *status;
    const struct arena_layout *layout;
    uint32_t rank;
    bool sizes_may_differ;
    const char *arena;
    const struct channel_counters *counters;
};

/* The executor must be idle. A mismatch sets the error word. *pending says whether some peer has yet to come.
 */
ncclResult_t backlog_check(const struct backlog *backlog, bool *pending);
