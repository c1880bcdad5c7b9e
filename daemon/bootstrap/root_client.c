/* Reports this node's ranks to a bootstrap root on another node, and receives the rank table. */
#include <stdlib.h>
#include <string.h>

#include "daemon/base/secret.h"
#include "daemon/base/timeout.h"
#include "daemon/bootstrap/join.h"
#include "daemon/bootstrap/missing.h"
#include "daemon/bootstrap/resume.h"
#include "daemon/bootstrap/root.h"
#include "daemon/bootstrap/shared_node.h"
#include "daemon/cluster/cluster.h"

enum { MAX_LOSSES = 8 };

struct root_client {
    struct peer_conn *conn;   /* to the root; NULL if that was lost after it had named a parent */
    struct peer_conn *parent; /* while the table is fetched from there */
    bool has_source;          /* the root has named a parent, so all ranks have joined */
    struct connect_request request;
    Ferry__NodeInfo **nodes; /* the rank table so far */
    size_t count;
    char *creator;
    bool fetched, derived, again; /* see Join */
    char *loss;                   /* why the root was last lost, or NULL */
    uint32_t losses;              /* in a row, with nothing heard */
};

static size_t nodes_most(const struct comm *comm)
{
    return MIN(comm->ranks, (uint32_t)LIMIT_NODES);
}

static void rank_table_discard(struct root_client *state)
{
    while (state->count)
        peer_msg_free(state->nodes[--state->count]);
}

static void root_client_free(struct root_client *state)
{
    conn_close(state->parent, true);
    rank_table_discard(state);
    free(state->nodes);
    free(state->creator);
    free(state->loss);
    free(state);
}

/* The root is told even if the handshake is still under way, or its ranks would wait for ever. */
void root_client_end(struct comm *comm)
{
    if (!comm->root_client)
        return;
    conn_end_join(comm->root_client->conn, comm);
    root_client_free(comm->root_client);
    comm->root_client = NULL;
}

/* Returns the rank's node, if that is this one. */
static const Ferry__NodeInfo *rank_table_find_own(const struct root_client *state, uint32_t rank)
{
    for (size_t index = 0; index < state->count; index++)
        for (size_t at = 0; at < state->nodes[index]->n_ranks; at++)
            if (state->nodes[index]->ranks[at]->rank == rank)
                return state->nodes[index]->identity == node.identity ? state->nodes[index] : NULL;
    return NULL;
}

static const char *rank_table_receive(struct comm *comm, Ferry__RankTable *rank_table)
{
    struct root_client *state = comm->root_client;
    if (rank_table->n_nodes > nodes_most(comm) - state->count)
        return "it sent more nodes than there are ranks, or than a communicator may span";
    for (size_t index = 0; index < rank_table->n_nodes; index++)
        state->nodes[state->count++] = rank_table->nodes[index];
    rank_table->n_nodes = 0;
    if (!rank_table->has_salt)
        return NULL;
    const Ferry__NodeInfo *own = rank_table_find_own(state, comm->slots[0].rank);
    if (!own || !nodes_are_complete(state->nodes, state->count, comm->ranks))
        return "it sent a list of ranks that does not add up";
    char *errmsg = state->again ? listen_as_listed(comm, own) : NULL;
    if (errmsg) {
        bootstrap_fail(
            comm, FERRY__REFUSAL__KIND__REMOTE,
            must_format("this node's daemon was lost while the communicator formed, and %s", errmsg));
        free(errmsg);
        return NULL;
    }
    comm->root_client = NULL;
    conn_close(state->conn, false);
    bootstrap_form(comm, state->nodes, state->count, rank_table->salt.data);
    root_client_free(state);
    return NULL;
}

static const char *on_parent_message(void *owner, Ferry__PeerMsg *message)
{
    return message->body_case == FERRY__PEER_MSG__BODY_RANK_TABLE
               ? rank_table_receive(owner, message->rank_table)
               : "it sent a message out of turn";
}

static bool root_reconnect(struct comm *comm, const struct conn_loss *loss);

/* With the root's table the communicator still forms, and its control links then name what has failed. */
static void on_parent_lost(void *owner, const struct conn_loss *loss)
{
    struct comm *comm = owner;
    struct root_client *state = comm->root_client;
    state->parent = NULL;
    rank_table_discard(state);
    if (state->conn)
        conn_send(state->conn, PEER_MSG(TABLE_WANTED, table_wanted, true));
    else if (!root_reconnect(comm, &(struct conn_loss){.why = loss->why, .closed = true}))
        bootstrap_fail(
            comm, FERRY__REFUSAL__KIND__REMOTE,
            must_format("the root daemon at %s and another were lost as the communicator formed: %s",
                        address_text(state->request.address).text, loss->why));
}

/* Deeper nodes wait longer, so that only a silent node's own children turn to the root. */
static void rank_table_fetch(struct comm *comm, const Ferry__TableSource *source)
{
    static const struct conn_handlers handlers = {on_parent_message, on_parent_lost};
    struct connect_request request = {.purpose = FERRY__PEER_HELLO__PURPOSE__TABLE,
                                      .address = address_read(source->parent->address),
                                      .alternates = alternates_read(source->parent->alternates),
                                      .target = source->parent->identity,
                                      .alias = comm->alias,
                                      .node = source->node,
                                      .config = comm->peer_config};
    request.timeout_ms = request.config.peer_ms = silence_warning_ms(comm->peer_config.peer_ms) / 4 *
                                                  (int)MIN(source->depth, (uint32_t)TREE_MAX_LEVELS);
    secret_hmac(comm->secret, LABEL_KEY, source->salt.data, PROTOCOL_SECRET_BYTES, request.secret);
    comm->root_client->has_source = true;
    comm->root_client->parent = conn_connect(&request, &handlers, comm);
}

static const char *on_message(void *owner, Ferry__PeerMsg *message)
{
    struct comm *comm = owner;
    if (message->body_case == FERRY__PEER_MSG__BODY_RANK_TABLE && !comm->root_client->parent)
        return rank_table_receive(comm, message->rank_table);
    if (message->body_case == FERRY__PEER_MSG__BODY_TABLE_SOURCE && !comm->root_client->has_source) {
        rank_table_fetch(comm, message->table_source);
        return NULL;
    }
    if (message->body_case == FERRY__PEER_MSG__BODY_MOVE_TO && shared_node_knows(message->move_to)) {
        guests_move(comm, message->move_to);
        return NULL;
    }
    if (message->body_case == FERRY__PEER_MSG__BODY_MISSING && message->missing->result) {
        missing_deliver(comm, message->missing->result);
        return NULL;
    }
    if (message->body_case != FERRY__PEER_MSG__BODY_REFUSAL)
        return "it sent a message out of turn";
    conn_close(comm->root_client->conn, true);
    comm->root_client->conn = NULL;
    if ((comm->root_client->again || comm->root_client->loss) &&
        strcmp(message->refusal->text, id_already_used) == 0)
        bootstrap_fail(comm, FERRY__REFUSAL__KIND__REMOTE,
                       must_format("this node's daemon was lost or cut off while the communicator formed"));
    else
        bootstrap_fail(comm, message->refusal->kind, must_format("%s", message->refusal->text));
    return NULL;
}

char *creator_describe(const Ferry__IdCreator *creator)
{
    return creator ? must_format("host %.*s, pid %d", LIMIT_NAME_BYTES, creator->host, creator->pid) : NULL;
}

char *root_describe_unreachable(const struct connect_request *request, const char *creator,
                                const struct conn_loss *loss)
{
    struct address root = request->address;
    if (!loss->silent)
        return must_format("host %s cannot join the root daemon at %s: %s", node.host,
                           address_text(root).text, loss->why);
    char *causes = creator
                       ? must_format("the process that made the unique id (%s) may have ended, or the id may "
                                     "have been used; else ",
                                     creator)
                       : NULL;
    char *text = must_format("host %s cannot reach the root daemon at %s within %g s (%s): "
                             "%s; %scheck NCCL_SOCKET_IFNAME, FERRY_PORT_RANGE and firewalls",
                             node.host, address_text(root).text, request->timeout_ms / 1e3,
                             request->timeout_ms == request->config.connect_ms ? "FERRY_CONNECT_TIMEOUT"
                                                                               : "FERRY_PEER_TIMEOUT",
                             loss->why, causes ? causes : "");
    free(causes);
    return text;
}

static void on_lost(void *owner, const struct conn_loss *loss);

static const struct conn_handlers root_handlers = {on_message, on_lost};

/* Reports all ranks again, to a root that may be restarting. Returns false if the join cannot go on. */
static bool root_reconnect(struct comm *comm, const struct conn_loss *loss)
{
    struct root_client *state = comm->root_client;
    state->losses = loss->heard ? 1 : state->losses + 1;
    if (!(loss->closed || loss->reset) || !comm->present || state->losses > MAX_LOSSES)
        return false;
    rank_table_discard(state);
    state->has_source = false;
    free(state->loss);
    state->loss = must_copy(loss->why, LIMIT_REASON_BYTES);
    state->request.retry = RETRY_FOR_RESTART;
    state->request.timeout_ms = comm->peer_config.restart_ms;
    state->conn = conn_connect(&state->request, &root_handlers, comm);
    const struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (comm, local_rank)
        root_client_add_rank(local_rank);
    return true;
}

static void on_lost(void *owner, const struct conn_loss *loss)
{
    struct comm *comm = owner;
    struct root_client *state = comm->root_client;
    state->conn = NULL;
    if (state->parent || root_reconnect(comm, loss))
        return;
    /* The root may never have heard of this node. Its ranks would wait, unless the parent tells them. */
    if (loss->silent && !loss->connected && state->derived)
        clusters_lose_daemon(comm->job, state->request.target, loss->why);
    if (loss->connected || state->loss || state->again)
        bootstrap_fail(comm, FERRY__REFUSAL__KIND__REMOTE,
                       must_format("the root daemon at %s was lost before all ranks had joined: %s",
                                   address_text(state->request.address).text, loss->why));
    else if (state->fetched && !loss->silent)
        bootstrap_fail(comm, FERRY__REFUSAL__KIND__USAGE,
                       must_format("host %s cannot join the root daemon at %s: %s; %s", node.host,
                                   address_text(state->request.address).text, loss->why, secret_must_match));
    else
        bootstrap_fail(comm, FERRY__REFUSAL__KIND__SYSTEM,
                       root_describe_unreachable(&state->request, state->creator, loss));
}

void root_client_open(struct comm *comm, const Ferry__Join *join)
{
    if (comm->root_client)
        return;
    comm->ranks = join->ranks;
    peer_listen_alternates(&comm->peer_config, comm->id_state.alternate_listeners);
    struct connect_request request = {.purpose = FERRY__PEER_HELLO__PURPOSE__JOIN,
                                      .address = address_read(join->root),
                                      .target = join->node,
                                      .alias = comm->alias,
                                      .config = comm->peer_config,
                                      .timeout_ms = comm->peer_config.connect_ms,
                                      .retry = join->again     ? RETRY_FOR_RESTART
                                               : join->derived ? RETRY_FOREVER
                                               : join->fetched ? RETRY_NEVER
                                                               : RETRY_UNTIL_TIMEOUT};
    /* A root that the job has reached before is not misconfigured, so this can only be an outage. */
    const struct node_info *known = clusters_find_daemon(comm->peer_config.uid, join->node);
    if (known) {
        request.timeout_ms = MAX(request.timeout_ms, comm->peer_config.peer_ms);
        request.alternates = known->alternates;
        request.first_path = known->path;
    }
    memcpy(request.secret, comm->secret, sizeof request.secret);
    struct root_client *state = comm->root_client = must_alloc(sizeof *state);
    state->request = request;
    state->creator = creator_describe(join->creator);
    state->fetched = join->fetched;
    state->derived = join->derived;
    state->again = join->again;
    state->nodes = must_alloc(nodes_most(comm) * sizeof(Ferry__NodeInfo *));
    state->conn = conn_connect(&request, &root_handlers, comm);
}

struct connect_request root_query_request(const struct comm *comm)
{
    struct connect_request request = comm->root_client->request;
    request.purpose = FERRY__PEER_HELLO__PURPOSE__ROOT_QUERY;
    request.retry = RETRY_NEVER;
    return request;
}

bool root_client_ask_missing(const struct comm *comm)
{
    struct peer_conn *conn = comm->root_client->conn;
    if (comm->root_client->has_source)
        return true;
    if (!conn_is_connected(conn))
        return false;
    conn_send(conn, PEER_MSG(MISSING, missing, &(Ferry__MissingRanks)FERRY__MISSING_RANKS__INIT));
    return true;
}

void root_client_add_rank(const struct local_rank *local_rank)
{
    struct comm *comm = local_rank->comm;
    struct rank_joined_msg rank_joined;
    rank_joined_describe(local_rank, &rank_joined);
    if (!comm->root_client->has_source)
        conn_send(comm->root_client->conn, PEER_MSG(RANK_JOINED, rank_joined, &rank_joined.message));
    join_note_multi_node(local_rank);
}
