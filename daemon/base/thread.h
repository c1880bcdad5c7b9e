/* Starts and places the daemon's data threads, and decides how long they poll before they sleep. */
#pragma once

#include <sched.h>
#include <stdbool.h>
#include <stdint.h>

#include "ipc/monotonic.h"

#define NS_PER_MS INT64_C(1000000)

/* Zeroed for a thread that has never had work. Times are on the monotonic clock. */
struct poll_budget {
    bool lingers; /* its owner sets this to poll for all of FERRY_POLL_TIME, and not 2 ms at most */
    int64_t last_work;
    unsigned preemptions;    /* yields since then during which another thread ran */
    int64_t contended_until; /* until then, it sleeps without polling first */

    /* Its share of a CPU is measured while it is awake. If that is low, it stops lingering for a while. */
    int64_t window_start, window_cpu_ns;
    int64_t crowded_until;
};

static inline void poll_budget_renew(struct poll_budget *budget, int64_t now)
{
    budget->last_work = now;
    budget->preemptions = 0;
}

static inline void poll_budget_note_sleep(struct poll_budget *budget)
{
    budget->window_start = 0;
}

/*
 * True after FERRY_POLL_TIME without work, or sooner if other threads want the CPU. A thread that new work
 * would wake (`woken`) gives way at once.
 */
bool poll_budget_is_spent(const struct poll_budget *budget, int64_t now, bool woken);

/* Yields the CPU between two polls, and notes whether another thread took it. */
void poll_budget_yield(struct poll_budget *budget);

/* Starts a thread that takes no signals and never ends. Returns false with errno. */
bool thread_start(void *(*run)(void *argument), void *argument);

/* How many CPUs the daemon may run on. */
int cpu_count(void);

struct cpus {
    cpu_set_t words[8];
};

/*
 * The daemon's CPUs on the NUMA node of a device, given as its folder in sysfs. All the daemon's CPUs if that
 * is empty or unknown, or it has none there. Call this from a thread that has not been bound.
 */
struct cpus cpus_near(const char *device);
