/* Keeps the answers that are put off, and looks every millisecond whether they can go. */
#include "daemon/farewell.h"

#include <stdlib.h>

#include "ipc/monotonic.h"

enum { LOOK_MS = 1, PATIENCE_MS = 250 /* for a neighbour that is stopped */ };

struct farewell {
    LIST_ENTRY(farewell) link;
    struct client *client;
    uint64_t number, alias;
    int64_t deadline;
};

static LIST_HEAD(, farewell) farewells;

/* The fence pairs with the rank's: either it sees the departure, or this sees its put. */
static bool comm_is_copying(const struct comm *comm)
{
    const struct member *member;
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    COMM_EACH_MEMBER (comm, member) {
        const struct status_page *status = member->status;
        if (__atomic_load_n(&status->copies_until, __ATOMIC_ACQUIRE) >
            __atomic_load_n(&status->completed, __ATOMIC_ACQUIRE))
            return true;
    }
    return false;
}

static void farewell_free(struct farewell *farewell)
{
    LIST_REMOVE(farewell, link);
    free(farewell);
}

static void on_look(int fd, short what, void *timer)
{
    (void)fd, (void)what;
    for (struct farewell *farewell = LIST_FIRST(&farewells), *next; farewell; farewell = next) {
        const struct comm *comm = comm_find(farewell->alias);
        next = LIST_NEXT(farewell, link);
        if (comm && comm_is_copying(comm) && monotonic_ms() < farewell->deadline) {
            event_arm(timer, LOOK_MS);
            continue;
        }
        client_reply(farewell->client, NOTICE(LEFT, left, farewell->number));
        farewell_free(farewell);
    }
}

void farewell_give(struct client *client, uint64_t number, const struct comm *aborted)
{
    static struct event *timer;
    if (!aborted || !comm_is_copying(aborted)) {
        client_reply(client, NOTICE(LEFT, left, number));
        return;
    }
    struct farewell *farewell = must_alloc(sizeof *farewell);
    *farewell = (struct farewell){.client = client,
                                  .number = number,
                                  .alias = aborted->alias,
                                  .deadline = monotonic_ms() + PATIENCE_MS};
    LIST_INSERT_HEAD(&farewells, farewell, link);
    if (!timer)
        timer = must_event(-1, 0, on_look, event_self_cbarg());
    if (!event_pending(timer, EV_TIMEOUT, NULL))
        event_arm(timer, LOOK_MS);
}

void farewells_forget(const struct client *client)
{
    for (struct farewell *farewell = LIST_FIRST(&farewells), *next; farewell; farewell = next) {
        next = LIST_NEXT(farewell, link);
        if (farewell->client == client)
            farewell_free(farewell);
    }
}
