/* Releases a communicator's large buffers, and later restores them at the same addresses. */
#pragma once

#include "libclient/comm/comm.h"

/* Both are collective. After a failure, `comm->suspended` gives the communicator's state. */
ncclResult_t comm_suspend(struct ncclComm *comm);
ncclResult_t comm_resume(struct ncclComm *comm);

/* ncclCommSuspend() without flags. It only checks that no other rank passed any. */
ncclResult_t comm_suspend_nothing(struct ncclComm *comm);

/* The bytes of device memory (host memory on `host`) that a communicator uses when it is not suspended. */
struct memory_stats {
    uint64_t total, suspendable;
};

struct memory_stats comm_memory_stats(struct ncclComm *comm);
