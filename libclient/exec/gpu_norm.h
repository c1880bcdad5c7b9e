/* Launches the kernels of AllReduceRmsNorm. */
#pragma once

#include "kernels/gpu/norm.h"
#include "libclient/exec/engine.h"
#include "libclient/runtime/gpu.h"

struct gpu_norm {
    struct gpu_kernel ll, staged; /* only on one node */
    struct gpu_kernel local;
    struct norm_segments *segments;
};

/* Loads them, after the executor's. */
ncclResult_t gpu_norm_open(struct engine *engine);

/* Once the batch's launch has been prepared. If so, the second takes the place of the executor's kernel. */
bool gpu_norm_can_fuse(const struct batch *batch);
ncclResult_t gpu_norm_launch_fused(const struct batch *batch, void *event);

/* Enqueues the local kernel of each batch, after its AllReduce. It changes the batches. */
ncclResult_t gpu_norms_run(struct batch *batches, size_t count);
