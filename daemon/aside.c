/* Runs each client's slow work on a thread, and knows which descriptors are safe to close without one. */
#include "daemon/aside.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/base/thread.h"
#include "daemon/base/worker.h"
#include "daemon/daemon.h"

enum { TICK_MS = 10, SIGNAL_HURRY = SIGURG };

struct task {
    STAILQ_ENTRY(task) link;
    struct aside *aside;
    void (*work)(void *argument);
    void (*done)(void *owner, void *argument);
    void *argument;
    int fd; /* to close, or -1 */
};

struct aside {
    size_t references, unfinished;
    void *owner;
    struct account account;
    struct event *tick;

    /* Under `lock`. */
    STAILQ_HEAD(, task) tasks;
    enum { THREAD_NONE, THREAD_STARTING, THREAD_RUNNING } state;
    pthread_t thread;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void task_finish(void *argument)
{
    struct task *task = argument;
    struct aside *aside = task->aside;
    aside->unfinished--;
    account_refund(&aside->account, RESOURCE_DESCRIPTORS, task->fd >= 0);
    if (task->done)
        task->done(aside->owner, task->argument);
    free(task);
    aside_put(aside);
}

static void on_hurry(int number)
{
    (void)number;
}

static void hurry_allow(void)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGNAL_HURRY);
    sigaction(SIGNAL_HURRY, &(struct sigaction){.sa_handler = on_hurry, .sa_flags = SA_RESTART}, NULL);
    pthread_sigmask(SIG_UNBLOCK, &signals, NULL);
}

/* A task is reported with the lock held, which keeps the aside from being freed until it is released. */
static void *tasks_run(void *argument)
{
    struct aside *aside = argument;
    pthread_setname_np(pthread_self(), "ferryd-aside");
    hurry_allow();
    pthread_mutex_lock(&lock);
    aside->thread = pthread_self();
    aside->state = THREAD_RUNNING;
    for (struct task *task; (task = STAILQ_FIRST(&aside->tasks));) {
        STAILQ_REMOVE_HEAD(&aside->tasks, link);
        pthread_mutex_unlock(&lock);
        if (task->work)
            task->work(task->argument);
        if (task->fd >= 0)
            close(task->fd);
        pthread_mutex_lock(&lock);
        control_defer(task_finish, task);
    }
    aside->state = THREAD_NONE;
    pthread_mutex_unlock(&lock);
    return NULL;
}

/* Sees that waiting tasks have a thread. If the daemon has no room for one, the next tick tries again. */
static void aside_stir(struct aside *aside)
{
    pthread_mutex_lock(&lock);
    if (aside->state == THREAD_NONE && !STAILQ_EMPTY(&aside->tasks) && control_defer_start() &&
        thread_start(tasks_run, aside))
        aside->state = THREAD_STARTING;
    bool starved = aside->state == THREAD_NONE && !STAILQ_EMPTY(&aside->tasks);
    pthread_mutex_unlock(&lock);
    if ((starved || (aside->unfinished && !aside->owner)) && !event_pending(aside->tick, EV_TIMEOUT, NULL))
        event_arm(aside->tick, TICK_MS);
}

static void on_tick(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct aside *aside = argument;
    pthread_mutex_lock(&lock);
    if (aside->state == THREAD_RUNNING && !aside->owner)
        pthread_kill(aside->thread, SIGNAL_HURRY);
    pthread_mutex_unlock(&lock);
    aside_stir(aside);
}

struct aside *aside_open(void *owner, struct account account)
{
    struct aside *aside = must_alloc(sizeof *aside);
    *aside = (struct aside){
        .references = 1, .owner = owner, .account = account, .tick = must_event(-1, 0, on_tick, aside)};
    STAILQ_INIT(&aside->tasks);
    control_defer_start(); /* now, as there may be no descriptor for it later */
    return aside;
}

struct account *aside_account(struct aside *aside)
{
    return &aside->account;
}

struct aside *aside_get(struct aside *aside)
{
    aside->references++;
    return aside;
}

void aside_put(struct aside *aside)
{
    if (--aside->references)
        return;
    pthread_mutex_lock(&lock);
    account_close(&aside->account);
    event_free(aside->tick);
    free(aside);
    pthread_mutex_unlock(&lock);
}

void aside_abandon(struct aside *aside)
{
    aside->owner = NULL;
    aside_stir(aside);
    aside_put(aside);
}

static void task_add(struct aside *aside, struct task asked)
{
    struct task *task = must_alloc(sizeof *task);
    *task = asked;
    task->aside = aside_get(aside);
    aside->unfinished++;
    account_impose(&aside->account, RESOURCE_DESCRIPTORS, task->fd >= 0);
    pthread_mutex_lock(&lock);
    STAILQ_INSERT_TAIL(&aside->tasks, task, link);
    pthread_mutex_unlock(&lock);
    aside_stir(aside);
}

void aside_run(struct aside *aside, void (*work)(void *argument), void (*done)(void *owner, void *argument),
               void *argument)
{
    task_add(aside, (struct task){.work = work, .done = done, .argument = argument, .fd = -1});
}

/* Earlier tasks may use the descriptor, so it never passes them. */
static bool descriptor_close(struct aside *aside, int fd, bool quick)
{
    quick = quick && !aside->unfinished;
    if (quick)
        close(fd);
    else
        task_add(aside, (struct task){.fd = fd});
    return quick;
}

/* The seals come first: asking any other file for its size may wait, as on FUSE. */
static bool is_small_memfd(int fd)
{
    struct stat status;
    return fcntl(fd, F_GET_SEALS) >= 0 && fstat(fd, &status) == 0 &&
           status.st_blocks <= ASIDE_QUICK_BYTES / S_BLKSIZE;
}

bool aside_close(struct aside *aside, int fd)
{
    return fd < 0 || descriptor_close(aside, fd, is_small_memfd(fd));
}

static bool holds_no_descriptor(int socket)
{
    char text[256];
    snprintf(text, sizeof text, "/proc/self/fdinfo/%d", socket);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    ssize_t length = read(fd, text, sizeof text - 1);
    close(fd);
    text[length > 0 ? length : 0] = '\0';
    return strstr(text, "\nscm_fds: 0\n");
}

/* Once it is shut down, nothing more is queued. */
void aside_hang_up(struct aside *aside, int socket)
{
    descriptor_close(aside, socket, shutdown(socket, SHUT_RDWR) == 0 && holds_no_descriptor(socket));
}
