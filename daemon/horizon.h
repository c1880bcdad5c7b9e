/*
 * An executor looks only at the ranks that its present step waits for. So a rank that waits for a slow peer
 * would not hear that a third is gone until that peer came. The *horizon* is the last collective that every
 * rank which is gone can have finished, and a wait in a later one is ended from here.
 *
 * A rank whose communicator has failed runs no more operations either, though it may stay to shrink. It
 * lowers the horizon too, and a send or a receive that waits for it is ended as well.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "ipc/limits.h"
#include "ipc/status_page.h"

struct comm;
struct member;

struct horizon {
    uint64_t last; /* as the status page's `collective` counts */
    uint64_t word; /* the error, as a rank of any node reads it; 0 while there is no horizon */
    int64_t since;

    uint8_t failed[LIMIT_RANKS / 8]; /* a bit for each rank that has failed */
    uint32_t failed_count;
    int64_t failed_since; /* when the latest of them became known */
};

/* Keeps looking at the status pages for as long as there is a communicator. */
void horizon_watch(void);

/* For a rank of this node, while it is still a member. */
void horizon_note_departure(const struct member *member, enum failure_cause cause);

/* For what another node has found. */
void horizon_lower(struct comm *comm, uint64_t last, uint64_t word);
void horizon_note_failed(struct comm *comm, uint32_t rank);

/* Whether an error word from outside the daemon may be given to the ranks of a communicator of this size. */
bool horizon_word_is_valid(uint64_t word, uint32_t ranks);
