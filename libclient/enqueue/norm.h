/*
 * An AllReduceRmsNorm is the work of a plain AllReduce and a `struct norm`, alone in its batch. It runs in
 * one fused kernel, or else as that AllReduce and a local step.
 */
#pragma once

#include "libclient/enqueue/launch.h"

/* These two go around the planning of the plain AllReduce, which is left out if the first returns true. */
bool norm_fuse(const struct ncclComm *comm, struct work *work, struct norm *norm);
void norm_sign(const struct ncclComm *comm, struct work *work, const struct norm *norm);

/* Runs the local steps, once the engines have run `batches`, which it overwrites. */
ncclResult_t norms_finish(const struct group_ops *comm_ops, struct batch *batches, size_t count);
