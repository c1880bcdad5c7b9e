/* What the calls on registered buffers and on windows share. */
#pragma once

#include "libclient/comm/comm.h"

/* Holds a communicator whose init has succeeded, even if it has failed since or is busy in the background. */
ncclResult_t comm_hold_registry(struct ncclComm *comm, const char *call);
