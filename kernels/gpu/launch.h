/* What the host passes to the GPU executor's kernels, and what they keep in device memory between launches.
 */
#pragma once

#include "ipc/records.h"
#include "kernels/flag_page.h"
#include "kernels/work.h"

#define GPU_THREADS 512

/* Holistic Trace Analysis takes a kernel for communication only if its name starts as these do. */
#define GPU_RUN_KERNEL "ncclKernel_AnyCollective_ferry_run"
#define GPU_LONE_KERNEL "ncclKernel_AnyCollective_ferry_lone"
#define GPU_LL_KERNEL "ncclKernel_AnyCollective_ferry_ll"
#define GPU_PRELOAD_KERNEL "ncclKernel_ferry_preload"

#define LAUNCH_MAX_WORKS 32768
#define LAUNCH_INLINE_BYTES 2928
#define LAUNCH_MAX_BYTES (LAUNCH_MAX_WORKS * sizeof(struct work) + (256 << 10))
#define PRELOAD_BYTES 3824

/* A thread of the small-message kernel takes one *unit* of each member's data. */
#define LL_UNIT_BYTES 8
#define LL_MAX_MEMBERS 16

/* Of the current round: see park.cuh. The masks are by family, with a bit for each peer. */
struct park_counters {
    uint64_t exits;
    uint64_t blocked[FAMILY_SENT]; /* queues, of which the collectives' has bit 0 */
    uint64_t awaited[FAMILY_SENT]; /* doorbells that will ring for them */
};

/* What a block leaves for its next round. The states of the launch's queues follow. */
struct parked_block {
    uint64_t state, ticket, wait_since;
    uint32_t wait_shown, is_parked;
};

#define PARKED_QUEUE_BYTES 28

PORTABLE uint32_t parked_block_bytes(uint32_t ranks)
{
    return (uint32_t)sizeof(struct parked_block) + (2 + 2 * ranks) * PARKED_QUEUE_BYTES;
}

enum round_flag { ROUND_ANY = 1, ROUND_RESUMES = 2, ROUND_PARKS = 4 };

/* See staged_group.cuh. */
#define GROUP_PIECE_BYTES 2048
#define GROUP_MAX_BLOCK_PIECES 64 /* staged by a block: beyond that, pipelining or zero-copy is as quick */

/* Whether the input has a block for each rank. */
PORTABLE bool kind_sends_blocks(uint32_t kind)
{
    return kind == OPERATION_REDUCE_SCATTER || kind == OPERATION_ALL_TO_ALL || kind == OPERATION_SCATTER;
}

struct gpu_counters {
    uint64_t failure; /* the error word of the first task that failed: no later one starts */
    uint64_t replayed, zero_copy;
    uint64_t replays, replayed_collectives, replay_ended; /* for their records */
    uint64_t finished_blocks;                             /* of the eager launch that is running */
    uint64_t decisions[MAX_CHANNELS];                     /* by block: see group.cuh */
    struct park_counters parking;
};

/* Channel c of a queue runs in block first_block + c % blocks, modulo the grid. */
struct launch_queue {
    uint16_t first, end; /* works */
    uint8_t first_block, blocks;
    uint16_t reserved;
};

struct send_buffer_part;

/* The same for all launches of a communicator. */
struct launch_context {
    char *const *arenas;
    struct channel_counters *channels;
    struct send_buffer_part *send_buffer;
    struct gpu_counters *counters;
    uint64_t *peer_words; /* the part of the region table that kernels have seen, laid out alike */
    uint64_t *preloaded;
    struct status_page *status; /* in host memory, as is `regions` */
    uint64_t *regions;
    struct rank_flags *flags; /* NULL across nodes */
    char *parked;
    uint64_t grace; /* FERRY_ERROR_GRACE, in ticks of the device's wall clock */
    struct arena_layout layout;
    uint32_t rank;
    uint16_t ticks_per_us;
    uint16_t takes_turns;
};

/* What a kernel needs for its record. An eager one uses only `slot`, and a replayed one only the rest. */
struct launch_record {
    struct launch_summary summary;
    uint32_t collectives, slot;
};

/*
 * A launch's *program* is its works, then its queues, then the works' schedules. It travels as a kernel
 * argument, so a captured launch owns no memory. One that does not fit, or has ordered works, which the
 * kernel changes, is first copied to `preloaded` by launches of the preload kernel.
 */
struct launch {
    struct launch_context context;
    uint64_t completed; /* the status page's count once this launch has ended, or 0 in a graph */
    struct launch_record record;
    uint32_t work_count;
    uint16_t queue_count, blocks;
    uint32_t queues; /* their offset in the program */
    uint8_t is_preloaded;
    uint8_t shares_blocks;     /* some block serves several queues */
    uint8_t has_one_task_each; /* for every block, and it is not preloaded */
    uint8_t round;             /* 0 unless it is launched in rounds: enum round_flag */

    /* If not 0, the only queue has collectives that run as one if all ranks have this digest: see group.cuh.
     */
    uint64_t group;
    int16_t group_skipped; /* what that adds to channel 0's count of skipped collectives */
    uint16_t pieces;       /* if it runs in one exchange through the staging buffers: see staged_group.cuh */
    uint8_t block_pieces, piece_cells;

    uint8_t planned_members; /* the size of each work's team if the host has made their ll_plans, or 0 */

    char *ll_arenas[LL_MAX_MEMBERS]; /* the first of `context.arenas`, which are quicker to read here */
    uint64_t program[LAUNCH_INLINE_BYTES / 8];
};

struct preload {
    uint64_t *to;
    uint64_t count;
    uint64_t words[PRELOAD_BYTES / 8];
};

static_assert(sizeof(struct preload) <= 3840, "arguments are limited to 4 KiB, the runtime's own included");
