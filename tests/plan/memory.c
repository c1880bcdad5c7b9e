/* Keeps the address space as a tree of cells, which are split as needed and never joined. */
#include "tests/plan/memory.h"

#include <inttypes.h>
#include <search.h>
#include <string.h>

#include "kernels/task.h"

/* The halves of a split cell share its list. */
struct reading {
    struct stamp stamp;
    const struct reading *earlier;
};

struct cell {
    uint64_t begin, end;
    struct cell *next;
    struct value value;
    uint32_t tag;
    struct stamp written;
    const struct reading *readings; /* since then */
};

void *pool_allocate(struct obstack *pool, size_t bytes)
{
    /* NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): how glibc's macro aligns */
    return memset(obstack_alloc(pool, bytes), 0, bytes);
}

static int cell_compare(const void *left, const void *right)
{
    const struct cell *a = left, *b = right;
    return a->end <= b->begin ? -1 : b->end <= a->begin;
}

static struct cell *cell_add(struct memory *memory, const struct cell *model)
{
    struct cell *cell = pool_allocate(memory->pool, sizeof(*cell));

    *cell = *model;
    tsearch(cell, &memory->cells, cell_compare);
    return cell;
}

static struct cell *cell_find(struct memory *memory, uint64_t address)
{
    struct cell key = {.begin = address, .end = address + 1};
    return *(struct cell **)tfind(&key, &memory->cells, cell_compare);
}

static void cell_split(struct memory *memory, struct cell *cell, uint64_t address)
{
    struct cell upper = *cell;

    upper.begin = address;
    upper.value.position += address - cell->begin;
    cell->end = address;
    cell->next = cell_add(memory, &upper);
}

/* The first of the cells that now make up exactly this range, which is not empty. */
static struct cell *cells_carve(struct memory *memory, uint64_t address, uint64_t bytes)
{
    struct cell *first = cell_find(memory, address);

    if (first->begin < address) {
        cell_split(memory, first, address);
        first = first->next;
    }
    struct cell *last = first;
    while (last->end < address + bytes)
        last = last->next;
    if (last->end > address + bytes)
        cell_split(memory, last, address + bytes);
    return first;
}

#define FOR_CELLS(cell, memory, address, bytes)                                                              \
    for (struct cell * (cell) = cells_carve(memory, address, bytes); (cell)->begin < (address) + (bytes);    \
         (cell) = (cell)->next)

void memory_init(struct memory *memory, struct obstack *pool, struct verdict *verdict)
{
    *memory = (struct memory){.pool = pool, .verdict = verdict};
    cell_add(memory, &(struct cell){.end = UINT64_MAX});
}

static void cell_leave_to_pool(void *cell)
{
    (void)cell;
}

void memory_destroy(struct memory *memory)
{
    tdestroy(memory->cells, cell_leave_to_pool);
}

void memory_fill(struct memory *memory, uint64_t address, uint64_t bytes, struct value value)
{
    FOR_CELLS(cell, memory, address, bytes)
    cell->value = (struct value){value.expression, value.position + cell->begin - address};
}

struct value memory_look(struct memory *memory, uint64_t address, uint64_t *bytes)
{
    const struct cell *cell = cell_find(memory, address);

    *bytes = least(*bytes, cell->end - address);
    return (struct value){cell->value.expression, cell->value.position + address - cell->begin};
}

static bool access_follows(const struct access *access, const struct stamp *past)
{
    if (past->time == 0)
        return true;
    if (past->strand != access->stamp.strand)
        return false;
    if (past->rank == access->stamp.rank)
        return past->time < access->stamp.time || past->move == access->stamp.move;
    return past->time <= access->clock[past->rank];
}

static void cell_check_order(struct memory *memory, const struct cell *cell, const struct access *access,
                             const struct stamp *past, const char *hazard)
{
    if (!access_follows(access, past))
        verdict_reject(memory->verdict, FAULT_RACE, "%s by rank %u%s at %#" PRIx64, hazard, past->rank,
                       past->strand == access->stamp.strand ? "" : " on another channel", cell->begin);
}

void memory_read(struct memory *memory, const struct access *access, uint64_t address, uint64_t bytes)
{
    FOR_CELLS(cell, memory, address, bytes)
    {
        if (cell->tag && cell->written.strand == access->stamp.strand)
            cell->written.time = 0;
        cell_check_order(memory, cell, access, &cell->written, "a read races with a write");
        struct reading *reading = pool_allocate(memory->pool, sizeof(*reading));
        *reading = (struct reading){access->stamp, cell->readings};
        cell->readings = reading;
    }
}

void memory_write(struct memory *memory, const struct access *access, uint64_t address, uint64_t bytes,
                  struct value value, uint32_t tag)
{
    FOR_CELLS(cell, memory, address, bytes)
    {
        cell_check_order(memory, cell, access, &cell->written, "a write races with a write");
        for (const struct reading *reading = cell->readings; reading; reading = reading->earlier)
            cell_check_order(memory, cell, access, &reading->stamp, "a write races with a read");
        if (tag && cell->tag == tag)
            verdict_reject(memory->verdict, FAULT_STALE_TAG,
                           "an older packet at %#" PRIx64 " has tag %#x too", cell->begin, tag);
        cell->value = (struct value){value.expression, value.position + cell->begin - address};
        cell->tag = tag;
        cell->written = access->stamp;
        cell->readings = NULL;
    }
}

bool memory_has_tag(struct memory *memory, uint64_t address, uint64_t bytes, uint32_t tag)
{
    for (const struct cell *cell = cell_find(memory, address); cell && cell->begin < address + bytes;
         cell = cell->next)
        if (cell->tag != tag)
            return false;
    return true;
}
