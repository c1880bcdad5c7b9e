/* The point-to-point engine: serves any number of queues of remote sends and receives round-robin. */
#pragma once

#include "kernels/net/p2p_op.h"

#define UNCONFIRMED_MILLISECONDS 250

/* Gives engine `index` of `count` its share of the slots, and the queues chained from `first`, a work plus
 * one. */
PORTABLE void p2p_engine_start(struct p2p_engine *engine, const struct port *port, const struct work *works,
                               uint32_t first, uint32_t index, uint32_t count)
{
    uint32_t share = P2P_SLOTS / count;

    engine->works = works;
    engine->first = first ? work_transfer(&works[first - 1]) + 1 : 0;
    engine->count = engine->slots_granted = engine->misses = 0;
    engine->slots = ~0u >> (P2P_SLOTS - share) << index * share;
    for (uint32_t next = first; next; engine->count++) {
        const struct work *work = &works[next - 1];
        struct transfer *transfer = &port->p2p.transfers[work_transfer(work)];
        transfer->work = next - 1;
        transfer->end = work->queue_end;
        transfer->stage = TRANSFER_BEGIN;
        next = work->remote.next;
        transfer->next = next ? work_transfer(&works[next - 1]) + 1 : engine->first;
        engine->last = work_transfer(work) + 1;
    }
}

/* Stays with a transfer for as long as it moves. It needs time after one round of them all in vain. */
PORTABLE enum need p2p_engine_advance(struct p2p_engine *engine, const struct port *port)
{
    for (uint32_t stuck = 0; stuck < engine->count;) {
        const struct transfer *transfer = &port->p2p.transfers[engine->first - 1];
        if (transfer->work == transfer->end) {
            engine->first = port->p2p.transfers[engine->last - 1].next = transfer->next;
            engine->count--;
            continue;
        }

        struct p2p_op op = p2p_op_open(engine, port, engine->first - 1);
        enum p2p_result outcome = p2p_op_run(&op);
        if (outcome == P2P_STUCK) {
            engine->last = engine->first;
            engine->first = transfer->next;
            stuck++;
            continue;
        }
        engine->misses = 0;
        if (outcome == P2P_COPY)
            return NEED_MOVE;
    }
    return engine->count ? NEED_TIME : NEED_NOTHING;
}

/* Whether the next thing that a transfer needs is something that its peer has yet to send. */
PORTABLE bool p2p_op_awaits_peer(const struct p2p_op *op)
{
    const struct transfer *transfer = op->transfer;

    if (transfer->stage == TRANSFER_MEET)
        return !word_load(&op->control->headers[transfer->parity]);
    return transfer->stage == TRANSFER_STREAM && !transfer->grant &&
           !word_load(&op->control->chunks[p2p_op_chunk(op) % P2P_WINDOW]);
}

/* A peer's word of a mismatch has no details. This rank's lanes and other transfers get a moment to find
 * some. */
PORTABLE bool failure_is_unconfirmed(const volatile struct status_page *status, uint64_t failure)
{
    return FAILURE_CAUSE(failure) == FAILURE_MISMATCH &&
           WAIT_TICKS(status->waits[WAIT_OTHER]) < (uint64_t)status->clock_khz * UNCONFIRMED_MILLISECONDS;
}

PORTABLE void p2p_op_inspect(const struct p2p_op *op, struct notice *notice)
{
    uint64_t departure = port_departure(op->port, op->peer), failure = word_load(&op->control->failure);

    system_fence();
    uint64_t header = word_load(&op->control->headers[op->transfer->parity]);
    if (op->transfer->stage == TRANSFER_MEET && header && p2p_op_disagrees(op, header)) {
        notice_of_mismatch(notice, op->port, RANK_OF_JOB | op->peer);
        notice->own = notice->peer = op->work->signature;
        notice->peer.count = header - 1;
    } else if ((failure || departure) && p2p_op_awaits_peer(op) &&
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
        const struct transfer *transfer = &port->p2p.transfers[at - 1];
        if (transfer->work != transfer->end) {
            struct p2p_op op = p2p_op_open(engine, port, at - 1);
            p2p_op_inspect(&op, notice);
        }
        at = transfer->next;
    }
    return notice->failure != 0;
}

PORTABLE void p2p_engine_show_wait(const struct p2p_engine *engine, const struct port *port,
                                   struct vigil *vigil, uint64_t now)
{
    const struct transfer *shown = &port->p2p.transfers[engine->first - 1];

    for (uint32_t left = engine->count, at = engine->first; left; left--) {
        const struct transfer *transfer = &port->p2p.transfers[at - 1];
        if (transfer->work != transfer->end &&
            status_rank_has_failed(port->status, RANK_OF_JOB | (at - 1) / 2))
            shown = transfer;
        at = transfer->next;
    }
    const struct signature *signature = &engine->works[shown->work].signature;
    uint32_t rank = RANK_OF_JOB | signature->root;

    status_show_call(port->status, signature, rank);
    vigil_show(vigil, port->status, WAIT_OTHER, WAIT_WHAT(signature->kind, signature->grouped, rank), now);
}

/* Tells each peer that has a transfer left, once: the word is added to. */
PORTABLE void p2p_engine_give_up(struct p2p_engine *engine, const struct port *port,
                                 const struct notice *notice)
{
    for (; engine->count; engine->count--) {
        struct transfer *transfer = &port->p2p.transfers[engine->first - 1];
        if (transfer->work != transfer->end && !transfer->told) {
            struct p2p_op op = p2p_op_open(engine, port, engine->first - 1);
            if (port_can_tell(port, op.peer))
                port_signal(port, op.peer, p2p_op_signal(&op, &op.control->failure), notice->failure);
            transfer->told = true;
        }
        engine->first = transfer->next;
    }
}
