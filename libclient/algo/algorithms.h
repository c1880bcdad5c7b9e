/* The algorithms, and the library of plans that they yield. */
#pragma once

#include "kernels/plan.h"

enum algorithm {
    ALGORITHM_LOCAL_COPY,
    ALGORITHM_LOCAL_REDUCE,
    ALGORITHM_ALL_REDUCE_DIRECT,
    ALGORITHM_ALL_REDUCE_SLICED,
    ALGORITHM_ALL_REDUCE_PUSHED,
    ALGORITHM_ALL_REDUCE_BIAS,
    ALGORITHM_REDUCE_DIRECT,
    ALGORITHM_REDUCE_SLICED,
    ALGORITHM_REDUCE_SCATTER,
    ALGORITHM_ALL_GATHER,
    ALGORITHM_BROADCAST_DIRECT,
    ALGORITHM_BROADCAST_SLICED,
    ALGORITHM_GATHER,
    ALGORITHM_SCATTER,
    ALGORITHM_ALL_TO_ALL,
    ALGORITHM_TRANSFER,
    ALGORITHM_COUNT,
};

/* Each algorithm is in the library twice: with barriers, and with packets. */
#define PLAN_COUNT (2 * ALGORITHM_COUNT)
#define PLAN_INDEX(algorithm, packets) (2 * (size_t)(algorithm) + (packets))

struct plan_library {
    struct plan plans[PLAN_COUNT];
};

void plan_library_build(struct plan_library *library);
