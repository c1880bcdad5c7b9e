/* Opens a link's connections when transfers need them, and polls those that have work. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "daemon/base/daemon.h"
#include "daemon/net/cpu_rma.h"
#include "daemon/net/verbs/verbs.h"
#include "ipc/log.h"

struct verbs_link {
    LIST_HEAD(, verbs_connection) connections;
    uint32_t accepted; /* how many of them the other end began */
};

bool verbs_comm_open(struct net_comm *comm, struct net_iface *iface, char *reason)
{
    (void)iface, (void)reason;
    comm->state = must_alloc(sizeof(struct verbs_comm));
    return true;
}

void verbs_comm_close(struct net_comm *comm)
{
    cqs_close(comm);
    free(comm->state);
}

/* Sending. */

void verbs_send(struct net_link *link, const Ferry__VerbsMessage *message)
{
    uint8_t packed[TRANSPORT_MESSAGE_BYTES];
    link->events->send(link, packed, ferry__verbs_message__pack(message, packed));
}

static Ferry__VerbsMessage message_make(const struct verbs_connection *connection,
                                        Ferry__VerbsMessage__BodyCase body)
{
    Ferry__VerbsMessage message = FERRY__VERBS_MESSAGE__INIT;
    message.from_domain = connection->iface->domain->id;
    message.to_domain = connection->remote_domain_id;
    message.body_case = body;
    return message;
}

void connection_send_add(struct verbs_connection *connection, const struct net_transfer *transfer)
{
    Ferry__VerbsAdd add = FERRY__VERBS_ADD__INIT;
    add.export_id = transfer->signal.export_id;
    add.offset = transfer->signal.offset;
    add.value = transfer->signal_value;
    add.mark_offset = transfer->mark.offset;
    add.mark_value = transfer->mark_value;
    Ferry__VerbsMessage message = message_make(connection, FERRY__VERBS_MESSAGE__BODY_ADD);
    message.add = &add;
    verbs_send(connection->link, &message);
}

/* Failing. */

/* Tells the other end why, if it is waiting for this one to connect. */
static void connection_stop(struct verbs_connection *connection, const char *reason)
{
    Ferry__VerbsMessage message = message_make(connection, FERRY__VERBS_MESSAGE__BODY_REFUSAL);
    message.refusal = (char *)reason;
    if (connection->state < CONNECTION_READY)
        verbs_send(connection->link, &message);
    connection->state = CONNECTION_FAILED;
}

void connection_fail(struct verbs_connection *connection, const char *reason)
{
    connection_stop(connection, reason);
    connection->link->events->fail(connection->link, "%s", reason);
}

static void connection_lose(struct verbs_connection *connection, const char *reason)
{
    connection_stop(connection, reason);
    connection->link->events->lose(connection->link, reason);
}

void connection_report_error(struct verbs_connection *connection, const char *cause)
{
    const struct verbs_nic *nic = connection->iface->domain->nic;
    bool down = false;
    for (uint32_t i = 0; i < nic->port_count; i++)
        down |= __atomic_load_n(&nic->ports[i]->down_since, __ATOMIC_RELAXED) != 0;
    char reason[LIMIT_REASON_BYTES];
    snprintf(reason, sizeof reason, "RDMA from %.48s to its peer %.48s failed: %s%s",
             connection->iface->net.nic.name, connection->qps.remote->offer->nic, cause,
             down ? "; this node's port is down" : "");
    connection_lose(connection, reason);
}

/* Connecting. */

static void connection_activate(struct verbs_connection *connection, bool active)
{
    if (active && !connection->active)
        LIST_INSERT_HEAD(&connection->comm->active, connection, of_comm);
    else if (!active && connection->active)
        LIST_REMOVE(connection, of_comm);
    connection->active = active;
}

/* Whether this end makes the link's offers. */
static bool link_offers(const struct net_link *link)
{
    return link->comm->node <= link->node;
}

static bool connection_charge(struct verbs_connection *connection, uint32_t qp_count)
{
    const char *refusal = account_charge(&connection->link->comm->account, RESOURCE_QUEUE_PAIRS, qp_count);
    if (!refusal) {
        connection->charged += qp_count;
        return true;
    }
    connection_stop(connection, refusal);
    connection->link->events->refuse(connection->link, refusal);
    return false;
}

static bool connection_open_qps(struct verbs_connection *connection, uint32_t count)
{
    char reason[LIMIT_REASON_BYTES];
    if (connection_charge(connection, count) &&
        !qp_set_open(&connection->qps, connection->iface, connection->link->comm, count, reason))
        connection_lose(connection, reason);
    return connection->state != CONNECTION_FAILED;
}

bool connection_need_flush_qp(struct verbs_connection *connection, uint32_t port)
{
    char reason[LIMIT_REASON_BYTES];
    if (!connection->qps.flush_qps[port] && connection_charge(connection, 1) &&
        !qp_set_add_flush_qp(&connection->qps, port, reason))
        connection_lose(connection, reason);
    return connection->state != CONNECTION_FAILED;
}

/* `transfer` is NULL after an invitation. Within the node, one QP answers itself. */
static void connection_begin(struct verbs_connection *connection, const struct net_transfer *transfer)
{
    const struct verbs_iface *iface = connection->iface;
    struct net_link *link = connection->link;
    bool loops = link_loops_back(link);
    Ferry__VerbsMessage message =
        message_make(connection, loops               ? FERRY__VERBS_MESSAGE__BODY_ANSWER
                                 : link_offers(link) ? FERRY__VERBS_MESSAGE__BODY_OFFER
                                                     : FERRY__VERBS_MESSAGE__BODY_INVITATION);
    message.has_rank = transfer != NULL;
    message.rank = transfer ? transfer->rank : 0;
    if (!link_offers(link)) {
        verbs_send(link, &message);
        connection->state = CONNECTION_INVITED;
    } else if (connection_open_qps(
                   connection, loops ? 1 : MIN(iface->qp_count * iface->domain->nic->port_count, MAX_QPS))) {
        connection->qps.negotiates_ece &= !loops;
        qp_set_send_info(&connection->qps, link, message);
        connection->state = CONNECTION_OFFERED;
    }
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
    const struct qp_set *qps = &connection->qps;
    connection->state = CONNECTION_READY;
    log_info(LOG_NET,
             "%s reaches %.64s of node %u: %u queue pairs, GID index %u, traffic class %u, service level %u, "
             "timeout %u, %u retries%s",
             iface->net.nic.name, qps->remote->offer->nic, connection->link->node, qps->count,
             qps->states[0].gid.gid_index, iface->traffic_class, iface->service_level, iface->timeout,
             iface->retries, qps->negotiates_ece ? ", ECE" : "");
}

static void connection_on_connected(struct verbs_connection *connection)
{
    char reason[LIMIT_REASON_BYTES];
    if (!qp_set_connect_finish(&connection->qps, reason)) {
        connection_lose(connection, reason);
    } else if (link_offers(connection->link)) {
        Ferry__VerbsMessage ready = message_make(connection, FERRY__VERBS_MESSAGE__BODY_READY);
        if (!link_loops_back(connection->link))
            verbs_send(connection->link, &ready);
        connection_establish(connection);
    } else {
        qp_set_send_info(&connection->qps, connection->link,
                         message_make(connection, FERRY__VERBS_MESSAGE__BODY_ANSWER));
        connection->state = CONNECTION_ANSWERED;
    }
}

/* Links. */

void verbs_link_open(struct net_link *link)
{
    link->state = must_alloc(sizeof(struct verbs_link));
}

/* May run after the link and the comm have been freed. */
static void connection_end(void *qps)
{
    struct verbs_connection *connection = CONTAINER_OF(qps, struct verbs_connection, qps);
    qp_set_close(qps);
    verbs_iface_put(connection->iface);
    free(connection);
}

/* Completions of destroyed QPs may be left in the shared CQs, and must go before their transfers do. */
static void connection_drop_work(struct verbs_connection *connection)
{
    qp_set_close(&connection->qps);
    while (cqs_poll(connection->comm))
        ;
    connection->comm->in_flight -= connection->in_flight;
}

void verbs_link_close(struct net_link *link)
{
    struct verbs_link *state = link->state;
    for (struct verbs_connection *connection; (connection = LIST_FIRST(&state->connections));) {
        LIST_REMOVE(connection, of_link);
        connection->state = CONNECTION_FAILED;
        connection_activate(connection, false);
        if (connection->in_flight)
            connection_drop_work(connection);
        account_refund(&link->comm->account, RESOURCE_QUEUE_PAIRS, connection->charged);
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

static struct verbs_connection *connection_find(const struct net_link *link, uint32_t domain_id,
                                                uint32_t remote_domain_id)
{
    struct verbs_link *state = link->state;
    struct verbs_connection *connection;
    LIST_FOREACH (connection, &state->connections, of_link)
        if (connection->remote_domain_id == remote_domain_id && connection->iface->domain->id == domain_id)
            break;
    return connection;
}

static struct verbs_connection *connection_new(struct net_link *link, const struct verbs_iface *iface,
                                               uint32_t remote_domain_id)
{
    struct verbs_link *state = link->state;
    struct verbs_connection *connection = must_alloc(sizeof *connection);
    *connection = (struct verbs_connection){
        .link = link, .comm = link->comm->state, .iface = iface, .remote_domain_id = remote_domain_id};
    LIST_INSERT_HEAD(&state->connections, connection, of_link);
    return connection;
}

/* Within the node only adds need a NIC, if it has atomics. They loop back through the target rank's. */
void verbs_post(struct net_link *link, struct net_transfer *transfer)
{
    bool loops = link_loops_back(link);
    const struct verbs_iface *iface =
        iface_of(loops ? link->events->rank_iface(link, transfer->rank) : transfer->iface);
    const struct remote_ref *target = transfer->size ? &transfer->remote : &transfer->signal;
    uint32_t remote_id = loops ? iface->domain->id : rkey_unpack(target->packed_rkey).domain_id;
    struct verbs_connection *connection = connection_find(link, iface->domain->id, remote_id);
    if (!connection)
        connection = connection_new(link, iface, remote_id);
    transfers_add(connection, transfer);
    connection_activate(connection, true);
    if (connection->state == CONNECTION_NEW && (!loops || adds_by_loopback(iface, transfer)))
        connection_begin(connection, transfer);
}

/* Receiving. */

/* Returns the connection that a message is about, which an invitation or an offer may begin, or NULL. */
static struct verbs_connection *connection_accept(struct net_link *link, const Ferry__VerbsMessage *message)
{
    struct verbs_link *state = link->state;
    struct verbs_connection *connection = connection_find(link, message->to_domain, message->from_domain);
    if (connection || !message->has_rank)
        return connection;
    const struct verbs_iface *iface = iface_of(link->events->rank_iface(link, message->rank));
    if (!iface || iface->domain->id != message->to_domain)
        return NULL;
    if (state->accepted++ < LIMIT_LINK_CONNECTIONS)
        return connection_new(link, iface, message->from_domain);
    link->events->fail(link, "it made more than %d offers", LIMIT_LINK_CONNECTIONS);
    return NULL;
}

static void offer_receive(struct verbs_connection *connection, Ferry__VerbsMessage *message)
{
    size_t count = message->offer->n_qp_numbers;
    if (!count || count > MAX_QPS)
        connection->link->events->fail(connection->link, "it offered no or more than %d queue pairs",
                                       MAX_QPS);
    else if (connection_open_qps(connection, (uint32_t)count))
        connection_connect(connection, message);
}

static bool add_receive(struct verbs_connection *connection, const Ferry__VerbsAdd *add)
{
    struct net_link *link = connection->link;
    Ferry__VerbsMessage added = message_make(connection, FERRY__VERBS_MESSAGE__BODY_ADDED);
    if (!cpu_signal_at(link, SIGNAL_ADD, add->export_id, add->offset, add->value, add->mark_offset,
                       add->mark_value))
        return false;
    verbs_send(link, &added);
    return true;
}

/* Returns false if the message is out of place. The connection's QPs may take it over. */
static bool message_serve(struct verbs_connection *connection, Ferry__VerbsMessage *message)
{
    bool offers = link_offers(connection->link);
    switch (message->body_case) {
    case FERRY__VERBS_MESSAGE__BODY_INVITATION:
        if (offers && connection->state == CONNECTION_NEW)
            connection_begin(connection, NULL);
        return offers;
    case FERRY__VERBS_MESSAGE__BODY_OFFER:
        if (offers || connection->state > CONNECTION_INVITED)
            return false;
        offer_receive(connection, message);
        return true;
    case FERRY__VERBS_MESSAGE__BODY_ANSWER:
        if (connection->state != CONNECTION_OFFERED)
            return false;
        connection_connect(connection, message);
        return true;
    case FERRY__VERBS_MESSAGE__BODY_READY:
        if (connection->state != CONNECTION_ANSWERED)
            return false;
        connection_establish(connection);
        return true;
    case FERRY__VERBS_MESSAGE__BODY_ADD:
        return add_receive(connection, message->add);
    case FERRY__VERBS_MESSAGE__BODY_ADDED:
        return transfers_on_added(connection);
    default:
        return false;
    }
}

void verbs_on_message(struct net_link *link, const void *data, size_t size)
{
    Ferry__VerbsMessage *message = ferry__verbs_message__unpack(NULL, size, data);
    struct verbs_connection *connection = message ? connection_accept(link, message) : NULL;
    if (message && message->body_case == FERRY__VERBS_MESSAGE__BODY_REFUSAL) {
        char reason[LIMIT_REASON_BYTES];
        snprintf(reason, sizeof reason, "its daemon says: %.200s", message->refusal);
        link->events->lose(link, reason);
    } else if (!connection ||
               !(message_serve(connection, message) || connection->state == CONNECTION_FAILED)) {
        link->events->fail(link, "it sent a message about queue pairs that is bad or out of place");
    }
    if (!connection || connection->qps.remote != message)
        ferry__verbs_message__free_unpacked(message, NULL);
}

/* Progress. */

static bool connection_progress(struct verbs_connection *connection)
{
    bool connected = connection->state == CONNECTION_CONNECTING && qp_set_connect_ended(&connection->qps);
    if (connected)
        connection_on_connected(connection);
    bool moved = connection->state != CONNECTION_FAILED && connection->first && transfers_advance(connection);
    connection_activate(connection, connection->state == CONNECTION_CONNECTING ||
                                        (connection->state != CONNECTION_FAILED && connection->first));
    return connected || moved || connection->state == CONNECTION_FAILED;
}

bool verbs_progress(struct net_comm *comm)
{
    struct verbs_comm *state = comm->state;
    bool worked = state->in_flight && cqs_poll(state);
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
    if (state->in_flight)
        cqs_arm(state);
    return !verbs_progress(comm);
}
