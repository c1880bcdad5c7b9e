/* Cuts WQEs into transfers, posts them, and completes a queue's tickets in order. */
#include <sys/param.h>

#include "daemon/net/cpu_rma.h"
#include "daemon/rma/failover.h"

enum {
    MAX_INFLIGHT_BYTES = 32 << 20,
    LOCAL_TRANSFER_BYTES = 1 << 20, /* which the worker copies before it does anything else */
};

void operands_hold(const struct rma_operands *operands)
{
    if (operands->local && !operands->local->uses++)
        operands->local->references++;
    if (operands->remote)
        operands->remote->references++;
    if (operands->signal)
        operands->signal->references++;
}

void operands_drop(struct rma_operands *operands)
{
    if (operands->local && !--operands->local->uses)
        memory_put(operands->local);
    import_put(operands->remote);
    import_put(operands->signal);
    *operands = (struct rma_operands){0};
}

/* Copying up to 256 zeros compiles to vector stores. Setting them, or copying more, is a slow instruction. */
static struct inflight_op *inflight_add(struct rma_queue *queue)
{
    static struct inflight_op zeros;
    static_assert(sizeof zeros.transfer <= 256 && offsetof(struct inflight_op, path) == sizeof zeros.transfer,
                  "two copies cover it");
    if (queue->end - queue->first == QUEUE_MAX_INFLIGHT)
        return NULL;
    struct inflight_op *op = &queue->ops[queue->end++ % QUEUE_MAX_INFLIGHT];
    op->transfer = zeros.transfer;
    memcpy(&op->path, &zeros.path, sizeof zeros - offsetof(struct inflight_op, path));
    return op;
}

struct inflight_op *inflight_add_marker(struct rma_queue *queue)
{
    struct inflight_op *op = inflight_add(queue);
    if (op) {
        op->state = INFLIGHT_DONE;
        op->ends_ticket = true;
    }
    return op;
}

/* Takes as much of the move as is contiguous on both sides. */
static void transfer_cut(struct net_transfer *transfer, struct rma_move *move,
                         const struct transfer_route *route, uint64_t max)
{
    uint64_t size = import_locate(route->remote, move->remote_offset, &transfer->remote);
    size = MIN(MIN(size, max), move->left);
    if (transfer->kind == TRANSFER_VALUE) {
        size = move->left;
    } else {
        const struct memory_extent *extent = memory_extent(route->local, move->local_offset);
        uint64_t within = move->local_offset - extent->start;
        size = MIN(size, extent->size - within);
        transfer->local = extent->host ? extent->host + within : NULL;
        transfer->region = extent->region;
        transfer->local_address = extent->address + within;
    }
    transfer->size = (uint32_t)size;
    move->local_offset += size;
    move->remote_offset += size;
    move->left -= size;
}

static void transfer_count(struct rma_queue *queue, const struct transfer_route *route,
                           const struct net_transfer *transfer)
{
    bool reads = transfer->kind == TRANSFER_READ;
    queue->byte_budget -= MIN(queue->byte_budget, transfer->size);
    queue->inflight_bytes += transfer->size;
    queue->signals += transfer->signal_op != SIGNAL_NONE;
    if (link_is_local(queue->link)) {
        queue->local_bytes += transfer->size;
    } else if (transfer->size) {
        *(reads ? &queue->get_bytes : &queue->put_bytes) += transfer->size;
        struct rma_nic *nic = route->path->nic;
        struct nic_traffic *traffic = route->nic_ref->traffic;
        if (route->way == WAY_TCP)
            __atomic_fetch_add(reads ? &traffic->get_bytes : &traffic->put_bytes, transfer->size,
                               __ATOMIC_RELAXED);
        else
            *(reads ? &nic->get_bytes : &nic->put_bytes) += transfer->size;
    }
}

bool move_is_posted(const struct rma_move *move)
{
    return !move->left && !move->operands.signal;
}

/* Returns false if the move must wait. */
static bool route_choose(struct rma_queue *queue, struct transfer_route *route)
{
    const struct rma_operands *operands = &queue->move.operands;
    struct rma_import *target = queue->move.left ? operands->remote : operands->signal;
    const struct rma_endpoint *endpoint = queue->endpoint;
    struct rma_link *link = queue->link;
    *route = (struct transfer_route){
        .way = link->detour_count ? link_way(link, endpoint->nic->index, target->nic) : WAY_OWN,
        .nic_ref = endpoint->nic_ref,
        .local = operands->local,
        .remote = operands->remote,
        .signal = operands->signal};
    bool adds = (!queue->move.left || operands->signal) && wqe_signal_op(&queue->wqe) == SIGNAL_ADD &&
                link->transport->info->capabilities & TRANSPORT_CAP_NIC_ATOMICS;
    if (link->draining ||
        (adds && !adds_may_post(link, route->way == WAY_TCP || way_leaves_peers_nic(route->way))))
        return false;
    if (route->way != WAY_OWN)
        return detour_choose(queue, target, route);
    if (!target->path)
        target->path = path_get(endpoint->nic, link, target->nic);
    route->path = target->path;
    return route->path && (!endpoint->spare_count || stripe_choose(queue, route));
}

bool move_advance(struct rma_queue *queue)
{
    struct rma_move *move = &queue->move;
    const struct wqe *wqe = &queue->wqe;
    bool reads = move->left && wqe->op == WQE_GET;
    struct transfer_route route;
    struct inflight_op *op;
    if (!queue->byte_budget || queue->inflight_bytes >= MAX_INFLIGHT_BYTES || !route_choose(queue, &route) ||
        !(op = inflight_add(queue)))
        return false;
    bool is_stripe = move->striped && move->left;
    bool blocked = route.spare || stripes_block(queue, wqe->peer, reads);
    op->path = route.path;
    op->spare = (uint8_t)route.spare;
    op->operands = move->operands;
    op->droppable = wqe_is_droppable(wqe);
    operands_hold(&op->operands);

    struct net_transfer *transfer = &op->transfer;
    transfer->kind = reads                                    ? TRANSFER_READ
                     : move->left && wqe->op == WQE_PUT_VALUE ? TRANSFER_VALUE
                                                              : TRANSFER_WRITE;
    transfer->queue = queue->number;
    transfer->rank = wqe->peer;
    transfer->iface = route.nic_ref->iface;
    transfer->value = wqe->local_offset;
    transfer->flushes = route.spare;
    transfer->relaxed = queue->phase == QUEUE_MOVING && wqe->op == WQE_PUT && KEY_IS_RELAXED(wqe->remote_key);
    transfer->from_pool = queue->phase == QUEUE_MOVING && wqe->local_key == KEY_POOL;
    transfer->delays_ack = queue->phase == QUEUE_MOVING && wqe->flags & WQE_DELAY_ACK;
    if (move->left)
        transfer_cut(transfer, move, &route,
                     is_stripe                    ? STRIPE_BYTES
                     : link_is_local(queue->link) ? LOCAL_TRANSFER_BYTES
                                                  : TRANSFER_MAX_BYTES);
    if (!move->left && move->operands.signal && !(is_stripe && blocked)) {
        transfer->signal_op = wqe_signal_op(wqe);
        import_locate(route.signal, wqe->signal_offset, &transfer->signal);
        transfer->signal_value = wqe->signal_add;
        transfer->adds_by_cpu = queue->link->adds.mode == ADDS_BY_CPU;
        transfer->mark_value = wqe_mark(queue, route.signal, &transfer->mark);
        move->operands.signal = NULL;
    } else if (transfer->kind == TRANSFER_VALUE && queue->phase == QUEUE_MOVING) {
        transfer->mark_value = wqe_mark(queue, route.remote, &transfer->mark);
    }
    op->ends_ticket = move->ends_ticket && move_is_posted(move);
    transfer_count(queue, &route, transfer);
    if (blocked && !is_stripe)
        op->state = INFLIGHT_HELD;
    else
        inflight_post(queue, op);
    if (reads || queue_may_hold(queue))
        stripes_note(queue, op);
    return true;
}

void transfer_done(struct net_transfer *transfer)
{
    struct inflight_op *op = CONTAINER_OF(transfer, struct inflight_op, transfer);
    op->state = INFLIGHT_DONE;
    op->path->completions++;
    if (op->posted)
        traffic_note_done(op);
}

/* Returns whether the cause of a lost transfer is known. It overrides the failure of any later WQE. */
static bool loss_resolve(struct rma_queue *queue, struct inflight_op *op)
{
    if (queue->stopped)
        return true;
    const struct net_transfer *transfer = &op->transfer;
    enum peer_action action = peer_action_for(queue, op->path->link, transfer->rank,
                                              transfer->kind == TRANSFER_READ, op->droppable);
    for (uint32_t at = queue->first; action >= ACTION_FAIL && at != queue->end; at++) {
        queue->ops[at % QUEUE_MAX_INFLIGHT].ends_ticket = false;
        queue->ops[at % QUEUE_MAX_INFLIGHT].word = NULL;
    }
    return action != ACTION_WAIT;
}

bool inflight_retire(struct rma_queue *queue)
{
    uint32_t first = queue->first;
    for (; !queue_is_drained(queue); queue->first++) {
        struct inflight_op *op = &queue->ops[queue->first % QUEUE_MAX_INFLIGHT];
        if (op->state != INFLIGHT_DONE && (op->state != INFLIGHT_LOST || !loss_resolve(queue, op)))
            break;
        if (op->word && !queue->stopped)
            cpu_add(op->word, op->transfer.signal_value,
                    &(struct cpu_mark){&queue->page->flushed, mark_of(0, queue->completed)});
        queue->completed += op->ends_ticket;
        queue->inflight_bytes -= op->transfer.size;
        operands_drop(&op->operands);
    }
    if (first != queue->first && !queue->stopped)
        __atomic_store_n(&queue->page->completed, queue->completed, __ATOMIC_RELEASE);
    return first != queue->first;
}

void queues_note_break(const struct rma_path *path)
{
    struct rma_queue *queue;
    TAILQ_FOREACH (queue, &path->link->rma->queues, entry) {
        if (queue->endpoint->nic->net.worker != path->nic->net.worker)
            continue;
        for (uint32_t at = queue->first; at != queue->end; at++) {
            struct inflight_op *op = &queue->ops[at % QUEUE_MAX_INFLIGHT];
            if (op->path == path && op->state != INFLIGHT_DONE)
                op->state = INFLIGHT_LOST;
        }
    }
}

bool queues_have_unfinished(const struct rma_link *link, bool (*test)(const struct inflight_op *op))
{
    const struct rma_queue *queue;
    TAILQ_FOREACH (queue, &link->rma->queues, entry) {
        for (uint32_t at = queue->first; at != queue->end; at++) {
            const struct inflight_op *op = &queue->ops[at % QUEUE_MAX_INFLIGHT];
            if (op->state < INFLIGHT_DONE && op->path->link == link && test(op))
                return true;
        }
    }
    return false;
}

bool queues_expose(const struct rma_link *link, uint32_t rank)
{
    const struct rma_queue *queue;
    TAILQ_FOREACH (queue, &link->rma->queues, entry) {
        if (queue->endpoint->rank != rank)
            continue;
        for (uint32_t at = queue->first; at != queue->end; at++) {
            const struct inflight_op *op = &queue->ops[at % QUEUE_MAX_INFLIGHT];
            if (op->path && op->path->link == link && op->operands.local &&
                memory_is_exposed(op->operands.local))
                return true;
        }
        if (queue->operands.local && queue->link == link && memory_is_exposed(queue->operands.local))
            return true;
    }
    return false;
}
