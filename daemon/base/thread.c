/* Measures how long yields take, so that threads poll on an idle machine and sleep on a busy one. */
#include "daemon/base/thread.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "daemon/base/daemon.h"
#include "ipc/settings.h"

enum {
    PREEMPTION_NS = 20000, /* a yield that takes longer let another thread run */
    MAX_PREEMPTIONS = 8,
    /* A thread that yields to a busy one loses a whole time slice, while one that sleeps is woken at once. */
    SLICE_NS = 500000,
    CONTENDED_SLICES = 50,
    MAX_CONTENDED_NS = 100000000,

    BRIEF_NS = 2000000,
    /* A yield need not reach threads of other sessions or cgroups. Those show in this thread's CPU time. */
    WINDOW_NS = 40000000,
    MIN_CPU_PERCENT = 60,
    CROWDED_NS = 400000000,
};

bool poll_budget_is_spent(const struct poll_budget *budget, int64_t now, bool woken)
{
    int64_t idle = now - budget->last_work;
    if (idle >= setting_int(SETTING_FERRY_POLL_TIME) * NS_PER_MS || (woken && now < budget->contended_until))
        return true;
    if (idle < BRIEF_NS)
        return woken && budget->preemptions >= MAX_PREEMPTIONS;
    return !budget->lingers || now < budget->crowded_until;
}

static void window_measure(struct poll_budget *budget, int64_t now)
{
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    int64_t cpu_ns = used.tv_sec * 1000 * NS_PER_MS + used.tv_nsec;
    if (budget->window_start &&
        (cpu_ns - budget->window_cpu_ns) * 100 < (now - budget->window_start) * MIN_CPU_PERCENT)
        budget->crowded_until = now + CROWDED_NS;
    budget->window_start = now;
    budget->window_cpu_ns = cpu_ns;
}

void poll_budget_yield(struct poll_budget *budget)
{
    int64_t before = monotonic_ns();
    sched_yield();
    int64_t delay = monotonic_ns() - before;
    budget->preemptions += delay > PREEMPTION_NS;
    if (delay > SLICE_NS)
        budget->contended_until = before + MIN(delay * CONTENDED_SLICES, MAX_CONTENDED_NS);
    if (budget->lingers && before + delay - budget->window_start >= WINDOW_NS)
        window_measure(budget, before + delay);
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
    struct cpus own;
    return sched_getaffinity(0, sizeof own, own.words) == 0 ? CPU_COUNT_S(sizeof own, own.words) : 1;
}

/* The list reads like "0-23,48-71". */
struct cpus cpus_near(const char *device)
{
    struct cpus own = {0}, near = {0};
    sched_getaffinity(0, sizeof own, own.words);
    char *path = must_format("%s/local_cpulist", device), text[4096] = "";
    FILE *file = *device ? fopen(path, "re") : NULL;
    free(path);
    if (!file)
        return own;
    for (char *at = fgets(text, sizeof text, file); at && *at >= '0' && *at <= '9'; at += *at == ',') {
        unsigned long first = strtoul(at, &at, 10), last = *at == '-' ? strtoul(at + 1, &at, 10) : first;
        for (unsigned long cpu = first; cpu <= last && cpu < 8 * sizeof near; cpu++)
            CPU_SET_S(cpu, sizeof near, near.words);
    }
    fclose(file);
    CPU_AND_S(sizeof near, near.words, near.words, own.words);
    return CPU_COUNT_S(sizeof near, near.words) ? near : own;
}
