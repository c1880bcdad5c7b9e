/* Prints a GPU operation's failure that the application has not seen, before the kernel faults its stream. */
#pragma once

#include "libclient/comm/comm.h"

/* For an initialized communicator. Does nothing on `host`, where calls return their errors. */
void error_watchdog_add(struct ncclComm *comm);

/* On return the service thread no longer uses `comm`. It need not have been added. */
void error_watchdog_remove(struct ncclComm *comm);
