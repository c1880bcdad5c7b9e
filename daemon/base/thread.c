/* Measures how long yields take, so that threads poll on an idle machine and sleep on a busy one. */
#include "daemon/base/thread.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/param.h>

#include "ipc/settings.h"

enum {
    PREEMPTION_NS = 20000, /* a yield that takes longer let another thread run */
    MAX_PREEMPTIONS = 8,
    /* A thread that yields to a busy one loses a whole time slice, while one that sleeps is woken at once. */
    SLICE_NS = 500000,
    CONTENDED_SLICES = 50,
    MAX_CONTENDED_NS = 100000000,
};

bool poll_budget_is_spent(const struct poll_budget *budget, int64_t now, bool woken)
{
    return (woken && (now < budget->contended_until || budget->preemptions >= MAX_PREEMPTIONS)) ||
           now - budget->last_work >= setting_int(SETTING_FERRY_POLL_TIME) * NS_PER_MS;
}

void poll_budget_yield(struct poll_budget *budget)
{
    int64_t before = monotonic_ns();
    sched_yield();
    int64_t delay = monotonic_ns() - before;
    budget->preemptions += delay > PREEMPTION_NS;
    if (delay > SLICE_NS)
        budget->contended_until = before + MIN(delay * CONTENDED_SLICES, MAX_CONTENDED_NS);
}

bool thread_start(void *(*run)(void *argument), void *argument)
{
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = error ? error : pthread_detach(thread);
    return !error;
}

int cpu_count(void)
{
    cpu_set_t cpus[8];
    return sched_getaffinity(0, sizeof cpus, cpus) == 0 ? CPU_COUNT_S(sizeof cpus, cpus) : 1;
}
