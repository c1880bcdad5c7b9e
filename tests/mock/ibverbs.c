/* The mock libibverbs. Keys and QP numbers are never used again, so that a stale one fails. */
#pragma GCC visibility push(default)
#include <infiniband/verbs.h>
#pragma GCC visibility pop

#include <arpa/inet.h>
#include <assert.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#include "tests/mock/ibverbs.h"

enum { MAX_OBJECTS = 2048, MAX_WRITES = 1024, ECE_VENDOR = 0x15b3 };

/* A write that a NIC has acknowledged, and that has not reached memory. */
struct posted_write {
    char *to, *bytes;
    size_t size;
    bool relaxed;   /* it may pass earlier writes */
    bool unordered; /* later writes to host memory may pass it */
};

static struct device {
    struct verbs_context verbs;
    struct ibv_device ibv;
    struct mock_nic *nic;
    size_t write_count;
    struct posted_write writes[MAX_WRITES];
} devices[16];

static struct mr {
    struct ibv_mr ibv; /* `addr` is NULL once it is deregistered */
    uint64_t iova;
    unsigned access;
    bool on_gpu;
} mrs[MAX_OBJECTS];

struct cq {
    struct ibv_cq ibv;
    unsigned first, end;
    struct ibv_wc entries[];
};

struct request {
    struct ibv_send_wr wr;
    struct ibv_sge sge;
    char inlined[64];
    bool done;
    enum ibv_wc_status status;
};

static struct qp {
    struct ibv_qp ibv;
    struct ibv_qp_attr receive;
    uint16_t pkey_index;
    bool has_ece;
    uint32_t ece_options, depth, first, end;
    struct request *requests;
} qps[MAX_OBJECTS];

static size_t device_count;
static _Atomic size_t mr_count, qp_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* for QPs' states, which other threads change */

static struct device *device_of(struct ibv_context *context)
{
    return (struct device *)verbs_get_ctx(context);
}

static union ibv_gid gid_at(const struct mock_nic *nic, unsigned index)
{
    union ibv_gid gid = {0};
    if (index < MOCK_GIDS && nic->gids[index])
        inet_pton(AF_INET6, nic->gids[index], &gid);
    return gid;
}

/* PCIe. */

static void write_land(struct device *device, size_t index)
{
    struct posted_write *write = &device->writes[index];
    memcpy(write->to, write->bytes, write->size);
    free(write->bytes);
    memmove(write, write + 1, (--device->write_count - index) * sizeof *write);
}

/* Lands the writes that a read cannot pass, or else those that a strict write to host memory cannot. */
static void writes_push(struct device *device, bool all)
{
    for (size_t index = 0; index < device->write_count;)
        if (all || !device->writes[index].unordered)
            write_land(device, index);
        else
            index++;
}

static void write_post(const struct mr *mr, char *to, const char *from, size_t size)
{
    struct device *device = device_of(mr->ibv.context);
    if (device->write_count == MAX_WRITES)
        write_land(device, 0);
    device->writes[device->write_count++] = (struct posted_write){to, memcpy(malloc(size), from, size), size,
                                                                  mr->access & IBV_ACCESS_RELAXED_ORDERING,
                                                                  mr->on_gpu && !device->nic->gpu_orders};
}

static bool write_step(struct device *device, uint64_t random)
{
    if (!device->write_count || device->nic->congested)
        return false;
    size_t index = random % device->write_count;
    for (size_t earlier = index; earlier-- > 0;)
        if (!device->writes[index].relaxed &&
            (device->writes[index].unordered || !device->writes[earlier].unordered))
            index = earlier;
    write_land(device, index);
    return true;
}

/* The fabric. */

static bool path_leads(const struct qp *from, const struct qp *to)
{
    const struct ibv_ah_attr *path = &from->receive.ah_attr;
    const struct mock_nic *near = device_of(from->ibv.context)->nic, *far = device_of(to->ibv.context)->nic;
    union ibv_gid source = gid_at(near, path->grh.sgid_index),
                  target = gid_at(far, to->receive.ah_attr.grh.sgid_index);
    bool routed = near->ethernet || memcmp(source.raw + 6, target.raw + 6, 2) != 0;
    if (!routed)
        return path->dlid == far->lid;
    return path->is_global && memcmp(path->grh.dgid.raw, target.raw, sizeof target.raw) == 0 &&
           (near->ethernet ? source.raw[11] == target.raw[11] /* both or neither are IPv4 */
                           : path->dlid == (target.raw[4] << 8 | target.raw[5]));
}

static char *key_resolve(const struct qp *qp, uint32_t key, uint64_t address, size_t size, unsigned access)
{
    const struct mr *mr = &mrs[key % MAX_OBJECTS];
    bool fits = mr->ibv.addr && mr->ibv.pd == qp->ibv.pd && (mr->access & access) == access &&
                address >= mr->iova && address - mr->iova + size <= mr->ibv.length;
    return fits ? (char *)mr->ibv.addr + (address - mr->iova) : NULL;
}

static enum ibv_wc_status request_run(const struct qp *qp, const struct request *request)
{
    const struct ibv_send_wr *wr = &request->wr;
    const struct qp *peer = &qps[qp->receive.dest_qp_num];
    if ((peer->ibv.state != IBV_QPS_RTR && peer->ibv.state != IBV_QPS_RTS) ||
        peer->pkey_index != qp->pkey_index || peer->receive.dest_qp_num != qp->ibv.qp_num ||
        !path_leads(qp, peer) || !path_leads(peer, qp))
        return IBV_WC_RETRY_EXC_ERR;
    if (!wr->num_sge)
        return IBV_WC_SUCCESS;
    bool adds = wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD, reads = wr->opcode == IBV_WR_RDMA_READ;
    uint32_t size = request->sge.length, rkey = adds ? wr->wr.atomic.rkey : wr->wr.rdma.rkey;
    char *local = wr->send_flags & IBV_SEND_INLINE
                      ? (char *)request->inlined
                      : key_resolve(qp, request->sge.lkey, request->sge.addr, size, 0);
    char *remote = key_resolve(peer, rkey, wr->wr.rdma.remote_addr, size,
                               adds    ? IBV_ACCESS_REMOTE_ATOMIC
                               : reads ? IBV_ACCESS_REMOTE_READ
                                       : IBV_ACCESS_REMOTE_WRITE);
    if (!local || !remote)
        return local ? IBV_WC_REM_ACCESS_ERR : IBV_WC_LOC_PROT_ERR;
    if (adds || reads)
        writes_push(device_of(peer->ibv.context), mrs[rkey].on_gpu);
    if (adds)
        *(uint64_t *)remote += wr->wr.atomic.compare_add;
    else if (reads)
        write_post(&mrs[request->sge.lkey], local, remote, size);
    else
        write_post(&mrs[rkey], remote, local, size);
    return IBV_WC_SUCCESS;
}

/* After an error, every request gives a completion. */
static void request_complete(struct qp *qp)
{
    const struct request *request = &qp->requests[qp->first++ % qp->depth];
    struct cq *cq = (struct cq *)qp->ibv.send_cq;
    if (request->status == IBV_WC_SUCCESS && !(request->wr.send_flags & IBV_SEND_SIGNALED))
        return;
    assert(cq->end - cq->first < (unsigned)cq->ibv.cqe);
    if (request->wr.opcode != IBV_WR_RDMA_WRITE)
        writes_push(device_of(qp->ibv.context), false);
    cq->entries[cq->end++ % (unsigned)cq->ibv.cqe] =
        (struct ibv_wc){.wr_id = request->wr.wr_id, .status = request->status};
}

static bool qp_is_cut_off(const struct qp *qp)
{
    struct ibv_context *far = qps[qp->receive.dest_qp_num].ibv.context;
    return device_of(qp->ibv.context)->nic->down || (far && device_of(far)->nic->down);
}

/* The responder has received, and still executes, whatever a later request has passed. No ack comes back. */
static void qp_cut_off(struct qp *qp)
{
    uint32_t received = qp->end;
    while (received != qp->first && !qp->requests[(received - 1) % qp->depth].done)
        received--;
    for (uint32_t at = qp->first; at != qp->end; at++) {
        struct request *request = &qp->requests[at % qp->depth];
        if (at < received && !request->done)
            request_run(qp, request);
        request->done = true;
        request->status = at == qp->first ? IBV_WC_RETRY_EXC_ERR : IBV_WC_WR_FLUSH_ERR;
    }
    qp->ibv.state = IBV_QPS_ERR;
}

/* A write without a fence may pass reads and atomics. */
static bool qp_step(struct qp *qp, bool passes)
{
    if (qp->first == qp->end)
        return false;
    if (qp->ibv.state == IBV_QPS_RTS && qp_is_cut_off(qp))
        qp_cut_off(qp);
    struct request *request = &qp->requests[qp->first % qp->depth];
    if (request->done) {
        request_complete(qp);
        return true;
    }
    for (uint32_t at = qp->first; passes && at != qp->end; at++) {
        struct request *later = &qp->requests[at % qp->depth];
        if (later->done)
            continue;
        passes = later->wr.opcode != IBV_WR_RDMA_WRITE && !(later->wr.send_flags & IBV_SEND_FENCE);
        if (!passes && !(later->wr.send_flags & IBV_SEND_FENCE))
            request = later;
    }
    request->done = true;
    request->status = qp->ibv.state == IBV_QPS_RTS ? request_run(qp, request) : IBV_WC_WR_FLUSH_ERR;
    if (request->status != IBV_WC_SUCCESS)
        qp->ibv.state = IBV_QPS_ERR;
    return true;
}

bool mock_step(uint64_t random)
{
    bool moved = random % 8 == 0 && write_step(&devices[(random >> 3) % device_count], random >> 16);
    pthread_mutex_lock(&lock);
    for (size_t i = 0, count = qp_count; i < count && !moved; i++)
        moved = qp_step(&qps[((random >> 16) + i) % count], random & 8);
    pthread_mutex_unlock(&lock);
    for (size_t i = 0; i < device_count && !moved; i++)
        moved = write_step(&devices[i], random >> 16);
    return moved;
}

/* Devices. */

static int port_query(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attributes,
                      size_t size)
{
    enum { SPEED_EX_OFFSET = 52 };
    const struct mock_nic *nic = device_of(context)->nic;
    *attributes = (struct ibv_port_attr){.state = port == 1 ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
                                         .max_mtu = IBV_MTU_4096,
                                         .active_mtu = IBV_MTU_4096,
                                         .gid_tbl_len = MOCK_GIDS,
                                         .lid = nic->lid,
                                         .active_width = 2,
                                         .active_speed = 64,
                                         .link_layer = nic->ethernet ? IBV_LINK_LAYER_ETHERNET
                                                                     : IBV_LINK_LAYER_INFINIBAND};
    if (size >= SPEED_EX_OFFSET + sizeof nic->speed_ex)
        memcpy((char *)attributes + SPEED_EX_OFFSET, &nic->speed_ex, sizeof nic->speed_ex);
    return 0;
}

static int send_post(struct ibv_qp *ibv, struct ibv_send_wr *wr, struct ibv_send_wr **refused)
{
    struct qp *qp = (struct qp *)ibv;
    struct mock_nic *nic = device_of(ibv->context)->nic;
    for (; (*refused = wr); wr = wr->next) {
        bool adds = wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD, inlined = wr->send_flags & IBV_SEND_INLINE;
        if (ibv->state < IBV_QPS_RTS || qp->end - qp->first == qp->depth || (adds && nic->lacks_atomics) ||
            (inlined && wr->sg_list->length > sizeof qp->requests->inlined))
            return EINVAL;
        struct request *request = &qp->requests[qp->end++ % qp->depth];
        *request = (struct request){.wr = *wr, .sge = *wr->sg_list};
        if (inlined)
            memcpy(request->inlined, (void *)(uintptr_t)request->sge.addr, request->sge.length);
        nic->bytes_written += wr->opcode == IBV_WR_RDMA_WRITE ? request->sge.length : 0;
        nic->reads += wr->opcode == IBV_WR_RDMA_READ;
        nic->atomics += adds;
        nic->fences += !!(wr->send_flags & IBV_SEND_FENCE);
    }
    return 0;
}

static int cq_poll(struct ibv_cq *ibv, int max, struct ibv_wc *completions)
{
    struct cq *cq = (struct cq *)ibv;
    int count = 0;
    while (count < max && cq->first != cq->end)
        completions[count++] = cq->entries[cq->first++ % (unsigned)ibv->cqe];
    return count;
}

void mock_nic_add(struct mock_nic *nic, const char *sysfs)
{
    struct device *device = &devices[device_count++];
    device->nic = nic;
    device->ibv.transport_type = IBV_TRANSPORT_IB;
    snprintf(device->ibv.name, sizeof device->ibv.name, "%s", nic->name);
    snprintf(device->ibv.ibdev_path, sizeof device->ibv.ibdev_path, "%s/class/infiniband/%s", sysfs,
             nic->name);
    device->verbs.query_port = port_query;
    device->verbs.context = (struct ibv_context){.device = &device->ibv,
                                                 .ops = {.post_send = send_post, .poll_cq = cq_poll},
                                                 .async_fd = eventfd(0, EFD_CLOEXEC),
                                                 .abi_compat = __VERBS_ABI_IS_EXTENDED};
}

struct ibv_device **ibv_get_device_list(int *num_devices)
{
    struct ibv_device **list = calloc(device_count + 1, sizeof(struct ibv_device *));
    (void)num_devices;
    for (size_t i = 0; i < device_count; i++)
        list[i] = &devices[i].ibv;
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
    free((void *)list);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    return &((struct device *)((char *)device - offsetof(struct device, ibv)))->verbs.context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
    *device_attr = (struct ibv_device_attr){
        .phys_port_cnt = 1,
        .max_qp_rd_atom = 16,
        .max_qp_init_rd_atom = 16,
        .atomic_cap = device_of(context)->nic->lacks_atomics ? IBV_ATOMIC_NONE : IBV_ATOMIC_HCA};
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t max_entries,
                             uint32_t flags, size_t entry_size)
{
    const struct mock_nic *nic = device_of(context)->nic;
    ssize_t count = 0;
    assert(!flags && max_entries >= MOCK_GIDS && entry_size == sizeof *entries);
    for (unsigned index = 0; index < MOCK_GIDS; index++)
        if (nic->gids[index])
            entries[count++] = (struct ibv_gid_entry){
                gid_at(nic, index), index, 1, nic->ethernet ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_IB, 0};
    return count;
}

const char *ibv_wc_status_str(enum ibv_wc_status status)
{
    return status == IBV_WC_RETRY_EXC_ERR ? "transport retry counter exceeded" : "another error";
}

/* Memory. */

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    return memcpy(malloc(sizeof(struct ibv_pd)), &(struct ibv_pd){.context = context}, sizeof(struct ibv_pd));
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    free(pd);
    return 0;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access)
{
    struct mock_nic *nic = device_of(pd->context)->nic;
    if (nic->lacks_atomics && (access & IBV_ACCESS_REMOTE_ATOMIC))
        return errno = EINVAL, NULL;
    uint32_t key = (uint32_t)++mr_count;
    assert(key < MAX_OBJECTS);
    mrs[key] = (struct mr){{pd->context, pd, addr, length, 0, key, key}, iova, access, false};
    nic->mrs++;
    nic->relaxed_mrs += !!(access & IBV_ACCESS_RELAXED_ORDERING);
    return &mrs[key].ibv;
}

/* A memfd stands for the dma-buf. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd,
                                 int access)
{
    void *pages = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)offset);
    struct ibv_mr *mr =
        pages == MAP_FAILED ? NULL : ibv_reg_mr_iova2(pd, pages, length, iova, (unsigned)access);
    if (mr)
        ((struct mr *)mr)->on_gpu = true;
    return mr;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    writes_push(device_of(mr->context), true);
    device_of(mr->context)->nic->mrs--;
    mr->addr = NULL;
    return 0;
}

/* Queues. Destroying a QP leaves its completions in the CQ, as Soft-RoCE does. */

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    struct ibv_comp_channel *channel = malloc(sizeof *channel);
    *channel = (struct ibv_comp_channel){.context = context, .fd = eventfd(0, EFD_CLOEXEC)};
    return channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    close(channel->fd);
    free(channel);
    return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int comp_vector)
{
    struct cq *cq = calloc(1, sizeof *cq + (size_t)cqe * sizeof *cq->entries);
    (void)comp_vector;
    cq->ibv = (struct ibv_cq){.context = context, .channel = channel, .cq_context = cq_context, .cqe = cqe};
    device_of(context)->nic->cqs++;
    return &cq->ibv;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    for (size_t i = 0; i < qp_count; i++)
        assert(qps[i].ibv.send_cq != cq);
    device_of(cq->context)->nic->cqs--;
    free(cq);
    return 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    struct mock_nic *nic = device_of(pd->context)->nic;
    uint32_t number = (uint32_t)qp_count++, depth = qp_init_attr->cap.max_send_wr;
    assert(number < MAX_OBJECTS && qp_init_attr->send_cq->context == pd->context);
    qps[number] = (struct qp){.ibv = {.context = pd->context,
                                      .pd = pd,
                                      .send_cq = qp_init_attr->send_cq,
                                      .qp_num = number,
                                      .qp_type = IBV_QPT_RC},
                              .ece_options = nic->ece_options,
                              .depth = depth,
                              .requests = calloc(depth, sizeof(struct request))};
    nic->qps++;
    return &qps[number].ibv;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    struct qp *own = (struct qp *)qp;
    struct mock_nic *nic = device_of(qp->context)->nic;
    int error = attr->qp_state == IBV_QPS_RTR && nic->find_route ? nic->find_route() : 0;
    if (error)
        return error;
    pthread_mutex_lock(&lock);
    assert(attr->qp_state == qp->state + 1);
    qp->state = attr->qp_state;
    if (attr_mask & IBV_QP_PKEY_INDEX)
        nic->pkey_index = own->pkey_index = attr->pkey_index;
    if (attr_mask & IBV_QP_AV)
        own->receive = *attr;
    if (qp->state == IBV_QPS_RTS)
        nic->ece_agreed = own->has_ece ? own->ece_options : 0;
    pthread_mutex_unlock(&lock);
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    struct qp *own = (struct qp *)qp;
    device_of(qp->context)->nic->qps--;
    free(own->requests);
    memset(own, 0, sizeof *own);
    return 0;
}

int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    *ece = (struct ibv_ece){.vendor_id = ECE_VENDOR, .options = ((struct qp *)qp)->ece_options};
    return device_of(qp->context)->nic->ece_options ? 0 : EOPNOTSUPP;
}

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    assert(qp->state == IBV_QPS_INIT && ece->vendor_id == ECE_VENDOR);
    ((struct qp *)qp)->ece_options &= ece->options;
    ((struct qp *)qp)->has_ece = true;
    return device_of(qp->context)->nic->ece_options ? 0 : EOPNOTSUPP;
}

/* The tests raise no events, and every device opens. */
#define UNREACHED(name)                                                                                      \
    __attribute__((visibility("default"))) void mock_##name(void) __asm__("ibv_" #name);                     \
    void mock_##name(void)                                                                                   \
    {                                                                                                        \
        abort();                                                                                             \
    }

UNREACHED(close_device)
UNREACHED(get_async_event)
UNREACHED(ack_async_event)
UNREACHED(event_type_str)
UNREACHED(get_cq_event)
UNREACHED(ack_cq_events)
