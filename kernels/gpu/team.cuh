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
    return thread_member() < task->size && thread_member() != task->me;
}

/* The word that says where `rank` has mapped a region: from the device's copy if it is there. */
PORTABLE uint64_t peer_word_find(const struct launch_context &context, struct region_id region, uint32_t rank)
{
    uint32_t index = region_row(region, context.layout.ranks) + 1 + rank;
    uint64_t word = word_load(context.peer_words + index);

    if (!region_owns(region, word)) {
        word = word_load(context.regions + index);
        if (region_owns(region, word))
            word_store(context.peer_words + index, word);
    }
    return word;
}

/* Counts in device memory and copies to the host, as not every bus has atomics. */
PORTABLE void region_count_use(const struct launch_context &context, struct region_id region)
{
    uint32_t row = region_row(region, context.layout.ranks);
    uint64_t seen = word_load(context.peer_words + row), expected;

    do {
        expected = seen;
        seen = device_swap_if(context.peer_words + row, expected, region_used(region, expected));
    } while (seen != expected);
    word_store(context.regions + row, region_used(region, expected));
}

/* For a work's first channel, by threads of the middle groups, which have the least else to do. */
PORTABLE void zero_copy_count(const struct launch_context &context, const struct work &work,
                              uint32_t zero_copy)
{
    uint32_t buffer = thread_index() / GROUP_THREADS - 2;

    if (!zero_copy || buffer > BUFFER_OUT || thread_index() % GROUP_THREADS != 0)
        return;
    if (buffer == BUFFER_NONE)
        word_store(&context.status->zero_copy, device_add(&context.counters->zero_copy, 1) + 1);
    else if (zero_copy & BUFFER_BIT(buffer))
        region_count_use(context, work.regions[buffer - BUFFER_IN]);
}

PORTABLE uint64_t work_scalar(const struct work &work)
{
    if (!work.scalar_is_address)
        return work.scalar;

    uint64_t bits = 0;
#pragma unroll 1
    for (uint32_t i = 0; i < element_bytes((enum element_type)work.signature.type); i++)
        bits |= (uint64_t)global<uint8_t>((const void *)work.scalar)[i] << 8 * i;
    return bits;
}

/* Makes this rank's header what the next wait expects, with that barrier. A block barrier must follow. */
PORTABLE void header_expect(Block &block, const struct progress &progress, uint32_t barrier, uint64_t group)
{
    const struct task_view view = block_view(block);

    if (thread_member() != view.task->me)
        return;
    uint64_t word = task_header_word(&view, &progress, thread_word(), 0);
    block.shared.mailboxes[thread_index()] = thread_word() == WORD_SIGNAL
                                                 ? signal_word(view.task->counters.operations, barrier)
                                                 : word | (thread_word() == WORD_GROUP ? group : 0);
}

/* Settles which of the `shareable` buffers are zero-copy, and sends the header. */
PORTABLE void header_send(Block &block, struct progress &progress, uint32_t shareable, uint64_t group)
{
    const struct task_view view = block_view(block);
    const struct task *task = view.task;
    uint64_t peer_word = 0;

    if (shareable) {
        uint32_t buffer = word_buffer(thread_word()), unmapped = 0;
        if (thread_serves_peer(task) && (shareable & BUFFER_BIT(buffer))) {
            struct region_id region = task->work.regions[buffer - BUFFER_IN];
            peer_word = peer_word_find(block.context, region, task_rank_of(task, thread_member()));
            unmapped = region_owns(region, peer_word) ? 0 : BUFFER_BIT(buffer);
        }
        progress.zero_copy = (uint8_t)(shareable & ~block_vote(block, unmapped));
    }
    if (thread_serves_peer(task) && thread_word() < HEADER_WORDS)
        word_store(mailbox_to(&view, thread_member()) + thread_word(),
                   task_header_word(&view, &progress, thread_word(), peer_word) |
                       (thread_word() == WORD_GROUP ? group : 0));
    if (task->channel == task->work.first_channel)
        zero_copy_count(block.context, task->work, progress.zero_copy);
}

/* The first threads signal a peer each. They are neighbours, so that the hardware fences once for all. */
PORTABLE bool thread_signals(uint64_t peers)
{
    return thread_index() < MAX_LOCAL_RANKS && (peers >> thread_index() & 1);
}

/* Follows a block barrier. `releasing` also makes what the block wrote visible to those peers. */
PORTABLE void team_send(Block &block, uint64_t peers, enum mailbox_word index, uint64_t word, bool releasing)
{
    const struct task_view view = block_view(block);

    if (!thread_signals(peers))
        return;
    uint64_t *mailbox = mailbox_to(&view, thread_index());
    if (releasing)
        system_fence();
    word_store(mailbox + index, word);
}

/*
 * Reads this thread's word of the team's mailboxes for `operation`, up to `polls` times, and returns its
 * flags. Words of other members than `peers` are only copied.
 */
PORTABLE uint32_t team_poll(Block &block, uint64_t operation, uint64_t peers, uint32_t polls)
{
    const struct task_view view = block_view(block);
    uint32_t index = thread_word(), flags;

    if (!thread_serves_peer(view.task))
        return 0;
    const uint64_t *from = mailbox_at(&view, thread_member(), operation) + index;
    uint64_t own = view.mailboxes[view.task->me * MAILBOX_WORDS + index], word;
    bool awaited = peers >> thread_member() & 1, sizes_may_differ = view.task->work.may_differ;
    do {
        word = poll_load(from);
        flags = awaited ? header_check(index, own, word, sizes_may_differ) : 0;
    } while (flags == POLL_MISSING && --polls);
    if ((index == WORD_SIGNAL && !flags && (uint32_t)own) || (flags & POLL_BUFFERED))
        poll_acquire();
    block.shared.mailboxes[thread_index()] = word;
    return flags;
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
    shared.departed = word_load(&status->departed);
    system_fence();
}

/*
 * Follows `polls` polls that were not satisfied, with their flags. Returns whether the task has failed. A
 * round of few polls counts for more, since the block may do much else between two.
 */
PORTABLE bool wait_has_failed(Block &block, ResumeState &state, uint64_t peers, uint32_t flags,
                              uint32_t polls)
{
    state.misses += 4 * polls;
    if (state.misses < WAIT_POLLS && !(flags & POLL_MISMATCH))
        return false;
    state.misses = 0;
    if (thread_index() == 0)
        wait_inspect(block, state.progress, peers);
    return block_vote(block, thread_index() == 0 && block.shared.failure);
}

PORTABLE void wait_end(Block &block, ResumeState &state)
{
    state.misses = 0;
    if (thread_index() == 0)
        wait_status_end(&block.shared.wait, block.context.status);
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

    block_sync();
    if (!view.port) {
        team_send(block, task_peers(view.task), WORD_FAILURE, shared.failure, true);
    } else if (thread_index() == 0) {
        if (shared.notice.failure != shared.failure)
            notice_of_status(&shared.notice, view.port, shared.failure);
        messages_give_up(&view, &shared.notice);
    }
    if (view.schedule->pushes && progress.zero_copy)
        pushes_await(block, progress.barriers);
}
