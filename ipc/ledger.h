/*
 * The memory under KEY_LEDGER, which records what has landed at a rank. The rank holds it, so it outlives
 * links and daemons.
 *
 * No signal may be repeated: an add would count twice, and a word that is set may have been cleared by its
 * reader since. Nor may a put be repeated once a later signal has released its buffer. So each signal leaves
 * a *mark* that names its ticket. After a fault, the queue skips the WQEs up to the last whose mark has
 * landed, and repeats the rest.
 *
 * The library's signals carry their marks with them (struct set_signal). GIN's adds, and values with no
 * signal, have no room for one, so the ledger has a word for each queue of each rank. That cannot change in
 * one step with the add, so it is first set to one less than the mark. If it is found like that, nobody can
 * know whether the add has landed, and the queue fails.
 */
#pragma once

#include <stdint.h>

#include "ipc/limits.h"

static inline uint64_t ledger_bytes(uint32_t ranks)
{
    return (uint64_t)ranks * LIMIT_RANK_QUEUES * sizeof(uint64_t);
}

/* Most ranks have one queue, so most pages are never touched. */
static inline uint64_t ledger_offset(uint32_t ranks, uint32_t source, uint32_t queue)
{
    return ((uint64_t)queue * ranks + source) * sizeof(uint64_t);
}

/* It is even. An origin is below 2^62, so it is not 0, which stands for no mark. */
static inline uint64_t mark_of(uint64_t origin, uint64_t ticket)
{
    return 2 * (origin + ticket + 1);
}
