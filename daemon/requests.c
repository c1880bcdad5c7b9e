/* Checks a client's version of the protocol, and dispatches. */
#include "daemon/requests.h"

#include <stdio.h>

#include "daemon/cache.h"
#include "daemon/exchange.h"
#include "daemon/missing.h"
#include "daemon/peers/survey.h"
#include "daemon/regions.h"
#include "daemon/rendezvous.h"
#include "daemon/report.h"
#include "daemon/rma/rma.h"
#include "ipc/version.h"

static const char *hello_serve(struct client *client, const Ferry__Hello *hello)
{
    static char mismatch[LIMIT_REASON_BYTES];
    if (hello->version != PROTOCOL_VERSION) {
        snprintf(mismatch, sizeof mismatch,
                 "the client (Ferry %.32s) speaks protocol version %u, and the daemon (Ferry %s) version %d",
                 hello->release, hello->version, FERRY_VERSION, PROTOCOL_VERSION);
        for (char *at = mismatch; *at; at++)
            if (*at < ' ' || *at > '~')
                *at = '?';
        return mismatch;
    }
    client->greeted = true;
    client->process = hello->process;

    Ferry__Welcome welcome = FERRY__WELCOME__INIT;
    welcome.release = FERRY_VERSION;
    welcome.node = node.identity;
    welcome.host = node.host;
    client_reply(client, NOTICE(WELCOME, welcome, &welcome));
    return NULL;
}

const char *request_serve(struct client *client, const Ferry__Request *request, struct frame_fds *fds)
{
    if ((request->body_case == FERRY__REQUEST__BODY_HELLO) == client->greeted)
        return "hello must be the first request, and come once";
    switch (request->body_case) {
    case FERRY__REQUEST__BODY_HELLO:
        return hello_serve(client, request->hello);
    case FERRY__REQUEST__BODY_QUERY:
        return report_serve(client, request->query);
    case FERRY__REQUEST__BODY_INVITE:
        return ids_serve_invite(client, request->invite);
    case FERRY__REQUEST__BODY_EXITING:
        client->exiting = request->exiting;
        return NULL;
    case FERRY__REQUEST__BODY_FIND_MISSING:
        return missing_serve_query(client, request->find_missing);
    case FERRY__REQUEST__BODY_JOIN:
        return rendezvous_serve_join(client, request->join, fds);
    case FERRY__REQUEST__BODY_LEAVE:
        return rendezvous_serve_leave(client, request->leave);
    case FERRY__REQUEST__BODY_SHARE:
        return exchange_serve_share(client, request->share, fds);
    case FERRY__REQUEST__BODY_RECEIVED:
        return exchange_serve_received(client, request->received);
    case FERRY__REQUEST__BODY_OPEN:
        return regions_serve_open(client, request->open, fds);
    case FERRY__REQUEST__BODY_SEGMENT:
        return cache_serve_segment(client, request->segment, fds);
    case FERRY__REQUEST__BODY_RELEASE:
        return cache_serve_release(client, request->release);
    case FERRY__REQUEST__BODY_ADD:
        return regions_serve_add(client, request->add);
    case FERRY__REQUEST__BODY_REMOVE:
        return regions_serve_remove(client, request->remove);
    case FERRY__REQUEST__BODY_ANSWER:
        return regions_serve_answer(client, request->answer);
    case FERRY__REQUEST__BODY_NETWORK:
        return rma_serve(client, request->network, fds);
    default:
        return "a request of an unknown kind";
    }
}

void requests_forget(struct client *client)
{
    survey_forget(client);
    rendezvous_forget(client);
    ids_forget(client);
    cache_forget(client);
}
