/* A rank's side of the all-gather through the daemon. */
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "libclient/rpc/session.h"
#include "libclient/runtime/error.h"

struct exchange {
    atomic_uint references;
    uint32_t size;
    uint32_t gathered, local_peers; /* how many shares have come from all nodes, and how many from this one */
    int error;                      /* why this process could not take all of it */
    char failure[LIMIT_REASON_BYTES];
    struct frame_fds fds[LIMIT_LOCAL_RANKS];
    struct exchange_item items[];
};

/* The result that is arriving. It belongs to the service thread of the process that has made `forks` forks.
 */
static struct {
    struct exchange *result;
    unsigned forks;
} partial;

const struct exchange_item *exchange_item(const struct exchange *all, int rank)
{
    return &all->items[rank];
}

void exchange_free(struct exchange *all)
{
    if (!all || atomic_fetch_sub(&all->references, 1) != 1)
        return;
    for (uint32_t rank = 0; rank < all->size; rank++)
        free((void *)all->items[rank].data);
    for (uint32_t rank = 0; rank < all->local_peers; rank++)
        frame_fds_close(&all->fds[rank]);
    free(all);
}

void exchange_discard_partial(void)
{
    if (partial.forks == session.forks)
        exchange_free(partial.result);
    partial.result = NULL;
    partial.forks = session.forks;
}

static void result_start(uint32_t size)
{
    exchange_discard_partial();
    struct exchange *all = partial.result = calloc(1, sizeof *all + size * sizeof *all->items);
    if (all) {
        atomic_init(&all->references, 1);
        all->size = size;
    }
}

static void result_copy(struct exchange *all, uint32_t rank, ProtobufCBinaryData given)
{
    void *data = malloc(given.len + 1);
    if (!data)
        all->error = ENOMEM;
    else if (given.len)
        memcpy(data, given.data, given.len);
    all->items[rank] = (struct exchange_item){.data = data, .size = given.len};
}

static void result_add(struct exchange *all, const Ferry__AllgatherLocal *shared, struct frame_fds *fds)
{
    uint32_t rank = shared->has_global_rank ? shared->global_rank : shared->rank;
    if (shared->rank != all->local_peers || shared->rank >= LIMIT_LOCAL_RANKS || rank >= all->size)
        return;
    if (!all->items[rank].data)
        result_copy(all, rank, shared->data);
    if (fds->lost)
        all->error = EMFILE;
    if (shared->failure)
        snprintf(all->failure, sizeof all->failure, "%s", shared->failure);
    all->fds[all->local_peers++] = *fds;
    all->items[rank].fds = all->fds[shared->rank].list;
    all->items[rank].fd_count = fds->count;
    fds->count = 0;
}

void exchange_on_gathered(const Ferry__AllgatherGlobal *gathered)
{
    if (gathered->n_parts && gathered->parts[0]->rank == 0)
        result_start(gathered->ranks);
    struct exchange *all = partial.result;
    for (size_t i = 0; all && i < gathered->n_parts; i++)
        if (gathered->parts[i]->rank == all->gathered && all->gathered < all->size)
            result_copy(all, all->gathered++, gathered->parts[i]->data);
}

/* Also a rank that could not take the result says that it has, or its peers would wait for ever. */
static void result_deliver(struct exchange *all, uint64_t number)
{
    struct member *member = table_find(&session.members, number);
    if (!member || !member->item)
        return;
    if (all && !member->result) {
        atomic_fetch_add(&all->references, 1);
        member->result = all;
    }
    session_send(REQUEST(ALLGATHER_ACK, allgather_ack, number), NULL, 0);
}

void exchange_on_shared(const Ferry__AllgatherLocal *shared, struct frame_fds *fds)
{
    if (shared->rank == 0 && !shared->has_global_rank)
        result_start(shared->ranks);
    struct exchange *all = partial.result;
    if (all)
        result_add(all, shared, fds);
    bool whole =
        all && all->local_peers == shared->ranks && (!shared->has_global_rank || all->gathered == all->size);
    for (size_t i = 0; i < shared->n_rank_ids; i++)
        result_deliver(whole ? all : NULL, shared->rank_ids[i]);
    if (shared->n_rank_ids)
        exchange_discard_partial();
}

void exchange_on_finished(uint64_t number)
{
    struct member *member = table_find(&session.members, number);
    if (!member || !member->item)
        return;
    member->exchanges++;
    member->answered = true;
    pthread_cond_broadcast(&session.changed);
}

static bool item_send(const struct member *member)
{
    Ferry__AllgatherInput share = FERRY__ALLGATHER_INPUT__INIT;
    share.rank_id = member->number;
    share.round = member->exchanges;
    share.data = (ProtobufCBinaryData){member->item->size, (uint8_t *)member->item->data};
    share.has_local = share.local = member->exchange_is_local;
    share.received = member->result != NULL;
    return session_send(REQUEST(ALLGATHER, allgather, &share), member->item->fds, member->item->fd_count);
}

void exchange_announce(const struct member *member)
{
    if (member->item && !member->answered)
        item_send(member);
}

static ncclResult_t exchange_await(struct member *member)
{
    uint64_t failures;
    if (member->cancelled || liveness_ends_setup(member))
        return session_wait(member, 0);
    if (member->abandoned_exchange)
        return error_set(ncclInvalidUsage, "rank %u gave up an earlier collective call on this communicator",
                         member->rank);
    TRY(session_connect(&failures));
    if (!item_send(member))
        return error_from_errno("cannot send the daemon descriptors for the other ranks");
    /* A rank that has the result needs nothing more from one that is gone. */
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

static ncclResult_t exchange_run(struct member *member, bool locally, const struct exchange_item *own,
                                 struct exchange **all)
{
    TRY(member_check_own(member));
    size_t most =
        locally ? LIMIT_SHARE_BYTES : MIN((uint32_t)LIMIT_SHARE_BYTES, LIMIT_EXCHANGE_BYTES / member->ranks);
    if (own->size > most || own->fd_count > LIMIT_FRAME_FDS)
        return error_set(ncclInternalError,
                         "a share of %zu bytes and %zu descriptors is over the limits of %zu and %d",
                         own->size, own->fd_count, most, LIMIT_FRAME_FDS);

    pthread_mutex_lock(&session.lock);
    member->item = own;
    member->exchange_is_local = locally;
    member->answered = false;
    member->call_result = ncclSuccess;
    ncclResult_t result = exchange_await(member);
    struct exchange *got = member->result;
    member->abandoned_exchange = !member->answered;
    member->item = NULL;
    member->result = NULL;
    pthread_mutex_unlock(&session.lock);

    if (result == ncclSuccess)
        *all = got;
    else
        exchange_free(got);
    return result;
}

ncclResult_t member_exchange(struct member *member, const struct exchange_item *own, struct exchange **all)
{
    return exchange_run(member, false, own, all);
}

ncclResult_t member_exchange_local(struct member *member, const struct exchange_item *own,
                                   struct exchange **all)
{
    return exchange_run(member, true, own, all);
}
