/*
 * The element types and operators, and the arithmetic that every executor must reproduce bit for bit.
 *
 * Sources are combined one at a time, in order, starting from the first (not from an identity). Integers
 * wrap. Doubles accumulate as doubles and every other float as fp32, rounded to nearest even once at the end.
 * A product is never fused with a sum, and subnormals are kept. fp8 saturates: all but NaN becomes finite.
 */
#pragma once

#include "kernels/portable.h"

/* Numbered as ncclDataType_t. */
enum element_type {
    TYPE_I8,
    TYPE_U8,
    TYPE_I32,
    TYPE_U32,
    TYPE_I64,
    TYPE_U64,
    TYPE_F16,
    TYPE_F32,
    TYPE_F64,
    TYPE_BF16,
    TYPE_E4M3,
    TYPE_E5M2,
    TYPE_COUNT,
};

/* The first five are numbered as ncclRedOp_t. */
enum reduce_op {
    REDUCE_SUM,
    REDUCE_PROD,
    /* The later value wins only if it is strictly greater (or less), or if the earlier one is NaN. */
    REDUCE_MAX,
    REDUCE_MIN,
    /*
     * Integers divide the wrapped sum by the number of sources n, towards zero. Floats multiply each source
     * by s = 1 / average_scale(n) and divide the sum by n * s. As s is a power of two, that is the plain sum
     * over n, except that it cannot overflow. Across nodes a source may stand for w terms: n is then the sum
     * of the weights, and a float source, which is their mean, is multiplied by w * s.
     */
    REDUCE_AVG,
    /* Each source is first multiplied, in the accumulator's type, by its own scalar of the element type. */
    REDUCE_PREMUL_SUM,
    REDUCE_OP_COUNT,
};

/* Between nodes, the partial results of narrow floats may travel as fp32. */
enum conversion { CONVERT_NOTHING, CONVERT_TO_F32, CONVERT_FROM_F32 };

struct reduction {
    uint32_t type, op;
    uint32_t sources;    /* 0 for a copy */
    uint32_t population; /* if not 0, an average is over this many terms, and scalars are weights */
    uint32_t conversion; /* whether the result or the sources are fp32, and not of `type` */
};

PORTABLE unsigned element_bytes(enum element_type type)
{
    const unsigned two = 1u << TYPE_F16 | 1u << TYPE_BF16;
    const unsigned four = 1u << TYPE_I32 | 1u << TYPE_U32 | 1u << TYPE_F32;
    const unsigned eight = 1u << TYPE_I64 | 1u << TYPE_U64 | 1u << TYPE_F64;

    return 1u << (((two | eight) >> type & 1) + 2 * ((four | eight) >> type & 1));
}

PORTABLE bool type_accumulates_wider(uint32_t type)
{
    return type == TYPE_F16 || type >= TYPE_BF16;
}

/* What training does. A GPU has faster code for these. */
PORTABLE bool reduction_sums_common_floats(uint32_t type, uint32_t op)
{
    return (op == REDUCE_SUM || op == REDUCE_AVG || op == REDUCE_PREMUL_SUM) &&
           (type == TYPE_F32 || type == TYPE_BF16 || type == TYPE_F16);
}

/* The least power of two that is not below `sources`. */
PORTABLE unsigned average_scale(unsigned sources)
{
    unsigned scale = 1;
    while (scale < sources)
        scale *= 2;
    return scale;
}
