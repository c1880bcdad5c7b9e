/* What HIP does and CUDA does not, and which the library must not let the application see. */
#include "tests/amd/amd.h"

#include "tests/support/clock.h"

TestSuite(hip_quirks, .timeout = TEST_SECONDS);

enum { EVENT_GO = 0, INVALID_DEVICE = 101 };

static const struct test_case small = {ALL_REDUCE, ncclFloat32, .count = 7};

static void sticky_check(struct rank *rank)
{
    context_choose_device(rank->index);
    CHECK(!device_set(99));

    struct context context = context_open(rank);
    case_check(&context, &small);
    CHECK_EQ(device_take_last_error(), INVALID_DEVICE);

    /* Finding that memory is not VMM, or not the runtime's at all, takes calls that fail. */
    struct buffer buffers[] = {buffer_new(MEMORY_PLAIN, MIB), {.base = malloc(MIB), .size = MIB}};
    for (size_t i = 0; i < LENGTH(buffers); i++) {
        CHECK_NCCL(ncclCommDeregister(context.comm, buffer_register(&context, &buffers[i])));
        CHECK_EQ(device_take_last_error(), 0);
    }
    context_close(&context);
    buffer_free(&buffers[0]);
    free(buffers[1].base);
}

Test(hip_quirks, the_last_error_of_hip_7_is_the_applications)
{
    hip_shim_use_vmm();
    job_run(2, sticky_check, NULL);
}

static void closing_check(struct rank *rank)
{
    struct context context = context_open(rank);

    case_check(&context, &small);
    context_close(&context);
    uint64_t opened = hip_shim.calls("hipIpcOpenMemHandle");
    CHECK(opened > 0);
    CHECK_EVENTUALLY(hip_shim.calls("hipFree") >= opened + hip_shim.calls("hipExtMallocWithFlags"), 20);
    CHECK_EQ(hip_shim.calls("hipIpcCloseMemHandle"), 0);
}

Test(hip_quirks, hip_6_frees_a_peers_memory_because_closing_it_races_with_allocations)
{
    hip_shim_use("6.3");
    job_run(2, closing_check, NULL);
}

/* Ending a communicator asks whether its last launch has ended. */
static void streams_check(struct context *context)
{
    struct context captured = context_split(context, 0, 0), orphan = context_split(context, 0, 0);
    struct device_graph *graph;

    case_check(&captured, &small);
    CHECK_DEVICE(device_capture_begin(captured.stream));
    CHECK_NCCL(ncclCommDestroy(captured.comm));
    CHECK_DEVICE(device_capture_end(captured.stream, &graph));
    device_graph_free(graph);
    captured.comm = NULL;
    context_close(&captured);

    case_check(&orphan, &small);
    device_stream_free(orphan.stream);
    orphan.stream = NULL;
    context_close(&orphan);
}

Test(hip_quirks, a_stream_may_be_captured_or_destroyed_after_its_last_launch)
{
    hip_shim_use("7.1");
    ranks_run(2, streams_check);
}

/* Captures a group that has each trial on a stream of its own, both forked from `origin` if that is given. */
static void group_replay(struct context contexts[2], void *streams[2], void *origin)
{
    struct trial *trials[] = {trial_open(&contexts[0], &small), trial_open(&contexts[1], &small)};
    void *first = origin ? origin : streams[0], *events[3];
    struct device_graph *graph;

    for (int i = 0; i < 3; i++)
        CHECK_DEVICE(device_event_create(&events[i]));
    CHECK_DEVICE(device_capture_begin(first) && device_event_record(events[2], first));
    CHECK_NCCL(ncclGroupStart());
    for (int i = 0; i < 2; i++) {
        CHECK_DEVICE(device_stream_wait_event(streams[i], events[2]));
        CHECK_NCCL(trial_call(trials[i], streams[i]));
    }
    CHECK_NCCL(ncclGroupEnd());
    for (int i = 0; i < 2; i++)
        CHECK_DEVICE(device_event_record(events[i], streams[i]) &&
                     device_stream_wait_event(first, events[i]));
    CHECK_DEVICE(device_capture_end(first, &graph) && device_graph_launch(graph, first));
    context_wait_stream(contexts, first);
    for (int i = 0; i < 2; i++)
        trial_finish(trials[i]);
    device_graph_free(graph);
    for (int i = 0; i < 3; i++)
        device_event_free(events[i]);
}

static void forks_check(struct context *context)
{
    struct context contexts[] = {context_split(context, 0, 0), context_split(context, 0, 0)};
    void *streams[] = {contexts[0].stream, contexts[1].stream};

    for (int round = 0; round < 4; round++)
        group_replay(contexts, streams, round % 2 ? context->stream : NULL);
    context_close(&contexts[0]);
    context_close(&contexts[1]);
}

Test(hip_quirks, hip_6_can_capture_groups_on_forked_streams)
{
    hip_shim_use("6.3");
    ranks_run(2, forks_check);
}

/* Rank 1 joins the operation only when rank 0 has given back memory beside its waiting kernel. */
static void blocking_check(struct context *context)
{
    case_check(context, &small);
    struct hip_shim_counts before = hip_shim.count();
    struct context other = context_split(context, 0, 0);
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, MIB);
    ncclWindow_t window = buffer_window(&other, &buffer);
    struct trial *trial = trial_open(context, &small);

    if (context->index == 1)
        job_await(context->rank->job, EVENT_GO, 1);
    trial_enqueue(trial);
    CHECK_NCCL(ncclCommWindowDeregister(other.comm, window));
    CHECK_NCCL(ncclCommAbort(other.comm));
    clock_sleep(0.05);
    job_post(context->rank->job, EVENT_GO);
    trial_finish(trial);
    other.comm = NULL;
    context_close(&other);
    buffer_free(&buffer);
    counts_await(before, "an abort beside a running kernel");
}

Test(hip_quirks, nothing_that_waits_for_kernels_is_called_beside_one)
{
    hip_shim_use("7.1");
    ranks_run(2, blocking_check);
    hip_shim_use_vmm();
    ranks_run(2, blocking_check);
}
