/* Rounds of traffic for tests to disturb: puts that overwrite each other, gets, and an add with each put. */
#pragma once

#include "tests/rma/rma_rank.h"
#include "tests/support/random.h"

/* Each rank sends to the next. Some adds go through bounce buffers, which keeps the control socket busy. */
struct storm {
    struct rma_rank *self;
    struct random random;
    struct area area, bounced;
    unsigned round; /* from 1 */
};

/* Collective. */
struct storm storm_open(struct rank *rank);
void storm_free(struct storm *storm);

/* Collective. Posts the next round, and waits up to 3 ms. */
void storm_post(struct storm *storm);

/* Waits for the round's end or an error. Data is checked and poisoned as soon as its signal has come. */
void storm_await(struct storm *storm);

/* Once all ranks have awaited the round: nothing is missing, and nothing has landed twice. */
void storm_check(const struct storm *storm);
