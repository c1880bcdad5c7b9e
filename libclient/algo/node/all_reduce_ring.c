/*
 * Ring AllReduce, in which each of n ranks writes only to the next.
 *
 *   0.               Push the slice of the rank before to the next rank.
 *   1 to n - 1.      Add the input to the partial result that has come, and push that on. The last is this
 *                    rank's slice, which is then complete.
 *   n to 2n - 2.     Copy the finished slice that has come to the output, and push it on.
 */
#include "libclient/algo/algorithm.h"

#include "kernels/reduction.h"

/* Partial results travel as elements, so those must be as wide as their accumulator, and need no scaling. */
static bool supports(const struct signature *signature, uint32_t ranks)
{
    bool exact = !type_accumulates_wider(signature->type) || signature->op == REDUCE_MAX ||
                 signature->op == REDUCE_MIN;
    return exact && signature->op < REDUCE_AVG && 2 * ranks - 2 <= SCHEDULE_MAX_LAG;
}

static struct algorithm_cost cost(const struct team *team)
{
    return (struct algorithm_cost){.exchanges = 2.0 * team->size - 2, .moved = 3.0 * team->size - 2};
}

static void emit(struct builder *builder, const struct team *team)
{
    uint32_t size = team->size, last = 2 * size - 2;
    uint32_t next = team_along_ring(team, 1), previous = team_along_ring(team, size - 1);

    builder->schedule.cells = last;
    builder->schedule.neighbours = 1ull << next | 1ull << previous;
    emit_barriers(builder, 0, last);

    for (uint32_t step = 0; step <= last; step++) {
        uint32_t slice = team_along_ring(team, 2 * size - 1 - step);
        struct block_ref target = step >= size - 1 ? own(builder, BUFFER_OUT, slice) : NOWHERE;
        struct block_ref onward = step < last ? pushed_to(slice, next, step) : NOWHERE;

        emit_move(builder, step > 0 && step < size ? MOVE_REDUCE : MOVE_COPY, step);
        if (step > 0)
            emit_operand(builder, pushed_by(builder, slice, previous, step - 1), target, onward);
        if (step < size)
            emit_operand(builder, own(builder, BUFFER_IN, slice), target, onward);
    }
}

const struct algorithm all_reduce_ring = {
    .name = "ring",
    .kind = OPERATION_ALL_REDUCE,
    .cut = BLOCKS_SLICES,
    .reorders = true,
    .supports = supports,
    .cost = cost,
    .emit = emit,
};
