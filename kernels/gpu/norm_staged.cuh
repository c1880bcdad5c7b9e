/*
 * AllReduceRmsNorm through the staging buffers, whose steps libclient/algo/node/all_reduce_norm.c lists.
 *
 * A task is one operation of its channel, with the executor's headers, signals and buffers, so it fails and
 * is diagnosed as any other.
 */
#pragma once

#include "kernels/gpu/norm_row.cuh"
#include "kernels/gpu/task.cuh"

/* A *slice* holds one rank's share of all the task's strips, side by side. */
struct NormTask {
    RowShape shape;
    uint32_t begin, end; /* in the caller's buffers */
    bool has_two_shots;
    uint32_t pitch, row_pitch; /* the bytes of a strip, and of a row, in a slice */
    uint32_t slice_bytes;
    uint32_t owner; /* who sums this thread's vectors; with one shot, the peer */
    uint32_t place; /* of the first of them in the owner's slice */
};

PORTABLE NormTask norm_task_of(const Block &block, const struct norm &norm)
{
    const struct task_view view = block_view(block);
    const struct task *task = view.task;
    const RowShape shape = {(uint32_t)norm_row_bytes(&norm), thread_index() * VECTOR_BYTES,
                            norm_is_aligned(norm, task->work.in)};
    uint32_t shots = view.schedule->depth, pitch = norm_slice_bytes(task->size, shots);
    uint32_t row_pitch = (shape.bytes + NORM_STRIP_BYTES - 1) / NORM_STRIP_BYTES * pitch;

    return {shape,
            (uint32_t)task->begin,
            (uint32_t)(task->begin + task->length),
            shots == 2,
            pitch,
            row_pitch,
            (uint32_t)task->length / shape.bytes * row_pitch,
            shots == 2 ? shape.column / pitch : !task->me,
            shape.column % pitch};
}

/* The staging buffer of `member` that is filled after that many barriers. */
PORTABLE char *norm_staging(const Block &block, uint32_t member, uint32_t barriers)
{
    const struct task *task = &block.shared.task;
    struct progress progress = {};

    progress.barriers = barriers;
    return block.shared.arenas[member] + arena_staging(&task->layout, FAMILY_COLLECTIVE, task->channel, 0,
                                                       progress_staging_parity(task, &progress));
}

/* Follows predecessor_await(). Sends the header, unless the task has failed. */
PORTABLE bool norm_start(Block &block, const HeaderDraft &draft)
{
    const struct task_view view = block_view(block);
    struct progress progress = {};
    uint32_t votes = 0, misses = 0;

    if (thread_index() == COUNTING_THREAD)
        votes = counters_fetch(block);
    else if (thread_index() == ENTRY_THREAD)
        block_enter(block);
    if (RARELY(block_vote(block, votes))) {
        if (block.shared.failure || task_admit(block, progress, misses, draft, true) != OUTCOME_DONE)
            return false;
        group_buffers_wipe(block);
    }
    if (thread_member() < view.task->size) {
        uint64_t word = header_keep(block, {}, draft, 0);
        if (thread_member() != view.task->me)
            header_send(block, word, 0, false);
    }
    return true;
}

/* Signals the peers, and waits for their signals and headers. Returns false if the task has failed. */
PORTABLE bool norm_meet(Block &block, uint32_t barrier)
{
    const struct task *task = &block.shared.task;
    uint64_t word = signal_word(task->counters.operations, barrier), peers = task_peers(task);
    uint32_t misses = 0;

    if (thread_index() == task->me * MAILBOX_WORDS + WORD_SIGNAL)
        block.shared.mailboxes[thread_index()] = word;
    block_sync();
    if (thread_signals(peers))
        signal_send(block, WORD_SIGNAL, word, true);
    for (;;) {
        uint32_t flags = 0;
        if (thread_serves_peer(task))
            flags = mailbox_poll(block, block.shared.inboxes[thread_member()], peers, thread_expects(block),
                                 WAIT_POLLS);
        flags = block_vote(block, flags & POLL_UNSATISFIED);
        if (!RARELY(flags))
            break;
        if (wait_has_failed(block, {}, peers, flags, WAIT_POLLS, misses))
            return false;
    }
    wait_end(block, misses);
    return true;
}

/* Step 1. `row` is the first of the input. */
template <uint32_t STRIPS>
PORTABLE void norm_scatter(const Block &block, const NormTask &norm_task, Row<STRIPS> row)
{
    const struct task *task = &block.shared.task;
    const RowShape &shape = norm_task.shape;
    const char *in = task->work.in;
    char *to = norm_staging(block, norm_task.owner, 0) + norm_task.place +
               (norm_task.has_two_shots ? task->me * norm_task.slice_bytes : 0);

    for (uint32_t at = norm_task.begin; at < norm_task.end; to += norm_task.row_pitch) {
        const Row<STRIPS> current = row;
        if ((at += shape.bytes) < norm_task.end)
            row = row_load<STRIPS>(shape, in + at);
        EACH_STRIP (strip)
            if (row_bytes_left(shape, strip) > 0)
                vector_store(to + strip * norm_task.pitch, current.vectors[strip]);
    }
}

/* Step 2. What lies beyond the ends of rows is summed too, and never read. */
template <typename Format>
PORTABLE void slices_sum(Format, const char *slices, uint32_t count, uint32_t bytes, char *to)
{
    for (uint32_t at = thread_index() * VECTOR_BYTES; at < bytes; at += NORM_STRIP_BYTES) {
        Sums<Format> sums;
        sums_clear(sums);
        for (uint32_t first = 0; first < count; first += VECTOR_LOADS) {
            Vector vectors[VECTOR_LOADS];
#pragma unroll
            for (uint32_t index = 0; index < VECTOR_LOADS; index++)
                if (first + index < count)
                    vectors[index] = vector_load(slices + ((first + index) * bytes + at));
#pragma unroll
            for (uint32_t index = 0; index < VECTOR_LOADS; index++)
                if (first + index < count)
                    sums_add(sums, vectors[index], 1);
        }
        vector_store(to + at, sums_pack(sums));
    }
}

template <uint32_t STRIPS>
PORTABLE Row<STRIPS> slice_load(const NormTask &norm_task, const char *from)
{
    Row<STRIPS> row = {};

    EACH_STRIP (strip)
        if (row_bytes_left(norm_task.shape, strip) > 0)
            row.vectors[strip] = vector_load(from + strip * norm_task.pitch);
    return row;
}

/* Step 3, from the barrier before it. Each row is loaded while the one before it is normalised. */
template <uint32_t STRIPS>
PORTABLE bool norm_finish(Block &block, const NormTask &norm_task, const struct norm &norm, bool ends_launch)
{
    WarpSums<STRIPS> &warps = *(WarpSums<STRIPS> *)block.shared.placed;
    const struct task *task = &block.shared.task;
    const RowShape &shape = norm_task.shape;
    const char *in = task->work.in;
    const char *slice = norm_task.place + (norm_task.has_two_shots ? norm_staging(block, norm_task.owner, 1)
                                                                   : norm_staging(block, task->me, 0));
    const Row<STRIPS> weights = row_load<STRIPS>(shape, norm.weight);
    Row<STRIPS> residual = row_load<STRIPS>(shape, norm.residual + norm_task.begin), own = {};

    if (!norm_task.has_two_shots)
        own = row_load<STRIPS>(shape, in + norm_task.begin);
    if (!norm_meet(block, 1 + norm_task.has_two_shots))
        return false;
    if (ends_launch)
        successor_admit();

    Row<STRIPS> taken = slice_load<STRIPS>(norm_task, slice);
    for (uint32_t at = norm_task.begin, turn = 0; at < norm_task.end; at += shape.bytes) {
        Row<STRIPS> row = norm_task.has_two_shots ? taken : WITH_FORMAT(norm.type, row_add, taken, own);
        row = WITH_FORMAT(norm.type, row_add, row, residual);
        if (uint32_t next = at + shape.bytes; next < norm_task.end) {
            taken = slice_load<STRIPS>(norm_task, slice += norm_task.row_pitch);
            residual = row_load<STRIPS>(shape, norm.residual + next);
            if (!norm_task.has_two_shots)
                own = row_load<STRIPS>(shape, in + next);
        }
        row_store(shape, norm.residual_out + at, row);
        float scale = norm_scale(&norm, WITH_FORMAT(norm.type, row_total, shape, row, warps, turn));
        row_store(shape, norm.out + at, WITH_FORMAT(norm.type, row_scale, row, scale, weights));
    }
    return true;
}

/* Runs the fetched task. Returns false if it has failed. */
template <uint32_t STRIPS>
PORTABLE bool norm_task_run(Block &block, const struct norm &norm, bool ends_launch)
{
    const struct task *task = &block.shared.task;
    const NormTask norm_task = norm_task_of(block, norm);
    const HeaderDraft draft = header_begin(block, 0);

    if (thread_index() == COUNTING_THREAD) {
        block.shared.iteration.waiting = {};
        block.shared.iteration.waiting.barriers = 1 + norm_task.has_two_shots;
    }
    predecessor_await();
    const Row<STRIPS> first = row_load<STRIPS>(norm_task.shape, task->work.in + norm_task.begin);
    if (!norm_start(block, draft))
        return false;
    norm_scatter(block, norm_task, first);
    if (norm_task.has_two_shots) {
        if (!norm_meet(block, 1))
            return false;
        if (ends_launch)
            successor_admit();
        WITH_FORMAT(norm.type, slices_sum, norm_staging(block, task->me, 0), task->size,
                    norm_task.slice_bytes, norm_staging(block, task->me, 1));
    }
    if (!norm_finish<STRIPS>(block, norm_task, norm, ends_launch))
        return false;
    task_end(block);
    return true;
}

KERNEL(ncclKernel_AllReduceRmsNorm_ferry_staged, struct fused_norm_launch)
{
    SHARED Shared storage;
    Shared &shared = shared_pin(storage);
    const struct fused_norm_launch &whole = KERNEL_ARGUMENT(struct fused_norm_launch);
    const struct launch &launch = whole.launch;
    Block block = {shared, launch, launch.context, nullptr, false, 0};
    uint32_t channels = ((const struct work *)launch.program)->channels;

    block_open(block);
    program_fetch(block);
    for (uint32_t channel = block_index(); channel < channels; channel += launch.blocks) {
        task_fetch(block, 0, channel);
        if (!norm_task_run<NORM_PART_BYTES / NORM_STRIP_BYTES>(block, whole.norm,
                                                               channel + launch.blocks >= channels)) {
            task_give_up(block, {});
            break;
        }
        block_sync();
    }
    block_close(block);
}
