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

void link_schedule(struct rma_link *link)
{
    struct rma_comm *rma = link->rma;
    links_lock(rma);
    if (!link->is_pending) {
        LIST_INSERT_HEAD(&rma->pending, link, pending);
        rma->pending_count++;
    }
    link->is_pending = true;
    nic_notify(rma->nics[0], NEWS_ANY);
    links_unlock(rma);
}

void link_fail(struct rma_link *link, const char *format, ...)
{
    links_lock(link->rma);
    if (link->state == LINK_OPEN) {
        va_list arguments;
        va_start(arguments, format);
        must(vasprintf(&link->why, format, arguments) >= 0);
        va_end(arguments);
        link->state = LINK_FAILING;
        link_schedule(link);
        nics_notify(link->rma, NEWS_FAILURE);
    }
    links_unlock(link->rma);
}

static void ranks_set_detail(const struct rma_comm *rma, const char *remark)
{
    struct rma_endpoint *endpoint;
    TABLE_EACH (&rma->endpoints, endpoint)
        if (endpoint->status)
            status_detail_write(endpoint->status, remark);
}

void link_refuse(struct rma_link *link, const char *refusal)
{
    links_lock(link->rma);
    ranks_set_detail(link->rma, refusal);
    link_fail(link, "%s", refusal);
    links_unlock(link->rma);
}

/* Sending. */

void link_send(struct rma_link *link, const Ferry__LinkMessage *message)
{
    if (link->state != LINK_OPEN)
        return;
    uint32_t size = (uint32_t)ferry__link_message__get_packed_size(message), prefix = htole32(size);
    struct evbuffer_iovec space;
    links_lock(link->rma);
    must(evbuffer_reserve_space(link->output, (ssize_t)(sizeof prefix + size), &space, 1) == 1);
    memcpy(space.iov_base, &prefix, sizeof prefix);
    space.iov_len =
        sizeof prefix + ferry__link_message__pack(message, (uint8_t *)space.iov_base + sizeof prefix);
    evbuffer_commit_space(link->output, &space, 1);
    link_schedule(link);
    if (!link_is_local(link) && evbuffer_get_length(link->output) > LIMIT_LINK_UNREAD_BYTES)
        link_fail(link, "it has left %d MiB of messages unread", LIMIT_LINK_UNREAD_BYTES >> 20);
    links_unlock(link->rma);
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
        link_fail(link, "cannot send: %m");
    worker_watch(link->rma->worker, &control->watch,
                 evbuffer_get_length(link->output) ? EPOLLIN | EPOLLOUT : EPOLLIN);
}

/* Receiving. */

static const char *gone_receive(struct rma_link *link, const Ferry__RankGone *gone)
{
    struct rma_comm *rma = link->rma;
    if (gone->rank >= rma->ranks || rma->node_of[gone->rank] != link->node)
        return "a departure of a rank of another node";
    bool known = gone->cause == FAILURE_PEER_LEFT || gone->cause == FAILURE_PEER_ABORTED;
    if (!rma->gone[gone->rank])
        rma->gone[gone->rank] = known ? (uint8_t)gone->cause : FAILURE_PEER_DIED;
    imports_forget_rank(link, gone->rank);
    nics_notify(rma, NEWS_ANY);
    return NULL;
}

static const char *error_cause_receive(struct rma_link *link, uint64_t word, const char *details)
{
    if (!error_cause_is_valid(link->rma, word))
        return "a bad error word";
    if (details && FAILURE_CAUSE(word) == FAILURE_MISMATCH)
        ranks_set_detail(link->rma, details);
    link->error_cause = link->error_cause ? link->error_cause : word;
    link_fail(link, "an operation of one of its ranks has failed");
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
        return paths_on_message(link, message);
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
            link_fail(link, "it sent %s", reason);
        }
    }
}

static bool control_read(struct link_socket *control)
{
    int size = evbuffer_read(control->input, control->watch.fd, MESSAGE_BYTES);
    if (size > 0)
        messages_receive(control->link, control->input);
    else if (size == 0 || errno != EAGAIN)
        link_fail(control->link, size ? "cannot receive: %m" : "its daemon closed the connection");
    return size > 0;
}

static void on_control(struct watch *watch, uint32_t events)
{
    struct link_socket *control = CONTAINER_OF(watch, struct link_socket, watch);
    links_lock(control->link->rma);
    if (events & EPOLLOUT)
        link_schedule(control->link);
    if (events & ~EPOLLOUT)
        control_read(control);
    links_unlock(control->link->rma);
}

/* Opening. */

static struct rma_link *link_new(struct rma_comm *rma, uint32_t node_index, bool dial)
{
    struct rma_link *link = must_alloc(sizeof *link);
    *link = (struct rma_link){.rma = rma, .node = node_index};
    must((link->output = evbuffer_new()));
    link->transport = rma->transport;
    if (link_is_local(link) && !(rma->transport->info->capabilities & TRANSPORT_CAP_NIC_ATOMICS))
        link->transport = transports[transport_choose(false, 0)];
    if (dial && !link_is_local(link))
        rma_dial(rma, node_index, TAG_CONTROL);
    for (uint32_t rank = 0; rank < rma->ranks; rank++)
        if (rma->gone[rank] && rma->node_of[rank] == rma->node)
            link_send_gone(link, rank);
    if (!transport_has_paths(rma->transport))
        path_get(rma->nics[0], link, 0);
    return link;
}

struct rma_link *link_get(struct rma_comm *rma, uint32_t node_index, bool dial)
{
    if (!rma->links[node_index]) {
        links_lock(rma);
        if (!rma->links[node_index])
            rma->links[node_index] = link_new(rma, node_index, dial);
        links_unlock(rma);
    }
    return rma->links[node_index];
}

void link_adopt(struct rma_link *link, uint32_t tag, int socket)
{
    struct link_socket *control = &link->controls[link->controls[0].link != NULL];
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    if (link->state != LINK_OPEN ||
        (tag == TAG_CONTROL ? control->link != NULL : !link->transport->on_connect)) {
        close(socket);
    } else if (tag != TAG_CONTROL) {
        link->transport->on_connect(&path_get(link->rma->nics[0], link, 0)->net, tag - TAG_TRANSPORT, socket);
    } else {
        *control = (struct link_socket){.watch = {.ready = on_control, .fd = socket}, .link = link};
        must((control->input = evbuffer_new()));
        worker_watch(link->rma->worker, &control->watch, EPOLLIN);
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
    struct rma_path *path;
    SLIST_FOREACH (path, &link->paths, entry)
        if (link->transport->acks_are_sent && !link->transport->acks_are_sent(&path->net))
            return false;
    return !evbuffer_get_length(link->output) && socket_is_flushed(control->watch.fd);
}

static void control_close(struct link_socket *control)
{
    if (!control->link)
        return;
    /* Unread messages may say why the other end closed. */
    for (int attempt = 0; attempt < 16 && control_read(control); attempt++)
        ;
    worker_watch(control->link->rma->worker, &control->watch, 0);
    close(control->watch.fd);
    evbuffer_free(control->input);
    control->link = NULL;
}

/* Goes as far as it can with the lock of one worker, or with NULL of all. */
static void link_close(struct rma_link *link, const struct worker *worker)
{
    if (link->state < LINK_CLOSING) {
        link_flush(link);
        link->state = LINK_CLOSING;
        control_close(&link->controls[0]);
        control_close(&link->controls[1]);
    }
    if (link->state != LINK_CLOSING || !paths_close(link, worker))
        return;
    link->state = LINK_BROKEN;
    link->broken_at = worker_now(link->rma->worker);
    bounce_clear_link(link);
    link_clear_keys(link);
    link_schedule(link);
}

void link_break(struct rma_link *link)
{
    link_close(link, NULL);
}

void link_free(struct rma_link *link)
{
    if (!link)
        return;
    for (struct rma_path *path; (path = SLIST_FIRST(&link->paths)); free(path))
        SLIST_REMOVE_HEAD(&link->paths, entry);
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
        if (rma->node_of[rank] != link->node)
            continue;
        if (!rma->gone[rank])
            survivor = rank;
        else if (rma->gone[rank] == FAILURE_PEER_ABORTED && !link->error_cause)
            link->error_cause = FAILURE_WORD(FAILURE_PEER_ABORTED, rank);
    }
    /* Wait briefly for a cause. For a mismatch, ranks that detect it themselves give a better message. */
    if (survivor < rma->ranks &&
        (!link->error_cause || FAILURE_CAUSE(link->error_cause) == FAILURE_MISMATCH) &&
        worker_now(rma->worker) - link->broken_at < GRACE_MS * NS_PER_MS)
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
    nics_notify(rma, NEWS_ANY);
}

static enum poll_result link_poll(struct rma_link *link)
{
    enum poll_result result = link->state >= LINK_CLOSING ? POLLER_WAITING : POLLER_BUSY;
    if (link->state == LINK_OPEN && link_is_local(link))
        messages_receive(link, link->output);
    else if (link->state == LINK_OPEN)
        link_flush(link);
    if (link->state != LINK_OPEN)
        link_close(link, link->rma->worker);
    if (link->state == LINK_BROKEN)
        link_report(link);
    if (link->state == LINK_OPEN || link->state == LINK_REPORTED) {
        LIST_REMOVE(link, pending);
        link->rma->pending_count--;
        link->is_pending = false;
        result = POLLER_BUSY;
    }
    return result;
}

enum poll_result links_poll(struct rma_comm *rma)
{
    enum poll_result result = POLLER_IDLE;
    links_lock(rma);
    for (struct rma_link *link = LIST_FIRST(&rma->pending), *next; link; link = next) {
        next = LIST_NEXT(link, pending);
        enum poll_result own = link_poll(link);
        result = MAX(result, own);
    }
    links_unlock(rma);
    return result;
}
