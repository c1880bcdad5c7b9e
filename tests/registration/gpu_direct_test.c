/* Payloads that an emulated NIC takes from and to GPU memory. It can map only that of emulated AMD GPUs. */
#include "tests/registration/registration.h"

#include "tests/support/emulated_node.h"
#include "tests/support/process.h"
#include "tests/support/sandbox.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

TestSuite(gpu_direct, .timeout = TEST_SECONDS, .init = sandbox_open);

/* No other memory has the size of BUFFER_BYTES. From DIRECT_BYTES on a rail, collectives use it in place. */
enum { BUFFER_BYTES = 10 << 20, DIRECT_BYTES = (2 << 20) + 512, SENT_BYTES = 300 << 10 };
enum { SENT = 1, RECEIVED = 2 };

static void nodes_run(int nodes, int ranks, void (*body)(struct rank *rank), const void *argument)
{
    if (!getenv("EMULATOR_GPUS"))
        cr_skip_test("only GPUs of the AMD emulator have dma-bufs that can be mapped");
    CHECK(!setenv("EMULATED_NIC_COPY", "gpu", 1) && !setenv("FERRY_REQUIRE", "gdr", 1) &&
          !setenv("EMULATED_NIC_LOG", sandbox_path("payloads").text, 1));
    for (int node = 0; node < nodes; node++)
        emulated_node_start(node, "100");
    job_finish(job_start(&(struct job_options){
        .ranks = ranks, .nodes = nodes, .body = body, .argument = argument, .seconds = RUN_SECONDS}));
}

/* How the NICs have used any rank's buffer since the last call. */
static int uses_take(struct rank *rank)
{
    char from[32], to[32];

    snprintf(from, sizeof from, "from %d ", BUFFER_BYTES);
    snprintf(to, sizeof to, "to %d\n", BUFFER_BYTES);
    rank_barrier(rank);
    char *log = file_read(sandbox_path("payloads").text);
    CHECK(log);
    int uses = (strstr(log, from) ? SENT : 0) | (strstr(log, to) ? RECEIVED : 0);
    free(log);
    rank_barrier(rank);
    CHECK(rank->index || !truncate(sandbox_path("payloads").text, 0));
    rank_barrier(rank);
    return uses;
}

struct call {
    enum collective collective;
    size_t bytes; /* in all blocks; 0 ends a list */
    int uses;
};

static struct test_case case_in_halves(struct call call, int ranks, const struct buffer halves[2])
{
    struct test_case test = {.collective = call.collective};

    test = case_between(call.collective, call.bytes / case_blocks(&test, ranks), &halves[0], &halves[1]);
    test.root = 1;
    return test;
}

static void calls(struct rank *rank)
{
    struct context context = context_open(rank);
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, BUFFER_BYTES);
    const struct buffer halves[] = {buffer_half(&buffer, 0), buffer_half(&buffer, 1)};
    void *handle = buffer_register(&context, &buffer);

    for (const struct call *call = rank->argument; call->bytes; call++) {
        struct test_case test = case_in_halves(*call, rank->count, halves);
        for (; test.replays < 2; test.replays++) {
            case_check(&context, &test);
            int uses = uses_take(rank);
            CHECKF(uses == call->uses, "collective %d with %u replays made uses %d of its buffers",
                   call->collective, test.replays, uses);
        }
    }
    CHECK_NCCL(ncclCommDeregister(context.comm, handle));
    context_close(&context);
    buffer_free(&buffer);
}

Test(gpu_direct, calls_and_replays_use_registered_buffers_in_place)
{
    nodes_run(2, 2, calls,
              (const struct call[]){{REDUCE_SCATTER, DIRECT_BYTES, SENT},
                                    {ALL_TO_ALL, DIRECT_BYTES, SENT | RECEIVED},
                                    {SHIFT, SENT_BYTES, SENT | RECEIVED},
                                    {0}});
}

Test(gpu_direct, so_does_an_all_reduce_that_is_scattered)
{
    nodes_run(3, 3, calls, (const struct call[]){{ALL_REDUCE, DIRECT_BYTES, SENT | RECEIVED}, {0}});
}

Test(gpu_direct, and_an_all_gather_on_two_rails)
{
    nodes_run(2, 4, calls, (const struct call[]){{ALL_GATHER, 2 * DIRECT_BYTES, SENT | RECEIVED}, {0}});
}

static int replay_uses(struct context *context, struct trial *trial, struct device_graph *graph)
{
    trial_reload(trial);
    CHECK_DEVICE(device_graph_launch(graph, context->stream));
    trial_verify(trial);
    return uses_take(context->rank);
}

/* A key that was still used would reach the old pages. */
static void revoked(struct rank *rank)
{
    static const struct call cases[] = {{ALL_TO_ALL, DIRECT_BYTES, SENT | RECEIVED},
                                        {SHIFT, SENT_BYTES, SENT | RECEIVED}};
    struct context context = context_open(rank);
    struct buffer buffer = buffer_of_segments(1, BUFFER_BYTES, 0);
    const struct buffer halves[] = {buffer_half(&buffer, 0), buffer_half(&buffer, 1)};

    for (int round = 0; round < 2; round++) {
        ncclWindow_t window = buffer_window(&context, &buffer);
        struct test_case test = case_in_halves(cases[round], rank->count, halves);
        struct trial *trial = trial_open(&context, &test);
        struct device_graph *graph = trial_capture(&context, trial);

        CHECK_EQ(replay_uses(&context, trial, graph), cases[round].uses);
        CHECK_NCCL(ncclCommWindowDeregister(context.comm, window));
        CHECK_DEVICE(device_range_replace(&buffer.range, 0));
        CHECK_EQ(replay_uses(&context, trial, graph), 0);
        device_graph_free(graph);
        trial_close(trial);
    }
    context_close(&context);
    buffer_free(&buffer);
}

Test(gpu_direct, a_replay_stages_a_window_that_was_deregistered)
{
    SKIP_WITHOUT_SEGMENTS();
    nodes_run(2, 2, revoked, NULL);
}
