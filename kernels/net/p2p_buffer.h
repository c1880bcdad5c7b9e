/*
 * Allocates the pages of buffered sends. Extents are freed in any order and a send may take several, so
 * neither a peer that never receives nor fragmentation costs more than the pages in use.
 *
 * The extents for one peer form a linked *list*, which the peer follows. The first page of the next extent is
 * always reserved, so a description never changes once a peer can read it. A list ends when its last extent
 * is freed. On a GPU several blocks share the allocator, so all its state is accessed in words, under a lock.
 */
#pragma once

#include "kernels/net/p2p_op.h"

/* An extent's description: the size of the whole send, the extent's pages, and the next one's first page. */
#define EXTENT_WORD(total, pages, next) ((uint64_t)(total) << 32 | (uint64_t)(pages) << 16 | (next))
#define EXTENT_TOTAL(word) ((word) >> 32)
#define EXTENT_PAGES(word) ((uint16_t)((word) >> 16))
#define EXTENT_NEXT(word) ((uint16_t)(word))

#define SWEEP_MISSES 16 /* the extents in use that one sweep looks at */

/* The bytes in an extent that begins `moved` bytes into its send. */
PORTABLE uint64_t extent_bytes(uint64_t description, uint64_t moved)
{
    return least((uint64_t)EXTENT_PAGES(description) * BUFFERED_PAGE_BYTES,
                 EXTENT_TOTAL(description) - moved);
}

/* The first bit from `from` on that equals `value`, or BUFFERED_PAGES. */
PORTABLE uint32_t bitmap_find(const uint64_t *bitmap, uint32_t from, bool value)
{
    for (; from < BUFFERED_PAGES; from += 64 - from % 64) {
        uint64_t word = word_load(&bitmap[from / 64]), bits = (value ? word : ~word) >> from % 64;
        if (bits)
            return from + lowest_bit(bits);
    }
    return BUFFERED_PAGES;
}

PORTABLE void bitmap_flip(uint64_t *bitmap, uint32_t from, uint32_t count)
{
    for (uint32_t step; count; from += step, count -= step) {
        step = (uint32_t)least(count, 64 - from % 64);
        word_store(&bitmap[from / 64], word_load(&bitmap[from / 64]) ^ ~0ull >> (64 - step) << from % 64);
    }
}

PORTABLE void buffer_free_extent(const struct port *port, uint32_t page, struct p2p_peer *peer)
{
    struct p2p_counters *counters = port->p2p.counters;
    struct buffered_extent *extent = &port->p2p.buffer->extents[page];
    uint64_t description = word_load(&extent->description);
    bool ends_list = word_load(&peer->last_extent) == page + 1;

    word_store(&extent->receiver, 0);
    bitmap_flip(counters->extent_starts, page, 1);
    bitmap_flip(counters->used, page, EXTENT_PAGES(description));
    if (ends_list) {
        bitmap_flip(counters->used, EXTENT_NEXT(description), 1);
        word_store(&peer->last_extent, 0);
    }
    word_store(&counters->used_count,
               word_load(&counters->used_count) - EXTENT_PAGES(description) - ends_list);
}

/* Frees extents that their receivers have acknowledged, or have left behind. */
PORTABLE void buffer_sweep(const struct port *port)
{
    struct p2p_counters *counters = port->p2p.counters;
    uint32_t page = (uint32_t)word_load(&counters->sweep);

    for (uint32_t misses = 0; misses < SWEEP_MISSES; page++) {
        if ((page = bitmap_find(counters->extent_starts, page, true)) == BUFFERED_PAGES)
            break;
        const struct buffered_extent *extent = &port->p2p.buffer->extents[page];
        uint64_t receiver = word_load(&extent->receiver);
        uint32_t rank = BUFFERED_RANK(receiver);
        if (receiver && (word_load(&extent->acknowledged) == receiver || port_departure(port, rank)))
            buffer_free_extent(port, page, &p2p_peers(port)[rank]);
        else
            misses++;
    }
    word_store(&counters->sweep, page % BUFFERED_PAGES);
}

/* Takes the first page of the first free run of `*wanted` pages. If there is none, it settles for one page.
 */
PORTABLE uint32_t buffer_reserve(uint64_t *used, uint32_t *wanted)
{
    uint32_t lowest = bitmap_find(used, 0, false), page = lowest;

    for (uint32_t end; page < BUFFERED_PAGES && (end = bitmap_find(used, page, true)) - page < *wanted;)
        page = bitmap_find(used, end, false);
    if (page == BUFFERED_PAGES) {
        page = lowest;
        *wanted = 1;
    }
    bitmap_flip(used, page, 1);
    return page;
}

/* Appends a send to its peer's list, and sets the transfer's `page`. Returns false if there is no room. */
PORTABLE bool buffer_append(const struct p2p_op *op)
{
    struct p2p_counters *counters = op->port->p2p.counters;
    struct buffered_extent *extents = op->port->p2p.buffer->extents;
    uint32_t left = op->bytes ? (uint32_t)((op->bytes - 1) / BUFFERED_PAGE_BYTES) + 1 : 1, wanted = left + 1;
    uint64_t last = word_load(&op->peer->last_extent), used = word_load(&counters->used_count) + left + !last;

    if (used > BUFFERED_PAGES)
        return false;
    word_store(&counters->used_count, used);

    uint32_t page = last ? EXTENT_NEXT(word_load(&extents[last - 1].description))
                         : buffer_reserve(counters->used, &wanted);
    if (!last)
        op->peer->list = (uint16_t)((~op->peer->list & LIST_PARITY) | page);
    op->transfer->page = (uint16_t)page;
    while (left) {
        uint32_t pages = (uint32_t)least(left, bitmap_find(counters->used, page + 1, true) - page);
        bitmap_flip(counters->used, page + 1, pages - 1);
        bitmap_flip(counters->extent_starts, page, 1);
        uint32_t next = buffer_reserve(counters->used, &wanted);
        word_store(&extents[page].description, EXTENT_WORD(op->bytes, pages, next));
        word_store(&extents[page].acknowledged, 0);
        word_store(&op->peer->last_extent, page + 1);
        left -= pages;
        page = next;
    }
    return true;
}

/* As buffer_append(). It also fails while another block has the lock. */
PORTABLE bool buffer_allocate(const struct p2p_op *op)
{
    uint64_t *lock = &op->port->p2p.counters->lock;

    if (device_swap_if(lock, 0, 1))
        return false;
    system_fence();
    buffer_sweep(op->port);
    bool allocated = buffer_append(op);
    system_fence();
    device_swap_if(lock, 1, 0);
    return allocated;
}
