/* Gives a move to the code that suits its operands. */
#pragma once

#include "kernels/gpu/move_any.cuh"
#include "kernels/gpu/vector_copy.cuh"
#include "kernels/gpu/vector_sum.cuh"

PORTABLE void copy_aligned(const Move &move, uint32_t flags)
{
    if (move.count == 1 && (flags & OPERAND_STAGES) && (flags & OPERAND_HAS_TARGET))
        return copy_rows<1, TO_BOTH>(move.operands, 1, move.longest);
    if (flags & OPERAND_STAGES)
        copy_vectors<TO_STAGED>(move.operands, move.count, move.longest);
    if (flags & OPERAND_HAS_TARGET)
        copy_vectors<TO_TARGET>(move.operands, move.count, move.longest);
}

/* `operands` are in shared memory. */
PORTABLE void operands_move(Block &block, const struct operand *operands, uint32_t count,
                            const struct reduction &reduction, bool stages_each)
{
    Move move = {operands, count, 0, false, stages_each};
    uint32_t flags = 0;

#pragma unroll 1
    for (uint32_t first = 0; first < count; first += 4) {
#pragma unroll
        for (uint32_t index = first; index < first + 4; index++) {
            uint32_t its_flags = operands[index].flags, bytes = operands[index].bytes;
            flags |= index < count ? its_flags : 0;
            move.longest = index < count && bytes > move.longest ? bytes : move.longest;
        }
    }
    move.tails = !block.ll_only && !(flags & OPERAND_UNALIGNED) && move.longest;
    if (move.tails && !reduction.sources)
        copy_aligned(move, flags);
    if (move.tails && reduction.sources)
        move.tails = sum_vectors(operands, reduction, stages_each);
    if (move.tails)
        move.longest = flags & OPERAND_HAS_TAIL ? VECTOR_BYTES : 0;
    if (move.longest)
        move_any(block, move, reduction);
}
