/* Puts operations, ranks and the error word of a status page into words. */
#pragma once

#include "ipc/names.h"
#include "libclient/comm/comm.h"
#include "libclient/runtime/error.h"

/* Ends the message about a send and a receive that differ in size. */
#define SIZE_MISMATCH_ADVICE "; FERRY_ALLOW_SIZE_MISMATCH=1 on every rank moves the shorter of the two"

struct rank_label {
    char text[LIMIT_NAME_BYTES + 48];
};

/* Such as "rank 2 (host b, pid 4711)", for a rank of the job. */
struct rank_label rank_label(const struct ncclComm *comm, int rank);

void failure_describe(const struct ncclComm *comm, uint64_t word, char text[static ERROR_BYTES]);

/* The FAILURE_PEER_ cause that says the same as a departure within the node. */
enum failure_cause failure_cause_remote(enum failure_cause cause);

/* If the error word is set, takes the buffers of unfinished operations back from the network. */
void failure_fence(struct ncclComm *comm, bool waits);

/* Does that too, and lets a failed kernel end: the application is about to know, and to use them again. */
void failure_acknowledge(struct ncclComm *comm);

/* The same, unless this thread withholds failures. */
void failure_ack_unless_deferred(struct ncclComm *comm);

/* Reports the error word, if it is set, and notes it as read: the caller tells the application. */
ncclResult_t failure_report(struct ncclComm *comm);

/* For a thread whose reports do not reach the code that enqueues work, such as one in the background. */
void failure_defer_ack(bool defer);
