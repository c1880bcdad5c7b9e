/* Starts a task: checks its channel's backlog, and settles whether it runs ahead. See kernels/run_ahead.h. */
#pragma once

#include "kernels/gpu/header.cuh"
#include "kernels/run_ahead.h"

/* Polls between a sender's looks at the clock. */
constexpr uint32_t SENDER_POLLS = 4;

PORTABLE struct channel_counters *task_counters(const Block &block)
{
    const struct task &task = block.shared.task;
    return block.context.channels + work_counters(&task.work, &task.layout, task.channel);
}

/* Polls for the headers that admission looks at. */
PORTABLE uint32_t admission_poll(Block &block, const HeaderDraft &draft, uint32_t polls)
{
    const struct task_view view = block_view(block);
    const struct task *task = view.task;
    uint64_t operation = admission_operation(task);
    uint32_t flags = 0;

    if (thread_member() < task->size) {
        uint64_t expected = task->counters.backlog
                                ? word_load(mailbox_at(&view, task->me, operation) + thread_word())
                                : header_keep(block, {}, draft, 0);
        if (thread_member() == task->me)
            block.shared.mailboxes[thread_index()] = expected;
        else
            flags = mailbox_poll(block, draft.inbox + ring_slot(block, operation), admission_peers(&view),
                                 expected, polls);
    }
    return block_vote(block, flags);
}

/* Only the first thread's `since` counts. In units of 16 ticks, 32 bits hold a minute. */
PORTABLE bool readers_are_late(Block &block, struct progress &progress)
{
    uint32_t now = (uint32_t)(wall_clock() / 16);
    uint32_t wait = (uint32_t)((uint64_t)block.shared.task.work.wait_us * block.context.ticks_per_us / 16);

    if (progress.phase == TASK_NEW)
        progress.since = now;
    progress.phase = TASK_ADMITTING;
    return block_vote(block, thread_index() == 0 && now - progress.since >= wait);
}

/* Returns the offset of room in the send buffer, or 0. */
PORTABLE uint32_t send_buffer_try(Block &block)
{
    const struct task_view view = block_view(block);
    const struct status_page *status = block.context.status;
    struct send_buffer_part *part = block.context.send_buffer + send_buffer_part_of(view.task);
    bool gone = false;

    if (thread_index() < SEND_BUFFER_PAGES)
        send_buffer_reclaim(&view, part, thread_index());
    else if (thread_index() == SEND_BUFFER_PAGES)
        gone = !work_readers_are_present(&view.task->work, view.schedule,
                                         word_load(&status->departed) | word_load(&status->failed));
    if (block_vote(block, gone))
        return 0;
    return block_vote(block, thread_index() == 0 ? send_buffer_take(&view, part) : 0);
}

/* Unless the block is `alone` with this queue, it yields rather than spin. */
PORTABLE Outcome task_admit(Block &block, struct progress &progress, uint32_t &misses,
                            const HeaderDraft &draft, bool alone)
{
    const struct task_view view = block_view(block);
    bool may_run_ahead = view.task->work.wait_us && !view.port; /* also through the send buffer */
    uint32_t polls = !alone ? 1 : may_run_ahead ? SENDER_POLLS : WAIT_POLLS;

    for (;;) {
        uint32_t backlog = view.task->counters.backlog;
        progress.ahead = !backlog && task_fits_staging(&view);
        if (progress.ahead || (!backlog && !may_run_ahead))
            break;

        uint32_t flags = admission_poll(block, draft, polls);
        if (!backlog && !(flags & POLL_MISSING))
            break;
        if (!(flags & POLL_UNSATISFIED)) {
            if (thread_index() == 0)
                task_counters(block)->backlog = block.shared.task.counters.backlog = backlog - 1;
            progress.phase = TASK_NEW;
            block_sync();
            continue;
        }
        if (may_run_ahead && !(flags & (POLL_MISMATCH | POLL_GAVE_UP)) && readers_are_late(block, progress)) {
            progress.buffered = send_buffer_try(block);
            progress.ahead = progress.buffered != 0;
            if (progress.ahead || !backlog)
                break;
        }
        if (wait_has_failed(block, progress, admission_peers(&view), flags, polls, misses))
            return OUTCOME_FAILED;
        if (!alone || block_may_yield(block))
            return OUTCOME_YIELDED;
    }
    wait_end(block, misses);
    return OUTCOME_DONE;
}

/*
 * After its moves and a block barrier, a task that runs ahead sends its header, and keeps a copy. Returns
 * whether its peers' headers were there already, in which case it leaves nothing to check.
 */
PORTABLE bool task_release_ahead(Block &block, const struct progress &progress)
{
    const struct task_view view = block_view(block);
    uint64_t operation = view.task->counters.operations;
    uint32_t flags = 0;

    if (thread_member() < view.task->size) {
        uint64_t word = thread_expects(block);
        uint64_t kept =
            thread_word() == WORD_SIGNAL ? backlog_signal(view.schedule, operation, progress.buffered) : word;
        uint64_t *inbox = block.shared.inboxes[thread_member()] + thread_word();
        if (thread_member() != view.task->me) {
            uint64_t theirs = word_load(inbox);
            if (progress.buffered || !view.schedule->is_ll)
                system_fence();
            header_send(block, word, BARRIER_DONE, false);
            flags = header_check(thread_word(), kept, theirs, view.task->work.may_differ);
        } else if (thread_word() < HEADER_WORDS) {
            word_store(inbox, kept);
        }
    }
    return !block_vote(block, flags & POLL_UNSATISFIED) && !view.task->counters.backlog;
}
