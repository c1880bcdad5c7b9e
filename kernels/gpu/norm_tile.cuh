/* The arithmetic of kernels/norm.h on a tile, with a thread for each lane, and the kernel that does only
 * that. */
#pragma once

#include "kernels/gpu/norm.h"
#include "kernels/gpu/vector_sum.cuh"

static_assert(NORM_LANES == GPU_THREADS && NORM_VECTOR_BYTES == VECTOR_BYTES, "a thread serves a lane");

#define WITH_FORMAT(type, function, ...)                                                                     \
    ((type) == TYPE_BF16  ? function<BF16>(__VA_ARGS__)                                                      \
     : (type) == TYPE_F16 ? function<F16>(__VA_ARGS__)                                                       \
                          : function<F32>(__VA_ARGS__))

#define EACH_STRIP(strip) _Pragma("unroll") for (uint32_t strip = 0; strip < NORM_TILE_STRIPS; strip++)

/* A thread's vector of each strip. What lies beyond the end of a row is zero. */
struct Tile {
    Vector vectors[NORM_TILE_STRIPS];
};

/* Whole rows, or a part of one that is longer than a tile. */
struct TileShape {
    uint32_t row_bytes, shift; /* see norm_row_shift() */
    uint32_t strips;           /* the first ones, which hold data */
    uint32_t lane;
    bool is_aligned; /* every vector is whole, and at a multiple of its size */
};

struct alignas(16) NormTotals {
    float lanes[NORM_TILE_STRIPS][NORM_LANES], columns[NORM_TILE_STRIPS][NORM_COLUMNS];
    float scales[NORM_TILE_STRIPS];
};

PORTABLE TileShape tile_shape_of(const struct norm &norm, const char *input, uint64_t row_bytes)
{
    uintptr_t all = (uintptr_t)input | (uintptr_t)norm.residual | (uintptr_t)norm.weight |
                    (uintptr_t)norm.residual_out | (uintptr_t)norm.out | row_bytes;

    return {(uint32_t)least(row_bytes, NORM_TILE_BYTES), norm_row_shift(row_bytes), 0, thread_index(),
            all % VECTOR_BYTES == 0};
}

PORTABLE uint32_t tile_rows(const TileShape &shape)
{
    return NORM_TILE_STRIPS >> shape.shift;
}

PORTABLE uint32_t row_strips(const TileShape &shape)
{
    return (shape.row_bytes + NORM_STRIP_BYTES - 1) / NORM_STRIP_BYTES;
}

/* Gives it as many of `rows` as it holds. */
PORTABLE TileShape tile_fill(TileShape shape, uint32_t rows)
{
    shape.strips = minifloat_min(rows, tile_rows(shape)) * row_strips(shape);
    return shape;
}

PORTABLE uint32_t strip_in_row(const TileShape &shape, uint32_t strip)
{
    return strip & ((1u << shape.shift) - 1);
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

/* Moves a tile from or to a caller's buffer, whose rows are `pitch` bytes apart. */
template <bool STORES, bool ALIGNED>
PORTABLE void tile_move_as(const TileShape &shape, char *rows, uint32_t pitch, Tile &tile)
{
    EACH_STRIP (strip) {
        uint32_t column = strip_in_row(shape, strip) * NORM_STRIP_BYTES + shape.lane * VECTOR_BYTES;
        char *at = rows + ((strip >> shape.shift) * pitch + column);
        Vector &vector = tile.vectors[strip];

        if (!STORES)
            vector = {};
        if (strip >= shape.strips || column >= shape.row_bytes)
            continue;
        if (!STORES)
            vector = ALIGNED ? vector_load(at) : vector_load_unaligned(at, shape.row_bytes - column);
        else if (ALIGNED)
            vector_store(at, vector);
        else
            vector_store_unaligned(at, shape.row_bytes - column, vector);
    }
}

PORTABLE Tile tile_load(const TileShape &shape, const char *rows, uint32_t pitch)
{
    Tile tile;

    if (RARELY(!shape.is_aligned))
        tile_move_as<false, false>(shape, (char *)rows, pitch, tile);
    else
        tile_move_as<false, true>(shape, (char *)rows, pitch, tile);
    return tile;
}

PORTABLE void tile_store(const TileShape &shape, char *rows, Tile tile)
{
    if (RARELY(!shape.is_aligned))
        tile_move_as<true, false>(shape, rows, shape.row_bytes, tile);
    else
        tile_move_as<true, true>(shape, rows, shape.row_bytes, tile);
}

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
PORTABLE void tile_add(const TileShape &shape, Tile &tile, const Tile &other)
{
    EACH_STRIP (strip) {
        if (strip < shape.strips) {
            Sums<Format> sums = vector_decode<Format>(tile.vectors[strip]);
            sums_add(sums, other.vectors[strip], 1);
            tile.vectors[strip] = sums_pack(sums);
        }
    }
}

/* Leaves each row's sum for this lane in `totals`. The first row's starts from `carried`, and is returned. */
template <typename Format>
PORTABLE float tile_square(const TileShape &shape, const Tile &tile, float carried, NormTotals &totals)
{
    EACH_STRIP (strip) {
        if (strip < shape.strips) {
            const Sums<Format> row = vector_decode<Format>(tile.vectors[strip]);
            float squares = row.values[0] * row.values[0];
#pragma unroll
            for (uint32_t i = 1; i < row.COUNT; i++)
                squares += row.values[i] * row.values[i];
            carried = strip && !strip_in_row(shape, strip) ? squares : carried + squares;
            totals.lanes[strip >> shape.shift][shape.lane] = carried;
        }
    }
    return carried;
}

/* For all threads. Turns the lanes' sums of the tile's rows into their scales. */
PORTABLE void scales_find(const struct norm &norm, const TileShape &shape, NormTotals &totals)
{
    uint32_t last = (shape.strips - 1) >> shape.shift, row = shape.lane / NORM_COLUMNS;

    block_sync();
    if (row <= last) {
        const float *lanes = totals.lanes[row] + shape.lane % NORM_COLUMNS;
        float sum = lanes[0];
#pragma unroll
        for (uint32_t lane = NORM_COLUMNS; lane < NORM_LANES; lane += NORM_COLUMNS)
            sum += lanes[lane];
        totals.columns[row][shape.lane % NORM_COLUMNS] = sum;
    }
    block_sync();
    if (shape.lane <= last) {
        float total = 0;
#pragma unroll
        for (float column : totals.columns[shape.lane])
            total += column;
        totals.scales[shape.lane] = norm_scale(&norm, total);
    }
    block_sync();
}

template <typename Format>
PORTABLE void tile_scale(const TileShape &shape, Tile &tile, const Tile &weights, const NormTotals &totals)
{
    EACH_STRIP (strip) {
        if (strip < shape.strips) {
            Sums<Format> row = vector_decode<Format>(tile.vectors[strip]);
            const Sums<Format> weight = vector_decode<Format>(weights.vectors[strip]);
            float scale = totals.scales[strip >> shape.shift];
#pragma unroll
            for (uint32_t i = 0; i < row.COUNT; i++)
                row.values[i] = row.values[i] * scale * weight.values[i];
            tile.vectors[strip] = sums_pack(row);
        }
    }
}

/* The part of `rows` rows that starts `done` bytes into each. */
PORTABLE TileShape tile_part(TileShape shape, uint32_t rows, uint64_t row_bytes, uint64_t done)
{
    shape.row_bytes = (uint32_t)least(row_bytes - done, NORM_TILE_BYTES);
    return tile_fill(shape, rows);
}

/* Follows a plain AllReduce, and writes nothing if that has failed. A long row is read back for its second
 * half. */
KERNEL(ferry_local_norm, struct local_norm_launch)
{
    SHARED NormTotals totals;
    SHARED uint64_t failure;
    const struct local_norm_launch &launch = KERNEL_ARGUMENT(struct local_norm_launch);
    const struct norm &norm = launch.norm;
    uint64_t row_bytes = norm.hidden * element_bytes((enum element_type)norm.type);
    const TileShape whole = tile_shape_of(norm, norm.sum, row_bytes);

    predecessor_await();
    if (thread_index() == 0)
        failure = word_load(launch.failure);
    block_sync();
    for (uint64_t row = block_index() * tile_rows(whole); row < norm.rows && !failure;
         row += launch.blocks * tile_rows(whole)) {
        uint32_t rows = (uint32_t)least(norm.rows - row, NORM_TILE_STRIPS);
        uint64_t first = row * row_bytes;
        float carried = 0;
        Tile tile;

        for (uint64_t done = 0; done < row_bytes; done += NORM_TILE_BYTES) {
            const TileShape shape = tile_part(whole, rows, row_bytes, done);
            tile = tile_load(shape, norm.sum + first + done, shape.row_bytes);
            const Tile residual = tile_load(shape, norm.residual + first + done, shape.row_bytes);
            WITH_FORMAT(norm.type, tile_add, shape, tile, residual);
            tile_store(shape, norm.residual_out + first + done, tile);
            carried = WITH_FORMAT(norm.type, tile_square, shape, tile, carried, totals);
        }
        scales_find(norm, tile_fill(whole, rows), totals);
        for (uint64_t done = 0; done < row_bytes; done += NORM_TILE_BYTES) {
            const TileShape shape = tile_part(whole, rows, row_bytes, done);
            const Tile weights = tile_load(shape, norm.weight + done, 0);
            if (row_bytes > NORM_TILE_BYTES)
                tile = tile_load(shape, norm.residual_out + first + done, 0);
            WITH_FORMAT(norm.type, tile_scale, shape, tile, weights, totals);
            tile_store(shape, norm.out + first + done, tile);
        }
    }
}
