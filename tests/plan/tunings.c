/* Derives the tunings that the tests use. */
#include "tests/plan/tunings.h"

struct tuning tuning_with_lanes(uint32_t lanes)
{
    struct tuning tuning = tuning_gpu;
    tuning.lanes = lanes;
    return tuning;
}

struct tuning tuning_with_packets(struct tuning tuning, uint32_t packet_bytes)
{
    tuning.packet_bytes = packet_bytes;
    return tuning;
}

struct tuning tuning_shrunken(uint32_t ranks, uint32_t lanes)
{
    return (struct tuning){
        .lanes = lanes,
        .inbox_bytes = 128,
        .slot_bytes = 32 * ranks,
        .pair_slot_bytes = 32 * ranks,
        .packet_bytes = 64,
        .direct_bytes = 16 * ranks * (ranks - 1),
        .pair_direct_bytes = 48,
        .pushes = lanes == 3,
        .lane_packet_bytes = 16,
        .lane_bytes = 48,
    };
}
