/* What a rank says, or refuses, when a communicator across nodes must do without RDMA or GPUDirect. */
#pragma once

#include "libclient/session/network.h"

/* After network_probe(): fails if NCCL_IB_HCA matches no NIC. */
ncclResult_t fallback_check_filter(const struct member *member);

/* After network_open(): warns once per process, or fails if FERRY_REQUIRE says so. */
ncclResult_t fallback_check(const struct member *member, const struct network_info *info, bool on_gpu);

/* The same after the failure, just reported on this thread, to give the NIC memory of a GPU. */
ncclResult_t fallback_check_dmabuf(void);
