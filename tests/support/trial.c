/* Lays a case's buffers out, makes its call, and compares what is left with what should be. */
#include "tests/support/trial.h"

#include "tests/support/random.h"
#include "tests/support/reference.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum { GUARD_BYTES = 256, POISON = 0xa5, PIECE_BYTES = 1 << 20 };

/* An allocation: guard bytes, `bytes` of buffer from `start`, and guard bytes. */
struct area {
    char *memory;
    char *image; /* on the host: what `memory` should hold */
    size_t start, bytes, total;
};

struct trial {
    struct context *context;
    struct test_case test;
    struct view view;
    size_t element;
    uint64_t number;
    unsigned round;
    struct area areas[SIDES];
    const struct bounds *bounds; /* while a float reduction across nodes is verified */
};

static enum side trial_home(const struct trial *trial, enum side side)
{
    return side == SIDE_OUTPUT && case_is_in_place(&trial->test) ? SIDE_INPUT : side;
}

/* Where that side's buffer starts in its area. */
static size_t trial_offset(const struct trial *trial, enum side side)
{
    return trial->areas[trial_home(trial, side)].start +
           view_extent(&trial->view, side).start * trial->element;
}

size_t trial_bytes(const struct trial *trial, enum side side)
{
    return view_extent(&trial->view, side).count * trial->element;
}

static uint64_t trial_dice(const struct trial *trial, enum side side)
{
    return pattern_key(~trial->view.shape_key, (uint64_t)trial->view.rank * SIDES + side) >> 8;
}

void *trial_buffer(const struct trial *trial, enum side side)
{
    char *memory = trial->areas[trial_home(trial, side)].memory;
    bool unused = !view_uses(&trial->view, side) || trial_bytes(trial, side) == 0;
    return !memory || (unused && trial_dice(trial, side) >> 8 & 1) ? NULL
                                                                   : memory + trial_offset(trial, side);
}

static size_t trial_skew(const struct trial *trial, enum side side)
{
    size_t places = 16 / trial->element;
    if (trial->test.alignment == SHIFTED)
        return (1 + trial->view.shape_key % (places - 1)) * trial->element;
    return trial->test.alignment == RAGGED ? trial_dice(trial, side) % places * trial->element : 0;
}

static void area_open(struct trial *trial, enum side side)
{
    const struct allocator *allocator = trial->test.allocators[side];
    struct area *area = &trial->areas[side];
    area->bytes = trial_bytes(trial, side);
    if (trial_home(trial, SIDE_OUTPUT) == side && trial_bytes(trial, SIDE_OUTPUT) > area->bytes)
        area->bytes = trial_bytes(trial, SIDE_OUTPUT);
    area->total = area->bytes;
    if (!allocator || !allocator->exact) {
        area->start = GUARD_BYTES + trial_skew(trial, side);
        area->total += area->start + GUARD_BYTES;
    }
    area->memory = allocator ? allocator->take(allocator, trial->context, area->total)
                             : context_take(trial->context, area->total);
    area->image = malloc(area->total + 1);
    CHECK(area->memory && area->image);
}

/* Guards differ by rank and side, so that copying one over another shows. */
static void area_load(struct trial *trial, enum side side)
{
    struct area *area = &trial->areas[side];
    int guard = (trial->view.rank * SIDES + (int)side) % 0x70 + 1;
    memset(area->image, guard, area->start);
    memset(area->image + area->start, POISON, area->bytes);
    memset(area->image + area->start + area->bytes, guard, area->total - area->start - area->bytes);
    if (side != SIDE_OUTPUT && view_uses(&trial->view, side))
        view_fill(&trial->view, side, area->image + trial_offset(trial, side));
    context_upload(trial->context, area->memory, area->image, area->total);
}

void trial_reload(struct trial *trial)
{
    trial->view.data_key = pattern_key(random_mix(trial->view.shape_key), trial->round++);
    for (enum side side = 0; side < SIDES; side++)
        if (trial->areas[side].memory)
            area_load(trial, side);
}

struct trial *trial_open(struct context *context, const struct test_case *test)
{
    struct trial *trial = malloc(sizeof(*trial));
    CHECK(trial);
    *trial = (struct trial){context, *test, .element = element_format(test->type)->bytes,
                            .number = context->trials++};
    trial->view = (struct view){&trial->test, context->index, context->count,
                                .shape_key = random_open(trial->number).state};
    for (enum side side = 0; side < SIDES; side++)
        if (trial_home(trial, side) == side && (side <= SIDE_OUTPUT || view_uses(&trial->view, side)))
            area_open(trial, side);
    trial_reload(trial);
    return trial;
}

void trial_close(struct trial *trial)
{
    for (enum side side = 0; side < SIDES; side++) {
        const struct allocator *allocator = trial->test.allocators[side];
        struct area *area = &trial->areas[side];
        if (area->memory && !allocator)
            context_give(trial->context, area->memory);
        if (area->memory && allocator && allocator->give)
            allocator->give(allocator, trial->context, area->memory, area->total);
        free(area->image);
    }
    free(trial);
}

static ncclResult_t trial_call_varying(struct trial *trial, void *stream)
{
    size_t counts[2][JOB_MAX_RANKS], starts[2][JOB_MAX_RANKS];
    for (enum side side = SIDE_INPUT; side <= SIDE_OUTPUT; side++) {
        for (int peer = 0; peer < trial->view.ranks; peer++) {
            counts[side][peer] = view_block(&trial->view, side, peer).count;
            starts[side][peer] = view_block(&trial->view, side, peer).start;
        }
    }
    return (trial->test.collective == ALL_TO_ALL_V ? ncclAlltoAllv : ncclAllToAllv)(
        trial_buffer(trial, SIDE_INPUT), counts[SIDE_INPUT], starts[SIDE_INPUT],
        trial_buffer(trial, SIDE_OUTPUT), counts[SIDE_OUTPUT], starts[SIDE_OUTPUT], trial->test.type,
        trial->context->comm, stream);
}

static ncclResult_t trial_transfer(struct trial *trial, enum side side, int block, int peer, void *stream)
{
    const struct test_case *test = &trial->test;
    char *buffer = trial_buffer(trial, side);
    if (!view_uses(&trial->view, side))
        return ncclSuccess;
    if (buffer)
        buffer += (size_t)block * test->count * trial->element;
    return side == SIDE_INPUT ? ncclSend(buffer, test->count, test->type, peer, trial->context->comm, stream)
                              : ncclRecv(buffer, test->count, test->type, peer, trial->context->comm, stream);
}

static ncclResult_t trial_call_transfers(struct trial *trial, void *stream)
{
    const struct test_case *test = &trial->test;
    int me = trial->view.rank, ranks = trial->view.ranks;
    bool grouped = test->collective != TRANSFER || test->root == test->peer;
    ncclResult_t result = grouped ? ncclGroupStart() : ncclSuccess;
    for (int block = 0; !result && block < (int)case_blocks(test, ranks); block++) {
        int to = test->collective == TRANSFER ? test->peer : block;
        int from = test->collective == TRANSFER ? test->root : block;
        if (test->collective == SHIFT) {
            to = (me + test->root) % ranks;
            from = (me + ranks - test->root) % ranks;
        }
        result = trial_transfer(trial, SIDE_INPUT, block, to, stream);
        if (!result)
            result = trial_transfer(trial, SIDE_OUTPUT, block, from, stream);
    }
    ncclResult_t ended = grouped ? ncclGroupEnd() : ncclSuccess;
    return result ? result : ended;
}

static ncclResult_t trial_call_with(struct trial *trial, ncclRedOp_t op, void *stream)
{
    void *in = trial_buffer(trial, SIDE_INPUT), *out = trial_buffer(trial, SIDE_OUTPUT);
    size_t count = trial->test.count;
    ncclDataType_t type = trial->test.type;
    int root = trial->test.root;
    ncclComm_t comm = trial->context->comm;
    switch (trial->test.collective) {
    case ALL_REDUCE:
        return ncclAllReduce(in, out, count, type, op, comm, stream);
    case ALL_REDUCE_WITH_BIAS:
        return ncclAllReduceWithBias(in, out, count, type, op, comm, stream, trial_buffer(trial, SIDE_BIAS));
    case REDUCE:
        return ncclReduce(in, out, count, type, op, root, comm, stream);
    case REDUCE_SCATTER:
        return ncclReduceScatter(in, out, count, type, op, comm, stream);
    case ALL_GATHER:
        return ncclAllGather(in, out, count, type, comm, stream);
    case BROADCAST:
        return ncclBroadcast(in, out, count, type, root, comm, stream);
    case BCAST:
        return ncclBcast(out, count, type, root, comm, stream);
    case GATHER:
        return ncclGather(in, out, count, type, root, comm, stream);
    case SCATTER:
        return ncclScatter(in, out, count, type, root, comm, stream);
    case ALL_TO_ALL:
        return ncclAlltoAll(in, out, count, type, comm, stream);
    case ALL_TO_ALL_RCCL:
        return ncclAllToAll(in, out, count, type, comm, stream);
    case ALL_TO_ALL_V:
    case ALL_TO_ALL_V_RCCL:
        return trial_call_varying(trial, stream);
    default:
        return trial_call_transfers(trial, stream);
    }
}

static void trial_note(const struct trial *trial, const char *doing)
{
    rank_note(trial->context->rank, "%s #%" PRIu64 ", %s", doing, trial->number,
              case_name(&trial->test).text);
}

/* An operator is destroyed as soon as its call is made, as PyTorch does. */
ncclResult_t trial_call(struct trial *trial, void *stream)
{
    const struct test_case *test = &trial->test;
    trial_note(trial, "calling");
    if (!case_reduces(test) || test->op < ncclNumOps)
        return trial_call_with(trial, (ncclRedOp_t)test->op, stream);
    ncclRedOp_t op = ncclSum;
    uint64_t scalar = view_scalar(&trial->view, trial->view.rank);
    bool on_host = test->op == PREMUL_HOST;
    CHECK_NCCL(ncclRedOpCreatePreMulSum(&op, on_host ? &scalar : trial_buffer(trial, SIDE_SCALAR), test->type,
                                        on_host ? ncclScalarHostImmediate : ncclScalarDevice,
                                        trial->context->comm));
    explicit_bzero(&scalar, sizeof(scalar));
    ncclResult_t result = trial_call_with(trial, op, stream);
    CHECK_NCCL(ncclRedOpDestroy(op, trial->context->comm));
    return result;
}

void trial_enqueue(struct trial *trial)
{
    CHECK_NCCL(trial_call(trial, trial->context->stream));
}

static bool trial_writes(const struct trial *trial, enum side side, size_t offset)
{
    return side == trial_home(trial, SIDE_OUTPUT) && view_uses(&trial->view, SIDE_OUTPUT) &&
           offset - trial_offset(trial, SIDE_OUTPUT) < trial_bytes(trial, SIDE_OUTPUT);
}

__attribute__((noreturn)) static void trial_fail(const struct trial *trial, enum side side, size_t offset,
                                                 uint64_t got, uint64_t expected)
{
    static const char *const names[SIDES] = {"input", "output", "bias", "scalar"};
    const struct area *area = &trial->areas[side];
    unsigned type = trial->test.type;
    bool written = trial_writes(trial, side, offset);
    bool guard = offset - area->start >= area->bytes;
    size_t start = written ? trial_offset(trial, SIDE_OUTPUT) : area->start;
    char values[96] = "";
    if (element_is_float(type))
        snprintf(values, sizeof(values), " (%.9g, not %.9g)", element_decode(type, got),
                 element_decode(type, expected));
    FAIL("#%" PRIu64 ", %s, run %u, as rank %d of %d: %s%s[%td] at %p is %#" PRIx64 ", not %#" PRIx64
         "%s; poison is bytes of %#x",
         trial->number, case_name(&trial->test).text, trial->round, trial->view.rank, trial->view.ranks,
         guard ? "the guard at " : "", names[written ? SIDE_OUTPUT : side],
         (ptrdiff_t)(offset - start) / (ptrdiff_t)trial->element, (void *)(area->memory + offset), got,
         expected, values, POISON);
}

/*
 * How many bytes at the end of this part of the output need no look of their own. What a reduction may give
 * repeats, so a result that repeats is right if its first period is.
 */
static size_t output_unchecked(const struct trial *trial, const char *got, size_t bytes)
{
    size_t period = PATTERN_PERIOD * trial->element;
    if (!case_is_defined(&trial->test))
        return bytes;
    bool repeats =
        case_reduces(&trial->test) && bytes > period && memcmp(got, got + period, bytes - period) == 0;
    return repeats ? bytes - period : 0;
}

static void element_compare(const struct trial *trial, enum side side, size_t offset, uint64_t got)
{
    const struct test_case *test = &trial->test;
    uint64_t expected = element_read(test->type, trial->areas[side].image + offset, 0);
    if (got == expected)
        return;
    size_t index = (offset - trial_offset(trial, SIDE_OUTPUT)) / trial->element;
    bool excused = (case_reduces(test) && element_same(test->type, got, expected)) ||
                   (trial->bounds && bounds_hold(test->type, trial->bounds[index % PATTERN_PERIOD], got));
    if (!excused || !trial_writes(trial, side, offset))
        trial_fail(trial, side, offset, got, expected);
}

/* Looks for a difference that matters in a piece that has some. */
static void piece_compare(const struct trial *trial, enum side side, size_t offset, const char *piece,
                          size_t bytes)
{
    size_t from = bytes, to = bytes;
    if (trial_writes(trial, side, trial_offset(trial, SIDE_OUTPUT))) {
        size_t start = trial_offset(trial, SIDE_OUTPUT), end = start + trial_bytes(trial, SIDE_OUTPUT);
        from = MIN(MAX(start, offset) - offset, bytes);
        to = MIN(MAX(end, offset) - offset, bytes);
    }
    size_t skipped = output_unchecked(trial, piece + from, to - from);
    for (size_t at = 0; at < bytes; at += trial->element) {
        if (at == to - skipped)
            at = to;
        if (at < bytes)
            element_compare(trial, side, offset + at, element_read(trial->test.type, piece + at, 0));
    }
}

static void area_verify(const struct trial *trial, enum side side)
{
    const struct area *area = &trial->areas[side];
    size_t most = area->total < PIECE_BYTES ? area->total : PIECE_BYTES;
    char *piece = malloc(most + 1);
    CHECK(piece);
    for (size_t offset = 0; offset < area->total; offset += most) {
        size_t bytes = area->total - offset < most ? area->total - offset : most;
        context_download(trial->context, piece, area->memory + offset, bytes);
        if (memcmp(piece, area->image + offset, bytes) != 0)
            piece_compare(trial, side, offset, piece, bytes);
    }
    free(piece);
}

void trial_verify(struct trial *trial)
{
    char *image = trial->areas[trial_home(trial, SIDE_OUTPUT)].image;
    struct bounds bounds[PATTERN_PERIOD];
    trial_note(trial, "awaiting");
    if (job_spans_nodes(trial->context->rank->job) && case_reduces(&trial->test) &&
        element_is_float(trial->test.type)) {
        view_bound(&trial->view, bounds);
        trial->bounds = bounds;
    }
    if (view_uses(&trial->view, SIDE_OUTPUT))
        view_fill(&trial->view, SIDE_OUTPUT, image + trial_offset(trial, SIDE_OUTPUT));
    context_wait(trial->context);
    for (enum side side = 0; side < SIDES; side++)
        if (trial->areas[side].memory)
            area_verify(trial, side);
    trial->bounds = NULL;
}

void trial_finish(struct trial *trial)
{
    trial_verify(trial);
    trial_close(trial);
}

static void batch_enqueue(struct batch batch, struct trial **trials)
{
    if (batch.grouped)
        CHECK_NCCL(ncclGroupStart());
    for (size_t i = 0; i < batch.count; i++)
        trial_enqueue(trials[i]);
    if (batch.grouped)
        CHECK_NCCL(ncclGroupEnd());
}

void batch_check(struct context *context, struct batch batch)
{
    struct device_graph *graph = NULL;
    struct trial **trials = (struct trial **)calloc(batch.count, sizeof(*trials));
    CHECK(trials);
    for (size_t i = 0; i < batch.count; i++)
        trials[i] = trial_open(context, &batch.tests[i]);
    if (batch.replays && device_backend() != DEVICE_HOST) {
        CHECK_DEVICE(device_capture_begin(context->stream));
        batch_enqueue(batch, trials);
        CHECK_DEVICE(device_capture_end(context->stream, &graph));
    }
    for (unsigned run = 0; run == 0 || run < batch.replays; run++) {
        for (size_t i = 0; run > 0 && i < batch.count; i++)
            trial_reload(trials[i]);
        if (graph)
            CHECK_DEVICE(device_graph_launch(graph, context->stream));
        else
            batch_enqueue(batch, trials);
        for (size_t i = 0; i < batch.count; i++)
            trial_verify(trials[i]);
    }
    device_graph_free(graph);
    for (size_t i = 0; i < batch.count; i++)
        trial_close(trials[i]);
    free((void *)trials);
}

void case_check(struct context *context, const struct test_case *test)
{
    batch_check(context, (struct batch){test, 1, .replays = test->replays});
}
