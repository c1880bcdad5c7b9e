/*
 * The executor for the copy engines: it runs operations that reduce nothing as copies, writes and waits on a
 * stream, without kernels. All of an operation is enqueued at once, so nothing is decided while it runs.
 * Ranks only read each other's memory. stream_watch.h ends the waits that cannot end well.
 *
 * Enqueueing may have to wait for a vote, or for room in the stream, and one thread may serve several ranks.
 * So each call here enqueues a little, and the caller takes the ranks in turn.
 */
#pragma once

#include "kernels/task.h"
#include "libclient/algo/layout.h"
#include "libclient/exec/copy_vote.h"
#include "libclient/exec/stream_writer.h"

struct batch;
struct engine;
struct engine_setup;

/* The collectives, or the transfers to or from one peer. Captured operations count once, like eager ones. */
struct copy_queue {
    uint64_t operations;
    uint32_t small_chunks, large_chunks;
    struct copy_voter voter;

    /* Of the segment that is being enqueued. */
    const struct work *work, *end;
    uint32_t branch;
    uint64_t unread; /* the COPY_POSITION() of its last zero-copy send, until that has been waited for */

    /* Of `work`. */
    bool has_begun;
    enum vote vote;
    uint64_t tag, done;
};

struct copy_executor {
    struct planner planner; /* for one channel, in the copy engines' own staging buffers */
    struct copy_layout layout;
    char *const *arenas;
    uint64_t *regions;
    struct status_page *status, *device_status;
    struct rank_flags *flags, *device_flags;
    struct copy_queue queues[FAMILY_SENT][MAX_LOCAL_RANKS];
    uint64_t logged_calls;
    void *side_streams[2][COPY_BRANCHES]; /* eager and captured, made on first use; the first is unused */

    /* The batch that is being enqueued, cut into *segments* that run one after the other. */
    struct work *works;
    uint32_t capacity, count, first, end; /* the last two are of the current segment */
    bool is_captured;
    struct copy_queue *active[2 * MAX_LOCAL_RANKS];
    uint32_t active_count, forked; /* a bit for each branch but the first */
    struct stream_writer branches[COPY_BRANCHES];

    /* Its current collective. */
    struct task task;
    struct progress progress;
    uint64_t mailboxes[MAX_LOCAL_RANKS * MAILBOX_WORDS];
};

/* copy_batch.c */

/* Takes NULL to free. */
ncclResult_t copy_executor_new(const struct engine_setup *setup, struct copy_executor **made);
void copy_executor_free(struct copy_executor *copier, struct device *device);

bool batch_uses_copy_engines(const struct batch *batch);

/* For every batch, whether it does or not. */
void copy_calls_log(const struct batch *batch);

/* After the first, call the second while copy_batch_is_open(). The batch's other works run in kernels. */
ncclResult_t copy_batch_begin(const struct batch *batch);
ncclResult_t copy_batch_advance(const struct batch *batch);

static inline bool copy_batch_is_open(const struct copy_executor *copier)
{
    return copier && copier->first < copier->count;
}

/* copy_work.c. These take the queue's current work. */

/* Numbers it, and votes if it `may_share` the BUFFER_BITs in `shared`, or has none that peers read. */
void copy_work_begin(struct copy_executor *copier, struct copy_queue *queue, bool may_share, uint32_t shared);

/* Whether its vote has a result. */
bool copy_work_is_settled(struct copy_executor *copier, struct copy_queue *queue, uint32_t shared);

/* Where this rank reads the input (0) or the output (1) of a peer, after VOTE_ZERO_COPY. */
uint64_t copy_work_address(const struct copy_executor *copier, const struct copy_queue *queue, uint32_t peer,
                           uint32_t buffer);

/* Tells the host what the queue's stream is about to wait for, or with 0 that it has finished waiting. */
void copy_position_set(struct copy_executor *copier, uint32_t branch, uint64_t position);

/* copy_collective.c: enqueues one iteration, if the vote allows. */
ncclResult_t copy_collective_advance(struct copy_executor *copier, struct copy_queue *queue);

/* copy_transfer.c */

/* Enqueues one chunk of every active queue, if all votes allow. */
ncclResult_t copy_transfers_advance(struct copy_executor *copier);

/* Enqueues the waits for the receivers of zero-copy sends. */
void copy_transfers_end(struct copy_executor *copier);
