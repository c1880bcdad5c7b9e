/* Answers that the contract fixes, written out, and the ends of the range of counts and addresses. */
#include "tests/conformance/conformance.h"

#include "tests/support/reference.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <sys/mman.h>
#include <unistd.h>

TestSuite(values, .timeout = TEST_SECONDS);

struct answer {
    const char *why;
    ncclDataType_t type;
    ncclRedOp_t op;
    double terms[3], result;
};

static uint64_t value_encode(ncclDataType_t type, double value)
{
    int64_t integer = element_is_float(type) ? 0 : (int64_t)value;
    return element_is_float(type) ? element_encode(type, value) : element_read(type, &integer, 0);
}

static void answer_check(struct context *context, const struct answer *answer, size_t count)
{
    size_t bytes = count * element_format(answer->type)->bytes;
    void *buffer = context_take(context, bytes), *host = malloc(bytes);
    uint64_t term = value_encode(answer->type, answer->terms[context->index]);
    uint64_t expected = value_encode(answer->type, answer->result);
    CHECK(host);
    rank_note(context->rank, "%s, %zu elements", answer->why, count);
    for (size_t i = 0; i < count && i < PATTERN_PERIOD; i++)
        element_write(answer->type, term, i, host);
    pattern_repeat(answer->type, count, host);
    context_upload(context, buffer, host, bytes);
    CHECK_NCCL(
        ncclAllReduce(buffer, buffer, count, answer->type, answer->op, context->comm, context->stream));
    context_download(context, host, buffer, bytes);
    for (size_t i = 0; i < count; i++) {
        uint64_t got = element_read(answer->type, host, i);
        CHECKF(element_same(answer->type, got, expected), "%s: %s[%zu] of %zu is %#" PRIx64 ", not %#" PRIx64,
               answer->why, element_format(answer->type)->name, i, count, got, expected);
    }
    context_give(context, buffer);
    free(host);
}

static void answers_check(struct context *context)
{
    double e4m3_most = element_decode(ncclFloat8e4m3, element_format(ncclFloat8e4m3)->largest);
    const struct answer answers[] = {
        {"rounded once", ncclFloat16, ncclSum, {2048, 1, 1}, 2050},
        {"rounded once", ncclBfloat16, ncclSum, {256, 1, 1}, 258},
        {"rounded once", ncclFloat8e4m3, ncclSum, {16, 1, 1}, 18},
        {"rounded once", ncclFloat8e5m2, ncclSum, {8, 1, 1}, 10},
        {"rounded to even", ncclFloat16, ncclSum, {2048, 2, 1}, 2052},
        {"no overflow on the way", ncclFloat16, ncclSum, {65504, 65504, -65504}, 65504},
        {"rank order", ncclFloat32, ncclSum, {0x1p30, -0x1p30, 1}, 1},
        {"rank order", ncclFloat32, ncclSum, {1, 0x1p30, -0x1p30}, 0},
        {"rank order", ncclBfloat16, ncclSum, {0x1p30, 1, -0x1p30}, 0},
        {"rank order", ncclFloat64, ncclSum, {0x1p60, -0x1p60, 1}, 1},
        {"overflow", ncclFloat16, ncclSum, {65504, 65504, 0}, INFINITY},
        {"saturation", ncclFloat8e4m3, ncclSum, {224, 224, 224}, e4m3_most},
        {"saturation", ncclFloat8e4m3, ncclProd, {-224, 224, 224}, -e4m3_most},
        {"saturation", ncclFloat8e5m2, ncclSum, {57344, 57344, 1}, 57344},
        {"an average cannot overflow", ncclFloat16, ncclAvg, {65504, 65504, 65504}, 65504},
        {"an average cannot overflow", ncclBfloat16, ncclAvg, {0x1p127, 0x1p127, 0x1p127}, 0x1p127},
        {"an average cannot overflow", ncclFloat32, ncclAvg, {0x1p127, 0x1p127, 0x1p127}, 0x1p127},
        {"an average cannot overflow", ncclFloat64, ncclAvg, {0x1p1023, 0x1p1023, 0x1p1023}, 0x1p1023},
        {"subnormals", ncclFloat32, ncclSum, {FLT_TRUE_MIN, FLT_TRUE_MIN, 0}, 2 * FLT_TRUE_MIN},
        {"negative zero", ncclFloat32, ncclSum, {-0.0, -0.0, -0.0}, -0.0},
        {"opposite infinities", ncclFloat32, ncclSum, {INFINITY, 1, -INFINITY}, NAN},
        {"NaN spreads", ncclFloat8e4m3, ncclSum, {1, NAN, 1}, NAN},
        {"NaN loses", ncclFloat32, ncclMax, {NAN, -2, NAN}, -2},
        {"wrapping", ncclInt8, ncclSum, {100, 100, 100}, 44},
        {"wrapping", ncclUint32, ncclProd, {65536, 65537, 3}, 196608},
        {"the average of the wrapped sum", ncclUint8, ncclAvg, {200, 200, 200}, 29},
        {"the average of the wrapped sum", ncclInt8, ncclAvg, {100, 100, 0}, -18},
        {"signed comparison", ncclInt64, ncclMin, {1, -1, 0}, -1},
        {"unsigned comparison", ncclUint8, ncclMax, {1, 255, 127}, 255},
    };
    for (size_t i = 0; i < LENGTH(answers); i++) {
        answer_check(context, &answers[i], 1);
        answer_check(context, &answers[i], 1001);
        answer_check(context, &answers[i], 400001);
    }
}

/* Trials with one number have the same data, whatever their counts. */
static void sizes_agree_check(struct context *context, ncclDataType_t type, unsigned op)
{
    uint64_t number = context->trials;
    char first[16], later[16];
    for (size_t bytes = sizeof(first); bytes <= 4 * MIB; bytes *= 4) {
        context->trials = number;
        struct test_case test = {ALL_REDUCE, type, op, .count = bytes / element_format(type)->bytes};
        struct trial *trial = trial_open(context, &test);
        trial_enqueue(trial);
        context_download(context, bytes == sizeof(first) ? first : later, trial_buffer(trial, SIDE_OUTPUT),
                         sizeof(first));
        CHECKF(bytes == sizeof(first) || !memcmp(first, later, sizeof(first)),
               "%s starts with other bits than a shorter one", case_name(&test).text);
        trial_finish(trial);
    }
}

static void fixed_answers_check(struct rank *rank)
{
    struct context context = context_open(rank);
    answers_check(&context);
    for (ncclDataType_t type = ncclFloat16; type < ncclNumTypes; type++) {
        sizes_agree_check(&context, type, ncclSum);
        sizes_agree_check(&context, type, ncclAvg);
    }
    context_close(&context);
}

Test(values, are_as_the_contract_says_at_every_size)
{
    unsetenv("TEST_NODES"); /* the contract fixes the order and the rounding only within a node */
    processes_run(3, fixed_answers_check);
}

static size_t pages_round_up(size_t bytes)
{
    size_t page = (size_t)getpagesize();
    return (bytes + page - 1) / page * page;
}

/* Puts a buffer between two forbidden pages: against the second if `state` is set, else against the first. */
static void *fenced_take(const struct allocator *allocator, struct context *context, size_t bytes)
{
    (void)context;
    size_t page = (size_t)getpagesize(), inside = pages_round_up(bytes);
    char *pages = mmap(NULL, inside + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED && !mprotect(pages + page, inside, PROT_READ | PROT_WRITE));
    return pages + page + (allocator->state ? inside - bytes : 0);
}

static void fenced_give(const struct allocator *allocator, struct context *context, void *memory,
                        size_t bytes)
{
    (void)allocator, (void)context;
    size_t page = (size_t)getpagesize();
    CHECK(!munmap((char *)memory - (uintptr_t)memory % page - page, pages_round_up(bytes) + 2 * page));
}

static void fences_check(struct rank *rank)
{
    struct context context = context_open(rank);
    struct random random = random_open(0);
    const struct allocator fenced[] = {{fenced_take, fenced_give, NULL, true},
                                       {fenced_take, fenced_give, &context, true}};
    for (int round = 0; round < 600; round++) {
        struct test_case test = case_draw_any(&random, context.count, round % 10 ? 4 * KIB : 600 * KIB);
        for (enum side side = 0; side < SIDES; side++)
            test.allocators[side] = &fenced[random_below(&random, 4) > 0];
        case_check(&context, &test);
    }
    context_close(&context);
}

Test(values, outside_a_buffer_are_never_read)
{
    SKIP_ON_GPU("only host memory can be fenced by forbidden pages");
    processes_run(3, fences_check);
}

/* A piece is whole pages but no power of two, so that an offset which wrapped at one finds other bytes. */
#define PIECE (61 * 64 * KIB)
#define HUGE_COUNT (2048 * MIB + 3 * PIECE + 5)

/* To spare host memory, all pieces that end below 2^31 are the same pages there. */
static char *huge_new(void)
{
    void *memory = NULL;
    if (on_gpu()) {
        CHECK_DEVICE(device_alloc(HUGE_COUNT, &memory));
        return memory;
    }
    int protection = PROT_READ | PROT_WRITE, piece = memfd_create("piece", MFD_CLOEXEC);
    memory = mmap(NULL, HUGE_COUNT, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(memory != MAP_FAILED && piece >= 0 && !ftruncate(piece, PIECE));
    for (char *at = memory; at + PIECE <= (char *)memory + 2048 * MIB; at += PIECE)
        CHECK(mmap(at, PIECE, protection, MAP_SHARED | MAP_FIXED | MAP_POPULATE, piece, 0) == at);
    close(piece);
    return memory;
}

static void huge_free(char *memory)
{
    if (on_gpu())
        device_free(memory);
    else
        munmap(memory, HUGE_COUNT);
}

/* The sum of the inputs of the ranks from `first` to `last`. */
static const unsigned char *piece_sum(int first, int last)
{
    static unsigned char piece[PIECE];
    memset(piece, 0, PIECE);
    for (int rank = first; rank <= last; rank++)
        for (size_t i = 0; i < PIECE; i++)
            piece[i] += (unsigned char)pattern_key(random_mix(rank), i);
    return piece;
}

static size_t piece_bytes(size_t offset)
{
    return HUGE_COUNT - offset < PIECE ? HUGE_COUNT - offset : PIECE;
}

static void huge_verify(struct context *context, const char *buffer, const unsigned char *expected,
                        const char *what)
{
    static unsigned char got[PIECE];
    for (size_t offset = 0; offset < HUGE_COUNT; offset += PIECE) {
        context_download(context, got, buffer + offset, piece_bytes(offset));
        if (!memcmp(got, expected, piece_bytes(offset)))
            continue;
        for (size_t i = 0; i < PIECE; i++)
            CHECKF(got[i] == expected[i], "%s: byte %zu is %#x, not %#x", what, offset + i, got[i],
                   expected[i]);
    }
}

static void huge_check(struct rank *rank)
{
    struct context context = context_open(rank);
    char *in = huge_new(), *out = huge_new();
    const unsigned char *own = piece_sum(rank->index, rank->index);
    for (size_t offset = 0; offset < HUGE_COUNT; offset += PIECE)
        context_upload(&context, in + offset, own, piece_bytes(offset));
    rank_note(rank, "in AllReduce");
    CHECK_NCCL(ncclAllReduce(in, out, HUGE_COUNT, ncclUint8, ncclSum, context.comm, context.stream));
    huge_verify(&context, out, piece_sum(0, 1), "AllReduce");
    rank_note(rank, "in Send or Recv");
    if (context.index == 0) {
        CHECK_NCCL(ncclSend(in, HUGE_COUNT, ncclUint8, 1, context.comm, context.stream));
    } else {
        CHECK_NCCL(ncclRecv(out, HUGE_COUNT, ncclUint8, 0, context.comm, context.stream));
        huge_verify(&context, out, piece_sum(0, 0), "Recv");
    }
    context_close(&context);
    huge_free(in);
    huge_free(out);
}

Test(values, beyond_2_to_the_31_elements_are_reached)
{
    processes_run(2, huge_check);
}
