/* Collects an algorithm's steps, and derives what the executors need to know of them. */
#include "libclient/algo/builder.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

struct block_ref own(const struct builder *builder, enum buffer buffer, uint32_t block)
{
    return (struct block_ref){.buffer = buffer, .block = block, .member = builder->me};
}

struct block_ref pulled_from(enum buffer buffer, uint32_t block, uint32_t member, uint32_t cell)
{
    return (struct block_ref){
        .buffer = buffer, .block = block, .member = member, .holder = member, .cell = cell};
}

struct block_ref pulled_by(const struct builder *builder, enum buffer buffer, uint32_t block, uint32_t member,
                           uint32_t cell)
{
    return (struct block_ref){
        .buffer = buffer, .block = block, .member = member, .holder = builder->me, .cell = cell};
}

struct block_ref pushed_to(uint32_t block, uint32_t reader, uint32_t cell)
{
    return pulled_from(BUFFER_TEMP, block, reader, cell);
}

struct block_ref pushed_by(const struct builder *builder, uint32_t block, uint32_t writer, uint32_t cell)
{
    return pulled_by(builder, BUFFER_TEMP, block, writer, cell);
}

void builder_start(struct builder *builder, uint32_t size, uint32_t me, bool is_ll)
{
    builder->schedule = (struct schedule){.is_ll = is_ll, .cells = 1, .neighbours = ~0ull};
    builder->size = size;
    builder->me = me;
}

void emit_barriers(struct builder *builder, uint32_t first, uint32_t end)
{
    assert(end <= SCHEDULE_MAX_LAG);
    builder->schedule.barrier_lags |= (1ull << end) - (1ull << first);
    builder->schedule.depth = (uint8_t)MAX(builder->schedule.depth, end);
}

static void empty_move_drop(struct builder *builder)
{
    if (builder->schedule.move_count && !builder->moves[builder->schedule.move_count - 1].count)
        builder->schedule.move_count--;
}

struct move *emit_move(struct builder *builder, enum move_kind kind, uint32_t lag)
{
    struct schedule *schedule = &builder->schedule;

    empty_move_drop(builder);
    assert(schedule->move_count < SCHEDULE_MAX_MOVES && lag <= SCHEDULE_MAX_LAG);
    schedule->depth = (uint8_t)MAX(schedule->depth, lag);
    struct move *move = &builder->moves[schedule->move_count++];
    *move = (struct move){.first = schedule->operand_count, .kind = kind, .lag = (uint8_t)lag, .rows = 1};
    return move;
}

struct schedule_operand *emit_operand(struct builder *builder, struct block_ref source,
                                      struct block_ref target, struct block_ref staged)
{
    struct schedule *schedule = &builder->schedule;
    struct move *move = &builder->moves[schedule->move_count - 1];

    assert(schedule->operand_count < SCHEDULE_MAX_OPERANDS);
    move->count++;
    if (staged.buffer)
        schedule->readers |= 1ull << staged.member;
    struct schedule_operand *operand = &builder->operands[schedule->operand_count++];
    *operand = (struct schedule_operand){source,     target,           staged,
                                         .cells = 1, .lag = move->lag, .is_copy = move->kind == MOVE_COPY};
    return operand;
}

/* One staged copy serves all readers, but each needs LL words of its own. */
void emit_input(struct builder *builder, uint32_t block, uint32_t reader, uint32_t cell)
{
    bool first = true;

    for (uint32_t step = 1; step < builder->size; step++) {
        uint32_t peer = (builder->me + step) % builder->size;
        if (reader != ALL_PEERS && reader != peer)
            continue;
        if (first || builder->schedule.is_ll)
            emit_operand(builder, own(builder, BUFFER_IN, block), NOWHERE,
                         pulled_by(builder, BUFFER_IN, block, peer, cell));
        builder->schedule.readers |= 1ull << peer;
        first = false;
    }
}

void emit_message(struct builder *builder, struct message message)
{
    struct schedule *schedule = &builder->schedule;

    assert(schedule->message_count < SCHEDULE_MAX_MESSAGES);
    builder->messages[schedule->message_count++] = message;
    schedule->exchanges |= (uint16_t)(1u << message.to.exchange);
}

/* If a rank stages one block of its input and then copies it to its own output, do both with one read. */
static void own_copy_join(struct builder *builder)
{
    struct schedule_operand *first = builder->operands;
    const struct move *second = &builder->moves[1];

    if (builder->schedule.move_count != 2 || builder->moves[0].count != 1 ||
        first->staged.buffer != BUFFER_IN || second->kind != MOVE_COPY || second->lag != 1)
        return;
    for (struct schedule_operand *copy = first + 1; copy <= first + second->count; copy++) {
        if (copy->source.member != builder->me || copy->source.block != first->source.block)
            continue;
        first->target = copy->target;
        first->when = WHEN_INPUT_STAGED;
        copy->when = WHEN_INPUT_ZERO_COPY;
    }
}

static bool location_is_in_block(struct block_ref location)
{
    return location.buffer && location.buffer != BUFFER_NET;
}

static void operand_summarize(struct builder *builder, struct move *move, struct schedule_operand *operand,
                              bool sliced)
{
    struct schedule *schedule = &builder->schedule;
    struct block_ref source = operand->source, target = operand->target, staged = operand->staged;
    struct block_ref first = builder->operands[move->first].staged;

    if (sliced && !operand->is_run)
        operand->slice = (location_is_in_block(source)   ? source
                          : location_is_in_block(target) ? target
                                                         : staged)
                             .block;
    if (!operand->is_run)
        move->rows = MAX(move->rows, (uint32_t)operand->cells);
    /* An executor finds a pushed block beside the source. */
    assert(!schedule->pushes || staged.buffer != BUFFER_OUT ||
           (staged.member == source.member && staged.block == source.block));
    if (staged.buffer) {
        schedule->staged |= BUFFER_BIT(staged.buffer);
        move->stages = true;
        move->stages_each |= schedule->is_ll;
    }
    move->stages_each |= staged.buffer != first.buffer || staged.holder != first.holder;
    if (staged.buffer == BUFFER_IN && !staged.listed)
        schedule->input_blocks = (uint8_t)MAX(schedule->input_blocks, staged.block + 1);
    if (target.buffer || move->kind != MOVE_COPY)
        schedule->sources |= 1ull << source.member;
    schedule->input_strided |= source.buffer == BUFFER_IN && source.member == builder->me && source.block;
    schedule->output_strided |= target.buffer == BUFFER_OUT && target.block;
    schedule->reduces |= move->kind != MOVE_COPY;
}

static char *bytes_append(char *to, const void *from, size_t bytes)
{
    return (char *)memcpy(to, from, bytes) + bytes;
}

struct schedule *builder_finish(struct builder *builder, bool sliced)
{
    struct schedule *schedule = &builder->schedule;

    empty_move_drop(builder);
    if (!schedule->is_ll)
        own_copy_join(builder);
    for (struct move *move = builder->moves; move < builder->moves + schedule->move_count; move++)
        for (uint32_t index = move->first; index < move->first + move->count; index++)
            operand_summarize(builder, move, &builder->operands[index], sliced);
    schedule->readers &= ~(1ull << builder->me);

    size_t moves = schedule->move_count * sizeof(struct move);
    size_t operands = schedule->operand_count * sizeof(struct schedule_operand);
    size_t messages = schedule->message_count * sizeof(struct message);
    schedule->bytes = (uint32_t)(sizeof *schedule + moves + operands + messages);
    struct schedule *packed = malloc(schedule->bytes);
    if (!packed)
        return NULL;
    char *next = bytes_append((char *)packed, schedule, sizeof *schedule);
    next = bytes_append(next, builder->moves, moves);
    next = bytes_append(next, builder->operands, operands);
    bytes_append(next, builder->messages, messages);
    return packed;
}
