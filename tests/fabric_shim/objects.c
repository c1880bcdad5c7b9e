/* The shim's NICs, domains, endpoints and regions. */
#include <dlfcn.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "tests/fabric_shim/shim.h"

#define EXPORTED __attribute__((visibility("default")))
#define REAL(name) ((__typeof__(name) *)real_symbol(#name))
#define MR_DMABUF (UINT64_C(1) << 40)

/* Points `table` to a copy, which the statements change when it is first made. */
#define OPS_REPLACE(table, original, ...)                                                                    \
    do {                                                                                                     \
        static union {                                                                                       \
            __typeof__(*(table)) known;                                                                      \
            char newer[512];                                                                                 \
        } copy;                                                                                              \
        if (!(original)) {                                                                                   \
            (original) = (table);                                                                            \
            __typeof__(table) ops = memcpy(&copy, (table), (table)->size);                                   \
            __VA_ARGS__;                                                                                     \
        }                                                                                                    \
        (table) = &copy.known;                                                                               \
    } while (0)

struct real_ops real_ops;
static struct fi_ops_fabric *real_fabric_ops;
static struct fi_ops_domain *real_domain_ops;
static struct fi_ops_mr *real_mr_ops;
static struct fi_ops *real_domain_fid_ops, *real_endpoint_fid_ops;
static struct fi_info *tcp;

static bool acts_as(const char *name)
{
    const char *chosen = getenv("FABRIC_SHIM");
    return chosen && strcmp(chosen, name) == 0;
}

static void *real_symbol(const char *name)
{
    const char *path = getenv("TEST_LIBFABRIC");
    void *library = dlopen(path ? path : SYSTEM_LIBFABRIC, RTLD_NOW | RTLD_LOCAL);
    REQUIRE(library);
    return dlsym(library, name);
}

/* Regions. */

static int region_close(struct fid *fid)
{
    struct region *region = (struct region *)fid;
    region->domain->bound_regions -= region->bound;
    fi_close(&region->real->fid);
    if (region->on_gpu)
        munmap(region->bytes, region->size);
    free(region);
    return 0;
}

static int region_bind(struct fid *fid, struct fid *endpoint, uint64_t flags)
{
    struct region *region = (struct region *)fid;
    REQUIRE(acts_as("cxi") && !flags && !region->bound && endpoint == &region->domain->endpoint->fid);
    region->bound = true;
    region->domain->bound_regions++;
    return 0;
}

static int region_control(struct fid *fid, int command, void *argument)
{
    struct region *region = (struct region *)fid;
    REQUIRE(command == FI_ENABLE && !argument && region->bound);
    region->fid.key = region->key;
    return 0;
}

static int region_open(struct fid *fid, const struct fi_mr_attr *attributes, uint64_t flags,
                       struct fid_mr **mr)
{
    static struct fi_ops ops = {sizeof ops, .close = region_close, .bind = region_bind,
                                .control = region_control};
    static atomic_uint serials;
    struct region *region = calloc(1, sizeof *region);
    REQUIRE(attributes->iov_count == 1 && attributes->iface == FI_HMEM_SYSTEM && !attributes->offset);
    *region = (struct region){.domain = fid->context, .access = attributes->access, .on_gpu = flags};
    if (flags) {
        const struct {
            int fd;
            uint64_t offset;
            size_t len;
            uintptr_t base_addr;
        } *dmabuf = (const void *)attributes->mr_iov;
        REQUIRE(flags == MR_DMABUF && acts_as("efa-direct"));
        region->size = dmabuf->len;
        region->start = dmabuf->base_addr + dmabuf->offset;
        region->bytes =
            mmap(NULL, dmabuf->len, PROT_READ | PROT_WRITE, MAP_SHARED, dmabuf->fd, (off_t)dmabuf->offset);
        REQUIRE(region->bytes != MAP_FAILED);
    } else {
        region->size = attributes->mr_iov->iov_len;
        region->bytes = attributes->mr_iov->iov_base;
        region->start = (uintptr_t)region->bytes;
    }
    uint64_t key = region->key = acts_as("cxi")
                                     ? attributes->requested_key
                                     : region->start >> PAGE_SHIFT << KEY_PAGE_SHIFT |
                                           (region->on_gpu ? KEY_ON_GPU : 0) | ++serials % KEY_ON_GPU;
    REQUIRE(!acts_as("cxi") || key < KEY_ON_GPU);
    struct {
        struct fi_mr_attr known;
        void *newer[4];
    } real = {
        .known = {&(struct iovec){region->bytes, region->size}, 1, region->access, .requested_key = key}};
    int result = real_mr_ops->regattr(fid, &real.known, 0, &region->real);
    REQUIRE(!result || (result == -FI_ENOKEY && acts_as("cxi")));
    if (result) {
        free(region);
        return result;
    }
    region->fid = (struct fid_mr){{FI_CLASS_MR, NULL, &ops}, region, acts_as("cxi") ? FI_KEY_NOTAVAIL : key};
    *mr = &region->fid;
    return 0;
}

/* Endpoints and domains. */

static int endpoint_close(struct fid *fid)
{
    struct domain *domain = fid->context;
    REQUIRE(!domain->bound_regions);
    int result = real_endpoint_fid_ops->close(fid);
    domain->endpoint = NULL;
    operations_drop(domain);
    return result;
}

static int endpoint_open(struct fid_domain *fid, struct fi_info *info, struct fid_ep **endpoint,
                         void *context)
{
    (void)info, (void)context;
    struct domain *domain = fid->fid.context;
    int result = real_domain_ops->endpoint(fid, tcp, endpoint, domain);
    if (result)
        return result;
    domain->endpoint = *endpoint;
    OPS_REPLACE((*endpoint)->fid.ops, real_endpoint_fid_ops, ops->close = endpoint_close);
    OPS_REPLACE((*endpoint)->msg, real_ops.msg, ops->recv = shim_recv, ops->sendmsg = shim_sendmsg);
    OPS_REPLACE((*endpoint)->rma, real_ops.rma, ops->readmsg = shim_readmsg, ops->writemsg = shim_writemsg);
    return 0;
}

static int cq_open(struct fid_domain *fid, struct fi_cq_attr *attributes, struct fid_cq **cq, void *context)
{
    (void)context;
    REQUIRE(attributes->format == FI_CQ_FORMAT_MSG);
    if (acts_as("efa") && attributes->wait_obj != FI_WAIT_NONE)
        return -FI_ENOSYS;
    int result = real_domain_ops->cq_open(fid, attributes, cq, fid->fid.context);
    if (!result)
        OPS_REPLACE((*cq)->ops, real_ops.cq, ops->read = shim_cq_read, ops->readerr = shim_cq_readerr);
    return result;
}

/* It fails while any of the domain's objects is open. */
static int domain_close(struct fid *fid)
{
    free(fid->context);
    REQUIRE(real_domain_fid_ops->close(fid) == 0);
    return 0;
}

static bool info_is_authorized(const struct fi_info *info)
{
    const char *wanted = getenv("FABRIC_SHIM_AUTH");
    char given[32] = "";
    const struct {
        uint32_t svc_id;
        uint16_t vni;
    } *key = (const void *)info->domain_attr->auth_key;
    if (info->domain_attr->auth_key_size == sizeof *key)
        snprintf(given, sizeof given, "%u:%u", key->svc_id, key->vni);
    return strcmp(given, wanted ? wanted : "") == 0;
}

static int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **fid,
                       void *context)
{
    (void)context;
    if (!info_is_authorized(info))
        return -FI_EACCES;
    struct domain *domain = calloc(1, sizeof *domain);
    domain->random = 1;
    const char *down = getenv("FABRIC_SHIM_DOWN");
    if (down)
        snprintf(domain->down_file, sizeof domain->down_file, "%s%s", down, info->domain_attr->name);
    REQUIRE(real_fabric_ops->domain(fabric, tcp, fid, domain) == 0);
    OPS_REPLACE((*fid)->fid.ops, real_domain_fid_ops, ops->close = domain_close);
    OPS_REPLACE((*fid)->ops, real_domain_ops, ops->endpoint = endpoint_open, ops->cq_open = cq_open);
    OPS_REPLACE((*fid)->mr, real_mr_ops, ops->regattr = region_open);
    return 0;
}

static int trywait(struct fid_fabric *fabric, struct fid **fids, int count)
{
    REQUIRE(!acts_as("efa"));
    if (domain_is_down(fids[0]->context))
        return -FI_ENETDOWN;
    return operations_are_held(fids[0]->context) ? -FI_EAGAIN : real_fabric_ops->trywait(fabric, fids, count);
}

EXPORTED int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **fabric, void *context)
{
    (void)attributes;
    REQUIRE(REAL(fi_fabric)(tcp->fabric_attr, fabric, context) == 0);
    OPS_REPLACE((*fabric)->ops, real_fabric_ops, ops->domain = domain_open, ops->trywait = trywait);
    return 0;
}

/* NICs. */

static int nic_close(struct fid *fid)
{
    (void)fid;
    return 0;
}

static int nic_duplicate(struct fid *fid, int command, void *copy)
{
    REQUIRE(command == FI_DUP);
    *(struct fid **)copy = fid;
    return 0;
}

static struct fi_info *info_make(int index, const char *provider, uint64_t mr_mode, uint64_t capabilities)
{
    static struct fi_ops ops = {sizeof ops, .close = nic_close, .control = nic_duplicate};
    static struct fi_device_attr devices[][3] = {{{.name = "efa0"}, {.name = "efa1"}, {.name = "efa2"}},
                                                 {{.name = "cxi0"}, {.name = "cxi1"}, {.name = "cxi2"}}};
    static struct fi_link_attr links[] = {{"0x10", .speed = 200000000000, .state = FI_LINK_UP},
                                          {"0x11", .speed = 200000000000, .state = FI_LINK_DOWN},
                                          {"0x12", .speed = 200000000000, .state = FI_LINK_UP}};
    static struct fi_bus_attr bus = {.bus_type = FI_BUS_PCI};
    static struct fid_nic nics[3];
    nics[index] = (struct fid_nic){{.ops = &ops}, &devices[acts_as("cxi")][index], &bus, &links[index], NULL};

    struct fi_info *info = fi_dupinfo(tcp);
    char **names[] = {&info->fabric_attr->prov_name, &info->fabric_attr->name, &info->domain_attr->name};
    const char *values[] = {provider, acts_as("efa-direct") ? "efa-direct" : provider,
                            nics[index].device_attr->name};
    for (int i = 0; i < 3; i++) {
        free(*names[i]);
        *names[i] = strdup(values[i]);
    }
    if (info->nic)
        fi_close(&info->nic->fid);
    info->nic = &nics[index];
    info->caps = capabilities;
    info->mode = FI_CONTEXT2;
    info->domain_attr->mr_mode = (int)mr_mode;
    info->domain_attr->mr_key_size = acts_as("cxi") ? 3 : 8; /* which keeps below KEY_ON_GPU */
    info->ep_attr->max_msg_size = MAX_RMA_BYTES;
    info->tx_attr->size = info->rx_attr->size = QUEUE_SIZE;
    return info;
}

static void tcp_find(uint32_t version, const struct fi_info *hints)
{
    struct fi_info *own = fi_dupinfo(NULL);
    own->caps = FI_MSG | FI_RMA;
    own->ep_attr->type = FI_EP_RDM;
    own->domain_attr->threading = hints->domain_attr->threading;
    own->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    own->fabric_attr->prov_name = strdup("tcp");
    REQUIRE(REAL(fi_getinfo)(MIN(version, REAL(fi_version)()), "127.0.0.1", NULL, FI_SOURCE, own, &tcp) == 0);
    fi_freeinfo(own);
}

EXPORTED int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
                        const struct fi_info *hints, struct fi_info **infos)
{
    const char *provider = acts_as("cxi") ? "cxi" : "efa", *fabric = hints->fabric_attr->name;
    uint64_t mr_mode =
        FI_MR_ALLOCATED | (acts_as("cxi") ? FI_MR_ENDPOINT : FI_MR_PROV_KEY | FI_MR_LOCAL | FI_MR_VIRT_ADDR);
    REQUIRE(strcmp(hints->fabric_attr->prov_name, "cxi") != 0 ||
            !(hints->domain_attr->mr_mode & FI_MR_PROV_KEY));
    REQUIRE(!node && !service && !flags && !getenv("FI_PROVIDER") && !getenv("SLINGSHOT_VNIS"));
    if (strcmp(hints->fabric_attr->prov_name, provider) != 0 || (fabric && !acts_as(fabric)) ||
        ~(uint64_t)hints->domain_attr->mr_mode & mr_mode || !(hints->mode & FI_CONTEXT2) ||
        hints->caps & (FI_ATOMIC | FI_HMEM) || hints->tx_attr->msg_order || version < FI_VERSION(1, 20))
        return -FI_ENODATA;
    if (!tcp)
        tcp_find(version, hints);
    for (int i = 0; i < 3; infos = &(*infos)->next, i++)
        *infos = info_make(i, provider, mr_mode, hints->caps);
    return 0;
}

EXPORTED uint32_t fi_version(void)
{
    return FI_VERSION(2, 1);
}

EXPORTED struct fi_info *fi_dupinfo(const struct fi_info *info)
{
    return REAL(fi_dupinfo)(info);
}

EXPORTED void fi_freeinfo(struct fi_info *info)
{
    REAL(fi_freeinfo)(info);
}

EXPORTED const char *fi_strerror(int error)
{
    return REAL(fi_strerror)(error);
}
