/* Runs progress threads, which poll while they have work and sleep otherwise. */
#include "daemon/base/worker.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/base/daemon.h"
#include "daemon/base/thread.h"
#include "ipc/settings.h"

enum {
    MAX_WORKERS = 64,
    EVENTS_PER_POLL = 64,
    /* Queues without a doorbell are polled every millisecond, or every 1% of the time since the last work. */
    IDLE_TIME_PER_PERIOD = 100,
    MAX_PERIOD_MS = 20,
};

struct worker {
    pthread_mutex_t lock;
    unsigned lock_waiters; /* threads that are waiting for the lock */
    bool sleeping;
    int epoll_fd;
    struct watch wakeup;
    int64_t now;

    unsigned index;
    char nic[LIMIT_NAME_BYTES]; /* that it is placed for; control thread only */
    struct cpus cpus;
    bool moved; /* it has yet to bind itself to `cpus` */

    TAILQ_HEAD(, poller) pollers;
    size_t poller_count;

    /* Fetched under the lock, so that worker_watch() can cancel the events of a watch that ends. */
    struct epoll_event events[EVENTS_PER_POLL];
    int event_count;
};

static struct worker *workers[MAX_WORKERS];
static unsigned worker_count;

void worker_watch(struct worker *worker, struct watch *watch, uint32_t events)
{
    if (events == watch->events)
        return;
    int change = !events ? EPOLL_CTL_DEL : watch->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    must(epoll_ctl(worker->epoll_fd, change, watch->fd, &(struct epoll_event){events, {watch}}) == 0);
    watch->events = events;
    for (int i = 0; !events && i < worker->event_count; i++)
        if (worker->events[i].data.ptr == watch)
            worker->events[i].data.ptr = NULL;
}

void worker_wake(struct worker *worker)
{
    if (__atomic_exchange_n(&worker->sleeping, false, __ATOMIC_SEQ_CST))
        eventfd_write(worker->wakeup.fd, 1);
}

int64_t worker_now(const struct worker *worker)
{
    return worker->now;
}

static void on_wakeup(struct watch *watch, uint32_t events)
{
    (void)events;
    eventfd_read(watch->fd, &(eventfd_t){0});
}

/* For fairness, only one busy poller of each user runs, and then moves behind that user's others. */
static enum poll_result pollers_run(struct worker *worker)
{
    enum poll_result result = POLLER_IDLE;
    for (struct poller *poller = TAILQ_FIRST(&worker->pollers), *next; poller; poller = next) {
        enum poll_result own = poller->poll(poller);
        result = MAX(result, own);
        struct poller *last = poller;
        while ((next = TAILQ_NEXT(last, entry)) && own == POLLER_BUSY && next->user == poller->user)
            last = next;
        if (last != poller) {
            TAILQ_REMOVE(&worker->pollers, poller, entry);
            TAILQ_INSERT_AFTER(&worker->pollers, last, poller, entry);
        }
    }
    return result;
}

static enum poll_result pollers_arm(struct worker *worker, bool armed)
{
    enum poll_result result = POLLER_IDLE;
    struct poller *poller;
    TAILQ_FOREACH (poller, &worker->pollers, entry) {
        enum poll_result own = poller->arm(poller, armed);
        result = MAX(result, own);
    }
    return result;
}

/* Sleeps until there may be work, and returns with the lock. An empty poll costs one system call. */
static void worker_sleep(struct worker *worker, struct poll_budget *budget)
{
    poll_budget_note_sleep(budget);
    __atomic_store_n(&worker->sleeping, true, __ATOMIC_SEQ_CST);
    for (enum poll_result result; (result = pollers_arm(worker, true)) != POLLER_BUSY;) {
        int64_t period =
            MIN((worker->now - budget->last_work) / NS_PER_MS / IDLE_TIME_PER_PERIOD, MAX_PERIOD_MS);
        int timeout = result == POLLER_IDLE ? -1 : result == POLLER_SPINNING ? (int)MAX(period, 1) : 1;
        pthread_mutex_unlock(&worker->lock);
        int count = epoll_wait(worker->epoll_fd, &(struct epoll_event){0}, 1, timeout);
        pthread_mutex_lock(&worker->lock);
        worker->now = monotonic_ns();
        if (count || result == POLLER_WAITING || !poll_budget_is_spent(budget, worker->now, false))
            break;
    }
    __atomic_store_n(&worker->sleeping, false, __ATOMIC_SEQ_CST);
    pollers_arm(worker, false);
}

/* Returns whether any brought work. A mere wake does not, so that queries keep no thread polling. */
static bool watches_run(struct worker *worker)
{
    bool worked = false;
    worker->event_count = epoll_wait(worker->epoll_fd, worker->events, EVENTS_PER_POLL, 0);
    for (int i = 0; i < worker->event_count; i++) {
        struct watch *watch = worker->events[i].data.ptr;
        worked |= watch != &worker->wakeup;
        if (watch)
            watch->ready(watch, worker->events[i].events);
    }
    worker->event_count = 0;
    return worked;
}

static void *worker_run(void *argument)
{
    struct worker *worker = argument;
    struct poll_budget budget = {0};
    pthread_setname_np(pthread_self(), "ferryd-progress");
    for (;;) {
        pthread_mutex_lock(&worker->lock);
        if (worker->moved)
            sched_setaffinity(0, sizeof worker->cpus, worker->cpus.words);
        worker->moved = false;
        worker->now = monotonic_ns();
        bool busy = watches_run(worker);
        enum poll_result result = pollers_run(worker);
        if ((busy |= result == POLLER_BUSY))
            poll_budget_renew(&budget, worker->now);
        budget.lingers = worker->poller_count;
        bool sleeps = !busy && poll_budget_is_spent(&budget, worker->now, result != POLLER_SPINNING);
        if (sleeps)
            worker_sleep(worker, &budget);
        pthread_mutex_unlock(&worker->lock);

        if (!busy && !sleeps)
            poll_budget_yield(&budget);
        while (__atomic_load_n(&worker->lock_waiters, __ATOMIC_RELAXED))
            sched_yield();
    }
    return NULL;
}

static struct worker *worker_start(void)
{
    struct worker *worker = must_alloc(sizeof *worker);
    pthread_mutex_init(&worker->lock, NULL);
    TAILQ_INIT(&worker->pollers);
    worker->index = worker_count;
    worker->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    worker->wakeup = (struct watch){.ready = on_wakeup, .fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    if (worker->epoll_fd >= 0 && worker->wakeup.fd >= 0) {
        worker_watch(worker, &worker->wakeup, EPOLLIN);
        if (thread_start(worker_run, worker))
            return workers[worker_count++] = worker;
    }
    int error = errno;
    close(worker->epoll_fd);
    close(worker->wakeup.fd);
    free(worker);
    errno = error;
    return NULL;
}

/* Calls that other threads defer to the control thread. */

struct deferred_call {
    struct deferred_call *next;
    void (*run)(void *argument);
    void *argument;
};

static struct {
    pthread_mutex_t lock;
    struct deferred_call *first, **end;
    int wakeup;
} deferred_calls = {PTHREAD_MUTEX_INITIALIZER, NULL, &deferred_calls.first, -1};

void control_defer(void (*run)(void *argument), void *argument)
{
    struct deferred_call *call = must_alloc(sizeof *call);
    *call = (struct deferred_call){.run = run, .argument = argument};
    pthread_mutex_lock(&deferred_calls.lock);
    if (!deferred_calls.first)
        eventfd_write(deferred_calls.wakeup, 1);
    *deferred_calls.end = call;
    deferred_calls.end = &call->next;
    pthread_mutex_unlock(&deferred_calls.lock);
}

static void on_deferred_calls(int wakeup, short what, void *argument)
{
    (void)what, (void)argument;
    pthread_mutex_lock(&deferred_calls.lock);
    eventfd_read(wakeup, &(eventfd_t){0});
    struct deferred_call *call = deferred_calls.first;
    deferred_calls.first = NULL;
    deferred_calls.end = &deferred_calls.first;
    pthread_mutex_unlock(&deferred_calls.lock);
    for (struct deferred_call *next; call; call = next) {
        next = call->next;
        call->run(call->argument);
        free(call);
    }
}

bool control_defer_start(void)
{
    if (deferred_calls.wakeup < 0 && (deferred_calls.wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) >= 0)
        must(event_add(must_event(deferred_calls.wakeup, EV_READ | EV_PERSIST, on_deferred_calls, NULL),
                       NULL) == 0);
    return deferred_calls.wakeup >= 0;
}

/* Choosing and locking. */

static struct worker *lighter_of(struct worker *best, struct worker *other)
{
    return !best || other->poller_count < best->poller_count ? other : best;
}

/* Once no more threads may start, a NIC shares one, on its own NUMA node if there is one. */
struct worker *worker_choose(const char *nic, const char *device, bool copies)
{
    struct cpus cpus = cpus_near(device);
    struct worker *own = NULL, *near = NULL, *any = NULL;
    long long max = setting_int(SETTING_FERRY_PROGRESS_THREADS), own_count = 0;
    for (unsigned i = 0; i < worker_count; i++) {
        any = lighter_of(any, workers[i]);
        if (CPU_EQUAL_S(sizeof cpus, cpus.words, workers[i]->cpus.words))
            near = lighter_of(near, workers[i]);
        if (strcmp(workers[i]->nic, nic) == 0) {
            own = lighter_of(own, workers[i]);
            own_count++;
        }
    }
    if (own && (!copies || !own->poller_count || own_count >= (max ? max : MIN(cpu_count() / 8, 4))))
        return own;
    struct worker *worker = any && !any->poller_count ? any : NULL;
    if (!worker && worker_count < MIN(max ? max : cpu_count(), MAX_WORKERS) && control_defer_start())
        worker = worker_start();
    if (!worker)
        return near ? near : any;
    snprintf(worker->nic, sizeof worker->nic, "%s", nic);
    workers_lock(worker_bit(worker));
    worker->cpus = cpus;
    worker->moved = true;
    workers_unlock(worker_bit(worker));
    return worker;
}

uint64_t worker_bit(const struct worker *worker)
{
    return UINT64_C(1) << worker->index;
}

#define WORKERS_EACH(set, worker)                                                                            \
    for (uint64_t left = (set); left && ((worker) = workers[__builtin_ctzll(left)]); left &= left - 1)

/* A mutex is not fair, so a polling worker yields while another thread waits for it. All stop at once. */
void workers_lock(uint64_t set)
{
    struct worker *worker;
    WORKERS_EACH (set, worker)
        __atomic_fetch_add(&worker->lock_waiters, 1, __ATOMIC_RELAXED);
    WORKERS_EACH (set, worker) {
        pthread_mutex_lock(&worker->lock);
        __atomic_fetch_sub(&worker->lock_waiters, 1, __ATOMIC_RELAXED);
        worker->now = monotonic_ns();
    }
}

void workers_unlock(uint64_t set)
{
    struct worker *worker;
    WORKERS_EACH (set, worker) {
        pthread_mutex_unlock(&worker->lock);
        worker_wake(worker);
    }
}

void workers_stop(void)
{
    workers_lock(worker_count ? UINT64_MAX >> (64 - worker_count) : 0);
}

void worker_add(struct worker *worker, struct poller *poller)
{
    struct poller *other;
    TAILQ_FOREACH (other, &worker->pollers, entry)
        if (other->user == poller->user)
            break;
    if (other)
        TAILQ_INSERT_BEFORE(other, poller, entry);
    else
        TAILQ_INSERT_TAIL(&worker->pollers, poller, entry);
    worker->poller_count++;
}

void worker_remove(struct worker *worker, struct poller *poller)
{
    TAILQ_REMOVE(&worker->pollers, poller, entry);
    worker->poller_count--;
}
