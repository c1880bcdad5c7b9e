/*
 * A rank is *late* if it spends less time in a communicator's operations than its peers, who wait for it.
 * That may be because it waits in another. It is *slow* only if it also spends more time outside all
 * operations, in the judgement of each communicator whose ranks do the same work.
 */
#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

#include "daemon/ctl/slow.h"

/* Shares of all time. */
static const double LEAST_EXCESS = 0.01, PLAIN_EXCESS = 0.1, LEAST_LATENESS = 0.002;

static const double LEAST_SLOWDOWN = 0.025; /* of a peer's time outside */
static const double LEAST_DEVIATIONS = 5;   /* median absolute deviations */
static const double LEAST_NOISES = 2;

/* How much members' excess over the usual time outside varies from slice to slice. */
static double noise_find(const struct timed_comm *comm, const double *usual, double *values)
{
    for (uint32_t at = 0; at < comm->count; at++) {
        const double *outside = comm->members[at]->device->outside;
        double excess = slices_mean(outside) - slices_mean(usual);
        values[at] = 0;
        for (int slice = 0; slice < TIMING_SLICES; slice++)
            values[at] += fabs(outside[slice] - usual[slice] - excess) / TIMING_SLICES;
    }
    return quantile(values, comm->count, 0.75);
}

/* Of two members, the usual is the one that waits. */
static struct usual_times usual_find(const struct timed_comm *comm)
{
    struct usual_times usual;
    double *values = array_new(comm->count, sizeof *values);

    for (int slice = 0; slice < TIMING_SLICES; slice++) {
        for (uint32_t at = 0; at < comm->count; at++)
            values[at] = -comm->members[at]->inside[slice];
        usual.inside[slice] = -quantile(values, comm->count, 0.5);
        for (uint32_t at = 0; at < comm->count; at++)
            values[at] = comm->members[at]->device->outside[slice];
        usual.outside[slice] = quantile(values, comm->count, 0.5);
    }
    for (uint32_t at = 0; at < comm->count; at++)
        values[at] = fabs(slices_mean(comm->members[at]->device->outside) - slices_mean(usual.outside));
    double spread = LEAST_DEVIATIONS * quantile(values, comm->count, 0.5);
    double noise = LEAST_NOISES * noise_find(comm, usual.outside, values);
    usual.least_excess =
        MAX(MAX(LEAST_EXCESS, LEAST_SLOWDOWN * slices_mean(usual.outside)), MAX(spread, noise));
    free(values);
    return usual;
}

/* Sorts the slices' differences. One long pause does not count, since the device runs no operation meanwhile.
 */
static void excess_find(const struct timed_device *device, const double *more, const double *less,
                        double *excess)
{
    for (int slice = 0; slice < TIMING_SLICES; slice++)
        excess[slice] = device->outside[slice] < 1 ? more[slice] - less[slice] : 0;
    quantile(excess, TIMING_SLICES, 0);
}

/* Returns how much more time the device spends outside operations, or 0 unless that lasts. A small excess
 * must show in every slice, since short pauses may fall into most by chance. */
static double lasting_excess(const struct timed_device *device, const double *outside, double least)
{
    double excess[TIMING_SLICES];

    excess_find(device, device->outside, outside, excess);
    bool lasts = (excess[0] >= least * 2 / 3 && excess[1] >= least) || excess[1] >= MAX(least, PLAIN_EXCESS);
    return lasts ? excess[2] : 0;
}

/* Returns the share of the time that the member costs, or 0 if it is not slow. */
static double member_cost(const struct timed_member *member, const struct usual_times *usual)
{
    double excess = lasting_excess(member->device, usual->outside, usual->least_excess),
           lateness[TIMING_SLICES];

    excess_find(member->device, usual->inside, member->inside, lateness);
    return lateness[2] >= LEAST_LATENESS ? MIN(excess, lateness[2]) : 0;
}

/* Ranks that send to each other, as the stages of a pipeline do, often have unequal work. */
static bool members_may_differ(const struct timed_comm *comm)
{
    bool differ = false;

    for (uint32_t at = 0; at < comm->count; at++) {
        const struct timed_device *device = comm->members[at]->device;
        for (struct timed_member *member = device->members; member < device->members + device->member_count;
             member++) {
            differ |= member->comm->has_transfers && member->comm->seen_from == comm;
            member->comm->seen_from = comm;
        }
    }
    return differ;
}

/* Whether no peer has as much work, as another replica of a heavy stage would. One that has not been heard of
 * may. */
static bool device_stands_alone(const struct timed_member *own, double least)
{
    const struct timed_device *device = own->device;

    for (const struct timed_member *member = device->members; member < device->members + device->member_count;
         member++) {
        const struct timed_comm *comm = member->comm;
        if (!comm->has_collectives && member != own)
            continue;
        if (comm->count < 2)
            return false;
        for (uint32_t at = 0; at < comm->count; at++)
            if (comm->members[at] != member &&
                lasting_excess(device, comm->members[at]->device->outside, least) <= 0)
                return false;
    }
    return true;
}

static void comm_examine(struct timed_comm *comm)
{
    comm->usual = usual_find(comm);
    comm->may_differ = members_may_differ(comm);
    for (uint32_t at = 0; at < comm->count; at++) {
        struct timed_member *member = comm->members[at];
        double cost = member_cost(member, &comm->usual);
        if (cost > 0 && (!comm->may_differ || device_stands_alone(member, comm->usual.least_excess))) {
            member->cost = cost;
            member->device->is_suspect = true;
        }
    }
}

/* Whether the device is about as fast as its peers. They prove nothing if half are suspects too,
 * as the ranks of a slow node are. */
static bool comm_clears(const struct timed_comm *comm, const struct timed_device *device)
{
    double excess[TIMING_SLICES];
    uint32_t suspects = 0;

    if (comm->count < 2 || !comm->has_collectives || comm->may_differ)
        return false;
    excess_find(device, device->outside, comm->usual.outside, excess);
    if (fabs(excess[1]) >= LEAST_SLOWDOWN * slices_mean(comm->usual.outside))
        return false;
    for (uint32_t at = 0; at < comm->count; at++)
        suspects += comm->members[at]->device != device && comm->members[at]->device->is_suspect;
    return 2 * suspects < comm->count - 1;
}

static void suspect_examine(struct timed_device *device)
{
    const struct timed_member *member, *end = device->members + device->member_count;

    for (member = device->members; member < end; member++)
        if (comm_clears(member->comm, device))
            return;
    device->is_slow = true;
    for (member = device->members; member < end; member++)
        cause_offer(member->comm,
                    (struct slow_cause){.verdict = VERDICT_SLOW, .share = member->cost, .device = device});
}

void slow_ranks_find(struct timings *timings)
{
    struct timed_device *device;
    struct timed_comm *comm;

    TABLE_EACH (&timings->comms, comm)
        comm->seen_from = NULL;
    TABLE_EACH (&timings->comms, comm)
        if (comm->count >= 2)
            comm_examine(comm);
    TABLE_EACH (&timings->devices, device)
        if (device->is_suspect)
            suspect_examine(device);
}
