/*
 * A quick task with packets: each thread sends and takes one unit for each member. It writes no output until
 * everything has come, so it can hand over at the wait.
 */
#pragma once

#include "kernels/gpu/quick.cuh"

constexpr uint32_t QUICK_PACKET_PATIENCE = 512; /* polls */

/* A thread's two words of the caller's buffers. Where only one is left, both are that one. */
struct Unit {
    uint32_t low, high;
};

PORTABLE void unit_deliver(const Unit &unit, char *buffer, uint32_t low, uint32_t high)
{
    *global<uint32_t>(buffer + unit.high) = high;
    *global<uint32_t>(buffer + unit.low) = low;
}

template <typename Format, uint32_t MEMBERS>
PORTABLE void packets_sum(const struct quick_task &task, const Unit &unit, const Vector *taken)
{
    const Reduction reduction = {0, task.work.signature.op, task.size};
    float scale = reduction_scale(reduction);
    Sums<Format> sums;

    sums_clear(sums);
#pragma unroll
    for (uint32_t member = 0; member < MEMBERS; member++)
        if (member < task.size)
            sums_add(sums, {{taken[member].words[0], taken[member].words[2], 0, 0}}, scale);
    Vector sum = sums_pack(sums, reduction_divisor(reduction));
    unit_deliver(unit, task.members[0].taken_to, sum.words[0], sum.words[1]);
}

template <uint32_t MEMBERS>
PORTABLE void packets_deliver(const struct quick_task &task, const Unit &unit, const Vector *taken)
{
    if (!task.sums) {
#pragma unroll
        for (uint32_t member = 0; member < MEMBERS; member++)
            if (task.takes >> member & 1)
                unit_deliver(unit, task.members[member].taken_to, taken[member].words[0],
                             taken[member].words[2]);
    } else if (task.work.signature.type == TYPE_F32) {
        packets_sum<F32, MEMBERS>(task, unit, taken);
    } else if (task.work.signature.type == TYPE_BF16) {
        packets_sum<BF16, MEMBERS>(task, unit, taken);
    } else {
        packets_sum<F16, MEMBERS>(task, unit, taken);
    }
}

/* Sends the packets, and then polls for the peers' in their place. Returns whether all came. */
template <uint32_t MEMBERS>
PORTABLE bool packets_exchange(const Quick &quick, Vector *units)
{
    const struct quick_task &task = quick.task;
    uint32_t offset = quick_box(quick) * task.box_bytes + thread_index() * UNIT_BYTES * PACKET_EXPANSION;
    uint64_t tag = operation_packet_tag(quick.operation);

#pragma unroll
    for (uint32_t member = 0; member < MEMBERS; member++)
        if (task.offers >> member & 1)
            packets_store(task.members[member].offered_to + offset, tag << 32 | units[member].words[0],
                          tag << 32 | units[member].words[2]);
#pragma unroll 1
    for (uint32_t polls = 0; polls < QUICK_PACKET_PATIENCE; polls++) {
        bool missing = false;
#pragma unroll
        for (uint32_t member = 0; member < MEMBERS; member++)
            if (task.awaits >> member & 1)
                units[member] = packets_load(task.members[member].taken + offset);
#pragma unroll
        for (uint32_t member = 0; member < MEMBERS; member++)
            missing |= (task.awaits >> member & 1) && !packets_have_tag(units[member], (uint32_t)tag);
        if (!missing)
            return true;
    }
    return false;
}

/* Returns whether the task is done. If not, its header and packets have gone out, or it is not to start. */
template <uint32_t MEMBERS>
PORTABLE bool quick_packets_of(Quick &quick)
{
    const struct quick_task &task = quick.task;
    bool going = !quick_open(quick);
    uint32_t begin = quick.lane * (uint32_t)task.work.span, at = begin + thread_index() * UNIT_BYTES;
    uint32_t end = minifloat_min(begin + (uint32_t)task.work.span, (uint32_t)task.work.stride);
    const Unit unit = {at, at + 4 < end ? at + 4 : at};
    Vector units[MEMBERS] = {};

#pragma unroll
    for (uint32_t member = 0; member < MEMBERS; member++) {
        if (at < end && (task.reads >> member & 1)) {
            units[member].words[0] = *global<uint32_t>(task.members[member].offered + unit.low);
            units[member].words[2] = *global<uint32_t>(task.members[member].offered + unit.high);
        }
    }
    /* The last threads have data least often, so they serve the header, a word each. */
    uint32_t peer = (GPU_THREADS - 1 - thread_index()) / MAILBOX_WORDS;
    bool heads = peer < task.size && peer != task.me && thread_word() < HEADER_WORDS;
    block_sync();

    uint32_t word = quick_box(quick) * MAILBOX_WORDS + thread_word();
    if (heads && going)
        word_store(task.mailboxes[peer].to + word, quick_header_word(quick));
    replay_count(quick.launch);
    if (at < end && going)
        going = packets_exchange<MEMBERS>(quick, units);
    for (uint32_t polls = 1;
         heads && going && word_load(task.mailboxes[peer].from + word) != quick_header_word(quick);)
        going = ++polls < QUICK_PACKET_PATIENCE;

    quick.cursor.chunk = task.work.chunk;
    if (block_vote(quick.block, !going || operation_wipe_due(quick.operation)))
        return false;
    if (at < end)
        packets_deliver<MEMBERS>(task, unit, units);
    quick_close(quick);
    return true;
}

PORTABLE bool quick_packets_run(Quick &quick)
{
    if (quick.task.size <= 2)
        return quick_packets_of<2>(quick);
    return quick.task.size <= 4 ? quick_packets_of<4>(quick) : quick_packets_of<QUICK_MAX_MEMBERS>(quick);
}
