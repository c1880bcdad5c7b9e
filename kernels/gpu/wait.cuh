/* The end of an iteration: posts its messages, and waits for its signals and replies. */
#pragma once

#include "kernels/gpu/admit.cuh"

/* The threads from here on serve a message each. */
constexpr uint32_t MESSAGE_THREAD = 4 * GROUP_THREADS;
constexpr uint32_t LANDING_THREAD = 3 * GROUP_THREADS; /* waits for a direct task's own puts */

/* Signals of messages are in host memory, where a poll takes longer. */
constexpr uint32_t MESSAGE_POLLS = 256;

/* A block that may park looks at the clock after this many. */
constexpr uint32_t PARKING_POLLS = 32;

static_assert(MESSAGE_THREAD + SCHEDULE_MAX_MESSAGES <= GPU_THREADS, "each message has a thread");

/* Returns false if the queue has no room for the iteration's messages, or a source has given up. */
PORTABLE bool messages_post(Block &block, const struct progress &progress)
{
    const struct task_view view = block_view(block);
    const struct message_range range = messages_active(&view, &progress);
    uint32_t index = thread_index() - MESSAGE_THREAD;

    if (!range.count)
        return true;
    if ((progress.flags & POLL_IN_PLACE) &&
        block_vote(block, thread_serves_peer(view.task) && thread_word() == WORD_FAILURE &&
                              word_load(block.shared.inboxes[thread_member()] + WORD_FAILURE)))
        return false;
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

    if (!view.port || index >= view.schedule->message_count || view.task->work.defers)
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

PORTABLE uint32_t reply_poll(const uint64_t *reply, uint64_t expected, uint32_t polls)
{
    uint64_t word;

    do
        word = poll_load(reply);
    while (!word && --polls);
    if (word != expected)
        return word ? POLL_MISMATCH : POLL_MISSING;
    poll_acquire();
    return 0;
}

/* Makes `votes` the flags of the headers and all threads' `votes`. If it yields, `saved` has the progress. */
PORTABLE Outcome iteration_wait(Block &block, ResumeState &saved, bool alone, uint32_t &votes)
{
    const struct task_view view = block_view(block);
    const Iteration &iteration = block.shared.iteration;
    const struct progress &progress = iteration.waiting;
    uint64_t *reply = thread_reply(view, progress);
    bool has_posted = !view.port || progress.phase == TASK_WAITING;

    for (uint32_t own = votes;;) {
        has_posted = has_posted || messages_post(block, progress);
        uint32_t polls = !alone || !has_posted    ? 1
                         : view.port              ? MESSAGE_POLLS
                         : block_may_yield(block) ? PARKING_POLLS
                                                  : WAIT_POLLS;
        uint32_t flags = 0;
        if (thread_serves_peer(view.task))
            flags = mailbox_poll(block, block.shared.inboxes[thread_member()], iteration.peers,
                                 thread_expects(block), polls);
        if (reply)
            flags |= reply_poll(reply, message_signal(&view), polls);
        if (view.port && thread_index() == LANDING_THREAD && view.task->work.direct)
            flags |= landing_poll(block, progress, polls);
        votes = block_vote(block, own | flags);
        if (!RARELY(!has_posted || (votes & POLL_UNSATISFIED)))
            break;
        if (wait_has_failed(block, progress, iteration.peers, votes, polls, saved.misses))
            return OUTCOME_FAILED;
        if (alone && !block_may_yield(block))
            continue;
        if (thread_index() == 0) {
            saved.progress = progress;
            saved.progress.phase = has_posted ? TASK_WAITING : TASK_POSTING;
        }
        return OUTCOME_YIELDED;
    }
    if (reply)
        word_store(reply, 0);
    wait_end(block, saved.misses);
    return OUTCOME_DONE;
}

/* Before a task starts, consumes the replies that its channel's last operation deferred. */
PORTABLE Outcome owed_take(Block &block, const struct progress &progress, uint32_t &misses, bool alone)
{
    const struct task_view view = block_view(block);
    uint32_t index = thread_index() - MESSAGE_THREAD, polls = alone ? MESSAGE_POLLS : 1;
    uint64_t *reply = index < OWED_WORDS ? owed_word(&view, index) : nullptr;

    while (uint32_t flags =
               block_vote(block, reply ? reply_poll(reply, view.task->counters.owed, polls) : 0)) {
        if (wait_has_failed(block, progress, 0, flags, polls, misses))
            return OUTCOME_FAILED;
        if (!alone)
            return OUTCOME_YIELDED;
    }
    if (reply)
        word_store(reply, 0);
    if (thread_index() == 0)
        task_counters(block)->owed = block.shared.task.counters.owed = 0;
    block_sync();
    return OUTCOME_DONE;
}
