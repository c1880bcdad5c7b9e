/* Buffers that graphs use. */
#include "tests/registration/registration.h"

#include "tests/support/clock.h"

#define NO_GRAPHS "the host back end has no graphs"

TestSuite(graphs, .timeout = TEST_SECONDS, .init = log_keep);

static struct device_graph *trial_capture(struct context *context, struct trial *trial)
{
    struct device_graph *graph = NULL;

    CHECK_DEVICE(device_capture_begin(context->stream));
    trial_enqueue(trial);
    CHECK_DEVICE(device_capture_end(context->stream, &graph));
    return graph;
}

static bool replay_lends(struct context *context, struct trial *trial, struct device_graph *graph)
{
    long long before = counter_total("zero_copy");

    trial_reload(trial);
    CHECK_DEVICE(device_graph_launch(graph, context->stream));
    trial_verify(trial);
    return counter_total("zero_copy") > before;
}

/* The second graph finds the first one's registrations, and keeps them when that one is gone. */
static void automatic_check(struct context *context, enum memory_kind kind, enum collective collective)
{
    struct buffer in = buffer_new(kind, large_room(context)), out = buffer_new(kind, large_room(context));
    struct test_case test = case_between(collective, large_bytes(), &in, &out);
    int offered = log_count("IPC register buffer", NULL), reused = log_count("IPC reuse buffer", NULL);

    test.root = 1;
    struct trial *trial = trial_open(context, &test);
    struct device_graph *first = trial_capture(context, trial);
    CHECK_EQ(log_count("IPC register buffer", "numSegments 1") - offered, 2);
    CHECK_EQ(log_count("IPC reuse buffer", NULL), reused);
    replay_lends(context, trial, first);
    listings_await("ready", 2);
    CHECK(replay_lends(context, trial, first));

    struct device_graph *second = trial_capture(context, trial);
    CHECK_EQ(log_count("IPC reuse buffer", NULL) - reused, 2);
    device_graph_free(first);
    clock_sleep(0.05);
    listings_await("ready", 2);
    CHECK(replay_lends(context, trial, second));
    device_graph_free(second);
    listings_await(NULL, 0);

    trial_close(trial);
    buffer_free(&in);
    buffer_free(&out);
}

static void outlived_handle_check(struct context *context)
{
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, 2 * large_room(context));
    struct buffer in = buffer_half(&buffer, 0), out = buffer_half(&buffer, 1);
    struct test_case test = case_between(ALL_REDUCE, large_bytes(), &in, &out);
    void *handle = buffer_register(context, &buffer);
    struct trial *trial = trial_open(context, &test);
    struct device_graph *graph = trial_capture(context, trial);

    CHECK_NCCL(ncclCommDeregister(context->comm, handle));
    listings_await("ready", 1);
    CHECK(replay_lends(context, trial, graph));
    CHECK(!case_lends(context, &test));
    device_graph_free(graph);
    listings_await(NULL, 0);
    trial_close(trial);
    buffer_free(&buffer);
}

static void outlived_comm_check(struct context *context)
{
    struct context other = context_open(context->rank);
    struct test_case test = case_between(ALL_REDUCE, large_bytes(), NULL, NULL);
    struct trial *trial = trial_open(&other, &test);
    struct device_graph *graph = trial_capture(&other, trial);

    listings_await("ready", 2);
    CHECK(replay_lends(&other, trial, graph));
    trial_close(trial);
    context_close(&other);
    device_graph_free(graph);
    listings_await(NULL, 0);
}

static void automatic(struct context *context)
{
    automatic_check(context, MEMORY_LIBRARY, ALL_REDUCE);
    automatic_check(context, MEMORY_PLAIN, ALL_TO_ALL);
    automatic_check(context, segments_are_shared() ? MEMORY_SEGMENTS : MEMORY_LIBRARY, SHIFT);
    outlived_handle_check(context);
    outlived_comm_check(context);
}

Test(graphs, buffers_are_registered_for_the_life_of_the_graph)
{
    SKIP_ON_HOST(NO_GRAPHS);
    segments_are_shared();
    neighbours_run(3, automatic);
}

static void switched_off(struct context *context)
{
    struct test_case test = case_between(ALL_REDUCE, large_bytes(), NULL, NULL);

    test.replays = 3;
    CHECK(!case_lends(context, &test));
    CHECK_EQ(log_count("IPC register", NULL), 0);
    outlived_handle_check(context);
}

Test(graphs, graph_register_off)
{
    SKIP_ON_HOST(NO_GRAPHS);
    setenv("NCCL_GRAPH_REGISTER", "0", 1);
    neighbours_run(2, switched_off);
}
