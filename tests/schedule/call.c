/* The meaning of each operation, as NCCL documents it. */
#include "tests/schedule/call.h"

#include <inttypes.h>
#include <stdio.h>

#include "kernels/reduction.h"

enum { GUARD_BYTES = 64 };

enum extent { ONE, EACH, ONE_AT_ROOT, EACH_AT_ROOT };

static const struct {
    const char *name;
    enum extent in, out; /* in blocks */
} kinds[OPERATION_KIND_COUNT] = {
    [OPERATION_ALL_REDUCE] = {"AllReduce", ONE, ONE},
    [OPERATION_ALL_REDUCE_BIAS] = {"AllReduceWithBias", ONE, ONE},
    [OPERATION_REDUCE] = {"Reduce", ONE, ONE_AT_ROOT},
    [OPERATION_REDUCE_SCATTER] = {"ReduceScatter", EACH, ONE},
    [OPERATION_ALL_GATHER] = {"AllGather", ONE, EACH},
    [OPERATION_BROADCAST] = {"Broadcast", ONE_AT_ROOT, ONE},
    [OPERATION_GATHER] = {"Gather", ONE, EACH_AT_ROOT},
    [OPERATION_SCATTER] = {"Scatter", EACH_AT_ROOT, ONE},
    [OPERATION_ALL_TO_ALL] = {"AlltoAll", EACH, EACH},
    [OPERATION_SEND] = {"Send", ONE, ONE_AT_ROOT},
};

const uint8_t call_kinds[CALL_KINDS] = {
    OPERATION_ALL_REDUCE,     OPERATION_ALL_REDUCE_BIAS, OPERATION_REDUCE,
    OPERATION_REDUCE_SCATTER, OPERATION_ALL_GATHER,      OPERATION_BROADCAST,
    OPERATION_ALL_TO_ALL,     OPERATION_GATHER,          OPERATION_SCATTER,
    OPERATION_SEND,
};

bool kind_reduces(uint8_t kind)
{
    return kind >= OPERATION_ALL_REDUCE && kind <= OPERATION_REDUCE_SCATTER;
}

bool kind_has_root(uint8_t kind)
{
    return kinds[kind].in >= ONE_AT_ROOT || kinds[kind].out >= ONE_AT_ROOT;
}

uint64_t block_bytes(const struct signature *signature)
{
    return signature->count * element_bytes((enum element_type)signature->type);
}

static uint64_t mask_draw(struct random *random)
{
    uint64_t style = random_below(random, 3);
    return style == 0 ? 0 : style == 1 ? ALL_RANKS : random_next(random);
}

struct call call_draw(struct random *random, uint32_t ranks, uint8_t kind, uint64_t bytes)
{
    struct call call = {.signature = {.kind = kind, .type = TYPE_U8}};

    if (kind == OPERATION_SEND)
        call.sender = (uint32_t)random_below(random, ranks);
    else
        call.signature.type = (uint8_t)random_below(random, TYPE_COUNT);
    if (bytes % element_bytes((enum element_type)call.signature.type))
        call.signature.type = TYPE_U8;
    call.signature.count = bytes / element_bytes((enum element_type)call.signature.type);
    if (kind_reduces(kind))
        call.signature.op = (uint8_t)random_below(random, REDUCE_OP_COUNT);
    if (kind_has_root(kind))
        call.signature.root = (uint32_t)random_below(random, ranks);
    call.in_place = mask_draw(random);
    call.registered[SIDE_IN] = mask_draw(random);
    call.registered[SIDE_OUT] = mask_draw(random);
    call.flickers = random_below(random, 4) == 0;
    return call;
}

bool call_involves(const struct call *call, uint32_t rank)
{
    return call->signature.kind != OPERATION_SEND || rank == call->sender || rank == call->signature.root;
}

struct signature call_signature(const struct call *call, uint32_t rank)
{
    struct signature signature =
        call->mismatched_ranks >> rank % 64 & 1 ? call->other_signature : call->signature;

    if (signature.kind == OPERATION_SEND && rank != call->sender) {
        signature.kind = OPERATION_RECV;
        signature.root = call->sender;
    }
    return signature;
}

static uint64_t extent_blocks(enum extent extent, uint32_t ranks, bool is_root)
{
    if (extent >= ONE_AT_ROOT && !is_root)
        return 0;
    return extent == EACH || extent == EACH_AT_ROOT ? ranks : 1;
}

struct footprint call_footprint(const struct call *call, uint32_t ranks, uint32_t rank)
{
    const struct signature *signature =
        call->mismatched_ranks >> rank % 64 & 1 ? &call->other_signature : &call->signature;
    uint64_t block = block_bytes(signature);
    uint64_t in = block * extent_blocks(kinds[signature->kind].in, ranks, rank == signature->root);
    uint64_t out = block * extent_blocks(kinds[signature->kind].out, ranks, rank == signature->root);

    if (signature->kind == OPERATION_SEND && rank != call->sender)
        in = 0;
    struct footprint footprint = {
        .offsets = {0, in + GUARD_BYTES, in + out + 2 * GUARD_BYTES},
        .bytes = {in, out, signature->kind == OPERATION_ALL_REDUCE_BIAS ? block : 0},
    };
    if (in && out && (call->in_place >> rank % 64 & 1)) {
        footprint.offsets[SIDE_IN] = in < out ? rank * block : 0;
        footprint.offsets[SIDE_OUT] = out < in ? rank * block : 0;
    }
    footprint.total = footprint.offsets[SIDE_BIAS] + footprint.bytes[SIDE_BIAS] + GUARD_BYTES;
    return footprint;
}

struct origin call_origin(const struct call *call, uint32_t ranks, uint32_t rank, uint32_t block)
{
    uint64_t own_block = rank * block_bytes(&call->signature);

    switch (call->signature.kind) {
    case OPERATION_REDUCE_SCATTER:
        return (struct origin){0, ranks, own_block};
    case OPERATION_ALL_GATHER:
    case OPERATION_GATHER:
        return (struct origin){block, 1, 0};
    case OPERATION_BROADCAST:
        return (struct origin){call->signature.root, 1, 0};
    case OPERATION_SCATTER:
        return (struct origin){call->signature.root, 1, own_block};
    case OPERATION_ALL_TO_ALL:
        return (struct origin){block, 1, own_block};
    case OPERATION_SEND:
        return (struct origin){call->sender, 1, 0};
    default:
        return (struct origin){0, ranks, 0};
    }
}

const char *call_describe(const struct call *call)
{
    static char text[300];
    const struct signature *signature = &call->signature;

    snprintf(text, sizeof(text),
             "%s of %" PRIu64 " bytes, type %u, op %u, root %u, sender %u, in place %#" PRIx64
             ", registered %#" PRIx64 " and %#" PRIx64 ", algorithm %s%s",
             kinds[signature->kind].name, block_bytes(signature), signature->type, signature->op,
             signature->root, call->sender, call->in_place, call->registered[0], call->registered[1],
             call->choice.algorithm ? call->choice.algorithm->name : "as selected",
             call->choice.ll ? " with LL" : "");
    return text;
}

bool signatures_match(const struct signature *a, const struct signature *b)
{
    if (a->kind != b->kind || a->root != b->root || a->op != b->op)
        return false;
    if (kind_reduces(a->kind))
        return a->count == b->count && a->type == b->type;
    return a->count * element_bytes(a->type) == b->count * element_bytes(b->type);
}
