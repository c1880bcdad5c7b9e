/* The collectives, types and operators that can be timed, and one call of a collective. */
#pragma once

#include "tests/bench/library.h"

struct call;

/* A buffer is one block of `count` elements, or if divided, one such block for each rank. */
struct collective {
    const char *name;
    void (*enqueue)(const struct call *call);
    bool reduces, divides_input, divides_output;
    bool from_root, to_root;
    bool out_of_place_only;
    int bus_passes; /* how often the part that other ranks own crosses a rank's link; 0 if all of it does,
                       once */
};

struct type {
    const char *name;
    size_t size;
    int precision; /* the bits of a float's significand; 0 for an integer */
};

enum { COLLECTIVES = 9, OPERATOR_MULSUM = ncclNumOps, OPERATORS = ncclNumOps + 1 };

extern const struct collective collectives[COLLECTIVES];
extern const struct type types[ncclNumTypes];
extern const char *const operator_names[OPERATORS];

/* One row of the table. */
struct shape {
    const struct collective *collective;
    ncclDataType_t type;
    int op;   /* an index into operator_names */
    int root; /* -1 if the collective has none */
    size_t count;
    enum memory memory;
};

struct call {
    struct shape shape;
    const struct library *library;
    ncclRedOp_t op;
    char *input, *output;
    void *stream;
};

/* The count for a size as nccl-tests understands it: that of the larger buffer, in blocks of whole 16 bytes.
 */
size_t shape_count(const struct shape *shape, size_t bytes);
size_t shape_block_bytes(const struct shape *shape);
size_t shape_bytes(const struct shape *shape);
double shape_bus_factor(const struct shape *shape);

/* Points the call at its buffers. In place, only `output` is used. */
void call_place(struct call *call, enum place place, char *input, char *output);
