/* Takes checked works to the engines. */
#pragma once

#include "libclient/comm/comm.h"

struct group_op {
    struct work work;
    void *stream;
    size_t position; /* among all calls of the group */
};

/* What a group asks of one communicator, in call order. */
struct group_ops {
    struct ncclComm *comm; /* held */
    struct group_op *entries;
    uint32_t count, capacity;
    void *const *other_streams; /* that the launch also follows, and that follow it */
    uint32_t other_stream_count;
};

/* Both return as the engine does, and report a failure that has shown by then. */

/* Makes no allocation. */
ncclResult_t launch_one(struct ncclComm *comm, struct work *work, void *stream);

/* The orders are for distinct communicators. It changes their entries. */
ncclResult_t launch_group(struct group_ops *comm_ops, size_t count);
