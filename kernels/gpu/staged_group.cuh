/*
 * Runs a group of one-shot collectives that is too large for LL words in one exchange through the staging
 * buffers. Their blocks are cut into *pieces*, of which thread block b takes a run, using channel b's buffer.
 *
 *   1. Make the group's offer (group.cuh), and meanwhile stage the pieces of the inputs.
 *   2. Tell the same block of each peer, with a word in the group LL buffer.
 *   3. Once the group has been agreed on and the peers' words have come, copy or sum their pieces.
 *
 * That counts as one use of each staging buffer. Nothing before step 3 disturbs a peer that has grouped its
 * calls differently. A group that runs side by side makes the same offer, and has no pieces.
 */
#pragma once

#include "kernels/gpu/ll.cuh"

/* This many neighbouring threads take a piece, in rows of a vector each. */
constexpr uint32_t PIECE_THREADS = 32, PIECE_ROW = PIECE_THREADS * VECTOR_BYTES,
                   PIECE_ROWS = GROUP_PIECE_BYTES / PIECE_ROW;

PORTABLE uint32_t piece_lane()
{
    return thread_index() % PIECE_THREADS * VECTOR_BYTES;
}

/* Describes this block's pieces in shared memory, and returns their number. A barrier must follow. */
PORTABLE uint32_t pieces_place(Block &block)
{
    const struct launch &launch = block.launch;
    const char *program = block_program(block);
    uint32_t first = minifloat_min(block_index() * launch.block_pieces, launch.pieces);
    uint32_t end = minifloat_min(first + launch.block_pieces, launch.pieces);

    for (uint32_t index = thread_index(); index < launch.work_count; index += GPU_THREADS) {
        const struct work &work = ((const struct work *)program)[index];
        const struct schedule &schedule = *(const struct schedule *)(program + work.placed.offset);
        uint32_t stride = (uint32_t)work.total, number = work.first_unit > first ? work.first_unit : first;
        uint32_t at = (number - work.first_unit) * GROUP_PIECE_BYTES;
        if (number >= end || at >= stride)
            continue;
        GroupPiece piece = {work.in + at,
                            work.out + at,
                            kind_sends_blocks(work.signature.kind) ? stride : 0,
                            schedule.output_strided && !schedule.reduces ? stride : 0,
                            (int32_t)(stride - at),
                            (uint16_t)(schedule.readers | (schedule.sources & 1u << block.context.rank)),
                            (uint16_t)schedule.sources,
                            work.signature.type,
                            work.signature.op,
                            schedule.reduces != 0};
#pragma unroll 1
        for (; number < end && piece.bytes > 0; number++, piece.bytes -= GROUP_PIECE_BYTES) {
            block.shared.pieces[number - first] = piece;
            piece.in += GROUP_PIECE_BYTES;
            piece.out += GROUP_PIECE_BYTES;
        }
    }
    return end - first;
}

/* These two take a vector of the caller's that has `left` bytes before the end, and may be aligned to words
 * only. */

PORTABLE Vector words_load(const char *from, int32_t left)
{
    Vector vector = {};

    if (left >= (int32_t)VECTOR_BYTES && (uintptr_t)from % VECTOR_BYTES == 0)
        return vector_load(from);
#pragma unroll
    for (int32_t word = 0; word < 4; word++)
        if (4 * word < left)
            vector.words[word] = global<uint32_t>(from)[word];
    return vector;
}

PORTABLE void words_store(char *to, int32_t left, const Vector &vector)
{
    if (left >= (int32_t)VECTOR_BYTES && (uintptr_t)to % VECTOR_BYTES == 0)
        return vector_store(to, vector);
#pragma unroll
    for (int32_t word = 0; word < 4; word++)
        if (4 * word < left)
            global<uint32_t>(to)[word] = vector.words[word];
}

/* `staged` is this thread's place in the piece's first cell. If the input has a block for each reader, so
 * has the staging buffer. */
PORTABLE void piece_stage(const GroupPiece &piece, char *staged)
{
    int32_t left = piece.bytes - (int32_t)piece_lane();

#pragma unroll 1
    for (uint32_t cells = piece.in_stride ? piece.readers : piece.readers != 0; cells; cells &= cells - 1) {
        uint32_t cell = highest_bit(cells & -cells);
        Vector vectors[PIECE_ROWS];
#pragma unroll
        for (uint32_t row = 0; row < PIECE_ROWS; row++)
            vectors[row] = words_load(piece.in + cell * piece.in_stride + piece_lane() + row * PIECE_ROW,
                                      left - (int32_t)(row * PIECE_ROW));
#pragma unroll
        for (uint32_t row = 0; row < PIECE_ROWS; row++)
            if ((int32_t)(row * PIECE_ROW) < left)
                vector_store(staged + cell * GROUP_PIECE_BYTES + row * PIECE_ROW, vectors[row]);
    }
}

/* `staged` is the offset of this thread's place in its cell, in each source's arena. Ranks start with
 * different sources, so that all links work at once. */
PORTABLE void piece_copy(const Block &block, const GroupPiece &piece, uint32_t staged)
{
    constexpr uint32_t SOURCES = 2;
    uint32_t ranks = block.context.layout.ranks;
    int32_t left = piece.bytes - (int32_t)piece_lane();

#pragma unroll 1
    for (uint32_t step = 0; step < ranks; step += SOURCES) {
        Vector vectors[SOURCES][PIECE_ROWS] = {};
        uint32_t members[SOURCES];
        int32_t lefts[SOURCES];
#pragma unroll
        for (uint32_t i = 0; i < SOURCES; i++) {
            members[i] = block.context.rank + step + i;
            members[i] -= members[i] < ranks ? 0 : ranks;
            lefts[i] = step + i < ranks && (piece.sources >> members[i] & 1) ? left : 0;
#pragma unroll
            for (uint32_t row = 0; row < PIECE_ROWS; row++)
                if ((int32_t)(row * PIECE_ROW) < lefts[i])
                    vectors[i][row] =
                        vector_load(block.launch.ll_arenas[members[i]] + staged + row * PIECE_ROW);
        }
#pragma unroll
        for (uint32_t i = 0; i < SOURCES; i++)
#pragma unroll
            for (uint32_t row = 0; row < PIECE_ROWS; row++)
                words_store(piece.out + members[i] * piece.out_stride + piece_lane() + row * PIECE_ROW,
                            lefts[i] - (int32_t)(row * PIECE_ROW), vectors[i][row]);
    }
}

/* The same for a sum, of SOURCES ranks at a time. */
template <typename Format, uint32_t SOURCES>
PORTABLE void piece_sum(const Block &block, const GroupPiece &piece, uint32_t staged)
{
    constexpr uint32_t DEPTH = VECTOR_LOADS / SOURCES;
    const struct reduction reduction = {piece.type, piece.op, block.context.layout.ranks, 0, CONVERT_NOTHING};
    int32_t left = piece.bytes - (int32_t)piece_lane();
    float scale = reduction_scale(reduction), divisor = reduction_divisor(reduction);

#pragma unroll 1
    for (uint32_t at = 0; at < GROUP_PIECE_BYTES && (int32_t)at < left; at += DEPTH * PIECE_ROW) {
        Sums<Format> sums[DEPTH];
#pragma unroll
        for (Sums<Format> &each : sums)
            sums_clear(each);
#pragma unroll 1
        for (uint32_t first = 0; first < reduction.sources; first += SOURCES) {
            Vector vectors[SOURCES][DEPTH] = {};
#pragma unroll
            for (uint32_t i = 0; i < VECTOR_LOADS; i++) {
                uint32_t source = first + i / DEPTH, offset = at + i % DEPTH * PIECE_ROW;
                if (source < reduction.sources && (int32_t)offset < left)
                    vectors[i / DEPTH][i % DEPTH] =
                        vector_load(block.launch.ll_arenas[source] + staged + offset);
            }
#pragma unroll
            for (uint32_t i = 0; i < VECTOR_LOADS; i++)
                if (first + i / DEPTH < reduction.sources)
                    sums_add(sums[i % DEPTH], vectors[i / DEPTH][i % DEPTH], scale);
        }
#pragma unroll
        for (uint32_t row = 0; row < DEPTH; row++) {
            sums_divide(sums[row], divisor);
            words_store(piece.out + piece_lane() + at + row * PIECE_ROW,
                        left - (int32_t)(at + row * PIECE_ROW), sums_pack(sums[row]));
        }
    }
}

template <typename Format>
PORTABLE void piece_sum_of(const Block &block, const GroupPiece &piece, uint32_t staged)
{
    if (block.context.layout.ranks == 2)
        piece_sum<Format, 2>(block, piece, staged);
    else
        piece_sum<Format, 8>(block, piece, staged);
}

/* The arena offset of this thread's place in the first cell of a piece, in the buffer at `staging`. */
PORTABLE uint32_t piece_offset(const Block &block, uint32_t staging, uint32_t index)
{
    return staging + index * block.launch.piece_cells * GROUP_PIECE_BYTES + piece_lane();
}

PORTABLE void pieces_take(const Block &block, uint32_t count, uint32_t staging)
{
#pragma unroll 1
    for (uint32_t index = thread_index() / PIECE_THREADS; index < count;
         index += GPU_THREADS / PIECE_THREADS) {
        const GroupPiece piece = block.shared.pieces[index];
        uint32_t staged = piece_offset(block, staging, index) +
                          (piece.in_stride ? block.context.rank * GROUP_PIECE_BYTES : 0);
        if (!piece.sources)
            continue;
        if (!piece.reduces)
            piece_copy(block, piece, staged);
        else if (piece.type == TYPE_F32)
            piece_sum_of<F32>(block, piece, staged);
        else if (piece.type == TYPE_BF16)
            piece_sum_of<BF16>(block, piece, staged);
        else
            piece_sum_of<F16>(block, piece, staged);
    }
}

/* The word with which this block of `writer` tells `reader` that it has staged its pieces. */
PORTABLE uint64_t *staged_word(const Block &block, const struct channel_counters &counters, uint32_t writer,
                               uint32_t reader)
{
    uint32_t offset =
        arena_group_ll(&block.context.layout, writer, counters.parities >> PARITY_GROUP_SHIFT & 1);
    return (uint64_t *)(block.launch.ll_arenas[reader] + offset) + block_index();
}

PORTABLE bool thread_is_peer(const Block &block)
{
    return thread_index() < block.context.layout.ranks && thread_index() != block.context.rank;
}

PORTABLE void pieces_stage(const Block &block, uint32_t count, uint32_t staging,
                           const struct channel_counters &counters)
{
    uint32_t rank = block.context.rank;

#pragma unroll 1
    for (uint32_t index = thread_index() / PIECE_THREADS; index < count; index += GPU_THREADS / PIECE_THREADS)
        piece_stage(block.shared.pieces[index],
                    block.launch.ll_arenas[rank] + piece_offset(block, staging, index));
    block_sync();
    if (thread_is_peer(block))
        word_release(staged_word(block, counters, rank, thread_index()),
                     (uint64_t)ll_flag(counters.operations) << 32);
}

/* Returns false after a failure. */
PORTABLE bool pieces_await(Block &block, const struct channel_counters &counters)
{
    for (;;) {
        uint32_t polls = WAIT_POLLS;
        if (thread_is_peer(block)) {
            const uint64_t *word = staged_word(block, counters, thread_index(), block.context.rank);
            while (poll_load(word) >> 32 != ll_flag(counters.operations) && --polls)
                continue;
            poll_acquire();
        }
        uint32_t missing = block_vote(block, polls ? 0 : 1u << thread_index());
        if (!missing)
            return true;
        if (ll_group_has_failed(block, counters.operations, missing))
            return false;
    }
}

/* What block 0 has sent of an offer, and what all blocks know of it. */
struct Offer {
    LlPart part;
    struct channel_counters counters; /* of channel 0 */
    uint64_t word;                    /* this thread's, of the header */
    bool is_clear; /* that channel has nothing to check or wipe first, so the header has been sent */
};

PORTABLE Offer offer_open(Block &block)
{
    const char *program = block_program(block);
    const struct work &work = *(const struct work *)program;
    bool is_small = block.context.layout.ranks <= LL_MAX_MEMBERS && !work_is_large(&work);
    Offer offer = {{ll_group_task(block), {}, {}}, {}, 0, false};

    if (block_index() == 0 && is_small) {
        const struct schedule *schedule = (const struct schedule *)(program + work.placed.offset);
        offer.part.header = ll_group_header(block, work, *schedule);
        if (thread_word() == WORD_CALL && schedule->staged)
            offer.part.header.word |= (uint64_t)POLL_STAGES << CALL_FLAGS_SHIFT;
    }
    predecessor_await();
    offer.counters = block.context.channels[0];
    uint64_t failure = word_load(&block.context.counters->failure);
    if (thread_index() == ENTRY_THREAD)
        block_enter(block);
    offer.is_clear = !block_vote(block, !is_small || failure || offer.counters.backlog ||
                                            ll_wipe_due(offer.counters.operations));
    if (block_index() != 0 && thread_index() == GPU_THREADS - 1)
        group_arrive(block);
    if (block_index() == 0 && offer.is_clear && ll_header_member() < offer.part.task.size)
        offer.word = ll_header_send(block, offer.part, offer.counters.operations);
    return offer;
}

/* Returns whether the group runs as one. */
PORTABLE bool offer_settle(Block &block, const Offer &offer)
{
    if (block_index() != 0)
        return block_vote(block, thread_index() == GPU_THREADS - 1 && group_await(block));

    uint32_t votes = !offer.is_clear;
    if (offer.is_clear && ll_serves_peer(offer.part.task))
        votes = ll_headers_await<true>(block, offer.part, offer.counters, offer.word);
    bool together = !block_vote(block, votes) || group_offer(block);
    group_decide(block, together);
    block_sync();
    return together;
}

/* Once block 0 goes on apart, a peer may get as far as a call that writes this rank's staging buffers. So it
 * first meets the other blocks again, which have then released what they staged. */
PORTABLE void staging_await_end(const Block &block)
{
    if (block_index() == 0) {
        group_decide(block, false);
    } else if (thread_index() == GPU_THREADS - 1) {
        group_arrive(block);
        group_await(block);
    }
}

enum GroupOutcome { GROUP_APART, GROUP_SIDE_BY_SIDE, GROUP_DONE };

/* Offers the launch's group, and runs it if it has pieces. After a failure its works run apart, to give up.
 */
PORTABLE GroupOutcome group_run(Block &block)
{
    struct channel_counters *channel = block.context.channels + block_index() * block.context.layout.ranks;
    uint32_t count = block.launch.pieces ? pieces_place(block) : 0;

    predecessor_await();
    uint32_t parities = channel->parities, backlog = channel->backlog;
    const Offer offer = offer_open(block);
    uint32_t staging = arena_staging(&block.context.layout, FAMILY_COLLECTIVE, block_index(), 0,
                                     parities >> PARITY_STAGING_SHIFT & 1);

    /* Late readers of an operation that ran ahead are done with the buffer once they make the same offer. */
#pragma unroll 1
    for (bool agreed = false, has_staged = !count;; agreed = true) {
        if (!has_staged && (agreed || (offer.is_clear && !backlog))) {
            pieces_stage(block, count, staging, offer.counters);
            has_staged = true;
        }
        if (agreed)
            break;
        if (!offer_settle(block, offer)) {
            staging_await_end(block);
            return GROUP_APART;
        }
    }
    if (count && !pieces_await(block, offer.counters))
        return GROUP_APART;

    uint32_t flipped = count ? 1u << PARITY_STAGING_SHIFT : 0;
    if (thread_index() == COUNTING_THREAD && block_index() == 0)
        group_count(block, offer.counters, flipped | (count ? 1u << PARITY_GROUP_SHIFT : 0));
    else if (thread_index() == COUNTING_THREAD && count)
        channel->parities = parities ^ flipped;
    if (!block.launch.pieces)
        return GROUP_SIDE_BY_SIDE;
    successor_admit();
    pieces_take(block, count, staging);
    return GROUP_DONE;
}
