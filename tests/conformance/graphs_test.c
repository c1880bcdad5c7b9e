/* Graphs among eager calls, other graphs and other streams. The matrix captures each collective alone. */
#include "tests/conformance/conformance.h"

TestSuite(graphs, .timeout = TEST_SECONDS);

static struct device_graph *trial_capture(struct trial *trial, void *stream)
{
    struct device_graph *graph = NULL;
    CHECK_DEVICE(device_capture_begin(stream));
    CHECK_NCCL(trial_call(trial, stream));
    CHECK_DEVICE(device_capture_end(stream, &graph));
    return graph;
}

/* Graphs run in another order than they were captured in, with eager calls between them and no wait. With
 * `other` a second stream, only the library orders them. */
static void mixing_check(struct context *context, struct random *random, void *other)
{
    struct trial *trials[8];
    struct device_graph *graphs[LENGTH(trials)] = {0};
    for (size_t i = 0; i < LENGTH(trials); i++) {
        struct test_case test = case_draw_any(random, context->count, 2 * MIB);
        trials[i] = trial_open(context, &test);
        /* What one rank replays, another may call. */
        if (i < 3 || (i < 6 && (i + (size_t)context->index) % 2))
            graphs[i] = trial_capture(trials[i], context->stream);
    }
    for (size_t round = 0; round < 6; round++) {
        for (size_t step = 0; step < LENGTH(trials); step++) {
            size_t i = (round + step * (2 * round + 1)) % LENGTH(trials);
            void *stream = (round + step) % 2 ? other : context->stream;
            if (graphs[i])
                CHECK_DEVICE(device_graph_launch(graphs[i], stream));
            else
                CHECK_NCCL(trial_call(trials[i], stream));
        }
        context_wait_stream(context, other);
        for (size_t i = 0; i < LENGTH(trials); i++) {
            trial_verify(trials[i]);
            trial_reload(trials[i]);
        }
    }
    for (size_t i = 0; i < LENGTH(trials); i++) {
        device_graph_free(graphs[i]);
        trial_close(trials[i]);
    }
}

/* More replays than any tag or turn has values. */
static void many_replays_check(struct context *context, enum collective collective)
{
    struct trial *trial = trial_open(context, &(struct test_case){collective, ncclFloat32, .count = 33});
    struct device_graph *graph = trial_capture(trial, context->stream);
    for (int round = 0; round < 3; round++) {
        trial_reload(trial);
        for (int replay = 0; replay < 128; replay++)
            CHECK_DEVICE(device_graph_launch(graph, context->stream));
        trial_verify(trial);
    }
    device_graph_free(graph);
    trial_close(trial);
}

/* Only rank 0 captures, so its peers would notice if that ran anything or used a sequence number up. */
static void unlaunched_check(struct context *context)
{
    struct trial *trial = trial_open(context, &(struct test_case){ALL_GATHER, ncclInt8, .count = 100});
    if (context->index == 0)
        device_graph_free(trial_capture(trial, context->stream));
    trial_close(trial);
    context_exercise(context);
}

static void stream_follow(void *follower, void *leader, void *event)
{
    CHECK_DEVICE(device_event_record(event, leader) && device_stream_wait_event(follower, event));
}

/* One capture over two streams, as frameworks make when they overlap communication with computation. */
static void branches_check(struct context *context, void *other, bool grouped)
{
    struct trial *trials[] = {
        trial_open(context, &(struct test_case){ALL_REDUCE, ncclFloat16, .count = MIB}),
        trial_open(context, &(struct test_case){REDUCE_SCATTER, ncclFloat32, .count = 1000}),
    };
    struct device_graph *graph = NULL;
    void *event = NULL;
    CHECK_DEVICE(device_event_create(&event) && device_capture_begin(context->stream));
    stream_follow(other, context->stream, event);
    if (grouped)
        CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(trial_call(trials[0], other));
    trial_enqueue(trials[1]);
    if (grouped)
        CHECK_NCCL(ncclGroupEnd());
    stream_follow(context->stream, other, event);
    CHECK_DEVICE(device_capture_end(context->stream, &graph));
    for (int replay = 0; replay < 3; replay++) {
        trial_reload(trials[0]);
        trial_reload(trials[1]);
        CHECK_DEVICE(device_graph_launch(graph, context->stream));
        trial_verify(trials[0]);
        trial_verify(trials[1]);
    }
    device_graph_free(graph);
    device_event_free(event);
    trial_close(trials[0]);
    trial_close(trials[1]);
}

/* A communicator's first operation is captured, and the graph outlives it. */
static void lifetime_check(struct context *parent)
{
    struct context child = context_split(parent, 0, 0);
    struct trial *trial = trial_open(&child, &(struct test_case){EXCHANGE, ncclInt32, .count = 100000});
    struct device_graph *graph = trial_capture(trial, child.stream);
    CHECK_DEVICE(device_graph_launch(graph, child.stream));
    trial_finish(trial);
    context_close(&child);
    device_graph_free(graph);
    context_exercise(parent);
}

static void graphs_check(struct rank *rank)
{
    struct context context = context_open(rank);
    struct random random = random_open(0);
    void *other = NULL;
    CHECK_DEVICE(device_stream_create(&other));
    unlaunched_check(&context);
    many_replays_check(&context, ALL_REDUCE);
    many_replays_check(&context, EXCHANGE);
    for (int round = 0; round < 6; round++)
        mixing_check(&context, &random, round < 3 ? context.stream : other);
    branches_check(&context, other, false);
    branches_check(&context, other, true);
    lifetime_check(&context);
    CHECK_EQ(device_take_last_error(), 0);
    device_stream_free(other);
    context_close(&context);
}

Test(graphs, mix_with_eager_calls_and_each_other)
{
    SKIP_ON_HOST("the host back end has no graphs");
    processes_run(3, graphs_check);
}
