/* How a CPU waits for a word that nobody announces: it yields for a while, and then naps. */
#pragma once

#include <sched.h>
#include <time.h>

enum { BACKOFF_YIELDS = 2000, BACKOFF_SLEEP_NS = 100000 };

/* `rounds` starts at 0, and again whenever there is progress. */
static inline void backoff_pause(unsigned *rounds)
{
    if (*rounds < BACKOFF_YIELDS) {
        ++*rounds;
        sched_yield();
    } else {
        nanosleep(&(struct timespec){.tv_nsec = BACKOFF_SLEEP_NS}, NULL);
    }
}
