/* How long a group would take, for ncclGroupSimulateEnd(). */
#pragma once

#include "libclient/comm/launch.h"
#include "libclient/gin/gin.h"

/* These give microseconds, and change nothing. Communicators count as running side by side. */
double estimate_orders(const struct order *orders, size_t count);
double estimate_one_sided(const struct rma_call *calls, size_t count);
