/* The TCP transport's ports, and the life of its links. The node with the lower number dials their streams.
 */
#include "daemon/net/tcp.h"

#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/daemon.h"
#include "daemon/gin/patience.h"
#include "daemon/net/interfaces.h"
#include "daemon/net/sockets.h"
#include "ipc/settings_table.h"

enum { STRIPE_ALIGNMENT = 4096 };

struct tcp_port {
    struct port port;
    uint32_t stripes, stripe_bytes;
};

/* From the end that dials. */
struct tcp_hello {
    uint32_t version, stripes;
};

/* The rank's value, else the daemon's, else `fallback`. */
static uint32_t wish_read(const struct port_request *request, enum setting setting, long long fallback)
{
    const char *text = port_setting(request, setting_rows[setting].name);
    long long value;
    if (!text || !setting_parse(&setting_rows[setting], text, &value))
        value = setting_is_set(setting) || setting_rows[setting].fallback ? setting_int(setting) : fallback;
    return (uint32_t)value;
}

static struct port *tcp_port_open(const struct port_request *request, char *fault)
{
    (void)fault;
    struct tcp_port *port = must_alloc(sizeof *port);
    interface_describe(request->interface, &port->port.nic);
    port->stripes = wish_read(request, SETTING_FERRY_TCP_STRIPES, MIN(cpu_count() / 5, 4));
    port->stripe_bytes = wish_read(request, SETTING_FERRY_TCP_STRIPE_BYTES, 0);
    return &port->port;
}

static void tcp_port_close(struct port *port)
{
    free(port);
}

static bool tcp_mesh_open(struct net_mesh *net, struct port *port, char *fault)
{
    (void)fault;
    struct tcp_mesh *mesh = net->state = must_alloc(sizeof *mesh);
    mesh->stripes = CONTAINER_OF(port, struct tcp_port, port)->stripes;
    mesh->stripe_bytes = CONTAINER_OF(port, struct tcp_port, port)->stripe_bytes;
    return true;
}

static void tcp_mesh_close(struct net_mesh *net)
{
    free(net->state);
}

void tcp_activate(struct tcp_link *link)
{
    if (!link->is_active && link->ready)
        LIST_INSERT_HEAD(&link->mesh->active, link, link);
    link->is_active = link->ready;
}

void tcp_fail(struct tcp_link *link, const char *what, const char *detail)
{
    link->failed = true;
    link_fail(link->net, "%s %s", what, detail);
}

/* Stripes. */

static struct lane *lane_of(const struct tcp_link *link, uint32_t stripe, bool sends)
{
    return sends ? &link->stripes[stripe]->out : &link->stripes[stripe]->in;
}

uint64_t stripes_post(struct tcp_link *link, bool sends, char *bytes, size_t size)
{
    size_t each = roundup(howmany(size, link->stripe_count), STRIPE_ALIGNMENT);
    for (uint32_t i = 0; i < link->stripe_count; i++) {
        size_t start = MIN(i * each, size);
        lane_post(lane_of(link, i, sends), bytes + start, MIN(each, size - start));
    }
    return lane_of(link, 0, sends)->posted;
}

uint64_t stripes_finished(const struct tcp_link *link, bool sends)
{
    uint64_t least = UINT64_MAX;
    for (uint32_t i = 0; i < link->stripe_count; i++) {
        uint64_t finished = lane_finished(lane_of(link, i, sends));
        least = MIN(least, finished);
    }
    return least;
}

/* Returns whether any haul is unfinished. */
static bool stripes_check(struct tcp_link *link)
{
    for (uint32_t i = 0; i < 2 * link->stripe_count; i++)
        if (lane_error(lane_of(link, i / 2, i % 2)))
            link_fail(link->net, "a stripe failed: %s",
                      strerrordesc_np(lane_error(lane_of(link, i / 2, i % 2))));
    return tcp_awaits_stripes(link) ||
           (link->stripe_count && stripes_finished(link, true) != link->stripes[0]->out.posted);
}

/* Turns. */

static void stream_watch(struct tcp_link *link)
{
    worker_watch(link->net->mesh->worker, &link->stream,
                 (tcp_awaits_stripes(link) ? 0 : EPOLLIN) | (link->blocked ? EPOLLOUT : 0));
}

static void on_stream(struct watch *watch, uint32_t events)
{
    struct tcp_link *link = CONTAINER_OF(watch, struct tcp_link, stream);
    if (events & ~EPOLLIN)
        link->blocked = false;
    if (events & ~EPOLLOUT)
        tcp_receive(link, true);
    tcp_settle(link);
    tcp_activate(link);
}

static bool link_turn(struct tcp_link *link)
{
    bool hauling = stripes_check(link), worked = tcp_has_stripes_in(link);
    if (worked)
        tcp_receive(link, true);
    worked |= !link->failed && tcp_send(link);
    worked |= tcp_settle(link);
    stream_watch(link);
    if (!worked && !hauling && (link->blocked || link->landed == link->landed_told)) {
        LIST_REMOVE(link, link);
        link->is_active = false;
    }
    return worked;
}

static bool tcp_progress(struct net_mesh *net)
{
    struct tcp_mesh *mesh = net->state;
    bool worked = false;
    for (struct tcp_link *link = LIST_FIRST(&mesh->active), *next; link; link = next) {
        next = LIST_NEXT(link, link);
        worked |= link_turn(link);
    }
    return worked;
}

/* Haulers wake a worker that dozes, but one that ended just before must be noticed here. */
static bool tcp_doze(struct net_mesh *net)
{
    struct tcp_mesh *mesh = net->state;
    struct tcp_link *link;
    LIST_FOREACH (link, &mesh->active, link)
        link->receipt_due = 0;
    return !tcp_progress(net);
}

static void tcp_post(struct net_link *net, struct transfer *transfer)
{
    struct tcp_link *link = net->state;
    transfer->next = NULL;
    *link->backlog_end = transfer;
    link->backlog_end = &transfer->next;
    tcp_activate(link);
}

static uint32_t tcp_idle_ms(struct net_link *net)
{
    const struct tcp_link *link = net->state;
    uint32_t least = link->ready ? socket_idle_ms(link->stream.fd) : UINT32_MAX;
    for (uint32_t i = 0; link->ready && i < link->stripe_count; i++) {
        uint32_t idle = socket_idle_ms(link->stripes[i]->socket);
        least = MIN(least, idle);
    }
    return least;
}

static bool tcp_is_flushed(struct net_link *net)
{
    const struct tcp_link *link = net->state;
    return !link->ready || (link->landed == link->landed_told && socket_is_flushed(link->stream.fd));
}

/* Opening and closing. */

static void tcp_link_open(struct net_link *net)
{
    struct tcp_link *link = net->state = must_alloc(sizeof *link);
    link->net = net;
    link->mesh = net->mesh->state;
    link->stream = (struct watch){.ready = on_stream, .fd = -1};
    link->backlog_end = &link->backlog;
    STAILQ_INIT(&link->unsent);
    STAILQ_INIT(&link->writes);
    STAILQ_INIT(&link->reads);
    STAILQ_INIT(&link->answers);
    STAILQ_INIT(&link->spare);
    if (net->mesh->node > net->node)
        return;
    link->agreed = true;
    link->stripe_count = link->mesh->stripes;
    link_tell(net, &(struct tcp_hello){TCP_VERSION, link->stripe_count}, sizeof(struct tcp_hello));
    for (uint32_t stream = 0; stream <= link->stripe_count; stream++)
        link_dial(net, stream);
}

static void link_try_start(struct tcp_link *link)
{
    bool whole = link->agreed && link->stream.fd >= 0;
    for (uint32_t i = 0; i < link->stripe_count; i++)
        whole = whole && link->stripes[i];
    link->ready = whole;
    tcp_activate(link);
}

static void tcp_heard(struct net_link *net, const void *message, size_t size)
{
    struct tcp_link *link = net->state;
    const struct tcp_hello *hello = message;
    if (link->agreed || size < sizeof *hello || hello->version != TCP_VERSION ||
        hello->stripes > MOST_STRIPES) {
        tcp_fail(link, "it sent", "a bad greeting, or one of another release");
        return;
    }
    link->agreed = true;
    link->stripe_count = hello->stripes;
    link_try_start(link);
}

static void tcp_connected(struct net_link *net, uint32_t stream, int socket)
{
    struct tcp_link *link = net->state;
    if (link->ready || stream > MOST_STRIPES ||
        (stream ? link->stripes[stream - 1] != NULL : link->stream.fd >= 0)) {
        close(socket);
        return;
    }
    if (stream) {
        struct stripe *stripe = link->stripes[stream - 1] = must_alloc(sizeof *stripe);
        stripe->socket = socket;
        if (!lane_attach(&stripe->out, stream - 1, true, socket, net->mesh->worker) ||
            !lane_attach(&stripe->in, stream - 1, false, socket, net->mesh->worker)) {
            link_fail(net, "this daemon cannot start a thread: %m");
            link->agreed = false;
        }
    } else {
        link->stream.fd = socket;
    }
    link_try_start(link);
}

/* Another connection's end may have overtaken the last receipt. One from here lets the other end complete
 * too. */
static void tcp_link_close(struct net_link *net)
{
    struct tcp_link *link = net->state;
    link->backlog = NULL;
    link->receipt_due = 0;
    if (link->ready) {
        tcp_receive(link, true);
        tcp_settle(link);
    }
    if (link->ready && !link->failed && STAILQ_EMPTY(&link->unsent))
        tcp_send(link);
    for (uint32_t i = 0; i < MOST_STRIPES; i++) {
        if (link->stripes[i]) {
            lane_detach(&link->stripes[i]->out);
            lane_detach(&link->stripes[i]->in);
            close(link->stripes[i]->socket);
            free(link->stripes[i]);
        }
    }
    worker_watch(net->mesh->worker, &link->stream, 0);
    if (link->stream.fd >= 0)
        close(link->stream.fd);
    if (link->is_active)
        LIST_REMOVE(link, link);
    link_unreach(link->hold);
    struct parcels *lists[] = {&link->unsent, &link->writes, &link->reads, &link->answers, &link->spare};
    for (size_t i = 0; i < sizeof lists / sizeof(struct parcels *); i++)
        parcels_free(lists[i]);
    free(link);
}

const struct transport transport_tcp = {
    .name = "tcp",
    .nics = interfaces_list,
    .port_open = tcp_port_open,
    .port_close = tcp_port_close,
    .mesh_open = tcp_mesh_open,
    .mesh_close = tcp_mesh_close,
    .progress = tcp_progress,
    .doze = tcp_doze,
    .link_open = tcp_link_open,
    .link_close = tcp_link_close,
    .post = tcp_post,
    .idle_ms = tcp_idle_ms,
    .is_flushed = tcp_is_flushed,
    .heard = tcp_heard,
    .connected = tcp_connected,
};
