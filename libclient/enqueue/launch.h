/* Plans validated operations and passes them to the engines. A `struct work` is one operation. */
#pragma once

#include "kernels/norm.h"
#include "libclient/comm/comm.h"

struct group_op {
    struct work work;
    void *stream;
    size_t position;  /* among all calls of the group */
    struct norm norm; /* without rows, unless the work is the sum of an AllReduceRmsNorm */
};

/* A group's operations on one communicator, in call order. */
struct group_ops {
    struct ncclComm *comm; /* with a reference */
    struct group_op *entries;
    uint32_t count;
    void *const *other_streams; /* more streams to synchronize the launch with, before and after */
    uint32_t other_stream_count;
};

/* Both return when the engine's run() does, and report any failure that is known by then. */

/* Makes no allocation. */
ncclResult_t launch_one(struct ncclComm *comm, struct work *work, void *stream);

/* The elements of `comm_ops` must be for distinct communicators. Their entries are modified. */
ncclResult_t launch_group(struct group_ops *comm_ops, size_t count);
