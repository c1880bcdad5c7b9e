/* Turns the operands of a schedule into addresses. */
#pragma once

#include "kernels/header.h"
#include "kernels/net/layout.h"

enum operand_flag {
    OPERAND_FROM_LL = 1,
    OPERAND_TO_LL = 2,     /* what it stages */
    OPERAND_UNALIGNED = 4, /* for 16-byte accesses; LL counts as that */
    OPERAND_HAS_TAIL = 8,  /* its size is no multiple of 16 */
    OPERAND_HAS_TARGET = 16,
    OPERAND_STAGES = 32,
};

/* One that has nothing to do is all zeros. */
struct operand {
    const char *source;
    char *target;    /* or NULL */
    char *staged;    /* a staging buffer, the send buffer, a peer's LL buffer or output, or NULL */
    uint64_t scalar; /* of the source's owner, or the weight of a partial result */
    uint32_t bytes;  /* of the source */
    uint16_t flags;
    uint16_t member; /* the source's owner */
};

/* Those that follow from its addresses and its size. */
PORTABLE uint32_t operand_flags(const struct operand *operand)
{
    uintptr_t all = (uintptr_t)operand->source | (uintptr_t)operand->target | (uintptr_t)operand->staged;
    return (all % 16 ? OPERAND_UNALIGNED : 0) | (operand->bytes % 16 ? OPERAND_HAS_TAIL : 0) |
           (operand->target ? OPERAND_HAS_TARGET : 0) | (operand->staged ? OPERAND_STAGES : 0);
}

/* A flag comes round again after 2^31 operations, so the owner wipes each LL buffer twice as often. */
PORTABLE uint32_t ll_flag(uint64_t operation)
{
    return (uint32_t)operation | 0x80000000u;
}

PORTABLE bool ll_wipe_due(uint64_t operation)
{
    return ((uint32_t)(operation + 2) & 0x3fffffffu) < 2;
}

/* The LL buffer that `writer` fills for `reader`. */
PORTABLE char *ll_buffer(const struct task_view *view, uint32_t writer, uint32_t reader)
{
    const struct task *task = view->task;
    return view->arenas[task_rank_of(task, reader)] + arena_ll(&task->layout, task->family, task->channel,
                                                               task_rank_of(task, writer),
                                                               (uint32_t)task->counters.operations & 1);
}

/* How much of a member's LL buffer this rank wipes. A sender has none: that one is for its receives. */
PORTABLE uint32_t ll_wipe_bytes(const struct task *task, uint32_t member)
{
    if (member == task->me || task->family == FAMILY_SEND)
        return 0;
    return arena_shape(&task->layout, task->family)->ll_bytes;
}

/* Which chunk of which row is being resolved. */
struct position {
    uint32_t chunk, row;
    uint64_t done; /* bytes of the span before the chunk */
};

/* Results follow inputs. */
PORTABLE char *location_ll(const struct task_view *view, struct block_ref at, uint32_t writer,
                           uint32_t reader)
{
    return ll_buffer(view, writer, reader) +
           (at.buffer == BUFFER_IN ? 0 : LL_EXPANSION * view->task->work.chunk);
}

PORTABLE char *location_staging(const struct task_view *view, struct block_ref at, struct position position,
                                uint32_t parity)
{
    const struct task *task = view->task;
    uint32_t rank = task_rank_of(task, at.holder), reader = 0;

    if (task->family != FAMILY_COLLECTIVE) {
        reader = task_rank_of(task, 1);
        reader -= reader > rank;
    }
    return view->arenas[rank] + arena_staging(&task->layout, task->family, task->channel, reader, parity) +
           (size_t)(at.cell + position.row) * task->work.chunk;
}

/* The offset in the pool. */
PORTABLE uint64_t location_net(const struct task_view *view, struct block_ref at, struct position position)
{
    const struct task *task = view->task;
    uint32_t parity = ((task->counters.parities >> at.exchange) + position.chunk) & 1;

    return network_buffer(&view->port->layout, task->channel, parity) + (uint64_t)at.block * NET_REGION_UNIT +
           (uint64_t)(at.cell + position.row * (at.holder + 1)) * task->work.net_cell *
               (at.wide ? task->work.widening : 1);
}

/* The offset in one of the caller's buffers. */
PORTABLE uint64_t location_offset(const struct task_view *view, struct block_ref at, struct position position)
{
    uint32_t block = view->port && at.listed ? view->port->topology.order[at.block + position.row] : at.block;
    return block * view->task->work.stride + view->task->begin + position.done;
}

PORTABLE bool location_is_direct(const struct task_view *view, struct block_ref at)
{
    return view->port && (view->task->work.direct & BUFFER_BIT(at.direct));
}

/* The offset in the caller's buffer that a region stands for. Its cells are the blocks of this rail's ranks
 * if it is `listed`, and otherwise make up a chunk of the rail's slice. */
PORTABLE uint64_t location_direct(const struct task_view *view, struct block_ref at, struct position position)
{
    const struct task *task = view->task;
    uint64_t within = at.listed ? 0 : (uint64_t)at.cell * task->work.net_cell;

    at.block = at.listed ? task->me * view->port->topology.nodes + at.cell + at.skips : task->me;
    return location_offset(view, at, position) + within;
}

/* An input in the send buffer at `offset` has only this channel's span of each block. */
PORTABLE char *location_buffered(const struct task_view *view, uint32_t owner, uint64_t offset,
                                 struct block_ref at, struct position position)
{
    const struct task *task = view->task;
    return view->arenas[task_rank_of(task, owner)] + offset + at.block * task->work.span + position.done;
}

PORTABLE char *location_own(const struct task_view *view, struct block_ref at, struct position position)
{
    const struct work *work = &view->task->work;

    if (location_is_direct(view, at))
        return (char *)(at.direct == BUFFER_IN ? work->in : work->out) + location_direct(view, at, position);
    if (view->port && at.buffer == BUFFER_NET)
        return view->port->pool + location_net(view, at, position);
    const char *buffer = at.buffer == BUFFER_IN ? work->in : at.buffer == BUFFER_OUT ? work->out : work->bias;
    return (char *)buffer + location_offset(view, at, position);
}

PORTABLE void operand_find_source(const struct task_view *view, const struct progress *progress,
                                  struct block_ref at, struct position position, struct operand *operand)
{
    const struct task *task = view->task;
    const uint64_t *header = view->mailboxes + (size_t)at.member * MAILBOX_WORDS;
    uint64_t address = at.buffer > BUFFER_OUT ? 0 : HEADER_VALUE(header[WORD_IN + at.buffer - BUFFER_IN]);

    if (at.member == task->me && at.buffer != BUFFER_TEMP) {
        operand->source = location_own(view, at, position);
    } else if (address && (header[WORD_CALL] >> CALL_FLAGS_SHIFT & POLL_BUFFERED)) {
        operand->source = location_buffered(view, at.member, address, at, position);
    } else if (address) {
        operand->source = (const char *)(address + location_offset(view, at, position));
    } else if (view->schedule->is_ll) {
        operand->source = location_ll(view, at, at.member, task->me);
        operand->flags |= OPERAND_FROM_LL | OPERAND_UNALIGNED;
    } else {
        operand->source = location_staging(view, at, position, progress_staging_parity(task, progress) ^ 1);
    }
}

PORTABLE void operand_find_staged(const struct task_view *view, const struct progress *progress,
                                  struct block_ref at, struct position position, struct operand *operand)
{
    const struct task *task = view->task;

    if (progress->buffered) {
        operand->staged = location_buffered(view, task->me, progress->buffered, at, position);
    } else if (view->schedule->is_ll) {
        operand->staged = at.member == task->me ? NULL : location_ll(view, at, task->me, at.member);
        operand->flags |= OPERAND_TO_LL | OPERAND_UNALIGNED;
    } else if (at.buffer == BUFFER_OUT && at.member != task->me &&
               progress_pushes(progress, view->schedule)) {
        uint64_t address = HEADER_VALUE(view->mailboxes[at.member * MAILBOX_WORDS + WORD_OUT]);
        operand->staged = (char *)(address + location_offset(view, at, position));
    } else if (!(progress->zero_copy & BUFFER_BIT(at.buffer))) {
        operand->staged = location_staging(view, at, position, progress_staging_parity(task, progress));
    }
}

/* The bytes of elements in a chunk of block `slice`. */
PORTABLE uint32_t chunk_bytes(const struct task *task, const struct progress *progress, uint32_t slice,
                              uint64_t done)
{
    uint64_t start = least(slice * task->work.stride + task->begin + done, task->work.total);
    return (uint32_t)least(least(progress->chunk, task->length - done), task->work.total - start);
}

/* How much of a run that begins `before` bytes into a chunk lies within it. */
PORTABLE uint32_t run_bytes(uint32_t chunk, uint32_t before, uint32_t run)
{
    return (uint32_t)least(run, chunk - least(chunk, before));
}

PORTABLE uint32_t operand_bytes(const struct task_view *view, const struct progress *progress,
                                const struct schedule_operand *entry, uint64_t done)
{
    uint32_t chunk = chunk_bytes(view->task, progress, entry->slice, done);
    uint32_t run = entry->cells * view->task->work.net_cell;

    if (!view->port || !entry->is_run)
        return chunk;
    return entry->piece ? run_bytes(chunk, (entry->piece - 1) * run, run) : run;
}

/* `iteration` is the current one, or during a wait that is not the first, the next. */
PORTABLE struct operand operand_resolve(const struct task_view *view, const struct progress *progress,
                                        const struct schedule_operand *entry, uint32_t iteration,
                                        uint32_t row)
{
    const struct task *task = view->task;
    const struct operand none = {NULL, NULL, NULL, 0, 0, 0, 0};
    const struct position position = {iteration - entry->lag, row,
                                      (uint64_t)(iteration - entry->lag) * progress->chunk};
    uint32_t excluded =
        progress->zero_copy & BUFFER_BIT(BUFFER_IN) ? WHEN_INPUT_STAGED : WHEN_INPUT_ZERO_COPY;
    struct operand operand = none;

    if (!lag_is_active(view, progress, iteration, entry->lag) || entry->when == excluded ||
        row >= entry->cells)
        return none;
    operand.bytes = operand_bytes(view, progress, entry, position.done);
    if (operand.bytes == 0)
        return none;
    operand_find_source(view, progress, entry->source, position, &operand);
    if (entry->target.buffer)
        operand.target = location_own(view, entry->target, position);
    if (entry->staged.buffer)
        operand_find_staged(view, progress, entry->staged, position, &operand);
    if (entry->is_copy && operand.target == operand.source)
        operand.target = NULL;
    if (!operand.target && !operand.staged)
        return none;

    operand.bytes *= view->port && entry->source.wide ? task->work.widening : 1;
    operand.member = entry->source.member;
    operand.scalar = entry->weight ? (uint64_t)entry->weight
                     : entry->source.member == task->me
                         ? task->scalar
                         : header_scalar(view->mailboxes + operand.member * MAILBOX_WORDS);
    operand.flags |= (uint16_t)operand_flags(&operand);
    return operand;
}

/*
 * What a move does to its operands; one of a single source that nothing scales is a copy. Between nodes the
 * partial results of an average are means, so that they can neither overflow nor underflow. Integers carry
 * their wrapped sum, and only the last step divides.
 */
PORTABLE struct reduction move_reduction(const struct task_view *view, const struct move *move)
{
    const struct work *work = &view->task->work;
    const struct schedule_operand *first = schedule_operands(view->schedule) + move->first;
    struct reduction reduction = {work->signature.type, work->signature.op, move->count, 0, CONVERT_NOTHING};

    if (move->kind == MOVE_ADD || (move->kind == MOVE_COMBINE && reduction.op == REDUCE_PREMUL_SUM))
        reduction.op = REDUCE_SUM;
    if (view->port && reduction.op == REDUCE_AVG && reduction.type < TYPE_F16 && first->target.wide)
        reduction.op = REDUCE_SUM;
    if (view->port && reduction.op == REDUCE_AVG && move->kind == MOVE_COMBINE)
        reduction.population = move->population;
    if (view->port && work->widening > 1 && first->source.wide != first->target.wide)
        reduction.conversion = first->source.wide ? CONVERT_FROM_F32 : CONVERT_TO_F32;
    else if (view->port && work->widening > 1 && first->source.wide)
        reduction.type = TYPE_F32;
    if (move->kind == MOVE_COPY)
        reduction.conversion = CONVERT_NOTHING;
    if (move->kind == MOVE_COPY ||
        (move->count == 1 && reduction.op != REDUCE_PREMUL_SUM && !reduction.conversion))
        reduction.sources = 0;
    return reduction;
}

/* Whether each operand of a reduction stages the result in a place of its own. */
PORTABLE bool move_stages_each(const struct task_view *view, const struct progress *progress,
                               const struct move *move)
{
    return move->stages_each || (move->stages && progress_pushes(progress, view->schedule));
}
