/* The bootstrap root: collects the ranks of all nodes, and makes the rank table. */
#include "daemon/bootstrap/root.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/base/lifetime.h"
#include "daemon/base/secret.h"
#include "daemon/base/timeout.h"
#include "daemon/bootstrap/join.h"
#include "daemon/bootstrap/missing.h"
#include "daemon/bootstrap/rank_table.h"
#include "daemon/bootstrap/shared_node.h"
#include "daemon/bootstrap/unique_id.h"

/* A node that is joining. It has no ranks until the first is reported. */
struct joining_node {
    LIST_ENTRY(joining_node) link;
    struct comm *comm;
    struct peer_conn *conn; /* NULL for the root itself */
    Ferry__NodeInfo node_info;
    struct address address;
    struct alternates alternates;

    /* Of a private daemon (shared_node.h). */
    uint64_t machine;
    char *daemon;   /* its name, or NULL */
    bool has_moved; /* its ranks, to another daemon */
};

struct bootstrap_root {
    LIST_HEAD(, joining_node) joiners;
    struct joining_node *own;
    struct table by_rank;    /* joining nodes */
    uint64_t *joined;        /* a bit for each rank */
    struct rank_home *homes; /* by rank; NULL until ranks have been moved */
    struct table absent;     /* by rank: why it fails the join, unless its node reports it again in time */
    struct timeout *absence;
    uint32_t node_count;
    bool spans; /* another node has connected, which keeps the daemon running */
};

void rank_joined_describe(const struct local_rank *local_rank, struct rank_joined_msg *joined)
{
    struct comm *comm = local_rank->comm;
    *joined = (struct rank_joined_msg){FERRY__RANK_JOINED__INIT, FERRY__NODE_INFO__INIT,
                                       FERRY__RANK_INFO__INIT, &joined->rank_info};
    joined->rank_info.rank = global_rank(local_rank);
    joined->rank_info.process = local_rank->client->process;
    joined->rank_info.pid = local_rank->client->pid;
    joined->node_info.identity = node.identity;
    joined->node_info.host = node.host;
    joined->node_info.address =
        (ProtobufCBinaryData){sizeof comm->peer_config.address, (uint8_t *)&comm->peer_config.address};
    alternates_describe(&comm->peer_config.alternates, &joined->node_info);
    joined->node_info.n_ranks = 1;
    joined->node_info.ranks = &joined->ranks;
    joined->message.ranks = comm->ranks;
    joined->message.node = &joined->node_info;
    shared_node_describe(&joined->message);
}

void conn_close_with_refusal(struct peer_conn *conn, const struct comm *comm)
{
    Ferry__Refusal refusal = FERRY__REFUSAL__INIT;
    bool is_used = !comm || comm->formed;
    refusal.kind = is_used ? FERRY__REFUSAL__KIND__USAGE : comm->failure_kind;
    refusal.text = is_used ? (char *)id_already_used : comm->failure;
    if (conn && refusal.text)
        conn_send(conn, PEER_MSG(REFUSAL, refusal, &refusal));
    conn_close(conn, false);
}

/* If an earlier daemon turns out to have formed it, the other end connects again and is sent the table. */
void conn_end_join(struct peer_conn *conn, const struct comm *comm)
{
    if (comm->resumed)
        conn_close(conn, false);
    else
        conn_close_with_refusal(conn, comm);
}

static struct joining_node *joiner_new(struct comm *comm)
{
    if (!comm->bootstrap_root)
        comm->bootstrap_root = must_alloc(sizeof *comm->bootstrap_root);
    struct joining_node *joiner = must_alloc(sizeof *joiner);
    joiner->comm = comm;
    ferry__node_info__init(&joiner->node_info);
    joiner->node_info.host = NULL;
    LIST_INSERT_HEAD(&comm->bootstrap_root->joiners, joiner, link);
    return joiner;
}

static void joiner_free(struct joining_node *joiner)
{
    LIST_REMOVE(joiner, link);
    for (size_t at = 0; at < joiner->node_info.n_ranks; at++)
        free(joiner->node_info.ranks[at]);
    free(joiner->node_info.ranks);
    free(joiner->node_info.host);
    free(joiner->daemon);
    free(joiner);
}

static void root_free(struct bootstrap_root *root, const struct comm *comm)
{
    for (struct joining_node *joiner = LIST_FIRST(&root->joiners), *next; joiner; joiner = next) {
        next = LIST_NEXT(joiner, link);
        conn_end_join(joiner->conn, comm);
        joiner_free(joiner);
    }
    if (root->spans)
        lifetime_hold(false);
    char *text;
    TABLE_EACH (&root->absent, text)
        free(text);
    table_free(&root->absent);
    timeout_free(root->absence);
    table_free(&root->by_rank);
    free(root->homes);
    free(root->joined);
    free(root);
}

void root_end(struct comm *comm)
{
    if (comm->bootstrap_root)
        root_free(comm->bootstrap_root, comm);
    comm->bootstrap_root = NULL;
}

/* Forming. */

static int ranks_compare(const void *one, const void *other)
{
    return (int)(*(Ferry__RankInfo *const *)one)->rank - (int)(*(Ferry__RankInfo *const *)other)->rank;
}

static int nodes_compare(const void *one, const void *other)
{
    return ranks_compare((*(Ferry__NodeInfo *const *)one)->ranks, (*(Ferry__NodeInfo *const *)other)->ranks);
}

static void homes_record(struct bootstrap_root *root, const struct joining_node *joiner)
{
    if (!root->homes)
        root->homes = must_alloc(joiner->comm->ranks * sizeof *root->homes);
    for (size_t at = 0; at < joiner->node_info.n_ranks; at++) {
        Ferry__RankInfo *rank_info = joiner->node_info.ranks[at];
        struct rank_home *home = &root->homes[rank_info->rank];
        *home = (struct rank_home){.identity = joiner->node_info.identity, .address = joiner->address};
        rank_info->has_home = true;
        rank_info->home = (ProtobufCBinaryData){sizeof *home, (uint8_t *)home};
    }
}

/* Its ranks count as missing again. */
static void joiner_drop_ranks(struct joining_node *joiner)
{
    struct bootstrap_root *root = joiner->comm->bootstrap_root;
    while (joiner->node_info.n_ranks) {
        Ferry__RankInfo *rank_info = joiner->node_info.ranks[--joiner->node_info.n_ranks];
        table_remove(&root->by_rank, rank_info->rank);
        root->joined[rank_info->rank / 64] &= ~(UINT64_C(1) << rank_info->rank % 64);
        free(rank_info);
    }
    root->node_count--;
}

/* Its ranks must join at the server. */
static void joiner_move(struct joining_node *joiner, const struct joining_node *server)
{
    struct bootstrap_root *root = joiner->comm->bootstrap_root;
    homes_record(root, server);
    homes_record(root, joiner);
    joiner_drop_ranks(joiner);
    joiner->has_moved = true;
    if (joiner->conn)
        conn_send(joiner->conn, PEER_MSG(MOVE_TO, move_to, server->daemon));
    else
        guests_move(joiner->comm, server->daemon);
}

/* Moves each machine's ranks to its first daemon in the list. Returns whether any rank has to move. */
static bool machines_merge(Ferry__NodeInfo *const *nodes, uint32_t count)
{
    struct table by_machine = {0};
    bool moved = false;
    for (uint32_t index = 0; index < count; index++) {
        struct joining_node *joiner = CONTAINER_OF(nodes[index], struct joining_node, node_info);
        const struct joining_node *server = table_find(&by_machine, joiner->machine);
        if (joiner->daemon && !server) {
            must(table_add(&by_machine, joiner->machine, joiner));
        } else if (joiner->daemon && location_is_sibling(joiner->daemon, server->daemon)) {
            joiner_move(joiner, server);
            moved = true;
        }
    }
    table_free(&by_machine);
    return moved;
}

static void nodes_notify(Ferry__NodeInfo **nodes, uint32_t count, uint8_t *salt)
{
    struct peer_conn **conns = must_alloc(count * sizeof(struct peer_conn *));
    for (uint32_t index = 0; index < count; index++) {
        struct joining_node *joiner = CONTAINER_OF(nodes[index], struct joining_node, node_info);
        conns[index] = joiner->conn;
        joiner->conn = NULL;
    }
    rank_table_distribute(nodes, conns, count, salt);
    free(conns);
}

static void root_finish(struct comm *comm)
{
    struct bootstrap_root *root = comm->bootstrap_root;
    Ferry__NodeInfo **nodes = must_alloc(root->node_count * sizeof(Ferry__NodeInfo *));
    uint32_t count = 0;
    struct joining_node *joiner;
    LIST_FOREACH (joiner, &root->joiners, link) {
        if (!joiner->node_info.n_ranks)
            continue;
        qsort(joiner->node_info.ranks, joiner->node_info.n_ranks, sizeof(Ferry__RankInfo *), ranks_compare);
        nodes[count++] = &joiner->node_info;
    }
    qsort(nodes, count, sizeof(Ferry__NodeInfo *), nodes_compare);

    if (!root->homes && machines_merge(nodes, count)) {
        free(nodes);
        return;
    }
    if (root->own && !root->own->has_moved && count > 1) {
        peer_listen_alternates(&comm->peer_config, comm->id_state.alternate_listeners);
        alternates_describe(&comm->peer_config.alternates, &root->own->node_info);
    }

    uint8_t salt[PROTOCOL_SECRET_BYTES];
    secret_random(salt);
    if (root->spans)
        nodes_notify(nodes, count, salt);
    comm->bootstrap_root = NULL;
    bootstrap_form(comm, nodes, count, salt);
    root_free(root, comm);
    free(nodes);
}

/* Joining. */

static const Ferry__RankInfo *joiner_find_rank(const struct joining_node *joiner, uint32_t rank)
{
    Ferry__RankInfo *const *rank_info = joiner->node_info.ranks;
    while ((*rank_info)->rank != rank)
        rank_info++;
    return *rank_info;
}

/* Returns NULL, or a usage error for the caller to free. */
static char *rank_joined_check(const struct joining_node *joiner, const Ferry__RankJoined *joined)
{
    const struct comm *comm = joiner->comm;
    const Ferry__RankInfo *rank_info = joined->node->ranks[0];
    const struct joining_node *first = table_next(&comm->bootstrap_root->by_rank, &(struct table_cursor){0});
    const struct joining_node *rival = table_find(&comm->bootstrap_root->by_rank, rank_info->rank);
    if (joiner->has_moved)
        return must_format("rank %u (host %s, pid %d) came after all %u ranks had joined", rank_info->rank,
                           joined->node->host, rank_info->pid, comm->ranks);
    if (first && joined->ranks != comm->ranks)
        return must_format(
            "ranks disagree on nranks: rank %u (host %s, pid %d) says %u, and rank %u (host %s, "
            "pid %d) says %u",
            first->node_info.ranks[0]->rank, first->node_info.host, first->node_info.ranks[0]->pid,
            comm->ranks, rank_info->rank, joined->node->host, rank_info->pid, joined->ranks);
    if (comm->bootstrap_root->joined && joined->ranks != comm->ranks)
        return must_format("ranks disagree on nranks: rank %u (host %s, pid %d) says %u, and others said %u",
                           rank_info->rank, joined->node->host, rank_info->pid, joined->ranks, comm->ranks);
    if (rival)
        return must_format("rank %u was taken twice, by pid %d on host %s and by pid %d on host %s",
                           rank_info->rank, joiner_find_rank(rival, rank_info->rank)->pid,
                           rival->node_info.host, rank_info->pid, joined->node->host);
    if (joiner->node_info.n_ranks == LIMIT_LOCAL_RANKS)
        return must_format("a communicator may have at most %d ranks on one node", LIMIT_LOCAL_RANKS);
    if (!joiner->node_info.n_ranks && comm->bootstrap_root->node_count == LIMIT_NODES)
        return must_format("a communicator may span at most %d nodes", LIMIT_NODES);
    return NULL;
}

static void joiner_add_rank(struct joining_node *joiner, const Ferry__RankJoined *joined)
{
    const Ferry__NodeInfo *node_info = joined->node;
    struct bootstrap_root *root = joiner->comm->bootstrap_root;
    size_t at = joiner->node_info.n_ranks++;
    if (at == 0) {
        joiner->address = address_read(node_info->address);
        joiner->node_info.identity = node_info->identity;
        joiner->node_info.host = must_copy(node_info->host, LIMIT_NAME_BYTES);
        joiner->node_info.address =
            (ProtobufCBinaryData){sizeof joiner->address, (uint8_t *)&joiner->address};
        joiner->alternates = alternates_read(node_info->alternates);
        alternates_describe(&joiner->alternates, &joiner->node_info);
        joiner->machine = joined->machine;
        if (joined->has_machine && joined->daemon)
            joiner->daemon = must_copy(joined->daemon, LIMIT_NAME_BYTES);
        root->node_count++;
    }
    must(
        (joiner->node_info.ranks = reallocarray(joiner->node_info.ranks, at + 1, sizeof(Ferry__RankInfo *))));
    Ferry__RankInfo *rank_info = joiner->node_info.ranks[at] = must_alloc(sizeof *rank_info);
    ferry__rank_info__init(rank_info);
    rank_info->rank = node_info->ranks[0]->rank;
    rank_info->process = node_info->ranks[0]->process;
    rank_info->pid = node_info->ranks[0]->pid;
    if ((rank_info->has_home = root->homes && root->homes[rank_info->rank].identity))
        rank_info->home =
            (ProtobufCBinaryData){sizeof *root->homes, (uint8_t *)&root->homes[rank_info->rank]};
    must(table_add(&root->by_rank, rank_info->rank, joiner));
    if (!root->joined)
        root->joined = must_alloc(howmany(joiner->comm->ranks, 64) * sizeof *root->joined);
    root->joined[rank_info->rank / 64] |= UINT64_C(1) << rank_info->rank % 64;
}

static void on_absence(void *argument)
{
    struct comm *comm = argument;
    const char *text = table_next(&comm->bootstrap_root->absent, &(struct table_cursor){0});
    if (text)
        bootstrap_fail(comm, FERRY__REFUSAL__KIND__REMOTE, must_format("%s", text));
}

static char *joiner_describe_loss(const struct joining_node *joiner, size_t at, const char *why)
{
    return must_format("rank %u (host %s, pid %d) lost its daemon before all ranks had joined: %s",
                       joiner->node_info.ranks[at]->rank, joiner->node_info.host,
                       joiner->node_info.ranks[at]->pid, why);
}

/* Frees a node whose daemon may be restarting, and gives its ranks time to be reported again. */
static void joiner_await(struct joining_node *joiner, const char *why)
{
    struct comm *comm = joiner->comm;
    struct bootstrap_root *root = comm->bootstrap_root;
    for (size_t at = 0; at < joiner->node_info.n_ranks; at++)
        must(table_add(&root->absent, joiner->node_info.ranks[at]->rank,
                       joiner_describe_loss(joiner, at, why)));
    if (!root->absence)
        root->absence = timeout_new(on_absence, comm);
    timeout_start(root->absence, comm->peer_config.restart_ms);
    conn_close(joiner->conn, true);
    joiner_drop_ranks(joiner);
    joiner_free(joiner);
}

static void root_add_rank(struct joining_node *joiner, const Ferry__RankJoined *joined)
{
    struct comm *comm = joiner->comm;
    const Ferry__RankInfo *rank_info = joined->node->ranks[0];
    struct joining_node *earlier = table_find(&comm->bootstrap_root->by_rank, rank_info->rank);
    if (earlier && earlier != joiner && earlier->conn && !comm->bootstrap_root->homes &&
        earlier->node_info.identity == joined->node->identity &&
        joiner_find_rank(earlier, rank_info->rank)->process == rank_info->process)
        joiner_await(earlier, "it connected again");
    free(table_remove(&comm->bootstrap_root->absent, rank_info->rank));
    char *error = rank_joined_check(joiner, joined);
    if (error) {
        bootstrap_fail(comm, FERRY__REFUSAL__KIND__USAGE, error);
        return;
    }
    comm->ranks = joined->ranks;
    joiner_add_rank(joiner, joined);
    id_update(comm);
    if (comm->bootstrap_root->by_rank.count == comm->ranks)
        root_finish(comm);
}

void root_add_local_rank(struct local_rank *local_rank, uint32_t ranks)
{
    struct comm *comm = local_rank->comm;
    struct rank_joined_msg joined;
    rank_joined_describe(local_rank, &joined);
    joined.message.ranks = ranks;
    struct joining_node *own =
        comm->bootstrap_root && comm->bootstrap_root->own ? comm->bootstrap_root->own : joiner_new(comm);
    comm->bootstrap_root->own = own;
    if (comm->bootstrap_root->spans)
        join_note_multi_node(local_rank);
    root_add_rank(own, &joined.message);
}

static const char *on_message(void *owner, Ferry__PeerMsg *message)
{
    struct joining_node *joiner = owner;
    if (message->body_case == FERRY__PEER_MSG__BODY_RANK_JOINED)
        root_add_rank(joiner, message->rank_joined);
    else if (message->body_case == FERRY__PEER_MSG__BODY_REFUSAL)
        bootstrap_fail(joiner->comm, message->refusal->kind, must_format("%s", message->refusal->text));
    else if (message->body_case == FERRY__PEER_MSG__BODY_MISSING && joiner->comm->bootstrap_root->joined)
        missing_answer(joiner->comm, joiner->conn);
    else if (message->body_case == FERRY__PEER_MSG__BODY_WITHDRAW && !joiner->comm->ranks)
        id_withdraw(joiner->comm);
    else
        return "it sent a message out of turn";
    return NULL;
}

static void on_lost(void *owner, const struct conn_loss *loss)
{
    struct joining_node *joiner = owner;
    struct comm *comm = joiner->comm;
    joiner->conn = NULL;
    if (joiner->node_info.n_ranks && (loss->closed || loss->reset) && !comm->bootstrap_root->homes) {
        joiner_await(joiner, loss->why);
        return;
    }
    if (joiner->node_info.n_ranks) {
        bootstrap_fail(comm, FERRY__REFUSAL__KIND__REMOTE, joiner_describe_loss(joiner, 0, loss->why));
        return;
    }
    if (joiner->has_moved) {
        bootstrap_fail(comm, FERRY__REFUSAL__KIND__REMOTE,
                       must_format("a job on host %s lost its daemon before all ranks had joined: %s",
                                   joiner->node_info.host, loss->why));
        return;
    }
    joiner_free(joiner);
    if (LIST_EMPTY(&comm->bootstrap_root->joiners) && !comm->bootstrap_root->absent.count)
        root_end(comm);
    id_update(comm);
}

void root_accept(struct comm *comm, const Ferry__PeerHello *hello, int socket)
{
    static const struct conn_handlers handlers = {on_message, on_lost};
    if (rank_table_accept_late(comm, hello, socket))
        return;
    if (comm->formed || comm->failure) {
        conn_close_with_refusal(conn_accept(socket, hello, &comm->peer_config, NULL, NULL), comm);
        return;
    }
    struct joining_node *joiner = joiner_new(comm);
    joiner->conn = conn_accept(socket, hello, &comm->peer_config, &handlers, joiner);
    id_update(comm);
    if (comm->bootstrap_root->spans)
        return;
    comm->bootstrap_root->spans = true;
    lifetime_hold(true);
    const struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (comm, local_rank)
        join_note_multi_node(local_rank);
}

const uint64_t *root_joined_ranks(const struct comm *comm)
{
    return comm->bootstrap_root->joined;
}

const Ferry__NodeInfo *root_next_node(const struct comm *comm, const void **cursor)
{
    const struct joining_node *joiner = *cursor;
    if (!comm->bootstrap_root)
        return NULL;
    joiner = joiner ? LIST_NEXT(joiner, link) : LIST_FIRST(&comm->bootstrap_root->joiners);
    while (joiner && (!joiner->conn || !joiner->node_info.n_ranks))
        joiner = LIST_NEXT(joiner, link);
    *cursor = joiner;
    return joiner ? &joiner->node_info : NULL;
}
