/* Starts a task: checks its channel's backlog, and settles whether it runs ahead. See kernels/run_ahead.h. */
#pragma once

#include "kernels/gpu/team.cuh"
#include "kernels/run_ahead.h"

/* Polls between a sender's looks at the clock. */
constexpr uint32_t SENDER_POLLS = 4;

PORTABLE struct channel_counters *task_counters(const Block &block)
{
    const struct task &task = block.shared.task;
    return block.context.channels + work_counters(&task.work, &task.layout, task.channel);
}

/* Polls for the headers that admission looks at. */
PORTABLE uint32_t admission_poll(Block &block, const struct progress &progress, uint32_t polls)
{
    const struct task_view view = block_view(block);
    uint64_t operation = admission_operation(view.task), peers = admission_peers(&view);

    if (!view.task->counters.backlog)
        header_expect(block, progress, 0, 0);
    else if (thread_member() == view.task->me)
        block.shared.mailboxes[thread_index()] =
            word_load(mailbox_at(&view, view.task->me, operation) + thread_word());
    block_sync();
    return block_vote(block, team_poll(block, operation, peers, polls));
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
        gone = !task_readers_are_present(&view, word_load(&status->departed) | word_load(&status->failed));
    if (block_vote(block, gone))
        return 0;
    return block_vote(block, thread_index() == 0 ? send_buffer_take(&view, part) : 0);
}

/* Unless the block is `alone` with this queue, it yields rather than spin. */
PORTABLE Outcome task_admit(Block &block, ResumeState &state, bool alone)
{
    const struct task_view view = block_view(block);
    struct progress &progress = state.progress;
    bool may_run_ahead = view.task->work.wait_us;
    uint32_t polls = !alone ? 1 : may_run_ahead ? SENDER_POLLS : WAIT_POLLS;

    for (;;) {
        uint32_t backlog = view.task->counters.backlog;
        progress.ahead = task_fits_staging(&view);
        if (progress.ahead || (!backlog && !may_run_ahead))
            break;

        uint32_t flags = admission_poll(block, progress, polls);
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
        if (wait_has_failed(block, state, admission_peers(&view), flags, polls))
            return OUTCOME_FAILED;
        if (!alone)
            return OUTCOME_YIELDED;
    }
    wait_end(block, state);
    progress_start(&progress, view.task);
    return OUTCOME_DONE;
}

/* After its moves and a block barrier, a task that runs ahead sends its header, and keeps a copy. */
PORTABLE void task_release_ahead(Block &block, struct progress &progress)
{
    const struct task_view view = block_view(block);
    uint64_t operation = view.task->counters.operations;

    if (thread_serves_peer(view.task) && (progress.buffered || !view.schedule->is_ll))
        system_fence();
    header_send(block, progress, 0, 0);
    if (thread_member() == view.task->me && thread_word() < HEADER_WORDS)
        word_store(mailbox_at(&view, view.task->me, operation) + thread_word(),
                   thread_word() == WORD_SIGNAL ? backlog_signal(view.schedule, operation, progress.buffered)
                                                : task_header_word(&view, &progress, thread_word(), 0));
}
