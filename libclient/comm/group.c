/* Collects a thread's calls until its outermost ncclGroupEnd(). */
#include "libclient/comm/group.h"

#include <stdlib.h>

#include "libclient/comm/estimate.h"
#include "libclient/comm/launch.h"
#include "libclient/comm/phases.h"
#include "libclient/comm/setup.h"
#include "libclient/error.h"
#include "libclient/gin/gin.h"

enum { FIRST_ROOM = 8 };

/* All zero between groups, so a thread leaves nothing behind. */
struct group {
    unsigned depth;
    ncclResult_t failure;
    struct setup_call *first_setup, *last_setup;
    bool blocking; /* some set-up call is on a blocking communicator */
    struct order *orders;
    size_t order_count;
    struct rma_call *one_sided; /* each holds its communicator */
    size_t one_sided_count, one_sided_room;
    size_t call_count; /* of both kinds */
};

static _Thread_local struct group open_group;

bool group_is_open(void)
{
    return open_group.depth > 0;
}

ncclResult_t group_note(ncclResult_t result)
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

static struct order *group_order_for(struct group *group, struct ncclComm *comm)
{
    for (size_t index = group->order_count; index-- > 0;)
        if (group->orders[index].comm == comm)
            return &group->orders[index];

    struct order *orders = reallocarray(group->orders, group->order_count + 1, sizeof *orders);
    if (!orders)
        return NULL;
    comm_retain(comm);
    group->orders = orders;
    orders[group->order_count] = (struct order){.comm = comm};
    return &orders[group->order_count++];
}

static bool order_make_room(struct order *order)
{
    if (order->count < order->room)
        return true;

    uint32_t room = order->room ? 2 * order->room : FIRST_ROOM;
    struct order_entry *entries = reallocarray(order->entries, room, sizeof *entries);
    if (entries) {
        order->entries = entries;
        order->room = room;
    }
    return entries;
}

ncclResult_t group_add_work(struct ncclComm *comm, struct work *work, void *stream)
{
    struct group *group = &open_group;

    if (group->depth == 0)
        return launch_one(comm, work, stream);

    struct order *order = group_order_for(group, comm);
    if (!order || !order_make_room(order))
        return group_note(error_from_errno("cannot add an operation to the group"));
    order->entries[order->count++] = (struct order_entry){*work, stream, group->call_count++};
    return ncclSuccess;
}

static bool one_sided_make_room(struct group *group)
{
    if (group->one_sided_count < group->one_sided_room)
        return true;

    size_t room = 2 * group->one_sided_room + FIRST_ROOM;
    struct rma_call *calls = reallocarray(group->one_sided, room, sizeof *calls);
    if (calls) {
        group->one_sided = calls;
        group->one_sided_room = room;
    }
    return calls;
}

ncclResult_t group_add_one_sided(struct rma_call *call)
{
    struct group *group = &open_group;

    if (group->depth > 0 && one_sided_make_room(group)) {
        comm_retain(call->comm);
        call->serial = group->call_count++;
        group->one_sided[group->one_sided_count++] = *call;
        return ncclSuccess;
    }
    ncclResult_t result = group->depth == 0
                              ? gin_run(call, 1)
                              : group_note(error_from_errno("cannot add an operation to the group"));
    gin_release(call);
    return result;
}

/* Operations follow the set-up calls, so those go into the background only where there are none. */
static ncclResult_t group_set_up(const struct group *group)
{
    if (group->failure != ncclSuccess) {
        setups_discard(group->first_setup, group->failure);
        return group->failure;
    }
    if (!group->first_setup)
        return ncclSuccess;
    return setups_run(group->first_setup,
                      !group->blocking && group->order_count + group->one_sided_count == 0);
}

static ncclResult_t group_run(const struct group *group)
{
    TRY(group_set_up(group));
    return phases_run(
        &(struct group_calls){group->orders, group->order_count, group->one_sided, group->one_sided_count});
}

/* Set-up calls do run, since the application holds their handles. */
static ncclResult_t group_simulate(const struct group *group, ncclSimInfo_t *simulation)
{
    ncclResult_t result = group_set_up(group);

    if (result == ncclSuccess || result == ncclInProgress)
        simulation->estimatedTime = (float)(estimate_one_sided(group->one_sided, group->one_sided_count) +
                                            estimate_orders(group->orders, group->order_count));
    return result;
}

static void group_clear(const struct group *group)
{
    for (size_t index = 0; index < group->order_count; index++) {
        comm_release(group->orders[index].comm);
        free(group->orders[index].entries);
    }
    free(group->orders);
    for (size_t index = 0; index < group->one_sided_count; index++) {
        gin_release(&group->one_sided[index]);
        comm_release(group->one_sided[index].comm);
    }
    free(group->one_sided);
}

/* A forked child inherits the group that was open at the fork. */
static ncclResult_t group_check_own(const struct group *group, const char *call)
{
    for (const struct setup_call *setup = group->first_setup; setup; setup = setup->next)
        TRY(comm_check_own(setup->comm, call));
    for (size_t index = 0; index < group->order_count; index++)
        TRY(comm_check_own(group->orders[index].comm, call));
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
    return group_end(__func__, NULL);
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

/* A bad argument fails the group, which ends all the same. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *simInfo)
{
    ncclResult_t checked = group_note(simulation_check(simInfo)), ended = group_end(__func__, simInfo);

    return checked == ncclSuccess ? ended : checked;
}
