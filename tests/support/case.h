/* One call of the library, described by what all ranks agree on, and the data that it takes and gives. */
#pragma once

#include "tests/support/pattern.h"

#include <nccl.h>
#include <stdbool.h>

enum collective {
    /* These reduce. */
    ALL_REDUCE,
    ALL_REDUCE_WITH_BIAS,
    REDUCE,
    REDUCE_SCATTER,
    /* These move. */
    ALL_GATHER,
    BROADCAST,
    BCAST,
    GATHER,
    SCATTER,
    ALL_TO_ALL,
    ALL_TO_ALL_RCCL,
    ALL_TO_ALL_V, /* each pair has a count of its own, from 0 to `count`, with gaps between the blocks */
    ALL_TO_ALL_V_RCCL,
    /* These are sends and receives. */
    EXCHANGE, /* an AlltoAll, as one group */
    SHIFT,    /* each rank sends to the one `root` places on, round a ring, and receives, in one group */
    TRANSFER, /* `root` sends to `peer`, in no group unless they are the same; the rest do nothing */
    COLLECTIVES,
};

#define REDUCING_COLLECTIVES ALL_GATHER

/* The operators that follow nccl.h's. Each rank has a scalar of its own. */
enum { PREMUL_HOST = ncclNumOps, PREMUL_DEVICE, OPERATORS };

enum alignment {
    ALIGNED,
    SHIFTED, /* by the same few elements everywhere */
    RAGGED,  /* differently for each rank and buffer */
    ALIGNMENTS,
};

/* In place there is no output buffer: the input's holds both. */
enum side { SIDE_INPUT, SIDE_OUTPUT, SIDE_BIAS, SIDE_SCALAR, SIDES };

struct context;

struct allocator {
    /* Memory of the back end, aligned to 16 bytes. */
    void *(*take)(const struct allocator *allocator, struct context *context, size_t bytes);
    /* May be NULL. */
    void (*give)(const struct allocator *allocator, struct context *context, void *memory, size_t bytes);
    void *state;
    /* Asks for exactly the buffer, without guard bytes or misalignment. `take` then decides the alignment. */
    bool exact;
};

/* Zeros make a sensible case. `alignment` and `allocators` may differ between ranks. */
struct test_case {
    enum collective collective;
    ncclDataType_t type;
    unsigned op;
    size_t count; /* as the call takes it */
    int root, peer;
    bool in_place;
    enum alignment alignment;
    enum data data;
    /* If not 0, the call is captured into a graph, which runs this often with new data. Where there are no
     * graphs, the call itself is repeated. */
    unsigned replays;
    const struct allocator *allocators[SIDES]; /* NULL for the context's own memory */
};

/* One rank's view of one run of a case. */
struct view {
    const struct test_case *test;
    int rank, ranks;
    uint64_t shape_key; /* stays the same between replays */
    uint64_t data_key;
};

/* In elements. */
struct span {
    size_t start, count;
};

struct case_name {
    char text[200];
};

struct case_name case_name(const struct test_case *test);
bool case_reduces(const struct test_case *test);
bool case_is_in_place(const struct test_case *test);
/* Whether the contract says what the output holds. */
bool case_is_defined(const struct test_case *test);
/* How many blocks the larger of its buffers has. */
size_t case_blocks(const struct test_case *test, int ranks);

/* Whether this rank's call reads or writes that buffer. */
bool view_uses(const struct view *view, enum side side);
/* The buffer's length, and where it starts in the other one when in place. An unused one has one block. */
struct span view_extent(const struct view *view, enum side side);
/* The part of an input or an output that goes to, or comes from, `peer`. */
struct span view_block(const struct view *view, enum side side, int peer);
uint64_t view_scalar(const struct view *view, int rank);

/* Writes what the buffer holds before the call or, for the output, after it. Gaps are left alone. */
void view_fill(const struct view *view, enum side side, void *elements);

/* For a float reduction across nodes: where each of the output's first PATTERN_PERIOD elements may lie. */
struct bounds;
void view_bound(const struct view *view, struct bounds *bounds);
