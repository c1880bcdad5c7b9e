/*
 * What the vector moves share. They carry the bulk of the data, and each of their threads keeps 8 to 16 loads
 * of 16 bytes in flight, spread over up to 8 peers so that all links work at once. The last bytes of an
 * operand that do not fill a vector are left to move_any().
 *
 * An iteration's fence runs beside the move that follows the staging. So the first group takes no part in the
 * commonest sums, nor in copies to the output alone.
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
struct Workers {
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
constexpr uint32_t VECTOR_LOADS = 8, FITTED_LOADS = 12;
