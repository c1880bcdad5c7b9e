/*
 * Communicators with ranks of several jobs on one machine.
 *
 * Each job has a private daemon, its ranks' *home*, so that ending or suspending it spares other jobs. Ranks
 * first join at home. Once all have, the root picks for each machine the daemon of its lowest rank. The other
 * daemons move their ranks there, as *guests*, and the communicator forms when those have joined again.
 *
 * A child communicator's root is its leader's home, so a child without the serving job's ranks does not
 * depend on that job.
 */
#pragma once

#include "daemon/core/comm.h"
#include "ipc/location.h"
#include "proto/peer.pb-c.h"

/* For a private daemon. `boot` is a hash of the kernel's boot id. */
void shared_node_start(const struct location *location, uint64_t boot);

/* Adds this daemon's machine and name, if it is private. */
void shared_node_describe(Ferry__RankJoined *joined);

/* Whether the name is that of another job's daemon on this machine. */
bool shared_node_knows(const char *daemon);

/* Keeps the ranks' homes from the table of a communicator that is forming. */
void homes_keep(struct comm *comm, Ferry__NodeInfo *const *nodes, size_t count);

/* The rank's struct rank_home, which is empty unless its node has ranks of several jobs. */
ProtobufCBinaryData home_of(const struct comm *comm, uint32_t rank);

/* Sends the waiting ranks to that daemon. This one keeps listening until they have left. */
void guests_move(struct comm *comm, const char *daemon);

/* These fail a communicator that has not formed, since the other daemon may never have seen the rank. */
void guest_note_left(struct client *client, uint64_t member_id);
void guests_forget(struct client *client);
