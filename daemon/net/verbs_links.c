/* Opens a link's connections as transfers need them, and gives turns to those that have work. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "daemon/daemon.h"
#include "daemon/net/verbs.h"
#include "ipc/log.h"

/* Wakes the worker for the completions of one device. */
struct bell {
    SLIST_ENTRY(bell) link;
    struct watch watch;
    struct ibv_comp_channel *channel;
    unsigned holds; /* beside its mesh's; atomic */
};

struct verbs_mesh {
    LIST_HEAD(, connection) active;
    SLIST_HEAD(, bell) bells;
};

struct verbs_link {
    LIST_HEAD(, connection) sending, responding;
    uint32_t sending_count, responding_count;
};

bool verbs_mesh_open(struct net_mesh *mesh, struct port *port, char *fault)
{
    (void)port, (void)fault;
    mesh->state = must_alloc(sizeof(struct verbs_mesh));
    return true;
}

static void bell_put(struct bell *bell)
{
    if (!bell || __atomic_fetch_sub(&bell->holds, 1, __ATOMIC_ACQ_REL))
        return;
    ibv_destroy_comp_channel(bell->channel);
    free(bell);
}

void verbs_mesh_close(struct net_mesh *mesh)
{
    struct verbs_mesh *state = mesh->state;
    for (struct bell *bell; (bell = SLIST_FIRST(&state->bells)); bell_put(bell)) {
        SLIST_REMOVE_HEAD(&state->bells, link);
        worker_watch(mesh->worker, &bell->watch, 0);
    }
    free(state);
}

static void on_bell(struct watch *watch, uint32_t events)
{
    struct bell *bell = CONTAINER_OF(watch, struct bell, watch);
    struct ibv_cq *cq;
    void *connection;
    (void)events;
    while (ibv_get_cq_event(bell->channel, &cq, &connection) == 0) {
        ((struct connection *)connection)->armed = false;
        ibv_ack_cq_events(cq, 1);
    }
}

static struct bell *bell_find(struct net_mesh *mesh, struct ibv_context *context)
{
    struct verbs_mesh *state = mesh->state;
    struct bell *bell;
    SLIST_FOREACH(bell, &state->bells, link)
    if (bell->channel->context == context)
        return bell;
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    if (!channel)
        return NULL;
    fcntl(channel->fd, F_SETFL, O_NONBLOCK);
    bell = must_alloc(sizeof *bell);
    *bell = (struct bell){.watch = {.ready = on_bell, .fd = channel->fd}, .channel = channel};
    SLIST_INSERT_HEAD(&state->bells, bell, link);
    worker_watch(mesh->worker, &bell->watch, EPOLLIN);
    return bell;
}

/* Connections. */

static void connection_activate(struct connection *connection, bool active)
{
    struct verbs_mesh *mesh = connection->link->mesh->state;
    if (active && !connection->active)
        LIST_INSERT_HEAD(&mesh->active, connection, of_mesh);
    else if (!active && connection->active)
        LIST_REMOVE(connection, of_mesh);
    connection->active = active;
}

static void refusal_tell(struct net_link *link, uint32_t id, const char *fault)
{
    uint8_t packed[TRANSPORT_MESSAGE_BYTES];
    Ferry__VerbsMessage message = FERRY__VERBS_MESSAGE__INIT;
    message.connection = id;
    message.refusal = (char *)fault;
    link_tell(link, packed, ferry__verbs_message__pack(&message, packed));
}

void connection_fail(struct connection *connection, const char *fault)
{
    if (connection->responds)
        refusal_tell(connection->link, connection->id, fault);
    connection->state = CONNECTION_FAILED;
    link_fail(connection->link, "%s", fault);
}

/* Its link and its mesh may be gone. */
static void connection_end(void *pairs)
{
    struct connection *connection = CONTAINER_OF(pairs, struct connection, pairs);
    pairs_close(pairs);
    if (connection->cq)
        ibv_destroy_cq(connection->cq);
    bell_put(connection->bell);
    port_put(connection->port);
    free(connection);
}

static bool connection_charge(struct connection *connection, uint32_t pairs, char *fault)
{
    const char *refusal = account_charge(&connection->link->mesh->account, RESOURCE_QUEUE_PAIRS, pairs);
    if (!refusal) {
        connection->charged = pairs;
        return true;
    }
    snprintf(fault, LIMIT_REASON_BYTES, "%s", refusal);
    if (connection->responds)
        refusal_tell(connection->link, connection->id, fault);
    link_refuse(connection->link, fault);
    return false;
}

static void connection_free(struct connection *connection)
{
    connection_activate(connection, false);
    account_refund(&connection->link->mesh->account, RESOURCE_QUEUE_PAIRS, connection->charged);
    port_hold(connection->port);
    pairs_abandon(&connection->pairs, connection_end);
}

/* The pair that it may need for flushes counts, and stands for its completion queue too. */
static bool connection_offer(struct connection *connection, uint32_t rank, char *fault)
{
    const struct verbs_port *port = connection->port;
    struct ibv_context *context = port->domain->jack->device->context;
    uint32_t count = link_loops_back(connection->link) ? 1 : port->pairs;
    if (!connection_charge(connection, count + 1, fault))
        return false;
    struct bell *bell = connection->bell = bell_find(connection->link->mesh, context);
    if (bell)
        __atomic_fetch_add(&bell->holds, 1, __ATOMIC_RELAXED);
    if (!bell || !(connection->cq = ibv_create_cq(context, SEND_DEPTH, connection, bell->channel, 0)))
        return verbs_fault(fault, port->domain->jack, "make a completion queue");
    if (!pairs_open(&connection->pairs, port, count, connection->cq, fault))
        return false;
    Ferry__VerbsMessage offer = FERRY__VERBS_MESSAGE__INIT;
    offer.connection = connection->id;
    offer.has_rank = true;
    offer.rank = rank;
    pairs_tell(&connection->pairs, connection->link, &offer);
    connection->state = CONNECTION_OFFERED;
    return true;
}

static void connection_join(struct connection *connection, Ferry__VerbsMessage *message)
{
    char fault[LIMIT_REASON_BYTES];
    connection->state = CONNECTION_JOINING;
    connection_activate(connection, true);
    if (!pairs_join(&connection->pairs, message, connection->link->mesh->worker, fault))
        connection_fail(connection, fault);
}

static void connection_establish(struct connection *connection)
{
    const struct verbs_port *port = connection->port;
    char fault[LIMIT_REASON_BYTES];
    if (!pairs_finish(&connection->pairs, fault)) {
        connection_fail(connection, fault);
        return;
    }
    connection->state = CONNECTION_READY;
    Ferry__VerbsMessage answer = FERRY__VERBS_MESSAGE__INIT;
    answer.connection = connection->id;
    if (connection->responds)
        pairs_tell(&connection->pairs, connection->link, &answer);
    else
        log_info(
            LOG_NET,
            "%s reaches %.64s of node %u: %u queue pairs, GID index %u, traffic class %u, service level %u, "
            "timeout %u, %u retries",
            port->port.nic.name, connection->pairs.far->end->nic, connection->link->node,
            connection->pairs.count, port->state.gid.gid_index, port->traffic_class, port->service_level,
            port->timeout, port->retries);
}

/* Links. */

void verbs_link_open(struct net_link *link)
{
    link->state = must_alloc(sizeof(struct verbs_link));
}

void verbs_link_close(struct net_link *link)
{
    struct verbs_link *state = link->state;
    for (struct connection *connection;
         (connection = LIST_FIRST(&state->responding)) || (connection = LIST_FIRST(&state->sending));) {
        LIST_REMOVE(connection, of_link);
        connection_free(connection);
    }
    free(state);
    link->state = NULL;
}

static const struct verbs_port *port_of(struct port *port)
{
    return port ? CONTAINER_OF(port, struct verbs_port, port) : NULL;
}

static struct connection *connection_get(struct net_link *link, const struct verbs_port *port,
                                         uint32_t far_jack)
{
    struct verbs_link *state = link->state;
    struct connection *connection;
    LIST_FOREACH (connection, &state->sending, of_link)
        if (connection->port->domain == port->domain && connection->far_jack == far_jack)
            return connection;
    connection = must_alloc(sizeof *connection);
    *connection =
        (struct connection){.link = link, .port = port, .id = state->sending_count++, .far_jack = far_jack};
    LIST_INSERT_HEAD(&state->sending, connection, of_link);
    return connection;
}

/* Within the node only signals need a NIC, and the target's talks to itself. */
void verbs_post(struct net_link *link, struct transfer *transfer)
{
    bool loops = link_loops_back(link);
    const struct verbs_port *port = port_of(loops ? mesh_port(link->mesh, transfer->rank) : transfer->port);
    const struct far *target = transfer->size ? &transfer->far : &transfer->signal;
    struct connection *connection = connection_get(link, port, token_read(target->token).jack);
    char fault[LIMIT_REASON_BYTES];
    transfers_add(connection, transfer);
    connection_activate(connection, true);
    if (connection->state == CONNECTION_NEW && (!loops || transfer->signals) &&
        !connection_offer(connection, transfer->rank, fault))
        connection_fail(connection, fault);
}

/* These return whether they have taken over the message. */

static bool offer_hear(struct net_link *link, Ferry__VerbsMessage *offer)
{
    struct verbs_link *state = link->state;
    const struct verbs_port *port = port_of(mesh_port(link->mesh, offer->rank));
    if (!port || !offer->end || !offer->end->n_pairs || offer->end->n_pairs > MOST_PAIRS ||
        state->responding_count++ >= LIMIT_LINK_CONNECTIONS) {
        link_fail(link, "it made a bad offer, one of more than %d queue pairs, or more than %d offers",
                  MOST_PAIRS, LIMIT_LINK_CONNECTIONS);
        return false;
    }
    struct connection *connection = must_alloc(sizeof *connection);
    *connection = (struct connection){.link = link, .port = port, .id = offer->connection, .responds = true};
    LIST_INSERT_HEAD(&state->responding, connection, of_link);
    char fault[LIMIT_REASON_BYTES];
    uint32_t count = (uint32_t)offer->end->n_pairs;
    if (!connection_charge(connection, count, fault) ||
        !pairs_open(&connection->pairs, port, count, NULL, fault)) {
        connection_fail(connection, fault);
        return false;
    }
    connection_join(connection, offer);
    return true;
}

static bool answer_hear(struct net_link *link, Ferry__VerbsMessage *answer)
{
    struct verbs_link *state = link->state;
    struct connection *connection;
    LIST_FOREACH (connection, &state->sending, of_link) {
        if (connection->id == answer->connection && connection->state == CONNECTION_OFFERED && answer->end) {
            connection_join(connection, answer);
            return true;
        }
    }
    link_fail(link, "its daemon says: %.200s", answer->refusal ? answer->refusal : "an answer to no offer");
    return false;
}

void verbs_heard(struct net_link *link, const void *data, size_t size)
{
    Ferry__VerbsMessage *message = ferry__verbs_message__unpack(NULL, size, data);
    if (!message)
        link_fail(link, "it sent a message about queue pairs that does not parse");
    else if (!(message->has_rank ? offer_hear(link, message) : answer_hear(link, message)))
        ferry__verbs_message__free_unpacked(message, NULL);
}

/* Turns. */

static bool connection_turn(struct connection *connection)
{
    bool joined = connection->state == CONNECTION_JOINING && pairs_have_joined(&connection->pairs);
    if (joined)
        connection_establish(connection);
    bool moved = connection->state != CONNECTION_FAILED && connection->first && transfers_advance(connection);
    connection_activate(connection, connection->state == CONNECTION_JOINING ||
                                        (connection->state != CONNECTION_FAILED && connection->first));
    return joined || moved;
}

bool verbs_progress(struct net_mesh *mesh)
{
    struct verbs_mesh *state = mesh->state;
    bool worked = false;
    for (struct connection *connection = LIST_FIRST(&state->active), *next; connection; connection = next) {
        next = LIST_NEXT(connection, of_mesh);
        worked |= connection_turn(connection);
    }
    return worked;
}

/* A completion that came before its queue was armed rings no bell, hence the last look. */
bool verbs_doze(struct net_mesh *mesh)
{
    struct verbs_mesh *state = mesh->state;
    struct connection *connection;
    LIST_FOREACH (connection, &state->active, of_mesh)
        if (connection->in_flight && !connection->armed)
            connection->armed = ibv_req_notify_cq(connection->cq, 0) == 0;
    return !verbs_progress(mesh);
}
