/* Opens a rank's domain and endpoint, and registers memory with them. */
#include <errno.h>
#include <inttypes.h>
#include <rdma/fi_cm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/random.h>
#include <unistd.h>

#include "daemon/base/daemon.h"
#include "daemon/net/libfabric/libfabric.h"

/* A region's addresses are its offsets in its file plus this, so overlapping regions share them. */
#define REGION_ORIGIN (UINT64_C(1) << 40)

/* What libfabric has added since 1.17, the oldest whose headers must do. */
#define MR_DMABUF (UINT64_C(1) << 40)

struct mr_dmabuf {
    int fd;
    uint64_t offset;
    size_t len;
    void *base_addr;
};

struct mr_attributes {
    struct fi_mr_attr known;
    void *hmem_data;
};

enum { BUFFER_BYTES = (FABRIC_RECEIVES + FABRIC_TRANSMITS) * FABRIC_MESSAGE_BYTES, KEY_ATTEMPTS = 8 };

static bool call_succeeds(const struct fabric_iface *iface, int result, const char *action, char *reason)
{
    if (result)
        snprintf(reason, LIMIT_REASON_BYTES, "libfabric cannot %.48s on %.48s: %.48s%s", action,
                 iface->net.nic.name, libfabric.strerror(-result),
                 result == -FI_ENOMEM ? "; check the daemon's limit on locked memory (RLIMIT_MEMLOCK)" : "");
    return !result;
}

/* Regions. */

static int mr_register(struct fabric_region *region)
{
    const struct region_request *request = &region->request;
    struct iovec range = {request->address, request->size};
    struct mr_dmabuf dmabuf = {request->fd, request->offset, request->size, (void *)REGION_ORIGIN};
    struct mr_attributes attributes = {.known = {.mr_iov = request->address ? &range : (void *)&dmabuf,
                                                 .iov_count = 1,
                                                 .access = region->access,
                                                 .requested_key = region->key}};
    struct fid_mr *mr;
    int result =
        fi_mr_regattr(region->iface->domain, &attributes.known, request->address ? 0 : MR_DMABUF, &mr);
    region->mr = result ? NULL : mr;
    region->descriptor = result ? NULL : fi_mr_desc(mr);
    return result;
}

/* A key is all that guards a region, so it is random unless the provider chooses it. */
static int mr_register_anew(struct fabric_region *region)
{
    size_t key_size = MIN(region->iface->info->domain_attr->mr_key_size, sizeof(uint64_t));
    int result = -FI_ENOKEY;
    for (int attempt = 0; result == -FI_ENOKEY && attempt < KEY_ATTEMPTS; attempt++) {
        must(getrandom(&region->key, key_size, 0) == (ssize_t)key_size);
        result = mr_register(region);
    }
    return result;
}

static int mr_bind(struct fabric_region *region)
{
    int result = fi_mr_bind(region->mr, &region->iface->endpoint->fid, 0);
    return result ? result : fi_mr_enable(region->mr);
}

static bool regions_are_bound(const struct fabric_iface *iface)
{
    return iface->info->domain_attr->mr_mode & FI_MR_ENDPOINT;
}

static bool keys_are_own(const struct fabric_iface *iface)
{
    return !(iface->info->domain_attr->mr_mode & FI_MR_PROV_KEY);
}

/* A region that is bound is closed under the lock, since it keeps its endpoint from closing. */
static void fabric_region_close(struct net_region *net)
{
    struct fabric_region *region = CONTAINER_OF(net, struct fabric_region, net);
    struct fabric_iface *iface = region->iface;
    bool bound = regions_are_bound(iface);
    pthread_mutex_lock(&iface->lock);
    LIST_REMOVE(region, entry);
    if (bound && region->mr)
        fi_close(&region->mr->fid);
    pthread_mutex_unlock(&iface->lock);
    if (!bound)
        fi_close(&region->mr->fid);
    free(region);
}

/* Without an endpoint, a region waits for the next to be bound. */
static struct fabric_region *region_new(struct fabric_iface *iface, const struct region_request *request,
                                        uint64_t access, char *reason)
{
    char action[64];
    snprintf(action, sizeof action, "pin %" PRIu64 " KiB of %s memory", request->size >> 10,
             request->address ? "host" : "GPU");
    uint64_t base = REGION_ORIGIN + request->offset,
             start = request->address ? (uintptr_t)request->address : base;
    struct fabric_region *region = must_alloc(sizeof *region);
    *region = (struct fabric_region){.net.base = base, .iface = iface, .request = *request, .access = access};
    if (!call_succeeds(iface, mr_register_anew(region), action, reason)) {
        free(region);
        return NULL;
    }
    pthread_mutex_lock(&iface->lock);
    int result = regions_are_bound(iface) && iface->endpoint ? mr_bind(region) : 0;
    struct fabric_rkey rkey = {.key = keys_are_own(iface) ? region->key : fi_mr_key(region->mr),
                               .shift =
                                   (iface->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? start : 0) - base,
                               .on_gpu = !request->address,
                               .needs_flush = !request->address && !request->ordered,
                               .relaxed = request->relaxed};
    memcpy(region->net.packed_rkey, &rkey, sizeof rkey);
    LIST_INSERT_HEAD(&iface->regions, region, entry);
    pthread_mutex_unlock(&iface->lock);
    if (call_succeeds(iface, result, action, reason))
        return region;
    fabric_region_close(&region->net);
    return NULL;
}

static struct net_region *fabric_region_open(struct net_iface *net, const struct region_request *request,
                                             char *reason)
{
    struct fabric_iface *iface = CONTAINER_OF(net, struct fabric_iface, net);
    if (!request->address && !net->nic.reaches_gpu) {
        snprintf(reason, LIMIT_REASON_BYTES, "%s takes no dma-bufs", net->nic.name);
        return NULL;
    }
    struct fabric_region *region =
        region_new(iface, request, FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE, reason);
    return region ? &region->net : NULL;
}

/* Endpoints. */

void fabric_endpoint_close(struct fabric_iface *iface)
{
    pthread_mutex_lock(&iface->lock);
    struct fabric_region *region;
    LIST_FOREACH (region, &iface->regions, entry) {
        if (region->mr && regions_are_bound(iface)) {
            fi_close(&region->mr->fid);
            region->mr = NULL;
        }
    }
    if (iface->endpoint)
        fi_close(&iface->endpoint->fid);
    iface->endpoint = NULL;
    pthread_mutex_unlock(&iface->lock);
}

/* Older versions of efa have nothing to wait on, and are polled. */
static int cq_open(struct fabric_iface *iface)
{
    struct fi_cq_attr attributes = {.size = (size_t)2 * (FABRIC_RECEIVES + FABRIC_TRANSMITS),
                                    .format = FI_CQ_FORMAT_MSG,
                                    .wait_obj = FI_WAIT_FD};
    if (fi_cq_open(iface->domain, &attributes, &iface->cq, NULL) == 0)
        return 0;
    attributes.wait_obj = FI_WAIT_NONE;
    return fi_cq_open(iface->domain, &attributes, &iface->cq, NULL);
}

static int endpoint_open(struct fabric_iface *iface)
{
    int result;
    if ((result = fi_av_open(iface->domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &iface->av, NULL)) ||
        (result = cq_open(iface)) ||
        (result = fi_endpoint(iface->domain, iface->info, &iface->endpoint, NULL)) ||
        (result = fi_ep_bind(iface->endpoint, &iface->av->fid, 0)) ||
        (result = fi_ep_bind(iface->endpoint, &iface->cq->fid, FI_TRANSMIT | FI_RECV)))
        return result;
    iface->address_size = sizeof iface->address - 1;
    if ((result = fi_enable(iface->endpoint)) ||
        (result = fi_getname(&iface->endpoint->fid, iface->address, &iface->address_size)))
        return result;
    if (fi_control(&iface->cq->fid, FI_GETWAIT, &iface->watch.fd))
        iface->watch.fd = -1;
    if (iface->net.nic.reaches_gpu && fi_av_insert(iface->av, iface->address, 1, &iface->self, 0, NULL) != 1)
        return -FI_EADDRNOTAVAIL;
    return iface->info->ep_attr->max_msg_size < FABRIC_MESSAGE_BYTES ? -FI_EMSGSIZE : 0;
}

/* The provider's queues bound the operations, so that it never overruns its completion queue. */
static void ops_reset(struct fabric_iface *iface)
{
    SLIST_INIT(&iface->unposted);
    SLIST_INIT(&iface->spare);
    size_t receives = MIN(iface->info->rx_attr->size, (size_t)FABRIC_RECEIVES);
    size_t transmits = MIN(iface->info->tx_attr->size, (size_t)FABRIC_TRANSMITS);
    for (size_t i = 0; i < receives + transmits; i++) {
        struct fabric_op *op = &iface->ops[i];
        *op =
            (struct fabric_op){.receives = i < receives, .buffer = iface->buffers + i * FABRIC_MESSAGE_BYTES};
        if (op->receives)
            SLIST_INSERT_HEAD(&iface->unposted, op, entry);
        else
            SLIST_INSERT_HEAD(&iface->spare, op, entry);
    }
}

static bool ops_prepare(struct fabric_iface *iface, char *reason)
{
    must((iface->buffers = aligned_alloc((size_t)getpagesize(), BUFFER_BYTES)));
    ops_reset(iface);
    struct region_request request = {.address = iface->buffers, .size = BUFFER_BYTES};
    return (iface->buffer_region =
                region_new(iface, &request, FI_SEND | FI_RECV | FI_READ | FI_WRITE, reason));
}

static void queues_close(struct fabric_iface *iface)
{
    if (iface->cq)
        fi_close(&iface->cq->fid);
    if (iface->av)
        fi_close(&iface->av->fid);
    iface->cq = NULL;
    iface->av = NULL;
}

/* Under the lock. Only host memory is ever bound. */
static int regions_bind(struct fabric_iface *iface)
{
    int result = 0;
    for (struct fabric_region *region = LIST_FIRST(&iface->regions); region && !result;
         region = LIST_NEXT(region, entry))
        if (region->mr || !(result = mr_register(region)))
            result = mr_bind(region);
    return result;
}

/* The old completion queue may still name operations. */
void fabric_endpoint_reopen(struct fabric_iface *iface)
{
    if (regions_are_bound(iface) && !keys_are_own(iface))
        return;
    queues_close(iface);
    ops_reset(iface);
    pthread_mutex_lock(&iface->lock);
    bool failed = endpoint_open(iface) || (regions_are_bound(iface) && regions_bind(iface));
    pthread_mutex_unlock(&iface->lock);
    if (failed)
        fabric_endpoint_close(iface);
}

static void fabric_iface_close(struct net_iface *net)
{
    struct fabric_iface *iface = CONTAINER_OF(net, struct fabric_iface, net);
    fabric_endpoint_close(iface);
    if (iface->buffer_region)
        fabric_region_close(&iface->buffer_region->net);
    queues_close(iface);
    if (iface->domain)
        fi_close(&iface->domain->fid);
    if (iface->fabric)
        fi_close(&iface->fabric->fid);
    libfabric.freeinfo(iface->info);
    table_free(&iface->connections);
    pthread_mutex_destroy(&iface->lock);
    free(iface->buffers);
    free(iface);
}

static struct net_iface *fabric_iface_open(const struct nic_request *request, char *reason)
{
    static uint32_t ids;
    struct net_iface net = {0};
    struct fi_info *info = fabric_nic_choose(request, &net, reason);
    if (!info)
        return NULL;
    struct fabric_iface *iface = must_alloc(sizeof *iface);
    iface->net = net;
    iface->net.domain = iface;
    iface->id = ++ids;
    iface->info = info;
    pthread_mutex_init(&iface->lock, NULL);
    TAILQ_INIT(&iface->active);
    if (call_succeeds(iface, libfabric.fabric(info->fabric_attr, &iface->fabric, NULL), "open a fabric",
                      reason) &&
        call_succeeds(iface, fi_domain(iface->fabric, info, &iface->domain, NULL), "open a domain", reason) &&
        call_succeeds(iface, endpoint_open(iface), "open an endpoint", reason) && ops_prepare(iface, reason))
        return &iface->net;
    fabric_iface_close(&iface->net);
    errno = ENETDOWN;
    return NULL;
}

const struct transport transport_libfabric = {
    .info = &transport_infos[TRANSPORT_LIBFABRIC],
    .marks = true,
    .nics = fabric_nics,
    .iface_open = fabric_iface_open,
    .iface_close = fabric_iface_close,
    .region_open = fabric_region_open,
    .region_close = fabric_region_close,
    .comm_open = fabric_comm_open,
    .comm_close = fabric_comm_close,
    .progress = fabric_progress,
    .arm = fabric_arm,
    .link_open = fabric_link_open,
    .link_close = fabric_link_close,
    .post = fabric_post,
    .acks_are_sent = fabric_link_finish,
    .on_message = fabric_on_message,
};
