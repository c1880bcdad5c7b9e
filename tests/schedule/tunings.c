/* Derives the tunings that the tests use. */
#include "tests/schedule/tunings.h"

struct tuning tuning_with_channels(uint32_t channels)
{
    struct tuning tuning = tuning_gpu;
    tuning.channels = channels;
    return tuning;
}

struct tuning tuning_with_ll(struct tuning tuning, uint32_t ll_message_bytes)
{
    tuning.ll_message_bytes = ll_message_bytes;
    tuning.rows_choose_protocol = 0;
    return tuning;
}

struct tuning tuning_shrunken(uint32_t ranks, uint32_t channels)
{
    struct tuning tuning = tuning_gpu;

    tuning.channels = channels;
    tuning.ll_bytes = 128;
    tuning.group_ll_bytes = 0;
    tuning.staging_bytes = tuning.pair_staging_bytes = (uint32_t)cut_into(32ull * ranks, 1);
    tuning.send_buffer_bytes = 1;
    tuning.ring = 8;
    tuning.ll_message_bytes = 64;
    tuning.pushes = channels == 3;
    tuning.channel_ll_bytes = 16;
    tuning.channel_bytes = 48;
    tuning.send_ahead_bytes = 512;
    tuning.root_ahead_bytes = 128;
    tuning.wait_us = 1;
    tuning.registered_wait_us = 2;
    return tuning;
}
