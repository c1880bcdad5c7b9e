/* Decides who gets a seat in a communicator. */
#include "daemon/rendezvous.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>

#include "daemon/comm.h"
#include "daemon/exchange.h"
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

static const char id_is_spent[] = "this unique id's communicator has already formed; each needs a new id";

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

static void comm_form(struct comm *comm)
{
    struct member *member;
    must(getrandom(comm->key, sizeof comm->key, 0) == sizeof comm->key);
    comm->formed = true;
    COMM_EACH_MEMBER (comm, member)
        member_welcome(member);
}

/* Fails the ranks that wait, and those that are yet to come: none of them could ever finish. */
static void comm_fail(struct comm *comm, struct verdict verdict)
{
    struct member *member;
    comm->failure = verdict.text;
    comm->failure_kind = verdict.kind;
    COMM_EACH_MEMBER (comm, member) {
        client_refuse(member->client, member->number, verdict.kind, verdict.text);
        member_free(member);
    }
}

/* Ranks that come back after a restart. */

static bool seat_is_dead(const struct comm *comm, const struct seat *seat)
{
    return seat->started ? process_started(seat->pid) != seat->started
                         : monotonic_ms() - comm->resumed > UNSEEN_ABSENCE_MS;
}

/* A rank that has not come back may only be stopped, so what counts is whether its process lives. */
static void absences_check(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct comm *comm;
    TAILQ_FOREACH (comm, &comms, link)
        for (uint32_t rank = 0; comm->formed && rank < comm->size; rank++) {
            if (comm->seats[rank].state != FERRY__RANK_REPORT__STATE__AWAITED)
                continue;
            if (seat_is_dead(comm, &comm->seats[rank]))
                seat_vacate(comm, rank, FAILURE_DIED);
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

/* Ranks may be waiting here because the last daemon ended before it had told them all. */
static void roster_adopt(struct comm *comm, const Ferry__Roster *roster)
{
    comm->formed = true;
    comm->resumed = monotonic_ms();
    memcpy(comm->key, roster->key.data, sizeof comm->key);
    for (uint32_t rank = 0; rank < comm->size; rank++) {
        const Ferry__Peer *peer = roster->peers[rank];
        struct seat *seat = &comm->seats[rank];
        if (seat->member && seat->process != peer->process) {
            client_refuse(seat->member->client, seat->member->number, FERRY__REFUSAL__KIND__USAGE,
                          id_is_spent);
            member_free(seat->member);
        }
        if (!seat->member)
            *seat = (struct seat){.process = peer->process, .pid = peer->pid, .started = peer->started};
    }
    struct member *member;
    COMM_EACH_MEMBER (comm, member)
        member_welcome(member);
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

static struct comm *comm_for(const Ferry__Join *join)
{
    struct comm *comm = comm_find(join->comm, join->secret.data);
    if (comm && !comm->formed && join->roster && (comm->failure || comm->size != join->ranks)) {
        if (!comm->failure)
            comm_fail(comm, REFUSE(USAGE, "%s", id_is_spent));
        comm_free(comm);
        comm = NULL;
    }
    if (!comm)
        comm = comm_new(join->comm, join->secret.data, join->ranks);
    if (comm->id != join->comm || !secrets_equal(comm->secret, join->secret.data))
        return NULL;
    if (!comm->formed && join->roster)
        roster_adopt(comm, join->roster);
    return comm;
}

static struct verdict formed_judge(const struct comm *comm, const struct client *client,
                                   const Ferry__Join *join)
{
    const struct seat *seat = comm->size == join->ranks ? &comm->seats[join->rank] : NULL;
    if (seat && seat->state == FERRY__RANK_REPORT__STATE__AWAITED && seat->process == client->process &&
        (!join->roster || secrets_equal(comm->key, join->roster->key.data)))
        return ADMIT;
    if (join->roster)
        return REFUSE(REMOTE, "the other ranks have been told that rank %u is gone", join->rank);
    return REFUSE(USAGE, "%s", id_is_spent);
}

static struct verdict forming_judge(struct comm *comm, const struct client *client, const Ferry__Join *join)
{
    struct member *other;
    COMM_EACH_MEMBER (comm, other) {
        if (comm->size != join->ranks)
            comm_fail(
                comm,
                REFUSE(USAGE,
                       "ranks disagree on nranks: rank %u (pid %d) says %u, and rank %u (pid %d) says %u",
                       other->rank, other->client->pid, comm->size, join->rank, client->pid, join->ranks));
        else if (other->rank == join->rank)
            comm_fail(comm, REFUSE(USAGE, "rank %u was taken twice, by pid %d and by pid %d", join->rank,
                                   other->client->pid, client->pid));
    }
    return comm->failure ? (struct verdict){comm->failure_kind, must_format("%s", comm->failure)} : ADMIT;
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
    struct verdict verdict = status_map(client, fds, &status);
    if (verdict.text) {
        if (!comm->formed)
            comm_fail(comm, REFUSE(REMOTE, "rank %u (host %s, pid %d) could not join: %s", join->rank,
                                   node.host, client->pid, verdict.text));
        return verdict;
    }
    struct member *member = member_new(client, comm, join, status);
    if (join->roster)
        roster_merge(comm, join);
    else if (comm->formed)
        member_welcome(member);
    else if (comm->present == comm->size)
        comm_form(comm);
    return ADMIT;
}

static enum failure_cause leave_cause(const Ferry__Leave *leave)
{
    return leave->aborted ? FAILURE_ABORTED : FAILURE_NONE;
}

static struct verdict join_judge(struct client *client, const Ferry__Join *join, const struct frame_fds *fds)
{
    if (join->node != node.identity && !join->roster)
        return REFUSE(
            USAGE,
            "the unique id was made on another node, or under another NCCL_HOSTID, FERRY_RUNTIME_DIR or "
            "Slurm step; this release joins only ranks that share one daemon");
    if (join->ranks > LIMIT_LOCAL_RANKS)
        return REFUSE(USAGE, "nranks is %u, and a communicator may have at most %d ranks on one node",
                      join->ranks, LIMIT_LOCAL_RANKS);
    struct comm *comm = comm_for(join);
    if (!comm)
        return REFUSE(USAGE, "the unique id is damaged");
    struct verdict verdict =
        comm->formed ? formed_judge(comm, client, join) : forming_judge(comm, client, join);
    if (verdict.text)
        return verdict;
    if (!join->leave)
        return seat_take(comm, client, join, fds);
    roster_merge(comm, join);
    seat_vacate(comm, join->rank, leave_cause(join->leave));
    return ADMIT;
}

const char *rendezvous_serve_join(struct client *client, const Ferry__Join *join, struct frame_fds *fds)
{
    const Ferry__Roster *roster = join->roster;
    if (!join->member || table_find(&client->members, join->member))
        return "a join with a member number that is in use";
    if (join->rank >= join->ranks || join->secret.len != PROTOCOL_SECRET_BYTES)
        return "a join with a bad rank or secret";
    if (roster ? roster->key.len != PROTOCOL_SECRET_BYTES || roster->n_peers != join->ranks : !!join->leave)
        return "a join with a bad roster";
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
    if (member)
        member_depart(member, leave_cause(leave));
    client_reply(client, NOTICE(LEFT, left, leave->member));
    return NULL;
}

/* One departure may free other members of the client, so each search starts anew. */
void rendezvous_forget(struct client *client)
{
    for (struct member *member; (member = table_next(&client->members, &(struct table_cursor){0}));)
        member_depart(member, FAILURE_DIED);
    table_free(&client->members);
}
