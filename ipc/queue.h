/*
 * The one network primitive: a ring in shared memory, into which CPUs and kernels write work queue entries
 * (WQEs) for the daemon to execute.
 *
 * A writer takes the next *ticket* from a counter of its own, waits until `ticket - completed < QUEUE_SLOTS`,
 * fills slot `ticket % QUEUE_SLOTS`, and stores its `stamp` last, with release order. The daemon takes WQEs
 * in ticket order.
 *
 * The WQEs of one queue to one peer take effect in order: a signal lands after its own data and after all
 * earlier puts. None ever waits for the peer's process, only for its daemon.
 *
 * A rank's WQEs are still executed after it has left, up to the first that needs the rank or names memory
 * that has been returned to its application.
 *
 * A put or a signal to a rank that has destroyed its communicator completes without effect.
 *
 * Memory is named by a *key*, which the rank that owns it chose, and an offset.
 *
 * Each WQE takes effect once, even if a link or a daemon is replaced under it. See ledger.h.
 */
#pragma once

#include <assert.h>
#include <stdint.h>

#define QUEUE_VERSION 2
#define QUEUE_SLOTS 1024
#define QUEUE_STAMP(ticket) ((uint32_t)(ticket) | 0x80000000u)

/* No key is 0. Every rank of a communicator that spans nodes has its network arena under this one. */
#define KEY_ARENA 1
/* The bounce buffers, for memory that the daemon cannot access. No WQE may name this key. */
#define KEY_BOUNCE 2
/* The words that count ncclSignal's signals from other nodes, one for each rank. */
#define KEY_SIGNALS 3
/* Where the collectives and transfers between nodes are staged. */
#define KEY_POOL 4
/* See buffered_sends.h. WQEs may name it even after its rank has left. */
#define KEY_BUFFERED 5
/* See ledger.h. It is a rank's first key, and no WQE may name it. */
#define KEY_LEDGER 6
#define KEY_FIRST_FREE 16
/* Of a registered buffer, which a peer names only once a receive has granted it. */
#define KEY_OF_REGION 0x40000000u
/* Of a communicator's nth window, or a GIN group's nth registration: the same on every rank. */
#define KEY_ONE_SIDED(n) ((uint32_t)(n) | 0x80000000u)
/* Whether a key is of the application's memory, and peers may name it at any time. */
#define KEY_IS_WINDOW(key) ((key) >= KEY_FIRST_FREE && (key) / KEY_OF_REGION != 1)
/* Whether puts to a key may land out of order. They still precede later signals. It may hold no flag. */
#define KEY_IS_RELAXED(key) ((key) == KEY_POOL || (key) / KEY_OF_REGION == 1)
#define BOUNCE_BYTES (4 << 20)

/* What a queue's memfd holds at least: a queue_page, rounded up to any size of page. */
#define QUEUE_BYTES (128 << 10)

enum memory_kind {
    MEMORY_HOST,    /* memfds, which the daemon maps */
    MEMORY_DMABUF,  /* a GPU's, which a NIC may reach */
    MEMORY_BOUNCED, /* any other: WQEs that name it do wait for its owner's service thread */
};

enum wqe_op {
    WQE_PUT = 1,   /* complete once it has landed; `size` may be 0 */
    WQE_PUT_VALUE, /* the same, for the low 4 or 8 bytes of `local_offset`; aligned and atomic */
    WQE_GET,       /* complete once it is visible here */
    WQE_FLUSH,     /* complete once all earlier ones are; it adds to a word of this rank's own */
};

enum wqe_flag {
    /* The signal is a set_signal, whose value becomes `signal_add`. That needs no atomics of a NIC. */
    WQE_SET_SIGNAL = 1,
    /* The rank does not wait for it to complete, so its acknowledgement may wait for a reply to carry it. */
    WQE_DELAY_ACK = 2,
};

/* In host memory, aligned to its size, and set by only one queue. Both words land in one write. */
struct set_signal {
    uint64_t value;
    uint64_t mark; /* see ledger.h; only daemons touch it */
};

struct wqe {
    uint64_t local_offset, remote_offset;
    uint64_t size;
    uint64_t signal_offset; /* of an aligned 64-bit word of the peer, to which `signal_add` is added */
    uint64_t signal_add;
    uint32_t local_key, remote_key;
    uint32_t signal_key; /* 0 for no signal */
    uint32_t peer;       /* a rank of the communicator, on any node */
    uint8_t op;          /* enum wqe_op */
    uint8_t flags;       /* enum wqe_flag */
    uint8_t reserved[2];
    uint32_t stamp;
};

struct queue_page {
    /* Written by the rank, before it hands the queue over. */
    uint32_t version;
    uint32_t reserved0;
    uint64_t origin; /* of its marks (ledger.h): random, so that an earlier queue's do not pass for them */
    uint64_t reserved1[6];

    /* Written by the daemon. A failure also sets the error word of the rank's status page. */
    uint64_t completed;   /* every ticket below it; it stops at one that failed */
    uint32_t armed;       /* it sleeps for 1 ms or more, unless the rank clears this and rings */
    uint32_t failure;     /* 0, or an errno value: then it executes nothing more */
    uint64_t taken;       /* no ticket from here on has had any effect */
    uint64_t error_cause; /* with `failure`: the error word that goes with it */
    uint64_t flushed;     /* the mark of its last flush, from an origin of 0 */
    uint64_t reserved2[3];

    /* Written by the rank and its kernels. */
    struct wqe slots[QUEUE_SLOTS];
};

static_assert(sizeof(struct wqe) == 64, "the layout is shared between releases");
static_assert(sizeof(struct queue_page) == 128 + 64 * QUEUE_SLOTS, "the layout is shared between releases");
