/* The clock of deadlines. */
#pragma once

#include <stdint.h>
#include <time.h>

static inline int64_t monotonic_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* The wall clock, only for dating things. */
static inline int64_t realtime_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline int64_t monotonic_ms(void)
{
    return monotonic_ns() / 1000000;
}

/* Times a wait that polls at least every STOPWATCH_STEP_MS. A longer gap means that the process was
 * suspended, and counts only as that much. It starts as zeros, and runs from its first reading. */
struct stopwatch {
    int64_t read_at, ms;
};

enum { STOPWATCH_STEP_MS = 250 };

static inline int64_t stopwatch_read(struct stopwatch *watch)
{
    int64_t now = monotonic_ms(), gap = watch->read_at ? now - watch->read_at : 0;
    watch->read_at = now;
    return watch->ms += gap < STOPWATCH_STEP_MS ? gap : STOPWATCH_STEP_MS;
}
