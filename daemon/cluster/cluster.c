/* Tracks a communicator's nodes, and reports remote ranks' departures to the local ranks. */
#include "daemon/cluster/cluster.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/cluster/allgather.h"
#include "daemon/cluster/control_links.h"
#include "daemon/cluster/fail_seq.h"
#include "ipc/log.h"
#include "ipc/status_departure.h"
#include "ipc/status_detail.h"

static_assert(LIMIT_RANKS <= STATUS_MAX_RANKS, "a status page has room for every rank");

struct cluster_events cluster_events;

static struct cluster *cluster_new(struct comm *comm, uint32_t nodes, uint32_t own)
{
    struct cluster *cluster = comm->cluster = must_alloc(sizeof *cluster);
    struct tree_path path = tree_path(nodes, own);
    *cluster = (struct cluster){.comm = comm,
                                .node = own,
                                .nodes = nodes,
                                .node_info = must_alloc(nodes * sizeof *cluster->node_info),
                                .ranks_by_node = must_alloc(comm->ranks * sizeof *cluster->ranks_by_node),
                                .parent = tree_parent(nodes, own),
                                .subtree = path.levels[path.depth],
                                .node_of = must_alloc(comm->ranks * sizeof *cluster->node_of),
                                .pids = must_alloc(comm->ranks * sizeof *cluster->pids),
                                .processes = must_alloc(comm->ranks * sizeof *cluster->processes),
                                .gone = must_alloc(comm->ranks),
                                .departures = must_alloc(comm->ranks * sizeof *cluster->departures),
                                .failures = must_alloc(comm->ranks * sizeof *cluster->failures)};
    cluster->allgather = must_alloc(sizeof *cluster->allgather);
    cluster->control_links = control_links_new(cluster);
    return cluster;
}

/* Call it in the order of nodes, and then of ranks. `next` points into `ranks_by_node`. */
static void rank_place(struct cluster *cluster, uint32_t *next, uint32_t index, uint32_t rank)
{
    struct node_info *node_info = &cluster->node_info[index];
    if (!node_info->size)
        node_info->ranks = next;
    *next = rank;
    node_info->live = ++node_info->size;
    cluster->node_of[rank] = index;
    cluster->subtree_live += cluster_subtree_has(cluster, index);
}

void cluster_start(struct comm *comm, Ferry__NodeInfo *const *nodes, size_t count, uint32_t own)
{
    struct cluster *cluster = cluster_new(comm, (uint32_t)count, own);
    uint32_t *next = cluster->ranks_by_node;
    for (uint32_t index = 0; index < count; index++) {
        const Ferry__NodeInfo *node_info = nodes[index];
        cluster->node_info[index] = (struct node_info){.identity = node_info->identity,
                                                       .address = address_read(node_info->address),
                                                       .alternates = alternates_read(node_info->alternates),
                                                       .host = must_copy(node_info->host, LIMIT_NAME_BYTES)};
        for (size_t at = 0; at < node_info->n_ranks; at++) {
            const Ferry__RankInfo *rank_info = node_info->ranks[at];
            rank_place(cluster, next++, index, rank_info->rank);
            cluster->pids[rank_info->rank] = rank_info->pid;
            cluster->processes[rank_info->rank] = rank_info->process;
        }
    }
    control_links_start(cluster->control_links);
}

void cluster_free(struct cluster *cluster)
{
    if (!cluster)
        return;
    cluster->comm->cluster = NULL;
    control_links_free(cluster->control_links);
    allgather_nodes_free(cluster->allgather);
    for (uint32_t index = 0; index < cluster->nodes; index++)
        free(cluster->node_info[index].host);
    free(cluster->node_info);
    free(cluster->ranks_by_node);
    free(cluster->node_of);
    free(cluster->pids);
    free(cluster->processes);
    free(cluster->gone);
    free(cluster->departures);
    free(cluster->failures);
    free(cluster->error_text);
    free(cluster);
}

struct connect_request cluster_connect_request(const struct cluster *cluster, uint32_t target,
                                               Ferry__PeerHello__Purpose purpose)
{
    const struct comm *comm = cluster->comm;
    struct connect_request request = {.purpose = purpose,
                                      .address = cluster->node_info[target].address,
                                      .alternates = cluster->node_info[target].alternates,
                                      .first_path = cluster->node_info[target].path,
                                      .target = cluster->node_info[target].identity,
                                      .alias = comm->alias,
                                      .node = cluster->node,
                                      .config = comm->peer_config,
                                      .timeout_ms = comm->peer_config.peer_ms};
    memcpy(request.secret, comm->key, sizeof request.secret);
    return request;
}

static bool comm_spans_for(const struct comm *comm, uid_t uid)
{
    return comm->cluster && !comm->cluster->error && comm->peer_config.uid == uid;
}

bool clusters_use_address(uid_t uid, struct address address)
{
    const struct comm *comm;
    TAILQ_FOREACH (comm, &comms, link)
        if (comm_spans_for(comm, uid) && comm->peer_config.address.family == address.family &&
            memcmp(comm->peer_config.address.ip, address.ip, sizeof address.ip) == 0)
            return true;
    return false;
}

void clusters_lose_daemon(uint64_t job, uint64_t identity, const char *why)
{
    const struct comm *comm;
    TAILQ_FOREACH (comm, &comms, link)
        for (uint32_t index = 0; comm->job == job && comm->cluster && index < comm->cluster->nodes; index++)
            if (index != comm->cluster->node && comm->cluster->node_info[index].identity == identity)
                cluster_lose_node(comm->cluster, index, why, true);
}

const struct node_info *clusters_find_daemon(uid_t uid, uint64_t identity)
{
    const struct comm *comm;
    TAILQ_FOREACH (comm, &comms, link)
        for (uint32_t index = 0; comm_spans_for(comm, uid) && index < comm->cluster->nodes; index++)
            if (comm->cluster->node_info[index].identity == identity && comm->cluster->node_info[index].live)
                return &comm->cluster->node_info[index];
    return NULL;
}

/* Status pages. */

static void departure_write(const struct local_rank *local_rank, uint32_t rank, enum failure_cause cause)
{
    uint64_t how = cause == FAILURE_PEER_ABORTED ? REMOTE_ABORTED
                   : cause == FAILURE_PEER_LEFT  ? REMOTE_LEFT
                                                 : REMOTE_DIED;
    __atomic_fetch_or(STATUS_REMOTE_DEPARTURES(local_rank->status) + rank / 32, how << rank % 32 * 2,
                      __ATOMIC_RELEASE);
}

void cluster_replay_failures(const struct cluster *cluster, const struct local_rank *local_rank)
{
    if (cluster->error)
        status_set_error(local_rank->status, cluster->error);
    for (uint32_t at = 0; at < cluster->departure_count; at++) {
        uint32_t rank = cluster->departures[at];
        if (cluster->node_of[rank] != cluster->node)
            departure_write(local_rank, rank, cluster->gone[rank]);
    }
}

static void cluster_fail(struct cluster *cluster, enum failure_cause cause, uint32_t rank)
{
    const struct local_rank *local_rank;
    if (cluster->error)
        return;
    cluster->error = FAILURE_WORD(cause, rank);
    COMM_EACH_LOCAL_RANK (cluster->comm, local_rank)
        status_set_error(local_rank->status, cluster->error);
}

/* Departures. */

static enum failure_cause cause_as_local(enum failure_cause cause)
{
    return cause == FAILURE_PEER_ABORTED ? FAILURE_ABORTED
           : cause == FAILURE_PEER_LEFT  ? FAILURE_NONE
                                         : FAILURE_DIED;
}

static void departure_record(struct cluster *cluster, uint32_t rank, enum failure_cause cause)
{
    cluster->gone[rank] = (uint8_t)cause;
    cluster->node_info[cluster->node_of[rank]].live--;
    cluster->subtree_live -= cluster_subtree_has(cluster, cluster->node_of[rank]);
    cluster->departures[cluster->departure_count++] = rank;
    control_links_schedule(cluster->control_links);
}

void cluster_note_departure(struct cluster *cluster, uint32_t rank, enum failure_cause cause)
{
    if (!cluster->gone[rank] && !cluster_events.is_delivering(cluster->comm, rank))
        departure_record(cluster, rank, failure_cause_remote(cause));
}

/* Keeps the most severe cause, since ranks often leave or abort because another one died. */
static void error_cause_update(struct cluster *cluster, uint32_t rank, enum failure_cause cause,
                               const char *why)
{
    static const char *const verbs[] = {
        [FAILURE_PEER_ABORTED] = "aborted",
        [FAILURE_PEER_DIED] = "died",
        [FAILURE_PEER_LEFT] = "left",
        [FAILURE_UNREACHABLE] = "cannot be reached",
        [FAILURE_DAEMON_LOST] = "lost its daemon",
    };
    enum failure_cause severity = cause_as_local(cause);
    if (cluster->error_text && severity <= cluster->error_cause)
        return;
    free(cluster->error_text);
    cluster->error_cause = severity;
    cluster->error_text =
        must_format("rank %u (host %s, pid %d) %s%s%s", rank, cluster->node_info[cluster->node_of[rank]].host,
                    cluster->pids[rank], verbs[cause], why ? ": " : "", why ? why : "");
}

/* The error word is set first, or an executor would report a lost node as the death of its ranks. */
static void remote_departure_apply(struct cluster *cluster, uint32_t rank, enum failure_cause cause,
                                   const char *why)
{
    struct comm *comm = cluster->comm;
    struct node_info *node_info = &cluster->node_info[cluster->node_of[rank]];
    bool cut_off = cause >= FAILURE_UNREACHABLE, first = cut_off && !node_info->lost;
    const struct local_rank *local_rank;
    departure_record(cluster, rank, cause);
    error_cause_update(cluster, rank, cause, why);
    node_info->lost |= cut_off;
    if (cut_off)
        cluster_fail(cluster, cause, rank);
    COMM_EACH_LOCAL_RANK (comm, local_rank)
        departure_write(local_rank, rank, cause);
    if (cluster_events.is_active(comm) && first)
        cluster_events.unreachable(comm, cluster->node_of[rank],
                                   why ? why : "another node has lost touch with it");
    else if (cluster_events.is_active(comm) && !cut_off)
        cluster_events.rank_gone(comm, rank, cause_as_local(cause));
}

void cluster_lose_node(struct cluster *cluster, uint32_t lost, const char *why, bool silent)
{
    const struct node_info *node_info = &cluster->node_info[lost];
    if (!node_info->live)
        return;
    log_warn("communicator %016" PRIx64 " has lost host %s at %s: %s", cluster->comm->id, node_info->host,
             address_text(node_info->address).text, why);
    for (const uint32_t *rank = node_info->ranks; rank < node_info->ranks + node_info->size; rank++)
        if (!cluster->gone[*rank])
            remote_departure_apply(cluster, *rank, silent ? FAILURE_UNREACHABLE : FAILURE_DAEMON_LOST, why);
    allgather_advance(cluster->comm);
}

static void cluster_isolate(struct cluster *cluster, enum failure_cause cause, const char *why)
{
    cluster->isolated = true;
    for (uint32_t rank = 0; rank < cluster->comm->ranks; rank++)
        if (cluster->node_of[rank] != cluster->node && !cluster->gone[rank])
            remote_departure_apply(cluster, rank, cause, why);
    free(cluster->error_text);
    cluster->error_text =
        must_format("host %s is cut off from the communicator's other nodes: %s", node.host, why);
}

void cluster_refuse(struct cluster *cluster, const char *refusal)
{
    const struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (cluster->comm, local_rank)
        status_detail_write(local_rank->status, refusal);
    cluster_isolate(cluster, FAILURE_UNREACHABLE, refusal);
    allgather_advance(cluster->comm);
}

void cluster_restore_departures(struct cluster *cluster, ProtobufCBinaryData departures)
{
    for (uint32_t rank = 0; rank < cluster->comm->ranks && rank / 4 < departures.len; rank++) {
        uint32_t how = departures.data[rank / 4] >> rank % 4 * 2 & 3;
        if (how && cluster->node_of[rank] != cluster->node)
            remote_departure_apply(cluster, rank, FAILURE_PEER_ABORTED + how - REMOTE_ABORTED, NULL);
    }
}

/* One entry stands for all other nodes. */
void cluster_start_isolated(struct comm *comm, const char *why)
{
    struct cluster *cluster = cluster_new(comm, 2, 0);
    uint32_t *next = cluster->ranks_by_node;
    cluster->node_info[0].host = must_copy(node.host, LIMIT_NAME_BYTES);
    cluster->node_info[1].host = must_copy("", 1);
    for (uint32_t slot = 0; slot < comm->local_size; slot++)
        rank_place(cluster, next++, 0, comm->slots[slot].rank);
    for (uint32_t rank = 0, slot = 0; rank < comm->ranks; rank++)
        if (slot < comm->local_size && comm->slots[slot].rank == rank)
            slot++;
        else
            rank_place(cluster, next++, 1, rank);
    cluster_fail(cluster, FAILURE_DAEMON_LOST, comm->slots[0].rank);
    cluster_isolate(cluster, FAILURE_DAEMON_LOST, why);
}

/* Other causes are not propagated. A mismatch's error word would hide its details from the other ranks. */
void cluster_note_link_error(struct comm *comm, uint64_t word)
{
    struct cluster *cluster = comm->cluster;
    uint32_t cause = FAILURE_CAUSE(word), rank = FAILURE_RANK(word);
    if (!cluster || cluster->link_error || cause < FAILURE_PEER_ABORTED || cause > FAILURE_DAEMON_LOST ||
        rank >= cluster->comm->ranks)
        return;
    cluster->link_error = word;
    cluster_fail(cluster, cause, rank);
    error_cause_update(cluster, rank, cause, NULL);
    control_links_schedule(cluster->control_links);
    allgather_advance(cluster->comm);
}

const char *cluster_receive_update(struct cluster *cluster, const Ferry__FailureUpdate *update)
{
    uint32_t ranks = cluster->comm->ranks;
    for (size_t at = 0; at < update->n_ranks; at++)
        if (update->ranks[at] >= ranks)
            return "it reported a rank that does not exist";
    for (size_t at = 0; at < update->n_failed; at++)
        if (update->failed[at] >= ranks)
            return "it reported a rank that does not exist";
    for (size_t at = 0; at < update->n_ranks; at++) {
        uint32_t rank = update->ranks[at];
        if (cluster->gone[rank])
            continue;
        if (cluster->node_of[rank] != cluster->node)
            remote_departure_apply(cluster, rank, update->causes[at], NULL);
        else if (!cluster->isolated && (!cluster->comm->resumed || update->causes[at] >= FAILURE_UNREACHABLE))
            cluster_isolate(cluster, FAILURE_UNREACHABLE, "they had given it up as silent");
    }
    if (update->has_last_completable_seq && error_word_is_valid(update->seq_error, ranks))
        fail_seq_lower(cluster->comm, update->last_completable_seq, update->seq_error);
    for (size_t at = 0; at < update->n_failed; at++)
        fail_seq_note_failed(cluster->comm, update->failed[at]);
    if (update->has_link_error)
        cluster_note_link_error(cluster->comm, update->link_error);
    allgather_advance(cluster->comm);
    return NULL;
}
