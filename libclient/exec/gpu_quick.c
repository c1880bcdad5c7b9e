/* Prepares the fast path ("quick") kernel's argument, by resolving each step's operands ("legs") to addresses
 * on the host. Packets are the LL protocol, and barriers the Simple protocol. */
#include <string.h>

#include "kernels/leg.h"
#include "libclient/exec/gpu.h"

static bool signature_sums_floats(const struct signature *signature)
{
    return (signature->op == REDUCE_SUM || signature->op == REDUCE_AVG) &&
           (signature->type == TYPE_F32 || signature->type == TYPE_BF16 || signature->type == TYPE_F16);
}

static void packets_add_step(struct quick_task *quick, const struct task *task, const struct team_view *view,
                             const struct cursor *cursor, const struct step *step)
{
    for (uint32_t index = 0; index < step_legs(task, step); index++) {
        struct leg leg = leg_resolve(task, cursor, view, step, 0, index);
        uint32_t member = leg.published ? set_member(task, step->over, index) : leg_owner(task, step, index);
        struct quick_packets *each = &quick->members[member];
        uint8_t bit = leg.bytes ? (uint8_t)(1 << member) : 0;

        *(leg.from_packets ? &each->taken : &each->offered) = leg.source;
        *(leg.from_packets ? &quick->awaits : &quick->reads) |= bit;
        *(leg.published ? &each->offered_to : &each->taken_to) = leg.published ? leg.published : leg.target;
        *(leg.published ? &quick->offers : &quick->takes) |= bit;
    }
    quick->sums |= step->kind == STEP_REDUCE;
}

static bool packets_resolve(struct quick_task *quick, const struct task *task, const struct team_view *view)
{
    const struct work *work = &task->work;
    struct cursor cursor = cursor_start(task, 0, 0);

    if (task->plan.blocks != BLOCKS_OF_COUNT || work->span > QUICK_MAX_PACKET_SPAN ||
        ((uintptr_t)work->in | (uintptr_t)work->out | work->stride) % 4)
        return false;
    quick->box_bytes = arena_shape(&task->layout, task->family)->inbox_bytes;
    for (const struct step *step; (step = cursor_seek(&cursor, task)); cursor.step++) {
        if (step->kind == STEP_WAIT)
            quick->wait_step = (uint8_t)cursor.step;
        else
            packets_add_step(quick, task, view, &cursor, step);
    }
    return !quick->sums || signature_sums_floats(&work->signature);
}

static uint8_t address_word(const struct task *task, uint32_t member, uint32_t buffer)
{
    if (member == task->me || buffer == BUFFER_TEMP)
        return 0;
    return (uint8_t)(member * MAILBOX_WORDS + WORD_IN + buffer - BUFFER_IN);
}

/* A source is read from the previous signal's slot, so `signals = 1` gives the addresses for even chunks. */
static void barriers_add_step(struct quick_task *quick, const struct task *task, const struct team_view *view,
                              const struct step *step)
{
    const struct cursor cursor = {.signals = 1, .iteration = step->lag, .chunk = task->work.chunk};
    struct quick_leg *legs = quick->legs + (size_t)quick->move_count * QUICK_MAX_MEMBERS;
    uint8_t count = 0;

    memset(legs, 0, QUICK_MAX_MEMBERS * sizeof(*legs));
    for (uint32_t index = 0; index < step_legs(task, step); index++) {
        struct leg leg = leg_resolve(task, &cursor, view, step, 0, index);
        uint32_t owner = leg_owner(task, step, index);
        uint64_t offset =
            leg_block(task, step->source_block, set_member(task, step->over, index)) * task->work.stride;
        if (!leg.bytes)
            continue;
        legs[count++] = (struct quick_leg){
            .source = leg.source,
            .target = leg.target,
            .published = leg.published ? leg.published - quick->box_bytes : NULL,
            .block_offset = offset,
            .block_bytes = least(task->work.stride, task->work.total - offset),
            .from_slot = owner != task->me || step->source == BUFFER_TEMP,
            .source_word = address_word(task, owner, step->source),
            .push_word =
                task->plan.pushes && step->kind == STEP_REDUCE ? address_word(task, owner, BUFFER_OUT) : 0,
            .publish = step->publish,
            .lag = step->lag,
        };
    }
    quick->moves[quick->move_count++] =
        (struct quick_move){count, step->kind == STEP_REDUCE, step->publish != BUFFER_NONE, 0};
}

/* If a rank both stages its input and copies it to its own output, do both with one read. */
static void barriers_join_own_copy(struct quick_task *quick)
{
    struct quick_leg *offer = quick->legs, *copies = quick->legs + QUICK_MAX_MEMBERS;
    struct quick_move *move = &quick->moves[1];

    if (quick->move_count != 2 || quick->moves[0].legs != 1 || move->reduces)
        return;
    for (struct quick_leg *own = copies; own < copies + move->legs; own++) {
        if (own->from_slot || own->source != offer->source)
            continue;
        offer->target = own->target;
        own->if_lent = true;
        if (!quick->lendable) {
            *own = copies[--move->legs];
            copies[move->legs] = (struct quick_leg){0};
        }
        return;
    }
}

static bool barriers_resolve(struct quick_task *quick, const struct task *task, const struct team_view *view)
{
    if (task->size == 1)
        return false;
    quick->box_bytes = arena_shape(&task->layout, task->family)->slot_bytes;
    quick->depth = task->plan.depth;
    quick->pushes = task->plan.pushes;
    quick->published = (uint8_t)task_published(task);
    quick->lendable = (uint8_t)header_lendable(task);
    quick->first_rank = (uint8_t)(task_rank_of(task, !task->me) - !task->me);

    for (const struct step *step = task->plan.steps; step < task->plan.steps + task->plan.step_count;
         step++) {
        if (step->kind == STEP_WAIT)
            quick->wait_step = (uint8_t)(step - task->plan.steps);
        if (step->kind >= STEP_SIGNAL || !task_runs(task, step))
            continue;
        if (step->kind == STEP_ADD || quick->move_count == QUICK_MAX_MOVES)
            return false;
        barriers_add_step(quick, task, view, step);
    }
    barriers_join_own_copy(quick);
    return true;
}

static bool task_resolve(struct quick_task *quick, const struct engine *engine, const struct work *work)
{
    static const uint64_t no_headers[QUICK_MAX_MEMBERS * MAILBOX_WORDS];
    const struct launch_context *context = &engine->launch.context;
    const struct team_view view = {engine->arenas, no_headers};
    struct task task = {.work = *work, .plan = engine->plans[work->plan], .layout = context->layout};

    task_place(&task, work, task.layout.ranks, context->rank, 0);
    if (task.size > QUICK_MAX_MEMBERS || work->signature.op == REDUCE_PREMUL_SUM || work->is_ordered ||
        work->may_differ)
        return false;
    memset(quick, 0, offsetof(struct quick_task, work));
    quick->work = *work;
    quick->channel = context->channels + work_channel(work, &task.layout, 0);
    quick->count = task.count;
    quick->call = header_call(&task);
    quick->ranks = task.layout.ranks;
    quick->size = (uint8_t)task.size;
    quick->me = (uint8_t)task.me;
    quick->packets = task.plan.packets;
    for (uint32_t member = 0; member < task.size; member++) {
        quick->mailboxes[member].to =
            (uint64_t *)(view.arenas[task_rank_of(&task, member)] + mailbox_to_peers(&task));
        quick->mailboxes[member].from = (uint64_t *)(view.arenas[task.rank] + mailbox_from(&task, member));
    }
    return quick->packets ? packets_resolve(quick, &task, &view) : barriers_resolve(quick, &task, &view);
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
        if (lanes > launch->blocks || !task_resolve(&quick->tasks[index], engine, &works[index]))
            return false;
    }
    quick->completed = launch->completed;
    quick->work_count = launch->work_count;
    quick->queue_count = launch->queue_count;
    quick->blocks = launch->blocks;
    quick->context = launch->context;
    return true;
}
