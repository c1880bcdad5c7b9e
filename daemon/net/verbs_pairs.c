/* Makes a connection's queue pairs, and joins them to the other end's. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/daemon.h"
#include "daemon/net/verbs.h"

enum {
    MOST_FETCHES = 16,
    LEAST_ROUTE_TRIES = 5,
    SEQUENCE_MASK = (1 << 24) - 1,
};

static struct ibv_qp *pair_open(const struct verbs_port *port, struct ibv_cq *cq)
{
    const struct domain *domain = port->domain;
    struct ibv_qp_init_attr shape = {
        .qp_type = IBV_QPT_RC,
        .send_cq = cq ? cq : domain->idle,
        .recv_cq = domain->idle,
        .cap = {.max_send_wr = cq ? SEND_DEPTH : 1,
                .max_recv_wr = 1,
                .max_send_sge = 1,
                .max_recv_sge = 1,
                .max_inline_data = cq ? domain->jack->device->provider->inline_bytes : 0},
    };
    struct ibv_qp_attr start = {
        .qp_state = IBV_QPS_INIT,
        .path_mtu = port->state.attributes.active_mtu,
        .pkey_index = port->pkey_index,
        .port_num = domain->jack->number,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
    };
    struct ibv_qp *pair = ibv_create_qp(domain->pd, &shape);
    int error = pair ? ibv_modify_qp(pair, &start,
                                     IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)
                     : 0;
    if (!error)
        return pair;
    ibv_destroy_qp(pair);
    errno = error;
    return NULL;
}

bool pairs_open(struct pairs *pairs, const struct verbs_port *port, uint32_t count, struct ibv_cq *cq,
                char *fault)
{
    *pairs = (struct pairs){.port = port, .list = must_alloc(count * sizeof(struct ibv_qp *))};
    for (; pairs->count < count; pairs->count++)
        if (!(pairs->list[pairs->count] = pair_open(port, cq)))
            return verbs_fault(fault, port->domain->jack, "make a queue pair");
    if (cq && (port->port.nic.reaches_gpu || port->flushes_host) && !(pairs->loop = pair_open(port, cq)))
        return verbs_fault(fault, port->domain->jack, "make a queue pair for flushes");
    return true;
}

/*
 * The thread may be in the kernel for a second more, which a worker must not wait out. Both it and this set
 * `ended`, and the second to do so goes on. No work has been posted to pairs that are still being joined.
 */
void pairs_abandon(struct pairs *pairs, void (*then)(void *pairs))
{
    pairs->abandoned = then;
    __atomic_store_n(&pairs->cancelled, true, __ATOMIC_RELAXED);
    if (!pairs->joining || __atomic_exchange_n(&pairs->ended, true, __ATOMIC_SEQ_CST))
        then(pairs);
}

void pairs_close(struct pairs *pairs)
{
    if (pairs->joining)
        pthread_join(pairs->thread, NULL);
    for (uint32_t i = 0; i < pairs->count; i++)
        ibv_destroy_qp(pairs->list[i]);
    if (pairs->loop)
        ibv_destroy_qp(pairs->loop);
    ferry__verbs_message__free_unpacked(pairs->far, NULL);
    free(pairs->list);
}

static Ferry__VerbsEnd end_describe(const struct verbs_port *port)
{
    const struct ibv_port_attr *attributes = &port->state.attributes;
    Ferry__VerbsEnd end = FERRY__VERBS_END__INIT;
    end.ethernet = attributes->link_layer == IBV_LINK_LAYER_ETHERNET;
    end.gid = (ProtobufCBinaryData){sizeof(union ibv_gid), (uint8_t *)port->state.gid.gid.raw};
    end.lid = attributes->lid;
    end.needs_route = end.ethernet || (attributes->flags & IBV_QPF_GRH_REQUIRED);
    end.mtu = attributes->active_mtu;
    end.fetches = (uint32_t)MIN(port->domain->jack->device->limits.max_qp_rd_atom, MOST_FETCHES);
    end.nic = port->domain->jack->name;
    return end;
}

void pairs_tell(const struct pairs *pairs, struct net_link *link, Ferry__VerbsMessage *message)
{
    uint32_t numbers[MOST_PAIRS];
    uint8_t packed[TRANSPORT_MESSAGE_BYTES];
    Ferry__VerbsEnd end = end_describe(pairs->port);
    end.pairs = numbers;
    for (; end.n_pairs < pairs->count; end.n_pairs++)
        numbers[end.n_pairs] = pairs->list[end.n_pairs]->qp_num;
    message->end = &end;
    link_tell(link, packed, ferry__verbs_message__pack(message, packed));
    message->end = NULL;
}

/* InfiniBand goes by LID within a subnet. Between subnets, and on RoCE, packets carry the GIDs. */
static struct ibv_ah_attr path_make(const struct verbs_port *port, const Ferry__VerbsEnd *near,
                                    const Ferry__VerbsEnd *far)
{
    struct ibv_ah_attr path = {
        .dlid = (uint16_t)far->lid, .sl = port->service_level, .port_num = port->domain->jack->number};
    if (near->needs_route || far->needs_route ||
        memcmp(near->gid.data, far->gid.data, sizeof(uint64_t)) != 0) {
        path.is_global = true;
        path.grh = (struct ibv_global_route){.sgid_index = (uint8_t)port->state.gid.gid_index,
                                             .hop_limit = 255,
                                             .traffic_class = port->traffic_class};
        memcpy(path.grh.dgid.raw, far->gid.data, sizeof path.grh.dgid);
    }
    return path;
}

/* Whether an outage may explain the error. The kernel times out after a second, and so the rest take one too.
 */
static bool route_may_return(const struct verbs_port *port, int error)
{
    if (error == ETIMEDOUT)
        return true;
    if (!error || !__atomic_load_n(&port->domain->jack->down_since, __ATOMIC_RELAXED))
        return false;
    sleep(1);
    return true;
}

/* Returns an errno value. */
static int pair_join(const struct pairs *pairs, struct ibv_qp *pair, const Ferry__VerbsEnd *far,
                     uint32_t number)
{
    const struct verbs_port *port = pairs->port;
    Ferry__VerbsEnd near = end_describe(port);
    struct ibv_qp_attr receive = {.qp_state = IBV_QPS_RTR,
                                  .ah_attr = path_make(port, &near, far),
                                  .path_mtu = MIN(near.mtu, far->mtu),
                                  .dest_qp_num = number,
                                  .rq_psn = number & SEQUENCE_MASK,
                                  .max_dest_rd_atomic = (uint8_t)near.fetches,
                                  .min_rnr_timer = 12};
    struct ibv_qp_attr send = {
        .qp_state = IBV_QPS_RTS,
        .path_mtu = receive.path_mtu,
        .timeout = port->timeout,
        .retry_cnt = port->retries,
        .sq_psn = pair->qp_num & SEQUENCE_MASK,
        .max_rd_atomic =
            (uint8_t)MIN(far->fetches, (uint32_t)port->domain->jack->device->limits.max_qp_init_rd_atom),
    };
    int error, tries = MAX(port->route_seconds, LEAST_ROUTE_TRIES);
    do
        error = ibv_modify_qp(pair, &receive,
                              IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    while (--tries && route_may_return(port, error) && !__atomic_load_n(&pairs->cancelled, __ATOMIC_RELAXED));
    if (error)
        return error;
    return ibv_modify_qp(pair, &send,
                         IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                             IBV_QP_MAX_QP_RD_ATOMIC);
}

static void *pairs_join_run(void *argument)
{
    struct pairs *pairs = argument;
    const Ferry__VerbsEnd *far = pairs->far->end, near = end_describe(pairs->port);
    for (uint32_t i = 0; i < pairs->count && !pairs->error; i++)
        pairs->error = pair_join(pairs, pairs->list[i], far, far->pairs[i]);
    if (pairs->loop && !pairs->error)
        pairs->error = pair_join(pairs, pairs->loop, &near, pairs->loop->qp_num);
    if (__atomic_exchange_n(&pairs->ended, true, __ATOMIC_SEQ_CST))
        control_defer(pairs->abandoned, pairs);
    else
        worker_wake(pairs->worker);
    return NULL;
}

static const char *layer_name(const Ferry__VerbsEnd *end)
{
    return end->ethernet ? "RoCE" : "InfiniBand";
}

bool pairs_join(struct pairs *pairs, Ferry__VerbsMessage *far, struct worker *worker, char *fault)
{
    const Ferry__VerbsEnd *end = far->end, near = end_describe(pairs->port);
    pairs->far = far;
    pairs->worker = worker;
    if (end->n_pairs != pairs->count || end->gid.len != sizeof(union ibv_gid) || end->mtu < IBV_MTU_256 ||
        !end->fetches || end->fetches > UINT8_MAX)
        snprintf(fault, LIMIT_REASON_BYTES, "the other end's description of its queue pairs is bad");
    else if (end->ethernet != near.ethernet)
        snprintf(fault, LIMIT_REASON_BYTES,
                 "%.64s is on %s and its peer %.64s on %s: choose NICs with NCCL_IB_HCA", near.nic,
                 layer_name(&near), end->nic, layer_name(end));
    else if ((errno = pthread_create(&pairs->thread, NULL, pairs_join_run, pairs)))
        verbs_fault(fault, pairs->port->domain->jack, "start a thread to connect");
    else
        pairs->joining = true;
    return pairs->joining;
}

bool pairs_have_joined(const struct pairs *pairs)
{
    return __atomic_load_n(&pairs->ended, __ATOMIC_SEQ_CST);
}

bool pairs_finish(struct pairs *pairs, char *fault)
{
    pthread_join(pairs->thread, NULL);
    pairs->joining = false;
    const struct nic *nic = &pairs->port->port.nic;
    if (pairs->error)
        snprintf(fault, LIMIT_REASON_BYTES,
                 "cannot connect %.32s (%.46s) to its peer %.32s: %s; check the route, NCCL_IB_HCA and "
                 "NCCL_IB_GID_INDEX",
                 nic->name, nic->address, pairs->far->end->nic, strerror(pairs->error));
    return !pairs->error;
}
