/* Sums of aligned operands, in the floats that training uses. */
#pragma once

#include "kernels/gpu/elements.cuh"
#include "kernels/gpu/vector.cuh"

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
PORTABLE void sums_divide(Sums<Format> &sums, float divisor)
{
    if (__builtin_expect(divisor != 1, 0)) {
#pragma unroll
        for (float &value : sums.values)
            value /= divisor;
    }
}

template <typename Format>
PORTABLE Vector sums_pack(const Sums<Format> &sums)
{
    Vector vector = {};
#pragma unroll
    for (uint32_t i = 0; i < 4; i++)
        vector.words[i] = word_encode(Format(), sums.values + i * sums.PER_WORD);
    return vector;
}

/* Up to SOURCES operands with no divisor, whose addresses stay in registers. They share `scale` unless they
 * are PREMULTIPLIED. */
template <typename Format, uint32_t SOURCES, bool PREMULTIPLIED>
PORTABLE void sum_few(const struct operand *operands, uint32_t count, float scale, bool stages_each)
{
    constexpr uint32_t ROW = Workers<false>::ROW, DEPTH = (FITTED_LOADS + SOURCES - 1) / SOURCES;
    uint32_t bytes = whole_vectors(operands->bytes), readers = stages_each ? count : !!operands->staged;
    const char *sources[SOURCES];
    char *target = operands->target;
    Vector vectors[DEPTH][SOURCES] = {};

#pragma unroll
    for (uint32_t i = 0; i < SOURCES; i++)
        sources[i] = operands[i].source;
#pragma unroll 1
    for (uint32_t at = Workers<false>::my_start(); at < bytes; at += DEPTH * ROW) {
#pragma unroll
        for (uint32_t i = 0; i < DEPTH * SOURCES; i++)
            if ((i % SOURCES <= SOURCES / 2 || i % SOURCES < count) && i / SOURCES * ROW < bytes - at)
                vectors[i / SOURCES][i % SOURCES] =
                    vector_load(sources[i % SOURCES] + at + i / SOURCES * ROW);
#pragma unroll
        for (uint32_t row = 0; row < DEPTH; row++) {
            if (row * ROW >= bytes - at)
                break;
            Sums<Format> sums;
            sums_clear(sums);
#pragma unroll
            for (uint32_t i = 0; i < SOURCES; i++) {
                if (i > SOURCES / 2 && i >= count)
                    continue;
                if (PREMULTIPLIED)
                    sums_add(sums, vectors[row][i], Format::decode((uint32_t)operands[i].scalar));
                else
                    sums_add_few(sums, vectors[row][i], scale);
            }
            vectors[row][0] = sums_pack(sums);
            if (target)
                vector_store_last(target + at + row * ROW, vectors[row][0]);
        }
#pragma unroll 1
        for (uint32_t reader = 0; reader < readers; reader++) {
            char *staged = operands[reader].staged;
#pragma unroll
            for (uint32_t row = 0; row < DEPTH; row++)
                if (staged && row * ROW < bytes - at)
                    vector_store(staged + at + row * ROW, vectors[row][0]);
        }
    }
}

/* Stores the sums of a 16-bit float's vector at `at` as fp32, or those of fp32 as a 16-bit float. */
template <typename Format>
PORTABLE void sums_store_converted(const Sums<Format> &sums, uint32_t type, char *to, uint32_t at)
{
    const float *values = sums.values;

    if (!to)
        return;
    if constexpr (Format::BITS == 32) {
        uint64_t low = type == TYPE_F16 ? word_encode(F16(), values) : word_encode(BF16(), values);
        uint64_t high = type == TYPE_F16 ? word_encode(F16(), values + 2) : word_encode(BF16(), values + 2);
        *global<uint64_t>(to + at / 2) = high << 32 | low;
    } else {
#pragma unroll
        for (uint32_t i = 0; i < sums.COUNT; i += 4)
            vector_store(to + 2 * at + 4 * i, {{f32_encode(values[i]), f32_encode(values[i + 1]),
                                                f32_encode(values[i + 2]), f32_encode(values[i + 3])}});
    }
}

template <typename Format>
PORTABLE void sums_store(const Sums<Format> &sums, const struct operand *operands,
                         const struct reduction &reduction, bool stages_each, uint32_t at)
{
    if (reduction.conversion) {
        sums_store_converted(sums, reduction.type, operands->target, at);
        sums_store_converted(sums, reduction.type, operands->staged, at);
        return;
    }
    Vector sum = sums_pack(sums);
    if (operands->target)
        vector_store_last(operands->target + at, sum);
#pragma unroll 1
    for (uint32_t reader = 0; reader < (stages_each ? reduction.sources : 1); reader++)
        if (operands[reader].staged)
            vector_store(operands[reader].staged + at, sum);
}

/* Any number of operands, each with its own scale, SOURCES at a time. */
template <typename Format, uint32_t SOURCES>
PORTABLE void sum_many(const struct operand *operands, const struct reduction &reduction, bool stages_each)
{
    constexpr uint32_t ROW = Workers<true>::ROW, DEPTH = VECTOR_LOADS / SOURCES;
    uint32_t bytes = whole_vectors(operands->bytes);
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
            for (uint32_t i = 0; i < VECTOR_LOADS; i++) {
                uint32_t source = i / DEPTH, offset = at + i % DEPTH * ROW;
                if (first + source < reduction.sources && offset < bytes)
                    vectors[source][i % DEPTH] = vector_load(operands[first + source].source + offset);
            }
#pragma unroll
            for (uint32_t source = 0; source < SOURCES && first + source < reduction.sources; source++) {
                uint64_t scalar = operands[first + source].scalar;
                float scale = reduction.op == REDUCE_PREMUL_SUM
                                  ? Format::decode((uint32_t)scalar)
                                  : reduction_weigh(reduction, common_scale, scalar);
#pragma unroll
                for (uint32_t i = 0; i < DEPTH; i++)
                    sums_add(sums[i], vectors[source][i], scale);
            }
        }
#pragma unroll
        for (uint32_t row = 0; row < DEPTH && at + row * ROW < bytes; row++) {
            sums_divide(sums[row], divisor);
            sums_store(sums[row], operands, reduction, stages_each, at + row * ROW);
        }
    }
}

template <typename Format, bool PREMULTIPLIED = false>
PORTABLE void sum_few_of(const struct operand *operands, uint32_t count, float scale, bool stages_each)
{
    if (count == 2)
        sum_few<Format, 2, PREMULTIPLIED>(operands, count, scale, stages_each);
    else if (count <= 4)
        sum_few<Format, 4, PREMULTIPLIED>(operands, count, scale, stages_each);
    else
        sum_few<Format, 8, PREMULTIPLIED>(operands, count, scale, stages_each);
}

template <typename Format>
PORTABLE void sum_many_of(const struct operand *operands, const struct reduction &reduction, bool stages_each)
{
    if (reduction.sources <= 2)
        sum_many<Format, 2>(operands, reduction, stages_each);
    else if (reduction.sources <= 4)
        sum_many<Format, 4>(operands, reduction, stages_each);
    else
        sum_many<Format, 8>(operands, reduction, stages_each);
}
