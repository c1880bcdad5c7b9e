/*
 * One send to another node, or one receive from it, as a state machine that never blocks.
 *
 * Both ends begin with a header, which is their size, and neither ends before it has the other's. So two
 * controles by turns are enough. A small transfer travels with its header. For a large one the receiver
 * *grants* its own buffer if the daemon reaches that, and else slots of its pool, a chunk at a time.
 *
 * A slot is granted only to a sender that is running, and a sender fills one of its own only once it has a
 * grant. So slots always come free again, however many peers share them.
 */
#pragma once

#include "kernels/dependency.h"
#include "kernels/leg.h"
#include "kernels/net/port.h"

/* A grant is a key above the low half of an offset. A high half that is not 0 goes ahead of it. */
#define GRANT_IS_BUFFER (1ull << 63)

enum transfer_stage {
    TRANSFER_BEGIN,
    TRANSFER_ANNOUNCE,
    TRANSFER_MEET,
    TRANSFER_STREAM,
    TRANSFER_POST, /* the chunk that has just been copied to a slot */
    TRANSFER_DRAIN,
    TRANSFER_END,
};

struct p2p_engine {
    const struct work *works;
    uint32_t first; /* of its ring of transfers, plus one; 0 once all have ended */
    uint32_t last;  /* the one before that, plus one */
    uint32_t count; /* in the ring */
    uint32_t slots; /* a bit for each that it may use, in either direction */
    uint32_t slots_granted;
    uint32_t misses; /* rounds in vain since it last moved */
    struct leg leg;  /* that the executor must copy */
};

/* One visit to a transfer. */
struct p2p_op {
    struct p2p_engine *engine;
    const struct port *port;
    struct transfer *transfer;
    const struct work *work;
    struct p2p_control *control;
    uint64_t bytes;
    uint32_t peer;
    bool receives;
};

enum p2p_result { P2P_STUCK, P2P_MOVED, P2P_COPY };

PORTABLE uint32_t work_transfer(const struct work *work)
{
    return 2 * work->signature.root + (work->signature.kind == OPERATION_RECV);
}

PORTABLE struct p2p_op p2p_op_open(struct p2p_engine *engine, const struct port *port, uint32_t index)
{
    struct transfer *transfer = &port->p2p.transfers[index];
    const struct work *work = &engine->works[transfer->work];
    char *control = port->arena + p2p_control_offset(&port->layout.p2p, index / 2, index & 1);
    struct p2p_op op = {engine,
                        port,
                        transfer,
                        work,
                        (struct p2p_control *)control,
                        transfer->stage > TRANSFER_MEET ? transfer->bytes : work->signature.count,
                        index / 2,
                        (index & 1) != 0};
    return op;
}

/* The offset, in the peer's arena, of its counterpart of a word of this end's control. */
PORTABLE uint64_t p2p_op_signal(const struct p2p_op *op, const uint64_t *word)
{
    return p2p_control_offset(&op->port->layout.p2p, op->port->topology.rank, !op->receives) +
           (uint64_t)((const char *)word - (const char *)op->control);
}

PORTABLE enum p2p_result p2p_op_copy(const struct p2p_op *op, const char *from, char *to, uint64_t bytes)
{
    struct leg leg = {from, to, NULL, 0, (uint32_t)bytes, 0};

    op->engine->leg = leg;
    return bytes ? P2P_COPY : P2P_MOVED;
}

PORTABLE bool p2p_op_is_eager(const struct p2p_op *op)
{
    return op->bytes <= op->port->layout.p2p.eager_bytes && !op->work->may_differ;
}

PORTABLE uint32_t p2p_op_eager(const struct p2p_op *op)
{
    return p2p_eager_offset(&op->port->layout.p2p, op->peer, op->receives, op->transfer->parity);
}

PORTABLE uint32_t p2p_op_chunk(const struct p2p_op *op)
{
    return (uint32_t)(op->transfer->moved / op->port->layout.p2p.slot_bytes);
}

PORTABLE uint64_t p2p_op_chunk_bytes(const struct p2p_op *op)
{
    return least(op->bytes - op->transfer->moved, op->port->layout.p2p.slot_bytes);
}

PORTABLE enum p2p_result p2p_op_begin(const struct p2p_op *op)
{
    struct transfer *transfer = op->transfer;

    if (op->work->is_ordered && !work_may_start(op->engine->works, transfer->work))
        return P2P_STUCK;
    transfer->moved = transfer->grant = transfer->until = 0;
    transfer->granted = 0;
    transfer->stage = TRANSFER_ANNOUNCE;
    if (op->receives || !p2p_op_is_eager(op))
        return P2P_MOVED;
    return p2p_op_copy(op, op->work->in, op->port->arena + p2p_op_eager(op), op->bytes);
}

PORTABLE enum p2p_result p2p_op_announce(const struct p2p_op *op)
{
    const struct port *port = op->port;
    uint32_t parity = op->transfer->parity;
    struct put put = {op->peer,
                      KEY_ARENA,
                      KEY_ARENA,
                      p2p_op_eager(op),
                      p2p_eager_offset(&port->layout.p2p, port->topology.rank, true, parity),
                      !op->receives && p2p_op_is_eager(op) ? op->bytes : 0,
                      p2p_op_signal(op, &op->control->headers[parity]),
                      op->bytes + 1};

    if (!port_has_room(port))
        return P2P_STUCK;
    port_put(port, &put);
    op->transfer->stage = TRANSFER_MEET;
    return P2P_MOVED;
}

PORTABLE bool p2p_op_disagrees(const struct p2p_op *op, uint64_t header)
{
    return header != op->bytes + 1 && !op->work->may_differ;
}

PORTABLE enum p2p_result p2p_op_meet(const struct p2p_op *op)
{
    uint64_t *header = &op->control->headers[op->transfer->parity];
    uint64_t theirs = poll_load(header);

    if (!theirs || p2p_op_disagrees(op, theirs))
        return P2P_STUCK;
    port_consume(header);
    op->transfer->bytes = least(op->bytes, theirs - 1);
    op->transfer->stage = p2p_op_is_eager(op) || !op->transfer->bytes ? TRANSFER_END : TRANSFER_STREAM;
    if (!op->receives || !p2p_op_is_eager(op))
        return P2P_MOVED;
    return p2p_op_copy(op, op->port->arena + p2p_op_eager(op), op->work->out, op->bytes);
}

PORTABLE uint32_t lowest_bit(uint32_t bits)
{
    uint32_t index = 0;
    while (!(bits >> index & 1))
        index++;
    return index;
}

/* Returns whether it granted anything. */
PORTABLE bool p2p_op_grant(const struct p2p_op *op)
{
    const struct p2p_layout *layout = &op->port->layout.p2p;
    struct transfer *transfer = op->transfer;
    uint32_t unused = op->engine->slots & ~op->engine->slots_granted;
    uint32_t place = transfer->granted % P2P_WINDOW;
    uint64_t key = op->work->remote.key, grant;

    if (key ? transfer->granted != 0
            : !unused || transfer->granted - p2p_op_chunk(op) == P2P_WINDOW ||
                  (uint64_t)transfer->granted * layout->slot_bytes >= op->bytes)
        return false;
    if (!port_has_room(op->port))
        return false;
    if (key) {
        grant = GRANT_IS_BUFFER | key << 32 | (uint32_t)op->work->span;
        if (op->work->span >> 32)
            port_signal(op->port, op->peer, p2p_op_signal(op, &op->control->high_offset),
                        op->work->span >> 32);
    } else {
        uint32_t slot = lowest_bit(unused);
        op->engine->slots_granted |= 1u << slot;
        transfer->slots[place] = (uint8_t)slot;
        grant = (uint64_t)KEY_POOL << 32 | p2p_slot_offset(layout, true, slot);
    }
    port_signal(op->port, op->peer, p2p_op_signal(op, &op->control->chunks[place]), grant);
    transfer->granted++;
    return true;
}

/* A slot is free again at once, since the copy out of it is over before the engine goes on. */
PORTABLE enum p2p_result p2p_op_receive(const struct p2p_op *op)
{
    struct transfer *transfer = op->transfer;
    uint32_t place = p2p_op_chunk(op) % P2P_WINDOW;
    uint64_t at = transfer->moved, bytes = p2p_op_chunk_bytes(op);

    if (p2p_op_grant(op))
        return P2P_MOVED;
    if (transfer->granted == p2p_op_chunk(op) || !poll_load(&op->control->chunks[place]))
        return P2P_STUCK;
    port_consume(&op->control->chunks[place]);
    transfer->moved += bytes;
    if (op->work->remote.key || transfer->moved == op->bytes)
        transfer->stage = TRANSFER_END;
    if (op->work->remote.key)
        return P2P_MOVED;

    uint32_t slot = transfer->slots[place];
    op->engine->slots_granted &= ~(1u << slot);
    return p2p_op_copy(op, op->port->pool + p2p_slot_offset(&op->port->layout.p2p, true, slot),
                       op->work->out + at, bytes);
}

/* Puts the next chunk; or all, from buffer to buffer. The receiver's buffer gets one signal, with the last.
 */
PORTABLE enum p2p_result p2p_op_post(const struct p2p_op *op)
{
    const struct p2p_layout *layout = &op->port->layout.p2p;
    struct transfer *transfer = op->transfer;
    uint32_t key = op->work->remote.key, slot = transfer->slots[0];
    bool whole = transfer->grant & GRANT_IS_BUFFER;
    uint64_t bytes = key && whole ? op->bytes : p2p_op_chunk_bytes(op);
    bool last = transfer->moved + bytes == op->bytes;
    struct put put = {op->peer,
                      key ? key : KEY_POOL,
                      (uint32_t)((transfer->grant & ~GRANT_IS_BUFFER) >> 32),
                      key ? op->work->span + transfer->moved : p2p_slot_offset(layout, false, slot),
                      (uint32_t)transfer->grant +
                          (whole ? ((uint64_t)transfer->high_offset << 32) + transfer->moved : 0),
                      bytes,
                      p2p_op_signal(op, &op->control->chunks[whole ? 0 : p2p_op_chunk(op) % P2P_WINDOW]),
                      last || !whole};

    if (!port_has_room(op->port))
        return P2P_STUCK;
    transfer->until = port_put(op->port, &put);
    if (!key)
        op->port->p2p.counters->slots_free[slot] = transfer->until;
    if (!whole)
        transfer->grant = 0;
    transfer->moved += bytes;
    transfer->stage = last ? TRANSFER_DRAIN : TRANSFER_STREAM;
    return P2P_MOVED;
}

/* P2P_SLOTS if there is none. */
PORTABLE uint32_t p2p_op_take_slot(const struct p2p_op *op)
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

PORTABLE enum p2p_result p2p_op_send(const struct p2p_op *op)
{
    struct transfer *transfer = op->transfer;
    uint64_t *word = &op->control->chunks[p2p_op_chunk(op) % P2P_WINDOW];

    if (!transfer->grant) {
        if (!(transfer->grant = poll_load(word)))
            return P2P_STUCK;
        port_consume(word);
        if (transfer->grant & GRANT_IS_BUFFER) {
            transfer->high_offset = (uint32_t)word_load(&op->control->high_offset);
            word_store(&op->control->high_offset, 0);
        }
    }
    if (op->work->remote.key) {
        transfer->stage = TRANSFER_POST;
        return P2P_MOVED;
    }

    uint32_t slot = p2p_op_take_slot(op);
    if (slot == P2P_SLOTS)
        return P2P_STUCK;
    transfer->slots[0] = (uint8_t)slot;
    transfer->stage = TRANSFER_POST;
    return p2p_op_copy(op, op->work->in + transfer->moved,
                       op->port->pool + p2p_slot_offset(&op->port->layout.p2p, false, slot),
                       p2p_op_chunk_bytes(op));
}

PORTABLE enum p2p_result p2p_op_drain(const struct p2p_op *op)
{
    if (op->work->remote.key && poll_load(&op->port->queue->completed) < op->transfer->until)
        return P2P_STUCK;
    op->transfer->stage = TRANSFER_END;
    return P2P_MOVED;
}

PORTABLE enum p2p_result p2p_op_run(const struct p2p_op *op)
{
    switch (op->transfer->stage) {
    case TRANSFER_BEGIN:
        return p2p_op_begin(op);
    case TRANSFER_ANNOUNCE:
        return p2p_op_announce(op);
    case TRANSFER_MEET:
        return p2p_op_meet(op);
    case TRANSFER_STREAM:
        return op->receives ? p2p_op_receive(op) : p2p_op_send(op);
    case TRANSFER_POST:
        return p2p_op_post(op);
    case TRANSFER_DRAIN:
        return p2p_op_drain(op);
    default:
        if (op->work->is_ordered) /* and so not among a kernel's arguments, which are constant */
            work_task_finish((struct work *)op->engine->works, op->transfer->work);
        op->transfer->stage = TRANSFER_BEGIN;
        op->transfer->parity ^= 1;
        op->transfer->work++;
        return P2P_MOVED;
    }
}
