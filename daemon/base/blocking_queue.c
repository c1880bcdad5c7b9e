/* Runs each client's blocking work on a thread, and closes descriptors inline where that cannot block. */
#include "daemon/base/blocking_queue.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/base/daemon.h"
#include "daemon/base/thread.h"
#include "daemon/base/worker.h"

enum { TICK_MS = 10, SIGNAL_INTERRUPT = SIGURG };

struct work_item {
    STAILQ_ENTRY(work_item) link;
    struct blocking_queue *queue;
    void (*work)(void *argument);
    void (*done)(void *owner, void *argument);
    void *argument;
    int fd; /* to close, or -1 */
};

struct blocking_queue {
    size_t references, unfinished;
    void *owner;
    struct account account;
    struct event *tick;

    /* Under `lock`. */
    STAILQ_HEAD(, work_item) items;
    enum { THREAD_NONE, THREAD_STARTING, THREAD_RUNNING } state;
    pthread_t thread;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void item_finish(void *argument)
{
    struct work_item *item = argument;
    struct blocking_queue *queue = item->queue;
    queue->unfinished--;
    account_refund(&queue->account, RESOURCE_DESCRIPTORS, item->fd >= 0);
    if (item->done)
        item->done(queue->owner, item->argument);
    free(item);
    blocking_queue_put(queue);
}

static void on_interrupt(int number)
{
    (void)number;
}

/* Completions are posted with the lock held, so the blocking queue cannot be freed under this thread. */
static void *items_run(void *argument)
{
    struct blocking_queue *queue = argument;
    pthread_setname_np(pthread_self(), "ferryd-work");
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGNAL_INTERRUPT);
    sigaction(SIGNAL_INTERRUPT, &(struct sigaction){.sa_handler = on_interrupt, .sa_flags = SA_RESTART},
              NULL);
    pthread_sigmask(SIG_UNBLOCK, &signals, NULL);
    pthread_mutex_lock(&lock);
    queue->thread = pthread_self();
    queue->state = THREAD_RUNNING;
    for (struct work_item *item; (item = STAILQ_FIRST(&queue->items));) {
        STAILQ_REMOVE_HEAD(&queue->items, link);
        pthread_mutex_unlock(&lock);
        if (item->work)
            item->work(item->argument);
        if (item->fd >= 0)
            close(item->fd);
        pthread_mutex_lock(&lock);
        control_defer(item_finish, item);
    }
    queue->state = THREAD_NONE;
    pthread_mutex_unlock(&lock);
    return NULL;
}

/* Starts a thread if work is queued. If that fails, the next tick retries. */
static void blocking_queue_kick(struct blocking_queue *queue)
{
    pthread_mutex_lock(&lock);
    if (queue->state == THREAD_NONE && !STAILQ_EMPTY(&queue->items) && control_defer_start() &&
        thread_start(items_run, queue))
        queue->state = THREAD_STARTING;
    bool starved = queue->state == THREAD_NONE && !STAILQ_EMPTY(&queue->items);
    pthread_mutex_unlock(&lock);
    if ((starved || (queue->unfinished && !queue->owner)) && !event_pending(queue->tick, EV_TIMEOUT, NULL))
        event_arm(queue->tick, TICK_MS);
}

static void on_tick(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct blocking_queue *queue = argument;
    pthread_mutex_lock(&lock);
    if (queue->state == THREAD_RUNNING && !queue->owner)
        pthread_kill(queue->thread, SIGNAL_INTERRUPT);
    pthread_mutex_unlock(&lock);
    blocking_queue_kick(queue);
}

struct blocking_queue *blocking_queue_open(void *owner, struct account account)
{
    struct blocking_queue *queue = must_alloc(sizeof *queue);
    *queue = (struct blocking_queue){
        .references = 1, .owner = owner, .account = account, .tick = must_event(-1, 0, on_tick, queue)};
    STAILQ_INIT(&queue->items);
    control_defer_start(); /* now, because descriptors may have run out later */
    return queue;
}

struct account *blocking_queue_account(struct blocking_queue *queue)
{
    return &queue->account;
}

struct blocking_queue *blocking_queue_get(struct blocking_queue *queue)
{
    queue->references++;
    return queue;
}

void blocking_queue_put(struct blocking_queue *queue)
{
    if (--queue->references)
        return;
    pthread_mutex_lock(&lock);
    account_close(&queue->account);
    event_free(queue->tick);
    free(queue);
    pthread_mutex_unlock(&lock);
}

void blocking_queue_abandon(struct blocking_queue *queue)
{
    queue->owner = NULL;
    blocking_queue_kick(queue);
    blocking_queue_put(queue);
}

static void item_add(struct blocking_queue *queue, struct work_item asked)
{
    struct work_item *item = must_alloc(sizeof *item);
    *item = asked;
    item->queue = blocking_queue_get(queue);
    queue->unfinished++;
    account_force_charge(&queue->account, RESOURCE_DESCRIPTORS, item->fd >= 0);
    pthread_mutex_lock(&lock);
    STAILQ_INSERT_TAIL(&queue->items, item, link);
    pthread_mutex_unlock(&lock);
    blocking_queue_kick(queue);
}

void blocking_queue_run(struct blocking_queue *queue, void (*work)(void *argument),
                        void (*done)(void *owner, void *argument), void *argument)
{
    item_add(queue, (struct work_item){.work = work, .done = done, .argument = argument, .fd = -1});
}

/* Earlier work may still use the descriptor, so it is closed inline only if the queue is empty. */
static bool descriptor_close(struct blocking_queue *queue, int fd, bool quick)
{
    quick = quick && !queue->unfinished;
    if (quick)
        close(fd);
    else
        item_add(queue, (struct work_item){.fd = fd});
    return quick;
}

bool blocking_queue_close_fd(struct blocking_queue *queue, int fd)
{
    if (fd < 0)
        return true;
    /* Check the seals first: fstat() on any other kind of file may block, as on FUSE. */
    struct stat status;
    bool small_memfd = fcntl(fd, F_GET_SEALS) >= 0 && fstat(fd, &status) == 0 &&
                       status.st_blocks <= BLOCKING_QUEUE_QUICK_BYTES / S_BLKSIZE;
    return descriptor_close(queue, fd, small_memfd);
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

/* After shutdown(), the client cannot queue more descriptors in the socket. */
void blocking_queue_close_socket(struct blocking_queue *queue, int socket)
{
    descriptor_close(queue, socket, shutdown(socket, SHUT_RDWR) == 0 && holds_no_descriptor(socket));
}
