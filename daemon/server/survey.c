/* Asks every node directly, in parallel batches, so that a silent one hides no other. */
#include "daemon/server/survey.h"

#include <stdlib.h>

#include "daemon/bootstrap/root.h"
#include "daemon/cluster/cluster.h"

enum {
    QUERY_TIMEOUT_MS = 2000,
    /* A batch's reports stay within a viewer's limit on unread replies. A node's links count as some ranks.
     */
    BATCH_RANKS = 4096,
    BATCH_RANKS_WITH_RECORDS = 8,
    LINKS_AS_RANKS = 4,
};

struct node_query {
    LIST_ENTRY(node_query) link;
    struct survey *survey;
    struct peer_conn *conn;
    uint64_t identity;
};

static void node_query_free(struct node_query *node_query)
{
    conn_close(node_query->conn, true);
    LIST_REMOVE(node_query, link);
    free(node_query);
}

static void batch_drop(struct survey *survey)
{
    for (struct node_query *node_query = LIST_FIRST(&survey->node_queries), *next; node_query;
         node_query = next) {
        next = LIST_NEXT(node_query, link);
        if (!table_find(&survey->silent, node_query->identity))
            must(table_add(&survey->silent, node_query->identity, survey));
        node_query_free(node_query);
    }
    event_del(survey->deadline);
}

static void batch_finish(struct survey *survey)
{
    batch_drop(survey);
    survey->handlers->batch_ended(survey->owner, survey->next_node != 0);
}

static void node_query_finish(struct node_query *node_query)
{
    struct survey *survey = node_query->survey;
    node_query_free(node_query);
    if (LIST_EMPTY(&survey->node_queries))
        batch_finish(survey);
}

static const char *on_message(void *owner, Ferry__PeerMsg *message)
{
    struct node_query *node_query = owner;
    if (message->body_case != FERRY__PEER_MSG__BODY_REPORT ||
        ferry__peer_msg__get_packed_size(message) > PEER_PIECE_BYTES)
        return "it sent something other than a report";
    node_query->survey->handlers->piece(node_query->survey->owner, message->report);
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

static void node_query_start(struct survey *survey, struct connect_request request)
{
    static const struct conn_handlers handlers = {on_message, on_lost};
    if (table_find(&survey->silent, request.target))
        return;
    request.tag = (uint32_t)(monotonic_ms() - survey->asked);
    request.timeout_ms = request.config.peer_ms = 2 * QUERY_TIMEOUT_MS;
    struct node_query *node_query = must_alloc(sizeof *node_query);
    *node_query = (struct node_query){.survey = survey, .identity = request.target};
    node_query->conn = conn_connect(&request, &handlers, node_query);
    if (survey->request)
        conn_send(node_query->conn, survey->request);
    LIST_INSERT_HEAD(&survey->node_queries, node_query, link);
}

static void batch_await(struct survey *survey, int milliseconds)
{
    if (LIST_EMPTY(&survey->node_queries))
        batch_finish(survey);
    else
        event_arm(survey->deadline, milliseconds);
}

/* In an isolated cluster a node can take several pieces. */
static void known_ranks_emit(const struct survey *survey, const struct cluster *cluster, uint32_t other)
{
    struct node_report report;
    const struct node_info *node_info = &cluster->node_info[other];
    node_report_start(&report, cluster->comm, node_info->host);
    for (uint32_t at = 0; at < node_info->size; at++) {
        uint32_t rank = node_info->ranks[at];
        if (report.row.n_ranks == LIMIT_LOCAL_RANKS) {
            survey->handlers->piece(survey->owner, &report.row);
            report.row.n_ranks = 0;
        }
        node_report_add(&report, rank, cluster->pids[rank],
                        cluster->gone[rank] ? FERRY__RANK_REPORT__STATE__GONE
                                            : FERRY__RANK_REPORT__STATE__UNHEARD)
            ->departure = cluster->gone[rank];
    }
    survey->handlers->piece(survey->owner, &report.row);
}

void joiner_describe(struct node_report *report, const struct comm *comm, const Ferry__NodeInfo *node_info)
{
    node_report_start(report, comm, node_info->host);
    report->row.has_partial = report->row.partial = true;
    for (size_t at = 0; at < node_info->n_ranks; at++)
        node_report_add(report, node_info->ranks[at]->rank, node_info->ranks[at]->pid,
                        FERRY__RANK_REPORT__STATE__PRESENT);
}

void survey_continue(struct survey *survey)
{
    const struct comm *comm = comm_find(survey->alias);
    const struct cluster *cluster = comm ? comm->cluster : NULL;
    uint32_t other = survey->next_node, most = survey->purpose == FERRY__PEER_HELLO__PURPOSE__RECORDS
                                                   ? BATCH_RANKS_WITH_RECORDS
                                                   : BATCH_RANKS;

    for (uint32_t ranks = 0; cluster && other < cluster->nodes && ranks < most; other++) {
        if (other == cluster->node)
            continue;
        ranks += cluster->node_info[other].size + LINKS_AS_RANKS;
        known_ranks_emit(survey, cluster, other);
        if (cluster->node_info[other].live)
            node_query_start(survey, cluster_connect_request(cluster, other, survey->purpose));
    }
    survey->next_node = cluster && other < cluster->nodes ? other : 0;
    batch_await(survey, QUERY_TIMEOUT_MS);
}

void survey_start(struct survey *survey, const struct comm *comm, Ferry__PeerHello__Purpose purpose,
                  const Ferry__PeerMsg *request)
{
    const void *cursor = NULL;

    survey->alias = comm->alias;
    survey->purpose = purpose;
    survey->request = request;
    for (const Ferry__NodeInfo *joiner; (joiner = root_next_node(comm, &cursor));) {
        struct node_report report;
        joiner_describe(&report, comm, joiner);
        survey->handlers->piece(survey->owner, &report.row);
    }
    if (comm->root_client)
        node_query_start(survey, root_query_request(comm));
    survey_continue(survey);
}

void survey_ask(struct survey *survey, const struct comm *comm, uint32_t other, const Ferry__PeerMsg *request)
{
    survey->request = request;
    node_query_start(survey,
                     cluster_connect_request(comm->cluster, other, FERRY__PEER_HELLO__PURPOSE__REQUEST));
    survey->request = NULL;
    batch_await(survey, QUERY_TIMEOUT_MS * 3 / 2);
}

bool survey_is_running(const struct survey *survey)
{
    return survey->next_node || !LIST_EMPTY(&survey->node_queries);
}

void survey_init(struct survey *survey, const struct survey_handlers *handlers, void *owner)
{
    *survey = (struct survey){.handlers = handlers,
                              .owner = owner,
                              .asked = monotonic_ms(),
                              .deadline = must_event(-1, 0, on_deadline, survey)};
}

void survey_clear(struct survey *survey)
{
    batch_drop(survey);
    event_free(survey->deadline);
    table_free(&survey->silent);
}
