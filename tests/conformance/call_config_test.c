/* The collectives that take an ncclCollConfig_t, and the fields that NCCL 2.31 added to ncclConfig_t. */
#include "tests/conformance/conformance.h"

/* These would outrank a call's selection. */
static void filters_unset(void)
{
    unsetenv("NCCL_ALGO");
    unsetenv("NCCL_PROTO");
}

TestSuite(call_config, .init = filters_unset, .timeout = TEST_SECONDS);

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
    CHECK_FIELD_REFUSED(algSelection, "Ring,Rong", "no algorithm is named \"Rong\"");
    CHECK_FIELD_REFUSED(algSelection, "Ring,^", "no algorithm is named");
    CHECK_FIELD_REFUSED(algSelection, "Ring+Tree", "has only");
    CHECK_FIELD_REFUSED(algSelection, "SYMK_LL", "has only");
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

    if (rank->argument)
        config.algSelection = rank->index ? "Ring" : "Push";
    else
        config.maxCTAs = 1 + rank->index;
    CHECK_REFUSED(outcome_await(&context, configured_call(&context, &test, trial, &config)), ncclInvalidUsage,
                  rank->argument ? "algSelection" : "maxCTAs");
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

Test(call_config, ranks_that_disagree_on_the_algorithm_fail)
{
    job_run_on(1, 2, disagreement_check, "");
}

/* Whether the ranks added in rank order, as all but a ring do. Only then does the 1 vanish from every sum. */
static bool sums_in_rank_order(struct context *context, const char *selection)
{
    enum { COUNT = 96 };
    float values[COUNT], *memory = context_take(context, sizeof values);
    ncclCollConfig_t config = fresh;
    bool all_zero = true;

    for (int index = 0; index < COUNT; index++)
        values[index] = (float[]){1, 1e30F, -1e30F}[context->index];
    context_upload(context, memory, values, sizeof values);
    config.algSelection = selection;
    CHECK_NCCL(ncclAllReduceConfig(memory, memory, COUNT, ncclFloat, ncclSum, context->comm, context->stream,
                                   &config));
    context_download(context, values, memory, sizeof values);
    context_give(context, memory);
    for (int index = 0; index < COUNT; index++)
        all_zero &= values[index] == 0;
    return all_zero;
}

static void selection_check(struct rank *rank)
{
    static const struct {
        const char *text;
        enum collective collective;
    } selections[] = {{"oneshot_ll", ALL_REDUCE}, {"twoshot_ll", ALL_REDUCE},   {"push", ALL_REDUCE},
                      {"ring", ALL_GATHER},       {"^oneshot", REDUCE_SCATTER}, {"twoshot", REDUCE},
                      {"twoshot", BROADCAST},     {"push", ALL_TO_ALL}};
    struct context context = context_open(rank);
    void *never_read = context_take(&context, 4);
    ncclCollConfig_t config = fresh;

    CHECK(sums_in_rank_order(&context, " "));
    CHECK(!sums_in_rank_order(&context, "RING"));
    CHECK(sums_in_rank_order(&context, "^OneShot"));
    CHECK(!sums_in_rank_order(&context, " nvls, ^one + ^two + ^push,"));
    CHECK(sums_in_rank_order(&context, "Ring,Push"));
    for (size_t index = 0; index < LENGTH(selections); index++) {
        config.algSelection = selections[index].text;
        configured_check(&context, selections[index].collective, 1001, &config);
    }

    /* A ring would narrow the partial sums, and LL has no room. */
    config.algSelection = "Ring";
    CHECK_REFUSED(ncclAllReduceConfig(never_read, never_read, 1, ncclHalf, ncclSum, context.comm,
                                      context.stream, &config),
                  ncclInvalidArgument,
                  "only oneshot_Simple oneshot_LL twoshot_Simple twoshot_LL push_Simple;");
    config.algSelection = "OneShot_LL";
    CHECK_REFUSED(ncclAllReduceConfig(never_read, never_read, 64 * MIB, ncclInt, ncclSum, context.comm,
                                      context.stream, &config),
                  ncclInvalidArgument, "only oneshot_Simple twoshot_Simple");
    context_close(&context);

    setenv("NCCL_ALGO", "allreduce:twoshot", 1);
    context = context_open(rank);
    CHECK(sums_in_rank_order(&context, "Ring"));
    context_close(&context);
}

static void selection_across_check(struct rank *rank)
{
    struct context context = context_open(rank);
    void *word = context_take(&context, 4);
    ncclCollConfig_t config;

    CHECK_FIELD_REFUSED(algSelection, "Ring", "across nodes");
    config.algSelection = "Ring,Tree";
    configured_check(&context, ALL_REDUCE, 100, &config);
    context_close(&context);
}

Test(call_config, a_call_can_select_its_algorithm)
{
    job_run_on(1, 3, selection_check, NULL);
    nodes_run(2, 2, selection_across_check);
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
