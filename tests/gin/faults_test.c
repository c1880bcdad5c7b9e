/* Every wait ends when the rank that it needs is gone. These must run without MPS. */
#include "tests/gin/gin.h"

#include <pthread.h>

#include "tests/support/clock.h"

TestSuite(faults, .timeout = TEST_SECONDS);

enum ending { DIES, ABORTS, LEAVES };
enum { WAITING, GONE };

static void pair_run(int nodes, void (*body)(struct rank *rank), enum ending ending)
{
    job_finish(placed_start(nodes, 2, body, &ending));
}

static void context_end(struct context *context, enum ending ending)
{
    if (ending == DIES)
        job_kill(context->rank->job, context->rank->index);
    CHECK_NCCL(ending == ABORTS ? ncclCommAbort(context->comm) : ncclCommDestroy(context->comm));
    context->comm = NULL;
}

/* On a GPU the call only enqueues, and its kernel stays until the error has been read. */
static void failure_expect(struct context *context, ncclResult_t result, const char *text)
{
    if (device_backend() != DEVICE_HOST && result == ncclSuccess) {
        CHECK_EVENTUALLY((CHECK_NCCL(ncclCommGetAsyncError(context->comm, &result)), result != ncclSuccess),
                         30);
        CHECK_DEVICE(device_stream_synchronize(context->stream));
    }
    CHECK_REFUSED(result, ncclRemoteError, text);
    context_end(context, ABORTS);
}

/* Rank 1 signals once and ends. That signal still counts, and the wait for a second one fails. */
static void forsaken(struct rank *rank)
{
    static const char *const deeds[] = {[DIES] = "died", [ABORTS] = "aborted", [LEAVES] = "destroyed"};
    enum ending ending = *(const enum ending *)rank->argument;
    struct context context = context_open(rank);

    if (rank->index == 1) {
        CHECK_NCCL(signal_send(&context, 0));
        context_wait(&context);
        if (ending != LEAVES)
            job_await(rank->job, WAITING, 1);
        context_end(&context, ending);
        job_post(rank->job, GONE);
    } else {
        if (ending == LEAVES)
            job_await(rank->job, GONE, 1);
        CHECK_NCCL(signals_await(&context, 1, 1));
        context_wait(&context);
        job_post(rank->job, WAITING);
        failure_expect(&context, signals_await(&context, 1, 1), deeds[ending]);
        CHECK_CONTAINS(ncclGetLastError(NULL), "rank 1");
    }
    context_close(&context);
}

TEST_PLACED(faults, a_wait_ends_when_its_peer_dies, pair_run, forsaken, DIES)
TEST_PLACED(faults, a_wait_ends_when_its_peer_aborts, pair_run, forsaken, ABORTS)
TEST_PLACED(faults, a_wait_ends_when_its_peer_leaves, pair_run, forsaken, LEAVES)

/* Rank 1 keeps its memory, which a put must leave alone once rank 0 knows that it is gone. */
static void late_put(struct rank *rank)
{
    enum ending ending = *(const enum ending *)rank->argument;
    struct context context = context_open(rank);
    struct area area = window_area(&context, MEMORY_LIBRARY, 64 * KIB, (uint64_t)rank->index);

    rank_barrier(rank);
    if (rank->index == 1)
        context_end(&context, ending);
    rank_barrier(rank);
    if (rank->index == 0) {
        clock_sleep(1); /* the bound on the news of it */
        ncclResult_t result = window_put(&context, &area, 0, area.size, 1, &area, 0);
        if (ending == ABORTS)
            failure_expect(&context, result, "rank 1");
        else
            CHECK_NCCL(result);
    }
    context_close(&context);
    rank_barrier(rank);
    area_check(&area);
    area_free(&area);
}

TEST_PLACED(faults, a_put_to_a_rank_that_left_has_no_effect, pair_run, late_put, LEAVES)
TEST_PLACED(faults, a_put_to_a_rank_that_aborted_fails, pair_run, late_put, ABORTS)

/* Rank 1 aborts under a hail of puts, and at once uses its window for something else. */
static void hailed(struct rank *rank)
{
    enum { ROUNDS = 8, POISON = 7 };
    static unsigned char seen[256 * KIB];

    for (unsigned round = 1; round <= ROUNDS; round++) {
        struct context context = context_open(rank);
        struct area area = window_area(&context, MEMORY_LIBRARY, sizeof(seen), (uint64_t)rank->index);
        bool wait_timed_out = false;

        if (rank->index == 0) {
            ncclResult_t result = ncclSuccess;
            for (bool first = true; !result; first = false) {
                result = window_put(&context, &area, 0, area.size, 1, &area, 0);
                for (bool idle = false; !result && !idle; ncclCommGetAsyncError(context.comm, &result))
                    CHECK_DEVICE(device_stream_query(context.stream, &idle));
                if (first)
                    job_post(rank->job, WAITING);
            }
            failure_expect(&context, result, "rank 1");
        } else {
            job_await(rank->job, WAITING, round);
            double start = clock_now();
            context_end(&context, ABORTS);
            wait_timed_out = device_backend() == DEVICE_HOST && clock_now() - start > 0.24;
            CHECK_DEVICE(device_memset(area.base, POISON, area.size));
        }
        rank_barrier(rank);
        CHECK_DEVICE(device_download(seen, area.base, area.size));
        for (size_t at = 0; rank->index == 1 && !wait_timed_out && at < area.size; at++)
            CHECKF(seen[at] == POISON, "byte %zu was written after the abort", at);
        context_close(&context);
        area_free(&area);
    }
}

Test(faults, no_put_of_a_neighbour_lands_after_an_abort)
{
    pair_run(1, hailed, ABORTS);
}

static void *abort_soon(void *comm)
{
    clock_sleep(0.2);
    CHECK_NCCL(ncclCommAbort(comm));
    return NULL;
}

static void own_abort(struct rank *rank)
{
    struct context context = context_open(rank);
    pthread_t thread;

    if (rank->index == 0) {
        CHECK(pthread_create(&thread, NULL, abort_soon, context.comm) == 0);
        ncclResult_t result = signals_await(&context, 1, 1);
        CHECK(result != ncclSuccess || device_backend() != DEVICE_HOST);
        CHECK_DEVICE(device_stream_synchronize(context.stream));
        CHECK(pthread_join(thread, NULL) == 0);
        context.comm = NULL;
    }
    rank_barrier(rank);
    context_close(&context);
}

TEST_PLACED(faults, an_abort_ends_a_wait, pair_run, own_abort, ABORTS)

/* Rank 0 gets from rank 1 until that fails. */
static void bereft(struct rank *rank)
{
    struct gin_rank self = gin_rank_open(rank, 1);
    struct area area = gin_rank_area(&self, MEMORY_MALLOC, 4 * KIB, 0);
    ncclResult_t result;
    bool failed = false;
    void *request;

    if (rank->index == 1) {
        job_await(rank->job, WAITING, 10);
        job_kill(rank->job, 1);
    }
    do {
        result = GIN->iget(self.gin, 0, 0, area.handle, area.size, 0, area.handle, 1, &request);
        if (result == ncclSuccess)
            result = gin_rank_outcome(&self, request);
        job_post(rank->job, WAITING);
    } while (result == ncclSuccess);
    CHECK_REFUSED(result, ncclRemoteError, "rank 1");
    CHECK_NCCL(GIN->queryLastError(self.gin, &failed));
    CHECK(failed);
    gin_rank_close(&self);
    area_free(&area);
}

TEST_PLACED(faults, a_request_fails_when_its_peer_dies, pair_run, bereft, DIES)
