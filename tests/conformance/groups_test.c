/* Groups, and the order of calls on several streams and communicators. */
#include "tests/conformance/conformance.h"

#include "tests/support/clock.h"

TestSuite(groups, .timeout = TEST_SECONDS);

enum { EVENT_ENQUEUED };

static void trials_finish(struct trial **trials, size_t count)
{
    for (size_t i = 0; i < count; i++)
        trial_finish(trials[i]);
}

static void mixed_groups_check(struct context *context, struct random *random)
{
    static const size_t counts[] = {1, 2, 3, 7, 20, 64, 200};
    struct test_case tests[200];
    for (size_t round = 0; round < 2 * LENGTH(counts); round++) {
        size_t count = counts[round / 2];
        for (size_t i = 0; i < count; i++)
            tests[i] = case_draw_any(random, context->count, count > 20 ? 64 * KIB : MIB);
        batch_check(context, (struct batch){tests, count, true, on_gpu() && round % 2 ? 2 : 0});
    }
}

/* Were the inner end to run its send, ranks would wait for each other there. */
static void nesting_check(struct context *context)
{
    struct trial *sum = trial_open(context, &(struct test_case){ALL_REDUCE, ncclFloat32, .count = 100});
    struct trial *ring = trial_open(context, &(struct test_case){SHIFT, ncclUint8, .count = MIB, .root = 1});
    int next = (context->index + 1) % context->count;
    int previous = (context->index + context->count - 1) % context->count;
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(ncclGroupEnd());
    for (int depth = 0; depth < 3; depth++)
        CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(
        ncclSend(trial_buffer(ring, SIDE_INPUT), MIB, ncclUint8, next, context->comm, context->stream));
    CHECK_NCCL(ncclGroupEnd());
    trial_enqueue(sum);
    CHECK_NCCL(ncclGroupEnd());
    rank_barrier(context->rank);
    CHECK_NCCL(
        ncclRecv(trial_buffer(ring, SIDE_OUTPUT), MIB, ncclUint8, previous, context->comm, context->stream));
    CHECK_NCCL(ncclGroupEnd());
    trial_finish(sum);
    trial_finish(ring);
}

/* Several sends to one peer, oneself included, meet its receives in order, however the two are interleaved.
 */
static void queued_sends_check(struct context *context, struct random *random, int distance)
{
    struct test_case tests[12];
    struct trial *trials[LENGTH(tests)];
    int to = (context->index + distance) % context->count;
    int from = (context->index + context->count - distance) % context->count;
    for (size_t i = 0; i < LENGTH(tests); i++) {
        size_t bytes = i % 3 == 0 ? 40 : random_size(random, 0, 2 * MIB);
        tests[i] =
            (struct test_case){SHIFT, ncclUint8, .count = bytes, .root = distance, .alignment = RAGGED};
        trials[i] = trial_open(context, &tests[i]);
    }
    rank_note(context->rank, "queueing sends to rank %d", to);
    CHECK_NCCL(ncclGroupStart());
    for (int half = 0; half < 2; half++) {
        for (size_t i = 0; i < LENGTH(tests); i++) {
            if (half == context->index % 2)
                CHECK_NCCL(ncclSend(trial_buffer(trials[i], SIDE_INPUT), tests[i].count, ncclUint8, to,
                                    context->comm, context->stream));
            else
                CHECK_NCCL(ncclRecv(trial_buffer(trials[i], SIDE_OUTPUT), tests[i].count, ncclUint8, from,
                                    context->comm, context->stream));
        }
    }
    CHECK_NCCL(ncclGroupEnd());
    trials_finish(trials, LENGTH(trials));
}

/* Ranks that group differently still make the same calls in the same order. */
static void uneven_grouping_check(struct context *context, struct random *random)
{
    struct test_case tests[30];
    for (size_t i = 0; i < LENGTH(tests); i++)
        tests[i] = case_draw(random, context->count, i % ALL_TO_ALL_V, ncclFloat32, ncclSum,
                             random_size(random, 1, 512 * KIB));
    batch_check(context, (struct batch){tests, LENGTH(tests), .grouped = context->index % 2});
}

/* Each rank lists the communicators in an order of its own. */
static void communicators_check(struct context *world, struct random *random)
{
    struct context parity = context_split(world, world->index % 2, 0);
    struct context reversed = context_split(world, 0, -world->index);
    struct context *contexts[] = {world, &parity, &reversed};
    for (int round = 0; round < 8; round++) {
        struct trial *trials[LENGTH(contexts)][4];
        for (size_t c = 0; c < LENGTH(contexts); c++) {
            for (size_t i = 0; i < LENGTH(*trials); i++) {
                struct test_case test = case_draw_any(random, contexts[c]->count, MIB);
                trials[c][i] = trial_open(contexts[c], &test);
            }
        }
        CHECK_NCCL(ncclGroupStart());
        for (size_t i = 0; i < LENGTH(*trials); i++)
            for (size_t c = 0; c < LENGTH(contexts); c++)
                trial_enqueue(trials[(c + (size_t)world->index) % LENGTH(contexts)][i]);
        CHECK_NCCL(ncclGroupEnd());
        for (size_t c = 0; c < LENGTH(contexts); c++)
            trials_finish(trials[c], LENGTH(*trials));
    }
    context_close(&reversed);
    context_close(&parity);
}

/* Each call of a group follows the earlier work of its own stream, and comes before the later. */
static void group_streams_check(struct context *context, void *const streams[3], size_t slow)
{
    enum { BYTES = 300 * 1024 };
    struct trial *trials[3];
    char *copies = context_take(context, LENGTH(trials) * BYTES);
    for (size_t i = 0; i < LENGTH(trials); i++) {
        trials[i] = trial_open(context, &(struct test_case){ALL_REDUCE, ncclUint8, .count = BYTES});
        void *input = trial_buffer(trials[i], SIDE_INPUT);
        CHECK_DEVICE(device_copy_async(copies + i * BYTES, input, BYTES, streams[i]));
        CHECK_DEVICE(device_memset_async(input, 0, BYTES, streams[i]));
    }
    stream_delay(context, streams[slow]);
    CHECK_NCCL(ncclGroupStart());
    for (size_t i = 0; i < LENGTH(trials); i++) {
        CHECK_DEVICE(
            device_copy_async(trial_buffer(trials[i], SIDE_INPUT), copies + i * BYTES, BYTES, streams[i]));
        CHECK_NCCL(trial_call(trials[i], streams[i]));
    }
    CHECK_NCCL(ncclGroupEnd());
    for (size_t i = 0; i < LENGTH(trials); i++)
        CHECK_DEVICE(
            device_copy_async(copies + i * BYTES, trial_buffer(trials[i], SIDE_OUTPUT), BYTES, streams[i]));
    for (size_t i = 0; i < LENGTH(trials); i++)
        context_wait_stream(context, streams[i]);
    for (size_t i = 0; i < LENGTH(trials); i++)
        CHECK_DEVICE(device_copy_async(trial_buffer(trials[i], SIDE_OUTPUT), copies + i * BYTES, BYTES,
                                       context->stream));
    trials_finish(trials, LENGTH(trials));
    context_give(context, copies);
}

/* Hands each rank's buffer to the next rank. */
static void ring_step(struct context *context, const uint32_t *in, uint32_t *out, size_t count, void *stream)
{
    int next = (context->index + 1) % context->count;
    int previous = (context->index + context->count - 1) % context->count;
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(ncclSend(in, count, ncclUint32, next, context->comm, stream));
    CHECK_NCCL(ncclRecv(out, count, ncclUint32, previous, context->comm, stream));
    CHECK_NCCL(ncclGroupEnd());
}

/* Each call reads what the one before wrote, on another stream, and nothing else orders them. */
static void call_order_check(struct context *context, void *const streams[3])
{
    enum { LINKS = 12, COUNT = 20000 };
    static uint32_t host[LINKS + 1][COUNT];
    uint32_t (*chain)[COUNT] = context_take(context, sizeof(host));
    uint32_t factor = (uint32_t)(context->count * context->count);
    for (uint32_t i = 0; i < COUNT; i++)
        host[0][i] = (i + 1) * (2 * (uint32_t)context->index + 1);
    context_upload(context, chain, host, sizeof(host));
    rank_note(context->rank, "chaining calls across streams");
    stream_delay(context, streams[0]);
    for (int link = 0; link < LINKS; link++) {
        void *stream = link == 7 ? NULL : streams[link % 3];
        if (link % 2 == 0)
            ring_step(context, chain[link], chain[link + 1], COUNT, stream);
        else
            CHECK_NCCL(ncclAllReduce(chain[link], chain[link + 1], COUNT, ncclUint32, ncclSum, context->comm,
                                     stream));
        factor *= link % 2 && link > 1 ? (uint32_t)context->count : 1;
    }
    context_wait_stream(context, streams[(LINKS - 1) % 3]);
    context_download(context, host[LINKS], chain[LINKS], sizeof(*host));
    for (uint32_t i = 0; i < COUNT; i++)
        CHECKF(host[LINKS][i] == (i + 1) * factor, "the chain's element %u is %u, not %u", i, host[LINKS][i],
               (i + 1) * factor);
    context_give(context, chain);
}

static void streams_check(struct context *context)
{
    void *streams[3];
    for (size_t i = 0; i < LENGTH(streams); i++)
        CHECK_DEVICE(device_stream_create(&streams[i]));
    for (size_t slow = 0; slow < LENGTH(streams); slow++)
        group_streams_check(context, streams, slow);
    call_order_check(context, streams);
    for (size_t i = 0; i < LENGTH(streams); i++)
        device_stream_free(streams[i]);
}

/* Rank 0 only gives, so nothing but back-pressure keeps it from overwriting what its peers have yet to read.
 * On a GPU its first calls must also return before any peer has made one. */
static void far_ahead_check(struct context *context, enum collective collective, unsigned round)
{
    struct trial *trials[300];
    for (size_t i = 0; i < LENGTH(trials); i++)
        trials[i] = trial_open(
            context, &(struct test_case){collective, ncclInt32, .count = i % 50 == 9 ? 80000 : 5, .peer = 1});
    if (context->index != 0) {
        job_await(context->rank->job, EVENT_ENQUEUED, round);
        clock_sleep(0.1);
    }
    for (size_t i = 0; i < LENGTH(trials); i++) {
        if (context->index == 0 && i == (on_gpu() ? 10 : 0))
            job_post(context->rank->job, EVENT_ENQUEUED);
        trial_enqueue(trials[i]);
    }
    trials_finish(trials, LENGTH(trials));
}

static void groups_check(struct rank *rank)
{
    struct context context = context_open(rank);
    struct random random = random_open(0);
    nesting_check(&context);
    mixed_groups_check(&context, &random);
    for (int distance = 0; distance < 3; distance++)
        queued_sends_check(&context, &random, distance);
    uneven_grouping_check(&context, &random);
    communicators_check(&context, &random);
    streams_check(&context);
    far_ahead_check(&context, BROADCAST, 1);
    far_ahead_check(&context, TRANSFER, 2);
    context_close(&context);
}

Test(groups, nest_mix_and_keep_their_order)
{
    processes_run(5, groups_check);
}

static void few_blocks_check(struct rank *rank)
{
    struct random random = random_open(0);
    context_choose_device(rank->index);
    for (int blocks = 1; blocks <= 3; blocks += 2) {
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        ncclComm_t comm = NULL;
        config.maxCTAs = blocks;
        CHECK_NCCL(ncclCommInitRankConfig(&comm, rank->count, context_share_id(rank), rank->index, &config));
        struct context context = context_adopt(rank, comm);
        struct test_case tests[] = {
            case_draw(&random, rank->count, EXCHANGE, ncclFloat32, 0, 600 * KIB),
            case_draw(&random, rank->count, ALL_REDUCE, ncclFloat32, ncclSum, 2 * MIB),
            case_draw(&random, rank->count, ALL_TO_ALL_V, ncclUint8, 0, 600 * KIB),
            case_draw(&random, rank->count, EXCHANGE, ncclFloat16, 0, 10),
        };
        batch_check(&context, (struct batch){tests, LENGTH(tests), true, 2});
        queued_sends_check(&context, &random, 3);
        context_close(&context);
    }
}

Test(groups, may_have_more_sends_than_blocks)
{
    processes_run(6, few_blocks_check);
}
