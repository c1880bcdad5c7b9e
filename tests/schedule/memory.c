/* Keeps the address space as a splay tree of cells, which are split as needed and joined by writes. */
#include "tests/schedule/memory.h"

#include <inttypes.h>
#include <string.h>

#include "kernels/task.h"

/* The halves of a split cell share its list. */
struct reading {
    struct stamp stamp;
    const struct reading *earlier;
};

struct cell {
    uint64_t begin, end;
    struct cell *children[2], *next;
    struct value value;
    uint32_t flag;
    struct stamp written;
    const struct reading *readings; /* since then */
};

void *pool_allocate(struct obstack *pool, size_t bytes)
{
    /* NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): how glibc's macro aligns */
    return memset(obstack_alloc(pool, bytes), 0, bytes);
}

/* Brings the cell that holds `address` to the root, top down. One does. */
static struct cell *cells_splay(struct cell *root, uint64_t address)
{
    struct cell *trees[2], **ends[2] = {&trees[0], &trees[1]};

    while (address < root->begin || address >= root->end) {
        bool side = address >= root->end;
        struct cell *child = root->children[side];
        if (side ? address >= child->end : address < child->begin) {
            root->children[side] = child->children[!side];
            child->children[!side] = root;
            root = child;
        }
        *ends[!side] = root;
        ends[!side] = &root->children[side];
        root = root->children[side];
    }
    for (int side = 0; side < 2; side++) {
        *ends[side] = root->children[side];
        root->children[side] = trees[side];
    }
    return root;
}

static struct cell *cell_find(struct memory *memory, uint64_t address)
{
    return memory->root = cells_splay(memory->root, address);
}

/* Makes a cell begin at `address`. */
static void cells_split(struct memory *memory, uint64_t address)
{
    struct cell *cell = cell_find(memory, address);

    if (cell->begin == address)
        return;
    struct cell *upper = pool_allocate(memory->pool, sizeof(*upper));
    *upper = *cell;
    upper->begin = cell->end = address;
    upper->value.position += address - cell->begin;
    upper->children[0] = NULL;
    cell->next = cell->children[1] = upper;
}

/* The first of the cells that now make up exactly this range, which is not empty. It is the root. */
static struct cell *cells_carve(struct memory *memory, uint64_t address, uint64_t bytes)
{
    cells_split(memory, address);
    if (cell_find(memory, address)->end != address + bytes)
        cells_split(memory, address + bytes);
    return cell_find(memory, address);
}

void memory_init(struct memory *memory, struct obstack *pool, struct verdict *verdict)
{
    *memory = (struct memory){pool_allocate(pool, sizeof(struct cell)), pool, verdict};
    memory->root->end = UINT64_MAX;
}

/* Makes one cell of those from the root up to `end`. */
static void cells_replace(struct cell *root, uint64_t end, struct value value, uint32_t flag,
                          struct stamp written)
{
    if (root->end < end) {
        root->next = root->children[1] = cells_splay(root->children[1], end);
        root->next->children[0] = NULL;
    }
    *root = (struct cell){root->begin, end, {root->children[0], root->children[1]}, root->next, value, flag,
                          written,     NULL};
}

void memory_fill(struct memory *memory, uint64_t address, uint64_t bytes, struct value value)
{
    cells_replace(cells_carve(memory, address, bytes), address + bytes, value, 0, (struct stamp){0});
}

struct value memory_look(struct memory *memory, uint64_t address, uint64_t *bytes)
{
    const struct cell *cell = cell_find(memory, address);
    struct value value = cell->value;

    *bytes = least(*bytes, cell->end - address);
    value.position += address - cell->begin;
    return value;
}

static void cell_check_order(struct memory *memory, const struct cell *cell, const struct stamp *now,
                             const uint32_t *clock, const struct stamp *past, const char *hazard)
{
    bool same_strand = past->strand == now->strand;

    if (past->time && past->move != now->move && !(same_strand && past->time <= clock[past->actor]))
        verdict_reject(memory->verdict, FAULT_RACE, "%s by %u%s at %#" PRIx64, hazard, past->actor,
                       same_strand ? "" : " on another channel", cell->begin);
}

void memory_read(struct memory *memory, const struct access *access, uint64_t address, uint64_t bytes)
{
    for (struct cell *cell = cells_carve(memory, address, bytes); cell->begin < address + bytes;
         cell = cell->next) {
        if (cell->flag && cell->written.strand == access->stamp.strand)
            cell->written.time = 0;
        cell_check_order(memory, cell, &access->stamp, access->writes, &cell->written,
                         "a read races with a write");
        struct reading *reading = pool_allocate(memory->pool, sizeof(*reading));
        *reading = (struct reading){access->stamp, cell->readings};
        cell->readings = reading;
    }
}

void memory_write(struct memory *memory, const struct access *access, uint64_t address, uint64_t bytes,
                  struct value value, uint32_t flag)
{
    struct cell *first = cells_carve(memory, address, bytes);

    for (const struct cell *cell = first; cell->begin < address + bytes; cell = cell->next) {
        cell_check_order(memory, cell, &access->stamp, access->writes, &cell->written,
                         "a write races with a write");
        for (const struct reading *reading = cell->readings; reading; reading = reading->earlier)
            cell_check_order(memory, cell, &access->stamp, access->reads, &reading->stamp,
                             "a write races with a read");
        if (flag && cell->flag == flag)
            verdict_reject(memory->verdict, FAULT_STALE_FLAG,
                           "an older LL word at %#" PRIx64 " has flag %#x too", cell->begin, flag);
    }
    cells_replace(first, address + bytes, value, flag, access->stamp);
}

bool memory_has_flag(struct memory *memory, uint64_t address, uint64_t bytes, uint32_t flag)
{
    for (const struct cell *cell = cell_find(memory, address); cell && cell->begin < address + bytes;
         cell = cell->next)
        if (cell->flag != flag)
            return false;
    return true;
}
