/* The arguments of AllReduceRmsNorm's kernels. */
#pragma once

#include "kernels/gpu/launch.h"
#include "kernels/norm.h"

#define GPU_LL_NORM_KERNEL "ncclKernel_AllReduceRmsNorm_ferry_ll"
#define GPU_STAGED_NORM_KERNEL "ncclKernel_AllReduceRmsNorm_ferry_staged"
#define GPU_LOCAL_NORM_KERNEL "ncclKernel_AllReduceRmsNorm_ferry_local"

/* A *strip* of a row has a vector for each thread of a block. */
#define NORM_STRIP_BYTES (GPU_THREADS * 16u)
#define NORM_FUSED_ROW_BYTES (2 * NORM_PART_BYTES)

/* The blocks of the small-message kernel tell each other the sum of squares of each *segment*. */
#define NORM_SEGMENT_BYTES 128
#define NORM_SEGMENTS 8192
#define NORM_MAX_PIECES 8

/* In device memory, at first zeros. */
struct norm_segments {
    uint64_t launches[MAX_CHANNELS]; /* the same count for each block */
    uint64_t words[NORM_SEGMENTS];   /* LL words, flagged with that count */
};

/* The bytes of each strip that one rank sums, in whole cache lines. The last ranks may have fewer. */
PORTABLE uint32_t norm_slice_bytes(uint32_t ranks, uint32_t shots)
{
    return shots == 1 ? NORM_STRIP_BYTES : (NORM_STRIP_BYTES / 128 + ranks - 1) / ranks * 128;
}

struct fused_norm_launch {
    struct norm norm;
    struct norm_segments *segments;
    uint32_t piece_shift; /* the logarithm of the AllReduce's number of slices, rounded up */
    struct launch launch; /* of one work */
};

struct local_norm_launch {
    struct norm norm;
    const uint64_t *failure; /* the communicator's: see struct gpu_counters */
    uint32_t blocks;
};

static_assert(sizeof(struct fused_norm_launch) <= 3840, "arguments are limited to 4 KiB");
