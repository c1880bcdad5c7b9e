/* Symbolic memory: an interval map from addresses to expressions, which remembers who touched each byte. */
#pragma once

#include <obstack.h>
#include <stdbool.h>
#include <stdint.h>

#include "tests/schedule/verdict.h"

/* A run of bytes: those of an expression, from `position` on. Expressions are compared by a 64-bit hash. */
struct value {
    uint64_t expression; /* 0 is garbage */
    uint64_t terms;      /* a hash that is the same in any order of summation */
    uint64_t position;
};

/* A *strand* is a channel as its whole team sees it. Nothing orders the accesses of different strands. */
struct stamp {
    uint32_t strand;
    uint32_t actor; /* a rank of the node, or in a pool a node */
    uint32_t time;  /* on the actor's clock; 0 if nothing can race with it */
    uint32_t move;  /* the others between two ticks may run at once, as they do in a thread block */
};

struct access {
    struct stamp stamp;
    const uint32_t *writes, *reads; /* by actor: up to when those are known to be past */
};

struct memory {
    struct cell *root;
    struct obstack *pool;
    struct verdict *verdict;
};

/* Zeroed, and freed with the pool. */
void *pool_allocate(struct obstack *pool, size_t bytes);

void memory_init(struct memory *memory, struct obstack *pool, struct verdict *verdict);

/* These two take no part in races, and a fill forgets all accesses. A look cuts *bytes down to one run. */
void memory_fill(struct memory *memory, uint64_t address, uint64_t bytes, struct value value);
struct value memory_look(struct memory *memory, uint64_t address, uint64_t *bytes);

/* Reading LL words orders the reader after their writer, for those bytes alone. */
void memory_read(struct memory *memory, const struct access *access, uint64_t address, uint64_t bytes);

/* `flag` is 0 for anything but LL words. */
void memory_write(struct memory *memory, const struct access *access, uint64_t address, uint64_t bytes,
                  struct value value, uint32_t flag);
bool memory_has_flag(struct memory *memory, uint64_t address, uint64_t bytes, uint32_t flag);
