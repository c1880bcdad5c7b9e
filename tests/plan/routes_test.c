/* The routes of the collectives across nodes, under the checker. */
#include <criterion/criterion.h>
#include <string.h>

#include "kernels/net/route.h"
#include "tests/plan/layouts.h"
#include "tests/plan/route_checker.h"
#include "tests/support/brief.h"
#include "tests/support/check.h"

enum { ROUTED_KINDS = 6, KIB = 1024 };

static struct rank_map rank_map;

static void rank_map_drop(void)
{
    rank_map_clear(&rank_map);
}

TestSuite(routes, .fini = rank_map_drop, .timeout = 240);

static struct route_outcome calls_prove(struct network_tuning tuning, const struct call *calls,
                                        uint32_t count)
{
    struct route_outcome outcome = routes_check(&(struct route_trial){&rank_map, tuning, calls, count, NULL});

    CHECKF(!outcome.fault[0], "%s", outcome.fault);
    return outcome;
}

static struct call call_plain(uint8_t kind, uint64_t bytes)
{
    return (struct call){.signature = {.count = bytes / 4, .kind = kind, .type = TYPE_F32}};
}

/* Calls follow each other without a pause, so each must also leave the areas fit for the next. */
static void layout_prove(struct random *random, uint64_t most_grains)
{
    struct call calls[2 * ROUTED_KINDS];
    uint32_t lanes = (uint32_t)random_between(random, 1, 3), room = (uint32_t)random_between(random, 1, 3);

    for (uint32_t index = 0; index < 2 * ROUTED_KINDS; index++) {
        uint8_t kind = call_kinds[index < ROUTED_KINDS ? index : random_below(random, ROUTED_KINDS)];
        bool by_rank = kind == OPERATION_REDUCE_SCATTER || kind == OPERATION_ALL_GATHER;
        uint64_t grains =
            random_size(random, 1, by_rank ? most_grains / rank_map.ranks + 4 : most_grains) - 1;
        calls[index] = call_draw(random, rank_map.ranks, kind, 16 * grains);
    }
    calls_prove(network_tuning_shrunken(&rank_map, lanes, room), calls, 2 * ROUTED_KINDS);
}

Test(routes, every_number_of_nodes)
{
    struct random random = random_open(1);

    for (uint32_t nodes = 2; nodes <= 70; nodes += is_brief() ? 11 : 1) {
        for (uint32_t most = 1; most <= 3; most += 2) {
            rank_map_drop();
            rank_map_draw(&random, nodes, 1, most, most > 1, &rank_map);
            layout_prove(&random, 12ull * nodes);
        }
    }
}

Test(routes, equal_and_unequal_nodes_in_any_order)
{
    struct random random = random_open(2);

    for (int round = 0; round < rounds_of(150); round++) {
        uint32_t fewest = (uint32_t)random_size(&random, 1, 8);
        uint32_t most = round % 2 ? fewest : (uint32_t)random_between(&random, fewest, 9);
        rank_map_drop();
        rank_map_draw(&random, (uint32_t)random_size(&random, 2, 12), fewest, most, round % 3, &rank_map);
        layout_prove(&random, 16ull * rank_map.ranks);
    }
}

Test(routes, the_widest_nodes)
{
    struct random random = random_open(3);

    for (uint32_t fewest = 1; fewest <= MAX_LOCAL_RANKS; fewest += MAX_LOCAL_RANKS - 1) {
        rank_map_drop();
        rank_map_draw(&random, 3, fewest, MAX_LOCAL_RANKS, true, &rank_map);
        layout_prove(&random, 1024);
    }
}

Test(routes, real_tunings_over_several_passes)
{
    struct random random = random_open(4);
    struct network_tuning tunings[] = {network_tuning_cpu, network_tuning_gpu};

    for (uint32_t index = 0; index < 2; index++) {
        struct call calls[ROUTED_KINDS];
        rank_map_drop();
        rank_map_draw(&random, 2 + index, 2, 3, true, &rank_map);
        tunings[index].lanes = 1;
        for (uint32_t kind = 0; kind < ROUTED_KINDS; kind++)
            calls[kind] = call_draw(&random, rank_map.ranks, call_kinds[kind],
                                    (kind == 3 || kind == 4 ? 300 : 1100) * KIB + 16);
        calls_prove(tunings[index], calls, ROUTED_KINDS);
    }
}

Test(routes, five_hundred_and_twelve_nodes_of_eight)
{
    struct random random = random_open(5);
    struct call calls[ROUTED_KINDS];

    if (is_brief())
        cr_skip_test("TEST_BRIEF is set");
    rank_map_draw(&random, 512, 8, 8, true, &rank_map);
    struct network_tuning tuning = network_tuning_shrunken(&rank_map, 1, 1);
    tuning.rail_bytes = 512 * 16;
    tuning.direct_bytes = 0;
    for (uint32_t kind = 0; kind < ROUTED_KINDS; kind++) {
        calls[kind] =
            call_draw(&random, rank_map.ranks, call_kinds[kind], kind == 3 || kind == 4 ? 16 : 512 * 16);
        calls[kind].in_place = 1;
    }
    calls[0].signature = (struct signature){2 * 512 * 8, 0, OPERATION_ALL_REDUCE, TYPE_F16, REDUCE_AVG, 0};
    calls_prove(tuning, calls, ROUTED_KINDS);
}

Test(routes, small_calls_take_logarithmic_rounds_and_large_ones_the_least_traffic)
{
    static const uint32_t layouts[][2] = {{2, 1}, {3, 2}, {8, 3}, {13, 4}};
    struct random random = random_open(6);

    for (uint32_t index = 0; index < 4; index++) {
        uint32_t nodes = layouts[index][0], rounds = layouts[index][1], rails = 2;
        uint64_t block = 2 * KIB, whole = block * nodes * rails;
        rank_map_drop();
        rank_map_draw(&random, nodes, rails, rails, true, &rank_map);
        struct network_tuning tuning = network_tuning_shrunken(&rank_map, 1, 4);

        struct call call = call_plain(OPERATION_ALL_REDUCE, 32);
        CHECK_EQ(calls_prove(tuning, &call, 1).most_messages, rounds);
        call = call_plain(OPERATION_ALL_REDUCE, whole);
        CHECK_EQ(calls_prove(tuning, &call, 1).most_sent, 2 * block * (nodes - 1));
        call = call_plain(OPERATION_REDUCE_SCATTER, block);
        CHECK_EQ(calls_prove(tuning, &call, 1).most_sent, block * (nodes - 1));
        call = call_plain(OPERATION_ALL_GATHER, block);
        CHECK_EQ(calls_prove(tuning, &call, 1).most_sent, block * (nodes - 1));
    }
}

static void skip_barriers(struct act *act)
{
    act->kind = act->kind == ACT_BARRIER ? ACT_NONE : act->kind;
}

static void skip_a_wait(struct act *act)
{
    act->kind = act->kind == ACT_AWAIT && act->round == 1 ? ACT_NONE : act->kind;
}

static void skip_a_message(struct act *act)
{
    act->kind = act->kind == ACT_SEND && act->sweep == 1 ? ACT_NONE : act->kind;
}

static void send_too_little(struct act *act)
{
    act->bytes -= act->bytes && act->sweep == 1 ? 16 : 0;
}

static void forget_the_weights(struct act *act)
{
    act->population = 0;
}

Test(routes, the_checker_notices_broken_routes)
{
    static const struct {
        act_mutation *mutate;
        const char *complaint;
    } mutants[] = {
        {skip_barriers, "the output"},      {skip_a_wait, "races"},
        {skip_a_message, "for ever"},       {send_too_little, "the output"},
        {forget_the_weights, "the output"},
    };
    struct random random = random_open(7);
    struct call call = call_plain(OPERATION_ALL_REDUCE, 4 * KIB);

    call.signature.op = REDUCE_AVG;
    rank_map_draw(&random, 5, 2, 2, false, &rank_map);
    for (size_t index = 0; index < sizeof(mutants) / sizeof(*mutants); index++) {
        struct route_outcome outcome = routes_check(&(struct route_trial){
            &rank_map, network_tuning_shrunken(&rank_map, 1, 2), &call, 1, mutants[index].mutate});
        CHECKF(strstr(outcome.fault, mutants[index].complaint), "mutant %zu gave: %s", index, outcome.fault);
    }
}
