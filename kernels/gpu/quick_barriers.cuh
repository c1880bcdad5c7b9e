/* A quick task with barriers: its iterations, each of them moves, a signal and a wait. */
#pragma once

#include "kernels/gpu/quick_legs.cuh"
#include "kernels/gpu/quick_post.cuh"
#include "kernels/profile.h"

constexpr uint32_t NEWS_SHIFT = 27; /* in a vote that also gathers the facts of legs */

static_assert(STEP_PUBLISHES << QUICK_MAX_MOVES <= 1u << NEWS_SHIFT, "the facts lie below the news");
static_assert(PHASE_MOVE + QUICK_MAX_MOVES <= PHASE_FENCE, "each move has a phase");

/* The moves need the registers. What spilled from them would be lost from the cache at every wait. */
struct QuickShared {
    Post posts[GROUP_THREADS];
    uint64_t *signals_to[QUICK_MAX_MEMBERS];
    struct quick_leg legs[QUICK_MAX_MOVES * QUICK_MAX_MEMBERS];
    uint64_t length; /* of the lane's part of a block */
    uint64_t operation;
};

/* Sends the header, unless an earlier task has failed. Returns whether it did. */
PORTABLE bool quick_enter(Quick &quick, QuickShared &kept)
{
    constexpr uint32_t FAILED = BUFFER_BIT(BUFFER_TEMP);
    const struct quick_task &task = quick.task;
    Block &block = quick.block;
    uint64_t begin = least(quick.lane * task.work.span, task.work.stride);
    uint64_t length = least(task.work.span, task.work.stride - begin);
    Letter letter = letter_begin(quick);

    if (thread_index() == 0) {
        block.shared.task.plan.packets = false;
        block.shared.task.operation = 0;
        kept.length = length;
    }
    block_sync();
    bool failed = quick_open(quick);
    if (thread_has_leg(quick))
        kept.legs[thread_leg()] = quick_leg_place(quick, task.legs[thread_leg()], begin, length);
    uint32_t lacking = block_vote(block, letter_address(quick, letter) | (failed ? FAILED : 0));
    if (lacking & FAILED)
        return false;
    quick.cursor.lent = task.lendable & ~lacking;
    quick.cursor.chunk = task.work.chunk;
    if (thread_index() < GROUP_THREADS)
        kept.posts[thread_index()] = letter_send(quick, letter);
    if (thread_signals(quick))
        kept.signals_to[thread_index()] =
            task.mailboxes[thread_index()].to + quick_box(quick) * MAILBOX_WORDS + WORD_SIGNALS;
    if (thread_index() == 0)
        kept.operation = quick.operation;
    replay_count(quick.launch);
    if (quick.lane == 0)
        lending_count(block.context, task.work, quick.cursor.lent);
    return true;
}

/* Makes the iteration's moves. Returns whether they wrote something for peers that is yet to be released. */
PORTABLE bool quick_carry(Quick &quick, uint32_t facts, uint32_t longest)
{
    const struct quick_task &task = quick.task;
    struct leg *legs = quick.block.shared.legs;
    bool pushes = quick_pushes(quick), publishing = false;

#pragma unroll 1
    for (uint32_t index = 0; index < task.move_count; index++, facts >>= 1, legs += QUICK_MAX_MEMBERS) {
        const struct quick_move move = task.moves[index];
        if (!(facts & STEP_TAKEN))
            continue;
        /* Here the fence overlaps with the move, and does not wait for its stores. */
        if (publishing && !move.publishes) {
            block_sync();
            if (thread_signals(quick))
                system_fence();
        }
        const Reduction reduction = {task.work.signature.type, task.work.signature.op, move.legs};
        legs_move<true>(quick.block, !move.reduces, {nullptr, legs, move.legs, longest, false, pushes},
                        reduction, facts);
        publishing = move.publishes;
        profile_note(PHASE_MOVE + index);
    }
    return publishing;
}

/* Returns whether the task is done. If not, it is at a wait, or it is not to start. */
PORTABLE bool quick_barriers_run(Quick &quick, QuickShared &kept)
{
    const struct quick_task &task = quick.task;
    struct cursor &cursor = quick.cursor;
    Block &block = quick.block;

    profile_start();
    if (!quick_enter(quick, kept))
        return false;
    profile_note(PHASE_ENTRY);
    for (uint32_t facts = 0;; cursor.iteration++) {
        bool first = cursor.iteration == 0, stages = task.published & ~cursor.lent;
        bool moving = !first || stages;
        /* Once the headers have been heard, legs are resolved during the wait before their iteration. */
        if (moving && cursor.iteration < 2)
            facts = block_vote(block, quick_resolve(quick, kept.legs, cursor.iteration));
        profile_note(PHASE_RESOLVE);
        bool releasing = (moving && quick_carry(quick, facts, (uint32_t)least(cursor.chunk, kept.length))) ||
                         (first && !KERNEL_END_RELEASES);
        uint32_t next = cursor.iteration + 1, depth = task.depth - quick_pushes(quick);
        bool last = next > depth && (uint64_t)(next - depth) * cursor.chunk >= kept.length;
        if (last)
            successor_admit();
        if (moving)
            block_sync();
        profile_note(PHASE_FENCE);
        if (last && !(cursor.news & NEWS_LENDS))
            break;

        cursor.signals++;
        if (thread_signals(quick)) {
            if (releasing)
                system_fence();
            word_store(kept.signals_to[thread_index()], cursor.signals);
        }
        if (first && task.pushes)
            block_sync(); /* WORD_FAILURE is read after the signal: see team_await_pushes() */
        uint32_t votes = 0;
        if (thread_index() < GROUP_THREADS)
            votes = post_await(quick, kept.posts[thread_index()]) << NEWS_SHIFT;
        else if (!first && !last)
            votes = quick_resolve(quick, kept.legs, next);
        votes = block_vote(block, votes);
        facts = votes & ((1u << NEWS_SHIFT) - 1);
        profile_note(PHASE_WAIT);
        if (votes >> NEWS_SHIFT & NEWS_MISSING)
            return false;
        if (last)
            break;
        if (first)
            cursor.news = votes >> NEWS_SHIFT | NEWS_HEARD | (cursor.lent ? NEWS_LENDS : 0) |
                          (stages ? NEWS_STAGES : 0);
        if (!(cursor.news & NEWS_STAGES))
            cursor.chunk = task.work.direct_chunk;
    }
    quick.operation = kept.operation;
    quick_close(quick);
    profile_print(WITNESS_MOVING, task.work, quick.operation, cursor.lent);
    return true;
}
