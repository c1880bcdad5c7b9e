/* Registration beside ranks that are stopped or dead, and without a daemon. These must run without MPS. */
#include "tests/registration/registration.h"

#include "kernels/include/nccl_device.h"
#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"
#include "tests/support/process.h"

#include <pthread.h>
#include <signal.h>

TestSuite(faults, .timeout = TEST_SECONDS, .init = log_keep);

/* Rank 0 registers, and on a GPU captures, while the last rank can map nothing. */
static void stopped_peer(struct context *context)
{
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, large_room(context));
    struct test_case test = case_between(ALL_GATHER, large_bytes(), &buffer, NULL);
    struct trial *trial = trial_open(context, &test);
    struct device_graph *graph = NULL;
    int last = context->count - 1;

    rank_barrier(context->rank);
    if (context->index == 0) {
        job_stop(context->rank->job, last);
        for (int round = 0; round < 2000; round++)
            CHECK_NCCL(ncclCommDeregister(context->comm, buffer_register(context, &buffer)));
        buffer_register(context, &buffer);
        listings_await("pending", 1);
        if (device_backend() != DEVICE_HOST) {
            CHECK_DEVICE(device_capture_begin(context->stream));
            trial_enqueue(trial);
            CHECK_DEVICE(device_capture_end(context->stream, &graph));
            CHECK_EQ(log_count("IPC reuse buffer", NULL), 1);
        }
        job_continue(context->rank->job, last);
        listings_await("pending", 0);
    }
    rank_barrier(context->rank);
    if (graph)
        CHECK_DEVICE(device_graph_launch(graph, context->stream));
    else
        trial_enqueue(trial);
    trial_finish(trial);
    CHECK_EQ(counter_total("zero_copy"), context->index == 0);
    device_graph_free(graph);
    buffer_free(&buffer);
}

Test(faults, registering_returns_while_a_peer_is_stopped)
{
    neighbours_run(3, stopped_peer);
}

/* Rank 0 sends to rank 1 from a buffer that rank 2, which is stopped, has not mapped. */
static void stopped_bystander(struct context *context)
{
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, large_room(context));
    struct test_case test = case_between(TRANSFER, large_bytes(), &buffer, NULL);

    test.peer = 1;
    rank_barrier(context->rank);
    if (context->index == 0) {
        job_stop(context->rank->job, 2);
        buffer_register(context, &buffer);
        listing_await(buffer.base, "pending");
    }
    if (context->index < 2)
        case_check(context, &test);
    if (context->index == 0) {
        CHECK_EQ(log_count("IPC reuse buffer", NULL), 1);
        listing_await(buffer.base, "pending");
        job_continue(context->rank->job, 2);
        listing_await(buffer.base, "ready");
    }
    rank_barrier(context->rank);
    buffer_free(&buffer);
}

Test(faults, a_buffer_is_used_before_all_have_mapped_it)
{
    neighbours_run(3, stopped_bystander);
}

static bool comm_has_failed(ncclComm_t comm)
{
    ncclResult_t error = ncclSuccess;

    CHECK_NCCL(ncclCommGetAsyncError(comm, &error));
    return error == ncclRemoteError;
}

static void dead_peer(struct context *context)
{
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, 2 * large_room(context));
    void *handle = buffer_register(context, &buffer);
    ncclWindow_t window = buffer_window(context, &buffer), late;

    CHECK(halves_lend(context, &buffer));
    rank_barrier(context->rank);
    if (context->index == 1)
        job_kill(context->rank->job, 1);

    CHECK_REFUSED(ncclCommWindowRegister(context->comm, buffer.base, buffer.size, &late, 0), ncclRemoteError,
                  "rank 1");
    CHECK(!late);
    ncclResult_t result = ncclAllReduce(buffer.base, buffer.base, large_bytes(), ncclUint8, ncclSum,
                                        context->comm, context->stream);
    CHECK(result == ncclSuccess || result == ncclRemoteError);
    CHECK_EVENTUALLY(comm_has_failed(context->comm), SETTLE_SECONDS);

    CHECK_NCCL(ncclCommDeregister(context->comm, handle));
    CHECK_NCCL(ncclCommWindowDeregister(context->comm, window));
    CHECK_NCCL(ncclCommAbort(context->comm));
    context->comm = NULL;
    context_wait(context);
    buffer_free(&buffer);
}

Test(faults, deregistering_on_a_failed_communicator)
{
    ranks_run(2, dead_peer);
}

/* Rank 0 gives up an AllReduce that rank 2 then enters, to find every header there and every buffer lent. */
static void late_writer(struct context *context)
{
    enum { BYTES = 2 << 20, EVENT_GAVE_UP = 0 };
    static unsigned char seen[BYTES];
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, BYTES);
    ncclResult_t error = ncclSuccess;

    buffer_window(context, &buffer);
    CHECK_DEVICE(device_memset(buffer.base, 1, BYTES));
    rank_barrier(context->rank);
    if (context->index == 2)
        job_await(context->rank->job, EVENT_GAVE_UP, 1);
    error =
        ncclAllReduce(buffer.base, buffer.base, BYTES, ncclUint8, ncclSum, context->comm, context->stream);
    CHECK(error == ncclSuccess || context->index == 2);
    if (context->index == 0)
        clock_sleep(0.3);
    else
        CHECK_EVENTUALLY(comm_has_failed(context->comm), SETTLE_SECONDS);
    if (context->index == 0)
        CHECK_NCCL(ncclCommRevoke(context->comm, 0));
    CHECK_DEVICE(device_stream_synchronize(context->stream));
    CHECK_DEVICE(device_memset(buffer.base, 7, BYTES));
    if (context->index == 0)
        job_post(context->rank->job, EVENT_GAVE_UP);
    rank_barrier(context->rank);

    CHECK_DEVICE(device_download(seen, buffer.base, BYTES));
    for (size_t i = 0; i < BYTES; i++)
        CHECKF(seen[i] == 7, "byte %zu became %d after the operation had failed", i, seen[i]);
    CHECK_NCCL(ncclCommAbort(context->comm));
    context->comm = NULL;
    buffer_free(&buffer);
}

Test(faults, no_peer_writes_the_output_of_a_rank_that_gave_up)
{
    SKIP_ON_HOST("only a GPU's AllReduce writes its peers' outputs");
    ranks_run(3, late_writer);
}

/* Rank 1 reads as a kernel would that had yet to notice the abort. */
static void freed_under_thread(struct context *context)
{
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, 20 * MIB);
    ncclWindow_t window = buffer_window(context, &buffer);
    unsigned char seen = 0;
    void *lent;

    CHECK_DEVICE(device_memset(buffer.base, 40 + context->index, 1));
    CHECK_NCCL(ncclGetPeerDevicePointer(window, 0, 0, &lent));
    for (int turn = 0; turn < 2; turn++) {
        rank_barrier(context->rank);
        if (turn != context->index)
            continue;
        CHECK_DEVICE(device_download(&seen, lent, 1));
        CHECK_EQ(seen, turn && device_backend() == DEVICE_HOST ? 0 : 40); /* `host` has freed the pages */
        CHECK_NCCL(ncclCommAbort(context->comm));
        context->comm = NULL;
        buffer_free(&buffer);
    }
}

Test(faults, a_rank_of_the_same_process_can_read_what_an_aborted_one_has_freed)
{
    SKIP_WITHOUT_SEGMENTS();
    threads_run(2, freed_under_thread);
}

static void *window_expect_failure(void *argument)
{
    const struct context *context = argument;
    struct buffer *buffer = job_shared(context->rank->job);
    ncclWindow_t window;

    CHECK(ncclCommWindowRegister(context->comm, buffer->base, buffer->size, &window, 0) != ncclSuccess);
    return NULL;
}

static void aborted_window(struct context *context)
{
    struct buffer *buffer = job_shared(context->rank->job);
    pthread_t thread;

    rank_barrier(context->rank);
    if (context->index == 0) {
        *buffer = buffer_new(MEMORY_LIBRARY, MIB);
        job_stop(context->rank->job, 1);
        CHECK_EQ(pthread_create(&thread, NULL, window_expect_failure, context), 0);
        listing_await(buffer->base, "pending");
        CHECK_NCCL(ncclCommAbort(context->comm));
        pthread_join(thread, NULL);
        buffer_free(buffer);
        job_continue(context->rank->job, 1);
    }
    rank_barrier(context->rank);
    if (context->index == 1)
        CHECK_NCCL(ncclCommAbort(context->comm));
    context->comm = NULL;
}

Test(faults, an_abort_ends_a_window_that_waits_for_a_stopped_peer)
{
    ranks_run(2, aborted_window);
}

static void daemon_signal(struct context *context, pid_t daemon, int signal)
{
    rank_barrier(context->rank);
    if (context->index == 0)
        CHECK_EQ(kill(daemon, signal), 0);
    CHECK_EVENTUALLY(signal == SIGSTOP ? process_state(daemon) == 'T' : !process_alive(daemon),
                     SETTLE_SECONDS);
}

static void lost_daemon(struct context *context)
{
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, 2 * large_room(context));
    struct buffer in = buffer_half(&buffer, 0), out = buffer_half(&buffer, 1);
    struct test_case test = case_between(ALL_REDUCE, large_bytes(), &in, &out);
    void *first = buffer_register(context, &buffer), *second = buffer_register(context, &buffer);
    ncclWindow_t window = buffer_window(context, &buffer);
    pid_t daemon = ferryctl_daemon_pid();

    buffer_register(context, &buffer);
    listings_await("ready", 4);
    daemon_signal(context, daemon, SIGSTOP);
    CHECK_NCCL(ncclCommDeregister(context->comm, first));
    case_check(context, &test);
    daemon_signal(context, daemon, SIGKILL);
    CHECK_NCCL(ncclCommDeregister(context->comm, second));
    CHECK_NCCL(ncclCommWindowDeregister(context->comm, window));
    case_check(context, &test);

    /* A window needs a daemon, so there is one again when it has been made. */
    CHECK_NCCL(ncclCommWindowDeregister(context->comm, buffer_window(context, &out)));
    listings_await(NULL, 1);
    CHECK(case_lends(context, &test));
    rank_barrier(context->rank);
    buffer_free(&buffer);
}

Test(faults, deregistering_without_a_daemon)
{
    ranks_run(2, lost_daemon);
}

/* For rank 0's offer to be sent. If that is slower, the test only checks less. */
#define OFFER_SECONDS 0.3

static void offer_lost(struct context *context)
{
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, large_room(context));
    struct test_case test = case_between(ALL_GATHER, large_bytes(), &buffer, NULL);
    pid_t daemon = ferryctl_daemon_pid();

    daemon_signal(context, daemon, SIGSTOP);
    if (context->index == 1) {
        clock_sleep(OFFER_SECONDS);
        CHECK_EQ(kill(daemon, SIGKILL), 0);
    }
    ncclWindow_t window = buffer_window(context, &buffer);
    listings_await("ready", 1);
    CHECK(case_lends(context, &test));
    CHECK_NCCL(ncclCommWindowDeregister(context->comm, window));
    rank_barrier(context->rank);
    buffer_free(&buffer);
}

Test(faults, a_window_is_made_though_the_daemon_dies_meanwhile)
{
    neighbours_run(2, offer_lost);
}
