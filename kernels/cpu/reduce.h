/* Element-wise reductions on the CPU, with the widest vector instructions that it has. */
#pragma once

#include "kernels/reduction.h"

struct reduce_job {
    enum element_type type;
    enum reduce_op op;
    size_t count;          /* elements */
    unsigned source_count; /* 1 or more, and with a conversion at most 64 */
    const void *const *sources;
    const uint64_t *scalars; /* REDUCE_PREMUL_SUM: one per source, the element's bits in the low bytes */
    /* If not 0, an average is over this many terms, and each float source is the mean of `scalars[i]` of
     * them. */
    unsigned population;
    enum conversion conversion; /* with which the destination is none of the sources */
    void *destination;          /* may be exactly one of the sources */
    void *second_destination;   /* gets the same values, or is NULL */
};

/* Pointers need only their element's alignment. No byte outside the buffers is touched. */
void reduce_run(const struct reduce_job *job);
