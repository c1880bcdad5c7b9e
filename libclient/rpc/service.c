/* The process's one service thread: it keeps the connections to daemons, and runs deferred tasks. */
#include "libclient/rpc/service.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <sys/random.h>
#include <unistd.h>

#include "ipc/fork.h"
#include "ipc/log.h"
#include "ipc/monotonic.h"
#include "libclient/rpc/session.h"
#include "libclient/runtime/error.h"
#include "libclient/runtime/exit_guard.h"

#define SESSION_INITIALIZER                                                                                  \
    {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER, .wake_fd = -1, .doorbells = -1}

enum { RETRY_MS = 10 }; /* while the process is out of descriptors */

struct session session = SESSION_INITIALIZER;

/* The parent's state in a forked child, kept only for leak checkers. It may be inconsistent. */
__attribute__((used)) static struct session inherited;

/* No lock is taken before fork(), since that could violate the lock order of other layers. */
static void session_restart_in_child(void)
{
    if (session.process)
        inherited = session;
    for (struct service_task *task = session.tasks; task; task = task->next)
        task->listed = false;
    if (session.wake_fd >= 0)
        close(session.wake_fd);
    if (session.doorbells >= 0)
        close(session.doorbells);
    connections_reset_in_child();
    unsigned forks = session.forks + 1;
    session = (struct session)SESSION_INITIALIZER;
    session.forks = forks;
}

static void fork_handler_install(void)
{
    fork_resets_install();
    pthread_atfork(NULL, NULL, session_restart_in_child);
}

void session_prepare(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fork_handler_install);
    log_reserve_streams();
}

void session_wake(void)
{
    eventfd_write(session.wake_fd, 1);
}

/* Runs the tasks that are due, and returns when the next one is. */
static int64_t tasks_run(void)
{
    int64_t next = NEVER;
    for (struct service_task *task = session.tasks; task; task = task->next) {
        if (task->due <= monotonic_ms()) {
            task->due = NEVER;
            pthread_mutex_unlock(&session.lock);
            int delay = task->run();
            pthread_mutex_lock(&session.lock);
            if (delay >= 0 && task->due == NEVER)
                task->due = monotonic_ms() + delay;
        }
        next = MIN(next, task->due);
    }
    return next;
}

static int timeout_until(int64_t due)
{
    int64_t left = due - monotonic_ms();
    return due == NEVER ? -1 : (int)MAX(0, MIN(left, INT_MAX));
}

/* The application may close descriptors that it does not own. Stop using their numbers if it has. */
static void closed_descriptors_replace(const struct pollfd *wake, const struct pollfd *doorbells)
{
    pthread_mutex_lock(&session.lock);
    if (doorbells->revents & POLLNVAL)
        session.doorbells = -1;
    if (wake->revents & POLLNVAL || session.wake_fd < 0)
        session.wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    pthread_mutex_unlock(&session.lock);
}

static void *service_run(void *argument)
{
    (void)argument;
    pthread_setname_np(pthread_self(), "ferry");
    exit_guard_adopt_thread();
    for (;;) {
        pthread_mutex_lock(&session.lock);
        struct pollfd watched[2 + LIMIT_PROCESS_DAEMONS];
        size_t daemons;
        watched[0] = (struct pollfd){.fd = session.wake_fd, .events = POLLIN};
        int64_t task_due = tasks_run(), connection_due = connections_progress(&watched[2], &daemons);
        watched[1] = (struct pollfd){.fd = session.doorbells, .events = POLLIN};
        pthread_mutex_unlock(&session.lock);

        int timeout = watched[0].fd < 0 ? RETRY_MS : timeout_until(MIN(task_due, connection_due));
        if (poll(watched, 2 + daemons, timeout) < 0)
            usleep(RETRY_MS * 1000);
        if (watched[0].revents & POLLIN)
            eventfd_read(watched[0].fd, &(eventfd_t){0});
        connections_receive(&watched[2], daemons);
        if (watched[1].revents & POLLIN)
            networks_serve();
        if (watched[0].fd < 0 || (watched[0].revents | watched[1].revents) & POLLNVAL)
            closed_descriptors_replace(&watched[0], &watched[1]);
    }
    return NULL;
}

int background_thread_start(pthread_t *thread, void *(*run)(void *argument), void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

ncclResult_t session_start(void)
{
    uint64_t process;
    pthread_t thread;
    if (session.process)
        return ncclSuccess;
    if (getrandom(&process, sizeof process, 0) != sizeof process)
        return error_from_errno("cannot get random bytes");
    if (session.wake_fd < 0 && (session.wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return error_from_errno("cannot make an eventfd for the service thread");
    if ((errno = background_thread_start(&thread, service_run, NULL)))
        return error_from_errno("cannot start the service thread");
    pthread_detach(thread);
    session.process = process | 1;
    return ncclSuccess;
}

ncclResult_t service_wake(struct service_task *task)
{
    session_prepare();
    pthread_mutex_lock(&session.lock);
    ncclResult_t result = session_start();
    if (result == ncclSuccess && (!task->listed || task->due)) {
        task->due = 0;
        if (!task->listed) {
            task->next = session.tasks;
            __atomic_store_n(&session.tasks, task, __ATOMIC_RELEASE);
            task->listed = true;
        }
        session_wake();
    }
    pthread_mutex_unlock(&session.lock);
    return result;
}
