/*
 * The memory under KEY_BUFFERED, where a rank leaves sends whose receivers on other nodes are late.
 *
 * A send takes one or more *extents*, which are runs of pages. The receiver reads each with gets, and then
 * acknowledges it. After the sender has left, its daemon serves the memory until no receiver can want it.
 */
#pragma once

#include <assert.h>
#include <stdint.h>

#define BUFFERED_MAX_BYTES (8 << 20) /* of one send */
#define BUFFERED_PAGE_BYTES 4096
/* 16 MiB, and room for 256 sends to round up to whole pages and to reserve one more. */
#define BUFFERED_PAGES (4096 + 2 * 256)

/* The 16-bit count of that rank's buffered sends tells this use of an extent from the next. */
#define BUFFERED_RECEIVER(rank, count) ((uint64_t)(uint16_t)(count) << 32 | ((rank) + 1))
#define BUFFERED_RANK(receiver) ((uint32_t)(receiver) - 1)

struct buffered_extent {
    /* Written by the sender. */
    uint64_t description; /* for the receiver: see kernels/net/p2p_buffer.h */
    uint64_t receiver;    /* BUFFERED_RECEIVER(), once the pages are filled; else 0 */

    /* A set_signal. That rank sets it to `receiver`, once it has the data. */
    uint64_t acknowledged, acknowledged_mark;
};

struct buffered_sends {
    struct buffered_extent extents[BUFFERED_PAGES]; /* by first page */
    char pages[BUFFERED_PAGES][BUFFERED_PAGE_BYTES];
};

static_assert(sizeof(struct buffered_extent) == 32, "the layout is shared between releases");
