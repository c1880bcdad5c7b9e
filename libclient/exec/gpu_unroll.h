/* Unrolls a small collective across nodes for the GPU: see kernels/gpu/unrolled.h. */
#pragma once

#include "kernels/gpu/network.h"
#include "libclient/algo/network.h"

/*
 * Follows gpu_program_build(), whose program has `size` bytes and starts with `work`. Appends that work
 * unrolled, if it is the only one, is small enough and fits. `arenas` are the node's.
 */
void gpu_unroll(struct network_launch *arguments, size_t size, const struct network_planner *network,
                char *const *arenas, const struct work *work);
