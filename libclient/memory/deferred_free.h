/*
 * Defers the runtime calls that wait for every running kernel and stall other threads' launches meanwhile:
 * closing a legacy IPC handle, unpinning, freeing, and on HIP unmapping. They deadlock beside a kernel that
 * waits for a peer, if that peer needs a later launch of this process or its service thread. So they run as
 * jobs, with launches blocked, once no watch is busy.
 *
 * Graphs and the application's own kernels start without the library, and cannot be blocked:
 *
 *   while there is           jobs run
 *   neither                  on the service thread
 *   a graph                  there too, if no replay can depend on this process: see replays_need_nothing();
 *                            otherwise before an eager launch, and as in the next row
 *   a device communicator    in calls that synchronize the device in NCCL too
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/*
 * Bracket a launch, until a watch or deferred_free_graph_add() covers it. Launches do not exclude each other,
 * and may nest. Each call is one atomic operation unless jobs are running.
 */
void deferred_free_launch_begin(void);
void deferred_free_launch_end(void);

/* Tells whether an engine's kernels are running. Its owner sets `busy` and `context`. */
struct deferred_free_watch {
    /* Runs on any thread, with launches blocked. It may take no lock that callers of this module hold. */
    bool (*busy)(void *context);
    void *context;

    struct deferred_free_watch *next;
};

void deferred_free_watch_add(struct deferred_free_watch *watch);
/* `busy` is not running on return. */
void deferred_free_watch_remove(struct deferred_free_watch *watch);

/*
 * Count a graph, whose replays make a watch busy. Add it inside a launch bracket. A callback of the runtime
 * may remove it.
 */
void deferred_free_graph_add(void);
void deferred_free_graph_remove(void);

enum deferred_free_count {
    DEFERRED_FREE_DEVICE_COMMS,       /* and users of the GIN plugin: their kernels make no watch busy */
    DEFERRED_FREE_BOUNCED_MEMORY,     /* for which one-sided operations need the service thread */
    DEFERRED_FREE_SAME_PROCESS_RANKS, /* ranks whose communicator has another rank in this process */
    DEFERRED_FREE_COUNTS,
};

/* `change` is 1 or -1. Adding a device communicator waits for the jobs that are running. */
void deferred_free_count(enum deferred_free_count which, int change);

bool deferred_free_has_device_comms(void);

/* Its owner sets `run` and `bytes`, and embeds it in what is to be freed. */
struct deferred_free_job {
    /* May free the job and add others. It must not launch, nor take a lock that is held around a launch. */
    void (*run)(struct deferred_free_job *job);
    size_t bytes; /* of memory that stays in use until then */

    struct deferred_free_job *next;
};

/* Never waits, and never runs the job itself. */
void deferred_free_add(struct deferred_free_job *job);

/*
 * Runs the jobs on this thread if that is safe now, and returns whether none is left. It may wait for the
 * application's own kernels, so it is for calls that allocate, and not for deregistering or aborting.
 */
bool deferred_free_run(void);

/*
 * The same on the application's thread, which cannot replay a graph meanwhile. They do nothing while the
 * service thread can run the jobs. Only the second may wait for a device communicator's kernel.
 */
void deferred_free_run_before_launch(void);
void deferred_free_run_after_sync(void);

/*
 * For a caller that cannot defer such a call: blocks launches if no watch is busy, and returns whether it
 * did. Graphs are not blocked, so meanwhile the application must launch none that waits for a peer.
 */
bool deferred_free_try_block_launches(void);
void deferred_free_unblock_launches(void);

size_t deferred_free_bytes(void);

/* Whether so much is deferred that mapping_open() refuses memory whose unmapping would add to it. */
bool deferred_free_is_full(void);
