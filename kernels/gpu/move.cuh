/* Gives a move to the code that suits its operands. */
#pragma once

#include "kernels/gpu/move_any.cuh"
#include "kernels/gpu/vector_copy.cuh"
#include "kernels/gpu/vector_sum.cuh"

PORTABLE void copy_aligned(const struct operand *operands, uint32_t count, uint32_t flags)
{
    constexpr uint32_t BOTH = OPERAND_STAGES | OPERAND_HAS_TARGET;

    if (count == 1 && (operands->flags & BOTH) == BOTH)
        return copy_rows<1, TO_BOTH>(operands, 1);
    if (flags & OPERAND_STAGES)
        copy_vectors<TO_STAGED>(operands, count);
    if (flags & OPERAND_HAS_TARGET)
        copy_vectors<TO_TARGET>(operands, count);
}

PORTABLE void sum_plainly(const struct operand *operands, uint32_t count, uint32_t routine, float scale,
                          bool stages_each)
{
    if (routine == ROUTINE_FEW_F32)
        sum_few_of<F32>(operands, count, scale, stages_each);
    else if (routine == ROUTINE_FEW_BF16)
        sum_few_of<BF16>(operands, count, scale, stages_each);
    else
        sum_few_of<F16>(operands, count, scale, stages_each);
}

PORTABLE void sum_premultiplied(const struct operand *operands, uint32_t count, uint32_t type,
                                bool stages_each)
{
    if (type == TYPE_F32)
        sum_few_of<F32, true>(operands, count, 0, stages_each);
    else if (type == TYPE_BF16)
        sum_few_of<BF16, true>(operands, count, 0, stages_each);
    else
        sum_few_of<F16, true>(operands, count, 0, stages_each);
}

PORTABLE void sum_aligned(const struct operand *operands, const struct reduction &reduction, bool stages_each)
{
    if (reduction.type == TYPE_F32 || reduction.conversion == CONVERT_FROM_F32)
        sum_many_of<F32>(operands, reduction, stages_each);
    else if (reduction.type == TYPE_BF16)
        sum_many_of<BF16>(operands, reduction, stages_each);
    else
        sum_many_of<F16>(operands, reduction, stages_each);
}

/*
 * `operands` are in shared memory, and `flags` has at least all of theirs. Only the rarer routines call
 * `reduction_of`.
 */
template <typename ReductionOf>
PORTABLE void operands_move(Block &block, const struct operand *operands, uint32_t count, uint32_t flags,
                            uint32_t routine, float scale, bool stages_each, ReductionOf reduction_of)
{
    if (block.ll_only || (flags & OPERAND_UNALIGNED))
        routine = ROUTINE_NONE;
    if (routine == ROUTINE_COPY)
        copy_aligned(operands, count, flags);
    else if (routine == ROUTINE_MANY)
        sum_aligned(operands, reduction_of(), stages_each);
    else if (routine < ROUTINE_FEW_PREMULTIPLIED && Workers<false>::include_me())
        sum_plainly(operands, count, routine, scale, stages_each);
    else if (routine == ROUTINE_FEW_PREMULTIPLIED && Workers<false>::include_me())
        sum_premultiplied(operands, count, reduction_of().type, stages_each);
    if (!RARELY(routine == ROUTINE_NONE || (flags & OPERAND_HAS_TAIL)))
        return;

    Move move = {operands, count, routine == ROUTINE_NONE ? 0 : VECTOR_BYTES, routine != ROUTINE_NONE,
                 stages_each};
#pragma unroll 1
    for (uint32_t index = 0; !move.tails && index < count; index++)
        move.longest = operands[index].bytes > move.longest ? operands[index].bytes : move.longest;
    move_any(block, move, reduction_of());
}

PORTABLE uint32_t operands_flags(const struct operand *operands, uint32_t count)
{
    uint32_t flags = 0;

#pragma unroll 1
    for (uint32_t index = 0; index < count; index++)
        flags |= operands[index].flags;
    return flags;
}
