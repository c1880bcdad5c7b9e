/* The hash table, against an array. */
#include "ipc/table.h"

#include "tests/support/check.h"
#include "tests/support/random.h"

#include <criterion/criterion.h>

enum { KEYS = 300 };

Test(table, agrees_with_an_array_and_allows_removal_while_iterating, .timeout = 60)
{
    struct random random = random_open(0);
    struct table table = {0};
    bool held[KEYS] = {0}, *value;
    for (int round = 0; round < 2000; round++) {
        for (uint64_t adds = random_below(&random, KEYS); adds; adds--) {
            uint64_t key = random_below(&random, KEYS);
            CHECK(table_find(&table, key) == (held[key] ? &held[key] : NULL));
            CHECK(held[key] || table_add(&table, key, &held[key]));
            held[key] = true;
        }
        size_t unseen = table.count;
        bool seen[KEYS] = {0};
        TABLE_EACH (&table, value) {
            CHECK(*value && !seen[value - held] && unseen--);
            seen[value - held] = true;
            if (!(*value = random_below(&random, 2)))
                CHECK(table_remove(&table, (uint64_t)(value - held)) == value);
        }
        CHECK_EQ(unseen, 0);
    }
    table_free(&table);
}
