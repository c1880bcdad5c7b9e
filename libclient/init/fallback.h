/* Warns or fails when a multi-node communicator must do without RDMA or GPUDirect. */
#pragma once

#include "libclient/comm/comm.h"
#include "libclient/rpc/network.h"

/* After network_open(): warns once per process, or fails if FERRY_REQUIRE says so. Clears `reaches_gpu` if
 * the settings forbid GPUDirect. */
ncclResult_t fallback_check(const struct ncclComm *comm, struct network_info *info);

/* The same after registering GPU memory with the NIC has failed. The cause is this thread's error_text(). */
ncclResult_t fallback_check_dmabuf(void);
