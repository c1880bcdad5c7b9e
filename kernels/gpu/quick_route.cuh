/* Takes the cues of a quick route. If a message is late or wrong, a lane goes on from its cue. */
#pragma once

#include "kernels/gpu/network.cuh"
#include "kernels/gpu/quick_route.h"

/* Moves an address of the pool's first area on by `shift`. */
PORTABLE char *address_turn(const struct port &port, const char *address, uint32_t shift)
{
    return (char *)address + ((uintptr_t)address - (uintptr_t)port.pool < port.layout.area_bytes ? shift : 0);
}

/* Puts a leg in shared memory for each of the first threads. Returns its facts. */
PORTABLE uint32_t quick_route_place(Block &block, const struct quick_route &quick, uint32_t shift)
{
    if (thread_index() >= quick.leg_count)
        return 0;
    struct leg leg = quick.legs[thread_index()];

    leg.source = address_turn(quick.port, leg.source, shift);
    leg.target = address_turn(quick.port, leg.target, shift);
    block.shared.legs[thread_index()] = leg;
    return leg_facts(leg);
}

/* For the first thread. Returns whether the message has gone, or come. */
PORTABLE bool cue_converse(const struct quick_route &quick, struct act act, uint32_t turn)
{
    const struct port &port = quick.port;
    uint64_t *signal = message_signal(&port, &act, 0, turn);
    uint64_t signature = signature_pack(&quick.work, port.topology.ranks);

    if (act.kind == ACT_AWAIT)
        return message_hear(signal, signature, NETWORK_PATIENCE);
    act.from += network_area(&port.layout, 0, turn);
    act.to += network_area(&port.layout, 0, turn);
    return message_send(&port, &act, signal, signature);
}

PORTABLE void cue_move(Block &block, const struct quick_route &quick, const struct cue &cue, uint32_t facts)
{
    const Move move = {nullptr, block.shared.legs + cue.first_leg, cue.legs, cue.act.bytes, false};
    const Reduction reduction = {quick.work.signature.type, cue.act.op, cue.legs, cue.act.population};

    legs_move(block, cue.act.kind == ACT_COPY, move, reduction, facts);
    block_sync();
    profile_note(step_phase(cue.step));
}

/* Follows block_open(). Returns how many cues it has taken: with all, the collective is done. */
PORTABLE uint32_t quick_route_run(Block &block, const struct quick_route &quick)
{
    struct channel_state *channel =
        block.context.channels + work_channel(&quick.work, &block.context.layout, 0);
    uint8_t *turns = quick.port.counters->turns;
    uint64_t operation = *global<uint64_t>(&channel->operations);
    uint32_t turn = *global<uint8_t>(turns);
    uint32_t facts = quick_route_place(block, quick, network_area(&quick.port.layout, 0, turn));

    if (thread_index() == 0) {
        block.shared.task.plan.packets = false;
        block.shared.task.operation = operation;
    }
    block_sync();
    if (block.shared.failure)
        return 0;
    facts = block_vote(block, facts);
    profile_note(PHASE_ENTRY);
#pragma unroll 1
    for (uint32_t index = 0; index < quick.cue_count; index++) {
        const struct cue &cue = quick.cues[index];
        if (cue.legs)
            cue_move(block, quick, cue, facts);
        else if (!block_vote(block, thread_index() == 0 && cue_converse(quick, cue.act, turn)))
            return index;
    }
    if (thread_index() == 0) {
        *global<uint8_t>(turns) = turn ^ 1;
        *global<uint64_t>(&channel->operations) = operation + 1;
    }
    profile_print(WITNESS_STEERING, quick.work, operation, 0);
    return quick.cue_count;
}

/* The block's lane runs the rest, from `cue` on. */
PORTABLE void quick_route_hand_over(NetBlock &net, const struct work &work, const struct cue &cue)
{
    const struct route_view view = net_block_view(net);
    struct lane &lane = net.shared.lane;

    task_fetch(net.block, work, 0);
    block_sync();
    if (thread_index() == 0) {
        lane_start(&lane, &net.port, &view, cursor_start(view.task, net.block.shared.signals, 0));
        lane.route.step = cue.step;
        lane.route.index = cue.index;
        lane.route.heard = cue.heard;
    }
    net.running = true;
    lane_run(net, true);
}
