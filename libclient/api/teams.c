/* The device API's host-side queries: teams, and the addresses of peers' windows. */
#include "kernels/include/nccl_device/core.h"
#include "libclient/comm/comm.h"
#include "libclient/reg/device_window.h"
#include "libclient/runtime/error.h"

/* All zeros for a bad communicator. */
struct teams {
    ncclTeam_t world, lsa, rail;
};

static struct teams teams_of(ncclComm_t comm, const char *call)
{
    if (comm_acquire_initialized(comm, call) != ncclSuccess)
        return (struct teams){0};

    ncclTeam_t world = {comm->ranks, comm->rank, 1};
    struct teams teams = {world, ncclTeamInnerFactor(world, comm->lsa_size),
                          ncclTeamOuterFactor(world, comm->lsa_size)};
    comm_release(comm);
    return teams;
}

ncclTeam_t ncclTeamWorld(ncclComm_t comm)
{
    return teams_of(comm, __func__).world;
}

ncclTeam_t ncclTeamLsa(ncclComm_t comm)
{
    return teams_of(comm, __func__).lsa;
}

ncclTeam_t ncclTeamRail(ncclComm_t comm)
{
    return teams_of(comm, __func__).rail;
}

static int rank_convert(ncclTeam_t to, ncclTeam_t from, int rank)
{
    return to.nRanks ? ncclTeamRankToTeam(to, from, rank) : -1;
}

int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank)
{
    return rank_convert(teams_of(comm, __func__).world, team, rank);
}

int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam_t team, int rank)
{
    return rank_convert(teams_of(comm, __func__).lsa, team, rank);
}

static ncclResult_t window_read(const char *call, ncclWindow_t window, void **out,
                                struct device_window *record)
{
    if (!window || !out)
        return error_set(ncclInvalidArgument, "%s: %s is NULL", call, window ? "outPtr" : "window");
    if (!device_window_read(window, record))
        return error_set(ncclInvalidUsage, "%s: %p is no window, or has been deregistered", call,
                         (void *)window);
    return ncclSuccess;
}

static ncclResult_t part_address(const char *call, const struct device_window *record, size_t offset,
                                 int lsa_rank, void **out)
{
    if (offset >= record->sizes[lsa_rank])
        return error_set(ncclInvalidArgument, "%s: offset is %zu, and the window has %zu bytes on rank %d",
                         call, offset, (size_t)record->sizes[lsa_rank], record->contents.lsaFirst + lsa_rank);
    *out = record->contents.lsaBases[lsa_rank] + offset;
    return ncclSuccess;
}

ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int lsaRank, void **outPtr)
{
    struct device_window record = {0};

    TRY(window_read(__func__, window, outPtr, &record));
    if (lsaRank < 0 || lsaRank >= record.contents.lsaSize)
        return error_set(ncclInvalidArgument, "%s: lsaRank is %d, outside 0 to %d", __func__, lsaRank,
                         record.contents.lsaSize - 1);
    return part_address(__func__, &record, offset, lsaRank, outPtr);
}

ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void **outPtr)
{
    struct device_window record = {0};

    TRY(window_read(__func__, window, outPtr, &record));
    if (peer < 0 || peer >= record.ranks)
        return error_set(ncclInvalidArgument, "%s: peer is %d, outside 0 to %d", __func__, peer,
                         record.ranks - 1);
    int lsa_rank = peer - record.contents.lsaFirst;
    if (lsa_rank >= 0 && lsa_rank < record.contents.lsaSize)
        return part_address(__func__, &record, offset, lsa_rank, outPtr);
    *outPtr = NULL;
    return ncclSuccess;
}

ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t window, size_t offset, void **outPtr)
{
    (void)offset;
    TRY(window_read(__func__, window, outPtr, &(struct device_window){0}));
    *outPtr = NULL;
    return ncclSuccess;
}

ncclResult_t ncclGetMultimemDevicePointer(ncclWindow_t window, size_t offset, ncclMultimemHandle_t multimem,
                                          void **outPtr)
{
    (void)offset, (void)multimem;
    TRY(window_read(__func__, window, outPtr, &(struct device_window){0}));
    return error_set(ncclInvalidArgument, "%s: multimem is no valid handle, since multimemSupport is false",
                     __func__);
}
