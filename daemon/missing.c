/*
 * Finds the ranks that have not joined, or have not entered an exchange.
 *
 * The root knows who has joined. In an exchange a node says nothing until all its ranks have entered, so node
 * 0 asks every node, collects their answers for a moment, and sends the result to all.
 */
#include "daemon/missing.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/exchange.h"
#include "daemon/peers/cluster.h"
#include "daemon/peers/meeting.h"
#include "daemon/peers/ties.h"

enum { POLL_MS = 500, MOST_RANGES = 8 };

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
    char list[MOST_RANGES * sizeof ", 8190-8191"] = "";
    uint32_t listed = 0, more = 0, ranges = 0;
    for (uint32_t first = 0, end; first < ranks; first = end + 1) {
        for (end = first; end < ranks && !present[end];)
            end++;
        if (end == first)
            continue;
        if (++ranges > MOST_RANGES) {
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
        joined[rank] = meeting_has_rank(comm, rank);
    return missing_format(joined, comm->ranks);
}

static void member_answer(struct member *member, const char *ranks, const char *root)
{
    Ferry__Missing missing = FERRY__MISSING__INIT;
    missing.member = member->number;
    missing.ranks = (char *)ranks;
    missing.root = (char *)root;
    member->asks_missing = false;
    client_reply(member->client, NOTICE(MISSING, missing, &missing));
}

void missing_deliver(struct comm *comm, const char *ranks)
{
    struct member *member;
    COMM_EACH_MEMBER (comm, member)
        if (member->asks_missing && *ranks && (!comm->formed || exchange_awaits_nodes(member)))
            member_answer(member, ranks, NULL);
}

void missing_answer(const struct comm *comm, struct channel *channel)
{
    struct ranks_text ranks = joins_missing(comm);
    Ferry__MissingRanks answer = FERRY__MISSING_RANKS__INIT;
    answer.result = ranks.text;
    channel_send(channel, DISPATCH(MISSING, missing, &answer));
}

/* Exchanges across nodes. */

static void cluster_send(const struct cluster *cluster, Ferry__MissingRanks *message)
{
    struct bundle bundle = {0};
    bundle_add(&bundle, DISPATCH(MISSING, missing, message));
    ties_send(cluster->ties, &bundle);
    bundle_free(&bundle);
}

static size_t entered_list(const struct comm *comm, uint32_t ranks[static LIMIT_LOCAL_RANKS])
{
    size_t count = 0;
    const struct member *member;
    COMM_EACH_MEMBER (comm, member)
        if (member->share)
            ranks[count++] = comm->seats[member->rank].rank;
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

/* Node 0 asks the others, and they ask it to. */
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

const char *missing_hear(struct comm *comm, const Ferry__MissingRanks *message)
{
    for (size_t at = 0; at < message->n_entered; at++) {
        if (message->entered[at] >= comm->ranks)
            return "it told of a rank that does not exist";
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

static struct ranks_text neighbours_missing(const struct comm *comm)
{
    bool present[LIMIT_RANKS];
    memset(present, true, sizeof present);
    for (uint32_t at = 0; at < comm->size; at++)
        present[comm->seats[at].rank] = !exchange_awaits_seat(comm, at);
    return missing_format(present, comm->ranks);
}

const char *missing_serve_query(struct client *client, uint64_t number)
{
    struct member *member = table_find(&client->members, number);
    if (!member || (member->comm->formed && !member->share))
        return NULL;
    struct comm *comm = member->comm;
    member->asks_missing = true;
    if (comm->meeting)
        member_answer(member, joins_missing(comm).text, NULL);
    else if (comm->petition && !petition_ask_missing(comm))
        member_answer(member, NULL, address_text(petition_census(comm).address).text);
    else if (comm->formed && exchange_awaits_nodes(member))
        poll_start(comm);
    else if (comm->formed)
        member_answer(member, neighbours_missing(comm).text, NULL);
    return NULL;
}
