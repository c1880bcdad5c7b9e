/* Decides whether a rank's departure from the parent means that the child can never be initialized. */
#include "libclient/init/parent_watch.h"

#include <sys/param.h>

#include "ipc/settings.h"
#include "ipc/status_departure.h"
#include "libclient/comm/failure.h"

enum { SPLIT_TIMEOUT_MS = 10000 };

/* Returns one of the FAILURE_PEER_ causes, or FAILURE_NONE if the rank has not departed. */
static enum failure_cause departure_of(const struct ncclComm *comm, int rank)
{
    const struct member_peer *peer = member_peer(comm->member, rank);

    if (peer->node != member_peer(comm->member, comm->rank)->node) {
        uint64_t word = __atomic_load_n(STATUS_REMOTE_DEPARTURES(comm->status) + rank / 32, __ATOMIC_ACQUIRE);
        uint32_t how = word >> rank % 32 * 2 & 3;
        return how ? FAILURE_PEER_ABORTED + how - REMOTE_ABORTED : FAILURE_NONE;
    }
    if (!(__atomic_load_n(&comm->status->departed, __ATOMIC_ACQUIRE) >> peer->local_rank & 1))
        return FAILURE_NONE;
    return failure_cause_remote(comm->status->departures[peer->local_rank]);
}

static ncclResult_t absence_report(const struct ncclComm *parent, int rank, enum failure_cause cause)
{
    return error_set(ncclRemoteError, "the new communicator cannot form, because in its parent %s %s",
                     rank_label(parent, rank).text, failure_cause_text(cause));
}

/*
 * No rank can finish the child's init while this one is still joining, so an expected rank that has departed
 * will never join. Two cases are uncertain, and fail only after a timeout:
 *
 * 1. A rank that is only unreachable through the parent may still join. It gets FERRY_PEER_TIMEOUT.
 * 2. In a split, an excluded rank's failure may have ended the call on an expected rank. All ranks have
 *    entered the call by then, so a short timeout is enough.
 */
ncclResult_t parent_watch_check(void *opaque)
{
    struct parent_watch *watch = opaque;
    const struct ncclComm *parent = watch->parent;
    enum failure_cause suspect_cause = FAILURE_NONE;
    int suspect = 0;

    for (int rank = 0; rank < parent->ranks; rank++) {
        enum failure_cause cause = departure_of(parent, rank);
        enum failure_cause state = FAILURE_CAUSE(__atomic_load_n(&parent->status->error, __ATOMIC_ACQUIRE));
        bool is_excluded = watch->excluded[rank / 64] >> rank % 64 & 1;
        bool is_unreachable =
            cause == FAILURE_PEER_DIED && (state == FAILURE_UNREACHABLE || state == FAILURE_DAEMON_LOST);
        if (!cause || (is_excluded && (!watch->after_allgather || cause == FAILURE_PEER_LEFT)))
            continue;
        if (!is_excluded && (!is_unreachable || watch->after_allgather))
            return absence_report(parent, rank, is_unreachable ? FAILURE_UNREACHABLE : cause);
        suspect_cause = is_unreachable ? FAILURE_UNREACHABLE : cause;
        suspect = rank;
    }
    if (!suspect_cause)
        return ncclSuccess;
    int64_t limit = setting_int(SETTING_FERRY_PEER_TIMEOUT);
    if (stopwatch_read(&watch->suspect_timer) <
        (watch->after_allgather ? MIN(limit, SPLIT_TIMEOUT_MS) : limit))
        return ncclSuccess;
    return absence_report(parent, suspect, suspect_cause);
}
