/* The header that a task sends to its team on entry, and how it checks theirs. */
#pragma once

#include "kernels/task.h"

#define HEADER_TAG_SHIFT 56
#define HEADER_VALUE(word) ((word) & ((1ull << HEADER_TAG_SHIFT) - 1))

/* WORD_CALL has what ranks must agree on, then the scalar's top byte, then enum poll_flag. */
#define CALL_SCALAR_SHIFT 40
#define CALL_FLAGS_SHIFT 48
#define CALL_COMPARED(word) ((word) & ((1ull << CALL_SCALAR_SHIFT) - 1))

/* The offset, in this rank's arena, of the mailbox that `member` writes. */
PORTABLE uint32_t mailbox_from(const struct task *task, uint32_t member, uint64_t operation)
{
    if (member == task->me && task->family == FAMILY_SEND)
        return arena_mailbox(&task->layout, FAMILY_SENT, task->channel, task->work.signature.root, operation);
    return arena_mailbox(&task->layout, task->family, task->channel, task_rank_of(task, member), operation);
}

PORTABLE uint32_t family_of_peer(uint32_t family)
{
    return family == FAMILY_COLLECTIVE ? family : FAMILY_SEND + FAMILY_RECV - family;
}

/* The mailbox that this rank writes for `member`. */
PORTABLE uint64_t *mailbox_to(const struct task_view *view, uint32_t member)
{
    const struct task *task = view->task;
    uint32_t offset = arena_mailbox(&task->layout, family_of_peer(task->family), task->channel, task->rank,
                                    task->counters.operations);
    return (uint64_t *)(view->arenas[task_rank_of(task, member)] + offset);
}

PORTABLE uint64_t *mailbox_at(const struct task_view *view, uint32_t member, uint64_t operation)
{
    return (uint64_t *)(view->arenas[view->task->rank] + mailbox_from(view->task, member, operation));
}

/* The BUFFER_BITs that are worth looking up in the region table. */
PORTABLE uint32_t header_shareable(const struct task_view *view)
{
    const struct region_id *regions = view->task->work.regions;
    uint32_t registered = (regions[0].generation ? BUFFER_BIT(BUFFER_IN) : 0) |
                          (regions[1].generation ? BUFFER_BIT(BUFFER_OUT) : 0);
    return view->schedule->is_ll ? 0 : registered & view->schedule->staged;
}

/* The index, in the region table, of a region's use counter. Rank i's offset is 1 + i words further. */
PORTABLE uint32_t region_row(struct region_id region, uint32_t ranks)
{
    return region.row * REGION_ROW_WORDS(ranks);
}

/* A word of its row may still be that of the row's last region. */
PORTABLE bool region_owns(struct region_id region, uint64_t word)
{
    return REGION_WORD_GENERATION(word) == region.generation;
}

/* The use counter after one more use. */
PORTABLE uint64_t region_used(struct region_id region, uint64_t word)
{
    return REGION_USES(region.generation, (region_owns(region, word) ? REGION_USES_COUNT(word) : 0) + 1);
}

/* The two ends of a transfer agree on its size alone. */
PORTABLE uint64_t header_call(const struct work *work)
{
    const struct signature *signature = &work->signature;
    if (work_family(work) != FAMILY_COLLECTIVE)
        return 0;
    return (uint64_t)work->max_channels << 32 | signature->root << 12 | (uint32_t)signature->op << 8 |
           (uint32_t)signature_compared_type(signature) << 4 | signature->kind;
}

PORTABLE struct signature header_signature(const uint64_t *header)
{
    uint32_t call = (uint32_t)header[WORD_CALL];
    struct signature signature = {
        HEADER_VALUE(header[WORD_COUNT]), call >> 12, (uint8_t)(call & 15), (uint8_t)(call >> 4 & 15),
        (uint8_t)(call >> 8 & 15),        0};
    return signature;
}

PORTABLE uint64_t header_scalar(const uint64_t *header)
{
    return header[WORD_CALL] >> CALL_SCALAR_SHIFT << HEADER_TAG_SHIFT | HEADER_VALUE(header[WORD_SCALAR]);
}

PORTABLE uint64_t header_tagged(uint64_t operation, uint64_t value)
{
    return (operation + 1) << HEADER_TAG_SHIFT | value;
}

PORTABLE uint64_t signal_word(uint64_t operation, uint32_t barrier)
{
    return (operation + 1) << 32 | barrier;
}

/* One word of a header that shares no buffer. `flags` are this rank's own. */
PORTABLE uint64_t header_word(const struct work *work, uint64_t operation, uint32_t index, uint32_t flags,
                              uint64_t scalar)
{
    uint64_t value = 0;

    if (index == WORD_SIGNAL)
        return signal_word(operation, 0);
    if (index == WORD_COUNT)
        value = signature_compared_count(&work->signature);
    else if (index == WORD_CALL)
        value = (uint64_t)flags << CALL_FLAGS_SHIFT | scalar >> HEADER_TAG_SHIFT << CALL_SCALAR_SHIFT |
                header_call(work);
    else if (index == WORD_SCALAR)
        value = HEADER_VALUE(scalar);
    return header_tagged(operation, value);
}

/* The buffer whose address a word of the header carries, or BUFFER_NONE. */
PORTABLE uint32_t word_buffer(uint32_t index)
{
    return index == WORD_IN ? BUFFER_IN : index == WORD_OUT ? BUFFER_OUT : BUFFER_NONE;
}

/* One word of a task's header. `peer_word` is the reader's, in the region table, for that word's buffer. */
PORTABLE uint64_t task_header_word(const struct task_view *view, const struct progress *progress,
                                   uint32_t index, uint64_t peer_word)
{
    const struct task *task = view->task;
    uint64_t operation = task->counters.operations;
    uint64_t word = header_word(&task->work, operation, index, progress_own_flags(progress, view->schedule),
                                task->scalar);

    if (index == WORD_SIGNAL && progress->ahead)
        return signal_word(operation, BARRIER_DONE);
    if (index == WORD_IN && progress->buffered)
        return word | progress->buffered;
    if (progress->zero_copy & BUFFER_BIT(word_buffer(index)))
        word |= (uint64_t)(index == WORD_IN ? task->work.in : task->work.out) +
                (uint64_t)REGION_PEER_OFFSET(peer_word);
    return word;
}

/* What one word of a peer's mailbox means to a wait that expects `own`. A wait ORs this over all words. */
PORTABLE uint32_t header_check(uint32_t index, uint64_t own, uint64_t word, bool sizes_may_differ)
{
    if (index == WORD_FAILURE)
        return word ? POLL_GAVE_UP : 0;
    if (index == WORD_SIGNAL)
        return (int64_t)(word - own) < 0 ? POLL_MISSING : 0;
    if ((word ^ own) >> HEADER_TAG_SHIFT)
        return POLL_MISSING;
    if (index == WORD_COUNT)
        return word != own && !sizes_may_differ ? POLL_MISMATCH : 0;
    if (index == WORD_CALL)
        return CALL_COMPARED(word ^ own) ? (uint32_t)POLL_MISMATCH : (uint8_t)(word >> CALL_FLAGS_SHIFT);
    return index == WORD_GROUP && word != own ? POLL_OTHER_GROUP : 0;
}

/* The same for the first `words` of what the last wait read from one member. */
PORTABLE uint32_t mailbox_check(const struct task_view *view, uint32_t member, uint32_t words)
{
    const uint64_t *own = view->mailboxes + (size_t)view->task->me * MAILBOX_WORDS;
    const uint64_t *theirs = view->mailboxes + (size_t)member * MAILBOX_WORDS;
    uint32_t flags = 0;

    for (uint32_t index = 0; index < words; index++)
        flags |= header_check(index, own[index], theirs[index], view->task->work.may_differ);
    return flags;
}

/* Whether a member's signature has come, and is not this rank's. Half of one would name the wrong field. */
PORTABLE bool mailbox_disagrees(const struct task_view *view, uint32_t member)
{
    return (mailbox_check(view, member, WORD_CALL + 1) & POLL_UNSATISFIED) == POLL_MISMATCH;
}

/* Cuts a transfer down to the shorter of its two ends, once it has the other's header. The sender's spans
 * stand, since it may have staged its data already. */
PORTABLE void transfer_shorten(struct task *task, const uint64_t *mailboxes)
{
    struct work *work = &task->work;
    uint64_t sent = HEADER_VALUE(mailboxes[WORD_COUNT]);

    work->stride = work->total = least(sent, HEADER_VALUE(mailboxes[MAILBOX_WORDS + WORD_COUNT]));
    work->span = cut_into(sent, work->channels);
    task_place(task, work, task->layout.ranks, task->rank, task->channel);
}
