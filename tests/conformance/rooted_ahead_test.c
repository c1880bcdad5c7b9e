/* Within a node, a rank that only gives data to a small rooted collective finishes before its peers begin. */
#include "tests/conformance/conformance.h"

#include "tests/support/gpu.h"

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

    for (size_t index = 0; index < LENGTH(collectives); index++) {
        givers_first_check(&context, collectives[index], 12, gpu_is_emulated() ? 3 : MOST_CALLS);
        givers_first_check(&context, collectives[index], 140 * KIB, 2);
        if (!gpu_is_emulated())
            givers_first_check(&context, collectives[index], MIB, 3);
        case_check(&context, &(struct test_case){ALL_REDUCE, ncclFloat32, .count = 40 * KIB});
    }
    context_close(&context);
}

Test(rooted_ahead, up_to_1_mib_and_several_calls)
{
    processes_run(3, sizes_check);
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
        CHECK_REFUSED(sequel_take(&context, sequel), ncclInvalidUsage, "disagree on the root");
        rank_barrier(rank);
        context_abort(&context);
    }
}

Test(rooted_ahead, two_roots_fail_the_next_collective_a_finalize_or_a_destroy)
{
    processes_run(2, two_roots_check);
}
