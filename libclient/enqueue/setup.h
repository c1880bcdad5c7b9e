/* Runs the set-up calls of a group. */
#pragma once

#include "libclient/enqueue/group.h"

/* Both take a list, finish every call and release its hold. */

/* Gives ncclInProgress, if they went into the `background`, and else the first failure. */
ncclResult_t setups_run(struct setup_call *calls, bool background);

/* For a group that has failed. Peers are told where a call has a `reject`, so that they do not wait. */
void setups_discard(struct setup_call *calls, ncclResult_t reason);

/* In place of `model`, whose arguments were bad, adds a call that fails on every rank with `result`. */
ncclResult_t setup_add_rejection(const struct setup_call *model, ncclResult_t result);
