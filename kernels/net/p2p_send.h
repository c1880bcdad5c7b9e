/* The stages of a send to another node. p2p_op.h describes the protocol. */
#pragma once

#include "kernels/net/p2p_buffer.h"

/* A receiver is late after about the time that buffering takes. */
#define LATE_MICROSECONDS 50
#define LATE_BYTES_PER_MICROSECOND 32768

/* A send's puts in flight. This rank's grants wait behind them, so they are fewer than P2P_WINDOW. */
#define SEND_WINDOW 4

/* A put from buffer to buffer is as large as this many slots. A larger one would hold up other peers. */
#define DIRECT_CHUNK_SLOTS 8

/* How many receives the peer must still begin, up to that of this send. It may be one further on. */
PORTABLE int send_lead(const struct p2p_op *op, uint16_t ready)
{
    return (int16_t)(uint16_t)(op->peer->sent + 1 - ready);
}

PORTABLE uint64_t send_poll_ready(const struct p2p_op *op)
{
    uint64_t ready = poll_load(&op->control->ready);

    op->peer->ready = READY_COUNT(ready);
    return ready;
}

/* A send that is known never to be received fails, and neither runs ahead nor uses an old grant. */
PORTABLE bool send_may_be_received(const struct p2p_op *op)
{
    const struct status_page *status = op->port->status;

    return !(word_load(&status->error) | word_load(&op->control->failure) |
             status_rank_has_failed(status, RANK_OF_JOB | op->rank) | port_departure(op->port, op->rank));
}

/* The clock starts once all that this rank has posted has landed, so that it leaves out the network's delay.
 */
PORTABLE bool send_receiver_is_late(const struct p2p_op *op)
{
    struct transfer *transfer = op->transfer;

    if (transfer->deadline)
        return op->engine->now >= transfer->deadline;
    if (!transfer->until[0])
        transfer->until[0] = word_load(&op->port->counters->tickets);
    if (port_has_completed(op->port, transfer->until[0]))
        transfer->deadline = op->engine->now + (LATE_MICROSECONDS + op->bytes / LATE_BYTES_PER_MICROSECOND) *
                                                   op->port->status->clock_khz / 1000;
    return false;
}

/* A fetch is slower than a rendezvous, and gains nothing while the launch awaits the same peer's data. */
PORTABLE bool send_holds_launch_up(const struct p2p_op *op)
{
    return op->work->is_ordered || !word_load(&op->peer->receiving);
}

PORTABLE enum p2p_result send_try_buffering(const struct p2p_op *op)
{
    if (op->bytes > BUFFERED_MAX_BYTES || !op->port->p2p.buffer || !send_receiver_is_late(op) ||
        !send_holds_launch_up(op) || !send_may_be_received(op) || !buffer_allocate(op))
        return P2P_STUCK;
    return p2p_op_enter(op, SEND_EXTENT);
}

PORTABLE enum p2p_result send_await_credit(const struct p2p_op *op)
{
    if (send_lead(op, op->peer->ready) > 1 && send_lead(op, READY_COUNT(send_poll_ready(op))) > 1)
        return send_try_buffering(op);
    op->transfer->deadline = op->transfer->until[0] = 0;
    op->transfer->stage = SEND_ANNOUNCE;
    return p2p_op_copy(op, op->work->in, op->port->arena + p2p_op_eager_offset(op),
                       p2p_op_is_eager(op) ? op->bytes : 0);
}

PORTABLE enum p2p_result send_announce(const struct p2p_op *op)
{
    uint32_t parity = p2p_op_parity(op);
    struct put put = {op->rank,
                      KEY_ARENA,
                      KEY_ARENA,
                      p2p_op_eager_offset(op),
                      p2p_eager_offset(op->layout, op->port->topology.rank, true, parity),
                      p2p_op_is_eager(op) ? op->bytes : 0,
                      p2p_op_counterpart(op, &op->control->headers[parity].value),
                      op->bytes + 1};

    if (!port_has_room(op->port))
        return P2P_STUCK;
    port_put(op->port, &put);
    return p2p_op_enter(op, SEND_MEET);
}

PORTABLE enum p2p_result send_meet(const struct p2p_op *op)
{
    uint64_t ready = send_poll_ready(op);
    int lead = send_lead(op, READY_COUNT(ready));

    if (lead == 0 && !p2p_op_agree(op, READY_BYTES(ready)))
        return P2P_STUCK;
    if (p2p_op_is_eager(op))
        return lead <= 0 || send_may_be_received(op) ? p2p_op_enter(op, TRANSFER_END) : P2P_STUCK;
    if (lead)
        return send_try_buffering(op);
    poll_acquire(); /* a grant that was taken back for an earlier send is gone */
    return p2p_op_enter(op, SEND_STREAM);
}

/* The rendezvous. */

PORTABLE bool grant_covers(uint64_t grant, uint32_t chunk)
{
    return (grant & GRANT_IS_BUFFER) || (uint32_t)grant > chunk;
}

/* P2P_SLOTS if there is none. */
PORTABLE uint32_t send_take_slot(const struct p2p_op *op)
{
    uint64_t *slots_free = op->port->p2p.counters->slots_free;
    uint64_t completed = poll_load(&op->port->queue->completed);

    for (uint32_t slot = 0; slot < P2P_SLOTS; slot++) {
        if ((op->engine->slots >> slot & 1) && slots_free[slot] <= completed) {
            poll_acquire();
            slots_free[slot] = UINT64_MAX;
            return slot;
        }
    }
    return P2P_SLOTS;
}

PORTABLE enum p2p_result send_stream(const struct p2p_op *op)
{
    struct transfer *transfer = op->transfer;

    if (!grant_covers(transfer->grant, transfer->chunks_done)) {
        uint64_t grant = poll_load(&op->control->grant);
        if (!grant_covers(grant, transfer->chunks_done) ||
            ((grant & GRANT_IS_BUFFER) && !send_may_be_received(op)))
            return P2P_STUCK;
        transfer->grant = grant;
        poll_acquire();
        if (transfer->grant & GRANT_IS_BUFFER)
            transfer->high_offset = (uint32_t)word_load(&op->control->high_offset);
    }
    bool paced_by_slots = (transfer->grant & GRANT_IS_BUFFER) && !op->work->remote.key;
    if (!paced_by_slots && transfer->chunks_done >= SEND_WINDOW &&
        !port_has_completed(op->port, transfer->until[transfer->chunks_done % SEND_WINDOW]))
        return P2P_STUCK;
    if (op->work->remote.key)
        return p2p_op_enter(op, SEND_POST);

    uint32_t slot = send_take_slot(op);
    if (slot == P2P_SLOTS)
        return P2P_STUCK;
    transfer->slots[0] = (uint8_t)slot;
    transfer->stage = SEND_POST;
    return p2p_op_copy(op, op->work->in + transfer->moved,
                       op->port->pool + p2p_slot_offset(op->layout, false, slot), p2p_op_chunk_bytes(op));
}

/* Puts the next chunk. The receiver's own buffer gets one signal, with the last. */
PORTABLE enum p2p_result send_post(const struct p2p_op *op)
{
    struct transfer *transfer = op->transfer;
    uint32_t key = op->work->remote.key, slot = transfer->slots[0];
    uint64_t grant = transfer->grant;
    bool whole = grant & GRANT_IS_BUFFER;
    uint64_t slots = key && whole ? DIRECT_CHUNK_SLOTS : 1;
    uint64_t bytes = least(transfer->bytes - transfer->moved, slots * op->layout->slot_bytes);
    bool last = transfer->moved + bytes == transfer->bytes;
    uint32_t granted_slot = (uint32_t)(grant >> GRANT_SLOT_SHIFT(transfer->chunks_done)) % P2P_SLOTS;
    struct put put = {op->rank,
                      key ? key : KEY_POOL,
                      whole ? (uint32_t)((grant & ~GRANT_IS_BUFFER) >> 32) : KEY_POOL,
                      key ? op->work->span + transfer->moved : p2p_slot_offset(op->layout, false, slot),
                      whole ? ((uint64_t)transfer->high_offset << 32 | (uint32_t)grant) + transfer->moved
                            : p2p_slot_offset(op->layout, true, granted_slot),
                      bytes,
                      p2p_op_counterpart(op, &op->control->arrived),
                      last || !whole ? transfer->chunks_done + 1 : 0};

    if (!port_has_room(op->port))
        return P2P_STUCK;
    if (last) { /* the next grant follows this put */
        word_store(&op->control->grant, 0);
        word_store(&op->control->high_offset, 0);
    }
    uint64_t until = transfer->until[transfer->chunks_done % SEND_WINDOW] = port_put(op->port, &put);
    if (!key)
        op->port->p2p.counters->slots_free[slot] = until;
    transfer->moved += bytes;
    transfer->chunks_done++;
    return p2p_op_enter(op, !last ? SEND_STREAM : key ? SEND_DRAIN : TRANSFER_END);
}

PORTABLE enum p2p_result send_drain(const struct p2p_op *op)
{
    uint64_t until = op->transfer->until[(op->transfer->chunks_done - 1) % SEND_WINDOW];

    return port_has_completed(op->port, until) ? p2p_op_enter(op, TRANSFER_END) : P2P_STUCK;
}

/* The buffered send. */

PORTABLE enum p2p_result send_fill_extent(const struct p2p_op *op)
{
    struct transfer *transfer = op->transfer;
    struct buffered_sends *buffer = op->port->p2p.buffer;

    transfer->description = word_load(&buffer->extents[transfer->page].description);
    transfer->stage = SEND_EXTENT_END;
    return p2p_op_copy(op, op->work->in + transfer->moved,
                       (char *)buffer->pages + (size_t)transfer->page * BUFFERED_PAGE_BYTES,
                       extent_bytes(transfer->description, transfer->moved));
}

/* Once the extent names its receiver, any block may free it. */
PORTABLE enum p2p_result send_end_extent(const struct p2p_op *op)
{
    struct transfer *transfer = op->transfer;

    system_fence();
    word_store(&op->port->p2p.buffer->extents[transfer->page].receiver,
               BUFFERED_RECEIVER(op->rank, op->peer->buffered + 1));
    transfer->moved += extent_bytes(transfer->description, transfer->moved);
    transfer->page = EXTENT_NEXT(transfer->description);
    return p2p_op_enter(op, transfer->moved < op->bytes ? SEND_EXTENT : SEND_BUFFERED);
}

PORTABLE enum p2p_result send_announce_buffered(const struct p2p_op *op)
{
    if (!port_has_room(op->port))
        return P2P_STUCK;
    op->peer->buffered++;
    p2p_op_signal(op, &op->control->buffered, BUFFERED_WORD(op->peer->list, op->peer->buffered));
    return p2p_op_enter(op, TRANSFER_END);
}

/* Whether the peer's end leaves it stuck: it has sent no data yet, or needs a further signal. */
PORTABLE bool send_awaits_peer(const struct p2p_op *op)
{
    const struct transfer *transfer = op->transfer;

    if (transfer->stage == SEND_CREDIT || transfer->stage == SEND_MEET)
        return send_lead(op, READY_COUNT(word_load(&op->control->ready))) > (transfer->stage == SEND_CREDIT);
    return transfer->stage == SEND_STREAM &&
           (!transfer->chunks_done || !grant_covers(word_load(&op->control->grant), transfer->chunks_done));
}
