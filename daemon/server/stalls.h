/* Diagnoses long waits, tells the job, and fails a communicator that is deadlocked. */
#pragma once

#include "daemon/core/comm.h"
#include "daemon/peer/message.h"

/* Watches the ranks from now on, for as long as the node has any. */
void stalls_watch(void);

/* Takes the finding of the node that is surveying the communicator. */
void stalls_receive(struct comm *comm, uint32_t sender, const Ferry__Stall *stall);

/* If the rank's GPU or thread is waiting in another communicator: that one, the one in which its culprit is
 * waiting, and so on. Returns how many, at most LIMIT_STALL_CHAIN. */
size_t stalls_chain(const struct local_rank *local_rank, uint64_t *chain);

/* How long the rank has waited without progress, or 0. */
int64_t rank_waited_ms(const struct local_rank *local_rank);
