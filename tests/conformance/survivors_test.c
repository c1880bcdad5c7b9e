/* Ranks that keep a failed communicator, and the work that is queued behind a failed operation. Like the
 * other tests named faults, these must run without MPS. */
#include "tests/conformance/conformance.h"

#include "ipc/status_page.h"
#include "tests/support/clock.h"
#include "tests/support/wind_down.h"

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

enum { EVENT_CALLING, EVENT_LEFT };

enum cause { CAUSE_ABORT, CAUSE_ABORT_AND_REVOKE, CAUSE_MISMATCH, CAUSES };

/* Rank 3 fails rank 2. Rank 1 then waits to send to rank 2, and rank 0 to receive from rank 1. Ranks 4 and 5
 * need none of them, and one is late. */
static void pipeline_check(struct rank *rank, enum cause cause)
{
    const size_t bytes = 9 * MIB; /* too many for a send to run ahead */
    struct context context = context_open(rank);
    char *buffer = context_take(&context, bytes);
    ncclResult_t expected = cause == CAUSE_MISMATCH ? ncclInvalidUsage : ncclRemoteError,
                 result = ncclSuccess;
    int index = rank->index;

    rank_note(rank, "failing a pipeline with cause %d", cause);
    rank_barrier(rank);
    if (index == 3 && cause != CAUSE_MISMATCH) {
        CHECK_NCCL(ncclCommAbort(context.comm));
        context.comm = NULL;
    } else if (index == 2 && cause == CAUSE_ABORT_AND_REVOKE) {
        CHECK_NCCL(ncclCommRevoke(context.comm, NCCL_REVOKE_DEFAULT));
    } else if (index < 4) {
        result = index % 2 ? ncclSend(buffer, bytes - index, ncclInt8, 2, context.comm, context.stream)
                           : ncclRecv(buffer, bytes, ncclInt8, index + 1, context.comm, context.stream);
        CHECK_REFUSED(outcome_await(&context, result), expected,
                      cause == CAUSE_MISMATCH ? "rank " : "rank 3");
        job_post(rank->job, EVENT_LEFT);
    } else {
        job_await(rank->job, EVENT_LEFT, index == 4 ? 0 : (unsigned[]){3, 5, 9}[cause]);
        CHECK_NCCL(index == 4 ? ncclRecv(buffer, 4, ncclInt8, 5, context.comm, context.stream)
                              : ncclSend(buffer, 4, ncclInt8, 4, context.comm, context.stream));
        context_wait(&context);
    }
    rank_barrier(rank);
    context_give(&context, buffer);
    context_abort(&context);
}

static void pipelines_check(struct rank *rank)
{
    for (enum cause cause = 0; cause < CAUSES; cause++)
        pipeline_check(rank, cause);
}

/* Rank 3 fails rank 2. Rank 0 waits for that one, and in the same group for ranks 1 and 4, which are late. */
static void late_peers_check(struct rank *rank)
{
    struct context context = context_open(rank);
    char *buffer = context_take(&context, MIB);

    rank_barrier(rank);
    if (rank->index == 3) {
        CHECK_NCCL(ncclCommAbort(context.comm));
        context.comm = NULL;
    } else if (rank->index == 0 || rank->index == 2) {
        CHECK_NCCL(ncclGroupStart());
        CHECK_NCCL(ncclRecv(buffer, 4, ncclInt8, rank->index ? 3 : 2, context.comm, context.stream));
        for (int late = 1; late <= 4 && rank->index == 0; late += 3) {
            CHECK_NCCL(ncclRecv(buffer + 4 * late, 4, ncclInt8, late, context.comm, context.stream));
            CHECK_NCCL(ncclSend(buffer + 64, 4, ncclInt8, late, context.comm, context.stream));
        }
        CHECK_REFUSED(outcome_await(&context, ncclGroupEnd()), ncclRemoteError, "rank 3");
    }
    rank_barrier(rank);
    context_give(&context, buffer);
    context_abort(&context);
}

Test(faults, late_peers_of_a_group_do_not_hide_a_failed_survivor, .timeout = TEST_SECONDS)
{
    for (int nodes = 1; nodes <= 5; nodes += 4)
        nodes_run(nodes, 5, late_peers_check);
}

Test(faults, a_transfer_with_a_failed_survivor_ends, .timeout = TEST_SECONDS)
{
    static const int layouts[][6] = {{0, 0, 0, 0, 0, 0}, {0, 1, 2, 2, 0, 1}};

    for (size_t layout = 0; layout < LENGTH(layouts); layout++)
        job_finish(job_start(&(struct job_options){
            .ranks = 6, .body = pipelines_check, .seconds = JOB_SECONDS, .node_of = layouts[layout]}));
}

static void *error_await(void *comm)
{
    ncclResult_t state = ncclSuccess;
    CHECK_EVENTUALLY(!ncclCommGetAsyncError(comm, &state) && state == ncclRemoteError, JOB_SECONDS);
    return NULL;
}

/* The first round has PyTorch's defaults, and the second its settings for catching the error. */
static void watchdog_check(struct rank *rank)
{
    for (unsigned round = 1; round <= 2; round++) {
        struct context context = context_open(rank);
        pthread_t watchdog;
        bool idle = false;

        if (rank->index == 1) {
            job_await(rank->job, EVENT_CALLING, round);
            context_abort(&context);
            continue;
        }
        CHECK_NCCL(element_sum(&context, ncclInt8));
        job_post(rank->job, EVENT_CALLING);
        CHECK(!pthread_create(&watchdog, NULL, error_await, context.comm) && !pthread_join(watchdog, NULL));
        if (round == 1) {
            clock_sleep(0.3);
            CHECK_DEVICE(device_stream_query(context.stream, &idle));
            CHECKF(!idle, "a watchdog's read released the work behind a failed operation");
            error_await(context.comm);
        }
        CHECK_DEVICE(device_stream_synchronize(context.stream));
        context_abort(&context);
        setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0", 1);
        setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "0", 1);
    }
}

Test(faults, an_error_that_only_a_watchdog_has_read_holds_the_stream, .timeout = TEST_SECONDS)
{
    SKIP_ON_HOST("on host a call returns its error");
    processes_run(2, watchdog_check);
}

/* Rank 0's receive is queued behind another communicator's wait when it is aborted, and its sender is ready.
 */
static void queued_check(struct rank *rank)
{
    struct context blocker = context_open(rank), context = context_open(rank);
    uint32_t *word = context_take(&blocker, sizeof *word), value = (uint32_t)rank->index;

    context_upload(&blocker, word, &value, sizeof value);
    CHECK_NCCL(element_sum(&blocker, ncclInt8));
    context_wait(&blocker);
    if (rank->index == 0) {
        CHECK_NCCL(element_sum(&blocker, ncclInt8));
        CHECK_NCCL(ncclRecv(word, 1, ncclUint32, 1, context.comm, blocker.stream));
        job_await(rank->job, EVENT_CALLING, 1);
        CHECK_NCCL(ncclCommAbort(context.comm));
        context.comm = NULL;
        job_post(rank->job, EVENT_LEFT);
    } else {
        CHECK_NCCL(ncclSend(word, 1, ncclUint32, 0, context.comm, context.stream));
        context_wait(&context);
        job_post(rank->job, EVENT_CALLING);
        job_await(rank->job, EVENT_LEFT, 1);
        CHECK_REFUSED(outcome_await(&context, element_sum(&context, ncclInt8)), ncclRemoteError, "rank 0");
        CHECK_NCCL(element_sum(&blocker, ncclInt8));
    }
    context_download(&blocker, &value, word, sizeof value);
    CHECK_EQ(value, (uint32_t)rank->index);
    context_give(&blocker, word);
    context_abort(&context);
    context_close(&blocker);
}

Test(faults, a_kernel_that_starts_after_an_abort_writes_nothing, .timeout = TEST_SECONDS)
{
    SKIP_ON_HOST("on host no call is queued");
    processes_run(2, queued_check);
}

static void trap_pretend(volatile struct status_page *status)
{
    status->trapped = 1;
}

static struct job *aborting_job;

static void on_abort(int signal)
{
    (void)signal;
    job_post(aborting_job, EVENT_LEFT);
    job_kill(aborting_job, 0);
}

/* Rank 0's kernel waits for rank 1, and so looks as one does whose trap was lost. */
static void lost_trap_check(struct rank *rank)
{
    struct context context = context_open(rank);

    if (rank->index == 0) {
        aborting_job = rank->job;
        CHECK(!sigaction(SIGABRT, &(struct sigaction){.sa_handler = on_abort}, NULL));
        CHECK_NCCL(element_sum(&context, ncclInt8));
        status_pages_visit(trap_pretend);
        pause();
    }
    job_await(rank->job, EVENT_LEFT, 1);
    context_abort(&context);
}

Test(faults, a_kernel_whose_trap_is_lost_ends_the_process, .timeout = TEST_SECONDS)
{
    SKIP_ON_HOST("on host a call returns its error");
    processes_run(2, lost_trap_check);
}
