/* Brings this node's ranks to a root on another node, and takes its answer. */
#include <stdlib.h>
#include <string.h>

#include "daemon/missing.h"
#include "daemon/peers/cluster.h"
#include "daemon/peers/meeting.h"
#include "daemon/rendezvous.h"

struct petition {
    struct channel *channel;
    struct summons summons;
    Ferry__Site **sites; /* of the roll so far */
    size_t count;
    char *maker;
    bool fetched; /* see Join */
};

static void petition_free(struct petition *petition)
{
    for (size_t index = 0; index < petition->count; index++)
        wire_free(petition->sites[index]);
    free(petition->sites);
    free(petition->maker);
    free(petition);
}

/* A root that has not answered yet is still told, since the ranks there would wait for ever. */
void petition_end(struct comm *comm)
{
    if (!comm->petition)
        return;
    channel_dismiss(comm->petition->channel, comm);
    petition_free(comm->petition);
    comm->petition = NULL;
}

static bool roll_lists(const struct petition *petition, uint32_t rank)
{
    for (size_t index = 0; index < petition->count; index++)
        for (size_t at = 0; at < petition->sites[index]->n_seats; at++)
            if (petition->sites[index]->seats[at]->rank == rank)
                return petition->sites[index]->identity == node.identity;
    return false;
}

static const char *roll_take(struct comm *comm, Ferry__Roll *roll)
{
    struct petition *petition = comm->petition;
    if (roll->n_sites > comm->ranks - petition->count)
        return "it sent more nodes than there are ranks";
    for (size_t index = 0; index < roll->n_sites; index++)
        petition->sites[petition->count++] = roll->sites[index];
    roll->n_sites = 0;
    if (!roll->has_salt)
        return NULL;
    if (!sites_are_whole(petition->sites, petition->count, comm->ranks) ||
        !roll_lists(petition, comm->seats[0].rank))
        return "it sent a list of ranks that does not add up";
    comm->petition = NULL;
    channel_close(petition->channel, false);
    rendezvous_form(comm, petition->sites, petition->count, roll->salt.data);
    petition_free(petition);
    return NULL;
}

static const char *on_heard(void *owner, Ferry__Dispatch *message)
{
    struct comm *comm = owner;
    if (message->body_case == FERRY__DISPATCH__BODY_ROLL)
        return roll_take(comm, message->roll);
    if (message->body_case == FERRY__DISPATCH__BODY_MISSING && message->missing->result) {
        missing_deliver(comm, message->missing->result);
        return NULL;
    }
    if (message->body_case != FERRY__DISPATCH__BODY_REFUSAL)
        return "it sent a message out of turn";
    channel_close(comm->petition->channel, true);
    comm->petition->channel = NULL;
    rendezvous_fail(comm, message->refusal->kind, must_format("%s", message->refusal->text));
    return NULL;
}

char *maker_describe(const Ferry__Maker *maker)
{
    return maker ? must_format("host %.*s, pid %d", LIMIT_NAME_BYTES, maker->host, maker->pid) : NULL;
}

char *root_describe_unreached(const struct summons *summons, const char *maker, const struct loss *loss)
{
    struct address root = summons->address;
    if (!loss->silent)
        return must_format("host %s cannot join the root daemon at %s: %s", node.host,
                           address_text(root).text, loss->why);
    char *causes = maker
                       ? must_format("the process that made the unique id (%s) may have ended, or the id may "
                                     "have been used; else ",
                                     maker)
                       : NULL;
    char *text = must_format("host %s cannot reach the root daemon at %s within %g s (%s): "
                             "%s; %scheck NCCL_SOCKET_IFNAME, FERRY_PORT_RANGE and firewalls",
                             node.host, address_text(root).text, summons->timeout_ms / 1e3,
                             summons->timeout_ms == summons->reach.connect_ms ? "FERRY_CONNECT_TIMEOUT"
                                                                              : "FERRY_PEER_TIMEOUT",
                             loss->why, causes ? causes : "");
    free(causes);
    return text;
}

static void on_lost(void *owner, const struct loss *loss)
{
    struct comm *comm = owner;
    struct petition *petition = comm->petition;
    petition->channel = NULL;
    if (loss->connected)
        rendezvous_fail(comm, FERRY__REFUSAL__KIND__REMOTE,
                        must_format("the root daemon at %s was lost before all ranks had joined: %s",
                                    address_text(petition->summons.address).text, loss->why));
    else if (petition->fetched && !loss->silent)
        rendezvous_fail(comm, FERRY__REFUSAL__KIND__USAGE,
                        must_format("host %s cannot join the root daemon at %s: %s; %s", node.host,
                                    address_text(petition->summons.address).text, loss->why,
                                    secret_must_match));
    else
        rendezvous_fail(comm, FERRY__REFUSAL__KIND__SYSTEM,
                        root_describe_unreached(&petition->summons, petition->maker, loss));
}

void petition_open(struct comm *comm, const Ferry__Join *join)
{
    static const struct channel_handlers handlers = {on_heard, on_lost};
    if (comm->petition)
        return;
    comm->ranks = join->ranks;
    struct summons summons = {.purpose = FERRY__GREETING__PURPOSE__MEET,
                              .address = address_read(join->root),
                              .callee = join->node,
                              .alias = comm->alias,
                              .reach = comm->reach,
                              .timeout_ms = comm->reach.connect_ms,
                              .insist = join->derived   ? INSIST_ALWAYS
                                        : join->fetched ? INSIST_NEVER
                                                        : INSIST_A_WHILE};
    /* A root that the job has reached before is not misconfigured, so this can only be an outage. */
    if (comm->reach.peer_ms > summons.timeout_ms && clusters_reach_daemon(comm->reach.uid, join->node))
        summons.timeout_ms = comm->reach.peer_ms;
    memcpy(summons.secret, comm->secret, sizeof summons.secret);
    struct petition *petition = comm->petition = must_alloc(sizeof *petition);
    petition->summons = summons;
    petition->maker = maker_describe(join->maker);
    petition->fetched = join->fetched;
    petition->sites = must_alloc(comm->ranks * sizeof(Ferry__Site *));
    petition->channel = channel_dial(&summons, &handlers, comm);
}

struct summons petition_census(const struct comm *comm)
{
    struct summons summons = comm->petition->summons;
    summons.purpose = FERRY__GREETING__PURPOSE__CENSUS;
    summons.insist = INSIST_NEVER;
    return summons;
}

bool petition_ask_missing(const struct comm *comm)
{
    struct channel *channel = comm->petition->channel;
    if (!channel_is_connected(channel))
        return false;
    channel_send(channel, DISPATCH(MISSING, missing, &(Ferry__MissingRanks)FERRY__MISSING_RANKS__INIT));
    return true;
}

void petition_add(const struct member *member)
{
    struct comm *comm = member->comm;
    struct arrival arrival;
    arrival_describe(member, &arrival);
    channel_send(comm->petition->channel, DISPATCH(ARRIVAL, arrival, &arrival.message));
    rendezvous_note_spanning(member);
}
