/* Gives a move to the code that suits its legs. */
#pragma once

#include "kernels/gpu/move_any.cuh"
#include "kernels/gpu/wide_copy.cuh"
#include "kernels/gpu/wide_sum.cuh"

/* Each of these is a bit for step 0, shifted left for later steps. */
constexpr uint32_t STEP_TAKEN = 1, STEP_UNALIGNED = 1 << PLAN_MAX_STEPS,
                   STEP_HAS_TAIL = 1 << 2 * PLAN_MAX_STEPS;
constexpr uint32_t STEP_TARGETS = 1 << 3 * PLAN_MAX_STEPS, STEP_PUBLISHES = 1 << 4 * PLAN_MAX_STEPS;

/* Returns those that apply to the leg, but for STEP_TAKEN. */
PORTABLE uint32_t leg_facts(const struct leg &leg)
{
    uintptr_t addresses = (uintptr_t)leg.source | (uintptr_t)leg.target | (uintptr_t)leg.published;
    return (addresses % VECTOR_BYTES ? STEP_UNALIGNED : 0) | (leg.bytes % VECTOR_BYTES ? STEP_HAS_TAIL : 0) |
           (leg.target ? STEP_TARGETS : 0) | (leg.published ? STEP_PUBLISHES : 0);
}

template <bool TIGHT>
PORTABLE void copy_aligned(const Move &move, uint32_t facts)
{
    if (TIGHT && move.count == 1 && (facts & STEP_PUBLISHES) && (facts & STEP_TARGETS))
        return copy_rows<TIGHT, 1, TO_BOTH>(move.legs, 1, move.longest);
    if (facts & STEP_PUBLISHES)
        copy_wide<TIGHT, TO_SLOT>(move.legs, move.count, move.longest);
    if (facts & STEP_TARGETS)
        copy_wide<TIGHT, TO_TARGET>(move.legs, move.count, move.longest);
}

/* `facts` are those of all legs. Legs that are packets count as unaligned. */
template <bool TIGHT = false>
PORTABLE void legs_move(Block &block, bool copies, Move move, const Reduction &reduction, uint32_t facts)
{
    bool wide = !(facts & STEP_UNALIGNED);

    if (wide && copies)
        copy_aligned<TIGHT>(move, facts);
    if (wide && !copies)
        wide = sum_wide<TIGHT>(move.legs, reduction, move.to_all);
    if (wide && !(facts & STEP_HAS_TAIL))
        return;
    move.longest = wide ? VECTOR_BYTES : move.longest;
    move.tails = wide;
    move_any(block, copies, move, reduction);
}
