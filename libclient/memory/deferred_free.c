/* Runs deferred jobs when no kernel of the library is running, and none can start. */
#include "libclient/memory/deferred_free.h"

#include <pthread.h>
#include <stdatomic.h>

#include "ipc/fork.h"
#include "libclient/rpc/service.h"

enum { POLL_MILLISECONDS = 5 };
#define DEFERRED_BYTES_CAP ((size_t)4 << 30)

/* Jobs only ever try to take this, so a launch waits for jobs that run and never for jobs that wait. */
static pthread_rwlock_t launch_lock = PTHREAD_RWLOCK_INITIALIZER;

static pthread_mutex_t watch_lock = PTHREAD_MUTEX_INITIALIZER;
static struct deferred_free_watch *watches;
FORK_RESET(launch_lock);
FORK_RESET(watch_lock);
FORK_RESET(watches);

static _Atomic(struct deferred_free_job *) jobs; /* newest first */
static struct deferred_free_job *ready;          /* oldest first; under the write lock */
static atomic_size_t job_count, deferred_bytes, graphs, watch_count;
static atomic_int counts[DEFERRED_FREE_COUNTS];

/* The address of `thread_mark` in the thread that captured all the graphs, or NULL if several did. */
static _Thread_local char thread_mark;
static _Atomic(const char *) graph_thread;

static int run_on_service_thread(void);
static struct service_task task = {.run = run_on_service_thread};

static void deferred_free_wake(void)
{
    if (atomic_load(&job_count) > 0)
        service_wake(&task);
}

void deferred_free_launch_begin(void)
{
    pthread_rwlock_rdlock(&launch_lock);
}

void deferred_free_launch_end(void)
{
    pthread_rwlock_unlock(&launch_lock);
}

void deferred_free_watch_add(struct deferred_free_watch *watch)
{
    pthread_mutex_lock(&watch_lock);
    watch->next = watches;
    watches = watch;
    watch_count++;
    pthread_mutex_unlock(&watch_lock);
}

void deferred_free_watch_remove(struct deferred_free_watch *watch)
{
    pthread_mutex_lock(&watch_lock);
    struct deferred_free_watch **link = &watches;
    while (*link && *link != watch)
        link = &(*link)->next;
    if (*link) {
        *link = watch->next;
        watch_count--;
    }
    pthread_mutex_unlock(&watch_lock);
    deferred_free_wake();
}

static bool watches_busy(void)
{
    bool busy = false;
    pthread_mutex_lock(&watch_lock);
    for (struct deferred_free_watch *watch = watches; watch && !busy; watch = watch->next)
        busy = watch->busy(watch->context);
    pthread_mutex_unlock(&watch_lock);
    return busy;
}

static struct deferred_free_job *jobs_take_oldest_first(void)
{
    struct deferred_free_job *oldest = NULL, *next;
    for (struct deferred_free_job *job = atomic_exchange(&jobs, NULL); job; job = next) {
        next = job->next;
        job->next = oldest;
        oldest = job;
    }
    return oldest;
}

/* A replay may start at any time, so the conditions are checked before each job. */
static bool jobs_run(bool (*allowed)(void))
{
    if (atomic_load(&job_count) > 0 && allowed() && pthread_rwlock_trywrlock(&launch_lock) == 0) {
        while ((ready || (ready = jobs_take_oldest_first())) && allowed() && !watches_busy()) {
            struct deferred_free_job *job = ready;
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

/* With one rank and no bounce copies, a replay that starts before a job can end without this process. */
static bool replays_need_nothing(void)
{
    return watch_count == 1 && !counts[DEFERRED_FREE_BOUNCED_MEMORY];
}

static bool allowed_on_any_thread(void)
{
    return !counts[DEFERRED_FREE_DEVICE_COMMS] && (!graphs || replays_need_nothing());
}

/* Another thread's rank may replay at any moment, and would wait for this thread's. */
static bool only_this_thread_replays(void)
{
    return !graphs || !counts[DEFERRED_FREE_SAME_PROCESS_RANKS] || graph_thread == &thread_mark;
}

static bool allowed_before_launch(void)
{
    return !allowed_on_any_thread() && !counts[DEFERRED_FREE_DEVICE_COMMS] && only_this_thread_replays();
}

static bool allowed_after_sync(void)
{
    return !allowed_on_any_thread() && only_this_thread_replays() &&
           (!counts[DEFERRED_FREE_DEVICE_COMMS] ||
            (!counts[DEFERRED_FREE_BOUNCED_MEMORY] && !counts[DEFERRED_FREE_SAME_PROCESS_RANKS]));
}

bool deferred_free_try_block_launches(void)
{
    if (pthread_rwlock_trywrlock(&launch_lock) != 0)
        return false;
    bool idle = !watches_busy();
    if (!idle)
        deferred_free_unblock_launches();
    return idle;
}

void deferred_free_unblock_launches(void)
{
    pthread_rwlock_unlock(&launch_lock);
}

bool deferred_free_run(void)
{
    return jobs_run(allowed_on_any_thread);
}

void deferred_free_run_before_launch(void)
{
    jobs_run(allowed_before_launch);
}

void deferred_free_run_after_sync(void)
{
    jobs_run(allowed_after_sync);
}

/* A graph may live for days, so only busy watches are polled. Other obstacles wake the task as they end. */
static int run_on_service_thread(void)
{
    return !allowed_on_any_thread() || deferred_free_run() ? -1 : POLL_MILLISECONDS;
}

void deferred_free_graph_add(void)
{
    pthread_mutex_lock(&watch_lock);
    graph_thread = graphs == 0 || graph_thread == &thread_mark ? &thread_mark : NULL;
    graphs++;
    pthread_mutex_unlock(&watch_lock);
}

void deferred_free_graph_remove(void)
{
    if (atomic_fetch_sub(&graphs, 1) == 1)
        deferred_free_wake();
}

void deferred_free_count(enum deferred_free_count which, int change)
{
    counts[which] += change;
    if (change < 0) {
        deferred_free_wake();
    } else if (which == DEFERRED_FREE_DEVICE_COMMS) {
        deferred_free_launch_begin();
        deferred_free_launch_end();
    }
}

bool deferred_free_has_device_comms(void)
{
    return counts[DEFERRED_FREE_DEVICE_COMMS] > 0;
}

/* If no service thread can be started, the job waits for the next wake or drain. */
void deferred_free_add(struct deferred_free_job *job)
{
    atomic_fetch_add(&deferred_bytes, job->bytes);
    atomic_fetch_add(&job_count, 1);
    struct deferred_free_job *newest = atomic_load(&jobs);
    do
        job->next = newest;
    while (!atomic_compare_exchange_weak(&jobs, &newest, job));
    service_wake(&task);
}

size_t deferred_free_bytes(void)
{
    return atomic_load(&deferred_bytes);
}

bool deferred_free_is_full(void)
{
    return deferred_free_bytes() > DEFERRED_BYTES_CAP;
}
