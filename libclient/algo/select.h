/* Chooses how a call runs within a node. All ranks must get the same answer. */
#pragma once

#include "libclient/algo/algorithm.h"

struct planner;

struct choice {
    const struct algorithm *algorithm;
    bool ll;               /* if the algorithm has that protocol, and the data fit the LL buffers */
    uint32_t max_channels; /* 0 for as many as the communicator has */
};

/* For a collective of several ranks, or a transfer between two. */
struct choice select_choice(const struct planner *planner, const struct signature *signature);
