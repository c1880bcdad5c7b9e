/* Each block serves its channels of a launch's queues round-robin, so that no queue waits for another. */
#pragma once

#include "kernels/gpu/park.cuh"
#include "kernels/gpu/task.cuh"

struct TaskPlace {
    uint32_t work, channel;
};

/* The first of `channel` and every `blocks`-th after it that is not below the work's. */
PORTABLE uint32_t channel_from(const struct work &work, uint32_t channel, uint32_t blocks)
{
    while (channel < work.first_channel)
        channel += blocks;
    return channel;
}

/*
 * This block's first task at `place` or after it. There is none if its work is the queue's end. Most works
 * may be other blocks', and in device memory, so threads look at many at once.
 */
PORTABLE TaskPlace task_find(Block &block, struct launch_queue queue, TaskPlace place)
{
    constexpr uint32_t AT_ONCE = 32;
    const struct work *works = (const struct work *)block_program(block);
    uint32_t first_channel = block_first_channel(block.launch, queue);

    if (place.work == queue.end || work_has_channel(works + place.work, place.channel))
        return place;
    for (uint32_t first = place.work; first < queue.end; first += AT_ONCE) {
        uint32_t index = first + thread_index();
        bool has_task =
            thread_index() < AT_ONCE && index < queue.end &&
            work_has_channel(works + index,
                             channel_from(works[index], index == place.work ? place.channel : first_channel,
                                          queue.blocks));
        uint32_t found = block_vote(block, has_task ? 1u << thread_index() : 0);
        if (found) {
            index = first + highest_bit(found & -found);
            return {index, channel_from(works[index], index == place.work ? place.channel : first_channel,
                                        queue.blocks)};
        }
    }
    return {queue.end, 0};
}

/*
 * Takes a queue as far as it goes, from `place`. Returns whether it has ended, or given up. A block with
 * several channels of a work takes them in rising order, so the first unfinished one is running on every
 * rank, whatever its grid.
 */
PORTABLE bool queue_advance(Block &block, uint32_t index, TaskPlace place, bool resumes, bool alone)
{
    const struct launch &launch = block.launch;
    Shared &shared = block.shared;

    for (;; resumes = false) {
        bool ends_launch = alone;
        if (!launch.has_one_task_each) {
            const struct launch_queue queue = launch_queue_at(launch, block_program(block), index);
            place = task_find(block, queue, place);
            if (place.work == queue.end)
                return true;
            ends_launch = alone && place.work + 1 == queue.end &&
                          !work_has_channel((const struct work *)block_program(block) + place.work,
                                            place.channel + queue.blocks);
        }
        task_fetch(block, place.work, place.channel);
        Outcome outcome = task_run(block, shared.queues[index], resumes, alone, ends_launch);
        if (launch.has_one_task_each && outcome == OUTCOME_DONE && alone)
            block_close_well(block, COUNTING_THREAD);

        /* Reading these again spares the moves their registers. */
        bool ordered = shared.task.work.is_ordered;
        place = {shared.work, shared.task.channel};
        if (outcome == OUTCOME_YIELDED && thread_index() == 0) {
            shared.queues[index].work = (uint16_t)place.work;
            shared.queues[index].channel = (uint16_t)place.channel;
        }
        block_sync();
        if (outcome != OUTCOME_DONE)
            return outcome == OUTCOME_FAILED;
        if (ordered && thread_index() == 0)
            work_task_finish((struct work *)block.context.preloaded, place.work);
        if (ends_launch || launch.has_one_task_each)
            return true;
        place.channel += launch_queue_at(launch, block_program(block), index).blocks;
    }
}

/* One turn for each queue from `first` on that this block serves. Returns how many have more to do. */
PORTABLE uint32_t queues_visit(Block &block, uint32_t first, bool starting, bool alone)
{
    const struct launch &launch = block.launch;
    uint32_t unfinished = 0;

    for (uint32_t index = first; index < first + launch.queue_count; index++) {
        const struct launch_queue queue = launch.has_one_task_each
                                              ? launch_queue_at(launch, (const char *)launch.program, index)
                                              : launch_queue_at(launch, block_program(block), index);
        TaskPlace place = {queue.first, block_first_channel(launch, queue)};
        if (place.channel >= queue.blocks)
            continue;
        if (RARELY(!starting))
            place = {block.shared.queues[index].work, block.shared.queues[index].channel};
        if (place.work == QUEUE_ENDED)
            continue;

        if (!queue_advance(block, index, place, !starting, alone))
            unfinished++;
        else if (thread_index() == 0)
            block.shared.queues[index].work = QUEUE_ENDED;
    }
    return unfinished;
}

/* `first` is 0, or 1 for the queue of a group that runs as one. */
PORTABLE void queues_run(Block &block, uint32_t first)
{
    bool alone = !block.launch.shares_blocks && !(block_may_yield(block) && block.context.takes_turns);

    for (bool starting = block.ll_only || !(block.launch.round & ROUND_RESUMES);; starting = false) {
        uint32_t unfinished = queues_visit(block, first, starting, alone);
        if (!unfinished)
            return;
        block_sync();
        alone = !block_may_park(block) && unfinished == 1;
    }
}
