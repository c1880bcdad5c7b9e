/* Time, and waiting for something that has no descriptor to wait on. */
#pragma once

#include "tests/support/check.h"

#include <time.h>

/* Seconds on a clock that all processes share. */
static inline double clock_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static inline void clock_sleep(double seconds)
{
    struct timespec left = {(time_t)seconds, (long)(seconds * 1e9) % 1000000000};
    while (nanosleep(&left, &left))
        ;
}

/* Fails unless `condition` comes true within `seconds`. */
#define CHECK_EVENTUALLY(condition, seconds)                                                                 \
    for (double deadline_ = clock_now() + (seconds); !(condition); clock_sleep(0.002))                       \
    CHECKF(clock_now() < deadline_, "still false after %g s: %s", (double)(seconds), #condition)
