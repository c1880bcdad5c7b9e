/*
 * AllReduceRmsNorm of a few rows: the small-message kernel's AllReduce, after which each block goes on with
 * the sums that it wrote. One block would be too slow for a row, so the blocks that share one exchange their
 * sums of squares.
 *
 * Peers see the plain AllReduce, so each rank may run that and the local kernel instead.
 */
#pragma once

#include "kernels/gpu/ll.cuh"
#include "kernels/gpu/norm_row.cuh"

constexpr uint32_t SEGMENT_THREADS = NORM_SEGMENT_BYTES / VECTOR_BYTES;

/* A *piece* is the block's span of one slice of the AllReduce. It lies in one row or two, and has two warps
 * or more to itself. */
struct Piece {
    uint32_t offset, bytes, row, column;
    uint32_t index;
    uint32_t at, step; /* of this thread's vectors in it */
};

static_assert(NORM_MAX_PIECES * LL_UNIT_BYTES <= 4 * VECTOR_BYTES, "a thread has four vectors at most");
static_assert(2 * NORM_MAX_PIECES <= STRIP_WARPS, "each row of each piece has a warp");

/* This thread's. It needs nothing of the kernel's predecessor. */
PORTABLE Piece piece_place(const struct fused_norm_launch &whole, const struct work &work)
{
    uint32_t row_bytes = (uint32_t)norm_row_bytes(&whole.norm), stride = (uint32_t)work.stride,
             total = (uint32_t)work.total;
    uint32_t step = NORM_STRIP_BYTES >> whole.piece_shift,
             index = thread_index() << whole.piece_shift >> highest_bit(GPU_THREADS);
    uint32_t begin = minifloat_min(block_index() * (uint32_t)work.span, stride);
    uint32_t offset = minifloat_min(index * stride + begin, total);

    return {offset,
            minifloat_min(minifloat_min((uint32_t)work.span, stride - begin), total - offset),
            offset / row_bytes,
            offset % row_bytes,
            index,
            thread_index() * VECTOR_BYTES & (step - 1),
            step};
}

/* For a whole warp. Waits for a row's segments, and returns their sum, unless it finds a `failure`. */
PORTABLE float segments_add(const Block &block, const uint64_t *words, uint32_t count, uint32_t flag,
                            uint64_t &failure)
{
    constexpr uint32_t EACH = NORM_FUSED_ROW_BYTES / NORM_SEGMENT_BYTES / WARP_THREADS;
    uint32_t first = thread_index() % WARP_THREADS * EACH;
    float sums[EACH];

    for (uint32_t polls = 1;; polls++) {
        uint64_t taken[EACH];
        uint32_t missing = 0;
#pragma unroll
        for (uint32_t index = 0; index < EACH; index++)
            taken[index] = first + index < count ? word_load(words + first + index) : (uint64_t)flag << 32;
#pragma unroll
        for (uint32_t index = 0; index < EACH; index++) {
            sums[index] = f32_decode((uint32_t)taken[index]);
            missing |= (uint32_t)(taken[index] >> 32) ^ flag;
        }
        if (!missing ||
            (polls % LL_FAST_POLLS == 0 && (failure = word_load(&block.context.counters->failure))))
            break;
    }
    return neighbours_add<WARP_THREADS>(pairs_add<EACH>(sums));
}

/* For the last threads, one for each channel. Also counts for the blocks that this launch lacks, and wipes an
 * unused word, so that no flag comes round again.
 */
PORTABLE void segments_count_launch(const Block &block, struct norm_segments *segments, uint64_t number,
                                    uint32_t used)
{
    uint32_t thread = GPU_THREADS - 1 - thread_index();

    if (thread == block_index() || (block_index() == 0 && thread >= block.launch.blocks))
        *global<uint64_t>(segments->launches + thread) = number + 1;
    if (block_index() == 0 && thread == 0 && number % NORM_SEGMENTS >= used)
        word_store(segments->words + number % NORM_SEGMENTS, 0);
}

template <uint32_t VECTORS, typename Format>
PORTABLE void piece_normalise(Format, Block &block, const struct fused_norm_launch &whole, const Piece &piece,
                              float (&scales)[2])
{
    const struct norm &norm = whole.norm;
    uint32_t row_bytes = (uint32_t)norm.hidden * (Format::BITS / 8), count = row_bytes / NORM_SEGMENT_BYTES;
    uint64_t *words = whole.segments->words,
             number = *global<uint64_t>(whole.segments->launches + block_index());
    uint64_t flag = ll_flag(number), failure = 0;
    Vector vectors[VECTORS] = {}, residuals[VECTORS] = {}, weights[VECTORS] = {};

#pragma unroll
    for (uint32_t index = 0, at = piece.at; index < VECTORS; index++, at += piece.step) {
        if (at < piece.bytes) {
            vectors[index] = vector_load(norm.sum + (piece.offset + at));
            residuals[index] = vector_load(norm.residual + (piece.offset + at));
            weights[index] =
                vector_load(norm.weight + minifloat_min(piece.column + at, piece.column + at - row_bytes));
        }
    }
    if (piece.at - piece.at % (WARP_THREADS * VECTOR_BYTES) < piece.bytes) {
#pragma unroll
        for (uint32_t index = 0, at = piece.at; index < VECTORS; index++, at += piece.step) {
            vectors[index] = vector_add<Format>(vectors[index], residuals[index]);
            float sum = neighbours_add<SEGMENT_THREADS>(squares_add<Format>(vectors[index]));
            if (at < piece.bytes && at % NORM_SEGMENT_BYTES == 0)
                word_store(words + (piece.offset + at) / NORM_SEGMENT_BYTES, flag << 32 | f32_encode(sum));
            if (at < piece.bytes)
                vector_store(norm.residual_out + (piece.offset + at), vectors[index]);
        }
    }

    /* The last two warps, which have vectors least often, find the scales of the piece's rows. */
    uint32_t row = (piece.step - 1 - piece.at) / (WARP_THREADS * VECTOR_BYTES);
    if (row < 2 && piece.bytes > (row ? row_bytes - piece.column : 0))
        scales[row] = norm_scale(
            &norm, segments_add(block, words + (piece.row + row) * count, count, (uint32_t)flag, failure));
    if (RARELY(failure))
        block.shared.failure = failure;
    block_sync();
    if (RARELY(block.shared.failure))
        return;

#pragma unroll
    for (uint32_t index = 0, at = piece.at; index < VECTORS; index++, at += piece.step)
        if (at < piece.bytes)
            vector_store(
                norm.out + (piece.offset + at),
                vector_scale<Format>(vectors[index], scales[piece.column + at >= row_bytes], weights[index]));
    if (thread_index() >= GPU_THREADS - MAX_CHANNELS)
        segments_count_launch(block, whole.segments, number, (uint32_t)norm.rows * count);
}

KERNEL(ncclKernel_AllReduceRmsNorm_ferry_ll, struct fused_norm_launch)
{
    SHARED Shared storage;
    SHARED float scales[NORM_MAX_PIECES][2];
    Shared &shared = shared_pin(storage);
    const struct fused_norm_launch &whole = KERNEL_ARGUMENT(struct fused_norm_launch);
    const struct launch &launch = whole.launch;
    const struct work &work = *(const struct work *)launch.program;
    Block block = {shared, launch, launch.context, nullptr, true, 0};
    bool has_sum = true;

    __builtin_assume(launch.work_count == 1 && launch.has_one_task_each && !launch.is_preloaded);
    block_open(block);
    const Piece piece = piece_place(whole, work);
    if (RARELY(!ll_run<false>(block))) {
        task_fetch(block, 0, block_index());
        has_sum = task_run(block, shared.queues[0], false, true, false) == OUTCOME_DONE;
    }
    block_sync();
    if (has_sum && work.span <= piece.step)
        WITH_FORMAT(whole.norm.type, piece_normalise<1>, block, whole, piece, scales[piece.index]);
    else if (has_sum && work.span <= 2 * piece.step)
        WITH_FORMAT(whole.norm.type, piece_normalise<2>, block, whole, piece, scales[piece.index]);
    else if (has_sum)
        WITH_FORMAT(whole.norm.type, piece_normalise<4>, block, whole, piece, scales[piece.index]);
    if (launch.completed)
        block_sync();
    block_close(block);
}
