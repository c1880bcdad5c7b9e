/* Makes new communicators of the living ranks, by shrinking and growing or from a new id, and uses them. */
#include "tests/campaign/campaign_rank.h"

/* Where a node was lost, it and the other nodes are two sides that shrink apart. */
static bool rank_stays(const struct campaign_rank *self, int rank, int beside)
{
    const struct script *script = self->script;
    int lost = script->node_of[script->victim];
    bool splits = script->fault == FAULT_CUT;

    return rank_survives(script, rank) && self->shared->rank_states[rank].can_shrink &&
           (!splits || (script->node_of[rank] == lost) == (script->node_of[beside] == lost));
}

static void comm_try(struct campaign_rank *self, ncclComm_t comm, int index, int count)
{
    struct context context = context_adopt(self->rank, comm);

    CHECK_EQ(context.index, index);
    CHECK_EQ(context.count, count);
    case_check(&context, &(struct test_case){ALL_REDUCE, ncclInt32, .count = 20001});
    self->shared->findings.results++;
    context.comm = NULL;
    context_close(&context);
}

/* A parent that this rank had not yet seen fail may do so at any time, so the child is asked. */
static void child_await(ncclComm_t parent, ncclComm_t child, ncclResult_t result)
{
    CHECK_NCCL(comm_settle(child, result));
    comm_settle(parent, ncclInProgress);
}

/* NULL if this rank is not part of any, or if no rank would be left out. */
static ncclComm_t world_shrink(struct campaign_rank *self)
{
    enum recovery recovery = self->script->recovery;
    int me = self->rank->index, excluded[MOST_RANKS], count = 0, index = me;
    ncclComm_t world = self->comms[WORLD], shrunk = NULL;

    for (int rank = 0; rank < self->rank->count; rank++) {
        if (!rank_stays(self, rank, me)) {
            excluded[count++] = rank;
            index -= rank < me;
        }
    }
    if (!self->rank_state->can_shrink || count == 0)
        return NULL;
    rank_note(self->rank, "shrinking");
    if (recovery == RECOVERY_REVOKE && !self->interrupted)
        CHECK_NCCL(ncclCommRevoke(world, NCCL_REVOKE_DEFAULT));
    int flags = recovery == RECOVERY_SHRINK_ABORT ? NCCL_SHRINK_ABORT : NCCL_SHRINK_DEFAULT;
    ncclResult_t result = ncclCommShrink(world, excluded, count, &shrunk, NULL, flags);
    child_await(world, shrunk, result);
    if (self->world_has_failed || flags || recovery == RECOVERY_REVOKE) {
        CHECK_NCCL(comm_settle(world, ncclInProgress));
        CHECK_REFUSED(ncclAllGather(NULL, NULL, 0, ncclInt8, world, NULL), ncclInvalidUsage, "revoked");
    }
    comm_try(self, shrunk, index, self->rank->count - count);
    self->shared->findings.shrinks += index == 0;
    return shrunk;
}

/* The ranks of a new communicator: the members, if it grows from a shrunk one, and then the other living. */
struct rank_list {
    int leader;
    int members, count;
    int index;
    bool is_member;
};

static struct rank_list rank_list_make(const struct campaign_rank *self, bool grows)
{
    struct rank_list list = {.leader = -1};
    int me = self->rank->index;

    for (int pass = !grows; pass < 2; pass++) {
        for (int rank = 0; rank < self->rank->count; rank++) {
            bool is_member = grows && rank_stays(self, rank, list.leader < 0 ? rank : list.leader);
            if (!rank_survives(self->script, rank) || is_member == pass)
                continue;
            list.leader = list.leader < 0 ? rank : list.leader;
            list.index = rank == me ? list.count : list.index;
            list.is_member |= rank == me && is_member;
            list.members += is_member;
            list.count++;
        }
    }
    return list;
}

static void all_meet(struct campaign_rank *self, const struct rank_list *list, ncclComm_t shrunk)
{
    ncclUniqueId *id = &self->shared->id;
    ncclConfig_t config = campaign_rank_config(self);
    ncclComm_t comm = NULL, parent = list->is_member ? shrunk : NULL;
    ncclResult_t result;

    rank_note(self->rank, "%s", list->members ? "growing" : "meeting again");
    if (list->leader == self->rank->index) {
        CHECK_NCCL(parent ? ncclCommGetUniqueId(parent, id) : ncclGetUniqueId(id));
        job_post(self->rank->job, EVENT_INVITED);
    }
    job_await(self->rank->job, EVENT_INVITED, 1);
    if (list->members)
        result = ncclCommGrow(parent, list->count, id, parent ? -1 : list->index, &comm, &config);
    else
        result = ncclCommInitRankConfig(&comm, list->count, *id, list->index, &config);
    child_await(parent ? parent : comm, comm, result);
    comm_try(self, comm, list->index, list->count);
    CHECK_NCCL(ncclCommDestroy(comm));
    self->shared->findings.grows += list->members && list->index == 0;
}

void campaign_rank_recover(struct campaign_rank *self)
{
    enum recovery recovery = self->script->recovery;
    ncclComm_t shrunk = world_shrink(self);
    struct rank_list list = rank_list_make(self, recovery == RECOVERY_GROW);

    campaign_rank_abort(self, WORLD);
    if (recovery == RECOVERY_RESTART || (recovery == RECOVERY_GROW && list.members < list.count))
        all_meet(self, &list, shrunk);
    CHECK_NCCL(ncclCommDestroy(shrunk));
}
