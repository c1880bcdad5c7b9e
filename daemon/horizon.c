/* Ends the waits of operations that can no longer complete. */
#include "daemon/horizon.h"

#include <string.h>

#include "daemon/comm.h"
#include "daemon/peers/cluster.h"
#include "daemon/peers/streams.h"
#include "daemon/peers/ties.h"
#include "ipc/monotonic.h"
#include "ipc/status_departure.h"

enum {
    LOOK_MS = 100,
    /* For a collective that the lost rank had done its part of, and for an executor to find the cause itself.
     */
    GRACE_MS = 400,
    TRANSFER_GRACE_MS = 200, /* for what a failed rank had sent */
};

static bool has_failed(const struct horizon *horizon, uint32_t rank)
{
    return rank < LIMIT_RANKS && horizon->failed[rank / 8] >> rank % 8 & 1;
}

/* `rank` is as a status page holds it. */
static uint32_t job_rank_of(const struct comm *comm, uint32_t rank)
{
    return rank & RANK_OF_JOB ? rank & ~RANK_OF_JOB : comm->seats[rank % comm->size].rank;
}

static bool wait_is_hopeless(const struct comm *comm, const struct status_page *status, int64_t now)
{
    const struct horizon *horizon = &comm->horizon;
    uint32_t peer;

    if (now - horizon->since >= GRACE_MS && status_waits_after(status, horizon->last))
        return true;
    return now - horizon->failed_since >= TRANSFER_GRACE_MS &&
           status_waits_for_peer(status, TRANSFER_GRACE_MS, &peer) &&
           has_failed(horizon, job_rank_of(comm, peer));
}

/* The first rank that failed stays to blame, since the others may have given up because of it. */
void horizon_lower(struct comm *comm, uint64_t last, uint64_t word)
{
    struct horizon *horizon = &comm->horizon;
    bool is_first = !horizon->word;

    if (is_first || (FAILURE_CAUSE(horizon->word) == FAILURE_PEER_LEFT &&
                     (last < horizon->last || FAILURE_CAUSE(word) != FAILURE_PEER_LEFT)))
        horizon->word = word;
    if (is_first || last < horizon->last) {
        horizon->last = last;
        horizon->since = monotonic_ms();
    }
}

void horizon_note_failed(struct comm *comm, uint32_t rank)
{
    struct horizon *horizon = &comm->horizon;

    if (has_failed(horizon, rank))
        return;
    horizon->failed[rank / 8] |= (uint8_t)(1 << rank % 8);
    horizon->failed_count++;
    horizon->failed_since = monotonic_ms();
    if (comm->cluster)
        ties_stir(comm->cluster->ties);
}

bool horizon_word_is_valid(uint64_t word, uint32_t ranks)
{
    if (FAILURE_CAUSE(word) == FAILURE_MISMATCH)
        return (FAILURE_RANK(word) ^ RANK_OF_JOB) < ranks;
    return FAILURE_CAUSE(word) >= FAILURE_PEER_ABORTED && FAILURE_CAUSE(word) <= FAILURE_UNSERVED &&
           FAILURE_RANK(word) < ranks;
}

void horizon_note_departure(const struct member *member, enum failure_cause cause)
{
    if (member->comm->formed)
        horizon_lower(member->comm, status_last_finished(member->status),
                      FAILURE_WORD(cause_abroad(cause), peers_rank(member)));
}

/* A rank's error as the others are to read it, or 0. Its own revoke is no news to them, until a rank is lost.
 */
static uint64_t error_to_spread(const struct member *member)
{
    const struct comm *comm = member->comm;
    uint64_t word = __atomic_load_n(&member->status->error, __ATOMIC_ACQUIRE);
    enum failure_cause cause = FAILURE_CAUSE(word);

    if (word == FAILURE_WORD(FAILURE_ABORTED, member->rank))
        return FAILURE_CAUSE(comm->horizon.word) == FAILURE_PEER_LEFT ? 0 : comm->horizon.word;
    if (cause == FAILURE_MISMATCH)
        return FAILURE_WORD(cause, RANK_OF_JOB | job_rank_of(comm, FAILURE_RANK(word)));
    if (cause == FAILURE_NONE || cause >= FAILURE_PEER_ABORTED)
        return word & ~(uint64_t)RANK_OF_JOB;
    return FAILURE_WORD(cause_abroad(cause), job_rank_of(comm, FAILURE_RANK(word)));
}

static void member_inspect(const struct member *member, int64_t now)
{
    struct comm *comm = member->comm;
    uint64_t word = error_to_spread(member);

    if (comm->horizon.failed_count)
        memcpy(STATUS_FAILED_RANKS(member->status), comm->horizon.failed, sizeof comm->horizon.failed);
    if (horizon_word_is_valid(word, comm->ranks)) {
        horizon_lower(comm, status_last_finished(member->status), word);
        horizon_note_failed(comm, peers_rank(member));
    } else if (comm->horizon.word && wait_is_hopeless(comm, member->status, now)) {
        __atomic_compare_exchange_n(&member->status->error, &(uint64_t){0}, comm->horizon.word, false,
                                    __ATOMIC_RELEASE, __ATOMIC_RELAXED);
    }
}

/* A kernel that fails cannot tell the daemon, so the pages are polled. */
static void on_look(int fd, short what, void *timer)
{
    (void)fd, (void)what;
    int64_t now = monotonic_ms();
    const struct member *member;

    TAILQ_FOREACH (member, &members, link)
        if (member->comm->formed)
            member_inspect(member, now);
    if (!TAILQ_EMPTY(&members))
        event_arm(timer, LOOK_MS);
}

void horizon_watch(void)
{
    static struct event *timer;

    if (!timer)
        timer = must_event(-1, 0, on_look, event_self_cbarg());
    if (!event_pending(timer, EV_TIMEOUT, NULL))
        event_arm(timer, LOOK_MS);
}
