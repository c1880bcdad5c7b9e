/*
 * AllReduce across nodes. Each rail carries one slice of the buffers.
 *
 *   1. Stage each rail's slice of the input.
 *   2. Each rail reduces its slice of the node's inputs into its network buffer.
 *   3. It goes up the tree, and down again if any level was scattered (phases.h).
 *   4. It copies the result to its output, and stages that.
 *   5. Copy the other slices from the other rails.
 *
 * Reduce and Broadcast are the same, with only the root as the taker or the giver, and so is AllReduce with a
 * bias, which step 5 adds. A rank that is alone on its node has no steps 1 and 5.
 */
#include "libclient/algo/net/net.h"
#include "libclient/algo/net/phases.h"

/* Who on this node gives input, or takes output: a member, or one of these. */
enum { EVERYBODY = MAX_LOCAL_RANKS, NOBODY };

struct parts {
    uint32_t giver, taker;
    bool adds_bias;
};

static uint32_t local_root(const struct team *team)
{
    struct rank_location root = team->network->rank_map->locations[team->root];
    return root.node == team->network->topology.node ? root.member : NOBODY;
}

static bool includes(uint32_t who, uint32_t member)
{
    return who == EVERYBODY || who == member;
}

static void enter(struct phases *phases, struct parts parts)
{
    struct builder *builder = phases->builder;
    const struct team *team = phases->team;
    uint32_t me = team->me;

    if (team->size > 1) {
        emit_barriers(builder, 0, 1);
        emit_move(builder, MOVE_COPY, phases->lag++);
        for (uint32_t rail = 0; rail < team->rails && includes(parts.giver, me); rail++)
            emit_input(builder, rail, rail, rail);
    }
    emit_move(builder, parts.giver == EVERYBODY ? MOVE_REDUCE : MOVE_COPY, phases->lag);
    for (uint32_t member = 0; member < team->size && me < team->rails; member++)
        if (includes(parts.giver, member))
            emit_operand(builder, pulled_from(BUFFER_IN, me, member, me), phases_up_input(phases), NOWHERE)
                ->is_copy = team->size == 1;
}

/* The buffer as which a rail stages its result: its output, if that has the result. */
static enum buffer result_buffer(struct parts parts, uint32_t rail)
{
    return includes(parts.taker, rail) && !parts.adds_bias ? BUFFER_OUT : BUFFER_TEMP;
}

static struct destination result_destination(const struct phases *phases, struct parts parts)
{
    uint32_t me = phases->team->me;
    enum buffer buffer = result_buffer(parts, me);
    bool has_reader = parts.taker == EVERYBODY ? phases->team->size > 1 || parts.adds_bias
                                               : parts.taker != NOBODY && parts.taker != me;

    return (struct destination){buffer == BUFFER_OUT ? own(phases->builder, BUFFER_OUT, me) : NOWHERE,
                                has_reader ? pulled_by(phases->builder, buffer, me, me, me) : NOWHERE};
}

static void cross(struct phases *phases, struct destination result)
{
    if (!phases->team->scattered) {
        phases_up(phases, result);
        return;
    }
    phases_up(phases, (struct destination){phases_down_input(phases), NOWHERE});
    phases_down(phases);
    if (result.target.buffer || result.staged.buffer)
        emit_operand(phases->builder, phases_down_output(phases), result.target, result.staged);
}

static void leave(struct phases *phases, struct parts parts)
{
    struct builder *builder = phases->builder;
    const struct team *team = phases->team;
    uint32_t lag = phases->lag + 1;

    emit_barriers(builder, phases->lag, lag);
    emit_move(builder, MOVE_COPY, lag);
    for (uint32_t step = 1; step <= team->rails && includes(parts.taker, team->me); step++) {
        uint32_t rail = (team->me + step) % team->rails;
        struct block_ref source = pulled_from(result_buffer(parts, rail), rail, rail, rail);
        struct block_ref target = own(builder, BUFFER_OUT, rail);
        if (parts.adds_bias) {
            emit_move(builder, MOVE_ADD, lag);
            emit_operand(builder, source, target, NOWHERE);
            emit_operand(builder, own(builder, BUFFER_BIAS, rail), target, NOWHERE);
        } else if (rail != team->me) {
            emit_operand(builder, source, target, NOWHERE);
        }
    }
}

static void steps_emit(struct builder *builder, const struct team *team, enum phase_goal goal, bool adds_bias)
{
    struct phases phases = {builder, team, .goal = goal};
    struct parts parts = {goal == GOAL_FROM_ROOT ? local_root(team) : EVERYBODY,
                          goal == GOAL_TO_ROOT ? local_root(team) : EVERYBODY, adds_bias};

    builder->schedule.cells = team->rails;
    if (team->scattered)
        phases_grant(&phases);
    enter(&phases, parts);
    if (team->me < team->rails)
        cross(&phases, result_destination(&phases, parts));
    else
        phases.lag += team->network->rank_map->tree.levels + team->scattered;
    if (team->size > 1 || adds_bias)
        leave(&phases, parts);
    if (team->ahead && goal == GOAL_COMBINE && team->size > 1)
        emit_barriers(builder, 0, builder->schedule.depth); /* as a rank that runs ahead counts them */
}

static struct algorithm_cost cost(const struct team *team)
{
    uint32_t widest = team->network->topology.widest, others = team->rails - 1;
    bool gathers = team->scattered;
    struct algorithm_cost cost = {.exchanges = widest > 1 ? 2 : 0,
                                  .moved = 2 * others + reduction_cost(1, widest) + gathers,
                                  .pulled = others + widest - 1,
                                  .spared = others + (team->direct ? (widest == 1) + gathers : 0)};

    phases_add_cost(team, NET_UP, 1, &cost);
    phases_add_cost(team, NET_DOWN, 1, &cost);
    return cost;
}

static void all_reduce_emit(struct builder *builder, const struct team *team)
{
    steps_emit(builder, team, GOAL_COMBINE, false);
}

static void bias_emit(struct builder *builder, const struct team *team)
{
    steps_emit(builder, team, GOAL_COMBINE, true);
}

static void reduce_emit(struct builder *builder, const struct team *team)
{
    steps_emit(builder, team, GOAL_TO_ROOT, false);
}

static void broadcast_emit(struct builder *builder, const struct team *team)
{
    steps_emit(builder, team, GOAL_FROM_ROOT, false);
}

#define VARIANT(operation, function)                                                                         \
    {.name = "tree", .kind = OPERATION_##operation, .cut = BLOCKS_SLICES, .cost = cost, .emit = (function)}

const struct algorithm net_all_reduce = VARIANT(ALL_REDUCE, all_reduce_emit);
const struct algorithm net_all_reduce_bias = VARIANT(ALL_REDUCE_BIAS, bias_emit);
const struct algorithm net_reduce = VARIANT(REDUCE, reduce_emit);
const struct algorithm net_broadcast = VARIANT(BROADCAST, broadcast_emit);
