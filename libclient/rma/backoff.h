/* Backoff for polling a word that has no wake-up: yield for a while, and then sleep. */
#pragma once

#include <sched.h>
#include <time.h>

enum { BACKOFF_YIELDS = 2000, BACKOFF_SLEEP_NS = 100000 };

/* Start `rounds` at 0, and reset it whenever there is progress. */
static inline void backoff_pause(unsigned *rounds)
{
    if (*rounds < BACKOFF_YIELDS) {
        ++*rounds;
        sched_yield();
    } else {
        nanosleep(&(struct timespec){.tv_nsec = BACKOFF_SLEEP_NS}, NULL);
    }
}
