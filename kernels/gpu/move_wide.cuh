/*
 * The moves that carry the bulk of the data: aligned copies, and sums of the floats that training uses. Every
 * thread keeps eight 16-byte loads in flight, spread over the peers. The last bytes of a leg that do not fill
 * a vector are left to move_any().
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

PORTABLE void vector_deliver(char *target, char *published, uint32_t at, const Vector &vector)
{
    if (published)
        vector_store(published + at, vector);
    if (target)
        vector_store_last(target + at, vector);
}

/* The block moves this much of a leg with one load a thread. */
constexpr uint32_t ROW_BYTES = GPU_THREADS * VECTOR_BYTES;

/* Loads from LEGS legs at a time, and as many rows from each as that leaves room for. */
template <uint32_t LEGS>
PORTABLE void copy_wide_from(const struct leg *legs, uint32_t count, uint32_t longest)
{
    constexpr uint32_t DEPTH = WIDE_LOADS / LEGS;
    uint32_t ends[LEGS];

#pragma unroll
    for (uint32_t leg = 0; leg < LEGS; leg++)
        ends[leg] = leg < count ? whole_vectors(legs[leg].bytes) : 0;
#pragma unroll 1
    for (uint32_t at = thread_index() * VECTOR_BYTES; at < longest; at += DEPTH * ROW_BYTES) {
        Vector vectors[WIDE_LOADS] = {};
#pragma unroll
        for (uint32_t i = 0; i < WIDE_LOADS; i++) {
            const struct leg &leg = legs[i / DEPTH];
            uint32_t offset = at + i % DEPTH * ROW_BYTES;
            if (offset < ends[i / DEPTH])
                vectors[i] = vector_load(leg.source + offset);
        }
#pragma unroll
        for (uint32_t i = 0; i < WIDE_LOADS; i++) {
            const struct leg &leg = legs[i / DEPTH];
            uint32_t offset = at + i % DEPTH * ROW_BYTES;
            if (offset < ends[i / DEPTH])
                vector_deliver(leg.target, leg.published, offset, vectors[i]);
        }
    }
}

/* No leg has more than `longest` bytes. */
PORTABLE void copy_wide(const struct leg *legs, uint32_t count, uint32_t longest)
{
    if (count == 1)
        copy_wide_from<1>(legs, count, longest);
    else if (count == 2)
        copy_wide_from<2>(legs, count, longest);
    else if (count <= 4)
        copy_wide_from<4>(legs, count, longest);
    else
#pragma unroll 1
        for (uint32_t first = 0; first < count; first += 8)
            copy_wide_from<8>(legs + first, count - first, longest);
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
    for (uint32_t i = 0; i < sums.COUNT; i++)
        vector.words[i / sums.PER_WORD] |= Format::encode(sums.values[i]) << i % sums.PER_WORD * Format::BITS;
    return vector;
}

/* Loads from SOURCES legs at a time, and as many vectors from each as that leaves room for. */
template <typename Format, uint32_t SOURCES>
PORTABLE void sum_wide_from(const struct leg *legs, const Reduction &reduction, bool to_all)
{
    constexpr uint32_t DEPTH = WIDE_LOADS / SOURCES;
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
            for (uint32_t source = 0; source < SOURCES; source++) {
                if (first + source >= reduction.sources)
                    break;
                float scale = reduction.op == REDUCE_PREMUL_SUM
                                  ? Format::decode((uint32_t)legs[first + source].scalar)
                                  : reduction_weigh(reduction, common_scale, legs[first + source].scalar);
#pragma unroll
                for (uint32_t i = 0; i < DEPTH; i++)
                    sums_add(sums[i], vectors[source][i], scale);
            }
        }
        Vector results[DEPTH];
#pragma unroll
        for (uint32_t i = 0; i < DEPTH; i++) {
            results[i] = sums_pack(sums[i], divisor);
            if (at + i * ROW_BYTES < bytes)
                vector_deliver(legs->target, legs->published, at + i * ROW_BYTES, results[i]);
        }
#pragma unroll SOURCES
        for (uint32_t leg = 1; leg < (to_all ? reduction.sources : 0); leg++) {
            char *published = legs[leg].published;
#pragma unroll
            for (uint32_t i = 0; i < DEPTH; i++)
                if (published && at + i * ROW_BYTES < bytes)
                    vector_store(published + at + i * ROW_BYTES, results[i]);
        }
    }
}

template <typename Format>
PORTABLE void sum_wide_of(const struct leg *legs, const Reduction &reduction, bool to_all)
{
    if (reduction.sources <= 2)
        sum_wide_from<Format, 2>(legs, reduction, to_all);
    else if (reduction.sources <= 4)
        sum_wide_from<Format, 4>(legs, reduction, to_all);
    else
        sum_wide_from<Format, 8>(legs, reduction, to_all);
}

/* Returns false, having done nothing, for other types and operators. */
PORTABLE bool sum_wide(const struct leg *legs, const Reduction &reduction, bool to_all)
{
    if (reduction.op != REDUCE_SUM && reduction.op != REDUCE_AVG && reduction.op != REDUCE_PREMUL_SUM)
        return false;
    if (reduction.type == TYPE_F32)
        sum_wide_of<F32>(legs, reduction, to_all);
    else if (reduction.type == TYPE_BF16)
        sum_wide_of<BF16>(legs, reduction, to_all);
    else if (reduction.type == TYPE_F16)
        sum_wide_of<F16>(legs, reduction, to_all);
    else
        return false;
    return true;
}
