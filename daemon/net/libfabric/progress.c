/* Polls a comm's endpoints, hands completions to connections, and arms them before the worker sleeps. */
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#include "daemon/base/daemon.h"
#include "daemon/net/libfabric/libfabric.h"

enum { COMPLETIONS_PER_POLL = 64 };

struct fabric_comm {
    SLIST_HEAD(, fabric_iface) ifaces;
};

bool fabric_comm_open(struct net_comm *comm, struct net_iface *iface, char *reason)
{
    (void)iface, (void)reason;
    comm->state = must_alloc(sizeof(struct fabric_comm));
    return true;
}

void fabric_comm_close(struct net_comm *comm)
{
    struct fabric_comm *state = comm->state;
    struct fabric_iface *iface;
    SLIST_FOREACH (iface, &state->ifaces, of_comm)
        fabric_stop(iface);
    free(state);
}

/* The descriptor may stay readable until the next fi_trywait(), so it is watched only for one event. */
static void on_readable(struct watch *watch, uint32_t events)
{
    (void)events;
    worker_watch(CONTAINER_OF(watch, struct fabric_iface, watch)->comm->worker, watch, 0);
}

void fabric_attach(struct net_comm *comm, struct fabric_iface *iface)
{
    struct fabric_comm *state = comm->state;
    if (iface->comm)
        return;
    iface->comm = comm;
    iface->watch.ready = on_readable;
    SLIST_INSERT_HEAD(&state->ifaces, iface, of_comm);
}

void fabric_stop(struct fabric_iface *iface)
{
    if (!iface->endpoint)
        return;
    worker_watch(iface->comm->worker, &iface->watch, 0);
    fabric_endpoint_close(iface);
    struct fabric_connection *connection;
    TABLE_EACH (&iface->connections, connection)
        fabric_note_stopped(connection);
}

void fabric_activate(struct fabric_connection *connection, bool active)
{
    if (active && !connection->active)
        TAILQ_INSERT_TAIL(&connection->iface->active, connection, of_iface);
    else if (!active && connection->active)
        TAILQ_REMOVE(&connection->iface->active, connection, of_iface);
    connection->active = active;
}

/* Posting. */

bool fabric_op_posted(struct fabric_connection *connection, struct net_transfer *transfer, ssize_t result)
{
    if (result && result != -FI_EAGAIN)
        fabric_lose(connection, "libfabric refused an operation: ", libfabric.strerror((int)-result));
    if (result)
        return false;
    struct fabric_op *op = SLIST_FIRST(&connection->iface->spare);
    SLIST_REMOVE_HEAD(&connection->iface->spare, entry);
    op->token = connection->token;
    op->transfer = transfer;
    return true;
}

/* An acknowledgement shows that a message has arrived, so its completion only has to free the buffer. */
bool fabric_message_send(struct fabric_connection *connection, uint64_t number, size_t size)
{
    struct fabric_iface *iface = connection->iface;
    struct fabric_op *op = SLIST_FIRST(&iface->spare);
    struct fabric_header header = {connection->remote_token, number};
    memcpy(op->buffer, &header, sizeof header);
    struct fi_msg message = {.msg_iov = &(struct iovec){op->buffer, size},
                             .desc = &iface->buffer_region->descriptor,
                             .iov_count = 1,
                             .addr = connection->address,
                             .context = &op->context};
    return fabric_op_posted(connection, NULL, fi_sendmsg(iface->endpoint, &message, FI_COMPLETION));
}

static void iface_lose(struct fabric_iface *iface, const char *what, const char *detail)
{
    struct fabric_connection *connection;
    TABLE_EACH (&iface->connections, connection)
        fabric_lose(connection, what, detail);
}

static void receives_post(struct fabric_iface *iface)
{
    for (struct fabric_op *op; (op = SLIST_FIRST(&iface->unposted));) {
        ssize_t result = fi_recv(iface->endpoint, op->buffer, FABRIC_MESSAGE_BYTES,
                                 iface->buffer_region->descriptor, FI_ADDR_UNSPEC, &op->context);
        if (result && result != -FI_EAGAIN)
            iface_lose(iface, "libfabric refused a receive buffer: ", libfabric.strerror((int)-result));
        if (result)
            return;
        SLIST_REMOVE_HEAD(&iface->unposted, entry);
    }
}

/* Completions. */

static void message_receive(struct fabric_iface *iface, const char *bytes, size_t size)
{
    struct fabric_header header;
    if (size < sizeof header || size > FABRIC_MESSAGE_BYTES)
        return;
    memcpy(&header, bytes, sizeof header);
    struct fabric_connection *connection = table_find(&iface->connections, header.token);
    if (!connection || connection->lost || fabric_link_of(connection)->failed)
        return;
    size -= sizeof header;
    const char *error = connection->responds
                            ? responder_receive(connection, header.number, bytes + sizeof header, size)
                            : requester_receive(connection, header.number, size);
    if (error)
        fabric_fail(connection->link, "it sent ", error);
}

/* `error` is NULL on success. A receive that failed may be a stranger's, so it fails no link. */
static void op_complete(struct fabric_iface *iface, void *context, size_t size, const char *error)
{
    struct fabric_op *op = context;
    if (op->receives) {
        if (!error)
            message_receive(iface, op->buffer, size);
        SLIST_INSERT_HEAD(&iface->unposted, op, entry);
        return;
    }
    struct fabric_connection *connection = table_find(&iface->connections, op->token);
    if (connection && error)
        fabric_lose(connection, "a transfer over libfabric failed: ", error);
    if (connection && op->transfer)
        requester_complete(connection, op->transfer);
    SLIST_INSERT_HEAD(&iface->spare, op, entry);
}

static bool completions_take(struct fabric_iface *iface)
{
    struct fi_cq_msg_entry entries[COMPLETIONS_PER_POLL];
    ssize_t count = fi_cq_read(iface->cq, entries, COMPLETIONS_PER_POLL);
    for (ssize_t i = 0; i < count; i++)
        op_complete(iface, entries[i].op_context, entries[i].len, NULL);
    if (count == -FI_EAVAIL) {
        struct {
            struct fi_cq_err_entry known;
            fi_addr_t src_addr; /* which API 1.20 appends */
        } entry = {0};
        count = fi_cq_readerr(iface->cq, &entry.known, 0);
        if (count > 0 && entry.known.op_context)
            op_complete(iface, entry.known.op_context, 0, libfabric.strerror(entry.known.err));
    }
    if (count < 0 && count != -FI_EAGAIN)
        iface_lose(iface, "libfabric's completion queue cannot be read: ", libfabric.strerror((int)-count));
    return count > 0;
}

/* Polling. */

static bool connections_advance(struct fabric_iface *iface)
{
    bool worked = false;
    for (struct fabric_connection *connection = TAILQ_FIRST(&iface->active), *next; connection;
         connection = next) {
        next = TAILQ_NEXT(connection, of_iface);
        if (connection->lost)
            fabric_activate(connection, false);
        else if (!fabric_link_of(connection)->failed)
            worked |= connection->responds ? responder_advance(connection) : requester_advance(connection);
    }
    /* While operations are short, connections take turns to be first. */
    struct fabric_connection *first = TAILQ_FIRST(&iface->active);
    if (first && worked && SLIST_EMPTY(&iface->spare)) {
        fabric_activate(first, false);
        fabric_activate(first, true);
    }
    return worked;
}

bool fabric_progress(struct net_comm *comm)
{
    struct fabric_comm *state = comm->state;
    struct fabric_iface *iface;
    bool worked = false;
    SLIST_FOREACH (iface, &state->ifaces, of_comm) {
        if (iface->endpoint) {
            worked |= completions_take(iface);
            receives_post(iface);
            worked |= connections_advance(iface);
        }
    }
    return worked;
}

/* Nothing announces that the provider accepts operations again, so active connections are polled. */
bool fabric_arm(struct net_comm *comm)
{
    struct fabric_comm *state = comm->state;
    struct fabric_iface *iface;
    comm->needs_polling = false;
    SLIST_FOREACH (iface, &state->ifaces, of_comm) {
        if (!iface->connections.count || !iface->endpoint)
            continue;
        int result = iface->watch.fd >= 0 ? fi_trywait(iface->fabric, &(struct fid *){&iface->cq->fid}, 1)
                                          : -FI_ENOSYS;
        if (result == -FI_EAGAIN)
            return false;
        if (!result)
            worker_watch(comm->worker, &iface->watch, EPOLLIN);
        comm->needs_polling |= result || !TAILQ_EMPTY(&iface->active) || !SLIST_EMPTY(&iface->unposted);
    }
    return true;
}
