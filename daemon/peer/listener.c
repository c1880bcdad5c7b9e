/* Chooses a network interface as NCCL does, listens on it, and accepts. */
#include "daemon/peer/listener.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <unistd.h>

#include "daemon/peer/handshake.h"

enum { ACCEPTS_PER_TURN = 64, ACCEPT_PAUSE_MS = 100, MIN_TIMEOUT_MS = 100 };

struct peer_listener {
    SLIST_ENTRY(peer_listener) link;
    struct address address;
    size_t holds;
    struct event *accepting, *resuming;
};

static SLIST_HEAD(, peer_listener) listeners;
static size_t listener_count;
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

socklen_t address_to_sockaddr(struct address address, const char *interface, struct sockaddr_storage *name)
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

struct address address_of_peer(int socket)
{
    struct sockaddr_storage name = {0};
    getpeername(socket, (struct sockaddr *)&name, &(socklen_t){sizeof name});
    return address_of((struct sockaddr *)&name);
}

static bool hosts_equal(struct address one, struct address other)
{
    return one.family == other.family && memcmp(one.ip, other.ip, sizeof one.ip) == 0;
}

/* Interfaces. */

/* NCCL_SOCKET_IFNAME's syntax: a list of prefixes, or of exact names after =. A leading ^ excludes them. */
static bool filter_matches(const char *filter, const char *name)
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

/* An interface that is down still counts while a job is waiting for it to recover. */
static struct address interface_address(const struct ifaddrs *interface, uid_t uid)
{
    struct address address = address_of(interface->ifa_addr);
    return interface->ifa_flags & IFF_RUNNING || peer_events.address_in_use(uid, address)
               ? address
               : (struct address){0};
}

/* Every interface is on the link-local subnet, so that one does not count. */
static bool interface_shares_subnet(const struct ifaddrs *interface, struct address other)
{
    struct address own = address_of(interface->ifa_addr), mask = address_of(interface->ifa_netmask);
    for (size_t at = 0; at < sizeof own.ip; at++)
        if ((own.ip[at] ^ other.ip[at]) & mask.ip[at])
            return false;
    return own.family == other.family && mask.family && !address_is_link_local(other);
}

/* Lower is better. Negative if the settings exclude the address. `previous` counts even while it is down. */
static int interface_score(const struct ifaddrs *interface, const Ferry__NetOptions *options,
                           struct address previous, uid_t uid)
{
    static const char *const order[] = {"ib", "^docker,lo,virbr", "docker", "lo", "virbr"};
    struct address address = address_of(interface->ifa_addr);
    bool is_previous = hosts_equal(address, previous);
    if (!address.family || (!is_previous && !interface_address(interface, uid).family) ||
        (options->family && options->family != address.family) ||
        (options->interfaces && !filter_matches(options->interfaces, interface->ifa_name)))
        return -1;
    if (is_previous)
        return 0;
    int kind = 0;
    while (!options->interfaces && !filter_matches(order[kind], interface->ifa_name))
        kind++;
    if (!options->interfaces && interface_shares_subnet(interface, address_read(options->preferred_subnet)))
        return interface->ifa_flags & IFF_LOOPBACK || kind == 0 ? 1 : 5;
    return (kind ? 3 : 2) + 3 * kind + (address.family == 6) + address_is_link_local(address);
}

static char *no_interface_error(const struct ifaddrs *all, const Ferry__NetOptions *options, uid_t uid)
{
    char list[LIMIT_REASON_BYTES] = "";
    for (size_t used = 0; all && used < sizeof list; all = all->ifa_next)
        if (interface_address(all, uid).family)
            used += (size_t)snprintf(list + used, sizeof list - used, "%s%s (IPv%d)", used ? ", " : "",
                                     all->ifa_name, interface_address(all, uid).family);
    return must_format("no network interface of host %s matches NCCL_SOCKET_IFNAME=%.64s and "
                       "NCCL_SOCKET_FAMILY=%s; it has %s",
                       node.host, options->interfaces ? options->interfaces : "(unset)",
                       !options->family       ? "(unset)"
                       : options->family == 4 ? "AF_INET"
                                              : "AF_INET6",
                       *list ? list : "none that is up");
}

/* An address that leads to no other node, or only with the right interface named, is no alternate. */
static bool may_be_alternate(const struct ifaddrs *interface, const Ferry__NetOptions *options)
{
    return !(interface->ifa_flags & IFF_LOOPBACK) &&
           !address_is_link_local(address_of(interface->ifa_addr)) &&
           (options->interfaces || filter_matches("^docker,virbr", interface->ifa_name));
}

/* The best address of each of the next best interfaces. */
static void alternates_choose(const struct ifaddrs *all, const Ferry__NetOptions *options,
                              struct peer_config *config)
{
    const char *taken[1 + ADDRESS_ALTERNATES] = {config->interface};
    for (size_t count = 0; count < ADDRESS_ALTERNATES && taken[count]; count++) {
        int best = -1;
        for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
            int score = interface_score(each, options, (struct address){0}, config->uid);
            size_t at = 0;
            while (at <= count && strcmp(taken[at], each->ifa_name) != 0)
                at++;
            if (score < 0 || (best >= 0 && score >= best) || at <= count || !may_be_alternate(each, options))
                continue;
            best = score;
            config->alternates.list[count] = address_of(each->ifa_addr);
            taken[count + 1] = each->ifa_name;
        }
    }
}

struct alternates alternates_of_host(struct alternates claimed)
{
    struct alternates kept = {0};
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return kept;
    for (uint32_t at = 0, count = 0; at < alternates_count(&claimed); at++) {
        const struct ifaddrs *each = all;
        while (each && !hosts_equal(address_of(each->ifa_addr), claimed.list[at]))
            each = each->ifa_next;
        if (each)
            kept.list[count++] = address_of(each->ifa_addr);
    }
    freeifaddrs(all);
    return kept;
}

static char *interface_choose(const Ferry__NetOptions *options, struct address previous,
                              struct peer_config *config, bool *bad_settings)
{
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return must_format("the daemon of host %s cannot list the network interfaces: %m", node.host);
    int best = -1;
    bool is_loopback = false;
    for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
        int score = interface_score(each, options, previous, config->uid);
        if (score < 0 || (best >= 0 && score >= best))
            continue;
        best = score;
        config->address = address_of(each->ifa_addr);
        snprintf(config->interface, sizeof config->interface, "%s", each->ifa_name);
        is_loopback = each->ifa_flags & IFF_LOOPBACK;
    }
    if (best >= 0 && !is_loopback)
        alternates_choose(all, options, config);
    char *errmsg = best < 0 ? no_interface_error(all, options, config->uid) : NULL;
    *bad_settings = errmsg && (options->interfaces || options->family);
    freeifaddrs(all);
    return errmsg;
}

/* Listening. */

static void on_resume(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    const struct peer_listener *listener = argument;
    must(event_add(listener->accepting, NULL) == 0);
}

static void on_accept(int socket, short what, void *argument)
{
    (void)what;
    const struct peer_listener *listener = argument;
    int fd = 0;
    for (int turn = 0; turn < ACCEPTS_PER_TURN && fd >= 0; turn++)
        if ((fd = accept4(socket, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK)) >= 0)
            handshake_accept(fd);
    if (fd < 0 && errno != EAGAIN && errno != ECONNABORTED) {
        event_del(listener->accepting);
        event_arm(listener->resuming, ACCEPT_PAUSE_MS);
    }
}

static struct peer_listener *listener_add(int socket, struct address address)
{
    struct peer_listener *listener = must_alloc(sizeof *listener);
    listener->address = address;
    listener->holds = node.system; /* a system daemon never closes a listener */
    listener->accepting = must_event(socket, EV_READ | EV_PERSIST, on_accept, listener);
    listener->resuming = must_event(-1, 0, on_resume, listener);
    must(event_add(listener->accepting, NULL) == 0);
    SLIST_INSERT_HEAD(&listeners, listener, link);
    listener_count++;
    return listener;
}

struct peer_listener *peer_listener_hold(struct peer_listener *listener)
{
    if (listener)
        listener->holds++;
    return listener;
}

void peer_listener_release(struct peer_listener *listener)
{
    if (!listener || --listener->holds)
        return;
    int socket = event_get_fd(listener->accepting);
    event_free(listener->accepting);
    event_free(listener->resuming);
    close(socket);
    SLIST_REMOVE(&listeners, listener, peer_listener, link);
    listener_count--;
    free(listener);
}

size_t peer_listeners_list(struct address_text texts[static MAX_PEER_LISTENERS])
{
    size_t at = listener_count;
    const struct peer_listener *listener;
    SLIST_FOREACH (listener, &listeners, link)
        texts[--at] = address_text(listener->address);
    return listener_count;
}

static void option_set(int socket, int option, int value)
{
    setsockopt(socket, SOL_SOCKET, option, &value, sizeof value);
}

/*
 * SO_REUSEADDR gets past the last daemon's closed connections, but also lets others bind. So the socket
 * listens for an instant, which only one can, and then drops that option. SO_REUSEPORT lets this daemon's
 * listeners bind. It is set last, or it would let in another daemon of the same user.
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
    socklen_t size = address_to_sockaddr(any, "", &name);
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
static struct peer_listener *port_take(const struct peer_config *config, unsigned port)
{
    struct sockaddr_storage name;
    struct address address = config->address;
    address.port = htons((uint16_t)port);
    socklen_t size = address_to_sockaddr(address, config->interface, &name);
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
    return listener_add(fd, address);
}

/* Reuses or opens a listener in the range. 0 to 0 means any port. */
static struct peer_listener *ports_take(const struct peer_config *config, unsigned first, unsigned last)
{
    struct peer_listener *listener;
    SLIST_FOREACH (listener, &listeners, link) {
        unsigned port = ntohs(listener->address.port);
        if (hosts_equal(listener->address, config->address) && (!last || (port >= first && port <= last)))
            return listener;
    }
    errno = listener_count < MAX_PEER_LISTENERS ? EADDRINUSE : EMFILE;
    for (unsigned port = first; !listener && port <= last && errno == EADDRINUSE; port++)
        listener = port_take(config, port);
    return listener;
}

/* Listens at the config's address, at port `preferred` if that is possible. Returns a reference, or NULL. */
static struct peer_listener *listener_take(const struct peer_config *config, unsigned preferred)
{
    unsigned first = config->first_port, last = config->last_port;
    struct peer_listener *listener = preferred && (!last || (preferred >= first && preferred <= last))
                                         ? ports_take(config, preferred, preferred)
                                         : NULL;
    return peer_listener_hold(listener ? listener : ports_take(config, first, last));
}

void peer_listen_alternates(struct peer_config *config, struct peer_listener *held[static ADDRESS_ALTERNATES])
{
    struct peer_config other = *config;
    config->alternates = (struct alternates){0};
    for (uint32_t at = 0, kept = 0; config->address.family && at < alternates_count(&other.alternates);
         at++) {
        other.address = other.alternates.list[at];
        struct peer_listener *listener = listener_take(&other, ntohs(config->address.port));
        if (!listener)
            continue;
        peer_listener_release(held[kept]);
        held[kept] = listener;
        config->alternates.list[kept++] = listener->address;
    }
}

static char *port_choose(struct address previous, struct peer_config *config, struct peer_listener **held)
{
    unsigned first = config->first_port, last = config->last_port;
    struct peer_listener *listener =
        listener_take(config, hosts_equal(previous, config->address) ? ntohs(previous.port) : 0);
    if (listener) {
        config->address = listener->address;
        *held = listener;
        return NULL;
    }
    config->address = (struct address){0};
    if (listener_count == LIMIT_ADDRESSES)
        return must_format("the daemon of host %s may listen at no more than %d addresses and ports",
                           node.host, LIMIT_ADDRESSES);
    return must_format("the daemon of host %s cannot listen on %s at any port from %u to %u (%s): %m",
                       node.host, config->interface, first, last ? last : UINT16_MAX,
                       node.system ? "ferryd --port" : "FERRY_PORT_RANGE");
}

int timeout_clamp(uint32_t milliseconds)
{
    return (int)MAX(MIN(milliseconds, (uint32_t)INT32_MAX), (uint32_t)MIN_TIMEOUT_MS);
}

char *peer_listen(const Ferry__NetOptions *options, uid_t uid, struct address previous,
                  struct peer_config *config, struct peer_listener **listener, bool *bad_settings)
{
    *bad_settings = false;
    *config = (struct peer_config){
        .uid = uid,
        .first_port = node.system ? node.port : (uint16_t)MIN(options->first_port, UINT16_MAX),
        .last_port = node.system ? node.port : (uint16_t)MIN(options->last_port, UINT16_MAX),
        .connect_ms = timeout_clamp(options->connect_timeout),
        .peer_ms = timeout_clamp(options->peer_timeout),
        .restart_ms = timeout_clamp(MIN(options->restart_timeout, options->peer_timeout))};
    char *errmsg = interface_choose(options, previous, config, bad_settings);
    return errmsg ? errmsg : port_choose(previous, config, listener);
}
