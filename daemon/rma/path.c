/* Opens and closes the paths of links, and passes events between them and their transport. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/rma/queue.h"

/* The tag of a fallback's socket: this bit, the NICs of the lower node and the higher, and the stream. */
enum { TAG_FALLBACK = 1 << 30, TAG_LOWER_SHIFT = 23, TAG_HIGHER_SHIFT = 16, TAG_NIC_MASK = 127 };

static_assert(LIMIT_COMM_NICS <= TAG_NIC_MASK + 1 && TRANSPORT_STREAM_END <= 1 << TAG_HIGHER_SHIFT,
              "the fields are wide enough");

/* A transport's message, on its way from the control socket to another worker. */
struct path_message {
    STAILQ_ENTRY(path_message) entry;
    struct rma_link *link;
    uint32_t remote;
    enum path_kind kind;
    uint64_t probe;
    size_t size;
    uint64_t words[];
};

static struct rma_path *path_of(struct net_link *net)
{
    return CONTAINER_OF(net, struct rma_path, net);
}

static void path_lose(struct net_link *net, const char *cause)
{
    struct rma_path *path = path_of(net);
    if (link_is_local(path->link))
        link_fail(path->link, "%s", cause);
    else if (!path->fault)
        path->fault = must_copy(cause, LIMIT_REASON_BYTES);
}

__attribute__((format(printf, 2, 3))) static void path_fail(struct net_link *net, const char *format, ...)
{
    char *why;
    va_list arguments;
    va_start(arguments, format);
    must(vasprintf(&why, format, arguments) >= 0);
    va_end(arguments);
    if (net->is_probe)
        path_lose(net, why);
    else
        link_fail(path_of(net)->link, "%s", why);
    free(why);
}

static void path_refuse(struct net_link *net, const char *refusal)
{
    if (net->is_probe)
        path_lose(net, refusal);
    else
        link_refuse(path_of(net)->link, refusal);
}

static void path_recover(struct net_link *net)
{
    rma_warn_reset(path_of(net)->link->rma, net->node);
}

static void path_send(struct net_link *net, const void *bytes, size_t size)
{
    const struct rma_path *path = path_of(net);
    Ferry__LinkMessage *message =
        LINK_MESSAGE(TRANSPORT, transport, ((ProtobufCBinaryData){size, (void *)bytes}));
    message->has_from_nic = message->has_to_nic = true;
    message->from_nic = path->nic->index;
    message->to_nic = path->remote;
    message->has_path_kind = message->has_probe = path->kind != PATH_MAIN;
    message->path_kind = net->is_probe ? PATH_PROBE + PATH_PROBED - path->kind : path->kind;
    message->probe = path->probe.serial;
    link_send(path->link, message);
}

static void path_dial(struct net_link *net, uint32_t stream)
{
    const struct rma_path *path = path_of(net);
    bool is_lower = net->comm->node < net->node;
    uint32_t nics = path->nic->index << (is_lower ? TAG_LOWER_SHIFT : TAG_HIGHER_SHIFT) |
                    path->remote << (is_lower ? TAG_HIGHER_SHIFT : TAG_LOWER_SHIFT);
    rma_dial(path->link, stream + (path->kind == PATH_FALLBACK ? TAG_FALLBACK | nics : TAG_TRANSPORT));
}

static struct net_iface *rank_iface(struct net_link *net, uint32_t rank)
{
    const struct rma_endpoint *endpoint = table_find(&path_of(net)->link->rma->endpoints, rank);
    const struct spare_nic *spare = endpoint ? endpoint_spare(endpoint, path_of(net)->nic) : NULL;
    if (spare)
        return spare->nic_ref->iface;
    bool is_served = endpoint && (endpoint->nic == path_of(net)->nic || link_is_local(path_of(net)->link));
    return is_served ? endpoint->nic_ref->iface : NULL;
}

static void probe_done(struct net_transfer *transfer)
{
    CONTAINER_OF(transfer, struct rma_path, probe.transfer)->completions++;
}

#define PATH_EVENTS(on_done)                                                                                 \
    {.done = (on_done),                                                                                      \
     .fail = path_fail,                                                                                      \
     .lose = path_lose,                                                                                      \
     .refuse = path_refuse,                                                                                  \
     .recover = path_recover,                                                                                \
     .send = path_send,                                                                                      \
     .dial = path_dial,                                                                                      \
     .access = export_access,                                                                                \
     .release = export_access_end,                                                                           \
     .mark = export_mark,                                                                                    \
     .rank_iface = rank_iface}

static const struct transport_events path_events = PATH_EVENTS(transfer_done),
                                     probe_events = PATH_EVENTS(probe_done);

/* Opening and closing. */

static uint64_t path_key(const struct rma_link *link, uint32_t remote, enum path_kind kind)
{
    return (uint64_t)link->node << 32 | kind << 16 | remote;
}

/* It is not open yet. */
static struct rma_path *path_new(struct rma_nic *nic, struct rma_link *link, uint32_t remote,
                                 enum path_kind kind)
{
    struct rma_path *path = must_alloc(sizeof *path);
    *path = (struct rma_path){.net = {.events = kind >= PATH_PROBE ? &probe_events : &path_events,
                                      .comm = kind == PATH_FALLBACK ? &nic->fallback : &nic->net,
                                      .node = link->node,
                                      .is_probe = kind >= PATH_PROBE},
                              .transport =
                                  kind == PATH_FALLBACK ? link->rma->fallback->transport : link->transport,
                              .link = link,
                              .nic = nic,
                              .remote = remote,
                              .kind = kind,
                              .traffic.opened = monotonic_ns()};
    if (kind == PATH_FALLBACK && !nic->fallback.state) {
        nic->fallback =
            (struct net_comm){.worker = nic->net.worker, .node = nic->net.node, .nodes = nic->net.nodes};
        must(path->transport->comm_open(&nic->fallback, link->rma->fallback->iface,
                                        (char[LIMIT_REASON_BYTES]){0}));
    }
    SLIST_INSERT_HEAD(&link->paths, path, entry);
    table_remove(&nic->paths, path_key(link, remote, kind)); /* of a link that this one has replaced */
    must(table_add(&nic->paths, path_key(link, remote, kind), path));
    return path;
}

/* Within the node, each NIC has one path, which leads to itself. */
struct rma_path *path_open(struct rma_nic *nic, struct rma_link *link, uint32_t remote, enum path_kind kind)
{
    if (link_is_local(link) || !transport_has_paths(link->transport))
        remote = nic->index;
    struct rma_path *path = table_find(&nic->paths, path_key(link, remote, kind));
    if (path && path->link == link)
        return path->closed ? NULL : path;
    links_lock(link->rma);
    path = link->state == LINK_OPEN ? path_new(nic, link, remote, kind) : NULL;
    links_unlock(link->rma);
    if (path && path->transport->link_open)
        path->transport->link_open(&path->net);
    if (path && kind == PATH_FALLBACK)
        path_send(&path->net, NULL, 0); /* such a transport expects to open at both ends */
    return path;
}

void path_close(struct rma_path *path)
{
    if (path->closed)
        return;
    path->closed = true;
    if (path->transport->link_close)
        path->transport->link_close(&path->net);
    account_refund(&path->nic->net.account, RESOURCE_DESCRIPTORS, path->charged);
    traffic_note_closed(path);
    queues_note_break(path);
}

void path_free(struct rma_path *path)
{
    uint64_t key = path_key(path->link, path->remote, path->kind);
    if (table_find(&path->nic->paths, key) == path)
        table_remove(&path->nic->paths, key);
    free(path->traffic.samples);
    free(path->fault);
    free(path);
}

bool paths_close(struct rma_link *link, const struct worker *worker)
{
    bool all = true;
    struct rma_path *path;
    SLIST_FOREACH (path, &link->paths, entry) {
        if (!worker || path->nic->net.worker == worker)
            path_close(path);
        all &= path->closed;
    }
    return all;
}

/* Under links_lock(), for an open link. Each probe between two NICs reuses the path of the one before. */
static struct rma_path *probe_open(struct rma_nic *nic, struct rma_link *link, uint32_t remote,
                                   enum path_kind kind, uint64_t serial)
{
    struct rma_path *path = table_find(&nic->paths, path_key(link, remote, kind));
    if (path && path->link == link)
        path_close(path);
    else
        path = path_new(nic, link, remote, kind);
    free(path->fault);
    path->fault = NULL;
    path->closed = false;
    path->completions = 0;
    path->probe.serial = serial;
    path->transport->link_open(&path->net);
    return path;
}

struct rma_path *path_probe(const struct spare_nic *from, struct rma_link *link,
                            const struct probe_target *target)
{
    struct rma_path *path = probe_open(from->nic, link, target->nic, PATH_PROBE, ++link->rma->serials);
    path->probe.target = target->extent;
    path->probe.transfer = (struct net_transfer){
        .kind = TRANSFER_WRITE,
        .rank = target->rank,
        .iface = from->nic_ref->iface,
        .signal = {.address = target->extent.address, .packed_rkey = path->probe.target.packed_rkey}};
    path->transport->post(&path->net, &path->probe.transfer);
    return path;
}

/* Receiving. */

/* Returns NULL if there is no such path, or its first sockets are refused. */
static struct rma_path *fallback_for_tag(struct rma_link *link, uint32_t tag)
{
    const struct rma_comm *rma = link->rma;
    bool is_lower = rma->node < link->node;
    uint32_t own = tag >> (is_lower ? TAG_LOWER_SHIFT : TAG_HIGHER_SHIFT) & TAG_NIC_MASK;
    uint32_t remote = tag >> (is_lower ? TAG_HIGHER_SHIFT : TAG_LOWER_SHIFT) & TAG_NIC_MASK;
    if (!rma->fallback || tag / TAG_FALLBACK != 1 || own >= rma->nic_count || remote >= LIMIT_COMM_NICS)
        return NULL;
    struct rma_path *path = path_open(rma->nics[own], link, remote, PATH_FALLBACK);
    if (tag % TRANSPORT_STREAM_END >= TRANSPORT_STREAMS)
        return path;
    const char *refusal = account_charge(&path->nic->net.account, RESOURCE_DESCRIPTORS, 1);
    if (refusal)
        link_refuse(link, refusal);
    path->charged += !refusal;
    return refusal ? NULL : path;
}

void paths_adopt(struct rma_link *link, uint32_t tag, int socket)
{
    bool is_main = link->transport->on_connect;
    struct rma_path *path = is_main ? path_get(link->rma->nics[0], link, 0) : fallback_for_tag(link, tag);
    if (path)
        path->transport->on_connect(&path->net, is_main ? tag - TAG_TRANSPORT : tag % TRANSPORT_STREAM_END,
                                    socket);
    else
        close(socket);
}

/* An answer to an earlier probe is dropped. */
static struct rma_path *probe_find(struct rma_nic *nic, const struct path_message *message)
{
    struct rma_link *link = message->link;
    links_lock(link->rma);
    struct rma_path *path = table_find(&nic->paths, path_key(link, message->remote, message->kind));
    if (!path || path->link != link || path->closed || path->probe.serial != message->probe)
        path = message->kind == PATH_PROBED && link->state == LINK_OPEN
                   ? probe_open(nic, link, message->remote, PATH_PROBED, message->probe)
                   : NULL;
    links_unlock(link->rma);
    return path;
}

static void message_deliver(struct rma_nic *nic, const struct path_message *message, const void *bytes)
{
    struct rma_path *path = message->link->state != LINK_OPEN ? NULL
                            : message->kind >= PATH_PROBE
                                ? probe_find(nic, message)
                                : path_open(nic, message->link, message->remote, message->kind);
    if (path && (message->size || message->kind != PATH_FALLBACK))
        path->transport->on_message(&path->net, bytes, message->size);
}

const char *paths_on_message(struct rma_link *link, const Ferry__LinkMessage *message)
{
    const struct rma_comm *rma = link->rma;
    ProtobufCBinaryData bytes = message->transport;
    bool has_kind = message->path_kind == PATH_FALLBACK
                        ? rma->fallback != NULL
                        : !message->path_kind ||
                              (message->path_kind <= PATH_PROBED && transport_has_paths(link->transport));
    if (!link->transport->on_message || !has_kind || bytes.len > TRANSPORT_MESSAGE_BYTES)
        return "a message for another transport, or of more than 4096 bytes";
    /* A probe may name a NIC that this node's earlier daemon had. */
    if (message->to_nic >= rma->nic_count || message->from_nic >= LIMIT_COMM_NICS)
        return message->path_kind == PATH_PROBED ? NULL : "a message for a NIC that is not there";
    struct rma_nic *nic = rma->nics[message->to_nic];
    struct path_message header = {.link = link,
                                  .remote = message->from_nic,
                                  .kind = message->path_kind,
                                  .probe = message->probe,
                                  .size = bytes.len};
    if (nic->net.worker == rma->worker) {
        message_deliver(nic, &header, bytes.data);
        return NULL;
    }
    struct path_message *kept = must_alloc(sizeof *kept + bytes.len);
    *kept = header;
    if (bytes.len)
        memcpy(kept->words, bytes.data, bytes.len);
    STAILQ_INSERT_TAIL(&nic->inbox, kept, entry);
    nic_notify(nic, NEWS_MESSAGE);
    return NULL;
}

void paths_take_messages(struct rma_nic *nic)
{
    links_lock(nic->rma);
    struct path_message *message = STAILQ_FIRST(&nic->inbox);
    STAILQ_INIT(&nic->inbox);
    links_unlock(nic->rma);
    for (struct path_message *next; message; message = next) {
        next = STAILQ_NEXT(message, entry);
        message_deliver(nic, message, message->words);
        free(message);
    }
}
