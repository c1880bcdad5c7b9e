/* Tunings to check beside those that the executors use. */
#pragma once

#include "libclient/algo/planner.h"

struct tuning tuning_with_lanes(uint32_t lanes);
struct tuning tuning_with_packets(struct tuning tuning, uint32_t packet_bytes);

/* Brings every protocol, several lanes and many chunks within SHRUNKEN_BYTES. */
struct tuning tuning_shrunken(uint32_t ranks, uint32_t lanes);
#define SHRUNKEN_BYTES(ranks, lanes) (128ull * (ranks) * (lanes) + 512)
