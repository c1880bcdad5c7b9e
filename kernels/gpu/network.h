/* What the host passes to the kernel of a communicator that spans nodes. */
#pragma once

#include "kernels/gpu/launch.h"
#include "kernels/net/layout.h"
#include "kernels/net/work_partition.h"

#define GPU_NETWORK_KERNEL "ferry_network"

/* Lane l of the collectives runs in block l, and the p2p engines in the last blocks. */
struct network_launch {
    struct launch launch; /* its queues are those within the node */
    struct port port;
    struct work_partition partition;
};

static_assert(sizeof(struct network_launch) <= 3840, "arguments are limited to 4 KiB");
