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
PORTABLE uint64_t *mailbox_for(const struct task_view *view, uint32_t member, uint64_t operation)
{
    const struct task *task = view->task;
    uint32_t offset =
        arena_mailbox(&task->layout, family_of_peer(task->family), task->channel, task->rank, operation);
    return (uint64_t *)(view->arenas[task_rank_of(task, member)] + offset);
}

PORTABLE uint64_t *mailbox_to(const struct task_view *view, uint32_t member)
{
    return mailbox_for(view, member, view->task->counters.operations);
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

static_assert(STATUS_MAX_RANKS << 12 == 1 << 29 && 29 + SELECTED_BITS + 7 <= CALL_SCALAR_SHIFT,
              "the fields of a call fit");

/* The two ends of a transfer agree on its size alone. */
PORTABLE uint64_t header_call(const struct work *work)
{
    const struct signature *signature = &work->signature;
    if (work_family(work) != FAMILY_COLLECTIVE)
        return 0;
    return ((uint64_t)work->max_channels << SELECTED_BITS | work->selected) << 29 | signature->root << 12 |
           (uint32_t)signature->op << 8 | (uint32_t)signature_compared_type(signature) << 4 | signature->kind;
}

PORTABLE struct signature header_signature(const uint64_t *header)
{
    uint32_t call = (uint32_t)header[WORD_CALL];
    struct signature signature = {
        HEADER_VALUE(header[WORD_COUNT]), call >> 12 & (STATUS_MAX_RANKS - 1), (uint8_t)(call & 15),
        (uint8_t)(call >> 4 & 15),        (uint8_t)(call >> 8 & 15),           0};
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

/* What one word of a header has of the call alone. */
PORTABLE uint64_t header_draft(const struct work *work, uint32_t index, uint64_t scalar)
{
    uint64_t count = signature_compared_count(&work->signature);
    uint64_t call = scalar >> HEADER_TAG_SHIFT << CALL_SCALAR_SHIFT | header_call(work);

    return (index == WORD_COUNT ? count : 0) | (index == WORD_CALL ? call : 0) |
           (index == WORD_SCALAR ? HEADER_VALUE(scalar) : 0);
}

/* The buffer whose address a word of the header carries, or BUFFER_NONE. */
PORTABLE uint32_t word_buffer(uint32_t index)
{
    return index == WORD_IN ? BUFFER_IN : index == WORD_OUT ? BUFFER_OUT : BUFFER_NONE;
}

/* The reader's address of a word's buffer, given its word of the region table. */
PORTABLE uint64_t header_address(const struct work *work, uint32_t index, uint64_t peer_word)
{
    return (uint64_t)(index == WORD_IN ? work->in : work->out) + (uint64_t)REGION_PEER_OFFSET(peer_word);
}

PORTABLE uint64_t header_finish(const struct task_view *view, const struct progress *progress, uint32_t index,
                                uint64_t draft, uint64_t address)
{
    uint64_t operation = view->task->counters.operations;
    uint64_t flags = (uint64_t)progress_own_flags(progress, view->schedule) << CALL_FLAGS_SHIFT;

    if (index == WORD_SIGNAL)
        return signal_word(operation, progress->ahead ? BARRIER_DONE : 0);
    return header_tagged(operation, draft) | (index == WORD_CALL ? flags : 0) |
           (index == WORD_IN ? progress->buffered : 0) |
           (progress->zero_copy & BUFFER_BIT(word_buffer(index)) ? address : 0);
}

/* One word of a task's header. `peer_word` is the reader's, in the region table, for that word's buffer. */
PORTABLE uint64_t task_header_word(const struct task_view *view, const struct progress *progress,
                                   uint32_t index, uint64_t peer_word)
{
    const struct task *task = view->task;
    return header_finish(view, progress, index, header_draft(&task->work, index, task->scalar),
                         header_address(&task->work, index, peer_word));
}

/* Whether a wait that expects `own` must read that word of a peer's mailbox again. */
PORTABLE bool header_is_missing(uint32_t index, uint64_t own, uint64_t word)
{
    return ((index == WORD_SIGNAL) & ((int64_t)(word - own) < 0)) |
           ((index < WORD_SIGNAL) & ((word ^ own) >> HEADER_TAG_SHIFT != 0));
}

/* What the word means to that wait, which ORs this over all words. A GPU checks all at once, so it has no
 * branches. */
PORTABLE uint32_t header_check(uint32_t index, uint64_t own, uint64_t word, bool sizes_may_differ)
{
    bool mismatch = ((index == WORD_COUNT) & (word != own) & !sizes_may_differ) |
                    ((index == WORD_CALL) & (CALL_COMPARED(word ^ own) != 0));
    uint32_t flags = (index == WORD_CALL ? (uint8_t)(word >> CALL_FLAGS_SHIFT) : 0) |
                     (index == WORD_GROUP && word != own ? POLL_OTHER_GROUP : 0) |
                     (index == WORD_FAILURE && word ? POLL_GAVE_UP : 0);

    return header_is_missing(index, own, word) ? (uint32_t)POLL_MISSING
           : mismatch                          ? (uint32_t)POLL_MISMATCH
                                               : flags;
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
