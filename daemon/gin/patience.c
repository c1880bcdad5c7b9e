/* Tells an idle machine, where polling is free, from an oversubscribed one. */
#include "daemon/gin/patience.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include "ipc/settings.h"

enum {
    DELAY_NS = 20000, /* a yield that takes longer let another thread run */
    MOST_DELAYS = 3,
};

bool patience_is_spent(const struct patience *patience, int64_t now)
{
    return patience->delays >= MOST_DELAYS ||
           now - patience->worked >= setting_int(SETTING_FERRY_POLL_TIME) * NS_PER_MS;
}

void patience_yield(struct patience *patience)
{
    int64_t before = monotonic_ns();
    sched_yield();
    patience->delays += monotonic_ns() - before > DELAY_NS;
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
