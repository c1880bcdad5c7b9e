/* Opens the sockets that carry data between daemons, chooses their interface, and probes silent nodes. */
#include "daemon/cluster/data_sockets.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/base/timeout.h"
#include "daemon/cluster/cluster.h"
#include "daemon/cluster/control_links.h"
#include "ipc/hash.h"

/* No data link has these tags, and both ends close the socket after the handshake. */
#define TAG_PROBE UINT32_MAX
#define TAG_REROUTE (UINT32_MAX - 2) /* to whichever address answers */
#define TAG_RETURN (UINT32_MAX - 3)  /* to the first */

enum {
    /* An alternate may be a far slower network, so data waits for a second retransmitted SYN. */
    DATA_PATIENCE_MS = 3500,
    /* A new attempt finds the end of an outage sooner than the kernel's backoff does. */
    REDIAL_MS = 1000,
};

struct data_connect {
    LIST_ENTRY(data_connect) link;
    struct comm *comm;
    struct handshake *handshake;
    uint32_t node, tag, epoch;
    uint32_t first_path;
    int64_t began;
};

struct comm_layout cluster_layout(const struct comm *comm)
{
    const struct cluster *cluster = comm->cluster;
    return (struct comm_layout){.ranks = comm->ranks,
                                .nodes = cluster ? cluster->nodes : 1,
                                .node = cluster ? cluster->node : 0,
                                .node_of = cluster ? cluster->node_of : NULL,
                                .gone = cluster ? cluster->gone : NULL,
                                .job = comm->job,
                                .timeout_ms = comm->peer_config.peer_ms,
                                .interface = cluster ? comm->peer_config.interface : ""};
}

/* Routes. */

/* The identities of the nodes that the data of some communicator last reached at an alternate. */
static struct table rerouted_nodes;

static bool tag_is_route(uint32_t tag)
{
    return tag == TAG_REROUTE || tag == TAG_RETURN;
}

static void connect_once(struct comm *comm, uint32_t target, uint32_t tag)
{
    const struct data_connect *connect;
    LIST_FOREACH (connect, &comm->data_connects, link)
        if (connect->node == target && connect->tag == tag)
            return;
    data_socket_connect(comm, target, tag, 0);
}

void data_route_search(struct comm *comm, uint32_t target)
{
    connect_once(comm, target, TAG_REROUTE);
}

bool data_route_is_alternate(const struct comm *comm, uint32_t target)
{
    return comm->cluster && comm->cluster->node_info[target].data_path;
}

static void route_take(struct comm *comm, uint32_t target, uint32_t path, enum route_action action)
{
    struct node_info *node_info = &comm->cluster->node_info[target];
    bool moves = path != node_info->data_path;
    node_info->data_path = path;
    table_remove(&rerouted_nodes, node_info->identity);
    if (path)
        must(table_add(&rerouted_nodes, node_info->identity, &rerouted_nodes));
    if (moves)
        node_info->quiet_until = path ? 0 : monotonic_ms() + 2 * REDIAL_MS;
    if (action == ROUTE_IF_STALLED && moves)
        action = ROUTE_RECONNECT;
    if (cluster_events.rerouted(comm, target, action, moves && path) || (moves && path))
        reconnect_warn(comm, target,
                       moves ? "does not answer there" : "stopped answering on its data connection", path);
}

/* A peer's connection comes from the address at which this node can reach it. */
static void route_accept(struct comm *comm, uint32_t target, uint32_t tag, int socket)
{
    const struct alternates *alternates = &comm->cluster->node_info[target].alternates;
    struct address from = address_of_peer(socket);
    uint32_t path = tag == TAG_REROUTE ? ADDRESS_ALTERNATES : 0;
    while (path && (alternates->list[path - 1].family != from.family ||
                    memcmp(alternates->list[path - 1].ip, from.ip, sizeof from.ip) != 0))
        path--;
    close(socket);
    route_take(comm, target, path, ROUTE_NOTE);
}

/*
 * After a long search, the other end's sockets may be backing off even if this end's have recovered. The end
 * that has found an alternate keeps trying the first address.
 */
static void route_note_result(const struct data_connect *connect, const struct connect_result *result)
{
    bool was_long = connect->tag == TAG_REROUTE && monotonic_ms() - connect->began >= REDIAL_MS;
    enum route_action action = was_long                     ? ROUTE_RECONNECT
                               : tag_is_route(connect->tag) ? ROUTE_IF_STALLED
                                                            : ROUTE_NOTE;
    /* A dial that was sent to an alternate says nothing of the first address, which may be in use again. */
    bool has_news = action != ROUTE_NOTE || (result->path && result->path != connect->first_path);
    if (result->socket >= 0 && has_news)
        route_take(connect->comm, connect->node, result->path, action);
    if (data_route_is_alternate(connect->comm, connect->node) &&
        (connect->tag == TAG_RETURN ? result->silent : result->socket >= 0 && result->path && has_news))
        connect_once(connect->comm, connect->node, TAG_RETURN);
}

/* Connecting. */

static void on_connected(void *context, const struct connect_result *result)
{
    struct data_connect connect = *(struct data_connect *)context;
    LIST_REMOVE((struct data_connect *)context, link);
    free(context);
    if (connect.tag == TAG_PROBE) {
        if (result->socket < 0)
            return;
        close(result->socket);
        control_links_extend_timeouts(connect.comm->cluster->control_links, connect.node);
        cluster_events.recovered(connect.comm, connect.node);
        return;
    }
    struct data_socket socket = {result->socket, connect.node, connect.tag, connect.epoch, result->started};
    if (result->socket >= 0)
        node_note_daemon(connect.comm, connect.node, result->started);
    route_note_result(&connect, result);
    if (tag_is_route(connect.tag)) {
        if (result->socket >= 0)
            close(result->socket);
        return;
    }
    if (result->socket >= 0) {
        cluster_events.connected(connect.comm, &socket);
        return;
    }
    if (result->refused) {
        cluster_events.refused(connect.comm, connect.node, result->why);
        return;
    }
    const struct node_info *node_info = &connect.comm->cluster->node_info[connect.node];
    char *why = must_format("cannot connect to %s: %s", address_text(node_info->address).text, result->why);
    cluster_events.connect_failed(connect.comm, &socket, why);
    free(why);
}

void data_socket_connect(struct comm *comm, uint32_t target, uint32_t tag, uint32_t epoch)
{
    if (!cluster_events.is_active(comm))
        return;
    struct connect_request request =
        cluster_connect_request(comm->cluster, target, FERRY__PEER_HELLO__PURPOSE__DATA);
    request.tag = tag;
    request.epoch = epoch;
    request.retry = RETRY_FOR_RESTART;
    /* A new daemon does not know whether the last one had given up the first address. */
    bool is_doubted = request.first_path || comm->resumed || table_find(&rerouted_nodes, request.target);
    request.patience_ms = is_doubted ? ALTERNATE_PATIENCE_MS : MIN(DATA_PATIENCE_MS, request.timeout_ms / 4);
    request.first_path = comm->cluster->node_info[target].data_path;
    if (tag == TAG_PROBE || tag == TAG_RETURN)
        request.alternates = (struct alternates){0};
    if (tag == TAG_PROBE || tag_is_route(tag))
        request.first_path = 0;
    if (tag == TAG_RETURN)
        request.delay_ms = REDIAL_MS; /* the move to the alternate must be over */
    if (!request.alternates.list[0].family)
        request.patience_ms = REDIAL_MS;
    else if (tag == TAG_REROUTE)
        request.patience_ms = ALTERNATE_PATIENCE_MS;
    struct data_connect *connect = must_alloc(sizeof *connect);
    *connect = (struct data_connect){.comm = comm,
                                     .node = target,
                                     .tag = tag,
                                     .epoch = epoch,
                                     .first_path = request.first_path,
                                     .began = monotonic_ms()};
    connect->handshake = handshake_connect(&request, on_connected, connect);
    LIST_INSERT_HEAD(&comm->data_connects, connect, link);
}

void data_socket_accept(struct comm *comm, const struct data_socket *socket)
{
    node_note_daemon(comm, socket->node, socket->started);
    if (tag_is_route(socket->tag))
        route_accept(comm, socket->node, socket->tag, socket->fd);
    else
        cluster_events.connected(comm, socket);
}

void data_connects_cancel(struct comm *comm)
{
    if (cluster_events.is_active(comm))
        return;
    for (struct data_connect *connect = LIST_FIRST(&comm->data_connects), *next; connect; connect = next) {
        next = LIST_NEXT(connect, link);
        handshake_cancel(connect->handshake);
        free(connect);
    }
    LIST_INIT(&comm->data_connects);
}

void cluster_note_idle(struct comm *comm)
{
    data_connects_cancel(comm);
    if (comm->cluster)
        control_links_schedule(comm->cluster->control_links);
}

void cluster_note_delivered(struct comm *comm, uint32_t rank)
{
    for (const struct rank_slot *slot = comm->slots; slot < comm->slots + comm->local_size; slot++)
        if (slot->rank == rank && slot->state == FERRY__RANK_REPORT__STATE__GONE)
            cluster_note_departure(comm->cluster, rank, slot->departure);
    data_connects_cancel(comm);
}

enum { REMEMBERED = 512, QUIET_WARNING_TIMES = 3 };

static bool warning_is_due(const struct client *client, uint64_t topic, int quiet_ms)
{
    static struct {
        uint64_t subject;
        int64_t until;
    } given[REMEMBERED];
    static size_t next;
    uint64_t subject = hash_word(client->process, topic);
    int64_t now = monotonic_ms();
    for (size_t at = 0; at < REMEMBERED; at++)
        if (given[at].subject == subject && now < given[at].until)
            return false;
    given[next].subject = subject;
    given[next].until = now + quiet_ms;
    next = (next + 1) % REMEMBERED;
    return true;
}

enum warning_kind { WARNING_SILENT, WARNING_RECONNECTED, WARNING_FAILOVER };

/* Takes ownership of `predicate`. The node has a live rank. */
static void node_warn(const struct comm *comm, const struct node_info *node_info, enum warning_kind kind,
                      char *predicate)
{
    const uint32_t *rank = node_info->ranks;
    while (comm->cluster->gone[*rank])
        rank++;
    char *text = must_format("host %s (rank %u, at %s) %s", node_info->host, *rank,
                             address_text(node_info->address).text, predicate);
    int quiet_ms = QUIET_WARNING_TIMES * silence_warning_ms(comm->peer_config.peer_ms);
    const struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (comm, local_rank)
        if (warning_is_due(local_rank->client,
                           hash_word(kind == WARNING_FAILOVER ? 0 : node_info->identity, kind), quiet_ms))
            client_reply(local_rank->client, NOTIFICATION(WARNING, warning, text));
    free(text);
    free(predicate);
}

void reconnect_warn(struct comm *comm, uint32_t other, const char *cause, uint32_t path)
{
    const struct node_info *node_info = comm->cluster ? &comm->cluster->node_info[other] : NULL;
    if (!node_info || !node_info->live || monotonic_ms() < node_info->quiet_until)
        return;
    struct address address = path ? node_info->alternates.list[path - 1] : node_info->address;
    node_warn(
        comm, node_info, WARNING_RECONNECTED,
        must_format("%s. The job goes on over a new connection to %s.", cause, address_text(address).text));
}

void failover_warn(struct comm *comm, uint32_t other, char *predicate)
{
    if (comm->cluster && comm->cluster->node_info[other].live)
        node_warn(comm, &comm->cluster->node_info[other], WARNING_FAILOVER, predicate);
    else
        free(predicate);
}

void node_note_daemon(struct comm *comm, uint32_t other, uint64_t started)
{
    struct node_info *node_info = &comm->cluster->node_info[other];
    if (node_info->started && started > node_info->started)
        reconnect_warn(comm, other, "had its daemon restarted", 0);
    node_info->started = MAX(node_info->started, started);
}

void silence_warn(struct comm *comm, uint32_t silent_node)
{
    const struct cluster *cluster = comm->cluster;
    if (!cluster || !cluster->node_info[silent_node].live)
        return;
    node_warn(comm, &cluster->node_info[silent_node], WARNING_SILENT,
              must_format("has been silent for %g s. The job waits for it, and fails once that is %g s "
                          "(FERRY_PEER_TIMEOUT).",
                          silence_warning_ms(comm->peer_config.peer_ms) / 1e3,
                          comm->peer_config.peer_ms / 1e3));
    connect_once(comm, silent_node, TAG_PROBE);
}
