/* How a CPU lands a value or a signal at what link_reach() gave. Each returns false for a bad address. */
#pragma once

#include <string.h>

#include "daemon/net/transport.h"

static inline bool value_land(void *address, uint64_t value, uint32_t size)
{
    if (!address || (size != 4 && size != 8) || (uintptr_t)address % size)
        return false;
    if (size == 4)
        __atomic_store_n((uint32_t *)address, (uint32_t)value, __ATOMIC_RELEASE);
    else
        __atomic_store_n((uint64_t *)address, value, __ATOMIC_RELEASE);
    return true;
}

/* Within a node. */
static inline bool bytes_land(struct net_link *link, const struct transfer *transfer)
{
    void *far = link_reach(link, transfer->far.loan, transfer->far.offset, transfer->size, NULL);
    if (!far || transfer->kind == TRANSFER_VALUE)
        return value_land(far, transfer->value, transfer->size);
    if (transfer->kind == TRANSFER_READ)
        memmove(transfer->near, far, transfer->size);
    else
        memmove(far, transfer->near, transfer->size);
    return true;
}

static inline bool signal_land(void *address, uint64_t value)
{
    if (!address || (uintptr_t)address % 8)
        return false;
    __atomic_fetch_add((uint64_t *)address, value, __ATOMIC_RELEASE);
    return true;
}
