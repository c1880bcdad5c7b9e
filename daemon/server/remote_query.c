/* Asks every node directly, in parallel batches, so that a silent one hides no other. */
#include "daemon/server/report.h"

#include <stdlib.h>

#include "daemon/bootstrap/root.h"
#include "daemon/cluster/cluster.h"

enum {
    QUERY_TIMEOUT_MS = 2000,
    BATCH_RANKS = 4096, /* whose reports stay within the viewer's limit on unread replies */
    BATCH_RANKS_WITH_RECORDS = 8,
};

struct node_query {
    LIST_ENTRY(node_query) link;
    struct remote_query *query;
    struct peer_conn *conn;
    uint64_t identity;
};

/* Lives as long as the viewer, so a silent node delays it only once, and not for each communicator. */
struct remote_query {
    struct client *viewer;
    LIST_HEAD(, node_query) node_queries;
    struct event *deadline;
    uint64_t next;
    bool with_records;
    uint64_t alias;                 /* of the communicator */
    uint32_t next_node;             /* where the next batch starts, or 0 if there is none */
    struct notification next_batch; /* starts it once the viewer has read the last */
    struct table silent;            /* by identity */
};

static void node_query_free(struct node_query *node_query)
{
    conn_close(node_query->conn, true);
    LIST_REMOVE(node_query, link);
    free(node_query);
}

static bool on_batch_read(struct client *viewer, struct notification *notification);

static void batch_finish(struct remote_query *query)
{
    for (struct node_query *node_query = LIST_FIRST(&query->node_queries), *next; node_query;
         node_query = next) {
        next = LIST_NEXT(node_query, link);
        if (!table_find(&query->silent, node_query->identity))
            must(table_add(&query->silent, node_query->identity, query));
        node_query_free(node_query);
    }
    event_del(query->deadline);
    if (query->next_node) {
        notification_post(&query->next_batch, query->viewer, on_batch_read);
        return;
    }
    Ferry__Report report = FERRY__REPORT__INIT;
    report.next = query->next;
    client_reply(query->viewer, NOTIFICATION(REPORT, report, &report));
}

static void node_query_finish(struct node_query *node_query)
{
    struct remote_query *query = node_query->query;
    node_query_free(node_query);
    if (LIST_EMPTY(&query->node_queries))
        batch_finish(query);
}

static const char *on_message(void *owner, Ferry__PeerMsg *message)
{
    struct node_query *node_query = owner;
    if (message->body_case != FERRY__PEER_MSG__BODY_REPORT ||
        ferry__peer_msg__get_packed_size(message) > PEER_PIECE_BYTES)
        return "it sent something other than a report";
    report_send_piece(node_query->query->viewer, message->report);
    if (!message->report->partial)
        node_query_finish(node_query);
    return NULL;
}

static void on_lost(void *owner, const struct conn_loss *loss)
{
    (void)loss;
    struct node_query *node_query = owner;
    node_query->conn = NULL;
    node_query_finish(node_query);
}

static void on_deadline(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    batch_finish(argument);
}

static void node_query_start(struct remote_query *query, struct connect_request request)
{
    static const struct conn_handlers handlers = {on_message, on_lost};
    if (table_find(&query->silent, request.target))
        return;
    request.timeout_ms = request.config.peer_ms = 2 * QUERY_TIMEOUT_MS;
    struct node_query *node_query = must_alloc(sizeof *node_query);
    *node_query = (struct node_query){.query = query, .identity = request.target};
    node_query->conn = conn_connect(&request, &handlers, node_query);
    LIST_INSERT_HEAD(&query->node_queries, node_query, link);
}

/* Sends what is known here of another node's ranks. In an isolated cluster that can take several pieces. */
static void known_ranks_send(struct client *viewer, const struct cluster *cluster, uint32_t other)
{
    struct node_report report;
    const struct node_info *node_info = &cluster->node_info[other];
    node_report_start(&report, cluster->comm, node_info->host);
    for (uint32_t at = 0; at < node_info->size; at++) {
        uint32_t rank = node_info->ranks[at];
        if (report.row.n_ranks == LIMIT_LOCAL_RANKS) {
            report_send_piece(viewer, &report.row);
            report.row.n_ranks = 0;
        }
        node_report_add(&report, rank, cluster->pids[rank],
                        cluster->gone[rank] ? FERRY__RANK_REPORT__STATE__GONE
                                            : FERRY__RANK_REPORT__STATE__UNHEARD)
            ->departure = cluster->gone[rank];
    }
    report_send_piece(viewer, &report.row);
}

static void joiner_describe(struct node_report *report, const struct comm *comm,
                            const Ferry__NodeInfo *node_info)
{
    node_report_start(report, comm, node_info->host);
    report->row.has_partial = report->row.partial = true;
    for (size_t at = 0; at < node_info->n_ranks; at++)
        node_report_add(report, node_info->ranks[at]->rank, node_info->ranks[at]->pid,
                        FERRY__RANK_REPORT__STATE__PRESENT);
}

/* `cluster` may be NULL. */
static void batch_start(struct remote_query *query, const struct cluster *cluster)
{
    uint32_t other = query->next_node, most = query->with_records ? BATCH_RANKS_WITH_RECORDS : BATCH_RANKS;
    Ferry__PeerHello__Purpose purpose =
        query->with_records ? FERRY__PEER_HELLO__PURPOSE__RECORDS : FERRY__PEER_HELLO__PURPOSE__QUERY;
    for (uint32_t ranks = 0; cluster && other < cluster->nodes && ranks < most; other++) {
        if (other == cluster->node)
            continue;
        ranks += cluster->node_info[other].size;
        known_ranks_send(query->viewer, cluster, other);
        if (cluster->node_info[other].live)
            node_query_start(query, cluster_connect_request(cluster, other, purpose));
    }
    query->next_node = cluster && other < cluster->nodes ? other : 0;
    if (LIST_EMPTY(&query->node_queries))
        batch_finish(query);
    else
        event_arm(query->deadline, QUERY_TIMEOUT_MS);
}

static bool on_batch_read(struct client *viewer, struct notification *notification)
{
    (void)notification;
    const struct comm *comm = comm_find(viewer->query->alias);
    batch_start(viewer->query, comm ? comm->cluster : NULL);
    return true;
}

void remote_query_start(struct client *viewer, const struct comm *comm, bool with_records, uint64_t next)
{
    struct remote_query *query = viewer->query;
    if (!query) {
        query = viewer->query = must_alloc(sizeof *query);
        *query = (struct remote_query){.viewer = viewer, .deadline = must_event(-1, 0, on_deadline, query)};
    }
    query->next = next;
    query->with_records = with_records;
    query->alias = comm->alias;
    const void *cursor = NULL;
    for (const Ferry__NodeInfo *joiner; (joiner = root_next_node(comm, &cursor));) {
        struct node_report report;
        joiner_describe(&report, comm, joiner);
        report_send_piece(viewer, &report.row);
    }
    if (comm->root_client)
        node_query_start(query, root_query_request(comm));
    batch_start(query, comm->cluster);
}

bool remote_query_is_running(const struct client *viewer)
{
    return viewer->query && (viewer->query->next_node || !LIST_EMPTY(&viewer->query->node_queries));
}

void remote_query_forget(struct client *viewer)
{
    struct remote_query *query = viewer->query;
    if (!query)
        return;
    notification_cancel(&query->next_batch);
    query->next_node = 0;
    if (remote_query_is_running(viewer))
        batch_finish(query);
    event_free(query->deadline);
    table_free(&query->silent);
    free(query);
}

static void conn_send_piece(void *conn, Ferry__CommReport *piece)
{
    conn_send(conn, PEER_MSG(REPORT, report, piece));
}

void remote_query_answer(const struct comm *comm, const Ferry__PeerHello *hello, int socket)
{
    struct node_report report;
    struct peer_conn *conn = conn_accept(socket, hello, &comm->peer_config, NULL, NULL);
    const void *cursor = NULL;
    for (const Ferry__NodeInfo *node_info; (node_info = root_next_node(comm, &cursor));) {
        joiner_describe(&report, comm, node_info);
        conn_send_piece(conn, &report.row);
    }
    node_report_emit(comm, hello->purpose == FERRY__PEER_HELLO__PURPOSE__RECORDS, conn_send_piece, conn);
    conn_close(conn, false);
}
