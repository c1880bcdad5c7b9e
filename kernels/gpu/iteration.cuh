/* One iteration of a task, up to its wait: what is worked out before it, its moves and its signal. */
#pragma once

#include "kernels/gpu/move.cuh"
#include "kernels/gpu/team.cuh"
#include "kernels/profile.h"

/* The first has nothing else to do during a wait, and the second takes no part in the commonest moves. */
constexpr uint32_t EARLY_DESCRIBING_THREAD = 2 * GROUP_THREADS, DESCRIBING_THREAD = GROUP_THREADS - 1;

/* A task this short lets the next kernel start as soon as it knows that all its peers are running. */
constexpr uint32_t SHORT_TASK_BYTES = 128 << 10;

/*
 * The votes of a wait have its flags. Above them, the threads that have prepared the next iteration name the
 * flags that would make their guess wrong, and say whether it pushes. Then come the operands' flags: those of
 * size and alignment for all together, and the two destinations by lag.
 */
constexpr uint32_t VOTE_POLL_FLAGS = 0xff, VOTE_UNEXPECTED_SHIFT = 4, VOTE_GUESS_FAILED = 1u << 11;
constexpr uint32_t VOTE_PUSHES = 1u << 12, VOTE_SHAPE_SHIFT = 11;
constexpr uint32_t VOTES_OF_TARGETS = 0x55550000;
constexpr uint32_t GUESSED_FLAGS = POLL_IN_PLACE | POLL_STAGES | POLL_BUFFERED;
constexpr uint32_t SHAPE_FLAGS = OPERAND_UNALIGNED | OPERAND_HAS_TAIL;

static_assert(GUESSED_FLAGS << VOTE_UNEXPECTED_SHIFT == 0x700 && SHAPE_FLAGS << VOTE_SHAPE_SHIFT == 0x6000 &&
                  DESTINATION_FLAGS << VOTE_LAG_SHIFT == 0x30000,
              "the votes do not overlap");

/* The last threads serve an operand each. */
PORTABLE uint32_t thread_operand()
{
    return GPU_THREADS - 1 - thread_index();
}

/* The other kernels run the executor too seldom, or have no room. */
PORTABLE bool block_keeps_places(const Block &block)
{
    return !block.port && !block.ll_only;
}

/* Threads of the middle groups place a move each. */
PORTABLE void steps_place(Block &block)
{
    const struct task_view view = block_view(block);
    uint32_t index = thread_index() - 4 * GROUP_THREADS;

    if (block_keeps_places(block) && thread_operand() < view.schedule->operand_count) {
        const struct schedule_operand entry = schedule_operands(view.schedule)[thread_operand()];
        block.shared.placed[thread_operand()] = operand_place(&view, &entry, {});
    }
    if (index < view.schedule->move_count)
        block.shared.moves[index] = move_place(&view, schedule_moves(view.schedule) + index);
}

/* Returns this thread's vote. */
PORTABLE uint32_t operand_publish(Block &block, const struct progress &progress,
                                  const struct operand &operand, uint32_t lag)
{
    const struct task_view view = block_view(block);

    /* Across nodes, only the first row has been resolved. */
    bool may_have_work = block.port && lag_is_active(&view, &progress, progress.iteration, lag);
    block.shared.operands[thread_operand()] = operand;
    return lag_votes(lag, may_have_work ? DESTINATION_FLAGS : operand.flags) |
           (operand.flags & SHAPE_FLAGS) << VOTE_SHAPE_SHIFT |
           (progress_pushes(&progress, view.schedule) ? VOTE_PUSHES : 0);
}

/* Resolves this thread's operand for the iteration of `progress`. Returns its vote. */
PORTABLE uint32_t operand_prepare(Block &block, const struct progress &progress)
{
    const struct task_view view = block_view(block);
    const struct schedule_operand *entry = schedule_operands(view.schedule) + thread_operand();
    struct operand operand;
    uint32_t lag;

    if (block_keeps_places(block)) {
        struct placed_operand placed = block.shared.placed[thread_operand()];
        lag = placed.lag;
        if (lag > minifloat_min(progress.iteration, progress_depth(&progress, view.schedule)))
            placed.bytes = 0;
        if (progress.iteration == 0)
            placed.source_word = placed.push_word = 0;
        operand = operand_locate(&view, &progress, entry, &placed,
                                 position_of(&progress, progress.iteration, progress.iteration ? lag : 0, 0));
    } else {
        lag = entry->lag;
        operand = operand_resolve(&view, &progress, entry, progress.iteration, 0);
    }
    return operand_publish(block, progress, operand, lag);
}

/* During a wait memory would be idle, so threads of the first half prefetch an operand each of the next
 * iteration. */
PORTABLE void inputs_prefetch(const Block &block)
{
    const struct task_view view = block_view(block);
    const struct progress &progress = block.shared.iteration.waiting;
    uint32_t index = thread_operand() - SCHEDULE_MAX_OPERANDS;

    if (!block_keeps_places(block) || index >= view.schedule->operand_count ||
        !(progress.flags & POLL_STAGES))
        return;
    const struct placed_operand &placed = block.shared.placed[index];
    uint64_t done = position_of(&progress, progress.iteration + 1, placed.lag, 0).done;
    uint32_t bytes = whole_vectors(chunk_bytes(&progress, placed.bytes, done));
    if (placed.source_is_own & (placed.when != operand_excluded(&progress)) & (bytes != 0) &
        ((uintptr_t)placed.source % VECTOR_BYTES == 0))
        vectors_prefetch(placed.source + done, bytes);
}

/* Across nodes, a task that runs ahead still has a wait, in which it only posts its messages. */
PORTABLE uint64_t iteration_peers(const struct task_view &view, const struct progress &progress)
{
    return view.port && progress.ahead ? 0 : progress_peers(&view, &progress);
}

PORTABLE Iteration iteration_describe(const Block &block, const struct progress &progress)
{
    const struct task_view view = block_view(block);
    struct progress waiting = progress;
    bool is_last = progress_is_last(&view, &progress);
    bool signals = !progress.ahead && progress_reach_barrier(&view, &waiting);
    bool waits = signals || (!is_last && (view.port || (!progress.ahead && progress.iteration == 0)));
    bool learns = waits && !progress.flags;
    bool guesses = block_keeps_places(block) && !task_needs_amending(&view) && !view.task->work.may_differ;

    waiting.phase = TASK_POSTING;
    return {iteration_peers(view, progress), progress_barrier(&view, &waiting),
            (signals ? ITERATION_SIGNALS : 0u) | (waits ? ITERATION_WAITS : 0u) |
                (is_last ? ITERATION_IS_LAST : 0u) | (learns ? ITERATION_LEARNS : 0u) |
                (!is_last && (!learns || guesses) ? ITERATION_PREPARES : 0u),
            progress, waiting};
}

/* For one thread, before the moves of an iteration that is not the first. */
PORTABLE void iteration_set(Block &block, const Iteration &iteration)
{
    const struct task *task = &block.shared.task;

    block.shared.iteration = iteration;
    if (iteration.flags & ITERATION_SIGNALS)
        block.shared.mailboxes[task->me * MAILBOX_WORDS + WORD_SIGNAL] =
            signal_word(task->counters.operations, iteration.barrier);
}

/* The progress at the start of the iteration after the described one, whose wait gave `flags`. */
PORTABLE struct progress iteration_next(const Block &block, uint32_t flags)
{
    const struct task_view view = block_view(block);
    struct progress next = block.shared.iteration.waiting;

    progress_advance(&view, &next, flags);
    return next;
}

/* Reads an address from a peer's header. Returns 0 if there is none, or the header does not come soon. */
PORTABLE uint64_t address_await(const Block &block, const uint64_t *word, uint32_t polls)
{
    uint64_t tag = header_tagged(block.shared.task.counters.operations, 0), address;

    do
        address = word_load(word) ^ tag;
    while (address != HEADER_VALUE(address) && --polls);
    return polls ? address : 0;
}

/*
 * Resolves this thread's operand of the second iteration while the headers are on their way. It guesses that
 * peers do as this rank does: all stage, or all are zero-copy. Returns its vote.
 */
PORTABLE uint32_t operand_guess(Block &block, uint32_t polls)
{
    const struct task_view view = block_view(block);
    const Shared &shared = block.shared;
    const struct placed_operand placed = shared.placed[thread_operand()];
    struct progress next = {};

    next.zero_copy = shared.iteration.waiting.zero_copy;
    next.barriers = shared.iteration.waiting.barriers;
    next.chunk = view.task->work.chunk;
    bool in_place = view.schedule->staged ? next.zero_copy : view.task->work.regions[1].generation;
    progress_advance(&view, &next, in_place ? POLL_IN_PLACE : POLL_STAGES);

    uint64_t done = placed.lag ? 0 : next.chunk, source = 0, pushed = 0;
    struct operand operand = operand_advance(&view, &next, &placed, done, done);
    operand.bytes = placed.lag > 1 ? 0 : operand.bytes;
    bool reads = in_place & (operand.bytes != 0) & (placed.source_word != 0);
    bool pushes = reads & (placed.push_word != 0) & progress_pushes(&next, view.schedule);
    if (reads) {
        const uint64_t *inbox = shared.inboxes[placed.source_word / MAILBOX_WORDS];
        source = address_await(block, inbox + placed.source_word % MAILBOX_WORDS, polls);
        pushed = pushes ? address_await(block, inbox + WORD_OUT, 1) : 0;
    }
    operand_share(&operand, placed.offset + done, source, pushed);
    operand_finish(&operand, placed.is_copy);
    bool failed = (reads & !source) | (pushes & !pushed) | (view.task->size == 1);
    return operand_publish(block, next, operand, placed.lag) | (failed ? VOTE_GUESS_FAILED : 0) |
           (GUESSED_FLAGS & ~next.flags) << VOTE_UNEXPECTED_SHIFT;
}

PORTABLE bool guess_was_wrong(uint32_t votes)
{
    return votes & (VOTE_GUESS_FAILED | (votes >> VOTE_UNEXPECTED_SHIFT & GUESSED_FLAGS));
}

/* Resolves as many rows as fit, from `first_row` on, after the schedule's own operands. Returns how many. */
PORTABLE uint32_t rows_resolve(Block &block, const struct move *move, uint32_t first_row)
{
    const struct task_view view = block_view(block);
    const struct progress &progress = block.shared.iteration.moving;
    uint32_t rows = minifloat_min(move->rows - first_row, ROW_OPERANDS / move->count);

    block_sync();
    if (thread_index() < rows * move->count)
        block.shared.rows[thread_index()] = operand_resolve(
            &view, &progress, schedule_operands(view.schedule) + move->first + thread_index() % move->count,
            progress.iteration, first_row + thread_index() / move->count);
    block_sync();
    return rows;
}

/* The rows of a copy go all at once. */
PORTABLE void move_make(Block &block, uint32_t index, const struct placed_move &placed, uint32_t votes)
{
    const struct task_view view = block_view(block);
    const struct move *move = schedule_moves(view.schedule) + index;
    bool stages_each = votes & VOTE_PUSHES ? placed.stages_each_if_pushing : placed.stages_each;
    uint32_t own = votes & placed.votes;
    uint32_t flags = (votes >> VOTE_SHAPE_SHIFT & SHAPE_FLAGS) |
                     (own & VOTES_OF_TARGETS ? OPERAND_HAS_TARGET : 0) |
                     (own & ~VOTES_OF_TARGETS ? OPERAND_STAGES : 0);

#pragma unroll 1
    for (uint32_t row = 0, resolved = 0, end = 0; row < (block.port ? move->rows : 1);) {
        const struct operand *first = block.shared.operands + placed.first;
        uint32_t rows = 1;
        if (block.port && move->rows > 1) {
            if (row == end) {
                resolved = row;
                end = row + rows_resolve(block, move, row);
            }
            first = block.shared.rows + (row - resolved) * placed.count;
            rows = placed.routine == ROUTINE_COPY ? end - row : 1;
        }
        row += rows;
        if (block.port || RARELY(flags & OPERAND_UNALIGNED))
            flags = operands_flags(first, rows * placed.count);
        operands_move(block, first, rows * placed.count, flags, placed.routine, placed.scale, stages_each,
                      [&] { return move_reduction(&view, move); });
    }
}

/* Returns whether the moves wrote something for peers that is yet to be released. If a signal may follow,
 * it `releases` that as early as it can. */
PORTABLE bool moves_make(Block &block, uint32_t votes, bool releases)
{
    const struct task_view view = block_view(block);
    bool staged = false;

#pragma unroll 1
    for (uint32_t index = 0; index < view.schedule->move_count; index++) {
        const struct placed_move placed = block.shared.moves[index];
        if (!(votes & placed.votes))
            continue;
        /* Here the fence overlaps with the move, and does not wait for its stores. */
        if (staged & !placed.stages & releases) {
            block_sync();
            if (thread_index() < view.task->size)
                system_fence();
        }
        staged = placed.stages;
        move_make(block, index, placed, votes);
        profile_note(PHASE_MOVE + minifloat_min(schedule_moves(view.schedule)[index].lag, 2));
    }
    return staged;
}

/*
 * Makes the moves that `votes` name, and signals. Returns the IterationFlags. `ends_launch` says that no
 * other task follows.
 */
PORTABLE uint32_t iteration_run(Block &block, uint32_t votes, bool ends_launch)
{
    const Iteration &iteration = block.shared.iteration;

    profile_note(PHASE_RESOLVE);
    bool releasing = moves_make(block, votes, true);
    block_sync();
    profile_note(PHASE_FENCE);

    uint32_t flags = iteration.flags;
    if (((flags & ITERATION_SIGNALS) != 0) & thread_signals(iteration.peers) & !block.shared.failure)
        signal_send(block, WORD_SIGNAL,
                    block.shared.mailboxes[block.shared.task.me * MAILBOX_WORDS + WORD_SIGNAL],
                    releasing || (!KERNEL_END_RELEASES && iteration.moving.iteration == 0));
    if (ends_launch && (flags & ITERATION_IS_LAST))
        successor_admit_unless_parking(block.launch.round, iteration.moving.flags);
    return flags;
}
