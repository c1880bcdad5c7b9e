/* Finds RDMA devices, handles their asynchronous events, and chooses a rank's ports. */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "daemon/base/daemon.h"
#include "daemon/net/verbs/verbs.h"
#include "ipc/log.h"
#include "ipc/monotonic.h"

/* Sorted by name, so that identical nodes list them alike. */
static TAILQ_HEAD(, hca_port) hca_ports = TAILQ_HEAD_INITIALIZER(hca_ports);

static SLIST_HEAD(, verbs_nic) chosen_nics;

/* Why the last scan could not open a device, or "". */
static char scan_error[LIMIT_REASON_BYTES];

bool verbs_error(char *reason, const struct hca_port *port, const char *action)
{
    int error = errno;
    struct rlimit limit;
    int used = snprintf(reason, LIMIT_REASON_BYTES, "cannot %.64s on %.64s: %s", action, port->name,
                        strerror(error));
    if (error == ENOMEM && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY &&
        used < LIMIT_REASON_BYTES)
        snprintf(
            reason + used, LIMIT_REASON_BYTES - (size_t)used,
            "; the daemon's limit on locked memory (RLIMIT_MEMLOCK) is %llu KiB: raise it with ulimit -l or "
            "LimitMEMLOCK",
            (unsigned long long)limit.rlim_cur >> 10);
    errno = error;
    return false;
}

/* Events. */

static void hca_port_set_up(const struct verbs_device *device, int number, bool up)
{
    struct hca_port *port;
    TAILQ_FOREACH (port, &hca_ports, entry) {
        if (port->device != device || port->number != number || up == !port->down_since)
            continue;
        __atomic_store_n(&port->down_since, up ? 0 : monotonic_ns(), __ATOMIC_RELAXED);
        log_warn("the port of %s %s", port->name, up ? "is up again" : "went down");
    }
}

/* QP errors are only logged here, since the requester also gets an error completion. */
static void on_device_event(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct verbs_device *device = argument;
    struct ibv_async_event event;
    for (; ibv.get_async_event(device->context, &event) == 0; ibv.ack_async_event(&event)) {
        if (event.event_type == IBV_EVENT_PORT_ERR || event.event_type == IBV_EVENT_PORT_ACTIVE)
            hca_port_set_up(device, event.element.port_num, event.event_type == IBV_EVENT_PORT_ACTIVE);
        else if (event.event_type == IBV_EVENT_DEVICE_FATAL)
            __atomic_store_n(&device->dead, true, __ATOMIC_RELAXED);
        else if (event.event_type != IBV_EVENT_COMM_EST)
            log_info(LOG_NET, "%s reports: %s", device->name, ibv.event_type_str(event.event_type));
    }
    if (device->dead || errno != EAGAIN) {
        __atomic_store_n(&device->dead, true, __ATOMIC_RELAXED);
        event_del(device->events);
        log_warn("the RDMA device %s has failed or was removed", device->name);
    }
}

/* Finding devices. */

/* A driver that supports dma-bufs rejects the bad fd, and any other rejects the call. */
static bool dmabuf_probe(struct ibv_context *context)
{
    struct ibv_pd *pd = ibv.alloc_pd(context);
    if (!pd)
        return false;
    bool takes = !ibv.reg_dmabuf_mr(pd, 0, 0, 0, -1, 0) && errno != EOPNOTSUPP && errno != EPROTONOSUPPORT;
    ibv.dealloc_pd(pd);
    return takes;
}

static void hca_port_add(struct verbs_device *device, uint8_t number)
{
    struct hca_port *port = must_alloc(sizeof *port), *later;
    *port = (struct hca_port){.device = device, .number = number};
    snprintf(port->name, sizeof port->name, "%.56s:%u", device->name, number);
    TAILQ_FOREACH (later, &hca_ports, entry)
        if (strverscmp(later->name, port->name) > 0)
            break;
    if (later)
        TAILQ_INSERT_BEFORE(later, port, entry);
    else
        TAILQ_INSERT_TAIL(&hca_ports, port, entry);
}

static void device_open(struct ibv_device *found)
{
    struct rlimit locked;
    if (getrlimit(RLIMIT_MEMLOCK, &locked) == 0)
        setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){locked.rlim_max, locked.rlim_max});
    struct ibv_device_attr limits;
    struct ibv_context *context = ibv.open_device(found);
    if (!context || (errno = ibv.query_device(context, &limits)) || !limits.phys_port_cnt) {
        snprintf(scan_error, sizeof scan_error,
                 "the daemon cannot open %s (%m): give it access to /dev/infiniband", found->name);
        if (context)
            ibv.close_device(context);
        return;
    }
    struct verbs_device *device = must_alloc(sizeof *device);
    *device = (struct verbs_device){.context = context, .limits = limits, .name = found->name};
    const char *class = strstr(found->ibdev_path, "/class/infiniband/");
    snprintf(device->sysfs, sizeof device->sysfs, "%.*s", class ? (int)(class - found->ibdev_path) : 0,
             found->ibdev_path);
    device_card(device->sysfs, device->name, device->card);
    device->provider = provider_find(device->sysfs, device->name);
    device->takes_dmabuf = dmabuf_probe(context);
    fcntl(context->async_fd, F_SETFL, O_NONBLOCK);
    device->events = must_event(context->async_fd, EV_READ | EV_PERSIST, on_device_event, device);
    must(event_add(device->events, NULL) == 0);
    for (unsigned number = 1; number <= limits.phys_port_cnt; number++)
        hca_port_add(device, (uint8_t)number);
}

static bool device_is_open(const struct ibv_device *found)
{
    const struct hca_port *port;
    TAILQ_FOREACH (port, &hca_ports, entry)
        if (port->device->context->device == found && !port->device->dead)
            return true;
    return false;
}

static bool kernel_has_devices(void)
{
    glob_t found;
    bool any = glob("/sys/class/infiniband/*", 0, NULL, &found) == 0;
    globfree(&found);
    return any;
}

/* Devices may appear at any time, as when one is moved into the daemon's namespace. */
static void devices_scan(void)
{
    *scan_error = '\0';
    struct ibv_device **list = libibverbs_load(scan_error) ? ibv.get_device_list(NULL) : NULL;
    if (*scan_error && !kernel_has_devices())
        *scan_error = '\0';
    if (!list)
        return;
    for (struct ibv_device **found = list; *found; found++)
        if (!device_is_open(*found))
            device_open(*found);
    ibv.free_device_list(list);
}

/* Describing and choosing. */

static bool gid_read(const struct hca_port *port, const struct gid_preference *wanted,
                     struct hca_port_state *state)
{
    size_t max = (size_t)state->attributes.gid_tbl_len * port->device->limits.phys_port_cnt + 1;
    struct ibv_gid_entry *table = must_alloc(max * sizeof *table);
    ssize_t count = ibv.query_gid_table(port->device->context, table, max, 0, sizeof *table);
    const struct ibv_gid_entry *chosen =
        gid_choose(table, count < 0 ? 0 : (size_t)count, port->number, wanted);
    if (chosen)
        state->gid = *chosen;
    free(table);
    return chosen;
}

/* From XDR on, the speed is in active_speed_ex, with which newer libraries extend the struct. */
static bool attributes_read(const struct hca_port *port, struct hca_port_state *state)
{
    union {
        struct ibv_port_attr known;
        struct {
            uint8_t before[offsetof(struct ibv_port_attr, port_cap_flags2) + sizeof(uint16_t)];
            uint32_t active_speed_ex;
        } extended;
    } answer = {.extended = {{0}, 0}};
    struct ibv_context *context = port->device->context;
    if (verbs_get_ctx(context)->query_port(context, port->number, &answer.known, sizeof answer) != 0)
        return false;
    uint32_t speed = answer.extended.active_speed_ex;
    state->attributes = answer.known;
    state->megabits = link_megabits(speed ? speed : answer.known.active_speed, answer.known.active_width);
    return true;
}

/* Returns NULL, or why the port is unusable, as text that can follow its name. */
static const char *hca_port_inspect(const struct hca_port *port, const struct gid_preference *gid,
                                    struct hca_port_state *state)
{
    const struct verbs_device *device = port->device;
    memset(state, 0, sizeof *state);
    if (!attributes_read(port, state))
        return "does not answer: see the kernel's log";
    if (state->attributes.state != IBV_PORT_ACTIVE)
        return "is down: check its cable, its interface and the subnet manager";
    if (!gid_read(port, gid, state))
        return gid->index < 0 ? "has no GID: give its interface an address"
                              : "has no GID at NCCL_IB_GID_INDEX: unset that, or see `ibv_devinfo -v`";
    if (device->context->device->transport_type != IBV_TRANSPORT_IB || !device->limits.max_qp_rd_atom)
        return "lacks reliable connections with RDMA reads: set NCCL_IB_DISABLE=1";
    return NULL;
}

bool hca_port_refresh(const struct hca_port *port, struct gid_preference gid, struct hca_port_state *state)
{
    struct hca_port_state now;
    gid.current = &state->gid;
    if (hca_port_inspect(port, &gid, &now))
        return false;
    *state = now;
    return true;
}

/* Merged ports have their names joined by "+", and the first one's address. */
static void verbs_nic_describe(const struct verbs_nic *own, const struct hca_port_state *states,
                               struct nic *nic)
{
    const struct hca_port_state *state = states;
    *nic = (struct nic){.up = true, .reaches_gpu = true};
    for (uint32_t i = 0; i < own->port_count; i++) {
        size_t used = strlen(nic->name);
        snprintf(nic->name + used, sizeof nic->name - used, i ? "+%s" : "%s", own->ports[i]->name);
        nic->megabits += states[i].megabits;
        nic->up &= states[i].attributes.state == IBV_PORT_ACTIVE;
        nic->reaches_gpu &= own->ports[i]->device->takes_dmabuf;
    }
    snprintf(nic->provider, sizeof nic->provider, "%s", own->ports[0]->device->provider->name);
    struct in6_addr gid;
    memcpy(&gid, state->gid.gid.raw, sizeof gid);
    if (state->attributes.link_layer != IBV_LINK_LAYER_ETHERNET)
        snprintf(nic->address, sizeof nic->address, "LID %u", state->attributes.lid);
    else if (IN6_IS_ADDR_V4MAPPED(&gid))
        inet_ntop(AF_INET, &gid.s6_addr[12], nic->address, sizeof nic->address);
    else if (!IN6_IS_ADDR_UNSPECIFIED(&gid))
        inet_ntop(AF_INET6, &gid, nic->address, sizeof nic->address);
}

static bool row_fill(const struct verbs_nic *own, struct nic *nic)
{
    struct hca_port_state states[MAX_PORTS];
    memset(states, 0, sizeof states);
    for (uint32_t i = 0; i < own->port_count; i++) {
        if (own->ports[i]->device->dead)
            return false;
        hca_port_inspect(own->ports[i], &(struct gid_preference){.index = -1}, &states[i]);
    }
    verbs_nic_describe(own, states, nic);
    return true;
}

/* Ports that ranks have merged get one more row together, under which their traffic is counted. */
size_t verbs_nics_describe(struct nic *nics, size_t max)
{
    devices_scan();
    size_t count = 0;
    struct hca_port *port;
    const struct verbs_nic *nic;
    TAILQ_FOREACH (port, &hca_ports, entry)
        count += count < max && row_fill(&(struct verbs_nic){.port_count = 1, .ports = {port}}, &nics[count]);
    SLIST_FOREACH (nic, &chosen_nics, entry)
        count += count < max && nic->port_count > 1 && row_fill(nic, &nics[count]);
    return count;
}

/* On entry, `reason` holds the defect of the first NIC that matches the filter, if there is one. */
static void no_nic_explain(const char *filter, char *reason)
{
    int error = ENETDOWN;
    if (!*reason && *scan_error) {
        memcpy(reason, scan_error, sizeof scan_error);
    } else if (!*reason && filter) {
        char names[LIMIT_REASON_BYTES] = "";
        const struct hca_port *port;
        TAILQ_FOREACH (port, &hca_ports, entry)
            if (!port->device->dead)
                snprintf(names + strlen(names), sizeof names - strlen(names), " %s", port->name);
        snprintf(reason, LIMIT_REASON_BYTES, "NCCL_IB_HCA=%.48s matches no RDMA NIC; this node has%.160s",
                 filter, *names ? names : " none");
        error = ENXIO;
    } else if (!*reason) {
        if (libibverbs_load(reason))
            snprintf(reason, LIMIT_REASON_BYTES, "libibverbs finds no RDMA device on this node");
        error = ENODEV;
    }
    errno = error;
}

static struct gid_preference gid_preference_read(const struct nic_request *request)
{
    struct gid_preference gid = {
        .index = nic_request_number(request, SETTING_NCCL_IB_GID_INDEX),
        .ipv6 = nic_request_number(request, SETTING_NCCL_IB_ADDR_FAMILY) == 6,
        .roce_v1 = nic_request_number(request, SETTING_NCCL_IB_ROCE_VERSION_NUM) == 1,
        .flid_index = (unsigned)nic_request_number(request, SETTING_NCCL_IB_ROUTABLE_FLID_GID_INDEX)};
    const char *range = nic_request_text(request, "NCCL_IB_ADDR_RANGE");
    if (range)
        subnet_parse(range, &gid.range);
    return gid;
}

/* The NICs among which a rank chooses. */
struct nic_choice {
    size_t count;
    struct candidate candidates[MAX_CANDIDATES];
    struct verbs_nic nics[MAX_CANDIDATES];
    struct hca_port_state states[MAX_CANDIDATES][MAX_PORTS];
};

/* Stripes are equal, so only ports of one speed are merged. */
static void choice_add(struct nic_choice *choice, struct hca_port *port, const struct hca_port_state *state,
                       bool merges)
{
    bool ethernet = state->attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
    size_t at = merges ? 0 : choice->count;
    while (at < choice->count &&
           (strcmp(choice->nics[at].ports[0]->device->card, port->device->card) != 0 ||
            choice->nics[at].port_count == MAX_PORTS || choice->candidates[at].ethernet != ethernet ||
            choice->states[at][0].megabits != state->megabits))
        at++;
    if (at == choice->count)
        choice->candidates[choice->count++] = (struct candidate){port->device->name, 0, ethernet};
    struct verbs_nic *nic = &choice->nics[at];
    choice->candidates[at].megabits += state->megabits;
    choice->states[at][nic->port_count] = *state;
    nic->ports[nic->port_count++] = port;
}

static struct verbs_nic *verbs_nic_keep(const struct verbs_nic *wanted)
{
    struct verbs_nic *nic;
    SLIST_FOREACH (nic, &chosen_nics, entry)
        if (memcmp((const void *)nic->ports, (const void *)wanted->ports, sizeof nic->ports) == 0)
            return nic;
    nic = must_alloc(sizeof *nic);
    *nic = *wanted;
    SLIST_INSERT_HEAD(&chosen_nics, nic, entry);
    return nic;
}

struct verbs_nic *verbs_nic_choose(const struct nic_request *request, struct verbs_iface *iface, char *reason)
{
    static struct nic_choice choice;
    const char *filter = nic_request_text(request, "NCCL_IB_HCA");
    struct hca_port *port;
    memset(choice.nics, 0, choice.count * sizeof *choice.nics);
    choice.count = 0;
    iface->gid = gid_preference_read(request);
    *reason = '\0';
    devices_scan();
    TAILQ_FOREACH (port, &hca_ports, entry) {
        if (port->device->dead || choice.count == MAX_CANDIDATES ||
            !hca_filter_admits(filter, port->device->name, port->number))
            continue;
        struct hca_port_state state;
        const char *defect = hca_port_inspect(port, &iface->gid, &state);
        if (defect && !*reason)
            snprintf(reason, LIMIT_REASON_BYTES, "%s %s", port->name, defect);
        if (!defect)
            choice_add(&choice, port, &state, nic_request_number(request, SETTING_NCCL_IB_MERGE_NICS));
    }
    if (!choice.count) {
        no_nic_explain(filter, reason);
        return NULL;
    }
    const char *sysfs = choice.nics[0].ports[0]->device->sysfs;
    size_t best = candidate_choose(sysfs, choice.candidates, choice.count, request->bus_id,
                                   request->local_rank, request->shift, request->backup);
    *reason = '\0';
    memcpy(iface->states, choice.states[best], sizeof iface->states);
    verbs_nic_describe(&choice.nics[best], iface->states, &iface->net.nic);
    iface->net.nic.gpu_path = device_gpu_path(sysfs, choice.candidates[best].device, request->bus_id);
    snprintf(iface->net.device, sizeof iface->net.device, "%.32s/class/infiniband/%.64s/device", sysfs,
             choice.candidates[best].device);
    return verbs_nic_keep(&choice.nics[best]);
}
