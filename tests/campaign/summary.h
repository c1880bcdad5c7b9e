/* Totals the runs of a campaign. */
#pragma once

#include "tests/campaign/shared_state.h"

struct outcome {
    enum { OUTCOME_FAILED, OUTCOME_SKIPPED, OUTCOME_CLEAN } state;
    uint64_t seed;
    enum fault fault;
    enum trouble trouble;
    struct findings findings;
};

/* Of the clean ones, to stderr. Returns whether each median that is promised within 1 s was. */
bool summary_print(const struct outcome *outcomes, size_t count);
