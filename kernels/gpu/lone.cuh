/*
 * Runs a *lone* task: the only one of its block, within a node, whose schedule has a barrier among the whole
 * team after every iteration but the last. That is nearly every call that is too large for LL words.
 *
 * It makes the same moves and sends the same words as task.cuh, so each rank may run either. But it never
 * yields, and the host has placed its steps and drafted its header. It does all that it can before its
 * predecessor has ended, or during a wait.
 */
#pragma once

#include "kernels/gpu/task.cuh"

/* Polls for peers that are about to come, before the task takes the slow way in. */
constexpr uint32_t LONE_ADMISSION_POLLS = 32;

/* In place of poll flags, the first vote has this, and the BUFFER_BITs that some peer has not mapped. */
constexpr uint32_t VOTE_NOT_ADMITTED = 1;

/* What the threads that prepare an iteration say of it. */
constexpr uint32_t VOTE_IS_LAST = 1u << 8, VOTE_ENDS_SOON = 1u << 9;

/* Among the first iteration's votes: its operands are settled on the guess that all are zero-copy. */
constexpr uint32_t VOTE_SHARES = 1u << 10;

/* It takes no part in the last move, so it does the counting meanwhile. */
constexpr uint32_t LONE_COUNTING_THREAD = 0;

/* They follow the schedule. */
PORTABLE const struct placed_task &lone_placed(const Block &block)
{
    return *(const struct placed_task *)(block.shared.schedule + block_view(block).schedule->bytes / 8);
}

PORTABLE const struct placed_move *lone_moves(const Block &block)
{
    return (const struct placed_move *)(&lone_placed(block) + 1);
}

PORTABLE struct channel_counters *lone_counters(const Block &block)
{
    const struct task *task = &block.shared.task;
    return block.context.channels + lone_placed(block).counters + task->channel * task->layout.ranks;
}

/* This thread's. The host's operands are for whole blocks, and for the staging buffers of channel 0. */
PORTABLE struct placed_operand lone_operand(const Block &block, uint32_t flip)
{
    const struct task_view view = block_view(block);
    const struct task *task = view.task;
    struct placed_operand placed =
        ((const struct placed_operand *)(lone_moves(block) + view.schedule->move_count))[thread_operand()];

    placed.source += placed.source_is_own ? task->begin : task->channel * 2 * flip;
    placed.target += placed.target ? task->begin : 0;
    placed.staged += placed.staged ? task->channel * 2 * flip : 0;
    placed.offset += task->begin;
    placed.bytes = least(task->length, placed.bytes - least(task->begin, placed.bytes));
    return placed;
}

/*
 * Settles this thread's operand for a task that starts with `first`, and whose team's headers have `flags`.
 * Until the block `has_headers`, those are a guess and peers' addresses are left out. A task that runs ahead
 * has one chunk and reads nothing of its peers, so its first iteration takes all lags at once.
 */
PORTABLE void operand_settle(Block &block, struct progress first, uint32_t flags, bool has_headers)
{
    const struct task_view view = block_view(block);
    const struct task *task = view.task;
    uint32_t flip = arena_shape(&task->layout, task->family)->staging_bytes;
    struct placed_operand placed = lone_operand(block, flip);

    /* With as many barriers as its parity, the task is filling the first staging buffer. */
    progress_advance(&view, &first, flags);
    first.barriers = task->counters.parities >> PARITY_STAGING_SHIFT;
    uint32_t depth = progress_depth(&first, view.schedule);
    placed.bytes = placed.lag > depth ? 0 : placed.bytes;
    if (!has_headers)
        placed.source_word = placed.push_word = 0;

    const struct operand operand = block.shared.operands[thread_operand()] =
        operand_locate(&view, &first, schedule_operands(view.schedule) + thread_operand(), &placed, {});
    uint32_t all_flags = operand.flags | (placed.bytes % VECTOR_BYTES ? OPERAND_HAS_TAIL : 0);
    block.shared.settled[thread_operand()] = {
        operand.source,
        operand.target,
        operand.staged,
        operand.bytes ? placed.bytes : 0,
        !placed.source_is_own && operand.source == placed.source + flip ? flip : 0,
        operand.staged && operand.staged == placed.staged ? flip : 0,
        first.chunk,
        first.ahead ? 0u : placed.lag,
        all_flags,
        lag_votes(placed.lag, all_flags) | (all_flags & SHAPE_FLAGS) << VOTE_SHAPE_SHIFT |
            (progress_pushes(&first, view.schedule) ? VOTE_PUSHES : 0),
        first.ahead ? 0 : depth,
        placed.source_is_own && (first.flags & POLL_STAGES) && !(all_flags & OPERAND_UNALIGNED)};
}

/* Resolves this thread's operand for `iteration`, given the channel's `parities`. Returns its vote. */
PORTABLE uint32_t operand_step(Block &block, const SettledOperand &settled, uint32_t iteration,
                               uint32_t parities)
{
    struct operand &operand = block.shared.operands[thread_operand()];
    uint64_t length = block.shared.task.length, done = (uint64_t)(iteration - settled.lag) * settled.chunk;
    uint32_t second = ((parities >> PARITY_STAGING_SHIFT) + iteration) & 1;
    bool is_active = (iteration >= settled.lag) & (done < settled.bytes);
    bool is_last =
        (iteration >= settled.depth) & ((uint64_t)(iteration + 1 - settled.depth) * settled.chunk >= length);
    uint32_t bytes = is_active ? (uint32_t)least(settled.bytes - done, settled.chunk) : 0;
    const char *source =
        settled.source_flip ? settled.source - second * settled.source_flip : settled.source + done;

    operand.source = source;
    operand.target = settled.target + (settled.target ? done : 0);
    operand.staged =
        settled.staged + (settled.staged_flip || !settled.staged ? second * settled.staged_flip : done);
    operand.bytes = bytes;
    operand.flags = is_active ? (uint16_t)settled.flags : 0;

    /* During a wait memory would be idle. */
    if (iteration > 1 && settled.prefetches && bytes >= VECTOR_BYTES)
        vectors_prefetch(source, whole_vectors(bytes));
    bool ends_soon =
        (iteration || is_last) && least(length, is_last ? settled.chunk : ~0u) <= SHORT_TASK_BYTES;
    return (is_active ? settled.votes : 0) | (is_last ? VOTE_IS_LAST : 0) | (ends_soon ? VOTE_ENDS_SOON : 0);
}

/* This channel's ring in the arena of `rank`, given the offset of channel 0's. */
PORTABLE uint64_t *lone_mailbox(const Block &block, uint32_t rank, uint32_t offset)
{
    const struct task *task = &block.shared.task;
    return (uint64_t *)(block.shared.arenas[rank] +
                        (offset + task->channel * task->layout.ranks * task->layout.ring * MAILBOX_BYTES));
}

/* For the threads that serve mailboxes. */
PORTABLE HeaderDraft lone_draft(const Block &block, const struct placed_task &placed)
{
    const struct task *task = &block.shared.task;
    bool is_own = thread_member() == task->me;
    uint32_t rank = is_own ? task->rank : placed.first_rank + thread_member();
    uint32_t inbox = is_own ? placed.own_mailbox : placed.inbox + rank * task->layout.ring * MAILBOX_BYTES;

    return {placed.header[thread_word()], 0, lone_mailbox(block, rank, placed.outbox),
            lone_mailbox(block, task->rank, inbox), 0};
}

/*
 * For the threads that serve a peer. Returns whether the peer has yet to do what task_admit() would wait for:
 * to have come for the operation that ran ahead, or else as a reader of this one.
 */
PORTABLE bool lone_peer_is_late(Block &block, const struct placed_task &placed, const HeaderDraft &draft,
                                const struct channel_counters &counters)
{
    uint64_t operation = counters.operations - counters.backlog;
    uint32_t slot = ring_slot(block, operation);
    const uint64_t *kept = lone_mailbox(block, block.shared.task.rank, placed.own_mailbox) + thread_word();
    uint64_t expected = counters.backlog ? word_load(kept + slot) : header_tagged(operation, draft.word);
    uint64_t readers = thread_word() == WORD_COUNT ? block_view(block).schedule->readers : 0;

    return POLL_UNSATISFIED & mailbox_poll(block, draft.inbox + slot, counters.backlog ? ~0ull : readers,
                                           expected, LONE_ADMISSION_POLLS);
}

/* For the threads that serve mailboxes. Does what header_keep() and header_send() do, to the host's draft. */
PORTABLE void lone_header_send(Block &block, const struct placed_task &placed, const HeaderDraft &draft,
                               uint64_t operation)
{
    uint32_t slot = ring_slot(block, operation);
    uint64_t tag = thread_word() == WORD_SIGNAL ? signal_word(operation, 0) : header_tagged(operation, 0);
    uint64_t word = tag | (draft.word + draft.address);

    block.shared.outboxes[thread_member()] = draft.outbox + slot;
    block.shared.inboxes[thread_member()] = draft.inbox + slot;
    if (thread_member() == block.shared.task.me)
        block.shared.mailboxes[thread_index()] = word;
    else if (!placed.first.ahead)
        header_send_to(block, draft.outbox + slot, operation, word, !placed.stages, !placed.stages);
}

/* For a task that cannot start as the host assumed, whose first vote was `votes`. Returns as lone_start(). */
PORTABLE uint32_t lone_start_slowly(Block &block, uint32_t votes)
{
    const struct task_view view = block_view(block);
    uint32_t shareable = header_shareable(&view) & ~votes;
    const HeaderDraft draft = header_begin(block, shareable);
    struct progress first = {};

    if (thread_index() == ENTRY_THREAD)
        block_enter(block);
    block_sync();
    if (block.shared.failure ||
        task_admit(block, first, block.shared.queues[0].misses, draft, true) != OUTCOME_DONE)
        return 0;
    group_buffers_wipe(block);
    first.zero_copy = first.ahead ? 0 : (uint8_t)shareable;
    progress_start(&first, view.task);
    bool stages = view.schedule->staged & ~first.zero_copy;

    if (thread_index() == 0)
        block.shared.iteration.moving = block.shared.iteration.waiting = first;
    if (thread_member() < view.task->size) {
        uint64_t word = header_keep(block, first, draft, 0);
        if ((thread_member() != view.task->me) & !first.ahead)
            header_send(block, word, !stages, !stages);
    }
    votes = POLL_COMPLETE | (stages ? VOTE_MOVES : 0);
    if (thread_operand() < view.schedule->operand_count) {
        operand_settle(block, first, POLL_STAGES, false);
        votes |= operand_step(block, block.shared.settled[thread_operand()], 0, view.task->counters.parities);
    }
    return block_vote(block, votes);
}

/* For the threads that serve mailboxes. Sets their `draft` and the task's `operation`, and returns their
 * votes. */
PORTABLE uint32_t lone_mailbox_open(Block &block, const struct placed_task &placed,
                                    const struct channel_counters *kept, HeaderDraft &draft,
                                    uint64_t &operation)
{
    uint64_t *copy = header_peer_word(block, placed.first.zero_copy);

    draft = lone_draft(block, placed);
    predecessor_await();
    uint64_t peer_word = copy ? word_load(copy) : 0;
    const struct channel_counters counters = *kept;

    operation = counters.operations;
    if (copy)
        header_locate(block, copy, peer_word, draft);
    bool is_late = counters.backlog + placed.awaits_readers == 1 && thread_member() != block.shared.task.me &&
                   lone_peer_is_late(block, placed, draft, counters);
    return draft.unmapped | (is_late ? VOTE_NOT_ADMITTED : 0);
}

/* Sends the header, unless the task runs ahead. Returns the votes of its first iteration, or 0 if it has
 * failed. */
PORTABLE uint32_t lone_start(Block &block)
{
    const struct task_view view = block_view(block);
    const struct placed_task &placed = lone_placed(block);
    const struct channel_counters *kept = lone_counters(block);
    Shared &shared = block.shared;
    struct channel_counters counters = {};
    HeaderDraft draft = {};
    uint32_t votes = 0, move = thread_index() - 4 * GROUP_THREADS;
    /* POLL_COMPLETE only keeps the votes from being 0. */
    uint32_t known = POLL_COMPLETE | (placed.stages ? VOTE_MOVES : 0) | (placed.shares ? VOTE_SHARES : 0);

    if (thread_operand() < view.schedule->operand_count) {
        operand_settle(block, placed.first, placed.shares ? POLL_IN_PLACE : POLL_STAGES, false);
        const SettledOperand settled = shared.settled[thread_operand()];
        predecessor_await();
        if (known & VOTE_MOVES)
            votes = operand_step(block, settled, 0, kept->parities);
    } else if (thread_member() < view.task->size) {
        votes = lone_mailbox_open(block, placed, kept, draft, counters.operations);
    } else if (thread_index() == COUNTING_THREAD) {
        const uint64_t *first_failure = &block.context.counters->failure;
        uint32_t awaits_readers = placed.awaits_readers;
        shared.task.scalar = view.task->work.scalar;
        shared.iteration.moving = shared.iteration.waiting = placed.first;
        predecessor_await();
        counters = {kept->operations, kept->parities, kept->backlog, kept->skipped, kept->owed};
        uint64_t failure = shared.failure = word_load(first_failure);
        if ((failure != 0) | (counters.backlog + awaits_readers > 1) | ll_wipe_due(counters.operations))
            votes = VOTE_NOT_ADMITTED;
    } else {
        if (move < view.schedule->move_count)
            shared.moves[move] = lone_moves(block)[move];
        predecessor_await();
    }
    bool serves_mailbox = thread_member() < view.task->size;
    votes = block_vote(block, votes);

    bool is_unusual = RARELY(votes & VOTE_POLL_FLAGS);
    /* Otherwise lone_peer_is_late() has checked the backlog. Copying the whole struct takes scratch on
     * gfx950. */
    if (thread_index() == COUNTING_THREAD)
        shared.task.counters = {counters.operations, counters.parities, is_unusual ? counters.backlog : 0,
                                counters.skipped, counters.owed};
    if (is_unusual)
        return lone_start_slowly(block, votes);
    if (serves_mailbox)
        lone_header_send(block, placed, draft, counters.operations);
    return votes | known;
}

/* Waits for the team's signal of `barrier`. Returns the headers' flags and all threads' `own` votes, or 0
 * after a failure. */
PORTABLE uint32_t lone_wait(Block &block, uint32_t barrier, uint32_t own)
{
    const struct task *task = &block.shared.task;

    for (bool is_long = false;; is_long = true) {
        uint32_t flags = 0;
        if (thread_member() < task->size) {
            uint64_t expected = thread_word() == WORD_SIGNAL ? signal_word(task->counters.operations, barrier)
                                                             : thread_expects(block);
            if (thread_member() != task->me)
                flags =
                    mailbox_poll(block, block.shared.inboxes[thread_member()], ~0ull, expected, WAIT_POLLS);
            else if (thread_word() == WORD_SIGNAL)
                block.shared.mailboxes[thread_index()] = expected;
            else if (thread_word() == WORD_CALL)
                flags = (uint8_t)(expected >> CALL_FLAGS_SHIFT) | POLL_COMPLETE;
        }
        uint32_t votes = block_vote(block, own | flags);
        if (!RARELY(votes & POLL_UNSATISFIED)) {
            if (RARELY(is_long))
                wait_end(block, block.shared.queues[0].misses);
            return votes;
        }
        if (wait_has_failed(block, {}, task_peers(task), votes, WAIT_POLLS, block.shared.queues[0].misses))
            return 0;
    }
}

/* Gives this thread's operand the addresses in a zero-copy peer's header. Returns its vote. */
PORTABLE uint32_t operand_await_addresses(Block &block, SettledOperand &settled)
{
    const struct placed_operand placed = lone_operand(block, 0);
    const uint64_t *inbox = block.shared.inboxes[placed.source_word / MAILBOX_WORDS];
    bool pushes = placed.push_word && (settled.votes & VOTE_PUSHES);

    if (!placed.source_word || !settled.bytes)
        return 0;
    uint64_t source = address_await(block, inbox + placed.source_word % MAILBOX_WORDS, WAIT_POLLS);
    uint64_t pushed = pushes ? address_await(block, inbox + WORD_OUT, 1) : 0;

    settled.source = (const char *)(source + placed.offset);
    settled.source_flip = 0;
    settled.staged = pushes ? (char *)(pushed + placed.offset) : settled.staged;
    block.shared.settled[thread_operand()] = settled;
    return !source || (pushes && !pushed) || (source | pushed | placed.offset) % VECTOR_BYTES
               ? VOTE_GUESS_FAILED
               : 0;
}

/* What the threads beyond the first two groups do during the wait of an iteration that has these `votes`.
 * Returns their own. */
PORTABLE uint32_t lone_wait_use(Block &block, uint32_t iteration, uint32_t votes)
{
    const struct task_view view = block_view(block);

    if (thread_operand() < view.schedule->operand_count) {
        SettledOperand settled = block.shared.settled[thread_operand()];
        uint32_t own = iteration == 0 && task_needs_amending(&view) ? VOTE_GUESS_FAILED : 0;
        if (votes & VOTE_SHARES)
            own |= operand_await_addresses(block, settled);
        return own | operand_step(block, settled, iteration + 1, view.task->counters.parities);
    }
    if (iteration == 0 && thread_index() == ENTRY_THREAD)
        block_enter(block);
    else if (iteration == 0 && view.task->channel == 0)
        zero_copy_count(block.context, view.task->work, block.shared.iteration.moving.zero_copy);
    return 0;
}

/*
 * Follows the moves of an iteration that has these `votes`: signals, waits, and meanwhile prepares the next.
 * Returns that one's votes with the flags of the team's headers, or 0 after a failure.
 */
PORTABLE uint32_t lone_meet(Block &block, uint32_t iteration, uint32_t votes, bool releasing)
{
    const struct task_view view = block_view(block);
    uint32_t barrier = votes & VOTE_IS_LAST ? BARRIER_DONE : iteration + 1, own = 0;
    uint32_t guess = votes & VOTE_SHARES ? POLL_IN_PLACE : POLL_STAGES;
    bool signals = (iteration || (votes & VOTE_MOVES)) && thread_index() < view.task->size &&
                   thread_index() != view.task->me;

    block_sync();
    profile_note(PHASE_FENCE);
    if (signals)
        signal_send(block, WORD_SIGNAL, signal_word(view.task->counters.operations, barrier),
                    releasing || (!KERNEL_END_RELEASES && iteration == 0));
    else if (thread_index() >= 2 * GROUP_THREADS && !(votes & VOTE_IS_LAST))
        own = lone_wait_use(block, iteration, votes);
    votes = lone_wait(block, barrier, own);
    if (!RARELY(iteration == 0 && votes && (votes & (GUESSED_FLAGS | VOTE_GUESS_FAILED)) != guess))
        return votes;

    own = votes & VOTE_POLL_FLAGS;
    if (thread_operand() < view.schedule->operand_count) {
        operand_settle(block, block.shared.iteration.moving, own, true);
        own |= operand_step(block, block.shared.settled[thread_operand()], 1, view.task->counters.parities);
    }
    return block_vote(block, own);
}

/* For one thread. */
PORTABLE void lone_count(const Block &block, uint32_t iteration, uint32_t flags, bool is_checked)
{
    const struct task_view view = block_view(block);
    struct progress progress = {};

    progress.iteration = progress.barriers = iteration;
    progress.flags = (uint8_t)flags;
    progress.ahead = iteration == 0;
    struct channel_counters counters = progress_counters(&view, &progress);
    counters.backlog -= is_checked;
    *lone_counters(block) = counters;
}

/* After its moves. */
PORTABLE void lone_end_ahead(Block &block)
{
    block_sync();
    if (thread_index() == ENTRY_THREAD)
        block_enter(block);
    bool is_checked = task_release_ahead(block, block.shared.iteration.moving);
    if (thread_index() == LONE_COUNTING_THREAD)
        lone_count(block, 0, 0, is_checked);
}

/* Runs a task's iterations, from the `votes` of the first. Returns false after a failure. */
PORTABLE bool lone_iterate(Block &block, uint32_t votes)
{
    for (uint32_t iteration = 0;; iteration++) {
        bool is_last = votes & VOTE_IS_LAST, is_ahead = is_last && iteration == 0;
        if (votes & VOTE_ENDS_SOON)
            successor_admit_unless_parking(0, votes);
        if (is_last && iteration && thread_index() == LONE_COUNTING_THREAD)
            lone_count(block, iteration, votes & VOTE_POLL_FLAGS, false);
        bool releasing = (iteration || (votes & VOTE_MOVES)) && moves_make(block, votes, !is_ahead);
        if (is_last)
            successor_admit_unless_parking(0, votes);
        if (is_ahead)
            lone_end_ahead(block);
        if (is_last && !(votes & POLL_IN_PLACE))
            return true;
        votes = lone_meet(block, iteration, votes, releasing);
        profile_note(PHASE_WAIT);
        if (RARELY(!votes) && thread_index() == 0)
            block.shared.iteration.waiting.barriers = iteration + 1;
        if (!votes || is_last)
            return votes;
    }
}

/* Ends the block, or returns after a failure. */
PORTABLE void lone_run(Block &block)
{
    const struct work *works = (const struct work *)block.launch.program;
    uint32_t index = 0, channel = block_index();

    __builtin_assume(block.launch.has_one_task_each);
    while (channel >= works[index].channels)
        channel -= works[index++].channels;
    if (thread_index() == ENTRY_THREAD)
        block.shared.queues[0].misses = block.shared.task.counters.parities = 0;
    task_fetch(block, index, channel);

    uint32_t votes = lone_start(block);
    profile_note(PHASE_ENTRY);
    if (RARELY(!votes || !lone_iterate(block, votes)))
        return;
    ll_buffers_wipe(block);
    profile_print(block.shared.task.work, block.shared.task.counters.operations,
                  block.shared.iteration.moving.zero_copy);
    block_leave(block, LONE_COUNTING_THREAD);
}
