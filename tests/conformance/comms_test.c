/* Making, splitting, querying and ending communicators. */
#include "tests/conformance/conformance.h"

#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"

#include <unistd.h>

TestSuite(comms, .timeout = TEST_SECONDS);

static void comm_try(struct rank *rank, ncclComm_t comm, int index, int count)
{
    int current = device_get();
    struct context context = context_adopt(rank, comm);
    CHECK_EQ(context.index, index);
    CHECK_EQ(context.count, count);
    CHECK_EQ(context.device, on_gpu() ? current : 0);
    context_exercise(&context);
    context_close(&context);
}

static void config_try(struct rank *rank, ncclConfig_t *config)
{
    ncclComm_t comm = NULL;
    int index = rank->count - 1 - rank->index;
    rank_note(rank, "making a communicator with a config of %zu bytes", config ? config->size : 0);
    CHECK_NCCL(ncclCommInitRankConfig(&comm, rank->count, context_share_id(rank), index, config));
    comm_try(rank, comm, index, rank->count);
}

static void configs_check(struct rank *rank)
{
    ncclConfig_t fresh = NCCL_CONFIG_INITIALIZER, tuned = fresh;
    config_try(rank, NULL);
    tuned.blocking = 1;
    tuned.minCTAs = 2;
    tuned.maxCTAs = 4 + rank->index;
    tuned.splitShare = 1;
    tuned.trafficClass = 3;
    tuned.CTAPolicy = NCCL_CTA_POLICY_EFFICIENCY;
    config_try(rank, &tuned);

    /* What follows an older structure is none of it, and a newer one has fields that mean nothing yet. */
    struct {
        ncclConfig_t known;
        char later[64];
    } wide;
    const size_t sizes[] = {offsetof(ncclConfig_t, splitShare), offsetof(ncclConfig_t, commName),
                            offsetof(ncclConfig_t, launchOrderImplicit), offsetof(ncclConfig_t, nvlsHostMode),
                            sizeof(wide)};
    const unsigned versions[] = {NCCL_VERSION(2, 17, 1), NCCL_VERSION(2, 26, 2), NCCL_VERSION(2, 30, 7),
                                 NCCL_VERSION(2, 31, 2), NCCL_VERSION(2, 40, 0)};
    for (size_t i = 0; i < LENGTH(sizes); i++) {
        memset(&wide, 0xee, sizeof(wide));
        memcpy(&wide, &fresh, sizes[i] < sizeof(fresh) ? sizes[i] : sizeof(fresh));
        wide.known.size = sizes[i];
        wide.known.version = versions[i];
        config_try(rank, &wide.known);
    }
}

static void scalable_check(struct rank *rank)
{
    ncclUniqueId ids[2] = {0};
    ncclComm_t comm = NULL;
    for (int i = 0; i < 2; i++) {
        if (rank->index == 2 * i)
            CHECK_NCCL(ncclGetUniqueId(&ids[i]));
        rank_broadcast(rank, 2 * i, &ids[i], sizeof(ids[i]));
    }
    CHECK(memcmp(ids[0].internal, ids[1].internal, sizeof(ids[0].internal)) != 0);
    rank_note(rank, "in ncclCommInitRankScalable");
    CHECK_NCCL(ncclCommInitRankScalable(&comm, rank->count, rank->index, 2, ids, NULL));
    comm_try(rank, comm, rank->index, rank->count);
}

static void progress_await(ncclComm_t comm, ncclResult_t state)
{
    while (state == ncclInProgress) {
        clock_sleep(0.001);
        CHECK_NCCL(ncclCommGetAsyncError(comm, &state));
    }
    CHECK_NCCL(state);
}

/* Each rank's init returns before the next one's begins. */
static void non_blocking_check(struct rank *rank)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclUniqueId id = context_share_id(rank);
    ncclComm_t comm = NULL;
    ncclResult_t state = ncclSuccess;
    config.blocking = 0;
    for (int turn = 0; turn < rank->count; turn++) {
        rank_note(rank, "making a non-blocking communicator, turn %d", turn);
        if (turn == rank->index)
            state = ncclCommInitRankConfig(&comm, rank->count, id, rank->index, &config);
        rank_barrier(rank);
    }
    progress_await(comm, state);
    struct context context = context_adopt(rank, comm);
    context_exercise(&context);
    progress_await(comm, ncclCommFinalize(comm));
    context_close(&context);
}

/* Rank 0 is left out, and all others are split by parity, with falling keys. */
static void colors_check(struct context *world)
{
    int index = world->index, later = (world->count - 1 - index) / 2, earlier = (index - 1) / 2;
    ncclComm_t child = world->comm;
    rank_note(world->rank, "splitting by parity");
    CHECK_NCCL(
        ncclCommSplit(world->comm, index ? index % 2 * 1000 : NCCL_SPLIT_NOCOLOR, -index, &child, NULL));
    if (index == 0)
        CHECK(child == NULL);
    else
        comm_try(world->rank, child, later, earlier + 1 + later);
}

static void splits_check(struct rank *rank)
{
    struct context world = context_open(rank);
    colors_check(&world);

    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t alone = NULL;
    config.maxCTAs = 2;
    CHECK_NCCL(ncclCommSplit(world.comm, world.index, 0, &alone, &config));
    comm_try(rank, alone, 0, 1);

    /* Equal keys keep the order, and children outlive their parent. */
    struct context child = context_split(&world, 7, 42);
    CHECK_EQ(child.index, world.index);
    context_exercise(&world);
    context_close(&world);
    struct context grandchild = context_split(&child, child.index / 2, 0);
    CHECK_EQ(grandchild.index, child.index % 2);
    context_exercise(&child);
    context_close(&child);
    context_exercise(&grandchild);
    context_close(&grandchild);
}

/* Both let enqueued work finish. */
static void ending_check(struct rank *rank, bool finalize)
{
    struct context context = context_open(rank);
    struct trial *trial = trial_open(&context, &(struct test_case){ALL_REDUCE, ncclFloat32, .count = MIB});
    if (rank->index == 1)
        clock_sleep(0.05);
    trial_enqueue(trial);
    if (finalize) {
        CHECK_NCCL(ncclCommFinalize(context.comm));
        trial_verify(trial);
        CHECK(trial_call(trial, context.stream) != ncclSuccess);
    }
    CHECK_NCCL(ncclCommDestroy(context.comm));
    context.comm = NULL;
    trial_finish(trial);
    context_close(&context);
}

/* Ranks end one after the other, so none can have had help from a later one. */
static void local_ending_check(struct rank *rank, ncclResult_t (*end)(ncclComm_t comm))
{
    struct context context = context_open(rank);
    context_exercise(&context);
    for (int turn = 0; turn < rank->count; turn++) {
        rank_barrier(rank);
        rank_note(rank, "ending an idle communicator, turn %d", turn);
        if (turn == rank->index)
            CHECK_NCCL(end(context.comm));
    }
    context.comm = NULL;
    context_close(&context);
    CHECK_NCCL(end(NULL));
}

static void *library_take(const struct allocator *allocator, struct context *context, size_t bytes)
{
    (void)allocator, (void)context;
    void *memory = NULL;
    CHECK_NCCL(ncclMemAlloc(&memory, bytes));
    return memory;
}

static void library_give(const struct allocator *allocator, struct context *context, void *memory,
                         size_t bytes)
{
    (void)allocator, (void)context, (void)bytes;
    CHECK_NCCL(ncclMemFree(memory));
}

static void library_memory_check(struct rank *rank)
{
    static const struct allocator library = {.take = library_take, .give = library_give};
    struct context context = context_open(rank);
    struct random random = random_open(0);
    for (enum collective collective = 0; collective < COLLECTIVES; collective++) {
        struct test_case test = case_draw(&random, rank->count, collective, ncclFloat32, ncclSum,
                                          random_size(&random, 1, 3 * MIB));
        test.allocators[SIDE_INPUT] = rank->index % 2 ? &library : NULL;
        test.allocators[SIDE_OUTPUT] = rank->index / 2 ? &library : NULL;
        case_check(&context, &test);
    }
    CHECK_NCCL(ncclMemFree(NULL));
    context_close(&context);
}

/* Fails unless the daemon knows `count` communicators, in time. */
static void listing_await(size_t count)
{
    for (double deadline = clock_now() + 20;; clock_sleep(0.01)) {
        json_t *comms = ferryctl_json("comms");
        bool right = json_is_array(comms) && json_array_size(comms) == count;
        CHECKF(right || clock_now() < deadline, "not %zu communicators: %s", count, json_dumps(comms, 0));
        json_decref(comms);
        if (right)
            return;
    }
}

static void listing_verify(struct rank *rank, const char *name)
{
    listing_await(1);
    json_t *comms = ferryctl_json("comms"), *comm = json_array_get(comms, 0);
    json_t *ranks = json_object_get(comm, "ranks");
    CHECK_CONTAINS(json_member_string(comm, "name"), name);
    CHECK_EQ(json_array_size(ranks), rank->count);
    for (int i = 0; i < rank->count; i++) {
        const json_t *row = json_array_get(ranks, (size_t)i);
        CHECK_EQ(json_member_integer(row, "rank"), i);
        CHECK_EQ(json_member_integer(row, "pid"), job_pid(rank->job, i));
        CHECK_EQ(json_member_integer(row, "enqueued"), 3);
        CHECK_EQ(json_member_integer(row, "completed"), 3);
    }
    json_decref(comms);
    struct command table = ferryctl("comms");
    CHECK_CONTAINS(table.out, name);
    command_free(&table);
}

static void listing_check(struct rank *rank)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm = NULL;
    config.commName = "data-parallel";
    CHECK_NCCL(ncclCommInitRankConfig(&comm, rank->count, context_share_id(rank), rank->index, &config));
    struct context context = context_adopt(rank, comm);
    for (int i = 0; i < 3; i++)
        case_check(&context, &(struct test_case){ALL_REDUCE, ncclFloat32, .count = 100});
    rank_barrier(rank);
    if (rank->index == 0)
        listing_verify(rank, config.commName);
    rank_barrier(rank);
    context_close(&context);
    if (rank->index == 0)
        listing_await(0);
    rank_barrier(rank);
}

static void lifecycles_check(struct rank *rank)
{
    int version = 0;
    CHECK_NCCL(ncclGetVersion(&version));
    CHECK_EQ(version, 23207);
    context_choose_device(rank->index);
    listing_check(rank);
    configs_check(rank);
    scalable_check(rank);
    non_blocking_check(rank);
    splits_check(rank);
    ending_check(rank, true);
    ending_check(rank, false);
    local_ending_check(rank, ncclCommDestroy);
    local_ending_check(rank, ncclCommAbort);
    library_memory_check(rank);
    CHECK_EQ(device_take_last_error(), 0);
}

Test(comms, are_made_listed_split_and_ended_in_every_way)
{
    processes_run(4, lifecycles_check);
}
