/* When the copy engines read registered buffers in place. */
#include "tests/registration/registration.h"

#include "tests/support/gpu.h"

static void policy_set(void)
{
    SKIP_ON_HOST("only GPUs have copy engines");
    setenv("NCCL_CTA_POLICY", "2", 1);
    setenv("FERRY_ZERO_COPY_WAIT", "20", 1);
}

TestSuite(copy_engines, .init = policy_set, .timeout = TEST_SECONDS);

static void sharing_check(struct context *context)
{
    static const enum collective collectives[] = {ALL_GATHER, ALL_TO_ALL, BROADCAST, SCATTER, GATHER, SHIFT};
    size_t bytes = gpu_is_emulated() ? 20 * KIB : 9 * MIB;
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, 10 * bytes);
    struct buffer in = buffer_view(&buffer, 48 * (size_t)context->index, 4 * bytes),
                  out = buffer_half(&buffer, 1);

    buffer_register(context, &buffer);
    listing_await(buffer.base, "ready");
    for (size_t index = 0; index < sizeof collectives / sizeof *collectives; index++) {
        struct test_case test = case_between(collectives[index], bytes, &in, &out);
        test.root = 1;
        bool must_lend = test.collective == SHIFT ? bytes > 8 * MIB
                         : test.collective == GATHER
                             ? context->index != 1
                             : test.collective != BROADCAST && test.collective != SCATTER;
        CHECKF(case_lends(context, &test) || !must_lend, "%s was staged", case_name(&test).text);
    }

    struct test_case test = case_between(ALL_GATHER, bytes, context->index == 1 ? NULL : &in, &out);
    CHECKF(!case_lends(context, &test), "one rank's plain buffer did not make all stage");
    test = case_between(ALL_GATHER, bytes, &in, &out);
    test.replays = 2;
    CHECKF(!case_lends(context, &test), "a graph used a registration that could end before it");
    rank_barrier(context->rank);
    buffer_free(&buffer);
}

Test(copy_engines, read_any_registered_buffers_in_place_and_stage_the_rest)
{
    neighbours_run(3, sharing_check);
}
