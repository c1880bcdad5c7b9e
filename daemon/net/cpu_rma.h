/* Writes, reads and signals that the CPU does on exported memory. Each returns false for a bad address. */
#pragma once

#include <string.h>

#include "daemon/net/transport.h"

static inline bool cpu_write_value(void *address, uint64_t value, uint32_t size)
{
    if (!address || (size != 4 && size != 8) || (uintptr_t)address % size)
        return false;
    if (size == 4)
        __atomic_store_n((uint32_t *)address, (uint32_t)value, __ATOMIC_RELEASE);
    else
        __atomic_store_n((uint64_t *)address, value, __ATOMIC_RELEASE);
    return true;
}

/* Copies a transfer's data within this node. */
static inline bool cpu_transfer(struct net_link *link, const struct net_transfer *transfer)
{
    void *remote =
        link->events->access(link, transfer->remote.export_id, transfer->remote.offset, transfer->size, NULL);
    if (!remote || transfer->kind == TRANSFER_VALUE)
        return cpu_write_value(remote, transfer->value, transfer->size);
    if (transfer->kind == TRANSFER_READ)
        memmove(transfer->local, remote, transfer->size);
    else
        memmove(remote, transfer->local, transfer->size);
    return true;
}

static inline bool cpu_change_word(uint64_t *word, enum signal_op op, uint64_t value)
{
    if (!word || (uintptr_t)word % 8)
        return false;
    if (op == SIGNAL_SET)
        __atomic_store_n(word, value, __ATOMIC_RELEASE);
    else
        __atomic_fetch_add(word, value, __ATOMIC_RELEASE);
    return true;
}

/* Applies a transfer's signal within this node. */
static inline bool cpu_signal(struct net_link *link, const struct net_transfer *transfer)
{
    const struct remote_ref *signal = &transfer->signal;
    return cpu_change_word(link->events->access(link, signal->export_id, signal->offset, 8, NULL),
                           transfer->signal_op, transfer->signal_value);
}
