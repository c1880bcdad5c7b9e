/* Counts time in steps of fixed nominal length, so being suspended uses up only one step. */
#include "daemon/base/timeout.h"

#include <stdlib.h>
#include <sys/param.h>

#include "daemon/base/daemon.h"

enum { STEPS = 16 };

struct timeout {
    struct event *step;
    int64_t step_ms, passed_ms, total_ms; /* the step under way counts as passed */
    void (*expired)(void *argument);
    void *argument;
};

static void step_arm(struct timeout *timeout)
{
    int milliseconds = (int)MIN(timeout->step_ms, timeout->total_ms - timeout->passed_ms);
    timeout->passed_ms += milliseconds;
    event_arm(timeout->step, milliseconds);
}

static void on_step(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct timeout *timeout = argument;
    if (timeout->passed_ms < timeout->total_ms)
        step_arm(timeout);
    else
        timeout->expired(timeout->argument);
}

struct timeout *timeout_new(void (*expired)(void *argument), void *argument)
{
    struct timeout *timeout = must_alloc(sizeof *timeout);
    *timeout = (struct timeout){
        .step = must_event(-1, 0, on_step, timeout), .expired = expired, .argument = argument};
    return timeout;
}

void timeout_free(struct timeout *timeout)
{
    if (timeout)
        event_free(timeout->step);
    free(timeout);
}

void timeout_start(struct timeout *timeout, int milliseconds)
{
    timeout->passed_ms = 0;
    timeout->total_ms = milliseconds;
    timeout->step_ms = milliseconds / STEPS + 1;
    step_arm(timeout);
}

void timeout_extend(struct timeout *timeout, int percent)
{
    timeout->total_ms = MAX(timeout->total_ms, timeout->passed_ms * (100 + percent) / 100);
}
