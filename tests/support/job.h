/* Runs a function as several ranks, in forked processes. Ranks assert with check.h. The first that fails,
 * crashes or misses the deadline fails the test and ends the rest; none outlives the test.
 *
 * Ranks inherit the test's memory and environment, so the test itself should call neither the library nor a
 * GPU runtime.
 *
 * Nodes are emulated by NCCL_HOSTID, over loopback unless NCCL_SOCKET_IFNAME or NCCL_IB_DISABLE is set. In
 * two guests (machine.h), each runs the test, and the ranks of every second node. Only pids do not cross
 * between them. A job of processes that names no nodes takes them from TEST_NODES: a digit for each rank,
 * repeated as needed.
 */
#pragma once

#include "tests/support/check.h"

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

enum { JOB_MAX_RANKS = 128, JOB_EVENTS = 64, JOB_SHARED_BYTES = 64 * 1024, JOB_DEFAULT_SECONDS = 60 };

struct job;

struct rank {
    struct job *job;
    int index;
    int count;
    const void *argument;
};

struct job_options {
    int ranks;
    void (*body)(struct rank *rank);
    const void *argument;
    double seconds;     /* the deadline; 0 for JOB_DEFAULT_SECONDS. TEST_JOB_SECONDS overrides it. */
    bool threads;       /* all ranks are threads of one process */
    int nodes;          /* ranks are dealt to this many in blocks; 0 leaves NCCL_HOSTID alone */
    const int *node_of; /* or else each rank's node, from 0 */
};

/* For the test. */

void job_run(int ranks, void (*body)(struct rank *rank), const void *argument);
void job_run_on(int nodes, int ranks, void (*body)(struct rank *rank), const void *argument);
struct job *job_start(const struct job_options *options);
/* Waits for all ranks to return. The shared page can be read afterwards, until job_free(). */
void job_wait(struct job *job);
/* Kills what still runs. Takes NULL. */
void job_free(struct job *job);
/* Waits and frees. */
void job_finish(struct job *job);

/* For the test and for its ranks. */

/* JOB_SHARED_BYTES that start as zeros. */
void *job_shared(struct job *job);
pid_t job_pid(struct job *job, int rank);
int job_node(const struct job *job, int rank);
bool job_spans_nodes(const struct job *job);
/* Whether the rank runs on this machine, as it must for job_pid(), job_stop() and job_continue(). */
bool job_is_here(const struct job *job, int rank);
/* Points this process, and so its ferryctl, at a node's daemon. Ranks start on their own. */
void node_enter(int node);
/* Whether NCCL_IB_DISABLE=0 has nodes talk over RDMA NICs, as tests/vm/verbs does. */
bool nodes_use_rdma(void);

/* An event is a counter, numbered below JOB_EVENTS. Posting adds one; awaiting returns once it has reached
 * `count`. Both order memory. */
void job_post(struct job *job, int event);
void job_await(struct job *job, int event, unsigned count);
unsigned job_posted(struct job *job, int event);

/* Kills a rank, whose death then fails nothing, and returns when it is gone. A rank may name itself. */
void job_kill(struct job *job, int rank);
/* Returns when the rank has stopped. */
void job_stop(struct job *job, int rank);
void job_continue(struct job *job, int rank);

/* For ranks. */

void rank_barrier(struct rank *rank);
/* Gives every rank the `size` bytes, 4 KiB at most, that `root` has at `data`. */
void rank_broadcast(struct rank *rank, int root, void *data, size_t size);
/* Says what this rank is doing, for the report if it fails or hangs. */
__attribute__((format(printf, 2, 3))) void rank_note(struct rank *rank, const char *format, ...);
