/* Timers for giving up on a peer. They count only time in which this daemon ran. */
#pragma once

struct timeout;

struct timeout *timeout_new(void (*expired)(void *argument), void *argument);
void timeout_free(struct timeout *timeout);

/* Also restarts one that is running. */
void timeout_start(struct timeout *timeout, int milliseconds);

/* Lets a running one go on for at least `percent` of the time that has passed. */
void timeout_extend(struct timeout *timeout, int percent);
