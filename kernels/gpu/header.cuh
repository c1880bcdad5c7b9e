/*
 * Sends a task's header, a word from each thread that serves a mailbox. They draft it while the block waits
 * for its counters.
 */
#pragma once

#include "kernels/gpu/team.cuh"

struct HeaderDraft {
    uint64_t word;
    uint64_t address;         /* of the word's buffer, for the thread's peer */
    uint64_t *outbox, *inbox; /* the first of each ring */
    uint32_t unmapped;        /* the buffer's BUFFER_BIT if the peer has not mapped it */
};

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

/* For the threads that serve mailboxes. The word of the device's region table that their word of the header
 * needs, or NULL. */
PORTABLE uint64_t *header_peer_word(const Block &block, uint32_t shareable)
{
    const struct task *task = &block.shared.task;
    uint32_t member = thread_member(), buffer = word_buffer(thread_word());

    if ((member == task->me) | !(shareable & BUFFER_BIT(buffer)))
        return nullptr;
    return block.context.peer_words +
           region_row(task->work.regions[buffer == BUFFER_OUT], block.context.layout.ranks) + 1 +
           task_rank_of(task, member);
}

/* Takes `peer_word`, read from `copy` after predecessor_await(). The device's table has it only once a kernel
 * has seen it in the host's. */
PORTABLE void header_locate(const Block &block, uint64_t *copy, uint64_t peer_word, HeaderDraft &draft)
{
    const struct launch_context &context = block.context;
    struct region_id region = block.shared.task.work.regions[thread_word() == WORD_OUT];

    if (RARELY(!region_owns(region, peer_word))) {
        peer_word = word_load(context.regions + (copy - context.peer_words));
        if (region_owns(region, peer_word))
            word_store(copy, peer_word);
        else
            draft.unmapped = BUFFER_BIT(word_buffer(thread_word()));
    }
    draft.address += (uint64_t)REGION_PEER_OFFSET(peer_word);
}

/* Follows predecessor_await(). */
PORTABLE HeaderDraft header_begin(const Block &block, uint32_t shareable)
{
    const struct task_view view = block_view(block);
    const struct work &work = view.task->work;
    uint32_t member = thread_member();

    if (member >= view.task->size)
        return {};
    HeaderDraft draft = {header_draft(&work, thread_word(), work_scalar(work)),
                         header_address(&work, thread_word(), 0), mailbox_for(&view, member, 0),
                         mailbox_at(&view, member, 0), 0};
    if (!block.ll_only && RARELY(block.launch.round) && thread_word() == WORD_GROUP)
        draft.word = GROUP_OF_ROUNDS;
    if (uint64_t *copy = header_peer_word(block, shareable))
        header_locate(block, copy, word_load(copy), draft);
    return draft;
}

/*
 * For the threads that serve mailboxes. Returns this thread's word of the header, with the signal for
 * `barrier`. That is also what the next wait expects of the peers, so it is kept as this rank's mailbox.
 */
PORTABLE uint64_t header_keep(Block &block, const struct progress &progress, const HeaderDraft &draft,
                              uint32_t barrier)
{
    const struct task_view view = block_view(block);
    uint32_t slot = ring_slot(block, view.task->counters.operations);
    uint64_t word = header_finish(&view, &progress, thread_word(), draft.word, draft.address) |
                    (thread_word() == WORD_SIGNAL ? barrier : 0);

    block.shared.outboxes[thread_member()] = draft.outbox + slot;
    block.shared.inboxes[thread_member()] = draft.inbox + slot;
    if (thread_member() == view.task->me)
        block.shared.mailboxes[thread_index()] = word;
    return word;
}

/*
 * For the threads that serve a peer. `opens` says that `barrier` lets it use this rank's buffers, although
 * the task has made no move. The signal is sent by the thread that then reads the peer's WORD_FAILURE: see
 * pushes_await().
 */
PORTABLE void header_send_to(Block &block, uint64_t *outbox, uint64_t operation, uint64_t word,
                             uint32_t barrier, bool opens)
{
    bool signals = thread_word() == WORD_FAILURE;

    if (signals && opens && !KERNEL_END_RELEASES)
        system_fence();
    if (thread_word() != WORD_SIGNAL)
        word_store(outbox + thread_word() - signals, signals ? signal_word(operation, barrier) : word);
    if (signals && opens && block_view(block).schedule->pushes)
        store_load_fence();

    /* A peer sleeps only if it has not seen that signal, so the ring must follow it. */
    const struct task *task = &block.shared.task;
    if (signals && !block.port && !block.ll_only && work_is_large(&task->work) &&
        task->channel == task->work.first_channel) {
        uint32_t peer = task_rank_of(task, thread_member());
        system_fence();
        doorbell_ring(block.context, peer, family_of_peer(task->family));
        word_store(&block.context.flags[peer].any_doorbell, 1);
    }
}

/* The same after header_keep(). */
PORTABLE void header_send(Block &block, uint64_t word, uint32_t barrier, bool opens)
{
    header_send_to(block, block.shared.outboxes[thread_member()], block.shared.task.counters.operations, word,
                   barrier, opens);
}
