/* How long a group would take, for ncclGroupSimulateEnd(). */
#pragma once

#include "libclient/enqueue/launch.h"
#include "libclient/rma/rma.h"

/* These give microseconds, and change nothing. Communicators count as running side by side. */
double estimate_ops(const struct group_ops *comm_ops, size_t count);
double estimate_one_sided(const struct rma_call *calls, size_t count);
