/* Cuts moves into transfers, and completes a queue's tickets in order as those end. */
#include <sys/param.h>

#include "daemon/gin/queue.h"

enum {
    FLYING_BYTES = 32 << 20,
    LOCAL_TRANSFER_BYTES = 1 << 20, /* which the worker copies before it does anything else */
};

void operands_hold(const struct operands *operands)
{
    if (operands->near)
        operands->near->references++;
    if (operands->far)
        operands->far->references++;
    if (operands->signal)
        operands->signal->references++;
}

void operands_drop(struct operands *operands)
{
    memory_put(operands->near);
    remote_put(operands->far);
    remote_put(operands->signal);
    *operands = (struct operands){0};
}

static struct flight *flight_add(struct queue *queue)
{
    return queue->end - queue->first < QUEUE_FLIGHTS ? &queue->flights[queue->end++ % QUEUE_FLIGHTS] : NULL;
}

struct flight *flight_mark(struct queue *queue)
{
    struct flight *flight = flight_add(queue);
    if (flight)
        *flight = (struct flight){.state = FLIGHT_DONE, .ends_ticket = true};
    return flight;
}

/* Takes as much of the move as is contiguous on both sides. */
static void transfer_cut(struct transfer *transfer, struct move *move, uint64_t most)
{
    uint64_t size;
    transfer->far = remote_locate(move->named.far, move->far_offset, &size);
    size = MIN(MIN(size, most), move->left);
    if (transfer->kind == TRANSFER_VALUE) {
        size = move->left;
    } else {
        const struct piece *piece = memory_piece(move->named.near, move->near_offset);
        uint64_t within = move->near_offset - piece->start;
        size = MIN(size, piece->size - within);
        transfer->near = piece->host ? piece->host + within : NULL;
        transfer->region = piece->region;
        transfer->near_address = piece->address + within;
    }
    transfer->size = (uint32_t)size;
    move->near_offset += size;
    move->far_offset += size;
    move->left -= size;
}

static void transfer_count(struct queue *queue, const struct transfer *transfer)
{
    struct traffic *traffic = queue->endpoint->berth->traffic;
    bool reads = transfer->kind == TRANSFER_READ;
    queue->allowance -= MIN(queue->allowance, transfer->size);
    queue->flying_bytes += transfer->size;
    queue->flying_reads += reads;
    queue->signals += transfer->signals;
    if (link_is_local(queue->link)) {
        queue->local_bytes += transfer->size;
    } else if (transfer->size) {
        *(reads ? &queue->get_bytes : &queue->put_bytes) += transfer->size;
        __atomic_fetch_add(reads ? &traffic->get_bytes : &traffic->put_bytes, transfer->size,
                           __ATOMIC_RELAXED);
    }
}

bool move_is_posted(const struct move *move)
{
    return !move->left && !move->named.signal;
}

bool move_advance(struct queue *queue)
{
    struct move *move = &queue->move;
    const struct descriptor *descriptor = &queue->descriptor;
    bool reads = move->left && descriptor->op == DESCRIPTOR_GET;
    struct flight *flight;
    if (!queue->allowance || queue->flying_bytes >= FLYING_BYTES || (queue->flying_reads && !reads) ||
        !(flight = flight_add(queue)))
        return false;
    *flight = (struct flight){
        .transfer = {.kind = reads ? TRANSFER_READ : TRANSFER_WRITE,
                     .lane = queue->number,
                     .rank = descriptor->peer,
                     .port = queue->endpoint->berth->port,
                     .value = descriptor->local_offset},
        .link = queue->link,
        .named = move->named,
        .expendable = descriptor_is_expendable(descriptor),
    };
    operands_hold(&flight->named);
    struct transfer *transfer = &flight->transfer;
    if (move->left && descriptor->op == DESCRIPTOR_PUT_VALUE)
        transfer->kind = TRANSFER_VALUE;
    if (move->left)
        transfer_cut(transfer, move, link_is_local(queue->link) ? LOCAL_TRANSFER_BYTES : TRANSFER_MOST_BYTES);
    if (!move->left && move->named.signal) {
        transfer->signals = true;
        transfer->signal = remote_locate(move->named.signal, descriptor->signal_offset, &(uint64_t){0});
        transfer->signal_add = descriptor->signal_add;
        move->named.signal = NULL;
    }
    flight->ends_ticket = move->ends_ticket && !move->left;
    transfer_count(queue, transfer);
    queue->link->transport->post(&queue->link->net, transfer);
    return true;
}

void transfer_done(struct transfer *transfer)
{
    CONTAINER_OF(transfer, struct flight, transfer)->state = FLIGHT_DONE;
}

/* Returns whether the loss has been explained. It precedes any failure of a later descriptor. */
static bool loss_settle(struct queue *queue, struct flight *flight)
{
    if (queue->stopped)
        return true;
    const struct transfer *transfer = &flight->transfer;
    enum fate fate =
        peer_fate(queue, flight->link, transfer->rank, transfer->kind == TRANSFER_READ, flight->expendable);
    for (uint32_t at = queue->first; fate == FATE_FAIL && at != queue->end; at++) {
        queue->flights[at % QUEUE_FLIGHTS].ends_ticket = false;
        queue->flights[at % QUEUE_FLIGHTS].word = NULL;
    }
    return fate != FATE_WAIT;
}

bool flights_retire(struct queue *queue)
{
    uint32_t first = queue->first;
    for (; !queue_is_grounded(queue); queue->first++) {
        struct flight *flight = &queue->flights[queue->first % QUEUE_FLIGHTS];
        if (flight->state == FLIGHT_FLYING || (flight->state == FLIGHT_LOST && !loss_settle(queue, flight)))
            break;
        if (flight->word && !queue->stopped)
            __atomic_fetch_add(flight->word, flight->transfer.signal_add, __ATOMIC_RELEASE);
        queue->completed += flight->ends_ticket;
        queue->flying_bytes -= flight->transfer.size;
        queue->flying_reads -= flight->transfer.kind == TRANSFER_READ;
        operands_drop(&flight->named);
    }
    if (first != queue->first && !queue->stopped)
        __atomic_store_n(&queue->page->completed, queue->completed, __ATOMIC_RELEASE);
    return first != queue->first;
}

void queues_note_break(struct link *link)
{
    struct queue *queue;
    TAILQ_FOREACH (queue, &link->mesh->queues, entry) {
        for (uint32_t at = queue->first; at != queue->end; at++) {
            struct flight *flight = &queue->flights[at % QUEUE_FLIGHTS];
            if (flight->link == link && flight->state == FLIGHT_FLYING)
                flight->state = FLIGHT_LOST;
        }
    }
}

static bool queue_exposes(const struct queue *queue, const struct link *link)
{
    for (uint32_t at = queue->first; at != queue->end; at++) {
        const struct flight *flight = &queue->flights[at % QUEUE_FLIGHTS];
        if (flight->link == link && flight->named.near && memory_is_exposed(flight->named.near))
            return true;
    }
    return queue->link == link && queue->named.near && memory_is_exposed(queue->named.near);
}

bool queues_expose(const struct link *link, uint32_t rank)
{
    const struct queue *queue;
    TAILQ_FOREACH (queue, &link->mesh->queues, entry)
        if (queue->endpoint->rank == rank && queue_exposes(queue, link))
            return true;
    return false;
}
