/* Creates a connection's queue pairs, and connects them to the other end's. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/base/daemon.h"
#include "daemon/net/verbs/verbs.h"

enum {
    MAX_RD_ATOMIC = 16,
    MIN_ROUTE_TRIES = 5,
    PSN_MASK = (1 << 24) - 1,
};

static struct ibv_qp *qp_open(const struct qp_set *qps, uint32_t port)
{
    const struct verbs_domain *domain = qps->iface->domain;
    struct ibv_qp_init_attr init = {
        .qp_type = IBV_QPT_RC,
        .send_cq = qps->cqs[port]->ibv,
        .recv_cq = qps->cqs[port]->ibv,
        .cap = {.max_send_wr = SEND_DEPTH,
                .max_recv_wr = 1,
                .max_send_sge = 1,
                .max_recv_sge = 1,
                .max_inline_data = domain->nic->ports[port]->device->provider->inline_bytes},
    };
    struct ibv_qp_attr start = {
        .qp_state = IBV_QPS_INIT,
        .path_mtu = qps->states[port].attributes.active_mtu,
        .pkey_index = qps->iface->pkey_index,
        .port_num = domain->nic->ports[port]->number,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                           (domain->atomics ? IBV_ACCESS_REMOTE_ATOMIC : 0),
    };
    struct ibv_qp *qp = ibv.create_qp(domain->pds[port], &init);
    int error =
        qp ? ibv.modify_qp(qp, &start, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)
           : 0;
    if (!error)
        return qp;
    ibv.destroy_qp(qp);
    errno = error;
    return NULL;
}

/* A port's LID and its table of GIDs may have changed since the iface was opened. */
bool qp_set_open(struct qp_set *qps, const struct verbs_iface *iface, struct net_comm *comm, uint32_t count,
                 char *reason)
{
    const struct verbs_nic *nic = iface->domain->nic;
    *qps = (struct qp_set){.iface = iface,
                           .count = count,
                           .list = must_alloc(count * sizeof(struct ibv_qp *)),
                           .negotiates_ece = iface->negotiates_ece};
    for (uint32_t port = 0; port < nic->port_count; port++) {
        qps->states[port] = iface->states[port];
        hca_port_refresh(nic->ports[port], iface->gid, &qps->states[port]);
        if (!(qps->cqs[port] = cq_get(comm, nic->ports[port]->device)))
            return verbs_error(reason, nic->ports[port], "make a completion queue");
        for (uint32_t i = port; i < count; i += nic->port_count)
            if (!(qps->list[i] = qp_open(qps, port)))
                return verbs_error(reason, nic->ports[port], "make a queue pair");
    }
    return true;
}

/*
 * The connecting thread may block in the kernel for another second, and a worker must not wait for it. Both
 * the thread and this function set `ended`, and whichever is second closes the QPs. That is safe because no
 * work is posted to QPs that are still connecting.
 */
void qp_set_abandon(struct qp_set *qps, void (*then)(void *qps))
{
    qps->abandoned = then;
    __atomic_store_n(&qps->cancelled, true, __ATOMIC_RELAXED);
    if (!qps->connecting || __atomic_exchange_n(&qps->ended, true, __ATOMIC_SEQ_CST))
        then(qps);
}

void qp_set_close(struct qp_set *qps)
{
    if (qps->connecting)
        pthread_join(qps->thread, NULL);
    for (uint32_t i = 0; i < qps->count; i++)
        if (qps->list[i])
            ibv.destroy_qp(qps->list[i]);
    for (uint32_t port = 0; port < MAX_PORTS; port++)
        if (qps->flush_qps[port])
            ibv.destroy_qp(qps->flush_qps[port]);
    for (uint32_t port = 0; port < MAX_PORTS; port++)
        cq_put(qps->cqs[port]);
    ferry__verbs_message__free_unpacked(qps->remote, NULL);
    free(qps->list);
    *qps = (struct qp_set){0};
}

static bool is_ethernet(const struct qp_set *qps)
{
    return qps->states[0].attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
}

static Ferry__VerbsPort port_describe(const struct qp_set *qps, uint32_t index)
{
    const struct hca_port_state *state = &qps->states[index];
    Ferry__VerbsPort port = FERRY__VERBS_PORT__INIT;
    port.gid = (ProtobufCBinaryData){sizeof(union ibv_gid), (uint8_t *)state->gid.gid.raw};
    port.lid = state->attributes.lid;
    port.needs_grh = is_ethernet(qps) || (state->attributes.flags & IBV_QPF_GRH_REQUIRED);
    port.mtu = state->attributes.active_mtu;
    port.max_rd_atomic =
        (uint32_t)MIN(qps->iface->domain->nic->ports[index]->device->limits.max_qp_rd_atom, MAX_RD_ATOMIC);
    return port;
}

/* An offer has the ECE options that its QPs can do, and an answer those that both ends can. */
void qp_set_send_info(const struct qp_set *qps, struct net_link *link, Ferry__VerbsMessage message)
{
    uint32_t numbers[MAX_QPS], options[MAX_QPS];
    Ferry__VerbsPort ports[MAX_PORTS], *list[MAX_PORTS];
    Ferry__VerbsEnd end = FERRY__VERBS_END__INIT;
    end.ethernet = is_ethernet(qps);
    end.nic = (char *)qps->iface->net.nic.name;
    end.ports = list;
    end.n_ports = qps->iface->domain->nic->port_count;
    for (uint32_t i = 0; i < end.n_ports; i++)
        *(list[i] = &ports[i]) = port_describe(qps, i);
    end.qp_numbers = numbers;
    end.n_qp_numbers = qps->count;
    end.has_ece_vendor = qps->negotiates_ece;
    for (uint32_t i = 0; i < qps->count; i++) {
        struct ibv_ece ece = {0};
        numbers[i] = qps->list[i]->qp_num;
        end.has_ece_vendor = end.has_ece_vendor && ibv.query_ece(qps->list[i], &ece) == 0;
        end.ece_vendor = ece.vendor_id;
        options[i] = ece.options;
    }
    end.ece_options = options;
    end.n_ece_options = end.has_ece_vendor ? qps->count : 0;
    message.offer = &end; /* or the answer, which shares its place */
    verbs_send(link, &message);
}

/*
 * InfiniBand routes by LID within a subnet. Between subnets, and on RoCE, packets need a GRH. They leave a
 * subnet by the floating LID in the far port's GID.
 */
static struct ibv_ah_attr ah_attr_make(const struct qp_set *qps, uint32_t port,
                                       const Ferry__VerbsPort *remote)
{
    const struct verbs_iface *iface = qps->iface;
    const struct ibv_gid_entry *own = &qps->states[port].gid;
    union ibv_gid far;
    memcpy(&far, remote->gid.data, sizeof far);
    bool routed = !is_ethernet(qps) && gid_subnet(&own->gid) != gid_subnet(&far);
    struct ibv_ah_attr path = {.dlid = routed && gid_flid(&far) ? gid_flid(&far) : (uint16_t)remote->lid,
                               .sl = iface->service_level,
                               .is_global = routed || port_describe(qps, port).needs_grh || remote->needs_grh,
                               .port_num = iface->domain->nic->ports[port]->number};
    if (path.is_global)
        path.grh = (struct ibv_global_route){.dgid = far,
                                             .sgid_index = (uint8_t)own->gid_index,
                                             .hop_limit = 255,
                                             .traffic_class = iface->traffic_class};
    return path;
}

/*
 * Whether an outage may explain the error. It also takes away the port's GIDs, and may bring back at another
 * index the one that the other end was told. Every retry takes a second, as the kernel's timeout does.
 */
static bool route_may_return(struct qp_set *qps, uint32_t index, int error)
{
    const struct hca_port *port = qps->iface->domain->nic->ports[index];
    struct ibv_gid_entry *own = &qps->states[index].gid;
    struct hca_port_state now = qps->states[index];
    bool usable = hca_port_refresh(port, qps->iface->gid, &now);
    bool moved = now.gid.gid_index != own->gid_index &&
                 memcmp(now.gid.gid.raw, own->gid.raw, sizeof own->gid.raw) == 0;
    if (moved)
        *own = now.gid;
    if (moved || error == ETIMEDOUT)
        return true;
    if (usable && !__atomic_load_n(&port->down_since, __ATOMIC_RELAXED))
        return false;
    sleep(1);
    return true;
}

/* Returns an errno value. */
static int qp_connect(struct qp_set *qps, struct ibv_qp *qp, uint32_t port, const Ferry__VerbsPort *remote,
                      uint32_t number)
{
    const struct verbs_iface *iface = qps->iface;
    Ferry__VerbsPort local = port_describe(qps, port);
    struct ibv_qp_attr receive = {.qp_state = IBV_QPS_RTR,
                                  .ah_attr = ah_attr_make(qps, port, remote),
                                  .path_mtu = MIN(local.mtu, remote->mtu),
                                  .dest_qp_num = number,
                                  .rq_psn = number & PSN_MASK,
                                  .max_dest_rd_atomic = (uint8_t)local.max_rd_atomic,
                                  .min_rnr_timer = 12};
    struct ibv_qp_attr send = {
        .qp_state = IBV_QPS_RTS,
        .path_mtu = receive.path_mtu,
        .timeout = iface->timeout,
        .retry_cnt = iface->retries,
        .sq_psn = qp->qp_num & PSN_MASK,
        .max_rd_atomic =
            (uint8_t)MIN(remote->max_rd_atomic,
                         (uint32_t)iface->domain->nic->ports[port]->device->limits.max_qp_init_rd_atom),
    };
    int error = ibv.modify_qp(qp, &receive,
                              IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (error)
        return error;
    return ibv.modify_qp(qp, &send,
                         IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                             IBV_QP_MAX_QP_RD_ATOMIC);
}

/* A port's own address needs no ARP, so this does not block. */
bool qp_set_add_flush_qp(struct qp_set *qps, uint32_t port, char *reason)
{
    const struct hca_port *hca_port = qps->iface->domain->nic->ports[port];
    hca_port_refresh(hca_port, qps->iface->gid, &qps->states[port]);
    Ferry__VerbsPort own = port_describe(qps, port);
    struct ibv_qp *qp = qps->flush_qps[port] = qp_open(qps, port);
    if (qp && !(errno = qp_connect(qps, qp, port, &own, qp->qp_num)))
        return true;
    return verbs_error(reason, hca_port, "make a queue pair for flushes");
}

static int qp_connect_patiently(struct qp_set *qps, uint32_t index)
{
    const Ferry__VerbsEnd *remote = qps->remote->offer;
    uint32_t port = index % qps->iface->domain->nic->port_count;
    int error, tries = MAX(qps->iface->route_seconds, MIN_ROUTE_TRIES);
    do
        error = qp_connect(qps, qps->list[index], port, remote->ports[index % remote->n_ports],
                           remote->qp_numbers[index]);
    while (error && --tries && route_may_return(qps, port, error) &&
           !__atomic_load_n(&qps->cancelled, __ATOMIC_RELAXED));
    return error;
}

/* A NIC without ECE, or of another vendor, refuses the options. The connection then does without. */
static void ece_adopt(struct qp_set *qps)
{
    const Ferry__VerbsEnd *remote = qps->remote->offer;
    qps->negotiates_ece &= remote->n_ece_options == qps->count;
    for (uint32_t i = 0; i < qps->count && qps->negotiates_ece; i++)
        qps->negotiates_ece =
            ibv.set_ece(qps->list[i], &(struct ibv_ece){.vendor_id = remote->ece_vendor,
                                                        .options = remote->ece_options[i]}) == 0;
}

static void *qp_set_connect_run(void *argument)
{
    struct qp_set *qps = argument;
    ece_adopt(qps);
    for (uint32_t i = 0; i < qps->count && !qps->error; i++)
        qps->error = qp_connect_patiently(qps, i);
    if (__atomic_exchange_n(&qps->ended, true, __ATOMIC_SEQ_CST))
        control_defer(qps->abandoned, qps);
    else
        worker_wake(qps->worker);
    return NULL;
}

static const char *layer_name(bool ethernet)
{
    return ethernet ? "RoCE" : "InfiniBand";
}

static bool end_is_valid(const Ferry__VerbsEnd *end, uint32_t qp_count)
{
    for (size_t i = 0; i < end->n_ports; i++) {
        const Ferry__VerbsPort *port = end->ports[i];
        if (port->gid.len != sizeof(union ibv_gid) || port->mtu < IBV_MTU_256 || !port->max_rd_atomic ||
            port->max_rd_atomic > UINT8_MAX)
            return false;
    }
    return end->n_qp_numbers == qp_count && end->n_ports && end->n_ports <= MAX_PORTS;
}

bool qp_set_connect(struct qp_set *qps, Ferry__VerbsMessage *remote, struct worker *worker, char *reason)
{
    const Ferry__VerbsEnd *end = remote->offer;
    qps->remote = remote;
    qps->worker = worker;
    if (!end_is_valid(end, qps->count))
        snprintf(reason, LIMIT_REASON_BYTES, "the other end's description of its queue pairs is bad");
    else if (end->ethernet != is_ethernet(qps))
        snprintf(reason, LIMIT_REASON_BYTES,
                 "%.64s is on %s and its peer %.64s on %s: choose NICs with NCCL_IB_HCA",
                 qps->iface->net.nic.name, layer_name(is_ethernet(qps)), end->nic, layer_name(end->ethernet));
    else if ((errno = pthread_create(&qps->thread, NULL, qp_set_connect_run, qps)))
        verbs_error(reason, qps->iface->domain->nic->ports[0], "start a thread to connect");
    else
        qps->connecting = true;
    return qps->connecting;
}

bool qp_set_connect_ended(const struct qp_set *qps)
{
    return __atomic_load_n(&qps->ended, __ATOMIC_SEQ_CST);
}

bool qp_set_connect_finish(struct qp_set *qps, char *reason)
{
    pthread_join(qps->thread, NULL);
    qps->connecting = false;
    const struct nic *nic = &qps->iface->net.nic;
    if (qps->error)
        snprintf(reason, LIMIT_REASON_BYTES,
                 "cannot connect %.32s (%.46s) to its peer %.32s: %s; check the route, NCCL_IB_HCA and "
                 "NCCL_IB_GID_INDEX",
                 nic->name, nic->address, qps->remote->offer->nic, strerror(qps->error));
    return !qps->error;
}
