/* Chooses the instruction set for a reduction, and shields it from the caller's floating-point mode. */
#include "kernels/cpu/reduce_isa.h"

#include <stdatomic.h>
#include <string.h>

#include "kernels/minifloat.h"

enum { TILE_FLOATS = 4096, MAX_SOURCES = 64 };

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

/* Runs the fp32 kernel on one tile after another, and converts the sources before it or the result after. */
static void reduce_converting(const struct reduce_kernels *kernels, const struct reduce_job *job)
{
    float tiles[TILE_FLOATS], scalar = 0;
    const void *sources[MAX_SOURCES];
    uint64_t scalars[MAX_SOURCES];
    bool widens = job->conversion == CONVERT_TO_F32;
    size_t bytes = element_bytes(job->type), most = TILE_FLOATS / job->source_count & ~(size_t)15;
    struct reduce_job tile = {.type = TYPE_F32,
                              .op = job->op,
                              .source_count = job->source_count,
                              .sources = sources,
                              .scalars = scalars,
                              .population = job->population};

    for (unsigned source = 0; source < job->source_count; source++) {
        scalars[source] = job->population || job->op == REDUCE_PREMUL_SUM ? job->scalars[source] : 0;
        if (widens && job->op == REDUCE_PREMUL_SUM) {
            kernels->to_f32[job->type](&job->scalars[source], 1, &scalar);
            scalars[source] = f32_encode(scalar);
        }
    }
    for (size_t at = 0; at < job->count; at += tile.count) {
        tile.count = job->count - at < most ? job->count - at : most;
        for (unsigned source = 0; source < job->source_count; source++) {
            const char *from = job->sources[source];
            sources[source] = widens ? tiles + source * most : (const float *)from + at;
            if (widens)
                kernels->to_f32[job->type](from + at * bytes, tile.count, tiles + source * most);
        }
        tile.destination = widens ? (float *)job->destination + at : tiles;
        kernels->run[TYPE_F32][job->op](&tile);
        if (!widens)
            kernels->from_f32[job->type](tiles, tile.count, (char *)job->destination + at * bytes);
    }
    if (job->second_destination)
        memcpy(job->second_destination, job->destination, job->count * (widens ? sizeof(float) : bytes));
}

void reduce_run_with(const struct reduce_kernels *kernels, const struct reduce_job *job)
{
    /* Reading the mode is cheap, and writing it is not. */
    uint64_t mode = float_mode_get();
    bool altered = (mode & ~(uint64_t)FLOAT_MODE_STATUS) != FLOAT_MODE_DEFAULT;
    if (altered)
        float_mode_set(FLOAT_MODE_DEFAULT);
    if (job->conversion)
        reduce_converting(kernels, job);
    else
        kernels->run[job->type][job->op](job);
    if (altered)
        float_mode_set(mode);
}

void reduce_run(const struct reduce_job *job)
{
    reduce_run_with(reduce_kernels_widest(), job);
}
