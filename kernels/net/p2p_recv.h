/* The stages of a receive from another node. p2p_op.h describes the protocol. */
#pragma once

#include "kernels/net/p2p_buffer.h"

PORTABLE uint64_t *recv_header(const struct p2p_op *op)
{
    return &op->control->headers[p2p_op_parity(op)].value;
}

/*
 * Whether the peer has buffered this send or a later one. The signals of all earlier sends are visible then,
 * so it is this one unless a look at those, afterwards, says otherwise.
 */
PORTABLE bool recv_sees_buffered(const struct p2p_op *op)
{
    if (BUFFERED_COUNT(poll_load(&op->control->buffered)) == op->peer->fetched)
        return false;
    poll_acquire();
    return true;
}

PORTABLE enum p2p_result recv_grant_buffer(const struct p2p_op *op)
{
    const struct work *work = op->work;

    if (work->span >> 32)
        p2p_op_signal(op, &op->control->high_offset, work->span >> 32);
    p2p_op_signal(op, &op->control->grant,
                  GRANT_IS_BUFFER | (uint64_t)work->remote.key << 32 | (uint32_t)work->span);
    op->transfer->chunks_begun = 1;
    return P2P_MOVED;
}

/* A buffer is granted at once. Later, the grant could wait behind a large send to the same peer. */
PORTABLE enum p2p_result recv_announce(const struct p2p_op *op)
{
    if (!port_has_room(op->port))
        return P2P_STUCK;
    if (op->work->remote.key && !p2p_op_is_eager(op) && !op->transfer->chunks_begun)
        return recv_grant_buffer(op);
    p2p_op_signal(op, &op->control->ready, READY_WORD((uint16_t)(op->peer->received + 1), op->bytes));
    return p2p_op_enter(op, RECV_MEET);
}

/* The peer starts a new list only once all of the old one has been acknowledged. */
PORTABLE enum p2p_result recv_begin_fetch(const struct p2p_op *op)
{
    struct p2p_peer *peer = op->peer;
    uint16_t list = BUFFERED_LIST(word_load(&op->control->buffered));

    if (list != peer->peer_list)
        peer->next_page = list & ~LIST_PARITY;
    peer->peer_list = list;
    peer->fetched++;
    return p2p_op_enter(op, RECV_EXTENT);
}

/* Slots, for grants and for gets. */

PORTABLE bool recv_can_begin_chunk(const struct p2p_op *op)
{
    return (op->engine->slots & ~op->engine->slots_taken) &&
           op->transfer->chunks_begun - op->transfer->chunks_done < P2P_WINDOW && port_has_room(op->port);
}

/* Returns the slot that the chunk has taken. */
PORTABLE uint32_t recv_begin_chunk(const struct p2p_op *op)
{
    uint32_t slot = lowest_bit(op->engine->slots & ~op->engine->slots_taken);

    op->engine->slots_taken |= 1u << slot;
    op->transfer->slots[op->transfer->chunks_begun++ % P2P_WINDOW] = (uint8_t)slot;
    return slot;
}

/* Frees the oldest chunk's slot. Its data stay there until the engine goes on. */
PORTABLE const char *recv_end_chunk(const struct p2p_op *op)
{
    uint32_t slot = op->transfer->slots[op->transfer->chunks_done++ % P2P_WINDOW];

    op->engine->slots_taken &= ~(1u << slot);
    return op->port->pool + p2p_slot_offset(op->layout, true, slot);
}

/* The sender has buffered its send, so it has used no grant, and must not find one for its next. */
PORTABLE enum p2p_result recv_take_grants_back(const struct p2p_op *op)
{
    struct transfer *transfer = op->transfer;

    if (transfer->chunks_begun) {
        if (!port_has_room(op->port))
            return P2P_STUCK;
        p2p_op_signal(op, &op->control->grant, GRANT_NONE);
        if (op->work->remote.key && op->work->span >> 32)
            p2p_op_signal(op, &op->control->high_offset, GRANT_NONE);
    }
    while (!op->work->remote.key && transfer->chunks_done < transfer->chunks_begun)
        recv_end_chunk(op);
    return recv_begin_fetch(op);
}

PORTABLE enum p2p_result recv_meet(const struct p2p_op *op)
{
    uint64_t header = poll_load(recv_header(op));

    if (!header && !recv_sees_buffered(op))
        return P2P_STUCK;
    if (!header && !(header = poll_load(recv_header(op))))
        return recv_take_grants_back(op);
    port_consume(recv_header(op));
    if (!p2p_op_agree(op, header - 1))
        return P2P_STUCK;
    if (!p2p_op_is_eager(op))
        return p2p_op_enter(op, RECV_STREAM);
    op->transfer->stage = TRANSFER_END;
    return p2p_op_copy(op, op->port->arena + p2p_op_eager_offset(op), op->work->out, op->bytes);
}

/* The rendezvous. Even an empty one has a chunk, since until then the sender may still buffer its send. */

/* One signal grants as many slots as it can. */
PORTABLE bool recv_grant_slots(const struct p2p_op *op)
{
    struct transfer *transfer = op->transfer;
    uint32_t before = transfer->chunks_begun;

    while ((!transfer->chunks_begun ||
            transfer->moved +
                    (uint64_t)(transfer->chunks_begun - transfer->chunks_done) * op->layout->slot_bytes <
                transfer->bytes) &&
           recv_can_begin_chunk(op))
        recv_begin_chunk(op);
    if (transfer->chunks_begun == before)
        return false;

    uint64_t grant = transfer->chunks_begun;
    for (uint32_t place = 0; place < P2P_WINDOW; place++)
        grant |= (uint64_t)transfer->slots[place] << GRANT_SLOT_SHIFT(place);
    p2p_op_signal(op, &op->control->grant, grant);
    return true;
}

PORTABLE enum p2p_result recv_stream(const struct p2p_op *op)
{
    struct transfer *transfer = op->transfer;
    uint64_t at = transfer->moved, bytes = p2p_op_chunk_bytes(op);
    bool whole = op->work->remote.key;

    if (!transfer->chunks_done && recv_sees_buffered(op) && !poll_load(&op->control->arrived))
        return recv_take_grants_back(op);
    if (!whole && recv_grant_slots(op))
        return P2P_MOVED;
    if (poll_load(&op->control->arrived) <= transfer->chunks_done)
        return P2P_STUCK;
    poll_acquire();
    transfer->moved += bytes;
    if (whole || transfer->moved == transfer->bytes) {
        word_store(&op->control->arrived, 0);
        transfer->stage = TRANSFER_END;
    }
    return whole ? P2P_MOVED : p2p_op_copy(op, recv_end_chunk(op), op->work->out + at, bytes);
}

/* The fetch of a buffered send. `moved` is where the current extent begins in it. */

PORTABLE uint64_t recv_get(const struct p2p_op *op, uint64_t from, uint32_t key, uint64_t to, uint64_t bytes)
{
    struct put get = {op->rank, key, KEY_BUFFERED, to, from, bytes, 0, 0};
    return port_post(op->port, &get, WQE_GET, 0);
}

PORTABLE uint64_t recv_extent_offset(const struct p2p_op *op)
{
    return offsetof(struct buffered_sends, pages) + (uint64_t)op->peer->next_page * BUFFERED_PAGE_BYTES;
}

/* With FERRY_ALLOW_SIZE_MISMATCH, the extent may begin beyond the receive's end. */
PORTABLE uint64_t recv_room(const struct p2p_op *op)
{
    return op->bytes - least(op->bytes, op->transfer->moved);
}

/* Gets the next chunk of the extent's first `bytes` into a slot. */
PORTABLE void recv_get_chunk(const struct p2p_op *op, uint64_t bytes)
{
    uint32_t chunk = op->transfer->chunks_begun;
    uint64_t at = (uint64_t)chunk * op->layout->slot_bytes;

    op->transfer->until[chunk % P2P_WINDOW] = recv_get(
        op, recv_extent_offset(op) + at, KEY_POOL, p2p_slot_offset(op->layout, true, recv_begin_chunk(op)),
        least(bytes - at, op->layout->slot_bytes));
}

/*
 * Gets the description into the header word, which is free until the next receive. To save a round trip, the
 * first chunk comes with it, and may overshoot the extent.
 */
PORTABLE enum p2p_result recv_begin_extent(const struct p2p_op *op)
{
    op->transfer->chunks_begun = op->transfer->chunks_done = 0;
    if (!recv_can_begin_chunk(op))
        return P2P_STUCK;
    recv_get(op,
             op->peer->next_page * sizeof(struct buffered_extent) +
                 offsetof(struct buffered_extent, description),
             KEY_ARENA, port_offset(op->port, recv_header(op)), sizeof(uint64_t));
    recv_get_chunk(op, least(recv_room(op), sizeof(struct buffered_sends) - recv_extent_offset(op)));
    return p2p_op_enter(op, RECV_DESCRIPTION);
}

PORTABLE enum p2p_result recv_read_description(const struct p2p_op *op)
{
    struct transfer *transfer = op->transfer;

    if (!port_has_completed(op->port, transfer->until[0]))
        return P2P_STUCK;
    transfer->description = word_load(recv_header(op));
    word_store(recv_header(op), 0);
    return p2p_op_agree(op, EXTENT_TOTAL(transfer->description)) ? p2p_op_enter(op, RECV_FETCH) : P2P_STUCK;
}

PORTABLE enum p2p_result recv_end_extent(const struct p2p_op *op)
{
    struct transfer *transfer = op->transfer;
    uint64_t word =
        op->peer->next_page * sizeof(struct buffered_extent) + offsetof(struct buffered_extent, acknowledged);
    uint64_t receiver = BUFFERED_RECEIVER(op->port->topology.rank, op->peer->fetched);
    struct put acknowledgement = {op->rank, 0, 0, 0, 0, 0, word, receiver};

    if (!port_has_room(op->port))
        return P2P_STUCK;
    port_post(op->port, &acknowledgement, WQE_PUT, KEY_BUFFERED);
    op->peer->next_page = EXTENT_NEXT(transfer->description);
    transfer->moved += extent_bytes(transfer->description, transfer->moved);
    return p2p_op_enter(op,
                        transfer->moved < EXTENT_TOTAL(transfer->description) ? RECV_EXTENT : TRANSFER_END);
}

/* A registered buffer gets all after the first chunk directly, as a second one. */
PORTABLE enum p2p_result recv_fetch(const struct p2p_op *op)
{
    struct transfer *transfer = op->transfer;
    uint32_t key = op->work->remote.key, slot_bytes = op->layout->slot_bytes;
    uint64_t bytes = least(extent_bytes(transfer->description, transfer->moved), recv_room(op));
    uint64_t at = (uint64_t)transfer->chunks_done * slot_bytes;
    bool has_more =
        (uint64_t)transfer->chunks_begun * slot_bytes < bytes && !(key && transfer->chunks_begun > 1);

    if (has_more && key && port_has_room(op->port)) {
        transfer->until[transfer->chunks_begun++] =
            recv_get(op, recv_extent_offset(op) + slot_bytes, key,
                     op->work->span + transfer->moved + slot_bytes, bytes - slot_bytes);
        return P2P_MOVED;
    }
    if (has_more && !key && recv_can_begin_chunk(op)) {
        recv_get_chunk(op, bytes);
        return P2P_MOVED;
    }
    if (transfer->chunks_done == transfer->chunks_begun)
        return has_more ? P2P_STUCK : recv_end_extent(op);
    if (!port_has_completed(op->port, transfer->until[transfer->chunks_done % P2P_WINDOW]))
        return P2P_STUCK;
    if (key && transfer->chunks_done) {
        transfer->chunks_done++;
        return P2P_MOVED;
    }
    return p2p_op_copy(op, recv_end_chunk(op), bytes ? op->work->out + transfer->moved + at : NULL,
                       least(bytes - at, slot_bytes));
}

/* Whether the next thing that it needs is a signal that the peer has yet to send. */
PORTABLE bool recv_awaits_peer(const struct p2p_op *op)
{
    const struct transfer *transfer = op->transfer;

    if (transfer->stage == RECV_MEET)
        return !recv_sees_buffered(op) && !word_load(recv_header(op));
    return transfer->stage == RECV_STREAM && !recv_sees_buffered(op) &&
           word_load(&op->control->arrived) <= transfer->chunks_done;
}
