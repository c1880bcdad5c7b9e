/* What the host passes to the GPU executor's kernels, and what they keep in device memory between launches.
 */
#pragma once

#include "kernels/arena.h"
#include "kernels/plan.h"
#include "kernels/work.h"

#define GPU_THREADS 512
#define GPU_RUN_KERNEL "ferry_run"
#define GPU_PRELOAD_KERNEL "ferry_preload"

#define LAUNCH_INLINE_WORKS 8
#define LAUNCH_MAX_WORKS 32768
#define PRELOAD_WORKS 31

struct gpu_counters {
    uint64_t failure; /* the error word of the first task that failed: no later one starts */
    uint64_t replayed, zero_copy;
    uint64_t finished_blocks; /* of the eager launch that is running */
};

/* Lane l of a queue runs in block (first_block + l) modulo the grid. */
struct launch_queue {
    uint16_t end; /* the index after its last work */
    uint8_t first_block;
    uint8_t lanes; /* the most that any of its works has */
};

/* The same for all launches of a communicator. */
struct launch_context {
    const struct plan *plans;
    char *const *arenas;
    struct channel_state *channels;
    struct gpu_counters *counters;
    uint64_t *links; /* the part of the region table that kernels have seen, laid out alike */
    struct work *preloaded;
    struct status_page *status; /* in host memory, as is `regions` */
    uint64_t *regions;
    uint64_t grace; /* FERRY_ERROR_GRACE, in ticks of the device's wall clock */
    struct arena_layout layout;
    uint32_t rank;
    uint32_t reserved;
};

/*
 * Everything travels as kernel arguments, so a captured launch owns no memory. More works than fit here, and
 * ordered works, which the kernel changes, are first copied to `preloaded` by launches of the preload kernel.
 */
struct launch {
    struct launch_context context;
    uint64_t completed; /* the status page's count once this launch has ended, or 0 in a graph */
    uint32_t work_count;
    uint16_t queue_count, blocks;
    uint64_t preloads; /* 1 if `works` is unused */
    struct launch_queue queues[MAX_QUEUES + 1];
    struct work works[LAUNCH_INLINE_WORKS];
};

struct preload {
    struct work *to;
    uint64_t count;
    struct work works[PRELOAD_WORKS];
};

static_assert(sizeof(struct preload) <= 3840, "arguments are limited to 4 KiB, the runtime's own included");
