/* The transport over InfiniBand and RoCE: its ifaces, protection domains and memory regions. */
#include "daemon/net/verbs/verbs.h"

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
    for (uint32_t port = 0; port < domain->nic->port_count; port++) {
        if (domain->sink_mrs[port])
            ibv.dereg_mr(domain->sink_mrs[port]);
        if (domain->pds[port])
            ibv.dealloc_pd(domain->pds[port]);
    }
    free(domain->sink);
    free(domain);
}

static bool domain_open_port(struct verbs_domain *domain, uint32_t port, char *reason)
{
    if ((domain->pds[port] = ibv.alloc_pd(domain->nic->ports[port]->device->context)) &&
        (domain->sink_mrs[port] = ibv.reg_mr_iova2(domain->pds[port], domain->sink, sizeof(uint64_t),
                                                   (uintptr_t)domain->sink, IBV_ACCESS_LOCAL_WRITE)))
        return true;
    return verbs_error(reason, domain->nic->ports[port], "make a protection domain");
}

static struct verbs_domain *domain_get(struct verbs_nic *nic, const struct nic_request *request, char *reason)
{
    static uint32_t ids;
    bool atomics = nic_request_number(request, SETTING_FERRY_IB_ATOMICS);
    for (uint32_t port = 0; port < nic->port_count; port++)
        atomics &= nic->ports[port]->device->limits.atomic_cap != IBV_ATOMIC_NONE;
    struct verbs_domain *domain;
    LIST_FOREACH (domain, &nic->domains, entry) {
        if (domain->job == request->job && domain->atomics == atomics) {
            domain->references++;
            return domain;
        }
    }
    domain = must_alloc(sizeof *domain);
    *domain = (struct verbs_domain){.references = 1,
                                    .nic = nic,
                                    .id = ++ids,
                                    .job = request->job,
                                    .atomics = atomics,
                                    .sink = must_alloc(sizeof(uint64_t))};
    LIST_INSERT_HEAD(&nic->domains, domain, entry);
    for (uint32_t port = 0; port < nic->port_count; port++) {
        if (!domain_open_port(domain, port, reason)) {
            domain_put(domain);
            errno = ENETDOWN;
            return NULL;
        }
    }
    return domain;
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
    bool ethernet = iface->states[0].attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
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
    iface->relaxes = nic_request_number(request, SETTING_NCCL_IB_PCI_RELAXED_ORDERING);
    iface->negotiates_ece = nic_request_number(request, SETTING_NCCL_IB_ECE_ENABLE);
}

static struct net_iface *verbs_iface_open(const struct nic_request *request, char *reason)
{
    if (nic_request_number(request, SETTING_NCCL_IB_DISABLE)) {
        snprintf(reason, LIMIT_REASON_BYTES, "NCCL_IB_DISABLE is set");
        errno = ENODEV;
        return NULL;
    }
    struct verbs_iface chosen = {0};
    struct verbs_nic *nic = verbs_nic_choose(request, &chosen, reason);
    if (!nic || !(chosen.net.domain = chosen.domain = domain_get(nic, request, reason)))
        return NULL;
    struct verbs_iface *iface = must_alloc(sizeof *iface);
    *iface = chosen;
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

static void verbs_region_close(struct net_region *net)
{
    struct verbs_region *region = CONTAINER_OF(net, struct verbs_region, net);
    for (uint32_t port = 0; port < MAX_PORTS && region->mrs[port]; port++)
        ibv.dereg_mr(region->mrs[port]);
    free(region);
}

/* Signals lie in strictly ordered regions, and PCIe lets no write to those pass an earlier relaxed one. */
static struct net_region *verbs_region_open(struct net_iface *iface, const struct region_request *request,
                                            char *reason)
{
    const struct verbs_domain *domain = iface->domain;
    struct verbs_rkey rkey = {.domain_id = domain->id,
                              .needs_flush = !request->address && !request->ordered,
                              .takes_atomics = request->address && domain->atomics,
                              .relaxed = request->relaxed};
    bool relaxed = request->relaxed && CONTAINER_OF(iface, struct verbs_iface, net)->relaxes;
    unsigned access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                      (rkey.takes_atomics ? IBV_ACCESS_REMOTE_ATOMIC : 0) |
                      (relaxed ? IBV_ACCESS_RELAXED_ORDERING : 0);
    struct verbs_region *region = must_alloc(sizeof *region);
    uint64_t base = region->net.base = REGION_ORIGIN + request->offset;
    for (uint32_t port = 0; port < domain->nic->port_count; port++) {
        struct ibv_pd *pd = domain->pds[port];
        region->mrs[port] =
            request->address
                ? ibv.reg_mr_iova2(pd, request->address, request->size, base, access)
                : ibv.reg_dmabuf_mr(pd, request->offset, request->size, base, request->fd, (int)access);
        if (!region->mrs[port]) {
            char action[64];
            snprintf(action, sizeof action, "pin %" PRIu64 " KiB of %s memory", request->size >> 10,
                     request->address ? "host" : "GPU");
            verbs_error(reason, domain->nic->ports[port], action);
            verbs_region_close(&region->net);
            return NULL;
        }
        rkey.keys[port] = region->mrs[port]->rkey;
    }
    memcpy(region->net.packed_rkey, &rkey, sizeof rkey);
    return &region->net;
}

const struct transport transport_verbs = {
    .info = &transport_infos[TRANSPORT_VERBS],
    .marks = true,
    .nics = verbs_nics_describe,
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
