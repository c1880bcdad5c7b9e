/*
 * Opens a link's connections when transfers need them, and closes them.
 *
 * RMA cannot be cancelled, and an endpoint cannot shut out one peer. So before a node closes a link, each end
 * finishes what it has in flight and says so. If a link closes without that, so do its endpoints. Their
 * other links are lost too, and the next connection opens a new endpoint.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "daemon/base/daemon.h"
#include "daemon/net/libfabric/libfabric.h"
#include "proto/libfabric.pb-c.h"

static const char stopped_cause[] = "a libfabric endpoint was closed to stop the transfers of another link";

void fabric_link_open(struct net_link *link)
{
    link->state = must_alloc(sizeof(struct fabric_link));
}

void fabric_fail(struct net_link *link, const char *what, const char *detail)
{
    struct fabric_link *state = link->state;
    state->failed = true;
    link->events->fail(link, "%s%s", what, detail);
}

static void control_send(struct net_link *link, const Ferry__FabricMessage *message)
{
    uint8_t packed[TRANSPORT_MESSAGE_BYTES];
    link->events->send(link, packed, ferry__fabric_message__pack(message, packed));
}

void fabric_lose(struct fabric_connection *connection, const char *what, const char *detail)
{
    char *cause = must_format("%s%s", what, detail);
    connection->lost = true;
    connection->link->events->lose(connection->link, cause);
    free(cause);
}

void fabric_note_stopped(struct fabric_connection *connection)
{
    Ferry__FabricMessage message = FERRY__FABRIC_MESSAGE__INIT;
    message.has_stopped = true;
    message.stopped = connection->remote_token;
    if (connection->ready && !connection->stopped)
        control_send(connection->link, &message);
    connection->stopped = true;
    connection->in_flight = 0;
    fabric_lose(connection, stopped_cause, "");
}

/* Opening. */

static struct fabric_connection *connection_new(struct net_link *link, struct net_iface *net)
{
    struct fabric_link *state = link->state;
    struct fabric_iface *iface = CONTAINER_OF(net, struct fabric_iface, net);
    struct fabric_connection *connection = must_alloc(sizeof *connection);
    *connection = (struct fabric_connection){.link = link, .iface = iface};
    if (!iface->endpoint)
        fabric_endpoint_reopen(iface);
    if (!iface->endpoint)
        fabric_note_stopped(connection);
    must(getrandom(&connection->token, sizeof(uint64_t), 0) == sizeof(uint64_t));
    must(table_add(&iface->connections, connection->token, connection));
    LIST_INSERT_HEAD(&state->connections, connection, of_link);
    fabric_attach(link->comm, iface);
    return connection;
}

static void end_send(const struct fabric_connection *connection, Ferry__FabricMessage message)
{
    struct fabric_iface *iface = connection->iface;
    Ferry__FabricEnd end = FERRY__FABRIC_END__INIT;
    end.provider = iface->net.nic.provider;
    end.address = (ProtobufCBinaryData){iface->address_size, (uint8_t *)iface->address};
    end.token = connection->token;
    message.end = &end;
    control_send(connection->link, &message);
}

/* Both ends insert the other's address, since EFA accepts RMA only from peers that it knows. */
static bool end_receive(struct fabric_connection *connection, const Ferry__FabricEnd *end)
{
    struct fabric_iface *iface = connection->iface;
    struct net_link *link = connection->link;
    if (strcmp(end->provider, iface->net.nic.provider) != 0) {
        char *detail = must_format("%.64s, and this node %s", end->provider, iface->net.nic.provider);
        fabric_fail(link, "it uses the libfabric provider ", detail);
        free(detail);
        return false;
    }
    /* The provider reads as much as its format needs, which may be a string. */
    _Alignas(8) char address[FABRIC_ADDRESS_BYTES] = {0};
    bool fits = end->address.len && end->address.len < sizeof address;
    if (fits)
        memcpy(address, end->address.data, end->address.len);
    if (!fits || fi_av_insert(iface->av, address, 1, &connection->address, 0, NULL) != 1) {
        fabric_fail(link, "libfabric refuses its address", "");
        return false;
    }
    connection->remote_token = end->token;
    return connection->ready = true;
}

void fabric_post(struct net_link *link, struct net_transfer *transfer)
{
    struct fabric_link *state = link->state;
    uint64_t name =
        (uint64_t)CONTAINER_OF(transfer->iface, struct fabric_iface, net)->id << 32 | transfer->rank;
    struct fabric_connection *connection = table_find(&state->requesters, name);
    if (!connection) {
        connection = connection_new(link, transfer->iface);
        must(table_add(&state->requesters, name, connection));
        Ferry__FabricMessage offer = FERRY__FABRIC_MESSAGE__INIT;
        offer.has_rank = true;
        offer.rank = transfer->rank;
        if (!connection->lost)
            end_send(connection, offer);
    }
    requester_add(connection, transfer);
}

static void offer_receive(struct net_link *link, const Ferry__FabricMessage *offer)
{
    struct fabric_link *state = link->state;
    struct net_iface *iface = link->events->rank_iface(link, offer->rank);
    if (!iface || state->responders++ >= LIMIT_LOCAL_RANKS * LIMIT_LOCAL_RANKS) {
        fabric_fail(link, "it made an offer to a rank that is not here, or more than 4096 offers", "");
        return;
    }
    if (state->closing)
        return;
    struct fabric_connection *connection = connection_new(link, iface);
    connection->responds = true;
    Ferry__FabricMessage answer = FERRY__FABRIC_MESSAGE__INIT;
    answer.has_answers = true;
    answer.answers = offer->end->token;
    if (!connection->lost && end_receive(connection, offer->end))
        end_send(connection, answer);
}

static void answer_receive(struct net_link *link, const Ferry__FabricMessage *answer)
{
    struct fabric_link *state = link->state;
    struct fabric_connection *connection;
    LIST_FOREACH (connection, &state->connections, of_link)
        if (connection->token == answer->answers && !connection->responds && !connection->ready)
            break;
    if (!connection)
        fabric_fail(link, "it sent an answer to no offer", "");
    else if (!connection->lost)
        end_receive(connection, answer->end);
}

static void stop_receive(struct net_link *link, uint64_t token)
{
    struct fabric_link *state = link->state;
    struct fabric_connection *connection;
    LIST_FOREACH (connection, &state->connections, of_link) {
        if (connection->token == token) {
            connection->peer_stopped = true;
            fabric_lose(connection, stopped_cause, "");
        }
    }
}

void fabric_on_message(struct net_link *link, const void *data, size_t size)
{
    struct fabric_link *state = link->state;
    Ferry__FabricMessage *message = ferry__fabric_message__unpack(NULL, size, data);
    if (!message) {
        fabric_fail(link, "it sent a message about endpoints that does not parse", "");
    } else if (message->has_stopped) {
        stop_receive(link, message->stopped);
    } else if (!message->end) {
        state->closing = state->received_close = true;
        fabric_link_check_closing(link);
    } else if (message->has_rank) {
        offer_receive(link, message);
    } else {
        answer_receive(link, message);
    }
    ferry__fabric_message__free_unpacked(message, NULL);
}

/* Closing. */

void fabric_link_check_closing(struct net_link *link)
{
    struct fabric_link *state = link->state;
    if (!state->closing || state->sent_close)
        return;
    const struct fabric_connection *connection;
    LIST_FOREACH (connection, &state->connections, of_link)
        if (connection->in_flight || (!connection->stopped && !connection->peer_stopped &&
                                      (connection->lost || connection->first != connection->to_move)))
            return;
    control_send(link, &(Ferry__FabricMessage)FERRY__FABRIC_MESSAGE__INIT);
    state->sent_close = true;
}

/* The other end answers only once it has all its acknowledgements. */
bool fabric_link_finish(struct net_link *link)
{
    struct fabric_link *state = link->state;
    state->closing = true;
    if (LIST_EMPTY(&state->connections))
        return true;
    bool sent = state->sent_close;
    fabric_link_check_closing(link);
    return sent && state->received_close;
}

void fabric_link_close(struct net_link *link)
{
    struct fabric_link *state = link->state;
    for (struct fabric_connection *connection; (connection = LIST_FIRST(&state->connections));
         free(connection)) {
        bool is_exposed = connection->responds && connection->ready && !state->received_close &&
                          !connection->stopped && !connection->peer_stopped && !link->is_probe;
        if (connection->in_flight || is_exposed)
            fabric_stop(connection->iface);
        LIST_REMOVE(connection, of_link);
        fabric_activate(connection, false);
        table_remove(&connection->iface->connections, connection->token);
        for (int i = 0; i < FABRIC_WINDOW; i++)
            free(connection->held[i]);
    }
    table_free(&state->requesters);
    free(state);
    link->state = NULL;
}
