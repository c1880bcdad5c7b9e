/* Turns an application's requirements into the layout of a device communicator. */
#pragma once

#include "kernels/include/nccl_device/core.h"

/* What a device communicator needs. It must be the same on all ranks. */
struct devcomm_sizes {
    uint64_t resource_bytes;
    uint64_t signals, counters; /* of each context */
    uint64_t contexts;          /* 0 without GIN */
};

/* Fails with ncclInvalidUsage unless they come from Ferry's own initializer. */
ncclResult_t requirements_check(const ncclDevCommRequirements_t *reqs);

/* `view` must have its ranks set. This sets its barrier handles, and the outputs that `reqs` points to. */
ncclResult_t requirements_lay_out(const ncclDevCommRequirements_t *reqs, struct ncclDevComm *view,
                                  struct devcomm_sizes *sizes);

/* `count` must not be negative, and `ranks` must be positive. */
ncclDevResourceRequirements_t lsa_barrier_requirement(int ranks, int count, ncclLsaBarrierHandle_t *handle);
ncclResult_t gin_barrier_requirement(int ranks, int count, ncclGinBarrierHandle_t *handle,
                                     ncclDevResourceRequirements_t *requirement);
