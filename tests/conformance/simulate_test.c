/* ncclGroupSimulateEnd() estimates a group, and runs none of it. */
#include "tests/conformance/conformance.h"

TestSuite(simulate, .timeout = TEST_SECONDS);

static float group_estimate(void)
{
    ncclSimInfo_t simulation = NCCL_SIM_INFO_INITIALIZER;
    CHECK_NCCL(ncclGroupSimulateEnd(&simulation));
    return simulation.estimatedTime;
}

/* No buffer is touched, so one small one stands for any. */
static float all_reduces_estimate(struct context *context, int calls, size_t bytes)
{
    void *memory = context_take(context, KIB);
    CHECK_NCCL(ncclGroupStart());
    for (int i = 0; i < calls; i++)
        CHECK_NCCL(ncclAllReduce(memory, memory, bytes, ncclInt8, ncclSum, context->comm, context->stream));
    context_give(context, memory);
    return group_estimate();
}

static void growth_check(struct context *context)
{
    float small = all_reduces_estimate(context, 1, KIB), large = all_reduces_estimate(context, 1, 256 * MIB);
    float larger = all_reduces_estimate(context, 1, 1024 * MIB),
          twice = all_reduces_estimate(context, 2, 256 * MIB);

    CHECKF(small > 0.1 && small < 500, "1 KiB takes %g us", small);
    CHECKF(large > 100 && large < 1e6, "256 MiB take %g us", large);
    CHECKF(larger > 3.5 * large && larger <= 4 * large, "%g us against %g us", larger, large);
    CHECKF(twice == 2 * large, "%g us against %g us", twice, large);
    CHECK(all_reduces_estimate(context, 0, 0) == 0);
}

/* Only rank 0 simulates, so the call that follows would fail if that had run or used a sequence number up. */
static void collective_check(struct context *context, enum collective collective)
{
    struct trial *trial = trial_open(
        context, &(struct test_case){collective, ncclFloat32, .count = 3001, .root = 1, .peer = 0});
    size_t bytes = trial_buffer(trial, SIDE_OUTPUT) ? trial_bytes(trial, SIDE_OUTPUT) : 0;
    char *before = malloc(2 * bytes + 1), *after = before + bytes;

    CHECK(before);
    if (context->index == 0) {
        context_download(context, before, trial_buffer(trial, SIDE_OUTPUT), bytes);
        CHECK_NCCL(ncclGroupStart());
        trial_enqueue(trial);
        CHECK(group_estimate() > 0);
        context_wait(context);
        context_download(context, after, trial_buffer(trial, SIDE_OUTPUT), bytes);
        CHECK(memcmp(before, after, bytes) == 0);
    }
    free(before);
    trial_enqueue(trial);
    trial_finish(trial);
}

static void estimates_check(struct rank *rank)
{
    struct context context = context_open(rank);

    growth_check(&context);
    for (enum collective collective = 0; collective < COLLECTIVES; collective++)
        collective_check(&context, collective);

    float own = all_reduces_estimate(&context, 1, MIB), first = own;
    rank_broadcast(rank, 0, &first, sizeof first);
    CHECK(own == first);
    context_close(&context);
}

Test(simulate, estimates_and_runs_nothing)
{
    processes_run(2, estimates_check);
}

Test(simulate, across_nodes)
{
    nodes_run(2, 4, estimates_check);
}

/* This rank's peer never makes the call, so running it would not end. */
static void lone_call_add(struct context *context)
{
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(element_sum(context, ncclInt8));
}

static void edges_check(struct context *context)
{
    ncclSimInfo_t simulation = NCCL_SIM_INFO_INITIALIZER, blank = {0};

    CHECK_REFUSED(ncclGroupSimulateEnd(&simulation), ncclInvalidUsage, "no open group");
    lone_call_add(context);
    CHECK_REFUSED(ncclGroupSimulateEnd(NULL), ncclInvalidArgument, "simInfo is NULL");
    lone_call_add(context);
    CHECK_REFUSED(ncclGroupSimulateEnd(&blank), ncclInvalidArgument, "NCCL_SIM_INFO_INITIALIZER");
    lone_call_add(context);
    CHECK_EQ(ncclSend(NULL, 0, ncclInt8, 99, context->comm, context->stream), ncclInvalidArgument);
    CHECK_REFUSED(ncclGroupSimulateEnd(&simulation), ncclInvalidArgument, "peer");
    CHECK(simulation.estimatedTime == NCCL_UNDEF_FLOAT);

    CHECK_NCCL(ncclGroupStart());
    lone_call_add(context);
    CHECK(group_estimate() == NCCL_UNDEF_FLOAT);
    CHECK(group_estimate() > 0);

    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(
        ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1, .peer = 1}, context->comm, context->stream));
    CHECK(group_estimate() > 0);
    CHECK_REFUSED(ncclGroupEnd(), ncclInvalidUsage, "no open group");
}

static void ending_check(struct rank *rank)
{
    struct context context = context_open(rank);
    if (rank->index == 0)
        edges_check(&context);
    context_exercise(&context);
    context_close(&context);
}

Test(simulate, always_ends_the_group)
{
    processes_run(2, ending_check);
}
