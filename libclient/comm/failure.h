/*
 * Reports a communicator's failure. A failed kernel keeps its stream blocked until the application has seen
 * the error, so that later work cannot consume bad data. *Acknowledging* the failure lets that kernel exit.
 */
#pragma once

#include "ipc/names.h"
#include "libclient/comm/comm.h"
#include "libclient/runtime/error.h"

/* Ends the message about a send and a receive that differ in size. */
#define SIZE_MISMATCH_ADVICE "; FERRY_ALLOW_SIZE_MISMATCH=1 on every rank moves the shorter of the two"

struct rank_label {
    char text[LIMIT_NAME_BYTES + 48];
};

/* Formats a communicator rank as "rank 2 (host b, pid 4711)". */
struct rank_label rank_label(const struct ncclComm *comm, int rank);

void failure_describe(const struct ncclComm *comm, uint64_t word, char text[static ERROR_BYTES]);

/* If the error word is set, stops the network from accessing the buffers of unfinished operations. */
void failure_revoke_access(struct ncclComm *comm, bool waits);

/* Does that too, and lets failed kernels exit. Call it when the application is about to see the failure. */
void failure_acknowledge(struct ncclComm *comm);

/* The same, unless failure_defer_ack() is on for this thread. */
void failure_ack_unless_deferred(struct ncclComm *comm);

/* Returns the failure, if any, and acknowledges it. The caller must pass it on to the application. */
ncclResult_t failure_report(struct ncclComm *comm);

/* For background and watchdog threads, whose results do not reach the code that enqueues work. */
void failure_defer_ack(bool defer);
