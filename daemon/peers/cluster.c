/* Keeps the map of a communicator's nodes, and tells this node's ranks of departures from the others. */
#include "daemon/peers/cluster.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/exchange.h"
#include "daemon/peers/gather.h"
#include "daemon/peers/ties.h"
#include "daemon/rma/rma.h"
#include "ipc/log.h"

static_assert(LIMIT_RANKS <= STATUS_MAX_RANKS, "a status page has room for every rank");

static struct cluster *cluster_new(struct comm *comm, uint32_t nodes, uint32_t own)
{
    struct cluster *cluster = comm->cluster = must_alloc(sizeof *cluster);
    *cluster = (struct cluster){.comm = comm,
                                .node = own,
                                .nodes = nodes,
                                .sites = must_alloc(nodes * sizeof *cluster->sites),
                                .node_of = must_alloc(comm->ranks * sizeof *cluster->node_of),
                                .pids = must_alloc(comm->ranks * sizeof *cluster->pids),
                                .gone = must_alloc(comm->ranks),
                                .departures = must_alloc(comm->ranks * sizeof *cluster->departures)};
    cluster->gather = gather_new();
    cluster->ties = ties_new(cluster);
    return cluster;
}

void cluster_start(struct comm *comm, Ferry__Site *const *sites, size_t count, uint32_t own)
{
    struct cluster *cluster = cluster_new(comm, (uint32_t)count, own);
    for (uint32_t index = 0; index < count; index++) {
        const Ferry__Site *site = sites[index];
        cluster->sites[index] = (struct site){.identity = site->identity,
                                              .address = address_read(site->address),
                                              .host = must_copy(site->host, LIMIT_NAME_BYTES),
                                              .live = (uint32_t)site->n_seats};
        for (size_t at = 0; at < site->n_seats; at++) {
            cluster->node_of[site->seats[at]->rank] = index;
            cluster->pids[site->seats[at]->rank] = site->seats[at]->pid;
        }
    }
    ties_start(cluster->ties);
}

void cluster_free(struct cluster *cluster)
{
    if (!cluster)
        return;
    cluster->comm->cluster = NULL;
    ties_free(cluster->ties);
    gather_free(cluster->gather);
    for (uint32_t index = 0; index < cluster->nodes; index++)
        free(cluster->sites[index].host);
    free(cluster->sites);
    free(cluster->node_of);
    free(cluster->pids);
    free(cluster->gone);
    free(cluster->departures);
    free(cluster->blame);
    free(cluster);
}

struct summons cluster_summons(const struct cluster *cluster, uint32_t callee,
                               Ferry__Greeting__Purpose purpose)
{
    const struct comm *comm = cluster->comm;
    struct summons summons = {.purpose = purpose,
                              .address = cluster->sites[callee].address,
                              .callee = cluster->sites[callee].identity,
                              .alias = comm->alias,
                              .node = cluster->node,
                              .reach = comm->reach,
                              .timeout_ms = comm->reach.peer_ms};
    memcpy(summons.secret, comm->key, sizeof summons.secret);
    return summons;
}

static bool comm_spans_for(const struct comm *comm, uid_t uid)
{
    return comm->cluster && !comm->cluster->error && comm->reach.uid == uid;
}

bool clusters_use_address(uid_t uid, struct address address)
{
    const struct comm *comm;
    TAILQ_FOREACH (comm, &comms, link)
        if (comm_spans_for(comm, uid) && comm->reach.address.family == address.family &&
            memcmp(comm->reach.address.ip, address.ip, sizeof address.ip) == 0)
            return true;
    return false;
}

bool clusters_reach_daemon(uid_t uid, uint64_t identity)
{
    const struct comm *comm;
    TAILQ_FOREACH (comm, &comms, link)
        for (uint32_t index = 0; comm_spans_for(comm, uid) && index < comm->cluster->nodes; index++)
            if (comm->cluster->sites[index].identity == identity && comm->cluster->sites[index].live)
                return true;
    return false;
}

/* Status pages. */

static void error_write(const struct member *member, uint64_t word)
{
    __atomic_compare_exchange_n(&member->status->error, &(uint64_t){0}, word, false, __ATOMIC_RELEASE,
                                __ATOMIC_RELAXED);
}

static void departure_write(const struct member *member, uint32_t rank, enum failure_cause cause)
{
    uint64_t how = cause == FAILURE_PEER_ABORTED ? REMOTE_ABORTED
                   : cause == FAILURE_PEER_LEFT  ? REMOTE_LEFT
                                                 : REMOTE_DIED;
    __atomic_fetch_or(STATUS_REMOTE_DEPARTURES(member->status) + rank / 32, how << rank % 32 * 2,
                      __ATOMIC_RELEASE);
}

void cluster_brief(const struct cluster *cluster, const struct member *member)
{
    if (cluster->error)
        error_write(member, cluster->error);
    for (uint32_t at = 0; at < cluster->departure_count; at++) {
        uint32_t rank = cluster->departures[at];
        if (cluster->node_of[rank] != cluster->node)
            departure_write(member, rank, cluster->gone[rank]);
    }
}

static void cluster_fail(struct cluster *cluster, enum failure_cause cause, uint32_t rank)
{
    const struct member *member;
    if (cluster->error)
        return;
    cluster->error = FAILURE_WORD(cause, rank);
    COMM_EACH_MEMBER (cluster->comm, member)
        error_write(member, cluster->error);
}

/* Departures. */

enum failure_cause cause_abroad(enum failure_cause cause)
{
    return cause == FAILURE_ABORTED ? FAILURE_PEER_ABORTED
           : cause == FAILURE_DIED  ? FAILURE_PEER_DIED
                                    : FAILURE_PEER_LEFT;
}

static enum failure_cause cause_at_home(enum failure_cause cause)
{
    return cause == FAILURE_PEER_ABORTED ? FAILURE_ABORTED
           : cause == FAILURE_PEER_LEFT  ? FAILURE_NONE
                                         : FAILURE_DIED;
}

static void departure_record(struct cluster *cluster, uint32_t rank, enum failure_cause cause)
{
    cluster->gone[rank] = (uint8_t)cause;
    cluster->sites[cluster->node_of[rank]].live--;
    cluster->departures[cluster->departure_count++] = rank;
    ties_stir(cluster->ties);
}

void cluster_note_departure(struct cluster *cluster, uint32_t rank, enum failure_cause cause)
{
    if (!cluster->gone[rank] && !rma_is_delivering(cluster->comm, rank))
        departure_record(cluster, rank, cause_abroad(cause));
}

/* A rank that failed is to blame rather than one that left, or aborted, because of that. */
static void blame_assign(struct cluster *cluster, uint32_t rank, enum failure_cause cause, const char *why)
{
    static const char *const deeds[] = {
        [FAILURE_PEER_ABORTED] = "aborted",
        [FAILURE_PEER_DIED] = "died",
        [FAILURE_PEER_LEFT] = "left",
        [FAILURE_UNREACHABLE] = "cannot be reached",
        [FAILURE_DAEMON_LOST] = "lost its daemon",
    };
    enum failure_cause gravity = cause_at_home(cause);
    if (cluster->blame && gravity <= cluster->blamed)
        return;
    free(cluster->blame);
    cluster->blamed = gravity;
    cluster->blame =
        must_format("rank %u (host %s, pid %d) %s%s%s", rank, cluster->sites[cluster->node_of[rank]].host,
                    cluster->pids[rank], deeds[cause], why ? ": " : "", why ? why : "");
}

/* The error word comes first, or an executor would put the loss of a node down to its ranks' death. */
static void departure_take(struct cluster *cluster, uint32_t rank, enum failure_cause cause, const char *why)
{
    struct comm *comm = cluster->comm;
    struct site *site = &cluster->sites[cluster->node_of[rank]];
    bool cut_off = cause >= FAILURE_UNREACHABLE, first = cut_off && !site->lost;
    const struct member *member;
    departure_record(cluster, rank, cause);
    blame_assign(cluster, rank, cause, why);
    site->lost |= cut_off;
    if (cut_off)
        cluster_fail(cluster, cause, rank);
    COMM_EACH_MEMBER (comm, member)
        departure_write(member, rank, cause);
    if (rma_serves(comm) && first)
        rma_unreachable(comm, cluster->node_of[rank], why ? why : "another node has lost touch with it");
    else if (rma_serves(comm) && !cut_off)
        rma_note_departure(comm, rank, cause_at_home(cause));
}

void cluster_lose(struct cluster *cluster, uint32_t lost, const char *why, bool silent)
{
    const struct site *site = &cluster->sites[lost];
    if (!site->live)
        return;
    log_warn("communicator %016" PRIx64 " has lost host %s at %s: %s", cluster->comm->id, site->host,
             address_text(site->address).text, why);
    for (uint32_t rank = 0; rank < cluster->comm->ranks; rank++)
        if (cluster->node_of[rank] == lost && !cluster->gone[rank])
            departure_take(cluster, rank, silent ? FAILURE_UNREACHABLE : FAILURE_DAEMON_LOST, why);
    exchange_advance(cluster->comm);
}

static void cluster_sever(struct cluster *cluster, enum failure_cause cause, const char *why)
{
    cluster->severed = true;
    for (uint32_t rank = 0; rank < cluster->comm->ranks; rank++)
        if (cluster->node_of[rank] != cluster->node && !cluster->gone[rank])
            departure_take(cluster, rank, cause, why);
    free(cluster->blame);
    cluster->blame =
        must_format("host %s is cut off from the communicator's other nodes: %s", node.host, why);
}

/* No client keeps what the other nodes were, so one site stands for them all. */
void cluster_start_severed(struct comm *comm)
{
    struct cluster *cluster = cluster_new(comm, 2, 0);
    cluster->sites[0] = (struct site){.host = must_copy(node.host, LIMIT_NAME_BYTES), .live = comm->size};
    cluster->sites[1] = (struct site){.host = must_copy("", 1), .live = comm->ranks - comm->size};
    for (uint32_t rank = 0; rank < comm->ranks; rank++)
        cluster->node_of[rank] = 1;
    for (uint32_t seat = 0; seat < comm->size; seat++)
        cluster->node_of[comm->seats[seat].rank] = 0;
    cluster_fail(cluster, FAILURE_DAEMON_LOST, comm->seats[0].rank);
    cluster_sever(cluster, FAILURE_DAEMON_LOST, "its daemon was restarted");
}

/* Other causes stay where they are. The word of a mismatch would keep other ranks from its details. */
void cluster_note_breach(struct cluster *cluster, uint64_t word)
{
    uint32_t cause = FAILURE_CAUSE(word), rank = FAILURE_RANK(word);
    if (cluster->breach || cause < FAILURE_PEER_ABORTED || cause > FAILURE_UNREACHABLE ||
        rank >= cluster->comm->ranks)
        return;
    cluster->breach = word;
    cluster_fail(cluster, cause, rank);
    blame_assign(cluster, rank, cause, NULL);
    ties_stir(cluster->ties);
    exchange_advance(cluster->comm);
}

const char *cluster_hear(struct cluster *cluster, const Ferry__Departures *departures)
{
    uint32_t ranks = cluster->comm->ranks;
    for (size_t at = 0; at < departures->n_ranks; at++)
        if (departures->ranks[at] >= ranks)
            return "it told of a rank that does not exist";
    for (size_t at = 0; at < departures->n_ranks; at++) {
        uint32_t rank = departures->ranks[at];
        if (cluster->gone[rank])
            continue;
        if (cluster->node_of[rank] != cluster->node)
            departure_take(cluster, rank, departures->causes[at], NULL);
        else if (!cluster->severed)
            cluster_sever(cluster, FAILURE_UNREACHABLE, "they had given it up as silent");
    }
    if (departures->has_horizon && horizon_word_is_valid(departures->horizon_word, ranks))
        horizon_lower(cluster->comm, departures->horizon, departures->horizon_word);
    for (uint32_t rank = 0; rank < ranks && rank / 8 < departures->failed.len; rank++)
        if (departures->failed.data[rank / 8] >> rank % 8 & 1)
            horizon_note_failed(cluster->comm, rank);
    if (departures->has_breach)
        cluster_note_breach(cluster, departures->breach);
    exchange_advance(cluster->comm);
    return NULL;
}
