/* Turns the symbolic operands of a step into addresses. */
#pragma once

#include "kernels/header.h"
#include "kernels/reduction.h"

/*
 * One source of a move. A copy takes each leg to its own destinations. A reduction takes all legs to the
 * destinations that they have in common, but for packets and pushes, where each leg has its own `published`.
 */
struct leg {
    const char *source;
    char *target;    /* or NULL */
    char *published; /* a staging slot, a peer's inbox or output, or NULL */
    uint64_t scalar; /* of the source's owner */
    uint32_t bytes;
    uint32_t from_packets;
};

/* What is needed beside the task to find a peer's memory. */
struct team_view {
    char *const *arenas;       /* by rank */
    const uint64_t *mailboxes; /* by member: what the last wait read, and this rank's own header */
};

/* A tag comes round again after 2^31 operations, so the owner wipes each inbox twice as often. */
PORTABLE uint32_t operation_packet_tag(uint64_t operation)
{
    return (uint32_t)operation | 0x80000000u;
}

PORTABLE bool operation_wipe_due(uint64_t operation)
{
    return ((uint32_t)(operation + 2) & 0x3fffffffu) < 2;
}

PORTABLE uint32_t packet_tag(const struct task *task)
{
    return operation_packet_tag(task->operation);
}

PORTABLE bool packet_wipe_due(const struct task *task)
{
    return operation_wipe_due(task->operation);
}

/* The offset of the inbox that `member` writes, in the arena of any other member. */
PORTABLE uint32_t packet_inbox(const struct task *task, uint32_t member)
{
    return arena_inbox(&task->layout, task->family, task->lane, task_rank_of(task, member), task_turn(task));
}

/* How much of that inbox this rank wipes when it is due. A sender has none: that one is for its receives. */
PORTABLE uint32_t packet_wipe_bytes(const struct task *task, uint32_t member)
{
    if (member == task->me || task->family == FAMILY_SEND)
        return 0;
    return arena_shape(&task->layout, task->family)->inbox_bytes;
}

PORTABLE uint32_t set_size(const struct task *task, uint32_t set)
{
    if (set == SET_ALL)
        return task->size;
    if (set == SET_OTHERS)
        return task->size - 1;
    if (set == SET_NON_ROOTS)
        return task->size - 1 - (task->me != task->root);
    return 1;
}

/* Peers are listed from this rank's successor on, so that the team does not all start on the same one. */
PORTABLE uint32_t set_member(const struct task *task, uint32_t set, uint32_t index)
{
    if (set == SET_ALL)
        return index;
    if (set == SET_ME || set == SET_ROOT)
        return set == SET_ME ? task->me : task->root;

    uint32_t member = task->me + 1 + index;
    uint32_t root = task->root > task->me ? task->root : task->root + task->size;
    if (set == SET_NON_ROOTS && member >= root)
        member++;
    return member >= task->size ? member - task->size : member;
}

/* A step is this many moves in a row, */
PORTABLE uint32_t step_moves(const struct task *task, const struct step *step)
{
    return step->kind == STEP_ADD ? set_size(task, step->over) : 1;
}

/* each of this many legs. */
PORTABLE uint32_t step_legs(const struct task *task, const struct step *step)
{
    return step->kind == STEP_ADD ? 2 : set_size(task, step->over);
}

/* enum reduce_op */
PORTABLE uint32_t step_op(const struct task *task, const struct step *step)
{
    return step->kind == STEP_ADD ? (uint32_t)REDUCE_SUM : task->work.signature.op;
}

PORTABLE uint32_t leg_member(const struct task *task, uint32_t symbol, uint32_t each)
{
    if (symbol == RANK_EACH)
        return each;
    return symbol == RANK_ROOT ? task->root : task->me;
}

/* The member whose data leg `index` of a copy or a reduction reads. */
PORTABLE uint32_t leg_owner(const struct task *task, const struct step *step, uint32_t index)
{
    return leg_member(task, step->source_owner, set_member(task, step->over, index));
}

PORTABLE uint32_t leg_block(const struct task *task, uint32_t symbol, uint32_t each)
{
    if (symbol == RANK_NONE)
        return 0;
    uint32_t member = leg_member(task, symbol, each);
    return member - (task->plan.blocks == BLOCKS_NON_ROOT_SLICES && member > task->root);
}

/* Where `owner` stages a chunk of `block`. Slots change with every signal. */
PORTABLE char *leg_slot(const struct task *task, const struct team_view *view, uint32_t owner, uint32_t block,
                        uint64_t signals)
{
    uint32_t rank = task_rank_of(task, owner);
    uint32_t reader = 0;
    if (task->family != FAMILY_COLLECTIVE) {
        reader = task_rank_of(task, 1);
        reader -= reader > rank;
    }
    return view->arenas[rank] +
           arena_slot(&task->layout, task->family, task->lane, reader, (uint32_t)signals & 1) +
           (size_t)block * task->work.chunk;
}

/* Where `reader` finds the packets of `buffer` that `writer` sends. Results follow inputs. */
PORTABLE char *leg_inbox(const struct task *task, const struct team_view *view, uint32_t writer,
                         uint32_t reader, uint32_t buffer)
{
    uint32_t part = buffer == BUFFER_IN ? 0 : PACKET_EXPANSION * task->work.chunk;
    return view->arenas[task_rank_of(task, reader)] + packet_inbox(task, writer) + part;
}

PORTABLE const char *leg_source(const struct task *task, const struct cursor *cursor,
                                const struct team_view *view, uint32_t buffer, uint32_t owner, uint32_t block,
                                uint64_t offset)
{
    if (owner == task->me && buffer != BUFFER_TEMP)
        return (buffer == BUFFER_IN ? task->work.in : task->work.out) + offset;
    if (task->plan.packets)
        return leg_inbox(task, view, owner, task->me, buffer);
    if (buffer != BUFFER_TEMP) {
        uint64_t lent = HEADER_VALUE(view->mailboxes[owner * MAILBOX_WORDS + WORD_IN + buffer - BUFFER_IN]);
        if (lent)
            return (const char *)(lent + offset);
    }
    return leg_slot(task, view, owner, block, cursor->signals - 1);
}

PORTABLE char *leg_published(const struct task *task, const struct cursor *cursor,
                             const struct team_view *view, uint32_t buffer, uint32_t each, uint32_t block)
{
    if (buffer == BUFFER_NONE || (cursor->lent & BUFFER_BIT(buffer)))
        return NULL;
    if (!task->plan.packets)
        return leg_slot(task, view, task->me, block, cursor->signals);
    return each == task->me ? NULL : leg_inbox(task, view, task->me, each, buffer);
}

/* The bytes of `block` in the chunk that starts `done` bytes into the lane's span. */
PORTABLE uint32_t leg_bytes(const struct task *task, const struct cursor *cursor, uint32_t block,
                            uint64_t done)
{
    uint64_t start = least(block * task->work.stride + task->begin + done, task->work.total);
    return (uint32_t)least(least(cursor->chunk, task->length - done), task->work.total - start);
}

/* Leg `index` of move `move` of a step. A leg with nothing to do has no bytes. */
PORTABLE struct leg leg_resolve(const struct task *task, const struct cursor *cursor,
                                const struct team_view *view, const struct step *step, uint32_t move,
                                uint32_t index)
{
    uint32_t each = set_member(task, step->over, step->kind == STEP_ADD ? move : index);
    uint32_t owner = leg_member(task, step->source_owner, each);
    uint32_t block = leg_block(task, step->source_block, each);
    uint64_t done = (uint64_t)(cursor->iteration - step->lag) * cursor->chunk;
    uint64_t offset = block * task->work.stride + task->begin + done;
    struct leg leg = {NULL, NULL, NULL, 0, leg_bytes(task, cursor, block, done), 0};
    if (leg.bytes == 0)
        return leg;

    if (step->kind == STEP_ADD && index == 1)
        leg.source = task->work.bias + offset;
    else
        leg.source = leg_source(task, cursor, view, step->source, owner, block, offset);
    if (step->target != BUFFER_NONE)
        leg.target = task->work.out + leg_block(task, step->target_block, each) * task->work.stride +
                     task->begin + done;
    if (step->publish == BUFFER_OUT && cursor_pushes(cursor, task) && each != task->me)
        leg.published = (char *)(HEADER_VALUE(view->mailboxes[each * MAILBOX_WORDS + WORD_OUT]) + offset);
    else
        leg.published = leg_published(task, cursor, view, step->publish, each, block);
    leg.from_packets = task->plan.packets && owner != task->me;

    if (step->kind == STEP_REDUCE) {
        const uint64_t *header = view->mailboxes + (size_t)owner * MAILBOX_WORDS;
        leg.scalar = header[WORD_SCALAR_HIGH] << 32 | (uint32_t)header[WORD_SCALAR_LOW];
    } else if (step->kind == STEP_COPY) {
        if (leg.target == leg.source)
            leg.target = NULL;
        if (!leg.target && !leg.published)
            leg.bytes = 0;
    }
    return leg;
}
