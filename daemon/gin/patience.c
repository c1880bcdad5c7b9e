/* Tells an idle machine, where polling is free, from an oversubscribed one. */
#include "daemon/gin/patience.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/param.h>

#include "ipc/settings.h"

enum {
    DELAY_NS = 20000, /* a yield that takes longer let another thread run */
    MOST_DELAYS = 8,
    /* A thread that yields to a busy one loses a whole time slice, while one that sleeps is woken at once. */
    SLICE_NS = 500000,
    CROWDED_SLICES = 50,
    LONGEST_CROWDING_NS = 100000000,
};

bool patience_is_spent(const struct patience *patience, int64_t now, bool woken)
{
    return (woken && (now < patience->crowded || patience->delays >= MOST_DELAYS)) ||
           now - patience->worked >= setting_int(SETTING_FERRY_POLL_TIME) * NS_PER_MS;
}

void patience_yield(struct patience *patience)
{
    int64_t before = monotonic_ns();
    sched_yield();
    int64_t delay = monotonic_ns() - before;
    patience->delays += delay > DELAY_NS;
    if (delay > SLICE_NS)
        patience->crowded = before + MIN(delay * CROWDED_SLICES, LONGEST_CROWDING_NS);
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
