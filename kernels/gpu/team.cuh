/* How a block meets its team: headers, signals, polls and failures. A thread serves one word of a mailbox. */
#pragma once

#include "kernels/gpu/block.cuh"
#include "kernels/net/message.h"

/* Polls between looks at the status page, which is in host memory. */
constexpr uint32_t WAIT_POLLS = 1024;

PORTABLE uint32_t thread_member()
{
    return thread_index() / MAILBOX_WORDS;
}

PORTABLE uint32_t thread_word()
{
    return thread_index() % MAILBOX_WORDS;
}

PORTABLE bool thread_serves_peer(const struct task *task)
{
    uint32_t member = thread_member();
    return (member < task->size) & (member != task->me);
}

/* How many words the mailbox of `operation` is from the first of its ring. */
PORTABLE uint32_t ring_slot(const Block &block, uint64_t operation)
{
    return ((uint32_t)operation & (block.context.layout.ring - 1)) * MAILBOX_WORDS;
}

PORTABLE uint64_t work_scalar(const struct work &work)
{
    if (!RARELY(work.scalar_is_address))
        return work.scalar;

    uint64_t bits = 0;
    predecessor_await();
#pragma unroll 1
    for (uint32_t i = 0; i < element_bytes((enum element_type)work.signature.type); i++)
        bits |= (uint64_t)global<uint8_t>((const void *)work.scalar)[i] << 8 * i;
    return bits;
}

/* The first threads signal a peer each. They are neighbours, so that the hardware fences once for all. */
PORTABLE bool thread_signals(uint64_t peers)
{
    uint32_t member = thread_index();
    return (member < MAX_LOCAL_RANKS) & (peers >> member % MAX_LOCAL_RANKS & 1);
}

/* For those threads, after a block barrier. `releasing` also makes what the block wrote visible to the peer.
 */
PORTABLE void signal_send(Block &block, enum mailbox_word index, uint64_t word, bool releasing)
{
    uint64_t *outbox = block.shared.outboxes[thread_index()];

    if (releasing)
        word_release(outbox + index, word);
    else
        word_store(outbox + index, word);
}

/* What a wait expects in this thread's word of a mailbox. A barrier must have followed header_keep(). */
PORTABLE uint64_t thread_expects(const Block &block)
{
    return block.shared.mailboxes[block.shared.task.me * MAILBOX_WORDS + thread_word()];
}

/*
 * For the threads that serve a peer. Reads this thread's word of `mailbox` up to `polls` times, and returns
 * its flags. Words of other members than `peers` are only copied.
 */
PORTABLE uint32_t mailbox_poll(Block &block, const uint64_t *mailbox, uint64_t peers, uint64_t expected,
                               uint32_t polls)
{
    uint32_t index = thread_word();
    bool awaited = peers >> thread_member() & 1, sizes_may_differ = block.shared.task.work.may_differ;
    uint64_t word;

    do
        word = poll_load(mailbox + index);
    while (header_is_missing(index, expected, word) && awaited && --polls);

    uint32_t flags = awaited ? header_check(index, expected, word, sizes_may_differ) : 0;
    if ((index == WORD_SIGNAL && !flags && (uint32_t)expected) || (flags & POLL_BUFFERED))
        poll_acquire();
    block.shared.mailboxes[thread_index()] = word;
    return flags;
}

/* Wakes `peer` if it has parked a queue of `family`, as it sees that, for this rank. */
PORTABLE void doorbell_ring(const struct launch_context &context, uint32_t peer, uint32_t family)
{
    word_store(&context.flags[peer].doorbells[family][context.rank], 1);
}

/* For ranks that take turns. Only news wakes a peer that waits for any doorbell, or two would wake each
 * other. */
PORTABLE void doorbells_ring_all(const struct launch_context &context, bool has_news)
{
#pragma unroll 1
    for (uint32_t peer = 0; peer < context.layout.ranks; peer++) {
        for (uint32_t family = 0; family < FAMILY_SENT && peer != context.rank; family++)
            doorbell_ring(context, peer, family);
        if (has_news && peer != context.rank)
            word_store(&context.flags[peer].any_doorbell, 1);
    }
}

/* The first block of a communicator to fail sets the error word, unless the host has. For one thread. */
PORTABLE void failure_record(const Block &block, uint64_t failure, const uint32_t *culprit)
{
    const struct task_view view = block_view(block);
    struct status_page *status = block.context.status;

    if (device_swap_if(&block.context.counters->failure, 0, failure) || word_load(&status->error))
        return;
    if (culprit)
        failure_describe_mismatch(&view, *culprit, status);
    system_fence();
    word_store(&status->error, failure);
}

/* For the first thread. Finds out whether a wait can still end well, and shows an operator what it is for. */
PORTABLE void wait_inspect(Block &block, const struct progress &progress, uint64_t peers)
{
    const struct task_view view = block_view(block);
    Shared &shared = block.shared;
    struct status_page *status = block.context.status;
    uint32_t culprit = 0;

    if (!view.port) {
        shared.failure = failure_find(&view, peers, status, shared.departed, &culprit);
        if (shared.failure)
            failure_record(block, shared.failure, &culprit);
        else
            shared.failure = word_load(&status->error);
        culprit = task_rank_of(view.task, culprit);
    } else if (messages_are_lost(&view, &progress, shared.departed, &shared.notice, &culprit)) {
        notice_record(&shared.notice, view.port);
        shared.failure = shared.notice.failure;
    }
    wait_status_show_task(&shared.wait, status, view.task, culprit, wall_clock());
    if (!block.port && block.context.takes_turns)
        doorbells_ring_all(block.context, true);
    shared.departed = word_load(&status->departed);
    system_fence();
}

/*
 * Follows `polls` polls that were not satisfied, with their flags. Returns whether the task has failed. A
 * round of few polls counts for more, since the block may do much else between two.
 */
PORTABLE bool wait_has_failed(Block &block, const struct progress &progress, uint64_t peers, uint32_t flags,
                              uint32_t polls, uint32_t &misses)
{
    if (thread_index() == 0 && ((misses += 4 * polls) >= WAIT_POLLS || (flags & POLL_MISMATCH))) {
        misses = 0;
        wait_inspect(block, progress, peers);
    }
    return block_vote(block, thread_index() == 0 && block.shared.failure);
}

PORTABLE void wait_end(Block &block, uint32_t &misses)
{
    if (thread_index() == 0) {
        misses = 0;
        if (RARELY(block.shared.wait.shown)) {
            if (!block.ll_only && work_is_large(&block.shared.task.work))
                word_store(&block.context.status->late, wall_clock() - block.shared.wait.since);
            wait_status_end(&block.shared.wait, block.context.status);
        }
    }
}

/*
 * After this rank has told of its failure, waits until no peer can write its output any more. A peer sends
 * its first signal, fences, reads WORD_FAILURE, pushes, and signals again. With the fence here, either it
 * sees the failure or this sees its signal. The bound is for a peer whose kernel has been killed.
 */
PORTABLE void pushes_await(Block &block, uint32_t barriers)
{
    constexpr uint32_t MOST_NAPS = 100000;
    const struct task_view view = block_view(block);
    const volatile struct status_page *status = block.context.status;
    uint64_t operation = view.task->counters.operations;

    if (barriers && thread_signals(task_peers(view.task))) {
        const uint64_t *mailbox = mailbox_at(&view, thread_index(), operation);
        store_load_fence();
        for (uint32_t naps = 0; naps < MOST_NAPS; naps++, nap()) {
            int64_t theirs = (int64_t)(word_load(mailbox + WORD_SIGNAL) - signal_word(operation, 0));
            if (theirs > (int64_t)barriers || theirs <= 0 || word_load(mailbox + WORD_FAILURE) ||
                status->departures[thread_index()] == FAILURE_DIED)
                break;
        }
    }
    block_sync();
}

/* Tells the peers of the fetched task that the block has failed. */
PORTABLE void task_give_up(Block &block, const struct progress &progress)
{
    const struct task_view view = block_view(block);
    Shared &shared = block.shared;

    if (thread_member() < view.task->size)
        shared.outboxes[thread_member()] = mailbox_to(&view, thread_member());
    block_sync();
    if (!view.port) {
        if (thread_signals(task_peers(view.task)))
            signal_send(block, WORD_FAILURE, shared.failure, true);
    } else if (thread_index() == 0) {
        if (shared.notice.failure != shared.failure)
            notice_of_status(&shared.notice, view.port, shared.failure);
        messages_give_up(&view, &shared.notice);
    }
    if (view.schedule->pushes && progress.zero_copy)
        pushes_await(block, progress.barriers);
}
