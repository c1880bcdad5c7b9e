/* Accepts clients, and recreates the daemon's socket if it is removed. */
#include "daemon/server/server.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/base/lifetime.h"
#include "ipc/log.h"

enum { WATCH_MS = 100, ACCEPT_PAUSE_MS = 100 };

static struct event *accepting, *resuming;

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
        client_open(fd, &request_handlers);
    } else if (errno != EAGAIN) {
        event_del(accepting);
        event_arm(resuming, ACCEPT_PAUSE_MS);
    }
}

static void socket_adopt(int socket)
{
    accepting = must_event(socket, EV_READ | EV_PERSIST, on_connection, NULL);
    must(event_add(accepting, NULL) == 0);
}

/* Polls, since a user has only 128 inotify instances by default and may run more daemons than that. It acts
 * on the second failed check, so that it creates no file in a folder that is still being removed. */
static void on_watch(int fd, short what, void *argument)
{
    (void)fd, (void)what, (void)argument;
    static int checks;
    checks = runtime_files_are_lost() ? checks + 1 : 0;
    if (checks < 2)
        return;
    checks = 1;
    if (!lifetime_is_held()) {
        event_base_loopbreak(node.events);
        return;
    }
    lifetime_exit_when_idle();
    int socket = runtime_files_restore(), old = event_get_fd(accepting);
    if (socket < 0)
        return;
    checks = 0;
    event_free(accepting);
    close(old);
    socket_adopt(socket);
    log_warn("the daemon's files were removed while it had clients, so it has made them again");
}

void listener_start(int socket, bool watch_files)
{
    socket_adopt(socket);
    resuming = must_event(-1, 0, on_resume, NULL);
    if (watch_files)
        event_arm(must_event(-1, EV_PERSIST, on_watch, NULL), WATCH_MS);
}
