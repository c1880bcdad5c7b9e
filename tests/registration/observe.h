/* What ferryctl and the log say about the calling process. */
#pragma once

#include <stddef.h>

/* For what follows a call without waiting for anybody. It is long for the sake of a loaded machine. */
enum { SETTLE_SECONDS = 30 };

/* A counter of `ferryctl comms`, summed over this process's ranks. */
long long counter_total(const char *name);

/* A row of `ferryctl buffers`. */
struct listing {
    char state[16], kind[32], reason[512];
    long long size, segments, uses;
};

/* Waits until the registration at `address` is listed in that state: "ready", "pending" or "staged". */
struct listing listing_await(const void *address, const char *state);

/* Waits until there are exactly that many in that state, or in any if it is NULL. */
void listings_await(const char *state, size_t count);

/* Before a job: has each process log its registrations to a file of its own. */
void log_keep(void);

/* How many lines so far hold `phrase`, and `also` unless that is NULL. */
int log_count(const char *phrase, const char *also);
