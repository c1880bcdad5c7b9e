/*
 * The fused AllReduceRmsNorm, whose steps libclient/algo/node/all_reduce_norm.c lists.
 *
 * A task is one operation of its channel, with the executor's headers, signals and buffers, so it fails and
 * is diagnosed as any other. Its signals are sent with LL too, unfenced: they tell a wait which peer it
 * lacks.
 */
#pragma once

#include "kernels/gpu/norm_tile.cuh"
#include "kernels/gpu/task.cuh"

/* Polls between looks at the status page. Each reads many words. */
constexpr uint32_t NORM_POLLS = WAIT_POLLS / 4;

/* A task and its current chunk. A *slice* holds one rank's lanes of all the chunk's strips, side by side. */
struct NormTask {
    TileShape shape;
    uint32_t begin, end; /* of the task's remaining rows, in the caller's buffers */
    uint32_t rows, strips;
    uint32_t barriers; /* before the chunk */
    bool is_ll, has_two_shots;
    uint32_t pitch; /* the bytes of a strip in a slice */
    uint32_t owner; /* who sums this thread's lane; with one shot, the peer */
    uint32_t place; /* of that lane in the owner's slice */
    uint32_t half;  /* with LL: how far the second half of a vector is from the first */
};

PORTABLE void norm_chunk_cut(const Block &block, NormTask &norm_task)
{
    norm_task.rows = minifloat_min(norm_task.end - norm_task.begin, block.shared.task.work.chunk) /
                     norm_task.shape.row_bytes;
    norm_task.strips = norm_task.rows * row_strips(norm_task.shape);
}

PORTABLE NormTask norm_task_of(const Block &block, const struct norm &norm)
{
    const struct task_view view = block_view(block);
    const struct task *task = view.task;
    uint32_t shots = view.schedule->depth, lanes = norm_slice_lanes(task->size, shots);
    NormTask norm_task = {};

    norm_task.shape =
        tile_shape_of(norm, task->work.in, norm.hidden * element_bytes((enum element_type)norm.type));
    norm_task.begin = (uint32_t)task->begin;
    norm_task.end = (uint32_t)(task->begin + task->length);
    norm_task.is_ll = view.schedule->is_ll;
    norm_task.has_two_shots = shots == 2;
    norm_task.pitch = lanes * VECTOR_BYTES;
    norm_task.owner = shots == 2 ? norm_task.shape.lane / lanes : !task->me;
    norm_task.place = norm_task.shape.lane % lanes * VECTOR_BYTES;
    norm_task.half = task->layout.collective.ll_bytes / (LL_EXPANSION * shots);
    norm_chunk_cut(block, norm_task);
    return norm_task;
}

/* The staging buffer of `member` that the chunk's first or second shot fills. */
PORTABLE char *norm_staging(const Block &block, const NormTask &norm_task, uint32_t member, uint32_t shot)
{
    const struct task *task = &block.shared.task;
    struct progress progress = {};

    progress.barriers = norm_task.barriers + shot;
    return block.shared.arenas[member] + arena_staging(&task->layout, FAMILY_COLLECTIVE, task->channel, 0,
                                                       progress_staging_parity(task, &progress));
}

PORTABLE void ll_vector_store(char *to, uint32_t half, uint64_t flag, const Vector &vector)
{
    ll_store(to, flag << 32 | vector.words[0], flag << 32 | vector.words[1]);
    ll_store(to + half, flag << 32 | vector.words[2], flag << 32 | vector.words[3]);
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

PORTABLE void norm_signal(Block &block, const NormTask &norm_task, uint32_t shot)
{
    const struct task *task = &block.shared.task;
    uint64_t word = signal_word(task->counters.operations, norm_task.barriers + shot + 1);

    if (thread_index() == task->me * MAILBOX_WORDS + WORD_SIGNAL)
        block.shared.mailboxes[thread_index()] = word;
    block_sync();
    if (thread_signals(task_peers(task)))
        signal_send(block, WORD_SIGNAL, word, !norm_task.is_ll);
}

/* The vectors that a thread takes as LL words. */
struct LlVectors {
    const char *first;
    uint32_t count, pitch, half;
};

/* Waits for the peers' headers and signals, and for those vectors. Returns false if the task has failed. */
template <uint32_t MOST>
PORTABLE bool norm_wait(Block &block, const LlVectors &from, Vector (&taken)[MOST])
{
    const struct task *task = &block.shared.task;
    uint32_t flag = ll_flag(task->counters.operations), misses = 0;
    bool serves_peer = thread_serves_peer(task);

    for (;;) {
        uint32_t flags, polls = NORM_POLLS;
        do {
            Vector low[MOST] = {}, high[MOST] = {};
#pragma unroll
            for (uint32_t index = 0; index < MOST; index++) {
                if (index < from.count) {
                    low[index] = ll_load(from.first + index * from.pitch);
                    high[index] = ll_load(from.first + index * from.pitch + from.half);
                }
            }
            flags = serves_peer ? mailbox_poll(block, block.shared.inboxes[thread_member()], ~0ull,
                                               thread_expects(block), 1)
                                : 0;
#pragma unroll
            for (uint32_t index = 0; index < MOST; index++) {
                taken[index] = {
                    {low[index].words[0], low[index].words[2], high[index].words[0], high[index].words[2]}};
                if (index < from.count && !(ll_has_flag(low[index], flag) && ll_has_flag(high[index], flag)))
                    flags |= POLL_MISSING;
            }
        } while ((flags & POLL_MISSING) && --polls);

        flags = block_vote(block, flags & POLL_UNSATISFIED);
        if (!RARELY(flags))
            break;
        if (wait_has_failed(block, {}, task_peers(task), flags, NORM_POLLS, misses))
            return false;
    }
    wait_end(block, misses);
    return true;
}

/* Step 1. `tile` is the first of the input. */
PORTABLE void norm_scatter(const Block &block, const NormTask &norm_task, Tile tile)
{
    const struct task_view view = block_view(block);
    const struct task *task = view.task;
    TileShape shape = tile_fill(norm_task.shape, norm_task.rows);

    if (norm_task.is_ll) {
        char *to = ll_buffer(&view, task->me, norm_task.owner) + norm_task.place;
        EACH_STRIP (strip)
            if (strip < shape.strips)
                ll_vector_store(to + strip * norm_task.pitch, norm_task.half,
                                ll_flag(task->counters.operations), tile.vectors[strip]);
        return;
    }
    char *to = norm_staging(block, norm_task, norm_task.owner, 0) + norm_task.place +
               (norm_task.has_two_shots ? task->me * norm_task.strips * norm_task.pitch : 0);
    const char *in = task->work.in + norm_task.begin;
    for (uint32_t row = tile_rows(shape); shape.strips; row += tile_rows(shape)) {
        const TileShape next = tile_fill(shape, norm_task.rows - minifloat_min(row, norm_task.rows));
        const Tile following = tile_load(next, in + row * shape.row_bytes, shape.row_bytes);
        EACH_STRIP (strip)
            if (strip < shape.strips)
                vector_store(to + strip * norm_task.pitch, tile.vectors[strip]);
        to += shape.strips * norm_task.pitch;
        shape = next;
        tile = following;
    }
}

template <typename Format>
PORTABLE void vectors_add(Sums<Format> &sums, const Vector *vectors, uint32_t count)
{
#pragma unroll
    for (uint32_t index = 0; index < NORM_LL_MAX_RANKS; index++)
        if (index < count)
            sums_add(sums, vectors[index], 1);
}

template <typename Format>
PORTABLE Vector vectors_sum(const Vector *vectors, uint32_t count)
{
    Sums<Format> sums;

    sums_clear(sums);
    vectors_add(sums, vectors, count);
    return sums_pack(sums);
}

template <typename Format>
PORTABLE void slices_sum(const char *slices, uint32_t count, uint32_t bytes, char *to)
{
    for (uint32_t at = thread_index() * VECTOR_BYTES; at < bytes; at += NORM_STRIP_BYTES) {
        Sums<Format> sums;
        sums_clear(sums);
        for (uint32_t first = 0; first < count; first += NORM_LL_MAX_RANKS) {
            Vector vectors[NORM_LL_MAX_RANKS] = {};
#pragma unroll
            for (uint32_t index = 0; index < NORM_LL_MAX_RANKS; index++)
                if (first + index < count)
                    vectors[index] = vector_load(slices + ((first + index) * bytes + at));
            vectors_add(sums, vectors, count - first);
        }
        vector_store(to + at, sums_pack(sums));
    }
}

/* Step 2. With LL a thread has one vector of the slice, and the first threads, which serve mailboxes, least
 * often. */
PORTABLE bool norm_reduce(Block &block, const NormTask &norm_task, uint32_t type)
{
    const struct task_view view = block_view(block);
    const struct task *task = view.task;
    uint32_t bytes = norm_task.strips * norm_task.pitch,
             at = (NORM_LANES - 1 - norm_task.shape.lane) * VECTOR_BYTES;
    bool sums =
        norm_task.is_ll && at < bytes && task->me * norm_task.pitch + at % norm_task.pitch < NORM_STRIP_BYTES;
    const char *first = ll_buffer(&view, 0, task->me);
    Vector vectors[NORM_LL_MAX_RANKS];

    if (!norm_wait(block,
                   {first + at, sums ? task->size : 0, (uint32_t)(ll_buffer(&view, 1, task->me) - first),
                    norm_task.half},
                   vectors))
        return false;
    if (sums) {
        const Vector sum = WITH_FORMAT(type, vectors_sum, vectors, task->size);
        uint32_t offset =
            (uint32_t)(ll_buffer(&view, task->me, 0) - view.arenas[0]) + LL_EXPANSION * norm_task.half + at;
        uint32_t flag = ll_flag(task->counters.operations), size = task->size;
#pragma unroll
        for (uint32_t member = 0; member < NORM_LL_MAX_RANKS; member++)
            if (member < size)
                ll_vector_store(view.arenas[member] + offset, norm_task.half, flag, sum);
    } else if (!norm_task.is_ll) {
        WITH_FORMAT(type, slices_sum, norm_staging(block, norm_task, task->me, 0), task->size, bytes,
                    norm_staging(block, norm_task, task->me, 1));
    }
    norm_signal(block, norm_task, 1);
    return true;
}

/* Returns where the next tile is. */
PORTABLE const char *slice_load(const TileShape &shape, const char *from, uint32_t pitch, Tile &tile)
{
    EACH_STRIP (strip)
        if (strip < shape.strips)
            tile.vectors[strip] = vector_load(from + strip * pitch);
    return from + shape.strips * pitch;
}

/* Step 3. What it can is loaded before the wait, and each further tile while the one before is normalised. */
PORTABLE bool norm_finish(Block &block, const NormTask &norm_task, const struct norm &norm, bool ends_launch)
{
    static_assert(sizeof(NormTotals) <= sizeof(Shared::placed), "the totals take the place of the operands");
    NormTotals &totals = *(NormTotals *)block.shared.placed;
    const struct task_view view = block_view(block);
    const struct task *task = view.task;
    TileShape shape = tile_fill(norm_task.shape, norm_task.rows);
    uint32_t at = norm_task.begin, row_bytes = shape.row_bytes;
    const char *in = task->work.in;
    const char *slice =
        norm_task.place + (norm_task.is_ll ? ll_buffer(&view, norm_task.owner, task->me) +
                                                 (norm_task.has_two_shots ? LL_EXPANSION * norm_task.half : 0)
                           : norm_task.has_two_shots ? norm_staging(block, norm_task, norm_task.owner, 1)
                                                     : norm_staging(block, norm_task, task->me, 0));
    const Tile weights = tile_load(shape, norm.weight, 0);
    Tile residual = tile_load(shape, norm.residual + at, row_bytes), own = {}, taken;

    if (!norm_task.has_two_shots)
        own = tile_load(shape, in + at, row_bytes);
    if (!norm_wait(block, {slice, norm_task.is_ll ? shape.strips : 0, norm_task.pitch, norm_task.half},
                   taken.vectors))
        return false;
    if (ends_launch)
        successor_admit();
    if (!norm_task.is_ll)
        slice = slice_load(shape, slice, norm_task.pitch, taken);

    for (uint32_t left = norm_task.rows; left;) {
        Tile tile = taken;
        if (!norm_task.has_two_shots)
            WITH_FORMAT(norm.type, tile_add, shape, tile, own);
        WITH_FORMAT(norm.type, tile_add, shape, tile, residual);

        left -= minifloat_min(left, tile_rows(shape));
        const TileShape next = tile_fill(shape, left);
        uint32_t further = at + tile_rows(shape) * row_bytes;
        if (left) {
            slice = slice_load(next, slice, norm_task.pitch, taken);
            residual = tile_load(next, norm.residual + further, row_bytes);
            if (!norm_task.has_two_shots)
                own = tile_load(next, in + further, row_bytes);
        }
        tile_store(shape, norm.residual_out + at, tile);
        WITH_FORMAT(norm.type, tile_square, shape, tile, 0, totals);
        scales_find(norm, shape, totals);
        WITH_FORMAT(norm.type, tile_scale, shape, tile, weights, totals);
        tile_store(shape, norm.out + at, tile);
        shape = next;
        at = further;
    }
    return true;
}

PORTABLE Tile norm_first_tile(const Block &block, const NormTask &norm_task)
{
    return tile_load(tile_fill(norm_task.shape, norm_task.rows), block.shared.task.work.in + norm_task.begin,
                     norm_task.shape.row_bytes);
}

/* Runs the fetched task. Returns false if it has failed. */
PORTABLE bool norm_task_run(Block &block, const struct norm &norm, bool ends_launch)
{
    NormTask norm_task = norm_task_of(block, norm);
    const HeaderDraft draft = header_begin(block, 0);

    if (thread_index() == COUNTING_THREAD)
        block.shared.iteration.waiting = {};
    predecessor_await();
    Tile first = norm_first_tile(block, norm_task);
    if (!norm_start(block, draft))
        return false;
    for (;;) {
        uint32_t next = norm_task.begin + norm_task.rows * norm_task.shape.row_bytes;
        norm_scatter(block, norm_task, first);
        norm_signal(block, norm_task, 0);
        if ((norm_task.has_two_shots && !norm_reduce(block, norm_task, norm.type)) ||
            !norm_finish(block, norm_task, norm, ends_launch && next == norm_task.end))
            return false;
        norm_task.barriers += 1 + norm_task.has_two_shots;
        if (next == norm_task.end)
            break;
        norm_task.begin = next;
        norm_chunk_cut(block, norm_task);
        first = norm_first_tile(block, norm_task);
    }
    if (thread_index() == COUNTING_THREAD)
        block.shared.iteration.waiting.barriers = norm_task.barriers;
    task_end(block);
    return true;
}

KERNEL(ncclKernel_ferry_norm, struct fused_norm_launch)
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
        if (!norm_task_run(block, whole.norm, channel + launch.blocks >= channels)) {
            task_give_up(block, {});
            break;
        }
        block_sync();
    }
    block_close(block);
}
