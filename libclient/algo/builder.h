/* The words in which an algorithm writes its schedule. kernels/schedule.h says what they mean. */
#pragma once

#include "kernels/schedule.h"

struct builder {
    struct schedule schedule; /* an algorithm sets `cells`, and may set `pushes` and `neighbours` */
    uint32_t size, me;
    struct move moves[SCHEDULE_MAX_MOVES];
    struct schedule_operand operands[SCHEDULE_MAX_OPERANDS];
    struct message messages[SCHEDULE_MAX_MESSAGES];
};

#define NOWHERE ((struct block_ref){0})
#define ALL_PEERS UINT32_MAX

/* A block of one of this rank's buffers. */
struct block_ref own(const struct builder *builder, enum buffer buffer, uint32_t block);

/* What a reader pulls: a block of the buffer of `member`, staged in a cell of the owner's unless zero-copy.
 * For the reader, `member` is the owner, and may be itself. For the owner it is the reader. */
struct block_ref pulled_from(enum buffer buffer, uint32_t block, uint32_t member, uint32_t cell);
struct block_ref pulled_by(const struct builder *builder, enum buffer buffer, uint32_t block, uint32_t member,
                           uint32_t cell);

/* What a writer pushes: a copy of a block, in a cell of the reader's staging buffer. */
struct block_ref pushed_to(uint32_t block, uint32_t reader, uint32_t cell);
struct block_ref pushed_by(const struct builder *builder, uint32_t block, uint32_t writer, uint32_t cell);

/* Says that some member stages at each lag from `first` up to, and not including, `end`. */
void emit_barriers(struct builder *builder, uint32_t first, uint32_t end);

/* Begins a move. Lags must not fall. One that gets no operand is dropped. */
struct move *emit_move(struct builder *builder, enum move_kind kind, uint32_t lag);

/* Adds an operand to the last move. Either destination may be NOWHERE. */
struct schedule_operand *emit_operand(struct builder *builder, struct block_ref source,
                                      struct block_ref target, struct block_ref staged);

/* Stages a block of the input for `reader` to pull, or for ALL_PEERS. */
void emit_input(struct builder *builder, uint32_t block, uint32_t reader, uint32_t cell);

void emit_message(struct builder *builder, struct message message);

void builder_start(struct builder *builder, uint32_t size, uint32_t me, bool is_ll);

/* `sliced` says that the last blocks may be short. The caller frees the result, which is NULL without memory.
 */
struct schedule *builder_finish(struct builder *builder, bool sliced);
