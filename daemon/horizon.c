/* Ends the waits of collectives that can no longer complete. */
#include "daemon/horizon.h"

#include "daemon/comm.h"
#include "daemon/peers/cluster.h"
#include "daemon/peers/streams.h"
#include "ipc/monotonic.h"
#include "ipc/status_departure.h"

enum {
    LOOK_MS = 100,
    /* For a collective that the lost rank had done its part of, and for an executor to find the cause itself.
     */
    GRACE_MS = 400,
};

static void waits_end(const struct comm *comm)
{
    const struct member *member;
    COMM_EACH_MEMBER (comm, member) {
        struct status_page *status = member->status;
        if (status_waits_after(status, comm->horizon.last))
            __atomic_compare_exchange_n(&status->error, &(uint64_t){0}, comm->horizon.word, false,
                                        __ATOMIC_RELEASE, __ATOMIC_RELAXED);
    }
}

static void on_look(int fd, short what, void *timer)
{
    (void)fd, (void)what;
    const struct comm *comm;
    TAILQ_FOREACH (comm, &comms, link) {
        if (!comm->horizon.word)
            continue;
        if (monotonic_ms() - comm->horizon.since >= GRACE_MS)
            waits_end(comm);
        event_arm(timer, LOOK_MS);
    }
}

/* The first rank that failed stays to blame, since the others may have given up because of it. */
void horizon_lower(struct comm *comm, uint64_t last, uint64_t word)
{
    static struct event *timer;
    struct horizon *horizon = &comm->horizon;
    if (horizon->word && last >= horizon->last)
        return;
    if (!horizon->word || FAILURE_CAUSE(horizon->word) == FAILURE_PEER_LEFT)
        horizon->word = word;
    horizon->last = last;
    horizon->since = monotonic_ms();
    if (!timer)
        timer = must_event(-1, 0, on_look, event_self_cbarg());
    if (!event_pending(timer, EV_TIMEOUT, NULL))
        event_arm(timer, LOOK_MS);
}

void horizon_note_departure(const struct member *member, enum failure_cause cause)
{
    if (member->comm->formed)
        horizon_lower(member->comm, status_last_finished(member->status),
                      FAILURE_WORD(cause_abroad(cause), peers_rank(member)));
}
