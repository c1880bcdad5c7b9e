/* Launches that give up their multiprocessors while they wait, and go on in a later round. */
#include "tests/conformance/conformance.h"

#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"
#include "tests/support/gpu.h"

static void one_node_of_gpus(void)
{
    SKIP_ON_HOST("only GPUs have multiprocessors");
    unsetenv("TEST_NODES");
}

TestSuite(parking, .init = one_node_of_gpus, .timeout = TEST_SECONDS);

enum { EVENT_CALLING };

#define FLOATS(collective, bytes, ...) {collective, ncclFloat32, .count = (bytes) / 4, __VA_ARGS__}

static void late_check(struct context *context, const struct test_case *tests, size_t count, int late)
{
    struct trial *trials[4];

    for (size_t index = 0; index < count; index++)
        trials[index] = trial_open(context, &tests[index]);
    rank_barrier(context->rank);
    if (context->index == late)
        clock_sleep(gpu_is_emulated() ? 0.3 : 0.02);

    /* The late rank makes its calls one by one. */
    CHECK_NCCL(context->index == late ? ncclSuccess : ncclGroupStart());
    for (size_t index = 0; index < count; index++)
        trial_enqueue(trials[index]);
    CHECK_NCCL(context->index == late ? ncclSuccess : ncclGroupEnd());
    for (size_t index = 0; index < count; index++)
        trial_finish(trials[index]);
}

static void lateness_check(struct rank *rank)
{
    struct context context = context_open(rank);
    size_t bytes = getenv("FERRY_STREAM_WAITS") && gpu_is_emulated() ? 40 * KIB
                   : gpu_is_emulated()                               ? 2 * MIB
                                                                     : 9 * MIB;
    const struct test_case tests[] = {
        FLOATS(TRANSFER, bytes, .root = 1), FLOATS(TRANSFER, bytes, .peer = 1),  FLOATS(ALL_REDUCE, bytes),
        FLOATS(ALL_GATHER, 4 * KIB),        FLOATS(BROADCAST, bytes, .root = 1),
    };
    const struct {
        size_t first, count;
    } groups[] = {{0, 1}, {0, 1}, {0, 2}, {2, 1}, {1, 3}, {4, 1}};

    for (size_t index = 0; index < (bytes == 2 * MIB ? 2 : LENGTH(groups)); index++)
        late_check(&context, tests + groups[index].first, groups[index].count, 1);
    if (bytes != 2 * MIB)
        case_check(&context, &(struct test_case)FLOATS(ALL_REDUCE, bytes, .replays = 3));
    context_close(&context);
}

Test(parking, large_operations_go_on_when_a_late_peer_comes)
{
    processes_run(gpu_is_emulated() ? 2 : 3, lateness_check);
}

/* With a second round, and a peer that comes first but whose data are slow. */
static void slow_peer_check(struct rank *rank)
{
    struct context context = context_open(rank);
    const struct test_case test = FLOATS(ALL_GATHER, 2 * MIB);

    late_check(&context, &test, 1, 1);
    for (int round = 0; round < 3; round++)
        case_check(&context, &test);
    context_close(&context);
}

Test(parking, a_peer_that_has_rung_is_not_waited_for_in_the_stream)
{
    setenv("EMULATOR_STALLS", "12", 1);
    setenv("NCCL_MAX_CTAS", "1", 1);
    processes_run(2, slow_peer_check);
}

Test(parking, all_operations_go_on_among_ranks_that_take_turns)
{
    setenv("FERRY_STREAM_WAITS", "always", 1);
    processes_run(3, lateness_check);
}

static void nodes_check(struct rank *rank)
{
    struct context context = context_open(rank);

    for (int round = 0; round < (gpu_is_emulated() ? 2 : 6); round++) {
        const struct test_case test =
            FLOATS(round < 2 ? ALL_GATHER : ALL_REDUCE, gpu_is_emulated() ? 2 * MIB : 33 * MIB);
        late_check(&context, &test, 1, 1);
    }
    context_close(&context);
}

Test(parking, collectives_across_nodes_go_on_too)
{
    nodes_run(2, gpu_is_emulated() ? 2 : 4, nodes_check);
}

static void draws_check(struct rank *rank)
{
    struct context context = context_open(rank);
    struct random random = random_open(2021);

    for (unsigned round = 0; round < (gpu_is_emulated() ? 3 : 40); round++) {
        struct test_case tests[3];
        for (size_t index = 0; index < LENGTH(tests); index++)
            tests[index] = case_draw_any(&random, rank->count, gpu_is_emulated() ? 16 * KIB : 20 * MIB);
        batch_check(&context,
                    (struct batch){tests, LENGTH(tests), .grouped = round % 2, .replays = round % 3});
    }
    context_close(&context);
}

Test(parking, any_calls_are_right_among_ranks_that_take_turns)
{
    setenv("FERRY_STREAM_WAITS", "always", 1);
    processes_run(3, draws_check);
}

static double waited_seconds(void)
{
    json_t *comms = ferryctl_json("comms");
    double seconds = 0;

    json_unpack(comms, "[{s[{sF}]}]", "ranks", "waited_seconds", &seconds);
    json_decref(comms);
    return seconds;
}

static void loss_check(struct rank *rank)
{
    struct context context = context_open(rank);

    if (rank->index == 0) {
        struct trial *trial = trial_open(&context, &(struct test_case)FLOATS(ALL_REDUCE, 4 * KIB));
        trial_enqueue(trial);
        CHECK_REFUSED(outcome_await(&context, ncclSuccess), ncclRemoteError, "rank 1");
        CHECK_DEVICE(device_stream_synchronize(context.stream));
        trial_close(trial);
    }
    for (double deadline = clock_now() + 20; rank->index == 1 && waited_seconds() < 0.5; clock_sleep(0.1))
        CHECKF(clock_now() < deadline, "the parked wait does not grow");
    context_abort(&context);
}

Test(parking, a_parked_wait_is_shown_and_ends_with_its_peer)
{
    setenv("FERRY_STREAM_WAITS", "always", 1);
    processes_run(2, loss_check);
}
