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

/* One that has nothing to do has no bytes and no flags. */
struct operand {
    const char *source;
    char *target;    /* or NULL */
    char *staged;    /* a staging buffer, the send buffer, a peer's LL buffer or output, or NULL */
    uint64_t scalar; /* of the source's owner in a pre-multiplied sum, or the weight of a partial result */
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

/* In the first of the two buffers. */
PORTABLE char *location_staging(const struct task_view *view, struct block_ref at, struct position position)
{
    const struct task *task = view->task;
    uint32_t rank = task_rank_of(task, at.holder), reader = 0;

    if (task->family != FAMILY_COLLECTIVE) {
        reader = task_rank_of(task, 1);
        reader -= reader > rank;
    }
    return view->arenas[rank] + arena_staging(&task->layout, task->family, task->channel, reader, 0) +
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

/* The bytes of elements in this channel's part of block `slice`. */
PORTABLE uint64_t part_bytes(const struct task *task, uint32_t slice)
{
    uint64_t start = least(slice * task->work.stride + task->begin, task->work.total);
    return least(task->length, task->work.total - start);
}

/* And in one of its chunks. */
PORTABLE uint32_t chunk_bytes(const struct progress *progress, uint64_t part, uint64_t done)
{
    return (uint32_t)least(progress->chunk, part - least(done, part));
}

/* How much of a run that begins `before` bytes into a chunk lies within it. */
PORTABLE uint32_t run_bytes(uint32_t chunk, uint32_t before, uint32_t run)
{
    return (uint32_t)least(run, chunk - least(chunk, before));
}

/* The size of a source that may be in the network buffer. */
PORTABLE uint32_t net_source_bytes(const struct task *task, const struct schedule_operand *entry,
                                   uint32_t chunk)
{
    uint32_t run = entry->cells * task->work.net_cell;
    uint32_t bytes = !entry->is_run ? chunk
                     : entry->piece ? run_bytes(chunk, (entry->piece - 1) * run, run)
                                    : run;

    return bytes * (entry->source.wide ? task->work.widening : 1);
}

/*
 * What is known of an operand before its task starts. Within a node that serves for every chunk, so little is
 * left to do once the headers have come.
 */
struct placed_operand {
    char *source, *target, *staged; /* in the caller's buffers, or in the first staging buffer; or NULL */
    uint64_t offset;                /* of its block in a peer's buffers */
    uint64_t bytes;
    uint16_t source_word, push_word; /* of the mailboxes, which may give those buffers' addresses; or 0 */
    uint8_t lag;
    uint8_t when;       /* enum operand_condition */
    uint8_t staged_bit; /* the BUFFER_BIT of what it stages */
    uint8_t source_is_own : 1, is_copy : 1;
};

PORTABLE struct placed_operand operand_place(const struct task_view *view,
                                             const struct schedule_operand *entry, struct position position)
{
    const struct block_ref source = entry->source, staged = entry->staged;
    bool is_own = source.member == view->task->me && source.buffer != BUFFER_TEMP;
    bool may_be_zero_copy = !is_own && source.buffer <= BUFFER_OUT;
    bool may_push = staged.buffer == BUFFER_OUT && staged.member != view->task->me;
    const struct placed_operand placed = {
        is_own ? location_own(view, source, position) : location_staging(view, source, position),
        entry->target.buffer ? location_own(view, entry->target, position) : NULL,
        staged.buffer ? location_staging(view, staged, position) : NULL,
        is_own ? 0 : location_offset(view, source, position),
        part_bytes(view->task, entry->slice),
        (uint16_t)(may_be_zero_copy ? source.member * MAILBOX_WORDS + WORD_IN + source.buffer - BUFFER_IN
                                    : 0),
        (uint16_t)(may_push ? staged.member * MAILBOX_WORDS + WORD_OUT : 0),
        (uint8_t)entry->lag,
        (uint8_t)entry->when,
        (uint8_t)BUFFER_BIT(staged.buffer),
        is_own,
        entry->is_copy != 0,
    };
    return placed;
}

/* Puts LL buffers and send buffers in the place of staging buffers, and finds the scalar. */
PORTABLE void operand_amend(const struct task_view *view, const struct progress *progress,
                            const struct schedule_operand *entry, const struct placed_operand *placed,
                            struct position position, struct operand *operand)
{
    const struct task *task = view->task;
    const struct block_ref source = entry->source, staged = entry->staged;
    const uint64_t *header = view->mailboxes + (size_t)source.member * MAILBOX_WORDS;

    if (placed->source_word && (header[WORD_CALL] >> CALL_FLAGS_SHIFT & POLL_BUFFERED)) {
        operand->source =
            location_buffered(view, source.member, HEADER_VALUE(header[WORD_IN]), source, position);
    } else if (!placed->source_is_own && view->schedule->is_ll) {
        operand->source = location_ll(view, source, source.member, task->me);
        operand->flags |= OPERAND_FROM_LL | OPERAND_UNALIGNED;
    }
    if (staged.buffer && progress->buffered) {
        operand->staged = location_buffered(view, task->me, progress->buffered, staged, position);
    } else if (staged.buffer && view->schedule->is_ll) {
        operand->staged =
            staged.member == task->me ? NULL : location_ll(view, staged, task->me, staged.member);
        operand->flags |= OPERAND_TO_LL | OPERAND_UNALIGNED;
    }
    operand->scalar = entry->weight               ? (uint64_t)entry->weight
                      : source.member == task->me ? task->scalar
                                                  : header_scalar(header);
}

/* The condition that does not hold. */
PORTABLE uint32_t operand_excluded(const struct progress *progress)
{
    return progress->zero_copy & BUFFER_BIT(BUFFER_IN) ? WHEN_INPUT_STAGED : WHEN_INPUT_ZERO_COPY;
}

/* The operand of a chunk, `further` bytes after the placed one, if its peers stage everything. */
PORTABLE struct operand operand_advance(const struct task_view *view, const struct progress *progress,
                                        const struct placed_operand *placed, uint64_t done, uint64_t further)
{
    const struct task *task = view->task;
    uint32_t second = arena_shape(&task->layout, task->family)->staging_bytes;
    uint32_t filled = progress_staging_parity(task, progress) ? second : 0;
    uint32_t bytes = chunk_bytes(progress, placed->bytes, done);
    const struct operand operand = {
        placed->source + (placed->source_is_own ? further : second - filled),
        placed->target + (placed->target ? further : 0),
        placed->staged && !(progress->zero_copy & placed->staged_bit) ? placed->staged + filled : NULL,
        0,
        placed->when == operand_excluded(progress) ? 0 : bytes,
        0,
        0,
    };
    return operand;
}

/* Takes the addresses of the peers' buffers that it reads and pushes to, where those are not 0. */
PORTABLE void operand_share(struct operand *operand, uint64_t offset, uint64_t source, uint64_t pushed)
{
    operand->source = source ? (const char *)(source + offset) : operand->source;
    operand->staged = pushed ? (char *)(pushed + offset) : operand->staged;
}

PORTABLE void operand_finish(struct operand *operand, bool is_copy)
{
    operand->target = is_copy && operand->target == operand->source ? NULL : operand->target;
    operand->bytes = (uintptr_t)operand->target | (uintptr_t)operand->staged ? operand->bytes : 0;
    operand->flags = operand->bytes ? (uint16_t)(operand->flags | operand_flags(operand)) : 0;
}

/* Whether a task's operands may need operand_amend(), even if no input is buffered. */
PORTABLE bool task_needs_amending(const struct task_view *view)
{
    return view->port || (view->schedule->is_ll | (view->task->work.signature.op == REDUCE_PREMUL_SUM));
}

/* `placed` is of the first chunk within a node, and otherwise of this one. */
PORTABLE struct operand operand_locate(const struct task_view *view, const struct progress *progress,
                                       const struct schedule_operand *entry,
                                       const struct placed_operand *placed, struct position position)
{
    uint64_t further = view->port ? 0 : position.done;
    struct operand operand = operand_advance(view, progress, placed, position.done, further);
    bool pushes = placed->push_word && progress_pushes(progress, view->schedule);

    if (view->port)
        operand.bytes = net_source_bytes(view->task, entry, operand.bytes);
    operand_share(&operand, placed->offset + further,
                  placed->source_word ? HEADER_VALUE(view->mailboxes[placed->source_word]) : 0,
                  pushes ? HEADER_VALUE(view->mailboxes[placed->push_word]) : 0);
    if (RARELY(task_needs_amending(view) | progress->buffered | (progress->flags & POLL_BUFFERED)))
        operand_amend(view, progress, entry, placed, position, &operand);
    operand.member = entry->source.member;
    operand_finish(&operand, placed->is_copy);
    return operand;
}

PORTABLE struct position position_of(const struct progress *progress, uint32_t iteration, uint32_t lag,
                                     uint32_t row)
{
    const struct position position = {iteration - lag, row, (uint64_t)(iteration - lag) * progress->chunk};
    return position;
}

/* Places and locates. An operand that has nothing to do is all zeros. */
PORTABLE struct operand operand_resolve(const struct task_view *view, const struct progress *progress,
                                        const struct schedule_operand *entry, uint32_t iteration,
                                        uint32_t row)
{
    const struct operand none = {NULL, NULL, NULL, 0, 0, 0, 0};
    const struct position position = position_of(progress, iteration, entry->lag, row), first = {0, 0, 0};

    if (!lag_is_active(view, progress, iteration, entry->lag) || row >= entry->cells)
        return none;
    const struct placed_operand placed = operand_place(view, entry, view->port ? position : first);
    const struct operand operand = operand_locate(view, progress, entry, &placed, position);
    return operand.bytes ? operand : none;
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

    if ((move->kind == MOVE_ADD) | ((move->kind == MOVE_COMBINE) & (reduction.op == REDUCE_PREMUL_SUM)))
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
    if ((move->kind == MOVE_COPY) |
        ((move->count == 1) & (reduction.op != REDUCE_PREMUL_SUM) & !reduction.conversion))
        reduction.sources = 0;
    return reduction;
}

/* Whether each operand of a reduction stages the result in a place of its own. */
PORTABLE bool move_stages_each(const struct move *move, bool pushes)
{
    return (move->stages_each != 0) | ((move->stages != 0) & pushes);
}
