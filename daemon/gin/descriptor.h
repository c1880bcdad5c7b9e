/* What can be said of a descriptor without any state. Nothing in one is trusted. */
#pragma once

#include <stdbool.h>

#include "ipc/queue.h"

/* Returns whether a copy of a descriptor is well formed, and zeroes the fields that its op does not use. */
bool descriptor_normalize(struct descriptor *descriptor, uint32_t own_rank, uint32_t ranks);

static inline bool range_fits(uint64_t offset, uint64_t size, uint64_t whole)
{
    return size <= whole && offset <= whole - size;
}

/* For a word of 4 or 8 bytes, in memory whose address is `skew` modulo 8. */
static inline bool word_fits(uint64_t offset, uint64_t size, uint64_t whole, uint32_t skew)
{
    return range_fits(offset, size, whole) && (offset + skew) % size == 0;
}
