/*
 * Runs one task in one block, an iteration at a time.
 *
 * Between moves the threads divide the work. The first serve the mailboxes, one describes the iteration, and
 * the last resolve an operand each, if they can during the wait before its iteration. The task's progress is
 * in shared memory, so that the moves have all registers.
 */
#pragma once

#include "kernels/dependency.h"
#include "kernels/gpu/admit.cuh"
#include "kernels/gpu/iteration.cuh"
#include "kernels/gpu/lifetime.cuh"
#include "kernels/gpu/wait.cuh"

/* Beside BUFFER_BITs, a task's first vote says whether it needs task_start_slowly(). */
constexpr uint32_t VOTE_UNUSUAL = 1u << 31;

/* In place of poll flags, the votes of a task that has started say whether its first iteration has moves. */
constexpr uint32_t VOTE_MOVES = 1;

/* Copies a task to shared memory. The kernel may have started early, and this needs nothing of its
 * predecessor. */
PORTABLE void task_fetch(Block &block, uint32_t index, uint32_t channel)
{
    const char *program = block_program(block);
    const struct work &work = ((const struct work *)program)[index];
    const auto placed = block.launch.has_one_task_each
                            ? ((const struct work *)block.launch.program)[index].placed
                            : work.placed;
    Shared &shared = block.shared;
    uint32_t word = thread_index() - GROUP_THREADS, rank = word - GROUP_THREADS;

    if (thread_index() == 0) {
        const struct work copy = work;
        shared.work = index;
        task_place(&shared.task, &copy, block.context.layout.ranks, block.context.rank, channel);
    } else if (word < sizeof(work) / 8) {
        ((uint64_t *)&shared.task.work)[word] = ((const uint64_t *)&work)[word];
    } else if (rank < block.context.layout.ranks) {
        shared.arenas[rank] = block.context.arenas[rank];
    } else if (thread_index() == COUNTING_THREAD) {
        shared.task.layout = block.context.layout;
    }
#pragma unroll 1
    for (word = GPU_THREADS - 1 - thread_index(); word < placed.bytes / 8; word += GPU_THREADS)
        shared.schedule[word] = ((const uint64_t *)(program + placed.offset))[word];
    block_sync();
}

/* For one thread. */
PORTABLE void first_iteration_describe(Block &block, bool ahead, uint32_t buffered)
{
    struct progress progress = {};

    progress.ahead = ahead;
    progress.buffered = buffered;
    progress_start(&progress, &block.shared.task);
    block.shared.iteration = iteration_describe(block, progress);
}

/* For the counting thread. Returns its vote. */
PORTABLE uint32_t counters_fetch(Block &block)
{
    const struct task_view view = block_view(block);
    Shared &shared = block.shared;
    const struct work &work = shared.task.work;
    uint64_t failure = word_load(&block.context.counters->failure);
    const struct channel_counters counters = *task_counters(block);
    bool waits_to_start = (work.wait_us && !task_fits_staging(&view)) || (view.port && counters.owed);

    shared.task.scalar = work_scalar(work);
    shared.task.counters = counters;
    failure = shared.failure = shared.failure ? shared.failure : failure;
    return (waits_to_start | (failure != 0) | (counters.backlog != 0) | ll_wipe_due(counters.operations))
               ? VOTE_UNUSUAL
               : 0;
}

struct Opening {
    HeaderDraft draft;
    uint32_t zero_copy;
    bool is_unusual;
};

/* Reads what earlier tasks have left. While the block waits for that, it does all that it can without. */
PORTABLE Opening task_open(Block &block, bool starts)
{
    const struct task_view view = block_view(block);
    uint32_t shareable = starts ? header_shareable(&view) : 0, votes = 0;

    steps_place(block);
    if (thread_index() == EARLY_DESCRIBING_THREAD)
        first_iteration_describe(block, task_fits_staging(&view), 0);
    predecessor_await();
    if (thread_index() == COUNTING_THREAD)
        votes = counters_fetch(block);
    else if (thread_index() == ENTRY_THREAD)
        block_enter(block);

    const HeaderDraft draft = header_begin(block, shareable);
    votes = block_vote(block, votes | draft.unmapped);
    return {draft, shareable & ~votes, (votes & VOTE_UNUSUAL) != 0};
}

PORTABLE void bytes_wipe(char *buffer, uint32_t bytes)
{
    for (uint32_t at = thread_index() * VECTOR_BYTES; at < bytes; at += GPU_THREADS * VECTOR_BYTES)
        ll_store(buffer + at, 0, 0);
    system_fence();
}

/* Peers write this rank's group LL buffers again as soon as they have its header, so those are wiped first.
 */
PORTABLE void group_buffers_wipe(Block &block)
{
    const struct task *task = &block.shared.task;

    if (ll_wipe_due(task->counters.operations) && task->family == FAMILY_COLLECTIVE && task->channel == 0) {
        bytes_wipe(block.shared.arenas[task->rank] + task->layout.group_ll,
                   2 * task->size * task->layout.group_ll_bytes);
        block_sync();
    }
}

/* Whether a task of an ordered work must wait for other works. A failure in any block ends that. */
PORTABLE bool task_is_blocked(Block &block)
{
    const struct work *works = (const struct work *)block.context.preloaded;
    return block_vote(block, thread_index() == 0 && !block.shared.failure &&
                                 !word_load(&block.context.counters->failure) &&
                                 !work_may_start(works, block.shared.work));
}

/* For a task that may have to wait before it starts. */
PORTABLE Outcome task_start_slowly(Block &block, ResumeState &saved, bool resumes, const HeaderDraft &draft,
                                   bool alone)
{
    struct progress progress = {};
    Outcome outcome = OUTCOME_DONE;

    if (resumes)
        progress = saved.progress;
    if (block.port && block.shared.task.counters.owed)
        outcome = owed_take(block, progress, saved.misses, alone);
    if (outcome == OUTCOME_DONE)
        outcome = task_admit(block, progress, saved.misses, draft, alone);
    if (outcome == OUTCOME_YIELDED && thread_index() == 0)
        saved.progress = progress;
    if (outcome != OUTCOME_DONE)
        return outcome;
    group_buffers_wipe(block);
    if (progress.ahead == block.shared.iteration.moving.ahead && !progress.buffered)
        return OUTCOME_DONE;
    block_sync();
    if (thread_index() == DESCRIBING_THREAD)
        first_iteration_describe(block, progress.ahead, progress.buffered);
    block_sync();
    return OUTCOME_DONE;
}

/* Sends the header, unless the task runs ahead, and prepares the first iteration. Returns the block's votes.
 */
PORTABLE uint32_t task_start(Block &block, const Opening &opening)
{
    const struct task_view view = block_view(block);
    Iteration &iteration = block.shared.iteration;
    struct progress progress = {};
    uint32_t votes = 0;

    progress.ahead = iteration.moving.ahead;
    progress.buffered = iteration.moving.buffered;
    progress.chunk = iteration.moving.chunk;
    progress.zero_copy = progress.ahead ? 0 : (uint8_t)opening.zero_copy;

    /* With nothing to stage, the header is the whole iteration. */
    bool moves = view.port || (!view.schedule->depth | ((view.schedule->staged & ~progress.zero_copy) != 0));
    if (thread_member() < view.task->size) {
        uint32_t barrier = iteration.waiting.barriers;
        uint64_t word = header_keep(block, progress, opening.draft, barrier);
        if ((thread_member() != view.task->me) & !progress.ahead)
            header_send(block, word, moves ? 0 : barrier, !moves & (barrier != 0));
    }
    if (thread_index() == COUNTING_THREAD)
        iteration.moving.zero_copy = iteration.waiting.zero_copy = progress.zero_copy;
    if (moves && thread_operand() < view.schedule->operand_count)
        votes = operand_prepare(block, progress);
    votes = block_vote(block, votes);
    if (progress.zero_copy && view.task->channel == view.task->work.first_channel)
        zero_copy_count(block.context, view.task->work, progress.zero_copy);
    profile_note(PHASE_ENTRY);
    return votes | (moves ? VOTE_MOVES : 0);
}

PORTABLE void transfer_settle_length(Block &block)
{
    block_sync();
    if (thread_index() == 0)
        transfer_shorten(&block.shared.task, block.shared.mailboxes);
    block_sync();
    steps_place(block);
}

/* A task resumes at a wait. A transfer must know its length to see whether that is its last. */
PORTABLE void task_resume(Block &block, const struct progress progress, const HeaderDraft &draft)
{
    const struct task_view view = block_view(block);

    if (view.task->work.may_differ && progress.flags) {
        if (thread_member() < view.task->size)
            header_keep(block, progress, draft, 0);
        if (thread_serves_peer(view.task))
            mailbox_poll(block, block.shared.inboxes[thread_member()], 0, 0, 1);
        transfer_settle_length(block);
    }
    if (thread_member() < view.task->size)
        header_keep(block, progress, draft, progress_barrier(&view, &progress));
    if (thread_index() == DESCRIBING_THREAD)
        block.shared.iteration = {iteration_peers(view, progress), progress_barrier(&view, &progress),
                                  ITERATION_WAITS | ITERATION_LEARNS |
                                      (progress_is_last(&view, &progress) ? ITERATION_IS_LAST : 0u),
                                  progress, progress};
    block_sync();
}

/* Ends the described iteration, which has these `flags`. Prepares and describes the next, if any, and sets
 * its `votes`. */
PORTABLE Outcome iteration_end(Block &block, ResumeState &saved, uint32_t flags, bool alone, uint32_t &votes)
{
    const struct task_view view = block_view(block);
    bool is_steady = (flags & (ITERATION_WAITS | ITERATION_LEARNS | ITERATION_PREPARES)) ==
                     (ITERATION_WAITS | ITERATION_PREPARES);
    uint32_t learnt = 0;
    Iteration next = {};

    if (is_steady)
        inputs_prefetch(block);
    if (is_steady && thread_index() == EARLY_DESCRIBING_THREAD)
        next = iteration_describe(block, iteration_next(block, 0));
    for (;; flags = ITERATION_PREPARES) {
        votes = 0;
        if ((flags & ITERATION_PREPARES) && thread_operand() < view.schedule->operand_count) {
            if (block_keeps_places(block) && (flags & ITERATION_LEARNS))
                votes = operand_guess(block, alone ? WAIT_POLLS : 1);
            else
                votes = operand_prepare(block, iteration_next(block, learnt));
        }
        if (!(flags & ITERATION_WAITS)) {
            votes = block_vote(block, votes);
            break;
        }
        Outcome outcome = iteration_wait(block, saved, alone, votes);
        profile_note(PHASE_WAIT);
        if (outcome != OUTCOME_DONE || (flags & ITERATION_IS_LAST))
            return outcome;
        learnt = votes & VOTE_POLL_FLAGS;
        if ((flags & ITERATION_PREPARES) && !guess_was_wrong(votes))
            break;
        if (RARELY(view.task->work.may_differ && !block.shared.iteration.waiting.flags))
            transfer_settle_length(block);
    }
    if (is_steady && thread_index() == EARLY_DESCRIBING_THREAD)
        iteration_set(block, next);
    else if (!is_steady && thread_index() == DESCRIBING_THREAD)
        iteration_set(block, iteration_describe(block, iteration_next(block, learnt)));
    votes |= learnt & POLL_OTHER_GROUP;
    return OUTCOME_DONE;
}

/* Goes on from the moves of the described iteration if `votes` say so, and otherwise from its wait. */
PORTABLE Outcome task_advance(Block &block, ResumeState &saved, uint32_t votes, bool alone, bool ends_launch)
{
    const struct task_view view = block_view(block);
    uint32_t flags = block.shared.iteration.flags;

    for (bool moves = votes & VOTE_MOVES;; moves = true) {
        if (moves) {
            flags = iteration_run(block, votes, ends_launch);
            if (RARELY(block.shared.failure))
                return OUTCOME_FAILED;
            if ((flags & (ITERATION_WAITS | ITERATION_IS_LAST)) == ITERATION_IS_LAST)
                return OUTCOME_DONE;
        }
        Outcome outcome = iteration_end(block, saved, flags, alone, votes);
        if (outcome != OUTCOME_DONE || (flags & ITERATION_IS_LAST))
            return outcome;
        if (ends_launch & !view.port & (view.task->length <= SHORT_TASK_BYTES))
            successor_admit_unless_parking(block.launch.round, votes);
    }
}

PORTABLE void ll_buffers_wipe(const Block &block)
{
    const struct task_view view = block_view(block);
    const struct task *task = view.task;

    if (RARELY(ll_wipe_due(task->counters.operations)))
        for (uint32_t member = 0; member < task->size; member++)
            bytes_wipe(ll_buffer(&view, member, task->me), ll_wipe_bytes(task, member));
}

PORTABLE void task_end(Block &block)
{
    const struct task_view view = block_view(block);
    const struct task *task = view.task;
    const struct progress &progress = block.shared.iteration.waiting;

    ll_buffers_wipe(block);
    bool is_checked = progress.ahead && task_release_ahead(block, progress);
    if (thread_index() == COUNTING_THREAD) {
        struct channel_counters counters = progress_counters(&view, &progress);
        counters.backlog -= is_checked;
        if (view.port && task->work.defers)
            replies_defer(&view, &counters);
        *task_counters(block) = counters;
    }
    profile_print(task->work, task->counters.operations, progress.zero_copy);
}

/* Runs the fetched task, which `saved` says more of if it `resumes`, or then yields. The next may be fetched
 * after a barrier. */
PORTABLE Outcome task_run(Block &block, ResumeState &saved, bool resumes, bool alone, bool ends_launch)
{
    bool starts = !resumes || saved.progress.phase <= TASK_ADMITTING;
    Outcome outcome = OUTCOME_DONE;
    uint32_t votes = 0;

    if (!resumes && thread_index() == 0)
        saved.misses = 0;
    /* An earlier work may write even the scalar, so this comes before all reading. */
    if (RARELY(block.shared.task.work.is_ordered) && (!resumes || saved.progress.phase == TASK_NEW) &&
        task_is_blocked(block)) {
        if (thread_index() == 0)
            saved.progress = {};
        return OUTCOME_YIELDED;
    }
    const Opening opening = task_open(block, starts);
    if (RARELY(opening.is_unusual | resumes)) {
        if (!starts)
            task_resume(block, saved.progress, opening.draft);
        if (block.shared.failure)
            outcome = OUTCOME_FAILED;
        else if (starts)
            outcome = task_start_slowly(block, saved, resumes, opening.draft, alone);
    }
    if (outcome == OUTCOME_DONE && starts)
        votes = task_start(block, opening);
    if (outcome == OUTCOME_DONE)
        outcome = task_advance(block, saved, votes, alone, ends_launch);
    if (outcome == OUTCOME_DONE)
        task_end(block);
    else if (outcome == OUTCOME_FAILED)
        task_give_up(block, block.shared.iteration.waiting);
    return outcome;
}
