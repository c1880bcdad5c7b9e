/* Sums of aligned legs, in the floats that training uses. */
#pragma once

#include "kernels/gpu/elements.cuh"
#include "kernels/gpu/wide.cuh"

/* The sums of the elements of one vector. They start from negative zero, which adds nothing to any value. */
template <typename Format>
struct Sums {
    static constexpr uint32_t PER_WORD = 32 / Format::BITS, COUNT = 4 * PER_WORD;
    float values[COUNT];
};

template <typename Format>
PORTABLE void sums_clear(Sums<Format> &sums)
{
#pragma unroll
    for (float &value : sums.values)
        value = -0.0f;
}

template <typename Format>
PORTABLE void sums_add(Sums<Format> &sums, const Vector &vector, float scale)
{
#pragma unroll
    for (uint32_t i = 0; i < sums.COUNT; i++)
        sums.values[i] +=
            Format::decode(vector.words[i / sums.PER_WORD] >> i % sums.PER_WORD * Format::BITS) * scale;
}

/* The same bits with one operation, for a scale of 1/8 or more: a 16-bit float's product with that is exact.
 */
template <typename Format>
PORTABLE void sums_add_few(Sums<Format> &sums, const Vector &vector, float scale)
{
#pragma unroll
    for (uint32_t i = 0; i < sums.COUNT; i++) {
        float value = Format::decode(vector.words[i / sums.PER_WORD] >> i % sums.PER_WORD * Format::BITS);
        float &sum = sums.values[i];
        sum = Format::BITS == 16 ? __builtin_fmaf(value, scale, sum) : sum + value * scale;
    }
}

PORTABLE uint32_t word_encode(F32, const float *values)
{
    return f32_encode(values[0]);
}

PORTABLE uint32_t word_encode(F16, const float *values)
{
    return half_encode(values[0]) | half_encode(values[1]) << 16;
}

PORTABLE uint32_t word_encode(BF16, const float *values)
{
    return bf16_pair_encode(values[0], values[1]);
}

template <typename Format>
PORTABLE Vector sums_pack(Sums<Format> sums, float divisor)
{
    Vector vector = {};
    if (__builtin_expect(divisor != 1, 0)) {
#pragma unroll
        for (float &value : sums.values)
            value /= divisor;
    }
#pragma unroll
    for (uint32_t i = 0; i < 4; i++)
        vector.words[i] = word_encode(Format(), sums.values + i * sums.PER_WORD);
    return vector;
}

/* Up to SOURCES legs with one scale and no divisor, whose addresses stay in registers. */
template <typename Format, uint32_t SOURCES>
PORTABLE void sum_few(const struct leg *legs, const Reduction &reduction, bool to_all)
{
    constexpr uint32_t ROW = Movers<false>::ROW, DEPTH = (TIGHT_LOADS + SOURCES - 1) / SOURCES;
    uint32_t bytes = whole_vectors(legs->bytes), readers = to_all ? reduction.sources : !!legs->published;
    float scale = reduction_scale(reduction);
    const char *sources[SOURCES];
    char *target = legs->target;
    Vector vectors[DEPTH][SOURCES] = {};

#pragma unroll
    for (uint32_t i = 0; i < SOURCES; i++)
        sources[i] = legs[i].source;
#pragma unroll 1
    for (uint32_t at = Movers<false>::my_start(); at < bytes; at += DEPTH * ROW) {
#pragma unroll
        for (uint32_t i = 0; i < DEPTH * SOURCES; i++)
            if ((i % SOURCES <= SOURCES / 2 || i % SOURCES < reduction.sources) &&
                i / SOURCES * ROW < bytes - at)
                vectors[i / SOURCES][i % SOURCES] =
                    vector_load(sources[i % SOURCES] + at + i / SOURCES * ROW);
#pragma unroll
        for (uint32_t row = 0; row < DEPTH; row++) {
            if (row * ROW >= bytes - at)
                break;
            Sums<Format> sums;
            sums_clear(sums);
#pragma unroll
            for (uint32_t i = 0; i < SOURCES; i++)
                if (i <= SOURCES / 2 || i < reduction.sources)
                    sums_add_few(sums, vectors[row][i], scale);
            vectors[row][0] = sums_pack(sums, 1);
            if (target)
                vector_store_last(target + at + row * ROW, vectors[row][0]);
        }
#pragma unroll 1
        for (uint32_t reader = 0; reader < readers; reader++) {
            char *published = legs[reader].published;
#pragma unroll
            for (uint32_t row = 0; row < DEPTH; row++)
                if (published && row * ROW < bytes - at)
                    vector_store(published + at + row * ROW, vectors[row][0]);
        }
    }
}

/* Any number of legs, each with its own scale. */
template <typename Format>
PORTABLE void sum_many(const struct leg *legs, const Reduction &reduction, bool to_all)
{
    constexpr uint32_t ROW = Movers<true>::ROW, SOURCES = 2, DEPTH = WIDE_LOADS / SOURCES;
    uint32_t bytes = whole_vectors(legs->bytes);
    float common_scale = reduction_scale(reduction), divisor = reduction_divisor(reduction);

    for (uint32_t at = thread_index() * VECTOR_BYTES; at < bytes; at += DEPTH * ROW) {
        Sums<Format> sums[DEPTH];
#pragma unroll
        for (Sums<Format> &each : sums)
            sums_clear(each);
#pragma unroll 1
        for (uint32_t first = 0; first < reduction.sources; first += SOURCES) {
            Vector vectors[SOURCES][DEPTH] = {};
#pragma unroll
            for (uint32_t i = 0; i < WIDE_LOADS; i++) {
                uint32_t source = i / DEPTH, offset = at + i % DEPTH * ROW;
                if (first + source < reduction.sources && offset < bytes)
                    vectors[source][i % DEPTH] = vector_load(legs[first + source].source + offset);
            }
#pragma unroll
            for (uint32_t source = 0; source < SOURCES && first + source < reduction.sources; source++) {
                float scale = reduction.op == REDUCE_PREMUL_SUM
                                  ? Format::decode((uint32_t)legs[first + source].scalar)
                                  : reduction_weigh(reduction, common_scale, legs[first + source].scalar);
#pragma unroll
                for (uint32_t i = 0; i < DEPTH; i++)
                    sums_add(sums[i], vectors[source][i], scale);
            }
        }
#pragma unroll
        for (uint32_t row = 0; row < DEPTH && at + row * ROW < bytes; row++) {
            Vector sum = sums_pack(sums[row], divisor);
            if (legs->target)
                vector_store_last(legs->target + at + row * ROW, sum);
#pragma unroll 1
            for (uint32_t leg = 0; leg < (to_all ? reduction.sources : 1); leg++)
                if (legs[leg].published)
                    vector_store(legs[leg].published + at + row * ROW, sum);
        }
    }
}

template <typename Format, bool TIGHT>
PORTABLE void sum_wide_of(const struct leg *legs, const Reduction &reduction, bool to_all)
{
    bool divides = reduction.op == REDUCE_AVG && (reduction.sources & (reduction.sources - 1));

    if (!TIGHT || divides)
        sum_many<Format>(legs, reduction, to_all);
    else if (!Movers<false>::include_me())
        return;
    else if (reduction.sources == 2)
        sum_few<Format, 2>(legs, reduction, to_all);
    else if (reduction.sources <= 4)
        sum_few<Format, 4>(legs, reduction, to_all);
    else
        sum_few<Format, 8>(legs, reduction, to_all);
}

/* Returns false, having done nothing, for other types and operators. */
template <bool TIGHT>
PORTABLE bool sum_wide(const struct leg *legs, const Reduction &reduction, bool to_all)
{
    if (reduction.op != REDUCE_SUM && reduction.op != REDUCE_AVG && reduction.op != REDUCE_PREMUL_SUM)
        return false;
    if (reduction.type == TYPE_F32)
        sum_wide_of<F32, TIGHT>(legs, reduction, to_all);
    else if (reduction.type == TYPE_BF16)
        sum_wide_of<BF16, TIGHT>(legs, reduction, to_all);
    else if (reduction.type == TYPE_F16)
        sum_wide_of<F16, TIGHT>(legs, reduction, to_all);
    else
        return false;
    return true;
}
