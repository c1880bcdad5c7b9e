/* Runs the CPU executor on real memory, with one thread stepping all ranks in random order. */
#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/cpu/executor.h"
#include "tests/schedule/choices.h"
#include "tests/schedule/tunings.h"
#include "tests/support/brief.h"
#include "tests/support/check.h"

enum { MOST_RANKS = 9, GROUP_CALLS = 6, GENERATION = 7 };

/* One rank's buffers for one call, as they are and as they must end up. */
struct buffers {
    struct footprint footprint;
    uint8_t *bytes, *expected;
    uint8_t scalar;
};

struct resident {
    struct planner planner;
    struct cpu_executor *executor;
    struct status_page status;
    uint64_t regions[2 * REGION_ROW_WORDS(MOST_RANKS)];
    struct work works[GROUP_CALLS];
    struct buffers buffers[GROUP_CALLS];
    enum cpu_progress progress;
};

static struct random chance;
static uint32_t rank_count;
static struct resident ranks[MOST_RANKS];
static char *arenas[MOST_RANKS];

static void node_close(void)
{
    for (uint32_t rank = 0; rank < rank_count; rank++) {
        cpu_executor_free(ranks[rank].executor);
        planner_clear(&ranks[rank].planner);
        free(arenas[rank]);
        for (int index = 0; index < GROUP_CALLS; index++)
            free(ranks[rank].buffers[index].bytes);
    }
    memset(ranks, 0, sizeof(ranks));
}

TestSuite(executor, .fini = node_close, .timeout = 120);

static void node_open(struct tuning tuning, uint32_t count)
{
    uint8_t ring[MOST_RANKS] = {0};

    node_close();
    chance = random_open(count);
    rank_count = count;
    ring_draw(&chance, count, ring);
    for (uint32_t index = 0; index < count; index++) {
        struct resident *rank = &ranks[index];
        planner_init(&rank->planner, &tuning, count, index);
        memcpy(rank->planner.ring, ring, count);
        arenas[index] = calloc(1, rank->planner.layout.bytes);
        rank->executor = cpu_executor_new(&(struct cpu_environment){
            &rank->planner.layout, arenas, &rank->status, rank->regions, index, NULL});
        CHECK(arenas[index] && rank->executor);
        for (uint32_t word = 0; word < 2 * REGION_ROW_WORDS(count); word++)
            rank->regions[word] = word % REGION_ROW_WORDS(count) ? REGION_PEER_WORD(GENERATION, 0) : 0;
    }
}

static void buffers_make(struct buffers *buffers, const struct call *call, uint32_t rank)
{
    free(buffers->bytes);
    buffers->footprint = call_footprint(call, rank_count, rank);
    buffers->bytes = malloc(2 * buffers->footprint.total);
    CHECK(buffers->bytes);
    buffers->expected = buffers->bytes + buffers->footprint.total;
    buffers->scalar = (uint8_t)random_next(&chance);
    random_fill(&chance, buffers->bytes, buffers->footprint.total);
    memcpy(buffers->expected, buffers->bytes, buffers->footprint.total);
}

static uint8_t *side_of(const struct buffers *buffers, int side)
{
    CHECK(buffers->bytes);
    return buffers->footprint.bytes[side] ? buffers->bytes + buffers->footprint.offsets[side] : NULL;
}

/* Calls here add up bytes, as they are or pre-multiplied. */
static void buffers_expect(const struct call *call, uint32_t index, uint32_t rank)
{
    const struct buffers *own = &ranks[rank].buffers[index];
    uint64_t size = call->signature.count;

    for (uint32_t block = 0; block * size < own->footprint.bytes[SIDE_OUT]; block++) {
        struct origin origin = call_origin(call, rank_count, rank, block);
        uint8_t *sum = own->expected + own->footprint.offsets[SIDE_OUT] + block * size;
        if (side_of(own, SIDE_BIAS))
            memcpy(sum, side_of(own, SIDE_BIAS), size);
        else
            memset(sum, 0, size);
        for (uint32_t source = origin.first; source < origin.first + origin.count; source++) {
            const struct buffers *theirs = &ranks[source].buffers[index];
            const uint8_t *input = side_of(theirs, SIDE_IN) + origin.position;
            uint8_t factor = call->signature.op == REDUCE_PREMUL_SUM ? theirs->scalar : 1;
            for (uint64_t at = 0; at < size; at++)
                sum[at] = (uint8_t)(sum[at] + factor * input[at]);
        }
    }
}

static struct work work_make(const struct call *call, const struct buffers *buffers, uint32_t rank)
{
    struct work work = {
        .in = (char *)side_of(buffers, SIDE_IN),
        .out = (char *)side_of(buffers, SIDE_OUT),
        .bias = (char *)side_of(buffers, SIDE_BIAS),
        .scalar = rank % 2 ? (uint64_t)&buffers->scalar : buffers->scalar,
        .scalar_is_address = rank % 2,
        .signature = call_signature(call, rank),
    };

    /* A generation that is not the table's stands for a buffer that peers have yet to map. */
    for (uint32_t side = 0; side < 2; side++)
        if (side_of(buffers, (int)side) && (call->registered[side] >> rank & 1))
            work.regions[side] = (struct region_id){side, GENERATION + (call->flickers && rank % 2)};
    choice_force(call->choice);
    CHECK(planner_plan(&ranks[rank].planner, &work, MAX_CHANNELS));
    return work;
}

static void rank_start(uint32_t rank, const struct call *calls, uint32_t count)
{
    struct work unsorted[GROUP_CALLS], *works = ranks[rank].works;
    uint32_t made = 0, sorted = 0;

    for (uint32_t index = 0; index < count; index++)
        if (call_involves(&calls[index], rank))
            unsorted[made++] = work_make(&calls[index], &ranks[rank].buffers[index], rank);
    for (uint32_t channel = 0; sorted < made; channel++) {
        uint32_t first = sorted;
        for (uint32_t index = 0; index < made; index++)
            if (work_counters(&unsorted[index], &ranks[rank].planner.layout, 0) == channel)
                works[sorted++] = unsorted[index];
        for (uint32_t index = first; index < sorted; index++)
            works[index].queue_end = sorted;
    }
    cpu_executor_start(ranks[rank].executor, works, made);
    ranks[rank].progress = CPU_MOVED;
}

static void group_start(const struct call *calls, uint32_t count)
{
    for (uint32_t rank = 0; rank < rank_count; rank++) {
        for (uint32_t index = 0; index < count; index++)
            buffers_make(&ranks[rank].buffers[index], &calls[index], rank);
        rank_start(rank, calls, count);
    }
}

static enum cpu_progress rank_step(uint32_t rank)
{
    return ranks[rank].progress = cpu_executor_step(ranks[rank].executor);
}

/* Steps ranks until none can move. Calls `finish`, if any, the moment that one is done. */
static void group_run(void (*finish)(uint32_t rank))
{
    for (uint64_t idle = 0; idle != (1ull << rank_count) - 1;) {
        uint32_t rank = (uint32_t)random_below(&chance, rank_count);
        if (ranks[rank].progress == CPU_DONE || ranks[rank].progress == CPU_FAILED ||
            rank_step(rank) == CPU_STUCK) {
            idle |= 1ull << rank;
            continue;
        }
        idle = 0;
        if (finish && ranks[rank].progress == CPU_DONE)
            finish(rank);
    }
}

static struct call group[GROUP_CALLS];

/* The caller reads its results, and at once puts the buffers to other use. */
static void rank_check_and_scribble(uint32_t rank)
{
    for (int index = 0; index < GROUP_CALLS; index++) {
        struct buffers *buffers = &ranks[rank].buffers[index];
        CHECKF(memcmp(buffers->bytes, buffers->expected, buffers->footprint.total) == 0,
               "rank %u of %u has wrong bytes after %s", rank, rank_count, call_describe(&group[index]));
        memset(buffers->bytes, 0xee, buffers->footprint.total);
    }
}

static void groups_check(uint64_t most_bytes, int count)
{
    for (int round = 0; round < count; round++) {
        for (struct call *call = group; call < group + GROUP_CALLS; call++) {
            uint8_t kind = call_kinds[random_below(&chance, CALL_KINDS)];
            *call = call_draw(&chance, rank_count, kind, random_size(&chance, 0, most_bytes));
            call->signature.count = block_bytes(&call->signature);
            call->signature.type = TYPE_U8;
            call->signature.op = call->signature.op % 2 ? REDUCE_PREMUL_SUM : REDUCE_SUM;
            if (round % 2)
                choice_draw(&chance, rank_count, call);
        }
        group_start(group, GROUP_CALLS);
        for (uint32_t index = 0; index < GROUP_CALLS * rank_count; index++)
            buffers_expect(&group[index % GROUP_CALLS], index % GROUP_CALLS, index / GROUP_CALLS);
        group_run(rank_check_and_scribble);
        for (uint32_t rank = 0; rank < rank_count; rank++)
            CHECK_EQ(ranks[rank].progress, CPU_DONE);
    }
}

Test(executor, random_groups_give_the_right_bytes)
{
    for (uint32_t count = 1; count <= MOST_RANKS; count++) {
        node_open(tuning_shrunken(count, 1 + count % 3), count);
        groups_check(SHRUNKEN_BYTES(count, 1), rounds_of(150));
        CHECK(count == 1 || ranks[0].status.zero_copy > 0);
        node_open(tuning_cpu, count);
        groups_check(MIB / count, is_brief() ? 2 : 6);
    }
}

static struct call all_reduce(uint64_t bytes)
{
    return (struct call){.signature = {bytes, 0, OPERATION_ALL_REDUCE, TYPE_U8, REDUCE_SUM, 0}};
}

Test(executor, a_mismatch_fails_every_rank_and_names_the_other_call)
{
    struct call call = all_reduce(8);

    node_open(tuning_cpu, 3);
    call.mismatched_ranks = 1 << 2;
    call.other_signature = all_reduce(MIB).signature;
    group_start(&call, 1);
    group_run(NULL);
    for (uint32_t rank = 0; rank < 3; rank++) {
        const struct status_page *status = &ranks[rank].status;
        CHECK_EQ(ranks[rank].progress, CPU_FAILED);
        CHECK_EQ(status->error, FAILURE_WORD(FAILURE_MISMATCH, rank));
        CHECK_EQ(status->mismatch_peer_rank == 2, rank != 2);
        CHECK_EQ(status->mismatch_peer.count, rank == 2 ? 8 : MIB);
    }
}

Test(executor, a_rank_that_left_fails_only_those_that_need_it)
{
    struct call call = all_reduce(8);

    node_open(tuning_cpu, 2);
    group_start(&call, 1);
    CHECK_EQ(rank_step(0), CPU_MOVED);
    CHECK_EQ(rank_step(1), CPU_DONE);
    ranks[0].status.departed = 1 << 1;
    CHECK_EQ(rank_step(0), CPU_DONE);
    rank_start(0, &call, 1);
    CHECK_EQ(rank_step(0), CPU_FAILED);
    CHECK_EQ(ranks[0].status.error, FAILURE_WORD(FAILURE_LEFT, 1));
}

/* Rank 0 aborts after its first exchange, so the others get past the headers and then wait for its slice. */
Test(executor, a_rank_that_gives_up_ends_its_peers_waits)
{
    for (int ll = 0; ll < 2; ll++) {
        struct call call = all_reduce(ll ? 96 : 1000);
        call.choice = (struct choice){&all_reduce_twoshot, .ll = ll};
        node_open(tuning_shrunken(3, 1), 3);
        group_start(&call, 1);
        CHECK_EQ(ranks[0].works[0].schedule->is_ll, ll);
        for (uint32_t step = 0; step < 4; step++)
            CHECK_EQ(rank_step(step == 3 ? 1 : step), CPU_MOVED);
        ranks[0].status.error = FAILURE_WORD(FAILURE_ABORTED, 0);
        group_run(NULL);
        for (uint32_t rank = 0; rank < 3; rank++)
            CHECKF(ranks[rank].status.error == FAILURE_WORD(FAILURE_ABORTED, 0), "rank %u waits on %s LL",
                   rank, ll ? "with" : "without");
    }
}
