/*
 * The reduction loop, and one copy of it for each type and operator. An instruction set's file sets the
 * macros of reduce_vector.h, includes this, defines widen_f16() and narrow_f16(), and exports REDUCE_KERNELS.
 */
#pragma once

#include "kernels/cpu/reduce_isa.h"
#include "kernels/cpu/reduce_vector.h"

#define KERNEL_INLINE VECTOR_INLINE __attribute__((always_inline))
#define ACCUMULATORS 4

/* The hardware's own prefetch stops at each page, and is slow to claim lines that another core holds. */
enum { CACHE_LINE = 64, PREFETCH_DISTANCE = 2048, PREFETCH_LEAST_JOB = 256 * 1024 };

VECTOR_INLINE vector widen_f16(vector packed, unsigned part);
VECTOR_INLINE vector narrow_f16(vector wide, unsigned part);

/* What sets one kernel apart. It is constant in each, so the calls are inlined and the branches fold away. */
struct recipe {
    enum reduce_op op;
    unsigned bytes; /* of an element */
    unsigned parts;
    vector (*widen)(vector packed, unsigned part);
    vector (*narrow)(vector wide, unsigned part);
    vector (*combine)(vector earlier, vector later);
    vector (*multiply)(vector earlier, vector later);
    vector (*average_integer)(vector sum, unsigned n);
    vector (*average_float)(vector sum, float divisor);
};

/* A private copy of the job, which stores to the destination cannot alias, and a float average's constants.
 */
struct pass {
    struct reduce_job job;
    unsigned terms;
    float scale, divisor;
    vector factor;
};

KERNEL_INLINE vector factor_repeat(const struct recipe *recipe, float factor)
{
    return recipe->bytes == sizeof(double) ? (vector)((vector_f64){0} + (double)factor)
                                           : (vector)((vector_f32){0} + factor);
}

/* Reads `vectors` vectors, each `bytes` long, from one source, as terms ready to be combined. */
KERNEL_INLINE void terms_load(const struct recipe *recipe, const struct pass *pass, unsigned source,
                              size_t offset, size_t vectors, size_t bytes, vector *terms)
{
    const char *from = (const char *)pass->job.sources[source] + offset;
    bool scaled = recipe->op == REDUCE_PREMUL_SUM || (recipe->op == REDUCE_AVG && recipe->average_float);
    vector factor = pass->factor;
    if (recipe->op == REDUCE_PREMUL_SUM)
        factor = recipe->widen(vector_repeat(pass->job.scalars[source], recipe->bytes), 0);
    else if (scaled && pass->job.population)
        factor = factor_repeat(recipe, pass->scale * (float)(uint32_t)pass->job.scalars[source]);
#pragma GCC unroll 4
    for (size_t i = 0; i < vectors * recipe->parts; i++) {
        vector packed = vector_load_some(from + i / recipe->parts * VECTOR_BYTES, bytes);
        vector term = recipe->widen(packed, i % recipe->parts);
        terms[i] = scaled ? recipe->multiply(term, factor) : term;
    }
}

/* Turns the accumulators of one vector into its elements. */
KERNEL_INLINE vector totals_finish(const struct recipe *recipe, const struct pass *pass, const vector *totals)
{
    vector packed = {0};
#pragma GCC unroll 4
    for (unsigned part = 0; part < recipe->parts; part++) {
        vector total = totals[part];
        if (recipe->op == REDUCE_AVG)
            total = recipe->average_float ? recipe->average_float(total, pass->divisor)
                                          : recipe->average_integer(total, pass->terms);
        packed |= recipe->narrow(total, part);
    }
    return packed;
}

/* Every source is read before anything is written, which is what allows reducing in place. */
KERNEL_INLINE void block_reduce(const struct recipe *recipe, const struct pass *pass, size_t offset,
                                size_t vectors, size_t bytes)
{
    vector totals[ACCUMULATORS], terms[ACCUMULATORS];
    terms_load(recipe, pass, 0, offset, vectors, bytes, totals);
    for (unsigned source = 1; source < pass->job.source_count; source++) {
        terms_load(recipe, pass, source, offset, vectors, bytes, terms);
#pragma GCC unroll 4
        for (size_t i = 0; i < vectors * recipe->parts; i++)
            totals[i] = recipe->combine(totals[i], terms[i]);
    }
#pragma GCC unroll 4
    for (size_t i = 0; i < vectors; i++) {
        vector packed = totals_finish(recipe, pass, totals + i * recipe->parts);
        size_t at = offset + i * VECTOR_BYTES;
        vector_store_some(packed, bytes, (char *)pass->job.destination + at);
        if (pass->job.second_destination)
            vector_store_some(packed, bytes, (char *)pass->job.second_destination + at);
    }
}

KERNEL_INLINE void block_prefetch(const struct reduce_job *job, size_t offset, size_t bytes)
{
    for (size_t line = 0; line < bytes; line += CACHE_LINE) {
        for (unsigned source = 0; source < job->source_count; source++)
            __builtin_prefetch((const char *)job->sources[source] + offset + line, 0, 2);
        __builtin_prefetch((char *)job->destination + offset + line, 1);
    }
}

KERNEL_INLINE void job_reduce(const struct recipe *recipe, const struct reduce_job *job)
{
    struct pass pass = {.job = *job, .terms = job->population ? job->population : job->source_count};
    if (recipe->op == REDUCE_AVG && recipe->average_float) {
        pass.scale = 1.0F / (float)average_scale(pass.terms);
        pass.factor = factor_repeat(recipe, pass.scale);
        pass.divisor = (float)pass.terms * pass.scale;
    }
    size_t vectors = ACCUMULATORS / recipe->parts, size = job->count * recipe->bytes, offset = 0;
    /* The second loop can do it all. The first is faster but doubles the code, so only common kernels have
     * it. */
    bool unrolled =
        vectors > 1 && (recipe->op == REDUCE_SUM || (recipe->op == REDUCE_AVG && recipe->average_float));
    for (; unrolled && size - offset >= vectors * VECTOR_BYTES; offset += vectors * VECTOR_BYTES) {
        if (size >= PREFETCH_LEAST_JOB && size - offset >= PREFETCH_DISTANCE + vectors * VECTOR_BYTES)
            block_prefetch(&pass.job, offset + PREFETCH_DISTANCE, vectors * VECTOR_BYTES);
        block_reduce(recipe, &pass, offset, vectors, VECTOR_BYTES);
    }
    for (; offset < size; offset += VECTOR_BYTES)
        block_reduce(recipe, &pass, offset, 1, size - offset < VECTOR_BYTES ? size - offset : VECTOR_BYTES);
}

#define DEFINE_KERNEL(name, ...)                                                                             \
    static VECTOR_TARGET void name(const struct reduce_job *job)                                             \
    {                                                                                                        \
        static const struct recipe recipe = {__VA_ARGS__};                                                   \
        job_reduce(&recipe, job);                                                                            \
    }

/* The kernels in which an integer's sign makes no difference. */
#define DEFINE_SIGNLESS(name, lane, ...)                                                                     \
    DEFINE_KERNEL(name##_sum, .op = REDUCE_SUM, .combine = add_##lane, __VA_ARGS__)                          \
    DEFINE_KERNEL(name##_prod, .op = REDUCE_PROD, .combine = multiply_##lane, __VA_ARGS__)                   \
    DEFINE_KERNEL(name##_premul, .op = REDUCE_PREMUL_SUM, .combine = add_##lane,                             \
                  .multiply = multiply_##lane, __VA_ARGS__)

#define DEFINE_SIGNED(name, lane, signless, ...)                                                             \
    DEFINE_KERNEL(name##_max, .op = REDUCE_MAX, .combine = max_##lane, __VA_ARGS__)                          \
    DEFINE_KERNEL(name##_min, .op = REDUCE_MIN, .combine = min_##lane, __VA_ARGS__)                          \
    DEFINE_KERNEL(name##_avg, .op = REDUCE_AVG, .combine = add_##signless, .multiply = multiply_##signless,  \
                  __VA_ARGS__)

#define FORMAT(format, size, part_count)                                                                     \
    .bytes = (size), .parts = (part_count), .widen = widen_##format, .narrow = narrow_##format

#define DEFINE_INTEGERS(i, u, size)                                                                          \
    DEFINE_SIGNLESS(u, u, FORMAT(whole, size, 1))                                                            \
    DEFINE_SIGNED(i, i, u, FORMAT(whole, size, 1), .average_integer = average_##i)                           \
    DEFINE_SIGNED(u, u, u, FORMAT(whole, size, 1), .average_integer = average_##u)

#define DEFINE_FLOAT(name, lane, ...)                                                                        \
    DEFINE_SIGNLESS(name, lane, __VA_ARGS__)                                                                 \
    DEFINE_SIGNED(name, lane, lane, .average_float = average_##lane, __VA_ARGS__)

DEFINE_INTEGERS(i8, u8, 1)
DEFINE_INTEGERS(i32, u32, 4)
DEFINE_INTEGERS(i64, u64, 8)
DEFINE_FLOAT(f64, f64, FORMAT(whole, 8, 1))
DEFINE_FLOAT(f32, f32, FORMAT(whole, 4, 1))
DEFINE_FLOAT(f16, f32, FORMAT(f16, 2, 2))
DEFINE_FLOAT(bf16, f32, FORMAT(bf16, 2, 2))
DEFINE_FLOAT(e4m3, f32, FORMAT(e4m3, 1, 4))
DEFINE_FLOAT(e5m2, f32, FORMAT(e5m2, 1, 4))

/* The first part of a lane-wise format is the low bits of each lane, which gives the elements in order. */
#define DEFINE_CONVERSIONS(name, element, format)                                                            \
    typedef element name##_lanes __attribute__((vector_size(VECTOR_BYTES / 4 * sizeof(element))));           \
    static VECTOR_TARGET void name##_to_f32(const void *from, size_t count, void *to)                        \
    {                                                                                                        \
        for (size_t at = 0, some; at < count; at += some) {                                                  \
            name##_lanes lanes = {0};                                                                        \
            some = count - at < VECTOR_BYTES / 4 ? count - at : VECTOR_BYTES / 4;                            \
            vector packed = vector_load_some((const element *)from + at, some * sizeof(element));            \
            memcpy(&lanes, &packed, sizeof lanes);                                                           \
            vector_store_some(widen_##format(__builtin_convertvector(lanes, vector), 0), some * 4,           \
                              (float *)to + at);                                                             \
        }                                                                                                    \
    }                                                                                                        \
    static VECTOR_TARGET void name##_from_f32(const void *from, size_t count, void *to)                      \
    {                                                                                                        \
        for (size_t at = 0, some; at < count; at += some) {                                                  \
            some = count - at < VECTOR_BYTES / 4 ? count - at : VECTOR_BYTES / 4;                            \
            vector packed = narrow_##format(vector_load_some((const float *)from + at, some * 4), 0);        \
            name##_lanes lanes = __builtin_convertvector(packed, name##_lanes);                              \
            memcpy(&packed, &lanes, sizeof lanes);                                                           \
            vector_store_some(packed, some * sizeof(element), (element *)to + at);                           \
        }                                                                                                    \
    }

DEFINE_CONVERSIONS(f16, uint16_t, f16_lanes)
DEFINE_CONVERSIONS(bf16, uint16_t, bf16)
DEFINE_CONVERSIONS(e4m3, uint8_t, e4m3)
DEFINE_CONVERSIONS(e5m2, uint8_t, e5m2)

#define CONVERSIONS(direction)                                                                               \
    {[TYPE_F16] = f16_##direction,                                                                           \
     [TYPE_BF16] = bf16_##direction,                                                                         \
     [TYPE_E4M3] = e4m3_##direction,                                                                         \
     [TYPE_E5M2] = e5m2_##direction}

#define KERNEL_ROW(name, signless)                                                                           \
    {                                                                                                        \
        [REDUCE_SUM] = signless##_sum, [REDUCE_PROD] = signless##_prod,                                      \
        [REDUCE_MAX] = name##_max,     [REDUCE_MIN] = name##_min,                                            \
        [REDUCE_AVG] = name##_avg,     [REDUCE_PREMUL_SUM] = signless##_premul}

#define REDUCE_KERNELS                                                                                       \
    {                                                                                                        \
        {                                                                                                    \
            [TYPE_I8] = KERNEL_ROW(i8, u8),                                                                  \
            [TYPE_U8] = KERNEL_ROW(u8, u8),                                                                  \
            [TYPE_I32] = KERNEL_ROW(i32, u32),                                                               \
            [TYPE_U32] = KERNEL_ROW(u32, u32),                                                               \
            [TYPE_I64] = KERNEL_ROW(i64, u64),                                                               \
            [TYPE_U64] = KERNEL_ROW(u64, u64),                                                               \
            [TYPE_F16] = KERNEL_ROW(f16, f16),                                                               \
            [TYPE_F32] = KERNEL_ROW(f32, f32),                                                               \
            [TYPE_F64] = KERNEL_ROW(f64, f64),                                                               \
            [TYPE_BF16] = KERNEL_ROW(bf16, bf16),                                                            \
            [TYPE_E4M3] = KERNEL_ROW(e4m3, e4m3),                                                            \
            [TYPE_E5M2] = KERNEL_ROW(e5m2, e5m2),                                                            \
        },                                                                                                   \
        CONVERSIONS(to_f32),                                                                                 \
        CONVERSIONS(from_f32),                                                                               \
    }
