/* The device API's host functions: device communicators, their requirements, and communicator properties. */
#include "libclient/devcomm/devcomm.h"

#include <stdlib.h>

#include "libclient/comm/comm.h"
#include "libclient/enqueue/setup.h"
#include "libclient/rma/rma.h"
#include "libclient/rma/window_register.h"
#include "libclient/runtime/error.h"
#include "libclient/runtime/runtime.h"

/* Up to this version the structure ended with `multimemSupport`, and a GIN type that may stay 0. */
#define LAST_VERSION_WITH_FEW_PROPERTIES NCCL_VERSION(2, 29, 3)

static ncclResult_t properties_fill(const struct ncclComm *comm, ncclCommProperties_t *props)
{
    REQUIRE_NOT_NULL("ncclCommQueryProperties", props);
    bool few = props->version <= LAST_VERSION_WITH_FEW_PROPERTIES;
    if (props->magic != NCCL_API_MAGIC || props->size < (few ? offsetof(ncclCommProperties_t, ginType)
                                                             : offsetof(ncclCommProperties_t, commHash)))
        return error_set(
            ncclInvalidUsage,
            "ncclCommQueryProperties: props does not come from NCCL_COMM_PROPERTIES_INITIALIZER");

    props->rank = comm->rank;
    props->nRanks = comm->ranks;
    props->cudaDev = props->nvmlDev = comm->device->ordinal;
    props->deviceApiSupport = comm->device->is_gpu && !comm->windows_off[0];
    props->multimemSupport = false;
    if (few)
        return ncclSuccess;

    bool gin = rma_gin_enabled(comm->rma);
    props->ginType = props->railedGinType = gin ? NCCL_GIN_TYPE_PROXY : NCCL_GIN_TYPE_NONE;
    props->nLsaTeams = comm->ranks / comm->lsa_size;
    props->hostRmaSupport = !comm->windows_off[0] && (gin || props->nLsaTeams == 1);
    if (props->size < offsetof(ncclCommProperties_t, cftSupport))
        return ncclSuccess;

    props->commHash = strtoull(member_comm_id(comm->member), NULL, 16);
    props->ginMinStride = 1;
    props->ginConnectionType = gin ? NCCL_GIN_CONNECTION_FULL : NCCL_GIN_CONNECTION_NONE;
    for (size_t type = 0; type < sizeof props->ginSupport; type++)
        props->ginSupport[type] = gin && type == NCCL_GIN_TYPE_PROXY;
    props->devCommRuntimeVersionSize = sizeof(ncclDevComm_t);
    if (props->size >= sizeof *props)
        props->cftSupport = props->cftMulticastSupport = props->cftCountedSupport = false;
    return ncclSuccess;
}

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t *props)
{
    TRY(comm_acquire_initialized(comm, __func__));
    ncclResult_t result = properties_fill(comm, props);
    comm_release(comm);
    return result;
}

struct create_call {
    struct setup_call call;
    struct devcomm_sizes sizes;
    struct ncclDevComm view, *out;
};

static ncclResult_t create_run(struct setup_call *call)
{
    struct create_call *create = (struct create_call *)call;

    TRY(devcomm_create(call->comm, &create->sizes, &create->view));
    *create->out = create->view;
    return ncclSuccess;
}

static ncclResult_t create_check(const struct ncclComm *comm, const ncclDevCommRequirements_t *reqs,
                                 const ncclDevComm_t *out)
{
    if (!reqs || !out)
        return error_set(ncclInvalidArgument, "ncclDevCommCreate: %s is NULL", reqs ? "outDevComm" : "reqs");
    TRY(requirements_check(reqs));
    if (comm->windows_off[0])
        return error_set(ncclInvalidUsage, "ncclDevCommCreate: kernels need windows, and %s",
                         comm->windows_off);
    if (!comm->device->is_gpu)
        return error_set(ncclInvalidUsage, "ncclDevCommCreate: the host back end runs no kernels");
    return ncclSuccess;
}

/* The requirements are read now, since they need not stay valid until the group ends. */
static ncclResult_t create_add(struct ncclComm *comm, const ncclDevCommRequirements_t *reqs,
                               ncclDevComm_t *out)
{
    struct create_call made = {
        .call = {.comm = comm, .run = create_run, .reject = window_reject},
        .view = {.rank = comm->rank,
                 .nRanks = comm->ranks,
                 .lsaRank = comm->rank % comm->lsa_size,
                 .lsaSize = comm->lsa_size},
        .out = out,
    };

    ncclResult_t result = create_check(comm, reqs, out);
    /* These two failures are the same on every rank, so peers need not be told. */
    if (comm->windows_off[0] || !comm->device->is_gpu)
        return group_record_error(result);
    if (result == ncclSuccess)
        result = requirements_lay_out(reqs, &made.view, &made.sizes);
    if (result != ncclSuccess)
        return setup_add_rejection(&made.call, result);

    struct create_call *create = malloc(sizeof *create);
    if (!create)
        return group_record_error(error_from_errno("cannot allocate a device communicator"));
    *create = made;
    return group_add_setup(&create->call);
}

ncclResult_t ncclDevCommCreate(ncclComm_t comm, const ncclDevCommRequirements_t *reqs,
                               ncclDevComm_t *outDevComm)
{
    TRY(group_record_error(comm_acquire_active(comm, __func__)));
    ncclResult_t result = create_add(comm, reqs, outDevComm);
    comm_release(comm);
    return result;
}

ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const ncclDevComm_t *devComm)
{
    TRY(comm_acquire_initialized(comm, __func__));
    ncclResult_t result = devComm ? devcomm_destroy(comm, devComm)
                                  : error_set(ncclInvalidArgument, "%s: devComm is NULL", __func__);
    comm_release(comm);
    return result;
}

static ncclResult_t barriers_check(const char *call, ncclTeam_t team, int count, const void *handle,
                                   const void *requirement)
{
    if (!handle || !requirement)
        return error_set(ncclInvalidArgument, "%s: %s is NULL", call, handle ? "outReq" : "outHandle");
    if (team.nRanks < 1 || team.nRanks > LIMIT_RANKS)
        return error_set(ncclInvalidArgument, "%s: team has %d ranks", call, team.nRanks);
    return count < 0 ? error_set(ncclInvalidArgument, "%s: nBarriers is %d", call, count) : ncclSuccess;
}

ncclResult_t ncclLsaBarrierCreateRequirement(ncclTeam_t team, int nBarriers,
                                             ncclLsaBarrierHandle_t *outHandle,
                                             ncclDevResourceRequirements_t *outReq)
{
    TRY(barriers_check(__func__, team, nBarriers, outHandle, outReq));
    *outReq = lsa_barrier_requirement(team.nRanks, nBarriers, outHandle);
    return ncclSuccess;
}

ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t comm, ncclTeam_t team, int nBarriers,
                                             ncclGinBarrierHandle_t *outHandle,
                                             ncclDevResourceRequirements_t *outReq)
{
    (void)comm;
    TRY(barriers_check(__func__, team, nBarriers, outHandle, outReq));
    return gin_barrier_requirement(team.nRanks, nBarriers, outHandle, outReq);
}
