/* Reductions on 16-byte vectors, which the compiler maps to whatever the architecture always has. */
#include "kernels/cpu/reduce_kernels.h"

VECTOR_INLINE vector widen_f16(vector packed, unsigned part)
{
    return widen_f16_lanes(packed, part);
}

VECTOR_INLINE vector narrow_f16(vector wide, unsigned part)
{
    return narrow_f16_lanes(wide, part);
}

const struct reduce_kernels reduce_portable = REDUCE_KERNELS;
