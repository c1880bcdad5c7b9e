/*
 * The daemons know nothing of a rank until it joins. So while a child's ranks join, each watches the parent
 * for those that are never going to.
 */
#pragma once

#include "ipc/monotonic.h"
#include "libclient/comm/comm.h"

struct kin {
    const struct ncclComm *parent;
    uint64_t strangers[LIMIT_RANKS / 64]; /* a bit for each rank of the parent that is not in the child */
    bool conferred;                       /* all ranks of the parent had to meet first */
    struct stopwatch doubt;
};

static inline void kin_exclude(struct kin *kin, int rank)
{
    kin->strangers[rank / 64] |= 1ull << rank % 64;
}

/* For member_watch(). */
ncclResult_t kin_check(void *kin);
