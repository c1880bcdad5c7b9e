/* Gives a move to the code that suits its legs. */
#pragma once

#include "kernels/gpu/move_any.cuh"
#include "kernels/gpu/move_wide.cuh"

/* Each of these is a bit for step 0, shifted left for later steps. */
constexpr uint32_t STEP_TAKEN = 1, STEP_UNALIGNED = 1 << PLAN_MAX_STEPS,
                   STEP_HAS_TAIL = 1 << 2 * PLAN_MAX_STEPS;

/* Returns STEP_UNALIGNED and STEP_HAS_TAIL, as they apply to the leg. */
PORTABLE uint32_t leg_facts(const struct leg &leg)
{
    uintptr_t addresses = (uintptr_t)leg.source | (uintptr_t)leg.target | (uintptr_t)leg.published;
    return (addresses % VECTOR_BYTES ? STEP_UNALIGNED : 0) | (leg.bytes % VECTOR_BYTES ? STEP_HAS_TAIL : 0);
}

/* `facts` are those of all legs. Legs that are packets count as unaligned. */
PORTABLE void legs_move(Block &block, bool copies, Move move, const Reduction &reduction, uint32_t facts)
{
    bool wide = !(facts & STEP_UNALIGNED);

    if (wide && copies)
        copy_wide(move.legs, move.count, move.longest);
    else if (wide)
        wide = sum_wide(move.legs, reduction, move.to_all);
    if (wide && !(facts & STEP_HAS_TAIL))
        return;
    move.longest = wide ? VECTOR_BYTES : move.longest;
    move.tails = wide;
    move_any(block, copies, move, reduction);
}
