/*
 * The leave request, and the departure of a client's ranks when it closes.
 *
 * Acknowledging an abort also promises that local peers no longer write the rank's windows. They start no put
 * once they see the abort, so the acknowledgement waits for their copies in progress.
 */
#include "daemon/bootstrap/join.h"

#include <stdlib.h>

#include "daemon/bootstrap/membership.h"

enum { POLL_MS = 1, MAX_WAIT_MS = 250 /* in case a local peer is stopped */ };

struct leave_ack {
    LIST_ENTRY(leave_ack) link;
    struct client *client;
    uint64_t member_id, alias;
    int64_t deadline;
};

static LIST_HEAD(, leave_ack) leave_acks;

/* The fence pairs with the rank's: either it sees the departure, or this sees its put. */
static bool comm_is_copying(const struct comm *comm)
{
    const struct local_rank *local_rank;
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    COMM_EACH_LOCAL_RANK (comm, local_rank) {
        const struct status_page *status = local_rank->status;
        if (__atomic_load_n(&status->copies_until, __ATOMIC_ACQUIRE) >
            __atomic_load_n(&status->completed, __ATOMIC_ACQUIRE))
            return true;
    }
    return false;
}

static void leave_ack_free(struct leave_ack *ack)
{
    LIST_REMOVE(ack, link);
    free(ack);
}

static void on_poll(int fd, short what, void *timer)
{
    (void)fd, (void)what;
    for (struct leave_ack *ack = LIST_FIRST(&leave_acks), *next; ack; ack = next) {
        const struct comm *comm = comm_find(ack->alias);
        next = LIST_NEXT(ack, link);
        if (comm && comm_is_copying(comm) && monotonic_ms() < ack->deadline) {
            event_arm(timer, POLL_MS);
            continue;
        }
        client_reply(ack->client, NOTIFICATION(LEFT, left, ack->member_id));
        leave_ack_free(ack);
    }
}

static void local_rank_depart(struct local_rank *local_rank, enum failure_cause cause)
{
    struct comm *comm = local_rank->comm;
    uint32_t slot = local_rank->slot;
    slot_mark_gone(comm, slot, cause);
    if (!comm->formed) {
        char *departure = slot_describe_departure(comm, slot);
        bootstrap_fail(comm, FERRY__REFUSAL__KIND__REMOTE,
                       must_format("%s before all ranks had joined", departure));
        free(departure);
    }
}

const char *bootstrap_serve_leave(struct client *client, const Ferry__Leave *leave)
{
    static struct event *timer;
    struct local_rank *local_rank = table_find(&client->local_ranks, leave->member_id);
    const struct comm *aborted = local_rank && leave->aborted ? local_rank->comm : NULL;
    if (local_rank)
        local_rank_depart(local_rank, leave->aborted ? FAILURE_ABORTED : FAILURE_NONE);
    if (!aborted || !comm_is_copying(aborted)) {
        client_reply(client, NOTIFICATION(LEFT, left, leave->member_id));
        return NULL;
    }
    struct leave_ack *ack = must_alloc(sizeof *ack);
    *ack = (struct leave_ack){.client = client,
                              .member_id = leave->member_id,
                              .alias = aborted->alias,
                              .deadline = monotonic_ms() + MAX_WAIT_MS};
    LIST_INSERT_HEAD(&leave_acks, ack, link);
    timer_ensure(&timer, on_poll, POLL_MS);
    return NULL;
}

/* One departure may free the client's other ranks, so the iteration restarts each time. */
void bootstrap_forget(struct client *client)
{
    for (struct local_rank *each; (each = table_next(&client->local_ranks, &(struct table_cursor){0}));)
        local_rank_depart(each, FAILURE_DIED);
    table_free(&client->local_ranks);
    for (struct leave_ack *ack = LIST_FIRST(&leave_acks), *next; ack; ack = next) {
        next = LIST_NEXT(ack, link);
        if (ack->client == client)
            leave_ack_free(ack);
    }
}
