/* Puts the algorithms within a node, and the planner's choices among them, through the checker. */
#include <criterion/criterion.h>

#include "kernels/reduction.h"
#include "tests/schedule/runs.h"
#include "tests/support/brief.h"
#include "tests/support/check.h"

TestSuite(node, .init = runs_open, .fini = runs_close, .timeout = 240);

static struct call draw_any(uint64_t most_bytes)
{
    uint8_t kind = call_kinds[random_below(&chance, CALL_KINDS)];
    return draw(kind, random_size(&chance, 0, most_bytes));
}

static void pass_one(uint8_t kind, uint64_t bytes)
{
    struct call call = draw(kind, bytes);
    pass(&call, 1);
}

/* A call that the choice's algorithm supports. */
static struct call draw_for(struct choice choice, uint64_t bytes)
{
    const struct algorithm *algorithm = choice.algorithm;
    struct call call;

    do
        call = draw(algorithm->kind, bytes);
    while (algorithm->supports && !algorithm->supports(&call.signature, setup.ranks));
    call.choice = choice;
    return call;
}

/* Each row of algorithms.def that takes this many ranks, and the transfers, in each protocol that they have.
 */
static void each_choice(void (*check)(struct choice choice))
{
    for (size_t row = 0; row == 0 || algorithms[row - 1]; row++) {
        const struct algorithm *algorithm = algorithms[row] ? algorithms[row] : &send_receive;
        struct signature easiest = call_plain(algorithm->kind, 0, 0).signature;
        if (algorithm->supports && !algorithm->supports(&easiest, setup.ranks))
            continue;
        for (int ll = 0; ll <= algorithm->has_ll; ll++)
            check((struct choice){algorithm, .ll = ll});
    }
}

static void ring_use(void)
{
    static uint8_t ring[MAX_LOCAL_RANKS];

    ring_draw(&chance, setup.ranks, ring);
    setup.ring = ring;
}

/* Sizes are alike if they have the same schedule, one, two or more channels and chunks, and may run ahead. */
static uint64_t regime_of(struct planner *planner, uint8_t kind, uint64_t bytes)
{
    struct work work = {
        .signature = call_plain(kind, bytes, setup.ranks > 1 && kind != OPERATION_BROADCAST).signature};

    CHECK(planner_plan(planner, &work, MAX_CHANNELS));
    uint32_t channels = work.channels == setup.tuning.channels ? 0 : work.channels > 1 ? 2 : 1;
    return (uint64_t)work.schedule << 8 | channels << 4 | (work.wait_us != 0) << 2 |
           ((work.span > work.chunk) + (work.span > 2ull * work.chunk));
}

/* Finds by bisection where the regime changes, and checks both sides. */
static void pass_boundaries(struct planner *planner, uint8_t kind, uint64_t low, uint64_t high)
{
    if (regime_of(planner, kind, low) == regime_of(planner, kind, high))
        return;
    if (high - low > 1) {
        pass_boundaries(planner, kind, low, (low + high) / 2);
        pass_boundaries(planner, kind, (low + high) / 2, high);
        return;
    }
    pass_one(kind, low);
    pass_one(kind, high);
}

static void pass_all_boundaries(struct tuning tuning, uint32_t ranks, enum link_kind links,
                                uint64_t most_bytes)
{
    static struct planner planner;

    node_use(tuning, ranks);
    setup.links = links;
    planner_init(&planner, &tuning, ranks, 0);
    planner_select_for(&planner, links);
    for (int kind = 0; kind < CALL_KINDS; kind++) {
        pass_one(call_kinds[kind], 0);
        pass_one(call_kinds[kind], 1);
        for (uint64_t bytes = 1; bytes < most_bytes; bytes *= 2)
            pass_boundaries(&planner, call_kinds[kind], bytes, 2 * bytes);
    }
    planner_clear(&planner);
}

Test(node, cpu_at_every_boundary)
{
    for (uint32_t ranks = 1; ranks <= 9; ranks += is_brief() ? 3 : 1) {
        pass_all_boundaries(tuning_cpu, ranks, LINK_MEMORY, 16 * MIB);
        pass_all_boundaries(tuning_with_ll(tuning_cpu, 0), ranks, LINK_MEMORY, 64 * KIB);
        pass_all_boundaries(tuning_with_ll(tuning_cpu, UINT32_MAX), ranks, LINK_MEMORY, MIB);
    }
    pass_all_boundaries(tuning_cpu, 16, LINK_MEMORY, MIB);
    if (!is_brief())
        pass_all_boundaries(tuning_cpu, 64, LINK_MEMORY, 8 * KIB);
}

/* Each rank counts the barriers of an operation that ran ahead by its own schedule's depth. */
Test(node, the_empty_collective_is_as_deep_on_every_rank)
{
    static struct planner planner;

    for (uint32_t rank = 0; rank < 4; rank++) {
        struct work work = {.signature.kind = OPERATION_ALL_TO_ALL_V};
        planner_init(&planner, &tuning_gpu, 4, rank);
        CHECK(planner_plan(&planner, &work, 1));
        CHECK_EQ(work.schedule->depth, 1);
        planner_clear(&planner);
    }
}

Test(node, gpu_at_every_boundary)
{
    static const uint32_t channels[] = {1, 5, 8, 32, MAX_CHANNELS};

    for (uint32_t ranks = 1; ranks <= (is_brief() ? 3 : 9); ranks++)
        for (size_t index = 0; index < LENGTH(channels) - (ranks > 4) - (ranks > 4 && ranks != 8); index++)
            pass_all_boundaries(tuning_with_channels(channels[index]), ranks, (index + ranks) % LINK_KINDS,
                                64 * MIB);
}

Test(node, gpu_with_no_ll_or_all_that_fits)
{
    for (uint32_t ranks = 2; ranks <= (is_brief() ? 2 : 8); ranks += 3) {
        pass_all_boundaries(tuning_with_ll(tuning_gpu, 0), ranks, LINK_MEMORY, MIB);
        pass_all_boundaries(tuning_with_ll(tuning_gpu, UINT32_MAX), ranks, LINK_MEMORY, 8 * MIB);
    }
}

Test(node, gpu_with_many_ranks)
{
    pass_all_boundaries(tuning_with_channels(8), 16, LINK_MEMORY, is_brief() ? KIB : 8 * MIB);
    node_use(tuning_gpu, 64);
    for (int kind = 0; kind < CALL_KINDS; kind++)
        pass_one(call_kinds[kind], 3001);
    pass_one(OPERATION_ALL_REDUCE, 200001);
    if (!is_brief())
        pass_one(OPERATION_ALL_REDUCE, 17 * MIB + 8);
    pass_one(OPERATION_SEND, 17 * MIB + 1);
}

static void pass_small_sizes(struct choice choice)
{
    for (uint64_t bytes = 0; bytes <= (choice.ll ? 32 : 100) * setup.ranks; bytes += is_brief() ? 7 : 1) {
        struct call call = draw_for(choice, bytes);
        pass(&call, 1);
    }
}

Test(node, every_algorithm_at_every_small_size)
{
    for (uint32_t ranks = 1; ranks <= 4; ranks++) {
        node_use(tuning_shrunken(ranks, 2), ranks);
        each_choice(pass_small_sizes);
    }
}

/* Three chunks keep all stages of most busy at once. The protocol must be the one that was asked for. */
static void pass_in_protocol(struct choice choice)
{
    uint64_t slices = choice.algorithm->cut == BLOCKS_OF_COUNT ? 1 : setup.ranks - 1;
    struct call call =
        draw_for(choice, choice.ll ? 13 * slices : 32 * slices * setup.tuning.channels * 2 + 24);

    call.sender = (call.signature.root + 1) % setup.ranks;
    struct outcome outcome = pass(&call, 1);
    CHECK(choice.ll ? outcome.ll_bytes || outcome.buffered : !outcome.ll_bytes);
}

Test(node, every_algorithm_on_any_number_of_ranks_in_any_ring)
{
    for (uint32_t ranks = 2; ranks <= MAX_LOCAL_RANKS; ranks++) {
        if (ranks > (is_brief() ? 9 : 18) && ranks % 32 && (is_brief() || ranks % 15 != 3))
            continue;
        struct tuning tuning = tuning_shrunken(ranks, ranks < 10 ? 3 : 1);
        tuning.pushes = ranks % 2;
        node_use(tuning, ranks);
        ring_use();
        each_choice(pass_in_protocol);
    }
}

static void pass_with_real_tuning(struct choice choice)
{
    struct call call = draw_for(choice, random_size(&chance, KIB, choice.ll ? 128 * KIB : 8 * MIB));
    pass(&call, 1);
}

Test(node, every_algorithm_with_the_real_tunings)
{
    for (uint32_t ranks = 2; ranks <= 8; ranks += is_brief() ? 6 : 1) {
        for (int gpu = 0; gpu < 2; gpu++) {
            node_use(gpu ? tuning_with_channels(ranks % 2 ? 3 : 16) : tuning_cpu, ranks);
            ring_use();
            each_choice(pass_with_real_tuning);
        }
    }
}

static void pass_roots(struct choice choice)
{
    uint32_t ranks = setup.ranks, senders = choice.algorithm->kind == OPERATION_SEND ? ranks : 1;

    for (uint32_t index = 0; kind_has_root(choice.algorithm->kind) && index < ranks * senders; index++) {
        struct call calls[] = {draw_for(choice, 13), draw_for(choice, 16 * ranks),
                               draw_for(choice, SHRUNKEN_BYTES(ranks, 2) - 3)};
        for (struct call *call = calls; call < calls + LENGTH(calls); call++) {
            call->signature.root = index % ranks;
            call->sender = index / ranks;
        }
        pass(calls, LENGTH(calls) - choice.ll);
    }
}

Test(node, every_root_and_pair)
{
    for (uint32_t ranks = 1; ranks <= (is_brief() ? 4 : 9); ranks++) {
        node_use(tuning_shrunken(ranks, 2), ranks);
        each_choice(pass_roots);
    }
}

static void pass_mixes(struct choice choice)
{
    uint32_t ranks = setup.ranks;

    for (uint32_t mix = 0; mix < 1u << (choice.ll ? 1 : 3) * ranks; mix++) {
        struct call call = draw_for(choice, choice.ll ? 24 : 70 * ranks);
        call.in_place = mix;
        call.registered[SIDE_IN] = choice.ll ? random_next(&chance) : mix >> ranks;
        call.registered[SIDE_OUT] = choice.ll ? random_next(&chance) : mix >> 2 * ranks;
        call.flickers = false;
        pass(&call, 1);
    }
}

Test(node, every_mix_of_zero_copy_staged_and_in_place)
{
    for (uint32_t ranks = 2; ranks <= (is_brief() ? 2 : 3); ranks++) {
        node_use(tuning_shrunken(ranks, 1), ranks);
        each_choice(pass_mixes);
        node_use(tuning_shrunken(ranks, 1), ranks);
        setup.tuning.pushes = 1;
        pass_mixes((struct choice){.algorithm = &all_reduce_twoshot});
    }
}

/* Only a partial result that has no place in any buffer is staged. */
Test(node, zero_copy_buffers_are_not_staged)
{
    node_use(tuning_gpu, 4);
    setup.tuning.send_ahead_bytes = 0;
    for (int kind = 0; kind < CALL_KINDS; kind++) {
        struct call call = call_plain(call_kinds[kind], 4 * MIB, 1);
        uint64_t readers =
            call_kinds[kind] == OPERATION_ALL_REDUCE_BIAS ? 4 : call_kinds[kind] == OPERATION_REDUCE;
        uint64_t unavoidable = readers * 4 * MIB;
        CHECK(pass(&call, 1).staged_bytes > unavoidable);
        call.registered[SIDE_IN] = call.registered[SIDE_OUT] = ALL_RANKS;
        struct outcome outcome = pass(&call, 1);
        CHECK_EQ(outcome.staged_bytes, unavoidable);
        CHECK_EQ(outcome.pushed_bytes, call_kinds[kind] == OPERATION_ALL_REDUCE ? 12 * MIB : 0);
    }
}

static void pass_huge(struct choice choice)
{
    struct call call = call_plain(choice.algorithm->kind, (1ull << 32) + 4099, 1);

    call.choice = choice;
    call.signature.type = setup.ranks > 2 && call.signature.kind != OPERATION_SEND ? TYPE_F32 : TYPE_U8;
    for (int registered = 0; registered < 2 && !choice.ll; registered++) {
        call.registered[SIDE_IN] = call.registered[SIDE_OUT] = registered ? ALL_RANKS : 0;
        pass(&call, 1);
        runs_close();
    }
}

/* Staging buffers as large as they can be keep the iterations few. */
Test(node, blocks_above_4_gib)
{
    for (uint32_t ranks = 2; ranks <= (is_brief() ? 2 : 3); ranks++) {
        node_use(tuning_cpu, ranks);
        setup.tuning.channels = ranks == 2 ? 3 : 1;
        setup.tuning.staging_bytes = setup.tuning.pair_staging_bytes = UINT32_MAX;
        each_choice(pass_huge);
    }
    node_use(tuning_gpu, 2);
    pass_huge((struct choice){.algorithm = is_brief() ? &send_receive : &all_reduce_twoshot});
}

static void pass_sequences(struct tuning tuning, uint32_t ranks, uint64_t most_bytes, int launches)
{
    node_use(tuning, ranks);
    ring_use();
    for (int launch = 0; launch < rounds_of(launches); launch++) {
        struct call calls[12];
        for (struct call *call = calls; call < calls + LENGTH(calls); call++) {
            *call = draw_any(most_bytes);
            call->first_channel = (uint8_t)(random_below(&chance, 2) ? random_next(&chance) : 0);
            if (random_below(&chance, 4))
                choice_draw(&chance, ranks, call);
        }
        pass(calls, LENGTH(calls));
    }
}

Test(node, sequences_mix_algorithms_on_a_channel)
{
    for (uint32_t ranks = 1; ranks <= 9; ranks++) {
        int launches = 800 / (int)(ranks * ranks) + 3;
        pass_sequences(tuning_shrunken(ranks, 1), ranks, SHRUNKEN_BYTES(ranks, 1), launches);
        pass_sequences(tuning_shrunken(ranks, 3), ranks, SHRUNKEN_BYTES(ranks, 3), launches);
        pass_sequences(tuning_cpu, ranks, 2 * MIB, 3);
        pass_sequences(tuning_gpu, ranks, 16 * MIB, 2);
    }
    pass_sequences(tuning_shrunken(16, 2), 16, 1024, 2);
    pass_sequences(tuning_shrunken(64, 2), 64, 128, 1);
}

Test(node, all_pairs_transfer_at_once_beside_a_collective)
{
    static struct call calls[2 * 16 * 16 + 1];

    for (uint32_t ranks = 2; ranks <= (is_brief() ? 9 : 16); ranks += 7) {
        uint32_t count = 0;
        node_use(tuning_gpu, ranks);
        for (; count < 2 * ranks * ranks; count++) {
            calls[count] = draw(OPERATION_SEND, random_size(&chance, KIB, 4 * MIB));
            calls[count].sender = count % ranks;
            calls[count].signature.root = count / ranks % ranks;
        }
        calls[count++] = draw(OPERATION_ALL_REDUCE, MIB);
        pass(calls, count);
    }
}

static void pass_mismatches(struct tuning tuning, uint32_t ranks, uint64_t most_bytes, int rounds)
{
    node_use(tuning, ranks);
    for (int round = 0; round < rounds_of(rounds); round++) {
        struct call calls[] = {draw_any(256), draw_any(256), draw_any(most_bytes),
                               call_plain(OPERATION_ALL_REDUCE, 0, 0)};
        struct call *odd = &calls[2];
        bool is_transfer = odd->signature.kind == OPERATION_SEND;

        odd->sender = (odd->signature.root + 1) % ranks;
        mismatch_draw(odd,
                      is_transfer ? 1ull << odd->sender : random_between(&chance, 1, (1ull << ranks) - 2),
                      most_bytes);
        setup.links = tuning.pushes ? random_below(&chance, LINK_KINDS) : LINK_MEMORY;
        uint32_t apart = round % 4 ? 2 : 0;
        pass(calls, apart);
        pass(calls + apart, LENGTH(calls) - apart - is_transfer);
    }
}

/* A rank that ran ahead finds it in the next collective. */
Test(node, every_rank_finds_a_mismatch)
{
    for (uint32_t ranks = 2; ranks <= 9; ranks++) {
        pass_mismatches(tuning_shrunken(ranks, 3), ranks, SHRUNKEN_BYTES(ranks, 3), 100);
        pass_mismatches(tuning_cpu, ranks, 4 * MIB, 50);
        pass_mismatches(tuning_gpu, ranks, 16 * MIB, 30);
    }
}

Test(node, a_transfer_whose_ends_may_differ_moves_the_shorter)
{
    static const struct tuning *const real[] = {&tuning_cpu, &tuning_gpu};

    for (uint32_t index = 0; index < 6; index++) {
        uint64_t most_bytes = index < 2 ? 24 * MIB : 1500;
        node_use(index < 2 ? *real[index] : tuning_shrunken(2, 2 * index - 3), 2);
        setup.tuning.sizes_may_differ = 1;
        for (int round = 0; round < rounds_of(index < 2 ? 30 : 200); round++) {
            struct call calls[6];
            for (struct call *call = calls; call < calls + LENGTH(calls); call++) {
                *call = draw(OPERATION_SEND, random_size(&chance, 0, most_bytes));
                call->sender = 1 - call->signature.root;
                if (random_below(&chance, 4))
                    mismatch_draw(call, 1ull << call->sender, most_bytes);
            }
            pass(calls, LENGTH(calls));
        }
    }
}
