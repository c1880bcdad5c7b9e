/* Estimates how long works take, from their algorithms. docs/reference/api.md states the model. */
#pragma once

#include "libclient/algo/network.h"

/* In microseconds, and bytes per microsecond. */
struct cost_rates {
    double exchange;      /* what each rank of a team adds to an exchange within the node */
    double channel_speed; /* of one channel's moves */
    bool channels_share;  /* one thread makes the moves of all */

    /* Between nodes. */
    double launch;
    double least_chunk;     /* a shorter one takes as long to move */
    double iteration;       /* of the executor's bookkeeping; a round has two, and an unrolled call none */
    double round;           /* from posting a message to seeing the partner's */
    double posting;         /* what each message takes of its channel */
    double message;         /* what each takes of a progress thread */
    double slot;            /* what a send or a receive takes for each slot, beside its copy */
    double memory_speed;    /* of reads and writes together, */
    uint32_t sharers;       /* for this many ranks on the device */
    double node_link_speed; /* of what a rank pulls from the others of its node */
    double link_speed;
    bool link_per_rank; /* or else a node's ranks share one */
};

/* `megabits` is the link's speed, or 0 if that is unknown. */
struct cost_rates cost_rates_for(bool gpu, uint32_t megabits, bool rdma);

/* Of a collective across nodes, which network_cut() has cut. */
double cost_across_nodes(const struct cost_rates *rates, const struct plan *plan, const struct work *work,
                         bool registered);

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

/* Takes a work that has been addressed but not planned. `registered` counts only between nodes. */
void cost_add(struct cost *cost, const struct work *work, bool registered);

double cost_microseconds(const struct cost *cost);
