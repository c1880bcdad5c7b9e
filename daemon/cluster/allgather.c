/* Collects each local rank's contribution, and sends the result once to each process. */
#include "daemon/cluster/allgather.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/cluster/control_links.h"
#include "ipc/monotonic.h"

struct contribution {
    struct local_rank *local_rank;
    struct notification delivery; /* used only by each process's first rank that lacks the result */
    uint32_t gathered, delivered; /* progress of that delivery, in global ranks and in slots */
    bool crosses;                 /* other nodes take part */
    bool complete;                /* all contributions have arrived */
    bool received;
    char *failure;
    struct frame_fds fds;
    size_t size;
    uint8_t data[];
};

/* As much of a result as fits in a frame. Valid until the next contributions_piece(). */
struct allgather_piece {
    Ferry__AllgatherPart **parts;
    size_t count;
    uint32_t end;
};

/* Across nodes: each node sends its subtree's contributions to its parent, and forwards the result. */

enum { PIECE_PARTS = 2048, PART_OVERHEAD = 12 };

static void contributions_free(struct contributions *set)
{
    for (uint32_t rank = 0; rank < set->ranks; rank++)
        free(set->by_rank[rank].data);
    free(set->by_rank);
    *set = (struct contributions){0};
}

static void contribution_record(struct cluster *cluster, uint32_t rank, ProtobufCBinaryData contribution)
{
    struct contributions *set = &cluster->allgather->current;
    uint32_t ranks = cluster->comm->ranks;
    if (!set->by_rank)
        *set = (struct contributions){.by_rank = must_alloc(ranks * sizeof *set->by_rank), .ranks = ranks};
    if (set->by_rank[rank].data)
        return;
    set->by_rank[rank] = (ProtobufCBinaryData){contribution.len, must_alloc(contribution.len)};
    if (contribution.len)
        memcpy(set->by_rank[rank].data, contribution.data, contribution.len);
    set->count++;
    cluster->allgather->subtree_count += cluster_subtree_has(cluster, cluster->node_of[rank]);
}

static struct allgather_piece contributions_piece(const struct contributions *set, uint32_t first)
{
    static Ferry__AllgatherPart parts[PIECE_PARTS], *list[PIECE_PARTS];
    struct allgather_piece piece = {.parts = list, .end = first};
    for (size_t bytes = 0; piece.end < set->ranks && piece.count < PIECE_PARTS; piece.end++) {
        ProtobufCBinaryData contribution = set->by_rank[piece.end];
        if (!contribution.data)
            continue;
        if ((bytes += PART_OVERHEAD + contribution.len) > PEER_PIECE_BYTES)
            break;
        Ferry__AllgatherPart *part = list[piece.count] = &parts[piece.count];
        ferry__allgather_part__init(part);
        part->rank = piece.end;
        part->data = contribution;
        piece.count++;
    }
    return piece;
}

static struct msg_batch contributions_pack(const struct allgather_state *allgather)
{
    struct msg_batch batch = {0};
    for (struct allgather_piece piece = {0}; piece.end < allgather->current.ranks;) {
        piece = contributions_piece(&allgather->current, piece.end);
        Ferry__AllgatherParts parts = FERRY__ALLGATHER_PARTS__INIT;
        parts.round = allgather->round;
        parts.n_parts = piece.count;
        parts.parts = piece.parts;
        batch_add(&batch, PEER_MSG(PARTS, parts, &parts));
    }
    return batch;
}

/* The result goes on every link, ahead of any later departure, so a departure cuts no finished round short.
 */
static void round_finish(struct cluster *cluster)
{
    struct allgather_state *allgather = cluster->allgather;
    struct msg_batch result = contributions_pack(allgather);
    control_links_send_all(cluster->control_links, &result, allgather->source);
    contributions_free(&allgather->complete);
    batch_free(&allgather->subtree_parts);
    batch_free(&allgather->result);
    *allgather = (struct allgather_state){
        .round = allgather->round + 1, .complete = allgather->current, .result = result};
}

/* Returns whether the round has finished. */
static bool round_advance(struct cluster *cluster)
{
    struct allgather_state *allgather = cluster->allgather;
    if (cluster->node != 0 && !allgather->subtree_parts.count &&
        allgather->subtree_count == cluster->subtree_live) {
        allgather->subtree_parts = contributions_pack(allgather);
        control_links_send_up(cluster->control_links, &allgather->subtree_parts);
    }
    if (allgather->current.count < cluster->comm->ranks)
        return false;
    round_finish(cluster);
    return true;
}

void allgather_nodes_resend(const struct cluster *cluster, uint32_t other, struct peer_conn *conn)
{
    conn_send_batch(conn, &cluster->allgather->result);
    if (other == cluster->parent)
        conn_send_batch(conn, &cluster->allgather->subtree_parts);
}

void allgather_nodes_free(struct allgather_state *allgather)
{
    contributions_free(&allgather->current);
    contributions_free(&allgather->complete);
    batch_free(&allgather->subtree_parts);
    batch_free(&allgather->result);
    free(allgather);
}

void allgather_nodes_restore(struct cluster *cluster, uint64_t rounds, const Ferry__ClusterState *state)
{
    struct allgather_state *allgather = cluster->allgather;
    contributions_free(&allgather->current);
    batch_free(&allgather->subtree_parts);
    allgather->round = rounds - 1;
    allgather->source = cluster->node;
    for (size_t at = 0; at < state->n_last_result; at++)
        contribution_record(cluster, state->last_result[at]->rank, state->last_result[at]->data);
    round_finish(cluster);
}

/* A new daemon takes this node's parts too, since the next round may begin before its ranks are back. */
const char *allgather_nodes_receive(struct cluster *cluster, uint32_t sender,
                                    const Ferry__AllgatherParts *parts)
{
    struct comm *comm = cluster->comm;
    struct allgather_state *allgather = cluster->allgather;
    if (cluster->departure_count || cluster->link_error || parts->round < allgather->round)
        return NULL;
    if (parts->round > allgather->round)
        return "it sent data for a later allgather";
    for (size_t at = 0; at < parts->n_parts; at++) {
        const Ferry__AllgatherPart *part = parts->parts[at];
        if (!allgather_part_fits(part, comm->ranks))
            return "it sent a contribution that is too large, or of a rank that does not exist";
        if (cluster->node_of[part->rank] != cluster->node || comm->resumed)
            contribution_record(cluster, part->rank, part->data);
        if (!cluster_subtree_has(cluster, cluster->node_of[part->rank]))
            allgather->source = sender;
    }
    if (round_advance(cluster))
        allgather_advance(comm);
    return NULL;
}

/* On this node. */

void allgather_forget(struct local_rank *local_rank)
{
    struct contribution *contribution = local_rank->contribution;
    if (!contribution)
        return;
    local_rank->contribution = NULL;
    notification_cancel(&contribution->delivery);
    account_refund(&local_rank->client->account, RESOURCE_DESCRIPTORS, contribution->fds.count);
    client_close_fds(local_rank->client, &contribution->fds);
    free(contribution->failure);
    free(contribution);
}

static void allgather_finish(struct local_rank *local_rank)
{
    client_reply(local_rank->client, NOTIFICATION(ALLGATHER_DONE, allgather_done, local_rank->id));
    allgather_forget(local_rank);
}

static size_t recipients_list(const struct comm *comm, const struct client *client, uint64_t *ids)
{
    size_t count = 0;
    const struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (comm, local_rank)
        if (local_rank->client == client && !local_rank->contribution->received)
            ids[count++] = local_rank->id;
    return count;
}

static bool global_result_send(struct client *client, struct contribution *own)
{
    const struct comm *comm = own->local_rank->comm;
    while (own->crosses && own->gathered < comm->ranks) {
        struct allgather_piece piece =
            contributions_piece(&comm->cluster->allgather->complete, own->gathered);
        Ferry__AllgatherGlobal gathered = FERRY__ALLGATHER_GLOBAL__INIT;
        gathered.ranks = comm->ranks;
        gathered.n_parts = piece.count;
        gathered.parts = piece.parts;
        if (!client_send(client, NOTIFICATION(ALLGATHER_GLOBAL, allgather_global, &gathered), NULL, 0))
            return false;
        own->gathered = piece.end;
    }
    return true;
}

/* Every slot has a contribution while a delivery is queued, because a departure fails the allgather. */
static bool delivery_send(struct client *client, struct notification *notification)
{
    struct contribution *own = CONTAINER_OF(notification, struct contribution, delivery);
    const struct comm *comm = own->local_rank->comm;
    if (!global_result_send(client, own))
        return false;
    for (; own->delivered < comm->local_size; own->delivered++) {
        struct contribution *contribution = comm->slots[own->delivered].local_rank->contribution;
        uint64_t ids[LIMIT_LOCAL_RANKS];
        Ferry__AllgatherLocal shared = FERRY__ALLGATHER_LOCAL__INIT;
        shared.rank = own->delivered;
        shared.ranks = comm->local_size;
        shared.has_global_rank = own->crosses;
        shared.global_rank = comm->slots[own->delivered].rank;
        shared.data = (ProtobufCBinaryData){contribution->size, contribution->data};
        shared.failure = contribution->failure;
        shared.descriptors = (uint32_t)contribution->fds.count;
        shared.rank_ids = ids;
        shared.n_rank_ids = shared.rank + 1 == comm->local_size ? recipients_list(comm, client, ids) : 0;
        if (!client_send(client, NOTIFICATION(ALLGATHER_LOCAL, allgather_local, &shared),
                         contribution->fds.list, contribution->fds.count))
            return false;
    }
    return true;
}

static void deliveries_post(struct comm *comm)
{
    struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (comm, local_rank) {
        uint64_t ids[LIMIT_LOCAL_RANKS];
        local_rank->contribution->complete = true;
        if (recipients_list(comm, local_rank->client, ids) && ids[0] == local_rank->id)
            notification_post(&local_rank->contribution->delivery, local_rank->client, delivery_send);
    }
}

/* Ranks that already have the result succeed; the others get the error. */
static void allgather_fail(struct comm *comm, Ferry__Refusal__Kind kind, const char *text)
{
    struct local_rank *local_rank;
    if (comm->cluster)
        contributions_free(&comm->cluster->allgather->complete);
    COMM_EACH_LOCAL_RANK (comm, local_rank) {
        if (local_rank->contribution && local_rank->contribution->received) {
            allgather_finish(local_rank);
        } else if (local_rank->contribution) {
            client_refuse(local_rank->client, local_rank->id, kind, text);
            allgather_forget(local_rank);
        }
    }
}

/* Returns the slot to report, or local_size. A rank that failed comes before one that left as a result. */
static uint32_t departure_find(const struct comm *comm)
{
    uint32_t found = comm->local_size;
    for (uint32_t index = 0; index < comm->local_size; index++)
        if (comm->slots[index].state == FERRY__RANK_REPORT__STATE__GONE &&
            (found == comm->local_size || comm->slots[index].departure > comm->slots[found].departure))
            found = index;
    return found;
}

static void round_end(struct comm *comm, uint64_t next)
{
    struct local_rank *local_rank;
    comm->round = next;
    if (comm->cluster)
        contributions_free(&comm->cluster->allgather->complete);
    COMM_EACH_LOCAL_RANK (comm, local_rank)
        if (local_rank->contribution)
            allgather_finish(local_rank);
}

/* Contributes this node's data, once per round. Returns whether the result is complete. */
static bool allgather_across_nodes(struct comm *comm)
{
    struct allgather_state *allgather = comm->cluster->allgather;
    if (allgather->complete.count || allgather->contributed)
        return allgather->complete.count;
    allgather->contributed = true;
    const struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (comm, local_rank)
        contribution_record(
            comm->cluster, global_rank(local_rank),
            (ProtobufCBinaryData){local_rank->contribution->size, local_rank->contribution->data});
    return round_advance(comm->cluster);
}

void allgather_advance(struct comm *comm)
{
    uint32_t gone = departure_find(comm), shared = 0, crossing = 0, complete = 0, received = 0;
    const struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (comm, local_rank) {
        shared += local_rank->contribution != NULL;
        crossing += local_rank->contribution && local_rank->contribution->crosses;
        complete += local_rank->contribution && local_rank->contribution->complete;
        received += local_rank->contribution && local_rank->contribution->received;
    }
    if (gone < comm->local_size) {
        /* A local rank may have left because of a failure on another node, so report the more severe cause.
         */
        const struct cluster *cluster = comm->cluster;
        bool remote = cluster && cluster->error_text && cluster->error_cause > comm->slots[gone].departure;
        char *text = slot_describe_departure(comm, gone);
        allgather_fail(comm, FERRY__REFUSAL__KIND__REMOTE, remote ? cluster->error_text : text);
        free(text);
        return;
    }
    if (received == comm->local_size)
        round_end(comm, comm->round + 1);
    else if (comm->cluster && crossing && comm->cluster->error_text &&
             !comm->cluster->allgather->complete.count)
        allgather_fail(comm, FERRY__REFUSAL__KIND__REMOTE, comm->cluster->error_text);
    else if (shared < comm->local_size || complete)
        return;
    else if (crossing && crossing < shared)
        allgather_fail(comm, FERRY__REFUSAL__KIND__USAGE,
                       "this node's ranks are making different collective calls on the communicator");
    else if (!comm->cluster || !crossing || allgather_across_nodes(comm))
        deliveries_post(comm);
}

bool allgather_awaits_slot(const struct comm *comm, uint32_t slot)
{
    const struct contribution *contribution =
        comm->slots[slot].local_rank ? comm->slots[slot].local_rank->contribution : NULL;
    return !contribution || (contribution->complete && !contribution->received);
}

bool allgather_awaits_nodes(const struct local_rank *local_rank)
{
    return local_rank->contribution && local_rank->contribution->crosses &&
           !local_rank->contribution->complete;
}

uint32_t allgather_awaited(const struct local_rank *local_rank)
{
    uint32_t at = 0;
    while (at < local_rank->comm->local_size && !allgather_awaits_slot(local_rank->comm, at))
        at++;
    return at;
}

void allgather_resume(struct comm *comm, uint64_t rounds)
{
    if (rounds > comm->round)
        round_end(comm, rounds);
}

static struct contribution *contribution_new(struct local_rank *local_rank,
                                             const Ferry__AllgatherInput *message, struct frame_fds *fds)
{
    struct contribution *contribution = must_alloc(sizeof *contribution + message->data.len);
    contribution->local_rank = local_rank;
    contribution->crosses = local_rank->comm->cluster && !message->local;
    contribution->received = message->received;
    contribution->size = message->data.len;
    if (contribution->size)
        memcpy(contribution->data, message->data.data, contribution->size);
    const char *refusal =
        fds->lost ? accounts_out_of_descriptors()
                  : account_charge(&local_rank->client->account, RESOURCE_DESCRIPTORS, fds->count);
    if (refusal) {
        contribution->failure = must_copy(refusal, LIMIT_REASON_BYTES);
    } else {
        contribution->fds = *fds;
        fds->count = 0;
    }
    return contribution;
}

const char *allgather_serve(struct client *client, const Ferry__AllgatherInput *message,
                            struct frame_fds *fds)
{
    struct local_rank *local_rank = table_find(&client->local_ranks, message->member_id);
    if (!local_rank) {
        client_refuse(client, message->member_id, FERRY__REFUSAL__KIND__REMOTE,
                      "this rank is no longer part of its communicator");
        return NULL;
    }
    struct comm *comm = local_rank->comm;
    if (!comm->formed || local_rank->contribution)
        return "an allgather out of turn";
    if (message->data.len > LIMIT_ALLGATHER_ITEM_BYTES)
        return "an allgather contribution of more than 16384 bytes";
    if (comm->cluster && !message->local && message->data.len > limit_allgather_item_bytes(comm->ranks))
        return "an allgather contribution that is too large to cross nodes, where all together may have 16 "
               "MiB, or each 512 bytes";
    /* Under a new daemon, the last result is restored whether or not a rank still needs it. */
    if (comm->resumed && comm->cluster && !message->local && !message->received &&
        message->crossings >= comm->cluster->allgather->round)
        contributions_free(&comm->cluster->allgather->complete);
    local_rank->contribution = contribution_new(local_rank, message, fds);
    local_rank->since = monotonic_ms();
    if (message->round < comm->round && message->received)
        allgather_finish(local_rank);
    else
        allgather_advance(comm);
    return NULL;
}

const char *allgather_serve_ack(struct client *client, uint64_t member_id)
{
    struct local_rank *local_rank = table_find(&client->local_ranks, member_id);
    if (local_rank && local_rank->contribution) {
        local_rank->contribution->received = true;
        allgather_advance(local_rank->comm);
    }
    return NULL;
}
