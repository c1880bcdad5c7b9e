/* The GPU executor's kernels, for CUDA and HIP. */
#include "kernels/gpu/ll.cuh"
#include "kernels/gpu/lone.cuh"
#include "kernels/gpu/norm_ll.cuh"
#include "kernels/gpu/norm_staged.cuh"
#include "kernels/gpu/one_sided.cuh"
#include "kernels/gpu/p2p.cuh"
#include "kernels/gpu/queues.cuh"
#include "kernels/gpu/staged_group.cuh"
#include "kernels/gpu/stream_ops.cuh"
#include "kernels/gpu/unrolled.cuh"

KERNEL(ncclKernel_AnyCollective_ferry_run, struct launch)
{
    SHARED Shared storage;
    Shared &shared = shared_pin(storage);
    const struct launch &launch = KERNEL_ARGUMENT(struct launch);
    Block block = {shared, launch, launch.context, nullptr, false, 0};

    profile_start();
    block_open(block);
    program_fetch(block);
    if (RARELY(launch.round))
        round_begin(block);
    GroupOutcome outcome = launch.group ? group_run(block) : GROUP_APART;
    if (launch.group)
        block_sync();
    if (outcome != GROUP_DONE)
        queues_run(block, outcome == GROUP_SIDE_BY_SIDE);
    block_close(block);
    round_finish(block);
}

KERNEL(ncclKernel_AnyCollective_ferry_lone, struct launch)
{
    SHARED Shared storage;
    Shared &shared = shared_pin(storage);
    const struct launch &launch = KERNEL_ARGUMENT(struct launch);
    Block block = {shared, launch, launch.context, nullptr, false, 0};

    profile_start();
    block_open(block);
    lone_run(block);
    task_give_up(block, block.shared.iteration.waiting);
    block_close(block);
}

KERNEL(ncclKernel_AnyCollective_ferry_ll, struct launch)
{
    SHARED Shared storage;
    Shared &shared = shared_pin(storage);
    const struct launch &launch = KERNEL_ARGUMENT(struct launch);
    Block block = {shared, launch, launch.context, nullptr, true, 0};

    block_open(block);
    if (!launch.group)
        ll_run<true>(block);
    else if (ll_group_run(block))
        block_leave(block, COUNTING_THREAD);
    program_fetch(block);
    queues_run(block, 0);
    block_close(block);
}

/* A block alternates between its queues and its p2p engine. */
KERNEL(ncclKernel_AnyCollective_ferry_network, struct network_launch)
{
    SHARED Shared storage;
    Shared &shared = shared_pin(storage);
    SHARED NetworkShared network;
    const struct network_launch &whole = KERNEL_ARGUMENT(struct network_launch);
    const struct launch &launch = whole.launch;
    const struct work_partition &partition = whole.partition;
    Block block = {shared, launch, launch.context, &whole.port, false, 0};
    NetBlock net = {block, network, whole.port};
    uint32_t unfinished = launch.queue_count, engine = launch.blocks - 1 - block_index();
    bool carrying = engine < partition.p2p_engines;

    profile_start();
    block_open(block);
    program_fetch(block);
    if (RARELY(launch.round))
        round_begin(block);
    UnrolledEnd end = whole.unrolled ? unrolled_run(block, whole.unrolled) : UNROLLED_NOT_STARTED;
    if (end == UNROLLED_DONE)
        block_close_well(block, COUNTING_THREAD);
    if (whole.checks_keys)
        revoked_keys_drop(block);
    if (carrying) {
        block_sync();
        predecessor_await();
        if (thread_index() == 0) {
            shared.failure = word_load(&launch.context.counters->failure);
            block_enter(block);
            p2p_engine_start(&network.p2p, &whole.port, (const struct work *)block_program(block),
                             partition.firsts[engine], engine, partition.p2p_engines);
        }
        block_sync();
    }
    for (bool starting = end != UNROLLED_WAITING && !(launch.round & ROUND_RESUMES), stalls = false;
         unfinished || carrying; starting = false) {
        if (carrying)
            carrying = p2p_visit(net);
        if (unfinished)
            unfinished = queues_visit(block, 0, starting,
                                      !carrying && !stalls && (unfinished == 1 || !launch.shares_blocks));
        block_sync();
        stalls = unfinished && block_may_park(block);
    }
    block_close(block);
    round_finish(block);
}

KERNEL(ncclKernel_ferry_preload, struct preload)
{
    const struct preload &preload = KERNEL_ARGUMENT(struct preload);

    static_assert(sizeof(preload.words) <= 8 * GPU_THREADS, "a thread copies one word");
    predecessor_await();
    successor_admit();
    if (thread_index() < preload.count)
        preload.to[thread_index()] = preload.words[thread_index()];
}

KERNEL(ncclKernel_ferry_stream_ops, struct stream_ops)
{
    stream_ops_run(KERNEL_ARGUMENT(struct stream_ops));
}
