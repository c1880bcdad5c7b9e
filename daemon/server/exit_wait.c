/* Tells an exiting process when killing this daemon would lose nothing (libclient/rpc/exit_wait.h). */
#include "daemon/server/server.h"

#include <stdlib.h>

#include "daemon/base/daemon.h"
#include "daemon/base/lifetime.h"
#include "daemon/bootstrap/join.h"
#include "daemon/server/history.h"
#include "ipc/monotonic.h"

enum { POLL_MS = 5, HISTORY_MS = 1000 };

struct exit_wait {
    struct client *client;
    bool for_sends;
    int64_t history_until;
};

static struct table waits; /* by client */

static void on_poll(int fd, short what, void *timer)
{
    (void)fd, (void)what;
    struct exit_wait *wait;
    TABLE_EACH (&waits, wait) {
        if ((wait->for_sends && lifetime_is_delivering()) ||
            (history_is_ending() && monotonic_ms() < wait->history_until))
            continue;
        client_reply(wait->client, NOTIFICATION(MAY_EXIT, may_exit, true));
        exit_wait_forget(wait->client);
    }
    if (waits.count)
        event_arm(timer, POLL_MS);
}

/* Its ranks leave first. Otherwise two processes could wait for ever for each other to receive. */
const char *exit_wait_serve(struct client *client, bool for_sends)
{
    static struct event *timer;
    if (table_find(&waits, (uintptr_t)client))
        return "a second wait to exit";
    bootstrap_forget(client);
    struct exit_wait *wait = must_alloc(sizeof *wait);
    *wait = (struct exit_wait){client, for_sends, monotonic_ms() + HISTORY_MS};
    must(table_add(&waits, (uintptr_t)client, wait));
    timer_ensure(&timer, on_poll, 0);
    return NULL;
}

void exit_wait_forget(const struct client *client)
{
    free(table_remove(&waits, (uintptr_t)client));
}
