/* Starts the daemon's data threads, and decides how long they poll before they sleep. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "ipc/monotonic.h"

#define NS_PER_MS INT64_C(1000000)

/* Zeroed for a thread that has never had work. */
struct poll_budget {
    int64_t last_work;       /* on the monotonic clock */
    unsigned preemptions;    /* yields since then during which another thread ran */
    int64_t contended_until; /* until then, it sleeps without polling first */
};

static inline void poll_budget_renew(struct poll_budget *budget, int64_t now)
{
    budget->last_work = now;
    budget->preemptions = 0;
}

/*
 * True after FERRY_POLL_TIME without work, or sooner if the CPU is contended and new work would wake the
 * thread (`woken`).
 */
bool poll_budget_is_spent(const struct poll_budget *budget, int64_t now, bool woken);

/* Yields the CPU between two polls, and notes whether another thread took it. */
void poll_budget_yield(struct poll_budget *budget);

/* Starts a thread that takes no signals and never ends. Returns false with errno. */
bool thread_start(void *(*run)(void *argument), void *argument);

/* How many CPUs the daemon may run on. */
int cpu_count(void);
