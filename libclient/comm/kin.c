/* Judges what the departures from a parent mean for a child that has yet to form. */
#include "libclient/comm/kin.h"

#include <sys/param.h>

#include "ipc/settings.h"
#include "libclient/comm/report.h"

enum { SPLIT_DOUBT_MS = 10000 };

/* One of the FAILURE_PEER_ causes, or FAILURE_NONE while the rank is there. */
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
    return failure_cause_abroad(comm->status->departures[peer->local_rank]);
}

static ncclResult_t absence_report(const struct ncclComm *parent, int rank, enum failure_cause cause)
{
    return error_set(ncclRemoteError, "the new communicator cannot form, because in its parent %s %s",
                     rank_label(parent, rank).text, failure_deed(cause));
}

/*
 * A rank cannot have made the child while this one is still joining, so one that is gone has failed to. Two
 * cases are in doubt. A rank that was only cut off from the parent may still come, and gets
 * FERRY_PEER_TIMEOUT. In a split, a stranger's failure may or may not have ended the call of a rank that is
 * needed; all have entered the call by then, so that wait is short.
 */
ncclResult_t kin_check(void *opaque)
{
    struct kin *kin = opaque;
    const struct ncclComm *parent = kin->parent;
    enum failure_cause doubt = FAILURE_NONE;
    int doubted = 0;

    for (int rank = 0; rank < parent->ranks; rank++) {
        enum failure_cause cause = departure_of(parent, rank);
        enum failure_cause state = FAILURE_CAUSE(__atomic_load_n(&parent->status->error, __ATOMIC_ACQUIRE));
        bool is_stranger = kin->strangers[rank / 64] >> rank % 64 & 1;
        bool is_cut_off =
            cause == FAILURE_PEER_DIED && (state == FAILURE_UNREACHABLE || state == FAILURE_DAEMON_LOST);
        if (!cause || (is_stranger && (!kin->conferred || cause == FAILURE_PEER_LEFT)))
            continue;
        if (!is_stranger && (!is_cut_off || kin->conferred))
            return absence_report(parent, rank, is_cut_off ? FAILURE_UNREACHABLE : cause);
        doubt = is_cut_off ? FAILURE_UNREACHABLE : cause;
        doubted = rank;
    }
    if (!doubt)
        return ncclSuccess;
    int64_t limit = setting_int(SETTING_FERRY_PEER_TIMEOUT);
    if (stopwatch_read(&kin->doubt) < (kin->conferred ? MIN(limit, SPLIT_DOUBT_MS) : limit))
        return ncclSuccess;
    return absence_report(parent, doubted, doubt);
}
