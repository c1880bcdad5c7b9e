/*
 * A rank's last operations, in two rings that follow its status page: one for eager launches, and one for
 * those that graphs replay. A *launch* is one call, or a group's calls on one communicator. Record n of a
 * ring is in slot n % RECORD_SLOTS, and the status page's `launches` and `replays` count them.
 *
 * The host writes an eager record, and its executor adds two times. A replayed kernel writes all of its own
 * on entry. It would last longer if it wrote to the host at its end, so the next replay writes `ended` for
 * it.
 */
#pragma once

#include <stddef.h>

#include "ipc/status_page.h"

#define RECORD_SLOTS 4096

/* The kind of a round of ncclPutSignal, ncclSignal and ncclWaitSignal calls. */
#define RECORD_ONE_SIDED 0x80u

/* The copy engines read no clock, so their records have this for both times. */
#define RECORD_UNTIMED 1

/* The daemon reports the time in operations for the last few slices of this length. */
#define TIMING_SLICES 4
#define TIMING_SLICE_NS 2000000000L

enum record_ring { RING_EAGER, RING_REPLAYS, RING_COUNT };

/* `peer`, `kind` and `type` are those of the first collective, or else of the first operation. */
struct launch_summary {
    uint64_t bytes; /* count times the type's size, over all operations */
    uint32_t peer;  /* the root of a collective; else as a status page holds a rank */
    uint16_t operations;
    uint8_t kind; /* enum operation_kind, or RECORD_ONE_SIDED */
    uint8_t type : 7;
    /* A rank that it does not name may end its wait, by freeing a send buffer or through a group's order. */
    uint8_t involves_others : 1;
};

/* `entered` and `ended` are in ticks of the page's `clock_khz`. Until it is written, `ended` is the lesser.
 */
struct record {
    struct launch_summary summary;
    uint64_t entered;     /* or 0 */
    uint64_t collectives; /* in all of this ring's launches up to and including this one */
    uint64_t enqueued;    /* in nanoseconds of CLOCK_MONOTONIC; not kept for a replay */
    uint64_t ended;
};

#define RECORD_AT(status, ring, number)                                                                      \
    ((struct record *)((char *)(status) + STATUS_RECORDS_OFFSET) + (size_t)(ring) * RECORD_SLOTS +           \
     (number) % RECORD_SLOTS)

static_assert(sizeof(struct record) * RECORD_SLOTS * RING_COUNT == STATUS_PAGE_BYTES - STATUS_RECORDS_OFFSET,
              "the rings end the status page");
