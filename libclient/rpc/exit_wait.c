/* The wait is in a destructor, so that it follows the application's exit handlers, which may still send. */
#include "libclient/rpc/exit_wait.h"

#include "ipc/log.h"
#include "libclient/rpc/session.h"

enum { LOCK_MS = 100, HISTORY_MS = 2000 /* in case the daemon is stopped */, WARN_MS = 10000 };

static bool has_network, has_succeeded, is_done;

void exit_wait_note_network(void)
{
    has_network = true;
}

void exit_wait_note_success(void)
{
    has_succeeded = true;
}

void exit_wait_on_done(void)
{
    is_done = true;
    pthread_cond_broadcast(&session.changed);
}

static bool daemon_ends_with_job(const struct location *location)
{
    return location->kind != LOCATION_SYSTEM && location->name[location_machine_length(location->name)];
}

static void answer_await(struct connection *home, bool for_sends)
{
    uint64_t epoch = home->epoch;
    int64_t until = monotonic_ms() + (for_sends ? WARN_MS : HISTORY_MS);
    while (!is_done && home->connected && home->epoch == epoch) {
        if (monotonic_ms() >= until) {
            if (!for_sends)
                return;
            log_always("exit is still waiting for other nodes to receive this node's sends after %d s",
                       WARN_MS / 1000);
            until = NEVER;
        }
        session_wait_until(NULL, session.failures, until);
    }
}

/* The lock is taken with a timeout, because a signal handler may call exit() while it is held. */
__attribute__((destructor)) static void on_unload(void)
{
    struct connection *home = &home_connection;
    int64_t until = monotonic_ms() + LOCK_MS;
    if (pthread_mutex_clocklock(&session.lock, CLOCK_MONOTONIC,
                                &(struct timespec){until / 1000, until % 1000 * 1000000}))
        return;
    bool for_sends = has_network && has_succeeded;
    if (home->connected && daemon_ends_with_job(&home->location) &&
        connection_send(home, REQUEST(EXIT_WAIT, exit_wait, for_sends), NULL, 0))
        answer_await(home, for_sends);
    pthread_mutex_unlock(&session.lock);
}
