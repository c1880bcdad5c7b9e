/* How each collective is called, and how large its buffers are. */
#include "tests/bench/collective.h"

#include "tests/bench/team.h"

#define BUFFERS(call) (call)->input, (call)->output, (call)->shape.count, (call)->shape.type
#define QUEUE(call) (call)->library->comm, (call)->stream

const struct type types[ncclNumTypes] = {
    [ncclInt8] = {"int8", 1, 0},         [ncclUint8] = {"uint8", 1, 0},
    [ncclInt32] = {"int32", 4, 0},       [ncclUint32] = {"uint32", 4, 0},
    [ncclInt64] = {"int64", 8, 0},       [ncclUint64] = {"uint64", 8, 0},
    [ncclFloat16] = {"half", 2, 11},     [ncclFloat32] = {"float", 4, 24},
    [ncclFloat64] = {"double", 8, 53},   [ncclBfloat16] = {"bfloat16", 2, 8},
    [ncclFloat8e4m3] = {"f8e4m3", 1, 4}, [ncclFloat8e5m2] = {"f8e5m2", 1, 3},
};

const char *const operator_names[OPERATORS] = {
    [ncclSum] = "sum", [ncclProd] = "prod", [ncclMax] = "max",
    [ncclMin] = "min", [ncclAvg] = "avg",   [OPERATOR_MULSUM] = "mulsum",
};

static void block_send(const struct call *call, int block, int peer)
{
    CALL(call->library, ncclSend, call->input + (size_t)block * shape_block_bytes(&call->shape),
         call->shape.count, call->shape.type, peer, QUEUE(call));
}

static void block_receive(const struct call *call, int block, int peer)
{
    CALL(call->library, ncclRecv, call->output + (size_t)block * shape_block_bytes(&call->shape),
         call->shape.count, call->shape.type, peer, QUEUE(call));
}

/* AlltoAll, Gather or Scatter for a library that is too old to have them. */
static void blocks_exchange(const struct call *call)
{
    const struct collective *collective = call->shape.collective;
    int root = call->shape.root;
    CALL(call->library, ncclGroupStart, );
    for (int peer = 0; peer < team.size; peer++) {
        if (root < 0 || root == (collective->to_root ? peer : team.rank))
            block_send(call, collective->divides_input ? peer : 0, peer);
        if (root < 0 || root == (collective->to_root ? team.rank : peer))
            block_receive(call, collective->divides_output ? peer : 0, peer);
    }
    CALL(call->library, ncclGroupEnd, );
}

static void all_reduce(const struct call *call)
{
    CALL(call->library, ncclAllReduce, BUFFERS(call), call->op, QUEUE(call));
}

static void all_gather(const struct call *call)
{
    CALL(call->library, ncclAllGather, BUFFERS(call), QUEUE(call));
}

static void reduce_scatter(const struct call *call)
{
    CALL(call->library, ncclReduceScatter, BUFFERS(call), call->op, QUEUE(call));
}

static void alltoall(const struct call *call)
{
    if (call->library->ncclAlltoAll)
        CALL(call->library, ncclAlltoAll, BUFFERS(call), QUEUE(call));
    else
        blocks_exchange(call);
}

static void sendrecv(const struct call *call)
{
    CALL(call->library, ncclGroupStart, );
    block_send(call, 0, (team.rank + 1) % team.size);
    block_receive(call, 0, (team.rank + team.size - 1) % team.size);
    CALL(call->library, ncclGroupEnd, );
}

static void send(const struct call *call)
{
    CALL(call->library, ncclGroupStart, );
    if (team.rank == 0)
        block_send(call, 0, team.size - 1);
    if (team.rank == team.size - 1)
        block_receive(call, 0, 0);
    CALL(call->library, ncclGroupEnd, );
}

static void broadcast(const struct call *call)
{
    CALL(call->library, ncclBroadcast, BUFFERS(call), call->shape.root, QUEUE(call));
}

static void reduce(const struct call *call)
{
    CALL(call->library, ncclReduce, BUFFERS(call), call->op, call->shape.root, QUEUE(call));
}

static void gather(const struct call *call)
{
    if (call->library->ncclGather)
        CALL(call->library, ncclGather, BUFFERS(call), call->shape.root, QUEUE(call));
    else
        blocks_exchange(call);
}

static void scatter(const struct call *call)
{
    if (call->library->ncclScatter)
        CALL(call->library, ncclScatter, BUFFERS(call), call->shape.root, QUEUE(call));
    else
        blocks_exchange(call);
}

const struct collective collectives[COLLECTIVES] = {
    {"all_reduce", all_reduce, .reduces = true, .bus_passes = 2},
    {"all_gather", all_gather, .divides_output = true, .bus_passes = 1},
    {"reduce_scatter", reduce_scatter, .reduces = true, .divides_input = true, .bus_passes = 1},
    {"alltoall", alltoall, .divides_input = true, .divides_output = true, .out_of_place_only = true,
     .bus_passes = 1},
    {"sendrecv", sendrecv, .out_of_place_only = true},
    {"broadcast", broadcast, .from_root = true},
    {"reduce", reduce, .reduces = true, .to_root = true},
    {"gather", gather, .divides_output = true, .to_root = true, .bus_passes = 1},
    {"scatter", scatter, .divides_input = true, .from_root = true, .bus_passes = 1},
    [COLLECTIVE_SEND] = {"send", send, .first_to_last = true, .out_of_place_only = true},
};

static bool shape_is_divided(const struct shape *shape)
{
    return shape->collective->divides_input || shape->collective->divides_output;
}

static size_t shape_blocks(const struct shape *shape)
{
    return (size_t)shape->group * (shape_is_divided(shape) ? (size_t)team.size : 1);
}

size_t shape_count(const struct shape *shape, size_t bytes)
{
    size_t blocks = shape_blocks(shape);
    return (shape_is_divided(shape) || blocks > 1 ? bytes / blocks / 16 * 16 : bytes) /
           types[shape->type].size;
}

size_t shape_block_bytes(const struct shape *shape)
{
    return shape->count * types[shape->type].size;
}

size_t shape_bytes(const struct shape *shape)
{
    return shape_block_bytes(shape) * shape_blocks(shape);
}

double shape_bus_factor(const struct shape *shape)
{
    int passes = shape->collective->bus_passes;
    return passes ? passes * (team.size - 1.0) / team.size : 1;
}

void call_place(struct call *call, enum place place, char *input, char *output)
{
    const struct collective *collective = call->shape.collective;
    size_t skew = (size_t)options.unalign * types[call->shape.type].size;
    size_t own_block = place == IN_PLACE ? (size_t)team.rank * shape_block_bytes(&call->shape) : 0;
    call->input = (place == IN_PLACE ? output : input) + skew + (collective->divides_output ? own_block : 0);
    call->output = output + skew + (collective->divides_input ? own_block : 0);
}

struct call call_member(const struct call *call, int index)
{
    struct call member = *call;
    member.shape.group = 1;
    member.input += (size_t)index * shape_bytes(&member.shape);
    member.output += (size_t)index * shape_bytes(&member.shape);
    return member;
}

void call_enqueue(const struct call *call)
{
    if (call->shape.group == 1)
        return call->shape.collective->enqueue(call);
    CALL(call->library, ncclGroupStart, );
    for (int i = 0; i < call->shape.group; i++) {
        struct call member = call_member(call, i);
        call->shape.collective->enqueue(&member);
    }
    CALL(call->library, ncclGroupEnd, );
}
