/*
 * Executes plans symbolically, through the same task.h, header.h and leg.h as the executors.
 *
 * Races are found with vector clocks, and a wait learns only from the very signal that it asks for. So one
 * schedule, which is random, stands for all. Signals alone order data. Headers are sent without a fence, so
 * they order only the reuse of what is polled: mailboxes and inboxes.
 */
#pragma once

#include "libclient/algo/planner.h"
#include "tests/plan/call.h"
#include "tests/plan/verdict.h"

struct checker;

struct outcome {
    enum fault fault;
    const char *reason;
    uint64_t plans;        /* a bit for each that has run */
    uint64_t staged_bytes; /* written to slots */
};

/* The arenas of a new communicator. `planner` must outlive it. */
struct checker *checker_new(const struct planner *planner, uint64_t stream);
void checker_free(struct checker *checker);

/*
 * Runs the calls as one group. Queues and lanes advance independently, but each rank deals the lanes of a
 * queue to a random number of thread blocks, which take theirs one after the other. A call with mismatched
 * ranks must be the last. After that, or a fault, the checker can only be freed.
 */
struct outcome checker_run(struct checker *checker, const struct call *calls, uint32_t count);

/* Advances every channel by this many operations, a multiple of 256, and leaves the arenas as they are. */
void checker_skip(struct checker *checker, uint64_t operations);
