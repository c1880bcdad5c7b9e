/* Runs the set-up calls of a group. */
#pragma once

#include "libclient/enqueue/group.h"

/* Both take a list, and finish every call and release its reference. */

/* Returns the first failure, or ncclInProgress with `background`. */
ncclResult_t setups_run(struct setup_call *calls, bool background);

/* For a failed group. Calls that have a `reject` function fail on the peers too. */
void setups_discard(struct setup_call *calls, ncclResult_t reason);

/* For a call with bad arguments: adds one in its place that fails on every rank with `result`. */
ncclResult_t setup_add_rejection(const struct setup_call *model, ncclResult_t result);
