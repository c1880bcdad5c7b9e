/* Open addressing with linear probing, at most half full. */
#include "ipc/table.h"

#include <stdlib.h>

#include "ipc/hash.h"

struct table_slot {
    uint64_t key;
    void *value;
};

/* Seeded with the slots' address, so that a client cannot choose keys that collide. */
static size_t slot_home(const struct table *table, uint64_t key)
{
    return hash_word((uintptr_t)table->slots, key) & (table->capacity - 1);
}

static struct table_slot *slot_find(const struct table *table, uint64_t key)
{
    size_t at = slot_home(table, key);
    while (table->slots[at].value && table->slots[at].key != key)
        at = (at + 1) & (table->capacity - 1);
    return &table->slots[at];
}

void *table_find(const struct table *table, uint64_t key)
{
    return table->count ? slot_find(table, key)->value : NULL;
}

static bool table_grow(struct table *table)
{
    struct table larger = {.capacity = table->capacity ? 2 * table->capacity : 8, .count = table->count};
    if (!(larger.slots = calloc(larger.capacity, sizeof *larger.slots)))
        return false;
    for (size_t i = 0; i < table->capacity; i++)
        if (table->slots[i].value)
            *slot_find(&larger, table->slots[i].key) = table->slots[i];
    free(table->slots);
    *table = larger;
    return true;
}

bool table_add(struct table *table, uint64_t key, void *value)
{
    if (2 * table->count >= table->capacity && !table_grow(table))
        return false;
    *slot_find(table, key) = (struct table_slot){key, value};
    table->count++;
    return true;
}

/* Moves later entries back into the hole, so that no probe stops short (Knuth's Algorithm 6.4R). */
void *table_remove(struct table *table, uint64_t key)
{
    void *value = table_find(table, key);
    if (!value)
        return NULL;
    size_t mask = table->capacity - 1, hole = (size_t)(slot_find(table, key) - table->slots);
    for (size_t at = (hole + 1) & mask; table->slots[at].value; at = (at + 1) & mask) {
        if (((at - slot_home(table, table->slots[at].key)) & mask) >= ((at - hole) & mask)) {
            table->slots[hole] = table->slots[at];
            hole = at;
        }
    }
    table->slots[hole].value = NULL;
    table->count--;
    return value;
}

/* Walks backwards from an empty slot, so that a removal moves only entries that have been given already. */
void *table_next(const struct table *table, struct table_cursor *cursor)
{
    while (!cursor->steps && cursor->start < table->capacity && table->slots[cursor->start].value)
        cursor->start++;
    while (cursor->steps < table->capacity) {
        void *value = table->slots[(cursor->start - ++cursor->steps) & (table->capacity - 1)].value;
        if (value)
            return value;
    }
    return NULL;
}

void table_free(struct table *table)
{
    free(table->slots);
    *table = (struct table){0};
}
