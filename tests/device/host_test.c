/* The host's side of the device API. */
#include "kernels/include/nccl_device.h"
#include "tests/hip_shim/hip_shim.h"
#include "tests/support/clock.h"
#include "tests/support/context.h"
#include "tests/support/gpu.h"
#include "tests/support/sandbox.h"

#include <criterion/criterion.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

TestSuite(host, .init = sandbox_open, .timeout = 90);
TestSuite(creation, .init = gpu_require, .timeout = 90);

Test(host, structures_have_nccls_layout)
{
    CHECK_EQ(sizeof(ncclTeam_t), 12);
    CHECK_EQ(offsetof(ncclCommProperties_t, commHash), 56);
    CHECK_EQ(offsetof(ncclCommProperties_t, deviceApiSupport), 32);
    CHECK_EQ(offsetof(ncclCommProperties_t, ginType), 36);
    CHECK_EQ(offsetof(ncclCommProperties_t, railedGinType), 48);
    CHECK_EQ(offsetof(ncclDevCommRequirements_t, magic), 8);
}

Test(host, team_arithmetic_agrees_with_enumeration)
{
    enum { RANKS = 24 };

    for (int rank = 0; rank < RANKS; rank++)
        for (int row = 1; row <= RANKS; row += RANKS % (row + 1) ? row : 1) {
            ncclTeam_t world = {RANKS, rank, 1}, column = ncclTeamOuterFactor(world, RANKS % row ? 1 : row);
            ncclTeam_t teams[] = {column,
                                  ncclTeamInnerFactor(world, column.stride),
                                  ncclTeamInnerFactor(column, column.nRanks % 2 ? 1 : 2),
                                  {column.nRanks, column.nRanks - 1 - column.rank, -column.stride}};
            for (ncclTeam_t *team = teams; team < teams + 4; team++)
                for (int peer = 0, outside = 0; peer < RANKS; peer++) {
                    int member = team->nRanks - 1;
                    while (member >= 0 && rank + (member - team->rank) * team->stride != peer)
                        member--;
                    CHECK_EQ(ncclTeamRankIsMember(*team, world, peer), member >= 0);
                    if (member >= 0)
                        CHECK_EQ(ncclTeamRankToTeam(*team, world, peer), member);
                    else
                        CHECK_EQ(ncclTeamRankInDifference(world, *team, outside++), peer);
                }
        }
}

static void check_team(ncclTeam_t team, int ranks, int rank, int stride)
{
    CHECKF(team.nRanks == ranks && team.rank == rank && team.stride == stride,
           "{%d, %d, %d} is not {%d, %d, %d}", team.nRanks, team.rank, team.stride, ranks, rank, stride);
}

/* Each rank's part is of another size, and holds its rank at the start. */
static void pointers_check(struct context *context, int lsa_size)
{
    int first = context->index / lsa_size * lsa_size, value;
    size_t size = 64 + (size_t)context->index;
    ncclWindow_t window;
    void *memory, *pointer, *same;

    CHECK_NCCL(ncclMemAlloc(&memory, size));
    context_upload(context, memory, &context->index, sizeof(int));
    CHECK_NCCL(ncclCommWindowRegister(context->comm, memory, size, &window, 0));
    for (int peer = 0; peer < context->count; peer++) {
        CHECK_NCCL(ncclGetPeerDevicePointer(window, 4, peer, &pointer));
        CHECK_EQ(pointer != NULL, peer >= first && peer < first + lsa_size);
        if (!pointer)
            continue;
        CHECK_NCCL(ncclGetLsaDevicePointer(window, 0, peer - first, &same));
        CHECK(pointer == (char *)same + 4);
        context_download(context, &value, same, sizeof value);
        CHECK_EQ(value, peer);
        CHECK_REFUSED(ncclGetPeerDevicePointer(window, 64 + (size_t)peer, peer, &same), ncclInvalidArgument,
                      "offset");
    }
    CHECK_NCCL(ncclGetLsaMultimemDevicePointer(window, 0, &same));
    CHECK(!same);
    CHECK_REFUSED(ncclGetMultimemDevicePointer(window, 0, (ncclMultimemHandle_t){0}, &same),
                  ncclInvalidArgument, "multimem");
    CHECK_REFUSED(ncclGetLsaDevicePointer(window, 0, lsa_size, &same), ncclInvalidArgument, "lsaRank");
    CHECK_REFUSED(ncclGetPeerDevicePointer(window, 0, -1, &same), ncclInvalidArgument, "peer");
    CHECK_REFUSED(ncclGetPeerDevicePointer(window, 0, 0, NULL), ncclInvalidArgument, "outPtr");
    rank_barrier(context->rank);
    CHECK_NCCL(ncclCommWindowDeregister(context->comm, window));
    CHECK_REFUSED(ncclGetLsaDevicePointer(window, 0, 0, &same), ncclInvalidUsage, "deregistered");
    CHECK_NCCL(ncclMemFree(memory));
}

static void teams_check(struct rank *rank)
{
    struct context context = context_open(rank);
    ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
    int size = *(const int *)rank->argument, me = rank->index;

    check_team(ncclTeamWorld(context.comm), rank->count, me, 1);
    check_team(ncclTeamLsa(context.comm), size, me % size, 1);
    check_team(ncclTeamRail(context.comm), rank->count / size, me / size, size);
    CHECK_EQ(ncclTeamRankToWorld(context.comm, ncclTeamRail(context.comm), 0), me % size);
    CHECK_EQ(ncclTeamRankToLsa(context.comm, ncclTeamWorld(context.comm), me / size * size), 0);

    CHECK_NCCL(ncclCommQueryProperties(context.comm, &properties));
    CHECK(properties.rank == me && properties.nRanks == rank->count &&
          properties.nLsaTeams == rank->count / size);
    CHECK_EQ(properties.deviceApiSupport, device_backend() != DEVICE_HOST);
    CHECK(properties.ginType == NCCL_GIN_TYPE_PROXY && properties.hostRmaSupport &&
          !properties.multimemSupport);
    CHECK(properties.ginSupport[NCCL_GIN_TYPE_PROXY] && !properties.ginSupport[NCCL_GIN_TYPE_GDAKI]);
    CHECK_EQ(properties.devCommRuntimeVersionSize, sizeof(ncclDevComm_t));
    uint64_t hash = properties.commHash;
    rank_broadcast(rank, 0, &hash, sizeof hash);
    CHECK(hash && hash == properties.commHash);
    pointers_check(&context, size);
    context_close(&context);
}

static void teams_run(const char *nodes, int lsa_size)
{
    int node_of[JOB_MAX_RANKS], ranks = (int)strlen(nodes);

    for (int rank = 0; rank < ranks; rank++)
        node_of[rank] = nodes[rank] - '0';
    job_finish(job_start(&(struct job_options){
        .ranks = ranks, .body = teams_check, .argument = &lsa_size, .node_of = node_of}));
}

Test(host, lsa_teams_are_the_greatest_common_divisor_of_runs)
{
    teams_run("000", 3);
    teams_run("000011", 2);
    teams_run("001100", 2);
    teams_run("00011", 1);
}

static void refusals(struct rank *rank)
{
    struct context context = context_open(rank);
    const ncclDevCommRequirements_t plain = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    ncclDevCommRequirements_t requirements = plain;
    ncclCommProperties_t properties = {0};
    ncclDevResourceRequirements_t resource;
    ncclLsaBarrierHandle_t handle;
    ncclDevComm_t view;

    CHECK_EQ(ncclTeamLsa(NULL).nRanks, 0);
    CHECK_EQ(ncclTeamRankToWorld(NULL, ncclTeamWorld(context.comm), 0), -1);
    CHECK_REFUSED(ncclCommQueryProperties(context.comm, NULL), ncclInvalidArgument, "props");
    CHECK_REFUSED(ncclCommQueryProperties(context.comm, &properties), ncclInvalidUsage, "INITIALIZER");
    CHECK_REFUSED(ncclLsaBarrierCreateRequirement(ncclTeamLsa(context.comm), -1, &handle, &resource),
                  ncclInvalidArgument, "nBarriers");
    CHECK_REFUSED(ncclDevCommCreate(context.comm, NULL, &view), ncclInvalidArgument, "reqs");
    CHECK_REFUSED(ncclDevCommCreate(context.comm, &plain, NULL), ncclInvalidArgument, "outDevComm");
    requirements.magic = NCCL_API_MAGIC;
    CHECK_REFUSED(ncclDevCommCreate(context.comm, &requirements, &view), ncclInvalidUsage,
                  "another vendor's");
    requirements.magic = 0;
    CHECK_REFUSED(ncclDevCommCreate(context.comm, &requirements, &view), ncclInvalidUsage, "INITIALIZER");
    if (device_backend() == DEVICE_HOST)
        CHECK_REFUSED(ncclDevCommCreate(context.comm, &plain, &view), ncclInvalidUsage, "host back end");

    /* A program of NCCL 2.29.2 has a shorter structure. */
    properties = (ncclCommProperties_t){40, NCCL_API_MAGIC, NCCL_VERSION(2, 29, 2), .nLsaTeams = -7};
    CHECK_NCCL(ncclCommQueryProperties(context.comm, &properties));
    CHECK(properties.nRanks == 1 && properties.nLsaTeams == -7);
    properties = (ncclCommProperties_t){56, NCCL_API_MAGIC, NCCL_VERSION(2, 30, 7), .commHash = 7};
    CHECK_NCCL(ncclCommQueryProperties(context.comm, &properties));
    CHECK(properties.nLsaTeams == 1 && properties.commHash == 7);
    context_close(&context);
}

Test(host, bad_arguments_and_other_vendors_headers_are_refused)
{
    job_run(1, refusals, NULL);
}

#define CHECK_REQUIREMENT_REFUSED(field, value, result, text)                                                \
    do {                                                                                                     \
        ncclDevCommRequirements_t changed = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;                          \
        changed.field = value;                                                                               \
        CHECK_REFUSED(ncclDevCommCreate(context.comm, &changed, &view), result, text);                       \
    } while (0)

static void bad_requirements(struct rank *rank)
{
    struct context context = context_open(rank);
    ncclDevCommRequirements_t requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    ncclDevResourceRequirements_t crooked = {.bufferAlign = 24}, huge = {.bufferSize = SIZE_MAX};
    ncclDevComm_t view;

    CHECK_REQUIREMENT_REFUSED(lsaMultimem, true, ncclInvalidArgument, "multimem");
    CHECK_REQUIREMENT_REFUSED(lsaLLA2ASlotCount, 1, ncclInvalidArgument, "all-to-all");
    CHECK_REQUIREMENT_REFUSED(cftCaps, NCCL_CFT, ncclInvalidArgument, "cftSupport");
    CHECK_REQUIREMENT_REFUSED(ginType, NCCL_GIN_TYPE_GDAKI, ncclInvalidArgument, "ginType");
    CHECK_REQUIREMENT_REFUSED(barrierCount, -1, ncclInvalidArgument, "barrierCount");
    CHECK_REQUIREMENT_REFUSED(ginSignalCount, INT_MAX, ncclInvalidArgument, "signals");
    CHECK_REQUIREMENT_REFUSED(worldGinBarrierCount, INT_MAX, ncclInvalidArgument, "signals");
    CHECK_REQUIREMENT_REFUSED(resourceRequirementsList, &crooked, ncclInvalidArgument, "bufferAlign");
    CHECK_REQUIREMENT_REFUSED(resourceRequirementsList, &huge, ncclInvalidArgument, "bufferSize");
    CHECK_REQUIREMENT_REFUSED(ginSignalCount, rank->index, ncclInvalidUsage, "disagree");
    CHECK_REQUIREMENT_REFUSED(barrierCount, -rank->index, ncclInvalidArgument, "barrierCount");
    CHECK_REFUSED(ncclDevCommCreate(context.comm, rank->index ? &requirements : NULL, &view),
                  ncclInvalidArgument, "reqs");

    /* The structure of NCCL 2.30 ends before `cftCaps`. */
    requirements.size = offsetof(ncclDevCommRequirements_t, ginCustomStride);
    requirements.cftCaps = NCCL_CFT;
    requirements.ginSignalCount = 1;
    CHECK_NCCL(ncclDevCommCreate(context.comm, &requirements, &view));
    CHECK(view.rank == rank->index && view.nRanks == 2 && view.ginContextCount == 4);
    CHECK_NCCL(ncclDevCommDestroy(context.comm, &view));
    CHECK_REFUSED(ncclDevCommDestroy(context.comm, &view), ncclInvalidUsage, "destroyed");
    context_close(&context);
}

Test(creation, bad_requirements_leave_the_communicator_usable)
{
    job_run(2, bad_requirements, NULL);
}

static void switched_off(struct rank *rank)
{
    const char *setting = rank->argument;
    bool gin_only = strcmp(setting, "NCCL_GIN_ENABLE") == 0;
    ncclDevCommRequirements_t requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
    ncclDevComm_t view;

    setenv(setting, "0", 1);
    struct context context = context_open(rank);
    CHECK_NCCL(ncclCommQueryProperties(context.comm, &properties));
    CHECK_EQ(properties.deviceApiSupport, gin_only);
    CHECK_REQUIREMENT_REFUSED(ginConnectionType, NCCL_GIN_CONNECTION_FULL, ncclInvalidUsage, setting);
    if (gin_only) {
        CHECK_EQ(properties.ginType, NCCL_GIN_TYPE_NONE);
        requirements.barrierCount = 1;
        CHECK_NCCL(ncclDevCommCreate(context.comm, &requirements, &view));
    }
    context_close(&context);
}

Test(creation, settings_switch_it_off)
{
    job_run(2, switched_off, "NCCL_WIN_ENABLE");
    job_run(2, switched_off, "NCCL_GIN_ENABLE");
}

static void frees_deferred(struct rank *rank)
{
    __typeof__(hip_shim_calls) *calls = dlsym(gpu_hip_shim(), "hip_shim_calls");
    __typeof__(hip_shim_count) *count = dlsym(gpu_hip_shim(), "hip_shim_count");
    struct context context = context_open(rank);
    ncclDevCommRequirements_t requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    ncclDevComm_t lasting, passing;

    requirements.ginSignalCount = 1;
    CHECK_NCCL(ncclDevCommCreate(context.comm, &requirements, &lasting));
    uint64_t unpinned = calls("hipHostUnregister");
    int mappings = count().mappings;
    CHECK_NCCL(ncclDevCommCreate(context.comm, &requirements, &passing));
    int each = count().mappings - mappings;
    CHECK_NCCL(ncclDevCommDestroy(context.comm, &passing));
    clock_sleep(0.1);
    CHECK_EQ(calls("hipHostUnregister"), unpinned);

    CHECK_NCCL(ncclDevCommDestroy(context.comm, &lasting));
    while (calls("hipHostUnregister") < unpinned + 2 * (1 + lasting.ginContextCount) ||
           count().mappings > mappings - each / 2)
        clock_sleep(0.01);
    context_close(&context);
}

Test(creation, calls_that_wait_for_kernels_are_put_off_while_one_is_alive)
{
    if (!gpu_hip_shim())
        cr_skip_test("only the HIP shim counts calls");
    job_run(1, frees_deferred, NULL);
}
