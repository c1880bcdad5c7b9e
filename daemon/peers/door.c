/* Chooses a network interface as NCCL does, listens on it, and accepts. */
#include "daemon/peers/door.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <unistd.h>

#include "daemon/daemon.h"
#include "daemon/peers/cluster.h"
#include "daemon/peers/handshake.h"

enum { ACCEPTS_PER_TURN = 64, ACCEPT_PAUSE_MS = 100, LEAST_TIMEOUT_MS = 100 };

struct door {
    SLIST_ENTRY(door) link;
    struct address address;
    size_t holds;
    struct event *accepting, *resuming;
};

static SLIST_HEAD(, door) doors;
static size_t door_count;
static bool port_is_reserved;

/* Addresses. */

struct address_text address_text(struct address address)
{
    struct address_text shown;
    char ip[INET6_ADDRSTRLEN];
    inet_ntop(address.family == 6 ? AF_INET6 : AF_INET, address.ip, ip, sizeof ip);
    snprintf(shown.text, sizeof shown.text, "%s port %u", ip, ntohs(address.port));
    return shown;
}

static bool address_is_link_local(struct address address)
{
    return address.family == 6 && address.ip[0] == 0xfe && (address.ip[1] & 0xc0) == 0x80;
}

socklen_t address_name(struct address address, const char *interface, struct sockaddr_storage *name)
{
    struct sockaddr_in four = {.sin_family = AF_INET, .sin_port = address.port};
    struct sockaddr_in6 six = {.sin6_family = AF_INET6, .sin6_port = address.port};
    memcpy(&four.sin_addr, address.ip, sizeof four.sin_addr);
    memcpy(&six.sin6_addr, address.ip, sizeof six.sin6_addr);
    six.sin6_scope_id = address_is_link_local(address) ? if_nametoindex(interface) : 0;
    socklen_t size = address.family == 6 ? sizeof six : sizeof four;
    memcpy(name, address.family == 6 ? (void *)&six : (void *)&four, size);
    return size;
}

static struct address address_of(const struct sockaddr *name)
{
    struct address address = {0};
    if (name && name->sa_family == AF_INET) {
        const struct sockaddr_in *four = (const void *)name;
        address = (struct address){.family = 4, .port = four->sin_port};
        memcpy(address.ip, &four->sin_addr, sizeof four->sin_addr);
    } else if (name && name->sa_family == AF_INET6) {
        const struct sockaddr_in6 *six = (const void *)name;
        address = (struct address){.family = 6, .port = six->sin6_port};
        memcpy(address.ip, &six->sin6_addr, sizeof six->sin6_addr);
    }
    return address;
}

static bool hosts_equal(struct address one, struct address other)
{
    return one.family == other.family && memcmp(one.ip, other.ip, sizeof one.ip) == 0;
}

/* Interfaces. */

/* A filter is a list of prefixes, or after = of names. After ^ it lists those to leave out. */
static bool filter_admits(const char *filter, const char *name)
{
    bool excludes = *filter == '^';
    filter += excludes;
    bool exact = *filter == '=';
    for (filter += exact; *filter; filter += strcspn(filter, ","), filter += *filter == ',') {
        size_t length = strcspn(filter, ",:");
        if (length && strncmp(filter, name, length) == 0 && (!exact || !name[length]))
            return !excludes;
    }
    return excludes;
}

/* One that is down still counts while a job is waiting for it to come back. */
static struct address interface_address(const struct ifaddrs *interface, uid_t uid)
{
    struct address address = address_of(interface->ifa_addr);
    return interface->ifa_flags & IFF_RUNNING || clusters_use_address(uid, address) ? address
                                                                                    : (struct address){0};
}

/* Every interface has the link-local subnet, so that tells nothing. */
static bool interface_is_near(const struct ifaddrs *interface, struct address other)
{
    struct address own = address_of(interface->ifa_addr), mask = address_of(interface->ifa_netmask);
    for (size_t at = 0; at < sizeof own.ip; at++)
        if ((own.ip[at] ^ other.ip[at]) & mask.ip[at])
            return false;
    return own.family == other.family && mask.family && !address_is_link_local(other);
}

/* The lowest is best. Negative for an address that is not allowed. */
static int interface_grade(const struct ifaddrs *interface, const Ferry__Wishes *wishes,
                           struct address former, uid_t uid)
{
    static const char *const order[] = {"ib", "^docker,lo,virbr", "docker", "lo", "virbr"};
    struct address address = interface_address(interface, uid);
    if (!address.family || (wishes->family && wishes->family != address.family) ||
        (wishes->interfaces && !filter_admits(wishes->interfaces, interface->ifa_name)))
        return -1;
    if (hosts_equal(address, former))
        return 0;
    int kind = 0;
    while (!wishes->interfaces && !filter_admits(order[kind], interface->ifa_name))
        kind++;
    if (!wishes->interfaces && interface_is_near(interface, address_read(wishes->near)))
        return interface->ifa_flags & IFF_LOOPBACK || kind == 0 ? 1 : 5;
    return (kind ? 3 : 2) + 3 * kind + (address.family == 6) + address_is_link_local(address);
}

static char *interfaces_miss(const struct ifaddrs *all, const Ferry__Wishes *wishes, uid_t uid)
{
    char list[LIMIT_REASON_BYTES] = "";
    for (size_t used = 0; all && used < sizeof list; all = all->ifa_next)
        if (interface_address(all, uid).family)
            used += (size_t)snprintf(list + used, sizeof list - used, "%s%s (IPv%d)", used ? ", " : "",
                                     all->ifa_name, interface_address(all, uid).family);
    return must_format("no network interface of host %s matches NCCL_SOCKET_IFNAME=%.64s and "
                       "NCCL_SOCKET_FAMILY=%s; it has %s",
                       node.host, wishes->interfaces ? wishes->interfaces : "(unset)",
                       !wishes->family       ? "(unset)"
                       : wishes->family == 4 ? "AF_INET"
                                             : "AF_INET6",
                       *list ? list : "none that is up");
}

static char *interface_choose(const Ferry__Wishes *wishes, struct address former, struct reach *reach,
                              bool *misused)
{
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return must_format("the daemon of host %s cannot list the network interfaces: %m", node.host);
    int best = -1;
    for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
        int grade = interface_grade(each, wishes, former, reach->uid);
        if (grade < 0 || (best >= 0 && grade >= best))
            continue;
        best = grade;
        reach->address = interface_address(each, reach->uid);
        snprintf(reach->interface, sizeof reach->interface, "%s", each->ifa_name);
    }
    char *fault = best < 0 ? interfaces_miss(all, wishes, reach->uid) : NULL;
    *misused = fault && (wishes->interfaces || wishes->family);
    freeifaddrs(all);
    return fault;
}

/* Listening. */

static void on_resume(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    const struct door *door = argument;
    must(event_add(door->accepting, NULL) == 0);
}

static void on_caller(int socket, short what, void *argument)
{
    (void)what;
    const struct door *door = argument;
    int fd = 0;
    for (int turn = 0; turn < ACCEPTS_PER_TURN && fd >= 0; turn++)
        if ((fd = accept4(socket, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK)) >= 0)
            handshake_answer(fd);
    if (fd < 0 && errno != EAGAIN && errno != ECONNABORTED) {
        event_del(door->accepting);
        event_arm(door->resuming, ACCEPT_PAUSE_MS);
    }
}

static struct door *door_add(int socket, struct address address)
{
    struct door *door = must_alloc(sizeof *door);
    door->address = address;
    door->holds = node.system; /* which never closes one */
    door->accepting = must_event(socket, EV_READ | EV_PERSIST, on_caller, door);
    door->resuming = must_event(-1, 0, on_resume, door);
    must(event_add(door->accepting, NULL) == 0);
    SLIST_INSERT_HEAD(&doors, door, link);
    door_count++;
    return door;
}

void door_release(struct door *door)
{
    if (!door || --door->holds)
        return;
    int socket = event_get_fd(door->accepting);
    event_free(door->accepting);
    event_free(door->resuming);
    close(socket);
    SLIST_REMOVE(&doors, door, door, link);
    door_count--;
    free(door);
}

size_t doors_list(struct address_text texts[static MOST_DOORS])
{
    size_t count = 0;
    const struct door *door;
    SLIST_FOREACH(door, &doors, link)
    texts[count++] = address_text(door->address);
    return count;
}

static void option_set(int socket, int option, int value)
{
    setsockopt(socket, SOL_SOCKET, option, &value, sizeof value);
}

/*
 * SO_REUSEADDR gets past the closed connections of the last daemon, but lets others bind too. So the socket
 * listens for an instant, which only one can, and then drops that option. SO_REUSEPORT admits this daemon's
 * doors. It comes last, or it would admit another daemon of the same user here.
 */
static bool port_reserve(uint16_t port)
{
    struct address any = {.family = 6, .port = htons(port)};
    int fd = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd >= 0) {
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    } else {
        any.family = 4;
        if ((fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) < 0)
            return false;
    }
    struct sockaddr_storage name;
    socklen_t size = address_name(any, "", &name);
    option_set(fd, SO_REUSEADDR, 1);
    if (bind(fd, (struct sockaddr *)&name, size) != 0 || listen(fd, 0) != 0) {
        int error = errno;
        close(fd);
        errno = error;
        return false;
    }
    option_set(fd, SO_REUSEADDR, 0);
    shutdown(fd, SHUT_RDWR);
    option_set(fd, SO_REUSEPORT, 1);
    return true;
}

bool port_reserve_system(bool may_move)
{
    unsigned port = node.port;
    while (!port_reserve((uint16_t)port))
        if (!may_move || errno != EADDRINUSE || ++port > UINT16_MAX)
            return false;
    node.port = (uint16_t)port;
    port_is_reserved = true;
    return true;
}

/* Port 0 lets the kernel choose. */
static struct door *port_take(const struct reach *reach, unsigned port)
{
    struct sockaddr_storage name;
    struct address address = reach->address;
    address.port = htons((uint16_t)port);
    socklen_t size = address_name(address, reach->interface, &name);
    int fd = socket(name.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return NULL;
    option_set(fd, SO_REUSEADDR, 1);
    option_set(fd, SO_REUSEPORT, port_is_reserved);
    if (bind(fd, (struct sockaddr *)&name, size) != 0 || listen(fd, SOMAXCONN) != 0 ||
        getsockname(fd, (struct sockaddr *)&name, &size) != 0) {
        close(fd);
        return NULL;
    }
    address.port = address_of((struct sockaddr *)&name).port;
    return door_add(fd, address);
}

/* From 0 to 0 is any port. */
static struct door *ports_take(const struct reach *reach, unsigned first, unsigned last)
{
    struct door *door;
    SLIST_FOREACH(door, &doors, link)
    {
        unsigned port = ntohs(door->address.port);
        if (hosts_equal(door->address, reach->address) && (!last || (port >= first && port <= last)))
            return door;
    }
    errno = door_count < MOST_DOORS ? EADDRINUSE : EMFILE;
    for (unsigned port = first; !door && port <= last && errno == EADDRINUSE; port++)
        door = port_take(reach, port);
    return door;
}

static char *port_choose(const Ferry__Wishes *wishes, struct address former, struct reach *reach,
                         struct door **held)
{
    unsigned first = node.system ? node.port : MIN(wishes->first_port, UINT16_MAX);
    unsigned last = node.system ? node.port : MIN(wishes->last_port, UINT16_MAX);
    unsigned again = hosts_equal(former, reach->address) ? ntohs(former.port) : 0;
    struct door *door =
        again && (!last || (again >= first && again <= last)) ? ports_take(reach, again, again) : NULL;
    if (door || (door = ports_take(reach, first, last))) {
        door->holds++;
        reach->address = door->address;
        *held = door;
        return NULL;
    }
    reach->address = (struct address){0};
    if (door_count == LIMIT_ADDRESSES)
        return must_format("the daemon of host %s may listen at no more than %d addresses and ports",
                           node.host, LIMIT_ADDRESSES);
    return must_format("the daemon of host %s cannot listen on %s at any port from %u to %u (%s): %m",
                       node.host, reach->interface, first, last ? last : UINT16_MAX,
                       node.system ? "ferryd --port" : "FERRY_PORT_RANGE");
}

int timeout_read(uint32_t milliseconds)
{
    return (int)MAX(MIN(milliseconds, (uint32_t)INT32_MAX), (uint32_t)LEAST_TIMEOUT_MS);
}

char *door_open(const Ferry__Wishes *wishes, uid_t uid, struct address former, struct reach *reach,
                struct door **door, bool *misused)
{
    *misused = false;
    *reach = (struct reach){.uid = uid,
                            .connect_ms = timeout_read(wishes->connect_timeout),
                            .peer_ms = timeout_read(wishes->peer_timeout)};
    char *fault = interface_choose(wishes, former, reach, misused);
    return fault ? fault : port_choose(wishes, former, reach, door);
}
