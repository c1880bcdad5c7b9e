/*
 * The daemons know nothing of a rank until it joins. So while a child's ranks join, each watches the parent
 * for those that are never going to.
 */
#pragma once

#include "ipc/monotonic.h"
#include "libclient/comm/comm.h"

struct parent_watch {
    const struct ncclComm *parent;
    uint64_t excluded[LIMIT_RANKS / 64]; /* a bit for each rank of the parent that is not in the child */
    bool after_exchange;                 /* all ranks of the parent had to meet first */
    struct stopwatch suspect_timer;
};

static inline void parent_watch_exclude(struct parent_watch *watch, int rank)
{
    watch->excluded[rank / 64] |= 1ull << rank % 64;
}

/* For member_watch(). */
ncclResult_t parent_watch_check(void *watch);
