/*
 * The move that can do everything: LL words, any alignment, every type and operator. It goes in units of 8
 * bytes, which are two LL words. A thread serves its unit of each operand in turn, and then its next unit; it
 * loads several of these *items* ahead, and then takes them through one copy of the code.
 */
#pragma once

#include "kernels/failure.h"
#include "kernels/gpu/block.cuh"
#include "kernels/gpu/elements.cuh"

constexpr uint32_t ITEMS_AHEAD = 8;
constexpr uint32_t LL_POLLS = 4096; /* polls between looks at the status page */

struct Move {
    const struct operand *operands;
    uint32_t count;
    uint32_t longest; /* no operand has more bytes to move */
    bool tails;       /* whole vectors have been moved already */
    bool stages_each; /* the operands of a reduction each stage the result in a place of their own */
};

struct Item {
    uint32_t operand, at;
};

PORTABLE void item_advance(Item &item, uint32_t operands)
{
    if (++item.operand == operands)
        item = {0, item.at + GPU_THREADS * LL_UNIT_BYTES};
}

/* Where the item is in its operand. */
PORTABLE uint32_t item_offset(const Move &move, const Item &item)
{
    return move.tails ? (move.operands[item.operand].bytes & ~15u) + item.at : item.at;
}

PORTABLE bool ll_has_flag(const Vector &words, uint32_t flag)
{
    return words.words[1] == flag && words.words[3] == flag;
}

/* Starts loading a unit, as two LL words with `flag`. Any other flag leaves it to ll_await(). */
PORTABLE Vector unit_prefetch(const struct operand &operand, uint32_t at, uint32_t flag)
{
    if (at < operand.bytes && (operand.flags & OPERAND_FROM_LL))
        return ll_load(operand.source + at * LL_EXPANSION);
    if (at + LL_UNIT_BYTES > operand.bytes || (uintptr_t)operand.source % 4)
        return {};
    return {{global<uint32_t>(operand.source + at)[0], flag, global<uint32_t>(operand.source + at)[1], flag}};
}

PORTABLE uint64_t bytes_load(const char *from, uint32_t bytes)
{
    uint64_t bits = 0;
#pragma unroll
    for (uint32_t i = 0; i < LL_UNIT_BYTES; i++)
        if (i < bytes)
            bits |= (uint64_t)global<uint8_t>(from)[i] << 8 * i;
    return bits;
}

PORTABLE void unit_store(char *to, uint32_t bytes, uint64_t bits)
{
    if (bytes >= LL_UNIT_BYTES && (uintptr_t)to % 8 == 0) {
        *global<uint64_t>(to) = bits;
    } else if (bytes >= LL_UNIT_BYTES && (uintptr_t)to % 4 == 0) {
        global<uint32_t>(to)[0] = (uint32_t)bits;
        global<uint32_t>(to)[1] = (uint32_t)(bits >> 32);
    } else {
#pragma unroll 1
        for (uint32_t i = 0; i < LL_UNIT_BYTES && i < bytes; i++)
            global<uint8_t>(to)[i] = (uint8_t)(bits >> 8 * i);
    }
}

/* Why the LL words of `member` may never come, as an error word, or 0. */
PORTABLE uint64_t ll_failure(const Block &block, uint32_t member)
{
    struct status_page *status = block.context.status;
    const struct task_view view = block_view(block);
    uint32_t rank = task_rank_of(view.task, member);
    uint64_t failure = word_load(mailbox_at(&view, member, view.task->counters.operations) + WORD_FAILURE);

    if (!failure)
        failure = word_load(&status->error);
    if (!failure && word_load(&status->departed) >> rank & 1) {
        system_fence();
        failure = failure_of_departure(status, rank);
    }
    return failure;
}

/*
 * This wait need not yield to other queues: its peer has sent a header, so all that it can be waiting for is
 * more LL words. Returns false after a failure, which counts only if the LL words are still missing after it.
 */
PORTABLE bool ll_await(Block &block, const struct operand &operand, uint32_t at, uint32_t flag, Vector &words)
{
    uint64_t failure = 0;

    for (uint32_t polls = 1;; polls++) {
        words = ll_load(operand.source + at * LL_EXPANSION);
        if (ll_has_flag(words, flag))
            return true;
        if (failure) {
            block.shared.failure = failure;
            return false;
        }
        if (polls % LL_POLLS == 0)
            failure = ll_failure(block, operand.member);
    }
}

PORTABLE void unit_stage(const struct operand &operand, uint32_t at, uint64_t bits, uint64_t flag)
{
    if (operand.staged && (operand.flags & OPERAND_TO_LL))
        ll_store(operand.staged + at * LL_EXPANSION, flag << 32 | (uint32_t)bits, flag << 32 | bits >> 32);
    else if (operand.staged)
        unit_store(operand.staged + at, operand.bytes - at, bits);
}

/* Stores the totals of the unit at `at` as fp32, or those of an fp32 unit in the reduction's type. */
PORTABLE void unit_store_converted(char *to, uint32_t at, uint32_t left, const Totals &totals,
                                   const struct reduction &reduction, uint64_t packed)
{
    uint32_t shift = element_bytes((enum element_type)reduction.type) == 2 ? 1 : 2;
    uint32_t bytes = minifloat_min(left, LL_UNIT_BYTES);

    if (to && reduction.conversion == CONVERT_FROM_F32)
        unit_store(to + (at >> shift), bytes >> shift, packed);
#pragma unroll
    for (uint32_t i = 0; i < LL_UNIT_BYTES; i++)
        if (to && reduction.conversion == CONVERT_TO_F32 && 4 * i < bytes << shift)
            global<uint32_t>(to + (at << shift))[i] = totals.narrow[i];
}

/* Takes the last operand's unit of a copy or a reduction to where it goes. */
PORTABLE void unit_deliver(const Move &move, const struct reduction &reduction, uint32_t last, uint32_t at,
                           const Totals &totals, uint64_t bits, uint32_t flag)
{
    const struct operand &operand = move.operands[last];

    if (reduction.conversion) {
        unit_store_converted(operand.target, at, operand.bytes - at, totals, reduction, bits);
        unit_store_converted(operand.staged, at, operand.bytes - at, totals, reduction, bits);
        return;
    }
#pragma unroll 1
    for (uint32_t reader = move.stages_each && reduction.sources ? 0 : last; reader <= last; reader++)
        unit_stage(move.operands[reader], at, bits, flag);
    if (operand.target)
        unit_store(operand.target + at, operand.bytes - at, bits);
}

PORTABLE void move_any(Block &block, const Move &move, const struct reduction &reduction)
{
    const uint32_t flag = ll_flag(block.shared.task.counters.operations);
    struct reduction of_sources = reduction;
    Totals totals = {};
    Item item = {0, thread_index() * LL_UNIT_BYTES};

    if (reduction.conversion == CONVERT_FROM_F32)
        of_sources.type = TYPE_F32;
    while (item.at < move.longest) {
        Vector ahead[ITEMS_AHEAD] = {};
        Item next = item;
#pragma unroll
        for (Vector &each : ahead) {
            if (next.at >= move.longest)
                break;
            each = unit_prefetch(move.operands[next.operand], item_offset(move, next), flag);
            item_advance(next, move.count);
        }
#pragma unroll 1
        for (; item.at != next.at || item.operand != next.operand; item_advance(item, move.count)) {
            const struct operand &operand = move.operands[item.operand];
            uint32_t at = item_offset(move, item);
            Vector unit = ahead[0];
#pragma unroll
            for (uint32_t i = 1; i < ITEMS_AHEAD; i++)
                ahead[i - 1] = ahead[i];
            if (at >= operand.bytes)
                continue;

            bool arrived = ll_has_flag(unit, flag), from_ll = operand.flags & OPERAND_FROM_LL;
            if (!arrived && from_ll && !ll_await(block, operand, at, flag, unit))
                return;
            uint64_t bits = arrived || from_ll ? (uint64_t)unit.words[2] << 32 | unit.words[0]
                                               : bytes_load(operand.source + at, operand.bytes - at);
            if (reduction.sources) {
                totals_add(totals, of_sources, {bits, operand.scalar, item.operand == 0});
                if (item.operand + 1 < move.count)
                    continue;
                bits = totals_pack(totals, reduction);
            }
            unit_deliver(move, reduction, item.operand, at, totals, bits, flag);
        }
    }
}
