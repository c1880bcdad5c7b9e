/*
 * ncclPutSignal, ncclSignal and ncclWaitSignal, as the CPU and the GPU both run them.
 *
 * A rank has a signal word for each peer, which counts that peer's signals. For a peer of its node it lies in
 * its arena, where the peer stores the count. For the others it lies under KEY_SIGNALS, where the network
 * adds to it. What has been sent and heard is counted in the executor's memory, so a graph can be replayed.
 */
#pragma once

#include "ipc/queue.h"
#include "ipc/status_page.h"
#include "kernels/include/nccl_device/ferry_queue.h"
#include "kernels/portable.h"

#define RMA_KERNEL "ncclKernel_ferry_one_sided"
#define RMA_ROUND_OPS 24
#define RMA_REMOTE 0xff

enum rma_kind {
    RMA_COPY,  /* the executor writes the peer's window, and then its signal word */
    RMA_RELAY, /* the daemon writes the window, which this rank cannot map, and then the executor signals */
    RMA_POST,  /* the daemon does both, on another node */
    RMA_WAIT,
};

struct rma_op {
    uint64_t from, to; /* addresses for RMA_COPY, and else offsets under the keys */
    uint64_t amount;   /* of bytes, or of signals to wait for */
    uint64_t *signal;  /* NULL for RMA_POST */
    uint32_t from_key, to_key;
    uint32_t peer;      /* in the communicator */
    uint8_t local_peer; /* the same within the node, or RMA_REMOTE */
    uint8_t kind;       /* enum rma_kind */
};

struct rma_tally {
    uint64_t sent, heard;
};

/* Puts, which run side by side, and then waits. */
struct rma_round {
    struct ferry_writer writer; /* only if one of them needs the daemon */
    struct rma_tally *tallies;  /* by peer */
    uint32_t rank;
    uint32_t count;
    struct rma_op ops[RMA_ROUND_OPS];
};

/* Zero at first. */
struct rma_cursor {
    uint32_t started, ended; /* ops */
    uint64_t landing;        /* the tickets that must complete */
    bool waits_for_room;     /* with the last of them */
};
