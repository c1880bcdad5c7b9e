/* Opens a link's connections when transfers need them, and polls those that have work. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "daemon/base/daemon.h"
#include "daemon/net/verbs/verbs.h"
#include "ipc/log.h"

/* Wakes the worker for the completions of one device. */
struct comp_channel {
    SLIST_ENTRY(comp_channel) entry;
    struct watch watch;
    struct ibv_comp_channel *ibv;
    unsigned references; /* not counting its comm's; atomic */
};

struct verbs_comm {
    LIST_HEAD(, verbs_connection) active;
    SLIST_HEAD(, comp_channel) channels;
};

struct verbs_link {
    LIST_HEAD(, verbs_connection) sending, responding;
    uint32_t sending_count, responding_count;
};

bool verbs_comm_open(struct net_comm *comm, struct net_iface *iface, char *reason)
{
    (void)iface, (void)reason;
    comm->state = must_alloc(sizeof(struct verbs_comm));
    return true;
}

static void channel_put(struct comp_channel *channel)
{
    if (!channel || __atomic_fetch_sub(&channel->references, 1, __ATOMIC_ACQ_REL))
        return;
    ibv_destroy_comp_channel(channel->ibv);
    free(channel);
}

void verbs_comm_close(struct net_comm *comm)
{
    struct verbs_comm *state = comm->state;
    for (struct comp_channel *channel; (channel = SLIST_FIRST(&state->channels)); channel_put(channel)) {
        SLIST_REMOVE_HEAD(&state->channels, entry);
        worker_watch(comm->worker, &channel->watch, 0);
    }
    free(state);
}

static void on_cq_event(struct watch *watch, uint32_t events)
{
    struct comp_channel *channel = CONTAINER_OF(watch, struct comp_channel, watch);
    struct ibv_cq *cq;
    void *connection;
    (void)events;
    while (ibv_get_cq_event(channel->ibv, &cq, &connection) == 0) {
        ((struct verbs_connection *)connection)->armed = false;
        ibv_ack_cq_events(cq, 1);
    }
}

static struct comp_channel *channel_get(struct net_comm *comm, struct ibv_context *context)
{
    struct verbs_comm *state = comm->state;
    struct comp_channel *channel;
    for (channel = SLIST_FIRST(&state->channels); channel; channel = SLIST_NEXT(channel, entry))
        if (channel->ibv->context == context)
            return channel;
    struct ibv_comp_channel *ibv = ibv_create_comp_channel(context);
    if (!ibv)
        return NULL;
    fcntl(ibv->fd, F_SETFL, O_NONBLOCK);
    channel = must_alloc(sizeof *channel);
    *channel = (struct comp_channel){.watch = {.ready = on_cq_event, .fd = ibv->fd}, .ibv = ibv};
    SLIST_INSERT_HEAD(&state->channels, channel, entry);
    worker_watch(comm->worker, &channel->watch, EPOLLIN);
    return channel;
}

/* Connections. */

static void connection_activate(struct verbs_connection *connection, bool active)
{
    struct verbs_comm *comm = connection->link->comm->state;
    if (active && !connection->active)
        LIST_INSERT_HEAD(&comm->active, connection, of_comm);
    else if (!active && connection->active)
        LIST_REMOVE(connection, of_comm);
    connection->active = active;
}

static void refusal_send(struct net_link *link, uint32_t id, const char *reason)
{
    uint8_t packed[TRANSPORT_MESSAGE_BYTES];
    Ferry__VerbsMessage message = FERRY__VERBS_MESSAGE__INIT;
    message.connection = id;
    message.refusal = (char *)reason;
    link->events->send(link, packed, ferry__verbs_message__pack(&message, packed));
}

void connection_fail(struct verbs_connection *connection, const char *reason)
{
    if (connection->responds)
        refusal_send(connection->link, connection->id, reason);
    connection->state = CONNECTION_FAILED;
    connection->link->events->fail(connection->link, "%s", reason);
}

/* May run after the link and the comm have been freed. */
static void connection_end(void *qps)
{
    struct verbs_connection *connection = CONTAINER_OF(qps, struct verbs_connection, qps);
    qp_set_close(qps);
    if (connection->cq)
        ibv_destroy_cq(connection->cq);
    channel_put(connection->channel);
    verbs_iface_put(connection->iface);
    free(connection);
}

static bool connection_charge(struct verbs_connection *connection, uint32_t qp_count, char *reason)
{
    const char *refusal = account_charge(&connection->link->comm->account, RESOURCE_QUEUE_PAIRS, qp_count);
    if (!refusal) {
        connection->charged = qp_count;
        return true;
    }
    snprintf(reason, LIMIT_REASON_BYTES, "%s", refusal);
    if (connection->responds)
        refusal_send(connection->link, connection->id, reason);
    connection->link->events->refuse(connection->link, reason);
    return false;
}

/* One extra QP is charged, for the flush QP and the CQ. */
static bool connection_offer(struct verbs_connection *connection, uint32_t rank, char *reason)
{
    const struct verbs_iface *iface = connection->iface;
    struct ibv_context *context = iface->domain->port->device->context;
    uint32_t count = link_loops_back(connection->link) ? 1 : iface->qp_count;
    if (!connection_charge(connection, count + 1, reason))
        return false;
    struct comp_channel *channel = connection->channel = channel_get(connection->link->comm, context);
    if (channel)
        __atomic_fetch_add(&channel->references, 1, __ATOMIC_RELAXED);
    if (!channel || !(connection->cq = ibv_create_cq(context, SEND_DEPTH, connection, channel->ibv, 0)))
        return verbs_error(reason, iface->domain->port, "make a completion queue");
    if (!qp_set_open(&connection->qps, iface, count, connection->cq, reason))
        return false;
    Ferry__VerbsMessage offer = FERRY__VERBS_MESSAGE__INIT;
    offer.connection = connection->id;
    offer.has_rank = true;
    offer.rank = rank;
    qp_set_send_info(&connection->qps, connection->link, &offer);
    connection->state = CONNECTION_OFFERED;
    return true;
}

static void connection_connect(struct verbs_connection *connection, Ferry__VerbsMessage *message)
{
    char reason[LIMIT_REASON_BYTES];
    connection->state = CONNECTION_CONNECTING;
    connection_activate(connection, true);
    if (!qp_set_connect(&connection->qps, message, connection->link->comm->worker, reason))
        connection_fail(connection, reason);
}

static void connection_establish(struct verbs_connection *connection)
{
    const struct verbs_iface *iface = connection->iface;
    char reason[LIMIT_REASON_BYTES];
    if (!qp_set_connect_finish(&connection->qps, reason)) {
        connection_fail(connection, reason);
        return;
    }
    connection->state = CONNECTION_READY;
    Ferry__VerbsMessage answer = FERRY__VERBS_MESSAGE__INIT;
    answer.connection = connection->id;
    if (connection->responds)
        qp_set_send_info(&connection->qps, connection->link, &answer);
    else
        log_info(
            LOG_NET,
            "%s reaches %.64s of node %u: %u queue pairs, GID index %u, traffic class %u, service level %u, "
            "timeout %u, %u retries",
            iface->net.nic.name, connection->qps.remote->end->nic, connection->link->node,
            connection->qps.count, iface->state.gid.gid_index, iface->traffic_class, iface->service_level,
            iface->timeout, iface->retries);
}

/* Links. */

void verbs_link_open(struct net_link *link)
{
    link->state = must_alloc(sizeof(struct verbs_link));
}

void verbs_link_close(struct net_link *link)
{
    struct verbs_link *state = link->state;
    for (struct verbs_connection *connection;
         (connection = LIST_FIRST(&state->responding)) || (connection = LIST_FIRST(&state->sending));) {
        LIST_REMOVE(connection, of_link);
        connection_activate(connection, false);
        account_refund(&connection->link->comm->account, RESOURCE_QUEUE_PAIRS, connection->charged);
        verbs_iface_hold(connection->iface);
        qp_set_abandon(&connection->qps, connection_end);
    }
    free(state);
    link->state = NULL;
}

static const struct verbs_iface *iface_of(struct net_iface *iface)
{
    return iface ? CONTAINER_OF(iface, struct verbs_iface, net) : NULL;
}

static struct verbs_connection *connection_get(struct net_link *link, const struct verbs_iface *iface,
                                               uint32_t remote_port_id)
{
    struct verbs_link *state = link->state;
    struct verbs_connection *connection;
    LIST_FOREACH (connection, &state->sending, of_link)
        if (connection->iface->domain == iface->domain && connection->remote_port_id == remote_port_id)
            return connection;
    connection = must_alloc(sizeof *connection);
    *connection = (struct verbs_connection){
        .link = link, .iface = iface, .id = state->sending_count++, .remote_port_id = remote_port_id};
    LIST_INSERT_HEAD(&state->sending, connection, of_link);
    return connection;
}

/* Within the node only adds need a NIC. They loop back through the target rank's. */
void verbs_post(struct net_link *link, struct net_transfer *transfer)
{
    bool loops = link_loops_back(link);
    const struct verbs_iface *iface =
        iface_of(loops ? link->events->rank_iface(link, transfer->rank) : transfer->iface);
    const struct remote_ref *target = transfer->size ? &transfer->remote : &transfer->signal;
    struct verbs_connection *connection =
        connection_get(link, iface, rkey_unpack(target->packed_rkey).hca_port_id);
    char reason[LIMIT_REASON_BYTES];
    transfers_add(connection, transfer);
    connection_activate(connection, true);
    if (connection->state == CONNECTION_NEW && (!loops || transfer->signal_op == SIGNAL_ADD) &&
        !connection_offer(connection, transfer->rank, reason))
        connection_fail(connection, reason);
}

/* These two return whether they have taken over the message. */

static bool offer_receive(struct net_link *link, Ferry__VerbsMessage *offer)
{
    struct verbs_link *state = link->state;
    const struct verbs_iface *iface = iface_of(link->events->rank_iface(link, offer->rank));
    if (!iface || !offer->end || !offer->end->n_qp_numbers || offer->end->n_qp_numbers > MAX_QPS ||
        state->responding_count++ >= LIMIT_LINK_CONNECTIONS) {
        link->events->fail(link,
                           "it made a bad offer, one of more than %d queue pairs, or more than %d offers",
                           MAX_QPS, LIMIT_LINK_CONNECTIONS);
        return false;
    }
    struct verbs_connection *connection = must_alloc(sizeof *connection);
    *connection =
        (struct verbs_connection){.link = link, .iface = iface, .id = offer->connection, .responds = true};
    LIST_INSERT_HEAD(&state->responding, connection, of_link);
    char reason[LIMIT_REASON_BYTES];
    uint32_t count = (uint32_t)offer->end->n_qp_numbers;
    if (!connection_charge(connection, count, reason) ||
        !qp_set_open(&connection->qps, iface, count, NULL, reason)) {
        connection_fail(connection, reason);
        return false;
    }
    connection_connect(connection, offer);
    return true;
}

static bool answer_receive(struct net_link *link, Ferry__VerbsMessage *answer)
{
    struct verbs_link *state = link->state;
    struct verbs_connection *connection;
    LIST_FOREACH (connection, &state->sending, of_link) {
        if (connection->id == answer->connection && connection->state == CONNECTION_OFFERED && answer->end) {
            connection_connect(connection, answer);
            return true;
        }
    }
    link->events->fail(link, "its daemon says: %.200s",
                       answer->refusal ? answer->refusal : "an answer to no offer");
    return false;
}

void verbs_on_message(struct net_link *link, const void *data, size_t size)
{
    Ferry__VerbsMessage *message = ferry__verbs_message__unpack(NULL, size, data);
    if (!message)
        link->events->fail(link, "it sent a message about queue pairs that does not parse");
    else if (!(message->has_rank ? offer_receive(link, message) : answer_receive(link, message)))
        ferry__verbs_message__free_unpacked(message, NULL);
}

/* Progress. */

static bool connection_progress(struct verbs_connection *connection)
{
    bool connected = connection->state == CONNECTION_CONNECTING && qp_set_connect_ended(&connection->qps);
    if (connected)
        connection_establish(connection);
    bool moved = connection->state != CONNECTION_FAILED && connection->first && transfers_advance(connection);
    connection_activate(connection, connection->state == CONNECTION_CONNECTING ||
                                        (connection->state != CONNECTION_FAILED && connection->first));
    return connected || moved;
}

bool verbs_progress(struct net_comm *comm)
{
    struct verbs_comm *state = comm->state;
    bool worked = false;
    for (struct verbs_connection *connection = LIST_FIRST(&state->active), *next; connection;
         connection = next) {
        next = LIST_NEXT(connection, of_comm);
        worked |= connection_progress(connection);
    }
    return worked;
}

/* Polls once more after arming, because an earlier completion raises no event. */
bool verbs_arm(struct net_comm *comm)
{
    struct verbs_comm *state = comm->state;
    struct verbs_connection *connection;
    LIST_FOREACH (connection, &state->active, of_comm)
        if (connection->in_flight && !connection->armed)
            connection->armed = ibv_req_notify_cq(connection->cq, 0) == 0;
    return !verbs_progress(comm);
}
