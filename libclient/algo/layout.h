/* Lays out the arena. */
#pragma once

#include "libclient/algo/planner.h"

/* The staging of a rank that is alone on its node, which only a bias needs. */
#define LONE_STAGING_BYTES (1u << 20)

/* That of all channels of the collectives, but for the fastest networks. */
#define COLLECTIVE_STAGING_BYTES (16u << 20)

/* That of ranks that take turns on a GPU, where each barrier costs a switch between processes. */
#define TURN_STAGING_BYTES (28u << 20)

/* That of the copy engines, where the communicator's policy or tuning chooses them, and for single calls. */
#define COPY_STAGING_BYTES (64u << 20)
#define LEAST_COPY_STAGING_BYTES (1u << 20)

/* Transfers get at most `pair_channels`, and collectives at most `staging_bytes` in all. */
struct arena_layout arena_layout_make(const struct tuning *tuning, uint32_t ranks, uint32_t pair_channels,
                                      uint32_t staging_bytes);

/* The copy engines' part, which ends the arena. Kernels may still be using the rest when they run. */
struct copy_layout {
    struct channel_shape collective;
    uint32_t slots, small_slot_bytes, large_slot_bytes;
};

/* Both ends of a transfer must have the same size, and a group's must not wait for each other's streams. */
static inline bool tuning_copies_transfers(const struct tuning *tuning)
{
    return tuning->zero_ctas && tuning->streams_may_wait && !tuning->sizes_may_differ;
}

struct copy_layout copy_layout_make(const struct planner *planner);

/* The offset of a slot for `reader`, which counts the owner's peers. */
uint32_t copy_layout_slot(const struct copy_layout *layout, uint32_t reader, uint32_t slot);
