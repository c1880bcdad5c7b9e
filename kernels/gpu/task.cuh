/*
 * Runs one task in one block, an iteration at a time.
 *
 * Between moves the threads divide the work. The first serve the mailboxes, those from MESSAGE_THREAD on a
 * message each, and the last resolve an operand each, if they can during the wait before its iteration.
 */
#pragma once

#include "kernels/gpu/admit.cuh"
#include "kernels/gpu/lifetime.cuh"
#include "kernels/gpu/move.cuh"
#include "kernels/profile.h"

constexpr uint32_t MESSAGE_THREAD = 4 * GROUP_THREADS;
constexpr uint32_t LANDING_THREAD = 3 * GROUP_THREADS; /* waits for a direct task's own puts */

/* Signals of messages are in host memory, where a poll takes longer. */
constexpr uint32_t MESSAGE_POLLS = 256;

static_assert(MESSAGE_THREAD + SCHEDULE_MAX_MESSAGES <= GPU_THREADS, "each message has a thread");

/* Groups fetch different parts, so that the block waits for memory as seldom as it can. A barrier must
 * follow. */
PORTABLE void task_fetch(Block &block, uint32_t index, uint32_t channel)
{
    const struct launch_context &context = block.context;
    const char *program = launch_program(block.launch);
    const struct work &work = ((const struct work *)program)[index];
    Shared &shared = block.shared;
    uint32_t word = thread_index() - GROUP_THREADS;

    if (thread_index() == 0)
        task_place(&shared.task, &work, context.layout.ranks, context.rank, channel);
    if (word < sizeof(work) / 8)
        ((uint64_t *)&shared.task.work)[word] = ((const uint64_t *)&work)[word];
    for (word = GPU_THREADS - 1 - thread_index(); word < work.placed.bytes / 8; word += GPU_THREADS)
        shared.schedule[word] = ((const uint64_t *)(program + work.placed.offset))[word];

    predecessor_await();
    if (thread_index() == 0) {
        uint64_t failure = word_load(&context.counters->failure);
        shared.task.counters = context.channels[work_counters(&work, &context.layout, channel)];
        shared.task.scalar = work_scalar(work);
        shared.failure = shared.failure ? shared.failure : failure;
        block_enter(block);
    }
}

/* A block barrier must follow. */
PORTABLE void operands_resolve(Block &block, const struct progress &progress, uint32_t iteration)
{
    const struct task_view view = block_view(block);
    uint32_t index = GPU_THREADS - 1 - thread_index();

    if (index >= view.schedule->operand_count)
        return;
    const struct schedule_operand *entry = schedule_operands(view.schedule) + index;
    const struct operand operand = block.shared.operands[index] =
        operand_resolve(&view, &progress, entry, iteration, 0);

    /* During a wait, memory would be idle. */
    bool prefetches = iteration != progress.iteration && (progress.flags & POLL_STAGES) &&
                      entry->source.buffer == BUFFER_IN && entry->source.member == view.task->me;
    if (prefetches && operand.bytes >= VECTOR_BYTES && !(operand.flags & OPERAND_UNALIGNED))
        vectors_prefetch(operand.source, whole_vectors(operand.bytes));
}

/* Resolves as many rows as fit, from `first_row` on, after the schedule's own operands. Returns how many. */
PORTABLE uint32_t rows_resolve(Block &block, const struct progress &progress, const struct move *move,
                               uint32_t first_row)
{
    const struct task_view view = block_view(block);
    uint32_t rows = minifloat_min(move->rows - first_row, ROW_OPERANDS / move->count);

    block_sync();
    if (thread_index() < rows * move->count)
        block.shared.operands[SCHEDULE_MAX_OPERANDS + thread_index()] = operand_resolve(
            &view, &progress, schedule_operands(view.schedule) + move->first + thread_index() % move->count,
            progress.iteration, first_row + thread_index() / move->count);
    block_sync();
    return rows;
}

/* The rows of a copy go all at once. */
PORTABLE void move_make(Block &block, const struct progress &progress, const struct move *move)
{
    const struct task_view view = block_view(block);

#pragma unroll 1
    for (uint32_t row = 0, resolved = 0, end = 0; row < (block.port ? move->rows : 1);) {
        const struct reduction reduction = move_reduction(&view, move);
        uint32_t first = move->first, rows = 1;
        if (block.port && move->rows > 1) {
            if (row == end) {
                resolved = row;
                end = row + rows_resolve(block, progress, move, row);
            }
            first = SCHEDULE_MAX_OPERANDS + (row - resolved) * move->count;
            rows = reduction.sources ? 1 : end - row;
        }
        row += rows;
        operands_move(block, block.shared.operands + first, rows * move->count, reduction,
                      move_stages_each(&view, &progress, move));
    }
}

/* Makes the iteration's moves. Returns whether they wrote something for peers that is yet to be released. */
PORTABLE bool moves_make(Block &block, const struct progress &progress)
{
    const struct task_view view = block_view(block);
    bool staged = false;

#pragma unroll 1
    for (uint32_t index = 0; index < view.schedule->move_count; index++) {
        const struct move *move = schedule_moves(view.schedule) + index;
        if (!lag_is_active(&view, &progress, progress.iteration, move->lag))
            continue;
        /* Here the fence overlaps with the move, and does not wait for its stores. */
        if (staged && !move->stages) {
            block_sync();
            if (thread_signals(task_peers(view.task)))
                system_fence();
        }
        move_make(block, progress, move);
        staged = move->stages;
        profile_note(PHASE_MOVE + minifloat_min(move->lag, 2));
    }
    return staged;
}

/* Returns false if the queue has no room for the iteration's messages. */
PORTABLE bool messages_post(Block &block, const struct progress &progress)
{
    const struct task_view view = block_view(block);
    const struct message_range range = messages_active(&view, &progress);
    uint32_t index = thread_index() - MESSAGE_THREAD;

    if (!range.count)
        return true;
    if (block_vote(block, index == 0 && !port_reserve(view.port, range.count, &block.shared.ticket)))
        return false;
    if (index < range.count)
        message_post(&view, &progress, schedule_messages(view.schedule) + range.first + index,
                     block.shared.ticket + index);
    return true;
}

/* This thread's reply in the current iteration, or NULL. */
PORTABLE uint64_t *thread_reply(const struct task_view &view, const struct progress &progress)
{
    uint32_t index = thread_index() - MESSAGE_THREAD;

    if (!view.port || index >= view.schedule->message_count)
        return nullptr;
    const struct message *message = schedule_messages(view.schedule) + index;
    return message_is_active(&view, &progress, message) ? message_reply(&view, &progress, message) : nullptr;
}

/* For one thread, once the iteration's messages have been posted. */
PORTABLE uint32_t landing_poll(Block &block, const struct progress &progress, uint32_t polls)
{
    const struct task_view view = block_view(block);
    uint64_t until = messages_until(&view, block.shared.ticket, messages_active(&view, &progress));

    while (until && !port_has_completed(view.port, until))
        if (!--polls)
            return POLL_MISSING;
    return 0;
}

PORTABLE uint32_t reply_poll(const struct task_view &view, const uint64_t *reply, uint32_t polls)
{
    uint64_t word;

    do
        word = poll_load(reply);
    while (!word && --polls);
    if (word != message_signal(&view))
        return word ? POLL_MISMATCH : POLL_MISSING;
    poll_acquire();
    return 0;
}

/* Posts the iteration's messages, and waits for its signals and replies. Sets `flags` to the headers'. */
PORTABLE Outcome task_wait(Block &block, ResumeState &state, bool alone, uint32_t &flags)
{
    const struct task_view view = block_view(block);
    struct progress &progress = state.progress;
    uint64_t peers = progress_peers(&view, &progress);
    uint64_t *reply = thread_reply(view, progress);

    for (;;) {
        if (progress.phase == TASK_POSTING && (!view.port || messages_post(block, progress)))
            progress.phase = TASK_WAITING;
        uint32_t polls = !alone || progress.phase == TASK_POSTING ? 1
                         : view.port                              ? MESSAGE_POLLS
                                                                  : WAIT_POLLS;
        flags = team_poll(block, view.task->counters.operations, peers, polls);
        if (reply)
            flags |= reply_poll(view, reply, polls);
        if (view.port && thread_index() == LANDING_THREAD && view.task->work.direct)
            flags |= landing_poll(block, progress, polls);
        flags = block_vote(block, flags);
        if (progress.phase == TASK_WAITING && !(flags & POLL_UNSATISFIED))
            break;
        if (wait_has_failed(block, state, peers, flags, polls))
            return OUTCOME_FAILED;
        if (!alone)
            return OUTCOME_YIELDED;
    }
    if (reply)
        word_store(reply, 0);
    wait_end(block, state);
    return OUTCOME_DONE;
}

/* An iteration up to its wait. Returns whether it has one. `ends_launch` says that no other task follows. */
PORTABLE bool iteration_begin(Block &block, struct progress &progress, bool resolved, bool ends_launch)
{
    const struct task_view view = block_view(block);
    bool first = progress.iteration == 0;
    bool moves = !first || view.port || !(progress_own_flags(&progress, view.schedule) == POLL_IN_PLACE);

    if (moves && !resolved) {
        operands_resolve(block, progress, progress.iteration);
        block_sync();
    }
    profile_note(PHASE_RESOLVE);
    bool releasing = (moves && moves_make(block, progress)) || (first && !KERNEL_END_RELEASES);
    bool signals = !progress.ahead && progress_reach_barrier(&view, &progress);
    uint64_t signal = signal_word(view.task->counters.operations, progress_barrier(&view, &progress));

    if (ends_launch && progress_is_last(&view, &progress))
        successor_admit();
    if (signals && thread_index() == view.task->me * MAILBOX_WORDS + WORD_SIGNAL)
        block.shared.mailboxes[thread_index()] = signal;
    block_sync();
    profile_note(PHASE_FENCE);
    if (signals && !block.shared.failure)
        team_send(block, progress_peers(&view, &progress), WORD_SIGNAL, signal, releasing);
    if (first && view.schedule->pushes && !moves) {
        block_sync(); /* see pushes_await() */
        if (thread_serves_peer(view.task) && thread_word() == WORD_FAILURE)
            store_load_fence();
    }
    progress.phase = TASK_POSTING;
    return signals || (!progress_is_last(&view, &progress) && !progress.ahead && (first || view.port));
}

/* A task that resumes is at a wait. */
PORTABLE Outcome task_advance(Block &block, ResumeState &state, bool alone, bool ends_launch)
{
    const struct task_view view = block_view(block);
    struct progress &progress = state.progress;

    for (bool resolved = false;;) {
        bool waits = true, resumes = progress.phase != TASK_MOVING;
        uint32_t flags = 0;

        if (!resumes)
            waits = iteration_begin(block, progress, resolved, ends_launch);
        if (view.schedule->is_ll && block.shared.failure)
            return OUTCOME_FAILED;
        bool last = progress_is_last(&view, &progress);
        resolved = waits && !last && !resumes && progress.flags;
        if (resolved)
            operands_resolve(block, progress, progress.iteration + 1);
        Outcome outcome = waits ? task_wait(block, state, alone, flags) : OUTCOME_DONE;
        profile_note(PHASE_WAIT);
        if (outcome != OUTCOME_DONE || last)
            return outcome;
        if (view.task->work.may_differ && waits && !progress.flags) {
            block_sync();
            if (thread_index() == 0)
                transfer_shorten(&block.shared.task, block.shared.mailboxes);
            block_sync();
        }
        progress_advance(&view, &progress, flags);
    }
}

PORTABLE void bytes_wipe(char *buffer, uint32_t bytes)
{
    for (uint32_t at = thread_index() * VECTOR_BYTES; at < bytes; at += GPU_THREADS * VECTOR_BYTES)
        ll_store(buffer + at, 0, 0);
    system_fence();
}

/* Peers write this rank's group LL buffers again as soon as they have its header, so those are wiped first.
 */
PORTABLE Outcome task_start(Block &block, ResumeState &state, bool alone, uint64_t group)
{
    const struct task_view view = block_view(block);
    const struct task *task = view.task;
    Outcome outcome = task_admit(block, state, alone);

    if (outcome != OUTCOME_DONE)
        return outcome;
    if (ll_wipe_due(task->counters.operations) && task->family == FAMILY_COLLECTIVE && task->channel == 0) {
        bytes_wipe(view.arenas[task->rank] + task->layout.group_ll,
                   2 * task->size * task->layout.group_ll_bytes);
        block_sync();
    }
    if (!state.progress.ahead)
        header_send(block, state.progress, header_shareable(&view), group);
    header_expect(block, state.progress, 0, group);
    profile_note(PHASE_ENTRY);
    return OUTCOME_DONE;
}

PORTABLE void task_end(Block &block, struct progress &progress)
{
    const struct task_view view = block_view(block);
    const struct task *task = view.task;

    for (uint32_t member = 0; member < task->size && ll_wipe_due(task->counters.operations); member++)
        bytes_wipe(ll_buffer(&view, member, task->me), ll_wipe_bytes(task, member));
    if (progress.ahead)
        task_release_ahead(block, progress);
    if (thread_index() == 0)
        *task_counters(block) = progress_counters(&view, &progress);
    profile_print(task->work, task->counters.operations, progress.zero_copy);
}

/* A transfer that resumes at its last wait must know its length to see that. */
PORTABLE void task_resume(Block &block, const struct progress &progress)
{
    const struct task_view view = block_view(block);

    header_expect(block, progress, 0, 0);
    block_sync();
    if (view.task->work.may_differ && progress.flags) {
        team_poll(block, view.task->counters.operations, 0, 1);
        block_sync();
        if (thread_index() == 0)
            transfer_shorten(&block.shared.task, block.shared.mailboxes);
        block_sync();
    }
    if (thread_index() == 0)
        block.shared.mailboxes[view.task->me * MAILBOX_WORDS + WORD_SIGNAL] =
            signal_word(view.task->counters.operations, progress_barrier(&view, &progress));
    block_sync();
}

/* Runs the fetched task on from `state`. The next may be fetched after a barrier. */
PORTABLE Outcome task_run(Block &block, ResumeState &state, bool alone, bool ends_launch)
{
    Outcome outcome = block.shared.failure ? OUTCOME_FAILED : OUTCOME_DONE;

    if (outcome == OUTCOME_DONE && state.progress.phase <= TASK_ADMITTING)
        outcome = task_start(block, state, alone, 0);
    else if (outcome == OUTCOME_DONE)
        task_resume(block, state.progress);
    if (outcome == OUTCOME_DONE)
        outcome = task_advance(block, state, alone, ends_launch);
    if (outcome == OUTCOME_FAILED)
        task_give_up(block, state.progress);
    if (outcome == OUTCOME_DONE)
        task_end(block, state.progress);
    return outcome;
}
