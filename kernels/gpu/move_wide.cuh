/*
 * The moves that carry the bulk of the data: aligned copies, and sums of the floats that training uses. Every
 * thread keeps eight 16-byte loads in flight, spread over the peers. The last bytes of a leg that do not fill
 * a vector are left to move_any().
 *
 * TIGHT asks for a loop fitted to the number of legs, which must then be 2 to 8 in a sum, with no scalars.
 * That is a tenth faster and several times the code, so only quick launches have it.
 */
#pragma once

#include "kernels/gpu/block.cuh"
#include "kernels/gpu/elements.cuh"

constexpr uint32_t WIDE_LOADS = 8;
constexpr uint32_t VECTOR_BYTES = sizeof(Vector);

PORTABLE uint32_t whole_vectors(uint32_t bytes)
{
    return bytes & ~(VECTOR_BYTES - 1);
}

/* The block moves this much of a leg with one load a thread. */
constexpr uint32_t ROW_BYTES = GPU_THREADS * VECTOR_BYTES;

/*
 * Loads from LEGS legs at a time, and as many rows from each as that leaves room for. What is STAGING will be
 * read again soon, and should stay in the cache in place of its source.
 */
template <uint32_t LEGS, bool STAGING>
PORTABLE void copy_rows(const struct leg *legs, uint32_t count, uint32_t longest)
{
    constexpr uint32_t DEPTH = WIDE_LOADS / LEGS;
    const char *sources[LEGS];
    char *targets[LEGS];
    int32_t ends[LEGS];
    Vector vectors[WIDE_LOADS] = {};

#pragma unroll
    for (uint32_t i = 0; i < LEGS; i++) {
        sources[i] = legs[i].source;
        targets[i] = STAGING ? legs[i].published : legs[i].target;
        ends[i] = i < count && targets[i] ? (int32_t)whole_vectors(legs[i].bytes) : 0;
    }
#pragma unroll 1
    for (uint32_t at = thread_index() * VECTOR_BYTES; at < longest; at += DEPTH * ROW_BYTES) {
#pragma unroll
        for (uint32_t i = 0; i < WIDE_LOADS; i++) {
            const char *from = sources[i / DEPTH] + at + i % DEPTH * ROW_BYTES;
            if ((int32_t)(at + i % DEPTH * ROW_BYTES) < ends[i / DEPTH])
                vectors[i] = STAGING ? vector_load_last(from) : vector_load(from);
        }
#pragma unroll
        for (uint32_t i = 0; i < WIDE_LOADS; i++) {
            char *to = targets[i / DEPTH] + at + i % DEPTH * ROW_BYTES;
            if ((int32_t)(at + i % DEPTH * ROW_BYTES) < ends[i / DEPTH])
                STAGING ? vector_store(to, vectors[i]) : vector_store_last(to, vectors[i]);
        }
    }
}

/* No leg has more than `longest` bytes. This reads, and ignores, legs past `count` up to a multiple of 8. */
template <bool STAGING, bool TIGHT>
PORTABLE void copy_wide(const struct leg *legs, uint32_t count, uint32_t longest)
{
    if (count == 1)
        copy_rows<1, STAGING>(legs, count, longest);
    else if (TIGHT && count == 2)
        copy_rows<2, STAGING>(legs, count, longest);
    else if (TIGHT && count <= 4)
        copy_rows<4, STAGING>(legs, count, longest);
    else
#pragma unroll 1
        for (uint32_t first = 0; first < count; first += TIGHT ? 8 : 2)
            copy_rows<TIGHT ? 8 : 2, STAGING>(legs + first, count - first, longest);
}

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

/* Up to SOURCES legs with one scale, whose addresses stay in registers. */
template <typename Format, uint32_t SOURCES>
PORTABLE void sum_few(const struct leg *legs, const Reduction &reduction, bool to_all)
{
    constexpr uint32_t DEPTH = WIDE_LOADS / SOURCES;
    uint32_t bytes = whole_vectors(legs->bytes);
    float scale = reduction_scale(reduction), divisor = reduction_divisor(reduction);
    const char *sources[SOURCES];
    char *published[SOURCES], *target = legs->target;
    Vector vectors[DEPTH][SOURCES] = {};

#pragma unroll
    for (uint32_t i = 0; i < SOURCES; i++) {
        sources[i] = legs[i].source;
        published[i] = i < (to_all ? reduction.sources : 1) ? legs[i].published : nullptr;
    }
#pragma unroll 1
    for (uint32_t at = thread_index() * VECTOR_BYTES; at < bytes; at += DEPTH * ROW_BYTES) {
#pragma unroll
        for (uint32_t i = 0; i < WIDE_LOADS; i++)
            if (i % SOURCES < reduction.sources && at + i / SOURCES * ROW_BYTES < bytes)
                vectors[i / SOURCES][i % SOURCES] =
                    vector_load(sources[i % SOURCES] + at + i / SOURCES * ROW_BYTES);
#pragma unroll
        for (uint32_t row = 0; row < DEPTH; row++) {
            if (at + row * ROW_BYTES >= bytes)
                break;
            Sums<Format> sums;
            sums_clear(sums);
#pragma unroll
            for (uint32_t i = 0; i < SOURCES; i++)
                if (i <= SOURCES / 2 || i < reduction.sources)
                    sums_add_few(sums, vectors[row][i], scale);
            Vector sum = sums_pack(sums, divisor);
            if (target)
                vector_store_last(target + at + row * ROW_BYTES, sum);
#pragma unroll
            for (char *each : published)
                if (each)
                    vector_store(each + at + row * ROW_BYTES, sum);
        }
    }
}

/* Any number of legs, each with its own scale. */
template <typename Format>
PORTABLE void sum_many(const struct leg *legs, const Reduction &reduction, bool to_all)
{
    constexpr uint32_t SOURCES = 2, DEPTH = WIDE_LOADS / SOURCES;
    uint32_t bytes = whole_vectors(legs->bytes);
    float common_scale = reduction_scale(reduction), divisor = reduction_divisor(reduction);

    for (uint32_t at = thread_index() * VECTOR_BYTES; at < bytes; at += DEPTH * ROW_BYTES) {
        Sums<Format> sums[DEPTH];
#pragma unroll
        for (Sums<Format> &each : sums)
            sums_clear(each);
#pragma unroll 1
        for (uint32_t first = 0; first < reduction.sources; first += SOURCES) {
            Vector vectors[SOURCES][DEPTH] = {};
#pragma unroll
            for (uint32_t i = 0; i < WIDE_LOADS; i++) {
                uint32_t source = i / DEPTH, offset = at + i % DEPTH * ROW_BYTES;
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
        for (uint32_t row = 0; row < DEPTH && at + row * ROW_BYTES < bytes; row++) {
            Vector sum = sums_pack(sums[row], divisor);
            if (legs->target)
                vector_store_last(legs->target + at + row * ROW_BYTES, sum);
#pragma unroll 1
            for (uint32_t leg = 0; leg < (to_all ? reduction.sources : 1); leg++)
                if (legs[leg].published)
                    vector_store(legs[leg].published + at + row * ROW_BYTES, sum);
        }
    }
}

template <typename Format, bool TIGHT>
PORTABLE void sum_wide_of(const struct leg *legs, const Reduction &reduction, bool to_all)
{
    if (!TIGHT)
        sum_many<Format>(legs, reduction, to_all);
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
