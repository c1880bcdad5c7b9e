/* Registered buffers and windows on two nodes of two ranks. */
#include "tests/registration/registration.h"

#include "tests/support/brief.h"

#include <stdio.h>
#include <string.h>

TestSuite(nodes, .timeout = TEST_SECONDS, .init = log_keep);

enum { RANKS = 4, BYTES = 300 << 10, ROUNDS = 10 };

static void nodes_run(void (*body)(struct rank *rank))
{
    job_finish(
        job_start(&(struct job_options){.ranks = RANKS, .nodes = 2, .body = body, .seconds = RUN_SECONDS}));
}

enum layout { SEPARATE, VIEWS, UNREGISTERED, LAYOUTS };

static void message_make(int round, int from, int to, void *bytes)
{
    struct random random = random_open(((uint64_t)round * RANKS + from) * RANKS + to);
    random_fill(&random, bytes, BYTES);
}

/* Buffer 2p is sent to rank p, and buffer 2p + 1 is received from it. All are new, and first used together.
 */
static void round_check(struct context *context, int round, enum layout layout)
{
    static char got[BYTES], expected[BYTES];
    struct buffer pool = buffer_new(MEMORY_LIBRARY, 2 * RANKS * BYTES), buffers[2 * RANKS];
    void *handles[2 * RANKS + 1] = {[2 * RANKS] = layout == VIEWS ? buffer_register(context, &pool) : NULL};

    for (size_t index = 0; index < 2 * RANKS; index++) {
        buffers[index] =
            layout == SEPARATE ? buffer_new(MEMORY_LIBRARY, BYTES) : buffer_view(&pool, index * BYTES, BYTES);
        handles[index] = layout == SEPARATE ? buffer_register(context, &buffers[index]) : NULL;
        message_make(round + (int)index % 2, context->index, (int)index / 2, expected);
        context_upload(context, buffers[index].base, expected, BYTES);
    }
    CHECK_NCCL(ncclGroupStart());
    for (size_t peer = 0; peer < RANKS; peer++) {
        CHECK_NCCL(
            ncclSend(buffers[2 * peer].base, BYTES, ncclUint8, (int)peer, context->comm, context->stream));
        CHECK_NCCL(ncclRecv(buffers[2 * peer + 1].base, BYTES, ncclUint8, (int)peer, context->comm,
                            context->stream));
    }
    CHECK_NCCL(ncclGroupEnd());
    for (size_t index = 0; index <= 2 * RANKS; index++)
        CHECK_NCCL(ncclCommDeregister(context->comm, handles[index]));
    for (size_t peer = 0; peer < RANKS; peer++) {
        context_download(context, got, buffers[2 * peer + 1].base, BYTES);
        message_make(round, (int)peer, context->index, expected);
        CHECKF(memcmp(got, expected, BYTES) == 0, "round %d has wrong data from rank %zu", round, peer);
    }
    for (size_t index = 0; index < 2 * RANKS && layout == SEPARATE; index++)
        buffer_free(&buffers[index]);
    buffer_free(&pool);
}

static void exchanges(struct rank *rank)
{
    struct context context = context_open(rank);
    int rounds = rounds_of(ROUNDS);

    for (int round = 0; round < LAYOUTS * rounds; round++)
        round_check(&context, round, round % LAYOUTS);
    CHECK_EQ(log_count("NET register userbuff", "numSegments 1"), rounds * (2 * RANKS + 1));
    CHECK_EQ(log_count("NET reuse buffer", "numSegments 1"), rounds * 2 * 4);
    CHECK_EQ(log_count("failed to NET register", NULL), 0);
    listings_await(NULL, 0);
    context_close(&context);
}

Test(nodes, fresh_buffers_for_each_peer_in_one_group)
{
    nodes_run(exchanges);
}

/* Either end of a transfer may be registered without the other. */
static void mixes(struct rank *rank)
{
    struct context context = context_open(rank);
    struct buffer buffer = buffer_of_segments(6, 2 * MIB, 0);
    struct buffer in = buffer_view(&buffer, 1536 * KIB, 4 * MIB),
                  out = buffer_view(&buffer, 7680 * KIB, 4 * MIB);
    void *handle = buffer_register(&context, &buffer);

    for (int mix = 0; mix < 4; mix++) {
        struct test_case test = case_between(EXCHANGE, 900 * KIB, (mix + rank->index / 2) & 1 ? &in : NULL,
                                             mix & 2 ? &out : NULL);
        test.alignment = RAGGED;
        case_check(&context, &test);
        test.replays = 2;
        case_check(&context, &test);
    }
    CHECK(log_count("NET register userbuff", "numSegments 6") == 1 &&
          log_count("NET reuse buffer", "numSegments 2") > 0);
    CHECK_NCCL(ncclCommDeregister(context.comm, handle));
    context_close(&context);
    buffer_free(&buffer);
}

Test(nodes, segments_registered_on_either_end_or_both)
{
    SKIP_WITHOUT_SEGMENTS();
    nodes_run(mixes);
}

/* Each call is large enough for the network to use it in place. The last is deregistered meanwhile. */
static void large_calls(struct rank *rank)
{
    static const enum collective collectives[] = {ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER,
                                                  ALL_TO_ALL, BROADCAST,      REDUCE};
    struct context context = context_open(rank);
    struct buffer in = buffer_new(MEMORY_LIBRARY, 5 * MIB), out = buffer_new(MEMORY_LIBRARY, 5 * MIB);
    void *handles[] = {buffer_register(&context, &in), buffer_register(&context, &out)};

    for (size_t index = 0; index < 2 * sizeof collectives / sizeof *collectives; index++) {
        struct test_case test = {.collective = collectives[index / 2]};
        size_t plain = index % 2 ? (index / 2 + (size_t)rank->index) % 3 : 0;
        test = case_between(test.collective, 4200 * KIB / case_blocks(&test, rank->count) + 4,
                            plain == 1 ? NULL : &in, plain == 2 ? NULL : &out);
        test.in_place = index % 4 == 1;
        case_check(&context, &test);
    }
    struct test_case test = case_between(ALL_REDUCE, 4200 * KIB, &in, &out);
    struct trial *trial = trial_open(&context, &test);
    trial_enqueue(trial);
    for (size_t index = 0; index < 2; index++)
        CHECK_NCCL(ncclCommDeregister(context.comm, handles[index]));
    trial_finish(trial);
    context_close(&context);
    buffer_free(&in);
    buffer_free(&out);
}

Test(nodes, large_collectives_registered_on_some_ranks_or_all)
{
    nodes_run(large_calls);
    job_finish(job_start(
        &(struct job_options){.ranks = 3, .nodes = 3, .body = large_calls, .seconds = RUN_SECONDS}));
}

static void switched_off(struct rank *rank)
{
    struct context context = context_open(rank);
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, 2 * MIB);
    void *handle = buffer_register(&context, &buffer);
    struct test_case test = case_between(ALL_TO_ALL, BYTES, &buffer, NULL);

    case_check(&context, &test);
    char failed[64];
    snprintf(failed, sizeof(failed), "rank %d failed to NET register", rank->index);
    CHECK_EQ(log_count(failed, "NCCL_LOCAL_REGISTER"), 1);
    CHECK_EQ(log_count("NET register userbuff", NULL) + log_count("NET reuse buffer", NULL), 0);
    CHECK_NCCL(ncclCommDeregister(context.comm, handle));
    context_close(&context);
    buffer_free(&buffer);
}

Test(nodes, a_buffer_that_is_staged_says_why)
{
    setenv("NCCL_LOCAL_REGISTER", "0", 1);
    nodes_run(switched_off);
}

static void windows(struct rank *rank)
{
    struct context context = context_open(rank);
    struct buffer in = buffer_of_segments(4, 2 * MIB, 0), out = buffer_of_segments(2, 2 * MIB, 0);
    ncclWindow_t handles[] = {buffer_window(&context, &in), buffer_window(&context, &out)};
    struct buffer straddling = buffer_view(&out, MIB, 3 * MIB);
    struct test_case test = case_between(REDUCE_SCATTER, 1900 * KIB, &in, &straddling);

    CHECK(case_lends(&context, &test));
    test.in_place = true;
    CHECK(case_lends(&context, &test));
    CHECK(log_count("window", "numSegments 4") > 0);
    for (int index = 0; index < 2; index++)
        CHECK_NCCL(ncclCommWindowDeregister(context.comm, handles[index]));
    context_close(&context);
    buffer_free(&in);
    buffer_free(&out);
}

Test(nodes, reduce_scatter_over_windows_of_several_segments)
{
    SKIP_WITHOUT_SEGMENTS();
    nodes_run(windows);
}
