/* Inputs repeat with a prime period. So the device fills a buffer by doubling one period, results compare
 * against one period, and data that lands a power of two away still differs. */
#include "tests/bench/pattern.h"

#include "kernels/minifloat.h"
#include "tests/bench/team.h"
#include "tests/support/device.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum {
    PERIOD = 1021,
    WIDEST = 8,
    PERIODS_PER_DOWNLOAD = 512,
    POISON = 0xd5,
    REDUCED = -1,
    MAX_COMPLAINTS = 3
};

/* The low bytes of the result are the element. */
static uint64_t value_encode(ncclDataType_t type, double value)
{
    uint64_t bits = 0;
    switch (type) {
    case ncclFloat16:
        return f16_encode((float)value);
    case ncclBfloat16:
        return bf16_encode((float)value);
    case ncclFloat8e4m3:
        return e4m3_encode((float)value);
    case ncclFloat8e5m2:
        return e5m2_encode((float)value);
    case ncclFloat32:
        return f32_encode((float)value);
    case ncclFloat64:
        memcpy(&bits, &value, sizeof(bits));
        return bits;
    default:
        return (uint64_t)value;
    }
}

static uint64_t element_load(const char *elements, size_t index, size_t size)
{
    uint64_t bits = 0;
    memcpy(&bits, elements + index * size, size);
    return bits;
}

static uint64_t hash(unsigned seed, int rank, size_t index)
{
    uint64_t bits = (uint64_t)seed << 32 | (uint64_t)rank << 16 | index;
    for (int round = 0; round < 2; round++) {
        bits = (bits + 1) * 0x9e3779b97f4a7c15;
        bits ^= bits >> 29;
    }
    return bits;
}

static int scalar_of(int rank)
{
    return 1 + rank % 2;
}

void pattern_scalar(ncclDataType_t type, void *element)
{
    uint64_t bits = value_encode(type, scalar_of(team.rank));
    memcpy(element, &bits, types[type].size);
}

/* Operands are whole numbers, so small that the type holds every partial result: any order of reducing then
 * gives the same bits. Where that leaves too little for all ranks, they take turns from element to element.
 */
static double operand(const struct shape *shape, unsigned seed, int rank, size_t index)
{
    int precision = types[shape->type].precision;
    uint64_t limit = precision ? (uint64_t)1 << (precision < 24 ? precision : 24) : 127;
    uint64_t random = hash(seed, rank, index), ranks = (uint64_t)team.size;
    uint64_t turn = ((uint64_t)rank + index) % ranks;
    if (shape->op == ncclMin || shape->op == ncclMax)
        return (double)(random % (limit + 1));
    if (shape->op == ncclProd)
        return (double)(turn < 2 ? 1 + random % (3 - turn) : 1);
    limit /= shape->op == OPERATOR_MULSUM ? 2 : 1;
    uint64_t turns = ranks < limit ? ranks : limit;
    return (double)(turn < turns ? random % (limit / turns + 1) : 0);
}

static double reduced(const struct shape *shape, unsigned seed, size_t index)
{
    double result = operand(shape, seed, 0, index);
    for (int rank = 1; rank < team.size; rank++) {
        double value = operand(shape, seed, rank, index);
        if (shape->op == ncclMin || shape->op == ncclMax)
            result = shape->op == ncclMin ? fmin(result, value) : fmax(result, value);
        else if (shape->op == ncclProd)
            result *= value;
        else
            result += value * (shape->op == OPERATOR_MULSUM ? scalar_of(rank) : 1);
    }
    return shape->op == ncclAvg ? result / team.size : result;
}

/* Up to a period of a rank's input, or of the reduction of all, from element `first` on. */
static void period_make(const struct shape *shape, unsigned seed, int rank, size_t first, size_t count,
                        char *elements)
{
    size_t size = types[shape->type].size;
    for (size_t i = 0; i < count && i < PERIOD; i++) {
        size_t index = (first + i) % PERIOD;
        uint64_t bits = 0;
        if (rank == REDUCED)
            bits = value_encode(shape->type, reduced(shape, seed, index));
        else if (shape->collective->reduces)
            bits = value_encode(shape->type, operand(shape, seed, rank, index));
        else
            bits = hash(seed, rank, index);
        memcpy(elements + i * size, &bits, size);
    }
}

/* Never freed, since freeing pinned memory waits for every kernel. */
static char *pinned(void)
{
    static void *memory;
    if (!memory)
        device_require(device_pinned_alloc(PERIODS_PER_DOWNLOAD * PERIOD * WIDEST, &memory));
    return memory;
}

static size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

static size_t blocks(bool divided)
{
    return divided ? (size_t)team.size : 1;
}

static void member_fill(const struct call *call, unsigned seed)
{
    const struct shape *shape = &call->shape;
    size_t size = types[shape->type].size, count = shape->count * blocks(shape->collective->divides_input);
    size_t output_bytes = shape_block_bytes(shape) * blocks(shape->collective->divides_output);
    size_t done = smaller(count, PERIOD);
    period_make(shape, seed, team.rank, 0, count, pinned());
    device_require(device_memset_async(call->output, POISON, output_bytes, call->stream));
    device_require(device_copy_async(call->input, pinned(), done * size, call->stream));
    for (; done < count; done *= 2)
        device_require(device_copy_async(call->input + done * size, call->input,
                                         smaller(done, count - done) * size, call->stream));
    device_require(device_stream_synchronize(call->stream));
}

void pattern_fill(const struct call *call, unsigned seed)
{
    for (int i = 0; i < call->shape.group; i++) {
        struct call member = call_member(call, i);
        member_fill(&member, seed + (unsigned)i);
    }
}

/* How many units in the last place a result may be off. NCCL scales each operand of a float average, which is
 * exact only for a power of two. */
static uint64_t tolerance(const struct shape *shape)
{
    int precision = types[shape->type].precision;
    if (!shape->collective->reduces || shape->op != ncclAvg || !precision || !(team.size & (team.size - 1)))
        return 0;
    return smaller((size_t)team.size + 1, (size_t)1 << (precision - 2));
}

static void complain(const struct call *call, size_t element, uint64_t actual, uint64_t expected)
{
    static int complaints;
    if (complaints++ < MAX_COMPLAINTS)
        fprintf(stderr, "ferry-bench: rank %d, %s of %zu bytes by %s: element %zu is 0x%llx, not 0x%llx\n",
                team.rank, call->shape.collective->name, shape_bytes(&call->shape), call->library->name,
                element, (unsigned long long)actual, (unsigned long long)expected);
}

/* Adds the wrong ones among up to a period of elements, the first of which is `first` in the output. */
static void period_check(const struct call *call, const char *actual, const char *expected, size_t first,
                         size_t count, size_t *wrong)
{
    size_t size = types[call->shape.type].size;
    if (!memcmp(actual, expected, count * size))
        return;
    uint64_t allowed = tolerance(&call->shape);
    for (size_t i = 0; i < count; i++) {
        uint64_t got = element_load(actual, i, size), want = element_load(expected, i, size);
        if ((got > want ? got - want : want - got) > allowed && !(*wrong)++)
            complain(call, first + i, got, want);
    }
}

static int block_source(const struct shape *shape, int block)
{
    if (shape->collective->reduces)
        return REDUCED;
    if (shape->collective->divides_output)
        return block;
    if (shape->collective->first_to_last)
        return 0;
    return shape->collective->from_root ? shape->root : (team.rank + team.size - 1) % team.size;
}

static void block_check(const struct call *call, unsigned seed, int block, size_t *wrong)
{
    const struct shape *shape = &call->shape;
    size_t size = types[shape->type].size, start = (size_t)block * shape->count;
    size_t source_start = shape->collective->divides_input ? (size_t)team.rank * shape->count : 0;
    char expected[PERIOD * WIDEST];
    period_make(shape, seed, block_source(shape, block), source_start, shape->count, expected);
    for (size_t done = 0; done < shape->count; done += PERIODS_PER_DOWNLOAD * PERIOD) {
        size_t count = smaller(shape->count - done, PERIODS_PER_DOWNLOAD * PERIOD);
        device_require(device_download(pinned(), call->output + (start + done) * size, count * size));
        for (size_t i = 0; i < count; i += PERIOD)
            period_check(call, pinned() + i * size, expected, start + done + i, smaller(count - i, PERIOD),
                         wrong);
    }
}

size_t pattern_check(const struct call *call, unsigned seed)
{
    const struct collective *collective = call->shape.collective;
    size_t wrong = 0;
    if (collective->to_root && team.rank != call->shape.root)
        return 0;
    if (collective->first_to_last && team.rank != team.size - 1)
        return 0;
    for (int i = 0; i < call->shape.group; i++) {
        struct call member = call_member(call, i);
        for (size_t block = 0; block < blocks(collective->divides_output); block++)
            block_check(&member, seed + (unsigned)i, (int)block, &wrong);
    }
    return wrong;
}
