/* Launches the kernels of AllReduceRmsNorm. */
#pragma once

#include "kernels/norm.h"
#include "libclient/exec/engine.h"

/* Loads them, after the executor's. */
ncclResult_t gpu_norm_open(struct engine *engine);

/* In place of the executor's kernel, with the launch that has been prepared for that. */
ncclResult_t gpu_norm_launch_fused(const struct batch *batch, void *event);

/* Enqueues the local kernel of each batch, after its AllReduce. It changes the batches. */
ncclResult_t gpu_norms_run(struct batch *batches, size_t count);
