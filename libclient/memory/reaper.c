/* Runs deferred jobs when no kernel of the library is running, and none can start. */
#include "libclient/memory/reaper.h"

#include <pthread.h>
#include <stdatomic.h>

#include "libclient/session/service.h"

enum { POLL_MILLISECONDS = 5 };
#define DEFERRED_BYTES_CAP ((size_t)4 << 30)

/* Jobs only ever try to take this, so a launch waits for jobs that run and never for jobs that wait. */
static pthread_rwlock_t launch_lock = PTHREAD_RWLOCK_INITIALIZER;

static pthread_mutex_t watch_lock = PTHREAD_MUTEX_INITIALIZER;
static struct reaper_watch *watches;

static _Atomic(struct reaper_job *) jobs; /* newest first */
static atomic_size_t job_count, deferred_bytes, holds;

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
    pthread_mutex_unlock(&watch_lock);
}

void reaper_watch_remove(struct reaper_watch *watch)
{
    pthread_mutex_lock(&watch_lock);
    struct reaper_watch **link = &watches;
    while (*link && *link != watch)
        link = &(*link)->next;
    if (*link)
        *link = watch->next;
    pthread_mutex_unlock(&watch_lock);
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

static void jobs_run(void)
{
    struct reaper_job *next;
    for (struct reaper_job *job = jobs_take_oldest_first(); job;
         job = next ? next : jobs_take_oldest_first()) {
        size_t bytes = job->bytes;
        next = job->next;
        job->run(job);
        atomic_fetch_sub(&deferred_bytes, bytes);
        atomic_fetch_sub(&job_count, 1);
    }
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
    if (atomic_load(&job_count) > 0 && pthread_rwlock_trywrlock(&launch_lock) == 0) {
        if (atomic_load(&holds) == 0 && !watches_busy())
            jobs_run();
        pthread_rwlock_unlock(&launch_lock);
    }
    return atomic_load(&job_count) == 0;
}

/* A graph may live for days, so holds are not polled: the last one to end wakes the task. */
static int reap(void)
{
    return atomic_load(&holds) > 0 || reaper_drain() ? -1 : POLL_MILLISECONDS;
}

static struct service_task task = {.run = reap};

void reaper_hold(void)
{
    atomic_fetch_add(&holds, 1);
}

void reaper_unhold(void)
{
    if (atomic_fetch_sub(&holds, 1) == 1 && atomic_load(&job_count) > 0)
        service_wake(&task);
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
