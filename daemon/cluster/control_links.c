/* Keeps a communicator's daemons connected while nodes leave and fail. */
#include "daemon/cluster/control_links.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "daemon/base/timeout.h"
#include "daemon/cluster/allgather.h"
#include "daemon/cluster/data_sockets.h"
#include "ipc/status_departure.h"

enum {
    CONNECT_ALL_MS = 300, /* after this, a coordinator connects to the nodes that have not connected to it */
    SUSPECT_MS = 400,
    FANOUT_FACTOR =
        8, /* widens the search for a coordinator after each silent one, since a whole rack may be down */
};

static_assert(LIMIT_RANKS * 3 < PEER_PIECE_BYTES, "all departures fit in one frame");

struct control_link {
    LIST_ENTRY(control_link) link;
    struct control_links *links;
    struct peer_conn *conn;
    uint32_t node;
};

/*
 * A node whose daemon has exited. Its ranks may have left normally, with the update lost in a change of
 * coordinators, as when a scheduler ends one node after another. So other nodes get SUSPECT_MS to report
 * that.
 */
struct suspect {
    struct control_links *links;
    uint32_t node;
    struct timeout *timer;
    char why[LIMIT_REASON_BYTES];
};

/* Two nodes that connect to each other at once have two links. Duplicate messages are harmless. */
struct control_links {
    struct cluster *cluster;
    LIST_HEAD(, control_link) list;
    struct table suspects; /* by node */
    struct event *update, *connect_timer;
    bool coordinator;
    uint32_t fanout; /* how many nodes to try at once when there is no coordinator */
    uint32_t sent;   /* how many departures have been sent */
    uint32_t sent_failed;
    bool sent_link_error;
};

static void control_link_free(struct control_link *link)
{
    link->links->cluster->node_info[link->node].control_links--;
    LIST_REMOVE(link, link);
    free(link);
}

static void control_link_close(struct control_link *link, bool abruptly)
{
    conn_close(link->conn, abruptly);
    control_link_free(link);
}

void control_links_schedule(struct control_links *links)
{
    event_active(links->update, EV_TIMEOUT, 0);
}

void control_links_send(struct control_links *links, const struct msg_batch *batch)
{
    const struct control_link *link;
    LIST_FOREACH (link, &links->list, link)
        conn_send_batch(link->conn, batch);
}

void control_links_extend_timeouts(struct control_links *links, uint32_t other)
{
    const struct control_link *link;
    LIST_FOREACH (link, &links->list, link)
        if (link->node == other)
            conn_extend_timeout(link->conn);
}

/* Ignore a node that has been marked as lost. It may still be sending, and reporting the others as lost. */
static const char *on_message(void *owner, Ferry__PeerMsg *message)
{
    const struct control_link *link = owner;
    struct cluster *cluster = link->links->cluster;
    if (cluster->node_info[link->node].lost)
        return NULL;
    if (message->body_case == FERRY__PEER_MSG__BODY_FAILURE_UPDATE)
        return cluster_receive_update(cluster, message->failure_update);
    if (message->body_case == FERRY__PEER_MSG__BODY_PARTS)
        return allgather_nodes_receive(cluster, message->parts);
    if (message->body_case == FERRY__PEER_MSG__BODY_MISSING)
        return cluster_events.missing_ranks(cluster->comm, message->missing);
    return "it sent a message out of turn";
}

static void suspect_free(struct suspect *suspect)
{
    timeout_free(suspect->timer);
    free(suspect);
}

static void on_suspect_timeout(void *argument)
{
    struct suspect *suspect = argument;
    table_remove(&suspect->links->suspects, suspect->node);
    cluster_lose_node(suspect->links->cluster, suspect->node, suspect->why, false);
    suspect_free(suspect);
}

/* Whether the node has ranks, as far as is known, and its daemon may answer. */
static bool node_may_be_alive(const struct control_links *links, uint32_t other)
{
    return links->cluster->node_info[other].live && !table_find(&links->suspects, other);
}

/* A node reports its own ranks directly to its coordinator, which therefore need not wait for others to. */
static void on_lost(void *owner, const struct conn_loss *loss)
{
    struct control_link *link = owner;
    struct control_links *links = link->links;
    struct cluster *cluster = links->cluster;
    uint32_t other = link->node;
    control_link_free(link);
    if (loss->silent && other < cluster->node)
        links->fanout = MIN(links->fanout * FANOUT_FACTOR, cluster->nodes);
    control_links_schedule(links);
    if (!node_may_be_alive(links, other) || (!loss->connected && cluster->node_info[other].control_links))
        return;
    if (loss->silent || (loss->connected && other > cluster->node)) {
        cluster_lose_node(cluster, other, loss->why, loss->silent);
        return;
    }
    struct suspect *suspect = must_alloc(sizeof *suspect);
    *suspect =
        (struct suspect){.links = links, .node = other, .timer = timeout_new(on_suspect_timeout, suspect)};
    snprintf(suspect->why, sizeof suspect->why, "%s", loss->why);
    must(table_add(&links->suspects, other, suspect));
    timeout_start(suspect->timer, SUSPECT_MS);
}

static void on_silent(void *owner)
{
    const struct control_link *link = owner;
    silence_warn(link->links->cluster->comm, link->node);
}

static const struct conn_handlers handlers = {on_message, on_lost};

/* Packs the departures from index `first` on, and other new failures. Returns false if there are none. */
static bool update_pack(const struct cluster *cluster, uint32_t first, bool link_error, uint32_t sent_failed,
                        struct msg_batch *batch)
{
    uint32_t causes[LIMIT_RANKS];
    Ferry__FailureUpdate update = FERRY__FAILURE_UPDATE__INIT;
    update.n_ranks = update.n_causes = cluster->departure_count - first;
    update.ranks = cluster->departures + first;
    update.causes = causes;
    update.has_link_error = link_error && cluster->link_error;
    update.link_error = cluster->link_error;
    update.has_last_completable_seq = update.has_seq_error = cluster->comm->fail_seq.word != 0;
    update.last_completable_seq = cluster->comm->fail_seq.last;
    update.seq_error = cluster->comm->fail_seq.word;
    update.has_failed = cluster->comm->fail_seq.failed_count != sent_failed;
    update.failed = (ProtobufCBinaryData){(cluster->comm->ranks + 7) / 8, cluster->comm->fail_seq.failed};
    if (!update.n_ranks && !update.has_link_error && !update.has_failed)
        return false;
    for (size_t at = 0; at < update.n_ranks; at++)
        causes[at] = cluster->gone[update.ranks[at]];
    batch_add(batch, PEER_MSG(FAILURE_UPDATE, failure_update, &update));
    return true;
}

/* Adopts an accepted socket or, if `hello` is NULL, connects. */
static void control_link_open(struct control_links *links, uint32_t other, const Ferry__PeerHello *hello,
                              int socket)
{
    struct cluster *cluster = links->cluster;
    struct connect_request request =
        cluster_connect_request(cluster, other, FERRY__PEER_HELLO__PURPOSE__CONTROL);
    struct control_link *link = must_alloc(sizeof *link);
    *link = (struct control_link){.links = links, .node = other};
    link->conn = hello ? conn_accept(socket, hello, &request.config, &handlers, link)
                       : conn_connect(&request, &handlers, link);
    conn_warn_of_silence(link->conn, on_silent);
    LIST_INSERT_HEAD(&links->list, link, link);
    cluster->node_info[other].control_links++;

    struct msg_batch batch = {0};
    if (update_pack(cluster, 0, true, 0, &batch))
        conn_send_batch(link->conn, &batch);
    batch_free(&batch);
}

static void on_connect_timer(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct control_links *links = argument;
    const struct cluster *cluster = links->cluster;
    for (uint32_t other = cluster->node + 1; other < cluster->nodes; other++)
        if (node_may_be_alive(links, other) && !cluster->node_info[other].control_links)
            control_link_open(links, other, NULL, -1);
}

void control_links_connect(struct control_links *links)
{
    const struct cluster *cluster = links->cluster;
    uint32_t tried = 0;
    for (uint32_t other = 0; other < cluster->node; other++)
        if (cluster->node_info[other].control_links && !cluster->node_info[other].lost)
            return;
    for (uint32_t other = 0; other < cluster->node && tried < links->fanout; other++) {
        if (node_may_be_alive(links, other)) {
            control_link_open(links, other, NULL, -1);
            tried++;
        }
    }
    if ((links->coordinator = !tried))
        event_arm(links->connect_timer, CONNECT_ALL_MS);
}

static void update_send(struct control_links *links)
{
    const struct cluster *cluster = links->cluster;
    struct msg_batch batch = {0};
    if (!cluster->isolated &&
        update_pack(cluster, links->sent, !links->sent_link_error, links->sent_failed, &batch))
        control_links_send(links, &batch);
    batch_free(&batch);
    links->sent = cluster->departure_count;
    links->sent_link_error = cluster->link_error;
    links->sent_failed = cluster->comm->fail_seq.failed_count;
}

static void on_update(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct control_links *links = argument;
    struct cluster *cluster = links->cluster;
    update_send(links);
    if (!links->coordinator)
        control_links_connect(links);
    for (struct control_link *link = LIST_FIRST(&links->list), *next; link; link = next) {
        next = LIST_NEXT(link, link);
        if (cluster->node_info[link->node].lost)
            control_link_close(link, !conn_is_connected(link->conn));
        else if (!cluster->node_info[cluster->node].live)
            conn_flush_before_exit(link->conn);
    }
    if (!cluster->node_info[cluster->node].live &&
        (!links->coordinator || cluster->departure_count == cluster->comm->ranks))
        cluster_free(cluster);
}

struct control_links *control_links_new(struct cluster *cluster)
{
    struct control_links *links = must_alloc(sizeof *links);
    *links = (struct control_links){.cluster = cluster,
                                    .update = must_event(-1, 0, on_update, links),
                                    .connect_timer = must_event(-1, 0, on_connect_timer, links),
                                    .fanout = 1};
    return links;
}

void control_links_free(struct control_links *links)
{
    for (struct control_link *link = LIST_FIRST(&links->list), *next; link; link = next) {
        next = LIST_NEXT(link, link);
        control_link_close(link, false);
    }
    struct suspect *suspect;
    TABLE_EACH (&links->suspects, suspect)
        suspect_free(suspect);
    table_free(&links->suspects);
    event_free(links->update);
    event_free(links->connect_timer);
    free(links);
}

/* The peer missed this node's departures, because the coordinator failed just then. */
static void departures_resend(const struct comm *comm, const Ferry__PeerHello *hello, int socket)
{
    uint32_t ranks[LIMIT_LOCAL_RANKS], causes[LIMIT_LOCAL_RANKS];
    Ferry__FailureUpdate update = FERRY__FAILURE_UPDATE__INIT;
    update.n_ranks = update.n_causes = comm->local_size;
    update.ranks = ranks;
    update.causes = causes;
    for (uint32_t slot = 0; slot < comm->local_size; slot++) {
        ranks[slot] = comm->slots[slot].rank;
        causes[slot] = failure_cause_remote(comm->slots[slot].departure);
    }
    struct peer_conn *conn = conn_accept(socket, hello, &comm->peer_config, NULL, NULL);
    conn_send(conn, PEER_MSG(FAILURE_UPDATE, failure_update, &update));
    conn_close(conn, false);
}

void control_links_accept(struct comm *comm, const Ferry__PeerHello *hello, int socket)
{
    if (comm->cluster) {
        control_link_open(comm->cluster->control_links, hello->node, hello, socket);
        control_links_schedule(comm->cluster->control_links);
    } else {
        departures_resend(comm, hello, socket);
    }
}
