/* A rank's side of the all-gather through the daemon. */
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "libclient/error.h"
#include "libclient/session/session.h"

struct exchange {
    atomic_uint references;
    uint32_t size;
    uint32_t gathered, neighbours; /* how many shares have come from all nodes, and how many from this one */
    int error;                     /* why this process could not take all of it */
    char failure[LIMIT_REASON_BYTES];
    struct frame_fds fds[LIMIT_LOCAL_RANKS];
    struct share shares[];
};

/* The result that is arriving. It belongs to the service thread of the process that has made `forks` forks.
 */
static struct {
    struct exchange *result;
    unsigned forks;
} partial;

const struct share *exchange_share(const struct exchange *all, int rank)
{
    return &all->shares[rank];
}

void exchange_free(struct exchange *all)
{
    if (!all || atomic_fetch_sub(&all->references, 1) != 1)
        return;
    for (uint32_t rank = 0; rank < all->size; rank++)
        free((void *)all->shares[rank].data);
    for (uint32_t rank = 0; rank < all->neighbours; rank++)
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
    struct exchange *all = partial.result = calloc(1, sizeof *all + size * sizeof *all->shares);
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
    all->shares[rank] = (struct share){.data = data, .size = given.len};
}

static void result_add(struct exchange *all, const Ferry__AllgatherLocal *shared, struct frame_fds *fds)
{
    uint32_t rank = shared->has_global_rank ? shared->global_rank : shared->rank;
    if (shared->rank != all->neighbours || shared->rank >= LIMIT_LOCAL_RANKS || rank >= all->size)
        return;
    if (!all->shares[rank].data)
        result_copy(all, rank, shared->data);
    if (fds->lost)
        all->error = EMFILE;
    if (shared->failure)
        snprintf(all->failure, sizeof all->failure, "%s", shared->failure);
    all->fds[all->neighbours++] = *fds;
    all->shares[rank].fds = all->fds[shared->rank].list;
    all->shares[rank].fd_count = fds->count;
    fds->count = 0;
}

void exchange_note_gathered(const Ferry__AllgatherGlobal *gathered)
{
    if (gathered->n_parts && gathered->parts[0]->rank == 0)
        result_start(gathered->ranks);
    struct exchange *all = partial.result;
    for (size_t i = 0; all && i < gathered->n_parts; i++)
        if (gathered->parts[i]->rank == all->gathered && all->gathered < all->size)
            result_copy(all, all->gathered++, gathered->parts[i]->data);
}

/* Also a rank that could not take the result says that it has, or its peers would wait for ever. */
static void result_give(struct exchange *all, uint64_t number)
{
    struct member *member = table_find(&session.members, number);
    if (!member || !member->share)
        return;
    if (all && !member->result) {
        atomic_fetch_add(&all->references, 1);
        member->result = all;
    }
    session_send(REQUEST(ALLGATHER_ACK, allgather_ack, number), NULL, 0);
}

void exchange_note_shared(const Ferry__AllgatherLocal *shared, struct frame_fds *fds)
{
    if (shared->rank == 0 && !shared->has_global_rank)
        result_start(shared->ranks);
    struct exchange *all = partial.result;
    if (all)
        result_add(all, shared, fds);
    bool whole =
        all && all->neighbours == shared->ranks && (!shared->has_global_rank || all->gathered == all->size);
    for (size_t i = 0; i < shared->n_rank_ids; i++)
        result_give(whole ? all : NULL, shared->rank_ids[i]);
    if (shared->n_rank_ids)
        exchange_discard_partial();
}

void exchange_note_finished(uint64_t number)
{
    struct member *member = table_find(&session.members, number);
    if (!member || !member->share)
        return;
    member->exchanges++;
    member->answered = true;
    pthread_cond_broadcast(&session.changed);
}

static bool share_send(const struct member *member)
{
    Ferry__AllgatherInput share = FERRY__ALLGATHER_INPUT__INIT;
    share.rank_id = member->number;
    share.round = member->exchanges;
    share.data = (ProtobufCBinaryData){member->share->size, (uint8_t *)member->share->data};
    share.has_local = share.local = member->shares_locally;
    share.received = member->result != NULL;
    return session_send(REQUEST(ALLGATHER, allgather, &share), member->share->fds, member->share->fd_count);
}

void exchange_announce(const struct member *member)
{
    if (member->share && !member->answered)
        share_send(member);
}

static ncclResult_t exchange_await(struct member *member)
{
    uint64_t mark;
    if (member->cancelled || liveness_ends_setup(member))
        return session_wait(member, 0);
    if (member->out_of_step)
        return error_set(ncclInvalidUsage, "rank %u gave up an earlier collective call on this communicator",
                         member->rank);
    TRY(session_want(&mark));
    if (!share_send(member))
        return error_from_errno("cannot send the daemon descriptors for the other ranks");
    /* A rank that has the result needs nothing more from one that is gone. */
    while (!member->answered && !(member->result && liveness_ends_setup(member)))
        TRY(member_wait(member, mark));
    if (member->verdict != ncclSuccess)
        return error_set(member->verdict, "%s", member->refusal);
    if ((errno = member->result ? member->result->error : ENOMEM))
        return error_from_errno("cannot receive the other ranks' descriptors");
    if (*member->result->failure)
        return error_set(ncclSystemError, "%s", member->result->failure);
    return ncclSuccess;
}

static ncclResult_t exchange_run(struct member *member, bool locally, const struct share *own,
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
    member->share = own;
    member->shares_locally = locally;
    member->answered = false;
    member->verdict = ncclSuccess;
    ncclResult_t result = exchange_await(member);
    struct exchange *got = member->result;
    member->out_of_step = !member->answered;
    member->share = NULL;
    member->result = NULL;
    pthread_mutex_unlock(&session.lock);

    if (result == ncclSuccess)
        *all = got;
    else
        exchange_free(got);
    return result;
}

ncclResult_t member_exchange(struct member *member, const struct share *own, struct exchange **all)
{
    return exchange_run(member, false, own, all);
}

ncclResult_t member_exchange_local(struct member *member, const struct share *own, struct exchange **all)
{
    return exchange_run(member, true, own, all);
}
