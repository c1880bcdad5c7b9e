/* Rebuilds a communicator's part in its cluster under a new daemon, from the state that its ranks have kept.
 */
#pragma once

#include "daemon/core/comm.h"

/*
 * For each rank that rejoins a communicator of several nodes. `fd` holds its ClusterState, or is -1. The
 * first rank starts the cluster, which is isolated if it cannot be resumed.
 */
void cluster_resume(struct comm *comm, const struct client *client, const Ferry__Join *join, int fd);

/* For a join that began under the last daemon, whose address the table may have. Returns NULL, or a message
 * for the caller to free. */
char *listen_as_listed(struct comm *comm, const Ferry__NodeInfo *own);
