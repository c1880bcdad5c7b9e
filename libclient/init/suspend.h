/* Gives a communicator's large memory back, and takes it again at the same addresses. */
#pragma once

#include "libclient/comm/comm.h"

/* Both are collective. After a failure, `suspended` says how the communicator stands. */
ncclResult_t comm_suspend(struct ncclComm *comm);
ncclResult_t comm_resume(struct ncclComm *comm);

/* ncclCommSuspend() without flags. It only finds out whether another rank passed some. */
ncclResult_t comm_suspend_nothing(struct ncclComm *comm);

/* The memory that a communicator has where its executor runs, in bytes. Suspending does not change them. */
struct memory_stats {
    uint64_t total, suspendable;
};

struct memory_stats comm_memory_stats(struct ncclComm *comm);
