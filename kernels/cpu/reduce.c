/* Chooses the instruction set for a reduction, and shields it from the caller's floating-point mode. */
#include "kernels/cpu/reduce_isa.h"

#include <stdatomic.h>

#if defined(__x86_64__)
#include <sys/platform/x86.h>
#include <xmmintrin.h>

/* Nearest even, subnormals kept, no traps. */
#define FLOAT_MODE_DEFAULT _MM_MASK_MASK
#define FLOAT_MODE_STATUS _MM_EXCEPT_MASK

static uint64_t float_mode_get(void)
{
    return _mm_getcsr();
}

static void float_mode_set(uint64_t mode)
{
    _mm_setcsr((unsigned)mode);
}
#else
#include <fpu_control.h>

#define FLOAT_MODE_DEFAULT _FPU_DEFAULT
#define FLOAT_MODE_STATUS 0

static uint64_t float_mode_get(void)
{
    fpu_control_t mode;
    _FPU_GETCW(mode);
    return mode;
}

static void float_mode_set(uint64_t mode)
{
    fpu_control_t word = (fpu_control_t)mode;
    _FPU_SETCW(word);
}
#endif

const struct reduce_kernels *reduce_kernels_find(enum reduce_isa isa)
{
#if defined(__x86_64__)
    /* __builtin_cpu_supports() would link in a constructor. */
    if (isa == REDUCE_AVX512 && CPU_FEATURE_ACTIVE(AVX512F) && CPU_FEATURE_ACTIVE(AVX512BW) &&
        CPU_FEATURE_ACTIVE(AVX512DQ))
        return &reduce_avx512;
    if (isa == REDUCE_AVX2 && CPU_FEATURE_ACTIVE(AVX2) && CPU_FEATURE_ACTIVE(F16C))
        return &reduce_avx2;
#endif
    return isa == REDUCE_PORTABLE ? &reduce_portable : NULL;
}

static const struct reduce_kernels *reduce_kernels_widest(void)
{
    /* Relaxed order is enough: racing threads store the same pointer, to constant data. */
    static const struct reduce_kernels *_Atomic widest;
    const struct reduce_kernels *kernels = atomic_load_explicit(&widest, memory_order_relaxed);
    for (int isa = REDUCE_ISA_COUNT - 1; !kernels; isa--) {
        kernels = reduce_kernels_find(isa);
        if (kernels)
            atomic_store_explicit(&widest, kernels, memory_order_relaxed);
    }
    return kernels;
}

void reduce_run_with(const struct reduce_kernels *kernels, const struct reduce_job *job)
{
    /* Reading the mode is cheap, and writing it is not. */
    uint64_t mode = float_mode_get();
    bool altered = (mode & ~(uint64_t)FLOAT_MODE_STATUS) != FLOAT_MODE_DEFAULT;
    if (altered)
        float_mode_set(FLOAT_MODE_DEFAULT);
    kernels->run[job->type][job->op](job);
    if (altered)
        float_mode_set(mode);
}

void reduce_run(const struct reduce_job *job)
{
    reduce_run_with(reduce_kernels_widest(), job);
}
