/* Collects a thread's calls until its outermost ncclGroupEnd(). */
#include "libclient/enqueue/group.h"

#include <stdlib.h>

#include "libclient/enqueue/estimate.h"
#include "libclient/enqueue/launch.h"
#include "libclient/enqueue/phases.h"
#include "libclient/enqueue/setup.h"
#include "libclient/rma/rma.h"
#include "libclient/runtime/error.h"
#include "libclient/runtime/ranges.h"

enum { FIRST_CAPACITY = 4 }; /* a power of two, whose entries fit malloc's per-thread cache */

/* Zeroed between groups, so nothing needs freeing when a thread exits. */
struct group {
    unsigned depth;
    ncclResult_t failure;
    struct setup_call *first_setup, *last_setup;
    bool blocking; /* some set-up call is on a blocking communicator */
    struct group_ops *comm_ops;
    size_t comm_count;
    struct rma_call *one_sided; /* each has a reference to its communicator */
    size_t one_sided_count;
    size_t call_count; /* of both kinds */
};

static _Thread_local struct group open_group;

bool group_is_open(void)
{
    return open_group.depth > 0;
}

ncclResult_t group_record_error(ncclResult_t result)
{
    if (result != ncclSuccess && result != ncclInProgress && group_is_open() &&
        open_group.failure == ncclSuccess)
        open_group.failure = result;
    return result;
}

ncclResult_t group_add_setup(struct setup_call *call)
{
    struct group *group = &open_group;

    comm_retain(call->comm);
    call->next = NULL;
    if (group->depth == 0)
        return setups_run(call, call->always_background && !call->comm->config.blocking);

    *(group->last_setup ? &group->last_setup->next : &group->first_setup) = call;
    group->last_setup = call;
    group->blocking |= call->comm->config.blocking;
    return ncclSuccess;
}

static struct group_ops *group_ops_for(struct group *group, struct ncclComm *comm)
{
    for (size_t index = group->comm_count; index-- > 0;)
        if (group->comm_ops[index].comm == comm)
            return &group->comm_ops[index];

    struct group_ops *comm_ops = reallocarray(group->comm_ops, group->comm_count + 1, sizeof *comm_ops);
    if (!comm_ops)
        return NULL;
    comm_retain(comm);
    group->comm_ops = comm_ops;
    comm_ops[group->comm_count] = (struct group_ops){.comm = comm};
    return &comm_ops[group->comm_count++];
}

/* Returns `array` with room for one more element, or NULL, in which case it is unchanged. */
static void *array_reserve(void *array, size_t count, size_t size)
{
    /* The capacity is FIRST_CAPACITY, doubled until it holds `count`. */
    bool full = count == 0 || (count >= FIRST_CAPACITY && (count & (count - 1)) == 0);
    return full ? reallocarray(array, count ? 2 * count : FIRST_CAPACITY, size) : array;
}

static ncclResult_t group_append(struct group *group, struct ncclComm *comm, const struct group_op *entry)
{
    struct group_ops *ops = group_ops_for(group, comm);
    struct group_op *entries = ops ? array_reserve(ops->entries, ops->count, sizeof *entries) : NULL;

    if (!entries)
        return group_record_error(error_from_errno("cannot add an operation to the group"));
    ops->entries = entries;
    entries[ops->count] = *entry;
    entries[ops->count++].position = group->call_count++;
    return ncclSuccess;
}

ncclResult_t group_add_work(struct ncclComm *comm, struct work *work, void *stream)
{
    if (!group_is_open())
        return launch_one(comm, work, stream);
    return group_append(&open_group, comm, &(struct group_op){.work = *work, .stream = stream});
}

ncclResult_t group_add_norm(struct ncclComm *comm, struct work *work, const struct norm *norm, void *stream)
{
    ncclGroupStart();
    return group_end_internal(
        group_append(&open_group, comm, &(struct group_op){.work = *work, .stream = stream, .norm = *norm}));
}

ncclResult_t group_add_one_sided(struct rma_call *call)
{
    struct group *group = &open_group;

    struct rma_call *calls =
        group->depth > 0 ? array_reserve(group->one_sided, group->one_sided_count, sizeof *calls) : NULL;
    if (calls) {
        group->one_sided = calls;
        comm_retain(call->comm);
        call->serial = group->call_count++;
        group->one_sided[group->one_sided_count++] = *call;
        return ncclSuccess;
    }
    ncclResult_t result = group->depth == 0
                              ? rma_run(call, 1)
                              : group_record_error(error_from_errno("cannot add an operation to the group"));
    rma_call_release(call);
    return result;
}

/* Operations must run after the set-up calls, so those run in the background only in a group without any. */
static ncclResult_t group_set_up(const struct group *group)
{
    if (group->failure != ncclSuccess) {
        setups_discard(group->first_setup, group->failure);
        return group->failure;
    }
    if (!group->first_setup)
        return ncclSuccess;
    return setups_run(group->first_setup,
                      !group->blocking && group->comm_count + group->one_sided_count == 0);
}

static ncclResult_t group_run(const struct group *group)
{
    TRY(group_set_up(group));
    return phases_run(
        &(struct group_calls){group->comm_ops, group->comm_count, group->one_sided, group->one_sided_count});
}

/* A simulated group still runs its set-up calls, since the application already has their handles. */
static ncclResult_t group_simulate(const struct group *group, ncclSimInfo_t *simulation)
{
    ncclResult_t result = group_set_up(group);

    if (result == ncclSuccess || result == ncclInProgress)
        simulation->estimatedTime = (float)(estimate_one_sided(group->one_sided, group->one_sided_count) +
                                            estimate_ops(group->comm_ops, group->comm_count));
    return result;
}

static void group_clear(const struct group *group)
{
    for (size_t index = 0; index < group->comm_count; index++) {
        comm_release(group->comm_ops[index].comm);
        free(group->comm_ops[index].entries);
    }
    free(group->comm_ops);
    for (size_t index = 0; index < group->one_sided_count; index++) {
        rma_call_release(&group->one_sided[index]);
        comm_release(group->one_sided[index].comm);
    }
    free(group->one_sided);
}

/* A forked child inherits the group that was open at the fork. */
static ncclResult_t group_check_own(const struct group *group, const char *call)
{
    for (const struct setup_call *setup = group->first_setup; setup; setup = setup->next)
        TRY(comm_check_own(setup->comm, call));
    for (size_t index = 0; index < group->comm_count; index++)
        TRY(comm_check_own(group->comm_ops[index].comm, call));
    for (size_t index = 0; index < group->one_sided_count; index++)
        TRY(comm_check_own(group->one_sided[index].comm, call));
    return ncclSuccess;
}

/* Runs the group, unless there is a `simulation` to fill in. */
static ncclResult_t group_end(const char *call, ncclSimInfo_t *simulation)
{
    if (open_group.depth == 0)
        return error_set(ncclInvalidUsage, "%s: this thread has no open group", call);
    if (--open_group.depth > 0)
        return ncclSuccess;

    struct group group = open_group;
    open_group = (struct group){0};
    TRY(group_check_own(&group, call));
    ncclResult_t result = simulation ? group_simulate(&group, simulation) : group_run(&group);
    group_clear(&group);
    return result;
}

ncclResult_t ncclGroupStart(void)
{
    open_group.depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void)
{
    RANGE(__func__, 0);
    return group_end(__func__, NULL);
}

ncclResult_t group_end_internal(ncclResult_t added)
{
    group_record_error(added);
    ncclResult_t ended = group_end("ncclGroupEnd", NULL);
    return added == ncclSuccess ? ended : added;
}

static ncclResult_t simulation_check(const ncclSimInfo_t *simulation)
{
    static const ncclSimInfo_t fresh = NCCL_SIM_INFO_INITIALIZER;

    if (!simulation)
        return error_set(ncclInvalidArgument, "ncclGroupSimulateEnd: simInfo is NULL");
    if (simulation->size < sizeof fresh || simulation->magic != fresh.magic)
        return error_set(ncclInvalidArgument,
                         "ncclGroupSimulateEnd: simInfo did not start as NCCL_SIM_INFO_INITIALIZER");
    return ncclSuccess;
}

/* A bad argument fails the group, but still ends it. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *simInfo)
{
    ncclResult_t checked = group_record_error(simulation_check(simInfo)),
                 ended = group_end(__func__, simInfo);

    return checked == ncclSuccess ? ended : checked;
}
