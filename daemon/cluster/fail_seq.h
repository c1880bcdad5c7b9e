/*
 * An executor watches only the peers of its current step. While it waits for a slow peer, it would miss that
 * a third rank has exited. So the daemon tracks the last collective that every lost rank can have completed,
 * and fails waits in later ones.
 *
 * A rank whose communicator has failed runs no more operations either, even if it stays to shrink. It lowers
 * that sequence number too, and sends and receives that wait for it also fail.
 */
#pragma once

#include "daemon/core/comm.h"

/* Starts polling the status pages. Polling stops when no rank is left. */
void fail_seq_watch(void);

/* Call it for a departing local rank, before freeing it. */
void fail_seq_note_departure(const struct local_rank *local_rank, enum failure_cause cause);

/* Record what another node has found. */
void fail_seq_lower(struct comm *comm, uint64_t last, uint64_t word);
void fail_seq_note_failed(struct comm *comm, uint32_t rank);

/* Whether an untrusted error word is valid for a communicator of `ranks` ranks. */
bool error_word_is_valid(uint64_t word, uint32_t ranks);
