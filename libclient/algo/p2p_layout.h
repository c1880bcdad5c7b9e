/* Lays out the memory of sends and receives between nodes. */
#pragma once

#include "kernels/net/p2p_layout.h"

/* Appends it to an arena and a pool that have `*arena_bytes` and `*pool_bytes` so far. */
void p2p_layout_init(struct p2p_layout *layout, uint32_t ranks, uint32_t *arena_bytes, uint32_t *pool_bytes);
