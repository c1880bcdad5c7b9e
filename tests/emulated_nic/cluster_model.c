/* Prints what the cost model predicts for clusters that nobody has run Ferry on, beside NCCL's published
 * figures. The calls are cut by the library's own planner. */
#include <stdio.h>
#include <stdlib.h>

#include "kernels/reduction.h"
#include "libclient/algo/cost.h"

enum { NODE_RANKS = 8, MEGABITS = 400000 };

#define MIB (1ull << 20)
#define GIB (1ull << 30)

/* docs/reference/network-performance.md has the sources. */
static const struct cluster {
    uint32_t nodes;
    const char *all_reduce, *all_gather, *small;
} clusters[] = {
    {2, "435", "", "88"}, {8, "366", "", ""}, {32, "", "200", ""}, {128, "", "", ""},
    {512, "", "", ""},    {2048, "", "", ""}, {16384, "", "", ""},
};

/* `bytes` is the size of the larger buffer. */
static double microseconds_of(const struct planner *planner, enum operation_kind kind, uint64_t bytes,
                              bool registered)
{
    uint64_t blocks = kind == OPERATION_ALL_REDUCE ? 1 : planner->network->topology.ranks;
    struct work work = {.signature = {bytes / sizeof(float) / blocks, 0, kind, TYPE_F32, REDUCE_SUM, 0}};
    struct cost cost = {.planner = planner, .rates = cost_rates_for(true, MEGABITS, true)};

    cost_add(&cost, &work, registered);
    return cost_microseconds(&cost);
}

/* In GB/s, as nccl-tests defines it. */
static void bus_bandwidths_print(const struct planner *planner, enum operation_kind kind, uint64_t bytes)
{
    double ranks = planner->network->topology.ranks;
    double crossing = (double)bytes * (ranks - 1) / ranks * (kind == OPERATION_ALL_REDUCE ? 2 : 1) / 1000;

    printf(" %.0f / %.0f |", crossing / microseconds_of(planner, kind, bytes, false),
           crossing / microseconds_of(planner, kind, bytes, true));
}

static bool row_print(const struct cluster *cluster)
{
    uint32_t ranks = cluster->nodes * NODE_RANKS, *labels = calloc(ranks, sizeof *labels);
    struct rank_map rank_map;
    struct network_planner network;
    struct planner planner;

    for (uint32_t rank = 0; labels && rank < ranks; rank++)
        labels[rank] = rank / NODE_RANKS;
    bool mapped = labels && rank_map_init(&rank_map, labels, ranks);
    free(labels);
    if (!mapped)
        return false;
    struct network_tuning tuning = network_tuning_for(true, tuning_gpu.channels, &rank_map, MEGABITS);
    network_planner_init(&network, &planner, &tuning_gpu, &tuning, &rank_map, 0);

    printf("| %u |", cluster->nodes);
    bus_bandwidths_print(&planner, OPERATION_ALL_REDUCE, GIB);
    printf(" %s |", cluster->all_reduce);
    bus_bandwidths_print(&planner, OPERATION_ALL_GATHER, 2 * GIB);
    printf(" %s | %.0f | %s |\n", cluster->all_gather,
           microseconds_of(&planner, OPERATION_ALL_REDUCE, MIB, false), cluster->small);
    planner_clear(&planner);
    rank_map_clear(&rank_map);
    return true;
}

int main(void)
{
    printf("Modelled, not measured: nodes of %d GPUs, each with a NIC of %d Gb/s. Pairs are plain / "
           "registered.\n\n"
           "| Nodes | AllReduce 1 GiB, bus GB/s | NCCL, published | AllGather 2 GiB, bus GB/s | NCCL, "
           "published | "
           "AllReduce 1 MiB, µs | NCCL, published |\n|---|---|---|---|---|---|---|\n",
           NODE_RANKS, MEGABITS / 1000);
    for (size_t index = 0; index < sizeof clusters / sizeof *clusters; index++) {
        if (!row_print(&clusters[index])) {
            perror("cluster-model");
            return 1;
        }
    }
    return 0;
}
