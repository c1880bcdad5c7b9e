/* What the threads of a block share, and how they agree. */
#pragma once

#include "kernels/gpu/platform.cuh"
#include "kernels/operand.h"
#include "kernels/wait_status.h"

/* A block is this many groups of threads, each of which can serve every member of a team at once. */
constexpr uint32_t GROUP_THREADS = MAX_LOCAL_RANKS;

/* How many operands of a move with rows are resolved at once. */
constexpr uint32_t ROW_OPERANDS = 128;

static_assert(GPU_THREADS >= MAX_LOCAL_RANKS * MAILBOX_WORDS, "each word of each mailbox has a thread");

/* A queue's place, which the block keeps here while it runs another queue, or moves data. */
struct ResumeState {
    struct progress progress;
    uint32_t misses; /* how long it has been polling since it last looked for failures */
    uint16_t work;   /* its index */
    uint16_t channel;
};

struct Shared {
    struct task task;
    uint64_t failure;  /* an error word, once a task of this block has failed */
    uint64_t departed; /* read before the last look at the mailboxes */
    uint64_t ticket;   /* of the first message being posted */
    uint32_t votes[3];
    uint32_t stops; /* tells the threads that poll for LL words to give up */
    uint32_t has_entered;
    struct wait_status wait;
    struct notice notice;
    char *arenas[MAX_LOCAL_RANKS];
    uint64_t mailboxes[MAX_LOCAL_RANKS * MAILBOX_WORDS];
    uint64_t schedule[SCHEDULE_MAX_BYTES / 8];
    /* A copy reads, and ignores, up to 7 operands past its own. */
    struct operand operands[SCHEDULE_MAX_OPERANDS + ROW_OPERANDS + 8];
    ResumeState queues[MAX_QUEUES];
};

/* Each thread has its own, with the same values. `port` and `ll_only` are constant in each kernel. */
struct Block {
    Shared &shared;
    const struct launch &launch;
    const struct launch_context &context;
    const struct port *port; /* NULL on one node */
    bool ll_only;            /* leaves out the vector moves */
    uint32_t ballot;
};

enum Outcome { OUTCOME_DONE, OUTCOME_YIELDED, OUTCOME_FAILED };

/* A barrier that returns the OR of all threads' bits. Three words in rotation make one barrier enough. */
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

PORTABLE struct task_view block_view(const Block &block)
{
    const Shared &shared = block.shared;
    return {&shared.task, (const struct schedule *)shared.schedule, shared.arenas, shared.mailboxes,
            shared.task.family == FAMILY_COLLECTIVE ? block.port : nullptr};
}

PORTABLE const char *launch_program(const struct launch &launch)
{
    return (const char *)(launch.is_preloaded ? launch.context.preloaded : launch.program);
}

PORTABLE struct launch_queue launch_queue_at(const struct launch &launch, uint32_t index)
{
    return ((const struct launch_queue *)(launch_program(launch) + launch.queues))[index];
}

/* This block's first channel of a queue. It has none unless that is below `queue.blocks`. */
PORTABLE uint32_t block_first_channel(const struct launch &launch, struct launch_queue queue)
{
    return block_index() - queue.first_block + (block_index() < queue.first_block ? launch.blocks : 0);
}
