/* Keeps a communicator's daemons connected while nodes leave and fail. */
#include "daemon/cluster/control_links.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "daemon/base/timeout.h"
#include "daemon/cluster/allgather.h"
#include "daemon/cluster/data_sockets.h"
#include "daemon/cluster/failure_update.h"

enum {
    CONNECT_CHILDREN_MS = 300, /* after this, a node connects to the children that have not connected to it */
    SUSPECT_MS = 400,          /* by which a silent link prolongs the wait for a suspect */
    SEARCH_FACTOR = 8, /* widens the search for live nodes after each silent one, since a rack may be down */
    MAX_WIDTH = 256,   /* of that search, which would otherwise connect to every node at once */
    RESET_DELAY_MS = 100, /* before replacing a link whose predecessor was reset at once too */
};

struct control_link {
    LIST_ENTRY(control_link) link;
    struct control_links *links;
    struct peer_conn *conn;
    uint32_t node;
    enum { LINK_FIRST, LINK_AFTER_RESET, LINK_AFTER_STALL } origin;
    bool superseded; /* it is closed once the link after a stall has connected */
};

/*
 * A node whose daemon has exited. It is bypassed, and a link waits restart_ms for a new daemon. Its
 * ranks may also have left normally, with the update lost in a change of parents, as when a scheduler ends
 * one node after another. Other nodes then report that meanwhile.
 */
struct suspect {
    struct control_links *links;
    uint32_t node;
    struct timeout *timer;
    bool was_connected;
    char why[LIMIT_REASON_BYTES];
};

/* Two nodes that connect to each other at once have two links. Duplicate messages are harmless. */
struct control_links {
    struct cluster *cluster;
    LIST_HEAD(, control_link) list;
    struct table suspects; /* by node */
    struct event *update, *children_timer;
    uint32_t first_live; /* no node below this one is alive */
    uint32_t width;      /* how many nodes to try at once in place of one that is gone */
    struct update_cursor sent;
    uint8_t *confirmed;   /* a bit for each rank of the subtree whose departure a lower node has sent */
    uint32_t unconfirmed; /* the subtree's other ranks */
};

static void control_link_free(struct control_link *link)
{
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

static bool has_link_to(const struct control_links *links, uint32_t other)
{
    const struct control_link *link;
    LIST_FOREACH (link, &links->list, link)
        if (link->node == other)
            return true;
    return false;
}

/* Whether the node has been heard lately on any link. */
static bool has_working_link_to(const struct control_links *links, uint32_t other)
{
    const struct control_link *link;
    LIST_FOREACH (link, &links->list, link)
        if (link->node == other && conn_is_connected(link->conn) && !conn_is_silent(link->conn))
            return true;
    return false;
}

void control_links_send_up(struct control_links *links, const struct msg_batch *batch)
{
    const struct control_link *link;
    LIST_FOREACH (link, &links->list, link)
        if (link->node == links->cluster->parent)
            conn_send_batch(link->conn, batch);
}

void control_links_send_down(struct control_links *links, const struct msg_batch *batch)
{
    const struct cluster *cluster = links->cluster;
    const struct control_link *link;
    LIST_FOREACH (link, &links->list, link)
        if (tree_parent(cluster->nodes, link->node) == cluster->node)
            conn_send_batch(link->conn, batch);
}

void control_links_send_all(struct control_links *links, const struct msg_batch *batch, uint32_t except)
{
    const struct control_link *link;
    LIST_FOREACH (link, &links->list, link)
        if (link->node != except)
            conn_send_batch(link->conn, batch);
}

void control_links_extend_timeouts(struct control_links *links, uint32_t other)
{
    const struct control_link *link;
    LIST_FOREACH (link, &links->list, link)
        if (link->node == other)
            conn_extend_timeout(link->conn);
}

static const char *update_receive(const struct control_link *link, const Ferry__FailureUpdate *update)
{
    struct control_links *links = link->links;
    struct cluster *cluster = links->cluster;
    const char *errmsg = cluster_receive_update(cluster, update);
    for (size_t at = 0; !errmsg && link->node < cluster->node && at < update->n_ranks; at++) {
        uint32_t rank = update->ranks[at];
        if (!cluster_subtree_has(cluster, cluster->node_of[rank]) || isset(links->confirmed, rank))
            continue;
        setbit(links->confirmed, rank);
        links->unconfirmed--;
        control_links_schedule(links);
    }
    return errmsg;
}

/* Ignore a node that has been marked as lost. It may still be sending, and reporting the others as lost. */
static const char *on_message(void *owner, Ferry__PeerMsg *message)
{
    const struct control_link *link = owner;
    struct cluster *cluster = link->links->cluster;
    if (cluster->node_info[link->node].lost)
        return NULL;
    if (message->body_case == FERRY__PEER_MSG__BODY_FAILURE_UPDATE)
        return update_receive(link, message->failure_update);
    if (message->body_case == FERRY__PEER_MSG__BODY_PARTS)
        return allgather_nodes_receive(cluster, link->node, message->parts);
    if (message->body_case == FERRY__PEER_MSG__BODY_MISSING)
        return cluster_events.missing_ranks(cluster->comm, link->node, message->missing);
    return "it sent a message out of turn";
}

static void suspect_free(struct suspect *suspect)
{
    timeout_free(suspect->timer);
    free(suspect);
}

/* A node that was reached only to bypass a silent one may have sent its last update to that one. */
static void on_suspect_timeout(void *argument)
{
    struct suspect *suspect = argument;
    const struct control_link *link;
    LIST_FOREACH (link, &suspect->links->list, link) {
        if (!suspect->was_connected && conn_is_silent(link->conn)) {
            timeout_start(suspect->timer, SUSPECT_MS);
            return;
        }
    }
    table_remove(&suspect->links->suspects, suspect->node);
    char *why = must_format("%s, and its daemon did not return within %g s (FERRY_RESTART_TIMEOUT)",
                            suspect->why, suspect->links->cluster->comm->peer_config.restart_ms / 1e3);
    cluster_lose_node(suspect->links->cluster, suspect->node, why, false);
    free(why);
    suspect_free(suspect);
}

static void suspect_clear(struct control_links *links, uint32_t other)
{
    struct suspect *suspect = table_remove(&links->suspects, other);
    if (!suspect)
        return;
    suspect_free(suspect);
    links->first_live = MIN(links->first_live, other);
}

/* A connection to the node has been made. */
static void node_note_answer(struct control_links *links, uint32_t other, uint64_t started)
{
    node_note_daemon(links->cluster->comm, other, started);
    suspect_clear(links, other);
}

/* Whether the node has ranks, as far as is known, and its daemon may answer. */
static bool node_may_be_alive(const struct control_links *links, uint32_t other)
{
    return links->cluster->node_info[other].live && !table_find(&links->suspects, other);
}

/* A silent node is bypassed long before it times out, so that it delays no other node's updates for long. */
static bool node_can_relay(const struct control_links *links, uint32_t other)
{
    bool silent = false;
    const struct control_link *link;
    if (!node_may_be_alive(links, other))
        return false;
    LIST_FOREACH (link, &links->list, link)
        silent |= link->node == other && conn_is_silent(link->conn);
    return !silent || has_working_link_to(links, other);
}

static void children_connect_within(struct control_links *links, int milliseconds)
{
    if (!milliseconds || !evtimer_pending(links->children_timer, NULL))
        event_arm(links->children_timer, milliseconds);
}

static struct control_link *control_link_connect(struct control_links *links, uint32_t other,
                                                 const struct connect_request *request);

static struct connect_request link_request(const struct control_links *links, uint32_t other)
{
    return cluster_connect_request(links->cluster, other, FERRY__PEER_HELLO__PURPOSE__CONTROL);
}

/* Returns false once the node's links have ended as soon as they were made, for `limit_ms`. */
static bool link_replace(struct control_links *links, uint32_t other, const struct conn_loss *loss,
                         struct connect_request request, int limit_ms)
{
    struct node_info *node_info = &links->cluster->node_info[other];
    node_info->resets = loss->heard ? 1 : node_info->resets + 1;
    if (node_info->resets > (uint32_t)limit_ms / RESET_DELAY_MS)
        return false;
    request.delay_ms = node_info->resets > 1 ? RESET_DELAY_MS : 0;
    if (!has_link_to(links, other))
        control_link_connect(links, other, &request)->origin =
            loss->connected ? LINK_AFTER_RESET : LINK_FIRST;
    return true;
}

/* A close may be a reset too, and then the new link is made at once. */
static bool suspect_add(struct control_links *links, uint32_t other, const struct conn_loss *loss,
                        bool was_connected)
{
    struct connect_request request = link_request(links, other);
    request.retry = RETRY_FOR_RESTART;
    if (!link_replace(links, other, loss, request, request.timeout_ms))
        return false;
    struct suspect *suspect = must_alloc(sizeof *suspect);
    *suspect = (struct suspect){.links = links,
                                .node = other,
                                .timer = timeout_new(on_suspect_timeout, suspect),
                                .was_connected = was_connected};
    snprintf(suspect->why, sizeof suspect->why, "%s", loss->why);
    must(table_add(&links->suspects, other, suspect));
    timeout_start(suspect->timer, request.config.restart_ms);
    return true;
}

static void on_lost(void *owner, const struct conn_loss *loss)
{
    struct control_link *link = owner;
    struct control_links *links = link->links;
    struct cluster *cluster = links->cluster;
    uint32_t other = link->node;
    struct connect_request request = link_request(links, other);
    struct suspect *suspect = table_find(&links->suspects, other);
    bool was_connected = loss->connected || link->origin == LINK_AFTER_RESET;
    control_link_free(link);
    control_links_schedule(links);
    children_connect_within(links, CONNECT_CHILDREN_MS);
    if (loss->refused)
        suspect_clear(links, other); /* nothing is known of it */
    else if (suspect && !loss->connected && !loss->silent)
        snprintf(suspect->why, sizeof suspect->why, "%s", loss->why);
    if (!node_may_be_alive(links, other) ||
        (loss->connected ? has_working_link_to(links, other) : has_link_to(links, other)) ||
        (loss->reset && link_replace(links, other, loss, request, request.timeout_ms)))
        return;
    if (loss->refused) {
        if (!link_replace(links, other, loss, request, request.config.restart_ms))
            cluster_refuse(cluster, loss->why);
        return;
    }
    if (loss->silent)
        links->width = MIN(links->width * SEARCH_FACTOR, (uint32_t)MAX_WIDTH);
    if (other > cluster->node && (loss->silent || !loss->connected))
        children_connect_within(links, 0);
    bool may_return = !loss->silent && (loss->closed || !loss->connected);
    if (!may_return || !suspect_add(links, other, loss, was_connected))
        cluster_lose_node(cluster, other, loss->why, loss->silent);
}

static void on_silent(void *owner)
{
    const struct control_link *link = owner;
    if (has_working_link_to(link->links, link->node))
        return;
    silence_warn(link->links->cluster->comm, link->node);
    control_links_schedule(link->links);
    children_connect_within(link->links, 0);
}

/* Only links that are older than the new one are closed for it, so two nodes never close all of theirs. */
static void on_stalled(void *owner)
{
    const struct control_link *stalled = owner;
    struct control_links *links = stalled->links;
    struct control_link *link;
    if (!node_may_be_alive(links, stalled->node))
        return;
    LIST_FOREACH (link, &links->list, link)
        if (link->node == stalled->node && !conn_is_connected(link->conn))
            return;
    LIST_FOREACH (link, &links->list, link)
        link->superseded |= link->node == stalled->node;
    struct connect_request request = link_request(links, stalled->node);
    request.first_path++;
    control_link_connect(links, stalled->node, &request)->origin = LINK_AFTER_STALL;
}

static void on_connected(void *owner, const struct connect_result *result)
{
    static const char *const causes[] = {
        [LINK_FIRST] = "does not answer there",
        [LINK_AFTER_RESET] = "had its control connection reset",
        [LINK_AFTER_STALL] = "stopped answering on its control connection",
    };
    const struct control_link *fresh = owner;
    struct control_links *links = fresh->links;
    uint32_t path = links->cluster->node_info[fresh->node].path = result->path;
    node_note_answer(links, fresh->node, result->started);
    if (path || fresh->origin != LINK_FIRST)
        reconnect_warn(links->cluster->comm, fresh->node, causes[fresh->origin], path);
    for (struct control_link *link = LIST_FIRST(&links->list), *next; link; link = next) {
        next = LIST_NEXT(link, link);
        if (link->node == fresh->node && link->superseded)
            control_link_close(link, true);
    }
}

static const struct conn_handlers handlers = {on_message, on_lost};
static const struct conn_watchers watchers = {on_connected, on_stalled, on_silent};

static struct control_link *control_link_add(struct control_links *links, uint32_t other,
                                             struct peer_conn *conn)
{
    const struct cluster *cluster = links->cluster;
    struct control_link *link = must_alloc(sizeof *link);
    *link = (struct control_link){.links = links, .conn = conn, .node = other};
    conn_set_handlers(conn, &handlers, link);
    conn_allow_unread(conn, (size_t)3 * LIMIT_ALLGATHER_SMALL_ITEM_BYTES * cluster->comm->ranks);
    conn_watch(conn, &watchers);
    LIST_INSERT_HEAD(&links->list, link, link);

    allgather_nodes_resend(cluster, other, conn);
    struct msg_batch batch = update_pack(cluster, &(struct update_cursor){0});
    conn_send_batch(conn, &batch);
    batch_free(&batch);
    return link;
}

static struct control_link *control_link_connect(struct control_links *links, uint32_t other,
                                                 const struct connect_request *request)
{
    return control_link_add(links, other, conn_connect(request, &handlers, NULL));
}

/* Has links to the first `most` nodes from `first` to before `end` that can relay. Returns their count. */
static uint32_t relays_connect(struct control_links *links, uint32_t first, uint32_t end, uint32_t most)
{
    uint32_t found = 0;
    for (uint32_t other = first; other < end && found < most; other++) {
        if (!node_can_relay(links, other))
            continue;
        found++;
        if (has_link_to(links, other))
            continue;
        struct connect_request request = link_request(links, other);
        control_link_connect(links, other, &request);
    }
    return found;
}

static bool any_can_relay(const struct control_links *links, uint32_t first, uint32_t end)
{
    while (first < end && !node_can_relay(links, first))
        first++;
    return first < end;
}

/* Covers the node's own subtree, and each larger one of which it is the lowest live node. */
static void on_children_timer(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct control_links *links = argument;
    const struct cluster *cluster = links->cluster;
    struct tree_path path = tree_path(cluster->nodes, cluster->node);
    uint32_t next = cluster->node + 1;
    for (uint32_t level = path.depth + 1; level-- > 0;) {
        struct subtree tree = path.levels[level];
        if (level < path.depth &&
            (!cluster->node_info[cluster->node].live || any_can_relay(links, tree.first, cluster->node)))
            return;
        while (next < tree.end) {
            struct subtree child = subtree_child(tree, next);
            relays_connect(links, child.first, child.end,
                           node_can_relay(links, child.first) ? 1 : links->width);
            next = child.end;
        }
    }
}

/* The parent is the lowest live node of the smallest enclosing subtree that has one below this node. */
static void parent_connect(struct control_links *links)
{
    const struct cluster *cluster = links->cluster;
    const struct control_link *link;
    while (links->first_live < cluster->node && !node_may_be_alive(links, links->first_live))
        links->first_live++;
    if (links->first_live == cluster->node)
        return;
    LIST_FOREACH (link, &links->list, link)
        if (link->node < cluster->node && !cluster->node_info[link->node].lost &&
            !conn_is_silent(link->conn) && !table_find(&links->suspects, link->node))
            return;
    struct tree_path path = tree_path(cluster->nodes, cluster->node);
    uint32_t found = 0;
    for (uint32_t level = path.depth; level-- > 0;)
        found += relays_connect(links, path.levels[level].first, path.levels[level + 1].first,
                                links->width - found);
}

void control_links_start(struct control_links *links)
{
    links->unconfirmed = links->cluster->subtree_live;
    parent_connect(links);
    children_connect_within(links, CONNECT_CHILDREN_MS);
}

static void update_send(struct control_links *links)
{
    const struct cluster *cluster = links->cluster;
    if (links->sent.departures < cluster->departure_count)
        children_connect_within(links, CONNECT_CHILDREN_MS);
    struct msg_batch batch = update_pack(cluster, &links->sent);
    if (!cluster->isolated)
        control_links_send_all(links, &batch, cluster->node);
    batch_free(&batch);
}

static bool has_live_child(const struct control_links *links)
{
    const struct control_link *link;
    LIST_FOREACH (link, &links->list, link)
        if (link->node > links->cluster->node && links->cluster->node_info[link->node].live)
            return true;
    return false;
}

/* After a node has timed out, the search for one that confirms could take several more timeouts. */
static void on_update(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct control_links *links = argument;
    struct cluster *cluster = links->cluster;
    bool is_needed = cluster->subtree_live || has_live_child(links);
    update_send(links);
    if (is_needed || links->unconfirmed)
        parent_connect(links);
    for (struct control_link *link = LIST_FIRST(&links->list), *next; link; link = next) {
        next = LIST_NEXT(link, link);
        bool awaits_departed =
            !cluster->node_info[link->node].live && table_find(&links->suspects, link->node);
        if (cluster->node_info[link->node].lost || awaits_departed) {
            control_link_close(link, !conn_is_connected(link->conn));
            continue;
        }
        is_needed |= link->node < cluster->node && links->unconfirmed && links->width == 1;
        if (!cluster->node_info[cluster->node].live)
            conn_flush_before_exit(link->conn);
    }
    if (!is_needed && !cluster_events.is_active(cluster->comm))
        cluster_free(cluster);
}

struct control_links *control_links_new(struct cluster *cluster)
{
    struct control_links *links = must_alloc(sizeof *links);
    *links = (struct control_links){.cluster = cluster,
                                    .update = must_event(-1, 0, on_update, links),
                                    .children_timer = must_event(-1, 0, on_children_timer, links),
                                    .width = 1,
                                    .confirmed = must_alloc(howmany(cluster->comm->ranks, 8))};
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
    event_free(links->children_timer);
    free(links->confirmed);
    free(links);
}

void control_links_accept(struct comm *comm, const Ferry__PeerHello *hello, int socket)
{
    if (comm->cluster) {
        node_note_answer(comm->cluster->control_links, hello->node, hello->started);
        control_link_add(comm->cluster->control_links, hello->node,
                         conn_accept(socket, hello, &comm->peer_config, &handlers, NULL));
        control_links_schedule(comm->cluster->control_links);
    } else {
        departures_resend(comm, hello, socket);
    }
}
