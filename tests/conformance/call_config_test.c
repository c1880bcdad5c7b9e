/* The collectives that take an ncclCollConfig_t, and the fields that NCCL 2.31 added to ncclConfig_t. */
#include "tests/conformance/conformance.h"

TestSuite(call_config, .timeout = TEST_SECONDS);

static const ncclCollConfig_t fresh = NCCL_COLLCONFIG_INITIALIZER;

static ncclResult_t configured_call(struct context *context, const struct test_case *test,
                                    struct trial *trial, const ncclCollConfig_t *config)
{
    void *in = trial_buffer(trial, SIDE_INPUT), *out = trial_buffer(trial, SIDE_OUTPUT),
         *stream = context->stream;
    ncclRedOp_t op = (ncclRedOp_t)test->op;
    ncclComm_t comm = context->comm;

    switch (test->collective) {
    case ALL_REDUCE:
        return ncclAllReduceConfig(in, out, test->count, test->type, op, comm, stream, config);
    case REDUCE:
        return ncclReduceConfig(in, out, test->count, test->type, op, test->root, comm, stream, config);
    case REDUCE_SCATTER:
        return ncclReduceScatterConfig(in, out, test->count, test->type, op, comm, stream, config);
    case ALL_GATHER:
        return ncclAllGatherConfig(in, out, test->count, test->type, comm, stream, config);
    case BROADCAST:
        return ncclBroadcastConfig(in, out, test->count, test->type, test->root, comm, stream, config);
    case GATHER:
        return ncclGatherConfig(in, out, test->count, test->type, test->root, comm, stream, config);
    case SCATTER:
        return ncclScatterConfig(in, out, test->count, test->type, test->root, comm, stream, config);
    default:
        return ncclAlltoAllConfig(in, out, test->count, test->type, comm, stream, config);
    }
}

static void configured_check(struct context *context, enum collective collective, size_t count,
                             const ncclCollConfig_t *config)
{
    struct test_case test = {collective, ncclInt32, ncclMax, count, .root = 1};
    struct trial *trial = trial_open(context, &test);

    CHECK_NCCL(configured_call(context, &test, trial, config));
    trial_finish(trial);
}

static float estimate(struct context *context, int blocks)
{
    ncclCollConfig_t config = fresh;
    ncclSimInfo_t simulation = NCCL_SIM_INFO_INITIALIZER;
    void *never_read = context_take(context, 4);

    config.maxCTAs = blocks;
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(ncclAllReduceConfig(never_read, never_read, 16 * MIB, ncclFloat, ncclSum, context->comm,
                                   context->stream, &config));
    CHECK_NCCL(ncclGroupSimulateEnd(&simulation));
    return simulation.estimatedTime;
}

static void collectives_check(struct rank *rank)
{
    static const enum collective all[] = {ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER,
                                          BROADCAST,  GATHER, SCATTER,        ALL_TO_ALL};
    struct context context = context_open(rank);
    ncclCollConfig_t config = fresh;
    void *event = NULL;

    CHECK_DEVICE(device_event_create(&event));
    config.launchCompletionEvent = event;
    for (size_t i = 0; i < LENGTH(all); i++) {
        configured_check(&context, all[i], 100, NULL);
        config.maxCTAs = 1;
        configured_check(&context, all[i], 3000, &config);
        config.maxCTAs = 2;
        configured_check(&context, all[i], 200003, &config);
    }
    /* The host back end has one channel on a node. */
    if (on_gpu() && !job_spans_nodes(rank->job))
        CHECK(estimate(&context, 1) > estimate(&context, 2));
    device_event_free(event);
    context_close(&context);
}

Test(call_config, every_collective_takes_one)
{
    processes_run(3, collectives_check);
    nodes_run(2, 3, collectives_check);
}

static void refusals_check(struct rank *rank)
{
    struct context context = context_open(rank);
    void *word = context_take(&context, 4);
    ncclCollConfig_t config;

#define CHECK_FIELD_REFUSED(field, value, text)                                                              \
    config = fresh;                                                                                          \
    config.field = value;                                                                                    \
    CHECK_REFUSED(                                                                                           \
        ncclAllReduceConfig(word, word, 1, ncclInt, ncclSum, context.comm, context.stream, &config),         \
        ncclInvalidArgument, text)

    CHECK_FIELD_REFUSED(magic, 0, "NCCL_COLLCONFIG_INITIALIZER");
    CHECK_FIELD_REFUSED(size, 56, "NCCL_COLLCONFIG_INITIALIZER");
    CHECK_FIELD_REFUSED(forceAlgSelection, 2, "forceAlgSelection");
    CHECK_FIELD_REFUSED(CTAPolicy, 4, "CTAPolicy");
    CHECK_FIELD_REFUSED(algSelection, "Ring", "cannot choose an algorithm for one call");
    CHECK_FIELD_REFUSED(algSelection, "NVLS", "\"NVLS\"");
    config.forceAlgSelection = 0;
    configured_check(&context, ALL_REDUCE, 100, &config);

    /* NCCL 2.31's structure ends before the event. */
    config = fresh;
    config.size = offsetof(ncclCollConfig_t, launchCompletionEvent);
    memset(&config.launchCompletionEvent, 0xee, sizeof(void *));
    config.algSelection = "^NVLS";
    config.maxCTAs = INT_MAX;
    configured_check(&context, ALL_REDUCE, 100, &config);
    context_close(&context);
}

Test(call_config, a_bad_one_is_refused_by_name)
{
    processes_run(2, refusals_check);
}

static void disagreement_check(struct rank *rank)
{
    struct context context = context_open(rank);
    struct test_case test = {ALL_REDUCE, ncclFloat32, .count = MIB};
    ncclCollConfig_t config = fresh;
    struct trial *trial = trial_open(&context, &test);

    config.maxCTAs = 1 + rank->index;
    CHECK_REFUSED(outcome_await(&context, configured_call(&context, &test, trial, &config)), ncclInvalidUsage,
                  "maxCTAs");
    rank_barrier(rank);
    CHECK_DEVICE(device_stream_synchronize(context.stream));
    trial_close(trial);
    context_abort(&context);
}

Test(call_config, ranks_that_disagree_on_the_blocks_fail)
{
    processes_run(2, disagreement_check);
    nodes_run(2, 2, disagreement_check);
}

static void communicator_check(struct rank *rank)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclUniqueId id = context_share_id(rank);
    ncclComm_t comm;

    config.hostCftMode = ncclHostCftEnable;
    CHECK_REFUSED(ncclCommInitRankConfig(&comm, 1, id, 0, &config), ncclInvalidUsage, "hostCftMode");
    config.hostCftMode = ncclHostCftFallback;
    config.rmaEagerInit = 2;
    CHECK_REFUSED(ncclCommInitRankConfig(&comm, 1, id, 0, &config), ncclInvalidArgument, "rmaEagerInit");
    config.rmaEagerInit = config.launchOrderImplicit = 1;
    config.nvlsHostMode = ncclNvlsHostModeDisable;
    CHECK_NCCL(ncclCommInitRankConfig(&comm, 1, id, 0, &config));

    struct context context = context_adopt(rank, comm);
    void *memory;
    ncclWindow_t window;
    CHECK_NCCL(ncclMemAlloc(&memory, 4096));
    CHECK_REFUSED(ncclCommWindowRegister(comm, memory, 4096, &window, NCCL_WIN_CFT_COUNTED),
                  ncclInvalidArgument, "NCCL_WIN_CFT_COUNTED");
    CHECK_NCCL(ncclCommWindowRegister(comm, memory, 4096, &window, NCCL_WIN_GIN_ONLY));
    context_close(&context);
    CHECK_NCCL(ncclMemFree(memory));
}

Test(call_config, a_communicator_refuses_only_what_needs_missing_hardware)
{
    processes_run(1, communicator_check);
}
