/* Opens and closes the paths of links, and passes events between them and their transport. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/rma/queue.h"

/* A transport's message, on its way from the control socket to another worker. */
struct path_message {
    STAILQ_ENTRY(path_message) entry;
    struct rma_link *link;
    uint32_t remote;
    size_t size;
    uint64_t words[];
};

static struct rma_path *path_of(struct net_link *net)
{
    return CONTAINER_OF(net, struct rma_path, net);
}

__attribute__((format(printf, 2, 3))) static void path_fail(struct net_link *net, const char *format, ...)
{
    char *why;
    va_list arguments;
    va_start(arguments, format);
    must(vasprintf(&why, format, arguments) >= 0);
    va_end(arguments);
    link_fail(path_of(net)->link, "%s", why);
    free(why);
}

static void path_refuse(struct net_link *net, const char *refusal)
{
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
    link_send(path->link, message);
}

static void path_dial(struct net_link *net, uint32_t stream)
{
    rma_dial(path_of(net)->link, TAG_TRANSPORT + stream);
}

static struct net_iface *rank_iface(struct net_link *net, uint32_t rank)
{
    const struct rma_endpoint *endpoint = table_find(&path_of(net)->link->rma->endpoints, rank);
    for (uint32_t i = 0; endpoint && i < endpoint->spare_count; i++)
        if (endpoint->spares[i].nic == path_of(net)->nic)
            return endpoint->spares[i].nic_ref->iface;
    bool is_served = endpoint && (endpoint->nic == path_of(net)->nic || link_is_local(path_of(net)->link));
    return is_served ? endpoint->nic_ref->iface : NULL;
}

static const struct transport_events path_events = {
    .done = transfer_done,
    .fail = path_fail,
    .refuse = path_refuse,
    .recover = path_recover,
    .send = path_send,
    .dial = path_dial,
    .access = export_access,
    .release = export_access_end,
    .mark = export_mark,
    .rank_iface = rank_iface,
};

/* Within the node, each NIC has one path, which leads to itself. */
struct rma_path *path_get(struct rma_nic *nic, struct rma_link *link, uint32_t remote)
{
    if (link_is_local(link) || !transport_has_paths(link->transport))
        remote = nic->index;
    uint64_t key = (uint64_t)link->node << 32 | remote;
    struct rma_path *path = table_find(&nic->paths, key);
    if (path && path->link == link)
        return path->closed ? NULL : path;
    path = NULL;
    links_lock(link->rma);
    if (link->state == LINK_OPEN) {
        path = must_alloc(sizeof *path);
        *path = (struct rma_path){.net = {.events = &path_events, .comm = &nic->net, .node = link->node},
                                  .link = link,
                                  .nic = nic,
                                  .remote = remote,
                                  .traffic.opened = monotonic_ns()};
        SLIST_INSERT_HEAD(&link->paths, path, entry);
        table_remove(&nic->paths, key); /* of a link that this one has replaced */
        must(table_add(&nic->paths, key, path));
    }
    links_unlock(link->rma);
    if (path && link->transport->link_open)
        link->transport->link_open(&path->net);
    return path;
}

bool paths_close(struct rma_link *link, const struct worker *worker)
{
    bool all = true;
    struct rma_path *path;
    SLIST_FOREACH (path, &link->paths, entry) {
        if (!path->closed && (!worker || path->nic->net.worker == worker)) {
            path->closed = true;
            if (link->transport->link_close)
                link->transport->link_close(&path->net);
            queues_note_break(path);
        }
        all &= path->closed;
    }
    return all;
}

static void message_deliver(struct rma_nic *nic, struct rma_link *link, uint32_t remote, const void *bytes,
                            size_t size)
{
    struct rma_path *path = link->state == LINK_OPEN ? path_get(nic, link, remote) : NULL;
    if (path)
        link->transport->on_message(&path->net, bytes, size);
}

const char *paths_on_message(struct rma_link *link, const Ferry__LinkMessage *message)
{
    const struct rma_comm *rma = link->rma;
    ProtobufCBinaryData bytes = message->transport;
    if (!link->transport->on_message || bytes.len > TRANSPORT_MESSAGE_BYTES)
        return "a message for another transport, or of more than 4096 bytes";
    if (message->to_nic >= rma->nic_count || message->from_nic >= LIMIT_COMM_NICS)
        return "a message for a NIC that is not there";
    struct rma_nic *nic = rma->nics[message->to_nic];
    if (nic->net.worker == rma->worker) {
        message_deliver(nic, link, message->from_nic, bytes.data, bytes.len);
        return NULL;
    }
    struct path_message *kept = must_alloc(sizeof *kept + bytes.len);
    *kept = (struct path_message){.link = link, .remote = message->from_nic, .size = bytes.len};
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
        message_deliver(nic, message->link, message->remote, message->words, message->size);
        free(message);
    }
}
