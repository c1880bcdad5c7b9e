/* Runs jobs on nodes with emulated NICs, and looks at their daemons' progress threads. */
#pragma once

#include "tests/rma/rma_rank.h"
#include "tests/support/emulated_node.h"

/* Runs a job on two emulated nodes with these EMULATED_NICS, which move payloads. */
void emulated_run(const char *nics, int ranks, void (*body)(struct rank *rank), const void *argument);

enum { MAX_THREADS = 64 };

struct progress_threads {
    int count;
    pid_t ids[MAX_THREADS];
};

/* Of this process's daemon, in the order started. */
struct progress_threads progress_threads(void);

/* How often it has gone to sleep. */
long long thread_sleeps(pid_t thread);

struct thread_seconds {
    double running, runnable;
};

struct thread_seconds thread_seconds(pid_t thread);

/* What `ferryctl nics` counts for a NIC. */
long long nic_put_bytes(int nic);
