/* Finds RDMA devices, follows their ports' events, and chooses a rank's. */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "daemon/daemon.h"
#include "daemon/net/verbs.h"
#include "ipc/log.h"
#include "ipc/monotonic.h"

/* In the order of their names, which is alike on like nodes. */
static TAILQ_HEAD(, jack) jacks = TAILQ_HEAD_INITIALIZER(jacks);

/* Why the last scan could not open a device, or "". */
static char scan_fault[LIMIT_REASON_BYTES];

bool verbs_fault(char *fault, const struct jack *jack, const char *deed)
{
    int error = errno;
    struct rlimit limit;
    int used =
        snprintf(fault, LIMIT_REASON_BYTES, "cannot %.64s on %.64s: %s", deed, jack->name, strerror(error));
    if (error == ENOMEM && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY &&
        used < LIMIT_REASON_BYTES)
        snprintf(
            fault + used, LIMIT_REASON_BYTES - (size_t)used,
            "; the daemon's limit on locked memory (RLIMIT_MEMLOCK) is %llu KiB: raise it with ulimit -l or "
            "LimitMEMLOCK",
            (unsigned long long)limit.rlim_cur >> 10);
    errno = error;
    return false;
}

/* Events. */

static void port_note(const struct device *device, int number, bool up)
{
    struct jack *jack;
    TAILQ_FOREACH (jack, &jacks, link) {
        if (jack->device != device || jack->number != number || up == !jack->down_since)
            continue;
        __atomic_store_n(&jack->down_since, up ? 0 : monotonic_ns(), __ATOMIC_RELAXED);
        log_warn("the port of %s %s", jack->name, up ? "is up again" : "went down");
    }
}

/* A queue pair's failure also reaches the end that sends, as a completion. */
static void on_device_event(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct device *device = argument;
    struct ibv_async_event event;
    for (; ibv_get_async_event(device->context, &event) == 0; ibv_ack_async_event(&event)) {
        if (event.event_type == IBV_EVENT_PORT_ERR || event.event_type == IBV_EVENT_PORT_ACTIVE)
            port_note(device, event.element.port_num, event.event_type == IBV_EVENT_PORT_ACTIVE);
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

/* A driver that takes dma-bufs gets as far as refusing the descriptor. */
static bool dmabuf_probe(struct ibv_context *context)
{
    struct ibv_pd *pd = ibv_alloc_pd(context);
    if (!pd)
        return false;
    bool takes = !ibv_reg_dmabuf_mr(pd, 0, 0, 0, -1, 0) && errno != EOPNOTSUPP && errno != EPROTONOSUPPORT;
    ibv_dealloc_pd(pd);
    return takes;
}

static void jack_add(struct device *device, uint8_t number)
{
    static uint32_t ids;
    struct jack *jack = must_alloc(sizeof *jack), *later;
    *jack = (struct jack){.device = device, .id = ++ids, .number = number};
    snprintf(jack->name, sizeof jack->name, "%s:%u", device->name, number);
    TAILQ_FOREACH (later, &jacks, link)
        if (strverscmp(later->name, jack->name) > 0)
            break;
    if (later)
        TAILQ_INSERT_BEFORE(later, jack, link);
    else
        TAILQ_INSERT_TAIL(&jacks, jack, link);
}

static void locked_limit_raise(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) == 0)
        setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}

static void device_open(struct ibv_device *found)
{
    locked_limit_raise();
    struct ibv_device_attr limits;
    struct ibv_context *context = ibv_open_device(found);
    if (!context || (errno = ibv_query_device(context, &limits)) || !limits.phys_port_cnt) {
        snprintf(scan_fault, sizeof scan_fault,
                 "the daemon cannot open %s (%m): give it access to /dev/infiniband",
                 ibv_get_device_name(found));
        if (context)
            ibv_close_device(context);
        return;
    }
    struct device *device = must_alloc(sizeof *device);
    *device = (struct device){.context = context, .limits = limits, .name = ibv_get_device_name(found)};
    device->provider = provider_find("/sys", device->name);
    device->takes_dmabuf = dmabuf_probe(context);
    fcntl(context->async_fd, F_SETFL, O_NONBLOCK);
    device->events = must_event(context->async_fd, EV_READ | EV_PERSIST, on_device_event, device);
    must(event_add(device->events, NULL) == 0);
    for (unsigned number = 1; number <= limits.phys_port_cnt; number++)
        jack_add(device, (uint8_t)number);
}

static bool device_is_open(const struct ibv_device *found)
{
    const struct jack *jack;
    TAILQ_FOREACH (jack, &jacks, link)
        if (jack->device->context->device == found && !jack->device->dead)
            return true;
    return false;
}

/* Devices may appear at any time, as when one is moved into the daemon's namespace. */
static void devices_scan(void)
{
    *scan_fault = '\0';
    struct ibv_device **list = ibv_get_device_list(NULL);
    if (!list)
        return;
    for (struct ibv_device **found = list; *found; found++)
        if (!device_is_open(*found))
            device_open(*found);
    ibv_free_device_list(list);
}

/* Describing and choosing. */

static bool gid_read(const struct jack *jack, const struct gid_preference *wanted, struct jack_state *state)
{
    size_t most = (size_t)state->attributes.gid_tbl_len * jack->device->limits.phys_port_cnt + 1;
    struct ibv_gid_entry *table = must_alloc(most * sizeof *table);
    ssize_t count = ibv_query_gid_table(jack->device->context, table, most, 0);
    const struct ibv_gid_entry *chosen =
        gid_choose(table, count < 0 ? 0 : (size_t)count, jack->number, wanted);
    if (chosen)
        state->gid = *chosen;
    free(table);
    return chosen;
}

/* Returns NULL, or what keeps ranks from using it, in words that follow its name. */
static const char *jack_inspect(const struct jack *jack, const struct gid_preference *gid,
                                struct jack_state *state)
{
    const struct device *device = jack->device;
    memset(state, 0, sizeof *state);
    if (ibv_query_port(device->context, jack->number, &state->attributes) != 0)
        return "does not answer: see the kernel's log";
    if (state->attributes.state != IBV_PORT_ACTIVE)
        return "is down: check its cable, its interface and the subnet manager";
    if (!gid_read(jack, gid, state))
        return gid->index < 0 ? "has no GID: give its interface an address"
                              : "has no GID at NCCL_IB_GID_INDEX: unset that, or see `ibv_devinfo -v`";
    if (device->context->device->transport_type != IBV_TRANSPORT_IB ||
        device->limits.atomic_cap == IBV_ATOMIC_NONE)
        return "lacks reliable connections with atomics: set NCCL_IB_DISABLE=1";
    return NULL;
}

static uint32_t state_megabits(const struct jack_state *state)
{
    return link_megabits(state->attributes.active_speed, state->attributes.active_width);
}

void jack_describe(const struct jack *jack, const struct jack_state *state, struct nic *nic)
{
    *nic = (struct nic){.megabits = state_megabits(state),
                        .up = state->attributes.state == IBV_PORT_ACTIVE,
                        .reaches_gpu = jack->device->takes_dmabuf};
    snprintf(nic->name, sizeof nic->name, "%s", jack->name);
    snprintf(nic->provider, sizeof nic->provider, "%s", jack->device->provider->name);
    struct in6_addr gid;
    memcpy(&gid, state->gid.gid.raw, sizeof gid);
    if (state->attributes.link_layer != IBV_LINK_LAYER_ETHERNET)
        snprintf(nic->address, sizeof nic->address, "LID %u", state->attributes.lid);
    else if (IN6_IS_ADDR_V4MAPPED(&gid))
        inet_ntop(AF_INET, &gid.s6_addr[12], nic->address, sizeof nic->address);
    else if (!IN6_IS_ADDR_UNSPECIFIED(&gid))
        inet_ntop(AF_INET6, &gid, nic->address, sizeof nic->address);
}

size_t jacks_describe(struct nic *nics, size_t most)
{
    devices_scan();
    size_t count = 0;
    const struct jack *jack;
    TAILQ_FOREACH (jack, &jacks, link) {
        if (jack->device->dead || count == most)
            continue;
        struct jack_state state;
        jack_inspect(jack, &(struct gid_preference){.index = -1}, &state);
        jack_describe(jack, &state, &nics[count++]);
    }
    return count;
}

static void mismatch_explain(const char *filter, char *fault)
{
    char names[LIMIT_REASON_BYTES] = "";
    const struct jack *jack;
    TAILQ_FOREACH (jack, &jacks, link)
        if (!jack->device->dead)
            snprintf(names + strlen(names), sizeof names - strlen(names), " %s", jack->name);
    snprintf(fault, LIMIT_REASON_BYTES, "NCCL_IB_HCA=%.48s matches no RDMA NIC; this node has%.160s", filter,
             *names ? names : " none");
}

/* `fault` has the flaw of the first NIC that the filter admits, if there is one. */
static void lack_explain(const char *filter, char *fault)
{
    int error = ENETDOWN;
    if (!*fault && *scan_fault) {
        memcpy(fault, scan_fault, sizeof scan_fault);
    } else if (!*fault && filter) {
        mismatch_explain(filter, fault);
        error = ENXIO;
    } else if (!*fault) {
        snprintf(fault, LIMIT_REASON_BYTES, "libibverbs finds no RDMA device on this node");
        error = ENODEV;
    }
    errno = error;
}

static struct gid_preference preference_read(const struct port_request *request)
{
    struct gid_preference gid = {.index = port_number(request, SETTING_NCCL_IB_GID_INDEX),
                                 .ipv6 = port_number(request, SETTING_NCCL_IB_ADDR_FAMILY) == 6,
                                 .roce_v1 = port_number(request, SETTING_NCCL_IB_ROCE_VERSION_NUM) == 1};
    const char *range = port_setting(request, "NCCL_IB_ADDR_RANGE");
    if (range)
        subnet_parse(range, &gid.range);
    return gid;
}

struct jack *jack_choose(const struct port_request *request, struct jack_state *state, char *fault)
{
    const char *filter = port_setting(request, "NCCL_IB_HCA");
    struct gid_preference gid = preference_read(request);
    struct jack *usable[MOST_CANDIDATES], *jack;
    struct candidate candidates[MOST_CANDIDATES];
    static struct jack_state states[MOST_CANDIDATES];
    size_t count = 0;
    *fault = '\0';
    devices_scan();
    TAILQ_FOREACH (jack, &jacks, link) {
        if (jack->device->dead || count == MOST_CANDIDATES ||
            !hca_filter_admits(filter, jack->device->name, jack->number))
            continue;
        const char *flaw = jack_inspect(jack, &gid, &states[count]);
        if (flaw && !*fault)
            snprintf(fault, LIMIT_REASON_BYTES, "%s %s", jack->name, flaw);
        if (flaw)
            continue;
        candidates[count] =
            (struct candidate){jack->device->name, state_megabits(&states[count]),
                               states[count].attributes.link_layer == IBV_LINK_LAYER_ETHERNET};
        usable[count++] = jack;
    }
    if (!count) {
        lack_explain(filter, fault);
        return NULL;
    }
    size_t best = candidate_choose("/sys", candidates, count, request->bus_id, request->local_rank);
    *fault = '\0';
    *state = states[best];
    return usable[best];
}
