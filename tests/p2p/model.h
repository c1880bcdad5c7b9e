/*
 * Runs the p2p engines of ranks on different nodes in one thread. Engines, their copies and the daemons' work
 * are interleaved at random, and time is a count of steps. Every byte that is received is checked.
 */
#pragma once

#include "kernels/net/p2p.h"
#include "tests/support/random.h"

/* Chunks and eager sends are tiny, unless `full_size`. Each rank has up to `engines`, as a GPU has blocks. */
struct model_options {
    uint32_t ranks, engines;
    uint64_t seed;
    bool full_size, sizes_may_differ;
    uint32_t megabits;
};

/* Replaces any earlier model. Returns its random numbers. */
struct random *model_open(struct model_options options);
void model_close(void);

/* Adds a call to the rank's last group. The nth send to a peer meets that peer's nth receive. */
void model_send(uint32_t rank, uint32_t peer, uint64_t bytes, bool registered);
void model_receive(uint32_t rank, uint32_t peer, uint64_t bytes, bool registered);
void model_end_group(uint32_t rank);

/* Runs every rank's groups until nothing moves. With `lateness`, ranks pause for up to that many steps. */
void model_run(uint64_t lateness);

bool model_is_done(uint32_t rank);

/* Why the rank failed, if its `failure` is not 0. */
const struct notice *model_notice(uint32_t rank);

/* The rank departs. Its daemon goes on serving its buffered sends. */
void model_kill(uint32_t rank);

/* The pages that the rank still has in use after freeing all that it can. */
uint64_t model_pages_used(uint32_t rank);

struct model_counts {
    uint64_t zero_copy_bytes; /* put from one registered buffer into another */
    uint64_t fetched_bytes, extents, grants_taken_back;
};

struct model_counts model_counts(void);
