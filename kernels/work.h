/* One call on one rank, as the planner hands it to an executor. */
#pragma once

#include "ipc/region_table.h"
#include "ipc/status_page.h"
#include "kernels/portable.h"

/* Counts and addresses must fit in a header word. */
#define WORK_MAX_BYTES (1ull << 55)
#define SELECTED_BITS 4

/* A send to, or a receive from, another node: see net/p2p_op.h. */
struct remote_choice {
    uint32_t key;  /* under which the daemon reaches the buffer, at offset `span`: 31 bits, or 0 */
    uint32_t next; /* in the first work of a queue: that of its p2p engine's next queue, plus one */
};

struct schedule;

/*
 * Each block of a buffer is cut into one span per channel. Channels share nothing, and a GPU runs each in its
 * own thread block. Everything from `signature` to `widening` is the same on all ranks, but for the peer of a
 * transfer.
 *
 * An executor takes an array of these, sorted into *queues*: the collectives, and the sends to and the
 * receives from each peer. Queues advance independently, each in its own order.
 */
struct work {
    const char *in;
    char *out;
    union {
        const char *bias;
        uint64_t net_out; /* if `direct` has the output: its NET_ADDRESS() */
    };
    union {
        uint64_t scalar; /* REDUCE_PREMUL_SUM: its bits, or their address */
        uint64_t net_in;
    };
    struct region_id regions[2]; /* that hold `in` and `out` */

    struct signature signature; /* a send or a receive counts bytes */
    union {
        uint64_t total; /* bytes in all blocks; the last ones may be short or empty */
        struct remote_choice remote;
    };
    uint64_t stride;       /* bytes in a block */
    uint64_t span;         /* bytes of a block that one channel serves */
    uint32_t chunk;        /* bytes of a span in one iteration, and of a cell of a staging buffer */
    uint32_t direct_chunk; /* replaces `chunk` once the headers show that nobody stages */
    uint32_t net_cell;     /* bytes of elements in a cell of the network buffer */
    uint8_t first_channel, channels;
    uint8_t max_channels; /* from the call's config, below 128; 0 for no limit */
    uint8_t widening;     /* how many times wider than its elements its partial results are between nodes */

    union {
        const struct schedule *schedule;
        struct {
            uint32_t offset, bytes;
        } placed; /* the schedule, in a GPU launch */
    };
    uint32_t wait_us;    /* how long it waits for late readers before it runs ahead; 0 if it never does */
    uint32_t first_unit; /* in a group LL buffer */

    uint8_t scalar_is_address : 1;
    uint8_t is_remote : 1; /* a transfer whose peer is on another node, and so named by its rank in the job */
    uint8_t is_part : 1;   /* a transfer that carries a block of the collective called just before it */
    uint8_t is_ordered : 1; /* some works of its group depend on each other, so the last three fields apply */
    uint8_t avoids_ll : 1;  /* for the planner */
    uint8_t may_differ : 1; /* a transfer whose other end may have another size */
    uint8_t defers : 1; /* a collective that leaves other nodes' replies to its channel's next operation */
    uint8_t on_copy_engines : 1; /* before planning: if they can take it */
    uint8_t direct;              /* BUFFER_BITs of a collective that the network reads or writes in place */
    uint8_t selected;   /* by the call's config, in SELECTED_BITS; 0 leaves the choice to the table */
    uint32_t queue_end; /* the index after this queue's last work */

    /* See dependency.h. The first two are the index of a collective plus one, or 0. */
    uint32_t after;  /* that must finish before this work starts */
    uint32_t before; /* that waits for this transfer, or that it is a part of */
    uint64_t unfinished;
};

/* Whether its header rings the peers' doorbells: see gpu/park.cuh. */
PORTABLE bool work_is_large(const struct work *work)
{
    return work->total >= 2 << 20;
}

PORTABLE uint64_t least(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

/* Cuts keep 16-byte accesses aligned, and large ones keep cache lines whole. */
PORTABLE uint64_t cut_mask(uint64_t bytes)
{
    return bytes < 1024 ? 15 : 127;
}

/* The size of each of `parts` parts that cover `bytes`. The last ones may be short or empty. */
PORTABLE uint64_t cut_into(uint64_t bytes, uint64_t parts)
{
    uint64_t part = (bytes + parts - 1) / parts;
    return (part + cut_mask(part)) & ~cut_mask(part);
}

static_assert(sizeof(struct work) == 144, "device code copies it in words");
