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
    bool first_to_last; /* only those two ranks take part */
    bool out_of_place_only;
    int bus_passes; /* how often the part that other ranks own crosses a rank's link; 0 if all of it does,
                       once */
};

struct type {
    const char *name;
    size_t size;
    int precision; /* the bits of a float's significand; 0 for an integer */
};

/* A lone send comes last, and is not among "all". */
enum { COLLECTIVE_SEND = 9, COLLECTIVES = 10, OPERATOR_MULSUM = ncclNumOps, OPERATORS = ncclNumOps + 1 };

extern const struct collective collectives[COLLECTIVES];
extern const struct type types[ncclNumTypes];
extern const char *const operator_names[OPERATORS];

/* One row of the table. */
struct shape {
    const struct collective *collective;
    ncclDataType_t type;
    int op;       /* an index into operator_names */
    int root;     /* -1 if the collective has none */
    int group;    /* calls in one group, each on its own part of the buffers */
    size_t count; /* of each */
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
 * A group's size is that of all its calls. */
size_t shape_count(const struct shape *shape, size_t bytes);
size_t shape_block_bytes(const struct shape *shape);
size_t shape_bytes(const struct shape *shape);
double shape_bus_factor(const struct shape *shape);

/* Points the call at its buffers. In place, only `output` is used. */
void call_place(struct call *call, enum place place, char *input, char *output);

/* One of the calls of a group. */
struct call call_member(const struct call *call, int index);

/* Makes the call, or all calls of the group. */
void call_enqueue(const struct call *call);
