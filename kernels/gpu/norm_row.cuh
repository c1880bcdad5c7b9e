/* The arithmetic of kernels/norm.h on a row that one block holds, and the kernel that does only that. */
#pragma once

#include "kernels/gpu/norm.h"
#include "kernels/gpu/vector_sum.cuh"

constexpr uint32_t STRIP_WARPS = GPU_THREADS / WARP_THREADS;

#define WITH_FORMAT(type, function, ...)                                                                     \
    ((type) == TYPE_BF16  ? function(BF16(), __VA_ARGS__)                                                    \
     : (type) == TYPE_F16 ? function(F16(), __VA_ARGS__)                                                     \
                          : function(F32(), __VA_ARGS__))

#define EACH_STRIP(strip) _Pragma("unroll") for (uint32_t strip = 0; strip < STRIPS; strip++)

template <typename Format>
PORTABLE Sums<Format> vector_decode(const Vector &vector)
{
    Sums<Format> sums;

#pragma unroll
    for (uint32_t i = 0; i < sums.COUNT; i++)
        sums.values[i] = Format::decode(vector.words[i / sums.PER_WORD] >> i % sums.PER_WORD * Format::BITS);
    return sums;
}

template <typename Format>
PORTABLE Vector vector_add(const Vector &one, const Vector &other)
{
    Sums<Format> sums = vector_decode<Format>(one);

    sums_add(sums, other, 1);
    return sums_pack(sums);
}

template <typename Format>
PORTABLE Vector vector_scale(const Vector &vector, float scale, const Vector &weights)
{
    Sums<Format> sums = vector_decode<Format>(vector);

#pragma unroll
    for (uint32_t i = 0; i < sums.COUNT; i++)
        sums.values[i] = sums.values[i] * scale * vector_decode<Format>(weights).values[i];
    return sums_pack(sums);
}

template <uint32_t COUNT>
PORTABLE float pairs_add(const float *values)
{
    if constexpr (COUNT == 1)
        return values[0];
    else
        return pairs_add<COUNT / 2>(values) + pairs_add<COUNT / 2>(values + COUNT / 2);
}

/* For whole warps. Each group of that many neighbours gets its sum. */
template <uint32_t THREADS>
PORTABLE float neighbours_add(float value)
{
#pragma unroll
    for (uint32_t distance = 1; distance < THREADS; distance *= 2)
        value += warp_swap(value, distance);
    return value;
}

template <typename Format>
PORTABLE float squares_add(const Vector &vector)
{
    Sums<Format> squares = vector_decode<Format>(vector);

#pragma unroll
    for (float &value : squares.values)
        value *= value;
    return pairs_add<Sums<Format>::COUNT>(squares.values);
}

/* These two take any number of bytes, two at a time. They are loops, to keep a rare case's code small. */

PORTABLE Vector vector_load_unaligned(const char *from, uint32_t bytes)
{
    Vector v = {};

#pragma unroll 1
    for (uint32_t end = minifloat_min(bytes, VECTOR_BYTES); end; end -= 2)
        v = {{v.words[0] << 16 | *global<uint16_t>(from + end - 2), v.words[1] << 16 | v.words[0] >> 16,
              v.words[2] << 16 | v.words[1] >> 16, v.words[3] << 16 | v.words[2] >> 16}};
    return v;
}

PORTABLE void vector_store_unaligned(char *to, uint32_t bytes, Vector v)
{
#pragma unroll 1
    for (uint32_t at = 0; at < minifloat_min(bytes, VECTOR_BYTES); at += 2) {
        *global<uint16_t>(to + at) = (uint16_t)v.words[0];
        v = {{v.words[0] >> 16 | v.words[1] << 16, v.words[1] >> 16 | v.words[2] << 16,
              v.words[2] >> 16 | v.words[3] << 16, v.words[3] >> 16}};
    }
}

/* A thread's vector of each strip of a row, or of a part. What lies beyond its end is zero. */
template <uint32_t STRIPS>
struct Row {
    Vector vectors[STRIPS];
};

/* Unless it is aligned, a row may start and end at any element. */
struct RowShape {
    uint32_t bytes;
    uint32_t column; /* of this thread's first vector */
    bool is_aligned;
};

PORTABLE bool norm_is_aligned(const struct norm &norm, const char *input)
{
    return ((uintptr_t)input | (uintptr_t)norm.residual | (uintptr_t)norm.weight |
            (uintptr_t)norm.residual_out | (uintptr_t)norm.out | norm_row_bytes(&norm)) %
               VECTOR_BYTES ==
           0;
}

/* From this thread's vector of that strip to the end; not positive if it has none. */
PORTABLE int32_t row_bytes_left(const RowShape &shape, uint32_t strip)
{
    return (int32_t)(shape.bytes - shape.column - strip * NORM_STRIP_BYTES);
}

template <uint32_t STRIPS>
PORTABLE Row<STRIPS> row_load(const RowShape &shape, const char *from)
{
    Row<STRIPS> row = {};

    from += shape.column;
    if (RARELY(!shape.is_aligned)) {
        EACH_STRIP (strip)
            if (row_bytes_left(shape, strip) > 0)
                row.vectors[strip] =
                    vector_load_unaligned(from + strip * NORM_STRIP_BYTES, row_bytes_left(shape, strip));
        return row;
    }
    EACH_STRIP (strip)
        if (row_bytes_left(shape, strip) > 0)
            row.vectors[strip] = vector_load_last(from + strip * NORM_STRIP_BYTES);
    return row;
}

template <uint32_t STRIPS>
PORTABLE void row_store(const RowShape &shape, char *to, const Row<STRIPS> &row)
{
    to += shape.column;
    if (RARELY(!shape.is_aligned)) {
        EACH_STRIP (strip)
            if (row_bytes_left(shape, strip) > 0)
                vector_store_unaligned(to + strip * NORM_STRIP_BYTES, row_bytes_left(shape, strip),
                                       row.vectors[strip]);
        return;
    }
    EACH_STRIP (strip)
        if (row_bytes_left(shape, strip) > 0)
            vector_store_last(to + strip * NORM_STRIP_BYTES, row.vectors[strip]);
}

template <typename Format, uint32_t STRIPS>
PORTABLE Row<STRIPS> row_add(Format, Row<STRIPS> row, const Row<STRIPS> &other)
{
    EACH_STRIP (strip)
        row.vectors[strip] = vector_add<Format>(row.vectors[strip], other.vectors[strip]);
    return row;
}

template <typename Format, uint32_t STRIPS>
PORTABLE Row<STRIPS> row_scale(Format, Row<STRIPS> row, float scale, const Row<STRIPS> &weights)
{
    EACH_STRIP (strip)
        row.vectors[strip] = vector_scale<Format>(row.vectors[strip], scale, weights.vectors[strip]);
    return row;
}

/* In shared memory. Successive totals alternate between the two, so that each needs one barrier. */
template <uint32_t STRIPS>
struct WarpSums {
    float sums[2][STRIPS * STRIP_WARPS];
};

/* For all threads. `turn` counts the calls. */
template <typename Format, uint32_t STRIPS>
PORTABLE float row_total(Format, const RowShape &shape, const Row<STRIPS> &row, WarpSums<STRIPS> &warps,
                         uint32_t &turn)
{
    constexpr uint32_t EACH = STRIPS * STRIP_WARPS / WARP_THREADS;
    uint32_t thread = shape.column / VECTOR_BYTES;
    float *sums = warps.sums[turn++ % 2];

    EACH_STRIP (strip)
        sums[strip * STRIP_WARPS + thread / WARP_THREADS] =
            neighbours_add<WARP_THREADS>(squares_add<Format>(row.vectors[strip]));
    block_sync();
    return neighbours_add<WARP_THREADS>(pairs_add<EACH>(sums + thread % WARP_THREADS * EACH));
}

/* A row of several parts is read back once its total is known. */
template <typename Format>
PORTABLE void rows_normalise(Format format, const struct local_norm_launch &launch,
                             WarpSums<NORM_PART_BYTES / NORM_STRIP_BYTES> &warps)
{
    constexpr uint32_t STRIPS = NORM_PART_BYTES / NORM_STRIP_BYTES;
    const struct norm &norm = launch.norm;
    uint64_t row_bytes = norm.hidden * (Format::BITS / 8);
    const RowShape first = {(uint32_t)least(row_bytes, NORM_PART_BYTES), thread_index() * VECTOR_BYTES,
                            norm_is_aligned(norm, norm.sum)};
    uint32_t turn = 0;

    successor_admit();
    bool has_failed = *global<uint64_t>(launch.failure) != 0;
    for (uint64_t at = block_index() * row_bytes; at < norm.rows * row_bytes;
         at += launch.blocks * row_bytes) {
        Row<STRIPS> part, weights = row_load<STRIPS>(first, norm.weight);
        RowShape shape = first;
        float total = 0;

        for (uint64_t done = 0; done < row_bytes; done += NORM_PART_BYTES) {
            shape.bytes = (uint32_t)least(row_bytes - done, NORM_PART_BYTES);
            part = row_load<STRIPS>(shape, norm.sum + at + done);
            part = row_add(format, part, row_load<STRIPS>(shape, norm.residual + at + done));
            if (!has_failed)
                row_store(shape, norm.residual_out + at + done, part);
            total += row_total(format, shape, part, warps, turn);
        }
        float scale = norm_scale(&norm, total);
        for (uint64_t done = 0; done < row_bytes && !has_failed; done += NORM_PART_BYTES) {
            if (row_bytes > NORM_PART_BYTES) {
                shape.bytes = (uint32_t)least(row_bytes - done, NORM_PART_BYTES);
                part = row_load<STRIPS>(shape, norm.residual_out + at + done);
                weights = row_load<STRIPS>(shape, norm.weight + done);
            }
            row_store(shape, norm.out + at + done, row_scale(format, part, scale, weights));
        }
    }
}

/* Follows a plain AllReduce, and writes nothing if that has failed. */
KERNEL(ncclKernel_AllReduceRmsNorm_ferry_local, struct local_norm_launch)
{
    SHARED WarpSums<NORM_PART_BYTES / NORM_STRIP_BYTES> warps;
    const struct local_norm_launch &launch = KERNEL_ARGUMENT(struct local_norm_launch);

    WITH_FORMAT(launch.norm.type, rows_normalise, launch, warps);
}
