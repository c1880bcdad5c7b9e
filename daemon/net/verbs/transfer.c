/*
 * Turns a connection's transfers into work requests. The RMA layer has checked every key and range against
 * the peer's export, since one bad request would fail the QP for all who share it.
 *
 * A transfer passes three stages, each in the order posted:
 *   stripe   a large transfer, or a write that needs a flush, goes out on any QPs. This stage may run ahead
 *            of the next.
 *   send     once its stripes are complete, the rest goes on the first QP, whose ordering keeps a signal
 *            behind all earlier data
 *   retire   it is reported done
 *
 * Some GPUs may see a signal in host memory before a NIC's earlier writes to their own, but a read cannot
 * pass those. So a write to them is followed by a flush read of its last byte. Its signal waits for that
 * here, since a fence would also hold up all later data. A read into them is followed by a flush read on a
 * loopback QP of each port that it may have used.
 *
 * Two ports of a card need not keep their writes in order. So a stripe waits for a flush of the first QP if
 * that has written its bytes, and the other QPs flush their own writes.
 *
 * A set_signal is one packet, so no fault parts its value from its mark. The two writes of a ledger's mark
 * enclose their add in one chain, so that few moments leave it in doubt. A responder executes writes and
 * atomics in the order received, so the second needs no fence.
 *
 * For a NIC without atomics, an add is a flush read of its word, and then a message to the other daemon.
 */
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/base/daemon.h"
#include "daemon/net/cpu_rma.h"
#include "daemon/net/verbs/verbs.h"

enum {
    STRIPE_BYTES = 32 << 10, /* at least */
    STRIPE_ALIGNMENT = 4096,
    CHAIN_LENGTH = 5, /* data, flush, and an add between two marks */
};

static_assert(CHAIN_LENGTH < _Alignof(struct net_transfer), "a wr_id has room for a chain's length");
static_assert(2 * MAX_QPS <= SEND_DEPTH, "all stripes of a transfer fit, with their flushes");

/* The words of a transfer's scratch. */
enum { CHAINS_IN_FLIGHT, STAGE, CONNECTION };
enum { STAGE_NEW, STAGE_DATA_SENT, STAGE_FLUSH_DUE, STAGE_ADD_DUE, STAGE_ADD_SENT, STAGE_SENT };

/* Work requests for one QP. */
struct wr_chain {
    struct verbs_connection *connection;
    struct net_transfer *transfer;
    struct ibv_qp *qp;
    uint32_t port, remote_port;
    int length;
    struct ibv_send_wr requests[CHAIN_LENGTH];
    struct ibv_sge sges[CHAIN_LENGTH];
    uint64_t opening_mark;
    struct set_signal signal;
};

static void span_add(struct address_span *span, uint64_t start, uint64_t size)
{
    span->start = span->end ? MIN(span->start, start) : start;
    span->end = MAX(span->end, start + size);
}

static bool span_overlaps(struct address_span span, uint64_t start, uint64_t size)
{
    return span.start < start + size && start < span.end;
}

void transfers_add(struct verbs_connection *connection, struct net_transfer *transfer)
{
    if (!connection->first)
        connection->adds = (struct address_span){0};
    if (transfer->signal_op == SIGNAL_ADD)
        span_add(&connection->adds, transfer->signal.address, 8);
    transfer->next = NULL;
    transfer->scratch[CHAINS_IN_FLIGHT] = 0;
    transfer->scratch[STAGE] = STAGE_NEW;
    transfer->scratch[CONNECTION] = (uintptr_t)connection;
    *(connection->first ? &connection->last->next : &connection->first) = transfer;
    connection->last = transfer;
    if (!connection->to_stripe)
        connection->to_stripe = transfer;
    if (!connection->to_send)
        connection->to_send = transfer;
}

static bool has_room(const struct verbs_connection *connection, uint32_t requests)
{
    return connection->in_flight + requests <= SEND_DEPTH &&
           connection->comm->in_flight + requests <= CQ_DEPTH;
}

static bool needs_flush(const struct verbs_connection *connection, const uint8_t *packed_rkey)
{
    return rkey_unpack(packed_rkey).needs_flush || connection->iface->flushes_host;
}

static bool adds_by_message(const struct net_transfer *transfer)
{
    return transfer->signal_op == SIGNAL_ADD &&
           (transfer->adds_by_cpu || !rkey_unpack(transfer->signal.packed_rkey).takes_atomics);
}

/* Work requests. */

static void chain_begin(struct wr_chain *chain, struct verbs_connection *connection,
                        struct net_transfer *transfer, uint32_t qp)
{
    chain->connection = connection;
    chain->transfer = transfer;
    chain->qp = connection->qps.list[qp];
    chain->port = qp ? qp % connection->iface->domain->nic->port_count : 0;
    chain->remote_port = qp ? qp % (uint32_t)connection->qps.remote->offer->n_ports : 0;
    chain->length = 0;
}

static struct ibv_send_wr *chain_add(struct wr_chain *chain, enum ibv_wr_opcode opcode, struct ibv_sge sge)
{
    struct ibv_send_wr *request = &chain->requests[chain->length];
    chain->sges[chain->length] = sge;
    *request = (struct ibv_send_wr){.wr_id = (uintptr_t)chain->transfer,
                                    .opcode = opcode,
                                    .sg_list = &chain->sges[chain->length],
                                    .num_sge = 1};
    if (chain->length++)
        request[-1].next = request;
    return request;
}

static struct ibv_send_wr *chain_add_rdma(struct wr_chain *chain, enum ibv_wr_opcode opcode,
                                          struct ibv_sge sge, uint64_t address, const uint8_t *packed_rkey)
{
    struct ibv_send_wr *request = chain_add(chain, opcode, sge);
    request->wr.rdma.remote_addr = address;
    request->wr.rdma.rkey = rkey_unpack(packed_rkey).keys[chain->remote_port];
    return request;
}

static struct ibv_sge sink_sge(const struct wr_chain *chain, uint32_t size)
{
    const struct verbs_domain *domain = chain->connection->iface->domain;
    return (struct ibv_sge){(uintptr_t)domain->sink, size, domain->sink_mrs[chain->port]->lkey};
}

static void chain_add_range(struct wr_chain *chain, uint32_t offset, uint32_t size)
{
    const struct net_transfer *transfer = chain->transfer;
    const struct verbs_device *device = chain->connection->iface->domain->nic->ports[chain->port]->device;
    bool reads = transfer->kind == TRANSFER_READ;
    bool inlined = !reads && transfer->local && size <= device->provider->inline_bytes;
    struct ibv_sge sge = {(inlined ? (uintptr_t)transfer->local : transfer->local_address) + offset, size,
                          CONTAINER_OF(transfer->region, struct verbs_region, net)->mrs[chain->port]->lkey};
    chain_add_rdma(chain, reads ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, sge,
                   transfer->remote.address + offset, transfer->remote.packed_rkey)
        ->send_flags = inlined ? IBV_SEND_INLINE : 0;
}

static void chain_add_inline(struct wr_chain *chain, const struct remote_ref *word, const void *value,
                             uint32_t size, bool fenced)
{
    chain_add_rdma(chain, IBV_WR_RDMA_WRITE, (struct ibv_sge){(uintptr_t)value, size, 0}, word->address,
                   word->packed_rkey)
        ->send_flags = IBV_SEND_INLINE | (fenced ? IBV_SEND_FENCE : 0);
}

/* Takes the fence, if any, so that the signal follows at once. Returns whether the signal still needs it. */
static bool chain_open_mark(struct wr_chain *chain, bool fenced)
{
    const struct net_transfer *transfer = chain->transfer;
    chain->opening_mark = transfer->mark_value - 1;
    if (transfer->mark_value)
        chain_add_inline(chain, &transfer->mark, &chain->opening_mark, 8, fenced);
    return fenced && !transfer->mark_value;
}

static void chain_close_mark(struct wr_chain *chain)
{
    const struct net_transfer *transfer = chain->transfer;
    if (transfer->mark_value)
        chain_add_inline(chain, &transfer->mark, &transfer->mark_value, 8, false);
}

/* A value may be a flag, and only a fence keeps a write behind reads and atomics. */
static void chain_add_value(struct wr_chain *chain, const struct remote_ref *word, const void *value,
                            uint32_t size, bool marked)
{
    struct verbs_connection *connection = chain->connection;
    bool fenced = connection->flush_unfenced || connection->signal_unfenced;
    chain_add_inline(chain, word, value, size, marked ? chain_open_mark(chain, fenced) : fenced);
    if (marked)
        chain_close_mark(chain);
    connection->flush_unfenced = connection->signal_unfenced = false;
}

static void chain_add_flush(struct wr_chain *chain, uint64_t end, const uint8_t *packed_rkey)
{
    chain_add_rdma(chain, IBV_WR_RDMA_READ, sink_sge(chain, 1), end - 1, packed_rkey);
}

/* All adds go to a NIC's first port, since two ports' atomics need not exclude each other. */
static void chain_add_atomic(struct wr_chain *chain)
{
    struct verbs_connection *connection = chain->connection;
    const struct net_transfer *transfer = chain->transfer;
    if (!connection->iface->domain->atomics) {
        connection_fail(connection, "only the peer's NIC has atomics: set FERRY_IB_ATOMICS=0 for all ranks");
        return;
    }
    bool fenced = chain_open_mark(chain, connection->flush_unfenced);
    struct ibv_send_wr *request = chain_add(chain, IBV_WR_ATOMIC_FETCH_AND_ADD, sink_sge(chain, 8));
    request->send_flags = fenced ? IBV_SEND_FENCE : 0;
    request->wr.atomic.remote_addr = transfer->signal.address;
    request->wr.atomic.rkey = rkey_unpack(transfer->signal.packed_rkey).keys[0];
    request->wr.atomic.compare_add = transfer->signal_value;
    chain_close_mark(chain);
    connection->flush_unfenced = false;
    connection->signal_unfenced = true;
}

/* A wr_id is the transfer's address. Only the last of a chain is signaled, and adds the chain's length. */
static void chain_post(struct wr_chain *chain)
{
    struct verbs_connection *connection = chain->connection;
    if (!chain->length || connection->state != CONNECTION_READY)
        return;
    struct ibv_send_wr *last = &chain->requests[chain->length - 1], *refused;
    last->send_flags |= IBV_SEND_SIGNALED;
    last->wr_id += (uint64_t)chain->length;
    connection->in_flight += (uint32_t)chain->length;
    connection->comm->in_flight += (uint32_t)chain->length;
    chain->transfer->scratch[CHAINS_IN_FLIGHT]++;
    int error = ibv_post_send(chain->qp, chain->requests, &refused);
    if (error) {
        char cause[LIMIT_REASON_BYTES];
        snprintf(cause, sizeof cause, "a work request was refused: %s", strerror(error));
        connection_report_error(connection, cause);
    }
}

void transfer_on_completion(const struct ibv_wc *completion)
{
    uint32_t length = completion->wr_id % _Alignof(struct net_transfer);
    struct net_transfer *transfer = (struct net_transfer *)(uintptr_t)(completion->wr_id - length);
    struct verbs_connection *connection = (struct verbs_connection *)(uintptr_t)transfer->scratch[CONNECTION];
    if (connection->state != CONNECTION_READY)
        return;
    if (completion->status != IBV_WC_SUCCESS) {
        connection_report_error(connection, ibv.wc_status_str(completion->status));
        return;
    }
    transfer->scratch[CHAINS_IN_FLIGHT]--;
    connection->in_flight -= length;
    connection->comm->in_flight -= length;
}

/* Striping. */

static bool transfers_share_order(const struct net_transfer *one, const struct net_transfer *other)
{
    return one->iface == other->iface && one->queue == other->queue && one->rank == other->rank;
}

static bool covers_signal(const struct net_transfer *transfer, const struct net_transfer *earlier)
{
    struct address_span word = {earlier->signal.address,
                                earlier->signal.address + signal_bytes(earlier->signal_op)};
    return earlier->signal_op && span_overlaps(word, transfer->remote.address, transfer->size);
}

/* Whether the two transfers must take effect in order. */
static bool transfers_conflict(const struct net_transfer *earlier, const struct net_transfer *transfer)
{
    if (!transfers_share_order(earlier, transfer))
        return false;
    bool reads = earlier->kind == TRANSFER_READ;
    uint64_t start = reads ? earlier->local_address : earlier->remote.address;
    struct address_span data = {start, earlier->size ? start + earlier->size : 0};
    return covers_signal(transfer, earlier) ||
           (earlier->size && reads != (transfer->kind == TRANSFER_READ)) ||
           span_overlaps(data, reads ? transfer->local_address : transfer->remote.address, transfer->size);
}

static bool spans_ports(const struct verbs_connection *connection)
{
    return connection->qps.remote->offer->n_ports > 1 && connection->qps.count > 1;
}

/* Returns whether the transfer's bytes needed a flush, which it has posted on the first QP. */
static bool earlier_writes_flush(struct verbs_connection *connection, struct net_transfer *transfer)
{
    const struct remote_ref *remote = &transfer->remote;
    if ((transfer->kind == TRANSFER_WRITE && rkey_unpack(remote->packed_rkey).relaxed) ||
        (!span_overlaps(connection->unflushed_data, remote->address, transfer->size) &&
         !span_overlaps(connection->unflushed_signals, remote->address, transfer->size)))
        return false;
    struct wr_chain chain;
    chain_begin(&chain, connection, transfer, 0);
    chain_add_flush(&chain, remote->address + 1, remote->packed_rkey);
    chain_post(&chain);
    connection->unflushed_data = connection->unflushed_signals = (struct address_span){0};
    return true;
}

static uint32_t stripe_count(const struct verbs_connection *connection, const struct net_transfer *transfer)
{
    return MAX(MIN(connection->qps.count, transfer->size / STRIPE_BYTES), 1u);
}

static bool stripes_post(struct verbs_connection *connection, struct net_transfer *transfer)
{
    bool writes = transfer->kind == TRANSFER_WRITE && transfer->size;
    bool flushes = writes && (transfer->flushes || needs_flush(connection, transfer->remote.packed_rkey));
    uint32_t count = stripe_count(connection, transfer);
    if (count == 1 && !flushes)
        return true;
    if (!has_room(connection, 2 * count) || transfer->scratch[CHAINS_IN_FLIGHT])
        return false;
    for (const struct net_transfer *earlier = connection->first; earlier != transfer; earlier = earlier->next)
        if (transfers_conflict(earlier, transfer))
            return false;
    if (earlier_writes_flush(connection, transfer))
        return false;
    uint32_t share = roundup(howmany(transfer->size, count), STRIPE_ALIGNMENT);
    for (uint32_t offset = 0, size; offset < transfer->size; offset += size) {
        struct wr_chain chain;
        size = MIN(share, transfer->size - offset);
        uint32_t qp = connection->next_qp++ % connection->qps.count;
        chain_begin(&chain, connection, transfer, qp);
        chain_add_range(&chain, offset, size);
        if (flushes || (writes && qp && spans_ports(connection)))
            chain_add_flush(&chain, transfer->remote.address + offset + size, transfer->remote.packed_rkey);
        else if (writes && spans_ports(connection))
            span_add(&connection->unflushed_data, transfer->remote.address + offset, size);
        chain_post(&chain);
    }
    transfer->scratch[STAGE] = STAGE_DATA_SENT;
    return true;
}

/* Sending. */

static void chain_add_data(struct wr_chain *chain)
{
    const struct net_transfer *transfer = chain->transfer;
    if (transfer->kind != TRANSFER_VALUE) {
        chain_add_range(chain, 0, transfer->size);
        return;
    }
    chain_add_value(chain, &transfer->remote, &transfer->value, transfer->size, !transfer->signal_op);
    if (needs_flush(chain->connection, transfer->remote.packed_rkey)) {
        chain_add_flush(chain, transfer->remote.address + transfer->size, transfer->remote.packed_rkey);
        chain->connection->flush_unfenced = true;
    }
}

/* A QP keeps a read or a write behind earlier writes, but not behind an add. */
static bool awaits_add(const struct verbs_connection *connection, const struct net_transfer *transfer)
{
    if (!transfer->size || !span_overlaps(connection->adds, transfer->remote.address, transfer->size))
        return false;
    for (const struct net_transfer *earlier = connection->first; earlier != transfer; earlier = earlier->next)
        if (earlier->signal_op == SIGNAL_ADD && transfers_share_order(earlier, transfer) &&
            covers_signal(transfer, earlier))
            return true;
    return false;
}

/* Only plain writes may pass an add that goes as a message. */
static bool rest_post(struct verbs_connection *connection, struct net_transfer *transfer)
{
    bool by_message = adds_by_message(transfer);
    if (transfer->scratch[CHAINS_IN_FLIGHT] || !has_room(connection, CHAIN_LENGTH) ||
        (connection->adds_in_flight &&
         (transfer->kind != TRANSFER_WRITE || (transfer->signal_op && !by_message))) ||
        awaits_add(connection, transfer))
        return false;
    struct wr_chain chain;
    chain_begin(&chain, connection, transfer, 0);
    chain.signal = (struct set_signal){transfer->signal_value, transfer->mark_value};
    bool has_data = transfer->size && transfer->scratch[STAGE] == STAGE_NEW;
    if (has_data)
        chain_add_data(&chain);
    if (has_data && transfer->kind != TRANSFER_READ && spans_ports(connection))
        span_add(&connection->unflushed_data, transfer->remote.address, transfer->size);
    if (transfer->signal_op == SIGNAL_SET && spans_ports(connection))
        span_add(&connection->unflushed_signals, transfer->signal.address, sizeof chain.signal);
    if (transfer->signal_op == SIGNAL_SET)
        chain_add_value(&chain, &transfer->signal, &chain.signal, sizeof chain.signal, false);
    else if (by_message)
        chain_add_flush(&chain, transfer->signal.address + 8, transfer->signal.packed_rkey);
    else if (transfer->signal_op == SIGNAL_ADD)
        chain_add_atomic(&chain);
    else if (connection->link->is_probe)
        chain_add_rdma(&chain, IBV_WR_RDMA_WRITE, (struct ibv_sge){0}, transfer->signal.address,
                       transfer->signal.packed_rkey)
            ->num_sge = 0;
    chain_post(&chain);
    bool flushes = transfer->kind == TRANSFER_READ && needs_flush(connection, transfer->region->packed_rkey);
    transfer->scratch[STAGE] = by_message ? STAGE_ADD_DUE : flushes ? STAGE_FLUSH_DUE : STAGE_SENT;
    connection->adds_in_flight += by_message;
    return true;
}

/* Within the node the CPU does all but the NIC's atomics, once the earlier of those have completed. */
static bool local_post(struct verbs_connection *connection, struct net_transfer *transfer)
{
    bool by_nic = adds_by_loopback(connection->iface, transfer);
    if ((by_nic && (connection->state != CONNECTION_READY || !has_room(connection, CHAIN_LENGTH))) ||
        ((transfer->size || !by_nic) && connection->in_flight))
        return false;
    if ((transfer->size && !cpu_transfer(connection->link, transfer)) ||
        (transfer->signal_op && !by_nic && !cpu_signal(connection->link, transfer)))
        connection_fail(connection, "memory that was exported within the node is not there");
    if (by_nic) {
        struct wr_chain chain;
        chain_begin(&chain, connection, transfer, 0);
        chain_add_atomic(&chain);
        chain_post(&chain);
    }
    transfer->scratch[STAGE] = STAGE_SENT;
    return true;
}

/* Signals that are due take the connection's room before later data does. */
static bool stages_advance(struct verbs_connection *connection)
{
    bool loops = link_loops_back(connection->link), moved = false;
    for (; connection->state == CONNECTION_READY || (loops && connection->state != CONNECTION_FAILED);
         moved = true) {
        if (connection->to_send != connection->to_stripe &&
            (loops ? local_post : rest_post)(connection, connection->to_send))
            connection->to_send = connection->to_send->next;
        else if (connection->to_stripe && (loops || stripes_post(connection, connection->to_stripe)))
            connection->to_stripe = connection->to_stripe->next;
        else
            break;
    }
    return moved;
}

/* Retiring. */

static void read_flush(struct verbs_connection *connection, struct net_transfer *transfer)
{
    uint32_t ports = stripe_count(connection, transfer) > 1
                         ? MIN(connection->iface->domain->nic->port_count, connection->qps.count)
                         : 1;
    if (!has_room(connection, ports))
        return;
    for (uint32_t port = 0; port < ports; port++) {
        if (!connection_need_flush_qp(connection, port))
            return;
        struct wr_chain chain;
        chain_begin(&chain, connection, transfer, port);
        chain.qp = connection->qps.flush_qps[port];
        chain.remote_port = port;
        chain_add_flush(&chain, transfer->local_address + transfer->size, transfer->region->packed_rkey);
        chain_post(&chain);
    }
    transfer->scratch[STAGE] = STAGE_SENT;
}

static void transfers_retire(struct verbs_connection *connection)
{
    for (struct net_transfer *transfer = connection->first;
         transfer != connection->to_send && !transfer->scratch[CHAINS_IN_FLIGHT] &&
         connection->state != CONNECTION_FAILED;
         transfer = transfer->next) {
        if (transfer->scratch[STAGE] == STAGE_FLUSH_DUE) {
            read_flush(connection, transfer);
        } else if (transfer->scratch[STAGE] == STAGE_ADD_DUE) {
            connection_send_add(connection, transfer);
            transfer->scratch[STAGE] = STAGE_ADD_SENT;
        } else if (transfer->scratch[STAGE] == STAGE_SENT && transfer == connection->first) {
            connection->first = transfer->next;
            connection->link->events->done(transfer);
        }
    }
}

bool transfers_on_added(struct verbs_connection *connection)
{
    struct net_transfer *transfer = connection->first;
    while (transfer && transfer->scratch[STAGE] != STAGE_ADD_SENT)
        transfer = transfer->next;
    if (!transfer)
        return false;
    transfer->scratch[STAGE] = STAGE_SENT;
    connection->adds_in_flight--;
    return true;
}

/* Fails once a port has been down for longer than its QPs would retry. A timeout of 0 is infinite. */
static void hca_ports_check(struct verbs_connection *connection)
{
    const struct verbs_iface *iface = connection->iface;
    const struct verbs_nic *nic = iface->domain->nic;
    int64_t limit_ns = (INT64_C(4096) << iface->timeout) * (iface->retries + 1);
    for (uint32_t i = 0;
         i < MIN(nic->port_count, connection->qps.count) && connection->state == CONNECTION_READY; i++) {
        int64_t down_since = __atomic_load_n(&nic->ports[i]->down_since, __ATOMIC_RELAXED);
        if (__atomic_load_n(&nic->ports[i]->device->dead, __ATOMIC_RELAXED))
            connection_report_error(connection, "the device has failed or was removed");
        else if (down_since && iface->timeout &&
                 worker_now(connection->link->comm->worker) - down_since > limit_ns)
            connection_report_error(connection, "NCCL_IB_TIMEOUT and NCCL_IB_RETRY_CNT have run out");
    }
}

bool transfers_advance(struct verbs_connection *connection)
{
    const struct net_transfer *first = connection->first;
    uint32_t in_flight = connection->in_flight;
    bool moved = stages_advance(connection);
    transfers_retire(connection);
    moved |= first != connection->first || in_flight != connection->in_flight;
    if (!moved && in_flight)
        hca_ports_check(connection);
    return moved;
}
