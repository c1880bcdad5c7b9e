/* Says what each collective means: which blocks a rank gives, and what it must get. */
#include "tests/support/case.h"

#include "tests/support/job.h"
#include "tests/support/reference.h"

#include <stdio.h>

enum { GAP = 3 };

/* Who has a buffer, and whether it has a block for each rank. */
enum holder { ALL, ALL_BLOCKS, ROOT, ROOT_BLOCKS, PEER };

static const struct {
    const char *name;
    enum holder input, output;
} meanings[COLLECTIVES] = {
    [ALL_REDUCE] = {"AllReduce", ALL, ALL},
    [ALL_REDUCE_WITH_BIAS] = {"AllReduceWithBias", ALL, ALL},
    [REDUCE] = {"Reduce", ALL, ROOT},
    [REDUCE_SCATTER] = {"ReduceScatter", ALL_BLOCKS, ALL},
    [ALL_GATHER] = {"AllGather", ALL, ALL_BLOCKS},
    [BROADCAST] = {"Broadcast", ROOT, ALL},
    [BCAST] = {"Bcast", ROOT, ALL},
    [GATHER] = {"Gather", ALL, ROOT_BLOCKS},
    [SCATTER] = {"Scatter", ROOT_BLOCKS, ALL},
    [ALL_TO_ALL] = {"AlltoAll", ALL_BLOCKS, ALL_BLOCKS},
    [ALL_TO_ALL_RCCL] = {"AllToAll", ALL_BLOCKS, ALL_BLOCKS},
    [ALL_TO_ALL_V] = {"AlltoAllv", ALL_BLOCKS, ALL_BLOCKS},
    [ALL_TO_ALL_V_RCCL] = {"AllToAllv", ALL_BLOCKS, ALL_BLOCKS},
    [EXCHANGE] = {"Send and Recv with all", ALL_BLOCKS, ALL_BLOCKS},
    [SHIFT] = {"Send and Recv in a ring", ALL, ALL},
    [TRANSFER] = {"Send from root to peer", ROOT, PEER},
};

struct case_name case_name(const struct test_case *test)
{
    static const char *const operators[] = {
        "sum", "product", "max", "min", "average", "premul by a host scalar", "premul by a device scalar"};
    static const char *const alignments[] = {"aligned", "shifted", "ragged"};
    static const char *const kinds[] = {"ordinary", "any", "special", "huge", "tiny"};
    struct case_name name;
    snprintf(name.text, sizeof(name.text),
             "%s of %zu %s (%s, root %d, peer %d, %s, %s, %s values, %u replays)",
             meanings[test->collective].name, test->count, element_format(test->type)->name,
             case_reduces(test) ? operators[test->op] : "copy", test->root, test->peer,
             case_is_in_place(test) ? "in place" : "out of place", alignments[test->alignment],
             kinds[test->data], test->replays);
    return name;
}

bool case_reduces(const struct test_case *test)
{
    return test->collective < REDUCING_COLLECTIVES;
}

bool case_is_in_place(const struct test_case *test)
{
    return test->in_place || test->collective == BCAST;
}

bool case_is_defined(const struct test_case *test)
{
    return !test->in_place || test->collective < ALL_TO_ALL;
}

static bool case_varies(const struct test_case *test)
{
    return test->collective == ALL_TO_ALL_V || test->collective == ALL_TO_ALL_V_RCCL;
}

static enum holder case_holder(const struct test_case *test, enum side side)
{
    return side == SIDE_INPUT ? meanings[test->collective].input : meanings[test->collective].output;
}

static bool case_has_blocks(const struct test_case *test, enum side side)
{
    return case_holder(test, side) == ALL_BLOCKS || case_holder(test, side) == ROOT_BLOCKS;
}

size_t case_blocks(const struct test_case *test, int ranks)
{
    return case_has_blocks(test, SIDE_INPUT) || case_has_blocks(test, SIDE_OUTPUT) ? (size_t)ranks : 1;
}

bool view_uses(const struct view *view, enum side side)
{
    const struct test_case *test = view->test;
    if (side == SIDE_BIAS)
        return test->collective == ALL_REDUCE_WITH_BIAS;
    if (side == SIDE_SCALAR)
        return case_reduces(test) && test->op == PREMUL_DEVICE;
    enum holder holder = case_holder(test, side);
    return holder == ALL || holder == ALL_BLOCKS || view->rank == (holder == PEER ? test->peer : test->root);
}

static int view_blocks(const struct view *view, enum side side)
{
    return side <= SIDE_OUTPUT && view_uses(view, side) && case_has_blocks(view->test, side) ? view->ranks
                                                                                             : 1;
}

struct span view_extent(const struct view *view, enum side side)
{
    const struct test_case *test = view->test;
    if (side == SIDE_SCALAR)
        return (struct span){0, 1};
    bool inside = side <= SIDE_OUTPUT && case_is_in_place(test) &&
                  view_blocks(view, side) < view_blocks(view, side == SIDE_INPUT ? SIDE_OUTPUT : SIDE_INPUT);
    return (struct span){inside ? (size_t)view->rank * test->count : 0,
                         (size_t)view_blocks(view, side) * (test->count + (case_varies(test) ? GAP : 0))};
}

struct span view_block(const struct view *view, enum side side, int peer)
{
    size_t count = view->test->count;
    if (!case_varies(view->test))
        return (struct span){(size_t)peer * count, count};
    bool sending = side == SIDE_INPUT;
    uint64_t pair =
        pattern_key(pattern_key(view->shape_key, sending ? view->rank : peer), sending ? peer : view->rank);
    const size_t counts[] = {0, count, pattern_key(pair, 0) % (count + 1),
                             pattern_key(pair, 1) % (count + 1)};
    size_t place = sending ? peer : view->ranks - 1 - peer;
    return (struct span){place * (count + GAP) + pattern_key(pair, 2 + side) % (GAP + 1), counts[pair % 4]};
}

static uint64_t view_key(const struct view *view, enum side side, int rank, int block)
{
    return pattern_key(pattern_key(pattern_key(view->data_key, side), rank), block);
}

/* A graph keeps the host scalar that it was captured with. */
uint64_t view_scalar(const struct view *view, int rank)
{
    uint64_t key = view->test->op == PREMUL_HOST ? view->shape_key : view->data_key;
    return pattern_element(view->test->type, DATA_ORDINARY, pattern_key(~key, rank), 0);
}

/* The contract leaves open whether a lone rank saturates an fp8 infinity, so it is given none. */
static uint64_t view_element(const struct view *view, uint64_t key, size_t index)
{
    const struct test_case *test = view->test;
    uint64_t bits = pattern_element(test->type, test->data, key, index);
    bool rounded = view->ranks == 1 && test->type == ncclFloat8e5m2;
    return rounded ? element_encode(test->type, element_decode(test->type, bits)) : bits;
}

static void block_fill(const struct view *view, uint64_t key, struct span span, void *elements)
{
    unsigned type = view->test->type;
    char *start = (char *)elements + span.start * element_format(type)->bytes;
    for (size_t i = 0; i < span.count && i < PATTERN_PERIOD; i++)
        element_write(type, view_element(view, key, i), i, start);
    pattern_repeat(type, span.count, start);
}

/* Fills in `bounds` instead of `elements`, unless it is NULL. */
static void output_reduce(const struct view *view, int block, void *elements, struct bounds *bounds)
{
    const struct test_case *test = view->test;
    unsigned op = test->op < ncclNumOps ? test->op : REFERENCE_PREMUL_SUM;
    uint64_t keys[JOB_MAX_RANKS], scalars[JOB_MAX_RANKS], terms[JOB_MAX_RANKS];
    for (int rank = 0; rank < view->ranks; rank++) {
        keys[rank] = view_key(view, SIDE_INPUT, rank, block);
        scalars[rank] = view_scalar(view, rank);
    }
    for (size_t i = 0; i < test->count && i < PATTERN_PERIOD; i++) {
        for (int rank = 0; rank < view->ranks; rank++)
            terms[rank] = view_element(view, keys[rank], i);
        uint64_t pair[] = {reference_reduce(test->type, op, (unsigned)view->ranks, terms, scalars),
                           view_element(view, view_key(view, SIDE_BIAS, view->rank, 0), i)};
        bool biased = view_uses(view, SIDE_BIAS);
        if (bounds) {
            bounds[i] = reference_bound(test->type, op, (unsigned)view->ranks, terms, scalars);
            bounds[i] = biased ? bounds_add(test->type, bounds[i], pair[1]) : bounds[i];
        } else {
            element_write(test->type, biased ? reference_reduce(test->type, ncclSum, 2, pair, NULL) : pair[0],
                          i, elements);
        }
    }
    if (!bounds)
        pattern_repeat(test->type, test->count, elements);
}

void view_bound(const struct view *view, struct bounds *bounds)
{
    output_reduce(view, case_has_blocks(view->test, SIDE_INPUT) ? view->rank : 0, NULL, bounds);
}

static void output_fill(const struct view *view, void *elements)
{
    const struct test_case *test = view->test;
    int mine = case_has_blocks(test, SIDE_INPUT) ? view->rank : 0;
    if (case_reduces(test)) {
        output_reduce(view, mine, elements, NULL);
        return;
    }
    int source =
        test->collective == SHIFT ? (view->rank + view->ranks - test->root) % view->ranks : test->root;
    for (int block = 0; block < view_blocks(view, SIDE_OUTPUT); block++)
        block_fill(view,
                   view_key(view, SIDE_INPUT, case_has_blocks(test, SIDE_OUTPUT) ? block : source, mine),
                   view_block(view, SIDE_OUTPUT, block), elements);
}

void view_fill(const struct view *view, enum side side, void *elements)
{
    if (side == SIDE_OUTPUT)
        output_fill(view, elements);
    else if (side == SIDE_SCALAR)
        element_write(view->test->type, view_scalar(view, view->rank), 0, elements);
    else
        for (int block = 0; block < view_blocks(view, side); block++)
            block_fill(view, view_key(view, side, view->rank, block), view_block(view, side, block),
                       elements);
}
