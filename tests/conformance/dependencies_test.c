/* Calls of one group that depend on each other through memory. Each rank works out every rank's memory by
 * running the calls one after another. */
#include "tests/conformance/conformance.h"

#include "tests/support/brief.h"

TestSuite(dependencies, .timeout = TEST_SECONDS);

enum { MAX_RANKS = 4, BUFFERS = 4, MAX_CALLS = 12 };

enum call_kind { SUM, SUM_SCATTER, GATHER_ALL, SPREAD, SWAP, GATHER_ONE, ROTATE, SELF_COPY, CALL_KINDS };

/* Buffers have a block of `count` words for each rank, and are named by their index. */
struct call {
    enum call_kind kind;
    int in, out, root;
    int comm; /* 0 or 1: both have all ranks in the same order */
};

struct program {
    size_t count;
    struct call calls[MAX_CALLS];
    size_t call_count;
};

static void call_model(const struct call *call, size_t count, int ranks, uint32_t *const memory[])
{
    size_t words = count * (size_t)ranks;
    uint32_t *inputs = calloc(words * (size_t)ranks, sizeof *inputs);

    CHECK(inputs);
    for (int rank = 0; rank < ranks; rank++)
        memcpy(inputs + words * rank, memory[rank] + words * call->in, words * sizeof *inputs);
    for (int rank = 0; rank < ranks; rank++) {
        uint32_t *out = memory[rank] + words * call->out;
        for (size_t at = 0; at < (call->kind == SUM_SCATTER ? count : words); at++) {
            const uint32_t *block_owner = inputs + words * (at / count);
            if (call->kind == SUM || call->kind == SUM_SCATTER) {
                out[at] = 0;
                for (int other = 0; other < ranks; other++)
                    out[at] += inputs[words * other + at + (call->kind == SUM ? 0 : count * rank)];
            } else if (call->kind == GATHER_ALL || (call->kind == GATHER_ONE && rank == call->root)) {
                out[at] = block_owner[at % count];
            } else if (call->kind == SWAP) {
                out[at] = block_owner[count * rank + at % count];
            } else if (call->kind != GATHER_ONE) {
                int from = call->kind == SPREAD   ? call->root
                           : call->kind == ROTATE ? (rank + 1) % ranks
                                                  : rank;
                out[at] = inputs[words * from + at];
            }
        }
    }
    free(inputs);
}

static ncclResult_t call_make(const struct call *call, size_t count, struct context *context,
                              uint32_t *memory)
{
    int rank = context->index, ranks = context->count;
    size_t words = count * (size_t)ranks;
    uint32_t *in = memory + words * call->in, *out = memory + words * call->out;
    ncclComm_t comm = context->comm;
    void *stream = context->stream;

    switch (call->kind) {
    case SUM:
        return ncclAllReduce(in, out, words, ncclUint32, ncclSum, comm, stream);
    case SUM_SCATTER:
        return ncclReduceScatter(in, out, count, ncclUint32, ncclSum, comm, stream);
    case GATHER_ALL:
        return ncclAllGather(in, out, count, ncclUint32, comm, stream);
    case SPREAD:
        return ncclBroadcast(in, out, words, ncclUint32, call->root, comm, stream);
    case SWAP:
        return ncclAlltoAll(in, out, count, ncclUint32, comm, stream);
    case GATHER_ONE:
        return ncclGather(in, out, count, ncclUint32, call->root, comm, stream);
    default:
        CHECK_NCCL(
            ncclRecv(out, words, ncclUint32, call->kind == ROTATE ? (rank + 1) % ranks : rank, comm, stream));
        return ncclSend(in, words, ncclUint32, call->kind == ROTATE ? (rank + ranks - 1) % ranks : rank, comm,
                        stream);
    }
}

/* On a GPU the group is also replayed from a graph, if it uses one stream. */
static void program_check(const struct program *program, struct context *const contexts[2], bool registers)
{
    struct context *context = contexts[0];
    size_t words = program->count * (size_t)context->count * BUFFERS, bytes = words * sizeof(uint32_t);
    uint32_t *model[MAX_RANKS] = {0}, *device, *got = malloc(bytes);
    bool captures = on_gpu() && contexts[0] == contexts[1] && program->call_count % 2;
    struct device_graph *graph = NULL;
    void *handle = NULL;

    for (int rank = 0; rank < context->count; rank++) {
        CHECK(got && (model[rank] = malloc(bytes)));
        for (size_t at = 0; at < words; at++)
            model[rank][at] = (uint32_t)(at * 2654435761u) ^ (uint32_t)(rank + 1) * 40503;
    }
    if (registers && !on_gpu())
        CHECK_NCCL(ncclMemAlloc((void **)&device, bytes));
    else
        device = context_take(context, bytes);
    if (registers)
        CHECK_NCCL(ncclCommRegister(context->comm, device, bytes, &handle));
    context_upload(context, device, model[context->index], bytes);

    CHECK_DEVICE(!captures || device_capture_begin(context->stream));
    CHECK_NCCL(ncclGroupStart());
    for (const struct call *call = program->calls; call < program->calls + program->call_count; call++)
        CHECK_NCCL(call_make(call, program->count, contexts[call->comm], device));
    CHECK_NCCL(ncclGroupEnd());
    CHECK_DEVICE(!captures || device_capture_end(context->stream, &graph));
    for (int round = 0; round < 1 + captures; round++) {
        CHECK_DEVICE(!captures || device_graph_launch(graph, context->stream));
        for (size_t at = 0; at < program->call_count; at++)
            call_model(&program->calls[at], program->count, context->count, model);
    }
    context_wait(contexts[1]);
    context_wait(context);
    context_download(context, got, device, bytes);
    for (size_t at = 0; at < words; at++)
        CHECKF(got[at] == model[context->index][at], "word %zu of buffer %zu is %u, not %u",
               at % (words / BUFFERS), at / (words / BUFFERS), got[at], model[context->index][at]);

    device_graph_free(graph);
    CHECK_NCCL(ncclCommDeregister(context->comm, handle));
    if (registers && !on_gpu())
        CHECK_NCCL(ncclMemFree(device));
    else
        context_give(context, device);
    for (int rank = 0; rank < context->count; rank++)
        free(model[rank]);
    free(got);
}

/* Transfers are not ordered among themselves, so two that conflict have a collective on both buffers between.
 */
static struct program program_draw(struct random *random, int ranks, bool two_comms)
{
    struct program program = {.count = random_size(random, 1, 40000)};
    size_t wanted = 2 + random_below(random, MAX_CALLS - 3);

    while (program.call_count < wanted) {
        struct call call = {.kind = random_below(random, two_comms ? ROTATE : CALL_KINDS),
                            .in = (int)random_below(random, BUFFERS),
                            .root = (int)random_below(random, ranks),
                            .comm = two_comms && random_below(random, 2)};
        call.out = (call.in + (call.kind != SUM) + (int)random_below(random, BUFFERS - 1)) % BUFFERS;
        program.calls[program.call_count++] = call;
        if (call.kind >= ROTATE) {
            program.calls[program.call_count++] = (struct call){SUM, .in = call.in, .out = call.in};
            program.calls[program.call_count++] = (struct call){SUM, .in = call.out, .out = call.out};
        }
    }
    return program;
}

static void programs_check(struct rank *rank)
{
    struct context first = context_open(rank), second = context_split(&first, 0, rank->index);
    struct context *const one[] = {&first, &first}, *const two[] = {&first, &second};
    struct random random = random_open(0);

    for (int round = 0; round < rounds_of(60); round++) {
        struct program program = program_draw(&random, rank->count, round % 3 == 2);
        rank_note(rank, "running random group %d", round);
        program_check(&program, round % 3 == 2 ? two : one, round % 4 == 3);
    }
    rank_note(rank, "passing a sum on through another communicator, and summing that");
    program_check(
        &(struct program){30000, {{SUM, .out = 1}, {ROTATE, 1, 2, .comm = 1}, {SUM, 2, .out = 3}}, 3}, two,
        false);
    context_close(&second);
    context_close(&first);
}

Test(dependencies, give_the_results_of_call_order_on_one_node)
{
    nodes_run(1, 3, programs_check);
}

Test(dependencies, give_the_results_of_call_order_across_nodes)
{
    nodes_run(2, 4, programs_check);
}

/* No order of whole calls satisfies these groups. */
static void cycles_check(struct rank *rank)
{
    struct context first = context_open(rank), second = context_split(&first, 0, rank->index);
    uint32_t *words = context_take(&first, 2 * sizeof *words);

    for (int apart = 0; apart < 2; apart++) {
        ncclComm_t comm = apart ? second.comm : first.comm;
        CHECK_NCCL(ncclGroupStart());
        CHECK_NCCL(ncclRecv(words, 1, ncclUint32, rank->index, comm, first.stream));
        CHECK_NCCL(ncclAllReduce(words, words + 1, 1, ncclUint32, ncclSum, first.comm, first.stream));
        CHECK_NCCL(ncclSend(words + 1, 1, ncclUint32, rank->index, comm, first.stream));
        CHECK_REFUSED(ncclGroupEnd(), ncclInvalidUsage, "memory");
    }
    context_give(&first, words);
    context_exercise(&first);
    context_close(&second);
    context_close(&first);
}

Test(dependencies, that_form_a_cycle_are_refused)
{
    processes_run(2, cycles_check);
}

/* Only the root's calls depend on each other, so rank 1 is already in the broadcast when the sum fails. */
static void failed_first_check(struct rank *rank)
{
    struct context all = context_open(rank), pair = context_split(&all, rank->index / 2, rank->index);
    uint32_t words[3] = {0};
    ncclResult_t state;

    rank_barrier(rank);
    if (rank->index == 2) {
        CHECK_NCCL(ncclCommDestroy(all.comm));
        all.comm = NULL;
    } else {
        CHECK_NCCL(ncclGroupStart());
        CHECK_NCCL(ncclReduce(words, words + 1, 1, ncclUint32, ncclSum, 0, all.comm, NULL));
        CHECK_NCCL(ncclBroadcast(words + 1, words + 2, 1, ncclUint32, 0, pair.comm, NULL));
        rank_barrier(rank);
        CHECK_REFUSED(ncclGroupEnd(), ncclRemoteError, "rank ");
        CHECK_NCCL(ncclCommGetAsyncError(pair.comm, &state));
        CHECK_REFUSED(state, ncclRemoteError, "skipped");
    }
    if (rank->index == 2)
        rank_barrier(rank);
    rank_barrier(rank);
    CHECK_NCCL(ncclCommAbort(pair.comm));
    CHECK_NCCL(ncclCommAbort(all.comm));
    pair.comm = all.comm = NULL;
    context_close(&pair);
    context_close(&all);
}

Test(dependencies, on_a_failed_call_fail_the_peers_that_wait)
{
    SKIP_ON_GPU("on a GPU all calls are enqueued before any fails");
    for (int nodes = 1; nodes <= 3; nodes += 2)
        nodes_run(nodes, 3, failed_first_check);
}

/* Rank 0's calls on both communicators come before any of rank 1's, and only rank 0's depend on each other.
 */
static void one_thread_check(struct rank *rank)
{
    enum { COUNT = 50000 };
    static uint32_t host[COUNT];
    int devices[2] = {context_choose_device(0), context_choose_device(1)};
    ncclComm_t comms[2][2];
    uint32_t *buffers[2];
    void *streams[2];

    (void)rank;
    for (size_t at = 0; at < COUNT; at++)
        host[at] = (uint32_t)at;
    for (int index = 0; index < 2; index++) {
        CHECK_NCCL(ncclCommInitAll(comms[index], 2, devices));
        CHECK_DEVICE(device_set(devices[index]) && device_stream_create(&streams[index]) &&
                     device_alloc(3 * sizeof host, (void **)&buffers[index]) &&
                     device_upload(buffers[index], host, sizeof host));
    }
    CHECK_NCCL(ncclGroupStart());
    for (int index = 0; index < 2; index++) {
        uint32_t *start = buffers[index], *middle = start + COUNT, *end = middle + COUNT;
        CHECK_NCCL(ncclAllReduce(start, middle, COUNT, ncclUint32, ncclSum, comms[0][index], streams[index]));
        CHECK_NCCL(ncclAllReduce(index ? start : middle, end, COUNT, ncclUint32, ncclSum, comms[1][index],
                                 streams[index]));
    }
    CHECK_NCCL(ncclGroupEnd());
    for (int index = 0; index < 2; index++) {
        CHECK_DEVICE(device_set(devices[index]) && device_stream_synchronize(streams[index]) &&
                     device_download(host, buffers[index] + (size_t)2 * COUNT, sizeof host));
        for (size_t at = 0; at < COUNT; at++)
            CHECK_EQ(host[at], 3 * at);
    }
    for (int index = 0; index < 2; index++) {
        CHECK_NCCL(ncclCommDestroy(comms[0][index]));
        CHECK_NCCL(ncclCommDestroy(comms[1][index]));
        device_free(buffers[index]);
        device_stream_free(streams[index]);
    }
}

Test(dependencies, hold_when_one_thread_drives_several_ranks)
{
    processes_run(1, one_thread_check);
}

static void put_check(struct rank *rank)
{
    enum { COUNT = 4096 };
    static uint32_t host[COUNT];
    struct context context = context_open(rank);
    int peer = 1 - rank->index;
    ncclWindow_t window;
    uint32_t *memory;

    for (size_t at = 0; at < COUNT; at++)
        host[at] = (uint32_t)at;
    CHECK_NCCL(ncclMemAlloc((void **)&memory, 2 * sizeof host));
    CHECK_NCCL(ncclCommWindowRegister(context.comm, memory, 2 * sizeof host, &window, 0));
    context_upload(&context, memory, host, sizeof host);
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(ncclAllReduce(memory, memory, COUNT, ncclUint32, ncclSum, context.comm, context.stream));
    CHECK_NCCL(ncclPutSignal(memory, COUNT, ncclUint32, peer, window, sizeof host, 0, 0, 0, context.comm,
                             context.stream));
    CHECK_NCCL(
        ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1, .peer = peer}, context.comm, context.stream));
    CHECK_NCCL(ncclGroupEnd());
    context_download(&context, host, memory + COUNT, sizeof host);
    for (size_t at = 0; at < COUNT; at++)
        CHECK_EQ(host[at], 2 * at);
    rank_barrier(rank);
    context_close(&context);
    CHECK_NCCL(ncclMemFree(memory));
}

Test(dependencies, hold_between_a_collective_and_a_put)
{
    processes_run(2, put_check);
}

static void scalar_check(struct rank *rank)
{
    enum { COUNT = 64 * KIB };
    static float host[COUNT];
    struct context context = context_open(rank);
    float *scalar = context_take(&context, sizeof *scalar), *values = context_take(&context, sizeof host);
    ncclRedOp_t op;

    for (size_t at = 0; at < COUNT; at++)
        host[at] = 1;
    context_upload(&context, scalar, host, sizeof *scalar);
    context_upload(&context, values, host, sizeof host);
    CHECK_NCCL(ncclRedOpCreatePreMulSum(&op, scalar, ncclFloat32, ncclScalarDevice, context.comm));
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(ncclAllReduce(scalar, scalar, 1, ncclFloat32, ncclSum, context.comm, context.stream));
    CHECK_NCCL(ncclAllReduce(values, values, COUNT, ncclFloat32, op, context.comm, context.stream));
    CHECK_NCCL(ncclGroupEnd());
    context_download(&context, host, values, sizeof host);
    for (size_t at = 0; at < COUNT; at++)
        CHECK_EQ((int)host[at], 4);
    CHECK_NCCL(ncclRedOpDestroy(op, context.comm));
    context_close(&context);
}

Test(dependencies, hold_for_a_scalar_that_an_earlier_call_writes)
{
    processes_run(2, scalar_check);
}
