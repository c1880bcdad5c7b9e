/* The legs of a quick task with barriers. A thread of the second group moves each along. */
#pragma once

#include "kernels/gpu/quick.cuh"

/* The leg of this thread, if that is below the task's count. */
PORTABLE uint32_t thread_leg()
{
    return thread_index() - GROUP_THREADS;
}

PORTABLE bool thread_has_leg(const Quick &quick)
{
    return thread_leg() < quick.task.move_count * QUICK_MAX_MEMBERS;
}

PORTABLE bool quick_pushes(const Quick &quick)
{
    return quick.task.pushes && quick.cursor.news && !(quick.cursor.news & NEWS_STAGES);
}

/* Narrows a leg of lane 0 to this lane, which has `length` bytes of each block from `begin` on. */
PORTABLE struct quick_leg quick_leg_place(const Quick &quick, struct quick_leg leg, uint64_t begin,
                                          uint64_t length)
{
    uint32_t slots = quick.lane * 2 * quick.task.box_bytes;

    leg.source += leg.from_slot ? slots : begin;
    leg.target += leg.target ? begin : 0;
    leg.published += leg.published ? slots : 0;
    leg.block_offset += begin;
    leg.block_bytes = least(length, leg.block_bytes - least(begin, leg.block_bytes));
    return leg;
}

/* What leg_resolve() gives in that iteration. */
PORTABLE struct leg quick_leg_resolve(const Quick &quick, const struct quick_leg own, uint32_t iteration)
{
    const struct cursor &cursor = quick.cursor;
    const uint64_t *addresses = quick.block.shared.mailboxes;
    uint64_t done = (uint64_t)(iteration - own.lag) * cursor.chunk;
    uint64_t lent = addresses[own.source_word], pushed = addresses[own.push_word];
    uint32_t slot = quick.task.box_bytes, turn = cursor.signals & 1 ? slot : 0;
    bool lends = cursor.lent & BUFFER_BIT(BUFFER_IN), pushes = quick_pushes(quick);
    struct leg leg = {};

    if (iteration < own.lag || own.lag > quick.task.depth - pushes || done >= own.block_bytes ||
        (lends ? own.lag == 0 : own.if_lent))
        return leg;
    leg.source = own.source_word && lent ? (const char *)(lent + own.block_offset + done)
                                         : own.source + (own.from_slot ? slot - turn : done);
    leg.target = own.target ? own.target + done : nullptr;
    if (own.push_word && pushes)
        leg.published = (char *)(pushed + own.block_offset + done);
    else if (own.published && !(cursor.lent & BUFFER_BIT(own.publish)))
        leg.published = own.published + turn;
    leg.bytes = leg.target || leg.published ? (uint32_t)least(cursor.chunk, own.block_bytes - done) : 0;
    return leg;
}

/* Resolves this thread's leg, if it has one, and returns its facts. */
PORTABLE uint32_t quick_resolve(const Quick &quick, const struct quick_leg *kept, uint32_t iteration)
{
    if (!thread_has_leg(quick))
        return 0;
    const struct quick_leg own = kept[thread_leg()];
    const struct leg leg = quick.block.shared.legs[thread_leg()] = quick_leg_resolve(quick, own, iteration);
    uint32_t facts = leg.bytes ? STEP_TAKEN | leg_facts(leg) : 0;

    /* Later legs are resolved during a wait, in which memory would be idle. */
    bool prefetches = iteration >= 2 && (quick.cursor.news & NEWS_STAGES) && !own.from_slot;
    if (prefetches && leg.bytes >= VECTOR_BYTES && !(facts & STEP_UNALIGNED))
        vectors_prefetch(leg.source, whole_vectors(leg.bytes));
    return facts << thread_leg() / QUICK_MAX_MEMBERS;
}
