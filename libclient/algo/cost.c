/*
 * Within a node, a latency for each exchange of an algorithm, and a speed for the bytes that it moves. Across
 * nodes, one chunk goes through every stage, and the others follow at the pace of the slowest resource.
 */
#include "libclient/algo/cost.h"

#include <sys/param.h>

#include "kernels/reduction.h"
#include "kernels/task.h"

enum {
    UNKNOWN_LINK_MEGABITS = 25000,
    MOST_UNROLLED_STEPS = 24, /* about what fits a launch's arguments */
};

struct duration {
    double waiting, moving;
};

struct cost_rates cost_rates_for(bool gpu, uint32_t megabits, bool rdma)
{
    return (struct cost_rates){
        .exchange = gpu ? 1.0 : 0.4,
        .channel_speed = gpu ? 50000 : 6000,
        .channels_share = !gpu,
        .launch = gpu ? 4.5 : 0,
        .iteration = gpu ? 4 : 0,
        .least_chunk = gpu ? 4096 : 64,
        .round = !rdma ? 14
                 : gpu ? 6
                       : 5,
        .posting = gpu ? 1 : 0,
        .message = 0.15,
        .slot = gpu ? 7 : 0,
        .memory_speed = 3000000,
        .sharers = 1,
        .node_link_speed = 360000,
        .link_speed = (megabits ? megabits : UNKNOWN_LINK_MEGABITS) / 8.0,
        .link_per_rank = rdma,
    };
}

/* Kernels of more than two processes delay each other's launches and fences. */
static double launch_time(const struct cost_rates *rates)
{
    return rates->launch * (1 + 0.75 * (MIN(MAX(rates->sharers, 2), 4) - 2));
}

/*
 * A channel moves, sends and waits in turn, so only the other channels keep the link busy meanwhile. The
 * first and the last moves of all channels fall together, and so share the memory.
 */
double cost_across_nodes(const struct cost_rates *rates, const struct plan *plan, const struct work *work,
                         bool registered)
{
    struct algorithm_cost steps = plan->algorithm->cost(&plan->team);
    double chunk = work->chunk, wider = work->widening - 1;
    double chunks = work->chunk ? (double)divide_up(work->span, work->chunk) : 1;
    double reads = steps.moved - (registered ? steps.spared : 0) + steps.combined * wider;
    double speed = MIN(rates->channel_speed, rates->memory_speed / (2.0 * rates->sharers * work->channels));
    double moving = MAX(chunk, rates->least_chunk) * reads / speed;
    double sent =
        chunk * (steps.sent + steps.sent_partials * wider) * (rates->link_per_rank ? 1 : plan->team.rails);
    double sending = MAX(sent / rates->link_speed, steps.messages * rates->message);
    double exchange = rates->exchange * plan->team.network->topology.widest;

    /* Where the givers wait for no data, their next call overlaps with what this one has sent. */
    bool overlaps = steps.rounds == 1 && (plan->team.ahead || work->signature.kind == OPERATION_BROADCAST);
    bool runs_ahead = overlaps && plan->team.ahead;
    bool is_unrolled =
        chunks * work->channels == 1 && !runs_ahead && steps.moved + steps.messages <= MOST_UNROLLED_STEPS;
    double exchanges = runs_ahead ? 0 : steps.exchanges;
    double iteration = is_unrolled ? 0 : rates->iteration;
    double working = moving + steps.messages * rates->posting;
    double kernel = launch_time(rates) + working + (1 + 2 * steps.rounds) * iteration +
                    exchanges * (iteration + exchange);
    double of_channel = (chunks - 1) * (working + sending + 2 * iteration + rates->round);
    double pulling = rates->channels_share ? moving : chunk * steps.pulled / rates->node_link_speed;
    double shared = (chunks * work->channels - 1) * MAX(sending, pulling);
    double latency = sending + steps.rounds * rates->round;

    if (overlaps)
        return MAX(kernel + of_channel, latency + 2 * iteration + shared);
    return kernel + latency + MAX(of_channel, shared);
}

static struct duration planned_duration(const struct cost *cost, struct work work, bool registered)
{
    const struct cost_rates *rates = &cost->rates;
    struct plan plan = planner_cut(cost->planner, &work, MAX_CHANNELS);

    if (plan.team.network)
        return (struct duration){0, cost_across_nodes(rates, &plan, &work, registered)};
    struct algorithm_cost steps = plan.algorithm->cost(&plan.team);
    return (struct duration){
        .waiting = rates->exchange * plan.team.size * MAX(steps.exchanges, 1),
        .moving = (double)work.stride * steps.moved / (rates->channel_speed * work.channels),
    };
}

/* A plain buffer is copied a slot at a time, by each channel for its share. */
static struct duration remote_duration(const struct cost *cost, const struct work *work, bool registered)
{
    const struct cost_rates *rates = &cost->rates;
    double bytes = (double)work->signature.count / MAX(work->channels, 1);
    const struct network_planner *network = cost->planner->network;
    bool is_eager = bytes <= network->layout.p2p.eager_bytes;
    double round = rates->round + rates->iteration;
    struct duration duration = {launch_time(rates) + rates->iteration + (is_eager ? 1 : 2) * round,
                                bytes / rates->link_speed};

    if (registered && !is_eager)
        return duration;
    double first = MIN(bytes, network->layout.p2p.slot_bytes), slots = bytes / MAX(first, 1);
    double copying = first / rates->channel_speed + (is_eager ? 0 : rates->slot);
    duration.waiting += (is_eager ? 2 : 1) * copying;
    duration.moving =
        MAX(duration.moving,
            is_eager ? 0 : slots * copying / (rates->channels_share ? 1 : MAX(work->channels, 1)));
    return duration;
}

/* Transfers of one direction share their channels or their link, and wait side by side. */
static void transfer_add(struct cost *cost, const struct work *work, bool registered)
{
    enum cost_path sends = work->is_remote ? PATH_REMOTE_SENDS : PATH_LOCAL_SENDS;
    double *time = &cost->times[sends + (work_family(work) == FAMILY_RECV)];
    struct duration duration =
        work->is_remote ? remote_duration(cost, work, registered) : planned_duration(cost, *work, false);

    *time = MAX(*time, duration.waiting) + duration.moving;
}

void cost_add(struct cost *cost, const struct work *work, bool registered)
{
    if (work_family(work) != FAMILY_COLLECTIVE) {
        transfer_add(cost, work, registered);
    } else {
        struct duration duration = planned_duration(cost, *work, registered);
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
