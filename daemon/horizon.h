/*
 * An executor looks only at the ranks that its present step waits for. So a rank that waits for a slow peer
 * would not hear that a third is gone until that peer came. The *horizon* is the last collective that every
 * rank which is gone can have finished, and a wait in a later one is ended from here.
 */
#pragma once

#include <stdint.h>

#include "ipc/status_page.h"

struct comm;
struct member;

struct horizon {
    uint64_t last; /* as the status page's `collective` counts */
    uint64_t word; /* the error, with a FAILURE_PEER_ cause; 0 while there is no horizon */
    int64_t since;
};

/* For a rank of this node, while it is still a member. */
void horizon_note_departure(const struct member *member, enum failure_cause cause);

/* For what another node has found. */
void horizon_lower(struct comm *comm, uint64_t last, uint64_t word);
