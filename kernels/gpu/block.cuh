/*
 * What the threads of a block share, and how they agree.
 *
 * An instruction that all threads run takes about 3 ns, and a small call only a few microseconds. So each
 * piece of bookkeeping is left to few threads, and pieces that are due together to different groups.
 */
#pragma once

#include "kernels/gpu/placement.h"
#include "kernels/gpu/platform.cuh"
#include "kernels/wait_status.h"

/* A block is this many groups of threads, each of which can serve every member of a team at once. */
constexpr uint32_t GROUP_THREADS = MAX_LOCAL_RANKS;

/* How many operands of a move with rows are resolved at once. */
constexpr uint32_t ROW_OPERANDS = 128;

static_assert(GPU_THREADS >= MAX_LOCAL_RANKS * MAILBOX_WORDS, "each word of each mailbox has a thread");

/* A queue's place, which the block keeps here while it runs another. */
struct ResumeState {
    struct progress progress;
    uint32_t misses; /* how long it has been polling since it last looked for failures: the first thread's */
    uint16_t work;   /* its index */
    uint16_t channel;
};

enum IterationFlag {
    ITERATION_SIGNALS = 1,
    ITERATION_WAITS = 2,
    ITERATION_IS_LAST = 4,
    ITERATION_LEARNS = 8,    /* its wait brings the headers into the block */
    ITERATION_PREPARES = 16, /* the next one is prepared during that wait, if need be on a guess */
};

/* What one thread works out for the whole block about the current iteration. */
struct Iteration {
    uint64_t peers; /* that it signals and waits for */
    uint32_t barrier;
    uint32_t flags;                  /* IterationFlags */
    struct progress moving, waiting; /* during its moves, and after them */
};

/* All that an operand of a lone task needs in each iteration, so that it can be read at once. Its addresses
 * are those of the first chunk, when the first staging buffer is being filled. */
struct alignas(16) SettledOperand {
    const char *source;
    char *target, *staged;
    uint64_t bytes; /* of all chunks */

    /* The distance between the two staging buffers, or 0 for an address that is in neither. */
    uint32_t source_flip, staged_flip;
    uint32_t chunk, lag;
    uint32_t flags; /* enum operand_flag */
    uint32_t votes; /* in an iteration in which it has a chunk */
    uint32_t depth; /* of the task */
    uint32_t prefetches;
};

/* A part of each block of a work: see staged_group.cuh. */
struct GroupPiece {
    const char *in;
    char *out;
    uint32_t in_stride, out_stride;
    int32_t bytes;             /* from here to the end of the block */
    uint16_t readers, sources; /* a bit for each rank, this one included */
    uint8_t type, op;
    bool reduces;
};

/* How long a block that may park has been as it is. */
struct Stall {
    uint64_t state, since;
    bool has_moved; /* in this round */
};

struct alignas(16) Shared {
    struct task task;
    uint64_t failure;  /* an error word, once a task of this block has failed */
    uint64_t departed; /* read before the last look at the mailboxes */
    uint64_t ticket;   /* of the first message being posted */
    uint32_t votes[3];
    uint32_t stops; /* tells the threads that poll for LL words to give up */
    uint32_t has_entered;
    uint32_t work; /* the index of the task's */
    Iteration iteration;
    struct wait_status wait;
    Stall stall;
    struct notice notice;
    char *arenas[MAX_LOCAL_RANKS];
    uint64_t *outboxes[MAX_LOCAL_RANKS], *inboxes[MAX_LOCAL_RANKS]; /* the task's mailboxes, by member */
    uint64_t program[LAUNCH_INLINE_BYTES / 8];
    uint64_t mailboxes[MAX_LOCAL_RANKS * MAILBOX_WORDS];
    alignas(16) uint64_t schedule[SCHEDULE_MAX_BYTES / 8];
    alignas(16) struct placed_move moves[SCHEDULE_MAX_MOVES];
    ResumeState queues[MAX_QUEUES];
    /* A copy reads, and ignores, up to 7 operands past its own. */
    union {
        struct operand operands[SCHEDULE_MAX_OPERANDS + 8];
        GroupPiece pieces[GROUP_MAX_BLOCK_PIECES];
    };
    union alignas(16) {
        struct operand rows[ROW_OPERANDS + 8];               /* across nodes */
        struct placed_operand placed[SCHEDULE_MAX_OPERANDS]; /* within one */
        SettledOperand settled[LONE_MAX_OPERANDS];           /* of a lone task */
    };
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

/* Whether it leaves a wait even if it has no other queue, since it may park. */
PORTABLE bool block_may_yield(const Block &block)
{
    return !block.ll_only && RARELY(block.launch.round & ROUND_PARKS);
}

/* In place of a digest, which is odd: the writer may park. */
constexpr uint64_t GROUP_OF_ROUNDS = 2;

/*
 * Lets the next kernel start early, unless the headers' `flags` say that a rank may park. On a GPU that ranks
 * share, that kernel could take the multiprocessors which the parked one needs, while it waits for this.
 */
PORTABLE void successor_admit_unless_parking(uint32_t round, uint32_t flags)
{
    if (!(round | (flags & POLL_OTHER_GROUP)))
        successor_admit();
}

PORTABLE struct task_view block_view(const Block &block)
{
    const Shared &shared = block.shared;
    return {&shared.task, (const struct schedule *)shared.schedule, shared.arenas, shared.mailboxes,
            shared.task.family == FAMILY_COLLECTIVE ? block.port : nullptr};
}

/* A block with several tasks has a copy, which is quicker to read. */
PORTABLE const char *block_program(const Block &block)
{
    const struct launch &launch = block.launch;
    return (const char *)(launch.has_one_task_each ? launch.program
                          : launch.is_preloaded    ? block.context.preloaded
                                                   : block.shared.program);
}

PORTABLE struct launch_queue launch_queue_at(const struct launch &launch, const char *program, uint32_t index)
{
    return ((const struct launch_queue *)(program + launch.queues))[index];
}

/* The queue that this block serves, if no block serves two. */
PORTABLE uint32_t block_only_queue(const struct launch &launch, const char *program)
{
    const struct launch_queue *queues = (const struct launch_queue *)(program + launch.queues);
    uint32_t index = 0;

    while (block_index() >= queues[index].first_block + queues[index].blocks)
        index++;
    return index;
}

/* This block's first channel of a queue. It has none unless that is below `queue.blocks`. */
PORTABLE uint32_t block_first_channel(const struct launch &launch, struct launch_queue queue)
{
    return block_index() - queue.first_block + (block_index() < queue.first_block ? launch.blocks : 0);
}
