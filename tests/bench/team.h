/* The ranks of a run. They talk through rank 0 over sockets of their own, so that no library under test
 * carries its own timings or verdicts. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct team {
    int rank, size;
    int local_rank;
};

extern struct team team;

/* Takes the sockets: on rank 0 `links[r]` leads to rank r, elsewhere `links[0]` leads to rank 0. From now on
 * the process ends when another rank does, on SIGINT and SIGTERM, and when a step outlasts the timeout. */
void team_start(const int *links);

/* Waits for all ranks. After it, they may exit. */
void team_finish(void);

/* `all` takes `size` bytes from each rank, in rank order. */
void team_gather(const void *mine, size_t size, void *all);
void team_broadcast(void *data, size_t size);
void team_barrier(void);
double team_sum(double mine);
/* Combines as -a says. */
double team_combine(double mine);

/* Names what this rank is doing, for the message of a failure. */
__attribute__((format(printf, 1, 2))) void team_step(const char *format, ...);

/* Sets what runs before a failed rank exits. It has a few seconds, and may run on another thread. */
void team_on_failure(void (*handler)(void));

/* Ends the run with status 1. Any thread may call it. */
__attribute__((noreturn, format(printf, 1, 2))) void team_fail(const char *format, ...);

/* Does not return if another thread is ending the run. */
void team_halt_if_failed(void);

/* Fails unless a call from tests/support/device.h succeeded. */
void device_require(bool succeeded);

/* Reorders the values. */
double median(double *values, int count);

/* These move all the bytes or return false. */
bool link_send(int link, const void *data, size_t size);
bool link_receive(int link, void *data, size_t size);
