/* The point-to-point engine: serves any number of queues of remote sends and receives round-robin. */
#pragma once

#include "kernels/dependency.h"
#include "kernels/net/p2p_recv.h"
#include "kernels/net/p2p_send.h"

#define UNCONFIRMED_MILLISECONDS 250

PORTABLE enum p2p_result p2p_op_begin(const struct p2p_op *op)
{
    struct transfer *transfer = op->transfer;

    if (op->work->is_ordered && !work_may_start(op->engine->works, transfer->work))
        return P2P_STUCK;
    transfer->moved = transfer->grant = transfer->deadline = transfer->until[0] = 0;
    transfer->chunks_begun = transfer->chunks_done = 0;
    if (op->receives)
        word_store(&op->peer->receiving, 1);
    return p2p_op_enter(op, op->receives ? RECV_ANNOUNCE : SEND_CREDIT);
}

PORTABLE enum p2p_result p2p_op_end(const struct p2p_op *op)
{
    if (op->work->is_ordered) /* and so not among a kernel's arguments, which are constant */
        work_task_finish((struct work *)op->engine->works, op->transfer->work);
    if (op->receives)
        word_store(&op->peer->receiving, 0);
    ++*(op->receives ? &op->peer->received : &op->peer->sent);
    op->transfer->work++;
    return p2p_op_enter(op, TRANSFER_BEGIN);
}

PORTABLE enum p2p_result p2p_op_run(const struct p2p_op *op)
{
    switch (op->transfer->stage) {
    case TRANSFER_BEGIN:
        return p2p_op_begin(op);
    case TRANSFER_END:
        return p2p_op_end(op);
    case SEND_CREDIT:
        return send_await_credit(op);
    case SEND_ANNOUNCE:
        return send_announce(op);
    case SEND_MEET:
        return send_meet(op);
    case SEND_STREAM:
        return send_stream(op);
    case SEND_POST:
        return send_post(op);
    case SEND_DRAIN:
        return send_drain(op);
    case SEND_EXTENT:
        return send_fill_extent(op);
    case SEND_EXTENT_END:
        return send_end_extent(op);
    case SEND_BUFFERED:
        return send_announce_buffered(op);
    case RECV_ANNOUNCE:
        return recv_announce(op);
    case RECV_MEET:
        return recv_meet(op);
    case RECV_STREAM:
        return recv_stream(op);
    case RECV_EXTENT:
        return recv_begin_extent(op);
    case RECV_DESCRIPTION:
        return recv_read_description(op);
    case RECV_FETCH:
        return recv_fetch(op);
    default:
        return P2P_STUCK;
    }
}

/*
 * Gives engine `index` of `count` its share of the slots, and the queues chained from `first`, a work plus
 * one. Those are every `count`-th of the launch's remote queues.
 */
PORTABLE void p2p_engine_start(struct p2p_engine *engine, const struct port *port, const struct work *works,
                               uint32_t first, uint32_t index, uint32_t count)
{
    uint32_t share = P2P_SLOTS / count;

    engine->works = works;
    engine->transfers =
        (struct transfer *)(p2p_peers(port) + port->layout.p2p.channels * port->topology.ranks);
    engine->first = index;
    engine->count = engine->slots_taken = engine->misses = 0;
    engine->slots = ~0u >> (P2P_SLOTS - share) << index * share;
    for (uint32_t next = first, at = index; next; at += count, engine->count++) {
        const struct work *work = &works[next - 1];
        struct transfer *transfer = &engine->transfers[at];
        transfer->work = next - 1;
        transfer->end = work->queue_end;
        transfer->stage = TRANSFER_BEGIN;
        next = work->remote.next;
        transfer->next = next ? at + count : index;
        engine->last = at;
    }
}

/* Stays with a transfer for as long as it moves. It needs time after one round of them all in vain. */
PORTABLE enum need p2p_engine_advance(struct p2p_engine *engine, const struct port *port, uint64_t now)
{
    engine->now = now;
    for (uint32_t stuck = 0; stuck < engine->count;) {
        struct transfer *transfer = &engine->transfers[engine->first];
        if (transfer->work == transfer->end) {
            engine->first = engine->transfers[engine->last].next = transfer->next;
            engine->count--;
            continue;
        }

        struct p2p_op op = p2p_op_open(engine, port, transfer);
        enum p2p_result result = p2p_op_run(&op);
        if (result == P2P_STUCK) {
            engine->last = engine->first;
            engine->first = transfer->next;
            stuck++;
            continue;
        }
        engine->misses = 0;
        if (result == P2P_COPY)
            return NEED_MOVE;
    }
    return engine->count ? NEED_TIME : NEED_NOTHING;
}

/* A peer's word of a mismatch has no details. This rank's channels and other transfers get a moment to find
 * some. */
PORTABLE bool failure_is_unconfirmed(const volatile struct status_page *status, uint64_t failure)
{
    return FAILURE_CAUSE(failure) == FAILURE_MISMATCH &&
           WAIT_TICKS(status->waits[WAIT_OTHER]) < (uint64_t)status->clock_khz * UNCONFIRMED_MILLISECONDS;
}

PORTABLE void p2p_op_inspect(const struct p2p_op *op, struct notice *notice)
{
    uint64_t departure = port_departure(op->port, op->rank), failure = word_load(&op->control->failure);

    system_fence();
    if (op->transfer->stage == TRANSFER_MISMATCH) {
        notice_of_mismatch(notice, op->port, RANK_OF_JOB | op->rank);
        notice->own = notice->peer = op->work->signature;
        notice->peer.count = op->transfer->bytes;
    } else if ((failure || departure) && (op->receives ? recv_awaits_peer(op) : send_awaits_peer(op)) &&
               !failure_is_unconfirmed(op->port->status, failure)) {
        notice_of_failure(notice, op->port, failure ? failure : departure);
    }
}

/* After rounds in vain: fills in `notice` if a transfer cannot end well. */
PORTABLE bool p2p_engine_is_lost(struct p2p_engine *engine, const struct port *port, struct notice *notice)
{
    uint64_t error = word_load(&port->status->error);

    notice->failure = 0;
    if (error)
        notice_of_status(notice, port, error);
    for (uint32_t left = engine->count, at = engine->first; left && !notice->failure; left--) {
        struct transfer *transfer = &engine->transfers[at];
        if (transfer->work != transfer->end) {
            struct p2p_op op = p2p_op_open(engine, port, transfer);
            p2p_op_inspect(&op, notice);
        }
        at = transfer->next;
    }
    return notice->failure != 0;
}

/* The daemon ends a wait that is shown for a failed rank. So that one comes first, unless it is a fetch. */
PORTABLE void p2p_engine_show_wait(const struct p2p_engine *engine, const struct port *port,
                                   struct wait_status *wait, uint64_t now)
{
    const struct signature *shown = NULL;

    for (uint32_t left = engine->count, at = engine->first; left; left--) {
        const struct transfer *transfer = &engine->transfers[at];
        const struct signature *signature = &engine->works[transfer->work].signature;
        if (transfer->work != transfer->end &&
            (status_rank_has_failed(port->status, RANK_OF_JOB | signature->root)
                 ? transfer->stage < RECV_EXTENT
                 : !shown))
            shown = signature;
        at = transfer->next;
    }
    if (!shown) {
        wait_status_end(wait, port->status);
        return;
    }
    status_show_call(port->status, shown, RANK_OF_JOB | shown->root);
    wait_status_show(wait, port->status, WAIT_OTHER,
                     WAIT_WHAT(shown->kind, shown->grouped, RANK_OF_JOB | shown->root), now);
}

/* Tells each peer that has a transfer left. */
PORTABLE void p2p_engine_give_up(struct p2p_engine *engine, const struct port *port,
                                 const struct notice *notice)
{
    for (; engine->count; engine->count--) {
        struct transfer *transfer = &engine->transfers[engine->first];
        if (transfer->work != transfer->end) {
            struct p2p_op op = p2p_op_open(engine, port, transfer);
            if (port_can_tell(port, op.rank))
                p2p_op_signal(&op, &op.control->failure, notice->failure);
        }
        engine->first = transfer->next;
    }
}
