/* Ranks that disagree, die, stop or abort. Killing a client harms NVIDIA's MPS, so run this suite without. */
#include "tests/conformance/conformance.h"

#include "tests/support/clock.h"
#include "tests/support/process.h"
#include "tests/support/sandbox.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

TestSuite(faults, .timeout = TEST_SECONDS);

enum { EVENT_CALLING, EVENT_LEFT, EVENT_STOPPED };

static void error_names(const char *word, int number)
{
    char text[64];
    snprintf(text, sizeof(text), "%s %d", word, number);
    CHECK_CONTAINS(ncclGetLastError(NULL), text);
}

/* The failed kernel ends, now that the error has been read, and the communicator stays failed. */
static void failure_verify(struct context *context, struct trial *trial, ncclResult_t expected)
{
    ncclResult_t state = ncclSuccess;
    CHECK_DEVICE(device_stream_synchronize(context->stream));
    CHECK_NCCL(ncclCommGetAsyncError(context->comm, &state));
    CHECK_EQ(state, expected);
    CHECK_REFUSED(ncclAllGather(NULL, NULL, 0, ncclInt8, context->comm, context->stream), expected, "rank ");
    trial_close(trial);
}

struct mismatch {
    const char *field;
    struct test_case most, last; /* what all ranks but the last call, and what that one does */
};

#define FLOATS(collective, elements, ...) {collective, ncclFloat32, .count = elements, __VA_ARGS__}

static const struct mismatch mismatches[] = {
    {"collective", FLOATS(ALL_REDUCE, 8), FLOATS(ALL_GATHER, 8)},
    {"collective", FLOATS(BROADCAST, MIB), FLOATS(REDUCE, MIB)},
    {"count", FLOATS(ALL_REDUCE, 4), FLOATS(ALL_REDUCE, 5)},
    {"count", FLOATS(ALL_REDUCE, 4), FLOATS(ALL_REDUCE, MIB)},
    {"count", FLOATS(REDUCE_SCATTER, MIB), FLOATS(REDUCE_SCATTER, 1)},
    {"count", FLOATS(BROADCAST, MIB), FLOATS(BROADCAST, MIB + 1)},
    {"type", FLOATS(REDUCE_SCATTER, 5000), {REDUCE_SCATTER, ncclInt32, .count = 5000}},
    {"count", FLOATS(ALL_GATHER, 5000), {ALL_GATHER, ncclFloat16, .count = 5000}},
    {"operator", FLOATS(ALL_REDUCE, 100), FLOATS(ALL_REDUCE, 100, .op = ncclMax)},
    {"root", FLOATS(BROADCAST, 2), FLOATS(BROADCAST, 2, .root = 2)},
    {"root", FLOATS(REDUCE, MIB, .root = 2), FLOATS(REDUCE, MIB, .root = 1)},
    {"size", FLOATS(TRANSFER, 4, .peer = 2), FLOATS(TRANSFER, 5, .peer = 2)},
    {"size", FLOATS(TRANSFER, MIB, .peer = 2), FLOATS(TRANSFER, 4, .peer = 2)},
    {"size", FLOATS(TRANSFER, 4, .root = 2), FLOATS(TRANSFER, MIB, .root = 2)},
};

static void mismatch_check(struct rank *rank, const struct mismatch *mismatch)
{
    struct context context = context_open(rank);
    struct trial *trial = trial_open(&context, rank->index == 2 ? &mismatch->last : &mismatch->most);
    ncclResult_t result = trial_call(trial, context.stream);
    bool is_transfer = mismatch->most.collective == TRANSFER;
    const struct test_case *own = rank->index == 2 ? &mismatch->last : &mismatch->most;
    /* A sender or a root may finish before its peers have begun, and across nodes so may a rank that hears
     * only the root. Their next collective then fails. */
    bool may_finish = rank->index == own->root || (!is_transfer && job_spans_nodes(rank->job));
    if ((is_transfer || own->collective == BROADCAST) && may_finish && !result) {
        result = context_settle(&context, context.stream);
        if (!result && !is_transfer)
            result = element_sum(&context, ncclInt32);
    }
    if (is_transfer && (rank->index == 1 || (rank->index == mismatch->most.root && !result))) {
        CHECK_NCCL(result);
        trial_close(trial);
    } else {
        CHECK_REFUSED(outcome_await(&context, result), ncclInvalidUsage, mismatch->field);
        error_names("rank", 2);
        if (is_transfer)
            CHECK_CONTAINS(ncclGetLastError(NULL), "FERRY_ALLOW_SIZE_MISMATCH=1");
        CHECK(strstr(ncclGetLastError(NULL), "rank 0") || strstr(ncclGetLastError(NULL), "rank 1"));
        failure_verify(&context, trial, ncclInvalidUsage);
    }
    rank_barrier(rank);
    context_abort(&context);
}

static void mismatches_check(struct rank *rank)
{
    for (size_t i = 0; i < LENGTH(mismatches); i++)
        mismatch_check(rank, &mismatches[i]);
    struct context context = context_open(rank);
    context_exercise(&context);
    context_close(&context);
}

Test(faults, mismatched_calls_name_two_ranks_and_the_field)
{
    processes_run(3, mismatches_check);
}

static void loss_verify(struct context *context, const struct test_case *test, int lost)
{
    char host[256] = "";
    struct trial *trial = trial_open(context, test);
    job_post(context->rank->job, EVENT_CALLING);
    ncclResult_t result = trial_call(trial, context->stream);
    CHECK_REFUSED(outcome_await(context, result), ncclRemoteError, NULL);
    error_names("rank", lost);
    error_names("pid", job_pid(context->rank->job, lost));
    CHECK(!gethostname(host, sizeof(host) - 1));
    if (getenv("NCCL_HOSTID"))
        snprintf(host, sizeof(host), "node%d", job_node(context->rank->job, lost));
    CHECK_CONTAINS(ncclGetLastError(NULL), host);
    failure_verify(context, trial, ncclRemoteError);
}

/* Gives the other two ranks time to start waiting for this one, for the `round`th time. */
static void waiters_await(struct rank *rank, unsigned round)
{
    job_await(rank->job, EVENT_CALLING, 2 * round);
    clock_sleep(0.1);
}

static void aborting_peer_check(struct rank *rank, unsigned round, const struct test_case *test)
{
    struct context context = context_open(rank);
    if (rank->index == 1) {
        waiters_await(rank, round);
        CHECK_NCCL(ncclCommAbort(context.comm));
        context.comm = NULL;
    } else {
        loss_verify(&context, test, 1);
    }
    rank_barrier(rank);
    context_abort(&context);
}

static void *abort_later(void *comm)
{
    clock_sleep(0.2);
    CHECK_NCCL(ncclCommAbort(comm));
    return NULL;
}

/* A watchdog thread ends a wait that no peer will. */
static void watchdog_check(struct rank *rank)
{
    struct context context = context_open(rank);
    if (rank->index == 0) {
        struct trial *trial = trial_open(&context, &(struct test_case)FLOATS(ALL_REDUCE, MIB));
        pthread_t watchdog;
        if (on_gpu())
            trial_enqueue(trial);
        CHECK(!pthread_create(&watchdog, NULL, abort_later, context.comm));
        CHECK(on_gpu() || trial_call(trial, context.stream) != ncclSuccess);
        CHECK_DEVICE(device_stream_synchronize(context.stream));
        CHECK(!pthread_join(watchdog, NULL));
        context.comm = NULL;
        trial_close(trial);
    }
    rank_barrier(rank);
    context_abort(&context);
}

/* Rank 2 has done its part and left, which is nothing to two ranks that do not need it. */
static void leaver_check(struct rank *rank)
{
    struct context context = context_open(rank);
    context_exercise(&context);
    if (rank->index == 2) {
        context_close(&context);
        job_post(rank->job, EVENT_LEFT);
        return;
    }
    job_await(rank->job, EVENT_LEFT, 1);
    clock_sleep(0.1);
    case_check(&context, &(struct test_case)FLOATS(TRANSFER, MIB, .peer = 1));
    context_close(&context);
}

static void *continue_later(void *job)
{
    clock_sleep(1.2);
    job_continue(job, 2);
    return NULL;
}

static void sleeper_check(struct context *context)
{
    pthread_t waker;
    bool stopper = context->index == 0;
    rank_barrier(context->rank);
    if (stopper) {
        job_stop(context->rank->job, 2);
        CHECK(!pthread_create(&waker, NULL, continue_later, context->rank->job));
        job_post(context->rank->job, EVENT_STOPPED);
    }
    job_await(context->rank->job, EVENT_STOPPED, 1);
    context_exercise(context);
    CHECK(!stopper || !pthread_join(waker, NULL));
}

static void shrink_check(struct context *failed, int lost)
{
    ncclComm_t comm = NULL;
    CHECK_NCCL(ncclCommShrink(failed->comm, &lost, 1, &comm, NULL, NCCL_SHRINK_ABORT));
    struct context survivors = context_adopt(failed->rank, comm);
    CHECK_EQ(survivors.count, failed->count - 1);
    context_exercise(&survivors);
    context_close(&survivors);
}

/* The second communicator finds the rank dead already. */
static void death_check(struct context *first, struct context *second, unsigned round)
{
    struct rank *rank = first->rank;
    struct context survivors = context_split(first, rank->index / 2, 0);
    if (rank->index == 2) {
        waiters_await(rank, round);
        job_kill(rank->job, 2);
    }
    loss_verify(first, &(struct test_case)FLOATS(ALL_REDUCE, MIB), 2);
    loss_verify(second, &(struct test_case)FLOATS(TRANSFER, 4, .root = 2, .peer = rank->index), 2);
    context_exercise(&survivors);
    context_close(&survivors);
    shrink_check(first, 2);
}

static void losses_check(struct rank *rank)
{
    aborting_peer_check(rank, 1, &(struct test_case)FLOATS(ALL_REDUCE, 4));
    aborting_peer_check(rank, 2, &(struct test_case)FLOATS(EXCHANGE, MIB));
    watchdog_check(rank);
    leaver_check(rank);
    struct context first = context_open(rank), second = context_open(rank);
    sleeper_check(&first);
    death_check(&first, &second, 3);
    context_abort(&first);
    CHECK_NCCL(ncclCommDestroy(second.comm));
    second.comm = NULL;
    context_close(&second);
}

Test(faults, a_rank_that_aborts_or_dies_is_named_and_a_slow_one_is_not)
{
    processes_run(3, losses_check);
}

/* Rank 1 waits for rank 0, which makes no call until rank 1 has heard that rank 2 is gone. */
static void straggler_check(struct rank *rank, unsigned round, bool dies)
{
    struct context context = context_open(rank);
    const struct test_case test = FLOATS(ALL_REDUCE, MIB);

    case_check(&context, &(struct test_case)FLOATS(SHIFT, 4, .root = 1));
    rank_barrier(rank);
    if (rank->index == 1) {
        loss_verify(&context, &test, 2);
        job_post(rank->job, EVENT_LEFT);
    } else if (rank->index == 2 && dies) {
        struct trial *trial = trial_open(&context, &test);
        job_post(rank->job, EVENT_CALLING);
        trial_enqueue(trial);
        pause();
    } else if (rank->index == 2) {
        job_post(rank->job, EVENT_CALLING);
    } else {
        waiters_await(rank, round);
        if (dies)
            job_kill(rank->job, 2);
        job_await(rank->job, EVENT_LEFT, round);
    }
    context_abort(&context);
}

static void stragglers_check(struct rank *rank)
{
    straggler_check(rank, 1, false);
    straggler_check(rank, 2, true);
}

Test(faults, a_slow_rank_does_not_hold_up_the_news_of_a_lost_one)
{
    processes_run(3, stragglers_check);
}

/* Rank 1 keeps its communicator, so only its own word can end the wait of the other survivor. */
static void idle_survivor_check(struct rank *rank, int lost)
{
    struct context context = context_open(rank);
    char *buffer;

    CHECK_NCCL(ncclMemAlloc((void **)&buffer, 2 * MIB));
    rank_barrier(rank);
    if (rank->index == lost)
        context_abort(&context);
    rank_barrier(rank);
    if (rank->index == 1) {
        CHECK_NCCL(ncclGroupStart());
        CHECK_NCCL(ncclSend(buffer, MIB, ncclInt8, lost, context.comm, context.stream));
        CHECK_NCCL(ncclRecv(buffer + MIB, MIB, ncclInt8, 2 - lost, context.comm, context.stream));
        CHECK_REFUSED(outcome_await(&context, ncclGroupEnd()), ncclRemoteError, "aborted");
        CHECK_DEVICE(device_stream_synchronize(context.stream));
    }
    rank_barrier(rank);
    if (rank->index == 2 - lost) {
        ncclResult_t result = ncclSend(buffer, MIB, ncclInt8, 1, context.comm, context.stream);
        if (!result)
            result = context_settle(&context, context.stream);
        if (result)
            CHECK_REFUSED(result, ncclRemoteError, "aborted");
    }
    rank_barrier(rank);
    if (rank->index != lost)
        context_abort(&context);
    CHECK_NCCL(ncclMemFree(buffer));
}

static void idle_survivors_check(struct rank *rank)
{
    idle_survivor_check(rank, 0);
    idle_survivor_check(rank, 2);
}

Test(faults, a_group_that_fails_at_once_ends_the_waits_for_all_its_transfers)
{
    processes_run(3, idle_survivors_check);
}

static bool stream_is_idle(void *stream)
{
    bool idle = false;
    CHECK_DEVICE(device_stream_query(stream, &idle));
    return idle;
}

/* The kernel of rank 0 fails while its application is not looking, and must stay until that does. */
static void unread_error_check(struct rank *rank, unsigned round, bool finalizes)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm = NULL, alone = NULL;
    ncclResult_t state = ncclInProgress;

    config.blocking = !finalizes;
    context_choose_device(rank->index);
    ncclCommInitRankConfig(&comm, 2, context_share_id(rank), rank->index, &config);
    CHECK_EVENTUALLY(!ncclCommGetAsyncError(comm, &state) && state == ncclSuccess, JOB_SECONDS);
    struct context context = context_adopt(rank, comm);
    if (rank->index == 1) {
        job_await(rank->job, EVENT_CALLING, round);
        context_abort(&context);
        job_post(rank->job, EVENT_LEFT);
        return;
    }

    CHECK_NCCL(element_sum(&context, ncclInt8));
    CHECK(!finalizes || ncclCommFinalize(comm) == ncclInProgress);
    job_post(rank->job, EVENT_CALLING);
    job_await(rank->job, EVENT_LEFT, round);
    clock_sleep(0.2);
    CHECKF(!stream_is_idle(context.stream), "a failed operation looked complete");
    if (finalizes)
        CHECK_EVENTUALLY(!ncclCommGetAsyncError(comm, &state) && state == ncclRemoteError, JOB_SECONDS);
    else
        CHECK_NCCL(ncclCommShrink(comm, &(int){1}, 1, &alone, NULL, NCCL_SHRINK_ABORT));
    CHECK_DEVICE(device_stream_synchronize(context.stream));
    CHECK_NCCL(ncclCommDestroy(alone));
    context_abort(&context);
}

static void unread_errors_check(struct rank *rank)
{
    unread_error_check(rank, 1, true);
    unread_error_check(rank, 2, false);
}

Test(faults, a_failed_kernel_outlasts_a_finalize_in_the_background_but_not_a_shrink)
{
    SKIP_ON_HOST("on host a call returns its error");
    processes_run(2, unread_errors_check);
}

static atomic_bool aborted;

static void abort_note(int signal)
{
    (void)signal;
    aborted = true;
    for (;;)
        pause();
}

/* HIP 6.3 answers any fault of a kernel with abort(), on a thread of its own. */
static void unread_check(struct rank *rank)
{
    struct context context = context_open(rank);
    struct trial *trial = trial_open(&context, &(struct test_case)FLOATS(ALL_GATHER, 4));
    if (rank->index == 1) {
        job_await(rank->job, EVENT_CALLING, 1);
        trial_close(trial);
        context_abort(&context);
        return;
    }
    int file = open(sandbox_path("stderr").text, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    CHECK(file >= 0 && dup2(file, STDERR_FILENO) >= 0);
    if (device_backend() == DEVICE_HIP)
        sigaction(SIGABRT, &(struct sigaction){.sa_handler = abort_note}, NULL);
    trial_enqueue(trial);
    job_post(rank->job, EVENT_CALLING);
    for (bool idle = false; !aborted && device_stream_query(context.stream, &idle); clock_sleep(0.01))
        CHECKF(!idle, "a failed operation looked complete");
    for (double deadline = clock_now() + 5;; clock_sleep(0.01)) {
        char *text = file_read(sandbox_path("stderr").text);
        bool named = text && strstr(text, "rank 1");
        CHECKF(named || clock_now() < deadline, "the cause was not printed, only: %s", text);
        free(text);
        if (named)
            break;
    }
    if (aborted)
        job_kill(rank->job, rank->index);
}

Test(faults, an_error_that_is_never_read_faults_the_stream)
{
    SKIP_ON_HOST("on host a call returns its error");
    setenv("FERRY_ERROR_GRACE", "0.3", 1);
    processes_run(2, unread_check);
    setenv("NCCL_CTA_POLICY", "ZERO", 1);
    processes_run(2, unread_check);
}
