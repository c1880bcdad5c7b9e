/*
 * Runs a group whose calls may depend on each other across communicators. Each communicator has its own
 * kernel, so such a group is cut into consecutive phases, each of which runs as a group of its own would.
 */
#pragma once

#include "libclient/enqueue/launch.h"

struct rma_call;

/* The entries' `position` and the one-sided calls' `serial` together number all calls from 0. */
struct group_calls {
    struct group_ops *comm_ops;
    size_t comm_count;
    struct rma_call *one_sided;
    size_t one_sided_count;
};

/* In each phase the one-sided calls run first. It may change and reorder the calls. */
ncclResult_t phases_run(const struct group_calls *group);
