/*
 * What follows the sum in an AllReduceRmsNorm, which every executor must reproduce bit for bit. In fp32:
 *
 *   h = round(sum + residual)
 *   out = round(h * scale * weight), where scale = 1 / sqrt(total / hidden + epsilon)
 *
 * A row's `total` of squares is added in an order that depends on its length and type alone. The row is cut
 * into vectors of 16 bytes, each of which adds its own squares. Vector v goes to *lane* v % NORM_LANES, lane
 * l to column l % NORM_COLUMNS, and the columns to the total. Each of these sums runs from first to last.
 */
#pragma once

#include "kernels/work.h"

#define NORM_VECTOR_BYTES 16
#define NORM_LANES 512
#define NORM_COLUMNS 32

/* A *strip* is a vector for each lane. A thread block holds a *tile* of strips in its registers. */
#define NORM_STRIP_BYTES (NORM_LANES * NORM_VECTOR_BYTES)
#define NORM_TILE_STRIPS 4
#define NORM_TILE_BYTES (NORM_TILE_STRIPS * NORM_STRIP_BYTES)

#define NORM_LL_MAX_RANKS 8

struct norm {
    const char *sum; /* one of the outputs, where a plain AllReduce leaves its result; NULL if it is fused */
    const char *residual, *weight;
    char *residual_out, *out;
    uint64_t rows, hidden;
    float epsilon;
    uint32_t type;
};

PORTABLE float norm_scale(const struct norm *norm, float total)
{
    return 1 / __builtin_sqrtf(total / (float)norm->hidden + norm->epsilon);
}

/* In a tile, a row takes 1, 2 or 4 places for strips. This is the logarithm. */
PORTABLE uint32_t norm_row_shift(uint64_t row_bytes)
{
    return (row_bytes > NORM_STRIP_BYTES) + (row_bytes > 2 * NORM_STRIP_BYTES);
}

/* How many lanes each rank sums, in whole cache lines. The last ranks may have fewer. */
PORTABLE uint32_t norm_slice_lanes(uint32_t ranks, uint32_t shots)
{
    return shots == 1 ? NORM_LANES : (NORM_LANES + 8 * ranks - 1) / (8 * ranks) * 8;
}
