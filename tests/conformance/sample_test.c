/* A short sample of the collectives' tests, for slow emulation and for a first look at a new machine. */
#include "tests/conformance/conformance.h"

TestSuite(sample, .timeout = TEST_SECONDS);

/* Each collective with a small and a staged message, and each type and operator. */
static void sample_check(struct rank *rank)
{
    struct context context = context_open(rank);
    struct random random = random_open((uint64_t)rank->count);
    struct test_case tests[ncclNumTypes];
    size_t ranks = (size_t)rank->count;

    for (enum collective collective = 0; collective < COLLECTIVES; collective++) {
        size_t blocks = case_blocks(&(struct test_case){.collective = collective}, context.count);
        for (int large = 0; large < 2; large++)
            tests[large] = case_draw(&random, context.count, collective, random_below(&random, ncclNumTypes),
                                     random_below(&random, OPERATORS),
                                     large ? (MIB + MIB / 4) * 2 / ranks / blocks : 100);
        batch_check(&context, (struct batch){tests, 2, .replays = collective % 4 == 0 ? 2 : 0});
    }
    for (unsigned op = 0; op < OPERATORS; op += 1 + (ranks > 2)) {
        for (unsigned type = 0; type < ncclNumTypes; type++)
            tests[type] = case_draw(&random, context.count, random_below(&random, REDUCING_COLLECTIVES), type,
                                    op, random_size(&random, 1, 64 * KIB / ranks));
        batch_check(&context, (struct batch){tests, ncclNumTypes, .grouped = op % 4 == 0});
    }
    context_close(&context);
}

Test(sample, matches_the_reference_at_2_ranks)
{
    processes_run(2, sample_check);
}

Test(sample, matches_the_reference_at_8_ranks)
{
    processes_run(8, sample_check);
}

/* A GPU's small-message kernel takes these in two shots. Their last slices are short. */
static void two_shots_check(struct rank *rank)
{
    static const struct test_case tests[] = {
        {ALL_REDUCE, ncclFloat32, ncclSum, .count = 10002},
        {ALL_REDUCE, ncclBfloat16, ncclAvg, .count = 20004, .in_place = true, .replays = 2},
        {ALL_REDUCE, ncclFloat16, PREMUL_DEVICE, .count = 24 * KIB},
    };
    struct context context = context_open(rank);

    for (size_t index = 0; index < LENGTH(tests); index++)
        case_check(&context, &tests[index]);
    context_close(&context);
}

Test(sample, a_sum_of_two_shots_matches_it)
{
    setenv("NCCL_ALGO", "allreduce:twoshot", 1);
    processes_run(3, two_shots_check);
}
