/* What the calls on registered buffers and on windows share. */
#pragma once

#include "libclient/comm/comm.h"

/* Holds a communicator whose init has succeeded, even if it has failed since or is busy in the background. */
ncclResult_t comm_acquire_initialized(struct ncclComm *comm, const char *call);
