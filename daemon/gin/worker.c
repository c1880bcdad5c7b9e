/* Runs progress threads, which poll while that pays and doze otherwise. */
#include "daemon/gin/worker.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/daemon.h"
#include "daemon/gin/patience.h"
#include "ipc/settings.h"

enum {
    MOST_WORKERS = 64,
    EVENTS_PER_TURN = 64,
    /* Queues that nobody rings for are looked at every millisecond, or 1% of the time since the last work. */
    SILENCE_PER_PERIOD = 100,
    LONGEST_PERIOD_MS = 10,
};

struct worker {
    pthread_mutex_t lock;
    unsigned wanted; /* by the control thread */
    bool dozing;
    int poll;
    struct watch bell;
    int64_t now;

    TAILQ_HEAD(, duty) duties;
    size_t duty_count;

    /* They are fetched under the lock, so that a watch which ends can be struck out. */
    struct epoll_event events[EVENTS_PER_TURN];
    int event_count;
};

void worker_watch(struct worker *worker, struct watch *watch, uint32_t events)
{
    if (events == watch->events)
        return;
    int change = !events ? EPOLL_CTL_DEL : watch->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    must(epoll_ctl(worker->poll, change, watch->fd, &(struct epoll_event){events, {watch}}) == 0);
    watch->events = events;
    for (int i = 0; !events && i < worker->event_count; i++)
        if (worker->events[i].data.ptr == watch)
            worker->events[i].data.ptr = NULL;
}

void worker_wake(struct worker *worker)
{
    if (__atomic_exchange_n(&worker->dozing, false, __ATOMIC_SEQ_CST))
        eventfd_write(worker->bell.fd, 1);
}

int64_t worker_now(const struct worker *worker)
{
    return worker->now;
}

static void on_bell(struct watch *watch, uint32_t events)
{
    (void)events;
    eventfd_read(watch->fd, &(eventfd_t){0});
}

static bool watches_run(struct worker *worker)
{
    int count = worker->event_count = epoll_wait(worker->poll, worker->events, EVENTS_PER_TURN, 0);
    for (int i = 0; i < count; i++) {
        struct watch *watch = worker->events[i].data.ptr;
        if (watch)
            watch->ready(watch, worker->events[i].events);
    }
    worker->event_count = 0;
    return count > 0;
}

/* A user's duties are adjacent. One busy duty of each user gets a turn, and then goes behind the rest. */
static enum pace duties_run(struct worker *worker)
{
    enum pace pace = PACE_ASLEEP;
    for (struct duty *duty = TAILQ_FIRST(&worker->duties), *next; duty; duty = next) {
        enum pace own = duty->turn(duty);
        pace = MAX(pace, own);
        struct duty *last = duty;
        while ((next = TAILQ_NEXT(last, link)) && own == PACE_BUSY && next->user == duty->user)
            last = next;
        if (last != duty) {
            TAILQ_REMOVE(&worker->duties, duty, link);
            TAILQ_INSERT_AFTER(&worker->duties, last, duty, link);
        }
    }
    return pace;
}

static enum pace duties_doze(struct worker *worker, bool dozing)
{
    enum pace pace = PACE_ASLEEP;
    struct duty *duty;
    TAILQ_FOREACH (duty, &worker->duties, link) {
        enum pace own = duty->doze(duty, dozing);
        pace = MAX(pace, own);
    }
    return pace;
}

/* Returns with the lock, once there may be work. An empty look costs one system call. */
static void worker_doze(struct worker *worker, int64_t worked)
{
    __atomic_store_n(&worker->dozing, true, __ATOMIC_SEQ_CST);
    for (enum pace pace; (pace = duties_doze(worker, true)) != PACE_BUSY;) {
        int64_t period = MIN((worker->now - worked) / NS_PER_MS / SILENCE_PER_PERIOD, LONGEST_PERIOD_MS);
        int timeout = pace == PACE_ASLEEP ? -1 : pace == PACE_POLLED ? (int)MAX(period, 1) : 1;
        pthread_mutex_unlock(&worker->lock);
        int count = epoll_wait(worker->poll, &(struct epoll_event){0}, 1, timeout);
        pthread_mutex_lock(&worker->lock);
        worker->now = monotonic_ns();
        if (count || pace == PACE_WAITING)
            break;
    }
    __atomic_store_n(&worker->dozing, false, __ATOMIC_SEQ_CST);
    duties_doze(worker, false);
}

static void *worker_run(void *argument)
{
    struct worker *worker = argument;
    struct patience patience = {0};
    pthread_setname_np(pthread_self(), "ferryd-progress");
    for (;;) {
        pthread_mutex_lock(&worker->lock);
        worker->now = monotonic_ns();
        bool heard = watches_run(worker);
        enum pace pace = duties_run(worker);
        bool busy = pace == PACE_BUSY || heard;
        if (busy)
            patience_renew(&patience, worker->now);
        bool dozes = !busy && patience_is_spent(&patience, worker->now, pace != PACE_POLLED);
        if (dozes)
            worker_doze(worker, patience.worked);
        pthread_mutex_unlock(&worker->lock);

        if (!busy && !dozes)
            patience_yield(&patience);
        while (__atomic_load_n(&worker->wanted, __ATOMIC_RELAXED))
            sched_yield();
    }
    return NULL;
}

static struct worker *worker_start(void)
{
    struct worker *worker = must_alloc(sizeof *worker);
    pthread_mutex_init(&worker->lock, NULL);
    TAILQ_INIT(&worker->duties);
    worker->poll = epoll_create1(EPOLL_CLOEXEC);
    worker->bell = (struct watch){.ready = on_bell, .fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    if (worker->poll >= 0 && worker->bell.fd >= 0) {
        worker_watch(worker, &worker->bell, EPOLLIN);
        if (thread_start(worker_run, worker))
            return worker;
    }
    int error = errno;
    close(worker->poll);
    close(worker->bell.fd);
    free(worker);
    errno = error;
    return NULL;
}

/* What other threads ask of the control thread. */

struct chore {
    struct chore *next;
    void (*run)(void *argument);
    void *argument;
};

static struct {
    pthread_mutex_t lock;
    struct chore *first, **end;
    int bell;
} chores = {PTHREAD_MUTEX_INITIALIZER, NULL, &chores.first, -1};

void control_defer(void (*run)(void *argument), void *argument)
{
    struct chore *chore = must_alloc(sizeof *chore);
    *chore = (struct chore){.run = run, .argument = argument};
    pthread_mutex_lock(&chores.lock);
    if (!chores.first)
        eventfd_write(chores.bell, 1);
    *chores.end = chore;
    chores.end = &chore->next;
    pthread_mutex_unlock(&chores.lock);
}

static void on_chores(int bell, short what, void *argument)
{
    (void)what, (void)argument;
    pthread_mutex_lock(&chores.lock);
    eventfd_read(bell, &(eventfd_t){0});
    struct chore *chore = chores.first;
    chores.first = NULL;
    chores.end = &chores.first;
    pthread_mutex_unlock(&chores.lock);
    for (struct chore *next; chore; chore = next) {
        next = chore->next;
        chore->run(chore->argument);
        free(chore);
    }
}

bool chores_start(void)
{
    if (chores.bell < 0 && (chores.bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) >= 0)
        must(event_add(must_event(chores.bell, EV_READ | EV_PERSIST, on_chores, NULL), NULL) == 0);
    return chores.bell >= 0;
}

struct worker *worker_choose(void)
{
    static struct worker *workers[MOST_WORKERS];
    static long long count;
    struct worker *best = NULL;
    for (int i = 0; i < count; i++)
        if (!best || workers[i]->duty_count < best->duty_count)
            best = workers[i];
    long long most = setting_int(SETTING_FERRY_PROGRESS_THREADS);
    if (best && (!best->duty_count || count >= MIN(most ? most : MIN(cpu_count() / 8, 4), MOST_WORKERS)))
        return best;
    return chores_start() && (workers[count] = worker_start()) ? workers[count++] : best;
}

/* A mutex is not fair, so a polling worker stands back while another thread wants it. */
void worker_lock(struct worker *worker)
{
    __atomic_fetch_add(&worker->wanted, 1, __ATOMIC_RELAXED);
    pthread_mutex_lock(&worker->lock);
    __atomic_fetch_sub(&worker->wanted, 1, __ATOMIC_RELAXED);
    worker->now = monotonic_ns();
}

void worker_unlock(struct worker *worker)
{
    pthread_mutex_unlock(&worker->lock);
    worker_wake(worker);
}

void worker_add(struct worker *worker, struct duty *duty)
{
    struct duty *other;
    TAILQ_FOREACH (other, &worker->duties, link)
        if (other->user == duty->user)
            break;
    if (other)
        TAILQ_INSERT_BEFORE(other, duty, link);
    else
        TAILQ_INSERT_TAIL(&worker->duties, duty, link);
    worker->duty_count++;
}

void worker_remove(struct worker *worker, struct duty *duty)
{
    TAILQ_REMOVE(&worker->duties, duty, link);
    worker->duty_count--;
}
