/* A treap (Seidel and Aragon) ordered by where ranges begin, with a hash of the serial as the priority. */
#include "libclient/reg/interval_tree.h"

#include <stdbool.h>
#include <stddef.h>

/* The finalizer of SplitMix64. */
static uint64_t priority(const struct interval *interval)
{
    uint64_t x = interval->serial;

    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
}

static bool precedes(const struct interval *a, const struct interval *b)
{
    return a->begin != b->begin ? a->begin < b->begin : a->serial < b->serial;
}

static struct interval *farther(struct interval *a, struct interval *b)
{
    if (!a || !b)
        return a ? a : b;
    if (a->end != b->end)
        return a->end > b->end ? a : b;
    return a->serial > b->serial ? a : b;
}

static struct interval *farthest(const struct interval *tree)
{
    return tree ? tree->farthest : NULL;
}

static struct interval *updated(struct interval *tree)
{
    tree->farthest = farther(tree, farther(farthest(tree->left), farthest(tree->right)));
    return tree;
}

/* Splits a tree into the nodes before and after `pivot`, which is left out. */
static void split(struct interval *tree, const struct interval *pivot, struct interval **before,
                  struct interval **after)
{
    if (!tree) {
        *before = *after = NULL;
    } else if (tree == pivot) {
        *before = tree->left;
        *after = tree->right;
    } else if (precedes(tree, pivot)) {
        split(tree->right, pivot, &tree->right, after);
        *before = updated(tree);
    } else {
        split(tree->left, pivot, before, &tree->left);
        *after = updated(tree);
    }
}

static struct interval *join(struct interval *before, struct interval *after)
{
    if (!before || !after)
        return before ? before : after;
    if (priority(before) > priority(after)) {
        before->right = join(before->right, after);
        return updated(before);
    }
    after->left = join(before, after->left);
    return updated(after);
}

void intervals_insert(struct interval **set, struct interval *interval)
{
    struct interval *before, *after;

    split(*set, interval, &before, &after);
    interval->left = interval->right = NULL;
    *set = join(join(before, updated(interval)), after);
}

void intervals_remove(struct interval **set, struct interval *interval)
{
    struct interval *before, *after;

    split(*set, interval, &before, &after);
    *set = join(before, after);
}

struct interval *intervals_cover(struct interval *set, uint64_t begin, uint64_t end)
{
    struct interval *best = NULL;

    while (set) {
        if (set->begin > begin) {
            set = set->left;
        } else {
            best = farther(best, farther(set, farthest(set->left)));
            set = set->right;
        }
    }
    return best && best->end >= end ? best : NULL;
}
