/* Connects to a spare id's root as a node without ranks, in order to receive that id's failure. */
#include "daemon/bootstrap/root.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/base/secret.h"
#include "daemon/bootstrap/join.h"

struct spare_id {
    LIST_ENTRY(spare_id) link;
    struct comm *comm;
    struct peer_conn *conn;
    struct connect_request request;
    char *creator;
};

/* Any other refusal means that the ranks have joined, and another node has withdrawn the id. */
static const char *on_message(void *owner, Ferry__PeerMsg *message)
{
    struct spare_id *spare = owner;
    if (message->body_case != FERRY__PEER_MSG__BODY_REFUSAL)
        return "it sent a message out of turn";
    conn_close(spare->conn, true);
    spare->conn = NULL;
    if (message->refusal->kind == FERRY__REFUSAL__KIND__REMOTE)
        bootstrap_fail(spare->comm, message->refusal->kind, must_format("%s", message->refusal->text));
    return NULL;
}

static void on_lost(void *owner, const struct conn_loss *loss)
{
    struct spare_id *spare = owner;
    spare->conn = NULL;
    if (!loss->connected)
        bootstrap_fail(spare->comm, FERRY__REFUSAL__KIND__SYSTEM,
                       root_describe_unreachable(&spare->request, spare->creator, loss));
}

void spare_ids_watch(struct comm *comm, const Ferry__Join *join)
{
    static const struct conn_handlers handlers = {on_message, on_lost};
    for (size_t at = 0; at < join->n_spares; at++) {
        const Ferry__SpareId *id = join->spares[at];
        struct connect_request request = {.purpose = FERRY__PEER_HELLO__PURPOSE__JOIN,
                                          .address = address_read(id->root),
                                          .target = id->node,
                                          .alias = comm_alias(id->comm, id->secret.data),
                                          .config = comm->peer_config,
                                          .timeout_ms = comm->peer_config.connect_ms,
                                          .retry = RETRY_UNTIL_TIMEOUT};
        if (!request.address.family || !comm->peer_config.address.family || request.alias == comm->alias)
            continue;
        memcpy(request.secret, id->secret.data, sizeof request.secret);
        struct spare_id *spare = must_alloc(sizeof *spare);
        *spare =
            (struct spare_id){.comm = comm, .request = request, .creator = creator_describe(id->creator)};
        spare->conn = conn_connect(&request, &handlers, spare);
        LIST_INSERT_HEAD(&comm->spare_ids, spare, link);
    }
}

void spare_ids_withdraw(struct comm *comm)
{
    for (struct spare_id *spare = LIST_FIRST(&comm->spare_ids), *next; spare; spare = next) {
        next = LIST_NEXT(spare, link);
        if (spare->conn)
            conn_send(spare->conn, PEER_MSG(WITHDRAW, withdraw, true));
        conn_close(spare->conn, false);
        free(spare->creator);
        free(spare);
    }
    LIST_INIT(&comm->spare_ids);
}
