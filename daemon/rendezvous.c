/* Decides who gets a seat in a communicator. */
#include "daemon/rendezvous.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "daemon/comm.h"
#include "daemon/exchange.h"
#include "daemon/farewell.h"
#include "daemon/peers/cluster.h"
#include "daemon/peers/meeting.h"
#include "daemon/peers/proof.h"
#include "daemon/peers/spare_ids.h"
#include "ipc/hash.h"
#include "ipc/monotonic.h"

enum {
    ABSENCE_CHECK_MS = 100,
    UNSEEN_ABSENCE_MS = 10000, /* for a rank whose process the daemon cannot see */
};

/* An answer to a join. It admits the rank if it has no text, and else owns that. */
struct verdict {
    Ferry__Refusal__Kind kind;
    char *text;
};

#define REFUSE(kind, ...) ((struct verdict){FERRY__REFUSAL__KIND__##kind, must_format(__VA_ARGS__)})
#define ADMIT ((struct verdict){0})

const char id_is_spent[] = "this unique id's communicator has already formed; each needs a new id";
const char secret_must_match[] = "with NCCL_COMM_ID, all ranks must have the same FERRY_COMM_SECRET";

static void member_welcome(const struct member *member)
{
    struct comm *comm = member->comm;
    Ferry__Peer peers[LIMIT_LOCAL_RANKS], *list[LIMIT_LOCAL_RANKS];
    for (uint32_t rank = 0; rank < comm->size; rank++) {
        list[rank] = &peers[rank];
        ferry__peer__init(&peers[rank]);
        peers[rank].process = comm->seats[rank].process;
        peers[rank].pid = comm->seats[rank].pid;
        peers[rank].started = comm->seats[rank].started;
        peers[rank].host = node.host;
        peers[rank].rank = comm->seats[rank].rank;
    }
    Ferry__Roster roster = FERRY__ROSTER__INIT;
    roster.key = (ProtobufCBinaryData){sizeof comm->key, comm->key};
    roster.n_peers = comm->size;
    roster.peers = list;
    Ferry__Joined joined = FERRY__JOINED__INIT;
    joined.member = member->number;
    joined.roster = &roster;
    client_reply(member->client, NOTICE(JOINED, joined, &joined));
}

static void directory_send(const struct member *member, Ferry__Site *const *sites, size_t count)
{
    Ferry__Directory directory = FERRY__DIRECTORY__INIT;
    directory.member = member->number;
    do {
        directory.sites = (Ferry__Site **)sites;
        directory.n_sites = count ? sites_fitting(sites, count) : 0;
        client_reply(member->client, NOTICE(DIRECTORY, directory, &directory));
        count -= directory.n_sites;
    } while (count && (sites += directory.n_sites));
}

void rendezvous_note_spanning(const struct member *member)
{
    directory_send(member, NULL, 0);
}

/* Gives the communicator its seats for good. A waiting rank that is not among them came too late. */
static void comm_reseat(struct comm *comm, struct seat *seats, uint32_t size)
{
    struct member *member;
    COMM_EACH_MEMBER (comm, member) {
        const struct seat *now = &comm->seats[member->rank];
        uint32_t at = 0;
        while (at < size && (seats[at].rank != now->rank || seats[at].process != now->process))
            at++;
        if (at < size) {
            seats[at] = *now;
        } else {
            client_refuse(member->client, member->number, FERRY__REFUSAL__KIND__USAGE, id_is_spent);
            member_free(member);
        }
    }
    comm->size = size;
    for (uint32_t at = 0; at < size; at++) {
        comm->seats[at] = seats[at];
        if (seats[at].member)
            seats[at].member->rank = at;
    }
    comm->formed = true;
}

/* The count, if this node has no rank. */
static uint32_t site_find_own(const struct comm *comm, Ferry__Site *const *sites, size_t count)
{
    for (uint32_t index = 0; comm->size && index < count; index++)
        for (size_t at = 0; at < sites[index]->n_seats; at++)
            if (sites[index]->seats[at]->rank == comm->seats[0].rank)
                return index;
    return (uint32_t)count;
}

/* The communicator has formed or failed. */
static void join_finish(struct comm *comm)
{
    spare_ids_withdraw(comm);
    id_review(comm);
    handshakes_resume(comm->alias);
}

void rendezvous_form(struct comm *comm, Ferry__Site *const *sites, size_t count, const uint8_t *salt)
{
    struct seat seats[LIMIT_LOCAL_RANKS];
    uint32_t own = site_find_own(comm, sites, count), size = own < count ? (uint32_t)sites[own]->n_seats : 0;
    for (uint32_t at = 0; at < size; at++) {
        const Ferry__Seat *seat = sites[own]->seats[at];
        seats[at] = (struct seat){.rank = seat->rank, .process = seat->process, .pid = seat->pid};
    }
    comm_reseat(comm, seats, size);
    proof_make(comm->secret, LABEL_KEY, salt, PROTOCOL_SECRET_BYTES, comm->key);
    if (size && count > 1)
        cluster_start(comm, sites, count, own);
    const struct member *member;
    COMM_EACH_MEMBER (comm, member) {
        if (count > 1)
            directory_send(member, sites, count);
        member_welcome(member);
    }
    join_finish(comm);
}

void rendezvous_fail(struct comm *comm, Ferry__Refusal__Kind kind, char *text)
{
    struct member *member;
    comm->failure = text;
    comm->failure_kind = kind;
    COMM_EACH_MEMBER (comm, member) {
        client_refuse(member->client, member->number, kind, text);
        member_free(member);
    }
    meeting_end(comm);
    petition_end(comm);
    join_finish(comm);
}

static void comm_fail(struct comm *comm, struct verdict verdict)
{
    rendezvous_fail(comm, verdict.kind, verdict.text);
}

/* Ranks that come back after a restart. */

/*
 * A rank that has not come back may only be stopped. From their first exchange on, its neighbours know
 * whether it is gone, and say so in their status pages. Before that there is only its pid, which may mean
 * nothing here.
 */
static bool seat_is_gone(struct comm *comm, uint32_t rank, enum failure_cause *cause)
{
    const struct seat *seat = &comm->seats[rank];
    const struct member *member;
    *cause = FAILURE_DIED;
    COMM_EACH_MEMBER (comm, member) {
        if (!(__atomic_load_n(&member->status->departed, __ATOMIC_ACQUIRE) >> rank & 1))
            continue;
        uint8_t told = __atomic_load_n(&member->status->departures[rank], __ATOMIC_RELAXED);
        *cause = told < FAILURE_DIED ? told : FAILURE_DIED;
        return true;
    }
    if (comm->round)
        return false;
    return seat->started ? process_started(seat->pid) != seat->started
                         : stopwatch_read(&comm->absence) > UNSEEN_ABSENCE_MS;
}

static void absences_check(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct comm *comm;
    TAILQ_FOREACH (comm, &comms, link)
        for (uint32_t rank = 0; comm->formed && rank < comm->size; rank++) {
            if (comm->seats[rank].state != FERRY__RANK_REPORT__STATE__AWAITED)
                continue;
            enum failure_cause cause;
            if (seat_is_gone(comm, rank, &cause))
                seat_vacate(comm, rank, cause);
            else
                event_arm(argument, ABSENCE_CHECK_MS);
        }
}

static void absences_watch(void)
{
    static struct event *timer;
    if (!timer)
        timer = must_event(-1, 0, absences_check, event_self_cbarg());
    if (!event_pending(timer, EV_TIMEOUT, NULL))
        event_arm(timer, ABSENCE_CHECK_MS);
}

static bool roster_is_sound(const Ferry__Roster *roster, uint32_t ranks)
{
    if (roster->key.len != PROTOCOL_SECRET_BYTES || !roster->n_peers || roster->n_peers > LIMIT_LOCAL_RANKS)
        return false;
    for (uint32_t at = 0; at < roster->n_peers; at++)
        if (roster->peers[at]->rank >= ranks ||
            (at && roster->peers[at]->rank <= roster->peers[at - 1]->rank))
            return false;
    return true;
}

/* Ranks may be waiting here because the last daemon ended before it had told them all. */
static void roster_adopt(struct comm *comm, const Ferry__Join *join)
{
    const Ferry__Roster *roster = join->roster;
    struct seat seats[LIMIT_LOCAL_RANKS];
    for (uint32_t at = 0; at < roster->n_peers; at++) {
        const Ferry__Peer *peer = roster->peers[at];
        seats[at] = (struct seat){
            .rank = peer->rank, .process = peer->process, .pid = peer->pid, .started = peer->started};
    }
    comm_reseat(comm, seats, (uint32_t)roster->n_peers);
    meeting_end(comm);
    petition_end(comm);
    comm->ranks = join->ranks;
    comm->resumed = true;
    memcpy(comm->key, roster->key.data, sizeof comm->key);
    if (comm->size < comm->ranks)
        cluster_start_severed(comm);
    struct member *member;
    COMM_EACH_MEMBER (comm, member)
        member_welcome(member);
    join_finish(comm);
}

static void roster_merge(struct comm *comm, const Ferry__Join *join)
{
    exchange_resume(comm, join->exchanges);
    for (uint32_t rank = 0; rank < comm->size; rank++) {
        const Ferry__Peer *peer = join->roster->peers[rank];
        if (peer->has_departure && comm->seats[rank].state == FERRY__RANK_REPORT__STATE__AWAITED)
            seat_vacate(comm, rank, (enum failure_cause)(uint8_t)peer->departure);
    }
    absences_watch();
}

/* Joining. */

static struct comm *comm_for(const struct client *client, const Ferry__Join *join)
{
    struct comm *comm = comm_get(join->comm, join->secret.data, client->account.uid);
    if (comm && !comm->formed && join->roster &&
        (comm->failure || (comm->ranks && comm->ranks != join->ranks))) {
        if (!comm->failure)
            comm_fail(comm, REFUSE(USAGE, "%s", id_is_spent));
        comm_free(comm);
        comm = comm_new(join->comm, join->secret.data, client->account.uid);
    }
    if (!comm || comm->formed)
        return comm;
    if (!comm->size)
        comm->job = hash_word(join->has_job ? join->job : join->comm, client->account.uid);
    if (join->roster)
        roster_adopt(comm, join);
    return comm;
}

/* The size, if the rank has none. */
static uint32_t seat_find(const struct comm *comm, uint32_t rank)
{
    uint32_t at = 0;
    while (at < comm->size && comm->seats[at].rank != rank)
        at++;
    return at;
}

static struct verdict formed_judge(const struct comm *comm, const struct client *client,
                                   const Ferry__Join *join)
{
    uint32_t at = seat_find(comm, join->rank);
    const struct seat *seat = comm->ranks == join->ranks && at < comm->size ? &comm->seats[at] : NULL;
    if (seat && seat->state == FERRY__RANK_REPORT__STATE__AWAITED && seat->process == client->process &&
        (!join->roster ||
         (join->roster->n_peers == comm->size && secrets_equal(comm->key, join->roster->key.data))))
        return ADMIT;
    if (join->roster)
        return REFUSE(REMOTE, "the other ranks have been told that rank %u is gone", join->rank);
    return REFUSE(USAGE, "%s", id_is_spent);
}

static struct verdict forming_judge(struct comm *comm, const struct client *client, const Ferry__Join *join)
{
    struct member *other;
    COMM_EACH_MEMBER (comm, other) {
        uint32_t rank = comm->seats[other->rank].rank;
        if (comm->ranks != join->ranks)
            comm_fail(
                comm,
                REFUSE(USAGE,
                       "ranks disagree on nranks: rank %u (pid %d) says %u, and rank %u (pid %d) says %u",
                       rank, other->client->pid, comm->ranks, join->rank, client->pid, join->ranks));
        else if (rank == join->rank)
            comm_fail(comm, REFUSE(USAGE, "rank %u was taken twice, by pid %d and by pid %d", join->rank,
                                   other->client->pid, client->pid));
    }
    if (!comm->failure && comm->size == LIMIT_LOCAL_RANKS)
        comm_fail(comm,
                  REFUSE(USAGE, "a communicator may have at most %d ranks on one node", LIMIT_LOCAL_RANKS));
    return comm->failure ? (struct verdict){comm->failure_kind, must_format("%s", comm->failure)} : ADMIT;
}

/*
 * The node's first rank chooses its address. A root that cannot listen still serves a job on one node, and
 * one that cannot be called by others still calls its root, so that they learn of the failure.
 */
static struct verdict reach_arrange(struct comm *comm, const struct client *client, const Ferry__Join *join)
{
    struct address root = address_read(join->root);
    bool is_root = join->node == node.identity, misused;
    if (is_root ? comm->petition != NULL : comm->is_root || comm->meeting)
        return REFUSE(USAGE, "the unique id is damaged: this node's ranks disagree on its root");
    if (is_root && (!root.family || !join->wishes))
        return ADMIT;
    if (!root.family || !join->wishes)
        return REFUSE(USAGE,
                      "the unique id was made on another node, or under another NCCL_HOSTID, "
                      "FERRY_RUNTIME_DIR or Slurm step, by a daemon that could not listen on the network; "
                      "with NCCL_DEBUG=WARN, ncclGetUniqueId says why");
    struct reach reach;
    struct door *door = NULL;
    char *fault = door_open(join->wishes, client->account.uid, is_root ? root : (struct address){0}, &reach,
                            &door, &misused);
    if (!comm->size && (!fault || !comm->reach.address.family)) {
        comm->reach = reach;
        id_keep_door(comm, door);
    } else {
        door_release(door);
    }
    if (is_root && !comm->is_root) {
        comm->is_root = true;
        handshakes_resume(comm->alias);
    }
    if (!is_root)
        petition_open(comm, join);
    if (fault && (misused || !is_root))
        return (struct verdict){misused ? FERRY__REFUSAL__KIND__USAGE : FERRY__REFUSAL__KIND__SYSTEM, fault};
    free(fault);
    return ADMIT;
}

static struct verdict status_map(struct client *client, const struct frame_fds *fds,
                                 struct status_page **status)
{
    const char *refusal =
        fds->lost ? accounts_out_of_descriptors() : account_charge(&client->account, RESOURCE_RANKS, 1);
    if (refusal)
        return REFUSE(SYSTEM, "%s", refusal);
    if ((*status = sealed_map(fds->list[0], STATUS_PAGE_BYTES, true)))
        return ADMIT;
    account_refund(&client->account, RESOURCE_RANKS, 1);
    if (errno == EINVAL)
        return REFUSE(SYSTEM, "the status page is not a memfd of %d bytes sealed against shrinking",
                      STATUS_PAGE_BYTES);
    return REFUSE(SYSTEM, "the daemon cannot map the status page: %m");
}

static struct verdict seat_take(struct comm *comm, struct client *client, const Ferry__Join *join,
                                const struct frame_fds *fds)
{
    struct status_page *status = NULL;
    struct verdict verdict = comm->formed ? ADMIT : reach_arrange(comm, client, join);
    if (!verdict.text)
        verdict = status_map(client, fds, &status);
    if (verdict.text) {
        if (!comm->formed)
            comm_fail(comm, REFUSE(REMOTE, "rank %u (host %s, pid %d) could not join: %s", join->rank,
                                   node.host, client->pid, verdict.text));
        return verdict;
    }
    struct member *member = member_new(client, comm, seat_find(comm, join->rank), join, status);
    if (!comm->formed)
        spare_ids_watch(comm, join);
    if (join->roster)
        roster_merge(comm, join);
    else if (comm->formed)
        member_welcome(member);
    else if (comm->petition)
        petition_add(member);
    else
        meeting_attend(member, join->ranks);
    return ADMIT;
}

static enum failure_cause leave_cause(const Ferry__Leave *leave)
{
    return leave->aborted ? FAILURE_ABORTED : FAILURE_NONE;
}

static struct verdict join_judge(struct client *client, const Ferry__Join *join, const struct frame_fds *fds)
{
    if (join->ranks > LIMIT_RANKS)
        return REFUSE(USAGE, "nranks is %u, and a communicator may have at most %d ranks", join->ranks,
                      LIMIT_RANKS);
    if (join->fetched && join->node == node.identity && !comm_find(alias_of(join->comm, join->secret.data)))
        return REFUSE(USAGE, "rank 0's daemon does not know the communicator; %s", secret_must_match);
    struct comm *comm = comm_for(client, join);
    if (!comm)
        return REFUSE(USAGE, "the unique id is damaged");
    if (!comm->formed)
        id_note_join(comm, join);
    struct verdict verdict =
        comm->formed ? formed_judge(comm, client, join) : forming_judge(comm, client, join);
    if (verdict.text)
        return verdict;
    if (!join->leave)
        return seat_take(comm, client, join, fds);
    roster_merge(comm, join);
    seat_vacate(comm, seat_find(comm, join->rank), leave_cause(join->leave));
    return ADMIT;
}

const char *rendezvous_serve_join(struct client *client, const Ferry__Join *join, struct frame_fds *fds)
{
    const Ferry__Roster *roster = join->roster;
    if (!join->member || table_find(&client->members, join->member))
        return "a join with a member number that is in use";
    if (join->rank >= join->ranks || join->secret.len != PROTOCOL_SECRET_BYTES)
        return "a join with a bad rank or secret";
    if (roster ? !roster_is_sound(roster, join->ranks) : !!join->leave)
        return "a join with a bad roster (1 to 64 ranks, in order)";
    for (size_t at = 0; at < join->n_spares; at++)
        if (at == PROTOCOL_SPARE_IDS || join->spares[at]->secret.len != PROTOCOL_SECRET_BYTES)
            return "a join with more than 2 spare ids, or a bad one";
    if (!join->leave && !fds->lost && fds->count != 1)
        return "a join without a status page";

    struct verdict verdict = join_judge(client, join, fds);
    if (join->leave)
        client_reply(client, NOTICE(LEFT, left, join->member));
    else if (verdict.text)
        client_refuse(client, join->member, verdict.kind, verdict.text);
    free(verdict.text);
    return NULL;
}

/* Leaving. */

static void member_depart(struct member *member, enum failure_cause cause)
{
    struct comm *comm = member->comm;
    uint32_t rank = member->rank;
    seat_vacate(comm, rank, cause);
    if (!comm->formed) {
        char *departure = seat_describe_departure(comm, rank);
        comm_fail(comm, REFUSE(REMOTE, "%s before all ranks had joined", departure));
        free(departure);
    }
}

const char *rendezvous_serve_leave(struct client *client, const Ferry__Leave *leave)
{
    struct member *member = table_find(&client->members, leave->member);
    const struct comm *aborted = member && leave->aborted ? member->comm : NULL;
    if (member)
        member_depart(member, leave_cause(leave));
    farewell_give(client, leave->member, aborted);
    return NULL;
}

/* One departure may free other members of the client, so each search starts anew. */
void rendezvous_forget(struct client *client)
{
    for (struct member *member; (member = table_next(&client->members, &(struct table_cursor){0}));)
        member_depart(member, FAILURE_DIED);
    table_free(&client->members);
    farewells_forget(client);
}
