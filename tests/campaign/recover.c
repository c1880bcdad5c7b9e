/* Makes new communicators of the living ranks, by shrinking and growing or from a new id, and uses them. */
#include "tests/campaign/actor.h"

/* Where a node was lost, it and the other nodes are two sides that shrink apart. */
static bool rank_stays(const struct actor *actor, int rank, int beside)
{
    const struct script *script = actor->script;
    int lost = script->node_of[script->victim];
    bool splits = script->fault == FAULT_DAEMON || script->fault == FAULT_CUT;

    return rank_lives(script, rank) && actor->board->seats[rank].can_shrink &&
           (!splits || (script->node_of[rank] == lost) == (script->node_of[beside] == lost));
}

static void comm_try(struct actor *actor, ncclComm_t comm, int index, int count)
{
    struct context context = context_adopt(actor->rank, comm);

    CHECK_EQ(context.index, index);
    CHECK_EQ(context.count, count);
    case_check(&context, &(struct test_case){ALL_REDUCE, ncclInt32, .count = 20001});
    actor->board->findings.results++;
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
static ncclComm_t world_shrink(struct actor *actor)
{
    enum recovery recovery = actor->script->recovery;
    int me = actor->rank->index, excluded[MOST_RANKS], count = 0, index = me;
    ncclComm_t world = actor->comms[WORLD], shrunk = NULL;

    for (int rank = 0; rank < actor->rank->count; rank++) {
        if (!rank_stays(actor, rank, me)) {
            excluded[count++] = rank;
            index -= rank < me;
        }
    }
    if (!actor->seat->can_shrink || count == 0)
        return NULL;
    rank_note(actor->rank, "shrinking");
    if (recovery == RECOVERY_REVOKE && !actor->interrupted)
        CHECK_NCCL(ncclCommRevoke(world, NCCL_REVOKE_DEFAULT));
    int flags = recovery == RECOVERY_SHRINK_ABORT ? NCCL_SHRINK_ABORT : NCCL_SHRINK_DEFAULT;
    ncclResult_t result = ncclCommShrink(world, excluded, count, &shrunk, NULL, flags);
    child_await(world, shrunk, result);
    if (actor->world_has_failed || flags || recovery == RECOVERY_REVOKE) {
        CHECK_NCCL(comm_settle(world, ncclInProgress));
        CHECK_REFUSED(ncclAllGather(NULL, NULL, 0, ncclInt8, world, NULL), ncclInvalidUsage, "revoked");
    }
    comm_try(actor, shrunk, index, actor->rank->count - count);
    actor->board->findings.shrinks += index == 0;
    return shrunk;
}

/* The ranks of a new communicator: the members, if it grows from a shrunk one, and then the other living. */
struct roll {
    int leader;
    int members, count;
    int index;
    bool is_member;
};

static struct roll roll_call(const struct actor *actor, bool grows)
{
    struct roll roll = {.leader = -1};
    int me = actor->rank->index;

    for (int pass = !grows; pass < 2; pass++) {
        for (int rank = 0; rank < actor->rank->count; rank++) {
            bool is_member = grows && rank_stays(actor, rank, roll.leader < 0 ? rank : roll.leader);
            if (!rank_lives(actor->script, rank) || is_member == pass)
                continue;
            roll.leader = roll.leader < 0 ? rank : roll.leader;
            roll.index = rank == me ? roll.count : roll.index;
            roll.is_member |= rank == me && is_member;
            roll.members += is_member;
            roll.count++;
        }
    }
    return roll;
}

static void all_meet(struct actor *actor, const struct roll *roll, ncclComm_t shrunk)
{
    ncclUniqueId *id = &actor->board->id;
    ncclConfig_t config = actor_config(actor);
    ncclComm_t comm = NULL, parent = roll->is_member ? shrunk : NULL;
    ncclResult_t result;

    rank_note(actor->rank, "%s", roll->members ? "growing" : "meeting again");
    if (roll->leader == actor->rank->index) {
        CHECK_NCCL(parent ? ncclCommGetUniqueId(parent, id) : ncclGetUniqueId(id));
        job_post(actor->rank->job, EVENT_INVITED);
    }
    job_await(actor->rank->job, EVENT_INVITED, 1);
    if (roll->members)
        result = ncclCommGrow(parent, roll->count, id, parent ? -1 : roll->index, &comm, &config);
    else
        result = ncclCommInitRankConfig(&comm, roll->count, *id, roll->index, &config);
    child_await(parent ? parent : comm, comm, result);
    comm_try(actor, comm, roll->index, roll->count);
    CHECK_NCCL(ncclCommDestroy(comm));
    actor->board->findings.grows += roll->members && roll->index == 0;
}

void actor_recover(struct actor *actor)
{
    enum recovery recovery = actor->script->recovery;
    ncclComm_t shrunk = world_shrink(actor);
    struct roll roll = roll_call(actor, recovery == RECOVERY_GROW);

    actor_abort(actor, WORLD);
    if (recovery == RECOVERY_RESTART || (recovery == RECOVERY_GROW && roll.members < roll.count))
        all_meet(actor, &roll, shrunk);
    CHECK_NCCL(ncclCommDestroy(shrunk));
}
