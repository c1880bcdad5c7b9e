/* A rank's side of the all-gather through the daemon. */
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "libclient/error.h"
#include "libclient/session/session.h"

struct exchange {
    atomic_uint references;
    uint32_t size, filled;
    int error; /* why this process could not take all of it */
    char failure[LIMIT_REASON_BYTES];
    struct {
        struct share share;
        struct frame_fds fds;
    } ranks[];
};

/* The result that is arriving. It belongs to the service thread of the process that has made `forks` forks.
 */
static struct {
    struct exchange *result;
    unsigned forks;
} partial;

const struct share *exchange_share(const struct exchange *all, int rank)
{
    return &all->ranks[rank].share;
}

void exchange_free(struct exchange *all)
{
    if (!all || atomic_fetch_sub(&all->references, 1) != 1)
        return;
    for (uint32_t rank = 0; rank < all->filled; rank++) {
        free((void *)all->ranks[rank].share.data);
        frame_fds_close(&all->ranks[rank].fds);
    }
    free(all);
}

void exchange_discard_partial(void)
{
    if (partial.forks == session.forks)
        exchange_free(partial.result);
    partial.result = NULL;
    partial.forks = session.forks;
}

static void result_add(struct exchange *all, const Ferry__Shared *shared, struct frame_fds *fds)
{
    void *data = malloc(shared->data.len + 1);
    if (data && shared->data.len)
        memcpy(data, shared->data.data, shared->data.len);
    if (!data || fds->lost)
        all->error = data ? EMFILE : ENOMEM;
    if (shared->failure)
        snprintf(all->failure, sizeof all->failure, "%s", shared->failure);
    uint32_t rank = all->filled++;
    all->ranks[rank].fds = *fds;
    all->ranks[rank].share = (struct share){data, shared->data.len, all->ranks[rank].fds.list, fds->count};
    fds->count = 0;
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
    session_send(REQUEST(RECEIVED, received, number), NULL, 0);
}

void exchange_note_shared(const Ferry__Shared *shared, struct frame_fds *fds)
{
    if (shared->rank == 0) {
        exchange_discard_partial();
        struct exchange *all = calloc(1, sizeof *all + shared->ranks * sizeof *all->ranks);
        if ((partial.result = all)) {
            atomic_init(&all->references, 1);
            all->size = shared->ranks;
        }
    }
    struct exchange *all = partial.result;
    if (all && all->filled == shared->rank && all->filled < all->size)
        result_add(all, shared, fds);
    for (size_t i = 0; i < shared->n_members; i++)
        result_give(all && all->filled == all->size ? all : NULL, shared->members[i]);
    if (shared->n_members)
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
    Ferry__Share share = FERRY__SHARE__INIT;
    share.member = member->number;
    share.round = member->exchanges;
    share.data = (ProtobufCBinaryData){member->share->size, (uint8_t *)member->share->data};
    share.received = member->result != NULL;
    return session_send(REQUEST(SHARE, share, &share), member->share->fds, member->share->fd_count);
}

void exchange_announce(const struct member *member)
{
    if (member->share && !member->answered)
        share_send(member);
}

static ncclResult_t exchange_await(struct member *member)
{
    uint64_t mark;
    if (member->cancelled)
        return session_wait(member, 0);
    TRY(session_want(&mark));
    if (!share_send(member))
        return error_from_errno("cannot send the daemon descriptors for the other ranks");
    while (!member->answered)
        TRY(session_wait(member, mark));
    if (member->verdict != ncclSuccess)
        return error_set(member->verdict, "%s", member->refusal);
    if ((errno = member->result ? member->result->error : ENOMEM))
        return error_from_errno("cannot receive the other ranks' descriptors");
    if (*member->result->failure)
        return error_set(ncclSystemError, "%s", member->result->failure);
    return ncclSuccess;
}

ncclResult_t member_exchange(struct member *member, const struct share *own, struct exchange **all)
{
    TRY(member_check_own(member));
    if (own->size > LIMIT_SHARE_BYTES || own->fd_count > LIMIT_FRAME_FDS)
        return error_set(ncclInternalError,
                         "a share of %zu bytes and %zu descriptors is over the limits of %d and %d",
                         own->size, own->fd_count, LIMIT_SHARE_BYTES, LIMIT_FRAME_FDS);
    if (member->out_of_step)
        return error_set(ncclInvalidUsage, "rank %u gave up an earlier collective call on this communicator",
                         member->rank);

    pthread_mutex_lock(&session.lock);
    member->share = own;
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

ncclResult_t member_exchange_local(struct member *member, const struct share *own, struct exchange **all)
{
    return member_exchange(member, own, all);
}
