/*
 * One rank's communicator: its data, its state and its reference count. init/ creates and destroys it.
 *
 * An abort may come from any thread at any time. So every API call acquires a reference for as long as it
 * uses the communicator, and the last comm_release() destroys it.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "libclient/comm/config.h"
#include "libclient/exec/engine.h"
#include "libclient/rpc/member.h"

enum comm_state {
    COMM_INITIALIZING, /* or init failed; only `member`, `status` and `config` are valid */
    COMM_ACTIVE,
    COMM_REVOKED,   /* takes no more operations, but can be split, shrunk and grown */
    COMM_FINALIZED, /* can only be queried and destroyed */
};

/* What all ranks need to derive the same id for each child communicator. */
struct child_ids {
    uint64_t splits;
    uint64_t *shrinks; /* for each shrink, a hash of the ranks that it excluded */
    size_t shrink_count;
    ncclUniqueId grow_id; /* from ncclCommGetUniqueId(), or zeros */
};

struct ncclComm {
    _Atomic uint32_t refs; /* the application's handle is one */
    uint64_t magic;
    void (*destroy)(struct ncclComm *comm); /* called by the last comm_release() */

    _Atomic enum comm_state state;
    _Atomic uint32_t pending;          /* set-up calls that are running in the background */
    _Atomic ncclResult_t async_result; /* the first failure among those */
    char *async_text;
    atomic_bool handle_released, aborted, failure_logged;
    atomic_bool aborted_idle; /* no kernel was running at the abort */
    atomic_bool suspended;    /* only set under `launch_lock` */

    int rank, ranks;
    uint32_t local_rank, local_ranks; /* within the node; arenas, status pages and works use these */
    int local_to_rank[LIMIT_LOCAL_RANKS];
    int lsa_size;         /* each block of this many consecutive ranks can map each other's memory */
    char windows_off[64]; /* empty, or which rank's setting disables windows for all */
    struct comm_config config;
    int pid;              /* of the process that made it */
    uint32_t gpu_sharers; /* ranks of this communicator, or of an ancestor, on this rank's GPU */
    struct device *device;
    struct member *member;
    struct status_page *status;

    /* Kernels use `resources`, which owns the next four and can outlive the communicator. */
    struct comm_resources *resources;
    struct registry *registry;
    struct rma *rma;
    struct planner *planner;               /* under `launch_lock`, but for what init has set */
    bool may_have_backlog;                 /* some operation was free to run ahead */
    const struct network_planner *network; /* NULL on one node */

    const struct engine_table *engines;
    struct engine *engine;
    pthread_mutex_t launch_lock; /* held around the engine's run(), which on `host` waits for peers */

    /* For init/error_watchdog.c. */
    struct ncclComm *next_watched;
    int64_t unacked_since, trapped_since;
    bool warned;

    pthread_mutex_t lock;      /* guards the rest; never held while waiting */
    struct scaled_sum *redops; /* from ncclRedOpCreatePreMulSum(), unordered */
    size_t redop_count;
    struct ncclComm *pending_child; /* the child that a split is initializing */
    struct child_ids child_ids;
    struct devcomm *devcomms;
    struct ncclComm *next_retired;
};

/* Returns a communicator with one reference, which is the application's handle, or NULL. */
struct ncclComm *comm_alloc(const struct comm_config *config, void (*destroy)(struct ncclComm *comm));

/*
 * These validate a handle for the API function `call`, and take a reference. Each fails wherever those above
 * it do, and also:
 */
/* if the handle is NULL or stale */
ncclResult_t comm_acquire_any(struct ncclComm *comm, const char *call);
/* in a forked child, which shares the arenas and the status page with the real rank */
ncclResult_t comm_acquire(struct ncclComm *comm, const char *call);
/* unless init has succeeded */
ncclResult_t comm_acquire_initialized(struct ncclComm *comm, const char *call);
/* while a set-up call runs in the background */
ncclResult_t comm_acquire_ready(struct ncclComm *comm, const char *call);
/* if it has failed, or been revoked or finalized */
ncclResult_t comm_acquire_healthy(struct ncclComm *comm, const char *call);
/* while it is suspended */
ncclResult_t comm_acquire_active(struct ncclComm *comm, const char *call);

/* Takes another reference. The caller must have one. */
void comm_retain(struct ncclComm *comm);
void comm_release(struct ncclComm *comm);
/* Releases the application's reference, unless that has been done. */
void comm_release_handle(struct ncclComm *comm);

/* Whether it was inherited through fork(). Such a communicator is never destroyed. */
bool comm_is_inherited(const struct ncclComm *comm);
/* Fails if so. */
ncclResult_t comm_check_own(const struct ncclComm *comm, const char *call);
/* A launch repeats this check under the launch lock. */
ncclResult_t comm_check_not_suspended(const struct ncclComm *comm, const char *call);

/* Whether this thread has neither made a communicator nor enqueued work on one, like PyTorch's watchdog. */
bool thread_is_watchdog(void);

/* Makes its init, and any other wait for the daemon, fail from now on. */
void comm_cancel(struct ncclComm *comm);
/* Fails the operations in flight, and all later ones. Does not wait for them. */
void comm_interrupt(struct ncclComm *comm);
/* Interrupts it and clears its asynchronous error. It can then be split, shrunk, grown and destroyed. */
void comm_revoke(struct ncclComm *comm);
/* Waits until no eager operation is in flight, or one has failed. */
void comm_drain(struct ncclComm *comm);
/* Follows that. Sets the error word if a local peer's call differs from one in which this rank ran ahead, and
 * *pending if some peer has yet to make such a call. */
ncclResult_t comm_check_backlog(struct ncclComm *comm, bool *pending);

/* Saves the first failure of a background call, with this thread's error_text(). */
void comm_set_async_result(struct ncclComm *comm, ncclResult_t result);
/* The result of ncclCommGetAsyncError(). A failure is acknowledged, as by failure_report(). */
ncclResult_t comm_async_error(struct ncclComm *comm);

/*
 * The bootstrap all-gather, as member_allgather(). It fails on every rank if any passes a failed `result`,
 * whose message must be that thread's error_text(). `own` and `all` may be NULL.
 */
ncclResult_t bootstrap_allgather(struct ncclComm *comm, ncclResult_t result, const struct allgather_item *own,
                                 struct allgather **all);
/* The same within the node, as member_allgather_local(). */
ncclResult_t bootstrap_allgather_local(struct ncclComm *comm, ncclResult_t result,
                                       const struct allgather_item *own, struct allgather **all);
