/* The instruction sets that reductions are built for. */
#pragma once

#include "kernels/cpu/reduce.h"

/* From the narrowest to the widest. */
enum reduce_isa { REDUCE_PORTABLE, REDUCE_AVX2, REDUCE_AVX512, REDUCE_ISA_COUNT };

/* A kernel expects the default floating-point mode. */
struct reduce_kernels {
    void (*run[TYPE_COUNT][REDUCE_OP_COUNT])(const struct reduce_job *job);
    /* For the floats narrower than fp32: the same elements in the same order. */
    void (*to_f32[TYPE_COUNT])(const void *from, size_t count, void *to);
    void (*from_f32[TYPE_COUNT])(const void *from, size_t count, void *to);
};

extern const struct reduce_kernels reduce_portable, reduce_avx2, reduce_avx512;

/* NULL if this CPU lacks the instruction set. */
const struct reduce_kernels *reduce_kernels_find(enum reduce_isa isa);

/* reduce_run() on a given instruction set. */
void reduce_run_with(const struct reduce_kernels *kernels, const struct reduce_job *job);
