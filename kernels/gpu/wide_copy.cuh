/* Copies of aligned legs. */
#pragma once

#include "kernels/gpu/wide.cuh"

enum CopyTo { TO_TARGET = 1, TO_SLOT = 2, TO_BOTH = 3 };

/*
 * Loads from LEGS legs at a time, and as many rows from each as that leaves room for. What goes to a slot
 * will be read again soon, and should stay in the cache in place of its source.
 */
template <bool TIGHT, uint32_t LEGS, CopyTo TO>
PORTABLE void copy_rows(const struct leg *legs, uint32_t count, uint32_t longest)
{
    using Copiers = Movers<!TIGHT || TO != TO_TARGET>;
    constexpr uint32_t ROW = Copiers::ROW, DEPTH = (TIGHT ? TIGHT_LOADS : WIDE_LOADS) / LEGS;
    const char *sources[LEGS];
    int32_t ends[LEGS];
    Vector vectors[LEGS][DEPTH] = {};

    if (!Copiers::include_me())
        return;
#pragma unroll
    for (uint32_t i = 0; i < LEGS; i++) {
        const struct leg leg = legs[i];
        const char *to = TO & TO_SLOT ? leg.published : leg.target;
        sources[i] = leg.source;
        ends[i] = i < count && to ? (int32_t)whole_vectors(leg.bytes) : 0;
    }
#pragma unroll 1
    for (uint32_t at = Copiers::my_start(); at < longest; at += DEPTH * ROW) {
#pragma unroll
        for (uint32_t i = 0; i < LEGS * DEPTH; i++) {
            uint32_t leg = i / DEPTH, row = i % DEPTH;
            const char *from = sources[leg] + at + row * ROW;
            if ((int32_t)(row * ROW) < ends[leg] - (int32_t)at)
                vectors[leg][row] = TO & TO_SLOT ? vector_load_last(from) : vector_load(from);
        }
#pragma unroll
        for (uint32_t leg = 0; leg < LEGS; leg++) {
            const struct leg &each = legs[leg];
            char *slot = TO & TO_SLOT ? each.published : nullptr,
                 *target = TO & TO_TARGET ? each.target : nullptr;
#pragma unroll
            for (uint32_t row = 0; row < DEPTH; row++) {
                bool loaded = (int32_t)(row * ROW) < ends[leg] - (int32_t)at;
                if (loaded && (TO & TO_SLOT))
                    vector_store(slot + at + row * ROW, vectors[leg][row]);
                if (loaded && (TO & TO_TARGET))
                    vector_store_last(target + at + row * ROW, vectors[leg][row]);
            }
        }
    }
}

/* No leg has more than `longest` bytes. This reads, and ignores, legs past `count` up to a multiple of 8. */
template <bool TIGHT, CopyTo TO>
PORTABLE void copy_wide(const struct leg *legs, uint32_t count, uint32_t longest)
{
    if (count == 1)
        copy_rows<TIGHT, 1, TO>(legs, count, longest);
    else if (TIGHT && count == 2)
        copy_rows<TIGHT, 2, TO>(legs, count, longest);
    else if (TIGHT && count <= 4)
        copy_rows<TIGHT, 4, TO>(legs, count, longest);
    else if (TIGHT)
        copy_rows<TIGHT, 8, TO>(legs, count, longest);
    else
#pragma unroll 1
        for (uint32_t first = 0; first < count; first += 2)
            copy_rows<TIGHT, 2, TO>(legs + first, count - first, longest);
}
