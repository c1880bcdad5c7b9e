/*
 * A task is one lane of one work on one rank. This header says which step a task takes next; with header.h
 * and leg.h it is the whole meaning of a plan, shared by the CPU executor, the GPU executor and the plan
 * checker.
 */
#pragma once

#include "kernels/arena.h"
#include "kernels/plan.h"
#include "kernels/reduction.h"
#include "kernels/work.h"

/* A team's *members* are the ranks of the node for a collective, and the sender and the receiver for a
 * transfer. */
struct task {
    struct work work;
    struct plan plan;
    struct arena_layout layout;
    uint32_t rank; /* within the node */
    uint32_t lane;
    uint32_t family;
    uint32_t size, me, root; /* of the team */
    uint64_t begin, length;  /* the lane's part of each block */
    uint64_t count;          /* as headers carry it */
    uint64_t operation;      /* how many the channel has finished */
};

/* What an executor keeps of a task while it runs another. */
struct cursor {
    uint64_t signals;
    uint32_t iteration, step;
    uint32_t chunk;
    uint32_t lent; /* BUFFER_BITs of this rank */
    uint32_t news; /* what the team's headers said: enum header_news, 0 until all have come */
};

enum header_news {
    NEWS_HEARD = 1,
    NEWS_LENDS = 2,
    NEWS_STAGES = 4,
    NEWS_MISSING = 8,
    NEWS_MISMATCH = 16,
    NEWS_GAVE_UP = 32,
};

PORTABLE uint64_t least(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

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

/* The index of the channel_state for a lane of `work`. */
PORTABLE uint32_t work_channel(const struct work *work, const struct arena_layout *layout, uint32_t lane)
{
    uint32_t family = work_family(work);
    return arena_channel(layout, family, lane, family == FAMILY_COLLECTIVE ? 0 : work->signature.root);
}

/* Fills in what follows from `work`, `rank` and `lane`. The caller sets task->work, plan, layout and
 * operation. */
PORTABLE void task_place(struct task *task, const struct work *work, uint32_t ranks, uint32_t rank,
                         uint32_t lane)
{
    uint32_t family = work_family(work);
    bool collective = family == FAMILY_COLLECTIVE;
    uint64_t begin = least(lane * work->span, work->stride);

    task->rank = rank;
    task->lane = lane;
    task->family = family;
    task->size = collective ? ranks : work->signature.root == rank ? 1 : 2;
    task->me = collective ? rank : family == FAMILY_RECV;
    task->root = collective ? work->signature.root : 0;
    task->count = signature_compared_count(&work->signature);
    task->begin = begin;
    task->length = least(work->span, work->stride - begin);
}

PORTABLE uint32_t task_rank_of(const struct task *task, uint32_t member)
{
    if (task->family == FAMILY_COLLECTIVE)
        return member;
    return member == task->me ? task->rank : task->work.signature.root;
}

PORTABLE uint32_t task_turn(const struct task *task)
{
    return (uint32_t)task->operation & 1;
}

/* The buffers of this rank that peers will read. */
PORTABLE uint32_t task_published(const struct task *task)
{
    return task->plan.published[task->me == task->root];
}

PORTABLE struct cursor cursor_start(const struct task *task, uint64_t signals, uint32_t lent)
{
    struct cursor cursor = {signals, 0, 0, task->work.chunk, lent, 0};
    return cursor;
}

/* Even an empty operation has its first chunk, since it must exchange headers. */
PORTABLE bool cursor_has_chunk(const struct cursor *cursor, const struct task *task, uint32_t index)
{
    return index == 0 || (uint64_t)index * cursor->chunk < task->length;
}

PORTABLE bool cursor_pushes(const struct cursor *cursor, const struct task *task)
{
    return task->plan.pushes && cursor->news && !(cursor->news & NEWS_STAGES);
}

PORTABLE uint32_t cursor_depth(const struct cursor *cursor, const struct task *task)
{
    return task->plan.depth - cursor_pushes(cursor, task);
}

PORTABLE bool task_runs(const struct task *task, const struct step *step)
{
    return step->runs_on == SET_ALL || (step->runs_on == SET_ROOT) == (task->me == task->root);
}

PORTABLE bool cursor_in_last_iteration(const struct cursor *cursor, const struct task *task)
{
    uint32_t next = cursor->iteration + 1, depth = cursor_depth(cursor, task);
    return next > depth && !cursor_has_chunk(cursor, task, next - depth);
}

PORTABLE bool cursor_takes(const struct cursor *cursor, const struct task *task, const struct step *step)
{
    if (step->when == WHEN_GUARDING)
        return (cursor->news & NEWS_LENDS) || !cursor_in_last_iteration(cursor, task);
    if (!task_runs(task, step) || step->lag > cursor_depth(cursor, task))
        return false;
    if (step->target == BUFFER_NONE && (cursor->lent & BUFFER_BIT(step->publish)))
        return false;
    return cursor->iteration >= step->lag && cursor_has_chunk(cursor, task, cursor->iteration - step->lag);
}

/* The step to take now, or NULL at the end. Once it has been taken, the executor increments cursor->step. */
PORTABLE const struct step *cursor_seek(struct cursor *cursor, const struct task *task)
{
    for (;;) {
        for (; cursor->step != task->plan.step_count; cursor->step++)
            if (cursor_takes(cursor, task, &task->plan.steps[cursor->step]))
                return &task->plan.steps[cursor->step];
        if (cursor_in_last_iteration(cursor, task))
            return NULL;
        cursor->iteration++;
        cursor->step = 0;
    }
}

/* For use at a wait of the first iteration. The executor's next increment gives the first step again. */
PORTABLE void cursor_restart(struct cursor *cursor)
{
    cursor->step = UINT32_MAX;
}

/* What this rank's own header adds to the news. */
PORTABLE uint32_t cursor_own_news(const struct cursor *cursor, const struct task *task)
{
    return (cursor->lent ? NEWS_LENDS : 0) | (task_published(task) & ~cursor->lent ? NEWS_STAGES : 0);
}

/*
 * Ends a wait. The first one comes before anything but publishing, so if nobody stages, no data has moved yet
 * and the whole team can still switch to larger chunks.
 */
PORTABLE void cursor_hear(struct cursor *cursor, const struct task *task, uint32_t news)
{
    cursor->news = news | NEWS_HEARD;
    if (!(news & NEWS_STAGES))
        cursor->chunk = task->work.direct_chunk;
}
