/* The argument of the kernel that runs a round of one-sided operations. */
#pragma once

#include "kernels/gpu/launch.h"
#include "kernels/one_sided.h"

/* The bytes of a copy that one block takes at a time. */
#define RMA_TILE_BYTES (GPU_THREADS * 16 * 8)

struct rma_launch {
    struct launch_context context;
    uint64_t completed; /* as in struct launch */
    struct launch_record record;
    uint32_t work_count, blocks;
    struct rma_round round;
};
