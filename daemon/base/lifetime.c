/* Counts the reasons to keep running, and ends the event loop when there are none. */
#include "daemon/base/lifetime.h"

#include <sys/param.h>

#include "daemon/base/daemon.h"
#include "ipc/monotonic.h"

enum { IDLE_MS = 10000, FIRST_CLIENT_MS = 1000 /* for the process that started the daemon to connect */ };

static struct event *idle;
static size_t holds, deliveries;
static int64_t stay_until;
static bool exiting, has_served;

static void on_idle(int fd, short what, void *argument)
{
    (void)fd, (void)what, (void)argument;
    event_base_loopbreak(node.events);
}

static void lifetime_update(void)
{
    if (holds || (node.system && !exiting))
        event_del(idle);
    else if (exiting && (has_served || node.system))
        event_base_loopbreak(node.events);
    else
        event_arm(idle, exiting ? FIRST_CLIENT_MS : (int)MAX(IDLE_MS, stay_until - monotonic_ms()));
}

void lifetime_start(void)
{
    idle = must_event(-1, 0, on_idle, NULL);
    lifetime_update();
}

void lifetime_hold(bool held)
{
    holds = held ? holds + 1 : holds - 1;
    has_served = true;
    lifetime_update();
}

bool lifetime_is_held(void)
{
    return holds;
}

void lifetime_hold_delivery(bool held)
{
    deliveries = held ? deliveries + 1 : deliveries - 1;
    lifetime_hold(held);
}

bool lifetime_is_delivering(void)
{
    return deliveries;
}

void lifetime_exit_when_idle(void)
{
    if (exiting)
        return;
    exiting = true;
    lifetime_update();
}

void lifetime_extend(int milliseconds)
{
    stay_until = MAX(stay_until, monotonic_ms() + milliseconds);
}
