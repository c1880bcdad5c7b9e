/*
 * A training job of 64 ranks on 8 nodes, with emulated NICs. Its ranks make real calls, and sleep in
 * place of computing:
 *
 *   ranks' speeds differ by up to 1.5%, and pipeline stages' work by up to 20%;
 *   each computation varies by 4%;
 *   each rank pauses for up to 0.1 s about once a minute.
 */
#pragma once

#include "tests/support/job.h"

enum { RANKS = 64, NODES = 8, NODE_RANKS = RANKS / NODES };

/* The degrees of parallelism. Neighbouring ranks share tensors. */
struct layout {
    int tensor, pipeline, data;
    int nic_ranks; /* so many neighbours share a NIC */
};

/* Starts the daemons, which serve one job after another. */
void cluster_start(void);

/* Returns once every rank has finished a step. */
struct job *training_start(const struct layout *layout);
void training_finish(struct job *job);

/* Each takes effect at once, and ends when it is called with 1. */
void rank_slow_down(struct job *job, int rank, double factor);
void nic_slow_down(const struct layout *layout, int rank, double factor);
