/* Checks, on the host, the operations of a rank that ran ahead of their peers: see kernels/run_ahead.h. */
#pragma once

#include "kernels/arena.h"
#include "nccl.h"

struct device;
struct member;
struct port;
struct rank_flags;
struct status_page;

/* `arena` and `counters` are as the rank's executor addresses them. */
struct backlog {
    struct device *device;
    struct status_page *status;
    const struct arena_layout *layout;
    uint32_t rank;
    bool sizes_may_differ;
    const char *arena;
    const struct channel_counters *counters;
    const struct port *port; /* as the host addresses it, with `first_failure`; NULL on one node */
    struct member *member;
    const struct rank_flags *flags; /* the flag page, or NULL */
};

/* The executor must be idle. A mismatch sets the error word. *pending says whether some peer has yet to come.
 */
ncclResult_t backlog_check(const struct backlog *backlog, bool *pending);
