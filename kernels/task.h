/*
 * A *task* is one channel of one work on one rank. This header says how it goes through its schedule's
 * iterations. With header.h and operand.h it is the whole meaning of a schedule, which all executors share.
 */
#pragma once

#include "kernels/arena.h"
#include "kernels/reduction.h"
#include "kernels/schedule.h"
#include "kernels/work.h"

struct task {
    struct work work;
    struct arena_layout layout;
    struct channel_counters counters; /* as the task found them */
    uint32_t rank;                    /* within the node */
    uint32_t channel, family;
    uint32_t size, me;      /* of the team */
    uint64_t begin, length; /* the channel's part of each block */
    uint64_t scalar;        /* the work's, once it has been read */
};

struct port;

/* A task, and what is needed beside it to find memory. */
struct task_view {
    const struct task *task;
    const struct schedule *schedule;
    char *const *arenas; /* by rank */
    /* By member: what the last wait read. This rank's own has what the wait expects of the others. */
    const uint64_t *mailboxes;
    const struct port *port; /* NULL unless the task spans nodes */
};

enum task_phase { TASK_NEW, TASK_ADMITTING, TASK_MOVING, TASK_POSTING, TASK_WAITING };

/* What a wait finds. */
enum poll_flag {
    POLL_MISSING = 1,
    POLL_MISMATCH = 2,
    POLL_GAVE_UP = 4,
    POLL_COMPLETE = 8,  /* every header has come */
    POLL_IN_PLACE = 16, /* some member's data is read where it lies: in its own buffers or its send buffer */
    POLL_STAGES = 32,
    POLL_BUFFERED = 64,
    POLL_OTHER_GROUP = 128,
};

#define POLL_UNSATISFIED (POLL_MISSING | POLL_MISMATCH | POLL_GAVE_UP)

/* What an executor keeps of a task while it runs another. */
struct progress {
    uint32_t iteration, chunk;
    union {
        uint32_t barriers; /* that it has signalled */
        uint32_t since;    /* while it is being admitted: when its peers last made progress */
    };
    uint32_t buffered; /* the arena offset of its input in the send buffer, or 0 */
    uint8_t phase;
    uint8_t zero_copy; /* BUFFER_BITs of this rank */
    uint8_t flags;     /* from the team's headers: enum poll_flag, 0 until all have come */
    uint8_t ahead;     /* it ends without waiting for anybody */
};

PORTABLE bool signature_reduces(const struct signature *signature)
{
    return signature->kind <= OPERATION_REDUCE_SCATTER;
}

/* What ranks compare. An operation that reduces nothing copies bytes, whatever type each rank calls them. */

PORTABLE uint64_t signature_compared_count(const struct signature *signature)
{
    return signature->count *
           (signature_reduces(signature) ? 1 : element_bytes((enum element_type)signature->type));
}

PORTABLE uint8_t signature_compared_type(const struct signature *signature)
{
    return signature_reduces(signature) ? signature->type : (uint8_t)TYPE_U8;
}

PORTABLE uint32_t work_family(const struct work *work)
{
    if (work->signature.kind == OPERATION_SEND)
        return FAMILY_SEND;
    return work->signature.kind == OPERATION_RECV ? FAMILY_RECV : FAMILY_COLLECTIVE;
}

PORTABLE bool work_has_channel(const struct work *work, uint32_t channel)
{
    return channel - work->first_channel < work->channels;
}

#ifndef __cplusplus
/* How many channels the queue that starts with `works[first]` uses. */
static inline uint32_t queue_channels(const struct work *works, uint32_t first)
{
    uint32_t channels = 0;

    for (const struct work *work = works + first; work < works + works[first].queue_end; work++)
        if (work->first_channel + work->channels > (int)channels)
            channels = work->first_channel + work->channels;
    return channels;
}
#endif

/* The index of the channel_counters for a channel of `work`. */
PORTABLE uint32_t work_counters(const struct work *work, const struct arena_layout *layout, uint32_t channel)
{
    uint32_t family = work_family(work);
    return arena_channel_index(layout, family, channel,
                               family == FAMILY_COLLECTIVE ? 0 : work->signature.root);
}

/* Fills in what follows from `work`, `rank` and `channel`. The caller sets the rest. */
PORTABLE void task_place(struct task *task, const struct work *work, uint32_t ranks, uint32_t rank,
                         uint32_t channel)
{
    uint32_t family = work_family(work);
    bool collective = family == FAMILY_COLLECTIVE;
    uint64_t begin = least((channel - work->first_channel) * work->span, work->stride);

    task->rank = rank;
    task->channel = channel;
    task->family = family;
    task->size = collective ? ranks : work->signature.root == rank ? 1 : 2;
    task->me = collective ? rank : family == FAMILY_RECV;
    task->begin = begin;
    task->length = least(work->span, work->stride - begin);
}

PORTABLE uint32_t task_rank_of(const struct task *task, uint32_t member)
{
    if (task->family == FAMILY_COLLECTIVE)
        return member;
    return member == task->me ? task->rank : task->work.signature.root;
}

/* A bit for each member but this rank. */
PORTABLE uint64_t task_peers(const struct task *task)
{
    return ~0ull >> (64 - task->size) & ~(1ull << task->me);
}

/* A GPU asks these questions between any two moves, so they avoid branches. */

/* Even an empty operation has its first chunk, since it must exchange headers. */
PORTABLE bool progress_has_chunk(const struct progress *progress, const struct task *task, uint32_t index)
{
    return (index == 0) | ((uint64_t)index * progress->chunk < task->length);
}

PORTABLE bool progress_pushes(const struct progress *progress, const struct schedule *schedule)
{
    return (schedule->pushes != 0) & ((progress->flags & (POLL_COMPLETE | POLL_STAGES)) == POLL_COMPLETE);
}

PORTABLE uint32_t progress_depth(const struct progress *progress, const struct schedule *schedule)
{
    return schedule->depth - progress_pushes(progress, schedule);
}

/* Whether the steps of `lag` have a chunk in `iteration`. */
PORTABLE bool lag_is_active(const struct task_view *view, const struct progress *progress, uint32_t iteration,
                            uint32_t lag)
{
    bool has_chunk = progress_has_chunk(progress, view->task, iteration - lag);
    return (lag <= least(iteration, progress_depth(progress, view->schedule))) & has_chunk;
}

/* Whether no iteration follows the one that is `ahead` after the current. */
PORTABLE bool progress_ends_within(const struct task_view *view, const struct progress *progress,
                                   uint32_t ahead)
{
    uint32_t next = progress->iteration + ahead + 1, depth = progress_depth(progress, view->schedule);
    return (next > depth) & ((uint64_t)(next - depth) * progress->chunk >= view->task->length);
}

PORTABLE bool progress_is_last(const struct task_view *view, const struct progress *progress)
{
    return progress_ends_within(view, progress, 0);
}

/* The last signal of an operation: the rank reads nothing more of its peers. */
#define BARRIER_DONE UINT32_MAX

/*
 * Follows an iteration's moves. Returns whether the rank must now signal, and if so counts that barrier. The
 * last iteration needs one only if a buffer is being read in place, since its owner may then reuse it.
 */
PORTABLE bool progress_reach_barrier(const struct task_view *view, struct progress *progress)
{
    uint32_t newest = (uint32_t)least(progress->iteration, SCHEDULE_MAX_LAG);
    uint64_t lags = view->schedule->barrier_lags & ~0ull >> (SCHEDULE_MAX_LAG - newest);

    if (progress_is_last(view, progress))
        return progress->flags & POLL_IN_PLACE;
    if (view->schedule->is_ll || !lags ||
        !progress_has_chunk(progress, view->task, progress->iteration - highest_bit(lags)))
        return false;
    progress->barriers++;
    return true;
}

/* That of the current wait. */
PORTABLE uint32_t progress_barrier(const struct task_view *view, const struct progress *progress)
{
    bool is_last = progress_is_last(view, progress);
    return ((progress->flags != 0) & is_last) ? BARRIER_DONE : progress->barriers;
}

/* The members that this iteration signals and waits for. The next operation relies on the last barrier. */
PORTABLE uint64_t progress_peers(const struct task_view *view, const struct progress *progress)
{
    bool near_end = progress_ends_within(view, progress, 1);
    uint64_t all = ((progress->iteration == 0) | near_end) ? ~0ull : 0;
    return task_peers(view->task) & (all | view->schedule->neighbours);
}

/* Which of the two staging buffers this iteration fills. It reads the other. */
PORTABLE uint32_t progress_staging_parity(const struct task *task, const struct progress *progress)
{
    return ((task->counters.parities >> PARITY_STAGING_SHIFT) + progress->barriers) & 1;
}

/* What this rank's own header adds to the flags. */
PORTABLE uint32_t progress_own_flags(const struct progress *progress, const struct schedule *schedule)
{
    if (progress->buffered)
        return POLL_IN_PLACE | POLL_BUFFERED;
    return (progress->zero_copy ? POLL_IN_PLACE : 0) |
           (schedule->staged & ~progress->zero_copy ? POLL_STAGES : 0);
}

/* Once the task has been admitted. A buffered input is copied in one go. */
PORTABLE void progress_start(struct progress *progress, const struct task *task)
{
    progress->iteration = progress->barriers = 0;
    progress->chunk = progress->buffered ? (uint32_t)task->work.span : task->work.chunk;
    progress->phase = TASK_MOVING;
}

/*
 * Ends a wait that is not the last. The first one comes before anything but staging, so if nobody stages, no
 * data has moved yet and the whole team can still switch to larger chunks.
 */
PORTABLE void progress_advance(const struct task_view *view, struct progress *progress, uint32_t flags)
{
    if (!progress->flags) {
        progress->flags = (uint8_t)(flags | progress_own_flags(progress, view->schedule) | POLL_COMPLETE);
        if (!(progress->flags & POLL_STAGES) && !progress->ahead)
            progress->chunk = view->task->work.direct_chunk;
    }
    progress->iteration++;
    progress->phase = TASK_MOVING;
}

/*
 * The counters after the last iteration. A rank that runs ahead cannot know how many barriers its peers have,
 * so all then count those of a single chunk.
 */
PORTABLE struct channel_counters progress_counters(const struct task_view *view,
                                                   const struct progress *progress)
{
    const struct schedule *schedule = view->schedule;
    struct channel_counters counters = view->task->counters;
    bool someone_ahead = progress->ahead || (progress->flags & POLL_BUFFERED);
    uint32_t barriers = someone_ahead ? schedule->depth : progress->barriers;

    counters.operations++;
    counters.backlog += progress->ahead;
    if (!schedule->is_ll)
        counters.parities ^= (barriers & 1) << PARITY_STAGING_SHIFT;
    if ((progress->iteration - schedule->depth) % 2 == 0)
        counters.parities ^= schedule->exchanges;
    return counters;
}
