/*
 * Spreads a queue's large transfers over its rank's spare NICs, and keeps its order.
 *
 * Only a path keeps transfers in order. So whatever must follow a stripe on a spare NIC is *held* until that
 * has landed, and then posted on the rank's own. Meanwhile later stripes go ahead if their key is relaxed.
 * Other keys are striped only by a WQE that is worth waiting for all earlier ones.
 *
 * A write is held in the same way behind a read from its rank, so that writes to other ranks go on.
 */
#include <sys/param.h>

#include "daemon/rma/failover.h"

enum {
    MIN_BYTES = 32 << 10,
    ROUND_TRIP_US = 10,
    STRICT_MIN_BYTES = 2 << 20,
    /* On one NIC: more than a round trip, but a held signal goes behind this much while its rank waits. */
    MAX_LOAD_US = 3 * ROUND_TRIP_US / 2,
};

/* Peers share these bits, which only makes them wait for each other. */
static uint64_t peer_bit(uint32_t rank)
{
    return UINT64_C(1) << rank % 64;
}

void stripes_note(struct rma_queue *queue, const struct inflight_op *op)
{
    struct striping *striping = &queue->striping;
    if (op->state == INFLIGHT_DONE)
        return;
    uint64_t bit = peer_bit(op->transfer.rank);
    striping->loads[op->spare] += op->transfer.size;
    striping->busy_peers |= bit;
    if (op->spare || op->state != INFLIGHT_PENDING)
        striping->blocked_peers |= bit;
    if (op->transfer.kind == TRANSFER_READ)
        striping->read_peers |= bit;
}

bool stripes_release(struct rma_queue *queue)
{
    bool any = false;
    queue->striping = (struct striping){0};
    for (uint32_t at = queue->first; at != queue->end; at++) {
        struct inflight_op *op = &queue->ops[at % QUEUE_MAX_INFLIGHT];
        if (op->state == INFLIGHT_HELD &&
            !stripes_block(queue, op->transfer.rank, op->transfer.kind == TRANSFER_READ) &&
            op->path->link->state == LINK_OPEN) {
            op->state = INFLIGHT_PENDING;
            inflight_post(queue, op);
            any = true;
        }
        stripes_note(queue, op);
    }
    return any;
}

bool stripes_block(const struct rma_queue *queue, uint32_t rank, bool reads)
{
    return (queue->striping.blocked_peers | (reads ? 0 : queue->striping.read_peers)) & peer_bit(rank);
}

/* The peer's memory as the counterpart of a spare NIC reaches it, or NULL if the move cannot use that NIC. */
static const struct rma_import *spare_import(const struct rma_queue *queue, uint32_t index)
{
    const struct spare_nic *spare = &queue->endpoint->spares[index];
    const struct rma_operands *operands = &queue->move.operands;
    if (!operands->local->spares[index] || spare->nic->traffic->ranks)
        return NULL;
    const struct rma_import *import = operands->remote->next_spare;
    while (import && import->shift != spare->shift)
        import = import->next_spare;
    return import && link_way(queue->link, spare->nic->index, import->nic) == WAY_OWN ? import : NULL;
}

/* What one NIC sends in that time. */
static uint64_t nic_bytes(const struct rma_queue *queue, uint32_t microseconds)
{
    return (uint64_t)queue->endpoint->nic_ref->iface->nic.megabits / 8 * microseconds;
}

/* The first stripe on a spare NIC delays signals by a round trip, so a shorter wait for the own is better. */
static uint64_t own_load(const struct rma_queue *queue)
{
    uint64_t round_trip_bytes = queue->striping.blocked_peers ? 0 : nic_bytes(queue, ROUND_TRIP_US);
    return queue->striping.loads[0] - MIN(queue->striping.loads[0], MAX(round_trip_bytes, MIN_BYTES));
}

bool stripe_choose(struct rma_queue *queue, struct transfer_route *route)
{
    const struct striping *striping = &queue->striping;
    struct rma_move *move = &queue->move;
    bool relaxed = queue->wqe.op == WQE_PUT && KEY_IS_RELAXED(queue->wqe.remote_key);
    if (queue->phase != QUEUE_MOVING || !move->left ||
        (!move->striped && move->left < (relaxed ? MIN_BYTES : STRICT_MIN_BYTES)))
        return true;
    struct transfer_route best = *route;
    uint64_t least = own_load(queue);
    bool has_spare = false;
    for (uint32_t i = 0; i < queue->endpoint->spare_count; i++) {
        const struct rma_import *import = spare_import(queue, i);
        has_spare |= import != NULL;
        if (import && striping->loads[i + 1] < least) {
            least = striping->loads[i + 1];
            best = (struct transfer_route){.spare = i + 1,
                                           .nic_ref = queue->endpoint->spares[i].nic_ref,
                                           .local = move->operands.local->spares[i],
                                           .remote = import};
        }
    }
    if (!has_spare && !move->striped)
        return true;
    uint64_t awaited = relaxed ? striping->read_peers : striping->busy_peers;
    if (least >= MAX(nic_bytes(queue, MAX_LOAD_US), STRIPE_BYTES + MIN_BYTES) ||
        (!move->striped && awaited & peer_bit(queue->wqe.peer)))
        return false;
    if (best.spare)
        best.path = path_get(queue->endpoint->spares[best.spare - 1].nic, queue->link, best.remote->nic);
    move->striped = true;
    *route = best;
    return best.path;
}
