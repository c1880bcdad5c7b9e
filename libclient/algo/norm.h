/* Plans the fused AllReduceRmsNorm. */
#pragma once

#include "kernels/norm.h"
#include "libclient/algo/planner.h"

/*
 * For the work of the plain AllReduce, among the GPUs of one node. Returns false, and changes nothing, if the
 * call does not fit the fused kernel. All ranks get the same answer.
 */
bool all_reduce_norm_plan(const struct planner *planner, const struct norm *norm, struct work *work);
