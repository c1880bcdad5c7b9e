/*
 * Runs a batch in which some works use the copy engines. A stream does one thing at a time, so the batch is
 * cut into segments: the collectives in call order, and then the transfers. A transfer that a collective
 * depends on comes before that one. Each segment runs either on the copy engines or in a kernel.
 */
#include <stdlib.h>
#include <sys/param.h>

#include "ipc/status_departure.h"
#include "libclient/exec/copy.h"
#include "libclient/exec/gpu.h"
#include "libclient/exec/record.h"
#include "libclient/runtime/error.h"

ncclResult_t copy_executor_new(const struct engine_setup *setup, struct copy_executor **made)
{
    struct copy_executor *copier = calloc(1, sizeof *copier);

    if (!copier)
        return error_from_errno("cannot make a GPU engine");
    copier->layout = copy_layout_make(setup->planner);
    planner_init_for_copies(&copier->planner, setup->planner, &copier->layout);
    copier->arenas = setup->arenas;
    copier->regions = setup->regions;
    copier->status = setup->status;
    copier->device_status = setup->device_status;
    copier->flags = setup->flags;
    copier->device_flags = setup->device_flags;
    *made = copier;
    return ncclSuccess;
}

void copy_executor_free(struct copy_executor *copier, struct device *device)
{
    if (!copier)
        return;
    for (uint32_t branch = 0; branch < COPY_BRANCHES; branch++) {
        gpu_stream_free(device, copier->side_streams[0][branch]);
        gpu_stream_free(device, copier->side_streams[1][branch]);
    }
    planner_clear(&copier->planner);
    free(copier->works);
    free(copier);
}

bool batch_uses_copy_engines(const struct batch *batch)
{
    for (uint32_t index = 0; batch->works && index < batch->work_count; index++)
        if (batch->works[index].on_copy_engines)
            return true;
    return false;
}

void copy_calls_log(const struct batch *batch)
{
    struct copy_executor *copier = batch->engine->copier;

    if (!copier || !copier->planner.tuning.zero_ctas || work_family(batch->works) != FAMILY_COLLECTIVE)
        return;
    for (const struct work *work = batch->works; work < batch->works + batch->works->queue_end; work++) {
        uint64_t number = ++copier->logged_calls;
        RELAXED_STORE(&copier->flags[copier->planner.rank].calls[number % COPY_LOGGED_CALLS],
                      LOGGED_CALL(number, work->on_copy_engines, work->signature.kind));
    }
}

/* While works are sorted, `after` holds their segment and `before` their place in the batch. */
static int work_compare(const void *left, const void *right)
{
    const struct work *a = left, *b = right;
    return a->after != b->after ? (a->after > b->after) - (a->after < b->after)
                                : (int)(a->before - b->before);
}

/* Collectives come first in a batch. Those that depend on each other get a segment each. */
static void segments_cut(struct work *works, uint32_t count)
{
    for (uint32_t index = count; index-- > 0;) {
        struct work *work = &works[index];
        if (work_family(work) == FAMILY_COLLECTIVE)
            continue;
        work->after = work->is_ordered && work->before ? 2 * (work->before - 1) : 2 * count;
        if (index + 1 < work->queue_end)
            work->after = MIN(work->after, work[1].after);
    }
    for (uint32_t index = 0; index < count; index++) {
        struct work *work = &works[index];
        bool joins = index && !work->is_ordered && work->on_copy_engines == work[-1].on_copy_engines;
        if (work_family(work) == FAMILY_COLLECTIVE)
            work->after = joins ? work[-1].after : 2 * index + 1;
        work->before = index;
    }
    qsort(works, count, sizeof *works, work_compare);
}

/* Finds the next segment's end, and makes its works a batch that has no dependencies. */
static void segment_find(struct copy_executor *copier)
{
    struct work *works = copier->works + copier->first;
    uint32_t count = 1;

    while (copier->first + count < copier->count && works[count].after == works->after)
        count++;
    copier->end = copier->first + count;
    for (uint32_t index = count, end = count, queue = works[count - 1].queue_end; index-- > 0;) {
        struct work *work = &works[index];
        end = work->queue_end == queue ? end : index + 1;
        queue = work->queue_end;
        work->queue_end = end;
        work->is_ordered = work->is_part = false;
        work->after = work->before = 0;
        work->unfinished = 0;
    }
}

static ncclResult_t branch_fork(struct engine *engine, uint32_t branch)
{
    struct copy_executor *copier = engine->copier;
    void **stream = &copier->side_streams[copier->is_captured][branch];

    if (branch == 0 || (copier->forked >> branch & 1))
        return ncclSuccess;
    if (!*stream)
        TRY(gpu_stream_new(engine->device, stream));
    TRY(gpu_stream_follow(*stream, engine->stream, engine->join));
    stream_open(&copier->branches[branch], engine->stream_ops, *stream);
    copier->forked |= 1u << branch;
    return ncclSuccess;
}

/* A receive must not hold up a send, or the other way round, so each direction has streams of its own. */
static ncclResult_t segment_open(struct engine *engine)
{
    struct copy_executor *copier = engine->copier;
    const struct work *works = copier->works + copier->first;
    uint32_t count = copier->end - copier->first, queues[FAMILY_SENT] = {0};

    stream_open(copier->branches, engine->stream_ops, engine->stream);
    copier->forked = 0;
    for (uint32_t first = 0; first < count; first = works[first].queue_end) {
        uint32_t family = work_family(&works[first]);
        struct copy_queue *queue =
            &copier->queues[family][family == FAMILY_COLLECTIVE ? 0 : works[first].signature.root];
        queue->work = works + first;
        queue->end = works + works[first].queue_end;
        queue->has_begun = false;
        queue->branch =
            queues[family]++ % (COPY_BRANCHES / 2) + (family == work_family(works) ? 0 : COPY_BRANCHES / 2);
        copier->active[copier->active_count++] = queue;
        TRY(branch_fork(engine, queue->branch));
    }
    return ncclSuccess;
}

/* Every collective ends with a check that no peer has spoiled its data. Transfers share one. */
static ncclResult_t transfers_join(struct engine *engine)
{
    struct copy_executor *copier = engine->copier;

    copy_transfers_end(copier);
    for (uint32_t branch = 1; branch < COPY_BRANCHES; branch++) {
        if (!(copier->forked >> branch & 1))
            continue;
        TRY(stream_flush(&copier->branches[branch], NULL));
        TRY(stream_flush(copier->branches, NULL));
        TRY(gpu_stream_follow(engine->stream, copier->branches[branch].stream, engine->join));
    }
    copy_position_set(copier, 0, COPY_POSITION(copier->active[0]->tag, COPY_SLOTS));
    stream_await(copier->branches, &copier->device_flags[copier->planner.rank].spoiled, 0);
    copy_position_set(copier, 0, 0);
    return ncclSuccess;
}

/* The count is raised before any step is enqueued, so that a rank that dies meanwhile has work in flight. */
static void segment_record(const struct copy_executor *copier)
{
    struct status_page *status = copier->status;
    uint32_t count = copier->end - copier->first;
    struct launch_record record = works_summarise(copier->works + copier->first, count);

    record_begin_untimed(status, &record);
    __atomic_store_n(&status->enqueued, status->enqueued + count, __ATOMIC_RELEASE);
}

static ncclResult_t segment_advance(struct engine *engine)
{
    struct copy_executor *copier = engine->copier;
    bool has_transfers = work_family(copier->works + copier->first) != FAMILY_COLLECTIVE;

    TRY(has_transfers ? copy_transfers_advance(copier) : copy_collective_advance(copier, copier->active[0]));
    for (uint32_t index = 0; index < copier->active_count; index++)
        if (copier->active[index]->work != copier->active[index]->end)
            return ncclSuccess;
    if (has_transfers)
        TRY(transfers_join(engine));
    copier->active_count = 0;
    copier->first = copier->end;
    if (copier->is_captured)
        return stream_flush(copier->branches, NULL);
    stream_write(copier->branches, &copier->device_status->completed, copier->status->enqueued);
    return stream_flush(copier->branches, engine->order.event);
}

ncclResult_t copy_batch_begin(const struct batch *batch)
{
    struct copy_executor *copier = batch->engine->copier;

    TRY(stream_watch_add(&batch->engine->stream_watch));
    if (batch->work_count > copier->capacity) {
        struct work *larger = realloc(copier->works, batch->work_count * sizeof *larger);
        if (!larger)
            return error_from_errno("cannot allocate a launch");
        copier->works = larger;
        copier->capacity = batch->work_count;
    }
    for (uint32_t index = 0; index < batch->work_count; index++)
        copier->works[index] = batch->works[index];
    segments_cut(copier->works, batch->work_count);
    copier->count = batch->work_count;
    copier->first = copier->active_count = 0;
    copier->is_captured = batch->engine->capture.active;
    return ncclSuccess;
}

static ncclResult_t segment_begin(const struct batch *batch)
{
    struct copy_executor *copier = batch->engine->copier;
    struct batch segment = *batch;

    segment_find(copier);
    segment.works = copier->works + copier->first;
    segment.work_count = copier->end - copier->first;
    if (!segment.works->on_copy_engines) {
        copier->first = copier->end;
        return gpu_kernels_run(&segment);
    }
    if (!copier->is_captured)
        segment_record(copier);
    return segment_open(batch->engine);
}

/* Half of an operation cannot be taken back, so a failure to enqueue it fails the communicator. */
ncclResult_t copy_batch_advance(const struct batch *batch)
{
    struct copy_executor *copier = batch->engine->copier;
    ncclResult_t result = copier->active_count ? segment_advance(batch->engine) : segment_begin(batch);

    if (result != ncclSuccess) {
        status_set_error(copier->status, FAILURE_WORD(FAILURE_ABORTED, copier->planner.rank));
        copier->count = 0;
    }
    return result;
}
