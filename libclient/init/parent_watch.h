/* The daemons do not know a child's ranks until they join. So during a split, shrink or grow, each rank
 * watches the parent communicator, and fails if an expected rank departs before joining. */
#pragma once

#include "ipc/monotonic.h"
#include "libclient/comm/comm.h"

struct parent_watch {
    const struct ncclComm *parent;
    uint64_t excluded[LIMIT_RANKS / 64]; /* a bit for each rank of the parent that is not in the child */
    bool after_allgather; /* the call began with an all-gather among all of the parent's ranks */
    struct stopwatch suspect_timer;
};

static inline void parent_watch_exclude(struct parent_watch *watch, int rank)
{
    watch->excluded[rank / 64] |= 1ull << rank % 64;
}

/* The callback for member_watch(). */
ncclResult_t parent_watch_check(void *watch);
