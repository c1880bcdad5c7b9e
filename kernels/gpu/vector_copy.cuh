/* Copies of aligned operands. */
#pragma once

#include "kernels/gpu/vector.cuh"

enum CopyTo { TO_TARGET = 1, TO_STAGED = 2, TO_BOTH = 3 };

/*
 * Loads from OPERANDS operands at a time, and as many rows from each as that leaves room for. What is staged
 * will be read again soon, and should stay in the cache in place of its source.
 */
template <uint32_t OPERANDS, CopyTo TO>
PORTABLE void copy_rows(const struct operand *operands, uint32_t count)
{
    using Copiers = Workers<TO != TO_TARGET>;
    constexpr uint32_t ROW = Copiers::ROW, DEPTH = FITTED_LOADS / OPERANDS;
    const char *sources[OPERANDS];
    int32_t ends[OPERANDS], longest = 0;
    Vector vectors[OPERANDS][DEPTH] = {};

    if (!Copiers::include_me())
        return;
#pragma unroll
    for (uint32_t i = 0; i < OPERANDS; i++) {
        const struct operand operand = operands[i];
        const char *to = TO & TO_STAGED ? operand.staged : operand.target;
        sources[i] = operand.source;
        ends[i] = i < count && to ? (int32_t)whole_vectors(operand.bytes) : 0;
        longest = ends[i] > longest ? ends[i] : longest;
    }
#pragma unroll 1
    for (uint32_t at = Copiers::my_start(); at < (uint32_t)longest; at += DEPTH * ROW) {
#pragma unroll
        for (uint32_t i = 0; i < OPERANDS * DEPTH; i++) {
            uint32_t operand = i / DEPTH, row = i % DEPTH;
            const char *from = sources[operand] + at + row * ROW;
            if ((int32_t)(row * ROW) < ends[operand] - (int32_t)at)
                vectors[operand][row] = TO & TO_STAGED ? vector_load_last(from) : vector_load(from);
        }
#pragma unroll
        for (uint32_t operand = 0; operand < OPERANDS; operand++) {
            const struct operand &each = operands[operand];
            char *staged = TO & TO_STAGED ? each.staged : nullptr,
                 *target = TO & TO_TARGET ? each.target : nullptr;
#pragma unroll
            for (uint32_t row = 0; row < DEPTH; row++) {
                bool loaded = (int32_t)(row * ROW) < ends[operand] - (int32_t)at;
                if (loaded && (TO & TO_STAGED))
                    vector_store(staged + at + row * ROW, vectors[operand][row]);
                if (loaded && (TO & TO_TARGET))
                    vector_store_last(target + at + row * ROW, vectors[operand][row]);
            }
        }
    }
}

/* This reads, and ignores, operands past `count` up to a multiple of 8. */
template <CopyTo TO>
PORTABLE void copy_vectors(const struct operand *operands, uint32_t count)
{
    if (count == 1)
        copy_rows<1, TO>(operands, count);
    else if (count == 2)
        copy_rows<2, TO>(operands, count);
    else if (count <= 4)
        copy_rows<4, TO>(operands, count);
    else
#pragma unroll 1
        for (uint32_t first = 0; first < count; first += 8)
            copy_rows<8, TO>(operands + first, count - first);
}
