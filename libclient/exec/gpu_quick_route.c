/* Prepares the multi-node fast path: resolves a collective's steps ("acts") and operands ("legs") on the
 * host. */
#include "kernels/net/lane.h"
#include "libclient/exec/gpu.h"

static bool cue_add_legs(struct quick_route *quick, struct cue *cue, const struct route *route,
                         const struct route_view *view)
{
    struct act *act = &cue->act;
    uint32_t count = act->rows * act->sources;

    if ((act->kind == ACT_REDUCE && act->rows > 1) || quick->leg_count + count > QUICK_ROUTE_LEGS)
        return false;
    cue->first_leg = (uint8_t)quick->leg_count;
    cue->legs = (uint8_t)count;
    for (uint32_t index = 0; index < count; index++) {
        struct leg leg = route_leg(route, view, index / act->sources, index % act->sources);
        quick->legs[quick->leg_count++] = leg;
        if (leg.bytes > act->bytes)
            act->bytes = leg.bytes;
    }
    return true;
}

/* Resolves the first chunk's steps. `turn` flips when that chunk ends. */
static bool route_resolve(struct quick_route *quick, const struct route_view *view)
{
    struct route route;

    route_start(&route, view, cursor_start(view->task, 0, 0), 0);
    for (; route.turn == 0; route_step_on(&route, view)) {
        struct act act = route_act(&route, view);
        if (act.kind == ACT_NONE)
            continue;
        if (quick->cue_count == QUICK_ROUTE_CUES)
            return false;

        struct cue *cue = &quick->cues[quick->cue_count++];
        *cue = (struct cue){act, route.heard, (uint8_t)route.step, (uint8_t)route.index, 0, 0};
        if (act.kind == ACT_AWAIT)
            route.heard |= lane_heard_bit(act.sweep, act.round);
        else if (act.kind != ACT_SEND && !cue_add_legs(quick, cue, &route, view))
            return false;
    }
    return route.step == ROUTE_END;
}

bool gpu_quick_route_prepare(struct engine *engine, const struct work *works)
{
    static const uint64_t no_header[MAILBOX_WORDS];
    const struct launch *launch = &engine->launch;
    const struct port *port = &engine->network_launch.port;
    struct quick_route *quick = &engine->quick_route;

    if (launch->context.layout.ranks > 1 || launch->work_count > 1 ||
        engine->network_launch.partition.lanes != 1 || works->signature.op == REDUCE_PREMUL_SUM)
        return false;
    *quick = (struct quick_route){.completed = launch->completed,
                                  .work_count = 1,
                                  .blocks = 1,
                                  .context = launch->context,
                                  .work = *works,
                                  .port = *port};

    struct task task = {.work = *works, .layout = launch->context.layout};
    const struct route_view view = {
        &task, &engine->topology, &port->layout, {engine->arenas, no_header}, port->pool};
    task_place(&task, works, 1, 0, 0);
    return route_resolve(quick, &view);
}
