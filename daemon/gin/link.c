/* A link's life, and the messages on its wire. The link to this node hears what it sends. */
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

#include "daemon/gin/patience.h"
#include "daemon/gin/queue.h"
#include "daemon/net/sockets.h"
#include "ipc/log.h"
#include "ipc/status_remark.h"

enum {
    MESSAGE_BYTES = 65536,
    /* News that a node's ranks have left can come after its streams have closed. */
    GRACE_MS = 300,
};

static struct link *link_of(struct net_link *net)
{
    return CONTAINER_OF(net, struct link, net);
}

static void link_schedule(struct link *link)
{
    if (!link->is_due)
        LIST_INSERT_HEAD(&link->mesh->due, link, due);
    link->is_due = true;
}

void link_fail(struct net_link *net, const char *format, ...)
{
    struct link *link = link_of(net);
    if (link->state != LINK_OPEN)
        return;
    va_list arguments;
    va_start(arguments, format);
    must(vasprintf(&link->why, format, arguments) >= 0);
    va_end(arguments);
    link->state = LINK_FAILING;
    link_schedule(link);
}

static void ranks_tell(const struct mesh *mesh, const char *remark)
{
    struct endpoint *endpoint;
    TABLE_EACH (&mesh->endpoints, endpoint)
        if (endpoint->status)
            status_remark_write(endpoint->status, remark);
}

void link_refuse(struct net_link *net, const char *refusal)
{
    ranks_tell(link_of(net)->mesh, refusal);
    link_fail(net, "%s", refusal);
}

/* Sending. */

void link_send(struct link *link, const Ferry__LinkMessage *message)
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

void link_tell(struct net_link *net, const void *message, size_t size)
{
    link_send(link_of(net),
              LINK_MESSAGE(TRANSPORT, transport, ((ProtobufCBinaryData){size, (void *)message})));
}

void link_tell_gone(struct link *link, uint32_t rank)
{
    Ferry__RankGone gone = FERRY__RANK_GONE__INIT;
    gone.rank = rank;
    gone.cause = link->mesh->gone[rank];
    link_send(link, LINK_MESSAGE(GONE, gone, &gone));
}

void link_dial(struct net_link *net, uint32_t stream)
{
    mesh_dial(link_of(net)->mesh, net->node, TAG_TRANSPORT + stream);
}

static void link_flush(struct link *link)
{
    struct wire *wire = &link->wires[0];
    if (!wire->link)
        return;
    if (evbuffer_get_length(link->output) && evbuffer_write(link->output, wire->watch.fd) < 0 &&
        errno != EAGAIN)
        link_fail(&link->net, "cannot send: %m");
    worker_watch(link->mesh->net.worker, &wire->watch,
                 evbuffer_get_length(link->output) ? EPOLLIN | EPOLLOUT : EPOLLIN);
}

/* Hearing. */

static const char *gone_hear(struct link *link, const Ferry__RankGone *gone)
{
    struct mesh *mesh = link->mesh;
    if (gone->rank >= mesh->ranks || mesh->node_of[gone->rank] != link->net.node)
        return "news of a rank of another node";
    bool known = gone->cause == FAILURE_PEER_LEFT || gone->cause == FAILURE_PEER_ABORTED;
    if (!mesh->gone[gone->rank])
        mesh->gone[gone->rank] = known ? (uint8_t)gone->cause : FAILURE_PEER_DIED;
    loans_note_gone(link, gone->rank);
    return NULL;
}

static const char *blame_hear(struct link *link, uint64_t word, const char *details)
{
    if (!blame_is_sound(link->mesh, word))
        return "a bad error word";
    if (details && FAILURE_CAUSE(word) == FAILURE_MISMATCH)
        ranks_tell(link->mesh, details);
    link->blame = link->blame ? link->blame : word;
    link_fail(&link->net, "an operation of one of its ranks has failed");
    return NULL;
}

/* A later release may send kinds that this one lacks, but only ones that can be ignored. */
static const char *message_serve(struct link *link, const Ferry__LinkMessage *message)
{
    switch (message->body_case) {
    case FERRY__LINK_MESSAGE__BODY_ASK:
        return loans_hear_ask(link, message->ask);
    case FERRY__LINK_MESSAGE__BODY_LOAN:
        return loans_hear_loan(link, message->loan);
    case FERRY__LINK_MESSAGE__BODY_REVOKE:
        loans_hear_revoke(link, message->revoke);
        return NULL;
    case FERRY__LINK_MESSAGE__BODY_RELEASED:
        loans_hear_released(link, message->released);
        return NULL;
    case FERRY__LINK_MESSAGE__BODY_GONE:
        return gone_hear(link, message->gone);
    case FERRY__LINK_MESSAGE__BODY_BLAME:
        return blame_hear(link, message->blame, message->details);
    case FERRY__LINK_MESSAGE__BODY_ERRAND:
        return errands_hear(link, message->errand);
    case FERRY__LINK_MESSAGE__BODY_OUTCOME:
        return detour_hear(link, message->outcome);
    case FERRY__LINK_MESSAGE__BODY_TRANSPORT:
        if (!link->transport->heard || message->transport.len > TRANSPORT_MESSAGE_BYTES)
            return "a message for another transport, or of more than 4096 bytes";
        if (link->state == LINK_OPEN)
            link->transport->heard(&link->net, message->transport.data, message->transport.len);
        return NULL;
    default:
        return NULL;
    }
}

const char *link_hear(struct link *link, const uint8_t *data, size_t size)
{
    Ferry__LinkMessage *message = ferry__link_message__unpack(NULL, size, data);
    if (!message)
        return "a message that does not parse";
    const char *fault = message_serve(link, message);
    ferry__link_message__free_unpacked(message, NULL);
    return fault;
}

/* Each is taken out first, as the answer may go into the same buffer. */
static void messages_hear(struct link *link, struct evbuffer *input)
{
    uint8_t data[MESSAGE_BYTES];
    for (uint32_t size; evbuffer_copyout(input, &size, sizeof size) == sizeof size;) {
        const char *fault = "a message of more than 65536 bytes";
        if ((size = le32toh(size)) <= MESSAGE_BYTES) {
            if (evbuffer_get_length(input) < sizeof size + size)
                return;
            evbuffer_drain(input, sizeof size);
            evbuffer_remove(input, data, size);
            fault = link_hear(link, data, size);
        }
        if (fault) {
            evbuffer_drain(input, evbuffer_get_length(input));
            link_fail(&link->net, "it sent %s", fault);
        }
    }
}

static bool wire_read(struct wire *wire)
{
    int size = evbuffer_read(wire->input, wire->watch.fd, MESSAGE_BYTES);
    if (size > 0)
        messages_hear(wire->link, wire->input);
    else if (size == 0 || errno != EAGAIN)
        link_fail(&wire->link->net, size ? "cannot receive: %m" : "its daemon closed the connection");
    return size > 0;
}

static void on_wire(struct watch *watch, uint32_t events)
{
    struct wire *wire = CONTAINER_OF(watch, struct wire, watch);
    if (events & EPOLLOUT)
        link_schedule(wire->link);
    if (events & ~EPOLLOUT)
        wire_read(wire);
}

/* Opening. */

struct link *link_get(struct mesh *mesh, uint32_t node_index, bool dial)
{
    if (mesh->links[node_index])
        return mesh->links[node_index];
    struct link *link = mesh->links[node_index] = must_alloc(sizeof *link);
    *link = (struct link){.net = {.mesh = &mesh->net, .node = node_index}, .mesh = mesh};
    must((link->output = evbuffer_new()));
    link->transport =
        link_is_local(link) && !mesh->transport->adds_within_node ? &transport_local : mesh->transport;
    if (dial && !link_is_local(link))
        mesh_dial(mesh, node_index, TAG_WIRE);
    for (uint32_t rank = 0; rank < mesh->ranks; rank++)
        if (mesh->gone[rank] && mesh->node_of[rank] == mesh->net.node)
            link_tell_gone(link, rank);
    if (link->transport->link_open)
        link->transport->link_open(&link->net);
    return link;
}

void link_adopt(struct link *link, uint32_t tag, int socket)
{
    struct wire *wire = &link->wires[link->wires[0].link != NULL];
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    if (link->state != LINK_OPEN || (tag == TAG_WIRE ? wire->link != NULL : !link->transport->connected)) {
        close(socket);
    } else if (tag != TAG_WIRE) {
        link->transport->connected(&link->net, tag - TAG_TRANSPORT, socket);
    } else {
        *wire = (struct wire){.watch = {.ready = on_wire, .fd = socket}, .link = link};
        must((wire->input = evbuffer_new()));
        worker_watch(link->mesh->net.worker, &wire->watch, EPOLLIN);
        link_schedule(link);
    }
}

/* Closing. */

/* A socket that is closed with input unread is reset, and drops what it has yet to deliver. */
bool link_is_flushed(struct link *link)
{
    const struct wire *wire = &link->wires[0];
    if (link->state != LINK_OPEN || !wire->link)
        return true;
    return !evbuffer_get_length(link->output) && socket_is_flushed(wire->watch.fd) &&
           (!link->transport->is_flushed || link->transport->is_flushed(&link->net));
}

static void wire_close(struct wire *wire)
{
    if (!wire->link)
        return;
    /* It may say why the other end went. */
    for (int turn = 0; turn < 16 && wire_read(wire); turn++)
        ;
    worker_watch(wire->link->mesh->net.worker, &wire->watch, 0);
    close(wire->watch.fd);
    evbuffer_free(wire->input);
    wire->link = NULL;
}

void link_break(struct link *link)
{
    if (link->state >= LINK_BROKEN)
        return;
    link_flush(link);
    link->state = LINK_BROKEN;
    link->broke = worker_now(link->mesh->net.worker);
    wire_close(&link->wires[0]);
    wire_close(&link->wires[1]);
    if (link->transport->link_close)
        link->transport->link_close(&link->net);
    queues_note_break(link);
    errands_clear_link(link);
    loans_clear(link);
    link_schedule(link);
}

void link_free(struct link *link)
{
    if (!link)
        return;
    evbuffer_free(link->output);
    free(link->why);
    free(link);
}

/* Finds whom to blame. Ranks here that wait for the other node must fail too, if it still has ranks. */
static void link_judge(struct link *link)
{
    struct mesh *mesh = link->mesh;
    uint32_t survivor = mesh->ranks;
    for (uint32_t rank = mesh->ranks; rank-- > 0;) {
        if (mesh->node_of[rank] != link->net.node)
            continue;
        if (!mesh->gone[rank])
            survivor = rank;
        else if (mesh->gone[rank] == FAILURE_PEER_ABORTED && !link->blame)
            link->blame = FAILURE_WORD(FAILURE_PEER_ABORTED, rank);
    }
    /* Ranks that find a mismatch by themselves can say more. */
    if (survivor < mesh->ranks && (!link->blame || FAILURE_CAUSE(link->blame) == FAILURE_MISMATCH) &&
        worker_now(mesh->net.worker) - link->broke < GRACE_MS * NS_PER_MS)
        return;
    if (survivor < mesh->ranks && !link->blame) {
        link->blame = FAILURE_WORD(FAILURE_UNREACHABLE, survivor);
        log_warn("the link to the node of rank %u failed: %s", survivor, link->why);
    }
    link->state = LINK_JUDGED;
    struct endpoint *endpoint;
    TABLE_EACH (&mesh->endpoints, endpoint)
        if (survivor < mesh->ranks)
            endpoint_raise(endpoint, link->blame);
}

static enum pace link_turn(struct link *link)
{
    enum pace pace = link->state == LINK_BROKEN ? PACE_WAITING : PACE_BUSY;
    if (link->state == LINK_OPEN && link_is_local(link))
        messages_hear(link, link->output);
    else if (link->state == LINK_OPEN)
        link_flush(link);
    if (link->state == LINK_FAILING)
        link_break(link);
    if (link->state == LINK_BROKEN)
        link_judge(link);
    if (link->state != LINK_BROKEN) {
        LIST_REMOVE(link, due);
        link->is_due = false;
        pace = PACE_BUSY;
    }
    return pace;
}

enum pace links_turn(struct mesh *mesh)
{
    enum pace pace = PACE_ASLEEP;
    for (struct link *link = LIST_FIRST(&mesh->due), *next; link; link = next) {
        next = LIST_NEXT(link, due);
        enum pace own = link_turn(link);
        pace = MAX(pace, own);
    }
    return pace;
}
