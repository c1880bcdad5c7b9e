/* What a failure across nodes leaves of a rank's buffers and communicators, and aborts that get no help. */
#include "tests/conformance/conformance.h"

#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"
#include "tests/support/process.h"

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

TestSuite(post_failure, .timeout = TEST_SECONDS);

enum { DATA = 1, POISON = 7 };
enum { EVENT_CALLING, EVENT_STOPPED, EVENT_POISONED };

/* More than a connection's buffers hold. */
#define BYTES (32 * MIB)

/* For a rank to get as far as it can by itself. If it is slower, the test only checks less. */
#define SETTLE_SECONDS 0.3

/* The promise is 1 s. The rest is for a busy machine. */
#define ABORT_SECONDS 5

/* Ranks 0 and 2 share a node. */
static void trio_run(void (*body)(struct rank *rank), const void *argument)
{
    job_finish(job_start(&(struct job_options){.ranks = 3,
                                               .node_of = (const int[]){0, 1, 0},
                                               .body = body,
                                               .argument = argument,
                                               .seconds = JOB_SECONDS}));
}

static ncclResult_t transfer(const struct context *context, char *buffer, int sender)
{
    int peer = 1 - context->index;
    return context->index == sender ? ncclSend(buffer, BYTES, ncclInt8, peer, context->comm, NULL)
                                    : ncclRecv(buffer, BYTES, ncclInt8, peer, context->comm, NULL);
}

static void comm_abort(struct context *context)
{
    CHECK_NCCL(ncclCommAbort(context->comm));
    context->comm = NULL;
}

/* A transfer between ranks 0 and 1, which rank 0 gives up half done. Rank 2 sets it up. */
struct failed_transfer {
    int sender;
    bool is_warm; /* the other node has reached rank 0's buffer before */
    bool revokes; /* rank 0 does, and otherwise it finds that rank 2 has aborted */
};

static void *revoke_on_event(void *argument)
{
    const struct context *context = argument;
    job_await(context->rank->job, EVENT_STOPPED, 2);
    CHECK_NCCL(ncclCommRevoke(context->comm, NCCL_REVOKE_DEFAULT));
    return NULL;
}

static void quitter_play(struct context *context, const struct failed_transfer *scenario, char *buffer)
{
    pthread_t revoker;
    char byte;

    CHECK(!scenario->revokes || !pthread_create(&revoker, NULL, revoke_on_event, context));
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(transfer(context, buffer, scenario->sender));
    CHECK_NCCL(ncclRecv(&byte, 1, ncclInt8, 2, context->comm, NULL));
    CHECK_REFUSED(ncclGroupEnd(), ncclRemoteError, scenario->revokes ? "rank 0" : "rank 2");
    memset(buffer, POISON, BYTES);
    job_post(context->rank->job, EVENT_POISONED);
    CHECK(!scenario->revokes || !pthread_join(revoker, NULL));
}

/* The sender is stopped before it has the grant. If that is rank 0, it goes on once the other node is. */
static void director_play(struct context *context, const struct failed_transfer *scenario, pid_t daemon)
{
    struct job *job = context->rank->job;

    job_await(job, EVENT_CALLING, 1);
    clock_sleep(SETTLE_SECONDS);
    job_stop(job, scenario->sender);
    job_post(job, EVENT_STOPPED);
    clock_sleep(SETTLE_SECONDS);
    if (scenario->sender == 0) {
        daemon_stop(daemon);
        job_continue(job, 0);
        clock_sleep(SETTLE_SECONDS);
    }
    if (scenario->revokes)
        job_post(job, EVENT_STOPPED);
    else
        comm_abort(context);
    job_await(job, EVENT_POISONED, 1);
    CHECK(!kill(scenario->sender == 0 ? daemon : job_pid(job, 1), SIGCONT));
}

static void transfer_fail(struct rank *rank)
{
    const struct failed_transfer *scenario = rank->argument;
    struct context context = context_open(rank);
    char *buffer = registered_buffer(&context, BYTES);
    pid_t daemon = ferryctl_daemon_pid();

    rank_broadcast(rank, 1, &daemon, sizeof(daemon));
    if (scenario->is_warm && rank->index < 2)
        CHECK_NCCL(transfer(&context, buffer, scenario->sender));
    if (rank->index == scenario->sender) {
        memset(buffer, DATA, BYTES);
        job_post(rank->job, EVENT_CALLING);
    } else if (rank->index < 2) {
        job_await(rank->job, EVENT_STOPPED, 1);
    }

    if (rank->index == 0)
        quitter_play(&context, scenario, buffer);
    else if (rank->index == 2)
        director_play(&context, scenario, daemon);
    else if (transfer(&context, buffer, scenario->sender) == ncclSuccess)
        buffer_expect(buffer, BYTES, DATA);
    else
        CHECK_CONTAINS(ncclGetLastError(NULL), scenario->revokes ? "rank 0" : "rank 2");
    rank_barrier(rank);
    if (rank->index == 0)
        buffer_expect(buffer, BYTES, POISON);
    comm_abort(&context);
    CHECK_NCCL(ncclMemFree(buffer));
    context_close(&context);
}

Test(post_failure, a_receive_that_failed_is_not_written_any_more)
{
    SKIP_STOPS_ON_GPU();
    trio_run(transfer_fail, &(struct failed_transfer){.sender = 1});
}

Test(post_failure, nor_is_one_that_was_revoked)
{
    SKIP_STOPS_ON_GPU();
    trio_run(transfer_fail, &(struct failed_transfer){.sender = 1, .is_warm = true, .revokes = true});
}

/* Rank 0 grants its output and gives up. Only then does rank 1 come, and find the grant. */
static void gathering_fail(struct rank *rank)
{
    struct context context = context_open(rank);
    char *buffer = rank->index ? context_take(&context, BYTES) : registered_buffer(&context, BYTES);
    char *own = buffer + (size_t)rank->index * BYTES / 2;
    pthread_t revoker;

    CHECK_NCCL(ncclAllGather(own, buffer, BYTES / 2, ncclInt8, context.comm, NULL));
    memset(buffer, DATA, BYTES);
    if (rank->index == 0) {
        CHECK(!pthread_create(&revoker, NULL, revoke_on_event, &context));
        job_post(rank->job, EVENT_STOPPED);
    } else {
        job_await(rank->job, EVENT_STOPPED, 1);
        clock_sleep(SETTLE_SECONDS);
        job_post(rank->job, EVENT_STOPPED);
        job_await(rank->job, EVENT_POISONED, 1);
    }
    CHECK(ncclAllGather(own, buffer, BYTES / 2, ncclInt8, context.comm, NULL) != ncclSuccess);
    memset(buffer, POISON + rank->index, BYTES);
    job_post(rank->job, EVENT_POISONED);
    CHECK(rank->index || !pthread_join(revoker, NULL));
    rank_barrier(rank);
    clock_sleep(SETTLE_SECONDS);
    buffer_expect(buffer, BYTES, POISON + rank->index);
    comm_abort(&context);
    if (rank->index)
        context_give(&context, buffer);
    else
        CHECK_NCCL(ncclMemFree(buffer));
    context_close(&context);
}

Test(post_failure, nor_is_the_output_of_a_collective)
{
    SKIP_STOPS_ON_GPU();
    nodes_run(2, 2, gathering_fail);
}

Test(post_failure, a_send_that_failed_does_not_deliver_what_its_buffer_holds_later)
{
    SKIP_STOPS_ON_GPU();
    trio_run(transfer_fail, &(struct failed_transfer){.sender = 0, .is_warm = true});
}

/* Only once all ranks have their errors, since an abort would end a wait too. */
static void survivors_abort(struct context *context, char *buffer)
{
    rank_barrier(context->rank);
    if (context->comm)
        comm_abort(context);
    context_close(context);
    CHECK_NCCL(ncclMemFree(buffer));
}

static void mismatch_check(struct rank *rank)
{
    struct context context = context_open(rank);
    char *buffer = registered_buffer(&context, BYTES), *out = buffer + BYTES / 2;
    size_t count = MIB + (rank->index == 2);
    bool is_late = rank->argument && rank->index == *(const int *)rank->argument;

    CHECK_NCCL(ncclAlltoAll(buffer, out, MIB, ncclInt8, context.comm, context.stream));
    context_wait(&context);
    rank_barrier(rank);
    if (is_late)
        job_await(rank->job, EVENT_POISONED, 2);
    ncclResult_t result = ncclAlltoAll(buffer, out, count, ncclInt8, context.comm, context.stream);
    CHECK_REFUSED(outcome_await(&context, result), ncclInvalidUsage, "1048577");
    job_post(rank->job, EVENT_POISONED);
    survivors_abort(&context, buffer);
}

Test(post_failure, a_mismatch_keeps_its_details_when_buffers_are_taken_back)
{
    trio_run(mismatch_check, NULL);
}

Test(post_failure, and_they_reach_a_rank_that_calls_only_afterwards)
{
    trio_run(mismatch_check, &(int){1});
}

/* Rank 0 has finished with the buffer that it lent, so its abort leaves the link between the nodes alone. */
static void third_node_check(struct rank *rank)
{
    struct context context = context_open(rank);
    char *buffer = registered_buffer(&context, BYTES);

    if (rank->index == 0)
        CHECK_NCCL(ncclRecv(buffer, MIB, ncclInt8, 2, context.comm, context.stream));
    if (rank->index == 2)
        CHECK_NCCL(ncclSend(buffer, MIB, ncclInt8, 0, context.comm, context.stream));
    context_wait(&context);
    rank_barrier(rank);
    if (rank->index == 0)
        comm_abort(&context);
    rank_barrier(rank);
    clock_sleep(SETTLE_SECONDS);
    if (rank->index == 1 || rank->index == 3)
        CHECK_NCCL(ncclRecv(buffer, MIB, ncclInt8, 2, context.comm, context.stream));
    for (int peer = 1; rank->index == 2 && peer <= 3; peer += 2)
        CHECK_NCCL(ncclSend(buffer, MIB, ncclInt8, peer, context.comm, context.stream));
    if (context.comm)
        context_wait(&context);
    survivors_abort(&context, buffer);
}

Test(post_failure, an_abort_after_a_registered_transfer_fails_no_other_rank)
{
    job_finish(job_start(&(struct job_options){
        .ranks = 4, .node_of = (const int[]){0, 0, 1, 2}, .body = third_node_check, .seconds = JOB_SECONDS}));
}

/* Rank 0 has granted its buffer and aborted. A put to it would break the link that ranks 1 and 3 need. */
static void stale_grant_check(struct rank *rank)
{
    struct context context = context_open(rank);
    char *buffer = registered_buffer(&context, BYTES);
    pthread_t revoker;

    if (rank->index == 0) {
        CHECK(!pthread_create(&revoker, NULL, revoke_on_event, &context));
        job_post(rank->job, EVENT_STOPPED);
        CHECK_REFUSED(ncclRecv(buffer, BYTES, ncclInt8, 2, context.comm, NULL), ncclRemoteError, "rank 0");
        CHECK(!pthread_join(revoker, NULL));
        comm_abort(&context);
    } else if (rank->index == 1) {
        job_await(rank->job, EVENT_STOPPED, 1);
        clock_sleep(SETTLE_SECONDS);
        job_post(rank->job, EVENT_STOPPED);
    }
    rank_barrier(rank);
    if (rank->index == 2) {
        clock_sleep(3 * SETTLE_SECONDS);
        CHECK_REFUSED(ncclSend(buffer, BYTES, ncclInt8, 0, context.comm, NULL), ncclRemoteError, "rank 0");
    }
    rank_barrier(rank);
    if (rank->index == 1)
        CHECK_NCCL(ncclRecv(buffer, BYTES, ncclInt8, 3, context.comm, NULL));
    if (rank->index == 3)
        CHECK_NCCL(ncclSend(buffer, BYTES, ncclInt8, 1, context.comm, NULL));
    survivors_abort(&context, buffer);
}

Test(post_failure, a_late_send_does_not_use_the_grant_of_a_rank_that_has_left)
{
    SKIP_ON_GPU("on a GPU a call returns before its operation fails");
    job_finish(job_start(&(struct job_options){.ranks = 4,
                                               .node_of = (const int[]){0, 0, 1, 1},
                                               .body = stale_grant_check,
                                               .seconds = JOB_SECONDS}));
}

/* A put to the aborted rank 0 stops rank 1's queue before the send that rank 2 is waiting for. */
static void stopped_queue_check(struct rank *rank)
{
    struct context context = context_open(rank);
    char *buffer = registered_buffer(&context, BYTES);
    ncclWindow_t window;

    CHECK_NCCL(ncclCommWindowRegister(context.comm, buffer, MIB, &window, 0));
    rank_barrier(rank);
    if (rank->index == 0)
        comm_abort(&context);
    rank_barrier(rank);
    ncclResult_t result = ncclSuccess;
    for (; rank->index == 1 && !result; clock_sleep(0.01))
        result = ncclPutSignal(buffer, MIB, ncclInt8, 0, window, 0, 0, 0, 0, context.comm, context.stream);
    if (rank->index == 2)
        result = ncclRecv(buffer, MIB, ncclInt8, 1, context.comm, context.stream);
    if (rank->index != 0)
        CHECK_REFUSED(outcome_await(&context, result), ncclRemoteError, "rank 0 ");
    survivors_abort(&context, buffer);
}

Test(post_failure, a_queue_that_an_abort_has_stopped_ends_the_waits_of_a_third_node)
{
    nodes_run(3, 3, stopped_queue_check);
}

/* Not every node hears the last one directly. The news has 0.1 s to leave, so a busy machine loses some. */
static void hasty_abort_check(struct rank *rank)
{
    enum { ROUNDS = 9 };
    int told = 0;

    for (int round = 0; round < ROUNDS; round++) {
        struct context context = context_open(rank);
        ncclDataType_t type = rank->index == 3 ? ncclInt32 : ncclFloat32;
        rank_barrier(rank);
        ncclResult_t result = element_sum(&context, type);
        result = outcome_await(&context, result);
        context_abort(&context);
        CHECK(result == ncclInvalidUsage || result == ncclRemoteError);
        told += result == ncclInvalidUsage;
    }
    CHECKF(told > ROUNDS / 2, "only %d of %d mismatches were reported as such", told, ROUNDS);
}

Test(post_failure, a_mismatch_is_passed_on_by_ranks_that_abort_at_once)
{
    SKIP_ON_GPU("on a GPU that ranks share, they may take longer to hear than the abort waits");
    nodes_run(4, 4, hasty_abort_check);
}

static void lonely_abort_check(struct rank *rank)
{
    struct context context = context_open(rank);
    pid_t daemon = ferryctl_daemon_pid();

    context_exercise(&context);
    rank_barrier(rank);
    if (rank->index == 0) {
        job_stop(rank->job, 1);
        job_stop(rank->job, 2);
        daemon_stop(daemon);
        double start = clock_now();
        comm_abort(&context);
        CHECKF(clock_now() - start < ABORT_SECONDS, "the abort took %.1f s", clock_now() - start);
        CHECK(!kill(daemon, SIGCONT));
        job_continue(rank->job, 1);
        job_continue(rank->job, 2);
    }
    rank_barrier(rank);
    if (rank->index != 0) {
        ncclResult_t result = element_sum(&context, ncclInt8);
        CHECK_REFUSED(outcome_await(&context, result), ncclRemoteError, "rank 0");
    }
    rank_barrier(rank);
    context_abort(&context);
}

Test(post_failure, an_abort_returns_while_every_peer_and_the_daemon_are_stopped)
{
    trio_run(lonely_abort_check, NULL);
}

enum { READ_BYTES = 32 * KIB };

static struct {
    struct job *job;
    char *input;
} reader;

static void reader_pause(int signal)
{
    (void)signal;
    job_post(reader.job, EVENT_STOPPED);
    job_await(reader.job, EVENT_POISONED, 1);
    mprotect(reader.input, READ_BYTES, PROT_READ | PROT_WRITE);
}

static void *abort_under_reader(void *context)
{
    job_await(((struct context *)context)->rank->job, EVENT_STOPPED, 1);
    CHECK_NCCL(ncclCommAbort(((struct context *)context)->comm));
    return NULL;
}

/* A page fault stops rank 0 as it begins to reduce its node's inputs. Rank 2 then aborts, and reuses its own.
 */
static void reused_input_check(struct rank *rank)
{
    struct context context = context_open(rank);
    char *input = registered_buffer(&context, 32 * MIB), *output = context_take(&context, READ_BYTES);
    pthread_t watchdog;

    memset(input, DATA, READ_BYTES);
    clock_sleep(SETTLE_SECONDS);
    rank_barrier(rank);
    if (rank->index == 0) {
        reader.job = rank->job;
        reader.input = input;
        CHECK(!sigaction(SIGSEGV, &(struct sigaction){.sa_handler = reader_pause}, NULL));
        CHECK(!mprotect(input, READ_BYTES, PROT_NONE));
    }
    CHECK(rank->index != 2 || !pthread_create(&watchdog, NULL, abort_under_reader, &context));
    ncclResult_t result = ncclAllReduce(input, output, READ_BYTES, ncclInt8, ncclMax, context.comm, NULL);
    if (result == ncclSuccess)
        buffer_expect(output, READ_BYTES, DATA);
    if (rank->index == 2) {
        CHECK(!pthread_join(watchdog, NULL));
        context.comm = NULL;
        memset(input, POISON, READ_BYTES);
        job_post(rank->job, EVENT_POISONED);
    }
    rank_barrier(rank);
    context_abort(&context);
    CHECK_NCCL(ncclMemFree(input));
}

Test(post_failure, no_other_node_gets_what_was_read_from_a_rank_that_gave_up)
{
    SKIP_ON_GPU("only host memory can stop its reader");
    trio_run(reused_input_check, NULL);
}
