/*
 * One rank's communicator.
 *
 * An abort may come from any thread at any time, so every call *holds* the communicator while it uses it, and
 * whoever lets go last takes it apart.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "libclient/exec/engine.h"
#include "libclient/session/member.h"

struct registry;
struct fabric;

/* What Ferry uses of an ncclConfig_t, with the settings that override it applied. */
struct comm_config {
    bool blocking;
    int max_blocks;
    char name[LIMIT_NAME_BYTES];
};

/* The operators that ncclRedOpCreatePreMulSum() made. */
struct operator_table {
    struct scaled_sum *rows;
    uint32_t count;
};

enum comm_phase {
    PHASE_FORMING, /* or failed to form: then only `member`, `status` and `config` can be relied on */
    PHASE_OPEN,
    PHASE_REVOKED,   /* takes no more operations, but can be split, shrunk and grown */
    PHASE_FINALIZED, /* can only be queried and destroyed */
};

struct ncclComm {
    uint64_t magic;
    _Atomic uint32_t holds;
    _Atomic enum comm_phase phase;
    _Atomic uint32_t pending;     /* set-up calls that are running in the background */
    _Atomic ncclResult_t outcome; /* of the first of those that failed */
    char *outcome_text;
    bool aborted;

    int rank, ranks;                  /* within the job */
    uint32_t local_rank, local_ranks; /* within the node: what arenas, status pages and works count in */
    int job_ranks[LIMIT_LOCAL_RANKS]; /* by local rank */
    struct comm_config config;

    struct device *device;
    struct member *member;
    struct status_page *status;
    struct registry *registry;

    /* What kernels touch, which can outlive the communicator. */
    struct fabric *fabric;
    const struct planner *planner;
    uint64_t *regions; /* the region table */
    int regions_fd;
    bool peer_access; /* ranks can map each other's device memory; always so on `host` */

    const struct engine_table *engines;
    struct engine *engine;
    pthread_mutex_t turn; /* held around each run of the engine, so on `host` while waiting for peers */

    pthread_mutex_t lock; /* never held while waiting; guards the rest */
    struct operator_table operators;
    uint64_t children;        /* splits so far */
    struct ncclComm *forming; /* the child that a split is waiting for */
    struct ncclComm *next_retired;
};

/*
 * Holds a communicator, in whatever state, for the API function `call`. Fails with ncclInvalidArgument if the
 * handle is NULL or no longer a communicator.
 */
ncclResult_t comm_hold(struct ncclComm *comm, const char *call);

/* The same, but also fails unless init has succeeded and no set-up call is running in the background. */
ncclResult_t comm_hold_formed(struct ncclComm *comm, const char *call);

/* The same, but also fails unless it can run operations: it has not failed, nor been revoked or finalized. */
ncclResult_t comm_hold_open(struct ncclComm *comm, const char *call);

/* One more hold on a communicator that the caller holds. */
void comm_retain(struct ncclComm *comm);
void comm_release(struct ncclComm *comm);

/*
 * An exchange, as member_exchange(), that also spreads failure: it fails on every rank if any passes a `result`
 * other than ncclSuccess, which must have been reported on this thread. `own` and `all` may be NULL.
 */
ncclResult_t comm_agree(struct ncclComm *comm, ncclResult_t result, const struct share *own,
                        struct exchange **all);
