/* Keeps communicators and their slots. Ended ones stay on a bounded list, so that their ids stay used. */
#include "daemon/bootstrap/membership.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "daemon/base/secret.h"
#include "daemon/bootstrap/missing.h"
#include "daemon/bootstrap/unique_id.h"
#include "daemon/cluster/allgather.h"
#include "daemon/cluster/cluster.h"
#include "daemon/cluster/data_sockets.h"
#include "daemon/cluster/fail_seq.h"
#include "daemon/regcache/regions.h"
#include "daemon/rma/rma.h"
#include "ipc/monotonic.h"
#include "ipc/status_departure.h"

/* One user's communicators that have no local rank, oldest first. */
struct idle_comms {
    struct comm_list list;
    size_t count;
};

struct rank_events rank_events;

static struct table idle_by_uid;
static uint64_t serials;

static void idle_add(struct comm *comm)
{
    TAILQ_INSERT_TAIL(&comm->idle->list, comm, link);
    comm->idle->count++;
}

static void idle_remove(struct comm *comm)
{
    TAILQ_REMOVE(&comm->idle->list, comm, link);
    comm->idle->count--;
}

void comm_free(struct comm *comm)
{
    idle_remove(comm);
    table_remove(&comms_by_alias, comm->alias);
    cluster_free(comm->cluster);
    id_free(comm);
    missing_free(comm);
    free(comm->fail_seq.failed);
    free(comm->stall.sentence);
    free(comm->homes);
    free(comm->name);
    free(comm->failure);
    free(comm);
}

struct comm *comm_new(uint64_t id, const uint8_t *secret, uid_t uid)
{
    struct idle_comms *idle = table_find(&idle_by_uid, uid);
    if (!idle) {
        idle = must_alloc(sizeof *idle);
        TAILQ_INIT(&idle->list);
        must(table_add(&idle_by_uid, uid, idle));
    }
    for (struct comm *oldest = TAILQ_FIRST(&idle->list), *next; oldest && idle->count >= LIMIT_IDLE_COMMS;
         oldest = next) {
        next = TAILQ_NEXT(oldest, link);
        if (!oldest->bootstrap_root && !oldest->root_client && !rma_serves(oldest))
            comm_free(oldest);
    }
    struct comm *comm = must_alloc(sizeof *comm);
    comm->id = id;
    comm->idle = idle;
    comm->alias = comm_alias(id, secret);
    memcpy(comm->secret, secret, sizeof comm->secret);
    must(table_add(&comms_by_alias, comm->alias, comm));
    idle_add(comm);
    return comm;
}

struct comm *comm_get(uint64_t id, const uint8_t *secret, uid_t uid)
{
    struct comm *comm = comm_find(comm_alias(id, secret));
    if (!comm)
        return comm_new(id, secret, uid);
    return comm->id == id && secrets_equal(comm->secret, secret) ? comm : NULL;
}

struct local_rank *local_rank_new(struct client *client, struct comm *comm, uint32_t slot,
                                  const Ferry__Join *join, struct status_page *status)
{
    struct local_rank *local_rank = must_alloc(sizeof *local_rank);
    *local_rank = (struct local_rank){.serial = ++serials,
                                      .client = client,
                                      .id = join->member_id,
                                      .comm = comm,
                                      .slot = slot,
                                      .status = status,
                                      .since = monotonic_ms(),
                                      .backend = must_copy(join->backend, LIMIT_NAME_BYTES),
                                      .bus_id = must_copy(join->bus_id, LIMIT_NAME_BYTES),
                                      .device = join->device,
                                      .warning_ms = join->warning_ms,
                                      .deadlock_ms = join->deadlock_ms};
    if (!comm->name && *join->name)
        comm->name = must_copy(join->name, LIMIT_NAME_BYTES);
    must(table_add(&client->local_ranks, local_rank->id, local_rank));
    TAILQ_INSERT_TAIL(&local_ranks, local_rank, link);
    fail_seq_watch();
    comm->local_size += slot == comm->local_size;
    comm->slots[slot] = (struct rank_slot){.rank = join->rank,
                                           .state = FERRY__RANK_REPORT__STATE__PRESENT,
                                           .local_rank = local_rank,
                                           .process = client->process,
                                           .started = client->started,
                                           .pid = client->pid};
    if (comm->present++ == 0) {
        idle_remove(comm);
        comm->serial = ++serials;
        TAILQ_INSERT_TAIL(&comms, comm, link);
    }
    for (uint32_t index = 0; index < comm->local_size; index++)
        if (comm->slots[index].state == FERRY__RANK_REPORT__STATE__GONE)
            status_mark_departed(local_rank->status, index, comm->slots[index].departure);
    if (comm->cluster)
        cluster_replay_failures(comm->cluster, local_rank);
    rank_events.joined(local_rank, join->ranks);
    return local_rank;
}

void local_rank_free(struct local_rank *local_rank)
{
    struct comm *comm = local_rank->comm;
    rank_events.leaving(local_rank);
    rma_forget(local_rank, comm->slots[local_rank->slot].departure);
    notification_cancel(&local_rank->node_table);
    allgather_forget(local_rank);
    regions_forget(local_rank);
    comm->slots[local_rank->slot].local_rank = NULL;
    comm->slots[local_rank->slot].state = FERRY__RANK_REPORT__STATE__AWAITED;
    if (--comm->present == 0) {
        TAILQ_REMOVE(&comms, comm, link);
        idle_add(comm);
        data_connects_cancel(comm);
        id_update(comm);
    }
    TAILQ_REMOVE(&local_ranks, local_rank, link);
    table_remove(&local_rank->client->local_ranks, local_rank->id);
    account_refund(&local_rank->client->account, RESOURCE_RANKS, 1);
    munmap(local_rank->status, STATUS_PAGE_BYTES);
    free(local_rank->timeline);
    free(local_rank->backend);
    free(local_rank->bus_id);
    free(local_rank);
}

void slot_mark_gone(struct comm *comm, uint32_t index, enum failure_cause cause)
{
    struct rank_slot *slot = &comm->slots[index];
    struct local_rank *other;
    slot->departure = cause;
    COMM_EACH_LOCAL_RANK (comm, other)
        if (other != slot->local_rank)
            status_mark_departed(other->status, index, cause);
    if (slot->local_rank) {
        fail_seq_note_departure(slot->local_rank, cause);
        local_rank_free(slot->local_rank);
    } else if (comm->resumed) {
        rma_note_departure(comm, slot->rank, cause);
    }
    slot->state = FERRY__RANK_REPORT__STATE__GONE;
    if (comm->cluster)
        cluster_note_departure(comm->cluster, slot->rank, cause);
    allgather_advance(comm);
    regions_note_departure(comm, index);
}
