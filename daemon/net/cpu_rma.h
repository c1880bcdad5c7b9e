/* Writes, reads and signals that the CPU does on exported memory. Each returns false for a bad address. */
#pragma once

#include <stdatomic.h>
#include <string.h>

#include "daemon/net/transport.h"

/* A transfer's mark, as this node's CPU reaches it. */
struct cpu_mark {
    uint64_t *word, value;
};

/* For a change that has no mark, or whose mark encloses a later one. */
#define NO_MARK (&(struct cpu_mark){0})

/* Returns `mark`, or NULL for a bad address. */
static inline const struct cpu_mark *cpu_mark_find(struct cpu_mark *mark, struct net_link *link,
                                                   uint64_t export_id, uint64_t offset, uint64_t value)
{
    *mark = (struct cpu_mark){value ? link->events->mark(link, export_id, offset) : NULL, value};
    return mark->word || !value ? mark : NULL;
}

#define CPU_MARK(link, export_id, offset, value) cpu_mark_find(NO_MARK, link, export_id, offset, value)

/*
 * A daemon that is killed between this and mark_end() fails the job. So every page fault and cache miss is
 * taken first, which leaves a few cycles.
 */
static inline struct cpu_mark mark_begin(const struct cpu_mark *mark, const void *address)
{
    struct cpu_mark begun = *mark;
    if (begun.word) {
        (void)__atomic_load_n((const volatile char *)address, __ATOMIC_RELAXED);
        __atomic_fetch_add(begun.word, 0, __ATOMIC_SEQ_CST);
        __atomic_store_n(begun.word, begun.value - 1, __ATOMIC_RELAXED);
    }
    return begun;
}

static inline void mark_end(struct cpu_mark begun)
{
    if (begun.word)
        __atomic_store_n(begun.word, begun.value, __ATOMIC_RELEASE);
}

static inline bool cpu_write_value(void *address, uint64_t value, uint32_t size, const struct cpu_mark *mark)
{
    if (!address || !mark || (size != 4 && size != 8) || (uintptr_t)address % size)
        return false;
    struct cpu_mark begun = mark_begin(mark, address);
    if (size == 4)
        __atomic_store_n((uint32_t *)address, (uint32_t)value, __ATOMIC_RELEASE);
    else
        __atomic_store_n((uint64_t *)address, value, __ATOMIC_RELEASE);
    mark_end(begun);
    return true;
}

static inline bool cpu_add(uint64_t *word, uint64_t value, const struct cpu_mark *mark)
{
    if (!word || !mark || (uintptr_t)word % 8)
        return false;
    if (mark->word)
        __atomic_fetch_add(word, 0, __ATOMIC_RELAXED); /* takes the line from whoever polls it */
    struct cpu_mark begun = mark_begin(mark, word);
    __atomic_fetch_add(word, value, __ATOMIC_RELEASE);
    mark_end(begun);
    return true;
}

/* It is one instruction, so a daemon that is killed has stored both words or neither. */
static inline bool cpu_set(struct set_signal *signal, uint64_t value, uint64_t mark)
{
    typedef uint64_t pair __attribute__((vector_size(sizeof *signal), may_alias));
    if (!signal || (uintptr_t)signal % sizeof *signal)
        return false;
    atomic_thread_fence(memory_order_release);
    *(volatile pair *)signal = (pair){value, mark};
    return true;
}

/* Takes the signal and the mark of a net_transfer. */
static inline bool cpu_signal_at(struct net_link *link, enum signal_op op, uint64_t export_id,
                                 uint64_t offset, uint64_t value, uint64_t mark_offset, uint64_t mark_value)
{
    void *signal = link->events->access(link, export_id, offset, signal_bytes(op), NULL);
    return op == SIGNAL_SET ? cpu_set(signal, value, mark_value)
                            : cpu_add(signal, value, CPU_MARK(link, export_id, mark_offset, mark_value));
}

#define TRANSFER_MARK(link, transfer)                                                                        \
    CPU_MARK(link, (transfer)->mark.export_id, (transfer)->mark.offset, (transfer)->mark_value)

/* Copies a transfer's data within this node. */
static inline bool cpu_transfer(struct net_link *link, const struct net_transfer *transfer)
{
    void *remote =
        link->events->access(link, transfer->remote.export_id, transfer->remote.offset, transfer->size, NULL);
    if (!remote || transfer->kind == TRANSFER_VALUE)
        return cpu_write_value(remote, transfer->value, transfer->size,
                               transfer->signal_op ? NO_MARK : TRANSFER_MARK(link, transfer));
    if (transfer->kind == TRANSFER_READ)
        memmove(transfer->local, remote, transfer->size);
    else
        memmove(remote, transfer->local, transfer->size);
    return true;
}

/* Applies a transfer's signal within this node. */
static inline bool cpu_signal(struct net_link *link, const struct net_transfer *transfer)
{
    return cpu_signal_at(link, transfer->signal_op, transfer->signal.export_id, transfer->signal.offset,
                         transfer->signal_value, transfer->mark.offset, transfer->mark_value);
}
