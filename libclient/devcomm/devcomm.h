/* Device communicators: what the application's own kernels need of a communicator. */
#pragma once

#include "libclient/comm/comm.h"
#include "libclient/devcomm/requirements.h"

/* Collective. Completes a `view` that requirements_lay_out() has begun. */
ncclResult_t devcomm_create(struct ncclComm *comm, const struct devcomm_sizes *sizes,
                            struct ncclDevComm *view);

/* Waits for nothing. Fails with ncclInvalidUsage unless `view` is a live one of this communicator. */
ncclResult_t devcomm_destroy(struct ncclComm *comm, const struct ncclDevComm *view);

/* What they have allocated on the GPU. */
size_t devcomms_device_bytes(struct ncclComm *comm);

/* Follows comm_leave(). Kernels may still be using those that are alive, which then keep the fabric. */
void devcomms_close(struct ncclComm *comm);
