/* The header that a task sends to its team on entry, and what it makes of theirs. */
#pragma once

#include "kernels/task.h"

/* The offset, in this rank's arena, of the mailbox that `member` writes. */
PORTABLE uint32_t mailbox_from(const struct task *task, uint32_t member)
{
    return arena_mailbox(&task->layout, task->family, task->lane, task_rank_of(task, member),
                         task_turn(task));
}

/* The offset, in any other member's arena, of the mailbox that this rank writes. */
PORTABLE uint32_t mailbox_to_peers(const struct task *task)
{
    uint32_t family = task->family;
    if (family != FAMILY_COLLECTIVE)
        family = family == FAMILY_SEND ? FAMILY_RECV : FAMILY_SEND;
    return arena_mailbox(&task->layout, family, task->lane, task->rank, task_turn(task));
}

/* Whether it is worth looking `buffer` (BUFFER_IN or BUFFER_OUT) up in the region table. */
PORTABLE bool header_may_lend(const struct task *task, uint32_t buffer)
{
    return task->work.regions[buffer - BUFFER_IN].generation != 0 &&
           (task_published(task) & BUFFER_BIT(buffer));
}

/* The BUFFER_BITs for which it is. */
PORTABLE uint32_t header_lendable(const struct task *task)
{
    return (header_may_lend(task, BUFFER_IN) ? BUFFER_BIT(BUFFER_IN) : 0) |
           (header_may_lend(task, BUFFER_OUT) ? BUFFER_BIT(BUFFER_OUT) : 0);
}

/* The index, in the region table, of the use counter of `buffer`. Rank i's link is 1 + i words further. */
PORTABLE uint32_t header_region_row(const struct task *task, uint32_t buffer)
{
    return task->work.regions[buffer - BUFFER_IN].row * REGION_ROW_WORDS(task->layout.ranks);
}

PORTABLE bool header_region_owns(const struct task *task, uint32_t buffer, uint64_t word)
{
    return REGION_WORD_GENERATION(word) == task->work.regions[buffer - BUFFER_IN].generation;
}

/* The use counter of `buffer` after one more use; `word` may still be that of the row's last region. */
PORTABLE uint64_t header_region_used(const struct task *task, uint32_t buffer, uint64_t word)
{
    uint64_t uses = header_region_owns(task, buffer, word) ? REGION_USES_COUNT(word) : 0;
    return REGION_USES(task->work.regions[buffer - BUFFER_IN].generation, uses + 1);
}

/* The two ends of a transfer agree on its size alone. */
PORTABLE uint64_t header_call(const struct task *task)
{
    const struct signature *signature = &task->work.signature;
    if (task->family != FAMILY_COLLECTIVE)
        return 0;
    return (uint64_t)task->work.max_channels << 48 | (uint64_t)signature->root << 24 |
           (uint64_t)signature->op << 16 | (uint64_t)signature_compared_type(signature) << 8 |
           signature->kind;
}

PORTABLE struct signature header_signature(const uint64_t *header)
{
    uint64_t call = HEADER_VALUE(header[WORD_CALL]);
    struct signature signature = {HEADER_VALUE(header[WORD_COUNT]),
                                  (uint32_t)(call >> 24) & 0xffffff,
                                  (uint8_t)call,
                                  (uint8_t)(call >> 8),
                                  (uint8_t)(call >> 16),
                                  0};
    return signature;
}

PORTABLE uint64_t operation_header_tag(uint64_t operation)
{
    return (operation + 1) & 0xff;
}

PORTABLE uint64_t header_tag(const struct task *task)
{
    return operation_header_tag(task->operation);
}

/* One word of this rank's header. `link` is the reader's link to the buffer that the word is about. */
PORTABLE uint64_t header_word(const struct task *task, uint32_t index, uint32_t lent, uint64_t link,
                              uint64_t scalar)
{
    uint64_t value = 0;
    if (index == WORD_COUNT)
        value = task->count;
    else if (index == WORD_CALL)
        value = header_call(task);
    else if (index == WORD_IN && (lent & BUFFER_BIT(BUFFER_IN)))
        value = (uint64_t)task->work.in + (uint64_t)REGION_PEER_OFFSET(link);
    else if (index == WORD_OUT && (lent & BUFFER_BIT(BUFFER_OUT)))
        value = (uint64_t)task->work.out + (uint64_t)REGION_PEER_OFFSET(link);
    else if (index == WORD_SCALAR_LOW)
        value = (uint32_t)scalar;
    else if (index == WORD_SCALAR_HIGH)
        value = scalar >> 32 | (task_published(task) & ~lent ? HEADER_STAGES : 0);
    return header_tag(task) << HEADER_TAG_SHIFT | value;
}

/* What one word of a mailbox means to a wait: enum header_news. A wait ORs this over all words of the team.
 */
PORTABLE uint32_t header_judge(const struct task *task, uint64_t signals, uint32_t index, uint64_t word)
{
    uint64_t value = HEADER_VALUE(word);
    if (index == WORD_SIGNALS)
        return !task->plan.packets && word < signals ? NEWS_MISSING : 0;
    if (index == WORD_FAILURE)
        return word ? NEWS_GAVE_UP : 0;
    if (word >> HEADER_TAG_SHIFT != header_tag(task))
        return NEWS_MISSING;
    if (index == WORD_COUNT)
        return value != task->count && !task->work.may_differ ? NEWS_MISMATCH : 0;
    if (index == WORD_CALL)
        return value != header_call(task) ? NEWS_MISMATCH : 0;
    if (index == WORD_IN || index == WORD_OUT)
        return value ? NEWS_LENDS : 0;
    return index == WORD_SCALAR_HIGH && (value & HEADER_STAGES) ? NEWS_STAGES : 0;
}

/* The news of one member's whole mailbox. */
PORTABLE uint32_t header_judge_all(const struct task *task, uint64_t signals, const uint64_t *mailbox)
{
    uint32_t news = 0;
    for (uint32_t index = 0; index < MAILBOX_WORDS; index++)
        news |= header_judge(task, signals, index, mailbox[index]);
    return news;
}

/* Whether a member's signature has come, and is not this rank's. Half a signature would name the wrong field.
 */
PORTABLE bool header_disagrees(const struct task *task, const uint64_t *mailbox)
{
    uint32_t news = header_judge(task, 0, WORD_COUNT, mailbox[WORD_COUNT]) |
                    header_judge(task, 0, WORD_CALL, mailbox[WORD_CALL]);
    return news == NEWS_MISMATCH;
}

/*
 * Cuts a transfer down to the shorter of its two ends, once `mailboxes` has the other's header. Returns
 * whether they differ. If so, the lanes' shares have changed, and what the first iteration staged must be
 * staged again.
 */
PORTABLE bool transfer_shorten(struct task *task, const uint64_t *mailboxes)
{
    struct work *work = &task->work;
    uint64_t theirs = HEADER_VALUE(mailboxes[(task->me ? 0 : MAILBOX_WORDS) + WORD_COUNT]);

    if (theirs == task->count)
        return false;
    work->stride = least(theirs, task->count);
    work->span = (work->stride / work->lanes + 128) & ~(uint64_t)127;
    task_place(task, work, task->layout.ranks, task->rank, task->lane);
    return true;
}
