/* Makes the planner use any algorithm. */
#pragma once

#include "libclient/algo/planner.h"
#include "tests/schedule/call.h"

/* Holds until the next call. Without an algorithm, the library selects again. */
void choice_force(struct choice choice);

/* Gives the call any protocol, and any algorithm that supports it. */
void choice_draw(struct random *random, uint32_t ranks, struct call *call);

/* Gives a planner the default selection for these links, as init does. */
void planner_select_for(struct planner *planner, enum link_kind links);

void ring_draw(struct random *random, uint32_t ranks, uint8_t *ring);
