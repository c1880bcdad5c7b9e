/* Finds the providers' NICs, and chooses a rank's. */
#include <errno.h>
#include <glob.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/daemon.h"
#include "daemon/net/libfabric/libfabric.h"
#include "daemon/net/nic_distance.h"

/*
 * Only this fabric can take a dma-buf from a process that has not mapped it: the efa fabric may copy with the
 * CPU, and cxi ignores the descriptor and pins by address. It offers FI_HMEM only beside a GPU runtime, but
 * hands a dma-buf to the kernel without that.
 */
#define EFA_DIRECT "efa-direct"

/* The providers that are used unasked, the best first. */
static const struct query {
    const char *provider, *fabric;
} hardware[] = {{"efa", EFA_DIRECT}, {"efa", NULL}, {"cxi", NULL}};

/* Compares up to a comma, or the semicolon in a name such as "tcp;ofi_rxm". */
static bool provider_is(const char *entry, const char *name)
{
    return strcspn(entry, ",;") == strlen(name) && strncasecmp(entry, name, strlen(name)) == 0;
}

static const char *entry_next(const char *entry)
{
    const char *comma = strchr(entry, ',');
    return comma ? comma + 1 : NULL;
}

static bool filter_admits(const char *filter, const char *name)
{
    bool excludes = !filter || *filter == '^';
    for (const char *entry = filter ? filter + excludes : NULL; entry; entry = entry_next(entry))
        if (provider_is(entry, name))
            return !excludes;
    return excludes;
}

static bool filter_names_providers(const char *filter)
{
    return filter && *filter != '^';
}

/* Loading libfabric can take a third of a second, which a node without such a NIC is spared. */
static bool hardware_is_expected(const char *filter)
{
    if (!filter_admits(filter, "efa") && !filter_admits(filter, "cxi"))
        return false;
    glob_t found = {0};
    bool present = glob(transport_infos[TRANSPORT_LIBFABRIC].devices, GLOB_BRACE, NULL, &found) == 0;
    globfree(&found);
    return present || filter_names_providers(filter);
}

static struct fi_info *infos_query(const struct query *query)
{
    struct fi_info *hints = libfabric.dupinfo(NULL), *infos = NULL;
    must(hints);
    hints->caps = FI_MSG | FI_RMA;
    /* No write carries CQ data, so that mode costs nothing. */
    hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    hints->domain_attr->threading = FI_THREAD_SAFE;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    /* cxi binds regions to their endpoint. They keep their keys on a new one only if this end chooses them.
     */
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_ENDPOINT |
                                  (provider_is(query->provider, "cxi") ? 0 : FI_MR_PROV_KEY);
    hints->fabric_attr->prov_name = must_copy(query->provider, strcspn(query->provider, ",") + 1);
    hints->fabric_attr->name = query->fabric ? must_copy(query->fabric, LIMIT_NAME_BYTES) : NULL;
    int error = libfabric.getinfo(libfabric.version, NULL, NULL, 0, hints, &infos);
    libfabric.freeinfo(hints);
    return error ? NULL : infos;
}

/* The NICs of the first provider that has any. */
static struct fi_info *infos_find(const char *filter, bool any_provider)
{
    struct fi_info *infos = NULL;
    for (size_t i = 0; !infos && i < sizeof hardware / sizeof *hardware; i++)
        if (filter_admits(filter, hardware[i].provider))
            infos = infos_query(&hardware[i]);
    const char *entry = any_provider && filter_names_providers(filter) ? filter : NULL;
    for (; !infos && entry; entry = entry_next(entry))
        if (strcspn(entry, ",;"))
            infos = infos_query(&(struct query){.provider = entry});
    return infos;
}

static bool info_uses_ip(const struct fi_info *info)
{
    return info->addr_format == FI_SOCKADDR || info->addr_format == FI_SOCKADDR_IN ||
           info->addr_format == FI_SOCKADDR_IN6;
}

/* The name of its PCI device in the kernel's class, or NULL for a software provider. */
static const char *info_device(const struct fi_info *info)
{
    const struct fid_nic *nic = info->nic;
    return nic && nic->bus_attr && nic->bus_attr->bus_type == FI_BUS_PCI && nic->device_attr
               ? nic->device_attr->name
               : NULL;
}

static void info_describe(const struct fi_info *info, struct nic *nic)
{
    const struct fi_link_attr *link = info->nic ? info->nic->link_attr : NULL;
    const char *provider = info->fabric_attr->prov_name;
    bool direct = strcmp(info->fabric_attr->name, EFA_DIRECT) == 0;
    *nic = (struct nic){.megabits = link ? (uint32_t)(link->speed / 1000000) : 0,
                        .up = !link || link->state != FI_LINK_DOWN,
                        .reaches_gpu = direct};
    snprintf(nic->provider, sizeof nic->provider, "%s", direct ? EFA_DIRECT : provider);
    /* Traffic is counted by name, so a software provider's must differ from its interface's. */
    if (info_device(info))
        snprintf(nic->name, sizeof nic->name, "%s", info_device(info));
    else
        snprintf(nic->name, sizeof nic->name, "%.*s/%s", (int)strcspn(provider, ";"), provider,
                 info->domain_attr->name);
    if (link && link->address)
        snprintf(nic->address, sizeof nic->address, "%s", link->address);
    else if (info_uses_ip(info) && info->src_addr)
        getnameinfo(info->src_addr, (socklen_t)info->src_addrlen, nic->address, sizeof nic->address, NULL, 0,
                    NI_NUMERICHOST);
}

/* A provider may list a NIC in several variants, the best first. `chosen` may be NULL. */
static size_t infos_describe(struct fi_info *infos, struct nic *nics, struct fi_info **chosen, size_t max)
{
    size_t count = 0;
    for (struct fi_info *info = infos; info && count < max; info = info->next) {
        info_describe(info, &nics[count]);
        size_t same = 0;
        while (strcmp(nics[same].name, nics[count].name) != 0)
            same++;
        if (chosen)
            chosen[count] = info;
        count += same == count;
    }
    return count;
}

size_t fabric_nics(struct nic *nics, size_t max)
{
    const char *filter = fabric_setting(NULL, SETTING_FI_PROVIDER);
    char reason[LIMIT_REASON_BYTES];
    if ((!filter_names_providers(filter) && !hardware_is_expected(NULL)) || !libfabric_load(reason))
        return 0;
    struct fi_info *infos = infos_find(filter, true);
    if (!infos)
        infos = infos_find(NULL, false);
    size_t count = infos_describe(infos, nics, NULL, max);
    libfabric.freeinfo(infos);
    return count;
}

/* A software provider over IP keeps to the interface of the communicator's sockets, if it has any. */
static struct fi_info *info_choose(struct fi_info *infos, const struct nic_request *request,
                                   struct net_iface *net, char *reason)
{
    static struct nic nics[MAX_CANDIDATES];
    struct fi_info *listed[MAX_CANDIDATES];
    struct candidate candidates[MAX_CANDIDATES];
    size_t usable[MAX_CANDIDATES], count = 0, all = infos_describe(infos, nics, listed, MAX_CANDIDATES);
    const char *interface = *request->interface ? request->interface : "lo";
    snprintf(reason, LIMIT_REASON_BYTES, "libfabric's %.64s provider is not on the interface %.64s",
             nics->provider, interface);
    for (size_t i = 0; i < all; i++) {
        const char *device = info_device(listed[i]), *domain = listed[i]->domain_attr->name;
        if (!device && info_uses_ip(listed[i]) && strcmp(domain, interface) != 0)
            continue;
        if (!nics[i].up) {
            snprintf(reason, LIMIT_REASON_BYTES, "%.64s is down: check its cable", nics[i].name);
            continue;
        }
        candidates[count] =
            (struct candidate){.device = device ? device : domain, .megabits = nics[i].megabits};
        usable[count++] = i;
    }
    if (!count)
        return NULL;
    size_t best = candidate_choose("/sys", candidates, count, request->bus_id, request->local_rank,
                                   request->shift, request->backup);
    struct fi_info *copy = libfabric.dupinfo(listed[usable[best]]);
    must(copy);
    net->nic = nics[usable[best]];
    net->nic.gpu_path = device_gpu_path("/sys", candidates[best].device, request->bus_id);
    if (info_device(copy)) {
        const struct fi_pci_attr *pci = &copy->nic->bus_attr->attr.pci;
        snprintf(net->device, sizeof net->device, "/sys/bus/pci/devices/%04x:%02x:%02x.%x", pci->domain_id,
                 pci->bus_id, pci->device_id, pci->function_id);
    }
    *reason = '\0';
    return copy;
}

/* Returns the number at `index` of a list, or -1. */
static long list_number(const char *list, size_t index, long max)
{
    for (; list && index; index--)
        list = entry_next(list);
    char *end;
    long number = list ? strtol(list, &end, 10) : -1;
    return list && end != list && (!*end || *end == ',') && number >= 0 && number <= max ? number : -1;
}

/* Gives a Slingshot NIC the service and the virtual network that the job's launcher has allocated. */
static bool cxi_authorize(struct fi_info *info, const struct nic_request *request, char *reason)
{
    const char *vnis = fabric_setting(request, SETTING_SLINGSHOT_VNIS), *name = info->domain_attr->name;
    if (!vnis || !provider_is(info->fabric_attr->prov_name, "cxi"))
        return true;
    const char *device = fabric_setting(request, SETTING_SLINGSHOT_DEVICES);
    size_t index = 0;
    for (; device && !provider_is(device, name); device = entry_next(device))
        index++;
    long service = list_number(fabric_setting(request, SETTING_SLINGSHOT_SVC_IDS), index, INT32_MAX);
    long vni = list_number(vnis, 0, UINT16_MAX);
    if (!device || service < 0 || vni < 0) {
        snprintf(reason, LIMIT_REASON_BYTES,
                 "SLINGSHOT_DEVICES, SLINGSHOT_SVC_IDS and SLINGSHOT_VNIS give no service and VNI for %.64s",
                 name);
        return false;
    }
    struct cxi_auth_key {
        uint32_t svc_id;
        uint16_t vni;
    } *key = must_alloc(sizeof *key);
    key->svc_id = (uint32_t)service;
    key->vni = (uint16_t)vni;
    free(info->domain_attr->auth_key);
    info->domain_attr->auth_key = (uint8_t *)key;
    info->domain_attr->auth_key_size = sizeof *key;
    return true;
}

struct fi_info *fabric_nic_choose(const struct nic_request *request, struct net_iface *net, char *reason)
{
    const char *filter = fabric_setting(request, SETTING_FI_PROVIDER);
    struct fi_info *infos = NULL, *info = NULL;
    bool expected = hardware_is_expected(filter);
    if (filter)
        snprintf(reason, LIMIT_REASON_BYTES, "libfabric finds no usable NIC for %sFI_PROVIDER=%.64s",
                 node.system ? "the daemon's " : "", filter);
    else
        snprintf(reason, LIMIT_REASON_BYTES, "libfabric finds no usable EFA or Slingshot NIC");
    if ((expected || request->demanded) && libfabric_load(reason) &&
        (infos = infos_find(filter, request->demanded))) {
        info = info_choose(infos, request, net, reason);
        libfabric.freeinfo(infos);
    }
    if (info && !cxi_authorize(info, request, reason)) {
        libfabric.freeinfo(info);
        info = NULL;
    }
    errno = expected || infos ? ENETDOWN : ENODEV;
    return info;
}
