/* Reductions on 16-byte vectors, which the compiler maps to whatever the architecture always has. */
#include "kernels/cpu/reduce_kernels.h"

DEFINE_MINIFLOAT(f16, .bits = 16, .mantissa = 10, .bias = 15, .finite = 0x7bff, .overflow = 0x7c00,
                 .nan = 0x7fff)

const struct reduce_kernels reduce_portable = REDUCE_KERNELS;
