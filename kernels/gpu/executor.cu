/* The GPU executor's kernels, for CUDA and HIP: each block serves its lanes of a launch's queues by turns. */
#include "kernels/gpu/lifetime.cuh"
#include "kernels/gpu/network.cuh"
#include "kernels/gpu/one_sided.cuh"
#include "kernels/gpu/p2p.cuh"
#include "kernels/gpu/quick_barriers.cuh"
#include "kernels/gpu/quick_packets.cuh"
#include "kernels/gpu/quick_route.cuh"

/*
 * Takes a queue as far as it goes. Returns whether it has ended, or given up. A block with several lanes of a
 * work takes them in rising order, so the first unfinished lane is running on every rank, whatever its grid.
 */
PORTABLE bool queue_advance(Block &block, const struct launch &launch, Bookmark &at, uint32_t end,
                            uint32_t first_lane, bool alone)
{
    while (at.work != end) {
        uint32_t lane = first_lane + at.round * launch.blocks;
        if (!launch.preloads)
            task_fetch(block, launch.works[at.work], lane);
        else
            task_fetch(block, block.context.preloaded[at.work], lane);
        block_sync();
        uint32_t lanes = block.shared.task.work.lanes;
        bool ordered = lane < lanes && block.shared.task.work.is_ordered;
        if (ordered && !at.misses && task_is_blocked(block, at.work))
            return false;
        Outcome outcome = lane < lanes ? task_run(block, at, alone) : OUTCOME_DONE;
        block_sync();
        if (outcome == OUTCOME_YIELDED)
            return false;
        if (outcome == OUTCOME_FAILED)
            break;
        if (ordered && thread_index() == 0)
            work_task_finish(block.context.preloaded, at.work);
        at.round = lane + launch.blocks < lanes ? at.round + 1 : 0;
        at.work += at.round == 0;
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

        Bookmark at = {{}, first, 0, 0};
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

    predecessor_await();
    replay_count(launch);
    block_open(block);
    uint32_t unfinished = launch.queue_count;
    for (bool starting = true;; starting = false) {
        unfinished = queues_visit(block, launch, starting, unfinished == 1);
        if (!unfinished)
            break;
        block_sync();
    }
    block_close(block, launch, shared.failure);
}

KERNEL(ferry_quick, struct quick_launch)
{
    SHARED Shared shared;
    SHARED QuickShared kept;
    const struct quick_launch &launch = KERNEL_ARGUMENT(struct quick_launch);
    uint32_t first_lanes = launch.tasks[0].work.lanes;
    bool second = block_index() >= first_lanes;
    Block block = {shared, launch.context, 0};
    Quick quick = {block, launch, launch.tasks[second], block_index() - (second ? first_lanes : 0), 0, {}};

    if (thread_index() == 0)
        shared.votes[0] = shared.votes[1] = shared.votes[2] = 0;
    bool done = quick.task.packets ? quick_packets_run(quick) : quick_barriers_run(quick, kept);
    block_close(block, launch, !done && !quick_hand_over(quick));
}

/* A block serves up to three things by turns: its queues within the node, its lane and its p2p engine. */
KERNEL(ferry_network, struct network_launch)
{
    SHARED Shared shared;
    SHARED NetworkShared network;
    const struct network_launch &whole = KERNEL_ARGUMENT(struct network_launch);
    const struct launch &launch = whole.launch;
    const struct work_partition &partition = whole.partition;
    const struct work *works = launch.preloads ? launch.context.preloaded : launch.works;
    Block block = {shared, launch.context, 0};
    NetBlock net = {block, network, whole.port, partition.routed, false};
    uint32_t unfinished = launch.queue_count, engine = launch.blocks - 1 - block_index();
    bool routing = block_index() < partition.lanes, carrying = engine < partition.p2p_engines;

    predecessor_await();
    profile_start();
    replay_count(launch);
    block_open(block);
    if (carrying && thread_index() == 0)
        p2p_engine_start(&network.p2p, &whole.port, works, partition.firsts[engine], engine,
                         partition.p2p_engines);
    for (bool starting = true; unfinished || routing || carrying; starting = false) {
        block_sync();
        if (carrying)
            carrying = p2p_visit(net);
        if (routing)
            routing = lane_visit(net, works, partition.remote, !unfinished && !carrying);
        if (unfinished)
            unfinished = queues_visit(block, launch, starting, unfinished == 1 && !routing && !carrying);
    }
    block_close(block, launch, shared.failure);
}

KERNEL(ferry_quick_route, struct quick_route)
{
    SHARED Shared shared;
    SHARED NetworkShared network;
    const struct quick_route &quick = KERNEL_ARGUMENT(struct quick_route);
    Block block = {shared, quick.context, 0};
    NetBlock net = {block, network, quick.port, 0, false};

    predecessor_await();
    profile_start();
    replay_count(quick);
    block_open(block);
    uint32_t taken = quick_route_run(block, quick);
    if (taken < quick.cue_count)
        quick_route_hand_over(net, quick.work, quick.cues[taken]);
    block_close(block, quick, shared.failure);
}

KERNEL(ferry_preload, struct preload)
{
    const struct preload &preload = KERNEL_ARGUMENT(struct preload);

    static_assert(sizeof(preload.works) <= 8 * GPU_THREADS, "a thread copies one word");
    if (thread_index() < preload.count * sizeof(struct work) / 8)
        ((uint64_t *)preload.to)[thread_index()] = ((const uint64_t *)preload.works)[thread_index()];
}
