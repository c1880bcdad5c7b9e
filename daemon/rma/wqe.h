/* Stateless checks of a WQE, all of which is untrusted. */
#pragma once

#include <stdbool.h>

#include "ipc/queue.h"

/* Returns whether a private copy of a WQE is well formed, and zeroes the fields that its op does not use. */
bool wqe_normalize(struct wqe *wqe, uint32_t own_rank, uint32_t ranks);

static inline bool range_fits(uint64_t offset, uint64_t size, uint64_t whole)
{
    return size <= whole && offset <= whole - size;
}

/* For a word of 4 or 8 bytes, in memory whose address is `misalignment` modulo 8. */
static inline bool word_fits(uint64_t offset, uint64_t size, uint64_t whole, uint32_t misalignment)
{
    return range_fits(offset, size, whole) && (offset + misalignment) % size == 0;
}
