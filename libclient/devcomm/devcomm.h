/* Device communicators: what the application's own kernels need of a communicator. */
#pragma once

#include "libclient/comm/comm.h"
#include "libclient/devcomm/requirements.h"

/* Collective. Completes a `view` that requirements_lay_out() has partly filled in. */
ncclResult_t devcomm_create(struct ncclComm *comm, const struct devcomm_sizes *sizes,
                            struct ncclDevComm *view);

/* Waits for nothing. Fails with ncclInvalidUsage unless `view` is a live one of this communicator. */
ncclResult_t devcomm_destroy(struct ncclComm *comm, const struct ncclDevComm *view);

/* What they have allocated on the GPU. */
size_t devcomms_device_bytes(struct ncclComm *comm);

/* Call it after leaving the communicator. Kernels may still use a device communicator that was not destroyed,
 * so each of those keeps a reference to the communicator's resources. */
void devcomms_close(struct ncclComm *comm);
