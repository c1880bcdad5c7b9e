/*
 * Turns a connection's transfers into work requests. The RMA layer has checked every key and range against
 * the peer's export, since one bad request would fail the QP for all who share it.
 *
 * A transfer passes three stages, each in the order posted:
 *   stripe   a large transfer is spread over the QPs. This stage may run ahead of the next.
 *   send     once its stripes are complete, the rest goes on the first QP, whose ordering keeps a signal
 *            behind all earlier data
 *   retire   it is reported done
 *
 * PCIe does not order a NIC's writes to a GPU with its writes to host memory, but a read cannot pass earlier
 * writes. So a write to a GPU is followed by a flush read of its last byte, which the next signal waits for.
 * A read into a GPU is followed by a flush read on a loopback QP.
 */
#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/base/daemon.h"
#include "daemon/net/cpu_rma.h"
#include "daemon/net/verbs/verbs.h"

enum {
    STRIPE_BYTES = 32 << 10, /* at least */
    STRIPE_ALIGNMENT = 4096,
    CHAIN_LENGTH = 3, /* data, flush, signal. A wr_id is the transfer's address plus the chain's length. */
    COMPLETIONS_PER_POLL = 32,
};

/* The words of a transfer's scratch. */
enum { CHAINS_IN_FLIGHT, STAGE };
enum { STAGE_NEW, STAGE_STRIPED, STAGE_FLUSH_DUE, STAGE_SENT };

struct wr_chain {
    int length;
    struct ibv_send_wr requests[CHAIN_LENGTH];
    struct ibv_sge sges[CHAIN_LENGTH];
};

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a value of 4 bytes is the start of its word");

struct verbs_rkey rkey_unpack(const uint8_t *bytes)
{
    struct verbs_rkey rkey;
    memcpy(&rkey, bytes, sizeof rkey);
    return (struct verbs_rkey){le32toh(rkey.key), le32toh(rkey.hca_port_id), le32toh(rkey.on_gpu)};
}

void transfers_add(struct verbs_connection *connection, struct net_transfer *transfer)
{
    transfer->next = NULL;
    transfer->scratch[CHAINS_IN_FLIGHT] = 0;
    transfer->scratch[STAGE] = STAGE_NEW;
    *(connection->first ? &connection->last->next : &connection->first) = transfer;
    connection->last = transfer;
    if (!connection->to_stripe)
        connection->to_stripe = transfer;
    if (!connection->to_send)
        connection->to_send = transfer;
}

/* Work requests. */

static const struct ibv_mr *local_region(const struct net_transfer *transfer)
{
    return CONTAINER_OF(transfer->region, struct verbs_region, net)->mr;
}

static struct ibv_send_wr *chain_add(struct wr_chain *chain, enum ibv_wr_opcode opcode, struct ibv_sge sge)
{
    struct ibv_send_wr *request = &chain->requests[chain->length];
    chain->sges[chain->length] = sge;
    *request = (struct ibv_send_wr){.opcode = opcode, .sg_list = &chain->sges[chain->length], .num_sge = 1};
    if (chain->length++)
        request[-1].next = request;
    return request;
}

static struct ibv_sge sink_sge(const struct verbs_connection *connection, uint32_t size)
{
    const struct verbs_domain *domain = connection->iface->domain;
    return (struct ibv_sge){(uintptr_t)domain->sink, size, domain->sink_mr->lkey};
}

static void chain_add_range(struct wr_chain *chain, const struct verbs_connection *connection,
                            const struct net_transfer *transfer, uint32_t offset, uint32_t size)
{
    bool reads = transfer->kind == TRANSFER_READ;
    bool inlined =
        !reads && transfer->local && size <= connection->iface->domain->port->device->provider->inline_bytes;
    uint64_t address = inlined ? (uintptr_t)transfer->local : transfer->local_address;
    struct ibv_send_wr *request =
        chain_add(chain, reads ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
                  (struct ibv_sge){address + offset, size, local_region(transfer)->lkey});
    request->send_flags = inlined ? IBV_SEND_INLINE : 0;
    request->wr.rdma.remote_addr = transfer->remote.address + offset;
    request->wr.rdma.rkey = rkey_unpack(transfer->remote.packed_rkey).key;
}

/* A value may be a flag, and only a fence keeps a write behind reads and atomics. */
static void chain_add_value(struct wr_chain *chain, struct verbs_connection *connection,
                            const struct remote_ref *word, const uint64_t *value, uint32_t size)
{
    struct ibv_send_wr *request =
        chain_add(chain, IBV_WR_RDMA_WRITE, (struct ibv_sge){(uintptr_t)value, size, 0});
    request->send_flags =
        IBV_SEND_INLINE | (connection->flush_unfenced || connection->signal_unfenced ? IBV_SEND_FENCE : 0);
    request->wr.rdma.remote_addr = word->address;
    request->wr.rdma.rkey = rkey_unpack(word->packed_rkey).key;
    connection->flush_unfenced = connection->signal_unfenced = false;
}

static void chain_add_flush(struct wr_chain *chain, const struct verbs_connection *connection, uint64_t end,
                            uint32_t key)
{
    struct ibv_send_wr *request = chain_add(chain, IBV_WR_RDMA_READ, sink_sge(connection, 1));
    request->wr.rdma.remote_addr = end - 1;
    request->wr.rdma.rkey = key;
}

static void chain_add_atomic(struct wr_chain *chain, struct verbs_connection *connection,
                             const struct net_transfer *transfer)
{
    struct ibv_send_wr *request = chain_add(chain, IBV_WR_ATOMIC_FETCH_AND_ADD, sink_sge(connection, 8));
    request->send_flags = connection->flush_unfenced ? IBV_SEND_FENCE : 0;
    request->wr.atomic.remote_addr = transfer->signal.address;
    request->wr.atomic.rkey = rkey_unpack(transfer->signal.packed_rkey).key;
    request->wr.atomic.compare_add = transfer->signal_value;
    connection->flush_unfenced = false;
    connection->signal_unfenced = true;
}

/* Only the last work request of a chain is signaled. */
static void chain_post(struct wr_chain *chain, struct verbs_connection *connection, struct ibv_qp *qp,
                       struct net_transfer *transfer)
{
    if (!chain->length || connection->state != CONNECTION_READY)
        return;
    struct ibv_send_wr *last = &chain->requests[chain->length - 1], *refused;
    last->send_flags |= IBV_SEND_SIGNALED;
    last->wr_id = (uintptr_t)transfer + (uint64_t)chain->length;
    connection->in_flight += (uint32_t)chain->length;
    transfer->scratch[CHAINS_IN_FLIGHT]++;
    int error = ibv_post_send(qp, chain->requests, &refused);
    if (error) {
        char reason[LIMIT_REASON_BYTES];
        snprintf(reason, sizeof reason, "%s refused a work request: %s", connection->iface->net.nic.name,
                 strerror(error));
        connection_fail(connection, reason);
    }
}

/* Striping. */

/* Whether the two transfers must take effect in order. */
static bool transfers_conflict(const struct net_transfer *one, const struct net_transfer *other)
{
    if (one->iface != other->iface || one->queue != other->queue || one->rank != other->rank || !one->size)
        return false;
    bool reads = one->kind == TRANSFER_READ;
    uint64_t start = reads ? one->local_address : one->remote.address;
    uint64_t other_start = reads ? other->local_address : other->remote.address;
    return reads != (other->kind == TRANSFER_READ) ||
           (start < other_start + other->size && other_start < start + one->size);
}

static bool stripes_post(struct verbs_connection *connection, struct net_transfer *transfer)
{
    uint32_t count = MIN(connection->qps.count, transfer->size / STRIPE_BYTES);
    if (count < 2)
        return true;
    if (connection->in_flight + count > SEND_DEPTH)
        return false;
    for (const struct net_transfer *earlier = connection->first; earlier != transfer; earlier = earlier->next)
        if (transfers_conflict(earlier, transfer))
            return false;
    uint32_t share = roundup(howmany(transfer->size, count), STRIPE_ALIGNMENT);
    for (uint32_t offset = 0; offset < transfer->size; offset += share) {
        struct wr_chain chain;
        chain.length = 0;
        chain_add_range(&chain, connection, transfer, offset, MIN(share, transfer->size - offset));
        chain_post(&chain, connection, connection->qps.list[connection->next_qp++ % connection->qps.count],
                   transfer);
    }
    transfer->scratch[STAGE] = STAGE_STRIPED;
    return true;
}

/* Sending. */

static void data_chain(struct wr_chain *chain, struct verbs_connection *connection,
                       struct net_transfer *transfer)
{
    if (transfer->kind == TRANSFER_VALUE)
        chain_add_value(chain, connection, &transfer->remote, &transfer->value, transfer->size);
    else if (transfer->scratch[STAGE] == STAGE_NEW)
        chain_add_range(chain, connection, transfer, 0, transfer->size);
    struct verbs_rkey remote = rkey_unpack(transfer->remote.packed_rkey);
    if (transfer->kind != TRANSFER_READ && (remote.on_gpu || connection->iface->flushes_host)) {
        chain_add_flush(chain, connection, transfer->remote.address + transfer->size, remote.key);
        connection->flush_unfenced = true;
    }
}

/* Within the node the CPU copies and sets, once all earlier adds have completed. */
static bool rest_post(struct verbs_connection *connection, struct net_transfer *transfer)
{
    bool loops = link_loops_back(connection->link), sets = transfer->signal_op == SIGNAL_SET;
    if (transfer->scratch[CHAINS_IN_FLIGHT] || connection->in_flight + CHAIN_LENGTH > SEND_DEPTH ||
        (connection->state != CONNECTION_READY && (!loops || transfer->signal_op == SIGNAL_ADD)) ||
        (loops && (transfer->size || sets) && connection->in_flight))
        return false;
    struct wr_chain chain;
    chain.length = 0;
    if (transfer->size && !loops)
        data_chain(&chain, connection, transfer);
    else if (loops && ((transfer->size && !cpu_transfer(connection->link, transfer)) ||
                       (sets && !cpu_signal(connection->link, transfer))))
        connection_fail(connection, "memory that was exported within the node is not there");
    if (sets && !loops)
        chain_add_value(&chain, connection, &transfer->signal, &transfer->signal_value, 8);
    else if (transfer->signal_op == SIGNAL_ADD)
        chain_add_atomic(&chain, connection, transfer);
    bool flushes = !loops && transfer->kind == TRANSFER_READ && connection->qps.flush_qp &&
                   (!transfer->local || connection->iface->flushes_host);
    transfer->scratch[STAGE] = flushes ? STAGE_FLUSH_DUE : STAGE_SENT;
    if (chain.length)
        chain_post(&chain, connection, connection->qps.list[0], transfer);
    return true;
}

static bool stages_advance(struct verbs_connection *connection)
{
    const struct net_transfer *to_stripe = connection->to_stripe, *to_send = connection->to_send;
    bool may_stripe = connection->state == CONNECTION_READY || link_loops_back(connection->link);
    while (may_stripe && connection->to_stripe && stripes_post(connection, connection->to_stripe))
        connection->to_stripe = connection->to_stripe->next;
    while (connection->to_send != connection->to_stripe && rest_post(connection, connection->to_send))
        connection->to_send = connection->to_send->next;
    return to_stripe != connection->to_stripe || to_send != connection->to_send;
}

/* Retiring. */

static bool transfers_retire(struct verbs_connection *connection)
{
    const struct net_transfer *first = connection->first;
    for (struct net_transfer *transfer = connection->first;
         transfer != connection->to_send && !transfer->scratch[CHAINS_IN_FLIGHT] &&
         connection->state != CONNECTION_FAILED;
         transfer = transfer->next) {
        if (transfer->scratch[STAGE] == STAGE_FLUSH_DUE && connection->in_flight < SEND_DEPTH) {
            struct wr_chain chain;
            chain.length = 0;
            chain_add_flush(&chain, connection, transfer->local_address + transfer->size,
                            local_region(transfer)->rkey);
            chain_post(&chain, connection, connection->qps.flush_qp, transfer);
            transfer->scratch[STAGE] = STAGE_SENT;
        } else if (transfer->scratch[STAGE] == STAGE_SENT && transfer == connection->first) {
            connection->first = transfer->next;
            connection->link->events->done(transfer);
        }
    }
    return first != connection->first;
}

static void connection_report_error(struct verbs_connection *connection, const char *cause)
{
    const struct hca_port *port = connection->iface->domain->port;
    char reason[LIMIT_REASON_BYTES];
    snprintf(reason, sizeof reason, "RDMA from %.48s to its peer %.48s failed: %s%s", port->name,
             connection->qps.remote->end->nic, cause,
             __atomic_load_n(&port->down_since, __ATOMIC_RELAXED) ? "; this node's port is down" : "");
    connection_fail(connection, reason);
}

/* Fails once the port has been down for longer than the QP would retry. A timeout of 0 is infinite. */
static void hca_port_check(struct verbs_connection *connection)
{
    const struct verbs_iface *iface = connection->iface;
    const struct hca_port *port = iface->domain->port;
    int64_t down_since = __atomic_load_n(&port->down_since, __ATOMIC_RELAXED);
    int64_t limit_ns = (INT64_C(4096) << iface->timeout) * (iface->retries + 1);
    if (__atomic_load_n(&port->device->dead, __ATOMIC_RELAXED))
        connection_report_error(connection, "the device has failed or was removed");
    else if (down_since && iface->timeout &&
             worker_now(connection->link->comm->worker) - down_since > limit_ns)
        connection_report_error(connection, "NCCL_IB_TIMEOUT and NCCL_IB_RETRY_CNT have run out");
}

static bool completions_take(struct verbs_connection *connection)
{
    struct ibv_wc completions[COMPLETIONS_PER_POLL];
    int count = ibv_poll_cq(connection->cq, COMPLETIONS_PER_POLL, completions);
    if (count < 0)
        connection_report_error(connection, "its completion queue cannot be read");
    else if (count == 0)
        hca_port_check(connection);
    for (int i = 0; i < count && connection->state == CONNECTION_READY; i++) {
        if (completions[i].status != IBV_WC_SUCCESS) {
            connection_report_error(connection, ibv_wc_status_str(completions[i].status));
            break;
        }
        uint64_t length = completions[i].wr_id % _Alignof(struct net_transfer);
        ((struct net_transfer *)(uintptr_t)(completions[i].wr_id - length))->scratch[CHAINS_IN_FLIGHT]--;
        connection->in_flight -= (uint32_t)length;
    }
    return count || connection->state == CONNECTION_FAILED;
}

bool transfers_advance(struct verbs_connection *connection)
{
    bool worked = connection->in_flight && completions_take(connection);
    worked |= connection->state != CONNECTION_FAILED && stages_advance(connection);
    return transfers_retire(connection) || worked;
}
