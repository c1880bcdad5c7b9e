/* Packs the FailureUpdate messages that tell other nodes of departures and failures. */
#pragma once

#include "daemon/cluster/cluster.h"

/* How many of the cluster's failures a peer has been sent. */
struct update_cursor {
    uint32_t departures, failures;
    bool link_error;
};

/* Packs the failures after the cursor, if any, and moves it to the end. */
struct msg_batch update_pack(const struct cluster *cluster, struct update_cursor *sent);

/* For a peer that missed this node's departures, and connects after the cluster has been freed. */
void departures_resend(const struct comm *comm, const Ferry__PeerHello *hello, int socket);
