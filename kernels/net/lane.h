/*
 * Takes one lane of a collective along its route.
 *
 * The signal of a message is its sender's signature. Every first sweep has the same partners, and no rank
 * ends a pass before it has heard from its whole rail through them, so nobody finishes a call that another
 * makes differently. A lane that fails sends a notice to those partners and to its node, and so do they.
 */
#pragma once

#include "kernels/net/port.h"
#include "kernels/net/route_leg.h"
#include "kernels/profile.h"

struct lane {
    struct route route;
    struct act act;     /* that the executor must take */
    uint32_t signalled; /* the barrier that it is at */
    uint32_t misses;    /* looks in vain since it last moved */
};

/* A signature in one word, which is never 0. No memory holds a count that would not fit. */
PORTABLE uint64_t signature_pack(const struct work *work, uint32_t ranks)
{
    const struct signature *signature = &work->signature;
    return (uint64_t)work->max_channels << 57 |
           (signature_compared_count(signature) * ranks + signature->root) << 11 |
           (uint32_t)signature->op << 8 | (uint32_t)signature_compared_type(signature) << 4 | signature->kind;
}

PORTABLE void signature_unpack(uint64_t word, uint32_t ranks, struct signature *signature)
{
    word &= (1ull << 57) - 1;
    signature->count = (word >> 11) / ranks;
    signature->root = (uint32_t)((word >> 11) % ranks);
    signature->kind = word & 15;
    signature->type = word >> 4 & 15;
    signature->op = word >> 8 & 7;
}

PORTABLE struct lane_mailbox *lane_signals(const struct port *port, uint32_t lane)
{
    return (struct lane_mailbox *)(port->arena + network_lane_mailbox(lane));
}

PORTABLE uint32_t lane_heard_bit(uint32_t sweep, uint32_t round)
{
    return 1u << (sweep * MAX_ROUNDS + round);
}

/* `cursor` is that of the task, whose header has been sent. */
PORTABLE void lane_start(struct lane *lane, const struct port *port, const struct route_view *view,
                         struct cursor cursor)
{
    route_start(&lane->route, view, cursor, port->counters->turns[view->task->lane]);
    lane->signalled = lane->misses = 0;
}

/* Follows a move or a barrier. */
PORTABLE void lane_step_on(struct lane *lane, const struct route_view *view)
{
    route_step_on(&lane->route, view);
    lane->signalled = lane->misses = 0;
}

/* The word through which the message of `act` is heard. */
PORTABLE uint64_t *message_signal(const struct port *port, const struct act *act, uint32_t lane,
                                  uint32_t turn)
{
    return &lane_signals(port, lane)->heard[turn][act->sweep][act->round];
}

PORTABLE bool message_send(const struct port *port, const struct act *act, const uint64_t *signal,
                           uint64_t signature)
{
    struct put put = {
        port->topology.rounds[act->round].to,
        KEY_POOL,
        KEY_POOL,
        act->from,
        act->to,
        act->bytes,
        port_offset(port, signal),
        signature,
    };

    if (!port_has_room(port))
        return false;
    port_put(port, &put);
    profile_note(PHASE_FENCE);
    return true;
}

PORTABLE bool message_hear(uint64_t *signal, uint64_t signature, uint32_t polls)
{
    uint64_t word;

    do
        word = poll_load(signal);
    while (!word && --polls);
    profile_note(PHASE_WAIT);
    if (word != signature)
        return false;
    port_consume(signal);
    return true;
}

/* Sends the message of the lane's act, or looks for it up to `polls` times. Returns whether that is done. */
PORTABLE bool lane_converse(struct lane *lane, const struct port *port, const struct route_view *view,
                            uint32_t polls)
{
    const struct act *act = &lane->act;
    uint64_t *signal = message_signal(port, act, view->task->lane, lane->route.turn);
    uint64_t signature = signature_pack(&view->task->work, port->topology.ranks);

    if (act->kind == ACT_SEND)
        return message_send(port, act, signal, signature);
    if (!message_hear(signal, signature, polls))
        return false;
    lane->route.heard |= lane_heard_bit(act->sweep, act->round);
    return true;
}

/* Goes as far as it can by itself. It looks for a message up to `polls` times. */
PORTABLE enum need lane_advance(struct lane *lane, const struct port *port, const struct route_view *view,
                                uint32_t polls)
{
    for (; lane->route.step != ROUTE_END; lane_step_on(lane, view)) {
        lane->act = route_act(&lane->route, view);
        profile_note(PHASE_RESOLVE);
        if (lane->act.kind == ACT_COPY || lane->act.kind == ACT_REDUCE)
            return NEED_MOVE;
        if (lane->act.kind == ACT_BARRIER)
            return NEED_BARRIER;
        if (lane->act.kind != ACT_NONE && !lane_converse(lane, port, view, polls))
            return NEED_TIME;
    }
    port->counters->turns[view->task->lane] = (uint8_t)lane->route.turn;
    return NEED_NOTHING;
}

/* Where `writer` leaves a notice for `reader` of its node. No route sends packets, so the inboxes are free.
 */
PORTABLE struct notice *lane_local_notice(const struct route_view *view, uint32_t writer, uint32_t reader)
{
    const struct task *task = view->task;
    return (struct notice *)(view->team.arenas[reader] +
                             arena_inbox(&task->layout, FAMILY_COLLECTIVE, task->lane, writer, 0));
}

/*
 * Unless the lane is at a barrier, one lies ahead, so every member is still needed. A cause that says more
 * replaces one that says less: a rank that found a mismatch may have left since.
 */
PORTABLE void lane_inspect_node(const struct lane *lane, const struct port *port,
                                const struct route_view *view, struct notice *notice, uint32_t *waiting_for)
{
    const struct task *task = view->task;
    uint64_t departed = word_load(&port->status->departed);

    system_fence();
    for (uint32_t member = 0; member < task->size; member++) {
        const uint64_t *mailbox =
            (const uint64_t *)(view->team.arenas[task->me] + mailbox_from(task, member));
        if (member == task->me)
            continue;
        bool missing = word_load(mailbox + WORD_SIGNALS) < lane->route.cursor.signals;
        if (missing && lane->signalled)
            *waiting_for = member;

        uint64_t header[WORD_IN] = {word_load(mailbox + WORD_COUNT), word_load(mailbox + WORD_CALL)};
        if (header_disagrees(task, header)) {
            notice_of_mismatch(notice, port, member);
            notice->own = task->work.signature;
            notice->peer = header_signature(header);
            return;
        }
        if (word_load(mailbox + WORD_FAILURE)) {
            system_fence();
            notice_copy(notice, lane_local_notice(view, member, task->me));
        } else if ((missing || !lane->signalled) && (departed >> member & 1) && !notice->failure) {
            notice_of_failure(notice, port, failure_of_departure(port->status, member));
        }
    }
}

/* A partner that orders its rounds otherwise may have spoken in one that this lane has yet to reach. */
PORTABLE void lane_inspect_round(const struct lane *lane, const struct port *port,
                                 const struct route_view *view, uint32_t round, struct notice *notice)
{
    const struct work *work = &view->task->work;
    const struct lane_mailbox *mailbox = lane_signals(port, view->task->lane);
    uint32_t from = port->topology.rounds[round].from, last = work_scatters(work) && work_gathers(work);
    uint64_t departure = port_departure(port, from),
             first = word_load(&mailbox->heard[lane->route.turn][0][round]);

    if (route_on_rail(view) && first && first != signature_pack(work, port->topology.ranks)) {
        notice_of_mismatch(notice, port, RANK_OF_JOB | from);
        notice->own = work->signature;
        signature_unpack(first, port->topology.ranks, &notice->peer);
    } else if (word_load(&mailbox->noticed[round])) {
        system_fence();
        if (word_load(&mailbox->notices[round].operation) <= view->task->operation)
            notice_copy(notice, &mailbox->notices[round]);
    } else if (departure && !notice->failure && route_on_rail(view) &&
               !(lane->route.heard & lane_heard_bit(last, round)) &&
               !word_load(&mailbox->heard[lane->route.turn][last][round])) {
        notice_of_failure(notice, port, departure);
    }
}

/* After looks in vain: fills in `notice` if the lane cannot end well, and otherwise says whom it waits for.
 */
PORTABLE bool lane_is_lost(const struct lane *lane, const struct port *port, const struct route_view *view,
                           struct notice *notice, uint32_t *waiting_for)
{
    uint64_t error = word_load(&port->status->error);

    notice->failure = 0;
    *waiting_for = RANK_OF_JOB | port->topology.rounds[lane->act.round].from;
    lane_inspect_node(lane, port, view, notice, waiting_for);
    for (uint32_t round = 0; round < port->topology.round_count && view->task->me < port->topology.rails;
         round++)
        if (FAILURE_CAUSE(notice->failure) != FAILURE_MISMATCH)
            lane_inspect_round(lane, port, view, round, notice);
    if (error)
        notice_of_status(notice, port, error);
    return notice->failure != 0;
}

/* Tells all who may be waiting for this lane. A rail hears of one failure only: that is enough to end it. */
PORTABLE void lane_give_up(const struct port *port, const struct route_view *view, struct notice *notice)
{
    const struct task *task = view->task;
    struct lane_mailbox *mailbox = lane_signals(port, view->task->lane);

    notice->operation = task->operation;
    for (uint32_t member = 0; member < task->size; member++) {
        uint64_t *word = (uint64_t *)(view->team.arenas[member] + mailbox_to_peers(task)) + WORD_FAILURE;
        if (member == task->me || word_load(word))
            continue;
        notice_copy(lane_local_notice(view, task->me, member), notice);
        system_fence();
        word_store(word, notice->failure);
    }
    if (task->me >= port->topology.rails || word_load(&mailbox->outgoing.failure))
        return;

    notice_copy(&mailbox->outgoing, notice);
    for (uint32_t round = 0; round < port->topology.round_count; round++) {
        struct put put = {port->topology.rounds[round].to,
                          KEY_ARENA,
                          KEY_ARENA,
                          port_offset(port, &mailbox->outgoing),
                          port_offset(port, &mailbox->notices[round]),
                          sizeof(struct notice),
                          port_offset(port, &mailbox->noticed[round]),
                          1};
        if (port_can_tell(port, put.peer))
            port_put(port, &put);
    }
}
