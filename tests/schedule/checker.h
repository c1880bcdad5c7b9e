/*
 * Runs schedules symbolically, within and across nodes, through the CPU executor's own state machine.
 *
 * Races are found with vector clocks, and a wait learns only from the very signal that it asks for. So one
 * order of steps, which is random, stands for all in which the same tasks run ahead. Signals order data. A
 * header is sent without a fence, so it orders only the reuse of what its sender has read, unless it comes
 * with the last signal of a task that ran ahead. A put reads and writes at any time from its posting to its
 * receipt, except that it has read a caller's buffer once it is complete.
 */
#pragma once

#include "libclient/algo/network.h"
#include "tests/schedule/call.h"
#include "tests/schedule/verdict.h"

/* A communicator. */
struct setup {
    struct tuning tuning;
    uint32_t ranks;
    enum link_kind links;
    const uint8_t *ring; /* or NULL for the order of the ranks */

    const struct rank_map *rank_map; /* NULL on one node */
    struct network_tuning network;

    /* These may break things, to show that the checker notices. The schedule is a copy, and the work's. */
    void (*mutate)(struct work *work, struct schedule *schedule, uint32_t rank);
    void (*mutate_layout)(struct arena_layout *layout);
};

struct outcome {
    enum fault fault;
    const char *reason;

    uint64_t staged_bytes;                 /* written to staging buffers */
    uint64_t ll_bytes, pushed_bytes;       /* written to LL buffers, and to peers' outputs */
    uint64_t most_sent, most_messages;     /* by one rank to other nodes */
    uint64_t sent_direct, received_direct; /* from and into callers' buffers, by all ranks */
    uint32_t detached, buffered;           /* tasks that ran ahead without the send buffer, and with it */
    uint32_t deferred;                     /* tasks that left replies to the next */
    uint32_t longest_backlog, most_pages;
};

struct checker;

/* What `setup` points to must outlive it. */
struct checker *checker_new(const struct setup *setup, uint64_t stream);
void checker_free(struct checker *checker);

/*
 * Runs the calls as one group. Queues and channels advance independently, but each rank deals the channels of
 * a queue to a random number of thread blocks, which take theirs one after the other. Some ranks may be late,
 * and move only when no other can. Transfers must stay within a node.
 *
 * Only an empty collective may follow a call with mismatched ranks, and must if that is a collective. After
 * that, or a fault, the checker can only be freed.
 */
struct outcome checker_run(struct checker *checker, const struct call *calls, uint32_t count);

/*
 * Advances every channel by a multiple of 256 operations that leave no trace in the LL buffers. Each that is
 * used again must have been through its whole ring of mailboxes.
 */
void checker_skip(struct checker *checker, uint64_t operations);
