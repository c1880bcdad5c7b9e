/* Accepts clients, and ends the loop when the daemon is of no more use. */
#include "daemon/listener.h"

#include <errno.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/client.h"
#include "daemon/runtime_files.h"
#include "ipc/log.h"
#include "ipc/monotonic.h"

enum {
    IDLE_MS = 10000,
    FIRST_CLIENT_MS = 1000, /* for the process that started a private daemon, when that is to exit early */
    WATCH_MS = 100,
    ACCEPT_PAUSE_MS = 100,
};

static struct event *accepting, *resuming, *idle;
static size_t holds;
static int64_t stay_until;
static bool retiring, has_served;

static void on_idle(int fd, short what, void *argument)
{
    (void)fd, (void)what, (void)argument;
    event_base_loopbreak(node.events);
}

static void on_resume(int fd, short what, void *argument)
{
    (void)fd, (void)what, (void)argument;
    must(event_add(accepting, NULL) == 0);
}

static void on_connection(int socket, short what, void *argument)
{
    (void)what, (void)argument;
    int fd = accept4(socket, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd >= 0) {
        client_open(fd);
    } else if (errno != EAGAIN) {
        event_del(accepting);
        event_arm(resuming, ACCEPT_PAUSE_MS);
    }
}

void listener_note_clients(bool any)
{
    has_served |= any;
    if (any || holds || (node.system && !retiring))
        event_del(idle);
    else if (retiring && (has_served || node.system))
        event_base_loopbreak(node.events);
    else
        event_arm(idle, retiring ? FIRST_CLIENT_MS : (int)MAX(IDLE_MS, stay_until - monotonic_ms()));
}

void listener_retire(void)
{
    if (retiring)
        return;
    retiring = true;
    listener_note_clients(!LIST_EMPTY(&clients));
}

void listener_hold(bool held)
{
    holds = held ? holds + 1 : holds - 1;
    listener_note_clients(!LIST_EMPTY(&clients));
}

void listener_stay(int milliseconds)
{
    stay_until = MAX(stay_until, monotonic_ms() + milliseconds);
}

static void socket_adopt(int socket)
{
    accepting = must_event(socket, EV_READ | EV_PERSIST, on_connection, NULL);
    must(event_add(accepting, NULL) == 0);
}

/*
 * Polls, since a user has only 128 inotify instances by default and may run more daemons than that. It acts
 * on the second look, so that no file appears in a folder that is still being removed.
 */
static void on_watch(int fd, short what, void *argument)
{
    (void)fd, (void)what, (void)argument;
    static int looks;
    looks = runtime_files_are_lost() ? looks + 1 : 0;
    if (looks < 2)
        return;
    looks = 1;
    if (LIST_EMPTY(&clients) && !holds) {
        event_base_loopbreak(node.events);
        return;
    }
    listener_retire();
    int socket = runtime_files_restore(), old = event_get_fd(accepting);
    if (socket < 0)
        return;
    looks = 0;
    event_free(accepting);
    close(old);
    socket_adopt(socket);
    log_warn("the daemon's files were removed while it had clients, so it has made them again");
}

void listener_start(int socket)
{
    socket_adopt(socket);
    resuming = must_event(-1, 0, on_resume, NULL);
    idle = must_event(-1, 0, on_idle, NULL);
    listener_note_clients(false);
}

void listener_watch_files(void)
{
    event_arm(must_event(-1, EV_PERSIST, on_watch, NULL), WATCH_MS);
}
