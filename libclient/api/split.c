/* ncclCommSplit, ncclCommShrink and ncclCommGrow: making a communicator from a parent. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "ipc/hash.h"
#include "libclient/comm/failure.h"
#include "libclient/init/create.h"
#include "libclient/runtime/ranges.h"

/* Keeps the serials of shrinks apart from those of splits. */
#define SERIAL_OF_SHRINKS (1ull << 63)

/* Acquires a communicator that may become a parent, and reads the child's config. */
static ncclResult_t parent_acquire(struct ncclComm *parent, const char *call, ncclComm_t *handle,
                                   const ncclConfig_t *given, struct comm_config *config)
{
    if (!handle)
        return error_set(ncclInvalidArgument, "%s: newcomm is NULL", call);
    *handle = NULL;
    if (given)
        TRY(config_read(given, call, config));
    TRY(comm_acquire_ready(parent, call));
    if (!given)
        config_inherit(&parent->config, config);
    if (parent->state != COMM_FINALIZED)
        return ncclSuccess;
    comm_release(parent);
    return error_set(ncclInvalidUsage, "%s: comm has been finalized", call);
}

struct split_key {
    int colour, key;
};

/* The rank in its child of a rank of the parent. */
static int split_rank_of(const struct ncclComm *parent, const struct allgather *all, int rank)
{
    const struct split_key *own = allgather_item(all, rank)->data;
    int below = 0;
    for (int other = 0; other < parent->ranks; other++) {
        const struct split_key *theirs = allgather_item(all, other)->data;
        below += theirs->colour == own->colour &&
                 (theirs->key < own->key || (theirs->key == own->key && other < rank));
    }
    return below;
}

/* Sets the child's rank and size. Returns the leader: the parent's lowest rank of this colour. */
static int split_count(const struct ncclComm *parent, const struct allgather *all, struct comm_create *create)
{
    int leader = parent->rank;
    for (int rank = 0; rank < parent->ranks; rank++) {
        const struct split_key *theirs = allgather_item(all, rank)->data;
        if (theirs->colour != create->colour) {
            parent_watch_exclude(&create->watch, rank);
            continue;
        }
        leader = rank < leader ? rank : leader;
        create->child->ranks++;
    }
    create->child->rank = split_rank_of(parent, all, parent->rank);
    member_set_leader(create->child->member, split_rank_of(parent, all, leader));
    return leader;
}

/* All-gathers `size` bytes. A rank that sends another size is making a different call. */
static ncclResult_t parent_gather(struct ncclComm *parent, const char *call, const void *own, size_t size,
                                  struct allgather **all)
{
    member_warning_start(parent->member, call);
    ncclResult_t result =
        bootstrap_allgather(parent, ncclSuccess, &(struct allgather_item){.data = own, .size = size}, all);
    member_warning_stop(parent->member);
    TRY(result);
    for (int rank = 0; rank < parent->ranks; rank++) {
        if (allgather_item(*all, rank)->size == size)
            continue;
        allgather_free(*all);
        return error_set(ncclInvalidUsage, "%s: %s is making another collective call on this communicator",
                         call, rank_label(parent, rank).text);
    }
    return ncclSuccess;
}

static ncclResult_t split_run(struct setup_call *call)
{
    struct comm_create *create = (struct comm_create *)call;
    struct ncclComm *parent = call->comm;
    struct split_key own = {create->colour, create->key};
    uint64_t serial = parent->child_ids.splits++;
    struct allgather *all;

    TRY(parent_gather(parent, "ncclCommSplit", &own, sizeof own, &all));
    int leader = create->child ? split_count(parent, all, create) : 0;
    allgather_free(all);
    if (!create->child)
        return ncclSuccess;
    member_child_id(parent->member, serial, create->colour, leader, &create->id);
    return comm_create_run(call);
}

static ncclResult_t split_add(struct ncclComm *parent, int colour, int key, ncclComm_t *handle,
                              const struct comm_config *config)
{
    struct comm_create *create;

    TRY(comm_async_error(parent));
    TRY(comm_create_new(parent, colour == NCCL_SPLIT_NOCOLOR ? NULL : config, handle, &create));
    create->colour = colour;
    create->key = key;
    create->watch.after_allgather = true;
    create->call.run = split_run;
    return group_add_setup(&create->call);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *newcomm, ncclConfig_t *config)
{
    RANGE(__func__, 0);
    struct comm_config child_config;

    TRY(group_record_error(parent_acquire(comm, __func__, newcomm, config, &child_config)));
    ncclResult_t result = split_add(comm, color, key, newcomm, &child_config);
    comm_release(comm);
    return group_record_error(result);
}

/* The ranks that remain after a shrink. */
struct survivors {
    int rank, ranks;
    uint64_t digest; /* of the excluded ranks, whatever their order */
    int leader;      /* the lowest remaining rank of the parent */
};

static ncclResult_t survivors_find(const struct ncclComm *parent, const int *excluded, int count,
                                   struct survivors *survivors)
{
    if (!excluded || count < 1)
        return error_set(ncclInvalidArgument, "ncclCommShrink: excludeRanksList is NULL or empty");

    uint8_t listed[LIMIT_RANKS / 8] = {0};
    *survivors = (struct survivors){parent->rank, parent->ranks - count, 0, 0};
    for (int index = 0; index < count; index++) {
        int rank = excluded[index];
        if (rank < 0 || rank >= parent->ranks || rank == parent->rank || isset(listed, rank))
            return error_set(ncclInvalidArgument,
                             "ncclCommShrink: excludeRanksList[%d] is %d; each must be one of the %d ranks, "
                             "listed once, and not the caller",
                             index, rank, parent->ranks);
        setbit(listed, rank);
        survivors->rank -= rank < parent->rank;
        survivors->digest += hash_word(0, (uint64_t)rank);
    }
    while (isset(listed, survivors->leader))
        survivors->leader++;
    return ncclSuccess;
}

/* The parent may have failed, so survivors derive the child's id without an all-gather. They agree on the
 * excluded ranks, and on how many earlier shrinks excluded the same ones. */
static ncclResult_t shrink_id(struct ncclComm *parent, const struct survivors *survivors, ncclUniqueId *id)
{
    uint64_t digest = survivors->digest;
    struct child_ids *child_ids = &parent->child_ids;
    int earlier = 0;

    pthread_mutex_lock(&parent->lock);
    for (size_t index = 0; index < child_ids->shrink_count; index++)
        earlier += child_ids->shrinks[index] == digest;
    uint64_t *shrinks = reallocarray(child_ids->shrinks, child_ids->shrink_count + 1, sizeof *shrinks);
    if (shrinks) {
        child_ids->shrinks = shrinks;
        shrinks[child_ids->shrink_count++] = digest;
    }
    pthread_mutex_unlock(&parent->lock);

    if (!shrinks)
        return error_from_errno("cannot allocate a communicator");
    member_child_id(parent->member, SERIAL_OF_SHRINKS | digest, earlier, survivors->leader, id);
    return ncclSuccess;
}

static ncclResult_t shrink_add(struct ncclComm *parent, const int *excluded, int count, ncclComm_t *handle,
                               const struct comm_config *config, int flags)
{
    struct survivors survivors = {0};
    struct comm_create *create;
    ncclUniqueId id;

    if (flags & ~NCCL_SHRINK_ABORT)
        return error_set(ncclInvalidArgument, "ncclCommShrink: shrinkFlags %#x has an unknown bit", flags);
    TRY(survivors_find(parent, excluded, count, &survivors));
    if (flags || parent->async_result != ncclSuccess ||
        __atomic_load_n(&parent->status->error, __ATOMIC_RELAXED))
        comm_revoke(parent);

    TRY(shrink_id(parent, &survivors, &id));
    TRY(comm_create_new(parent, config, handle, &create));
    for (int index = 0; index < count; index++)
        parent_watch_exclude(&create->watch, excluded[index]);
    create->id = id;
    create->child->rank = survivors.rank;
    create->child->ranks = survivors.ranks;
    create->call.run = comm_create_run;
    return group_add_setup(&create->call);
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int *excludeRanksList, int excludeRanksCount,
                            ncclComm_t *newcomm, ncclConfig_t *config, int shrinkFlags)
{
    RANGE(__func__, 0);
    struct comm_config child_config;

    TRY(group_record_error(parent_acquire(comm, __func__, newcomm, config, &child_config)));
    ncclResult_t result =
        shrink_add(comm, excludeRanksList, excludeRanksCount, newcomm, &child_config, shrinkFlags);
    comm_release(comm);
    return group_record_error(result);
}

ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *uniqueId)
{
    REQUIRE_NOT_NULL(__func__, uniqueId);
    TRY(comm_acquire_ready(comm, __func__));

    ncclResult_t result = unique_id_make(uniqueId);
    if (result == ncclSuccess) {
        pthread_mutex_lock(&comm->lock);
        comm->child_ids.grow_id = *uniqueId;
        pthread_mutex_unlock(&comm->lock);
    }
    comm_release(comm);
    return result;
}

static bool id_is_blank(const ncclUniqueId *id)
{
    static const ncclUniqueId blank;
    return memcmp(id, &blank, sizeof blank) == 0;
}

/* Joins and leaves at once, so that the new ranks fail instead of waiting for the existing ones. */
static ncclResult_t grow_abandon(struct comm_create *create, ncclResult_t failure)
{
    if (id_is_blank(&create->id))
        return failure;
    create->failure = failure;
    snprintf(create->failure_text, sizeof create->failure_text, "%s", error_text());
    comm_cancel(create->child);
    return comm_create_run(&create->call);
}

/* Only one existing rank need know the id. The others get it from the all-gather. */
static ncclResult_t grow_run(struct setup_call *call)
{
    struct comm_create *create = (struct comm_create *)call;
    struct allgather *all;

    ncclResult_t result = parent_gather(call->comm, "ncclCommGrow", &create->id, sizeof create->id, &all);
    if (result != ncclSuccess)
        return grow_abandon(create, result);
    for (int rank = call->comm->ranks - 1; rank >= 0; rank--)
        if (!id_is_blank(allgather_item(all, rank)->data))
            memcpy(&create->id, allgather_item(all, rank)->data, sizeof create->id);
    allgather_free(all);
    if (id_is_blank(&create->id))
        return error_set(ncclInvalidUsage, "ncclCommGrow: no member has an id from ncclCommGetUniqueId");
    return comm_create_run(call);
}

static ncclUniqueId grow_take_id(struct ncclComm *parent, const ncclUniqueId *given)
{
    pthread_mutex_lock(&parent->lock);
    ncclUniqueId id = given ? *given : parent->child_ids.grow_id;
    parent->child_ids.grow_id = (ncclUniqueId){0};
    pthread_mutex_unlock(&parent->lock);
    return id;
}

/* For a parent that has failed before the call. The application never sees the child. */
static ncclResult_t grow_reject(struct ncclComm *parent, int ranks, const ncclUniqueId *id,
                                ncclResult_t failure)
{
    struct comm_config config;
    struct comm_create *create;
    ncclComm_t unseen;

    config_inherit(&parent->config, &config);
    config.blocking = true;
    TRY(comm_create_new(NULL, &config, &unseen, &create));
    create->id = grow_take_id(parent, id);
    create->child->device = parent->device;
    create->child->rank = parent->rank;
    create->child->ranks = ranks;
    create->call.finish(&create->call, grow_abandon(create, failure));
    return failure;
}

static ncclResult_t grow_add(struct ncclComm *parent, int ranks, const ncclUniqueId *id, int rank,
                             ncclComm_t *handle, const struct comm_config *config)
{
    struct comm_create *create;

    if (rank != -1)
        return error_set(ncclInvalidArgument, "ncclCommGrow: rank is %d, and a member must pass -1", rank);
    if (ranks <= parent->ranks)
        return error_set(ncclInvalidArgument, "ncclCommGrow: nRanks is %d, and comm already has %d", ranks,
                         parent->ranks);
    ncclResult_t state = comm_async_error(parent);
    if (state != ncclSuccess)
        return state == ncclInProgress ? state : grow_reject(parent, ranks, id, state);
    TRY(comm_create_new(parent, config, handle, &create));

    create->id = grow_take_id(parent, id);
    create->child->rank = parent->rank;
    create->child->ranks = ranks;
    create->watch.after_allgather = true;
    create->call.run = grow_run;
    return group_add_setup(&create->call);
}

ncclResult_t ncclCommGrow(ncclComm_t comm, int nRanks, const ncclUniqueId *uniqueId, int rank,
                          ncclComm_t *newcomm, ncclConfig_t *config)
{
    RANGE(__func__, 0);
    struct comm_config child_config;

    if (!comm && !uniqueId)
        return group_record_error(
            error_set(ncclInvalidArgument, "%s: comm and uniqueId are both NULL", __func__));
    if (!comm)
        return ncclCommInitRankConfig(newcomm, nRanks, *uniqueId, rank, config);

    TRY(group_record_error(parent_acquire(comm, __func__, newcomm, config, &child_config)));
    ncclResult_t result = grow_add(comm, nRanks, uniqueId, rank, newcomm, &child_config);
    comm_release(comm);
    return group_record_error(result);
}
