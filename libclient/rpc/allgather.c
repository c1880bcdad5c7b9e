/* The client's side of the bootstrap all-gather, through which set-up calls share data and descriptors. */
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "libclient/rpc/session.h"
#include "libclient/runtime/error.h"

struct allgather {
    atomic_uint references;
    uint32_t size;
    uint32_t gathered, local_peers; /* items received from all nodes, and from this node */
    int error;                      /* errno, if this process could not receive all of it */
    char failure[LIMIT_REASON_BYTES];
    struct packed_state packed; /* the items, if they came from all nodes */
    struct frame_fds fds[LIMIT_LOCAL_RANKS];
    struct allgather_item items[];
};

const struct allgather_item *allgather_item(const struct allgather *all, int rank)
{
    return &all->items[rank];
}

void allgather_free(struct allgather *all)
{
    if (!all || atomic_fetch_sub(&all->references, 1) != 1)
        return;
    for (uint32_t rank = 0; rank < all->size; rank++)
        free((void *)all->items[rank].data);
    for (uint32_t rank = 0; rank < all->local_peers; rank++)
        frame_fds_close(&all->fds[rank]);
    state_clear(&all->packed);
    free(all);
}

void allgather_discard_partial(struct connection *connection)
{
    allgather_free(connection->partial);
    connection->partial = NULL;
}

static void result_start(struct connection *connection, uint32_t size)
{
    allgather_discard_partial(connection);
    struct allgather *all = connection->partial = calloc(1, sizeof *all + size * sizeof *all->items);
    if (all) {
        atomic_init(&all->references, 1);
        all->size = size;
    }
}

static void result_copy(struct allgather *all, uint32_t rank, ProtobufCBinaryData given)
{
    void *data = malloc(given.len + 1);
    if (!data)
        all->error = ENOMEM;
    else if (given.len)
        memcpy(data, given.data, given.len);
    all->items[rank] = (struct allgather_item){.data = data, .size = given.len};
}

static void result_add(struct allgather *all, const Ferry__AllgatherLocal *local, struct frame_fds *fds)
{
    uint32_t rank = local->has_global_rank ? local->global_rank : local->rank;
    if (local->rank != all->local_peers || local->rank >= LIMIT_LOCAL_RANKS || rank >= all->size)
        return;
    if (!all->items[rank].data)
        result_copy(all, rank, local->data);
    if (fds->lost)
        all->error = EMFILE;
    if (local->failure)
        snprintf(all->failure, sizeof all->failure, "%s", local->failure);
    all->fds[all->local_peers++] = *fds;
    all->items[rank].fds = all->fds[local->rank].list;
    all->items[rank].fd_count = fds->count;
    fds->count = 0;
}

void allgather_on_global(struct connection *connection, const Ferry__AllgatherGlobal *global)
{
    if (global->n_parts && global->parts[0]->rank == 0)
        result_start(connection, global->ranks);
    struct allgather *all = connection->partial;
    for (size_t i = 0; all && i < global->n_parts; i++)
        if (global->parts[i]->rank == all->gathered && all->gathered < all->size)
            result_copy(all, all->gathered++, global->parts[i]->data);
    Ferry__ClusterState piece = FERRY__CLUSTER_STATE__INIT;
    piece.n_last_result = global->n_parts;
    piece.last_result = global->parts;
    if (all)
        state_append(&all->packed, &piece);
}

/* Acknowledge even a result that could not be stored, or the peers would wait forever. */
static void result_deliver(struct allgather *all, uint64_t number)
{
    struct member *member = table_find(&session.members, number);
    if (!member || !member->item)
        return;
    if (!member->result && member->nodes > 1 && !member->allgather_is_local) {
        member->crossings++;
        state_replace(&member->kept_result, all ? &all->packed : &(struct packed_state){.is_short = true});
    }
    if (all && !member->result) {
        atomic_fetch_add(&all->references, 1);
        member->result = all;
    }
    connection_send(member->connection, REQUEST(ALLGATHER_ACK, allgather_ack, number), NULL, 0);
}

void allgather_on_local(struct connection *connection, const Ferry__AllgatherLocal *local,
                        struct frame_fds *fds)
{
    if (local->rank == 0 && !local->has_global_rank)
        result_start(connection, local->ranks);
    struct allgather *all = connection->partial;
    if (all)
        result_add(all, local, fds);
    bool whole =
        all && all->local_peers == local->ranks && (!local->has_global_rank || all->gathered == all->size);
    for (size_t i = 0; i < local->n_rank_ids; i++)
        result_deliver(whole ? all : NULL, local->rank_ids[i]);
    if (local->n_rank_ids)
        allgather_discard_partial(connection);
}

void allgather_on_done(uint64_t number)
{
    struct member *member = table_find(&session.members, number);
    if (!member || !member->item)
        return;
    member->allgathers++;
    member->answered = true;
    pthread_cond_broadcast(&session.changed);
}

static bool item_send(const struct member *member)
{
    Ferry__AllgatherInput input = FERRY__ALLGATHER_INPUT__INIT;
    input.member_id = member->number;
    input.round = member->allgathers;
    input.data = (ProtobufCBinaryData){member->item->size, (uint8_t *)member->item->data};
    input.has_local = input.local = member->allgather_is_local;
    input.has_crossings = true;
    input.crossings = member->crossings;
    input.received = member->result != NULL;
    return connection_send(member->connection, REQUEST(ALLGATHER, allgather, &input), member->item->fds,
                           member->item->fd_count);
}

void allgather_announce(const struct member *member)
{
    if (member->item && !member->answered)
        item_send(member);
}

static ncclResult_t allgather_await(struct member *member)
{
    uint64_t failures;
    if (member->cancelled || liveness_ends_setup(member))
        return session_wait(member, 0);
    if (member->abandoned_allgather)
        return error_set(ncclInvalidUsage, "rank %u gave up an earlier collective call on this communicator",
                         member->rank);
    TRY(session_connect(member, &failures));
    if (!item_send(member))
        return error_from_errno("cannot send the daemon descriptors for the other ranks");
    /* Once this rank has the result, a peer's departure no longer fails the all-gather. */
    while (!member->answered && !(member->result && liveness_ends_setup(member)))
        TRY(member_wait(member, failures));
    if (member->call_result != ncclSuccess)
        return error_set(member->call_result, "%s", member->refusal);
    if ((errno = member->result ? member->result->error : ENOMEM))
        return error_from_errno("cannot receive the other ranks' descriptors");
    if (*member->result->failure)
        return error_set(ncclSystemError, "%s", member->result->failure);
    return ncclSuccess;
}

static ncclResult_t allgather_run(struct member *member, bool locally, const struct allgather_item *own,
                                  struct allgather **all)
{
    TRY(member_check_own(member));
    size_t most = locally ? LIMIT_ALLGATHER_ITEM_BYTES : limit_allgather_item_bytes(member->ranks);
    if (own->size > most || own->fd_count > LIMIT_FRAME_FDS)
        return error_set(
            ncclInternalError,
            "an all-gather item of %zu bytes and %zu descriptors is over the limits of %zu and %d", own->size,
            own->fd_count, most, LIMIT_FRAME_FDS);

    pthread_mutex_lock(&session.lock);
    member->item = own;
    member->allgather_is_local = locally;
    member->answered = false;
    member->call_result = ncclSuccess;
    ncclResult_t result = allgather_await(member);
    struct allgather *got = member->result;
    member->abandoned_allgather = !member->answered;
    member->item = NULL;
    member->result = NULL;
    pthread_mutex_unlock(&session.lock);

    if (result == ncclSuccess)
        *all = got;
    else
        allgather_free(got);
    return result;
}

ncclResult_t member_allgather(struct member *member, const struct allgather_item *own, struct allgather **all)
{
    return allgather_run(member, false, own, all);
}

ncclResult_t member_allgather_local(struct member *member, const struct allgather_item *own,
                                    struct allgather **all)
{
    return allgather_run(member, true, own, all);
}
