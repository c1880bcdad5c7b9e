/* Keeps a communicator's daemons connected while nodes leave and fail. */
#include "daemon/peers/ties.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "daemon/missing.h"
#include "daemon/peers/gather.h"
#include "daemon/peers/silence.h"
#include "daemon/timeout.h"

enum {
    ROLL_CALL_MS = 300, /* after which a hub calls the nodes that have not called it */
    DOUBT_MS = 400,
    WIDENING = 8, /* of the search for a hub after each silent one, since a whole rack may be */
};

static_assert(LIMIT_RANKS * 3 < WIRE_PIECE_BYTES, "all departures fit in one frame");

struct tie {
    LIST_ENTRY(tie) link;
    struct ties *ties;
    struct channel *channel;
    uint32_t node;
};

/*
 * A node whose daemon has ended. Its ranks may have left first, with the news lost in a change of hubs, as
 * when a scheduler ends one node's processes after another's. So other nodes get a moment to say so.
 */
struct doubt {
    struct ties *ties;
    uint32_t node;
    struct timeout *verdict;
    char why[LIMIT_REASON_BYTES];
};

/* Two nodes that call each other at once have two ties. Whatever is heard twice counts once. */
struct ties {
    struct cluster *cluster;
    LIST_HEAD(, tie) list;
    struct table doubts; /* by node */
    struct event *settling, *roll_call;
    bool hub;
    uint32_t width; /* how many nodes to call at once when there is no hub */
    uint32_t told;  /* departures */
    uint32_t told_failed;
    bool told_breach;
};

static void tie_free(struct tie *tie)
{
    tie->ties->cluster->sites[tie->node].ties--;
    LIST_REMOVE(tie, link);
    free(tie);
}

static void tie_close(struct tie *tie, bool abruptly)
{
    channel_close(tie->channel, abruptly);
    tie_free(tie);
}

void ties_stir(struct ties *ties)
{
    event_active(ties->settling, EV_TIMEOUT, 0);
}

void ties_send(struct ties *ties, const struct bundle *bundle)
{
    const struct tie *tie;
    LIST_FOREACH (tie, &ties->list, link)
        channel_send_bundle(tie->channel, bundle);
}

void ties_extend_timeouts(struct ties *ties, uint32_t other)
{
    const struct tie *tie;
    LIST_FOREACH (tie, &ties->list, link)
        if (tie->node == other)
            channel_extend_timeout(tie->channel);
}

/* A node that has been given up may still be talking, and believes that it is the others who are lost. */
static const char *on_heard(void *owner, Ferry__Dispatch *message)
{
    const struct tie *tie = owner;
    struct cluster *cluster = tie->ties->cluster;
    if (cluster->sites[tie->node].lost)
        return NULL;
    if (message->body_case == FERRY__DISPATCH__BODY_DEPARTURES)
        return cluster_hear(cluster, message->departures);
    if (message->body_case == FERRY__DISPATCH__BODY_PARTS)
        return gather_hear(cluster, message->parts);
    if (message->body_case == FERRY__DISPATCH__BODY_MISSING)
        return missing_hear(cluster->comm, message->missing);
    return "it sent a message out of turn";
}

static void doubt_free(struct doubt *doubt)
{
    timeout_free(doubt->verdict);
    free(doubt);
}

static void on_verdict(void *argument)
{
    struct doubt *doubt = argument;
    table_remove(&doubt->ties->doubts, doubt->node);
    cluster_lose(doubt->ties->cluster, doubt->node, doubt->why, false);
    doubt_free(doubt);
}

/* Whether the node has ranks, as far as is known, and its daemon may answer. */
static bool node_is_worth_a_call(const struct ties *ties, uint32_t other)
{
    return ties->cluster->sites[other].live && !table_find(&ties->doubts, other);
}

static void doubt_raise(struct ties *ties, uint32_t other, const char *why)
{
    struct doubt *doubt = must_alloc(sizeof *doubt);
    *doubt = (struct doubt){.ties = ties, .node = other, .verdict = timeout_new(on_verdict, doubt)};
    snprintf(doubt->why, sizeof doubt->why, "%s", why);
    must(table_add(&ties->doubts, other, doubt));
    timeout_start(doubt->verdict, DOUBT_MS);
}

/* A node tells its hub of its own ranks directly, so the hub need not doubt. */
static void on_lost(void *owner, const struct loss *loss)
{
    struct tie *tie = owner;
    struct ties *ties = tie->ties;
    struct cluster *cluster = ties->cluster;
    uint32_t other = tie->node;
    tie_free(tie);
    if (loss->silent && other < cluster->node)
        ties->width = MIN(ties->width * WIDENING, cluster->nodes);
    ties_stir(ties);
    if (!node_is_worth_a_call(ties, other) || (!loss->connected && cluster->sites[other].ties))
        return;
    if (loss->silent || (loss->connected && other > cluster->node))
        cluster_lose(cluster, other, loss->why, loss->silent);
    else
        doubt_raise(ties, other, loss->why);
}

static void on_silent(void *owner)
{
    const struct tie *tie = owner;
    silence_warn(tie->ties->cluster->comm, tie->node);
}

static const struct channel_handlers handlers = {on_heard, on_lost};

/* Returns whether there is any news from departure `first` on. */
static bool news_pack(const struct cluster *cluster, uint32_t first, bool breach, uint32_t told_failed,
                      struct bundle *bundle)
{
    uint32_t causes[LIMIT_RANKS];
    Ferry__Departures news = FERRY__DEPARTURES__INIT;
    news.n_ranks = news.n_causes = cluster->departure_count - first;
    news.ranks = cluster->departures + first;
    news.causes = causes;
    news.has_breach = breach && cluster->breach;
    news.breach = cluster->breach;
    news.has_horizon = news.has_horizon_word = cluster->comm->horizon.word != 0;
    news.horizon = cluster->comm->horizon.last;
    news.horizon_word = cluster->comm->horizon.word;
    news.has_failed = cluster->comm->horizon.failed_count != told_failed;
    news.failed = (ProtobufCBinaryData){(cluster->comm->ranks + 7) / 8, cluster->comm->horizon.failed};
    if (!news.n_ranks && !news.has_breach && !news.has_failed)
        return false;
    for (size_t at = 0; at < news.n_ranks; at++)
        causes[at] = cluster->gone[news.ranks[at]];
    bundle_add(bundle, DISPATCH(DEPARTURES, departures, &news));
    return true;
}

/* Without a caller's greeting and socket, it calls. */
static void tie_open(struct ties *ties, uint32_t other, const Ferry__Greeting *greeting, int socket)
{
    struct cluster *cluster = ties->cluster;
    struct summons summons = cluster_summons(cluster, other, FERRY__GREETING__PURPOSE__TIE);
    struct tie *tie = must_alloc(sizeof *tie);
    *tie = (struct tie){.ties = ties, .node = other};
    tie->channel = greeting ? channel_adopt(socket, greeting, &summons.reach, &handlers, tie)
                            : channel_dial(&summons, &handlers, tie);
    channel_warn_of_silence(tie->channel, on_silent);
    LIST_INSERT_HEAD(&ties->list, tie, link);
    cluster->sites[other].ties++;

    struct bundle bundle = {0};
    if (news_pack(cluster, 0, true, 0, &bundle))
        channel_send_bundle(tie->channel, &bundle);
    bundle_free(&bundle);
}

static void on_roll_call(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct ties *ties = argument;
    const struct cluster *cluster = ties->cluster;
    for (uint32_t other = cluster->node + 1; other < cluster->nodes; other++)
        if (node_is_worth_a_call(ties, other) && !cluster->sites[other].ties)
            tie_open(ties, other, NULL, -1);
}

static void hub_seek(struct ties *ties)
{
    const struct cluster *cluster = ties->cluster;
    uint32_t called = 0;
    for (uint32_t other = 0; other < cluster->node; other++)
        if (cluster->sites[other].ties && !cluster->sites[other].lost)
            return;
    for (uint32_t other = 0; other < cluster->node && called < ties->width; other++) {
        if (node_is_worth_a_call(ties, other)) {
            tie_open(ties, other, NULL, -1);
            called++;
        }
    }
    if ((ties->hub = !called))
        event_arm(ties->roll_call, ROLL_CALL_MS);
}

static void news_spread(struct ties *ties)
{
    const struct cluster *cluster = ties->cluster;
    struct bundle bundle = {0};
    if (!cluster->severed && news_pack(cluster, ties->told, !ties->told_breach, ties->told_failed, &bundle))
        ties_send(ties, &bundle);
    bundle_free(&bundle);
    ties->told = cluster->departure_count;
    ties->told_breach = cluster->breach;
    ties->told_failed = cluster->comm->horizon.failed_count;
}

static void on_settle(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct ties *ties = argument;
    struct cluster *cluster = ties->cluster;
    news_spread(ties);
    if (!ties->hub)
        hub_seek(ties);
    for (struct tie *tie = LIST_FIRST(&ties->list), *next; tie; tie = next) {
        next = LIST_NEXT(tie, link);
        if (cluster->sites[tie->node].lost)
            tie_close(tie, !channel_is_connected(tie->channel));
        else if (!cluster->sites[cluster->node].live)
            channel_deliver(tie->channel);
    }
    if (!cluster->sites[cluster->node].live &&
        (!ties->hub || cluster->departure_count == cluster->comm->ranks))
        cluster_free(cluster);
}

struct ties *ties_new(struct cluster *cluster)
{
    struct ties *ties = must_alloc(sizeof *ties);
    *ties = (struct ties){.cluster = cluster,
                          .settling = must_event(-1, 0, on_settle, ties),
                          .roll_call = must_event(-1, 0, on_roll_call, ties),
                          .width = 1};
    return ties;
}

void ties_start(struct ties *ties)
{
    hub_seek(ties);
}

void ties_free(struct ties *ties)
{
    for (struct tie *tie = LIST_FIRST(&ties->list), *next; tie; tie = next) {
        next = LIST_NEXT(tie, link);
        tie_close(tie, false);
    }
    struct doubt *doubt;
    TABLE_EACH (&ties->doubts, doubt)
        doubt_free(doubt);
    table_free(&ties->doubts);
    event_free(ties->settling);
    event_free(ties->roll_call);
    free(ties);
}

/* The caller missed the news that this node's ranks have gone, because the hub failed just then. */
static void farewell_repeat(const struct comm *comm, const Ferry__Greeting *greeting, int socket)
{
    uint32_t ranks[LIMIT_LOCAL_RANKS], causes[LIMIT_LOCAL_RANKS];
    Ferry__Departures news = FERRY__DEPARTURES__INIT;
    news.n_ranks = news.n_causes = comm->size;
    news.ranks = ranks;
    news.causes = causes;
    for (uint32_t seat = 0; seat < comm->size; seat++) {
        ranks[seat] = comm->seats[seat].rank;
        causes[seat] = cause_abroad(comm->seats[seat].departure);
    }
    struct channel *channel = channel_adopt(socket, greeting, &comm->reach, NULL, NULL);
    channel_send(channel, DISPATCH(DEPARTURES, departures, &news));
    channel_close(channel, false);
}

void ties_admit(struct comm *comm, const Ferry__Greeting *greeting, int socket)
{
    if (comm->cluster) {
        tie_open(comm->cluster->ties, greeting->node, greeting, socket);
        ties_stir(comm->cluster->ties);
    } else {
        farewell_repeat(comm, greeting, socket);
    }
}
