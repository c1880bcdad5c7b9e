/* Prints why a GPU operation has failed, before its kernel gives up on the application and faults the stream.
 */
#pragma once

#include "libclient/comm/comm.h"

/* For a communicator that has formed. Does nothing on `host`, where calls return their errors. */
void error_watchdog_add(struct ncclComm *comm);

/* The service thread does not look at it any more on return. It need not have been watched. */
void error_watchdog_remove(struct ncclComm *comm);
