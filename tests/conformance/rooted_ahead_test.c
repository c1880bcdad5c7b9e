/* A rank that only gives data to a small rooted collective finishes before its peers begin. */
#include "tests/conformance/conformance.h"

#include "tests/support/clock.h"

#include "tests/support/gpu.h"

#include <sys/param.h>

TestSuite(rooted_ahead, .timeout = TEST_SECONDS);

enum { ROOT = 1, MOST_CALLS = 24 };

static bool only_gives(const struct context *context, enum collective collective)
{
    return (context->index == ROOT) == (collective == BROADCAST || collective == SCATTER);
}

/* The givers make all their calls, and reuse their buffers, before any taker makes its first. */
static void givers_first_check(struct context *context, enum collective collective, size_t bytes, int calls)
{
    const struct test_case test = {collective, ncclFloat32, .count = bytes / 4, .root = ROOT};
    struct trial *trials[MOST_CALLS];

    for (int call = 0; call < calls; call++)
        trials[call] = trial_open(context, &test);
    if (!only_gives(context, collective))
        rank_barrier(context->rank);
    for (int call = 0; call < calls; call++) {
        trial_enqueue(trials[call]);
        trial_verify(trials[call]);
        trial_reload(trials[call]);
        context_wait(context);
        trial_close(trials[call]);
    }
    if (only_gives(context, collective))
        rank_barrier(context->rank);
}

static void sizes_check(struct rank *rank)
{
    static const enum collective collectives[] = {BROADCAST, SCATTER, REDUCE, GATHER};
    struct context context = context_open(rank);
    int most = *(const int *)rank->argument;

    for (size_t index = 0; index < LENGTH(collectives); index++) {
        givers_first_check(&context, collectives[index], 12, MIN(most, gpu_is_emulated() ? 3 : MOST_CALLS));
        givers_first_check(&context, collectives[index], 140 * KIB, MIN(most, 2));
        if (!gpu_is_emulated())
            givers_first_check(&context, collectives[index], MIB, MIN(most, 3));
        case_check(&context, &(struct test_case){ALL_REDUCE, ncclFloat32, .count = 40 * KIB});
    }
    context_close(&context);
}

Test(rooted_ahead, up_to_1_mib_and_several_calls)
{
    job_finish(job_start(&(struct job_options){
        .ranks = 3, .body = sizes_check, .argument = &(int){MOST_CALLS}, .seconds = JOB_SECONDS}));
}

Test(rooted_ahead, and_one_call_across_nodes)
{
    for (int nodes = 2; nodes <= 3; nodes++)
        job_finish(job_start(&(struct job_options){.ranks = nodes == 2 ? 4 : 3,
                                                   .nodes = nodes,
                                                   .body = sizes_check,
                                                   .argument = &(int){1},
                                                   .seconds = JOB_SECONDS}));
}

static void givers_leave(struct rank *rank)
{
    for (int round = 0; round < 4; round++) {
        const struct test_case test = {round / 2 ? REDUCE : BROADCAST, ncclFloat32, .count = 20 * KIB,
                                       .root = ROOT};
        struct context context = context_open(rank);
        struct trial *trial = trial_open(&context, &test);
        bool gives = only_gives(&context, test.collective);

        if (!gives)
            rank_barrier(rank);
        trial_enqueue(trial);
        trial_finish(trial);
        CHECK_NCCL(gives && round % 2 ? ncclCommAbort(context.comm) : ncclCommDestroy(context.comm));
        context.comm = NULL;
        if (gives)
            rank_barrier(rank);
        context_close(&context);
    }
}

Test(rooted_ahead, whose_givers_may_destroy_or_abort_first)
{
    nodes_run(2, 4, givers_leave);
}

static void suspension_check(struct rank *rank)
{
    struct context context = context_open(rank);

    for (int round = 0; round < 2; round++) {
        const struct test_case test = {round ? REDUCE : BROADCAST, ncclFloat32, .count = 20 * KIB,
                                       .root = ROOT};
        struct trial *trial = trial_open(&context, &test);

        if (only_gives(&context, test.collective))
            trial_enqueue(trial);
        CHECK_NCCL(ncclCommSuspend(context.comm, NCCL_SUSPEND_MEM));
        CHECK_NCCL(ncclCommResume(context.comm));
        if (!only_gives(&context, test.collective))
            trial_enqueue(trial);
        trial_finish(trial);
    }
    context_close(&context);
}

Test(rooted_ahead, whose_data_survive_a_suspension)
{
    nodes_run(2, 2, suspension_check);
    nodes_run(2, 4, suspension_check);
}

enum sequel { NEXT_COLLECTIVE, FINALIZE, DESTROY, SEQUELS };

static ncclResult_t sequel_take(struct context *context, enum sequel sequel)
{
    if (sequel == NEXT_COLLECTIVE)
        return outcome_await(context, element_sum(context, ncclInt32));
    if (sequel == FINALIZE)
        return outcome_await(context, ncclCommFinalize(context->comm));
    ncclResult_t result = ncclCommDestroy(context->comm);
    context->comm = NULL;
    return result;
}

/* Between nodes, what a rank has sent the other arrives before these. */
static void signals_flush(struct context *context, char *memory)
{
    CHECK_NCCL(ncclSend(memory, 1, ncclInt8, !context->index, context->comm, context->stream));
    CHECK_NCCL(ncclRecv(memory + 8, 1, ncclInt8, !context->index, context->comm, context->stream));
    context_wait(context);
}

/* Each rank takes itself for the root, so neither reads the other's header during the call. */
static void two_roots_check(struct rank *rank)
{
    for (enum sequel sequel = 0; sequel < SEQUELS; sequel++) {
        struct context context = context_open(rank);
        void *memory = context_take(&context, 16);

        for (int turn = 0; turn < 2; turn++) {
            if (turn == rank->index) {
                CHECK_NCCL(ncclBroadcast(memory, memory, 4, ncclFloat32, turn, context.comm, context.stream));
                context_wait(&context);
            }
            rank_barrier(rank);
        }
        signals_flush(&context, memory);
        CHECK_REFUSED(sequel_take(&context, sequel), ncclInvalidUsage, "disagree on the root");
        rank_barrier(rank);
        context_abort(&context);
    }
}

Test(rooted_ahead, two_roots_fail_the_next_collective_a_finalize_or_a_destroy)
{
    processes_run(2, two_roots_check);
}

Test(rooted_ahead, so_do_two_on_different_nodes)
{
    nodes_run(2, 2, two_roots_check);
}

/* Both leave while their messages are on the way, so only one is sure to have the other's. */
static void hasty_roots_check(struct rank *rank)
{
    enum { EVENT_NOTICED };

    for (enum sequel sequel = FINALIZE; sequel <= DESTROY; sequel++) {
        struct context context = context_open(rank);
        void *memory = context_take(&context, 16);

        rank_barrier(rank);
        CHECK_NCCL(ncclBroadcast(memory, memory, 4, ncclFloat32, rank->index, context.comm, context.stream));
        if (sequel_take(&context, sequel) == ncclInvalidUsage)
            job_post(rank->job, EVENT_NOTICED + (int)sequel);
        rank_barrier(rank);
        CHECK(job_posted(rank->job, EVENT_NOTICED + (int)sequel) > 0);
        context_abort(&context);
    }
}

Test(rooted_ahead, even_if_they_leave_at_once)
{
    nodes_run(2, 2, hasty_roots_check);
}

/* Rank 0 waits for the late node's reply. Rank 2 is neither the root nor a rail, so it may finish and leave.
 */
static void bystander_check(struct rank *rank)
{
    struct context context = context_open(rank);

    if (rank->index == 3)
        clock_sleep(0.5);
    case_check(&context, &(struct test_case){BROADCAST, ncclInt8, .count = 100 * KIB, .root = 1});
    context_close(&context);
}

Test(rooted_ahead, a_rank_that_has_left_is_not_needed_for_a_reply)
{
    job_finish(job_start(&(struct job_options){
        .ranks = 4, .body = bystander_check, .node_of = (const int[]){0, 0, 0, 1}, .seconds = JOB_SECONDS}));
}
