/* Calls that differ between ranks and still match. */
#include "tests/conformance/conformance.h"

TestSuite(matching, .timeout = TEST_SECONDS);

enum { POISON = 0xa5 };

static uint8_t byte_of(int rank, size_t at)
{
    return (uint8_t)(at * 7 + at / 251 + (size_t)rank * 31);
}

static void bytes_upload(struct context *context, uint8_t *to, size_t bytes, bool poison)
{
    uint8_t *host = malloc(bytes + 1);

    CHECK(host);
    for (size_t at = 0; at < bytes; at++)
        host[at] = poison ? POISON : byte_of(context->index, at);
    context_upload(context, to, host, bytes);
    free(host);
}

/* `from` holds `bytes` of the data of `rank`, from its offset `first` on, and then `guard` bytes of poison.
 */
static void bytes_verify(struct context *context, const uint8_t *from, size_t bytes, size_t guard, int rank,
                         size_t first)
{
    uint8_t *host = malloc(bytes + guard + 1);

    CHECK(host);
    context_wait(context);
    context_download(context, host, from, bytes + guard);
    for (size_t at = 0; at < bytes + guard; at++)
        CHECKF(host[at] == (at < bytes ? byte_of(rank, first + at) : POISON), "byte %zu of %zu is wrong", at,
               bytes);
    free(host);
}

/* The rank that counts bytes has odd addresses. */
static void types_check(struct context *context, size_t bytes)
{
    static const struct {
        ncclDataType_t type;
        size_t size;
    } types[] = {{ncclBfloat16, 2}, {ncclUint8, 1}, {ncclFloat64, 8}};
    ncclDataType_t type = types[context->index].type;
    size_t count = bytes / types[context->index].size, all = bytes * LENGTH(types),
           own = bytes * context->index;
    uint8_t *memory = context_take(context, 2 * all + 1), *in = memory + (type == ncclUint8), *out = in + all;
    ncclComm_t comm = context->comm;
    void *stream = context->stream;

    bytes_upload(context, in, all, false);
    CHECK_NCCL(ncclBroadcast(in, out, count, type, 1, comm, stream));
    bytes_verify(context, out, bytes, 0, 1, 0);
    CHECK_NCCL(ncclScatter(in, out, count, type, 2, comm, stream));
    bytes_verify(context, out, bytes, 0, 2, own);
    CHECK_NCCL(ncclAllGather(in, out, count, type, comm, stream));
    for (int rank = 0; rank < context->count; rank++)
        bytes_verify(context, out + bytes * rank, bytes, 0, rank, 0);
    CHECK_NCCL(ncclAlltoAll(in, out, count, type, comm, stream));
    for (int rank = 0; rank < context->count; rank++)
        bytes_verify(context, out + bytes * rank, bytes, 0, rank, own);
    CHECK_NCCL(ncclGather(in, out, count, type, 1, comm, stream));
    for (int rank = 0; rank < context->count && context->index == 1; rank++)
        bytes_verify(context, out + bytes * rank, bytes, 0, rank, 0);
    context_wait(context);
    context_give(context, memory);
}

static void empty_calls_check(struct context *context)
{
    ncclComm_t comm = context->comm;
    void *stream = context->stream;

    for (int grouped = 0; grouped < 2 && context->index == 1; grouped++) {
        CHECK_NCCL(grouped ? ncclGroupStart() : ncclSuccess);
        CHECK_NCCL(ncclAllReduce(NULL, NULL, 0, ncclFloat32, ncclSum, comm, stream));
        CHECK_NCCL(ncclReduce(NULL, NULL, 0, ncclFloat32, ncclSum, 0, comm, stream));
        CHECK_NCCL(ncclReduceScatter(NULL, NULL, 0, ncclFloat32, ncclSum, comm, stream));
        CHECK_NCCL(ncclAllGather(NULL, NULL, 0, ncclFloat32, comm, stream));
        CHECK_NCCL(ncclBroadcast(NULL, NULL, 0, ncclFloat32, 0, comm, stream));
        CHECK_NCCL(ncclGather(NULL, NULL, 0, ncclFloat32, 0, comm, stream));
        CHECK_NCCL(ncclScatter(NULL, NULL, 0, ncclFloat32, 0, comm, stream));
        CHECK_NCCL(ncclAlltoAll(NULL, NULL, 0, ncclFloat32, comm, stream));
        CHECK_NCCL(grouped ? ncclGroupEnd() : ncclSuccess);
    }
    context_wait(context);
    rank_barrier(context->rank);
    context_exercise(context);
}

static void calls_check(struct rank *rank)
{
    struct context context = context_open(rank);

    for (size_t bytes = 8; bytes < 4 * MIB; bytes = bytes * 20 + 8)
        types_check(&context, bytes);
    empty_calls_check(&context);
    context_close(&context);
}

Test(matching, copies_may_differ_in_type_and_empty_collectives_may_be_skipped)
{
    for (int nodes = 1; nodes <= 2; nodes++)
        nodes_run(nodes, 3, calls_check);
}

/* Each rank sends to the next, and to itself. */
static void sizes_check(struct rank *rank)
{
    static const size_t sizes[] = {0, 4, 8, 5000, 3 * MIB + 1};
    enum { ROOM = 4 << 20, GUARD = 300 };
    struct context context = context_open(rank);
    uint8_t *in;
    void *handle = NULL;

    CHECK_NCCL(ncclMemAlloc((void **)&in, (size_t)2 * ROOM));
    bytes_upload(&context, in, ROOM, false);
    for (size_t round = 0; round < 3 * LENGTH(sizes) * LENGTH(sizes); round++) {
        size_t sent = sizes[round % LENGTH(sizes)], room = sizes[round / LENGTH(sizes) % LENGTH(sizes)];
        size_t moved = sent < room ? sent : room, pass = round / LENGTH(sizes) / LENGTH(sizes);
        int distance = pass != 0, from = (rank->index + rank->count - distance) % rank->count;
        if (pass == 2 && !handle)
            CHECK_NCCL(ncclCommRegister(context.comm, in, (size_t)2 * ROOM, &handle));
        bytes_upload(&context, in + ROOM, room + GUARD, true);
        CHECK_NCCL(ncclGroupStart());
        CHECK_NCCL(ncclSend(in, sent, ncclUint8, (rank->index + distance) % rank->count, context.comm,
                            context.stream));
        CHECK_NCCL(ncclRecv(in + ROOM, room, ncclUint8, from, context.comm, context.stream));
        CHECK_NCCL(ncclGroupEnd());
        bytes_verify(&context, in + ROOM, moved, room + GUARD - moved, from, 0);
    }
    context_exercise(&context);
    context_close(&context);
    CHECK_NCCL(ncclMemFree(in));
}

Test(matching, a_setting_lets_a_transfer_move_the_shorter_of_its_ends)
{
    setenv("FERRY_ALLOW_SIZE_MISMATCH", "1", 1);
    nodes_run(2, 3, sizes_check);
}
