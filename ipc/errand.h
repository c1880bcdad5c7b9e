/*
 * The packets on a rank's *line*: a SOCK_SEQPACKET socket pair between it and a progress thread.
 *
 * The daemon sends an order for memory that only the rank can reach, and the rank sends it back with `done`
 * filled in. A slot has one order at a time. Any shorter packet from the rank is its doorbell.
 */
#pragma once

#include "ipc/queue.h"

/* Half are for the rank's own descriptors, so that two ranks that put to each other cannot deadlock. */
#define BOUNCE_SLOTS 8
#define BOUNCE_SLOT_BYTES (BOUNCE_BYTES / BOUNCE_SLOTS)

enum order_op { ORDER_FETCH = 1, ORDER_STORE, ORDER_ADD };

struct order {
    uint64_t offset;
    uint64_t amount; /* bytes, or what to add */
    uint32_t key;
    uint8_t op; /* enum order_op */
    uint8_t slot;
    uint8_t done;
    uint8_t reserved;
};

static_assert(sizeof(struct order) == 24, "the layout is shared between releases");
