/* Timers for giving up on a peer. They count only time in which this daemon ran. */
#pragma once

struct timeout;

struct timeout *timeout_new(void (*expired)(void *argument), void *argument);
void timeout_free(struct timeout *timeout);

/* Also restarts one that is running. */
void timeout_start(struct timeout *timeout, int milliseconds);

/* Extends a running timeout, so that at least `percent` of the elapsed time remains. */
void timeout_extend(struct timeout *timeout, int percent);

/* For timeout_extend() after an outage: TCP may back off for as long again as the silence has lasted. */
enum { SILENCE_RECOVERY_PERCENT = 125 }; /* the kernel's long timers are late by up to an eighth */

/* How long a node is silent before the warning, given FERRY_PEER_TIMEOUT. */
static inline int silence_warning_ms(int timeout_ms)
{
    return timeout_ms < 20000 ? timeout_ms / 2 : 10000;
}
