/* Passes a survey on to a viewer, and answers the surveys of other nodes. */
#include <stdlib.h>

#include "daemon/bootstrap/root.h"
#include "daemon/cluster/cluster.h"
#include "daemon/server/stalls.h"
#include "daemon/server/survey.h"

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

void remote_query_start(struct client *viewer, const struct comm *comm, Ferry__PeerHello__Purpose purpose,
                        uint64_t next)
{
    survey_start(viewer_survey(viewer, next), comm, purpose, NULL);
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
};

static void request_free(struct peer_request *request)
{
    conn_close(request->conn, false);
    free(request);
}

static const char *on_request(void *owner, Ferry__PeerMsg *message)
{
    struct peer_request *request = owner;
    struct comm *comm = comm_find(request->alias);

    if (!comm || !comm->cluster)
        return "it asked about a communicator that has ended";
    if (message->body_case != FERRY__PEER_MSG__BODY_STALL)
        return "it sent something other than a request";
    stalls_receive(comm, request->sender, message->stall);
    node_report_emit(comm, FERRY__PEER_HELLO__PURPOSE__REQUEST, conn_send_piece, request->conn);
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

    if (hello->purpose == FERRY__PEER_HELLO__PURPOSE__REQUEST) {
        struct peer_request *request = must_alloc(sizeof *request);
        *request = (struct peer_request){.alias = comm->alias, .sender = hello->node};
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
    node_report_emit(comm, hello->purpose, conn_send_piece, conn);
    conn_close(conn, false);
}
