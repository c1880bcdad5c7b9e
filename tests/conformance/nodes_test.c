/* Communicators that span nodes. The rest of the suite can run that way too: see TEST_NODES in job.h. */
#include "tests/conformance/conformance.h"

#include "tests/support/clock.h"
#include "tests/support/reference.h"

#include <math.h>

TestSuite(nodes, .timeout = TEST_SECONDS);

/* `digits` has each rank's node. */
static void layout_run(const char *digits, void (*body)(struct rank *rank), size_t bytes)
{
    int nodes[JOB_MAX_RANKS], ranks = (int)strlen(digits);

    for (int rank = 0; rank < ranks; rank++)
        nodes[rank] = digits[rank] - '0';
    job_finish(job_start(&(struct job_options){
        .ranks = ranks, .node_of = nodes, .body = body, .argument = &bytes, .seconds = JOB_SECONDS}));
}

static void calls_check(struct context *context, struct random *random, size_t bytes)
{
    for (enum collective collective = 0; collective < COLLECTIVES; collective++) {
        struct test_case test = case_draw_any(random, context->count, 1);
        size_t block = bytes / case_blocks(&(struct test_case){.collective = collective}, context->count);
        test = case_draw(random, context->count, collective, test.type, test.op,
                         random_between(random, block / 2, block));
        test.replays = collective % 4 == 0 ? 2 : 0;
        case_check(context, &test);
    }
}

static void everything_check(struct rank *rank)
{
    struct context context = context_open(rank);
    struct random random = random_open((uint64_t)rank->count);
    struct test_case mixed[12];

    calls_check(&context, &random, 200);
    calls_check(&context, &random, *(const size_t *)rank->argument);
    for (size_t index = 0; index < LENGTH(mixed); index++)
        mixed[index] = case_draw_any(&random, rank->count, 100 * KIB);
    batch_check(&context, (struct batch){mixed, LENGTH(mixed), .grouped = true});
    context_close(&context);
}

/* Small enough for emulated machines. */
Test(nodes, briefly_on_two_nodes_of_two)
{
    layout_run("0011", everything_check, 300 * KIB);
}

Test(nodes, every_call_on_two_nodes_of_one)
{
    layout_run("01", everything_check, 6 * MIB);
}

Test(nodes, every_call_on_unequal_nodes_in_any_order)
{
    layout_run("1020102", everything_check, 3 * MIB);
}

/* On a GPU, the late rank finds its messages at once, and the others stop in different rounds. */
static void latecomers_check(struct rank *rank)
{
    static const struct test_case tests[] = {
        {ALL_REDUCE, ncclFloat32, ncclAvg, .count = 256},
        {ALL_REDUCE, ncclInt64, ncclMax, .count = 1, .in_place = true},
        {ALL_REDUCE_WITH_BIAS, ncclBfloat16, .count = 1001},
        {REDUCE_SCATTER, ncclFloat16, ncclAvg, .count = 1024},
        {ALL_GATHER, ncclUint8, .count = 9001},
        {REDUCE, ncclInt32, ncclAvg, .count = 100, .root = 1},
        {BROADCAST, ncclUint8, .count = 40 * KIB, .root = 1},
        {ALL_REDUCE, ncclFloat32, PREMUL_DEVICE, .count = 100},
        {ALL_REDUCE, ncclInt32, .count = 6001, .alignment = RAGGED},
        {ALL_TO_ALL, ncclUint8, .count = 100},
    };
    struct context context = context_open(rank);

    for (int late = 0; late < rank->count; late++) {
        for (size_t index = 0; index < LENGTH(tests); index++) {
            struct trial *trial = trial_open(&context, &tests[index]);
            rank_barrier(rank);
            if (rank->index == late)
                clock_sleep(0.01);
            trial_enqueue(trial);
            trial_verify(trial);
            trial_close(trial);
        }
    }
    context_close(&context);
}

Test(nodes, alone_on_them_ranks_are_late_in_turn)
{
    layout_run("01", latecomers_check, 0);
    layout_run("012", latecomers_check, 0);
    layout_run("0121", latecomers_check, 0);
}

/* Returns a digest of the result. */
static uint64_t result_digest(struct context *context, struct trial *trial)
{
    size_t bytes = trial_bytes(trial, SIDE_OUTPUT);
    unsigned char *result = malloc(bytes);
    uint64_t digest = 0;

    CHECK(result);
    trial_enqueue(trial);
    trial_verify(trial);
    context_download(context, result, trial_buffer(trial, SIDE_OUTPUT), bytes);
    for (size_t at = 0; at < bytes; at++)
        digest = digest * 1000003 + result[at];
    free(result);
    return digest;
}

static void bits_check(struct context *context, const struct test_case *test)
{
    struct trial *trial = trial_open(context, test);
    uint64_t digest = result_digest(context, trial), first = digest;

    rank_broadcast(context->rank, 0, &first, sizeof(first));
    CHECKF(digest == first, "%s gives other bits than on rank 0", case_name(test).text);
    CHECKF(result_digest(context, trial) == digest, "%s gives other bits the second time",
           case_name(test).text);
    trial_close(trial);
}

/* The mean of equal values is that value, be it the greatest of its type or the least. */
static void mean_check(struct context *context, unsigned type, uint64_t bits, size_t count)
{
    size_t bytes = count * element_format(type)->bytes;
    char *values = malloc(bytes), *memory = context_take(context, bytes);
    double expected = element_decode(type, bits),
           slack = element_format(type)->bytes < 4 ? 0 : expected * 1e-6;

    CHECK(values);
    for (size_t index = 0; index < count; index++)
        element_write(type, bits, index, values);
    context_upload(context, memory, values, bytes);
    CHECK_NCCL(ncclAllReduce(memory, memory, count, type, ncclAvg, context->comm, context->stream));
    context_download(context, values, memory, bytes);
    for (size_t index = 0; index < count; index++) {
        double mean = element_decode(type, element_read(type, values, index));
        CHECKF(fabs(mean - expected) <= slack, "the mean of %g in %s is %g", expected,
               element_format(type)->name, mean);
    }
    context_give(context, memory);
    free(values);
}

static void numbers_check(struct rank *rank)
{
    struct context context = context_open(rank);

    for (unsigned type = 0; type < ncclNumTypes; type++) {
        size_t counts[] = {101, 80 * KIB / element_format(type)->bytes + 1};
        for (unsigned op = 0; op < OPERATORS; op++)
            bits_check(&context, &(struct test_case){ALL_REDUCE, type, op, .count = counts[(type + op) % 2]});
        for (size_t index = 0; index < 2; index++) {
            bits_check(&context,
                       &(struct test_case){ALL_REDUCE, type, ncclAvg, counts[index], .data = DATA_HUGE});
            if (element_is_float(type))
                mean_check(&context, type, element_format(type)->largest, counts[index]);
            if (element_is_float(type) && element_format(type)->bytes < 4)
                mean_check(&context, type, 1, counts[index]);
        }
    }
    context_close(&context);
}

Test(nodes, all_ranks_get_the_same_bits_and_means_keep_their_range)
{
    layout_run("01201", numbers_check, 0);
}

/* Each node's own sum is beyond the range of fp16. */
static void partial_sums_check(struct rank *rank)
{
    const uint16_t halves[] = {0x7b00, 0x7b00, 0xfb00, 0xfaff}; /* 57344, 57344, -57344, -57312 */
    const uint16_t sum = 0x5000;                                /* 32 */
    enum { MOST = 72 * KIB };
    struct context context = context_open(rank);
    uint16_t *values = malloc(MOST * sizeof *values), *memory = context_take(&context, MOST * sizeof *values);

    CHECK(values);
    for (size_t count = 9; count <= MOST; count *= MOST / 9) {
        for (size_t index = 0; index < count; index++)
            values[index] = halves[rank->index];
        context_upload(&context, memory, values, count * sizeof *values);
        CHECK_NCCL(ncclAllReduce(memory, memory, count, ncclFloat16, ncclSum, context.comm, context.stream));
        context_download(&context, values, memory, count * sizeof *values);
        for (size_t index = 0; index < count; index++)
            CHECK_EQ(values[index], sum);
    }
    context_give(&context, memory);
    free(values);
    context_close(&context);
}

Test(nodes, partial_sums_of_fp16_do_not_overflow)
{
    layout_run("0011", partial_sums_check, 0);
}

static void children_check(struct rank *rank)
{
    struct context context = context_open(rank);
    struct context across = context_split(&context, rank->index % 2, -rank->index);
    struct context within = context_split(&context, rank->index / 2, 0);

    context_exercise(&across);
    context_exercise(&within);
    context_close(&across);
    context_close(&within);
    if (rank->index > 0) {
        ncclComm_t comm;
        CHECK_NCCL(ncclCommShrink(context.comm, (int[]){0}, 1, &comm, NULL, NCCL_SHRINK_DEFAULT));
        struct context shrunk = context_adopt(rank, comm);
        context_exercise(&shrunk);
        context_close(&shrunk);
    }
    context_close(&context);
}

Test(nodes, split_along_and_across_them_and_shrink)
{
    layout_run("0011", children_check, 0);
}

/* A call may end while its last message is still on its way. */
static void leaver_check(struct rank *rank)
{
    struct context context = context_open(rank);

    if (rank->index == 1)
        clock_sleep(0.1);
    case_check(&context, &(struct test_case){BROADCAST, ncclUint8, .count = 2 * MIB});
    case_check(&context, &(struct test_case){TRANSFER, ncclUint8, .count = 3 * MIB, .peer = 1});
    if (rank->index == 1 || *(const size_t *)rank->argument)
        context_close(&context);
    else
        job_kill(rank->job, 0);
}

Test(nodes, a_rank_that_has_done_its_part_may_destroy_or_die_at_once)
{
    layout_run("01", leaver_check, true);
    if (device_probe() == DEVICE_HOST)
        layout_run("01", leaver_check, false);
}

static void crowd_check(struct rank *rank)
{
    static const struct test_case tests[] = {
        {ALL_REDUCE, ncclInt64, .count = 3},
        {ALL_REDUCE, ncclFloat32, ncclAvg, .count = 20011},
        {ALL_REDUCE, ncclInt32, ncclAvg, .count = 20011, .in_place = true},
        {REDUCE_SCATTER, ncclUint32, .count = 33},
        {ALL_GATHER, ncclUint8, .count = 100},
    };
    struct context context = context_open(rank);

    for (size_t index = 0; index < LENGTH(tests); index++)
        case_check(&context, &tests[index]);
    context_close(&context);
}

Test(nodes, sixty_four_of_them_reduce)
{
    SKIP_ON_GPU("64 processes on one GPU would take turns for minutes");
    nodes_run(64, 64, crowd_check);
}

/* Rank 0 hears rank 2 at once, and still waits for the second message of rank 1 when rank 2 has left. */
static void heard_check(struct rank *rank)
{
    enum { EVENT_CALLED, EVENT_LEFT };
    const struct test_case test = {ALL_REDUCE, ncclInt32, .count = 4};
    struct context context = context_open(rank);

    case_check(&context, &test);
    struct trial *trial = trial_open(&context, &test);
    rank_barrier(rank);
    if (rank->index == 0) {
        job_await(rank->job, EVENT_CALLED, 2);
        clock_sleep(0.1);
        job_stop(rank->job, 1);
    }
    trial_enqueue(trial);
    job_post(rank->job, EVENT_CALLED);
    if (rank->index == 0) {
        job_await(rank->job, EVENT_LEFT, 1);
        clock_sleep(0.2);
        job_continue(rank->job, 1);
    }
    trial_verify(trial);
    trial_close(trial);
    context_close(&context);
    job_post(rank->job, EVENT_LEFT);
}

Test(nodes, alone_a_rank_that_was_heard_may_leave)
{
    SKIP_ON_HOST("on host a call returns only when it is done");
    layout_run("012", heard_check, 0);
}

/* Rank 0 learns of the mismatch only from a notice, which it ignores if it has counted fewer operations. */
static void count_check(struct rank *rank)
{
    struct test_case test = {ALL_REDUCE, ncclInt32, .count = 4};
    struct context context = context_open(rank);

    for (int round = 0; round < 4; round++) {
        if (rank->index == 0)
            clock_sleep(0.05);
        case_check(&context, &test);
    }
    test.count += rank->index == 1;
    struct trial *trial = trial_open(&context, &test);
    CHECK_REFUSED(outcome_await(&context, trial_call(trial, context.stream)), ncclInvalidUsage, "count");
    CHECK_DEVICE(device_stream_synchronize(context.stream));
    trial_close(trial);
    rank_barrier(rank);
    context_abort(&context);
}

Test(nodes, alone_a_late_rank_hears_of_a_mismatch)
{
    layout_run("0123", count_check, 0);
}
