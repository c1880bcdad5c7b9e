/* The arguments of AllReduceRmsNorm's kernels. */
#pragma once

#include "kernels/gpu/launch.h"
#include "kernels/norm.h"

#define GPU_FUSED_NORM_KERNEL "ncclKernel_ferry_norm"
/* It communicates with nobody, so its name is not that of the others. */
#define GPU_LOCAL_NORM_KERNEL "ferry_local_norm"

struct fused_norm_launch {
    struct norm norm;
    struct launch launch; /* of one work */
};

struct local_norm_launch {
    struct norm norm;
    const uint64_t *failure; /* the communicator's: see struct gpu_counters */
    uint32_t blocks;
};

static_assert(sizeof(struct fused_norm_launch) <= 3840, "arguments are limited to 4 KiB");
