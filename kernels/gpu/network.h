/* What the host passes to the kernel of a communicator that spans nodes. */
#pragma once

#include "kernels/gpu/launch.h"
#include "kernels/net/layout.h"
#include "kernels/net/work_partition.h"

#define GPU_NETWORK_KERNEL "ncclKernel_AnyCollective_ferry_network"

/* The p2p engines run in the last blocks. */
struct network_launch {
    struct launch launch; /* its queues are all but those of remote transfers */
    struct port port;
    struct work_partition partition;
    uint32_t unrolled;    /* the offset in the program of its only work, unrolled; or 0 */
    uint32_t checks_keys; /* it is captured, and uses network keys that may have been revoked since */
};

static_assert(sizeof(struct network_launch) <= 3840, "arguments are limited to 4 KiB");
