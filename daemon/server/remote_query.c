/* Passes a survey on to a viewer, and answers the surveys of other nodes. */
#include <stdlib.h>

#include "daemon/bootstrap/root.h"
#include "daemon/cluster/cluster.h"
#include "daemon/server/stalls.h"
#include "daemon/server/survey.h"

enum { FORWARD_RANKS = 2048 }; /* of a communicator whose timings are passed on, with no flow control */

/* Lives as long as the viewer, so a silent node delays it only once, and not for each communicator. */
struct remote_query {
    struct survey survey;
    uint64_t next;
    struct notification next_batch; /* starts it once the viewer has read the last */
};

static bool on_batch_read(struct client *viewer, struct notification *notification)
{
    (void)notification;
    survey_continue(&viewer->query->survey);
    return true;
}

static void viewer_batch_ended(void *owner, bool more)
{
    struct client *viewer = owner;
    Ferry__Report report = FERRY__REPORT__INIT;

    report.next = viewer->query->next;
    if (more)
        notification_post(&viewer->query->next_batch, viewer, on_batch_read);
    else
        client_reply(viewer, NOTIFICATION(REPORT, report, &report));
}

static struct survey *viewer_survey(struct client *viewer, uint64_t next)
{
    static const struct survey_handlers handlers = {report_send_piece, viewer_batch_ended};

    if (!viewer->query) {
        viewer->query = must_alloc(sizeof *viewer->query);
        survey_init(&viewer->query->survey, &handlers, viewer);
    }
    viewer->query->next = next;
    return &viewer->query->survey;
}

static void forward_start(struct client *viewer, const struct comm *comm, Ferry__Forward *forward)
{
    const struct cluster *cluster = comm->cluster;
    struct survey *survey = viewer_survey(viewer, 0);

    if (cluster && forward->rank < comm->ranks && !cluster->gone[forward->rank] &&
        cluster->node_of[forward->rank] != cluster->node)
        survey_ask(survey, comm, cluster->node_of[forward->rank], PEER_MSG(FORWARD, forward, forward));
    else
        viewer_batch_ended(viewer, false);
}

void remote_query_start(struct client *viewer, const struct comm *comm, const Ferry__Query *query)
{
    Ferry__PeerHello__Purpose purpose = query->subject == FERRY__QUERY__SUBJECT__RECORDS
                                            ? FERRY__PEER_HELLO__PURPOSE__RECORDS
                                            : FERRY__PEER_HELLO__PURPOSE__QUERY;
    if (query->forward) {
        forward_start(viewer, comm, query->forward);
        return;
    }
    struct survey *survey = viewer_survey(viewer, comm->serial + 1);
    if (!query->cursor)
        survey->asked = monotonic_ms();
    node_report_emit(comm, purpose, (uint32_t)(monotonic_ms() - survey->asked), report_send_piece, viewer);
    survey_start(survey, comm, purpose, NULL);
}

bool remote_query_is_running(const struct client *viewer)
{
    return viewer->query && survey_is_running(&viewer->query->survey);
}

void remote_query_forget(struct client *viewer)
{
    if (!viewer->query)
        return;
    notification_cancel(&viewer->query->next_batch);
    survey_clear(&viewer->query->survey);
    free(viewer->query);
}

/* Answers. */

static void conn_send_piece(void *conn, Ferry__CommReport *piece)
{
    conn_send(conn, PEER_MSG(REPORT, report, piece));
}

/* A connection whose purpose is REQUEST. */
struct peer_request {
    struct peer_conn *conn;
    uint64_t alias;
    uint32_t sender;
    struct survey survey; /* for a `forward` */
};

static void request_free(struct peer_request *request)
{
    survey_clear(&request->survey);
    conn_close(request->conn, false);
    free(request);
}

static void forward_piece(void *owner, Ferry__CommReport *piece)
{
    const struct peer_request *request = owner;
    if (piece->partial && (piece->n_devices || piece->n_rates))
        conn_send_piece(request->conn, piece);
}

static void forward_batch_ended(void *owner, bool more)
{
    struct peer_request *request = owner;
    Ferry__CommReport last = FERRY__COMM_REPORT__INIT;

    if (more) {
        survey_continue(&request->survey);
        return;
    }
    last.name = "";
    conn_send_piece(request->conn, &last);
    request_free(request);
}

/* The sender has proved that it takes part in a communicator of the rank's process. */
static const struct comm *forward_find(const struct comm *comm, const Ferry__Forward *forward)
{
    const struct local_rank *local_rank, *other;

    COMM_EACH_LOCAL_RANK (comm, local_rank)
        if (global_rank(local_rank) == forward->rank)
            TABLE_EACH (&local_rank->client->local_ranks, other)
                if (other->comm->id == forward->comm && other->comm->formed &&
                    other->comm->ranks <= FORWARD_RANKS)
                    return other->comm;
    return NULL;
}

static void forward_serve(struct peer_request *request, const struct comm *comm)
{
    if (!comm) {
        forward_batch_ended(request, false);
        return;
    }
    recorder_report_timings(comm, (uint32_t)(monotonic_ms() - request->survey.asked), forward_piece, request);
    survey_start(&request->survey, comm, FERRY__PEER_HELLO__PURPOSE__QUERY, NULL);
}

static const char *on_request(void *owner, Ferry__PeerMsg *message)
{
    struct peer_request *request = owner;
    struct comm *comm = comm_find(request->alias);

    if (!comm || !comm->cluster || survey_is_running(&request->survey))
        return "it sent a request that cannot be served";
    if (message->body_case == FERRY__PEER_MSG__BODY_FORWARD) {
        forward_serve(request, forward_find(comm, message->forward));
        return NULL;
    }
    if (message->body_case != FERRY__PEER_MSG__BODY_STALL)
        return "it sent something other than a request";
    stalls_receive(comm, request->sender, message->stall);
    node_report_emit(comm, FERRY__PEER_HELLO__PURPOSE__REQUEST, 0, conn_send_piece, request->conn);
    request_free(request);
    return NULL;
}

static void on_request_lost(void *owner, const struct conn_loss *loss)
{
    (void)loss;
    struct peer_request *request = owner;
    request->conn = NULL;
    request_free(request);
}

void remote_query_answer(const struct comm *comm, const Ferry__PeerHello *hello, int socket)
{
    static const struct conn_handlers handlers = {on_request, on_request_lost};
    static const struct survey_handlers forwarding = {forward_piece, forward_batch_ended};

    if (hello->purpose == FERRY__PEER_HELLO__PURPOSE__REQUEST) {
        struct peer_request *request = must_alloc(sizeof *request);
        *request = (struct peer_request){.alias = comm->alias, .sender = hello->node};
        survey_init(&request->survey, &forwarding, request);
        request->survey.asked -= hello->tag;
        request->conn = conn_accept(socket, hello, &comm->peer_config, &handlers, request);
        return;
    }
    struct peer_conn *conn = conn_accept(socket, hello, &comm->peer_config, NULL, NULL);
    const void *cursor = NULL;
    for (const Ferry__NodeInfo *node_info; (node_info = root_next_node(comm, &cursor));) {
        struct node_report report;
        joiner_describe(&report, comm, node_info);
        conn_send_piece(conn, &report.row);
    }
    node_report_emit(comm, hello->purpose, hello->tag, conn_send_piece, conn);
    conn_close(conn, false);
}
