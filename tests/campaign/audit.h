/* Checks that the daemons of a run hold nothing of it. Each check waits for that, and fails if it does not
 * come about. */
#pragma once

#include "tests/campaign/shared_state.h"

/* While the living ranks are still clients, but hold no communicator and no memory. */
void audit_idle(struct job *job, const struct script *script);

/* Once they have all ended. */
void audit_deserted(struct job *job, const struct script *script);
