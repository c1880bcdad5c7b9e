/* A call by a whole team, and what the API promises of it. */
#pragma once

#include "libclient/algo/select.h"
#include "tests/support/random.h"

#include <stdbool.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define ALL_RANKS (~0ull)

/* A transfer is an OPERATION_SEND from `sender` to the root. Masks have a bit per rank, modulo 64. */
struct call {
    struct signature signature;
    uint32_t sender;
    uint64_t in_place;
    uint64_t registered[2];    /* inputs and outputs */
    bool flickers;             /* some channels find that a registered buffer is not mapped yet */
    uint64_t mismatched_ranks; /* call with `other_signature` instead */
    struct signature other_signature;
    struct choice choice;  /* within a node; without an algorithm, the planner's own */
    uint8_t first_channel; /* modulo their number */
};

/* Where a rank's buffers lie within one allocation. One that the rank does not use has no bytes. */
enum { SIDE_IN, SIDE_OUT, SIDE_BIAS, SIDE_COUNT };
struct footprint {
    uint64_t offsets[SIDE_COUNT], bytes[SIDE_COUNT];
    uint64_t total;
};

/* A block of output is the inputs of ranks `first` to `first + count - 1`, from `position` on, combined. */
struct origin {
    uint32_t first, count;
    uint64_t position;
};

/* Every collective, and then OPERATION_SEND. */
#define CALL_KINDS 10
#define CALL_KINDS_ACROSS_NODES 7 /* the first, whose schedules can carry their data there too */
extern const uint8_t call_kinds[CALL_KINDS];

bool kind_reduces(uint8_t kind);
bool kind_has_root(uint8_t kind);
uint64_t block_bytes(const struct signature *signature);

/* A call of about this many bytes a block, with all else left to chance. */
struct call call_draw(struct random *random, uint32_t ranks, uint8_t kind, uint64_t bytes);

bool call_involves(const struct call *call, uint32_t rank);
struct signature call_signature(const struct call *call, uint32_t rank);
struct footprint call_footprint(const struct call *call, uint32_t ranks, uint32_t rank);
struct origin call_origin(const struct call *call, uint32_t ranks, uint32_t rank, uint32_t block);

/* The text lasts until the next call. */
const char *call_describe(const struct call *call);

/* Whether two ranks' calls are the same collective. Those that reduce nothing need only the same bytes. */
bool signatures_match(const struct signature *a, const struct signature *b);
