/* Opens, polls and closes TCP links. The node with the lower number dials a link's streams. */
#include "daemon/net/tcp/tcp.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/base/daemon.h"
#include "daemon/base/tcp_options.h"
#include "daemon/base/thread.h"
#include "ipc/settings_table.h"

enum { STRIPE_ALIGNMENT = 4096, EPOCHS = TRANSPORT_STREAM_END / TRANSPORT_STREAMS - 1 };

struct tcp_iface {
    struct net_iface net;
    uint32_t stripes, stripe_bytes;
};

/* Sent by the end that dials. */
struct tcp_hello {
    uint32_t version, stripes;
};

/* The rank's value, else the daemon's, else `fallback`. */
static uint32_t option_read(const struct nic_request *request, enum setting setting, long long fallback)
{
    const char *text = nic_request_text(request, setting_rows[setting].name);
    long long value;
    if (!text || !setting_parse(&setting_rows[setting], text, &value))
        value = setting_is_set(setting) || setting_rows[setting].fallback ? setting_int(setting) : fallback;
    return (uint32_t)value;
}

static size_t tcp_nics(struct nic *nics, size_t max)
{
    return interfaces_find(NULL, nics, max);
}

static struct net_iface *tcp_iface_open(const struct nic_request *request, char *reason)
{
    (void)reason;
    struct tcp_iface *iface = must_alloc(sizeof *iface);
    iface->net.nic = (struct nic){.provider = "tcp"};
    if (!interfaces_find(request->interface, &iface->net.nic, 1))
        snprintf(iface->net.nic.name, sizeof iface->net.nic.name, "%s", request->interface);
    snprintf(iface->net.device, sizeof iface->net.device, "/sys/class/net/%.64s/device", iface->net.nic.name);
    iface->stripes = option_read(request, SETTING_FERRY_TCP_STRIPES, MIN(cpu_count() / 5, 4));
    iface->stripe_bytes = option_read(request, SETTING_FERRY_TCP_STRIPE_BYTES, 0);
    return &iface->net;
}

static void tcp_iface_close(struct net_iface *iface)
{
    free(iface);
}

static bool tcp_comm_open(struct net_comm *net, struct net_iface *iface, char *reason)
{
    (void)reason;
    struct tcp_comm *comm = net->state = must_alloc(sizeof *comm);
    comm->stripes = CONTAINER_OF(iface, struct tcp_iface, net)->stripes;
    comm->stripe_bytes = CONTAINER_OF(iface, struct tcp_iface, net)->stripe_bytes;
    return true;
}

static void tcp_comm_close(struct net_comm *net)
{
    free(net->state);
}

void tcp_activate(struct tcp_link *link)
{
    if (!link->is_active && link->ready)
        LIST_INSERT_HEAD(&link->comm->active, link, entry);
    link->is_active = link->ready;
}

void tcp_fail(struct tcp_link *link, const char *what, const char *detail)
{
    link->failed = true;
    link->net->events->fail(link->net, "%s %s", what, detail);
}

/* Stripes. */

static struct stripe_stream *stream_of(const struct tcp_link *link, uint32_t stripe, bool sends)
{
    return sends ? &link->stripes[stripe]->out : &link->stripes[stripe]->in;
}

void stripes_post(struct tcp_link *link, bool sends, const struct tcp_frame *frame, char *bytes,
                  uint32_t *ios, bool in_place)
{
    size_t each = roundup(howmany(frame->size, frame->stripes), STRIPE_ALIGNMENT);
    *ios = (uint32_t)howmany(frame->size, each);
    for (size_t i = 0; i * each < frame->size; i++)
        stripe_stream_post(
            stream_of(link, (frame->first_stripe + i) % link->stripe_count, sends),
            (struct stripe_io){bytes + i * each, MIN(each, frame->size - i * each), ios, in_place});
}

/* Notes whether a stripe has failed. Returns whether any stripe I/O is unfinished. */
static bool stripes_check(struct tcp_link *link)
{
    bool unfinished = false;
    for (uint32_t i = 0; i < 2 * link->stripe_count; i++) {
        const struct stripe_stream *stream = stream_of(link, i / 2, i % 2);
        int error = __atomic_load_n(&stream->error, __ATOMIC_SEQ_CST);
        link->lost = error ? error : link->lost;
        unfinished |= stripe_stream_unfinished(stream) != 0;
    }
    return unfinished;
}

/* Progress. */

static void on_stripe_error(struct watch *watch, uint32_t events)
{
    (void)events;
    struct tcp_link *link = CONTAINER_OF(watch, struct stripe, socket)->link;
    link->lost = ECONNRESET;
    tcp_activate(link);
}

static void on_stream(struct watch *watch, uint32_t events)
{
    struct tcp_link *link = CONTAINER_OF(watch, struct tcp_link, stream);
    if (events & ~EPOLLIN)
        link->blocked = false;
    if (events & ~EPOLLOUT)
        tcp_receive(link);
    tcp_complete(link);
    tcp_activate(link);
}

static bool link_progress(struct tcp_link *link)
{
    bool striping = stripes_check(link), worked = !link->failed && tcp_has_stripes_in(link);
    if (worked)
        tcp_execute(link);
    worked |= !link->failed && tcp_send(link);
    worked |= tcp_complete(link);
    if (link->lost) {
        tcp_reconnect(link);
        return true;
    }
    worker_watch(link->net->comm->worker, &link->stream,
                 (link->awaits_stripes ? 0 : EPOLLIN) | (link->blocked ? EPOLLOUT : 0));
    if (!worked && !striping && (link->blocked || link->landed == link->landed_acked)) {
        LIST_REMOVE(link, entry);
        link->is_active = false;
    }
    return worked;
}

static bool tcp_progress(struct net_comm *net)
{
    struct tcp_comm *comm = net->state;
    bool worked = false;
    for (struct tcp_link *link = LIST_FIRST(&comm->active), *next; link; link = next) {
        next = LIST_NEXT(link, entry);
        worked |= link_progress(link);
    }
    return worked;
}

/* Sends delayed acks, and notices stripe I/O that ended too early to wake the worker. */
static bool tcp_arm(struct net_comm *net)
{
    struct tcp_comm *comm = net->state;
    struct tcp_link *link;
    LIST_FOREACH (link, &comm->active, entry)
        link->ack_due = 0;
    return !tcp_progress(net);
}

static void tcp_post(struct net_link *net, struct net_transfer *transfer)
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
        uint32_t idle = socket_idle_ms(link->stripes[i]->socket.fd);
        least = MIN(least, idle);
    }
    return least;
}

static bool tcp_is_stalled(struct net_link *net)
{
    const struct tcp_link *link = net->state;
    bool stalled = link->ready && socket_is_stalled(link->stream.fd);
    for (uint32_t i = 0; link->ready && i < link->stripe_count; i++)
        stalled = stalled || socket_is_stalled(link->stripes[i]->socket.fd);
    return stalled;
}

static void tcp_redial(struct net_link *net)
{
    struct tcp_link *link = net->state;
    if (link->stripes_known && !link->resuming)
        tcp_reconnect(link);
}

static bool tcp_acks_are_sent(struct net_link *net)
{
    const struct tcp_link *link = net->state;
    return !link->ready || (link->landed == link->landed_acked && socket_is_flushed(link->stream.fd));
}

/* Opening and closing. */

/* A stream's number tells its epoch, so that a socket from an earlier one is not taken. */
static uint32_t first_stream(const struct tcp_link *link)
{
    return link->epoch ? (link->epoch % EPOCHS + 1) * TRANSPORT_STREAMS : 0;
}

void streams_dial(struct tcp_link *link)
{
    for (uint32_t stream = 0; stream <= link->stripe_count; stream++)
        link->net->events->dial(link->net, first_stream(link) + stream);
}

static void tcp_link_open(struct net_link *net)
{
    struct tcp_link *link = net->state = must_alloc(sizeof *link);
    link->net = net;
    link->comm = net->comm->state;
    link->stream = (struct watch){.ready = on_stream, .fd = -1};
    link->backlog_end = &link->backlog;
    STAILQ_INIT(&link->unsent);
    STAILQ_INIT(&link->writes);
    STAILQ_INIT(&link->reads);
    STAILQ_INIT(&link->responses);
    STAILQ_INIT(&link->spare);
    if (net->comm->node > net->node)
        return;
    link->stripes_known = true;
    link->stripe_count = link->comm->stripes;
    net->events->send(net, &(struct tcp_hello){TCP_VERSION, link->stripe_count}, sizeof(struct tcp_hello));
    streams_dial(link);
}

void streams_try_start(struct tcp_link *link)
{
    bool complete = link->stripes_known && !link->resuming && link->stream.fd >= 0;
    for (uint32_t i = 0; i < link->stripe_count; i++)
        complete = complete && link->stripes[i];
    for (uint32_t i = 0; complete && i < link->stripe_count; i++)
        worker_watch(link->net->comm->worker, &link->stripes[i]->socket, EPOLLERR);
    if (complete && link->epoch)
        link->net->events->recover(link->net);
    link->ready = complete;
    tcp_activate(link);
}

static void tcp_on_message(struct net_link *net, const void *message, size_t size)
{
    struct tcp_link *link = net->state;
    const struct tcp_hello *hello = message;
    if (link->stripes_known && size == sizeof(struct tcp_resume)) {
        const char *reason = tcp_on_resume(link, message);
        if (reason)
            tcp_fail(link, "it sent", reason);
        return;
    }
    if (link->stripes_known || size < sizeof *hello || hello->version != TCP_VERSION ||
        hello->stripes > MAX_STRIPES) {
        tcp_fail(link, "it sent", "a bad hello, or one of another release");
        return;
    }
    link->stripes_known = true;
    link->stripe_count = hello->stripes;
    streams_try_start(link);
}

static void tcp_on_connect(struct net_link *net, uint32_t stream, int socket)
{
    struct tcp_link *link = net->state;
    stream -= first_stream(link);
    if (link->ready || stream > (link->epoch ? link->stripe_count : MAX_STRIPES) ||
        (stream ? link->stripes[stream - 1] != NULL : link->stream.fd >= 0)) {
        close(socket);
        return;
    }
    if (stream) {
        struct stripe *stripe = link->stripes[stream - 1] = must_alloc(sizeof *stripe);
        stripe->socket = (struct watch){.ready = on_stripe_error, .fd = socket};
        stripe->link = link;
        if (!stripe_stream_attach(&stripe->out, stream - 1, true, socket, net->comm->worker) ||
            !stripe_stream_attach(&stripe->in, stream - 1, false, socket, net->comm->worker)) {
            net->events->fail(net, "this daemon cannot start a thread: %m");
            link->stripes_known = false;
        }
    } else {
        link->stream.fd = socket;
    }
    streams_try_start(link);
}

void streams_close(struct tcp_link *link)
{
    struct worker *worker = link->net->comm->worker;
    for (uint32_t i = 0; i < MAX_STRIPES; i++) {
        struct stripe *stripe = link->stripes[i];
        if (!stripe)
            continue;
        stripe_stream_detach(&stripe->out);
        stripe_stream_detach(&stripe->in);
        worker_watch(worker, &stripe->socket, 0);
        close(stripe->socket.fd);
        free(stripe);
        link->stripes[i] = NULL;
    }
    worker_watch(worker, &link->stream, 0);
    if (link->stream.fd >= 0)
        close(link->stream.fd);
    if (link->is_active)
        LIST_REMOVE(link, entry);
    while (link->landing_first != link->landing_end)
        link->net->events->release(link->landing[link->landing_first++ % TCP_MAX_LANDING].hold);
    link->stream.fd = -1;
    link->ready = link->is_active = link->blocked = link->awaits_stripes = false;
    link->sent_bytes = link->start = link->end = link->payload.left = 0;
}

/*
 * Another socket's close may overtake the peer's last ack, so read once more. Also send a last ack, so that
 * the peer's transfers complete.
 */
static void tcp_link_close(struct net_link *net)
{
    struct tcp_link *link = net->state;
    link->backlog = NULL;
    link->ack_due = 0;
    if (link->ready) {
        tcp_receive(link);
        tcp_complete(link);
    }
    if (link->ready && !link->failed && STAILQ_EMPTY(&link->unsent))
        tcp_send(link);
    streams_close(link);
    struct tx_list *lists[] = {&link->unsent, &link->writes, &link->reads, &link->responses, &link->spare};
    for (size_t i = 0; i < sizeof lists / sizeof(struct tx_list *); i++)
        tx_list_free(link, lists[i]);
    free(link);
}

const struct transport transport_tcp = {
    .info = &transport_infos[TRANSPORT_TCP],
    .marks = true,
    .nics = tcp_nics,
    .iface_open = tcp_iface_open,
    .iface_close = tcp_iface_close,
    .comm_open = tcp_comm_open,
    .comm_close = tcp_comm_close,
    .progress = tcp_progress,
    .arm = tcp_arm,
    .link_open = tcp_link_open,
    .link_close = tcp_link_close,
    .post = tcp_post,
    .idle_ms = tcp_idle_ms,
    .is_stalled = tcp_is_stalled,
    .redial = tcp_redial,
    .acks_are_sent = tcp_acks_are_sent,
    .on_message = tcp_on_message,
    .on_connect = tcp_on_connect,
};
