/* A hash table from 64-bit keys to pointers other than NULL. All zeros is an empty table. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct table {
    struct table_slot *slots;
    size_t capacity, count;
};

void *table_find(const struct table *table, uint64_t key);

/* The key must be new. Returns false if memory is short. */
bool table_add(struct table *table, uint64_t key, void *value);

/* Returns the value that the key had, if any. */
void *table_remove(struct table *table, uint64_t key);

struct table_cursor {
    size_t start, steps;
};

/* Gives each value once, from a zeroed cursor, and then NULL. Meanwhile only the latest may be removed. */
void *table_next(const struct table *table, struct table_cursor *cursor);

#define TABLE_EACH(table, value)                                                                             \
    for (struct table_cursor value##_at = {0}; ((value) = table_next(table, &value##_at));)

/* Leaves the table empty, and the values alone. */
void table_free(struct table *table);
