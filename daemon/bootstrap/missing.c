/* Finds the ranks that have not joined, or have not entered an allgather.
 *
 * The root knows which have joined. In an allgather, a node sends nothing until all its ranks have entered,
 * so node 0 asks every node, collects the answers for POLL_MS, and broadcasts the result. */
#include "daemon/bootstrap/missing.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/bootstrap/root.h"
#include "daemon/cluster/allgather.h"
#include "daemon/cluster/cluster.h"
#include "daemon/cluster/control_links.h"

enum { POLL_MS = 500, MAX_RANGES = 8 };

struct missing_poll {
    struct event *end;
    bool entered[LIMIT_RANKS];
};

struct ranks_text {
    char text[LIMIT_REASON_BYTES];
};

/* Such as "rank 1" or "ranks 1, 8-15 and 20 more". Empty if none is missing. */
static struct ranks_text missing_format(const bool *present, uint32_t ranks)
{
    char list[MAX_RANGES * sizeof ", 8190-8191"] = "";
    uint32_t listed = 0, more = 0, ranges = 0;
    for (uint32_t first = 0, end; first < ranks; first = end + 1) {
        for (end = first; end < ranks && !present[end];)
            end++;
        if (end == first)
            continue;
        if (++ranges > MAX_RANGES) {
            more += end - first;
            continue;
        }
        sprintf(strchr(list, '\0'), "%s%u", listed ? ", " : "", first);
        if (end - first > 1)
            sprintf(strchr(list, '\0'), "-%u", end - 1);
        listed += end - first;
    }
    struct ranks_text shown = {""};
    if (listed)
        sprintf(shown.text, "rank%s %s", listed > 1 ? "s" : "", list);
    if (more)
        sprintf(strchr(shown.text, '\0'), " and %u more", more);
    return shown;
}

static struct ranks_text joins_missing(const struct comm *comm)
{
    bool joined[LIMIT_RANKS];
    for (uint32_t rank = 0; rank < comm->ranks; rank++)
        joined[rank] = root_has_rank(comm, rank);
    return missing_format(joined, comm->ranks);
}

static void local_rank_answer(struct local_rank *local_rank, const char *ranks, const char *root)
{
    Ferry__Missing missing = FERRY__MISSING__INIT;
    missing.member_id = local_rank->id;
    missing.ranks = (char *)ranks;
    missing.root = (char *)root;
    local_rank->asks_missing = false;
    client_reply(local_rank->client, NOTIFICATION(MISSING, missing, &missing));
}

void missing_deliver(struct comm *comm, const char *ranks)
{
    struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (comm, local_rank)
        if (local_rank->asks_missing && *ranks && (!comm->formed || allgather_awaits_nodes(local_rank)))
            local_rank_answer(local_rank, ranks, NULL);
}

void missing_answer(const struct comm *comm, struct peer_conn *conn)
{
    struct ranks_text ranks = joins_missing(comm);
    Ferry__MissingRanks answer = FERRY__MISSING_RANKS__INIT;
    answer.result = ranks.text;
    conn_send(conn, PEER_MSG(MISSING, missing, &answer));
}

/* Allgathers across nodes. */

static void cluster_send(const struct cluster *cluster, Ferry__MissingRanks *message)
{
    struct msg_batch batch = {0};
    batch_add(&batch, PEER_MSG(MISSING, missing, message));
    control_links_send(cluster->control_links, &batch);
    batch_free(&batch);
}

static size_t entered_list(const struct comm *comm, uint32_t ranks[static LIMIT_LOCAL_RANKS])
{
    size_t count = 0;
    const struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (comm, local_rank)
        if (local_rank->contribution)
            ranks[count++] = global_rank(local_rank);
    return count;
}

void missing_free(struct comm *comm)
{
    if (comm->missing_poll)
        event_free(comm->missing_poll->end);
    free(comm->missing_poll);
    comm->missing_poll = NULL;
}

static void on_poll_end(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct comm *comm = argument;
    uint32_t own[LIMIT_LOCAL_RANKS];
    for (size_t count = entered_list(comm, own); count;)
        comm->missing_poll->entered[own[--count]] = true;
    struct ranks_text ranks = missing_format(comm->missing_poll->entered, comm->ranks);
    missing_free(comm);
    Ferry__MissingRanks answer = FERRY__MISSING_RANKS__INIT;
    answer.result = ranks.text;
    if (comm->cluster)
        cluster_send(comm->cluster, &answer);
    missing_deliver(comm, ranks.text);
}

/* Node 0 starts the poll. Any other node asks node 0 to. */
static void poll_start(struct comm *comm)
{
    if (comm->missing_poll)
        return;
    cluster_send(comm->cluster, &(Ferry__MissingRanks)FERRY__MISSING_RANKS__INIT);
    if (comm->cluster->node != 0)
        return;
    comm->missing_poll = must_alloc(sizeof *comm->missing_poll);
    comm->missing_poll->end = must_event(-1, 0, on_poll_end, comm);
    event_arm(comm->missing_poll->end, POLL_MS);
}

const char *missing_receive(struct comm *comm, const Ferry__MissingRanks *message)
{
    for (size_t at = 0; at < message->n_entered; at++) {
        if (message->entered[at] >= comm->ranks)
            return "it reported a rank that does not exist";
        if (comm->missing_poll)
            comm->missing_poll->entered[message->entered[at]] = true;
    }
    if (message->result) {
        missing_deliver(comm, message->result);
    } else if (!message->n_entered && comm->cluster->node == 0) {
        poll_start(comm);
    } else if (!message->n_entered) {
        uint32_t own[LIMIT_LOCAL_RANKS];
        Ferry__MissingRanks answer = FERRY__MISSING_RANKS__INIT;
        answer.entered = own;
        if ((answer.n_entered = entered_list(comm, own)))
            cluster_send(comm->cluster, &answer);
    }
    return NULL;
}

static struct ranks_text local_missing(const struct comm *comm)
{
    bool present[LIMIT_RANKS];
    memset(present, true, sizeof present);
    for (uint32_t at = 0; at < comm->local_size; at++)
        present[comm->slots[at].rank] = !allgather_awaits_slot(comm, at);
    return missing_format(present, comm->ranks);
}

const char *missing_serve_query(struct client *client, uint64_t member_id)
{
    struct local_rank *local_rank = table_find(&client->local_ranks, member_id);
    if (!local_rank || (local_rank->comm->formed && !local_rank->contribution))
        return NULL;
    struct comm *comm = local_rank->comm;
    local_rank->asks_missing = true;
    if (comm->bootstrap_root)
        local_rank_answer(local_rank, joins_missing(comm).text, NULL);
    else if (comm->root_client && !root_client_ask_missing(comm))
        local_rank_answer(local_rank, NULL, address_text(root_query_request(comm).address).text);
    else if (comm->formed && allgather_awaits_nodes(local_rank))
        poll_start(comm);
    else if (comm->formed)
        local_rank_answer(local_rank, local_missing(comm).text, NULL);
    return NULL;
}
