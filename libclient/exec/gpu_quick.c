/* Resolves small works into the addresses of a quick launch, through the same legs as the executors. */
#include "kernels/leg.h"
#include "libclient/exec/gpu.h"

static bool task_fits(const struct task *task)
{
    const struct work *work = &task->work;

    return task->plan.packets && task->plan.blocks == BLOCKS_OF_COUNT && task->size <= QUICK_MAX_MEMBERS &&
           work->span <= QUICK_MAX_SPAN &&
           ((uintptr_t)work->in | (uintptr_t)work->out | work->stride) % 4 == 0 &&
           work->signature.op != REDUCE_PREMUL_SUM;
}

static bool signature_sums_floats(const struct signature *signature)
{
    return (signature->op == REDUCE_SUM || signature->op == REDUCE_AVG) &&
           (signature->type == TYPE_F32 || signature->type == TYPE_BF16 || signature->type == TYPE_F16);
}

static void step_resolve(struct quick_task *quick, const struct task *task, const struct team_view *view,
                         const struct cursor *cursor, const struct step *step)
{
    for (uint32_t index = 0; index < step_legs(task, step); index++) {
        struct leg leg = leg_resolve(task, cursor, view, step, 0, index);
        if (leg.published) {
            struct quick_member *reader = &quick->members[set_member(task, step->over, index)];
            reader->offered = leg.source;
            reader->offered_to = leg.published;
        } else if (leg.bytes) {
            struct quick_member *owner = &quick->members[leg_owner(task, step, index)];
            owner->taken = leg.source;
            owner->taken_to = leg.target;
        }
    }
    quick->sums |= step->kind == STEP_REDUCE;
}

static bool task_resolve(struct quick_task *quick, const struct engine *engine, const struct work *work)
{
    static const uint64_t no_headers[QUICK_MAX_MEMBERS * MAILBOX_WORDS];
    const struct launch_context *context = &engine->launch.context;
    const struct team_view view = {engine->arenas, no_headers};
    struct task task = {.work = *work, .plan = engine->plans[work->plan], .layout = context->layout};

    task_place(&task, work, task.layout.ranks, context->rank, 0);
    if (!task_fits(&task))
        return false;
    *quick = (struct quick_task){
        .channel = context->channels + work_channel(work, &task.layout, 0),
        .call = header_call(&task),
        .ranks = task.layout.ranks,
        .inbox_bytes = arena_shape(&task.layout, task.family)->inbox_bytes,
        .size = (uint8_t)task.size,
        .me = (uint8_t)task.me,
        .work = *work,
    };
    for (uint32_t member = 0; member < task.size; member++) {
        quick->members[member].mailbox_to =
            (uint64_t *)(view.arenas[task_rank_of(&task, member)] + mailbox_to_peers(&task));
        quick->members[member].mailbox_from =
            (uint64_t *)(view.arenas[task.rank] + mailbox_from(&task, member));
    }

    struct cursor cursor = cursor_start(&task, 0, 0);
    for (const struct step *step; (step = cursor_seek(&cursor, &task)); cursor.step++) {
        if (step->kind == STEP_WAIT)
            quick->wait_step = (uint8_t)cursor.step;
        else
            step_resolve(quick, &task, &view, &cursor, step);
    }
    return !quick->sums || signature_sums_floats(&work->signature);
}

bool gpu_quick_prepare(struct engine *engine, const struct work *works)
{
    const struct launch *launch = &engine->launch;
    struct quick_launch *quick = &engine->quick_launch;
    uint32_t lanes = 0;

    if (launch->work_count > QUICK_MAX_WORKS || launch->work_count != launch->queue_count)
        return false;
    for (uint32_t index = 0; index < launch->work_count; index++) {
        lanes += works[index].lanes;
        if (lanes > launch->blocks || !engine->plans[works[index].plan].packets ||
            !task_resolve(&quick->tasks[index], engine, &works[index]))
            return false;
    }
    quick->completed = launch->completed;
    quick->work_count = launch->work_count;
    quick->queue_count = launch->queue_count;
    quick->blocks = launch->blocks;
    quick->context = launch->context;
    return true;
}
