/* A round of one-sided operations: all blocks copy, and one thread of the last to finish does the rest. */
#pragma once

#include "kernels/gpu/lifetime.cuh"
#include "kernels/gpu/one_sided.h"
#include "kernels/one_sided_round.h"

constexpr uint32_t RMA_TILE_VECTORS = RMA_TILE_BYTES / GPU_THREADS / sizeof(Vector);
constexpr uint32_t RMA_POLLS_PER_LOOK = 64; /* at the status page, which is across the bus */
constexpr uint32_t RMA_POLLS_PER_SHOW = 2048;

template <typename Unit>
PORTABLE void units_copy(char *to, const char *from, uint32_t bytes)
{
    for (uint32_t at = thread_index() * sizeof(Unit); at < bytes; at += GPU_THREADS * sizeof(Unit))
        *global<Unit>(to + at) = *global<Unit>(from + at);
}

/* All loads come first, to cover a link's latency. */
PORTABLE void vectors_copy(char *to, const char *from, uint32_t bytes)
{
    uint32_t first = thread_index() * sizeof(Vector), step = GPU_THREADS * sizeof(Vector);
    Vector held[RMA_TILE_VECTORS] = {};

#pragma unroll
    for (uint32_t turn = 0; turn < RMA_TILE_VECTORS; turn++)
        if (first + turn * step < bytes)
            held[turn] = vector_load(from + first + turn * step);
#pragma unroll
    for (uint32_t turn = 0; turn < RMA_TILE_VECTORS; turn++)
        if (first + turn * step < bytes)
            vector_store(to + first + turn * step, held[turn]);
}

/* The middle goes in the widest units to which both sides can be aligned. */
PORTABLE void tile_copy(char *to, const char *from, uint32_t bytes)
{
    uint32_t skew = (uint32_t)((uintptr_t)to ^ (uintptr_t)from);
    uint32_t unit = skew % 16 == 0 ? 16 : skew % 4 == 0 ? 4 : skew % 2 == 0 ? 2 : 1;
    uint32_t head = least((0 - (uint32_t)(uintptr_t)to) & (unit - 1), bytes),
             middle = (bytes - head) & (0 - unit);

    units_copy<uint8_t>(to, from, head);
    if (unit == 16)
        vectors_copy(to + head, from + head, middle);
    else if (unit == 4)
        units_copy<uint32_t>(to + head, from + head, middle);
    else if (unit == 2)
        units_copy<uint16_t>(to + head, from + head, middle);
    else
        middle = 0;
    units_copy<uint8_t>(to + head + middle, from + head + middle, bytes - head - middle);
}

/* Each op's tiles start at another block, so that small ones spread out too. */
PORTABLE void round_copy(const struct rma_launch &launch, uint64_t departed)
{
    for (uint32_t index = 0; index < launch.round.count; index++) {
        const struct rma_op &op = launch.round.ops[index];
        if (op.kind != RMA_COPY || rma_peer_is_gone(&op, departed))
            continue;
        for (uint64_t at = (uint64_t)((block_index() + index) % launch.blocks) * RMA_TILE_BYTES;
             at < op.amount; at += (uint64_t)launch.blocks * RMA_TILE_BYTES)
            tile_copy((char *)op.to + at, (const char *)op.from + at,
                      op.amount - at < RMA_TILE_BYTES ? (uint32_t)(op.amount - at) : RMA_TILE_BYTES);
    }
}

PORTABLE void failure_publish(const struct launch_context &context, uint64_t failure)
{
    if (!device_swap_if(&context.counters->failure, 0, failure) && !word_load(&context.status->error))
        word_store(&context.status->error, failure);
}

PORTABLE bool round_is_last(const struct rma_launch &launch)
{
    uint64_t *finished = &launch.context.counters->finished_blocks;

    if (launch.blocks == 1)
        return true;
    system_fence();
    if (device_add(finished, 1) + 1 < launch.blocks)
        return false;
    word_store(finished, 0);
    system_fence();
    return true;
}

/* Returns an error word, or 0. */
PORTABLE uint64_t round_finish(const struct rma_launch &launch)
{
    struct rma_cursor cursor = {};
    struct wait_status wait = {};
    uint64_t failure = word_load(&launch.context.counters->failure), departed;

    for (uint32_t polls = 1; !failure && !rma_advance(&launch.round, &cursor); polls++) {
        if (polls % RMA_POLLS_PER_LOOK == 0)
            failure = rma_failure(&launch.round, cursor.ended, launch.round.count, launch.context.status,
                                  &departed);
        if (polls % RMA_POLLS_PER_SHOW == 0)
            rma_show_wait(&launch.round, &cursor, &wait, launch.context.status, wall_clock());
    }
    wait_status_end(&wait, launch.context.status);
    return failure;
}

KERNEL(ncclKernel_ferry_one_sided, struct rma_launch)
{
    SHARED uint64_t failure, departed;
    const struct rma_launch &launch = KERNEL_ARGUMENT(struct rma_launch);
    const struct launch_context &context = launch.context;

    if (thread_index() == 0) {
        entry_record(launch);
        uint64_t gone = 0;
        uint32_t puts = rma_put_count(&launch.round);
        failure = puts ? rma_failure(&launch.round, 0, puts, context.status, &gone) : 0;
        departed = gone;
        if (failure)
            failure_publish(context, failure);
    }
    block_sync();
    if (!failure)
        round_copy(launch, departed);
    block_sync();
    if (thread_index() != 0 || !round_is_last(launch))
        return;

    uint64_t outcome = round_finish(launch);
    if (outcome) {
        failure_publish(context, outcome);
        failure_linger(context);
    } else {
        end_record(launch);
    }
}
