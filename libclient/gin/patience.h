/* How a CPU waits for a word that nobody announces: it yields for a while, and then naps. */
#pragma once

#include <sched.h>
#include <time.h>

enum { PATIENCE_YIELDS = 2000, PATIENCE_NAP_NS = 100000 };

/* `rounds` starts at 0, and again whenever there is progress. */
static inline void patience_spend(unsigned *rounds)
{
    if (*rounds < PATIENCE_YIELDS) {
        ++*rounds;
        sched_yield();
    } else {
        nanosleep(&(struct timespec){.tv_nsec = PATIENCE_NAP_NS}, NULL);
    }
}
