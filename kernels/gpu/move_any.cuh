/*
 * The move that can do everything: packets, any alignment, every type and operator. It goes in units of 8
 * bytes, which are two packets. A thread serves its unit of each leg in turn, and then its next unit; it
 * loads several of these *items* ahead, and then takes them through one copy of the code.
 */
#pragma once

#include "kernels/failure.h"
#include "kernels/gpu/block.cuh"
#include "kernels/gpu/elements.cuh"

constexpr uint32_t UNIT_BYTES = 8;
constexpr uint32_t ITEMS_AHEAD = 8;
constexpr uint32_t PACKET_PATIENCE = 4096; /* polls between looks at the status page */

struct Move {
    const struct step *step; /* needed only with packets */
    const struct leg *legs;
    uint32_t count;
    uint32_t longest;    /* no leg has more bytes to move */
    bool tails;          /* whole vectors have been moved already */
    bool to_all = false; /* the legs of a reduction each publish to a place of their own */
};

struct Item {
    uint32_t leg, at;
};

PORTABLE void item_advance(Item &item, uint32_t legs)
{
    if (++item.leg == legs)
        item = {0, item.at + GPU_THREADS * UNIT_BYTES};
}

/* Where the item is in its leg. */
PORTABLE uint32_t item_offset(const Move &move, const Item &item)
{
    return move.tails ? (move.legs[item.leg].bytes & ~15u) + item.at : item.at;
}

PORTABLE bool packets_have_tag(const Vector &packets, uint32_t tag)
{
    return packets.words[1] == tag && packets.words[3] == tag;
}

/* Starts loading a unit, as two packets with `tag`. Any other tag leaves it to unit_await(). */
PORTABLE Vector unit_prefetch(const struct leg &leg, uint32_t at, uint32_t tag)
{
    if (at < leg.bytes && leg.from_packets)
        return packets_load(leg.source + at * PACKET_EXPANSION);
    if (at + UNIT_BYTES > leg.bytes || (uintptr_t)leg.source % 4)
        return {};
    return {{global<uint32_t>(leg.source + at)[0], tag, global<uint32_t>(leg.source + at)[1], tag}};
}

PORTABLE uint64_t bytes_load(const char *from, uint32_t bytes)
{
    uint64_t bits = 0;
#pragma unroll
    for (uint32_t i = 0; i < UNIT_BYTES; i++)
        if (i < bytes)
            bits |= (uint64_t)global<uint8_t>(from)[i] << 8 * i;
    return bits;
}

PORTABLE void unit_store(char *to, uint32_t bytes, uint64_t bits)
{
    if (bytes >= UNIT_BYTES && (uintptr_t)to % 8 == 0) {
        *global<uint64_t>(to) = bits;
    } else if (bytes >= UNIT_BYTES && (uintptr_t)to % 4 == 0) {
        global<uint32_t>(to)[0] = (uint32_t)bits;
        global<uint32_t>(to)[1] = (uint32_t)(bits >> 32);
    } else {
#pragma unroll 1
        for (uint32_t i = 0; i < UNIT_BYTES && i < bytes; i++)
            global<uint8_t>(to)[i] = (uint8_t)(bits >> 8 * i);
    }
}

/* Why the packets of `member` may never come, as an error word, or 0. */
PORTABLE uint64_t packets_failure(const Block &block, uint32_t member)
{
    struct status_page *status = block.context.status;
    uint32_t rank = task_rank_of(&block.shared.task, member);
    uint64_t failure = word_load(block_mailbox_from(block, member) + WORD_FAILURE);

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
 * more packets. Returns false after a failure, which counts only if the packets are still missing after it.
 */
PORTABLE bool packets_await(Block &block, const Move &move, uint32_t leg, uint32_t at, Vector &packets)
{
    const char *from = move.legs[leg].source + at * PACKET_EXPANSION;
    uint32_t tag = packet_tag(&block.shared.task);
    uint64_t failure = 0;

    for (uint32_t polls = 1;; polls++) {
        packets = packets_load(from);
        if (packets_have_tag(packets, tag))
            return true;
        if (failure) {
            block.shared.failure = failure;
            return false;
        }
        if (polls % PACKET_PATIENCE == 0)
            failure = packets_failure(block, leg_owner(&block.shared.task, move.step, leg));
    }
}

PORTABLE void unit_publish(const struct leg &leg, uint32_t at, uint64_t bits, bool packets, uint64_t tag)
{
    if (leg.published && packets)
        packets_store(leg.published + at * PACKET_EXPANSION, tag << 32 | (uint32_t)bits,
                      tag << 32 | bits >> 32);
    else if (leg.published)
        unit_store(leg.published + at, leg.bytes - at, bits);
}

PORTABLE void move_any(Block &block, bool copies, const Move &move, const Reduction &reduction)
{
    const bool packets = block.shared.task.plan.packets;
    const uint32_t tag = packet_tag(&block.shared.task);
    Totals totals = {};
    Item item = {0, thread_index() * UNIT_BYTES};

    while (item.at < move.longest) {
        Vector ahead[ITEMS_AHEAD] = {};
        Item next = item;
#pragma unroll
        for (Vector &each : ahead) {
            if (next.at >= move.longest)
                break;
            each = unit_prefetch(move.legs[next.leg], item_offset(move, next), tag);
            item_advance(next, move.count);
        }
#pragma unroll 1
        for (; item.at != next.at || item.leg != next.leg; item_advance(item, move.count)) {
            const struct leg &leg = move.legs[item.leg];
            uint32_t at = item_offset(move, item);
            Vector unit = ahead[0];
#pragma unroll
            for (uint32_t i = 1; i < ITEMS_AHEAD; i++)
                ahead[i - 1] = ahead[i];
            if (at >= leg.bytes)
                continue;

            bool arrived = packets_have_tag(unit, tag);
            if (!arrived && leg.from_packets && !packets_await(block, move, item.leg, at, unit))
                return;
            uint64_t bits = arrived || leg.from_packets ? (uint64_t)unit.words[2] << 32 | unit.words[0]
                                                        : bytes_load(leg.source + at, leg.bytes - at);
            if (!copies) {
                totals_add(totals, reduction, {bits, leg.scalar, item.leg == 0});
                if (item.leg + 1 < move.count)
                    continue;
                bits = totals_pack(totals, reduction);
            }
#pragma unroll 1
            for (uint32_t reader = move.to_all && !copies ? 0 : item.leg; reader <= item.leg; reader++)
                unit_publish(move.legs[reader], at, bits, packets, tag);
            if (leg.target)
                unit_store(leg.target + at, leg.bytes - at, bits);
        }
    }
}
