/* The GPU executor's kernels, for CUDA and HIP: each block serves its lanes of a launch's queues by turns. */
#include "kernels/gpu/run_task.cuh"

/* The barrier after the first fetch covers this too. */
PORTABLE void block_open(Block &block, const struct launch &launch)
{
    const struct launch_context &context = block.context;
    Shared &shared = block.shared;
    uint32_t group = thread_index() / GROUP_THREADS, index = thread_index() % GROUP_THREADS;

    if (group == 3 && index < context.layout.ranks) {
        shared.arenas[index] = context.arenas[index];
    } else if (group == 4) {
        group_copy(shared.task.layout, context.layout);
    } else if (group == 5 && index == 0) {
        shared.failure = word_load(&context.counters->failure);
        shared.departed = 0;
        shared.votes[0] = shared.votes[1] = shared.votes[2] = 0;
        shared.showing = false;
    } else if (group == 6 && index == 0 && block_index() == 0 && !launch.completed) {
        /* Counted on entry, so that the write to the host is over when the kernel ends. */
        word_store(&context.status->replayed, context.counters->replayed += launch.work_count);
    }
}

/* A failed operation must not look complete, so the kernel stays until the application knows. */
PORTABLE void failure_hold(const Block &block)
{
    const volatile struct status_page *status = block.context.status;

    failure_record(block, block.shared.failure, nullptr);
    for (uint64_t start = wall_clock(); !status->error_seen; nap())
        if (wall_clock() - start > block.context.grace)
            stream_fault();
}

/* For one thread. The last block to end an eager launch tells the host. */
PORTABLE void block_close(const Block &block, const struct launch &launch)
{
    struct gpu_counters *counters = block.context.counters;

    if (block.shared.failure)
        return failure_hold(block);
    if (!launch.completed)
        return;
    if (launch.blocks > 1) {
        if (device_add(&counters->finished_blocks, 1) + 1 < launch.blocks)
            return;
        word_store(&counters->finished_blocks, 0);
    }
    /* Queues in different blocks may have copied this count to the host out of order. */
    if (launch.queue_count > 1)
        word_store(&block.context.status->zero_copy, word_load(&counters->zero_copy));
    word_store(&block.context.status->completed, launch.completed);
}

/* Takes a queue as far as it goes. Returns whether it has ended, or given up. */
PORTABLE bool queue_advance(Block &block, const struct launch &launch, Bookmark &at, uint32_t end,
                            uint32_t lane, bool alone)
{
    for (; at.work != end; at.work++) {
        if (launch.work_count <= LAUNCH_INLINE_WORKS)
            task_fetch(block, launch.works[at.work], lane);
        else
            task_fetch(block, block.context.preloaded[at.work], lane);
        block_sync();
        Outcome outcome = lane < block.shared.task.work.lanes ? task_run(block, at, alone) : OUTCOME_DONE;
        block_sync();
        if (outcome == OUTCOME_YIELDED)
            return false;
        if (outcome == OUTCOME_FAILED)
            break;
    }
    at.work = end;
    return true;
}

/* One turn for each queue that has a lane in this block. Returns how many have more to do. */
PORTABLE uint32_t queues_visit(Block &block, const struct launch &launch, bool starting, bool alone)
{
    uint32_t unfinished = 0, first = 0;

    for (uint32_t index = 0; index < launch.queue_count; first = launch.queues[index++].end) {
        const struct launch_queue queue = launch.queues[index];
        uint32_t lane =
            block_index() - queue.first_block + (block_index() < queue.first_block ? launch.blocks : 0);
        if (lane >= queue.lanes)
            continue;

        Bookmark at = {{}, first, 0};
        if (!starting)
            at = block.shared.bookmarks[index];
        if (at.work == queue.end)
            continue;
        unfinished += !queue_advance(block, launch, at, queue.end, lane, alone);
        if (thread_index() == 0)
            block.shared.bookmarks[index] = at;
    }
    return unfinished;
}

KERNEL(ferry_run, struct launch)
{
    SHARED Shared shared;
    const struct launch &launch = KERNEL_ARGUMENT(struct launch);
    Block block = {shared, launch.context, 0};

    block_open(block, launch);
    uint32_t unfinished = launch.queue_count;
    for (bool starting = true;; starting = false) {
        unfinished = queues_visit(block, launch, starting, unfinished == 1);
        if (!unfinished)
            break;
        block_sync();
    }
    if (thread_index() == 0)
        block_close(block, launch);
}

KERNEL(ferry_preload, struct preload)
{
    const struct preload &preload = KERNEL_ARGUMENT(struct preload);

    static_assert(sizeof(preload.works) <= 8 * GPU_THREADS, "a thread copies one word");
    if (thread_index() < preload.count * sizeof(struct work) / 8)
        ((uint64_t *)preload.to)[thread_index()] = ((const uint64_t *)preload.works)[thread_index()];
}
