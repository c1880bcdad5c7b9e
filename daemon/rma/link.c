/* Opens and closes links, and carries their control messages. The link to this node loops them back. */
#include <endian.h>
#include <errno.h>
#include <event2/buffer.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/base/tcp_options.h"
#include "daemon/base/thread.h"
#include "daemon/rma/queue.h"
#include "ipc/log.h"
#include "ipc/status_detail.h"

enum {
    MESSAGE_BYTES = 65536,
    /* A node's sockets can close before the message that its ranks have left arrives. */
    GRACE_MS = 300,
};

static struct rma_link *link_of(struct net_link *net)
{
    return CONTAINER_OF(net, struct rma_link, net);
}

static void link_schedule(struct rma_link *link)
{
    if (!link->is_pending)
        LIST_INSERT_HEAD(&link->rma->pending, link, pending);
    link->is_pending = true;
}

void link_fail(struct net_link *net, const char *format, ...)
{
    struct rma_link *link = link_of(net);
    if (link->state != LINK_OPEN)
        return;
    va_list arguments;
    va_start(arguments, format);
    must(vasprintf(&link->why, format, arguments) >= 0);
    va_end(arguments);
    link->state = LINK_FAILING;
    link_schedule(link);
}

static void ranks_set_detail(const struct rma_comm *rma, const char *remark)
{
    struct rma_endpoint *endpoint;
    TABLE_EACH (&rma->endpoints, endpoint)
        if (endpoint->status)
            status_detail_write(endpoint->status, remark);
}

void link_refuse(struct net_link *net, const char *refusal)
{
    ranks_set_detail(link_of(net)->rma, refusal);
    link_fail(net, "%s", refusal);
}

/* Sending. */

void link_send(struct rma_link *link, const Ferry__LinkMessage *message)
{
    if (link->state != LINK_OPEN)
        return;
    uint32_t size = (uint32_t)ferry__link_message__get_packed_size(message), prefix = htole32(size);
    struct evbuffer_iovec space;
    must(evbuffer_reserve_space(link->output, (ssize_t)(sizeof prefix + size), &space, 1) == 1);
    memcpy(space.iov_base, &prefix, sizeof prefix);
    space.iov_len =
        sizeof prefix + ferry__link_message__pack(message, (uint8_t *)space.iov_base + sizeof prefix);
    evbuffer_commit_space(link->output, &space, 1);
    link_schedule(link);
    if (!link_is_local(link) && evbuffer_get_length(link->output) > LIMIT_LINK_UNREAD_BYTES)
        link_fail(&link->net, "it has left %d MiB of messages unread", LIMIT_LINK_UNREAD_BYTES >> 20);
}

void link_send_gone(struct rma_link *link, uint32_t rank)
{
    Ferry__RankGone gone = FERRY__RANK_GONE__INIT;
    gone.rank = rank;
    gone.cause = link->rma->gone[rank];
    link_send(link, LINK_MESSAGE(GONE, gone, &gone));
}

static void link_flush(struct rma_link *link)
{
    struct link_socket *control = &link->controls[0];
    if (!control->link)
        return;
    if (evbuffer_get_length(link->output) && evbuffer_write(link->output, control->watch.fd) < 0 &&
        errno != EAGAIN)
        link_fail(&link->net, "cannot send: %m");
    worker_watch(link->rma->net.worker, &control->watch,
                 evbuffer_get_length(link->output) ? EPOLLIN | EPOLLOUT : EPOLLIN);
}

/* Receiving. */

static const char *gone_receive(struct rma_link *link, const Ferry__RankGone *gone)
{
    struct rma_comm *rma = link->rma;
    if (gone->rank >= rma->ranks || rma->node_of[gone->rank] != link->net.node)
        return "a departure of a rank of another node";
    bool known = gone->cause == FAILURE_PEER_LEFT || gone->cause == FAILURE_PEER_ABORTED;
    if (!rma->gone[gone->rank])
        rma->gone[gone->rank] = known ? (uint8_t)gone->cause : FAILURE_PEER_DIED;
    imports_forget_rank(link, gone->rank);
    return NULL;
}

static const char *error_cause_receive(struct rma_link *link, uint64_t word, const char *details)
{
    if (!error_cause_is_valid(link->rma, word))
        return "a bad error word";
    if (details && FAILURE_CAUSE(word) == FAILURE_MISMATCH)
        ranks_set_detail(link->rma, details);
    link->error_cause = link->error_cause ? link->error_cause : word;
    link_fail(&link->net, "an operation of one of its ranks has failed");
    return NULL;
}

/* Returns NULL, or the protocol error. Unknown messages are ignored, as are empty probes. */
static const char *message_serve(struct rma_link *link, const Ferry__LinkMessage *message)
{
    switch (message->body_case) {
    case FERRY__LINK_MESSAGE__BODY_KEY_LOOKUP:
        return exports_on_lookup(link, message->key_lookup);
    case FERRY__LINK_MESSAGE__BODY_KEY_EXPORT:
        return imports_on_export(link, message->key_export);
    case FERRY__LINK_MESSAGE__BODY_KEY_INVALIDATE:
        imports_on_invalidate(link, message->key_invalidate);
        return NULL;
    case FERRY__LINK_MESSAGE__BODY_RELEASED:
        exports_on_released(link, message->released);
        return NULL;
    case FERRY__LINK_MESSAGE__BODY_GONE:
        return gone_receive(link, message->gone);
    case FERRY__LINK_MESSAGE__BODY_ERROR_CAUSE:
        return error_cause_receive(link, message->error_cause, message->details);
    case FERRY__LINK_MESSAGE__BODY_BOUNCE_REQUEST:
        return bounce_on_request(link, message->bounce_request);
    case FERRY__LINK_MESSAGE__BODY_BOUNCE_RESULT:
        return bounce_on_result(link, message->bounce_result);
    case FERRY__LINK_MESSAGE__BODY_TRANSPORT:
        if (!link->transport->on_message || message->transport.len > TRANSPORT_MESSAGE_BYTES)
            return "a message for another transport, or of more than 4096 bytes";
        if (link->state == LINK_OPEN)
            link->transport->on_message(&link->net, message->transport.data, message->transport.len);
        return NULL;
    default:
        return NULL;
    }
}

/* Each message is removed before it is handled, since the reply may go into the same buffer. */
static void messages_receive(struct rma_link *link, struct evbuffer *input)
{
    uint8_t data[MESSAGE_BYTES];
    for (uint32_t size; evbuffer_copyout(input, &size, sizeof size) == sizeof size;) {
        const char *reason = "a message of more than 65536 bytes";
        if ((size = le32toh(size)) <= MESSAGE_BYTES) {
            if (evbuffer_get_length(input) < sizeof size + size)
                return;
            evbuffer_drain(input, sizeof size);
            evbuffer_remove(input, data, size);
            Ferry__LinkMessage *message = ferry__link_message__unpack(NULL, size, data);
            reason = message ? message_serve(link, message) : "a message that does not parse";
            ferry__link_message__free_unpacked(message, NULL);
        }
        if (reason) {
            evbuffer_drain(input, evbuffer_get_length(input));
            link_fail(&link->net, "it sent %s", reason);
        }
    }
}

static bool control_read(struct link_socket *control)
{
    int size = evbuffer_read(control->input, control->watch.fd, MESSAGE_BYTES);
    if (size > 0)
        messages_receive(control->link, control->input);
    else if (size == 0 || errno != EAGAIN)
        link_fail(&control->link->net, size ? "cannot receive: %m" : "its daemon closed the connection");
    return size > 0;
}

static void on_control(struct watch *watch, uint32_t events)
{
    struct link_socket *control = CONTAINER_OF(watch, struct link_socket, watch);
    if (events & EPOLLOUT)
        link_schedule(control->link);
    if (events & ~EPOLLOUT)
        control_read(control);
}

/* Opening. */

static void transport_send(struct net_link *net, const void *message, size_t size)
{
    link_send(link_of(net),
              LINK_MESSAGE(TRANSPORT, transport, ((ProtobufCBinaryData){size, (void *)message})));
}

static void transport_dial(struct net_link *net, uint32_t stream)
{
    rma_dial(link_of(net)->rma, net->node, TAG_TRANSPORT + stream);
}

static struct net_iface *rank_iface(struct net_link *net, uint32_t rank)
{
    const struct rma_endpoint *endpoint = table_find(&link_of(net)->rma->endpoints, rank);
    return endpoint ? endpoint->nic_ref->iface : NULL;
}

static const struct transport_events link_events = {
    .done = transfer_done,
    .fail = link_fail,
    .refuse = link_refuse,
    .send = transport_send,
    .dial = transport_dial,
    .access = export_access,
    .release = export_access_end,
    .rank_iface = rank_iface,
};

struct rma_link *link_get(struct rma_comm *rma, uint32_t node_index, bool dial)
{
    if (rma->links[node_index])
        return rma->links[node_index];
    struct rma_link *link = rma->links[node_index] = must_alloc(sizeof *link);
    *link =
        (struct rma_link){.net = {.events = &link_events, .comm = &rma->net, .node = node_index}, .rma = rma};
    must((link->output = evbuffer_new()));
    link->transport = rma->transport;
    if (link_is_local(link) && !(rma->transport->info->capabilities & TRANSPORT_CAP_NIC_ATOMICS))
        link->transport = transports[transport_choose(false, 0)];
    if (dial && !link_is_local(link))
        rma_dial(rma, node_index, TAG_CONTROL);
    for (uint32_t rank = 0; rank < rma->ranks; rank++)
        if (rma->gone[rank] && rma->node_of[rank] == rma->net.node)
            link_send_gone(link, rank);
    if (link->transport->link_open)
        link->transport->link_open(&link->net);
    return link;
}

void link_adopt(struct rma_link *link, uint32_t tag, int socket)
{
    struct link_socket *control = &link->controls[link->controls[0].link != NULL];
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    if (link->state != LINK_OPEN ||
        (tag == TAG_CONTROL ? control->link != NULL : !link->transport->on_connect)) {
        close(socket);
    } else if (tag != TAG_CONTROL) {
        link->transport->on_connect(&link->net, tag - TAG_TRANSPORT, socket);
    } else {
        *control = (struct link_socket){.watch = {.ready = on_control, .fd = socket}, .link = link};
        must((control->input = evbuffer_new()));
        worker_watch(link->rma->net.worker, &control->watch, EPOLLIN);
        link_schedule(link);
    }
}

/* Closing. */

/* Closing a socket with unread input resets it, which drops its unsent data. */
bool link_is_flushed(struct rma_link *link)
{
    const struct link_socket *control = &link->controls[0];
    if (link->state != LINK_OPEN || !control->link)
        return true;
    return !evbuffer_get_length(link->output) && socket_is_flushed(control->watch.fd) &&
           (!link->transport->acks_are_sent || link->transport->acks_are_sent(&link->net));
}

static void control_close(struct link_socket *control)
{
    if (!control->link)
        return;
    /* Unread messages may say why the other end closed. */
    for (int attempt = 0; attempt < 16 && control_read(control); attempt++)
        ;
    worker_watch(control->link->rma->net.worker, &control->watch, 0);
    close(control->watch.fd);
    evbuffer_free(control->input);
    control->link = NULL;
}

void link_break(struct rma_link *link)
{
    if (link->state >= LINK_BROKEN)
        return;
    link_flush(link);
    link->state = LINK_BROKEN;
    link->broken_at = worker_now(link->rma->net.worker);
    control_close(&link->controls[0]);
    control_close(&link->controls[1]);
    if (link->transport->link_close)
        link->transport->link_close(&link->net);
    queues_note_break(link);
    bounce_clear_link(link);
    link_clear_keys(link);
    link_schedule(link);
}

void link_free(struct rma_link *link)
{
    if (!link)
        return;
    evbuffer_free(link->output);
    free(link->why);
    free(link);
}

/* Determines the cause of the failure. If the other node still has ranks, fails all local ranks with it. */
static void link_report(struct rma_link *link)
{
    struct rma_comm *rma = link->rma;
    uint32_t survivor = rma->ranks;
    for (uint32_t rank = rma->ranks; rank-- > 0;) {
        if (rma->node_of[rank] != link->net.node)
            continue;
        if (!rma->gone[rank])
            survivor = rank;
        else if (rma->gone[rank] == FAILURE_PEER_ABORTED && !link->error_cause)
            link->error_cause = FAILURE_WORD(FAILURE_PEER_ABORTED, rank);
    }
    /* Wait briefly for a cause. For a mismatch, ranks that detect it themselves give a better message. */
    if (survivor < rma->ranks &&
        (!link->error_cause || FAILURE_CAUSE(link->error_cause) == FAILURE_MISMATCH) &&
        worker_now(rma->net.worker) - link->broken_at < GRACE_MS * NS_PER_MS)
        return;
    if (survivor < rma->ranks && !link->error_cause) {
        link->error_cause = FAILURE_WORD(FAILURE_UNREACHABLE, survivor);
        log_warn("the link to the node of rank %u failed: %s", survivor, link->why);
    }
    link->state = LINK_REPORTED;
    struct rma_endpoint *endpoint;
    TABLE_EACH (&rma->endpoints, endpoint)
        if (survivor < rma->ranks)
            endpoint_set_error(endpoint, link->error_cause);
}

static enum poll_result link_poll(struct rma_link *link)
{
    enum poll_result result = link->state == LINK_BROKEN ? POLLER_WAITING : POLLER_BUSY;
    if (link->state == LINK_OPEN && link_is_local(link))
        messages_receive(link, link->output);
    else if (link->state == LINK_OPEN)
        link_flush(link);
    if (link->state == LINK_FAILING)
        link_break(link);
    if (link->state == LINK_BROKEN)
        link_report(link);
    if (link->state != LINK_BROKEN) {
        LIST_REMOVE(link, pending);
        link->is_pending = false;
        result = POLLER_BUSY;
    }
    return result;
}

enum poll_result links_poll(struct rma_comm *rma)
{
    enum poll_result result = POLLER_IDLE;
    for (struct rma_link *link = LIST_FIRST(&rma->pending), *next; link; link = next) {
        next = LIST_NEXT(link, pending);
        enum poll_result own = link_poll(link);
        result = MAX(result, own);
    }
    return result;
}
