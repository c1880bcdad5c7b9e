/* GPU memory goes back to the system while graphs and device communicators live. */
#include "tests/registration/registration.h"

#include "kernels/include/nccl_device.h"
#include "tests/support/clock.h"

#define NO_KERNELS "the host back end frees everything at once"

TestSuite(release, .timeout = TEST_SECONDS);

enum { ROUNDS = 4, BUFFER_MIB = 64 };

static size_t memory_free(struct context *context)
{
    size_t bytes;

    rank_barrier(context->rank);
    CHECK_DEVICE(device_free_memory(&bytes));
    rank_barrier(context->rank);
    return bytes;
}

/* With `launching`, the ranks make small eager calls meanwhile. Rank 0 judges for all. */
static void memory_await(struct context *context, size_t before, size_t slack, bool launching)
{
    double deadline = clock_now() + 10;

    for (bool back = false; !back; clock_sleep(0.02)) {
        if (launching) {
            struct test_case test = case_between(ALL_REDUCE, 64, NULL, NULL);
            case_check(context, &test);
        }
        size_t now = memory_free(context);
        back = now + slack >= before;
        rank_broadcast(context->rank, 0, &back, sizeof back);
        CHECKF(back || clock_now() < deadline, "%zu MiB have not come back", (before - now) / MIB);
    }
}

static struct device_graph *graph_new(struct context *context, const struct buffer *buffer)
{
    struct device_graph *graph = NULL;

    CHECK_DEVICE(device_capture_begin(context->stream));
    CHECK_NCCL(ncclAllReduce(buffer->base, buffer->base, buffer->size, ncclInt8, ncclSum, context->comm,
                             context->stream));
    CHECK_DEVICE(device_capture_end(context->stream, &graph));
    listings_await("pending", 0);
    return graph;
}

static void graph_run(struct context *context, struct device_graph *graph)
{
    CHECK_DEVICE(device_graph_launch(graph, context->stream));
    context_wait(context);
}

/* Every second buffer is registered by the application, and the others are a graph's. */
static void buffers_cycle(struct context *context, enum memory_kind kind)
{
    for (int round = 0; round < ROUNDS; round++) {
        struct buffer buffer = buffer_new(kind, BUFFER_MIB * MIB), part = buffer_view(&buffer, 0, MIB);
        void *handle = round % 2 ? buffer_register(context, &buffer) : NULL;
        struct device_graph *graph = graph_new(context, &part);
        graph_run(context, graph);
        device_graph_free(graph);
        CHECK_NCCL(ncclCommDeregister(context->comm, handle));
        buffer_free(&buffer);
    }
}

static void comms_cycle(struct context *context, int count)
{
    for (int round = 0; round < count; round++) {
        struct context passing = context_open(context->rank);
        context_close(&passing);
    }
}

static void beside_graph(struct context *context, bool launching)
{
    struct buffer small = buffer_new(MEMORY_PLAIN, KIB);
    struct device_graph *lasting = graph_new(context, &small);

    graph_run(context, lasting);
    memory_await(context, 0, 0, true);
    size_t before = memory_free(context);
    buffers_cycle(context, MEMORY_PLAIN);
    buffers_cycle(context, MEMORY_LIBRARY);
    comms_cycle(context, 2 * ROUNDS);
    memory_await(context, before, BUFFER_MIB / 2 * MIB, launching);
    graph_run(context, lasting);
    device_graph_free(lasting);
    buffer_free(&small);
}

static void beside_graphs(struct context *context)
{
    beside_graph(context, false);
    struct context second = context_open(context->rank);
    beside_graph(context, true);
    context_close(&second);
}

Test(release, while_a_graph_lives)
{
    SKIP_ON_HOST(NO_KERNELS);
    neighbours_run(2, beside_graphs);
}

static void beside_device_comm(struct context *context)
{
    ncclDevCommRequirements_t requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    ncclDevComm_t view;

    requirements.lsaBarrierCount = 1;
    CHECK_NCCL(ncclDevCommCreate(context->comm, &requirements, &view));
    size_t before = memory_free(context);
    buffers_cycle(context, MEMORY_PLAIN);
    memory_await(context, before, BUFFER_MIB / 2 * MIB, false);
    buffers_cycle(context, MEMORY_LIBRARY);
    listings_await(NULL, 1);
    comms_cycle(context, 2 * ROUNDS);
    memory_await(context, before, BUFFER_MIB / 2 * MIB, false);
    CHECK_NCCL(ncclDevCommDestroy(context->comm, &view));
}

Test(release, while_a_device_communicator_lives)
{
    SKIP_ON_HOST(NO_KERNELS);
    neighbours_run(2, beside_device_comm);
}

/* Rank 0's replay waits for rank 1, which first waits for a call that rank 0 makes after all the freeing. */
static void beside_waiting_replay(struct context *context)
{
    struct context second = context_open(context->rank), passing = context_open(context->rank);
    struct buffer small = buffer_new(MEMORY_PLAIN, KIB), buffer = buffer_new(MEMORY_PLAIN, 4 * MIB);
    struct test_case test = case_between(ALL_REDUCE, 64, NULL, NULL);
    struct device_graph *graph = graph_new(context, &small);
    struct trial *trial = trial_open(&second, &test);
    void *handle = buffer_register(context, &buffer);

    listing_await(buffer.base, "ready");
    graph_run(context, graph);
    if (context->index == 0)
        CHECK_DEVICE(device_graph_launch(graph, context->stream));
    rank_barrier(context->rank);
    CHECK_NCCL(ncclCommDeregister(context->comm, handle));
    listings_await(NULL, 0);
    clock_sleep(0.1);
    CHECK_NCCL(ncclCommDestroy(passing.comm));
    passing.comm = NULL;
    trial_enqueue(trial);
    trial_finish(trial);
    if (context->index == 1)
        CHECK_DEVICE(device_graph_launch(graph, context->stream));
    context_wait(context);

    device_graph_free(graph);
    context_close(&passing);
    context_close(&second);
    buffer_free(&buffer);
    buffer_free(&small);
}

Test(release, never_beside_a_replay_that_waits_for_a_peer)
{
    SKIP_ON_HOST(NO_KERNELS);
    neighbours_run(2, beside_waiting_replay);
}
