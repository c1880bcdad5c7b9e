/* Buffers are laid out one after another, and signals and counters numbered after the application's own. */
#include "libclient/devcomm/requirements.h"

#include "libclient/runtime/error.h"

#define CALL "ncclDevCommCreate"
#define MAX_RESOURCE_BYTES ((uint64_t)UINT32_MAX * FERRY_RESOURCE_UNIT)

enum { MAX_SIGNALS = 1 << 24, MAX_ALIGNMENT = 4096 };

ncclResult_t requirements_check(const ncclDevCommRequirements_t *reqs)
{
    if (reqs->magic == NCCL_API_MAGIC)
        return error_set(ncclInvalidUsage, CALL
                         ": this program was built with another vendor's nccl_device.h, whose kernels cannot "
                         "use Ferry's windows and queues. Build it again with Ferry's headers.");
    if (reqs->magic != FERRY_DEVICE_MAGIC ||
        reqs->size < offsetof(ncclDevCommRequirements_t, ginCustomStride))
        return error_set(
            ncclInvalidUsage,
            CALL ": reqs has magic %#x, and does not come from NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER "
                 "of Ferry's nccl_device.h",
            reqs->magic);
    return ncclSuccess;
}

static ncclResult_t features_check(const ncclDevCommRequirements_t *reqs)
{
    bool multimem = reqs->lsaMultimem;

    for (const ncclTeamRequirements_t *team = reqs->teamRequirementsList; team; team = team->next)
        multimem |= team->multimem;
    if (multimem)
        return error_set(ncclInvalidArgument, CALL ": reqs asks for multimem, and multimemSupport is false");
    if (reqs->lsaLLA2ABlockCount || reqs->lsaLLA2ASlotCount)
        return error_set(ncclInvalidArgument,
                         CALL ": reqs asks for the LL all-to-all, which Ferry does not offer");
    if ((unsigned)reqs->ginConnectionType > NCCL_GIN_CONNECTION_CUSTOM_ARRAY)
        return error_set(ncclInvalidArgument, CALL ": ginConnectionType is %d, which is unknown",
                         (int)reqs->ginConnectionType);
    /* The structure had no later fields before NCCL 2.31. */
    if (reqs->size < sizeof *reqs)
        return ncclSuccess;
    if (reqs->ginType != NCCL_GIN_TYPE_NONE && reqs->ginType != NCCL_GIN_TYPE_PROXY)
        return error_set(ncclInvalidArgument, CALL ": ginType is %d, and Ferry has only NCCL_GIN_TYPE_PROXY",
                         (int)reqs->ginType);
    if (reqs->cftCaps || reqs->cftBarrierCount)
        return error_set(ncclInvalidArgument,
                         CALL ": reqs asks for the Compute Fabric Transport, and cftSupport is false");
    return ncclSuccess;
}

static ncclResult_t count_check(const char *name, int count)
{
    return count < 0 ? error_set(ncclInvalidArgument, CALL ": %s is %d, which is negative", name, count)
                     : ncclSuccess;
}

#define COUNT_CHECK(from, field) TRY(count_check(#field, (from)->field))

ncclDevResourceRequirements_t lsa_barrier_requirement(int ranks, int count, ncclLsaBarrierHandle_t *handle)
{
    handle->nBarriers = count;
    return (ncclDevResourceRequirements_t){
        .bufferSize = (size_t)count * (size_t)ranks * sizeof(struct ferry_barrier_slot),
        .bufferAlign = _Alignof(struct ferry_barrier_slot),
        .outBufferHandle = &handle->bufHandle,
    };
}

/* A team of one signals nobody, and so needs no GIN. */
ncclResult_t gin_barrier_requirement(int ranks, int count, ncclGinBarrierHandle_t *handle,
                                     ncclDevResourceRequirements_t *requirement)
{
    if (count > MAX_SIGNALS / ranks)
        return error_set(ncclInvalidArgument,
                         "%d GIN barriers of %d ranks need more than the %d signals allowed", count, ranks,
                         MAX_SIGNALS);
    *requirement = (ncclDevResourceRequirements_t){.ginSignalCount = ranks > 1 ? count * ranks : 0,
                                                   .outGinSignalStart = &handle->signal0};
    return ncclSuccess;
}

static ncclResult_t buffer_add(const ncclDevResourceRequirements_t *resource, struct devcomm_sizes *sizes)
{
    uint64_t alignment = resource->bufferAlign;

    if (alignment > MAX_ALIGNMENT || (alignment & (alignment - 1)))
        return error_set(ncclInvalidArgument,
                         CALL ": bufferAlign is %zu, and must be a power of two up to %d",
                         resource->bufferAlign, MAX_ALIGNMENT);
    if (alignment < FERRY_RESOURCE_UNIT)
        alignment = FERRY_RESOURCE_UNIT;
    uint64_t offset = (sizes->resource_bytes + alignment - 1) & -alignment;
    if (offset > MAX_RESOURCE_BYTES || resource->bufferSize > MAX_RESOURCE_BYTES - offset)
        return error_set(ncclInvalidArgument, CALL ": with a bufferSize of %zu, the buffers exceed 512 GiB",
                         resource->bufferSize);
    if (resource->outBufferHandle)
        *resource->outBufferHandle = (uint32_t)(offset / FERRY_RESOURCE_UNIT);
    sizes->resource_bytes = offset + resource->bufferSize;
    return ncclSuccess;
}

static ncclResult_t resource_add(const ncclDevResourceRequirements_t *resource, struct devcomm_sizes *sizes)
{
    COUNT_CHECK(resource, ginSignalCount);
    COUNT_CHECK(resource, ginCounterCount);
    if (resource->outGinSignalStart)
        *resource->outGinSignalStart = (uint32_t)sizes->signals;
    if (resource->outGinCounterStart)
        *resource->outGinCounterStart = (uint32_t)sizes->counters;
    sizes->signals += (uint64_t)resource->ginSignalCount;
    sizes->counters += (uint64_t)resource->ginCounterCount;
    if (sizes->signals > MAX_SIGNALS || sizes->counters > MAX_SIGNALS)
        return error_set(ncclInvalidArgument, CALL ": reqs asks for more than %d signals or counters",
                         MAX_SIGNALS);
    return buffer_add(resource, sizes);
}

static ncclResult_t barriers_add(const ncclDevCommRequirements_t *reqs, struct ncclDevComm *view,
                                 struct devcomm_sizes *sizes)
{
    int rails = view->nRanks / view->lsaSize;
    ncclDevResourceRequirements_t barriers[5];

    COUNT_CHECK(reqs, lsaBarrierCount);
    COUNT_CHECK(reqs, barrierCount);
    COUNT_CHECK(reqs, railGinBarrierCount);
    COUNT_CHECK(reqs, worldGinBarrierCount);
    barriers[0] = lsa_barrier_requirement(view->lsaSize, reqs->lsaBarrierCount, &view->lsaBarrier);
    barriers[1] = lsa_barrier_requirement(view->lsaSize, reqs->barrierCount, &view->hybridLsaBarrier);
    TRY(gin_barrier_requirement(rails, reqs->barrierCount, &view->hybridRailGinBarrier, &barriers[2]));
    TRY(gin_barrier_requirement(rails, reqs->railGinBarrierCount, &view->railGinBarrier, &barriers[3]));
    TRY(gin_barrier_requirement(view->nRanks, reqs->worldGinBarrierCount, &view->worldGinBarrier,
                                &barriers[4]));
    for (size_t index = 0; index < sizeof barriers / sizeof *barriers; index++)
        TRY(resource_add(&barriers[index], sizes));
    return ncclSuccess;
}

ncclResult_t requirements_lay_out(const ncclDevCommRequirements_t *reqs, struct ncclDevComm *view,
                                  struct devcomm_sizes *sizes)
{
    ncclDevResourceRequirements_t own = {.ginSignalCount = reqs->ginSignalCount,
                                         .ginCounterCount = reqs->ginCounterCount};

    *sizes = (struct devcomm_sizes){0};
    TRY(features_check(reqs));
    COUNT_CHECK(reqs, ginContextCount);
    TRY(resource_add(&own, sizes));
    TRY(barriers_add(reqs, view, sizes));
    for (const ncclDevResourceRequirements_t *next = reqs->resourceRequirementsList; next; next = next->next)
        TRY(resource_add(next, sizes));

    int requested = reqs->ginContextCount ? reqs->ginContextCount : 1;
    if (reqs->ginForceEnable || reqs->ginConnectionType != NCCL_GIN_CONNECTION_NONE || sizes->signals ||
        sizes->counters)
        sizes->contexts = (uint64_t)(requested < FERRY_GIN_CONTEXTS ? requested : FERRY_GIN_CONTEXTS);
    return ncclSuccess;
}
