/*
 * Turns a connection's transfers into work requests. The engine has checked every key and range against what
 * the peer lent, as one bad request would fail the queue pair for all who share it.
 *
 * A transfer passes three stages, each in the order posted:
 *   stripe   a large one is spread over the queue pairs. This stage may run ahead of the next.
 *   send     once its stripes are complete, the rest of it goes on the first pair, whose order keeps a signal
 *            behind all earlier data
 *   retire   it is reported done
 *
 * PCIe does not order a NIC's writes to a GPU with its writes to host memory, but a read cannot pass the
 * writes before it. So a write to a GPU is followed by a read of its last byte, for which the next signal
 * waits, and a read into a GPU by such a read on a pair that is connected to itself.
 */
#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/daemon.h"
#include "daemon/net/landing.h"
#include "daemon/net/verbs.h"

enum {
    STRIPE_BYTES = 32 << 10, /* at least */
    STRIPE_ALIGNMENT = 4096,
    CHAIN_LENGTH = 3, /* data, flush, signal. A request's id is its transfer plus its chain's length. */
    COMPLETIONS_PER_TURN = 32,
};

/* The words of a transfer's scratch. */
enum { CHAINS_IN_FLIGHT, STAGE };
enum { STAGE_NEW, STAGE_STRIPED, STAGE_FLUSH_DUE, STAGE_SENT };

struct chain {
    int length;
    struct ibv_send_wr requests[CHAIN_LENGTH];
    struct ibv_sge parts[CHAIN_LENGTH];
    uint32_t narrow_value;
};

struct token token_read(const uint8_t *bytes)
{
    struct token token;
    memcpy(&token, bytes, sizeof token);
    return (struct token){le32toh(token.key), le32toh(token.jack), le32toh(token.on_gpu)};
}

void transfers_add(struct connection *connection, struct transfer *transfer)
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

static const struct ibv_mr *near_region(const struct transfer *transfer)
{
    return CONTAINER_OF(transfer->region, struct verbs_region, net)->mr;
}

static struct ibv_send_wr *chain_add(struct chain *chain, enum ibv_wr_opcode opcode, struct ibv_sge part)
{
    struct ibv_send_wr *request = &chain->requests[chain->length];
    chain->parts[chain->length] = part;
    *request = (struct ibv_send_wr){.opcode = opcode, .sg_list = &chain->parts[chain->length], .num_sge = 1};
    if (chain->length++)
        request[-1].next = request;
    return request;
}

static struct ibv_sge sink_part(const struct connection *connection, uint32_t size)
{
    const struct domain *domain = connection->port->domain;
    return (struct ibv_sge){(uintptr_t)domain->sink, size, domain->sink_region->lkey};
}

static void chain_add_range(struct chain *chain, const struct connection *connection,
                            const struct transfer *transfer, uint32_t offset, uint32_t size)
{
    bool reads = transfer->kind == TRANSFER_READ;
    bool inlined =
        !reads && transfer->near && size <= connection->port->domain->jack->device->provider->inline_bytes;
    uint64_t address = inlined ? (uintptr_t)transfer->near : transfer->near_address;
    struct ibv_send_wr *request =
        chain_add(chain, reads ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
                  (struct ibv_sge){address + offset, size, near_region(transfer)->lkey});
    request->send_flags = inlined ? IBV_SEND_INLINE : 0;
    request->wr.rdma.remote_addr = transfer->far.address + offset;
    request->wr.rdma.rkey = token_read(transfer->far.token).key;
}

/* A value may be a flag, and only a fence keeps a write behind reads and atomics. */
static void chain_add_value(struct chain *chain, struct connection *connection,
                            const struct transfer *transfer)
{
    chain->narrow_value = (uint32_t)transfer->value;
    const void *value = transfer->size == 4 ? (const void *)&chain->narrow_value : &transfer->value;
    struct ibv_send_wr *request =
        chain_add(chain, IBV_WR_RDMA_WRITE, (struct ibv_sge){(uintptr_t)value, transfer->size, 0});
    request->send_flags =
        IBV_SEND_INLINE | (connection->flush_unfenced || connection->signal_unfenced ? IBV_SEND_FENCE : 0);
    request->wr.rdma.remote_addr = transfer->far.address;
    request->wr.rdma.rkey = token_read(transfer->far.token).key;
    connection->flush_unfenced = connection->signal_unfenced = false;
}

static void chain_add_flush(struct chain *chain, const struct connection *connection, uint64_t end,
                            uint32_t key)
{
    struct ibv_send_wr *request = chain_add(chain, IBV_WR_RDMA_READ, sink_part(connection, 1));
    request->wr.rdma.remote_addr = end - 1;
    request->wr.rdma.rkey = key;
}

static void chain_add_signal(struct chain *chain, struct connection *connection,
                             const struct transfer *transfer)
{
    struct ibv_send_wr *request = chain_add(chain, IBV_WR_ATOMIC_FETCH_AND_ADD, sink_part(connection, 8));
    request->send_flags = connection->flush_unfenced ? IBV_SEND_FENCE : 0;
    request->wr.atomic.remote_addr = transfer->signal.address;
    request->wr.atomic.rkey = token_read(transfer->signal.token).key;
    request->wr.atomic.compare_add = transfer->signal_add;
    connection->flush_unfenced = false;
    connection->signal_unfenced = true;
}

/* Only the last request of a chain reports its success. */
static void chain_post(struct chain *chain, struct connection *connection, struct ibv_qp *pair,
                       struct transfer *transfer)
{
    if (!chain->length || connection->state != CONNECTION_READY)
        return;
    struct ibv_send_wr *last = &chain->requests[chain->length - 1], *refused;
    last->send_flags |= IBV_SEND_SIGNALED;
    last->wr_id = (uintptr_t)transfer + (uint64_t)chain->length;
    connection->in_flight += (uint32_t)chain->length;
    transfer->scratch[CHAINS_IN_FLIGHT]++;
    int error = ibv_post_send(pair, chain->requests, &refused);
    if (error) {
        char fault[LIMIT_REASON_BYTES];
        snprintf(fault, sizeof fault, "%s refused a work request: %s", connection->port->port.nic.name,
                 strerror(error));
        connection_fail(connection, fault);
    }
}

/* Striping. */

static uint32_t stripes_count(const struct connection *connection, const struct transfer *transfer)
{
    return MIN(connection->pairs.count, transfer->size / STRIPE_BYTES);
}

/* Whether it matters to their poster which of the two takes effect first. */
static bool transfers_clash(const struct transfer *one, const struct transfer *other)
{
    if (one->port != other->port || one->lane != other->lane || one->rank != other->rank || !one->size)
        return false;
    bool reads = one->kind == TRANSFER_READ;
    uint64_t start = reads ? one->near_address : one->far.address;
    uint64_t other_start = reads ? other->near_address : other->far.address;
    return reads != (other->kind == TRANSFER_READ) ||
           (start < other_start + other->size && other_start < start + one->size);
}

static bool stripes_post(struct connection *connection, struct transfer *transfer)
{
    uint32_t count = stripes_count(connection, transfer);
    if (count < 2)
        return true;
    if (connection->in_flight + count > SEND_DEPTH)
        return false;
    for (const struct transfer *earlier = connection->first; earlier != transfer; earlier = earlier->next)
        if (transfers_clash(earlier, transfer))
            return false;
    uint32_t share = roundup(howmany(transfer->size, count), STRIPE_ALIGNMENT);
    for (uint32_t offset = 0; offset < transfer->size; offset += share) {
        struct chain chain;
        chain.length = 0;
        chain_add_range(&chain, connection, transfer, offset, MIN(share, transfer->size - offset));
        chain_post(&chain, connection,
                   connection->pairs.list[connection->next_pair++ % connection->pairs.count], transfer);
    }
    transfer->scratch[STAGE] = STAGE_STRIPED;
    return true;
}

/* Sending. */

static void data_chain(struct chain *chain, struct connection *connection, struct transfer *transfer)
{
    if (transfer->kind == TRANSFER_VALUE)
        chain_add_value(chain, connection, transfer);
    else if (transfer->scratch[STAGE] == STAGE_NEW)
        chain_add_range(chain, connection, transfer, 0, transfer->size);
    struct token far = token_read(transfer->far.token);
    if (transfer->kind != TRANSFER_READ && (far.on_gpu || connection->port->flushes_host)) {
        chain_add_flush(chain, connection, transfer->far.address + transfer->size, far.key);
        connection->flush_unfenced = true;
    }
}

/* Within the node the CPU moves the bytes, once the signals before them have landed. */
static bool rest_post(struct connection *connection, struct transfer *transfer)
{
    bool loops = link_loops_back(connection->link);
    if (transfer->scratch[CHAINS_IN_FLIGHT] || connection->in_flight + CHAIN_LENGTH > SEND_DEPTH ||
        (connection->state != CONNECTION_READY && (!loops || transfer->signals)) ||
        (loops && transfer->size && connection->in_flight))
        return false;
    struct chain chain;
    chain.length = 0;
    if (transfer->size && !loops)
        data_chain(&chain, connection, transfer);
    else if (transfer->size && !bytes_land(connection->link, transfer))
        connection_fail(connection, "memory that was lent within the node is not there");
    if (transfer->signals)
        chain_add_signal(&chain, connection, transfer);
    bool flushes = !loops && transfer->kind == TRANSFER_READ && connection->pairs.loop &&
                   (!transfer->near || connection->port->flushes_host);
    transfer->scratch[STAGE] = flushes ? STAGE_FLUSH_DUE : STAGE_SENT;
    if (chain.length)
        chain_post(&chain, connection, connection->pairs.list[0], transfer);
    return true;
}

static bool stages_advance(struct connection *connection)
{
    const struct transfer *to_stripe = connection->to_stripe, *to_send = connection->to_send;
    bool may_stripe = connection->state == CONNECTION_READY || link_loops_back(connection->link);
    while (may_stripe && connection->to_stripe && stripes_post(connection, connection->to_stripe))
        connection->to_stripe = connection->to_stripe->next;
    while (connection->to_send != connection->to_stripe && rest_post(connection, connection->to_send))
        connection->to_send = connection->to_send->next;
    return to_stripe != connection->to_stripe || to_send != connection->to_send;
}

/* Retiring. */

static void read_flush(struct connection *connection, struct transfer *transfer)
{
    struct chain chain;
    chain.length = 0;
    chain_add_flush(&chain, connection, transfer->near_address + transfer->size, near_region(transfer)->rkey);
    chain_post(&chain, connection, connection->pairs.loop, transfer);
    transfer->scratch[STAGE] = STAGE_SENT;
}

static bool transfers_retire(struct connection *connection)
{
    const struct transfer *first = connection->first;
    for (struct transfer *transfer = connection->first;
         transfer != connection->to_send && !transfer->scratch[CHAINS_IN_FLIGHT] &&
         connection->state != CONNECTION_FAILED;
         transfer = transfer->next) {
        if (transfer->scratch[STAGE] == STAGE_FLUSH_DUE && connection->in_flight < SEND_DEPTH) {
            read_flush(connection, transfer);
        } else if (transfer->scratch[STAGE] == STAGE_SENT && transfer == connection->first) {
            connection->first = transfer->next;
            transfer_done(transfer);
        }
    }
    return first != connection->first;
}

static void trouble_report(struct connection *connection, const char *trouble)
{
    const struct jack *jack = connection->port->domain->jack;
    char fault[LIMIT_REASON_BYTES];
    snprintf(fault, sizeof fault, "RDMA from %.48s to its peer %.48s failed: %s%s", jack->name,
             connection->pairs.far->end->nic, trouble,
             __atomic_load_n(&jack->down_since, __ATOMIC_RELAXED) ? "; this node's port is down" : "");
    connection_fail(connection, fault);
}

/* A port may be down for as long as the job's retries would bridge. A timeout of 0 means for ever. */
static void port_check(struct connection *connection)
{
    const struct verbs_port *port = connection->port;
    const struct jack *jack = port->domain->jack;
    int64_t down_since = __atomic_load_n(&jack->down_since, __ATOMIC_RELAXED);
    int64_t patience = (INT64_C(4096) << port->timeout) * (port->retries + 1);
    if (__atomic_load_n(&jack->device->dead, __ATOMIC_RELAXED))
        trouble_report(connection, "the device has failed or was removed");
    else if (down_since && port->timeout &&
             worker_now(connection->link->mesh->worker) - down_since > patience)
        trouble_report(connection, "NCCL_IB_TIMEOUT and NCCL_IB_RETRY_CNT have run out");
}

static bool completions_take(struct connection *connection)
{
    struct ibv_wc completions[COMPLETIONS_PER_TURN];
    int count = ibv_poll_cq(connection->cq, COMPLETIONS_PER_TURN, completions);
    if (count < 0)
        trouble_report(connection, "its completion queue cannot be read");
    else if (count == 0)
        port_check(connection);
    for (int i = 0; i < count && connection->state == CONNECTION_READY; i++) {
        if (completions[i].status != IBV_WC_SUCCESS) {
            trouble_report(connection, ibv_wc_status_str(completions[i].status));
            break;
        }
        uint64_t length = completions[i].wr_id % _Alignof(struct transfer);
        ((struct transfer *)(uintptr_t)(completions[i].wr_id - length))->scratch[CHAINS_IN_FLIGHT]--;
        connection->in_flight -= (uint32_t)length;
    }
    return count || connection->state == CONNECTION_FAILED;
}

bool transfers_advance(struct connection *connection)
{
    bool worked = connection->in_flight && completions_take(connection);
    worked |= connection->state != CONNECTION_FAILED && stages_advance(connection);
    return transfers_retire(connection) || worked;
}
