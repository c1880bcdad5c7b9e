/*
 * The packets on a rank's doorbell socket, a SOCK_SEQPACKET pair between it and a progress thread.
 *
 * For memory that only the rank can access, the daemon sends a bounce_cmd, and the rank returns it with
 * `done` filled in. A slot has one command at a time. Any shorter packet from the rank rings the doorbell.
 */
#pragma once

#include "ipc/queue.h"

/* Half are for the rank's own WQEs, so that two ranks that put to each other cannot deadlock. */
#define BOUNCE_SLOTS 8
#define BOUNCE_SLOT_BYTES (BOUNCE_BYTES / BOUNCE_SLOTS)

enum bounce_op { BOUNCE_FETCH = 1, BOUNCE_STORE, BOUNCE_ADD };

struct bounce_cmd {
    uint64_t offset;
    uint64_t amount;                  /* bytes, or what to add */
    uint64_t mark_offset, mark_value; /* of an add, which the rank marks in its ledger; or 0 */
    uint32_t key;
    uint8_t op; /* enum bounce_op */
    uint8_t slot;
    uint8_t done;
    uint8_t reserved;
};

static_assert(sizeof(struct bounce_cmd) == 40, "the layout is shared between releases");
