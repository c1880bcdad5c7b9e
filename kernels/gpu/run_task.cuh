/* Runs one task in one block, an iteration at a time. */
#pragma once

#include "kernels/dependency.h"
#include "kernels/gpu/move.cuh"
#include "kernels/gpu/team.cuh"

template <typename T>
PORTABLE void group_copy(T &to, const T &from)
{
    static_assert(sizeof(T) % 8 == 0 && sizeof(T) <= 8 * GROUP_THREADS, "a thread copies one word");
    uint32_t word = thread_index() % GROUP_THREADS;
    if (word < sizeof(T) / 8)
        ((uint64_t *)&to)[word] = ((const uint64_t *)&from)[word];
}

/* Each group fetches a part, so that the block waits for memory only once. A barrier must follow. */
PORTABLE void task_fetch(Block &block, const struct work &work, uint32_t lane)
{
    const struct launch_context &context = block.context;
    struct task &task = block.shared.task;
    uint32_t group = thread_index() / GROUP_THREADS;

    if (thread_index() == 0) {
        struct channel_state channel = context.channels[work_channel(&work, &context.layout, lane)];
        task_place(&task, &work, context.layout.ranks, context.rank, lane);
        task.operation = channel.operations;
        block.shared.signals = channel.signals;
    } else if (group == 1) {
        group_copy(task.plan, context.plans[work.plan]);
    } else if (group == 2) {
        group_copy(task.work, work);
    }
}

/* Whether a task of the ordered work `index` must wait for other works. A failure in any block ends that. */
PORTABLE bool task_is_blocked(Block &block, uint32_t index)
{
    Shared &shared = block.shared;
    bool blocked = false;

    if (thread_index() == 0 && !shared.failure && !work_may_start(block.context.preloaded, index)) {
        shared.failure = word_load(&block.context.counters->failure);
        blocked = !shared.failure;
    }
    return block_vote(block, blocked);
}

/* Follows each wait of a transfer whose ends may differ in size. Returns whether they do. */
PORTABLE bool transfer_settle_size(Block &block)
{
    Shared &shared = block.shared;
    bool differs = thread_index() == 0 && transfer_shorten(&shared.task, shared.mailboxes);

    return block_vote(block, differs);
}

/*
 * Resolves the legs of all steps of an iteration at once, a step in each group. The moves between two
 * synchronising steps are independent, and an address never depends on a wait of its own iteration.
 */
PORTABLE uint32_t iteration_resolve(Block &block, const struct cursor &cursor)
{
    Shared &shared = block.shared;
    const struct task *task = &shared.task;
    const struct team_view view = {shared.arenas, shared.mailboxes};
    uint32_t facts = 0;

    for (uint32_t index = thread_index() / GROUP_THREADS; index < task->plan.step_count; index += GROUPS) {
        const struct step step = task->plan.steps[index];
        bool moves = step.kind < STEP_SIGNAL, adds = step.kind == STEP_ADD;
        uint32_t legs = moves ? step_moves(task, &step) * step_legs(task, &step) : 1;

        for (uint32_t at = thread_index() % GROUP_THREADS; at < legs && cursor_takes(&cursor, task, &step);
             at += GROUP_THREADS) {
            facts |= STEP_TAKEN << index;
            if (!moves)
                break;
            struct leg leg = leg_resolve(task, &cursor, &view, &step, adds ? at / 2 : 0, adds ? at % 2 : at);
            shared.legs[index * MAX_LOCAL_RANKS + at] = leg;
            facts |= (task->plan.packets ? STEP_UNALIGNED : leg_facts(leg)) << index;
        }
    }
    return block_vote(block, facts);
}

/* `facts` are those of iteration_resolve(), shifted for this step. */
PORTABLE void step_move(Block &block, const struct cursor &cursor, uint32_t facts)
{
    const struct task *task = &block.shared.task;
    const struct step *step = &task->plan.steps[cursor.step];
    uint32_t count = step_legs(task, step), moves = step_moves(task, step);
    uint32_t longest =
        (uint32_t)least(cursor.chunk, task->length - (uint64_t)(cursor.iteration - step->lag) * cursor.chunk);
    const Reduction reduction = {task->work.signature.type, step_op(task, step), count};
    const struct leg *legs = block.shared.legs + cursor.step * MAX_LOCAL_RANKS;
    bool to_all = step->publish != BUFFER_NONE && (task->plan.packets || cursor_pushes(&cursor, task));

    for (uint32_t move = 0; move < moves; move++, legs += count)
        legs_move(block, step->kind == STEP_COPY, {step, legs, count, longest, false, to_all}, reduction,
                  facts);
}

/* A task that resumes is at a wait. */
PORTABLE Outcome task_advance(Block &block, Bookmark &at, bool alone)
{
    const struct task *task = &block.shared.task;
    struct cursor &cursor = at.cursor;
    bool releasing = !KERNEL_END_RELEASES && cursor.iteration == 0;

    for (;;) {
        /* With packets, moves follow the wait for the headers. Their legs lack the scalars, or were lost to
         * another queue. */
        bool stale = at.misses || task->work.signature.op == REDUCE_PREMUL_SUM;
        uint32_t facts = at.misses ? STEP_TAKEN << cursor.step : iteration_resolve(block, cursor);
        bool again = false;

        for (; cursor.step != task->plan.step_count && !again; cursor.step++) {
            if (!(facts >> cursor.step & STEP_TAKEN))
                continue;
            const struct step *step = &task->plan.steps[cursor.step];
            if (step->kind == STEP_SIGNAL) {
                team_tell(block, WORD_SIGNALS, ++cursor.signals, releasing);
                block_sync(); /* WORD_FAILURE is read after the signal: see team_await_pushes() */
            } else if (step->kind == STEP_WAIT) {
                bool first = !cursor.news;
                Outcome outcome = team_wait(block, cursor, alone, at.misses);
                if (outcome != OUTCOME_DONE)
                    return outcome;
                again = stale && task->plan.packets;
                if (task->work.may_differ && transfer_settle_size(block) && first) {
                    cursor_restart(&cursor);
                    again = true;
                }
            } else {
                step_move(block, cursor, facts >> cursor.step);
                releasing |= step->publish != BUFFER_NONE;
            }
        }
        if (again)
            continue;
        bool last = cursor_in_last_iteration(&cursor, task);
        block_sync();
        if (last)
            return block.shared.failure ? OUTCOME_FAILED : OUTCOME_DONE;
        cursor.iteration++;
        cursor.step = 0;
        releasing = false;
    }
}

PORTABLE void inboxes_wipe(Block &block)
{
    const struct task *task = &block.shared.task;

    for (uint32_t member = 0; member < task->size; member++) {
        char *inbox = block.shared.arenas[task->rank] + packet_inbox(task, member);
        for (uint32_t at = thread_index() * VECTOR_BYTES; at < packet_wipe_bytes(task, member);
             at += GPU_THREADS * VECTOR_BYTES)
            packets_store(inbox + at, 0, 0);
    }
    system_fence();
}

/* Runs the fetched task from `at` on. The next may be fetched after a barrier. */
PORTABLE Outcome task_run(Block &block, Bookmark &at, bool alone)
{
    const struct task *task = &block.shared.task;
    Outcome outcome = OUTCOME_FAILED;

    if (!block.shared.failure) {
        uint32_t lent = header_send(block, at.misses);
        if (!at.misses)
            at.cursor = cursor_start(task, block.shared.signals, lent);
        if (task->work.signature.op == REDUCE_PREMUL_SUM)
            block_sync();
        outcome = task_advance(block, at, alone);
    }
    if (outcome == OUTCOME_FAILED) {
        team_tell(block, WORD_FAILURE, block.shared.failure, true);
        if (task->plan.pushes && at.cursor.lent)
            team_await_pushes(block);
    }
    if (outcome != OUTCOME_DONE)
        return outcome;
    at.cursor.lent = 0;
    if (packet_wipe_due(task))
        inboxes_wipe(block);
    if (thread_index() == 0)
        block.context.channels[work_channel(&task->work, &task->layout, task->lane)] = {task->operation + 1,
                                                                                        at.cursor.signals};
    return outcome;
}
