/* Changing a communicator's members, and inits that do not end well. */
#include "tests/conformance/conformance.h"

#include "tests/support/clock.h"

TestSuite(membership, .timeout = TEST_SECONDS);

static ncclResult_t state_of(ncclComm_t comm)
{
    ncclResult_t state = ncclSuccess;
    CHECK_NCCL(ncclCommGetAsyncError(comm, &state));
    return state;
}

static ncclResult_t state_await(ncclComm_t comm, ncclResult_t passing)
{
    ncclResult_t state;
    while ((state = state_of(comm)) == passing)
        clock_sleep(0.001);
    return state;
}

static void child_try(struct rank *rank, ncclComm_t comm, int index, int count)
{
    struct context child = context_adopt(rank, comm);
    CHECK_EQ(child.index, index);
    CHECK_EQ(child.count, count);
    context_exercise(&child);
    context_close(&child);
}

static void work_refuse(const struct context *context)
{
    CHECK_EQ(state_of(context->comm), ncclSuccess);
    CHECK_REFUSED(ncclAllGather(NULL, NULL, 0, ncclInt8, context->comm, context->stream), ncclInvalidUsage,
                  "revoked");
}

/* The same ranks are left out twice, and not every rank takes part in every shrink. */
static void healthy_shrinks_check(struct context *world)
{
    static int lists[][2] = {{0, 2}, {3, 1}, {2, 0}};
    ncclComm_t child = NULL;

    CHECK_REFUSED(ncclCommShrink(world->comm, &world->index, 1, &child, NULL, 0), ncclInvalidArgument,
                  "excludeRanksList");
    int twice[] = {world->index ^ 1, world->index ^ 2, world->index ^ 1};
    CHECK_REFUSED(ncclCommShrink(world->comm, twice, 3, &child, NULL, 0), ncclInvalidArgument,
                  "excludeRanksList[2]");
    for (size_t i = 0; i < LENGTH(lists); i++) {
        if (world->index % 2 == lists[i][0] % 2)
            continue;
        CHECK_NCCL(ncclCommShrink(world->comm, lists[i], 2, &child, NULL, NCCL_SHRINK_DEFAULT));
        child_try(world->rank, child, world->index / 2, 2);
    }
    context_exercise(world);
}

static void revoke_check(struct context *world)
{
    rank_barrier(world->rank);
    CHECK_NCCL(ncclCommRevoke(world->comm, NCCL_REVOKE_DEFAULT));
    CHECK_REFUSED(ncclCommRevoke(world->comm, NCCL_REVOKE_DEFAULT), ncclInvalidArgument, "revoked");
    work_refuse(world);
    struct context child = context_split(world, 0, -world->index);
    CHECK_EQ(child.index, world->count - 1 - world->index);
    context_exercise(&child);
    context_close(&child);
}

/* Rank 1 is lost, and comes back as the last. */
static void replacement_check(struct rank *rank, int flags)
{
    struct context world = context_open(rank);
    ncclComm_t survivors = NULL, grown = NULL;
    ncclUniqueId id = {0};
    int lost = 1, index = rank->index == lost ? 3 : rank->index - (rank->index > lost);

    if (rank->index == lost) {
        CHECK_NCCL(ncclCommAbort(world.comm));
        world.comm = NULL;
    } else {
        ncclResult_t result = element_sum(&world, ncclInt8);
        CHECK_REFUSED(result ? result : state_await(world.comm, ncclSuccess), ncclRemoteError, "rank 1");
        CHECK_NCCL(ncclCommShrink(world.comm, &lost, 1, &survivors, NULL, flags));
        CHECK_NCCL(ncclCommFinalize(world.comm));
        work_refuse(&world);
    }
    if (rank->index == 2)
        CHECK_NCCL(ncclCommGetUniqueId(survivors, &id));
    rank_broadcast(rank, 2, &id, sizeof(id));
    CHECK_NCCL(ncclCommGrow(survivors, 4, survivors ? NULL : &id, survivors ? -1 : 3, &grown, NULL));
    if (survivors)
        child_try(rank, survivors, index, 3);
    child_try(rank, grown, index, 4);
    context_close(&world);
}

/* Rank 0 waits for a peer that never comes, first in an init and then in a split. */
static void lonely_check(struct rank *rank)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclUniqueId unused = context_share_id(rank), id = context_share_id(rank);
    ncclComm_t comm = NULL, child = NULL;
    int count = 0;

    config.blocking = 0;
    if (rank->index == 0) {
        CHECK_EQ(ncclCommInitRankConfig(&comm, 2, unused, 0, &config), ncclInProgress);
        clock_sleep(0.05);
        CHECK_EQ(state_of(comm), ncclInProgress);
        CHECK_REFUSED(ncclCommCount(comm, &count), ncclInvalidArgument, "not ready");
        CHECK_NCCL(ncclCommAbort(comm));
        CHECK_REFUSED(ncclCommCount(comm, &count), ncclInvalidArgument, NULL);
    }
    CHECK_EQ(ncclCommInitRankConfig(&comm, rank->count, id, rank->index, &config), ncclInProgress);
    CHECK_NCCL(state_await(comm, ncclInProgress));
    CHECK_EQ(ncclCommSplit(comm, 0, 0, &child, NULL), ncclInProgress);
    CHECK_NCCL(state_await(comm, ncclInProgress));
    child_try(rank, child, rank->index, rank->count);

    if (rank->index == 0) {
        CHECK_EQ(ncclCommSplit(comm, 0, 0, &child, NULL), ncclInProgress);
        clock_sleep(0.05);
        CHECK_NCCL(ncclCommAbort(comm));
        CHECK(state_await(child, ncclInProgress) != ncclSuccess);
        CHECK_NCCL(ncclCommDestroy(child));
    }
    rank_barrier(rank);
    CHECK_NCCL(ncclCommDestroy(rank->index ? comm : NULL));
}

static void changes_check(struct rank *rank)
{
    struct context world = context_open(rank);
    healthy_shrinks_check(&world);
    revoke_check(&world);
    context_close(&world);
    replacement_check(rank, NCCL_SHRINK_DEFAULT);
    replacement_check(rank, NCCL_SHRINK_ABORT);
    lonely_check(rank);
}

Test(membership, changes_by_shrinking_revoking_growing_and_aborting)
{
    processes_run(4, changes_check);
}

/* Rank 2 aborts in place of its part in a shrink, so the child's daemons never hear of it. */
static void deserter_check(struct rank *rank)
{
    struct context world = context_open(rank);
    ncclComm_t child = NULL;

    rank_barrier(rank);
    if (rank->index < 2) {
        CHECK_REFUSED(ncclCommShrink(world.comm, &(int){3}, 1, &child, NULL, NCCL_SHRINK_DEFAULT),
                      ncclRemoteError, NULL);
        CHECK(child == NULL);
        job_post(rank->job, 0);
    }
    if (rank->index != 2)
        job_await(rank->job, 0, 2);
    CHECK_NCCL(ncclCommAbort(world.comm));
    world.comm = NULL;
    context_close(&world);
}

/* The abort may come before the thread in the background has joined. */
static void early_abort_check(struct rank *rank)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclUniqueId id = context_share_id(rank);
    ncclComm_t comm = NULL;

    config.blocking = rank->index != 0;
    if (rank->index == 0) {
        CHECK_EQ(ncclCommInitRankConfig(&comm, rank->count, id, 0, &config), ncclInProgress);
        CHECK_NCCL(ncclCommAbort(comm));
    }
    rank_barrier(rank);
    if (rank->index != 0)
        CHECK_REFUSED(ncclCommInitRankConfig(&comm, rank->count, id, rank->index, &config), ncclRemoteError,
                      "rank 0");
}

static void desertions_check(struct rank *rank)
{
    deserter_check(rank);
    for (int round = 0; round < 10; round++)
        early_abort_check(rank);
}

Test(membership, nobody_waits_for_a_rank_that_aborted_before_it_joined)
{
    processes_run(4, desertions_check);
}

static void bad_setting_check(struct rank *rank)
{
    ncclComm_t comm = NULL;
    if (rank->index == 1)
        setenv("FERRY_PACKET_BYTES", "plenty", 1);
    ncclResult_t result = ncclCommInitRank(&comm, rank->count, context_share_id(rank), rank->index);
    CHECK_REFUSED(result, ncclInvalidArgument, "FERRY_PACKET_BYTES");
    CHECK(comm == NULL);
    if (rank->index != 1)
        CHECK_CONTAINS(ncclGetLastError(NULL), "rank 1");
}

Test(membership, an_init_that_fails_on_one_rank_tells_all)
{
    setenv("FERRY_BACKEND", "host", 1);
    processes_run(3, bad_setting_check);
}

/* The first init would wait for ever for the second, which names no daemon. */
static void spoilt_group_check(struct rank *rank)
{
    ncclUniqueId ids[2] = {context_share_id(rank)};
    ncclComm_t comms[2];

    CHECK_NCCL(ncclGroupStart());
    for (int i = 0; i < 2; i++)
        CHECK_NCCL(ncclCommInitRank(&comms[i], 2, ids[i], i));
    CHECK_REFUSED(ncclGroupEnd(), ncclInvalidArgument, "id");
    CHECK(!comms[0] && !comms[1]);
}

Test(membership, an_init_that_fails_in_a_group_ends_the_others)
{
    setenv("FERRY_BACKEND", "host", 1);
    processes_run(1, spoilt_group_check);
}
