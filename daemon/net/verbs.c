/* The transport over InfiniBand and RoCE: its ports, protection domains and memory regions. */
#include "daemon/net/verbs.h"

#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/daemon.h"
#include "ipc/log.h"

/* Peers know a region by its offset in its file, plus this. They learn none of the daemon's addresses, and
 * regions that overlap in memory overlap in their addresses too. */
#define REGION_ORIGIN (UINT64_C(1) << 40)

static void domain_put(struct domain *domain)
{
    if (--domain->references)
        return;
    LIST_REMOVE(domain, link);
    if (domain->sink_region)
        ibv_dereg_mr(domain->sink_region);
    if (domain->idle)
        ibv_destroy_cq(domain->idle);
    if (domain->pd)
        ibv_dealloc_pd(domain->pd);
    free(domain->sink);
    free(domain);
}

static struct domain *domain_get(struct jack *jack, uint64_t job, char *fault)
{
    struct domain *domain;
    LIST_FOREACH (domain, &jack->domains, link) {
        if (domain->job == job) {
            domain->references++;
            return domain;
        }
    }
    struct ibv_context *context = jack->device->context;
    domain = must_alloc(sizeof *domain);
    *domain =
        (struct domain){.references = 1, .jack = jack, .job = job, .sink = must_alloc(sizeof(uint64_t))};
    LIST_INSERT_HEAD(&jack->domains, domain, link);
    if ((domain->pd = ibv_alloc_pd(context)) && (domain->idle = ibv_create_cq(context, 1, NULL, NULL, 0)) &&
        (domain->sink_region =
             ibv_reg_mr(domain->pd, domain->sink, sizeof(uint64_t), IBV_ACCESS_LOCAL_WRITE)))
        return domain;
    verbs_fault(fault, jack, "make a protection domain");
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
static void port_tune(struct verbs_port *port, const struct port_request *request)
{
    bool ethernet = port->state.attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
    int class = port_number(request, SETTING_NCCL_IB_TC), level = port_number(request, SETTING_NCCL_IB_SL);
    int retries = MIN(port_number(request, SETTING_NCCL_IB_RETRY_CNT), 7);
    int timeout = port_setting(request, "NCCL_IB_TIMEOUT") ? port_number(request, SETTING_NCCL_IB_TIMEOUT)
                                                           : timeout_choose(request->timeout_ms, retries);
    int configured = MAX(request->traffic_class, 0);
    port->traffic_class = (uint8_t)(class >= 0 ? class : ethernet ? configured : 0);
    port->service_level = (uint8_t)(level >= 0 ? level : ethernet ? 0 : configured % 16);
    port->timeout = (uint8_t)(timeout < 32 ? timeout : 0);
    port->retries = (uint8_t)retries;
    /* A little less than the link has, so that the error can name the route. */
    port->route_seconds = request->timeout_ms / 1000 * 7 / 8;
    port->pairs = (uint32_t)port_number(request, SETTING_NCCL_IB_QPS_PER_CONNECTION);
    port->pkey_index = (uint16_t)port_number(request, SETTING_NCCL_IB_PKEY);
    port->flushes_host = port_number(request, SETTING_FERRY_IB_FLUSH_HOST);
}

static struct port *verbs_port_open(const struct port_request *request, char *fault)
{
    if (port_number(request, SETTING_NCCL_IB_DISABLE)) {
        snprintf(fault, LIMIT_REASON_BYTES, "NCCL_IB_DISABLE is set");
        errno = ENODEV;
        return NULL;
    }
    struct jack_state state;
    struct jack *jack = jack_choose(request, &state, fault);
    struct domain *domain = jack ? domain_get(jack, request->job, fault) : NULL;
    if (!domain)
        return NULL;
    struct verbs_port *port = must_alloc(sizeof *port);
    *port = (struct verbs_port){.port.domain = domain, .domain = domain, .state = state};
    jack_describe(jack, &state, &port->port.nic);
    port_tune(port, request);
    return &port->port;
}

void port_hold(const struct verbs_port *port)
{
    __atomic_fetch_add(&((struct verbs_port *)port)->holds, 1, __ATOMIC_RELAXED);
}

void port_put(const struct verbs_port *port)
{
    struct verbs_port *own = (struct verbs_port *)port;
    if (__atomic_fetch_sub(&own->holds, 1, __ATOMIC_ACQ_REL))
        return;
    domain_put(own->domain);
    free(own);
}

static void verbs_port_close(struct port *port)
{
    port_put(CONTAINER_OF(port, struct verbs_port, port));
}

/* No region has relaxed ordering, with which a signal could pass its data. */
static struct net_region *verbs_region_open(struct port *port, const struct region_request *request,
                                            char *fault)
{
    const struct domain *domain = port->domain;
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    uint64_t base = REGION_ORIGIN + request->offset;
    struct ibv_mr *mr = request->address ? ibv_reg_mr_iova2(domain->pd, request->address, request->size, base,
                                                            access | IBV_ACCESS_REMOTE_ATOMIC)
                                         : ibv_reg_dmabuf_mr(domain->pd, request->offset, request->size, base,
                                                             request->fd, access);
    if (!mr) {
        char deed[64];
        snprintf(deed, sizeof deed, "pin %" PRIu64 " KiB of %s memory", request->size >> 10,
                 request->address ? "host" : "GPU");
        verbs_fault(fault, domain->jack, deed);
        return NULL;
    }
    struct verbs_region *region = must_alloc(sizeof *region);
    *region = (struct verbs_region){.net.base = base, .mr = mr};
    struct token token = {htole32(mr->rkey), htole32(domain->jack->id), htole32(!request->address)};
    memcpy(region->net.token, &token, sizeof token);
    return &region->net;
}

static void verbs_region_close(struct net_region *net)
{
    struct verbs_region *region = CONTAINER_OF(net, struct verbs_region, net);
    ibv_dereg_mr(region->mr);
    free(region);
}

const struct transport transport_verbs = {
    .name = "verbs",
    .adds_within_node = true,
    .bypasses_daemon = true,
    .nics = jacks_describe,
    .port_open = verbs_port_open,
    .port_close = verbs_port_close,
    .region_open = verbs_region_open,
    .region_close = verbs_region_close,
    .mesh_open = verbs_mesh_open,
    .mesh_close = verbs_mesh_close,
    .progress = verbs_progress,
    .doze = verbs_doze,
    .link_open = verbs_link_open,
    .link_close = verbs_link_close,
    .post = verbs_post,
    .heard = verbs_heard,
};
