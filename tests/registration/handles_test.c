/* Arguments, stale handles, and deregistering at awkward times. */
#include "tests/registration/registration.h"

#include "tests/support/clock.h"

#include <pthread.h>

TestSuite(handles, .timeout = TEST_SECONDS);

static void arguments_check(ncclComm_t comm, const struct buffer *buffer)
{
    void *handle = &handle;

    CHECK_REFUSED(ncclCommRegister(NULL, buffer->base, 4, &handle), ncclInvalidArgument, "comm");
    CHECK_REFUSED(ncclCommRegister(comm, buffer->base, 4, NULL), ncclInvalidArgument, "handle");
    CHECK_REFUSED(ncclCommRegister(comm, NULL, 4, &handle), ncclInvalidArgument, "buff");
    CHECK_REFUSED(ncclCommRegister(comm, buffer->base, SIZE_MAX, &handle), ncclInvalidArgument, "size");
    handle = &handle;
    CHECK_NCCL(ncclCommRegister(comm, buffer->base, 0, &handle));
    CHECK(!handle);
    CHECK_NCCL(ncclCommDeregister(comm, NULL));
    CHECK_NCCL(ncclCommWindowDeregister(comm, NULL));
    CHECK_REFUSED(ncclCommDeregister(NULL, NULL), ncclInvalidArgument, "comm");
    CHECK_REFUSED(ncclCommWindowDeregister(NULL, NULL), ncclInvalidArgument, "comm");
    CHECK_REFUSED(ncclWinGetUserPtr(comm, NULL, &handle), ncclInvalidArgument, "win");
}

static void bad_handles(struct context *context)
{
    struct context other = context_open(context->rank);
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, 2 * large_room(context));
    void *handle = buffer_register(context, &buffer), *base;
    ncclWindow_t window = buffer_window(context, &buffer);
    ncclComm_t comm = context->comm;

    arguments_check(comm, &buffer);
    CHECK_REFUSED(ncclWinGetUserPtr(comm, window, NULL), ncclInvalidArgument, "outUserPtr");
    CHECK_REFUSED(ncclCommDeregister(comm, window), ncclInvalidUsage, "is a window");
    CHECK_REFUSED(ncclCommWindowDeregister(comm, handle), ncclInvalidUsage, "is a registered buffer");
    CHECK_REFUSED(ncclWinGetUserPtr(comm, handle, &base), ncclInvalidUsage, "is a registered buffer");
    CHECK_REFUSED(ncclCommDeregister(comm, &buffer), ncclInvalidUsage, "no registered buffer");
    buffer_register(&other, &buffer);
    CHECK_REFUSED(ncclCommDeregister(other.comm, handle), ncclInvalidUsage, "of this communicator");

    CHECK_NCCL(ncclCommDeregister(comm, handle));
    CHECK_NCCL(ncclCommWindowDeregister(comm, window));
    buffer_window(context, &buffer);
    buffer_register(context, &buffer);
    CHECK_REFUSED(ncclCommDeregister(comm, handle), ncclInvalidUsage, "deregistered");
    CHECK_REFUSED(ncclCommWindowDeregister(comm, window), ncclInvalidUsage, "deregistered");
    CHECK_REFUSED(ncclWinGetUserPtr(comm, window, &base), ncclInvalidUsage, "deregistered");

    /* Destroying a communicator ends its registrations, and no other's. */
    listings_await("ready", 3);
    rank_barrier(context->rank);
    context_close(&other);
    listings_await(NULL, 2);
    CHECK(halves_lend(context, &buffer));
    rank_barrier(context->rank);
    buffer_free(&buffer);
}

Test(handles, stale_foreign_and_of_the_wrong_kind)
{
    ranks_run(2, bad_handles);
}

static void *trial_enqueue_on_thread(void *trial)
{
    trial_enqueue(trial);
    return NULL;
}

/* Rank 0 deregisters while its call waits for the others. A thread makes the call, which on `host` blocks. */
static void in_flight(struct context *context, const struct buffer *buffer)
{
    struct test_case test = case_between(ALL_GATHER, large_bytes(), buffer, NULL);
    void *handle = buffer_register(context, buffer);
    struct trial *trial = trial_open(context, &test);
    pthread_t thread;

    listing_await(buffer->base, "ready");
    if (context->index == 0) {
        CHECK_EQ(pthread_create(&thread, NULL, trial_enqueue_on_thread, trial), 0);
        CHECK_EVENTUALLY(counter_total("enqueued") == 1, SETTLE_SECONDS);
        CHECK_NCCL(ncclCommDeregister(context->comm, handle));
        clock_sleep(0.1);
        listings_await("ready", 1);
        rank_barrier(context->rank);
        pthread_join(thread, NULL);
    } else {
        rank_barrier(context->rank);
        trial_enqueue(trial);
        CHECK_NCCL(ncclCommDeregister(context->comm, handle));
    }
    trial_finish(trial);
    CHECK_EQ(counter_total("zero_copy"), 1);
    listings_await(NULL, 0);
}

static void in_group(struct context *context, const struct buffer *buffer)
{
    struct test_case test = case_between(ALL_GATHER, large_bytes(), buffer, NULL);
    struct trial *trial = trial_open(context, &test);

    CHECK_NCCL(ncclGroupStart());
    void *handle = buffer_register(context, buffer);
    trial_enqueue(trial);
    listing_await(buffer->base, "ready");
    CHECK_NCCL(ncclCommDeregister(context->comm, handle));
    CHECK_NCCL(ncclGroupEnd());
    trial_finish(trial);
    listings_await(NULL, 0);
}

static void awkward_times(struct context *context)
{
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, large_room(context));

    in_flight(context, &buffer);
    in_group(context, &buffer);
    buffer_free(&buffer);
}

Test(handles, deregistering_with_work_in_flight)
{
    neighbours_run(3, awkward_times);
}

static void comm_settle(ncclComm_t comm, ncclResult_t result)
{
    for (; result == ncclInProgress; clock_sleep(0.001))
        CHECK_NCCL(ncclCommGetAsyncError(comm, &result));
    CHECK_NCCL(result);
}

static void non_blocking(struct context *context)
{
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, MIB);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm = NULL;
    ncclWindow_t window = NULL;
    void *base = NULL;

    config.blocking = 0;
    ncclResult_t result = ncclCommInitRankConfig(&comm, context->count, context_share_id(context->rank),
                                                 context->index, &config);
    comm_settle(comm, result);
    struct context other = context_adopt(context->rank, comm);

    CHECK_NCCL(ncclCommDeregister(comm, buffer_register(&other, &buffer)));
    CHECK_NCCL(ncclCommWindowDeregister(comm, buffer_window(&other, &buffer)));

    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(ncclCommWindowRegister(comm, buffer.base, buffer.size, &window, NCCL_WIN_DEFAULT));
    comm_settle(comm, ncclGroupEnd());
    CHECK_NCCL(ncclWinGetUserPtr(comm, window, &base));
    CHECK(base == buffer.base);
    rank_barrier(context->rank);
    context_close(&other);
    buffer_free(&buffer);
}

Test(handles, never_in_progress_outside_a_group)
{
    ranks_run(2, non_blocking);
}
