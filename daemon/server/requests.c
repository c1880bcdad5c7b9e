/* Dispatches requests. To add one, extend Request in proto/client.proto and add a case here. */
#include "daemon/server/server.h"

#include <stdio.h>

#include "daemon/bootstrap/join.h"
#include "daemon/bootstrap/missing.h"
#include "daemon/bootstrap/shared_node.h"
#include "daemon/bootstrap/unique_id.h"
#include "daemon/cluster/allgather.h"
#include "daemon/recorder/recorder.h"
#include "daemon/regcache/regions.h"
#include "daemon/regcache/segments.h"
#include "daemon/rma/rma.h"
#include "daemon/server/history.h"
#include "daemon/server/report.h"
#include "daemon/server/stalls.h"
#include "ipc/version.h"

static const char *hello_serve(struct client *client, const Ferry__Hello *hello)
{
    static char mismatch[LIMIT_REASON_BYTES];
    if (hello->version != PROTOCOL_VERSION) {
        snprintf(mismatch, sizeof mismatch,
                 "the client (Ferry %.32s) speaks protocol version %u, and the daemon (Ferry %s) version %d",
                 hello->release, hello->version, FERRY_VERSION, PROTOCOL_VERSION);
        text_make_printable(mismatch);
        return mismatch;
    }
    client->said_hello = true;
    client->process = hello->process;
    history_note_hello(client, hello);

    Ferry__Welcome welcome = FERRY__WELCOME__INIT;
    welcome.release = FERRY_VERSION;
    welcome.node = node.identity;
    welcome.host = node.host;
    client_reply(client, NOTIFICATION(WELCOME, welcome, &welcome));
    return NULL;
}

static const char *request_serve(struct client *client, const Ferry__Request *request, struct frame_fds *fds)
{
    if ((request->body_case == FERRY__REQUEST__BODY_HELLO) == client->said_hello)
        return "hello must be the first request, and come once";
    switch (request->body_case) {
    case FERRY__REQUEST__BODY_HELLO:
        return hello_serve(client, request->hello);
    case FERRY__REQUEST__BODY_QUERY:
        return report_serve(client, request->query);
    case FERRY__REQUEST__BODY_CREATE_ID:
        return ids_serve_create(client, request->create_id);
    case FERRY__REQUEST__BODY_EXITING:
        client->exiting = request->exiting;
        return NULL;
    case FERRY__REQUEST__BODY_EXIT_WAIT:
        return exit_wait_serve(client, request->exit_wait);
    case FERRY__REQUEST__BODY_FIND_MISSING:
        return missing_serve_query(client, request->find_missing);
    case FERRY__REQUEST__BODY_JOIN:
        recorder_watch();
        stalls_watch();
        return bootstrap_serve_join(client, request->join, fds);
    case FERRY__REQUEST__BODY_LEAVE:
        guest_note_left(client, request->leave->member_id); /* it may have crossed the move */
        return bootstrap_serve_leave(client, request->leave);
    case FERRY__REQUEST__BODY_GUEST_LEFT:
        guest_note_left(client, request->guest_left);
        return NULL;
    case FERRY__REQUEST__BODY_ALLGATHER:
        return allgather_serve(client, request->allgather, fds);
    case FERRY__REQUEST__BODY_ALLGATHER_ACK:
        return allgather_serve_ack(client, request->allgather_ack);
    case FERRY__REQUEST__BODY_ENABLE_IMPORTS:
        return regions_serve_enable(client, request->enable_imports, fds);
    case FERRY__REQUEST__BODY_SEGMENT:
        return segments_serve_add(client, request->segment, fds);
    case FERRY__REQUEST__BODY_RELEASE_SEGMENT:
        return segments_serve_release(client, request->release_segment);
    case FERRY__REQUEST__BODY_ADD_REGION:
        return regions_serve_add(client, request->add_region);
    case FERRY__REQUEST__BODY_REMOVE_REGION:
        return regions_serve_remove(client, request->remove_region);
    case FERRY__REQUEST__BODY_IMPORT_RESULT:
        return regions_serve_import_result(client, request->import_result);
    case FERRY__REQUEST__BODY_NETWORK:
        return rma_serve(client, request->network, fds);
    default:
        return "a request of an unknown kind";
    }
}

static void requests_forget(struct client *client)
{
    remote_query_forget(client);
    exit_wait_forget(client);
    bootstrap_forget(client);
    guests_forget(client);
    ids_forget(client);
    segments_forget(client);
    history_forget(client);
}

const struct client_handlers request_handlers = {request_serve, requests_forget};
