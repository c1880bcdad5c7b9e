/*
 * Lets a task that only provides input end without its readers.
 *
 * If its channel has no backlog and the input fits, it stages as always and skips the wait. Otherwise it
 * gives its readers a moment, and then copies the input to its *send buffer*. Either way it sends its header
 * last, with its final signal, and keeps a copy. Peers' headers are checked against that before the channel's
 * staging or LL buffers are used again.
 *
 * A backlog is at most half the ring of mailboxes. Then a peer whose header this rank has checked is at most
 * half a ring behind with its own checks, so no header is overwritten unread.
 */
#pragma once

#include "kernels/header.h"

#ifdef __cplusplus
#include "kernels/gpu/platform.cuh"
#else
#include "kernels/cpu/platform.h"
#endif

/* Private to a rank, and shared by its thread blocks. */
struct send_buffer_part {
    uint64_t used;                       /* a bit for each page */
    uint64_t records[SEND_BUFFER_PAGES]; /* by an input's first page: a SEND_RECORD, or 0 */
};

#define SEND_RECORD(operation, family, channel, peer, pages)                                                 \
    ((uint64_t)(operation) << 32 | (family) << 24 | (channel) << 16 | (peer) << 8 | (pages))

/* The operation whose headers a task that is being admitted looks at: the oldest unchecked, or its own. */
PORTABLE uint64_t admission_operation(const struct task *task)
{
    return task->counters.operations - task->counters.backlog;
}

PORTABLE uint64_t admission_peers(const struct task_view *view)
{
    return task_peers(view->task) & (view->task->counters.backlog ? ~0ull : view->schedule->readers);
}

/* Unless it has a backlog. A registered input is worth a wait, since punctual readers take it in place. */
PORTABLE bool task_fits_staging(const struct task_view *view)
{
    const struct task *task = view->task;
    return task->work.wait_us && task->length <= task->work.chunk && !header_shareable(view);
}

/* A reader that has left or failed will not come, and a task that waits for it reports that. */
PORTABLE bool work_readers_are_present(const struct work *work, const struct schedule *schedule,
                                       uint64_t gone)
{
    return !(gone & (work_family(work) == FAMILY_SEND ? 1ull << work->signature.root : schedule->readers));
}

/* What this rank's copy of its header expects of its peers: that they have read all it staged. */
PORTABLE uint64_t backlog_signal(const struct schedule *schedule, uint64_t operation, bool buffered)
{
    return signal_word(operation, buffered ? BARRIER_DONE : schedule->is_ll ? 0 : schedule->depth);
}

PORTABLE uint32_t send_buffer_part_of(const struct task *task)
{
    return task->channel % task->layout.pair.channels;
}

/* Until a reader begins the operation, its mailbox has the signal from one ring earlier, or 0. */
PORTABLE bool send_record_is_pending(const struct task_view *view, uint64_t record)
{
    const struct task *task = view->task;
    uint32_t family = (uint8_t)(record >> 24), channel = (uint8_t)(record >> 16),
             peer = (uint8_t)(record >> 8);
    uint32_t end = family == FAMILY_SEND ? peer + 1 : task->layout.ranks;

    for (; peer < end; peer++) {
        const char *mailbox =
            view->arenas[task->rank] + arena_mailbox(&task->layout, family, channel, peer, record >> 32);
        uint64_t behind =
            signal_word(record >> 32, BARRIER_DONE) - poll_load((const uint64_t *)mailbox + WORD_SIGNAL);
        if (peer != task->rank && behind && behind >> 32 <= MAX_MAILBOX_RING)
            return true;
    }
    return false;
}

PORTABLE uint64_t pages_mask(uint32_t first, uint32_t count)
{
    return ~0ull >> (SEND_BUFFER_PAGES - count) << first;
}

/* Frees the input that starts at `page`, if there is one and it has been read. Pages may be tried at once. */
PORTABLE void send_buffer_reclaim(const struct task_view *view, struct send_buffer_part *part, uint32_t page)
{
    uint64_t record = word_load(&part->records[page]);

    if (record && !send_record_is_pending(view, record) &&
        device_swap_if(&part->records[page], record, 0) == record)
        device_add(&part->used, 0 - pages_mask(page, (uint8_t)record));
}

/* For one thread. Returns the arena offset of room for the task's input, or 0 if it cannot run ahead. */
PORTABLE uint32_t send_buffer_take(const struct task_view *view, struct send_buffer_part *part)
{
    const struct task *task = view->task;
    uint32_t bytes = view->schedule->input_blocks * (uint32_t)task->work.span;
    uint32_t pages = bytes ? (bytes - 1) / task->layout.page_bytes + 1 : 1;
    uint32_t peer = task->family == FAMILY_SEND ? task->work.signature.root : 0;
    uint64_t used = word_load(&part->used);

    if (task->counters.backlog >= task->layout.ring / 2)
        return 0;
    for (uint32_t page = 0; page + pages <= SEND_BUFFER_PAGES;) {
        uint64_t wanted = pages_mask(page, pages), expected = used;
        if (used & wanted) {
            page = highest_bit(used & wanted) + 1;
        } else if ((used = device_swap_if(&part->used, expected, expected | wanted)) == expected) {
            word_store(&part->records[page],
                       SEND_RECORD(task->counters.operations, task->family, task->channel, peer, pages));
            return arena_send_page(&task->layout, send_buffer_part_of(task), page);
        }
    }
    return 0;
}
