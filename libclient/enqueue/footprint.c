/* Finds overlaps between calls' buffers, with a segment tree whose leaves are the gaps between range ends. */
#include "libclient/enqueue/footprint.h"

#include <stdlib.h>
#include <string.h>

#include "kernels/norm.h"
#include "kernels/reduction.h"

/* The highest mark of the calls that cover all of a node's leaves, and of those that cover any. */
struct tree_node {
    struct mark all, any;
};

enum { TREES = 2 * FOOTPRINT_SETS }; /* one for reads and one for writes */

struct footprint_index {
    size_t leaves;
    struct tree_node nodes[]; /* each tree has 2 * leaves, with node n above 2n and 2n + 1 */
};

struct footprint footprint_of_work(const struct ncclComm *comm, const struct work *work)
{
    const struct signature *signature = &work->signature;
    uint64_t out_bytes = signature_output_bytes(signature, (uint32_t)comm->ranks, (uint32_t)comm->rank);
    const uint64_t ranges[FOOTPRINT_RANGES][2] = {
        [FOOTPRINT_OUTPUT] = {(uintptr_t)work->out, out_bytes},
        [FOOTPRINT_INPUT] = {(uintptr_t)work->in,
                             signature_input_bytes(signature, (uint32_t)comm->ranks, (uint32_t)comm->rank)},
        [FOOTPRINT_BIAS] = {(uintptr_t)work->bias, out_bytes},
        [FOOTPRINT_SCALAR] = {work->scalar_is_address ? work->scalar : 0,
                              element_bytes((enum element_type)signature->type)},
    };
    struct footprint footprint;

    for (int at = 0; at < FOOTPRINT_RANGES; at++) {
        footprint.ranges[at].begin = ranges[at][0];
        footprint.ranges[at].end = ranges[at][0] ? ranges[at][0] + ranges[at][1] : 0;
    }
    return footprint;
}

struct footprint footprint_of_norm(const struct work *work, const struct norm *norm)
{
    uint64_t bytes = signature_bytes(&work->signature);

    return (struct footprint){{
        [FOOTPRINT_SECOND_OUTPUT] = {(uintptr_t)norm->residual_out, (uintptr_t)norm->residual_out + bytes},
        [FOOTPRINT_OUTPUT] = {(uintptr_t)norm->out, (uintptr_t)norm->out + bytes},
        [FOOTPRINT_INPUT] = {(uintptr_t)work->in, (uintptr_t)work->in + bytes},
        [FOOTPRINT_BIAS] = {(uintptr_t)norm->residual, (uintptr_t)norm->residual + bytes},
        [FOOTPRINT_SCALAR] = {(uintptr_t)norm->weight, (uintptr_t)norm->weight + norm_row_bytes(norm)},
    }};
}

struct mark mark_higher(struct mark a, struct mark b)
{
    if (a.level == b.level && a.owner != b.owner)
        return (struct mark){a.level, MARK_SEVERAL_OWNERS};
    return a.level > b.level ? a : b;
}

static int end_compare(const void *left, const void *right)
{
    uint64_t a = **(uint64_t *const *)left, b = **(uint64_t *const *)right;
    return (a > b) - (a < b);
}

struct footprint_index *footprint_index_new(struct footprint *footprints, size_t count)
{
    uint64_t **ends = (uint64_t **)calloc(count, sizeof *ends * 2 * FOOTPRINT_RANGES);
    size_t end_count = 0, gaps = 0, leaves = 1;

    if (!ends)
        return NULL;
    for (struct footprint *footprint = footprints; footprint < footprints + count; footprint++) {
        for (int at = 0; at < FOOTPRINT_RANGES; at++) {
            if (footprint->ranges[at].begin < footprint->ranges[at].end) {
                ends[end_count++] = &footprint->ranges[at].begin;
                ends[end_count++] = &footprint->ranges[at].end;
            }
        }
    }
    qsort((void *)ends, end_count, sizeof *ends, end_compare);
    for (uint64_t at = 0, previous = 0; at < end_count; at++) {
        gaps += at > 0 && *ends[at] != previous;
        previous = *ends[at];
        *ends[at] = gaps;
    }
    free((void *)ends);

    while (leaves < gaps)
        leaves *= 2;
    struct footprint_index *index = calloc(1, sizeof *index + leaves * 2 * TREES * sizeof *index->nodes);
    if (index)
        index->leaves = leaves;
    return index;
}

void footprint_index_clear(struct footprint_index *index)
{
    memset(index->nodes, 0, index->leaves * 2 * TREES * sizeof *index->nodes);
}

static size_t tree_offset(const struct footprint_index *index, enum footprint_set set, bool writes)
{
    return (2 * (size_t)set + writes) * 2 * index->leaves;
}

static void node_cover(struct tree_node *node, struct mark mark)
{
    *node = (struct tree_node){mark_higher(node->all, mark), mark_higher(node->any, mark)};
}

/* A range splits into O(log n) whole nodes, whose ancestors all lie above its first or its last leaf. */
static void tree_add(struct tree_node *tree, size_t low, size_t high, struct mark mark)
{
    for (size_t first = low, last = high - 1; first; first /= 2, last /= 2, low /= 2, high /= 2) {
        tree[first].any = mark_higher(tree[first].any, mark);
        tree[last].any = mark_higher(tree[last].any, mark);
        if (low < high && low % 2)
            node_cover(&tree[low++], mark);
        if (low < high && high % 2)
            node_cover(&tree[--high], mark);
    }
}

static struct mark tree_find(const struct tree_node *tree, size_t low, size_t high, struct mark found)
{
    for (size_t first = low, last = high - 1; first; first /= 2, last /= 2, low /= 2, high /= 2) {
        found = mark_higher(found, mark_higher(tree[first].all, tree[last].all));
        if (low < high && low % 2)
            found = mark_higher(found, tree[low++].any);
        if (low < high && high % 2)
            found = mark_higher(found, tree[--high].any);
    }
    return found;
}

void footprint_index_add(struct footprint_index *index, enum footprint_set set,
                         const struct footprint *footprint, struct mark mark)
{
    for (int at = 0; at < FOOTPRINT_RANGES; at++) {
        size_t low = index->leaves + footprint->ranges[at].begin,
               high = index->leaves + footprint->ranges[at].end;
        if (low < high)
            tree_add(index->nodes + tree_offset(index, set, at <= FOOTPRINT_OUTPUT), low, high, mark);
    }
}

struct mark footprint_index_find(const struct footprint_index *index, enum footprint_set set,
                                 const struct footprint *footprint)
{
    struct mark found = {0};

    for (int at = 0; at < FOOTPRINT_RANGES; at++) {
        size_t low = index->leaves + footprint->ranges[at].begin,
               high = index->leaves + footprint->ranges[at].end;
        if (low < high)
            found = tree_find(index->nodes + tree_offset(index, set, true), low, high, found);
        if (low < high && at <= FOOTPRINT_OUTPUT)
            found = tree_find(index->nodes + tree_offset(index, set, false), low, high, found);
    }
    return found;
}
