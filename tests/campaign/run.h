/* Conducts one run. */
#pragma once

#include "tests/campaign/shared_state.h"

/* Fails as a check does. It changes the caller's environment, and for a cut its network namespace. */
void run_conduct(const struct script *script, struct findings *findings);
