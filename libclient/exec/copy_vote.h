/*
 * Settles whether an eager operation on the copy engines is zero-copy.
 *
 * A copy needs its addresses when it is enqueued. So each rank of the team offers its own in the flag page,
 * and waits a moment for the others. If all have come by then, the operation is zero-copy. A rank that is
 * tired of waiting, or whose peers have not mapped its buffers, closes the ballot, and all stage.
 */
#pragma once

#include "kernels/flag_page.h"

/* A rank's part in the votes of one queue, which starts as zeros. */
struct copy_voter {
    uint64_t number;     /* of the current vote */
    uint64_t agreements; /* before it. Their parity chooses the offer, which peers read after the vote. */
    int64_t deadline;
};

enum vote { VOTE_OPEN, VOTE_ZERO_COPY, VOTE_STAGED };

/* Begins the next vote. A rank that agrees has written its offer. */
void vote_cast(struct copy_ballot *ballot, struct copy_voter *voter, bool agrees, uint32_t wait_us);

/* Does not wait. Once the result is not VOTE_OPEN, it is the same on every rank, and must not be asked again.
 */
enum vote vote_count(struct copy_ballot *ballot, struct copy_voter *voter, uint32_t voters);
