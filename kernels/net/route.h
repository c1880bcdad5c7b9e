/*
 * The schedule of a collective that spans nodes: what one lane of one rank does next, as a pure function.
 *
 * The i-th ranks of all nodes form *rail* i. A lane takes its span of the buffers in *passes*:
 *
 *   enter    within the node, each rail reduces or fetches its blocks into its area of the pool
 *   scatter  a sweep along the rail that leaves each node with the total of one block
 *   gather   a sweep that brings every node's block to every other
 *   leave    within the node, each rank takes its output from the rails
 *
 * A sweep is Bruck's: one round for each power of two d below the number of nodes N, with one message to the
 * node d further on, and N - 1 blocks in all. Block j of a rank belongs to the node j further on, so every
 * message is contiguous. A *sliced* pass has both sweeps. A direct one gathers whole partial results, which
 * every node then reduces in the same order.
 *
 * Every message is sent, even if empty. So a rank ends a pass only once its whole rail has begun it, and two
 * areas by turns need no credits.
 */
#pragma once

#include "kernels/leg.h"
#include "kernels/net/layout.h"

/* With more blocks than this, a rail reduces them as one run, so none is read in place. */
#define ROUTE_LOOSE_BLOCKS 8

/* Each line is repeated: for the groups of blocks that fit in a staging slot, or for the rounds. */
// clang-format off
enum route_step {
    ROUTE_STAGE, ROUTE_ENTER, ROUTE_COLLECT,
    ROUTE_SCATTER, ROUTE_SCATTERED, ROUTE_COMBINE_LOW, ROUTE_COMBINE_HIGH,
    ROUTE_GATHER, ROUTE_GATHERED,
    ROUTE_OFFER, ROUTE_LEAVE, ROUTE_DELIVER,
    ROUTE_END,
};
// clang-format on

/* What a route works with. `task` is placed as for a collective of the node. */
struct route_view {
    const struct task *task;
    const struct topology *topology;
    const struct network_layout *layout;
    struct team_view team;
    char *pool;
};

struct route {
    struct cursor cursor; /* of the node's barriers */
    uint64_t done;        /* bytes of the span before this pass */
    uint32_t turn;
    uint32_t layer; /* where each rank has a block: rail i serves rank `layer * rails + i` of each node */
    uint32_t block_bytes;
    uint32_t step;
    uint32_t index; /* the first block of the group, or how many rounds have gone */
    uint32_t heard; /* a bit for each message of this pass that has come */
};

enum act_kind { ACT_NONE, ACT_COPY, ACT_REDUCE, ACT_BARRIER, ACT_SEND, ACT_AWAIT };

struct act {
    uint32_t kind;

    /* A move is `rows` copies or reductions, independent of each other, of `sources` legs each. */
    uint32_t rows, sources;
    uint32_t op;
    uint32_t population; /* of a weighted average, else 0 */

    /* A message. Offsets are in the pool. */
    uint32_t sweep, round;
    uint32_t from, to, bytes;
};

PORTABLE bool work_reduces(const struct work *work)
{
    return signature_reduces(&work->signature);
}

/* Whether its larger buffer has a block for each rank. */
PORTABLE bool work_is_by_rank(const struct work *work)
{
    return work->signature.kind == OPERATION_REDUCE_SCATTER || work->signature.kind == OPERATION_ALL_GATHER;
}

PORTABLE bool work_scatters(const struct work *work)
{
    return work->route.sliced || work->signature.kind == OPERATION_REDUCE_SCATTER;
}

PORTABLE bool work_gathers(const struct work *work)
{
    return work->signature.kind != OPERATION_REDUCE_SCATTER;
}

PORTABLE bool work_packs(const struct work *work, const struct topology *topology, uint32_t members)
{
    return work_reduces(work) && work_scatters(work) && topology->nodes > ROUTE_LOOSE_BLOCKS && members > 1;
}

/* The blocks in an area. The last of a direct pass holds the result that the bias is added to. */
PORTABLE uint32_t work_area_blocks(const struct work *work, const struct topology *topology)
{
    return topology->nodes * (2 * work_scatters(work) + work_gathers(work)) +
           (work->signature.kind == OPERATION_ALL_REDUCE_BIAS);
}

PORTABLE bool route_is(const struct route_view *view, enum operation_kind kind)
{
    return view->task->work.signature.kind == kind;
}

PORTABLE bool route_adds_bias(const struct route_view *view)
{
    return route_is(view, OPERATION_ALL_REDUCE_BIAS);
}

PORTABLE bool route_on_rail(const struct route_view *view)
{
    return view->task->me < view->task->work.route.rails;
}

/* How many blocks of each rail enter this node's pools, or leave them. */
PORTABLE uint32_t route_blocks(const struct route_view *view, bool leaving)
{
    const struct work *work = &view->task->work;

    if (route_is(view, leaving ? OPERATION_REDUCE : OPERATION_BROADCAST) &&
        work->route.root_node != view->topology->node)
        return 0;
    bool by_node =
        work->route.sliced || route_is(view, leaving ? OPERATION_ALL_GATHER : OPERATION_REDUCE_SCATTER);
    return by_node ? view->topology->nodes : 1;
}

/* How many of those are in the current group. A rank stages blocks for all rails, and a rail offers its own.
 */
PORTABLE uint32_t route_group(const struct route *route, const struct route_view *view)
{
    bool leaving = route->step >= ROUTE_OFFER;
    uint32_t left = route_blocks(view, leaving) - route->index;

    if (left <= 1 || view->task->size == 1 || route->block_bytes == 0)
        return left;
    uint32_t rails = leaving ? 1 : view->task->work.route.rails;
    return (uint32_t)least(left, view->layout->staging_bytes / (rails * route->block_bytes));
}

/* Into how many blocks a pass cuts its part of the span. */
PORTABLE uint32_t route_cuts(const struct route_view *view)
{
    const struct work *work = &view->task->work;
    return work_is_by_rank(work) ? 1 : work->route.rails * (work->route.sliced ? view->topology->nodes : 1);
}

PORTABLE void route_begin_pass(struct route *route, const struct route_view *view)
{
    uint32_t cuts = route_cuts(view);
    uint32_t bytes =
        (uint32_t)least(view->task->length - route->done, (uint64_t)cuts * view->task->work.chunk);

    route->block_bytes = ((bytes + cuts - 1) / cuts + 15) & ~15u;
    route->step = view->task->size == 1 ? ROUTE_COLLECT : ROUTE_STAGE;
    route->index = route->heard = 0;
}

PORTABLE void route_start(struct route *route, const struct route_view *view, struct cursor cursor,
                          uint32_t turn)
{
    route->cursor = cursor;
    route->done = 0;
    route->turn = turn;
    route->layer = 0;
    route_begin_pass(route, view);
}

PORTABLE void route_end_pass(struct route *route, const struct route_view *view)
{
    const struct work *work = &view->task->work;

    route->turn ^= route_on_rail(view);
    route->layer++;
    if (!work_is_by_rank(work) || route->layer * work->route.rails >= view->topology->widest) {
        route->layer = 0;
        route->done += (uint64_t)route_cuts(view) * route->block_bytes;
    }
    if (route->done < view->task->length)
        route_begin_pass(route, view);
    else
        route->step = ROUTE_END;
}

/* Goes back to `first` if `index` has not reached `end`, and returns whether it did. */
PORTABLE bool route_repeat(struct route *route, uint32_t first, uint32_t advance, uint32_t end)
{
    route->index += advance;
    if (route->index >= end) {
        route->index = 0;
        return false;
    }
    route->step = first;
    return true;
}

/*
 * Follows each act. The route has ended once its step is ROUTE_END. Even an empty step takes a GPU half a
 * microsecond, so a rank that is alone on its node skips those that serve others.
 */
PORTABLE void route_step_on(struct route *route, const struct route_view *view)
{
    const struct work *work = &view->task->work;
    uint32_t rounds = view->topology->round_count;

    switch (route->step) {
    case ROUTE_COLLECT:
        if (!route_repeat(route, ROUTE_STAGE, route_group(route, view), route_blocks(view, false)))
            route->step = !route_on_rail(view)  ? ROUTE_OFFER
                          : work_scatters(work) ? ROUTE_SCATTER
                                                : ROUTE_GATHER;
        break;
    case ROUTE_COMBINE_HIGH:
        if (!route_repeat(route, ROUTE_SCATTER, 1, rounds))
            route->step = work_gathers(work) ? ROUTE_GATHER : ROUTE_OFFER;
        break;
    case ROUTE_GATHERED:
        if (!route_repeat(route, ROUTE_GATHER, 1, rounds))
            route->step = ROUTE_OFFER;
        break;
    case ROUTE_OFFER:
        if (view->task->size == 1 && !route_adds_bias(view))
            route_end_pass(route, view);
        else
            route->step = ROUTE_LEAVE;
        break;
    case ROUTE_DELIVER:
        if (!route_repeat(route, ROUTE_OFFER, route_group(route, view), route_blocks(view, true)))
            route_end_pass(route, view);
        break;
    default:
        route->step++;
    }
}

/* The parts of an area, as offsets in the pool: partial results, what the scatter brings, and the gather. */

PORTABLE uint32_t route_partial(const struct route *route, const struct route_view *view, uint32_t block)
{
    return network_area(view->layout, view->task->lane, route->turn) + block * route->block_bytes;
}

PORTABLE uint32_t route_incoming(const struct route *route, const struct route_view *view, uint32_t block)
{
    return route_partial(route, view, view->topology->nodes + block);
}

/* Blocks run from 1 to N, which is this node's. */
PORTABLE uint32_t route_gathered(const struct route *route, const struct route_view *view, uint32_t block)
{
    return route_partial(route, view,
                         2 * view->topology->nodes * work_scatters(&view->task->work) + block - 1);
}

/* The scatter takes the long distances first, and the gather the short ones. */
PORTABLE uint32_t route_round(const struct route *route, const struct route_view *view)
{
    return route->step < ROUTE_GATHER ? view->topology->round_count - 1 - route->index : route->index;
}

PORTABLE uint32_t route_past_root(const struct route_view *view)
{
    return topology_distance(view->topology, view->task->work.route.root_node, view->topology->node);
}

/* Of a broadcast, only the nodes that have been reached have anything to pass on. */
PORTABLE void route_scatter(const struct route *route, const struct route_view *view, struct act *act)
{
    uint32_t distance = 1u << act->round, end = view->topology->nodes;

    if (route_is(view, OPERATION_BROADCAST))
        end = route_past_root(view) & (2 * distance - 1) ? 0 : end - route_past_root(view);
    act->from = route_partial(route, view, distance);
    act->to = route_incoming(route, view, distance);
    act->bytes = end > distance ? (uint32_t)least(distance, end - distance) * route->block_bytes : 0;
}

/* A reduction to a root, and a direct broadcast, use only the edges of a binomial tree. */
PORTABLE void route_gather(const struct route *route, const struct route_view *view, struct act *act)
{
    uint32_t distance = 1u << act->round, nodes = view->topology->nodes, past = route_past_root(view);
    uint32_t blocks = (uint32_t)least(distance, nodes - distance);

    if (route_is(view, OPERATION_REDUCE)) {
        blocks =
            past && ((nodes - past) & (2 * distance - 1)) == distance ? (uint32_t)least(distance, past) : 0;
    } else if (route_is(view, OPERATION_BROADCAST) && !view->task->work.route.sliced) {
        blocks = past < distance && past + distance < nodes;
        distance = 0;
    }
    act->from = route_gathered(route, view, nodes + 1 - blocks);
    act->to = act->from - distance * route->block_bytes;
    act->bytes = blocks * route->block_bytes;
}

/*
 * Partial results of an average are means, so that they can neither overflow nor underflow, and combining
 * them weighs each by the ranks behind it. Integers carry their wrapped sum, and only the last step divides.
 */
PORTABLE void route_reduce_partials(const struct route_view *view, uint32_t sources, uint32_t population,
                                    struct act *act)
{
    const struct signature *signature = &view->task->work.signature;
    bool averages =
        signature->op == REDUCE_AVG && (signature->type >= TYPE_F16 || population == view->topology->ranks);

    act->kind = ACT_REDUCE;
    act->sources = sources;
    act->population = averages ? population : 0;
    act->op = averages || signature->op < REDUCE_AVG ? signature->op : (uint32_t)REDUCE_SUM;
}

/* Blocks below N modulo the distance have one more node behind them than the rest, so they go apart. */
PORTABLE void route_combine(const struct route *route, const struct route_view *view, struct act *act)
{
    const struct round *round = &view->topology->rounds[act->round];
    uint32_t distance = 1u << act->round, high = route->step == ROUTE_COMBINE_HIGH;

    act->rows = 1;
    if (route_is(view, OPERATION_BROADCAST)) {
        bool reached = (route_past_root(view) & (2 * distance - 1)) == distance;
        act->kind = high && (reached || distance == 1) ? ACT_COPY : ACT_NONE;
    } else if (round->incoming_weights[high]) {
        route_reduce_partials(view, 2, round->own_weights[high] + round->incoming_weights[high], act);
    }
}

PORTABLE void route_collect(const struct route *route, const struct route_view *view, struct act *act)
{
    const struct task *task = view->task;
    const struct signature *signature = &task->work.signature;

    act->kind = ACT_COPY;
    act->rows = work_packs(&task->work, view->topology, task->size) ? 1 : route_group(route, view);
    if (work_reduces(&task->work) && (task->size > 1 || signature->op == REDUCE_PREMUL_SUM)) {
        act->kind = ACT_REDUCE;
        act->sources = task->size;
        act->op =
            signature->op == REDUCE_AVG && signature->type < TYPE_F16 ? (uint32_t)REDUCE_SUM : signature->op;
    }
}

PORTABLE bool route_offers_total(const struct route_view *view)
{
    return work_reduces(&view->task->work) && !work_scatters(&view->task->work);
}

/* The steps within the node. */
PORTABLE void route_local_act(const struct route *route, const struct route_view *view, struct act *act)
{
    bool alone = view->task->size == 1;

    if (route->step == ROUTE_ENTER || route->step == ROUTE_LEAVE) {
        act->kind = alone ? ACT_NONE : ACT_BARRIER;
    } else if (route->step == ROUTE_STAGE || route->step == ROUTE_DELIVER) {
        act->rows = view->task->work.route.rails * route_group(route, view);
        if (route->step == ROUTE_DELIVER && route_adds_bias(view)) {
            act->kind = ACT_REDUCE;
            act->sources = 2;
        } else if (!alone && (route->step == ROUTE_DELIVER || !route->cursor.lent)) {
            act->kind = ACT_COPY;
        }
    } else if (route_on_rail(view) && route->step == ROUTE_COLLECT) {
        route_collect(route, view, act);
    } else if (route_on_rail(view)) {
        act->kind = ACT_COPY;
        act->rows = route_group(route, view);
        if (route_offers_total(view))
            route_reduce_partials(view, view->topology->nodes, view->topology->ranks, act);
    }
}

PORTABLE struct act route_act(const struct route *route, const struct route_view *view)
{
    struct act act = {ACT_NONE, 0, 1, REDUCE_SUM, 0, 0, 0, 0, 0, 0};

    if (route->step < ROUTE_SCATTER || route->step >= ROUTE_OFFER) {
        route_local_act(route, view, &act);
    } else {
        act.round = route_round(route, view);
        act.sweep = route->step >= ROUTE_GATHER && work_scatters(&view->task->work);
        act.kind = route->step == ROUTE_SCATTER || route->step == ROUTE_GATHER       ? ACT_SEND
                   : route->step == ROUTE_SCATTERED || route->step == ROUTE_GATHERED ? ACT_AWAIT
                                                                                     : ACT_NONE;
        if (route->step == ROUTE_SCATTER)
            route_scatter(route, view, &act);
        else if (route->step == ROUTE_GATHER)
            route_gather(route, view, &act);
        else if (act.kind == ACT_NONE)
            route_combine(route, view, &act);
    }
    if (act.kind <= ACT_REDUCE && (act.rows == 0 || route->block_bytes == 0))
        act.kind = ACT_NONE;
    return act;
}
