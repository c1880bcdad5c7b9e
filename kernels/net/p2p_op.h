/*
 * One send to another node, or one receive from it, as a state machine that never blocks.
 *
 * A receive begins by signalling `ready`, with its number and size. That also gives the sender a credit: a
 * send may signal its header once the receive before its own has begun, so two header words are enough. The
 * data then take one of three paths.
 *
 *   eager        A small send travels with its header, and ends at once.
 *   rendezvous   The receiver *grants* its own buffer if the daemon reaches that, and else slots of its
 *                pool, a chunk at a time. The sender puts into them.
 *   buffered     If the receiver is late, the sender copies the data to memory of its own, signals
 *                `buffered` and ends. The receiver fetches them with gets. The sender alone chooses this
 *                path, even after its header, and the receiver then takes back any grants.
 *
 * A slot is granted only to a sender that is running, and a sender fills one of its own only once it has a
 * grant. So slots always come free again, however many peers share them.
 *
 * One thread block cannot copy at the rate of a fast NIC. So a transfer that is too large to be buffered may
 * be one work for each of several channels. Each has a queue and a control slot, and moves its share.
 */
#pragma once

#include "kernels/net/port.h"
#include "kernels/operand.h"

/* `ready` is the count of receives above the size of the latest, plus one. No memory holds a larger size. */
#define READY_WORD(count, bytes) ((uint64_t)(count) << 48 | (least(bytes, 1ull << 47) + 1))
#define READY_COUNT(word) ((uint16_t)((word) >> 48))
#define READY_BYTES(word) (((word) << 16 >> 16) - 1)

/*
 * A grant of a buffer is a key above the low half of an offset. A high half that is not 0 goes ahead of it. A
 * grant of slots has the count of chunks so far in its low half, and above that a slot for each place in the
 * window. Signals cannot be 0, so GRANT_NONE clears either word.
 */
#define GRANT_IS_BUFFER (1ull << 63)
#define GRANT_NONE (1ull << 62)
#define GRANT_SLOT_SHIFT(chunk) (32 + (chunk) % P2P_WINDOW * 5)

/* `buffered` is the sender's `list` above its count of buffered sends. */
#define BUFFERED_WORD(list, count) (1ull << 32 | (uint64_t)(list) << 16 | (count))
#define BUFFERED_LIST(word) ((uint16_t)((word) >> 16))
#define BUFFERED_COUNT(word) ((uint16_t)(word))
#define LIST_PARITY 0x8000u /* tells a list from the one before it */

static_assert(P2P_SLOTS == 1 << 5 && 32 + 5 * P2P_WINDOW <= 62 && BUFFERED_PAGES < LIST_PARITY,
              "the fields are wide enough");

enum transfer_stage {
    TRANSFER_BEGIN,
    TRANSFER_MISMATCH,
    TRANSFER_END,

    SEND_CREDIT,
    SEND_ANNOUNCE,
    SEND_MEET,
    SEND_STREAM,
    SEND_POST, /* the chunk that has just been copied to a slot */
    SEND_DRAIN,
    SEND_EXTENT,
    SEND_EXTENT_END,
    SEND_BUFFERED,

    RECV_ANNOUNCE,
    RECV_MEET,
    RECV_STREAM,
    RECV_EXTENT, /* from here on, it needs only the sender's daemon */
    RECV_DESCRIPTION,
    RECV_FETCH,
};

struct p2p_engine {
    const struct work *works;
    struct transfer *transfers;
    uint32_t first, last;   /* of its ring of transfers */
    uint32_t count;         /* in the ring */
    uint32_t slots;         /* a bit for each that it may use, in either direction */
    uint32_t slots_taken;   /* by its receives */
    uint32_t misses;        /* rounds in vain since it last moved */
    uint64_t now;           /* on the clock of the status page's `clock_khz` */
    struct operand operand; /* that the executor must copy */
};

/* One visit to a transfer. */
struct p2p_op {
    struct p2p_engine *engine;
    const struct port *port;
    const struct p2p_layout *layout;
    struct transfer *transfer;
    const struct work *work;
    struct p2p_peer *peer;
    struct p2p_control *control;
    uint64_t bytes; /* as called */
    uint32_t rank;  /* the peer's */
    bool receives;
};

enum p2p_result { P2P_STUCK, P2P_MOVED, P2P_COPY };

PORTABLE struct p2p_peer *p2p_peers(const struct port *port)
{
    return (struct p2p_peer *)(port->p2p.counters + 1);
}

PORTABLE struct p2p_op p2p_op_open(struct p2p_engine *engine, const struct port *port,
                                   struct transfer *transfer)
{
    const struct work *work = &engine->works[transfer->work];
    uint32_t rank = work->signature.root, index = work->first_channel * port->topology.ranks + rank;
    struct p2p_op op = {engine,
                        port,
                        &port->layout.p2p,
                        transfer,
                        work,
                        &p2p_peers(port)[index],
                        (struct p2p_control *)(port->arena + p2p_control_offset(&port->layout.p2p, index)),
                        work->signature.count,
                        rank,
                        work->signature.kind == OPERATION_RECV};
    return op;
}

/* The offset, in the peer's arena, of its counterpart of a word of this end's control slot. */
PORTABLE uint64_t p2p_op_counterpart(const struct p2p_op *op, const uint64_t *word)
{
    const struct topology *topology = &op->port->topology;

    return p2p_control_offset(op->layout, op->work->first_channel * topology->ranks + topology->rank) +
           (uint64_t)((const char *)word - (const char *)op->control);
}

PORTABLE void p2p_op_signal(const struct p2p_op *op, const uint64_t *word, uint64_t value)
{
    port_signal(op->port, op->rank, p2p_op_counterpart(op, word), value);
}

PORTABLE enum p2p_result p2p_op_enter(const struct p2p_op *op, enum transfer_stage stage)
{
    op->transfer->stage = (uint8_t)stage;
    return P2P_MOVED;
}

/* The copy is over before the engine goes on. */
PORTABLE enum p2p_result p2p_op_copy(const struct p2p_op *op, const char *from, char *to, uint64_t bytes)
{
    struct operand operand = {from, to, NULL, 0, (uint32_t)bytes, 0, 0};

    operand.flags = (uint16_t)operand_flags(&operand);
    op->engine->operand = operand;
    return bytes ? P2P_COPY : P2P_MOVED;
}

PORTABLE bool p2p_op_is_eager(const struct p2p_op *op)
{
    return op->bytes <= op->layout->eager_bytes && !op->work->may_differ;
}

PORTABLE uint32_t p2p_op_parity(const struct p2p_op *op)
{
    return (op->receives ? op->peer->received : op->peer->sent) & 1;
}

PORTABLE uint32_t p2p_op_eager_offset(const struct p2p_op *op)
{
    return p2p_eager_offset(op->layout, op->rank, op->receives, p2p_op_parity(op));
}

/* Returns false if the two ends' sizes are a mismatch, which ends the transfer's progress. A channel's share
 * then goes from `moved` to `bytes`. */
PORTABLE bool p2p_op_agree(const struct p2p_op *op, uint64_t theirs)
{
    bool agree = theirs == op->bytes || op->work->may_differ;

    op->transfer->bytes = agree ? least(op->bytes, theirs) : theirs;
    if (!agree) {
        op->transfer->stage = TRANSFER_MISMATCH;
    } else if (op->work->channels > 1) {
        op->transfer->moved = op->work->first_channel * op->work->stride;
        op->transfer->bytes = least(op->bytes, op->transfer->moved + op->work->stride);
    }
    return agree;
}

PORTABLE uint64_t p2p_op_chunk_bytes(const struct p2p_op *op)
{
    return least(op->transfer->bytes - op->transfer->moved, op->layout->slot_bytes);
}

PORTABLE uint32_t lowest_bit(uint64_t bits)
{
    uint32_t index = 0;
    while (!(bits >> index & 1))
        index++;
    return index;
}
