/*
 * Lets a group of collectives run as one, if every rank has made the same group.
 *
 * Ranks may group their calls differently, so each *offers* its group: the header of the first collective
 * carries a digest of them all. Every rank sees the same headers, so all decide alike. If they agree, that
 * exchange counts as one operation of channel 0, and the group runs in the small-message kernel's one
 * exchange, in one through the staging buffers (staged_group.cuh), or side by side on different channels. If
 * not, the first collective goes on as if nothing had happened.
 *
 * Block 0 makes the offer. Each other block sets its word of `decisions` to WAITING, and block 0 answers.
 */
#pragma once

#include "kernels/gpu/task.cuh"

enum Decision { DECISION_APART, DECISION_WAITING, DECISION_TOGETHER };

/* For block 0. It may have sent the same header before. After a failure, `shared.failure` says so. */
PORTABLE bool group_offer(Block &block)
{
    const struct task *task = &block.shared.task;
    ResumeState &saved = block.shared.queues[0];
    struct progress progress = {};
    uint32_t votes = 0;

    task_fetch(block, 0, 0);
    if (thread_index() == 0)
        saved.misses = 0;
    HeaderDraft draft = task_open(block, false).draft;
    if (block.shared.failure || ll_wipe_due(task->counters.operations) ||
        task_admit(block, progress, saved.misses, draft, true) != OUTCOME_DONE)
        return false;
    draft.word |= thread_word() == WORD_GROUP ? block.launch.group : 0;
    if (thread_member() < task->size) {
        uint64_t word = header_keep(block, progress, draft, 0);
        if (thread_member() != task->me)
            header_send(block, word, 0, false);
    }
    block_sync();
    return iteration_wait(block, saved, true, votes) == OUTCOME_DONE && !(votes & POLL_OTHER_GROUP);
}

/* For block 0, which may change channel 0's counters after its next barrier: the others have read them. */
PORTABLE void group_decide(const Block &block, bool together)
{
    if (thread_index() == 0 || thread_index() >= block.launch.blocks)
        return;
    uint64_t *word = &block.context.counters->decisions[thread_index()];
    while (word_load(word) != DECISION_WAITING)
        continue;
    word_store(word, together ? DECISION_TOGETHER : DECISION_APART);
}

/* These two are for one thread of each other block. */

PORTABLE void group_arrive(const Block &block)
{
    word_store(&block.context.counters->decisions[block_index()], DECISION_WAITING);
}

PORTABLE bool group_await(const Block &block)
{
    uint64_t decision;

    do
        decision = word_load(&block.context.counters->decisions[block_index()]);
    while (decision == DECISION_WAITING);
    return decision == DECISION_TOGETHER;
}

/* For one thread of block 0. `counters` are those before the offer, whose backlog has been checked. */
PORTABLE void group_count(const Block &block, struct channel_counters counters, uint32_t flipped_parities)
{
    counters.operations++;
    counters.backlog = 0;
    counters.parities ^= flipped_parities;
    counters.skipped += (uint64_t)(int64_t)block.launch.group_skipped;
    block.context.channels[0] = counters;
}
