/*
 * What a block does across nodes. Its first thread steers a lane and a courier, and speaks with the daemon.
 * All threads join in for their moves and barriers.
 */
#pragma once

#include "kernels/gpu/network.h"
#include "kernels/gpu/run_task.cuh"
#include "kernels/net/courier.h"
#include "kernels/net/lane.h"

/* Looks at a signal, which is in host memory, between inspections. */
constexpr uint32_t NETWORK_PATIENCE = 256;

/* The first thread votes an enum need, or one of these. */
constexpr uint32_t VOTE_SIGNAL = 4, VOTE_FAILED = 5;

struct NetworkShared {
    struct lane lane;
    struct courier courier;
    struct notice notice;
};

/* Each thread has its own, with the same values. */
struct Crew {
    Block &block;
    NetworkShared &shared;
    const struct port &port;
    uint32_t work; /* the lane's */
    bool running;
};

PORTABLE struct route_view crew_view(const Crew &crew)
{
    Shared &shared = crew.block.shared;
    return {&shared.task,
            &crew.port.topology,
            &crew.port.layout,
            {shared.arenas, shared.mailboxes},
            crew.port.pool};
}

/* Moves are into the pool, within it, or out of it. */
PORTABLE uint32_t step_phase(uint32_t step)
{
    return PHASE_MOVE + (step >= ROUTE_SCATTER) + (step >= ROUTE_OFFER);
}

/* A thread resolves one leg of as many rows as there are threads for. Copies then go all at once. */
PORTABLE void lane_move(Crew &crew)
{
    const struct lane &lane = crew.shared.lane;
    const struct route_view view = crew_view(crew);
    const uint32_t rows = lane.act.rows, sources = lane.act.sources;
    const bool copies = lane.act.kind == ACT_COPY;
    struct leg *legs = crew.block.shared.legs;

    for (uint32_t first = 0; first < rows; first += GPU_THREADS / sources) {
        uint32_t count = (uint32_t)least(rows - first, GPU_THREADS / sources), facts = 0;
        if (thread_index() < count * sources) {
            struct leg leg =
                route_leg(&lane.route, &view, first + thread_index() / sources, thread_index() % sources);
            legs[thread_index()] = leg;
            facts = leg_facts(leg);
        }
        facts = block_vote(crew.block, facts);
        profile_note(PHASE_RESOLVE);

        const Reduction reduction = {view.task->work.signature.type, lane.act.op, sources,
                                     lane.act.population};
#pragma unroll 1
        for (uint32_t row = 0; row < (copies ? 1 : count); row++) {
            const struct leg *own = legs + row * sources;
            uint32_t longest = copies && count > 1 ? lane.route.block_bytes : own->bytes;
            legs_move(crew.block, copies, {nullptr, own, copies ? count : sources, longest, false}, reduction,
                      facts);
        }
        block_sync();
        profile_note(step_phase(lane.route.step));
    }
}

/* The rest, up to the visits, are for the first thread. */

PORTABLE void wait_hide(Crew &crew)
{
    vigil_end(&crew.block.shared.vigil, crew.port.status);
}

PORTABLE void crew_fail(Crew &crew)
{
    notice_record(&crew.shared.notice, &crew.port);
    crew.block.shared.failure = crew.shared.notice.failure;
}

PORTABLE void lane_inspect(Crew &crew, const struct route_view &view)
{
    uint32_t waiting_for;

    crew.shared.lane.misses = 1;
    if (lane_is_lost(&crew.shared.lane, &crew.port, &view, &crew.shared.notice, &waiting_for))
        crew_fail(crew);
    else
        vigil_show_task(&crew.block.shared.vigil, crew.port.status, view.task, waiting_for, wall_clock());
}

/* `polls` is how often the block looks before it gives up its turn. */
PORTABLE uint32_t lane_steer(Crew &crew, uint32_t polls)
{
    struct lane &lane = crew.shared.lane;
    const struct route_view view = crew_view(crew);

    if (crew.block.shared.failure)
        notice_of_status(&crew.shared.notice, &crew.port, crew.block.shared.failure);
    else if (lane.misses >= NETWORK_PATIENCE)
        lane_inspect(crew, view);
    if (crew.block.shared.failure) {
        lane_give_up(&crew.port, &view, &crew.shared.notice);
        return VOTE_FAILED;
    }

    enum need need = lane_advance(&lane, &crew.port, &view, polls);
    if (lane.misses == 0)
        wait_hide(crew);
    if (need == NEED_TIME || need == NEED_BARRIER)
        lane.misses += polls;
    if (need == NEED_NOTHING)
        crew.block.context.channels[work_channel(&view.task->work, &view.task->layout, view.task->lane)] = {
            view.task->operation + 1, lane.route.cursor.signals};
    if (need != NEED_BARRIER || lane.signalled)
        return need;
    lane.route.cursor.signals++;
    lane.signalled = true;
    return VOTE_SIGNAL;
}

PORTABLE uint32_t courier_steer(Crew &crew)
{
    struct courier &courier = crew.shared.courier;

    if (crew.block.shared.failure) {
        notice_of_status(&crew.shared.notice, &crew.port, crew.block.shared.failure);
    } else if (courier.misses >= NETWORK_PATIENCE) {
        courier.misses = 1;
        courier_show_wait(&courier, &crew.port, &crew.block.shared.vigil, wall_clock());
        if (courier_is_lost(&courier, &crew.port, &crew.shared.notice))
            crew_fail(crew);
    }
    if (crew.block.shared.failure) {
        courier_give_up(&courier, &crew.port, &crew.shared.notice);
        return NEED_NOTHING;
    }

    enum need need = courier_advance(&courier, &crew.port);
    if (courier.misses == 0)
        wait_hide(crew);
    courier.misses += need == NEED_TIME ? courier.count : 0;
    crew.block.shared.task.plan.packets = false;
    return need;
}

/* Runs the fetched task on. Unless the block is `alone` with it, it yields rather than spin. */
PORTABLE Outcome lane_run(Crew &crew, bool alone)
{
    Block &block = crew.block;
    struct lane &lane = crew.shared.lane;
    const struct route_view view = crew_view(crew);
    uint32_t polls = alone ? NETWORK_PATIENCE : 1;
    uint32_t lent = header_send(block, crew.running || block.shared.failure);

    if (!crew.running && thread_index() == 0)
        lane_start(&lane, &crew.port, &view, cursor_start(view.task, block.shared.signals, lent));
    crew.running = true;
    block_sync();
    profile_note(PHASE_ENTRY);
    for (;;) {
        uint32_t need = block_vote(block, thread_index() == 0 ? lane_steer(crew, polls) : 0);
        profile_note(PHASE_RESOLVE);
        if (need == NEED_NOTHING)
            profile_print(WITNESS_STEERING, view.task->work, view.task->operation, lane.route.cursor.lent);
        if (need == NEED_NOTHING || need == VOTE_FAILED)
            return need == NEED_NOTHING ? OUTCOME_DONE : OUTCOME_FAILED;
        if (need == VOTE_SIGNAL)
            team_tell(block, WORD_SIGNALS, lane.route.cursor.signals, true);

        bool taken = need != NEED_TIME;
        if (need == NEED_MOVE)
            lane_move(crew);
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
PORTABLE bool lane_visit(Crew &crew, const struct work *works, uint32_t end, bool alone)
{
    for (; crew.work != end; crew.work++, crew.running = false) {
        task_fetch(crew.block, works[crew.work], block_index());
        block_sync();
        bool has_lane = block_index() < crew.block.shared.task.work.lanes;
        bool ordered = has_lane && crew.block.shared.task.work.is_ordered;
        if (ordered && !crew.running && task_is_blocked(crew.block, crew.work))
            return true;
        Outcome outcome = has_lane ? lane_run(crew, alone) : OUTCOME_DONE;
        block_sync();
        if (outcome != OUTCOME_DONE)
            return outcome == OUTCOME_YIELDED;
        if (ordered && thread_index() == 0)
            work_task_finish(crew.block.context.preloaded, crew.work);
    }
    return false;
}

/* The same for its courier. */
PORTABLE bool courier_visit(Crew &crew)
{
    const struct leg *leg = &crew.shared.courier.leg;

    for (;;) {
        uint32_t need = block_vote(crew.block, thread_index() == 0 ? courier_steer(crew) : 0);
        if (need != NEED_MOVE)
            return need == NEED_TIME;
        legs_move(crew.block, true, {nullptr, leg, 1, leg->bytes, false}, {}, leg_facts(*leg));
        block_sync();
    }
}
