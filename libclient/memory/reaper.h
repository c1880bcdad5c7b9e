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
void reaper_launch_begin(void);
void reaper_launch_end(void);

/* Its owner sets `busy` and `context`. */
struct reaper_watch {
    /*
     * Whether eager work is in flight. It is called on any thread with launches locked out, so it must take
     * no lock that is held around a call to the reaper.
     */
    bool (*busy)(void *context);
    void *context;

    struct reaper_watch *next;
};

void reaper_watch_add(struct reaper_watch *watch);
/* `busy` is not running on return. */
void reaper_watch_remove(struct reaper_watch *watch);

/*
 * A hold stands for a graph, whose replays make a watch busy. Take it inside a launch bracket. It may be
 * given up from a callback of the runtime.
 */
void reaper_hold(void);
void reaper_unhold(void);

enum reaper_count {
    REAPER_DEVICE_COMMS, /* and users of the GIN table: their kernels make no watch busy */
    REAPER_SERVED,       /* memory for which one-sided operations need the service thread */
    REAPER_CO_RANKS,     /* ranks whose communicator has another rank in this process */
    REAPER_COUNTS,
};

/* `change` is 1 or -1. It waits for jobs that are running only when it adds a device communicator. */
void reaper_count(enum reaper_count which, int change);

bool reaper_has_device_comms(void);

/* Its owner sets `run` and `bytes`, and embeds it in what is to be freed. */
struct reaper_job {
    /* May free the job and defer others. It must not launch, nor take a lock that is held around a launch. */
    void (*run)(struct reaper_job *job);
    size_t bytes; /* of memory that stays in use until then */

    struct reaper_job *next;
};

/* Never waits, and never runs the job itself. */
void reaper_defer(struct reaper_job *job);

/*
 * Runs the jobs on this thread if that is safe now, and tells whether none is left. It may wait for the
 * application's own kernels, so it is for calls that allocate, and not for deregistering or aborting.
 */
bool reaper_drain(void);

/*
 * The same on the application's thread, which starts no kernel meanwhile, so graphs are no obstacle. They do
 * nothing while the service thread can run the jobs. Only the second may wait for a device communicator's
 * kernel.
 */
void reaper_drain_before_launch(void);
void reaper_drain_with_device(void);

/*
 * For a caller that cannot put such a call off: locks launches out if no watch is busy, and tells whether it
 * did. Holds do not count, so the application must launch no graph that waits for a peer meanwhile.
 */
bool reaper_quiet_begin(void);
void reaper_quiet_end(void);

size_t reaper_deferred_bytes(void);

/* Whether so much is deferred that buffers that add to it should be staged. mapping_open() asks by itself. */
bool reaper_full(void);
