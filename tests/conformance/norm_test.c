/* ferryAllReduceRmsNorm. */
#include <ferry.h>
#include <math.h>

#include "tests/conformance/conformance.h"
#include "tests/support/reference.h"

TestSuite(norm, .timeout = TEST_SECONDS);

enum { INPUT, RESIDUAL, WEIGHT, RESIDUAL_OUT, NORM_OUT, BUFFERS };
enum { POISON = 0x5a, GUARD = 32 };

#define EPSILON 1e-5f

/* Where the two results go. */
enum placement { APART, IN_PLACE, CROSSED, PLACEMENTS };

struct shape {
    ncclDataType_t type;
    size_t rows, hidden;
    enum placement placement;
    bool is_unaligned; /* on odd ranks */
};

/* One call, and what its buffers held before it. */
struct call {
    struct context *context;
    struct shape shape;
    size_t bytes;
    char *memory[BUFFERS], *buffers[BUFFERS], *host[BUFFERS];
};

/* The elements differ by rank, and those of a row in size, so that the order of a sum shows in its bits. */
static struct call call_open(struct context *context, struct shape shape)
{
    static const int outputs[PLACEMENTS][2] = {
        {RESIDUAL_OUT, NORM_OUT}, {RESIDUAL, INPUT}, {INPUT, RESIDUAL}};
    size_t element = element_format(shape.type)->bytes,
           offset = shape.is_unaligned && context->index % 2 ? element : 0;
    struct call call = {context, shape, .bytes = shape.rows * shape.hidden * element};
    struct random random = random_open(context->trials++ * JOB_MAX_RANKS + (uint64_t)context->index);

    rank_note(context->rank, "%zu rows of %zu in %s", shape.rows, shape.hidden,
              element_format(shape.type)->name);
    for (int at = 0; at < BUFFERS; at++) {
        size_t count = at > WEIGHT ? 0 : at == WEIGHT ? shape.hidden : shape.rows * shape.hidden;
        call.memory[at] = context_take(context, offset + call.bytes + GUARD);
        call.buffers[at] = call.memory[at] + offset;
        CHECK((call.host[at] = malloc(call.bytes + GUARD)));
        memset(call.host[at], POISON, call.bytes + GUARD);
        for (size_t index = 0; index < count; index++) {
            uint64_t bits = random_next(&random);
            double value = (double)(int32_t)bits / (1u << 29) / (1 << (bits >> 61));
            element_write(shape.type, element_encode(shape.type, value), index, call.host[at]);
        }
        context_upload(context, call.buffers[at], call.host[at], call.bytes + GUARD);
    }
    call.buffers[RESIDUAL_OUT] = call.buffers[outputs[shape.placement][0]];
    call.buffers[NORM_OUT] = call.buffers[outputs[shape.placement][1]];
    return call;
}

static void call_close(struct call *call)
{
    for (int at = 0; at < BUFFERS; at++) {
        context_give(call->context, call->memory[at]);
        free(call->host[at]);
    }
}

static ncclResult_t call_make(const struct call *call)
{
    char *const *buffers = call->buffers;

    return ferryAllReduceRmsNorm(buffers[INPUT], buffers[RESIDUAL], buffers[WEIGHT], buffers[RESIDUAL_OUT],
                                 buffers[NORM_OUT], call->shape.rows, call->shape.hidden, EPSILON,
                                 call->shape.type, call->context->comm, call->context->stream);
}

/* Replaces the host's copy of the input by the plain AllReduce's result, which other tests check. */
static void sum_find(struct call *call)
{
    struct context *context = call->context;
    char *sum = context_take(context, call->bytes);

    CHECK_NCCL(ncclAllReduce(call->buffers[INPUT], sum, call->shape.rows * call->shape.hidden,
                             call->shape.type, ncclSum, context->comm, context->stream));
    context_wait(context);
    context_download(context, call->host[INPUT], sum, call->bytes);
    context_give(context, sum);
}

static float value_at(const struct call *call, int buffer, size_t index)
{
    return (float)element_decode(call->shape.type, element_read(call->shape.type, call->host[buffer], index));
}

/* In the order that kernels/norm.h states, for `count` elements from `first`, of which those from `end` are
 * zero. */
static float squares_sum(const struct call *call, size_t first, size_t count, size_t end)
{
    if (first >= end)
        return 0;
    if (count > 1)
        return squares_sum(call, first, count / 2, end) +
               squares_sum(call, first + count / 2, count / 2, end);
    float value = value_at(call, RESIDUAL_OUT, first);
    return value * value;
}

/* Each row by itself, from the sum. */
static void results_compute(struct call *call)
{
    ncclDataType_t type = call->shape.type;
    size_t hidden = call->shape.hidden, part = 16 * KIB / element_format(type)->bytes;

    for (size_t first = 0; first < call->shape.rows * hidden; first += hidden) {
        for (size_t at = first; at < first + hidden; at++)
            element_write(type,
                          element_encode(type, value_at(call, INPUT, at) + value_at(call, RESIDUAL, at)), at,
                          call->host[RESIDUAL_OUT]);
        float total = 0;
        for (size_t at = first; at < first + hidden; at += part)
            total += squares_sum(call, at, part, first + hidden);
        float scale = 1 / sqrtf(total / (float)hidden + EPSILON);
        for (size_t at = 0; at < hidden; at++)
            element_write(type,
                          element_encode(type, value_at(call, RESIDUAL_OUT, first + at) * scale *
                                                   value_at(call, WEIGHT, at)),
                          first + at, call->host[NORM_OUT]);
    }
}

/* They must equal the host's copies, guards included. */
static void outputs_compare(const struct call *call)
{
    size_t element = element_format(call->shape.type)->bytes;
    char *found = malloc(call->bytes + GUARD);

    CHECK(found);
    for (int output = RESIDUAL_OUT; output <= NORM_OUT; output++) {
        CHECK_DEVICE(device_download(found, call->buffers[output], call->bytes + GUARD));
        for (size_t at = 0; at < call->bytes + GUARD; at++)
            CHECKF(found[at] == call->host[output][at], "%s differs in row %zu, at element %zu",
                   output == NORM_OUT ? "normOut" : "residualOut", at / element / call->shape.hidden,
                   at / element % call->shape.hidden);
    }
    free(found);
}

static void call_finish(struct call *call)
{
    results_compute(call);
    context_wait(call->context);
    outputs_compare(call);
    call_close(call);
}

static void shape_check(struct context *context, struct shape shape)
{
    struct call call = call_open(context, shape);

    sum_find(&call);
    CHECK_NCCL(call_make(&call));
    call_finish(&call);
}

/* With two channels, a GPU takes the first of these as LL words, later ones through staging, and the last in
 * two kernels. */
static void shapes_check(struct rank *rank)
{
    static const struct shape shapes[] = {
        {ncclBfloat16, 1, 4096, APART, false},   {ncclFloat16, 3, 1344, IN_PLACE, true},
        {ncclFloat32, 1, 1, CROSSED, false},     {ncclFloat32, 5, 1152, CROSSED, false},
        {ncclBfloat16, 9, 5120, CROSSED, false}, {ncclFloat16, 23, 1001, IN_PLACE, false},
        {ncclFloat32, 3, 4096, APART, true},     {ncclFloat16, 2, 16391, CROSSED, false},
    };
    struct context context = context_open(rank);

    for (size_t index = 0; index < LENGTH(shapes); index++)
        shape_check(&context, shapes[index]);
    context_close(&context);
}

Test(norm, matches_the_reference_at_2_ranks)
{
    setenv("NCCL_MAX_CTAS", "2", 1);
    processes_run(2, shapes_check);
}

Test(norm, matches_the_reference_where_ranks_take_turns)
{
    SKIP_ON_HOST("the host back end has no streams");
    setenv("FERRY_STREAM_WAITS", "always", 1);
    processes_run(2, shapes_check);
}

Test(norm, matches_the_reference_at_3_ranks)
{
    setenv("NCCL_MAX_CTAS", "2", 1);
    setenv("NCCL_ALGO", "allreduce:twoshot", 1);
    processes_run(3, shapes_check);
}

static void random_shapes_check(struct rank *rank)
{
    static const ncclDataType_t types[] = {ncclBfloat16, ncclFloat16, ncclFloat32};
    struct context context = context_open(rank);
    struct random random = random_open((uint64_t)rank->count);

    for (int round = 0; round < 12; round++) {
        size_t hidden = round % 3 ? random_size(&random, 1, 40000) : 4096 * random_between(&random, 1, 4);
        size_t rows = random_size(&random, 1, (on_gpu() ? 1024 : 64) * KIB / (hidden < 1024 ? 1024 : hidden));
        shape_check(&context, (struct shape){types[random_below(&random, LENGTH(types))], rows, hidden,
                                             random_below(&random, PLACEMENTS), round % 4 == 3});
    }
    context_close(&context);
}

Test(norm, takes_any_shape_on_any_number_of_ranks)
{
    static const int counts[] = {1, 2, 4, 7, 8, 10};

    for (size_t index = 0; index < LENGTH(counts); index++)
        processes_run(counts[index], random_shapes_check);
}

Test(norm, takes_any_shape_across_nodes)
{
    nodes_run(2, 3, random_shapes_check);
}

/* A ring adds each part of a buffer in another order. */
static void equal_rows_check(struct rank *rank)
{
    struct context context = context_open(rank);
    struct call call = call_open(&context, (struct shape){ncclFloat32, 6, 9000, APART, false});
    size_t row_bytes = call.bytes / call.shape.rows;

    for (size_t at = row_bytes; at < call.bytes; at += row_bytes)
        for (int input = INPUT; input <= RESIDUAL; input++)
            context_upload(&context, call.buffers[input] + at, call.host[input], row_bytes);
    CHECK_NCCL(call_make(&call));
    context_wait(&context);
    context_download(&context, call.host[NORM_OUT], call.buffers[NORM_OUT], call.bytes);
    CHECK(memcmp(call.host[NORM_OUT], call.host[NORM_OUT] + row_bytes, call.bytes - row_bytes) == 0);
    call_close(&call);
    context_close(&context);
}

Test(norm, equal_rows_stay_equal_when_a_ring_is_selected)
{
    setenv("NCCL_ALGO", "allreduce:ring", 1);
    processes_run(3, equal_rows_check);
}

/* Between the calls a root runs ahead, so they start with a backlog. */
static void replays_check(struct rank *rank)
{
    static const struct shape shapes[] = {{ncclBfloat16, 1, 1024, APART, false},
                                          {ncclFloat16, 18, 512, APART, false},
                                          {ncclFloat32, 1, 8200, APART, false}};
    struct context context = context_open(rank);
    struct call calls[LENGTH(shapes)];
    struct device_graph *graph;
    char *word = context_take(&context, 4);

    for (size_t index = 0; index < LENGTH(calls); index++) {
        calls[index] = call_open(&context, shapes[index]);
        sum_find(&calls[index]);
    }
    CHECK_DEVICE(device_capture_begin(context.stream));
    for (size_t index = 0; index < LENGTH(calls); index++) {
        CHECK_NCCL(ncclBroadcast(word, word, 1, ncclInt32, 0, context.comm, context.stream));
        CHECK_NCCL(call_make(&calls[index]));
    }
    CHECK_DEVICE(device_capture_end(context.stream, &graph));
    for (int replay = 0; replay < 3; replay++) {
        for (struct call *call = calls; call < calls + LENGTH(calls); call++)
            CHECK_DEVICE(device_memset_async(call->buffers[NORM_OUT], POISON, call->bytes, context.stream));
        CHECK_DEVICE(device_graph_launch(graph, context.stream));
    }
    for (size_t index = 0; index < LENGTH(calls); index++)
        call_finish(&calls[index]);
    device_graph_free(graph);
    context_close(&context);
}

Test(norm, replays_from_a_graph)
{
    SKIP_ON_HOST("the host back end has no graphs");
    setenv("NCCL_MAX_CTAS", "2", 1);
    processes_run(3, replays_check);
}

/* The second call's residual is the first one's result, and a broadcast then reads its own. */
static void chain_check(struct rank *rank)
{
    struct context context = context_open(rank), other = context_open(rank);
    struct shape shape = {ncclBfloat16, 2, 1000, APART, false};
    struct call first = call_open(&context, shape), second = call_open(&context, shape);
    char *copy = context_take(&context, second.bytes + GUARD);

    sum_find(&first);
    sum_find(&second);
    results_compute(&first);
    memcpy(second.host[RESIDUAL], first.host[RESIDUAL_OUT], first.bytes);
    second.buffers[RESIDUAL] = first.buffers[RESIDUAL_OUT];

    /* Ranks may group their calls differently. */
    if (rank->index == 0)
        CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(element_sum(&context, ncclInt32));
    CHECK_NCCL(call_make(&first));
    CHECK_NCCL(call_make(&second));
    CHECK_NCCL(ncclBroadcast(second.buffers[RESIDUAL_OUT], copy, second.bytes, ncclUint8, 0, other.comm,
                             context.stream));
    if (rank->index == 0)
        CHECK_NCCL(ncclGroupEnd());

    if (rank->index == 0)
        second.buffers[RESIDUAL_OUT] = copy;
    CHECK_DEVICE(device_memset_async(copy + second.bytes, POISON, GUARD, context.stream));
    call_finish(&second);
    call_finish(&first);
    context_close(&other);
    context_close(&context);
}

Test(norm, calls_of_a_group_see_earlier_results)
{
    processes_run(2, chain_check);
}

static void one_thread_check(struct rank *rank)
{
    enum { RANKS = 2 };
    int devices[RANKS];
    ncclComm_t comms[RANKS];
    struct context contexts[RANKS];
    struct call calls[RANKS];

    for (int index = 0; index < RANKS; index++)
        devices[index] = context_choose_device(index);
    CHECK_NCCL(ncclCommInitAll(comms, RANKS, devices));
    for (size_t hidden = 100; hidden <= 10000; hidden *= 100) {
        for (int index = 0; index < RANKS; index++) {
            CHECK_DEVICE(device_set(devices[index]));
            if (hidden == 100)
                contexts[index] = context_adopt(rank, comms[index]);
            calls[index] =
                call_open(&contexts[index], (struct shape){ncclFloat32, 1, hidden, IN_PLACE, false});
        }
        for (size_t at = 0; at < hidden; at++)
            ((float *)calls[1].host[INPUT])[at] = ((float *)calls[0].host[INPUT])[at] +=
                ((float *)calls[1].host[INPUT])[at];
        CHECK_NCCL(ncclGroupStart());
        for (int index = 0; index < RANKS; index++)
            CHECK_NCCL(call_make(&calls[index]));
        CHECK_NCCL(ncclGroupEnd());
        for (int index = 0; index < RANKS; index++) {
            CHECK_DEVICE(device_set(devices[index]));
            call_finish(&calls[index]);
        }
    }
    for (int index = 0; index < RANKS; index++)
        context_close(&contexts[index]);
}

Test(norm, one_thread_drives_all_ranks_in_a_group)
{
    job_run_on(1, 1, one_thread_check, NULL);
}

static void refusal_check(struct call call, int buffer, void *address, const char *text)
{
    call.buffers[buffer] = address;
    CHECK_REFUSED(call_make(&call), ncclInvalidArgument, text);
}

static void arguments_check(struct rank *rank)
{
    struct context context = context_open(rank);
    struct call call = call_open(&context, (struct shape){ncclFloat32, 2, 8, APART, false}), bad = call;
    char *const *buffers = call.buffers;

    refusal_check(call, INPUT, NULL, "sendbuff is NULL");
    refusal_check(call, WEIGHT, NULL, "weight is NULL");
    refusal_check(call, RESIDUAL, buffers[RESIDUAL] + 2, "not aligned");
    refusal_check(call, NORM_OUT, buffers[RESIDUAL_OUT], "residualOut overlaps normOut");
    refusal_check(call, NORM_OUT, buffers[INPUT] + 4, "normOut overlaps sendbuff");
    refusal_check(call, RESIDUAL_OUT, buffers[WEIGHT], "residualOut overlaps weight");
    bad.shape.type = ncclFloat64;
    CHECK_REFUSED(call_make(&bad), ncclInvalidArgument, "datatype 8");
    bad.shape = (struct shape){ncclFloat32, .rows = 1ull << 32, .hidden = 1ull << 32};
    CHECK_REFUSED(call_make(&bad), ncclInvalidArgument, "more than any memory holds");
    CHECK_REFUSED(
        ferryAllReduceRmsNorm(NULL, NULL, NULL, NULL, NULL, 1, 1, NAN, ncclFloat32, context.comm, NULL),
        ncclInvalidArgument, "epsilon");
    CHECK_REFUSED(ferryAllReduceRmsNorm(NULL, NULL, NULL, NULL, NULL, 1, 1, 0, ncclFloat32, NULL, NULL),
                  ncclInvalidArgument, "NULL");
    CHECK_NCCL(ferryAllReduceRmsNorm(NULL, NULL, NULL, NULL, NULL, 0, 8, 0, ncclFloat32, context.comm, NULL));

    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(call_make(&call));
    CHECK_NCCL(ncclSend(buffers[INPUT], 1, ncclFloat32, 1 - rank->index, context.comm, context.stream));
    CHECK_REFUSED(ncclGroupEnd(), ncclInvalidUsage, "cannot share a group with sends");

    outputs_compare(&call);
    sum_find(&call);
    CHECK_NCCL(call_make(&call));
    call_finish(&call);
    context_close(&context);
}

Test(norm, bad_arguments_are_refused_and_change_nothing)
{
    processes_run(2, arguments_check);
}

/* Rank 0 makes the call, and the other ranks do something else. */
static const struct failure {
    struct shape shape;
    enum { OTHER_SHAPE, PLAIN_SUM, LEAVES } peers;
    size_t rows, hidden;
    const char *text;
} failures[] = {
    {{ncclBfloat16, .rows = 2, .hidden = 64}, OTHER_SHAPE, 1, 128, "hidden size"},
    {{ncclBfloat16, .rows = 8, .hidden = 2048}, OTHER_SHAPE, 1, 2048, "count"},
    {{ncclFloat32, .rows = 1, .hidden = 9000}, PLAIN_SUM, 1, 9000, "AllReduceRmsNorm"},
    {{ncclFloat16, .rows = 1, .hidden = 2048}, LEAVES, 1, 64, "destroyed the communicator"},
    {{ncclFloat16, .rows = 8, .hidden = 2048}, LEAVES, 1, 64, "destroyed the communicator"},
    {{ncclFloat32, .rows = 1, .hidden = 9000}, LEAVES, 1, 64, "destroyed the communicator"},
};

/* Nodes do not compare the hidden size. */
static void failures_check(struct rank *rank)
{
    for (const struct failure *failure = failures + job_spans_nodes(rank->job);
         failure < failures + LENGTH(failures); failure++) {
        struct context context = context_open(rank);
        struct shape other = {failure->shape.type, .rows = failure->rows, .hidden = failure->hidden};
        struct call call = call_open(&context, rank->index ? other : failure->shape);

        if (rank->index && failure->peers == LEAVES) {
            CHECK_NCCL(ncclCommDestroy(context.comm));
            context.comm = NULL;
        } else {
            ncclResult_t result = rank->index && failure->peers == PLAIN_SUM
                                      ? ncclAllReduce(call.buffers[INPUT], call.buffers[INPUT], other.hidden,
                                                      other.type, ncclSum, context.comm, context.stream)
                                      : call_make(&call);
            CHECK_REFUSED(outcome_await(&context, result),
                          failure->peers == LEAVES ? ncclRemoteError : ncclInvalidUsage, NULL);
            /* A rank that learns of a mismatch from its peer has no details. */
            CHECKF(strstr(ncclGetLastError(NULL), failure->text) ||
                       strstr(ncclGetLastError(NULL), "reports the details"),
                   "%s", ncclGetLastError(NULL));
            CHECK_DEVICE(device_stream_synchronize(context.stream));
            outputs_compare(&call);
        }
        rank_barrier(rank);
        call_close(&call);
        if (context.comm)
            context_abort(&context);
        else
            context_close(&context);
    }
}

Test(norm, a_failure_ends_it_and_nothing_is_written)
{
    setenv("NCCL_MAX_CTAS", "2", 1);
    job_run_on(1, 3, failures_check, NULL);
    job_run_on(2, 2, failures_check, NULL);
}
