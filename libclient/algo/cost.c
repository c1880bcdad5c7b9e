/* A latency for each exchange of a plan, and a speed for the bytes that its steps move. */
#include "libclient/algo/cost.h"

#include <sys/param.h>

#include "kernels/reduction.h"
#include "kernels/task.h"

enum { UNKNOWN_LINK_MEGABITS = 25000 };

struct duration {
    double waiting, moving;
};

/* Fitted to the plain buffers of docs/performance.json. */
struct cost_rates cost_rates_for(bool gpu, uint32_t megabits, bool link_per_rank)
{
    return (struct cost_rates){
        .exchange = gpu ? 1.0 : 0.4,
        .lane_speed = gpu ? 30000 : 6000,
        .message = 25,
        .link_speed = (megabits ? megabits : UNKNOWN_LINK_MEGABITS) / 8.0,
        .link_per_rank = link_per_rank,
    };
}

static uint32_t step_blocks(const struct step *step, uint32_t team, bool is_root)
{
    if (step->kind > STEP_ADD || (step->runs_on != SET_ALL && (step->runs_on == SET_ROOT) != is_root))
        return 0;
    if (step->over == SET_ALL)
        return team;
    return step->over == SET_ME || step->over == SET_ROOT ? 1 : team - 1;
}

/* Of the busiest rank, so that all get the same figure. */
static uint32_t plan_blocks_moved(const struct plan *plan, uint32_t team)
{
    uint32_t by_root = 0, by_others = 0;

    for (const struct step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        by_root += step_blocks(step, team, true);
        by_others += step_blocks(step, team, false);
    }
    return MAX(by_root, by_others);
}

/* The plan with barriers stands for the one with packets too, which makes the same moves. */
static struct duration within_node(const struct cost *cost, const struct work *call)
{
    struct work work = {.signature = call->signature, .max_channels = call->max_channels};
    uint32_t team = work_family(&work) == FAMILY_COLLECTIVE ? cost->planner->layout.ranks : 2;

    planner_plan(cost->planner, cost->rank, &work);
    const struct plan *plan = &cost->planner->library.plans[PLAN_INDEX(work.plan / 2, false)];
    return (struct duration){
        .waiting = cost->rates.exchange * team * MAX(plan->depth, 1),
        .moving = (double)work.stride * plan_blocks_moved(plan, team) / (cost->rates.lane_speed * work.lanes),
    };
}

/* The rounds of docs/reference/network.md, and this node's share of the whole call. */
static double across_nodes(const struct cost *cost, struct work work)
{
    const struct topology *topology = &cost->network->topology;
    uint32_t kind = work.signature.kind, nodes = topology->nodes;
    bool by_rank = kind == OPERATION_REDUCE_SCATTER || kind == OPERATION_ALL_GATHER;

    network_plan(cost->network, cost->planner, &work);
    uint32_t sweeps = work.route.sliced ? 2 : 1, links = cost->rates.link_per_rank ? work.route.rails : 1;
    double blocks = by_rank ? topology->widest : work.route.sliced ? 2.0 / nodes : 1;
    double sent = (double)work.stride * blocks * (nodes - 1);

    work.signature.root = 0;
    work.signature.count *= !work.stride ? 0 : by_rank ? nodes : 1;
    struct duration local = within_node(cost, &work);
    return local.waiting + local.moving + cost->rates.message * sweeps * topology->round_count +
           sent / (cost->rates.link_speed * links);
}

/* Transfers of one direction share their lanes or their link, and wait side by side. */
static void transfer_add(struct cost *cost, const struct work *work)
{
    enum cost_path sends = work->is_remote ? PATH_REMOTE_SENDS : PATH_LOCAL_SENDS;
    double *time = &cost->times[sends + (work_family(work) == FAMILY_RECV)];
    struct duration duration = {cost->rates.message, (double)work->signature.count / cost->rates.link_speed};

    if (!work->is_remote)
        duration = within_node(cost, work);
    *time = MAX(*time, duration.waiting) + duration.moving;
}

void cost_add(struct cost *cost, const struct work *work)
{
    if (work_family(work) != FAMILY_COLLECTIVE) {
        transfer_add(cost, work);
    } else if (cost->network) {
        cost->times[PATH_COLLECTIVES] += across_nodes(cost, *work);
    } else {
        struct duration duration = within_node(cost, work);
        cost->times[PATH_COLLECTIVES] += duration.waiting + duration.moving;
    }
}

double cost_microseconds(const struct cost *cost)
{
    double longest = 0;

    for (int path = 0; path < PATH_COUNT; path++)
        longest = MAX(longest, cost->times[path]);
    return longest;
}
