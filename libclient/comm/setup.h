/* Runs the set-up calls of a group. */
#pragma once

#include "libclient/comm/group.h"

/* Both take a list, finish every call and release its hold. */

/* Gives ncclInProgress, if they went into the `background`, and else the first failure. */
ncclResult_t setups_run(struct setup_call *calls, bool background);

void setups_discard(struct setup_call *calls, ncclResult_t reason);
