/* Runs a block's lane of the collectives across nodes. */
#pragma once

#include "kernels/gpu/net_block.cuh"

/* The first thread votes an enum need, or one of these. */
constexpr uint32_t VOTE_SIGNAL = 4, VOTE_FAILED = 5;

PORTABLE struct route_view net_block_view(const NetBlock &net)
{
    Shared &shared = net.block.shared;
    return {
        &shared.task, &net.port.topology, &net.port.layout, {shared.arenas, shared.mailboxes}, net.port.pool};
}

/* Moves are into the pool, within it, or out of it. */
PORTABLE uint32_t step_phase(uint32_t step)
{
    return PHASE_MOVE + (step >= ROUTE_SCATTER) + (step >= ROUTE_OFFER);
}

/* A thread resolves one leg of as many rows as there are threads for. Copies then go all at once. */
PORTABLE void lane_move(NetBlock &net)
{
    const struct lane &lane = net.shared.lane;
    const struct route_view view = net_block_view(net);
    const uint32_t rows = lane.act.rows, sources = lane.act.sources;
    const bool copies = lane.act.kind == ACT_COPY;
    struct leg *legs = net.block.shared.legs;

    for (uint32_t first = 0; first < rows; first += GPU_THREADS / sources) {
        uint32_t count = (uint32_t)least(rows - first, GPU_THREADS / sources), facts = 0;
        if (thread_index() < count * sources) {
            struct leg leg =
                route_leg(&lane.route, &view, first + thread_index() / sources, thread_index() % sources);
            legs[thread_index()] = leg;
            facts = leg_facts(leg);
        }
        facts = block_vote(net.block, facts);
        profile_note(PHASE_RESOLVE);

        const Reduction reduction = {view.task->work.signature.type, lane.act.op, sources,
                                     lane.act.population};
#pragma unroll 1
        for (uint32_t row = 0; row < (copies ? 1 : count); row++) {
            const struct leg *own = legs + row * sources;
            uint32_t longest = copies && count > 1 ? lane.route.block_bytes : own->bytes;
            legs_move(net.block, copies, {nullptr, own, copies ? count : sources, longest, false}, reduction,
                      facts);
        }
        block_sync();
        profile_note(step_phase(lane.route.step));
    }
}

/* The rest, up to the visits, are for the first thread. */

PORTABLE void lane_inspect(NetBlock &net, const struct route_view &view)
{
    uint32_t waiting_for;

    net.shared.lane.misses = 1;
    if (lane_is_lost(&net.shared.lane, &net.port, &view, &net.shared.notice, &waiting_for))
        net_block_fail(net);
    else
        vigil_show_task(&net.block.shared.vigil, net.port.status, view.task, waiting_for, wall_clock());
}

/* `polls` is how often the block looks before it gives up its turn. */
PORTABLE uint32_t lane_steer(NetBlock &net, uint32_t polls)
{
    struct lane &lane = net.shared.lane;
    const struct route_view view = net_block_view(net);

    if (net.block.shared.failure)
        notice_of_status(&net.shared.notice, &net.port, net.block.shared.failure);
    else if (lane.misses >= NETWORK_PATIENCE)
        lane_inspect(net, view);
    if (net.block.shared.failure) {
        lane_give_up(&net.port, &view, &net.shared.notice);
        return VOTE_FAILED;
    }

    enum need need = lane_advance(&lane, &net.port, &view, polls);
    if (lane.misses == 0)
        wait_hide(net);
    if (need == NEED_TIME || need == NEED_BARRIER)
        lane.misses += polls;
    if (need == NEED_NOTHING)
        net.block.context.channels[work_channel(&view.task->work, &view.task->layout, view.task->lane)] = {
            view.task->operation + 1, lane.route.cursor.signals};
    if (need != NEED_BARRIER || lane.signalled)
        return need;
    lane.route.cursor.signals++;
    lane.signalled = true;
    return VOTE_SIGNAL;
}

/* Runs the fetched task on. Unless the block is `alone` with it, it yields rather than spin. */
PORTABLE Outcome lane_run(NetBlock &net, bool alone)
{
    Block &block = net.block;
    struct lane &lane = net.shared.lane;
    const struct route_view view = net_block_view(net);
    uint32_t polls = alone ? NETWORK_PATIENCE : 1;
    uint32_t lent = header_send(block, net.running || block.shared.failure);

    if (!net.running && thread_index() == 0)
        lane_start(&lane, &net.port, &view, cursor_start(view.task, block.shared.signals, lent));
    net.running = true;
    block_sync();
    profile_note(PHASE_ENTRY);
    for (;;) {
        uint32_t need = block_vote(block, thread_index() == 0 ? lane_steer(net, polls) : 0);
        profile_note(PHASE_RESOLVE);
        if (need == NEED_NOTHING)
            profile_print(WITNESS_STEERING, view.task->work, view.task->operation, lane.route.cursor.lent);
        if (need == NEED_NOTHING || need == VOTE_FAILED)
            return need == NEED_NOTHING ? OUTCOME_DONE : OUTCOME_FAILED;
        if (need == VOTE_SIGNAL)
            team_tell(block, WORD_SIGNALS, lane.route.cursor.signals, true);

        bool taken = need != NEED_TIME;
        if (need == NEED_MOVE)
            lane_move(net);
        else if (taken)
            taken =
                !(team_poll(block, lane.route.cursor, polls) & (NEWS_MISSING | NEWS_MISMATCH | NEWS_GAVE_UP));
        if (need == VOTE_SIGNAL || need == NEED_BARRIER)
            profile_note(PHASE_WAIT);
        if (taken && thread_index() == 0)
            lane_step_on(&lane, &view);
        if (!taken && !alone)
            return OUTCOME_YIELDED;
    }
}

/* Takes the block's lane of the collectives as far as it goes. Returns whether it has more to do. */
PORTABLE bool lane_visit(NetBlock &net, const struct work *works, uint32_t end, bool alone)
{
    for (; net.work != end; net.work++, net.running = false) {
        task_fetch(net.block, works[net.work], block_index());
        block_sync();
        bool has_lane = block_index() < net.block.shared.task.work.lanes;
        bool ordered = has_lane && net.block.shared.task.work.is_ordered;
        if (ordered && !net.running && task_is_blocked(net.block, net.work))
            return true;
        Outcome outcome = has_lane ? lane_run(net, alone) : OUTCOME_DONE;
        block_sync();
        if (outcome != OUTCOME_DONE)
            return outcome == OUTCOME_YIELDED;
        if (ordered && thread_index() == 0)
            work_task_finish(net.block.context.preloaded, net.work);
    }
    return false;
}
