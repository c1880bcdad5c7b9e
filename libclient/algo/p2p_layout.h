/* Lays out the memory of sends and receives between nodes, and cuts large ones among channels. */
#pragma once

#include "kernels/net/p2p_layout.h"
#include "kernels/work.h"

/* Appends to an arena and a pool of these sizes, and updates them. `megabits` is a rank's rate, or 0. */
void p2p_layout_init(struct p2p_layout *layout, uint32_t ranks, uint32_t megabits, uint32_t *arena_bytes,
                     uint32_t *pool_bytes);

/* Sets how many channels a transfer with another node takes, and the `stride` of their shares. It must then
 * be added once with each as its `first_channel`. Both ends must have the same size. */
void p2p_cut(const struct p2p_layout *layout, struct work *work);
