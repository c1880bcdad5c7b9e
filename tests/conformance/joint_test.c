/* Groups of collectives that a GPU runs as one, if all ranks have made the same group. */
#include "tests/conformance/conformance.h"

#include "tests/support/clock.h"
#include "tests/support/gpu.h"

TestSuite(joint, .timeout = TEST_SECONDS);

enum { MOST_CALLS = 64 };

static const enum collective kinds[] = {ALL_REDUCE, ALL_GATHER, BROADCAST, REDUCE_SCATTER,
                                        REDUCE,     ALL_TO_ALL, GATHER,    SCATTER};

/* Sums of floats in whole words, which the small-message kernel takes. */
static void cases_draw(struct random *random, int ranks, struct test_case *tests, size_t count, size_t bytes)
{
    static const ncclDataType_t types[] = {ncclFloat32, ncclBfloat16, ncclFloat16};

    for (size_t index = 0; index < count; index++) {
        tests[index] = case_draw(random, ranks, kinds[index % LENGTH(kinds)], types[index % LENGTH(types)],
                                 index % 5 ? ncclSum : ncclAvg, random_size(random, 1, bytes));
        tests[index].count += tests[index].count % 2;
        tests[index].alignment = ALIGNED;
    }
}

static void groups_check(struct rank *rank)
{
    static const struct {
        size_t count, bytes;
    } groups[] = {{2, 64}, {8, 4 * KIB}, {MOST_CALLS, 200}, {3, 40 * KIB}, {24, 20 * KIB}, {5, 300 * KIB}};
    struct context context = context_open(rank);
    struct random random = random_open(1);
    struct test_case tests[MOST_CALLS];

    for (size_t index = 0; index < LENGTH(groups); index++) {
        size_t count = groups[index].count;
        cases_draw(&random, context.count, tests, count, groups[index].bytes);
        batch_check(&context, (struct batch){tests, count, true, index % 2 ? 2 : 0});

        /* Floats that are aligned to words only. */
        for (size_t each = 0; each < count; each++)
            tests[each].alignment = tests[each].type == ncclFloat32 ? RAGGED : ALIGNED;
        batch_check(&context, (struct batch){tests, count, .grouped = true});

        /* Then one rank makes no group, or one that it cannot run in the same way. */
        batch_check(&context, (struct batch){tests, count > 8 ? 8 : count, .grouped = context.index != 1});
        tests[1].alignment = context.index == 0 ? RAGGED : ALIGNED;
        batch_check(&context, (struct batch){tests, count > 8 ? 8 : count, .grouped = true});
    }
    context_close(&context);
}

Test(joint, groups_match_the_reference_whether_or_not_ranks_agree)
{
    processes_run(3, groups_check);
}

/* An offer polls only for a moment, and must then go on with the same group, of LL words or staged. */
static void lateness_check(struct rank *rank)
{
    struct context context = context_open(rank);
    struct random random = random_open(2);
    struct test_case tests[4];
    struct trial *trials[LENGTH(tests)];

    for (int turn = 0; turn < 2 * context.count; turn++) {
        int late = turn / 2;
        cases_draw(&random, context.count, tests, LENGTH(tests), 6 * KIB);
        tests[0].count += turn % 2 ? 48 * KIB : 0;
        for (size_t index = 0; index < LENGTH(tests); index++)
            trials[index] = trial_open(&context, &tests[index]);
        if (context.index == late)
            clock_sleep(gpu_is_emulated() ? 1 : 0.05);
        CHECK_NCCL(ncclGroupStart());
        for (size_t index = 0; index < LENGTH(tests); index++)
            trial_enqueue(trials[index]);
        CHECK_NCCL(ncclGroupEnd());
        for (size_t index = 0; index < LENGTH(tests); index++)
            trial_finish(trials[index]);
    }
    context_close(&context);
}

Test(joint, a_rank_may_be_late)
{
    processes_run(2, lateness_check);
}

/* The root has yet to check its peers' headers when its group begins, which takes several blocks. */
static void backlog_check(struct rank *rank)
{
    struct context context = context_open(rank);

    /* The larger calls are staged, in the same buffers. */
    for (size_t turn = 0; turn < 4; turn++) {
        const struct test_case broadcast = {BROADCAST, ncclFloat32, .count = turn < 2 ? 16 : 40000};
        const struct test_case sum = {ALL_REDUCE, ncclFloat32, ncclSum, .count = turn < 2 ? 1500 : 20000};
        size_t ahead = 1 + turn % 2;
        struct trial *trials[4];
        for (size_t index = 0; index < ahead + 2; index++)
            trials[index] = trial_open(&context, index < ahead ? &broadcast : &sum);
        if (context.index == 1)
            clock_sleep(gpu_is_emulated() ? 1 : 0.05);
        for (size_t index = 0; index < ahead; index++)
            trial_enqueue(trials[index]);
        CHECK_NCCL(ncclGroupStart());
        trial_enqueue(trials[ahead]);
        trial_enqueue(trials[ahead + 1]);
        CHECK_NCCL(ncclGroupEnd());
        for (size_t index = 0; index < ahead + 2; index++)
            trial_finish(trials[index]);
    }
    context_close(&context);
}

Test(joint, a_group_may_follow_calls_that_ran_ahead)
{
    processes_run(2, backlog_check);
}

static void mismatch_check(struct rank *rank)
{
    for (size_t bytes = 64; bytes <= 64 * KIB; bytes *= KIB) {
        struct context context = context_open(rank);
        char *memory = context_take(&context, 3 * bytes);

        CHECK_NCCL(ncclGroupStart());
        for (size_t index = 0; index < 3; index++)
            CHECK_NCCL(ncclAllReduce(memory + index * bytes, memory + index * bytes, bytes / 4, ncclFloat32,
                                     index == 2 && context.index ? ncclAvg : ncclSum, context.comm,
                                     context.stream));
        CHECK_REFUSED(outcome_await(&context, ncclGroupEnd()), ncclInvalidUsage, "disagree on the operator");
        rank_barrier(rank);
        context_abort(&context);
    }
}

Test(joint, a_mismatch_in_a_later_call_is_named)
{
    processes_run(2, mismatch_check);
}
