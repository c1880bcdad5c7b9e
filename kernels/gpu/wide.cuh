/*
 * What the wide moves share. They carry the bulk of the data, and each of their threads keeps 8 to 16 loads
 * of 16 bytes in flight, spread over the peers. The last bytes of a leg that do not fill a vector are left to
 * move_any().
 *
 * TIGHT asks for a loop fitted to the number of legs, at most 8, and in a sum at least 2, with no scalars.
 * That is faster and several times the code, so only quick launches have it. Their fence runs beside the move
 * that follows the staging, so the first group takes no part in their sums, nor in their copies to the output
 * alone.
 */
#pragma once

#include "kernels/gpu/block.cuh"

constexpr uint32_t VECTOR_BYTES = sizeof(Vector);

PORTABLE uint32_t whole_vectors(uint32_t bytes)
{
    return bytes & ~(VECTOR_BYTES - 1);
}

/* The threads of a move: all, or all but the first group. */
template <bool ALL>
struct Movers {
    static constexpr uint32_t FIRST = ALL ? 0 : GROUP_THREADS;
    static constexpr uint32_t ROW = (GPU_THREADS - FIRST) * VECTOR_BYTES; /* what one load each moves */

    MEMBER bool include_me()
    {
        return ALL || thread_index() >= GROUP_THREADS;
    }

    MEMBER uint32_t my_start()
    {
        return (thread_index() - FIRST) * VECTOR_BYTES;
    }
};

/* How many loads a thread keeps in flight, roughly. More would spill registers. */
constexpr uint32_t WIDE_LOADS = 8, TIGHT_LOADS = 12;
