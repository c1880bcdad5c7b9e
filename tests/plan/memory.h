/* Symbolic memory: an interval map from addresses to expressions, which remembers who touched each byte. */
#pragma once

#include <obstack.h>
#include <stdbool.h>
#include <stdint.h>

#include "tests/plan/verdict.h"

/* A run of bytes: those of an expression, from `position` on. Expressions are compared by a 64-bit hash. */
struct value {
    uint64_t expression; /* 0 is garbage */
    uint64_t position;
};

/* A *strand* is a channel as its whole team sees it. Nothing orders the accesses of different strands. */
struct stamp {
    uint32_t strand, rank;
    uint32_t time; /* on that rank's clock, which ticks at each header, signal and wait */
    uint32_t move; /* the moves between two ticks may run at once, as they do in a thread block */
};

struct access {
    struct stamp stamp;
    const uint32_t *clock; /* by rank: the latest time that is known to be past */
};

struct memory {
    void *cells;
    struct obstack *pool;
    struct verdict *verdict;
};

/* Zeroed, and freed with the pool. */
void *pool_allocate(struct obstack *pool, size_t bytes);

void memory_init(struct memory *memory, struct obstack *pool, struct verdict *verdict);
void memory_destroy(struct memory *memory);

/* These two are the caller's, and take no part in races. A look cuts *bytes down to one run. */
void memory_fill(struct memory *memory, uint64_t address, uint64_t bytes, struct value value);
struct value memory_look(struct memory *memory, uint64_t address, uint64_t *bytes);

/* Reading a packet orders the reader after its writer, for those bytes alone. */
void memory_read(struct memory *memory, const struct access *access, uint64_t address, uint64_t bytes);

/* `tag` is 0 for anything but packets. */
void memory_write(struct memory *memory, const struct access *access, uint64_t address, uint64_t bytes,
                  struct value value, uint32_t tag);
bool memory_has_tag(struct memory *memory, uint64_t address, uint64_t bytes, uint32_t tag);
