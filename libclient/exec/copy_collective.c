/*
 * Runs a collective's schedule on the copy engines. Each move becomes copies, and each iteration ends with a
 * barrier of all ranks. The last one frees the staging buffers, so every operation starts with the first.
 */
#include <sys/param.h>

#include "kernels/operand.h"
#include "libclient/exec/copy.h"
#include "libclient/runtime/error.h"

/* Where nothing is staged, a smaller chunk would spend more time on barriers than on copies. */
enum { LEAST_DIRECT_CHUNK = 16 << 20 };

static ncclResult_t collective_begin(struct copy_executor *copier, struct copy_queue *queue)
{
    struct task *task = &copier->task;

    *task = (struct task){.work = *queue->work, .layout = copier->planner.layout};
    if (!planner_plan(&copier->planner, &task->work, 1))
        return error_from_errno("cannot allocate a schedule");
    task->work.direct_chunk = MAX(task->work.direct_chunk, LEAST_DIRECT_CHUNK);
    task_place(task, &task->work, task->layout.ranks, copier->planner.rank, 0);
    copier->progress = (struct progress){0};
    progress_start(&copier->progress, task);
    copy_work_begin(copier, queue, task->size > 1, task->work.schedule->staged);
    return ncclSuccess;
}

/* Gives the schedule what a kernel would learn from its peers' headers. */
static void headers_make(struct copy_executor *copier, const struct copy_queue *queue)
{
    bool is_zero_copy = queue->vote == VOTE_ZERO_COPY;

    copier->progress.zero_copy = is_zero_copy ? copier->task.work.schedule->staged : 0;
    for (uint32_t member = 0; member < copier->task.size; member++)
        for (uint32_t buffer = 0; buffer < 2; buffer++)
            copier->mailboxes[member * MAILBOX_WORDS + WORD_IN + buffer] =
                is_zero_copy ? copy_work_address(copier, queue, member, buffer) : 0;
}

static void moves_enqueue(struct copy_executor *copier, const struct task_view *view)
{
    const struct schedule_operand *entries = schedule_operands(view->schedule);

    for (uint32_t index = 0; index < view->schedule->operand_count; index++) {
        const struct operand operand =
            operand_resolve(view, &copier->progress, entries + index, copier->progress.iteration, 0);
        if (operand.staged)
            stream_copy(copier->branches, operand.staged, operand.source, operand.bytes);
        if (operand.target)
            stream_copy(copier->branches, operand.target, operand.source, operand.bytes);
    }
}

/* A peer writes the same word again only after this rank's next barrier, which follows the reset. */
static void barrier_enqueue(struct copy_executor *copier, uint64_t tag, uint32_t barrier)
{
    struct stream_writer *stream = copier->branches;
    uint32_t me = copier->task.me, size = copier->task.size;
    struct rank_flags *own = &copier->device_flags[me];

    copy_position_set(copier, 0, COPY_POSITION(tag, barrier));
    for (uint32_t step = 1; step < size; step++)
        stream_write(stream, &copier->device_flags[(me + step) % size].barriers[barrier][me], tag);
    for (uint32_t step = 1; step < size; step++)
        stream_await(stream, &own->barriers[barrier][(me + step) % size], tag);
    if (barrier == COPY_LAST_BARRIER)
        stream_await(stream, &own->spoiled, 0);
    copy_position_set(copier, 0, 0);
    for (uint32_t step = 1; step < size; step++)
        stream_write(stream, &own->barriers[barrier][(me + step) % size], 0);
}

ncclResult_t copy_collective_advance(struct copy_executor *copier, struct copy_queue *queue)
{
    struct progress *progress = &copier->progress;

    if (!queue->has_begun)
        TRY(collective_begin(copier, queue));

    const struct task_view view = {&copier->task, copier->task.work.schedule, copier->arenas,
                                   copier->mailboxes, NULL};
    if (!copy_work_is_settled(copier, queue, view.schedule->staged))
        return ncclSuccess;
    if (progress->iteration == 0)
        headers_make(copier, queue);
    moves_enqueue(copier, &view);
    if (progress_is_last(&view, progress)) {
        barrier_enqueue(copier, queue->tag, COPY_LAST_BARRIER);
        queue->has_begun = false;
        queue->work++;
    } else {
        barrier_enqueue(copier, queue->tag, progress->iteration % 2);
        (void)progress_reach_barrier(&view, progress);
        progress_advance(&view, progress, queue->vote == VOTE_ZERO_COPY ? POLL_IN_PLACE : POLL_STAGES);
    }
    return copier->branches->result;
}
