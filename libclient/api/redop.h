/* The operators that ncclRedOpCreatePreMulSum() makes. */
#pragma once

#include "libclient/comm/comm.h"

/* Sets a work's operator to `op`, which is not a built-in one. The work's type must be set. */
ncclResult_t operator_apply(struct ncclComm *comm, ncclRedOp_t op, const char *call, struct work *work);
