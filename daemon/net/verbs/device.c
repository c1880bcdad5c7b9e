/* Finds RDMA devices, handles their asynchronous events, and chooses a rank's port. */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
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
    for (; ibv_get_async_event(device->context, &event) == 0; ibv_ack_async_event(&event)) {
        if (event.event_type == IBV_EVENT_PORT_ERR || event.event_type == IBV_EVENT_PORT_ACTIVE)
            hca_port_set_up(device, event.element.port_num, event.event_type == IBV_EVENT_PORT_ACTIVE);
        else if (event.event_type == IBV_EVENT_DEVICE_FATAL)
            __atomic_store_n(&device->dead, true, __ATOMIC_RELAXED);
        else if (event.event_type != IBV_EVENT_COMM_EST)
            log_info(LOG_NET, "%s reports: %s", device->name, ibv_event_type_str(event.event_type));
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
    struct ibv_pd *pd = ibv_alloc_pd(context);
    if (!pd)
        return false;
    bool takes = !ibv_reg_dmabuf_mr(pd, 0, 0, 0, -1, 0) && errno != EOPNOTSUPP && errno != EPROTONOSUPPORT;
    ibv_dealloc_pd(pd);
    return takes;
}

static void hca_port_add(struct verbs_device *device, uint8_t number)
{
    static uint32_t ids;
    struct hca_port *port = must_alloc(sizeof *port), *later;
    *port = (struct hca_port){.device = device, .id = ++ids, .number = number};
    snprintf(port->name, sizeof port->name, "%s:%u", device->name, number);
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
    struct ibv_context *context = ibv_open_device(found);
    if (!context || (errno = ibv_query_device(context, &limits)) || !limits.phys_port_cnt) {
        snprintf(scan_error, sizeof scan_error,
                 "the daemon cannot open %s (%m): give it access to /dev/infiniband",
                 ibv_get_device_name(found));
        if (context)
            ibv_close_device(context);
        return;
    }
    struct verbs_device *device = must_alloc(sizeof *device);
    *device = (struct verbs_device){.context = context, .limits = limits, .name = ibv_get_device_name(found)};
    device->provider = provider_find("/sys", device->name);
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

/* Devices may appear at any time, as when one is moved into the daemon's namespace. */
static void devices_scan(void)
{
    *scan_error = '\0';
    struct ibv_device **list = ibv_get_device_list(NULL);
    if (!list)
        return;
    for (struct ibv_device **found = list; *found; found++)
        if (!device_is_open(*found))
            device_open(*found);
    ibv_free_device_list(list);
}

/* Describing and choosing. */

static bool gid_read(const struct hca_port *port, const struct gid_preference *wanted,
                     struct hca_port_state *state)
{
    size_t max = (size_t)state->attributes.gid_tbl_len * port->device->limits.phys_port_cnt + 1;
    struct ibv_gid_entry *table = must_alloc(max * sizeof *table);
    ssize_t count = ibv_query_gid_table(port->device->context, table, max, 0);
    const struct ibv_gid_entry *chosen =
        gid_choose(table, count < 0 ? 0 : (size_t)count, port->number, wanted);
    if (chosen)
        state->gid = *chosen;
    free(table);
    return chosen;
}

/* Returns NULL, or why the port is unusable, as text that can follow its name. */
static const char *hca_port_inspect(const struct hca_port *port, const struct gid_preference *gid,
                                    struct hca_port_state *state)
{
    const struct verbs_device *device = port->device;
    memset(state, 0, sizeof *state);
    if (ibv_query_port(device->context, port->number, &state->attributes) != 0)
        return "does not answer: see the kernel's log";
    if (state->attributes.state != IBV_PORT_ACTIVE)
        return "is down: check its cable, its interface and the subnet manager";
    if (!gid_read(port, gid, state))
        return gid->index < 0 ? "has no GID: give its interface an address"
                              : "has no GID at NCCL_IB_GID_INDEX: unset that, or see `ibv_devinfo -v`";
    if (device->context->device->transport_type != IBV_TRANSPORT_IB ||
        device->limits.atomic_cap == IBV_ATOMIC_NONE)
        return "lacks reliable connections with atomics: set NCCL_IB_DISABLE=1";
    return NULL;
}

static uint32_t state_megabits(const struct hca_port_state *state)
{
    return link_megabits(state->attributes.active_speed, state->attributes.active_width);
}

void hca_port_describe(const struct hca_port *port, const struct hca_port_state *state, struct nic *nic)
{
    *nic = (struct nic){.megabits = state_megabits(state),
                        .up = state->attributes.state == IBV_PORT_ACTIVE,
                        .reaches_gpu = port->device->takes_dmabuf};
    snprintf(nic->name, sizeof nic->name, "%s", port->name);
    snprintf(nic->provider, sizeof nic->provider, "%s", port->device->provider->name);
    struct in6_addr gid;
    memcpy(&gid, state->gid.gid.raw, sizeof gid);
    if (state->attributes.link_layer != IBV_LINK_LAYER_ETHERNET)
        snprintf(nic->address, sizeof nic->address, "LID %u", state->attributes.lid);
    else if (IN6_IS_ADDR_V4MAPPED(&gid))
        inet_ntop(AF_INET, &gid.s6_addr[12], nic->address, sizeof nic->address);
    else if (!IN6_IS_ADDR_UNSPECIFIED(&gid))
        inet_ntop(AF_INET6, &gid, nic->address, sizeof nic->address);
}

size_t hca_ports_describe(struct nic *nics, size_t max)
{
    devices_scan();
    size_t count = 0;
    const struct hca_port *port;
    TAILQ_FOREACH (port, &hca_ports, entry) {
        if (port->device->dead || count == max)
            continue;
        struct hca_port_state state;
        hca_port_inspect(port, &(struct gid_preference){.index = -1}, &state);
        hca_port_describe(port, &state, &nics[count++]);
    }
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
        snprintf(reason, LIMIT_REASON_BYTES, "libibverbs finds no RDMA device on this node");
        error = ENODEV;
    }
    errno = error;
}

struct hca_port *hca_port_choose(const struct nic_request *request, struct hca_port_state *state,
                                 char *reason)
{
    const char *filter = nic_request_text(request, "NCCL_IB_HCA");
    struct gid_preference gid = {.index = nic_request_number(request, SETTING_NCCL_IB_GID_INDEX),
                                 .ipv6 = nic_request_number(request, SETTING_NCCL_IB_ADDR_FAMILY) == 6,
                                 .roce_v1 =
                                     nic_request_number(request, SETTING_NCCL_IB_ROCE_VERSION_NUM) == 1};
    const char *range = nic_request_text(request, "NCCL_IB_ADDR_RANGE");
    if (range)
        subnet_parse(range, &gid.range);
    struct hca_port *usable[MAX_CANDIDATES], *port;
    struct candidate candidates[MAX_CANDIDATES];
    static struct hca_port_state states[MAX_CANDIDATES];
    size_t count = 0;
    *reason = '\0';
    devices_scan();
    TAILQ_FOREACH (port, &hca_ports, entry) {
        if (port->device->dead || count == MAX_CANDIDATES ||
            !hca_filter_admits(filter, port->device->name, port->number))
            continue;
        const char *defect = hca_port_inspect(port, &gid, &states[count]);
        if (defect && !*reason)
            snprintf(reason, LIMIT_REASON_BYTES, "%s %s", port->name, defect);
        if (defect)
            continue;
        candidates[count] =
            (struct candidate){port->device->name, state_megabits(&states[count]),
                               states[count].attributes.link_layer == IBV_LINK_LAYER_ETHERNET};
        usable[count++] = port;
    }
    if (!count) {
        no_nic_explain(filter, reason);
        return NULL;
    }
    size_t best = candidate_choose("/sys", candidates, count, request->bus_id, request->local_rank);
    *reason = '\0';
    *state = states[best];
    return usable[best];
}
