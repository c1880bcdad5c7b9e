/* What the threads of a block share, and how they agree. */
#pragma once

#include "kernels/gpu/platform.cuh"
#include "kernels/leg.h"
#include "kernels/vigil.h"

/* A block is this many groups of threads, each of which can serve every member of a team at once. */
constexpr uint32_t GROUP_THREADS = MAX_LOCAL_RANKS;
constexpr uint32_t GROUPS = GPU_THREADS / GROUP_THREADS;

static_assert(GPU_THREADS >= MAX_LOCAL_RANKS * MAILBOX_WORDS, "each word of each mailbox has a thread");

/* A queue's place while the block serves another. */
struct Bookmark {
    struct cursor cursor;
    uint32_t work;   /* its index */
    uint32_t round;  /* how many lanes of that work the block has done */
    uint32_t misses; /* polls in vain since its task began or moved; 0 if none has begun */
};

struct Shared {
    struct task task;
    uint64_t signals;  /* the channel's, when the task began */
    uint64_t failure;  /* an error word, once a task of this block has failed */
    uint64_t departed; /* read before the last look at the mailboxes */
    uint32_t votes[3];
    struct vigil vigil;
    char *arenas[MAX_LOCAL_RANKS];
    uint64_t mailboxes[MAX_LOCAL_RANKS * MAILBOX_WORDS];
    /* A row for each step. An addition has twice the legs, and runs on into the row of the signal after it.
     */
    struct leg legs[GPU_THREADS + 8];
    Bookmark bookmarks[MAX_QUEUES];
};

/* Each thread has its own, with the same values. */
struct Block {
    Shared &shared;
    const struct launch_context &context;
    uint32_t ballot;
};

/* A barrier that returns the OR of all threads' bits. Three words by turns make one barrier enough. */
PORTABLE uint32_t block_vote(Block &block, uint32_t bits)
{
    uint32_t *votes = block.shared.votes, ballot = block.ballot;

    if (bits)
        shared_or(votes + ballot, bits);
    block_sync();
    if (thread_index() == 0)
        votes[ballot == 0 ? 2 : ballot - 1] = 0;
    block.ballot = ballot == 2 ? 0 : ballot + 1;
    return votes[ballot];
}

PORTABLE uint64_t *block_mailbox_from(const Block &block, uint32_t member)
{
    return (uint64_t *)(block.shared.arenas[block.context.rank] + mailbox_from(&block.shared.task, member));
}

PORTABLE uint64_t *block_mailbox_to(const Block &block, uint32_t member)
{
    const struct task *task = &block.shared.task;
    return (uint64_t *)(block.shared.arenas[task_rank_of(task, member)] + mailbox_to_peers(task));
}
