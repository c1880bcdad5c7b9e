/* ncclGetUniqueId and the ncclCommInit functions. */
#include "ipc/settings.h"
#include "libclient/init/create.h"
#include "libclient/runtime/ranges.h"
#include "libclient/runtime/runtime.h"

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId)
{
    REQUIRE_NOT_NULL(__func__, uniqueId);
    TRY(settings_verify());
    const char *address = setting_text(SETTING_NCCL_COMM_ID);
    return address ? unique_id_make_fixed(address, uniqueId) : unique_id_make(uniqueId);
}

static ncclResult_t init_rank(const char *call, ncclComm_t *comm, int nranks, const ncclUniqueId *ids,
                              int id_count, int rank, const ncclConfig_t *given)
{
    RANGE(call, 0);
    struct comm_config config;

    REQUIRE_NOT_NULL(call, comm);
    *comm = NULL;
    if (nranks < 1)
        return error_set(ncclInvalidArgument, "%s: nranks is %d, and must be at least 1", call, nranks);
    if (rank < 0 || rank >= nranks)
        return error_set(ncclInvalidArgument, "%s: rank is %d, outside 0 to %d", call, rank, nranks - 1);
    TRY(config_read(given, call, &config));
    return comm_create_from_id(comm, nranks, ids, id_count, rank, &config, NULL);
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank)
{
    return group_record_error(init_rank(__func__, comm, nranks, &commId, 1, rank, NULL));
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config)
{
    return group_record_error(init_rank(__func__, comm, nranks, &commId, 1, rank, config));
}

/* NCCL uses several ids to spread bootstrap connections. Here each rank joins at its own daemon, so the first
 * id is enough. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t *newcomm, int nranks, int myrank, int nId,
                                      ncclUniqueId *commIds, ncclConfig_t *config)
{
    if (!commIds)
        return group_record_error(error_set(ncclInvalidArgument, "%s: commIds is NULL", __func__));
    if (nId < 1 || nId > nranks)
        return group_record_error(error_set(
            ncclInvalidArgument, "%s: nId is %d, outside 1 to nranks, which is %d", __func__, nId, nranks));
    return group_record_error(init_rank(__func__, newcomm, nranks, commIds, nId, myrank, config));
}

static ncclResult_t init_each(ncclComm_t *comm, int ndev, const int *devlist)
{
    struct comm_config config;
    struct device *device;
    ncclUniqueId id;

    TRY(config_read(NULL, "ncclCommInitAll", &config));
    TRY(settings_verify());
    TRY(unique_id_make_local(&id));
    for (int rank = 0; rank < ndev; rank++) {
        TRY(runtime_device(devlist ? devlist[rank] : rank, &device));
        TRY(comm_create_from_id(&comm[rank], ndev, &id, 1, rank, &config, device));
    }
    return ncclSuccess;
}

ncclResult_t ncclCommInitAll(ncclComm_t *comm, int ndev, const int *devlist)
{
    RANGE(__func__, 0);
    if (!comm)
        return group_record_error(error_set(ncclInvalidArgument, "%s: comm is NULL", __func__));
    if (ndev < 0 || ndev > LIMIT_LOCAL_RANKS)
        return group_record_error(error_set(ncclInvalidArgument, "%s: ndev is %d, outside 0 to %d", __func__,
                                            ndev, LIMIT_LOCAL_RANKS));
    for (int rank = 0; rank < ndev; rank++)
        comm[rank] = NULL;

    ncclGroupStart();
    return group_end_internal(init_each(comm, ndev, devlist));
}
