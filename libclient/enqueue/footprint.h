/* The memory that calls read and write, and an index that finds the earlier calls which conflict with one. */
#pragma once

#include "libclient/comm/comm.h"

enum {
    FOOTPRINT_SECOND_OUTPUT,
    FOOTPRINT_OUTPUT,
    FOOTPRINT_INPUT,
    FOOTPRINT_BIAS,
    FOOTPRINT_SCALAR,
    FOOTPRINT_RANGES
};

/* Only the outputs are written. */
struct footprint {
    struct {
        uint64_t begin, end;
    } ranges[FOOTPRINT_RANGES];
};

struct footprint footprint_of_work(const struct ncclComm *comm, const struct work *work);

struct norm;
struct footprint footprint_of_norm(const struct work *work, const struct norm *norm);

/* The value stored for a call; lookups return the maximum. Level 0 means no call. */
struct mark {
    uint32_t level;
    uint32_t owner;
};

#define MARK_SEVERAL_OWNERS UINT32_MAX

/* The mark of the higher level. Equal levels of different owners give MARK_SEVERAL_OWNERS. */
struct mark mark_higher(struct mark a, struct mark b);

/* Holds two separate sets of calls. Adding and finding take time logarithmic in the number of footprints. */
struct footprint_index;
enum footprint_set { SET_OF_COLLECTIVES, SET_OF_TRANSFERS, FOOTPRINT_SETS };

/* Makes an empty index for these footprints, and changes their addresses into its own coordinates. Returns
 * NULL if memory ran out. Release it with free(). */
struct footprint_index *footprint_index_new(struct footprint *footprints, size_t count);
void footprint_index_clear(struct footprint_index *index);

void footprint_index_add(struct footprint_index *index, enum footprint_set set,
                         const struct footprint *footprint, struct mark mark);

/* The highest mark among the calls that write what `footprint` reads or writes, or read what it writes. */
struct mark footprint_index_find(const struct footprint_index *index, enum footprint_set set,
                                 const struct footprint *footprint);
