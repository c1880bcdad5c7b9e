/*
 * Proves that a cycle of waits cannot end.
 *
 * A rank's launches on one communicator run in order, so one that is waiting can start no other. It is *at
 * rest* if it has polled in vain from one snapshot to the next, and had nothing on the network in either. If
 * that lasts, all that the ranks of a cycle have sent has arrived, and each needs a later launch of the next.
 */
#include "daemon/diagnosis/diagnosis.h"

/* Nodes are read at different times, and a rank's last poll may be older than the time that it shows. After
 * this many rests, each has polled at least once since the first snapshot was complete. */
enum { PROOF_RESTS = 3 };

void snapshot_compare(struct comm_snapshot *snapshot, const struct rank_snapshot *earlier)
{
    for (uint32_t rank = 0; earlier && rank < snapshot->size; rank++) {
        struct rank_snapshot *state = &snapshot->ranks[rank];
        if (rank_is_stalled(snapshot, rank) && state->wait.type < WAIT_TYPE_SETUP && state->progress &&
            state->progress == earlier[rank].progress && state->wait.ms > earlier[rank].wait.ms)
            state->rests = earlier[rank].rests + 1;
    }
}

bool verdict_is_cycle(enum verdict verdict)
{
    return verdict == VERDICT_SEND_CYCLE || verdict == VERDICT_RECV_CYCLE || verdict == VERDICT_DEADLOCK;
}

bool deadlock_is_proven(const struct comm_snapshot *snapshot, const struct diagnosis *diagnosis, int64_t ms)
{
    bool involves_others = false;

    if (!verdict_is_cycle(diagnosis->verdict))
        return false;
    for (uint32_t at = 0; at < diagnosis->culprit_count; at++) {
        const struct rank_snapshot *state = &snapshot->ranks[diagnosis->culprits[at]];
        if (state->rests < PROOF_RESTS || state->wait.ms < ms)
            return false;
        involves_others |= state->involves_others;
    }
    for (uint32_t rank = 0; involves_others && rank < snapshot->size; rank++)
        if (snapshot->ranks[rank].rests < PROOF_RESTS && snapshot->ranks[rank].presence != PRESENCE_GONE)
            return false;
    return true;
}
