/*
 * A small Reduce in a tree of one level, in which nobody waits for the root. Only the root's rail has data.
 *
 *   1. Each rank that is not on that rail stages its input.
 *   2. The rail reduces the node's inputs into its network buffer, and sends that to the root.
 *   3. The root combines them into its output.
 *
 * The first rail exchanges empty messages if it has no others, since every call has it compare signatures.
 */
#include "libclient/algo/net/net.h"
#include "libclient/algo/net/phases.h"

static void emit(struct builder *builder, const struct team *team)
{
    struct rank_location root = team->network->rank_map->locations[team->root];
    struct phases phases = {builder, team, .goal = GOAL_TO_ROOT, .lag = team->size > 1};
    uint32_t depth = phases.lag + 1;

    if (team->size > 1)
        emit_barriers(builder, 0, depth);
    emit_move(builder, MOVE_COPY, 0);
    emit_input(builder, 0, root.member, 0);

    emit_move(builder, MOVE_REDUCE, phases.lag);
    for (uint32_t member = 0; member < team->size && team->me == root.member; member++)
        emit_operand(builder, pulled_from(BUFFER_IN, 0, member, 0), phases_up_input(&phases), NOWHERE);
    if (team->root == team->network->topology.rank)
        phases_up(&phases, (struct destination){own(builder, BUFFER_OUT, 0), NOWHERE});
    else if (team->me == root.member || team->me == 0)
        phases_contribute(&phases, team->me == root.member);
    emit_move(builder, MOVE_COPY, depth);
}

static struct algorithm_cost cost(const struct team *team)
{
    uint32_t widest = team->network->topology.widest;
    struct algorithm_cost cost = {.exchanges = widest > 1 ? 2 : 0,
                                  .moved = reduction_cost(1, widest) + (widest > 1),
                                  .pulled = widest - 1};

    phases_add_cost(team, NET_UP, 1, &cost);
    return cost;
}

const struct algorithm net_reduce_ahead = {
    .name = "ahead",
    .kind = OPERATION_REDUCE,
    .cut = BLOCKS_SLICES,
    .cost = cost,
    .emit = emit,
};
