/* Times work on all ranks at once, on one stream. */
#pragma once

#include "tests/bench/collective.h"
#include "tests/support/device.h"

struct timing {
    double seconds; /* for one call; 0 if it was not timed */
    int iterations;
};

/* Returns the stream. */
void *timing_open(void);
void timing_close(void);

/* Runs a one-element AllReduce to its end, and unless -c is 0, fails if it miscounts the ranks. */
void timing_count_ranks(const struct library *library, ncclComm_t comm);

/* Returns a graph of that AllReduce, which has run once. */
struct device_graph *timing_graph_make(const struct library *library);

/* Times `enqueue(call)`. With -G the new graph replaces `*graph` once it has been captured, so that buffers
 * which were registered for the old one stay registered. */
struct timing timing_measure(void (*enqueue)(const struct call *call), const struct call *call,
                             struct device_graph **graph);

/* Runs the call's collective once, to its end; with -G, from a graph. */
void timing_run_once(const struct call *call);
