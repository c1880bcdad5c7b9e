/* Tunings to check beside those that the executors use. */
#pragma once

#include "libclient/algo/planner.h"

enum { KIB = 1024, MIB = 1024 * KIB };

struct tuning tuning_with_channels(uint32_t channels);
struct tuning tuning_with_ll(struct tuning tuning, uint32_t ll_message_bytes);

/*
 * Brings every protocol, several channels, many chunks, a full send buffer and the longest backlog within
 * SHRUNKEN_BYTES and a few calls. With three channels it pushes.
 */
struct tuning tuning_shrunken(uint32_t ranks, uint32_t channels);
#define SHRUNKEN_BYTES(ranks, channels) (128ull * (ranks) * (channels) + 512)
