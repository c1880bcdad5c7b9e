/* Estimates how long works take, from their algorithms. docs/reference/api.md states the model. */
#pragma once

#include "libclient/algo/network.h"

/* In microseconds, and bytes per microsecond. */
struct cost_rates {
    double exchange;      /* what each rank of a team adds to an exchange within the node */
    double channel_speed; /* of one channel's moves */
    double message;       /* between two nodes */
    double link_speed;
    bool link_per_rank; /* or else a node's ranks share one */
};

/* `megabits` is the link's speed, or 0 if that is unknown. */
struct cost_rates cost_rates_for(bool gpu, uint32_t megabits, bool link_per_rank);

/* These advance side by side. */
enum cost_path {
    PATH_COLLECTIVES,
    PATH_LOCAL_SENDS,
    PATH_LOCAL_RECEIVES,
    PATH_REMOTE_SENDS,
    PATH_REMOTE_RECEIVES,
    PATH_COUNT,
};

/* What a group asks of one communicator. Its maker sets the first two, and the rest starts as zeros. */
struct cost {
    const struct planner *planner;
    struct cost_rates rates;

    double times[PATH_COUNT];
};

/* Takes a work that has been addressed but not planned. */
void cost_add(struct cost *cost, const struct work *work);

double cost_microseconds(const struct cost *cost);
