/*
 * The ids of ncclCommInitRankScalable after the first. Ranks meet under the first only, but the join fails if
 * the maker of another dies, and that one's root must learn when to stop listening.
 */
#pragma once

#include "daemon/comm.h"

/* Connects to the roots of the join's spare ids. */
void spare_ids_watch(struct comm *comm, const Ferry__Join *join);

/* The communicator has formed or failed. Tells those roots. */
void spare_ids_withdraw(struct comm *comm);
