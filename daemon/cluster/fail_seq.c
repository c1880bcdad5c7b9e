/* Polls the ranks' status pages, and fails the operations that can no longer complete. */
#include "daemon/cluster/fail_seq.h"

#include <string.h>
#include <sys/param.h>

#include "daemon/cluster/cluster.h"
#include "daemon/cluster/control_links.h"
#include "daemon/core/comm.h"
#include "ipc/monotonic.h"
#include "ipc/status_departure.h"

enum {
    POLL_MS = 100,
    /* Lets a collective finish if the lost rank had done its part, and lets an executor find the cause
     * itself. */
    GRACE_MS = 400,
    TRANSFER_GRACE_MS = 200, /* lets data that a failed rank sent arrive */
};

static bool has_failed(const struct comm *comm, uint32_t rank)
{
    return comm->fail_seq.failed && rank < comm->ranks && isset(comm->fail_seq.failed, rank);
}

static bool wait_cannot_end(const struct comm *comm, const struct status_page *status, int64_t now)
{
    const struct fail_seq *fail_seq = &comm->fail_seq;
    uint32_t peer;

    if (now - fail_seq->since >= GRACE_MS && status_waits_after(status, fail_seq->last))
        return true;
    return now - fail_seq->failed_since >= TRANSFER_GRACE_MS &&
           status_waits_for_peer(status, TRANSFER_GRACE_MS, &peer) &&
           has_failed(comm, job_rank_of(comm, peer));
}

/* The first failure stays the reported cause, since later ones may follow from it. */
void fail_seq_lower(struct comm *comm, uint64_t last, uint64_t word)
{
    struct fail_seq *fail_seq = &comm->fail_seq;
    bool is_first = !fail_seq->word;

    if (is_first || (FAILURE_CAUSE(fail_seq->word) == FAILURE_PEER_LEFT &&
                     (last < fail_seq->last || FAILURE_CAUSE(word) != FAILURE_PEER_LEFT)))
        fail_seq->word = word;
    if (is_first || last < fail_seq->last) {
        fail_seq->last = last;
        fail_seq->since = monotonic_ms();
    }
}

void fail_seq_note_failed(struct comm *comm, uint32_t rank)
{
    struct fail_seq *fail_seq = &comm->fail_seq;

    if (has_failed(comm, rank))
        return;
    if (!fail_seq->failed)
        fail_seq->failed = must_alloc(howmany(comm->ranks, 8));
    setbit(fail_seq->failed, rank);
    fail_seq->failed_since = monotonic_ms();
    if (!comm->cluster)
        return;
    comm->cluster->failures[comm->cluster->failure_count++] = rank;
    control_links_schedule(comm->cluster->control_links);
}

bool error_word_is_valid(uint64_t word, uint32_t ranks)
{
    if (FAILURE_CAUSE(word) == FAILURE_MISMATCH)
        return (FAILURE_RANK(word) ^ RANK_OF_JOB) < ranks;
    return FAILURE_CAUSE(word) >= FAILURE_PEER_ABORTED && FAILURE_CAUSE(word) < FAILURE_CAUSES &&
           FAILURE_RANK(word) < ranks;
}

void fail_seq_note_departure(const struct local_rank *local_rank, enum failure_cause cause)
{
    if (local_rank->comm->formed)
        fail_seq_lower(local_rank->comm, status_last_finished(local_rank->status),
                       FAILURE_WORD(failure_cause_remote(cause), global_rank(local_rank)));
}

/* A rank's error word as other ranks read it, or 0. A revoke or a failed set-up call propagates only once a
 * rank is lost. */
static uint64_t error_to_propagate(const struct local_rank *local_rank)
{
    const struct comm *comm = local_rank->comm;
    uint64_t word = __atomic_load_n(&local_rank->status->error, __ATOMIC_ACQUIRE);
    enum failure_cause cause = FAILURE_CAUSE(word);

    if (word == FAILURE_WORD(FAILURE_ABORTED, local_rank->slot) ||
        (!word && status_stopped_at_setup(local_rank->status)))
        return FAILURE_CAUSE(comm->fail_seq.word) == FAILURE_PEER_LEFT ? 0 : comm->fail_seq.word;
    if (cause == FAILURE_MISMATCH)
        return FAILURE_WORD(cause, RANK_OF_JOB | job_rank_of(comm, FAILURE_RANK(word)));
    if (cause == FAILURE_NONE || cause >= FAILURE_PEER_ABORTED)
        return word & ~(uint64_t)RANK_OF_JOB;
    return FAILURE_WORD(failure_cause_remote(cause), job_rank_of(comm, FAILURE_RANK(word)));
}

static void local_rank_inspect(const struct local_rank *local_rank, int64_t now)
{
    struct comm *comm = local_rank->comm;
    uint64_t word = error_to_propagate(local_rank);

    if (comm->fail_seq.failed)
        memcpy(STATUS_FAILED_RANKS(local_rank->status), comm->fail_seq.failed, howmany(comm->ranks, 8));
    /* Such a rank has no network, so work that others post for it would never end. */
    if (word == FAILURE_WORD(FAILURE_DAEMON_LOST, global_rank(local_rank)))
        cluster_note_link_error(comm, word);
    if (error_word_is_valid(word, comm->ranks)) {
        fail_seq_lower(comm, status_last_finished(local_rank->status), word);
        fail_seq_note_failed(comm, global_rank(local_rank));
    }
    if (comm->fail_seq.word && wait_cannot_end(comm, local_rank->status, now))
        status_set_error(local_rank->status, comm->fail_seq.word);
}

/* A kernel that fails cannot tell the daemon, so the pages are polled. */
static void on_poll(int fd, short what, void *timer)
{
    (void)fd, (void)what;
    int64_t now = monotonic_ms();
    const struct local_rank *local_rank;

    TAILQ_FOREACH (local_rank, &local_ranks, link)
        if (local_rank->comm->formed)
            local_rank_inspect(local_rank, now);
    if (!TAILQ_EMPTY(&local_ranks))
        event_arm(timer, POLL_MS);
}

void fail_seq_watch(void)
{
    static struct event *timer;
    timer_ensure(&timer, on_poll, POLL_MS);
}
