/* Finds the ranks that have not joined, or have not entered an allgather.
 *
 * The root knows which have joined. In an allgather, a node sends nothing until all its ranks have entered,
 * so node 0 sends a question down the tree, collects the answers for POLL_MS, and sends down the result. */
#include "daemon/bootstrap/missing.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/bootstrap/root.h"
#include "daemon/cluster/allgather.h"
#include "daemon/cluster/cluster.h"
#include "daemon/cluster/control_links.h"

enum { POLL_MS = 500, MAX_RANGES = 8 };

/* A poll at node 0, or on another node its request for one. */
struct missing_poll {
    struct event *end;
    uint64_t entered[]; /* a bit for each rank; only at node 0 */
};

struct ranks_text {
    char text[LIMIT_REASON_BYTES];
};

static void bit_set(uint64_t *bits, uint32_t rank)
{
    bits[rank / 64] |= UINT64_C(1) << rank % 64;
}

/* The first rank from `rank` on whose bit has that value, or `ranks`. */
static uint32_t bit_find(const uint64_t *bits, uint32_t rank, uint32_t ranks, bool value)
{
    for (; rank < ranks; rank += 64 - rank % 64) {
        uint64_t word = (value ? bits[rank / 64] : ~bits[rank / 64]) >> rank % 64;
        if (word)
            return MIN(rank + (uint32_t)__builtin_ctzll(word), ranks);
    }
    return ranks;
}

/* Such as "rank 1" or "ranks 1, 8-15 and 20 more". Empty if none is missing. Every waiting rank may ask the
 * root for this, so it takes a word at a time. */
static struct ranks_text missing_format(const uint64_t *present, uint32_t ranks)
{
    char list[MAX_RANGES * sizeof ", 131070-131071"] = "";
    uint32_t listed = 0, more = ranks;
    for (uint32_t ranges = 0, first, end = 0;
         ranges < MAX_RANGES && (first = bit_find(present, end, ranks, false)) < ranks; ranges++) {
        end = bit_find(present, first, ranks, true);
        sprintf(strchr(list, '\0'), "%s%u", listed ? ", " : "", first);
        if (end - first > 1)
            sprintf(strchr(list, '\0'), "-%u", end - 1);
        listed += end - first;
    }
    more -= listed;
    for (uint32_t word = 0; word < howmany(ranks, 64); word++)
        more -= (uint32_t)__builtin_popcountll(present[word]);
    struct ranks_text shown = {""};
    if (listed)
        sprintf(shown.text, "rank%s %s", listed > 1 ? "s" : "", list);
    if (more)
        sprintf(strchr(shown.text, '\0'), " and %u more", more);
    return shown;
}

static struct ranks_text joins_missing(const struct comm *comm)
{
    return missing_format(root_joined_ranks(comm), comm->ranks);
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

static void tree_send(const struct cluster *cluster, bool upwards, const Ferry__MissingRanks *message)
{
    struct msg_batch batch = {0};
    batch_add(&batch, PEER_MSG(MISSING, missing, (Ferry__MissingRanks *)message));
    (upwards ? control_links_send_up : control_links_send_down)(cluster->control_links, &batch);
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

static void result_forward(struct comm *comm, char *ranks)
{
    Ferry__MissingRanks result = FERRY__MISSING_RANKS__INIT;
    result.result = ranks;
    missing_free(comm);
    tree_send(comm->cluster, false, &result);
    missing_deliver(comm, ranks);
}

static void on_poll_end(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct comm *comm = argument;
    if (!comm->cluster || comm->cluster->node != 0) {
        missing_free(comm);
        return;
    }
    uint32_t own[LIMIT_LOCAL_RANKS];
    for (size_t count = entered_list(comm, own); count;)
        bit_set(comm->missing_poll->entered, own[--count]);
    result_forward(comm, missing_format(comm->missing_poll->entered, comm->ranks).text);
}

/* Node 0 starts the poll. Any other node asks its parent for one. */
static void poll_start(struct comm *comm)
{
    bool asks = comm->cluster->node != 0;
    if (comm->missing_poll)
        return;
    tree_send(comm->cluster, asks, &(Ferry__MissingRanks)FERRY__MISSING_RANKS__INIT);
    comm->missing_poll =
        must_alloc(sizeof *comm->missing_poll + (asks ? 0 : howmany(comm->ranks, 64) * sizeof(uint64_t)));
    comm->missing_poll->end = must_event(-1, 0, on_poll_end, comm);
    event_arm(comm->missing_poll->end, POLL_MS);
}

static void question_answer(const struct comm *comm)
{
    uint32_t own[LIMIT_LOCAL_RANKS];
    Ferry__MissingRanks message = FERRY__MISSING_RANKS__INIT;
    tree_send(comm->cluster, false, &message);
    message.entered = own;
    if ((message.n_entered = entered_list(comm, own)))
        tree_send(comm->cluster, true, &message);
}

const char *missing_receive(struct comm *comm, uint32_t sender, const Ferry__MissingRanks *message)
{
    Ferry__MissingRanks answer = FERRY__MISSING_RANKS__INIT;
    answer.entered = message->entered;
    answer.n_entered = message->n_entered;
    for (size_t at = 0; at < answer.n_entered; at++) {
        if (answer.entered[at] >= comm->ranks || at == LIMIT_LOCAL_RANKS)
            return "it reported a rank that does not exist";
        if (comm->missing_poll && comm->cluster->node == 0)
            bit_set(comm->missing_poll->entered, answer.entered[at]);
    }
    if (message->result)
        result_forward(comm, message->result);
    else if (answer.n_entered)
        tree_send(comm->cluster, true, &answer);
    else if (sender > comm->cluster->node)
        poll_start(comm);
    else
        question_answer(comm);
    return NULL;
}

static struct ranks_text local_missing(const struct comm *comm)
{
    uint64_t present[LIMIT_RANKS / 64] = {0};
    for (uint32_t rank = 0, at = 0; rank < comm->ranks; rank++) {
        bool is_local = at < comm->local_size && comm->slots[at].rank == rank;
        if (!is_local || !allgather_awaits_slot(comm, at))
            bit_set(present, rank);
        at += is_local;
    }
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
