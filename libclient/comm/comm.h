/*
 * One rank's communicator.
 *
 * An abort may come from any thread at any time, so every call *holds* the communicator while it uses it, and
 * whoever lets go last takes it apart.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "libclient/comm/config.h"
#include "libclient/comm/redop.h"
#include "libclient/exec/engine.h"
#include "libclient/rpc/member.h"

struct devcomm;
struct registry;
struct comm_resources;
struct rma;
struct network_planner;

enum comm_state {
    COMM_INITIALIZING, /* or failed to form: then only `member`, `status` and `config` can be relied on */
    COMM_ACTIVE,
    COMM_REVOKED,   /* takes no more operations, but can be split, shrunk and grown */
    COMM_FINALIZED, /* can only be queried and destroyed */
};

/* What it takes to give each child of a communicator an id of its own. */
struct child_ids {
    uint64_t splits;
    uint64_t *shrinks; /* a digest of the ranks that each excluded */
    size_t shrink_count;
    ncclUniqueId grow_id; /* from ncclCommGetUniqueId(), or zeros */
};

struct ncclComm {
    _Atomic uint32_t refs; /* the application's handle is one */
    uint64_t magic;
    _Atomic enum comm_state state;
    _Atomic uint32_t pending;          /* set-up calls that are running in the background */
    _Atomic ncclResult_t async_result; /* of the first of those that failed */
    char *async_text;
    atomic_bool handle_released, aborted, failure_logged;
    atomic_bool aborted_idle; /* nothing was running on its GPU then */
    atomic_bool suspended;    /* it becomes true only under `launch_lock` */

    int rank, ranks;                      /* within the job */
    uint32_t local_rank, local_ranks;     /* within the node: what arenas, status pages and works count in */
    int local_to_rank[LIMIT_LOCAL_RANKS]; /* by local rank */
    int lsa_size;         /* every block of so many ranks is on one node, and can map each other's memory */
    char windows_off[64]; /* empty, or which rank's setting turns windows off for all */
    struct comm_config config;
    int pid;              /* of the process that made it */
    uint32_t gpu_sharers; /* ranks of this communicator, or of an ancestor, on this rank's GPU */

    struct device *device;
    struct member *member;
    struct status_page *status;
    struct registry *registry;
    struct rma *rma;

    /* What kernels touch, which can outlive the communicator. */
    struct comm_resources *resources;
    const struct planner *planner;
    const struct network_planner *network; /* NULL on one node */

    const struct engine_table *engines;
    struct engine *engine;
    pthread_mutex_t
        launch_lock; /* held around each run of the engine, so on `host` while waiting for peers */

    /* These two are unread.c's. */
    struct ncclComm *next_watched;
    int64_t unacked_since;

    pthread_mutex_t lock; /* never held while waiting; guards the rest */
    struct operator_table operators;
    struct ncclComm *pending_child; /* the child that a split is waiting for */
    struct child_ids child_ids;
    struct devcomm *devcomms;
    struct ncclComm *next_retired;
};

/* Makes a communicator that has yet to form. The caller's hold is that of the application's handle. */
ncclResult_t comm_new(const struct comm_config *config, struct ncclComm **comm);

/* Joins as `rank` of `ranks` on `device`, which are set, and sets everything up with the other ranks. If
 * `result` is a failure that was reported on this thread, it joins only to tell them. */
ncclResult_t comm_init(struct ncclComm *comm, const ncclUniqueId *id, ncclResult_t result);

/* Its first step alone: enough for comm_exchange() and for reporting failures. */
ncclResult_t comm_join(struct ncclComm *comm, const ncclUniqueId *id, ncclResult_t result);

/*
 * Holds a communicator, in whatever state, for the API function `call`. Fails with ncclInvalidArgument if the
 * handle is NULL or no longer a communicator.
 */
ncclResult_t comm_acquire_any(struct ncclComm *comm, const char *call);

/* The same, but also fails in a forked child, which shares the arenas and the status page with the real rank.
 */
ncclResult_t comm_acquire(struct ncclComm *comm, const char *call);

/* That check alone, without and with a message. An inherited communicator is never taken apart. */
bool comm_is_inherited(const struct ncclComm *comm);
ncclResult_t comm_check_own(const struct ncclComm *comm, const char *call);

/* Whether this thread has neither made a communicator nor held one as formed, as every operation does. */
bool thread_is_watchdog(void);

/* The same, but also fails unless init has succeeded and no set-up call is running in the background. */
ncclResult_t comm_acquire_ready(struct ncclComm *comm, const char *call);

/* The same, but also fails if it has failed, or been revoked or finalized. */
ncclResult_t comm_acquire_healthy(struct ncclComm *comm, const char *call);

/* The same, but also fails while it is suspended: it can run operations. */
ncclResult_t comm_acquire_active(struct ncclComm *comm, const char *call);

/* That last check alone. A launch repeats it once it has the turn. */
ncclResult_t comm_check_not_suspended(const struct ncclComm *comm, const char *call);

/* One more hold on a communicator that the caller holds. */
void comm_retain(struct ncclComm *comm);
void comm_release(struct ncclComm *comm);

/* Gives up the hold of the application's handle, if that has not been done. */
void comm_release_handle(struct ncclComm *comm);

/* Ends the membership, so that no peer waits for this rank. */
void comm_leave(struct ncclComm *comm, bool aborted);

/* Makes its init, or any other wait for the daemon, fail from now on. */
void comm_cancel(struct ncclComm *comm);

/* Ends the operations in flight, and all later ones. Waits for nothing. */
void comm_interrupt(struct ncclComm *comm);

/* Waits until no eager operation is in flight, or one has failed. */
void comm_drain(struct ncclComm *comm);

/* Keeps the first failure of a call in the background, reported on this thread, for comm_async_error(). */
void comm_set_async_result(struct ncclComm *comm, ncclResult_t result);

/* Interrupts it for good, and forgets its failures: it can then be split, shrunk, grown and destroyed. */
void comm_revoke(struct ncclComm *comm);

/* What ncclCommGetAsyncError() gives. A failure is reported, and counts as seen by the application. */
ncclResult_t comm_async_error(struct ncclComm *comm);

/*
 * An exchange, as member_exchange(), that also spreads failure: it fails on every rank if any passes a
 * `result` other than ncclSuccess, which must have been reported on this thread. `own` and `all` may be NULL.
 */
ncclResult_t comm_exchange(struct ncclComm *comm, ncclResult_t result, const struct exchange_item *own,
                           struct exchange **all);

/* The same within the node, as member_exchange_local(). */
ncclResult_t comm_exchange_local(struct ncclComm *comm, ncclResult_t result, const struct exchange_item *own,
                                 struct exchange **all);
