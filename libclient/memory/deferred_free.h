/*
 * Puts off the runtime calls that wait for every running kernel and stall other threads' launches meanwhile:
 * closing a legacy IPC handle, unpinning, freeing, and on HIP unmapping. Made beside a kernel that waits for
 * a peer, they deadlock, if that peer needs a later launch of this process or its service thread. So they are
 * made with launches locked out, once no watch is busy.
 *
 * Graphs and the application's own kernels start without the library, and cannot be locked out:
 *
 *   while there is           jobs run
 *   neither                  on the service thread
 *   a graph                  there too, if no replay can need either: see replays_need_nothing();
 *                            else before an eager launch, and as in the next row
 *   a device communicator    in calls that wait for the device in NCCL too
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/*
 * Bracket a launch, from before it until a watch or a hold covers it. Launchers do not exclude each other,
 * and may nest. Each call is one atomic operation unless jobs are running.
 */
void deferred_free_launch_begin(void);
void deferred_free_launch_end(void);

/* Its owner sets `busy` and `context`. */
struct deferred_free_watch {
    /*
     * Whether eager work is in flight. It is called on any thread with launches locked out, so it must take
     * no lock that is held around a call to the reaper.
     */
    bool (*busy)(void *context);
    void *context;

    struct deferred_free_watch *next;
};

void deferred_free_watch_add(struct deferred_free_watch *watch);
/* `busy` is not running on return. */
void deferred_free_watch_remove(struct deferred_free_watch *watch);

/*
 * A hold stands for a graph, whose replays make a watch busy. Take it inside a launch bracket. It may be
 * given up from a callback of the runtime.
 */
void deferred_free_graph_add(void);
void deferred_free_graph_remove(void);

enum deferred_free_count {
    DEFERRED_FREE_DEVICE_COMMS,       /* and users of the GIN table: their kernels make no watch busy */
    DEFERRED_FREE_BOUNCED_MEMORY,     /* memory for which one-sided operations need the service thread */
    DEFERRED_FREE_SAME_PROCESS_RANKS, /* ranks whose communicator has another rank in this process */
    DEFERRED_FREE_COUNTS,
};

/* `change` is 1 or -1. It waits for jobs that are running only when it adds a device communicator. */
void deferred_free_count(enum deferred_free_count which, int change);

bool deferred_free_has_device_comms(void);

/* Its owner sets `run` and `bytes`, and embeds it in what is to be freed. */
struct deferred_free_job {
    /* May free the job and defer others. It must not launch, nor take a lock that is held around a launch. */
    void (*run)(struct deferred_free_job *job);
    size_t bytes; /* of memory that stays in use until then */

    struct deferred_free_job *next;
};

/* Never waits, and never runs the job itself. */
void deferred_free_add(struct deferred_free_job *job);

/*
 * Runs the jobs on this thread if that is safe now, and tells whether none is left. It may wait for the
 * application's own kernels, so it is for calls that allocate, and not for deregistering or aborting.
 */
bool deferred_free_run(void);

/*
 * The same on the application's thread, which starts no kernel meanwhile, so graphs are no obstacle. They do
 * nothing while the service thread can run the jobs. Only the second may wait for a device communicator's
 * kernel.
 */
void deferred_free_run_before_launch(void);
void deferred_free_run_after_sync(void);

/*
 * For a caller that cannot put such a call off: locks launches out if no watch is busy, and tells whether it
 * did. Holds do not count, so the application must launch no graph that waits for a peer meanwhile.
 */
bool deferred_free_try_block_launches(void);
void deferred_free_unblock_launches(void);

size_t deferred_free_bytes(void);

/* Whether so much is deferred that buffers that add to it should be staged. mapping_open() asks by itself. */
bool deferred_free_is_full(void);
