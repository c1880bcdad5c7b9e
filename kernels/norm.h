/*
 * What follows the sum in an AllReduceRmsNorm, which every executor must reproduce bit for bit. In fp32:
 *
 *   h = round(sum + residual)
 *   out = round(h * scale * weight), where scale = 1 / sqrt(total / hidden + epsilon)
 *
 * A row's `total` adds those of its *parts* in order. A part's squares are added in pairs of neighbours, then
 * those sums in pairs, and so on, with zeros after the last. So threads may divide a row in many ways.
 */
#pragma once

#include "kernels/reduction.h"
#include "kernels/work.h"

#define NORM_PART_BYTES (16 * 1024u)

struct norm {
    const char
        *sum; /* one of the outputs, where a plain AllReduce leaves its result; NULL once it is fused */
    const char *residual, *weight;
    char *residual_out, *out;
    uint64_t rows, hidden;
    float epsilon;
    uint32_t type;
};

PORTABLE uint64_t norm_row_bytes(const struct norm *norm)
{
    return norm->hidden * element_bytes((enum element_type)norm->type);
}

PORTABLE float norm_scale(const struct norm *norm, float total)
{
    return 1 / __builtin_sqrtf(total / (float)norm->hidden + norm->epsilon);
}
