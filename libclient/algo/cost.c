/* A latency for each exchange of an algorithm, and a speed for the bytes that it moves. */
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
        .channel_speed = gpu ? 30000 : 6000,
        .message = 25,
        .link_speed = (megabits ? megabits : UNKNOWN_LINK_MEGABITS) / 8.0,
        .link_per_rank = link_per_rank,
    };
}

static struct duration planned_duration(const struct cost *cost, struct work work)
{
    const struct cost_rates *rates = &cost->rates;
    const struct network_planner *network = cost->planner->network;
    struct plan plan = planner_cut(cost->planner, &work, MAX_CHANNELS);
    struct algorithm_cost steps = plan.algorithm->cost(&plan.team);
    uint32_t team = plan.team.network ? network->topology.widest : plan.team.size;
    double sent =
        (double)work.stride * work.widening * steps.sent * (rates->link_per_rank ? 1 : plan.team.rails);

    return (struct duration){
        .waiting = rates->exchange * team * MAX(steps.exchanges, 1) + rates->message * steps.rounds,
        .moving = (double)work.stride * steps.moved / (rates->channel_speed * work.channels) +
                  sent / rates->link_speed,
    };
}

/* Transfers of one direction share their channels or their link, and wait side by side. */
static void transfer_add(struct cost *cost, const struct work *work)
{
    enum cost_path sends = work->is_remote ? PATH_REMOTE_SENDS : PATH_LOCAL_SENDS;
    double *time = &cost->times[sends + (work_family(work) == FAMILY_RECV)];
    struct duration duration = {cost->rates.message, (double)work->signature.count / cost->rates.link_speed};

    if (!work->is_remote)
        duration = planned_duration(cost, *work);
    *time = MAX(*time, duration.waiting) + duration.moving;
}

void cost_add(struct cost *cost, const struct work *work)
{
    if (work_family(work) != FAMILY_COLLECTIVE) {
        transfer_add(cost, work);
    } else {
        struct duration duration = planned_duration(cost, *work);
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
