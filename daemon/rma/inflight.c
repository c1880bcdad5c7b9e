/* Cuts WQEs into transfers, posts them, and completes a queue's tickets in order. */
#include <sys/param.h>

#include "daemon/net/cpu_rma.h"
#include "daemon/rma/queue.h"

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

/* Copying zeros compiles to a few vector stores, and setting them to a slow string instruction. */
static struct inflight_op *inflight_add(struct rma_queue *queue)
{
    static struct inflight_op zeros;
    if (queue->end - queue->first == QUEUE_MAX_INFLIGHT)
        return NULL;
    struct inflight_op *op = &queue->ops[queue->end++ % QUEUE_MAX_INFLIGHT];
    *op = zeros;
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
static void transfer_cut(struct net_transfer *transfer, struct rma_move *move, uint64_t max)
{
    uint64_t size = import_locate(move->operands.remote, move->remote_offset, &transfer->remote);
    size = MIN(MIN(size, max), move->left);
    if (transfer->kind == TRANSFER_VALUE) {
        size = move->left;
    } else {
        const struct memory_extent *extent = memory_extent(move->operands.local, move->local_offset);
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

static void transfer_count(struct rma_queue *queue, struct rma_nic *nic, const struct net_transfer *transfer)
{
    bool reads = transfer->kind == TRANSFER_READ;
    queue->byte_budget -= MIN(queue->byte_budget, transfer->size);
    queue->inflight_bytes += transfer->size;
    queue->inflight_reads += reads;
    queue->signals += transfer->signal_op != SIGNAL_NONE;
    if (link_is_local(queue->link)) {
        queue->local_bytes += transfer->size;
    } else if (transfer->size) {
        *(reads ? &queue->get_bytes : &queue->put_bytes) += transfer->size;
        *(reads ? &nic->get_bytes : &nic->put_bytes) += transfer->size;
    }
}

bool move_is_posted(const struct rma_move *move)
{
    return !move->left && !move->operands.signal;
}

bool move_advance(struct rma_queue *queue)
{
    struct rma_move *move = &queue->move;
    const struct wqe *wqe = &queue->wqe;
    bool reads = move->left && wqe->op == WQE_GET;
    struct rma_import *target = move->left ? move->operands.remote : move->operands.signal;
    if (!target->path)
        target->path = path_get(queue->endpoint->nic, queue->link, target->nic);
    struct rma_path *path = target->path;
    struct inflight_op *op;
    if (!path || !queue->byte_budget || queue->inflight_bytes >= MAX_INFLIGHT_BYTES ||
        (queue->inflight_reads && !reads) || !(op = inflight_add(queue)))
        return false;
    op->path = path;
    op->operands = move->operands;
    op->droppable = wqe_is_droppable(wqe);
    op->transfer.kind = reads ? TRANSFER_READ : TRANSFER_WRITE;
    op->transfer.queue = queue->number;
    op->transfer.rank = wqe->peer;
    op->transfer.iface = queue->endpoint->nic_ref->iface;
    op->transfer.value = wqe->local_offset;
    operands_hold(&op->operands);
    struct net_transfer *transfer = &op->transfer;
    if (move->left && wqe->op == WQE_PUT_VALUE)
        transfer->kind = TRANSFER_VALUE;
    if (move->left)
        transfer_cut(transfer, move, link_is_local(queue->link) ? LOCAL_TRANSFER_BYTES : TRANSFER_MAX_BYTES);
    if (!move->left && move->operands.signal) {
        transfer->signal_op = wqe_signal_op(wqe);
        import_locate(move->operands.signal, wqe->signal_offset, &transfer->signal);
        transfer->signal_value = wqe->signal_add;
        move->operands.signal = NULL;
    }
    op->ends_ticket = move->ends_ticket && !move->left;
    transfer_count(queue, path->nic, transfer);
    queue->link->transport->post(&path->net, transfer);
    return true;
}

void transfer_done(struct net_transfer *transfer)
{
    CONTAINER_OF(transfer, struct inflight_op, transfer)->state = INFLIGHT_DONE;
}

/* Returns whether the cause of a lost transfer is known. It overrides the failure of any later WQE. */
static bool loss_resolve(struct rma_queue *queue, struct inflight_op *op)
{
    if (queue->stopped)
        return true;
    const struct net_transfer *transfer = &op->transfer;
    enum peer_action action = peer_action_for(queue, op->path->link, transfer->rank,
                                              transfer->kind == TRANSFER_READ, op->droppable);
    for (uint32_t at = queue->first; action == ACTION_FAIL && at != queue->end; at++) {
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
        if (op->state == INFLIGHT_PENDING || (op->state == INFLIGHT_LOST && !loss_resolve(queue, op)))
            break;
        if (op->word && !queue->stopped)
            cpu_change_word(op->word, op->transfer.signal_op, op->transfer.signal_value);
        queue->completed += op->ends_ticket;
        queue->inflight_bytes -= op->transfer.size;
        queue->inflight_reads -= op->transfer.kind == TRANSFER_READ;
        operands_drop(&op->operands);
    }
    if (first != queue->first && !queue->stopped)
        __atomic_store_n(&queue->page->completed, queue->completed, __ATOMIC_RELEASE);
    return first != queue->first;
}

void queues_note_break(const struct rma_path *path)
{
    struct rma_queue *queue;
    TAILQ_FOREACH (queue, &path->nic->queues, of_nic) {
        for (uint32_t at = queue->first; at != queue->end; at++) {
            struct inflight_op *op = &queue->ops[at % QUEUE_MAX_INFLIGHT];
            if (op->path == path && op->state == INFLIGHT_PENDING)
                op->state = INFLIGHT_LOST;
        }
    }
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
        if (queue->link == link && queue->operands.local && memory_is_exposed(queue->operands.local))
            return true;
    }
    return false;
}
