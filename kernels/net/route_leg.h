/* Turns the moves of a route into addresses. A leg with nothing to do has no bytes. */
#pragma once

#include "kernels/net/route.h"

/* Where a block lies in the caller's buffer. */
struct extent {
    uint64_t offset;
    uint32_t bytes;
};

/* The rank of each node that `rail` serves in this layer. A small node may have none. */
PORTABLE uint32_t route_served(const struct route *route, const struct route_view *view, uint32_t rail)
{
    return route->layer * view->task->work.route.rails + rail;
}

PORTABLE struct extent route_extent(const struct route *route, const struct route_view *view, uint32_t rail,
                                    uint32_t block)
{
    const struct task *task = view->task;
    const struct topology *topology = view->topology;
    uint32_t node = topology_node_after(topology, topology->node, block);
    uint64_t left = task->length - route->done, at = 0;

    if (!work_is_by_rank(&task->work)) {
        at = (uint64_t)(task->work.route.sliced ? rail * topology->nodes + node : rail) * route->block_bytes;
        left -= least(left, at);
    } else if (route_served(route, view, rail) >= topology_node_size(topology, node)) {
        left = 0;
    } else if (route_is(view, route->step >= ROUTE_OFFER ? OPERATION_ALL_GATHER : OPERATION_REDUCE_SCATTER)) {
        at = topology_member(topology, node, route_served(route, view, rail)) * task->work.stride;
    }
    struct extent extent = {task->begin + route->done + at, (uint32_t)least(left, route->block_bytes)};
    return extent;
}

/* Place `place` of a staging slot: the one that this rank fills next, or that `owner` filled last. */
PORTABLE char *route_slot(const struct route *route, const struct route_view *view, uint32_t owner, bool next,
                          uint32_t place)
{
    uint32_t turn = (uint32_t)(route->cursor.signals - !next) & 1;
    return view->team.arenas[owner] +
           arena_slot(&view->task->layout, FAMILY_COLLECTIVE, view->task->lane, 0, turn) +
           (size_t)place * route->block_bytes;
}

/* The one rank of the node whose input `rail` takes, or `any` if it takes every rank's. */
PORTABLE uint32_t route_giver(const struct route *route, const struct route_view *view, uint32_t rail,
                              uint32_t any)
{
    if (route_is(view, OPERATION_BROADCAST))
        return view->task->work.route.root_member;
    return route_is(view, OPERATION_ALL_GATHER) ? route_served(route, view, rail) : any;
}

/* The same for the output. */
PORTABLE uint32_t route_taker(const struct route *route, const struct route_view *view, uint32_t rail,
                              uint32_t any)
{
    if (route_is(view, OPERATION_REDUCE))
        return view->task->work.route.root_member;
    return route_is(view, OPERATION_REDUCE_SCATTER) ? route_served(route, view, rail) : any;
}

PORTABLE void route_stage_leg(const struct route *route, const struct route_view *view, uint32_t row,
                              struct leg *leg)
{
    const struct task *task = view->task;
    uint32_t group = route_group(route, view), rail = row / group;

    if (route_giver(route, view, rail, task->me) != task->me ||
        (rail == task->me && !work_packs(&task->work, view->topology, task->size)))
        return;
    struct extent extent = route_extent(route, view, rail, route->index + row % group);
    leg->source = task->work.in + extent.offset;
    leg->published = route_slot(route, view, task->me, true, row);
    leg->bytes = extent.bytes;
}

PORTABLE void route_collect_leg(const struct route *route, const struct route_view *view, uint32_t row,
                                uint32_t source, struct leg *leg)
{
    const struct task *task = view->task;
    uint32_t group = route_group(route, view), block = route->index + row;
    uint32_t owner = route_giver(route, view, task->me, source);
    bool packs = work_packs(&task->work, view->topology, task->size);
    struct extent extent = route_extent(route, view, task->me, block);

    leg->bytes = packs ? group * route->block_bytes : extent.bytes;
    if (leg->bytes == 0)
        return;

    const uint64_t *header = view->team.mailboxes + (size_t)owner * MAILBOX_WORDS;
    if (owner == task->me && !packs)
        leg->source = task->work.in + extent.offset;
    else if (HEADER_VALUE(header[WORD_IN]))
        leg->source = (const char *)(HEADER_VALUE(header[WORD_IN]) + extent.offset);
    else
        leg->source = route_slot(route, view, owner, false, task->me * group + row);
    leg->scalar = header[WORD_SCALAR_HIGH] << 32 | (uint32_t)header[WORD_SCALAR_LOW];
    leg->target =
        view->pool + (work_scatters(&task->work) ? route_partial(route, view, block)
                                                 : route_gathered(route, view, view->topology->nodes));
}

PORTABLE void route_combine_leg(const struct route *route, const struct route_view *view, uint32_t source,
                                struct leg *leg)
{
    const struct topology *topology = view->topology;
    const struct round *round = &topology->rounds[route_round(route, view)];
    uint32_t distance = 1u << route_round(route, view), high = route->step == ROUTE_COMBINE_HIGH;
    uint32_t split = topology->nodes & (distance - 1), first = high ? split : 0,
             end = high ? distance : split;

    if (route_is(view, OPERATION_BROADCAST)) {
        first = 0;
        end = (uint32_t)least(distance, topology->nodes - route_past_root(view));
        source = (route_past_root(view) & distance) != 0;
    }
    leg->source = view->pool + (source ? route_incoming(route, view, distance + first)
                                       : route_partial(route, view, first));
    leg->target = view->pool + (distance == 1 && work_gathers(&view->task->work)
                                    ? route_gathered(route, view, topology->nodes)
                                    : route_partial(route, view, first));
    leg->scalar = source ? round->incoming_weights[high] : round->own_weights[high];
    leg->bytes = (end - first) * route->block_bytes;
}

/* Which block the row of a group that leaves is. */
PORTABLE uint32_t route_leaving_block(const struct route *route, const struct route_view *view, uint32_t row)
{
    return route_blocks(view, true) > 1 ? route->index + row + 1 : view->topology->nodes;
}

/* Where this rail has the result for such a block. */
PORTABLE char *route_result(const struct route *route, const struct route_view *view, uint32_t block)
{
    if (!work_gathers(&view->task->work))
        return view->pool + route_partial(route, view, 0);
    return view->pool + route_gathered(route, view, block + route_offers_total(view));
}

PORTABLE void route_offer_leg(const struct route *route, const struct route_view *view, uint32_t row,
                              uint32_t source, struct leg *leg)
{
    const struct task *task = view->task;
    const struct topology *topology = view->topology;
    uint32_t block = route_leaving_block(route, view, row);
    struct extent extent = route_extent(route, view, task->me, block);

    leg->source = route_result(route, view, block);
    if (route_offers_total(view)) {
        uint32_t before = topology_distance(topology, source, topology->node);
        leg->source = view->pool + route_gathered(route, view, topology->nodes - before);
        leg->scalar = task->work.signature.op == REDUCE_AVG ? topology_node_size(topology, source) : 0;
    }
    if (route_adds_bias(view))
        leg->target = route_offers_total(view) ? route_result(route, view, block) : NULL;
    else if (route_taker(route, view, task->me, task->me) == task->me)
        leg->target = task->work.out + extent.offset;
    if (task->size > 1 && route_taker(route, view, task->me, task->size) != task->me)
        leg->published = route_slot(route, view, task->me, true, row);
    leg->bytes = leg->target || leg->published ? extent.bytes : 0;
}

PORTABLE void route_deliver_leg(const struct route *route, const struct route_view *view, uint32_t row,
                                uint32_t source, struct leg *leg)
{
    const struct task *task = view->task;
    uint32_t group = route_group(route, view), rail = row / group;
    uint32_t block = route_leaving_block(route, view, row % group);

    if (route_taker(route, view, rail, task->me) != task->me || (rail == task->me && !route_adds_bias(view)))
        return;
    struct extent extent = route_extent(route, view, rail, block);
    if (source)
        leg->source = task->work.bias + extent.offset;
    else if (rail == task->me)
        leg->source = route_result(route, view, block);
    else
        leg->source = route_slot(route, view, rail, false, row % group);
    leg->target = task->work.out + extent.offset;
    leg->bytes = extent.bytes;
}

/* The legs of a row have the same destinations and length. That of a weighted average has its weight as
 * `scalar`. */
PORTABLE struct leg route_leg(const struct route *route, const struct route_view *view, uint32_t row,
                              uint32_t source)
{
    struct leg leg = {NULL, NULL, NULL, 0, 0, 0};

    if (route->step == ROUTE_STAGE)
        route_stage_leg(route, view, row, &leg);
    else if (route->step == ROUTE_COLLECT)
        route_collect_leg(route, view, row, source, &leg);
    else if (route->step == ROUTE_OFFER)
        route_offer_leg(route, view, row, source, &leg);
    else if (route->step == ROUTE_DELIVER)
        route_deliver_leg(route, view, row, source, &leg);
    else
        route_combine_leg(route, view, source, &leg);
    return leg;
}
