/* Operations on the copy engines. */
#include "tests/conformance/conformance.h"

#include "tests/support/clock.h"
#include "tests/support/gpu.h"

static void policy_set(void)
{
    SKIP_ON_HOST("only GPUs have copy engines");
    unsetenv("TEST_NODES");
    setenv("NCCL_CTA_POLICY", "efficiency|ZERO", 1);
}

TestSuite(copy_engines, .init = policy_set, .timeout = TEST_SECONDS);

enum { EVENT_CALLING, EVENT_SENT };

#define BYTES(collective, bytes, ...)                                                                        \
    {collective, ncclUint8, .count = bytes, .data = DATA_ANY_BITS, __VA_ARGS__}

/* On a real GPU, more than any staging holds. */
static size_t large(void)
{
    return gpu_is_emulated() ? 70 * KIB : 33 * MIB + 5;
}

static void operations_check(struct rank *rank)
{
    struct context context = context_open(rank);
    struct random random = random_open(21);

    for (enum collective collective = ALL_GATHER; collective < COLLECTIVES; collective++) {
        struct test_case test = case_draw(&random, rank->count, collective, ncclFloat16, 0, 1001);
        case_check(&context, &test);
        test = case_draw(&random, rank->count, collective, ncclUint8, 0, collective % 2 ? large() : 3);
        test.replays = collective % 3 ? 0 : 2;
        case_check(&context, &test);
    }
    for (unsigned round = 0; round < (gpu_is_emulated() ? 2 : 24); round++) {
        struct test_case tests[5];
        for (size_t index = 0; index < LENGTH(tests); index++)
            tests[index] = case_draw_any(&random, rank->count, gpu_is_emulated() ? 4 * KIB : 3 * MIB);
        batch_check(&context,
                    (struct batch){tests, LENGTH(tests), .grouped = true, .replays = round % 2 * 2});
    }
    context_close(&context);
}

Test(copy_engines, give_right_results_eager_in_graphs_and_in_groups_with_kernels)
{
    processes_run(3, operations_check);
}

/* Its staging is small, so even this takes several chunks. */
static void one_call_check(struct rank *rank)
{
    struct context context = context_open(rank);
    const struct test_case test = BYTES(ALL_TO_ALL, 600 * KIB + 1, .in_place = false);
    struct trial *trial = trial_open(&context, &test);
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;

    config.CTAPolicy = NCCL_CTA_POLICY_ZERO;
    CHECK_NCCL(ncclAlltoAllConfig(trial_buffer(trial, SIDE_INPUT), trial_buffer(trial, SIDE_OUTPUT),
                                  test.count, test.type, context.comm, context.stream, &config));
    trial_finish(trial);
    context_exercise(&context);
    context_close(&context);
}

Test(copy_engines, one_call_may_choose_them)
{
    unsetenv("NCCL_CTA_POLICY");
    processes_run(2, one_call_check);
}

/* As in a pipeline, whose last stage answers only once it has received. */
static void pipeline_check(struct rank *rank)
{
    struct context context = context_open(rank);
    struct trial *forward = trial_open(&context, &(struct test_case)BYTES(TRANSFER, large(), .peer = 1));
    struct trial *back = trial_open(&context, &(struct test_case)BYTES(TRANSFER, large(), .root = 1));

    CHECK_NCCL(rank->index == 0 ? ncclGroupStart() : ncclSuccess);
    trial_enqueue(forward);
    trial_enqueue(back);
    CHECK_NCCL(rank->index == 0 ? ncclGroupEnd() : ncclSuccess);
    trial_finish(forward);
    trial_finish(back);

    struct trial *ahead[3];
    for (size_t index = 0; index < LENGTH(ahead); index++) {
        size_t bytes = index == 1 ? (gpu_is_emulated() ? large() : 8 * MIB) : index;
        ahead[index] = trial_open(&context, &(struct test_case)BYTES(TRANSFER, bytes, .peer = 1));
    }
    if (rank->index == 1)
        job_await(rank->job, EVENT_SENT, 1);
    for (size_t index = 0; index < LENGTH(ahead); index++) {
        trial_enqueue(ahead[index]);
        trial_finish(ahead[index]);
    }
    context_abort(&context);
    job_post(rank->job, EVENT_SENT);
}

Test(copy_engines, a_group_does_not_hold_up_its_sends_and_those_outlive_their_sender)
{
    processes_run(2, pipeline_check);
}

/* The stream must stay busy until the error has been read, and must then end. */
static void failure_expect(struct context *context, const struct test_case *test, ncclResult_t result,
                           const char *text)
{
    struct trial *trial = trial_open(context, test);
    bool idle = true;

    trial_enqueue(trial);
    job_post(context->rank->job, EVENT_CALLING);
    clock_sleep(0.3);
    CHECK_DEVICE(device_stream_query(context->stream, &idle));
    CHECKF(!idle, "%s looked complete", case_name(test).text);
    CHECK_REFUSED(outcome_await(context, ncclSuccess), result, text);
    CHECK_DEVICE(device_stream_synchronize(context->stream));
    trial_close(trial);
}

static void mismatches_check(struct rank *rank)
{
    const struct {
        const char *text;
        struct test_case calls[2];
    } mismatches[] = {
        {"collective", {BYTES(ALL_GATHER, 8), BYTES(ALL_TO_ALL, 8)}},
        {"count", {BYTES(ALL_GATHER, 8), BYTES(ALL_GATHER, large())}},
        {"root", {BYTES(BROADCAST, 8), BYTES(BROADCAST, 8, .root = 1)}},
        {"size", {BYTES(TRANSFER, 8, .peer = 1), BYTES(TRANSFER, 9, .peer = 1)}},
        {"size", {BYTES(TRANSFER, 8, .peer = 1), BYTES(TRANSFER, large(), .peer = 1)}},
    };

    for (size_t index = 0; index < LENGTH(mismatches); index++) {
        struct context context = context_open(rank);
        const struct test_case *test = &mismatches[index].calls[rank->index];
        if (test->collective == TRANSFER && rank->index == 0)
            case_check(&context, test);
        else
            failure_expect(&context, test, ncclInvalidUsage, mismatches[index].text);
        rank_barrier(rank);
        context_abort(&context);
    }
}

Test(copy_engines, mismatched_calls_fail_and_name_the_field)
{
    processes_run(2, mismatches_check);
}

static void kernel_mismatch_check(struct rank *rank)
{
    struct context context = context_open(rank);
    const struct test_case calls[] = {BYTES(ALL_GATHER, 8), BYTES(ALL_REDUCE, 8)};

    failure_expect(&context, &calls[rank->index], ncclInvalidUsage, "AllGather");
    rank_barrier(rank);
    context_abort(&context);
}

Test(copy_engines, a_mismatch_with_a_kernel_fails_too)
{
    processes_run(2, kernel_mismatch_check);
}

static void losses_check(struct rank *rank)
{
    const struct test_case calls[] = {BYTES(ALL_GATHER, large()), BYTES(EXCHANGE, large()),
                                      BYTES(TRANSFER, 4, .root = 1)};

    for (unsigned index = 0; index < LENGTH(calls); index++) {
        struct context context = context_open(rank);
        if (rank->index == 0)
            failure_expect(&context, &calls[index], ncclRemoteError, "rank 1");
        else
            job_await(rank->job, EVENT_CALLING, index + 1);
        context_abort(&context);
    }

    /* Rank 0's released stream gives all its signals, and rank 1 must not take those for data. */
    struct context context = context_open(rank);
    struct trial *trial = trial_open(&context, &calls[0]);
    if (rank->index == 0) {
        trial_enqueue(trial);
        clock_sleep(0.1);
        CHECK_NCCL(ncclCommRevoke(context.comm, NCCL_REVOKE_DEFAULT));
        CHECK_DEVICE(device_stream_synchronize(context.stream));
    }
    trial_close(trial);
    rank_barrier(rank);
    if (rank->index == 1)
        failure_expect(&context, &calls[0], ncclRemoteError, "rank 0");
    rank_barrier(rank);
    context_abort(&context);
}

Test(copy_engines, an_abort_ends_the_waits_and_no_rank_takes_that_for_success)
{
    processes_run(2, losses_check);
}
