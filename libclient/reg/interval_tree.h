/* A set of address ranges, which may overlap and repeat. Every call takes logarithmic time. */
#pragma once

#include <stdint.h>

/* Embedded in its owner, which sets the first three fields. A set is a pointer to its root, or NULL. */
struct interval {
    uint64_t begin, end;
    uint64_t serial; /* unique in the set */

    struct interval *left, *right;
    struct interval *farthest; /* of this subtree: the one that ends last, and the newest of those */
};

void intervals_insert(struct interval **set, struct interval *interval);
void intervals_remove(struct interval **set, struct interval *interval);

/* Of those that hold all of [begin, end), the one that ends last and then has the highest serial; or NULL. */
struct interval *intervals_cover(struct interval *set, uint64_t begin, uint64_t end);
