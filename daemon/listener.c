/* Claims a socket, accepts clients, and ends the loop when the daemon is of no more use. */
#include "daemon/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/client.h"

enum { IDLE_MS = 10000, WATCH_MS = 100, ACCEPT_PAUSE_MS = 100 };

/* Only the holder of the lock binds or unlinks the socket. The lock's file stays, so that all lock one file.
 */
static struct {
    bool held;
    struct place place;
    int folder;
    struct stat lock, socket;
} claim;

static struct event *accepting, *resuming, *idle, *watching;
static size_t holds;
static bool retiring;

static int claim_fail(char *fault, const char *action, const char *suffix)
{
    int error = errno;
    snprintf(fault, PLACE_FAULT_BYTES, "cannot %s %.512s/%s: %m", action, claim.place.folder,
             place_file(&claim.place, suffix).text);
    return -error;
}

static int claim_bind(char *fault)
{
    struct place_file file = place_file(&claim.place, "sock");
    struct sockaddr_un address = place_address(&claim.place, claim.folder);
    unlinkat(claim.folder, file.text, 0);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    mode_t mask = umask(node.system ? 0111 : 0177);
    bool bound = fd >= 0 && bind(fd, (struct sockaddr *)&address, sizeof address) == 0;
    umask(mask);
    if (!bound || listen(fd, SOMAXCONN) != 0 || fstatat(claim.folder, file.text, &claim.socket, 0) != 0)
        return claim_fail(fault, "listen at", "sock");
    claim.held = true;
    return fd;
}

int listener_claim(const struct place *place, char *fault)
{
    claim.place = *place;
    if ((claim.folder = place_open(place, fault)) < 0)
        return claim.folder;
    int lock =
        openat(claim.folder, place_file(place, "lock").text, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (lock < 0 || fstat(lock, &claim.lock) != 0 || flock(lock, LOCK_EX | LOCK_NB) != 0)
        return claim_fail(fault, "lock", "lock");
    return claim_bind(fault);
}

/* Looks by path, as clients do. A failure that does not show the file to be gone is no reason to exit. */
static bool file_is_ours(const char *suffix, const struct stat *ours)
{
    char path[PATH_MAX + sizeof(struct place_file)];
    struct stat found;
    snprintf(path, sizeof path, "%s/%s", claim.place.folder, place_file(&claim.place, suffix).text);
    if (stat(path, &found) != 0)
        return errno != ENOENT && errno != ENOTDIR;
    return found.st_dev == ours->st_dev && found.st_ino == ours->st_ino;
}

static bool claim_stands(void)
{
    return claim.held && file_is_ours("lock", &claim.lock) && file_is_ours("sock", &claim.socket);
}

void listener_release(void)
{
    if (claim_stands())
        unlinkat(claim.folder, place_file(&claim.place, "sock").text, 0);
}

/* Polls, since a user has only 128 inotify instances by default and may run more daemons than that. */
static void on_watch(int fd, short what, void *argument)
{
    (void)fd, (void)what, (void)argument;
    if (!claim_stands())
        event_base_loopbreak(node.events);
}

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
    if (!any && retiring)
        event_base_loopbreak(node.events);
    else if (any || holds || node.system)
        event_del(idle);
    else
        event_arm(idle, IDLE_MS);
}

void listener_retire(void)
{
    retiring = true;
    listener_note_clients(!LIST_EMPTY(&clients));
}

void listener_hold(bool held)
{
    holds = held ? holds + 1 : holds - 1;
    listener_note_clients(!LIST_EMPTY(&clients));
}

void listener_start(int socket)
{
    accepting = must_event(socket, EV_READ | EV_PERSIST, on_connection, NULL);
    resuming = must_event(-1, 0, on_resume, NULL);
    idle = must_event(-1, 0, on_idle, NULL);
    watching = must_event(-1, EV_PERSIST, on_watch, NULL);
    must(event_add(accepting, NULL) == 0);
    if (claim.held)
        event_arm(watching, WATCH_MS);
    listener_note_clients(false);
}
