/* Admits ranks to a communicator, forms or fails it, and rebuilds it after a daemon restart. */
#include "daemon/bootstrap/join.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "daemon/base/secret.h"
#include "daemon/bootstrap/membership.h"
#include "daemon/bootstrap/rank_table.h"
#include "daemon/bootstrap/resume.h"
#include "daemon/bootstrap/root.h"
#include "daemon/bootstrap/shared_node.h"
#include "daemon/bootstrap/unique_id.h"
#include "daemon/cluster/allgather.h"
#include "daemon/cluster/cluster.h"
#include "ipc/hash.h"
#include "ipc/monotonic.h"

enum {
    ABSENCE_CHECK_MS = 100,
    UNSEEN_ABSENCE_MS = 10000, /* for a rank whose process the daemon cannot see */
};

/* The result of a join: success if `text` is NULL. The receiver frees `text`. */
struct join_result {
    Ferry__Refusal__Kind kind;
    char *text;
};

#define REFUSE(kind, ...) ((struct join_result){FERRY__REFUSAL__KIND__##kind, must_format(__VA_ARGS__)})
#define COMM_FAIL(comm, kind, ...)                                                                           \
    bootstrap_fail(comm, FERRY__REFUSAL__KIND__##kind, must_format(__VA_ARGS__))
#define JOIN_OK ((struct join_result){0})

const char id_already_used[] = "this unique id's communicator has already formed; each needs a new id";
const char secret_must_match[] = "with NCCL_COMM_ID, all ranks must have the same FERRY_COMM_SECRET";

static void joined_send(struct local_rank *local_rank)
{
    struct comm *comm = local_rank->comm;
    if (comm->cluster && !comm->cluster->isolated)
        rank_table_post(local_rank);
    Ferry__Peer peers[LIMIT_LOCAL_RANKS], *list[LIMIT_LOCAL_RANKS];
    for (uint32_t index = 0; index < comm->local_size; index++) {
        list[index] = &peers[index];
        ferry__peer__init(&peers[index]);
        peers[index].process = comm->slots[index].process;
        peers[index].pid = comm->slots[index].pid;
        peers[index].started = comm->slots[index].started;
        peers[index].host = node.host;
        peers[index].rank = comm->slots[index].rank;
        peers[index].home = home_of(comm, peers[index].rank);
        peers[index].has_home = peers[index].home.len != 0;
    }
    Ferry__LocalGroup local_group = FERRY__LOCAL_GROUP__INIT;
    local_group.key = (ProtobufCBinaryData){sizeof comm->key, comm->key};
    local_group.has_salt = true;
    local_group.salt = (ProtobufCBinaryData){sizeof comm->salt, comm->salt};
    local_group.n_peers = comm->local_size;
    local_group.peers = list;
    Ferry__Joined joined = FERRY__JOINED__INIT;
    joined.member_id = local_rank->id;
    joined.local_group = &local_group;
    client_reply(local_rank->client, NOTIFICATION(JOINED, joined, &joined));
}

void join_note_multi_node(const struct local_rank *local_rank)
{
    Ferry__NodeTable empty = FERRY__NODE_TABLE__INIT;
    empty.member_id = local_rank->id;
    client_reply(local_rank->client, NOTIFICATION(NODE_TABLE, node_table, &empty));
}

/* Marks the communicator formed. A waiting rank that has no slot among these came too late. */
static void comm_set_final_slots(struct comm *comm, struct rank_slot *slots, uint32_t size)
{
    struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (comm, local_rank) {
        const struct rank_slot *now = &comm->slots[local_rank->slot];
        uint32_t at = 0;
        while (at < size && (slots[at].rank != now->rank || slots[at].process != now->process))
            at++;
        if (at < size) {
            slots[at] = *now;
        } else {
            client_refuse(local_rank->client, local_rank->id, FERRY__REFUSAL__KIND__USAGE, id_already_used);
            local_rank_free(local_rank);
        }
    }
    comm->local_size = size;
    for (uint32_t at = 0; at < size; at++) {
        comm->slots[at] = slots[at];
        if (slots[at].local_rank)
            slots[at].local_rank->slot = at;
    }
    comm->formed = true;
}

/* Cleans up once the communicator has formed or failed. */
static void join_finish(struct comm *comm)
{
    spare_ids_withdraw(comm);
    id_update(comm);
    handshakes_resume(comm->alias);
}

static void absences_check(int fd, short what, void *argument);

static void absences_watch(void)
{
    static struct event *timer;
    timer_ensure(&timer, absences_check, ABSENCE_CHECK_MS);
}

/* If the last daemon had reported this node's ranks, the table may come before all of them are back. */
void bootstrap_form(struct comm *comm, Ferry__NodeInfo *const *nodes, size_t count, const uint8_t *salt)
{
    struct rank_slot slots[LIMIT_LOCAL_RANKS];
    uint32_t own = (uint32_t)count; /* stays so if this node has no rank */
    for (uint32_t index = 0; comm->local_size && index < count; index++)
        for (size_t at = 0; at < nodes[index]->n_ranks; at++)
            if (nodes[index]->ranks[at]->rank == comm->slots[0].rank)
                own = index;
    uint32_t size = own < count ? (uint32_t)nodes[own]->n_ranks : 0;
    for (uint32_t at = 0; at < size; at++) {
        const Ferry__RankInfo *info = nodes[own]->ranks[at];
        slots[at] = (struct rank_slot){.rank = info->rank, .process = info->process, .pid = info->pid};
    }
    comm_set_final_slots(comm, slots, size);
    if ((comm->resumed = comm->present < size))
        absences_watch();
    if (size)
        homes_keep(comm, nodes, count);
    memcpy(comm->salt, salt, sizeof comm->salt);
    secret_hmac(comm->secret, LABEL_KEY, salt, PROTOCOL_SECRET_BYTES, comm->key);
    if (size && count > 1)
        cluster_start(comm, nodes, count, own);
    struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (comm, local_rank)
        joined_send(local_rank);
    join_finish(comm);
}

void bootstrap_fail(struct comm *comm, Ferry__Refusal__Kind kind, char *text)
{
    struct local_rank *local_rank;
    comm->failure = text;
    comm->failure_kind = kind;
    COMM_EACH_LOCAL_RANK (comm, local_rank) {
        client_refuse(local_rank->client, local_rank->id, kind, text);
        local_rank_free(local_rank);
    }
    root_end(comm);
    root_client_end(comm);
    join_finish(comm);
}

/* Reconnecting after a daemon restart. */

/* Clients supply the value, and a departure has only these three causes. */
static enum failure_cause departure_clamp(uint32_t recorded)
{
    return recorded < FAILURE_DIED ? (enum failure_cause)recorded : FAILURE_DIED;
}

/*
 * A rank that has not reconnected may only be stopped. After their first allgather, its local peers know
 * whether it has exited, and record that in their status pages. Before that there is only its pid, which may
 * belong to another namespace. Across nodes, a live rank may also have given up a join that was not answered.
 * Once its local peers have left, there is again only its pid, and other nodes still wait for the news.
 */
static bool slot_is_gone(struct comm *comm, uint32_t index, enum failure_cause *cause)
{
    const struct rank_slot *slot = &comm->slots[index];
    const struct local_rank *local_rank;
    *cause = FAILURE_DIED;
    COMM_EACH_LOCAL_RANK (comm, local_rank) {
        if (!(__atomic_load_n(&local_rank->status->departed, __ATOMIC_ACQUIRE) >> index & 1))
            continue;
        *cause = departure_clamp(__atomic_load_n(&local_rank->status->departures[index], __ATOMIC_RELAXED));
        return true;
    }
    if (comm->round && comm->present)
        return false;
    int64_t absent_ms = stopwatch_read(&comm->absence);
    bool has_ended =
        slot->started ? process_started(slot->pid) != slot->started : absent_ms > UNSEEN_ABSENCE_MS;
    if (comm->round)
        return has_ended && absent_ms > comm->peer_config.restart_ms;
    if (has_ended)
        return true;
    *cause = FAILURE_ABORTED;
    return comm->cluster && absent_ms > comm->peer_config.restart_ms;
}

static void absences_check(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct comm *comm;
    TABLE_EACH (&comms_by_alias, comm)
        for (uint32_t index = 0; comm->formed && (comm->present || comm->cluster) && index < comm->local_size;
             index++) {
            if (comm->slots[index].state != FERRY__RANK_REPORT__STATE__AWAITED)
                continue;
            enum failure_cause cause;
            if (slot_is_gone(comm, index, &cause))
                slot_mark_gone(comm, index, cause);
            else
                event_arm(argument, ABSENCE_CHECK_MS);
        }
}

static bool local_group_is_valid(const Ferry__LocalGroup *local_group, uint32_t ranks)
{
    if (local_group->key.len != PROTOCOL_SECRET_BYTES || !local_group->n_peers ||
        local_group->n_peers > LIMIT_LOCAL_RANKS)
        return false;
    for (uint32_t at = 0; at < local_group->n_peers; at++)
        if (local_group->peers[at]->rank >= ranks ||
            (at && local_group->peers[at]->rank <= local_group->peers[at - 1]->rank))
            return false;
    return true;
}

/* Rebuilds a formed communicator. Ranks may wait here if the last daemon exited before replying to all. */
static void local_group_adopt(struct comm *comm, const struct client *client, const Ferry__Join *join,
                              int state_fd)
{
    const Ferry__LocalGroup *local_group = join->local_group;
    struct rank_slot slots[LIMIT_LOCAL_RANKS];
    for (uint32_t at = 0; at < local_group->n_peers; at++) {
        const Ferry__Peer *peer = local_group->peers[at];
        slots[at] = (struct rank_slot){
            .rank = peer->rank, .process = peer->process, .pid = peer->pid, .started = peer->started};
    }
    comm_set_final_slots(comm, slots, (uint32_t)local_group->n_peers);
    comm->resumed = true;
    root_end(comm);
    root_client_end(comm);
    comm->ranks = join->ranks;
    comm->is_root = join->node == node.identity;
    if (local_group->salt.len == sizeof comm->salt)
        memcpy(comm->salt, local_group->salt.data, sizeof comm->salt);
    memcpy(comm->key, local_group->key.data, sizeof comm->key);
    if (comm->local_size < comm->ranks)
        cluster_resume(comm, client, join, state_fd);
    struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (comm, local_rank)
        joined_send(local_rank);
    join_finish(comm);
}

static void local_group_merge(struct comm *comm, const Ferry__Join *join)
{
    allgather_resume(comm, join->allgathers);
    for (uint32_t index = 0; index < comm->local_size; index++) {
        const Ferry__Peer *peer = join->local_group->peers[index];
        if (peer->has_departure && comm->slots[index].state == FERRY__RANK_REPORT__STATE__AWAITED)
            slot_mark_gone(comm, index, departure_clamp(peer->departure));
    }
    absences_watch();
}

/* Joining. */

static struct comm *comm_for_join(const struct client *client, const Ferry__Join *join, int state_fd)
{
    struct comm *comm = comm_get(join->comm, join->secret.data, client->account.uid);
    if (comm && !comm->formed && join->local_group &&
        (comm->failure || (comm->ranks && comm->ranks != join->ranks))) {
        if (!comm->failure)
            COMM_FAIL(comm, USAGE, "%s", id_already_used);
        comm_free(comm);
        comm = comm_new(join->comm, join->secret.data, client->account.uid);
    }
    if (!comm || comm->formed)
        return comm;
    if (!comm->local_size)
        comm->job = hash_word(join->has_job ? join->job : join->comm, client->account.uid);
    if (join->local_group)
        local_group_adopt(comm, client, join, state_fd);
    return comm;
}

/* Returns the rank's slot, or local_size if it has none. */
static uint32_t slot_find(const struct comm *comm, uint32_t rank)
{
    uint32_t at = 0;
    while (at < comm->local_size && comm->slots[at].rank != rank)
        at++;
    return at;
}

static struct join_result formed_check(const struct comm *comm, const struct client *client,
                                       const Ferry__Join *join)
{
    uint32_t at = slot_find(comm, join->rank);
    const struct rank_slot *slot =
        comm->ranks == join->ranks && at < comm->local_size ? &comm->slots[at] : NULL;
    if (slot && slot->state == FERRY__RANK_REPORT__STATE__AWAITED && slot->process == client->process &&
        (!join->local_group || (join->local_group->n_peers == comm->local_size &&
                                secrets_equal(comm->key, join->local_group->key.data))))
        return JOIN_OK;
    if (join->local_group)
        return REFUSE(REMOTE, "the other ranks have been told that rank %u is gone", join->rank);
    return REFUSE(USAGE, "%s", id_already_used);
}

static struct join_result forming_check(struct comm *comm, const struct client *client,
                                        const Ferry__Join *join)
{
    struct local_rank *other;
    COMM_EACH_LOCAL_RANK (comm, other) {
        uint32_t rank = global_rank(other);
        if (comm->ranks != join->ranks)
            COMM_FAIL(comm, USAGE,
                      "ranks disagree on nranks: rank %u (pid %d) says %u, and rank %u (pid %d) says %u",
                      rank, other->client->pid, comm->ranks, join->rank, client->pid, join->ranks);
        else if (rank == join->rank)
            COMM_FAIL(comm, USAGE, "rank %u was taken twice, by pid %d and by pid %d", join->rank,
                      other->client->pid, client->pid);
    }
    if (!comm->failure && comm->local_size == LIMIT_LOCAL_RANKS)
        COMM_FAIL(comm, USAGE, "a communicator may have at most %d ranks on one node", LIMIT_LOCAL_RANKS);
    return comm->failure ? (struct join_result){comm->failure_kind, must_format("%s", comm->failure)}
                         : JOIN_OK;
}

/*
 * Listens, and connects to the root if that is another node. The node's first rank chooses the address. A
 * root that cannot listen still serves a job on one node. Another node that cannot listen still connects, to
 * report the failure.
 */
static struct join_result network_prepare(struct comm *comm, const struct client *client,
                                          const Ferry__Join *join)
{
    struct address root = address_read(join->root);
    bool is_root = join->node == node.identity, bad_settings;
    if (is_root ? comm->root_client != NULL : comm->is_root || comm->bootstrap_root)
        return REFUSE(USAGE, "the unique id is damaged: this node's ranks disagree on its root");
    if ((is_root && (!root.family || !join->options)) || (join->guest && comm->local_size))
        return JOIN_OK;
    if (!root.family || !join->options)
        return REFUSE(USAGE, "the unique id was made on another node, or under another NCCL_HOSTID, "
                             "FERRY_RUNTIME_DIR or job, by a daemon that could not listen on the network; "
                             "with NCCL_DEBUG=WARN, ncclGetUniqueId says why");
    struct peer_config config;
    struct peer_listener *listener = NULL;
    char *errmsg = peer_listen(join->options, client->account.uid, is_root ? root : (struct address){0},
                               &config, &listener, &bad_settings);
    if (!comm->local_size && (!errmsg || !comm->peer_config.address.family)) {
        comm->peer_config = config;
        id_set_listener(comm, listener);
    } else {
        peer_listener_release(listener);
    }
    if (is_root && !comm->is_root) {
        comm->is_root = true;
        handshakes_resume(comm->alias);
    }
    if (!is_root)
        root_client_open(comm, join);
    if (errmsg && (bad_settings || !is_root))
        return (struct join_result){bad_settings ? FERRY__REFUSAL__KIND__USAGE : FERRY__REFUSAL__KIND__SYSTEM,
                                    errmsg};
    free(errmsg);
    return JOIN_OK;
}

static struct join_result status_map(struct client *client, const struct frame_fds *fds,
                                     struct status_page **status)
{
    const char *refusal =
        fds->lost ? accounts_out_of_descriptors() : account_charge(&client->account, RESOURCE_RANKS, 1);
    if (refusal)
        return REFUSE(SYSTEM, "%s", refusal);
    if ((*status = sealed_map(fds->list[0], STATUS_PAGE_BYTES, true)))
        return JOIN_OK;
    account_refund(&client->account, RESOURCE_RANKS, 1);
    if (errno == EINVAL)
        return REFUSE(SYSTEM, "the status page is not a memfd of %d bytes sealed against shrinking",
                      STATUS_PAGE_BYTES);
    return REFUSE(SYSTEM, "the daemon cannot map the status page: %m");
}

static struct join_result slot_take(struct comm *comm, struct client *client, const Ferry__Join *join,
                                    const struct frame_fds *fds)
{
    struct status_page *status = NULL;
    struct join_result result = comm->formed ? JOIN_OK : network_prepare(comm, client, join);
    if (!result.text)
        result = status_map(client, fds, &status);
    if (result.text) {
        if (!comm->formed)
            COMM_FAIL(comm, REMOTE, "rank %u (host %s, pid %d) could not join: %s", join->rank, node.host,
                      client->pid, result.text);
        return result;
    }
    struct local_rank *local_rank = local_rank_new(client, comm, slot_find(comm, join->rank), join, status);
    if (!comm->formed)
        spare_ids_watch(comm, join);
    if (join->local_group)
        local_group_merge(comm, join);
    else if (comm->formed)
        joined_send(local_rank);
    else if (comm->root_client)
        root_client_add_rank(local_rank);
    else
        root_add_local_rank(local_rank, join->ranks);
    return JOIN_OK;
}

static struct join_result join_admit(struct client *client, const Ferry__Join *join,
                                     const struct frame_fds *fds)
{
    if (join->ranks > LIMIT_RANKS)
        return REFUSE(USAGE, "nranks is %u, and a communicator may have at most %d ranks", join->ranks,
                      LIMIT_RANKS);
    if (join->guest && !comm_find(comm_alias(join->comm, join->secret.data)))
        return REFUSE(REMOTE, "the daemon of another job on this node was lost before all ranks had joined");
    if (join->fetched && join->node == node.identity && !comm_find(comm_alias(join->comm, join->secret.data)))
        return REFUSE(USAGE, "rank 0's daemon does not know the communicator; %s", secret_must_match);
    int state_fd = join->has_state_size && !fds->lost ? fds->list[fds->count - 1] : -1;
    struct comm *comm = comm_for_join(client, join, state_fd);
    if (!comm)
        return REFUSE(USAGE, "the unique id is damaged");
    if (!comm->formed)
        id_note_join(comm, join);
    struct join_result result =
        comm->formed ? formed_check(comm, client, join) : forming_check(comm, client, join);
    if (result.text)
        return result;
    if (comm->resumed && comm->cluster)
        cluster_resume(comm, client, join, state_fd);
    if (!join->leave)
        return slot_take(comm, client, join, fds);
    local_group_merge(comm, join);
    slot_mark_gone(comm, slot_find(comm, join->rank), join->leave->aborted ? FAILURE_ABORTED : FAILURE_NONE);
    return JOIN_OK;
}

const char *bootstrap_serve_join(struct client *client, const Ferry__Join *join, struct frame_fds *fds)
{
    const Ferry__LocalGroup *local_group = join->local_group;
    if (!join->member_id || table_find(&client->local_ranks, join->member_id) ||
        table_find(&client->guests, join->member_id))
        return "a join with a rank id that is in use";
    if (join->rank >= join->ranks || join->secret.len != PROTOCOL_SECRET_BYTES)
        return "a join with a bad rank or secret";
    if (local_group ? !local_group_is_valid(local_group, join->ranks) : !!join->leave)
        return "a join with a bad local group (1 to 64 ranks, in order)";
    for (size_t at = 0; at < join->n_spares; at++)
        if (at == PROTOCOL_SPARE_IDS || join->spares[at]->secret.len != PROTOCOL_SECRET_BYTES)
            return "a join with more than 2 spare ids, or a bad one";
    if (!fds->lost && fds->count < (size_t)!join->leave + (join->has_state_size != 0))
        return "a join without a status page, or without its state";

    struct join_result result = join_admit(client, join, fds);
    if (join->leave)
        client_reply(client, NOTIFICATION(LEFT, left, join->member_id));
    else if (result.text)
        client_refuse(client, join->member_id, result.kind, result.text);
    free(result.text);
    return NULL;
}
