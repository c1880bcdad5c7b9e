/*
 * Turns a connection's transfers into RMA operations and messages. A transfer passes four stages, each in the
 * order posted, and a stage may run ahead of the next:
 *   move     its data is written or read by RMA, once no earlier transfer that it must follow is unfinished
 *   flush    once that is complete, data that went to a GPU, or that a signal on another NIC may follow, is
 *            read back. A completion does not show that it has passed PCIe, but a read cannot overtake it.
 *   send     once that is complete too, and so all earlier data has landed, its record goes into a message
 *   retire   once that is acknowledged, it is reported done
 *
 * A value or small write between host memories skips RMA, and travels in the record with its signal.
 */
#include <rdma/fi_rma.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/base/daemon.h"
#include "daemon/net/libfabric/libfabric.h"

enum { INLINE_BYTES = 2048, MAX_IN_FLIGHT = 64 };

/* The words of a transfer's scratch. */
enum { OPS_IN_FLIGHT, ACKS_NEEDED };

static struct fabric_rkey rkey_unpack(const uint8_t *bytes)
{
    struct fabric_rkey rkey;
    memcpy(&rkey, bytes, sizeof rkey);
    return rkey;
}

static bool transfer_uses_rma(const struct net_transfer *transfer)
{
    if (!transfer->size)
        return false;
    if (transfer->kind == TRANSFER_READ || rkey_unpack(transfer->remote.packed_rkey).on_gpu)
        return true;
    return transfer->kind == TRANSFER_WRITE && (!transfer->local || transfer->size > INLINE_BYTES);
}

void requester_add(struct fabric_connection *connection, struct net_transfer *transfer)
{
    transfer->next = NULL;
    transfer->scratch[OPS_IN_FLIGHT] = transfer->scratch[ACKS_NEEDED] = 0;
    *(connection->first ? &connection->last->next : &connection->first) = transfer;
    connection->last = transfer;
    if (!connection->to_move)
        connection->to_move = transfer;
    if (!connection->to_flush)
        connection->to_flush = transfer;
    if (!connection->to_send)
        connection->to_send = transfer;
    fabric_activate(connection, true);
}

/* RMA. */

struct rma_operation {
    bool reads;
    struct iovec local; /* with a NULL base for the op's own buffer */
    fi_addr_t peer;
    uint64_t address;
    const uint8_t *packed_rkey;
};

static bool rma_post(struct fabric_connection *connection, struct net_transfer *transfer,
                     struct rma_operation operation)
{
    struct fabric_iface *iface = connection->iface;
    struct fabric_op *op = SLIST_FIRST(&iface->spare);
    if (!op || connection->in_flight == MAX_IN_FLIGHT)
        return false;
    struct fabric_region *region = iface->buffer_region;
    if (operation.local.iov_base)
        region = CONTAINER_OF(transfer->region, struct fabric_region, net);
    else
        operation.local.iov_base = memcpy(op->buffer, &transfer->value, sizeof transfer->value);
    struct fabric_rkey rkey = rkey_unpack(operation.packed_rkey);
    struct fi_msg_rma message = {
        .msg_iov = &operation.local,
        .desc = &region->descriptor,
        .iov_count = 1,
        .addr = operation.peer,
        .rma_iov = &(struct fi_rma_iov){operation.address + rkey.shift, operation.local.iov_len, rkey.key},
        .rma_iov_count = 1,
        .context = &op->context};
    ssize_t result = operation.reads
                         ? fi_readmsg(iface->endpoint, &message, FI_COMPLETION)
                         : fi_writemsg(iface->endpoint, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE);
    if (!fabric_op_posted(connection, transfer, result))
        return false;
    transfer->scratch[OPS_IN_FLIGHT]++;
    connection->in_flight++;
    return true;
}

void requester_complete(struct fabric_connection *connection, struct net_transfer *transfer)
{
    transfer->scratch[OPS_IN_FLIGHT]--;
    connection->in_flight--;
}

static bool ranges_overlap(uint64_t one, uint64_t one_size, uint64_t other, uint64_t other_size)
{
    return one_size && one < other + other_size && other < one + one_size;
}

/* A value may be a flag, so it follows everything. */
static bool transfer_follows(const struct net_transfer *transfer, const struct net_transfer *earlier)
{
    if (transfer->queue != earlier->queue)
        return false;
    if (transfer->kind == TRANSFER_VALUE ||
        (transfer->kind == TRANSFER_READ) != (earlier->kind == TRANSFER_READ))
        return true;
    if (transfer->kind == TRANSFER_READ)
        return ranges_overlap(earlier->local_address, earlier->size, transfer->local_address, transfer->size);
    if (rkey_unpack(transfer->remote.packed_rkey).relaxed)
        return false;
    return ranges_overlap(earlier->remote.address, earlier->size, transfer->remote.address, transfer->size) ||
           ranges_overlap(earlier->signal.address, earlier->signal_op ? 8 : 0, transfer->remote.address,
                          transfer->size);
}

/* A dma-buf is registered at the addresses of its region. */
static bool transfer_move(struct fabric_connection *connection, struct net_transfer *transfer)
{
    if (!transfer_uses_rma(transfer))
        return true;
    if (connection->in_flight == MAX_IN_FLIGHT)
        return false;
    for (const struct net_transfer *earlier = connection->first; earlier != transfer; earlier = earlier->next)
        if (transfer_follows(transfer, earlier))
            return false;
    char *local = transfer->local ? transfer->local : (char *)(uintptr_t)transfer->local_address;
    while (connection->moved < transfer->size) {
        uint32_t at = connection->moved;
        size_t size = MIN(transfer->size - at, connection->iface->info->ep_attr->max_msg_size);
        if (!rma_post(connection, transfer,
                      (struct rma_operation){transfer->kind == TRANSFER_READ,
                                             {transfer->kind == TRANSFER_VALUE ? NULL : local + at, size},
                                             connection->address,
                                             transfer->remote.address + at,
                                             transfer->remote.packed_rkey}))
            return false;
        connection->moved += (uint32_t)size;
    }
    connection->moved = 0;
    return true;
}

static bool transfer_flush(struct fabric_connection *connection, struct net_transfer *transfer)
{
    if (transfer->scratch[OPS_IN_FLIGHT])
        return false;
    bool reads = transfer->kind == TRANSFER_READ;
    const uint8_t *written = reads ? transfer->region->packed_rkey : transfer->remote.packed_rkey;
    if (!transfer_uses_rma(transfer) || !(rkey_unpack(written).needs_flush || (transfer->flushes && !reads)))
        return true;
    struct rma_operation flush = {.reads = true,
                                  .local.iov_len = 1,
                                  .peer = reads ? connection->iface->self : connection->address,
                                  .address = (reads ? transfer->local_address : transfer->remote.address) +
                                             transfer->size - 1,
                                  .packed_rkey = written};
    return rma_post(connection, transfer, flush);
}

/* Messages. */

/* Returns false if the record does not fit. A transfer that RMA has finished needs none. */
static bool record_append(char *message, size_t *size, const struct net_transfer *transfer)
{
    bool is_value = transfer->kind == TRANSFER_VALUE;
    struct fabric_record record = {.kind = is_value ? RECORD_VALUE : RECORD_WRITE,
                                   .signal_op = (uint8_t)transfer->signal_op,
                                   .size = transfer_uses_rma(transfer) ? 0 : transfer->size,
                                   .export_id = transfer->remote.export_id,
                                   .offset = transfer->remote.offset,
                                   .signal_export_id = transfer->signal.export_id,
                                   .signal_offset = transfer->signal.offset,
                                   .signal_value = transfer->signal_value,
                                   .mark_offset = transfer->mark.offset,
                                   .mark_value = transfer->mark_value};
    size_t padded = roundup(record.size, 8);
    if (transfer->size && !record.size && !record.signal_op)
        return true;
    if (*size + sizeof record + padded > FABRIC_MESSAGE_BYTES)
        return false;
    char *at = mempcpy(message + *size, &record, sizeof record);
    if (record.size)
        memset(mempcpy(at, is_value ? &transfer->value : transfer->local, record.size), 0,
               padded - record.size);
    *size += sizeof record + padded;
    return true;
}

/* Takes as many transfers as are ready and fit. If the provider is busy, the message is made again later. */
static bool message_send(struct fabric_connection *connection)
{
    struct fabric_op *op = SLIST_FIRST(&connection->iface->spare);
    if (!op || connection->sent - connection->acked == FABRIC_WINDOW)
        return false;
    size_t size = sizeof(struct fabric_header);
    struct net_transfer *transfer = connection->to_send;
    for (; transfer != connection->to_flush && !transfer->scratch[OPS_IN_FLIGHT] &&
           record_append(op->buffer, &size, transfer);
         transfer = transfer->next)
        transfer->scratch[ACKS_NEEDED] = connection->sent + (size > sizeof(struct fabric_header));
    bool has_records = size > sizeof(struct fabric_header);
    if (transfer == connection->to_send ||
        (has_records && !fabric_message_send(connection, connection->sent, size)))
        return false;
    connection->sent += has_records;
    connection->to_send = transfer;
    return true;
}

const char *requester_receive(struct fabric_connection *connection, uint64_t number, size_t size)
{
    if (size || number > connection->sent)
        return "a bad acknowledgement";
    connection->acked = MAX(connection->acked, number);
    return NULL;
}

bool requester_advance(struct fabric_connection *connection)
{
    const struct fabric_link *link = fabric_link_of(connection);
    bool worked = false;
    if (!connection->ready)
        return false;
    for (; !link->closing && connection->to_move && transfer_move(connection, connection->to_move);
         worked = true)
        connection->to_move = connection->to_move->next;
    for (; connection->to_flush != connection->to_move && transfer_flush(connection, connection->to_flush);
         worked = true)
        connection->to_flush = connection->to_flush->next;
    while (message_send(connection))
        worked = true;
    for (struct net_transfer *first; (first = connection->first) != connection->to_send &&
                                     first->scratch[ACKS_NEEDED] <= connection->acked;
         worked = true) {
        connection->first = first->next;
        connection->link->events->done(first);
    }
    fabric_activate(connection, connection->first);
    fabric_link_check_closing(connection->link);
    return worked;
}
