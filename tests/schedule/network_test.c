/* Puts the collectives across nodes through the checker. */
#include <criterion/criterion.h>

#include "kernels/reduction.h"
#include "tests/schedule/layouts.h"
#include "tests/schedule/runs.h"
#include "tests/support/brief.h"
#include "tests/support/check.h"

static struct rank_map rank_map;

static void job_close(void)
{
    runs_close();
    rank_map_clear(&rank_map);
}

TestSuite(network, .init = runs_open, .fini = job_close, .timeout = 240);

static void job_open(uint32_t nodes, uint32_t fewest, uint32_t most, bool shuffled)
{
    uint32_t channels = (uint32_t)random_between(&chance, 1, nodes * most > 100 ? 1 : 3);
    struct tuning tuning = tuning_shrunken(most, channels);

    job_close();
    rank_map_draw(&chance, nodes, fewest, most, shuffled, &rank_map);
    tuning.partial_sums = (uint32_t)random_between(&chance, PARTIAL_SUMS_FP32, PARTIAL_SUMS_NATIVE);
    nodes_use(&rank_map, tuning,
              network_tuning_shrunken(&rank_map, channels, (uint32_t)random_between(&chance, 1, 3)));
}

static bool is_by_rank(uint8_t kind)
{
    return kind == OPERATION_REDUCE_SCATTER || kind == OPERATION_ALL_GATHER || kind == OPERATION_ALL_TO_ALL;
}

/* Most sizes suit every type, and so leave the choice of one to chance. */
static struct call draw_up_to(uint8_t kind, uint64_t most_bytes)
{
    uint64_t bytes =
        random_size(&chance, 0, is_by_rank(kind) ? most_bytes / rank_map.ranks + 40 : most_bytes);
    return draw(kind, random_below(&chance, 4) ? (bytes + 7) / 8 * 8 : bytes);
}

/* Calls follow each other without a pause, so each must also leave the regions fit for the next. */
static void pass_all_kinds(uint64_t most_bytes, uint32_t more)
{
    struct call calls[4 * CALL_KINDS];
    uint32_t count = CALL_KINDS_ACROSS_NODES + more;

    for (uint32_t index = 0; index < count; index++) {
        uint64_t place = random_below(&chance, index + 1);
        uint8_t kind =
            call_kinds[index < CALL_KINDS_ACROSS_NODES ? index : random_below(&chance, CALL_KINDS)];
        struct call call = draw_up_to(kind, most_bytes);
        const struct rank_location root = rank_map.locations[call.signature.root];
        call.sender = rank_map.tables[rank_map.nodes + 1 + rank_map.tables[root.node]];
        calls[index] = calls[place];
        calls[place] = call;
    }
    pass(calls, count);
}

Test(network, every_number_of_nodes)
{
    for (uint32_t nodes = 2; nodes <= 73; nodes += is_brief() ? 17 : 1) {
        for (uint32_t most = 1; most <= (nodes < 24 || nodes % 5 == 1 ? 3 : 1); most += 2) {
            job_open(nodes, 1, most, most > 1);
            pass_all_kinds(400ull * nodes, nodes < 24 ? 6 : 1);
        }
    }
}

Test(network, equal_and_unequal_nodes_in_any_order)
{
    for (int round = 0; round < rounds_of(100); round++) {
        uint32_t fewest = (uint32_t)random_size(&chance, 1, 8);
        uint32_t most = round % 2 ? fewest : (uint32_t)random_between(&chance, fewest, 9);
        job_open((uint32_t)random_size(&chance, 2, 12), fewest, most, round % 3);
        pass_all_kinds(512ull * rank_map.ranks, 6);
    }
}

Test(network, long_sequences_on_few_ranks)
{
    for (int round = 0; round < rounds_of(100); round++) {
        job_open(round % 4 ? 2 + round % 3 : 9 + round % 3, 1, 1 + round % 2, true);
        pass_all_kinds(1000ull * rank_map.nodes, 24);
    }
}

Test(network, the_widest_nodes)
{
    for (uint32_t fewest = 1; fewest <= MAX_LOCAL_RANKS; fewest += MAX_LOCAL_RANKS - 1) {
        job_open(is_brief() ? 2 : 3, fewest, MAX_LOCAL_RANKS, true);
        pass_all_kinds(16 * KIB, 0);
    }
}

Test(network, real_tunings_over_several_chunks)
{
    static const uint32_t layouts[][3] = {{2, 1, 1}, {3, 2, 3}, {2, 8, 8}, {9, 1, 1}, {18, 1, 2}};

    for (size_t index = 0; index < (is_brief() ? 4 : 2 * LENGTH(layouts)); index++) {
        const uint32_t *layout = layouts[index / 2];
        struct call calls[CALL_KINDS_ACROSS_NODES];
        job_open(layout[0], layout[1], layout[2], true);
        nodes_use(&rank_map, index % 2 ? tuning_gpu : tuning_cpu,
                  network_tuning_for(index % 2, MAX_NETWORK_CHANNELS, &rank_map,
                                     (uint32_t)(index / 2 % 3 * 500000)));
        pass_all_kinds(4 * MIB, 2);
        for (uint32_t kind = 0; kind < LENGTH(calls); kind++)
            calls[kind] =
                draw(call_kinds[kind],
                     (is_by_rank(call_kinds[kind]) ? 12 * MIB / rank_map.ranks / 8 * 8 : 12 * MIB) + 8);
        pass(calls, LENGTH(calls));
    }
}

Test(network, blocks_above_4_gib)
{
    job_open(2, 2, 2, false);
    setup.network = network_tuning_cpu;
    setup.network.channels = 1;
    setup.network.chunk_bytes = setup.network.staging_bytes = 8 * MIB;
    for (uint32_t kind = 0; kind < CALL_KINDS_ACROSS_NODES; kind++) {
        struct call call = draw(call_kinds[kind], (1ull << 32) + 4104);
        pass(&call, 1);
        runs_close();
    }
}

/* The work of ReduceScatter and AllGather grows with the square of the ranks, so the widest job has neither.
 */
Test(network, hundreds_of_nodes)
{
    static const uint32_t layouts[][2] = {{512, 8}, {64, 8}, {579, 1}};

    if (is_brief())
        cr_skip_test("TEST_BRIEF is set");
    for (size_t index = 0; index < LENGTH(layouts); index++) {
        job_open(layouts[index][0], layouts[index][1], layouts[index][1], true);
        setup.network.rail_bytes = rank_map.nodes * 16;
        setup.network.oneshot_bytes = 0;
        for (uint32_t kind = 0; kind < CALL_KINDS_ACROSS_NODES; kind++) {
            struct call call =
                draw(call_kinds[kind], is_by_rank(call_kinds[kind]) ? 16 : rank_map.nodes * 16);
            if (kind == 0)
                call.signature =
                    (struct signature){rank_map.nodes * 16, 0, OPERATION_ALL_REDUCE, TYPE_F16, REDUCE_AVG, 0};
            if (index > 0 || !is_by_rank(call_kinds[kind]))
                pass(&call, 1);
        }
    }
}

static struct outcome pass_plain(uint8_t kind, uint64_t bytes)
{
    struct call call = call_plain(kind, bytes, 0);
    return pass(&call, 1);
}

Test(network, small_calls_take_a_round_for_each_level_and_large_ones_the_least_traffic)
{
    static const uint32_t layouts[][2] = {{2, 1}, {3, 2}, {8, 7}, {12, 5 + 1}, {32, 7 + 3}};

    for (size_t index = 0; index < LENGTH(layouts); index++) {
        uint32_t nodes = layouts[index][0], rails = 2;
        uint64_t block = 2 * KIB;
        job_open(nodes, rails, rails, true);
        setup.network = network_tuning_shrunken(&rank_map, 1, 4);
        setup.network.chunk_bytes = setup.network.staging_bytes = setup.network.direct_bytes = MIB;

        CHECK_EQ(pass_plain(OPERATION_ALL_REDUCE, 32).most_messages, layouts[index][1]);
        CHECK_EQ(pass_plain(OPERATION_ALL_REDUCE, block * nodes * rails).most_sent, 2 * block * (nodes - 1));
        CHECK_EQ(pass_plain(OPERATION_REDUCE_SCATTER, block).most_sent, block * (nodes - 1));
        CHECK_EQ(pass_plain(OPERATION_ALL_GATHER, block).most_sent, block * (nodes - 1));
        CHECK_EQ(pass_plain(OPERATION_ALL_TO_ALL, block).most_sent, block * rails * (nodes - 1));
        CHECK_EQ(pass_plain(OPERATION_ALL_TO_ALL, block).most_messages, nodes - 1);
    }
}

Test(network, equal_nodes_forward_an_all_to_all)
{
    for (uint32_t nodes = 2; nodes <= MAX_FORWARDING_NODES; nodes += is_brief() ? 15 : 3) {
        uint32_t size = nodes == 2 ? MAX_RAILS : 1 + nodes % 2 + nodes % 5 / 4;
        job_open(nodes, size, size, true);
        struct call calls[4];
        for (size_t index = 0; index < LENGTH(calls); index++)
            calls[index] =
                draw_up_to(index == 1 ? OPERATION_ALL_REDUCE : OPERATION_ALL_TO_ALL, 100ull * rank_map.ranks);
        CHECK(!network_needs_transfers(&(struct network_planner){.rank_map = &rank_map}, &calls->signature));
        pass(calls, LENGTH(calls));
    }
}

/* Each row has the nodes, their size, the call, and the blocks that a rank sends from, and receives into, its
 * own buffers. An AllReduce has a block for each rank. */
Test(network, registered_buffers_travel_in_place)
{
    static const uint32_t rows[][5] = {
        {2, 1, OPERATION_ALL_REDUCE, 2, 0},     {4, 1, OPERATION_ALL_REDUCE, 6, 3},
        {4, 2, OPERATION_ALL_REDUCE, 3, 3},     {16, 1, OPERATION_ALL_REDUCE, 28, 14},
        {8, 1, OPERATION_ALL_GATHER, 7, 7},     {3, 4, OPERATION_ALL_GATHER, 2, 2},
        {5, 1, OPERATION_REDUCE_SCATTER, 4, 0}, {12, 1, OPERATION_ALL_TO_ALL, 11, 11},
    };
    const uint64_t block = 4 * KIB;

    for (size_t index = 0; index < LENGTH(rows); index++) {
        const uint32_t *row = rows[index];
        job_open(row[0], row[1], row[1], true);
        setup.network.oneshot_bytes = 0;
        struct call call =
            call_plain((uint8_t)row[2], is_by_rank((uint8_t)row[2]) ? block : block * rank_map.ranks, 0);
        call.registered[SIDE_IN] = call.registered[SIDE_OUT] = ALL_RANKS;
        setup.network.chunk_bytes = setup.network.staging_bytes = MIB;
        setup.network.channels = 1;
        struct outcome outcome = pass(&call, 1);
        CHECK_EQ(outcome.sent_direct, row[3] * block * rank_map.ranks);
        CHECK_EQ(outcome.received_direct, row[4] * block * rank_map.ranks);
    }
}

Test(network, small_rooted_calls_run_ahead_on_up_to_8_nodes)
{
    static const uint8_t kinds[] = {OPERATION_BROADCAST, OPERATION_REDUCE,     OPERATION_SCATTER,
                                    OPERATION_GATHER,    OPERATION_ALL_REDUCE, OPERATION_ALL_TO_ALL};
    uint32_t deferred = 0, detached = 0;

    for (int round = 0; round < rounds_of(100); round++) {
        struct call calls[16];
        job_open(2 + round % 7, 1 + round % 2, 1 + round % 2 + round % 3, true);
        setup.tuning.root_ahead_bytes = 1024;
        for (struct call *call = calls; call < calls + LENGTH(calls); call++)
            *call = draw_up_to(kinds[random_below(&chance, LENGTH(kinds))], 1500);
        struct outcome outcome = pass(calls, LENGTH(calls));
        deferred += outcome.deferred;
        detached += outcome.detached;
    }
    CHECK(deferred && detached);
}

Test(network, real_tunings_let_1_mib_run_ahead)
{
    for (uint32_t index = 0; index < (is_brief() ? 6 : 28); index++) {
        uint32_t size = index / 2 % 2 ? 1 + index % 5 * 3 % 8 : 1;
        job_open(8 - index / 4, size, size, true);
        nodes_use(&rank_map, index % 2 ? tuning_gpu : tuning_cpu,
                  network_tuning_for(index % 2, MAX_NETWORK_CHANNELS, &rank_map, index % 3 * 400000));
        CHECK(pass_plain(OPERATION_BROADCAST, MIB).deferred && pass_plain(OPERATION_REDUCE, MIB).deferred);
        CHECK(!pass_plain(OPERATION_BROADCAST, MIB + 1).deferred);
    }
}

/* The mismatched ranks are any, or whole nodes, so that no node can tell by itself. */
Test(network, every_rank_finds_a_mismatch)
{
    for (int round = 0; round < rounds_of(300); round++) {
        job_open(2 + round % (round % 2 ? 19 : 4), 1, 1 + round % 3, true);
        struct call calls[3] = {[2] = call_plain(OPERATION_ALL_REDUCE, 0, 0)};
        setup.tuning.root_ahead_bytes = 1024;
        for (size_t index = 0; index < 2; index++)
            calls[index] = draw_up_to(call_kinds[random_below(&chance, CALL_KINDS - 1)], 3000);

        uint64_t nodes = random_between(&chance, 1, (1u << rank_map.nodes) - 2), ranks = 0;
        for (uint32_t rank = 0; rank < rank_map.ranks; rank++)
            ranks |= (nodes >> rank_map.locations[rank].node & 1) << rank;
        mismatch_draw(&calls[1], round % 4 ? ranks : 1ull << random_below(&chance, rank_map.ranks), 3000);
        uint32_t apart = round % 5 != 0;
        pass(calls, apart);
        pass(calls + apart, LENGTH(calls) - apart);
    }
}
