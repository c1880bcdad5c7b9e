/* The transport over InfiniBand and RoCE: its ifaces, protection domains and memory regions. */
#include "daemon/net/verbs/verbs.h"

#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/base/daemon.h"
#include "ipc/log.h"

/*
 * A region's IOVA is its offset in its file plus this. So peers learn none of the daemon's addresses, and
 * regions that overlap in memory also overlap in IOVA.
 */
#define REGION_ORIGIN (UINT64_C(1) << 40)

static void domain_put(struct verbs_domain *domain)
{
    if (--domain->references)
        return;
    LIST_REMOVE(domain, entry);
    if (domain->sink_mr)
        ibv_dereg_mr(domain->sink_mr);
    if (domain->unused_cq)
        ibv_destroy_cq(domain->unused_cq);
    if (domain->pd)
        ibv_dealloc_pd(domain->pd);
    free(domain->sink);
    free(domain);
}

static struct verbs_domain *domain_get(struct hca_port *port, uint64_t job, char *reason)
{
    struct verbs_domain *domain;
    LIST_FOREACH (domain, &port->domains, entry) {
        if (domain->job == job) {
            domain->references++;
            return domain;
        }
    }
    struct ibv_context *context = port->device->context;
    domain = must_alloc(sizeof *domain);
    *domain = (struct verbs_domain){
        .references = 1, .port = port, .job = job, .sink = must_alloc(sizeof(uint64_t))};
    LIST_INSERT_HEAD(&port->domains, domain, entry);
    if ((domain->pd = ibv_alloc_pd(context)) &&
        (domain->unused_cq = ibv_create_cq(context, 1, NULL, NULL, 0)) &&
        (domain->sink_mr = ibv_reg_mr(domain->pd, domain->sink, sizeof(uint64_t), IBV_ACCESS_LOCAL_WRITE)))
        return domain;
    verbs_error(reason, port, "make a protection domain");
    domain_put(domain);
    errno = ENETDOWN;
    return NULL;
}

/* NCCL's default, raised until the last retry comes after the longest outage that the job is to survive. */
static int timeout_choose(int outage_ms, int retries)
{
    int timeout = 20;
    while (retries && timeout < 31 && (INT64_C(4096) << timeout) * retries < outage_ms * INT64_C(1000000))
        timeout++;
    return timeout;
}

/* The config's class is a service level on InfiniBand, and the IP header's traffic class on RoCE. */
static void iface_configure(struct verbs_iface *iface, const struct nic_request *request)
{
    bool ethernet = iface->state.attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
    int class = nic_request_number(request, SETTING_NCCL_IB_TC),
        level = nic_request_number(request, SETTING_NCCL_IB_SL);
    int retries = MIN(nic_request_number(request, SETTING_NCCL_IB_RETRY_CNT), 7);
    int timeout = nic_request_text(request, "NCCL_IB_TIMEOUT")
                      ? nic_request_number(request, SETTING_NCCL_IB_TIMEOUT)
                      : timeout_choose(request->timeout_ms, retries);
    int configured = MAX(request->traffic_class, 0);
    iface->traffic_class = (uint8_t)(class >= 0 ? class : ethernet ? configured : 0);
    iface->service_level = (uint8_t)(level >= 0 ? level : ethernet ? 0 : configured % 16);
    iface->timeout = (uint8_t)(timeout < 32 ? timeout : 0);
    iface->retries = (uint8_t)retries;
    /* A little less than the link has, so that the error can name the route. */
    iface->route_seconds = request->timeout_ms / 1000 * 7 / 8;
    iface->qp_count = (uint32_t)nic_request_number(request, SETTING_NCCL_IB_QPS_PER_CONNECTION);
    iface->pkey_index = (uint16_t)nic_request_number(request, SETTING_NCCL_IB_PKEY);
    iface->flushes_host = nic_request_number(request, SETTING_FERRY_IB_FLUSH_HOST);
}

static struct net_iface *verbs_iface_open(const struct nic_request *request, char *reason)
{
    if (nic_request_number(request, SETTING_NCCL_IB_DISABLE)) {
        snprintf(reason, LIMIT_REASON_BYTES, "NCCL_IB_DISABLE is set");
        errno = ENODEV;
        return NULL;
    }
    struct hca_port_state state;
    struct hca_port *port = hca_port_choose(request, &state, reason);
    struct verbs_domain *domain = port ? domain_get(port, request->job, reason) : NULL;
    if (!domain)
        return NULL;
    struct verbs_iface *iface = must_alloc(sizeof *iface);
    *iface = (struct verbs_iface){.net.domain = domain, .domain = domain, .state = state};
    hca_port_describe(port, &state, &iface->net.nic);
    iface_configure(iface, request);
    return &iface->net;
}

void verbs_iface_hold(const struct verbs_iface *iface)
{
    __atomic_fetch_add(&((struct verbs_iface *)iface)->references, 1, __ATOMIC_RELAXED);
}

void verbs_iface_put(const struct verbs_iface *iface)
{
    struct verbs_iface *own = (struct verbs_iface *)iface;
    if (__atomic_fetch_sub(&own->references, 1, __ATOMIC_ACQ_REL))
        return;
    domain_put(own->domain);
    free(own);
}

static void verbs_iface_close(struct net_iface *iface)
{
    verbs_iface_put(CONTAINER_OF(iface, struct verbs_iface, net));
}

/* Regions do not use relaxed ordering, which could let a signal pass its data. */
static struct net_region *verbs_region_open(struct net_iface *iface, const struct region_request *request,
                                            char *reason)
{
    const struct verbs_domain *domain = iface->domain;
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    uint64_t base = REGION_ORIGIN + request->offset;
    struct ibv_mr *mr = request->address ? ibv_reg_mr_iova2(domain->pd, request->address, request->size, base,
                                                            access | IBV_ACCESS_REMOTE_ATOMIC)
                                         : ibv_reg_dmabuf_mr(domain->pd, request->offset, request->size, base,
                                                             request->fd, access);
    if (!mr) {
        char action[64];
        snprintf(action, sizeof action, "pin %" PRIu64 " KiB of %s memory", request->size >> 10,
                 request->address ? "host" : "GPU");
        verbs_error(reason, domain->port, action);
        return NULL;
    }
    struct verbs_region *region = must_alloc(sizeof *region);
    *region = (struct verbs_region){.net.base = base, .mr = mr};
    struct verbs_rkey rkey = {htole32(mr->rkey), htole32(domain->port->id), htole32(!request->address)};
    memcpy(region->net.packed_rkey, &rkey, sizeof rkey);
    return &region->net;
}

static void verbs_region_close(struct net_region *net)
{
    struct verbs_region *region = CONTAINER_OF(net, struct verbs_region, net);
    ibv_dereg_mr(region->mr);
    free(region);
}

const struct transport transport_verbs = {
    .info = &transport_infos[TRANSPORT_VERBS],
    .nics = hca_ports_describe,
    .iface_open = verbs_iface_open,
    .iface_close = verbs_iface_close,
    .region_open = verbs_region_open,
    .region_close = verbs_region_close,
    .comm_open = verbs_comm_open,
    .comm_close = verbs_comm_close,
    .progress = verbs_progress,
    .arm = verbs_arm,
    .link_open = verbs_link_open,
    .link_close = verbs_link_close,
    .post = verbs_post,
    .on_message = verbs_on_message,
};
