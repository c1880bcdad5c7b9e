/* Collects every rank's share, and sends them all to each process. */
#include "daemon/exchange.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/peers/gather.h"
#include "ipc/monotonic.h"

struct share {
    struct member *member;
    struct notice delivery;       /* used by the first of a process's ranks that lacks the result */
    uint32_t gathered, delivered; /* how far that is, in the communicator's ranks and in this node's */
    bool crosses;                 /* nodes */
    bool complete;                /* all shares are in */
    bool received;
    char *failure;
    struct frame_fds fds;
    size_t size;
    uint8_t data[];
};

void exchange_forget(struct member *member)
{
    struct share *share = member->share;
    if (!share)
        return;
    member->share = NULL;
    notice_cancel(&share->delivery);
    account_refund(&member->client->account, RESOURCE_DESCRIPTORS, share->fds.count);
    client_close_fds(member->client, &share->fds);
    free(share->failure);
    free(share);
}

static void exchange_finish(struct member *member)
{
    client_reply(member->client, NOTICE(EXCHANGED, exchanged, member->number));
    exchange_forget(member);
}

static size_t recipients_list(const struct comm *comm, const struct client *client, uint64_t *numbers)
{
    size_t count = 0;
    const struct member *member;
    COMM_EACH_MEMBER (comm, member)
        if (member->client == client && !member->share->received)
            numbers[count++] = member->number;
    return count;
}

static bool gathered_send(struct client *client, struct share *own)
{
    const struct comm *comm = own->member->comm;
    while (own->crosses && own->gathered < comm->ranks) {
        struct piece piece = gather_piece(comm->cluster, own->gathered);
        Ferry__Gathered gathered = FERRY__GATHERED__INIT;
        gathered.ranks = comm->ranks;
        gathered.n_parts = piece.count;
        gathered.parts = piece.parts;
        if (!client_send(client, NOTICE(GATHERED, gathered, &gathered), NULL, 0))
            return false;
        own->gathered = piece.end;
    }
    return true;
}

/* Every seat has a share for as long as a delivery is queued: a departure ends the exchange. */
static bool delivery_send(struct client *client, struct notice *notice)
{
    struct share *own = CONTAINER_OF(notice, struct share, delivery);
    const struct comm *comm = own->member->comm;
    if (!gathered_send(client, own))
        return false;
    for (; own->delivered < comm->size; own->delivered++) {
        struct share *share = comm->seats[own->delivered].member->share;
        uint64_t numbers[LIMIT_LOCAL_RANKS];
        Ferry__Shared shared = FERRY__SHARED__INIT;
        shared.rank = own->delivered;
        shared.ranks = comm->size;
        shared.has_place = own->crosses;
        shared.place = comm->seats[own->delivered].rank;
        shared.data = (ProtobufCBinaryData){share->size, share->data};
        shared.failure = share->failure;
        shared.descriptors = (uint32_t)share->fds.count;
        shared.members = numbers;
        shared.n_members = shared.rank + 1 == comm->size ? recipients_list(comm, client, numbers) : 0;
        if (!client_send(client, NOTICE(SHARED, shared, &shared), share->fds.list, share->fds.count))
            return false;
    }
    return true;
}

static void deliveries_post(struct comm *comm)
{
    struct member *member;
    COMM_EACH_MEMBER (comm, member) {
        uint64_t numbers[LIMIT_LOCAL_RANKS];
        member->share->complete = true;
        if (recipients_list(comm, member->client, numbers) && numbers[0] == member->number)
            notice_post(&member->share->delivery, member->client, delivery_send);
    }
}

/* A rank that has the result needs nothing more from the one that is gone. */
static void exchange_break(struct comm *comm, Ferry__Refusal__Kind kind, const char *text)
{
    struct member *member;
    if (comm->cluster)
        gather_release(comm->cluster);
    COMM_EACH_MEMBER (comm, member) {
        if (member->share && member->share->received) {
            exchange_finish(member);
        } else if (member->share) {
            client_refuse(member->client, member->number, kind, text);
            exchange_forget(member);
        }
    }
}

/* The rank to blame: one that failed, rather than one that left because of that. Else the size. */
static uint32_t departure_find(const struct comm *comm)
{
    uint32_t found = comm->size;
    for (uint32_t rank = 0; rank < comm->size; rank++)
        if (comm->seats[rank].state == FERRY__RANK_REPORT__STATE__GONE &&
            (found == comm->size || comm->seats[rank].departure > comm->seats[found].departure))
            found = rank;
    return found;
}

static void round_end(struct comm *comm, uint64_t next)
{
    struct member *member;
    comm->round = next;
    if (comm->cluster)
        gather_release(comm->cluster);
    COMM_EACH_MEMBER (comm, member)
        if (member->share)
            exchange_finish(member);
}

/* A rank of this node may have left because of a failure on another. */
static void departure_blame(struct comm *comm, uint32_t gone)
{
    const struct cluster *cluster = comm->cluster;
    if (cluster && cluster->blame && cluster->blamed > comm->seats[gone].departure) {
        exchange_break(comm, FERRY__REFUSAL__KIND__REMOTE, cluster->blame);
        return;
    }
    char *text = seat_describe_departure(comm, gone);
    exchange_break(comm, FERRY__REFUSAL__KIND__REMOTE, text);
    free(text);
}

/* Returns whether the other nodes' shares are here too. */
static bool shares_cross(struct comm *comm)
{
    ProtobufCBinaryData shares[LIMIT_LOCAL_RANKS];
    const struct member *member;
    COMM_EACH_MEMBER (comm, member)
        shares[member->rank] = (ProtobufCBinaryData){member->share->size, member->share->data};
    if (!gather_is_complete(comm->cluster))
        gather_contribute(comm->cluster, shares);
    return gather_is_complete(comm->cluster);
}

void exchange_advance(struct comm *comm)
{
    uint32_t gone = departure_find(comm), shared = 0, crossing = 0, complete = 0, received = 0;
    const struct member *member;
    COMM_EACH_MEMBER (comm, member) {
        shared += member->share != NULL;
        crossing += member->share && member->share->crosses;
        complete += member->share && member->share->complete;
        received += member->share && member->share->received;
    }
    if (gone < comm->size)
        departure_blame(comm, gone);
    else if (received == comm->size)
        round_end(comm, comm->round + 1);
    else if (comm->cluster && crossing && comm->cluster->blame && !gather_is_complete(comm->cluster))
        exchange_break(comm, FERRY__REFUSAL__KIND__REMOTE, comm->cluster->blame);
    else if (shared < comm->size || complete)
        return;
    else if (crossing && crossing < shared)
        exchange_break(comm, FERRY__REFUSAL__KIND__USAGE,
                       "this node's ranks are making different collective calls on the communicator");
    else if (!comm->cluster || !crossing || shares_cross(comm))
        deliveries_post(comm);
}

bool exchange_awaits_seat(const struct comm *comm, uint32_t seat)
{
    const struct share *share = comm->seats[seat].member ? comm->seats[seat].member->share : NULL;
    return !share || (share->complete && !share->received);
}

bool exchange_awaits_nodes(const struct member *member)
{
    return member->share && member->share->crosses && !member->share->complete;
}

uint32_t exchange_awaited(const struct member *member)
{
    uint32_t at = 0;
    while (at < member->comm->size && !exchange_awaits_seat(member->comm, at))
        at++;
    return at;
}

void exchange_resume(struct comm *comm, uint64_t rounds)
{
    if (rounds > comm->round)
        round_end(comm, rounds);
}

static struct share *share_new(struct member *member, const Ferry__Share *message, struct frame_fds *fds)
{
    struct share *share = must_alloc(sizeof *share + message->data.len);
    share->member = member;
    share->crosses = member->comm->cluster && !message->local;
    share->received = message->received;
    share->size = message->data.len;
    if (share->size)
        memcpy(share->data, message->data.data, share->size);
    const char *refusal = fds->lost
                              ? accounts_out_of_descriptors()
                              : account_charge(&member->client->account, RESOURCE_DESCRIPTORS, fds->count);
    if (refusal) {
        share->failure = must_copy(refusal, LIMIT_REASON_BYTES);
    } else {
        share->fds = *fds;
        fds->count = 0;
    }
    return share;
}

const char *exchange_serve_share(struct client *client, const Ferry__Share *message, struct frame_fds *fds)
{
    struct member *member = table_find(&client->members, message->member);
    if (!member) {
        client_refuse(client, message->member, FERRY__REFUSAL__KIND__REMOTE,
                      "this rank is no longer part of its communicator");
        return NULL;
    }
    struct comm *comm = member->comm;
    if (!comm->formed || member->share)
        return "a share out of turn";
    if (message->data.len > LIMIT_SHARE_BYTES)
        return "a share of more than 16384 bytes";
    if (comm->cluster && !message->local && message->data.len > gather_share_limit(comm))
        return "a share that is too large to cross nodes, where all together may have 16 MiB";
    member->share = share_new(member, message, fds);
    member->since = monotonic_ms();
    if (message->round < comm->round && message->received)
        exchange_finish(member);
    else
        exchange_advance(comm);
    return NULL;
}

const char *exchange_serve_received(struct client *client, uint64_t number)
{
    struct member *member = table_find(&client->members, number);
    if (member && member->share) {
        member->share->received = true;
        exchange_advance(member->comm);
    }
    return NULL;
}
