/* Buffers that graphs use. */
#include "tests/registration/registration.h"

#include "tests/support/clock.h"

#define NO_GRAPHS "the host back end has no graphs"

TestSuite(graphs, .timeout = TEST_SECONDS, .init = log_keep);

static bool replay_lends(struct context *context, struct trial *trial, struct device_graph *graph)
{
    long long before = counter_total("zero_copy");

    trial_reload(trial);
    CHECK_DEVICE(device_graph_launch(graph, context->stream));
    trial_verify(trial);
    return counter_total("zero_copy") > before;
}

/* The second graph finds the first one's registrations, and keeps them when that one is gone. */
static void automatic_check(struct context *context, enum collective collective)
{
    struct buffer in = buffer_new(MEMORY_LIBRARY, large_room(context)),
                  out = buffer_new(MEMORY_LIBRARY, large_room(context));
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
    struct buffer in = buffer_new(MEMORY_LIBRARY, large_room(context)),
                  out = buffer_new(MEMORY_LIBRARY, large_room(context));
    struct test_case test = case_between(ALL_REDUCE, large_bytes(), &in, &out);
    struct trial *trial = trial_open(&other, &test);
    struct device_graph *graph = trial_capture(&other, trial);

    listings_await("ready", 2);
    CHECK(replay_lends(&other, trial, graph));
    trial_close(trial);
    context_close(&other);
    device_graph_free(graph);
    listings_await(NULL, 0);
    buffer_free(&in);
    buffer_free(&out);
}

static void automatic(struct context *context)
{
    automatic_check(context, ALL_REDUCE);
    automatic_check(context, ALL_TO_ALL);
    automatic_check(context, SHIFT);
    outlived_handle_check(context);
    outlived_comm_check(context);
}

Test(graphs, buffers_are_registered_for_the_life_of_the_graph)
{
    SKIP_ON_HOST(NO_GRAPHS);
    neighbours_run(3, automatic);
}

static void switched_off(struct context *context)
{
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, large_room(context));
    struct test_case test = case_between(ALL_REDUCE, large_bytes(), &buffer, NULL);

    test.replays = 3;
    CHECK(!case_lends(context, &test));
    CHECK_EQ(log_count("IPC register", NULL), 0);
    buffer_free(&buffer);
    outlived_handle_check(context);
}

Test(graphs, graph_register_off)
{
    SKIP_ON_HOST(NO_GRAPHS);
    setenv("NCCL_GRAPH_REGISTER", "0", 1);
    neighbours_run(2, switched_off);
}

/* A graph of one call from the first half of a buffer into the second. */
struct captured {
    struct buffer in, out;
    struct test_case test;
    struct trial *trial;
    struct device_graph *graph;
};

static void captured_open(struct context *context, struct captured *captured, const struct buffer *buffer,
                          enum collective collective)
{
    captured->in = buffer_half(buffer, 0);
    captured->out = buffer_half(buffer, 1);
    captured->test = case_between(collective, captured->in.size - 16 * KIB, &captured->in, &captured->out);
    captured->test.root = 1;
    captured->trial = trial_open(context, &captured->test);
    captured->graph = trial_capture(context, captured->trial);
    listings_await("pending", 0);
    rank_barrier(context->rank);
}

static bool captured_lends(struct context *context, const struct captured *captured)
{
    return replay_lends(context, captured->trial, captured->graph);
}

static void captured_close(const struct captured *captured)
{
    device_graph_free(captured->graph);
    trial_close(captured->trial);
}

/* A window is deregistered before its pages change, as its contract demands. */
static void replaced(struct rank *rank)
{
    enum { UNREGISTERED, REGISTERED, WINDOW, WAYS };
    struct context context = context_open(rank);
    struct buffer buffer = buffer_of_segments(4, 2 * MIB, 0);
    struct captured captured;

    for (int round = 0; round < 2 * WAYS; round++) {
        int way = round / 2;
        ncclWindow_t window = way == WINDOW ? buffer_window(&context, &buffer) : NULL;
        void *handle = way != UNREGISTERED ? buffer_register(&context, &buffer) : NULL;
        captured_open(&context, &captured, &buffer, round % 2 ? SHIFT : ALL_REDUCE);
        CHECK_EQ(captured_lends(&context, &captured), way == WINDOW && !job_spans_nodes(rank->job));
        CHECK_NCCL(ncclCommWindowDeregister(context.comm, window));
        for (int segment = 1; segment <= 4; segment++) {
            CHECK_DEVICE(device_range_replace(&buffer.range, segment % 4));
            CHECK(!captured_lends(&context, &captured));
        }
        CHECK_NCCL(ncclCommDeregister(context.comm, handle));
        listings_await(NULL, 0);
        captured_close(&captured);
    }
    CHECK(log_count(job_spans_nodes(rank->job) ? "failed to NET register" : "failed to IPC register",
                    "between replays") > 0);
    context_close(&context);
    buffer_free(&buffer);
}

Test(graphs, a_replay_reads_pages_that_were_replaced)
{
    SKIP_ON_HOST(NO_GRAPHS);
    SKIP_WITHOUT_SEGMENTS();
    job_run_on(1, 2, replaced, NULL);
    job_run_on(2, 2, replaced, NULL);
}

/* Frees a buffer, and tells whether every rank got its address again. */
static bool buffer_renew(struct context *context, struct buffer *buffer)
{
    const char *before = buffer->base;
    bool all = true;

    buffer_free(buffer);
    *buffer = buffer_new(buffer->kind, buffer->size);
    for (int root = 0; root < context->count; root++) {
        bool same = buffer->base == before;
        rank_broadcast(context->rank, root, &same, sizeof same);
        all &= same;
    }
    return all;
}

static void reallocated(struct context *context)
{
    enum { UNREGISTERED, REGISTERED, DEREGISTERED, WAYS };
    enum { TRIES = 10 };
    struct captured captured;

    for (int round = 0, tries = 0; round < 2 * WAYS; tries++) {
        struct buffer buffer = buffer_new(round % 2 ? MEMORY_PLAIN : MEMORY_LIBRARY, 8 * MIB);
        void *handle = round / 2 != UNREGISTERED ? buffer_register(context, &buffer) : NULL;
        CHECKF(tries < TRIES * 2 * WAYS, "no address came again in round %d, so nothing was tested", round);
        captured_open(context, &captured, &buffer, ALL_REDUCE);
        CHECK_EQ(captured_lends(context, &captured), buffer.kind == MEMORY_LIBRARY);
        if (round / 2 == DEREGISTERED) {
            CHECK_NCCL(ncclCommDeregister(context->comm, handle));
            handle = NULL;
        }
        if (buffer_renew(context, &buffer)) {
            CHECK(!captured_lends(context, &captured));
            round++;
        }
        CHECK_NCCL(ncclCommDeregister(context->comm, handle));
        listings_await(NULL, 0);
        captured_close(&captured);
        buffer_free(&buffer);
    }
}

Test(graphs, a_replay_reads_memory_that_was_freed_and_allocated_again)
{
    SKIP_ON_HOST(NO_GRAPHS);
    neighbours_run(2, reallocated);
}
