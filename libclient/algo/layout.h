/* Lays out the arena. */
#pragma once

#include "libclient/algo/planner.h"

/* The staging of a rank that is alone on its node, which only a bias needs. */
#define LONE_STAGING_BYTES (1u << 20)

/* That of all channels of the collectives, but for the fastest networks. */
#define COLLECTIVE_STAGING_BYTES (16u << 20)

/* Transfers get at most `pair_channels`, and collectives at most `staging_bytes` in all. */
struct arena_layout arena_layout_make(const struct tuning *tuning, uint32_t ranks, uint32_t pair_channels,
                                      uint32_t staging_bytes);
