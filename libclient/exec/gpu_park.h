/* Launches a kernel in rounds, between which it holds no multiprocessor: see kernels/gpu/park.cuh. */
#pragma once

#include "libclient/exec/engine.h"
#include "libclient/runtime/gpu.h"

/* Starts as zeros. */
struct gpu_parking {
    uint32_t credit; /* how many more large launches may park */
    bool has_captured, in_graphs;
};

/* Whether a batch of kernel works should. Ask once for each. */
bool gpu_park_wanted(const struct batch *batch);

/* In place of the launch of the program that has been built for it. `event` is as for gpu_launch(). */
ncclResult_t gpu_park_launch(const struct batch *batch, const struct gpu_kernel *kernel, void *event);
