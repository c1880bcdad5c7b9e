/* What the daemon's data threads share: how they start, and how long they poll before they sleep. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "ipc/monotonic.h"

#define NS_PER_MS INT64_C(1000000)

/* All zeros is a thread that has never worked. */
struct patience {
    int64_t worked;  /* when it last did */
    unsigned delays; /* yields since then during which another thread ran */
    int64_t crowded; /* until when it sleeps without polling first */
};

static inline void patience_renew(struct patience *patience, int64_t now)
{
    patience->worked = now;
    patience->delays = 0;
}

/* After FERRY_POLL_TIME without work, or sooner if others want the CPU and the thread would be `woken`. */
bool patience_is_spent(const struct patience *patience, int64_t now, bool woken);

/* Offers the CPU to others, between two looks for work. */
void patience_yield(struct patience *patience);

/* Starts a thread that takes no signals and never ends. Returns false with errno. */
bool thread_start(void *(*run)(void *argument), void *argument);

/* How many CPUs the daemon may run on. */
int cpu_count(void);
