/* Runs deferred jobs when no kernel of the library is running, and none can start. */
#include "libclient/memory/reaper.h"

#include <pthread.h>
#include <stdatomic.h>

#include "ipc/fork.h"
#include "libclient/session/service.h"

enum { POLL_MILLISECONDS = 5 };
#define DEFERRED_BYTES_CAP ((size_t)4 << 30)

/* Jobs only ever try to take this, so a launch waits for jobs that run and never for jobs that wait. */
static pthread_rwlock_t launch_lock = PTHREAD_RWLOCK_INITIALIZER;

static pthread_mutex_t watch_lock = PTHREAD_MUTEX_INITIALIZER;
static struct reaper_watch *watches;
FORK_RESET(launch_lock);
FORK_RESET(watch_lock);
FORK_RESET(watches);

static _Atomic(struct reaper_job *) jobs; /* newest first */
static struct reaper_job *ready;          /* oldest first; under the write lock */
static atomic_size_t job_count, deferred_bytes, holds, watch_count;
static atomic_int counts[REAPER_COUNTS];

/* The address of `thread_mark` in the thread that took all the holds, or NULL if several did. */
static _Thread_local char thread_mark;
static _Atomic(const char *) holder;

static int reap(void);
static struct service_task task = {.run = reap};

static void reaper_wake(void)
{
    if (atomic_load(&job_count) > 0)
        service_wake(&task);
}

void reaper_launch_begin(void)
{
    pthread_rwlock_rdlock(&launch_lock);
}

void reaper_launch_end(void)
{
    pthread_rwlock_unlock(&launch_lock);
}

void reaper_watch_add(struct reaper_watch *watch)
{
    pthread_mutex_lock(&watch_lock);
    watch->next = watches;
    watches = watch;
    watch_count++;
    pthread_mutex_unlock(&watch_lock);
}

void reaper_watch_remove(struct reaper_watch *watch)
{
    pthread_mutex_lock(&watch_lock);
    struct reaper_watch **link = &watches;
    while (*link && *link != watch)
        link = &(*link)->next;
    if (*link) {
        *link = watch->next;
        watch_count--;
    }
    pthread_mutex_unlock(&watch_lock);
    reaper_wake();
}

static bool watches_busy(void)
{
    bool busy = false;
    pthread_mutex_lock(&watch_lock);
    for (struct reaper_watch *watch = watches; watch && !busy; watch = watch->next)
        busy = watch->busy(watch->context);
    pthread_mutex_unlock(&watch_lock);
    return busy;
}

static struct reaper_job *jobs_take_oldest_first(void)
{
    struct reaper_job *oldest = NULL, *next;
    for (struct reaper_job *job = atomic_exchange(&jobs, NULL); job; job = next) {
        next = job->next;
        job->next = oldest;
        oldest = job;
    }
    return oldest;
}

/* A replay may start at any time, so each job looks again. */
static bool jobs_run(bool (*allowed)(void))
{
    if (atomic_load(&job_count) > 0 && allowed() && pthread_rwlock_trywrlock(&launch_lock) == 0) {
        while ((ready || (ready = jobs_take_oldest_first())) && allowed() && !watches_busy()) {
            struct reaper_job *job = ready;
            size_t bytes = job->bytes;
            ready = job->next;
            job->run(job);
            atomic_fetch_sub(&deferred_bytes, bytes);
            atomic_fetch_sub(&job_count, 1);
        }
        pthread_rwlock_unlock(&launch_lock);
    }
    return atomic_load(&job_count) == 0;
}

/* One rank's launches run in call order, so a replay that slips in before a job ends without a later one. */
static bool replays_need_nothing(void)
{
    return watch_count == 1 && !counts[REAPER_SERVED];
}

static bool allowed_anywhere(void)
{
    return !counts[REAPER_DEVICE_COMMS] && (!holds || replays_need_nothing());
}

/* Another thread's rank may replay at any moment, and would wait for this thread's. */
static bool replays_are_own(void)
{
    return !holds || !counts[REAPER_CO_RANKS] || holder == &thread_mark;
}

static bool allowed_before_launch(void)
{
    return !allowed_anywhere() && !counts[REAPER_DEVICE_COMMS] && replays_are_own();
}

static bool allowed_with_device(void)
{
    return !allowed_anywhere() && replays_are_own() &&
           (!counts[REAPER_DEVICE_COMMS] || (!counts[REAPER_SERVED] && !counts[REAPER_CO_RANKS]));
}

bool reaper_quiet_begin(void)
{
    if (pthread_rwlock_trywrlock(&launch_lock) != 0)
        return false;
    bool quiet = !watches_busy();
    if (!quiet)
        reaper_quiet_end();
    return quiet;
}

void reaper_quiet_end(void)
{
    pthread_rwlock_unlock(&launch_lock);
}

bool reaper_drain(void)
{
    return jobs_run(allowed_anywhere);
}

void reaper_drain_before_launch(void)
{
    jobs_run(allowed_before_launch);
}

void reaper_drain_with_device(void)
{
    jobs_run(allowed_with_device);
}

/* A graph may live for days, so only busy watches are polled. Other obstacles wake the task as they go. */
static int reap(void)
{
    return !allowed_anywhere() || reaper_drain() ? -1 : POLL_MILLISECONDS;
}

void reaper_hold(void)
{
    pthread_mutex_lock(&watch_lock);
    holder = holds == 0 || holder == &thread_mark ? &thread_mark : NULL;
    holds++;
    pthread_mutex_unlock(&watch_lock);
}

void reaper_unhold(void)
{
    if (atomic_fetch_sub(&holds, 1) == 1)
        reaper_wake();
}

void reaper_count(enum reaper_count which, int change)
{
    counts[which] += change;
    if (change < 0) {
        reaper_wake();
    } else if (which == REAPER_DEVICE_COMMS) {
        reaper_launch_begin();
        reaper_launch_end();
    }
}

bool reaper_has_device_comms(void)
{
    return counts[REAPER_DEVICE_COMMS] > 0;
}

/* If no service thread can be started, the job waits for the next wake or drain. */
void reaper_defer(struct reaper_job *job)
{
    atomic_fetch_add(&deferred_bytes, job->bytes);
    atomic_fetch_add(&job_count, 1);
    struct reaper_job *newest = atomic_load(&jobs);
    do
        job->next = newest;
    while (!atomic_compare_exchange_weak(&jobs, &newest, job));
    service_wake(&task);
}

size_t reaper_deferred_bytes(void)
{
    return atomic_load(&deferred_bytes);
}

bool reaper_full(void)
{
    return reaper_deferred_bytes() > DEFERRED_BYTES_CAP;
}
