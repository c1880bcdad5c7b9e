/* Keeps communicators and their members, and reports departures. */
#include "daemon/comm.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "daemon/exchange.h"
#include "daemon/missing.h"
#include "daemon/peers/cluster.h"
#include "daemon/peers/proof.h"
#include "daemon/peers/streams.h"
#include "daemon/regions.h"
#include "daemon/rma/rma.h"
#include "ipc/monotonic.h"
#include "ipc/status_departure.h"

/* One user's communicators without a rank here, the oldest first. */
struct retired {
    struct comm_list list;
    size_t count;
};

struct comm_list comms = TAILQ_HEAD_INITIALIZER(comms);
struct member_list members = TAILQ_HEAD_INITIALIZER(members);

static struct table by_alias, retired_by_uid;
static uint64_t serials;

struct comm *comm_find(uint64_t alias)
{
    return table_find(&by_alias, alias);
}

static struct retired *retired_get(uid_t uid)
{
    struct retired *retired = table_find(&retired_by_uid, uid);
    if (!retired) {
        retired = must_alloc(sizeof *retired);
        TAILQ_INIT(&retired->list);
        must(table_add(&retired_by_uid, uid, retired));
    }
    return retired;
}

static void comm_retire(struct comm *comm)
{
    TAILQ_INSERT_TAIL(&comm->retired->list, comm, link);
    comm->retired->count++;
}

static void comm_unretire(struct comm *comm)
{
    TAILQ_REMOVE(&comm->retired->list, comm, link);
    comm->retired->count--;
}

void comm_free(struct comm *comm)
{
    comm_unretire(comm);
    table_remove(&by_alias, comm->alias);
    cluster_free(comm->cluster);
    id_free(comm);
    missing_free(comm);
    free(comm->name);
    free(comm->failure);
    free(comm);
}

struct comm *comm_new(uint64_t id, const uint8_t *secret, uid_t uid)
{
    struct retired *retired = retired_get(uid);
    for (struct comm *oldest = TAILQ_FIRST(&retired->list), *next;
         oldest && retired->count >= LIMIT_IDLE_COMMS; oldest = next) {
        next = TAILQ_NEXT(oldest, link);
        if (!oldest->meeting && !oldest->petition && !rma_serves(oldest))
            comm_free(oldest);
    }
    struct comm *comm = must_alloc(sizeof *comm);
    comm->id = id;
    comm->retired = retired;
    comm->alias = alias_of(id, secret);
    memcpy(comm->secret, secret, sizeof comm->secret);
    must(table_add(&by_alias, comm->alias, comm));
    comm_retire(comm);
    return comm;
}

struct comm *comm_get(uint64_t id, const uint8_t *secret, uid_t uid)
{
    struct comm *comm = comm_find(alias_of(id, secret));
    if (!comm)
        return comm_new(id, secret, uid);
    return comm->id == id && secrets_equal(comm->secret, secret) ? comm : NULL;
}

static void comm_seat(struct comm *comm, struct member *member, uint32_t job_rank)
{
    const struct client *client = member->client;
    comm->size += member->rank == comm->size;
    comm->seats[member->rank] = (struct seat){.rank = job_rank,
                                              .state = FERRY__RANK_REPORT__STATE__PRESENT,
                                              .member = member,
                                              .process = client->process,
                                              .started = client->started,
                                              .pid = client->pid};
    if (comm->present++ == 0) {
        comm_unretire(comm);
        comm->serial = ++serials;
        TAILQ_INSERT_TAIL(&comms, comm, link);
    }
    for (uint32_t rank = 0; rank < comm->size; rank++)
        if (comm->seats[rank].state == FERRY__RANK_REPORT__STATE__GONE)
            status_mark_departed(member->status, rank, comm->seats[rank].departure);
    if (comm->cluster)
        cluster_brief(comm->cluster, member);
}

struct member *member_new(struct client *client, struct comm *comm, uint32_t seat, const Ferry__Join *join,
                          struct status_page *status)
{
    struct member *member = must_alloc(sizeof *member);
    *member = (struct member){.serial = ++serials,
                              .client = client,
                              .number = join->member,
                              .comm = comm,
                              .rank = seat,
                              .status = status,
                              .since = monotonic_ms(),
                              .backend = must_copy(join->backend, LIMIT_NAME_BYTES),
                              .bus_id = must_copy(join->bus_id, LIMIT_NAME_BYTES),
                              .device = join->device};
    if (!comm->name && *join->name)
        comm->name = must_copy(join->name, LIMIT_NAME_BYTES);
    must(table_add(&client->members, member->number, member));
    TAILQ_INSERT_TAIL(&members, member, link);
    horizon_watch();
    comm_seat(comm, member, join->rank);
    return member;
}

void member_free(struct member *member)
{
    struct comm *comm = member->comm;
    rma_forget(member, comm->seats[member->rank].departure);
    exchange_forget(member);
    regions_forget(member);
    comm->seats[member->rank].member = NULL;
    comm->seats[member->rank].state = FERRY__RANK_REPORT__STATE__AWAITED;
    if (--comm->present == 0) {
        TAILQ_REMOVE(&comms, comm, link);
        comm_retire(comm);
        peers_hang_up(comm);
        id_review(comm);
    }
    TAILQ_REMOVE(&members, member, link);
    table_remove(&member->client->members, member->number);
    account_refund(&member->client->account, RESOURCE_RANKS, 1);
    munmap(member->status, STATUS_PAGE_BYTES);
    free(member->backend);
    free(member->bus_id);
    free(member);
}

void seat_vacate(struct comm *comm, uint32_t rank, enum failure_cause cause)
{
    struct seat *seat = &comm->seats[rank];
    struct member *other;
    seat->departure = cause;
    COMM_EACH_MEMBER (comm, other)
        if (other != seat->member)
            status_mark_departed(other->status, rank, cause);
    if (seat->member) {
        horizon_note_departure(seat->member, cause);
        member_free(seat->member);
    } else if (comm->resumed) {
        rma_note_departure(comm, seat->rank, cause);
    }
    seat->state = FERRY__RANK_REPORT__STATE__GONE;
    if (comm->cluster)
        cluster_note_departure(comm->cluster, seat->rank, cause);
    exchange_advance(comm);
    regions_note_departure(comm, rank);
}

char *seat_describe_departure(const struct comm *comm, uint32_t rank)
{
    const struct seat *seat = &comm->seats[rank];
    const char *deed = seat->departure == FAILURE_DIED      ? "died"
                       : seat->departure == FAILURE_ABORTED ? "aborted"
                                                            : "left";
    return must_format("rank %u (host %s, pid %d) %s", seat->rank, node.host, seat->pid, deed);
}
