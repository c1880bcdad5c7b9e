/* The index in which an operation looks its buffers up. */
#include "libclient/reg/interval_tree.h"

#include "tests/support/check.h"
#include "tests/support/random.h"

#include <criterion/criterion.h>

TestSuite(intervals, .timeout = 60);

static struct interval *cover_by_scan(struct interval *all, size_t count, uint64_t begin, uint64_t end)
{
    struct interval *best = NULL;

    for (struct interval *each = all; each < all + count; each++) {
        if (!each->serial || each->begin > begin || each->end < end)
            continue;
        if (!best || each->end > best->end || (each->end == best->end && each->serial > best->serial))
            best = each;
    }
    return best;
}

Test(intervals, agree_with_a_scan)
{
    enum { COUNT = 200, SPACE = 1000 };
    struct interval all[COUNT] = {0}, *set = NULL;
    struct random random = random_open(0);

    for (uint64_t step = 1; step <= 100000; step++) {
        struct interval *chosen = &all[random_below(&random, COUNT)];
        uint64_t begin = random_below(&random, SPACE);
        if (chosen->serial) {
            intervals_remove(&set, chosen);
            chosen->serial = 0;
        } else {
            *chosen = (struct interval){
                .begin = begin, .end = begin + random_size(&random, 1, 100), .serial = step};
            intervals_insert(&set, chosen);
        }
        begin = random_below(&random, SPACE);
        uint64_t end = begin + random_size(&random, 1, 100);
        CHECK(intervals_cover(set, begin, end) == cover_by_scan(all, COUNT, begin, end));
    }
}

static int depth(const struct interval *tree)
{
    if (!tree)
        return 0;
    int left = depth(tree->left), right = depth(tree->right);
    return 1 + (left > right ? left : right);
}

/* A lookup visits one node a level. Allocators give rising, falling and repeated addresses. */
Test(intervals, stay_shallow_in_any_order)
{
    enum { BITS = 15, COUNT = 1 << BITS };
    static struct interval all[COUNT];

    for (int64_t direction = -1; direction <= 1; direction++) {
        struct interval *set = NULL;
        for (int64_t i = 0; i < COUNT; i++) {
            uint64_t begin = (uint64_t)(COUNT + direction * i);
            all[i] = (struct interval){.begin = begin, .end = begin + 1, .serial = (uint64_t)i + 1};
            intervals_insert(&set, &all[i]);
        }
        CHECKF(depth(set) <= 3 * BITS, "%d ranges are %d levels deep", COUNT, depth(set));
    }
}
