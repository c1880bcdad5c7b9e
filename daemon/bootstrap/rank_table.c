/* Sends the rank table from the root, from a parent to its children, and from a daemon to its ranks. */
#include "daemon/bootstrap/rank_table.h"

#include <stdlib.h>

#include "daemon/base/lifetime.h"
#include "daemon/bootstrap/root.h"
#include "daemon/bootstrap/shared_node.h"
#include "daemon/cluster/cluster.h"

static void piece_pack(struct msg_batch *batch, Ferry__NodeInfo **nodes, size_t count, const uint8_t *salt)
{
    Ferry__RankTable table = FERRY__RANK_TABLE__INIT;
    table.nodes = nodes;
    table.n_nodes = count;
    table.has_salt = salt != NULL;
    table.salt = (ProtobufCBinaryData){PROTOCOL_SECRET_BYTES, (uint8_t *)salt};
    batch_add(batch, PEER_MSG(RANK_TABLE, rank_table, &table));
}

/* From the root. */

/* Kept until every node has closed its connection, which may be after the communicator has ended. */
struct packed_table {
    struct msg_batch batch;
    size_t references;
};

struct fetching_node {
    struct packed_table *table;
    struct peer_conn *conn;
};

static void packed_table_release(struct packed_table *table)
{
    if (--table->references)
        return;
    batch_free(&table->batch);
    free(table);
    lifetime_hold(false);
}

static void fetching_node_free(struct fetching_node *fetching)
{
    packed_table_release(fetching->table);
    free(fetching);
}

/* Any other message was sent before the node knew that all ranks had joined. */
static const char *on_message(void *owner, Ferry__PeerMsg *message)
{
    struct fetching_node *fetching = owner;
    if (message->body_case != FERRY__PEER_MSG__BODY_TABLE_WANTED)
        return NULL;
    conn_send_batch(fetching->conn, &fetching->table->batch);
    conn_close(fetching->conn, false);
    fetching_node_free(fetching);
    return NULL;
}

static void on_lost(void *owner, const struct conn_loss *loss)
{
    (void)loss;
    fetching_node_free(owner);
}

static void source_send(struct packed_table *table, struct peer_conn *conn, Ferry__TableSource *source)
{
    static const struct conn_handlers handlers = {on_message, on_lost};
    struct fetching_node *fetching = must_alloc(sizeof *fetching);
    *fetching = (struct fetching_node){table, conn};
    table->references++;
    conn_set_handlers(conn, &handlers, fetching);
    conn_send(conn, PEER_MSG(TABLE_SOURCE, table_source, source));
}

void rank_table_distribute(Ferry__NodeInfo **nodes, struct peer_conn **conns, uint32_t count, uint8_t *salt)
{
    struct packed_table *table = must_alloc(sizeof *table);
    table->references = 1;
    lifetime_hold(true);
    for (size_t first = 0, size; first < count; first += size) {
        size = nodes_per_piece(nodes + first, count - first);
        piece_pack(&table->batch, nodes + first, size, first + size == count ? salt : NULL);
    }
    for (uint32_t index = 0; index < count; index++) {
        struct tree_path path = tree_path(count, index);
        if (!conns[index])
            continue;
        if (path.depth <= 1) {
            conn_send_batch(conns[index], &table->batch);
            conn_close(conns[index], false);
            continue;
        }
        Ferry__TableSource source = FERRY__TABLE_SOURCE__INIT;
        source.parent = nodes[path.levels[path.depth - 1].first];
        source.node = index;
        source.depth = path.depth;
        source.salt = (ProtobufCBinaryData){PROTOCOL_SECRET_BYTES, salt};
        source_send(table, conns[index], &source);
    }
    packed_table_release(table);
}

/* From a node on which the communicator has formed. */

enum { PIECE_NODES = 256, PIECE_RANKS = 2048 };

/* Describes as many nodes from `first` on as fit in a frame. Valid until the next call. */
static Ferry__NodeInfo **piece_describe(const struct cluster *cluster, uint32_t first, size_t *count)
{
    static Ferry__NodeInfo nodes[PIECE_NODES], *node_list[PIECE_NODES];
    static Ferry__RankInfo ranks[PIECE_RANKS], *rank_list[PIECE_RANKS];
    size_t described = 0;
    for (size_t used = 0; described < MIN(cluster->nodes - first, (uint32_t)PIECE_NODES); described++) {
        struct node_info *known = &cluster->node_info[first + described];
        if (used + known->size > PIECE_RANKS)
            break;
        Ferry__NodeInfo *info = node_list[described] = &nodes[described];
        ferry__node_info__init(info);
        info->identity = known->identity;
        info->host = known->host;
        info->address = (ProtobufCBinaryData){sizeof known->address, (uint8_t *)&known->address};
        alternates_describe(&known->alternates, info);
        info->ranks = rank_list + used;
        info->n_ranks = known->size;
        for (uint32_t at = 0; at < known->size; at++, used++) {
            ferry__rank_info__init(rank_list[used] = &ranks[used]);
            ranks[used].rank = known->ranks[at];
            ranks[used].process = cluster->processes[known->ranks[at]];
            ranks[used].home = home_of(cluster->comm, known->ranks[at]);
            ranks[used].has_home = ranks[used].home.len != 0;
            ranks[used].pid = cluster->pids[known->ranks[at]];
        }
    }
    *count = nodes_per_piece(node_list, described);
    return node_list;
}

static void conn_close_with_table(struct peer_conn *conn, const struct comm *comm)
{
    const struct cluster *cluster = comm->cluster;
    struct msg_batch batch = {0};
    for (size_t first = 0, size; first < cluster->nodes; first += size) {
        Ferry__NodeInfo **nodes = piece_describe(cluster, (uint32_t)first, &size);
        piece_pack(&batch, nodes, size, first + size == cluster->nodes ? comm->salt : NULL);
    }
    conn_send_batch(conn, &batch);
    conn_close(conn, false);
    batch_free(&batch);
}

void rank_table_serve(const struct comm *comm, const Ferry__PeerHello *hello, int socket)
{
    conn_close_with_table(conn_accept(socket, hello, &comm->peer_config, NULL, NULL), comm);
}

/* It may outlast the communicator. */
struct late_node {
    uint64_t alias;
    struct peer_conn *conn;
};

static bool table_may_be_awaited(const struct comm *comm)
{
    return comm && comm->cluster && !comm->cluster->isolated && !comm->round;
}

/* The id's secret is not enough, since the table gives away the key. No application sees a `process`. */
static bool table_lists(const struct cluster *cluster, const Ferry__NodeInfo *info)
{
    uint32_t rank = info->ranks[0]->rank;
    return rank < cluster->comm->ranks && !cluster->gone[rank] &&
           cluster->processes[rank] == info->ranks[0]->process &&
           cluster->node_info[cluster->node_of[rank]].identity == info->identity;
}

static const char *on_late_message(void *owner, Ferry__PeerMsg *message)
{
    struct late_node *late = owner;
    const struct comm *comm = comm_find(late->alias);
    if (message->body_case == FERRY__PEER_MSG__BODY_RANK_JOINED && table_may_be_awaited(comm) &&
        table_lists(comm->cluster, message->rank_joined->node))
        conn_close_with_table(late->conn, comm);
    else
        conn_close_with_refusal(late->conn, NULL);
    free(late);
    return NULL;
}

static void on_late_lost(void *owner, const struct conn_loss *loss)
{
    (void)loss;
    free(owner);
}

bool rank_table_accept_late(const struct comm *comm, const Ferry__PeerHello *hello, int socket)
{
    static const struct conn_handlers handlers = {on_late_message, on_late_lost};
    if (!table_may_be_awaited(comm))
        return false;
    struct late_node *late = must_alloc(sizeof *late);
    *late = (struct late_node){comm->alias, conn_accept(socket, hello, &comm->peer_config, &handlers, late)};
    return true;
}

/* The cluster outlasts its local ranks. */
static bool table_send(struct client *client, struct notification *notification)
{
    struct local_rank *local_rank = CONTAINER_OF(notification, struct local_rank, node_table);
    const struct cluster *cluster = local_rank->comm->cluster;
    Ferry__NodeTable table = FERRY__NODE_TABLE__INIT;
    table.member_id = local_rank->id;
    for (; local_rank->nodes_sent < cluster->nodes; local_rank->nodes_sent += (uint32_t)table.n_nodes) {
        table.nodes = piece_describe(cluster, local_rank->nodes_sent, &table.n_nodes);
        if (!client_send(client, NOTIFICATION(NODE_TABLE, node_table, &table), NULL, 0))
            return false;
    }
    return true;
}

void rank_table_post(struct local_rank *local_rank)
{
    notification_post(&local_rank->node_table, local_rank->client, table_send);
}
