/*
 * A whole job in one thread: each rank has the real CPU executor, and a model of the daemons executes
 * their descriptors after random delays, in order only for each pair of ranks.
 */
#pragma once

#include "kernels/cpu/executor.h"
#include "libclient/algo/network.h"
#include "tests/support/random.h"

/* Under this key, an offset is an address. */
#define CLUSTER_KEY_ANYWHERE 0x7fffffffu

struct cluster;

/* `rank_map` must outlive it. */
/* No rooted call runs ahead, so each failure shows in the call that has it. */
struct cluster *cluster_new(const struct rank_map *rank_map, struct network_tuning tuning,
                            enum partial_sums partial_sums, struct random *random);
void cluster_free(struct cluster *cluster);

/* Adds to a rank's next group. A registered buffer is mapped by its node, and reached by the daemon. */
void cluster_add(struct cluster *cluster, uint32_t rank, struct work work, bool registered);

/* Runs each rank's group until none can go on. Ranks that are still waiting then go on in the next run. */
void cluster_run(struct cluster *cluster);

enum cpu_progress cluster_progress(const struct cluster *cluster, uint32_t rank);
const struct status_page *cluster_status(const struct cluster *cluster, uint32_t rank);
uint64_t cluster_direct_bytes(const struct cluster *cluster);

/* The rank does nothing more, and the others learn that it has died. */
void cluster_kill(struct cluster *cluster, uint32_t rank);
