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

static struct ibv_qp *qp_open(const struct verbs_iface *iface, struct ibv_cq *cq)
{
    const struct verbs_domain *domain = iface->domain;
    struct ibv_qp_init_attr init = {
        .qp_type = IBV_QPT_RC,
        .send_cq = cq ? cq : domain->unused_cq,
        .recv_cq = domain->unused_cq,
        .cap = {.max_send_wr = cq ? SEND_DEPTH : 1,
                .max_recv_wr = 1,
                .max_send_sge = 1,
                .max_recv_sge = 1,
                .max_inline_data = cq ? domain->port->device->provider->inline_bytes : 0},
    };
    struct ibv_qp_attr start = {
        .qp_state = IBV_QPS_INIT,
        .path_mtu = iface->state.attributes.active_mtu,
        .pkey_index = iface->pkey_index,
        .port_num = domain->port->number,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
    };
    struct ibv_qp *qp = ibv_create_qp(domain->pd, &init);
    int error =
        qp ? ibv_modify_qp(qp, &start, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)
           : 0;
    if (!error)
        return qp;
    ibv_destroy_qp(qp);
    errno = error;
    return NULL;
}

bool qp_set_open(struct qp_set *qps, const struct verbs_iface *iface, uint32_t count, struct ibv_cq *cq,
                 char *reason)
{
    *qps = (struct qp_set){.iface = iface, .list = must_alloc(count * sizeof(struct ibv_qp *))};
    for (; qps->count < count; qps->count++)
        if (!(qps->list[qps->count] = qp_open(iface, cq)))
            return verbs_error(reason, iface->domain->port, "make a queue pair");
    if (cq && (iface->net.nic.reaches_gpu || iface->flushes_host) && !(qps->flush_qp = qp_open(iface, cq)))
        return verbs_error(reason, iface->domain->port, "make a queue pair for flushes");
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
        ibv_destroy_qp(qps->list[i]);
    if (qps->flush_qp)
        ibv_destroy_qp(qps->flush_qp);
    ferry__verbs_message__free_unpacked(qps->remote, NULL);
    free(qps->list);
}

static Ferry__VerbsEnd end_describe(const struct verbs_iface *iface)
{
    const struct ibv_port_attr *attributes = &iface->state.attributes;
    Ferry__VerbsEnd end = FERRY__VERBS_END__INIT;
    end.ethernet = attributes->link_layer == IBV_LINK_LAYER_ETHERNET;
    end.gid = (ProtobufCBinaryData){sizeof(union ibv_gid), (uint8_t *)iface->state.gid.gid.raw};
    end.lid = attributes->lid;
    end.needs_grh = end.ethernet || (attributes->flags & IBV_QPF_GRH_REQUIRED);
    end.mtu = attributes->active_mtu;
    end.max_rd_atomic = (uint32_t)MIN(iface->domain->port->device->limits.max_qp_rd_atom, MAX_RD_ATOMIC);
    end.nic = iface->domain->port->name;
    return end;
}

void qp_set_send_info(const struct qp_set *qps, struct net_link *link, Ferry__VerbsMessage *message)
{
    uint32_t numbers[MAX_QPS];
    uint8_t packed[TRANSPORT_MESSAGE_BYTES];
    Ferry__VerbsEnd end = end_describe(qps->iface);
    end.qp_numbers = numbers;
    for (; end.n_qp_numbers < qps->count; end.n_qp_numbers++)
        numbers[end.n_qp_numbers] = qps->list[end.n_qp_numbers]->qp_num;
    message->end = &end;
    link->events->send(link, packed, ferry__verbs_message__pack(message, packed));
    message->end = NULL;
}

/* InfiniBand routes by LID within a subnet. Between subnets, and on RoCE, packets need a GRH. */
static struct ibv_ah_attr ah_attr_make(const struct verbs_iface *iface, const Ferry__VerbsEnd *local,
                                       const Ferry__VerbsEnd *remote)
{
    struct ibv_ah_attr path = {
        .dlid = (uint16_t)remote->lid, .sl = iface->service_level, .port_num = iface->domain->port->number};
    if (local->needs_grh || remote->needs_grh ||
        memcmp(local->gid.data, remote->gid.data, sizeof(uint64_t)) != 0) {
        path.is_global = true;
        path.grh = (struct ibv_global_route){.sgid_index = (uint8_t)iface->state.gid.gid_index,
                                             .hop_limit = 255,
                                             .traffic_class = iface->traffic_class};
        memcpy(path.grh.dgid.raw, remote->gid.data, sizeof path.grh.dgid);
    }
    return path;
}

/* Whether an outage may explain the error. Every retry takes a second, as the kernel's timeout does. */
static bool route_may_return(const struct verbs_iface *iface, int error)
{
    if (error == ETIMEDOUT)
        return true;
    if (!error || !__atomic_load_n(&iface->domain->port->down_since, __ATOMIC_RELAXED))
        return false;
    sleep(1);
    return true;
}

/* Returns an errno value. */
static int qp_connect(const struct qp_set *qps, struct ibv_qp *qp, const Ferry__VerbsEnd *remote,
                      uint32_t number)
{
    const struct verbs_iface *iface = qps->iface;
    Ferry__VerbsEnd local = end_describe(iface);
    struct ibv_qp_attr receive = {.qp_state = IBV_QPS_RTR,
                                  .ah_attr = ah_attr_make(iface, &local, remote),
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
        .max_rd_atomic = (uint8_t)MIN(remote->max_rd_atomic,
                                      (uint32_t)iface->domain->port->device->limits.max_qp_init_rd_atom),
    };
    int error, tries = MAX(iface->route_seconds, MIN_ROUTE_TRIES);
    do
        error = ibv_modify_qp(qp, &receive,
                              IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    while (--tries && route_may_return(iface, error) && !__atomic_load_n(&qps->cancelled, __ATOMIC_RELAXED));
    if (error)
        return error;
    return ibv_modify_qp(qp, &send,
                         IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                             IBV_QP_MAX_QP_RD_ATOMIC);
}

static void *qp_set_connect_run(void *argument)
{
    struct qp_set *qps = argument;
    const Ferry__VerbsEnd *remote = qps->remote->end, local = end_describe(qps->iface);
    for (uint32_t i = 0; i < qps->count && !qps->error; i++)
        qps->error = qp_connect(qps, qps->list[i], remote, remote->qp_numbers[i]);
    if (qps->flush_qp && !qps->error)
        qps->error = qp_connect(qps, qps->flush_qp, &local, qps->flush_qp->qp_num);
    if (__atomic_exchange_n(&qps->ended, true, __ATOMIC_SEQ_CST))
        control_defer(qps->abandoned, qps);
    else
        worker_wake(qps->worker);
    return NULL;
}

static const char *layer_name(const Ferry__VerbsEnd *end)
{
    return end->ethernet ? "RoCE" : "InfiniBand";
}

bool qp_set_connect(struct qp_set *qps, Ferry__VerbsMessage *remote, struct worker *worker, char *reason)
{
    const Ferry__VerbsEnd *end = remote->end, local = end_describe(qps->iface);
    qps->remote = remote;
    qps->worker = worker;
    if (end->n_qp_numbers != qps->count || end->gid.len != sizeof(union ibv_gid) || end->mtu < IBV_MTU_256 ||
        !end->max_rd_atomic || end->max_rd_atomic > UINT8_MAX)
        snprintf(reason, LIMIT_REASON_BYTES, "the other end's description of its queue pairs is bad");
    else if (end->ethernet != local.ethernet)
        snprintf(reason, LIMIT_REASON_BYTES,
                 "%.64s is on %s and its peer %.64s on %s: choose NICs with NCCL_IB_HCA", local.nic,
                 layer_name(&local), end->nic, layer_name(end));
    else if ((errno = pthread_create(&qps->thread, NULL, qp_set_connect_run, qps)))
        verbs_error(reason, qps->iface->domain->port, "start a thread to connect");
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
                 nic->name, nic->address, qps->remote->end->nic, strerror(qps->error));
    return !qps->error;
}
