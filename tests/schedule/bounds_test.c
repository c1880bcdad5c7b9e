/* Checks, without running them, that the schedules of the largest jobs fit their format and their memory. */
#include <criterion/criterion.h>
#include <stdlib.h>

#include "kernels/task.h"
#include "tests/schedule/layouts.h"
#include "tests/schedule/runs.h"
#include "tests/support/brief.h"
#include "tests/support/check.h"

enum { POOL_BUDGET = 96 * MIB };

static struct rank_map rank_map;
static struct network_planner network;
static struct planner planner;

TestSuite(bounds, .init = runs_open, .timeout = 240);

#define CHECK_FITS(condition)                                                                                \
    CHECKF(condition, "rank %u of %u on %u nodes, kind %u, %llu of type %u: false: %s",                      \
           network.topology.rank, rank_map.ranks, rank_map.nodes, work->signature.kind,                      \
           (unsigned long long)work->signature.count, work->signature.type, #condition)

static void region_check(const struct work *work, struct block_ref at, uint64_t cells)
{
    uint64_t start = (uint64_t)at.block * NET_REGION_UNIT;

    CHECK_FITS(start == 0 || region_end(&network, start - 1) == start);
    CHECK_FITS(start + (at.cell + cells) * work->net_cell * (at.wide ? work->widening : 1) <=
               region_end(&network, start));
}

static void operand_check(const struct work *work, const struct schedule_operand *operand)
{
    const struct block_ref locations[] = {operand->source, operand->target, operand->staged};

    for (const struct block_ref *at = locations; at < locations + LENGTH(locations); at++) {
        bool is_staged = at == locations + 2 || at->buffer == BUFFER_TEMP || at->member != planner.rank;
        uint64_t cells = operand->is_run ? (uint64_t)operand->cells
                                         : divide_up(work->chunk, work->net_cell) + operand->cells - 1;
        if (at->buffer == BUFFER_NET)
            region_check(work, *at, cells + (cells - 1) * at->holder);
        else if (at->buffer && is_staged)
            CHECK_FITS((at->cell + (uint64_t)operand->cells) * work->chunk <=
                       planner.layout.collective.staging_bytes);
        CHECK_FITS(!at->listed || at->buffer == BUFFER_NET ||
                   at->block + (uint32_t)operand->cells <= rank_map.ranks);
    }
}

static void work_check(const struct work *work)
{
    const struct schedule *schedule = work->schedule;

    CHECK_FITS(work->channels >= 1 && work->channels <= network.layout.channels);
    CHECK_FITS(!work->span || (work->net_cell && work->chunk));
    CHECK_FITS(schedule->move_count <= SCHEDULE_MAX_MOVES &&
               schedule->operand_count <= SCHEDULE_MAX_OPERANDS);
    CHECK_FITS(schedule->message_count <= SCHEDULE_MAX_MESSAGES && schedule->depth <= SCHEDULE_MAX_LAG);
    for (uint32_t index = 0; index < schedule->move_count; index++)
        CHECK_FITS(schedule_moves(schedule)[index].count <= MAX_LOCAL_RANKS);
    for (uint32_t index = 0; index < schedule->operand_count && work->span; index++)
        operand_check(work, schedule_operands(schedule) + index);
    for (uint32_t index = 0; index < schedule->message_count; index++) {
        const struct message *message = schedule_messages(schedule) + index;
        CHECK_FITS(message->partner < network.topology.partner_count);
        CHECK_FITS(network.topology.partners[message->partner] < rank_map.ranks);
        CHECK_FITS(message->to.exchange < PARITY_STAGING_SHIFT);
        region_check(work, message->from, message->cells);
        region_check(work, message->to, message->cells);
    }
}

/* Each partner must have this rank in the place that it says. */
static void partners_check(const struct topology *own)
{
    CHECK(own->partner_count <= MAX_PARTNERS);
    for (uint32_t index = 0; index < own->partner_count; index++) {
        struct topology theirs;
        if (own->partners[index] == NO_PARTNER)
            continue;
        topology_init(&theirs, &rank_map, own->partners[index]);
        CHECK_EQ(theirs.partners[own->places[index]], own->rank);
    }
}

static void rank_check(uint32_t rank, bool gpu)
{
    static const uint8_t types[] = {TYPE_F32, TYPE_F16, TYPE_E4M3};

    struct network_tuning tuning =
        network_tuning_for(gpu, MAX_NETWORK_CHANNELS, &rank_map, (uint32_t)random_below(&chance, 3) * 400000);

    network_planner_init(&network, &planner, gpu ? &tuning_gpu : &tuning_cpu, &tuning, &rank_map, rank);
    uint64_t pool_bytes = 2ull * network.layout.channels * network.layout.buffer_bytes;
    CHECKF(network.layout.channels > 0 && pool_bytes <= network.pool_bytes &&
               network.pool_bytes <= POOL_BUDGET,
           "%u ranks on %u nodes have %u channels with buffers of %u bytes", rank_map.ranks, rank_map.nodes,
           network.layout.channels, network.layout.buffer_bytes);
    partners_check(&network.topology);

    uint32_t root = (uint32_t)random_below(&chance, rank_map.ranks);
    for (uint32_t kind = 0; kind < CALL_KINDS_ACROSS_NODES; kind++) {
        for (uint64_t most = 1; most < 1ull << 36; most *= 2) {
            for (size_t type = 0; type < LENGTH(types); type++) {
                struct work work = {
                    .signature = call_plain(call_kinds[kind], random_between(&chance, most / 2, most), root)
                                     .signature};
                work.signature.type = types[type];
                CHECK(planner_plan(&planner, &work, MAX_CHANNELS));
                work_check(&work);
            }
        }
    }
    planner_clear(&planner);
}

/* The first node has `first` ranks, and the others `rest`. The ranks checked include an extra node's. */
static void job_check(uint32_t nodes, uint32_t first, uint32_t rest)
{
    uint32_t ranks = first + (nodes - 1) * rest, *labels = malloc(ranks * sizeof(*labels));

    CHECK(labels);
    for (uint32_t rank = 0; rank < ranks; rank++)
        labels[rank] = rank < first ? 0 : 1 + (rank - first) / rest;
    CHECK(rank_map_init(&rank_map, labels, ranks));
    CHECK(rank_map.tree.levels <= TREE_MAX_LEVELS);
    uint32_t chosen[] = {0, first - 1, rank_map.tables[rank_map.tree.radices[0] % nodes], ranks - rest};
    for (size_t index = 0; index < LENGTH(chosen); index++)
        rank_check(chosen[index], (index + nodes) % 2);
    rank_map_clear(&rank_map);
    free(labels);
}

Test(bounds, up_to_16384_nodes_of_8_ranks)
{
    static const uint32_t nodes[] = {2, 9, 71, 512, 575, 1000, 4607, 9215, 16383, 16384};

    for (size_t index = 0; index < LENGTH(nodes); index += is_brief() ? 3 : 1)
        job_check(nodes[index], 8, 8);
}

Test(bounds, up_to_131072_nodes_of_1_rank)
{
    static const uint32_t nodes[] = {2, 143, 4096, 36863, 131071, 131072};

    for (size_t index = 0; index < (is_brief() ? 3 : LENGTH(nodes)); index++)
        job_check(nodes[index], 1, 1);
}

Test(bounds, wide_and_uneven_nodes)
{
    static const uint32_t layouts[][3] = {{2048, 64, 64}, {2048, 1, 64},  {2047, 17, 64},  {16384, 1, 8},
                                          {1000, 64, 1},  {16384, 64, 1}, {131009, 64, 1}, {65000, 3, 2}};

    for (size_t index = 0; index < LENGTH(layouts); index += is_brief() ? 5 : 1)
        job_check(layouts[index][0], layouts[index][1], layouts[index][2]);
}
