/* Puts the planner's choices through the checker. */
#include <criterion/criterion.h>

#include "kernels/reduction.h"
#include "tests/plan/checker.h"
#include "tests/plan/tunings.h"
#include "tests/support/brief.h"
#include "tests/support/check.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define PLAN_BIT(algorithm, packets) (1ull << PLAN_INDEX(ALGORITHM_##algorithm, packets))

enum { KIB = 1024, MIB = 1024 * KIB };

/* Each test runs in a process of its own. */
static struct planner planner;
static struct random chance;
static uint64_t plans_seen;

static void chance_open(void)
{
    chance = random_open(0);
}

TestSuite(plans, .init = chance_open, .timeout = 120);

static void planner_use(struct tuning tuning, uint32_t ranks)
{
    planner_init(&planner, &tuning, ranks);
}

static struct outcome pass_on(struct checker *checker, const struct call *calls, uint32_t count)
{
    struct outcome outcome = checker_run(checker, calls, count);

    CHECKF(outcome.fault == FAULT_NONE, "with %u lanes, slots of %u bytes and packets up to %u: %s",
           planner.tuning.lanes, planner.tuning.slot_bytes, planner.tuning.packet_bytes, outcome.reason);
    plans_seen |= outcome.plans;
    return outcome;
}

/* Returns the bytes that were staged. */
static uint64_t pass(const struct call *calls, uint32_t count)
{
    struct checker *checker = checker_new(&planner, random_next(&chance));
    uint64_t staged_bytes = pass_on(checker, calls, count).staged_bytes;

    checker_free(checker);
    return staged_bytes;
}

static struct call draw(uint8_t kind, uint64_t bytes)
{
    return call_draw(&chance, planner.layout.ranks, kind, bytes);
}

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

/* Rank 0's work, with rank 1 as the root or peer if there is one. */
static struct work work_for(uint8_t kind, uint64_t bytes)
{
    struct work work = {.signature = {bytes, planner.layout.ranks > 1, kind, TYPE_U8, REDUCE_SUM, 0}};
    planner_plan(&planner, 0, &work);
    return work;
}

/* Sizes are alike if they have the same plan, and one, two or more lanes and chunks. */
static uint32_t regime_of(uint8_t kind, uint64_t bytes)
{
    struct work work = work_for(kind, bytes);
    uint32_t lanes = work.lanes == planner.tuning.lanes ? 0 : work.lanes > 1 ? 2 : 1;
    return work.plan << 8 | lanes << 4 | ((work.span > work.chunk) + (work.span > 2ull * work.chunk));
}

/* Finds by bisection where the regime changes, and checks both sides. */
static void pass_boundaries(uint8_t kind, uint64_t low, uint64_t high)
{
    if (regime_of(kind, low) == regime_of(kind, high))
        return;
    if (high - low > 1) {
        pass_boundaries(kind, low, (low + high) / 2);
        pass_boundaries(kind, (low + high) / 2, high);
        return;
    }
    pass_one(kind, low);
    pass_one(kind, high);
}

static void pass_all_boundaries(struct tuning tuning, uint32_t ranks, uint64_t most_bytes)
{
    planner_use(tuning, ranks);
    for (int kind = 0; kind < CALL_KINDS; kind++) {
        pass_one(call_kinds[kind], 0);
        pass_one(call_kinds[kind], 1);
        for (uint64_t bytes = 1; bytes < most_bytes; bytes *= 2)
            pass_boundaries(call_kinds[kind], bytes, 2 * bytes);
    }
}

Test(plans, cpu_at_every_boundary)
{
    for (uint32_t ranks = 1; ranks <= 9; ranks++) {
        pass_all_boundaries(tuning_cpu, ranks, 8 * MIB);
        pass_all_boundaries(tuning_with_packets(tuning_cpu, 0), ranks, 64 * KIB);
        pass_all_boundaries(tuning_with_packets(tuning_cpu, UINT32_MAX), ranks, MIB);
    }
    pass_all_boundaries(tuning_cpu, 16, MIB);
    pass_all_boundaries(tuning_cpu, 64, 8 * KIB);
}

Test(plans, gpu_at_every_boundary)
{
    static const uint32_t lanes[] = {1, 5, 8, 16, MAX_LANES};

    for (uint32_t ranks = 1; ranks <= (is_brief() ? 4 : 9); ranks++)
        for (size_t index = 0; index < LENGTH(lanes); index++)
            pass_all_boundaries(tuning_with_lanes(lanes[index]), ranks, 64 * MIB);
}

Test(plans, gpu_with_no_packets_or_all_that_fit)
{
    for (uint32_t ranks = 2; ranks <= 8; ranks += 3) {
        pass_all_boundaries(tuning_with_packets(tuning_gpu, 0), ranks, MIB);
        pass_all_boundaries(tuning_with_packets(tuning_gpu, UINT32_MAX), ranks, 8 * MIB);
    }
}

Test(plans, gpu_with_many_ranks)
{
    pass_all_boundaries(tuning_with_lanes(8), 16, is_brief() ? KIB : 8 * MIB);
    planner_use(tuning_gpu, 64);
    for (int kind = 0; kind < CALL_KINDS; kind++)
        pass_one(call_kinds[kind], 3001);
    pass_one(OPERATION_ALL_REDUCE, 200001);
    pass_one(OPERATION_ALL_REDUCE, 17 * MIB + 8);
    pass_one(OPERATION_SEND, 17 * MIB + 1);
}

Test(plans, every_small_size)
{
    for (uint32_t ranks = 1; ranks <= 4; ranks++) {
        planner_use(tuning_shrunken(ranks, 2), ranks);
        for (int kind = 0; kind < CALL_KINDS; kind++)
            for (uint64_t bytes = 0; bytes <= 100 * ranks; bytes++)
                pass_one(call_kinds[kind], bytes);
    }
}

Test(plans, every_root_and_pair)
{
    for (uint32_t ranks = 1; ranks <= 9; ranks++) {
        planner_use(tuning_shrunken(ranks, 2), ranks);
        for (int kind = 0; kind < CALL_KINDS; kind++) {
            uint32_t senders = call_kinds[kind] == OPERATION_SEND ? ranks : 1;
            for (uint32_t index = 0; kind_has_root(call_kinds[kind]) && index < ranks * senders; index++) {
                struct call calls[] = {draw(call_kinds[kind], 13), draw(call_kinds[kind], 16 * ranks),
                                       draw(call_kinds[kind], SHRUNKEN_BYTES(ranks, 2) - 3)};
                for (struct call *call = calls; call < calls + LENGTH(calls); call++) {
                    call->signature.root = index % ranks;
                    call->sender = index / ranks;
                }
                pass(calls, LENGTH(calls));
            }
        }
    }
}

Test(plans, every_mix_of_lent_staged_and_in_place)
{
    for (uint32_t ranks = 2; ranks <= 3; ranks++) {
        for (int direct = 0; direct < 2; direct++) {
            planner_use(tuning_shrunken(ranks, 1), ranks);
            if (direct)
                planner.tuning.direct_bytes = planner.tuning.pair_direct_bytes = UINT32_MAX;
            for (uint32_t index = 0; index < (uint32_t)CALL_KINDS << 3 * ranks; index++) {
                struct call call = draw(call_kinds[index >> 3 * ranks], 70 * ranks);
                call.registered[SIDE_IN] = index;
                call.registered[SIDE_OUT] = index >> ranks;
                call.in_place = index >> 2 * ranks;
                call.flickers = false;
                pass(&call, 1);
            }
        }
    }
}

/* Only a partial result that has no place in any buffer is staged. */
Test(plans, lent_buffers_are_not_staged)
{
    planner_use(tuning_gpu, 4);
    for (int kind = 0; kind < CALL_KINDS; kind++) {
        struct call call = {.signature = {4 * MIB, 0, call_kinds[kind], TYPE_U8, REDUCE_SUM, 0}, .sender = 1};
        bool partial = call_kinds[kind] == OPERATION_ALL_REDUCE_BIAS || call_kinds[kind] == OPERATION_REDUCE;
        uint64_t unavoidable = partial ? 4 * MIB : 0;
        CHECK(pass(&call, 1) > unavoidable);
        call.registered[SIDE_IN] = call.registered[SIDE_OUT] = ALL_RANKS;
        CHECK_EQ(pass(&call, 1), unavoidable);
    }
}

Test(plans, blocks_above_4_gib)
{
    for (int kind = 0; kind < CALL_KINDS; kind++) {
        struct call call = {.signature = {(1ull << 32) + 4099, 0, call_kinds[kind], TYPE_U8, REDUCE_SUM, 0},
                            .sender = 1};
        planner_use(tuning_with_lanes(5), 2);
        pass(&call, 1);

        /* Slots as large as they can be keep the iterations few. */
        struct tuning tuning = tuning_cpu;
        tuning.slot_bytes = tuning.pair_slot_bytes = UINT32_MAX;
        planner_use(tuning, 3);
        call.signature.type = call_kinds[kind] == OPERATION_SEND ? TYPE_U8 : TYPE_F32;
        pass(&call, 1);
        call.registered[SIDE_IN] = call.registered[SIDE_OUT] = ALL_RANKS;
        pass(&call, 1);
    }
}

static void pass_sequences(struct tuning tuning, uint32_t ranks, uint64_t most_bytes, int launches)
{
    planner_use(tuning, ranks);
    struct checker *checker = checker_new(&planner, random_next(&chance));

    for (int launch = 0; launch < launches; launch++) {
        struct call calls[12];
        for (size_t index = 0; index < LENGTH(calls); index++)
            calls[index] = draw_any(most_bytes);
        pass_on(checker, calls, LENGTH(calls));
    }
    checker_free(checker);
}

Test(plans, sequences_reuse_channels)
{
    uint64_t never_chosen = PLAN_BIT(LOCAL_COPY, true) | PLAN_BIT(LOCAL_REDUCE, true) |
                            PLAN_BIT(ALL_REDUCE_BIAS, true) | PLAN_BIT(REDUCE_SLICED, true) |
                            PLAN_BIT(BROADCAST_SLICED, true) | PLAN_BIT(ALL_REDUCE_PUSHED, true);

    for (uint32_t ranks = 1; ranks <= 9; ranks++) {
        int launches = 200 / (int)(ranks * ranks) + 3;
        pass_sequences(tuning_shrunken(ranks, 1), ranks, SHRUNKEN_BYTES(ranks, 1), launches);
        pass_sequences(tuning_shrunken(ranks, 3), ranks, SHRUNKEN_BYTES(ranks, 3), launches);
        pass_sequences(tuning_cpu, ranks, 2 * MIB, 3);
        pass_sequences(tuning_gpu, ranks, 16 * MIB, 2);
    }
    pass_sequences(tuning_shrunken(16, 2), 16, 1024, 2);
    pass_sequences(tuning_shrunken(64, 2), 64, 128, 1);
    CHECK_EQ(plans_seen, ((1ull << PLAN_COUNT) - 1) & ~never_chosen);
}

Test(plans, all_pairs_transfer_at_once_beside_a_collective)
{
    static struct call calls[2 * 16 * 16 + 1];

    for (uint32_t ranks = 2; ranks <= 16; ranks += 7) {
        uint32_t count = 0;
        planner_use(tuning_gpu, ranks);
        for (; count < 2 * ranks * ranks; count++) {
            calls[count] = draw(OPERATION_SEND, random_size(&chance, KIB, 4 * MIB));
            calls[count].sender = count % ranks;
            calls[count].signature.root = count / ranks % ranks;
        }
        calls[count++] = draw(OPERATION_ALL_REDUCE, MIB);
        pass(calls, count);
    }
}

/* Takes the channels of the collectives and of two ranks' transfers through `count` operations. */
static enum fault channels_advance(struct checker *checker, size_t count, uint64_t bytes)
{
    static struct call calls[256][3];

    for (size_t index = 0; index < count; index++) {
        calls[index][0] = draw(OPERATION_ALL_GATHER, bytes);
        calls[index][1] = (struct call){.signature = {bytes, 1, OPERATION_SEND, TYPE_U8, 0, 0}, .sender = 0};
        calls[index][2] = (struct call){.signature = {bytes, 0, OPERATION_SEND, TYPE_U8, 0, 0}, .sender = 1};
    }
    return checker_run(checker, (struct call *)calls, 3 * (uint32_t)count).fault;
}

/* Long packets, then 2^31 operations that leave their tails alone, then long packets with the same tags. */
static enum fault tags_come_round(bool through_wipes)
{
    struct checker *checker = checker_new(&planner, 0);
    enum fault fault = channels_advance(checker, 2, 64);

    for (int lap = 0; lap < 2 && !fault; lap++) {
        CHECK_EQ(channels_advance(checker, 254, 33), FAULT_NONE);
        checker_skip(checker, (1u << 30) - 512);
        for (int wipe = 0; wipe < 2; wipe++) {
            if (through_wipes)
                CHECK_EQ(channels_advance(checker, 256, 33), FAULT_NONE);
            else
                checker_skip(checker, 256);
            checker_skip(checker, wipe ? 0 : (1u << 30) - 256);
        }
        fault = channels_advance(checker, 2, 64);
    }
    checker_free(checker);
    return fault;
}

Test(plans, wipes_come_before_tags_repeat)
{
    for (uint32_t lanes = 1; lanes <= 2; lanes++) {
        planner_use(tuning_shrunken(3, lanes), 3);
        CHECK_EQ(tags_come_round(true), FAULT_NONE);
        CHECK_EQ(tags_come_round(false), FAULT_STALE_TAG);
    }
}

/* The same call but for one field. The kind takes with it the fields that it does not have. */
static struct signature other_signature_draw(const struct signature *signature, uint64_t most_bytes)
{
    uint32_t ranks = planner.layout.ranks;
    struct signature other_signature = *signature;
    uint64_t field = signature->kind == OPERATION_SEND ? 0 : random_below(&chance, 5);

    if (field == 1 && kind_reduces(other_signature.kind)) {
        other_signature.type =
            (uint8_t)((other_signature.type + random_between(&chance, 1, TYPE_COUNT - 1)) % TYPE_COUNT);
    } else if (field == 2 && kind_reduces(other_signature.kind)) {
        other_signature.op =
            (uint8_t)((other_signature.op + random_between(&chance, 1, REDUCE_OP_COUNT - 1)) %
                      REDUCE_OP_COUNT);
    } else if (field == 3 && kind_has_root(other_signature.kind)) {
        other_signature.root =
            (uint32_t)((other_signature.root + random_between(&chance, 1, ranks - 1)) % ranks);
    } else if (field == 4) {
        while (other_signature.kind == signature->kind)
            other_signature.kind = call_kinds[random_below(&chance, CALL_KINDS - 1)];
        other_signature.op = kind_reduces(other_signature.kind) ? other_signature.op : 0;
        other_signature.root = kind_has_root(other_signature.kind) ? other_signature.root : 0;
    } else if (other_signature.type == TYPE_U8 && random_below(&chance, 4) == 0) {
        other_signature.count += 1ull << 32;
    } else {
        while (other_signature.count == signature->count)
            other_signature.count = random_size(&chance, 0, most_bytes);
    }
    return other_signature;
}

static void pass_mismatches(struct tuning tuning, uint32_t ranks, uint64_t most_bytes, int rounds)
{
    planner_use(tuning, ranks);
    for (int round = 0; round < rounds; round++) {
        struct call calls[] = {draw_any(256), draw_any(256), draw_any(most_bytes)}, *last = &calls[2];
        last->other_signature = other_signature_draw(&last->signature, most_bytes);
        last->mismatched_ranks = random_between(&chance, 1, (1ull << ranks) - 2);
        if (last->signature.kind == OPERATION_SEND) {
            last->sender = (last->signature.root + 1) % ranks;
            last->mismatched_ranks = 1ull << last->sender;
        }
        pass(calls, LENGTH(calls));
    }
}

Test(plans, every_rank_finds_a_mismatch)
{
    for (uint32_t ranks = 2; ranks <= 9; ranks++) {
        pass_mismatches(tuning_shrunken(ranks, 3), ranks, SHRUNKEN_BYTES(ranks, 3), 100);
        pass_mismatches(tuning_cpu, ranks, 4 * MIB, 50);
        pass_mismatches(tuning_gpu, ranks, 16 * MIB, 30);
    }
}
