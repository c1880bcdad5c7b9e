/* Steady timings that make a healthy rank or NIC look slow from one side, and slow ones like them. */
#include <criterion/criterion.h>
#include <stdio.h>

#include "daemon/ctl/slow.h"

TestSuite(suspects, .timeout = 10);

enum { NODES = 4, NODE_RANKS = 2, RANKS = NODES * NODE_RANKS, SLICE_US = TIMING_SLICE_NS / 1000 };
enum { RAIL = 1, NODE = RAIL + NODE_RANKS }; /* the first id of each kind of communicator */

static struct timings timings;

/* The rank is in its node's communicator and in its rail's, and spends equal times in them. */
static void rank_add(uint32_t rank, double outside)
{
    Ferry__CommReport piece = FERRY__COMM_REPORT__INIT;
    Ferry__DeviceTimes device = FERRY__DEVICE_TIMES__INIT;
    Ferry__CommTimes rail = FERRY__COMM_TIMES__INIT, node;
    uint32_t inside[TIMING_SLICES];

    for (int slice = 0; slice < TIMING_SLICES; slice++)
        inside[slice] = (uint32_t)((1 - outside) / 2 * SLICE_US);
    rail.has_collectives = true;
    rail.inside = inside;
    rail.n_inside = TIMING_SLICES;
    node = rail;
    rail.comm = RAIL + (node.rank = rank % NODE_RANKS);
    node.comm = NODE + (rail.rank = rank / NODE_RANKS);
    rail.size = NODES;
    node.size = NODE_RANKS;
    device.id = rank;
    device.pid = (int)rank;
    device.n_comms = 2;
    device.comms = (Ferry__CommTimes *[]){&rail, &node};
    piece.n_devices = 1;
    piece.devices = &(Ferry__DeviceTimes *){&device};
    timings_add(&timings, &piece);
}

/* The ranks of a node share its NIC. */
static void link_add(uint32_t rail, uint32_t from, uint32_t to, double busy_share)
{
    Ferry__CommReport piece = FERRY__COMM_REPORT__INIT;
    Ferry__LinkRate rate = FERRY__LINK_RATE__INIT;
    uint32_t busy[TIMING_SLICES];
    uint64_t bytes[TIMING_SLICES];
    char host[16];

    for (int slice = 0; slice < TIMING_SLICES; slice++) {
        busy[slice] = (uint32_t)(busy_share * SLICE_US);
        bytes[slice] = 1 << 30;
    }
    snprintf(piece.host = host, sizeof host, "node%u", from);
    rate.comm = RAIL + rail;
    rate.nic = "nic";
    rate.from = rate.rank = from;
    rate.to = rate.peer = to;
    rate.n_busy = rate.n_bytes = TIMING_SLICES;
    rate.busy = busy;
    rate.bytes = bytes;
    piece.n_rates = 1;
    piece.rates = &(Ferry__LinkRate *){&rate};
    timings_add(&timings, &piece);
}

/* Returns the culprit's node, or -1. */
static int culprit_find(enum verdict verdict)
{
    slow_ranks_find(&timings);
    slow_links_find(&timings);
    const struct slow_cause *cause = cause_find(&timings, RAIL);
    int node = cause ? cause->device->pid / NODE_RANKS : -1;

    cr_assert(!cause || cause->verdict == verdict);
    timings_clear(&timings);
    return node;
}

static int ranks_judge(const double outside[RANKS])
{
    for (uint32_t rank = 0; rank < RANKS; rank++)
        rank_add(rank, outside[rank]);
    return culprit_find(VERDICT_SLOW);
}

Test(suspects, a_rank_beside_a_fast_one_is_not_slow)
{
    cr_assert_eq(ranks_judge((double[]){0.6, 0.6, 0.61, 0.59, 0.6, 0.6, 0.6, 0.6}), -1);
    cr_assert_eq(ranks_judge((double[]){0.6, 0.6, 0.63, 0.59, 0.6, 0.6, 0.6, 0.6}), 1);
}

Test(suspects, the_ranks_of_a_slow_node_do_not_clear_each_other)
{
    cr_assert_eq(ranks_judge((double[]){0.6, 0.6, 0.6, 0.6, 0.63, 0.63, 0.6, 0.6}), 2);
}

/* The links from one node take these times, by rail, and those of the others 0.04. */
static int links_judge(uint32_t node, const double busy[NODE_RANKS])
{
    for (uint32_t rank = 0; rank < RANKS; rank++)
        rank_add(rank, 0.6);
    for (uint32_t link = 0; link < RANKS * NODES; link++) {
        uint32_t rail = link % NODE_RANKS, from = link / NODE_RANKS % NODES, to = link / RANKS;
        if (from != to)
            link_add(rail, from, to, from == node ? busy[rail] : 0.04);
    }
    return culprit_find(VERDICT_SLOW_LINK);
}

Test(suspects, a_link_that_queues_behind_another_of_its_nic_is_not_slow)
{
    cr_assert_eq(links_judge(3, (double[]){0.01, 0.07}), -1);
    cr_assert_eq(links_judge(3, (double[]){0.02, 0.14}), 3);
}
