/*
 * Carries a link's messages over its control sockets, exactly once and in order. The link to this node loops
 * them back.
 *
 * Both ends may dial at once, so each writes to one socket and reads from two. If the one that it writes to
 * is reset, it takes another, and sends again all that has not been acknowledged. The receiver skips what it
 * has had. If a socket is closed in order, the whole link is replaced (resume.c).
 */
#include <endian.h>
#include <errno.h>
#include <event2/buffer.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/base/tcp_options.h"
#include "daemon/rma/link.h"
#include "daemon/rma/rma.h"

enum {
    MESSAGE_BYTES = 65536,
    ACK_BYTES = 16384,
    MAX_VECTORS = 16,
    /* With nothing received in between. A daemon that has closed the link closes each new socket. */
    MAX_REDIALS = 8,
};

/* Returns the size, with the prefix. */
static size_t message_pack(const Ferry__LinkMessage *message, uint8_t *bytes)
{
    uint32_t size = (uint32_t)ferry__link_message__pack(message, bytes + sizeof size), prefix = htole32(size);
    memcpy(bytes, &prefix, sizeof prefix);
    return sizeof prefix + size;
}

void link_send(struct rma_link *link, const Ferry__LinkMessage *message)
{
    if (link->state != LINK_OPEN)
        return;
    size_t size = sizeof(uint32_t) + ferry__link_message__get_packed_size(message);
    struct evbuffer *output = link->control.output;
    struct evbuffer_iovec space;
    links_lock(link->rma);
    must(evbuffer_reserve_space(output, (ssize_t)size, &space, 1) == 1);
    space.iov_len = message_pack(message, space.iov_base);
    evbuffer_commit_space(output, &space, 1);
    link_schedule(link);
    if (!link_is_local(link) && evbuffer_get_length(output) > LIMIT_LINK_UNREAD_BYTES)
        link_fail(link, "it has left %d MiB of messages unread", LIMIT_LINK_UNREAD_BYTES >> 20);
    links_unlock(link->rma);
}

/* Receiving. `from` is NULL within the node. */

static const char *message_take(struct rma_link *link, struct link_socket *from,
                                const Ferry__LinkMessage *message, size_t size)
{
    struct link_control *control = &link->control;
    if (!from)
        return link_serve(link, message);
    if (message->body_case == FERRY__LINK_MESSAGE__BODY_RESTART) {
        from->position = message->restart;
        rma_warn_reset(link->rma, link->node);
        return from->position > control->received ? "a restart that skips messages" : NULL;
    }
    if (message->body_case == FERRY__LINK_MESSAGE__BODY_EPOCH) {
        link_on_epoch(link, message->epoch);
        return NULL;
    }
    if ((from->position += size) <= control->received)
        return NULL;
    control->received = from->position;
    if (control->received - control->ack_sent >= ACK_BYTES)
        link_send(link, LINK_MESSAGE(ACK, ack, control->ack_sent = control->received));
    if (message->body_case != FERRY__LINK_MESSAGE__BODY_ACK)
        return link_serve(link, message);
    if (message->ack < control->start || message->ack - control->start > evbuffer_get_length(control->output))
        return "an acknowledgement for what was not sent";
    /* After a restart, the writer may yet have to pass what is acknowledged. The next ack then frees it. */
    if (message->ack - control->start <= control->written) {
        evbuffer_drain(control->output, message->ack - control->start);
        control->written -= message->ack - control->start;
        control->start = message->ack;
    }
    return NULL;
}

/* Each message is removed before it is handled, since the reply may go into the same buffer. */
static void messages_receive(struct rma_link *link, struct link_socket *from)
{
    struct evbuffer *input = from ? from->input : link->control.output;
    uint8_t data[MESSAGE_BYTES];
    for (uint32_t size; evbuffer_copyout(input, &size, sizeof size) == sizeof size;) {
        const char *reason = "a message of more than 65536 bytes";
        if ((size = le32toh(size)) <= MESSAGE_BYTES) {
            if (evbuffer_get_length(input) < sizeof size + size)
                return;
            evbuffer_drain(input, sizeof size);
            evbuffer_remove(input, data, size);
            Ferry__LinkMessage *message = ferry__link_message__unpack(NULL, size, data);
            reason = message ? message_take(link, from, message, sizeof size + size)
                             : "a message that does not parse";
            ferry__link_message__free_unpacked(message, NULL);
        }
        if (reason) {
            evbuffer_drain(input, evbuffer_get_length(input));
            link_fail(link, "it sent %s", reason);
        }
    }
}

/* Returns as read() does. */
static int socket_read(struct link_socket *socket)
{
    int size = evbuffer_read(socket->input, socket->watch.fd, MESSAGE_BYTES);
    if (size > 0) {
        socket->was_read = true;
        socket->link->control.redials = 0;
        messages_receive(socket->link, socket);
    }
    return size;
}

/* Replacing sockets. */

/* Unread messages may say why the other end closed. */
static void socket_close(struct link_socket *socket)
{
    if (!socket->link)
        return;
    for (int attempt = 0; attempt < 16 && socket_read(socket) > 0; attempt++)
        ;
    if (socket->link->control.writer == socket)
        socket->link->control.writer = NULL;
    worker_watch(socket->link->rma->worker, &socket->watch, 0);
    close(socket->watch.fd);
    evbuffer_free(socket->input);
    socket->link = NULL;
}

/* The socket has never been written to, so it has room for the restart. */
static void writer_start(struct link_socket *socket, bool restarts)
{
    struct rma_link *link = socket->link;
    struct link_control *control = &link->control;
    uint8_t bytes[32];
    if (control->writer)
        worker_watch(link->rma->worker, &control->writer->watch, EPOLLIN);
    size_t size = message_pack(LINK_MESSAGE(RESTART, restart, control->start), bytes);
    socket->write_failed = restarts && send(socket->watch.fd, bytes, size, MSG_DONTWAIT | MSG_NOSIGNAL) < 0;
    socket->was_written = true;
    control->writer = socket;
    control->written = 0;
    link_schedule(link);
}

void control_tell_epoch(int fd, uint32_t epoch)
{
    uint8_t bytes[32];
    send(fd, bytes, message_pack(LINK_MESSAGE(EPOCH, epoch, epoch), bytes), MSG_DONTWAIT | MSG_NOSIGNAL);
}

/*
 * `error` is 0 at the end of the stream. A reset is reported only once, and then looks like a close. It may
 * have been reported to the restart, or if no message has come, to the handshake.
 */
static void socket_lose(struct rma_link *link, struct link_socket *socket, int error)
{
    struct link_control *control = &link->control;
    struct link_socket *other = &control->sockets[socket == control->sockets];
    bool was_writer = socket == control->writer;
    bool is_reset = error || !socket->was_read || socket->write_failed;
    socket_close(socket);
    if (!is_reset) {
        link_resume(link, "its daemon closed the connection");
    } else if (was_writer && link->state == LINK_OPEN) {
        control->was_reset = true;
        if (other->link && !other->was_written)
            writer_start(other, true);
        else if (rma_can_dial(link->rma) && control->redials++ < MAX_REDIALS)
            rma_dial(link, TAG_CONTROL_AGAIN);
        else
            link_fail(link, "its connection was closed or reset, and cannot be made again");
    }
}

static void on_socket(struct watch *watch, uint32_t events)
{
    struct link_socket *socket = CONTAINER_OF(watch, struct link_socket, watch);
    struct rma_link *link = socket->link;
    links_lock(link->rma);
    if (events & EPOLLOUT)
        link_schedule(link);
    int size = events & ~EPOLLOUT ? socket_read(socket) : 1;
    if (size == 0 || (size < 0 && errno != EAGAIN))
        socket_lose(link, socket, size ? errno : 0);
    links_unlock(link->rma);
}

/* A replacement is written to at once, since this end may not have seen the reset. */
void control_adopt(struct rma_link *link, int fd, bool replaces)
{
    struct link_control *control = &link->control;
    struct link_socket *socket = &control->sockets[control->sockets[0].link != NULL];
    if (socket->link && !replaces) {
        close(fd);
        return;
    }
    if (socket->link) {
        socket = &control->sockets[control->writer == control->sockets];
        setsockopt(socket->watch.fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1},
                   sizeof(struct linger));
        socket_close(socket);
    }
    *socket = (struct link_socket){.watch = {.ready = on_socket, .fd = fd}, .link = link};
    must((socket->input = evbuffer_new()));
    worker_watch(link->rma->worker, &socket->watch, EPOLLIN);
    if (replaces || !control->writer)
        writer_start(socket, replaces || control->was_reset);
}

/* If both ends have dialled, one socket is enough. */
void rma_connect_failed(struct comm *comm, const struct data_socket *socket, const char *why)
{
    struct rma_comm *rma = rma_comm_find(comm);
    if (!rma || !rma->transport)
        return;
    rma_lock(rma);
    struct rma_link *link = link_get(rma, socket->node, false);
    if (socket->epoch == link->epoch.number && (!link->control.writer || !tag_is_control(socket->tag)))
        link_fail(link, "%s", why);
    rma_unlock(rma);
}

/* Sending. */

static bool has_unwritten(const struct link_control *control)
{
    return control->written < evbuffer_get_length(control->output);
}

static ssize_t output_write(struct link_control *control)
{
    struct evbuffer_ptr unwritten;
    struct iovec vectors[MAX_VECTORS];
    evbuffer_ptr_set(control->output, &unwritten, control->written, EVBUFFER_PTR_SET);
    int count = evbuffer_peek(control->output, -1, &unwritten, vectors, MAX_VECTORS);
    return sendmsg(control->writer->watch.fd,
                   &(struct msghdr){.msg_iov = vectors, .msg_iovlen = (size_t)count},
                   MSG_DONTWAIT | MSG_NOSIGNAL);
}

void control_flush(struct rma_link *link)
{
    struct link_control *control = &link->control;
    if (link_is_local(link) && link->state == LINK_OPEN)
        messages_receive(link, NULL);
    while (control->writer) {
        ssize_t size = has_unwritten(control) ? output_write(control) : 0;
        if (size < 0 && errno != EAGAIN) {
            socket_lose(link, control->writer, errno);
            continue;
        }
        control->written += (size_t)MAX(size, 0);
        worker_watch(link->rma->worker, &control->writer->watch,
                     has_unwritten(control) ? EPOLLIN | EPOLLOUT : EPOLLIN);
        return;
    }
}

bool control_is_flushed(const struct rma_link *link)
{
    const struct link_control *control = &link->control;
    return !has_unwritten(control) && socket_is_flushed(control->writer->watch.fd);
}

void control_close(struct rma_link *link)
{
    socket_close(&link->control.sockets[0]);
    socket_close(&link->control.sockets[1]);
}
