/* One rank of a run. steps.c makes the script's calls, inject.c injects the fault, watchdog.c is the rank's
 * second thread, and recover.c is what it does afterwards. */
#pragma once

#include "tests/campaign/shared_state.h"
#include "tests/support/trial.h"

#include <pthread.h>
#include <semaphore.h>

struct campaign_rank {
    struct rank *rank;
    const struct script *script;
    const struct wiring *wiring;
    struct shared_state *shared;
    struct rank_state *rank_state;
    bool is_victim;

    /* The library sets these, also while the watchdog looks. */
    ncclComm_t comms[COMM_ROLES];
    bool is_open;                        /* the world has formed, and has not been finalized */
    struct context contexts[COMM_ROLES]; /* whose `comm` is set only around a call */
    char *stores[STORES];                /* NULL for STORE_PLAIN */
    struct allocator allocators[STORES][2];
    void *handles[COMM_ROLES];
    ncclWindow_t window;
    struct trial *failed; /* whose buffers have been poisoned */
    bool world_has_failed;

    atomic_int step;
    atomic_bool calling;
    _Atomic double called_at;

    pthread_t watchdog;
    sem_t alarm;
    atomic_bool dismissed;
    atomic_bool interrupted; /* by its watchdog, so that any error will do */
};

/* steps.c */

/* A rank's body. Its argument is a struct rank_arguments. */
void campaign_rank_run(struct rank *rank);

ncclConfig_t campaign_rank_config(const struct campaign_rank *self);

/* Waits for a call that gave `result` to end in the background, if it has to. */
ncclResult_t comm_settle(ncclComm_t comm, ncclResult_t result);

/* inject.c. These do nothing but on the victim. */

/* Starts the delay. */
void inject_arm(struct campaign_rank *self);
void inject_await(struct campaign_rank *self);

/* watchdog.c */

void watchdog_start(struct campaign_rank *self);

/* Returns once it has ended, and done any abort that was due. */
void watchdog_dismiss(struct campaign_rank *self);

/* Aborts, if there is such a communicator, and notes how long that took. */
void campaign_rank_abort(struct campaign_rank *self, enum comm_role role);

/* verdict.c */

/* Whether the fault itself can end the current step with this error. */
bool fault_explains(const struct campaign_rank *self, ncclResult_t result, const char *text);

/* Fails unless the fault allows the current step to end with this error, and with the last error's words. */
void error_judge(struct campaign_rank *self, ncclResult_t result);

/* For a call that has succeeded. */
void pause_note(struct campaign_rank *self);

/* Fills the buffers of an operation that has failed, which are the application's again. */
void poison_spread(struct campaign_rank *self, struct trial *trial);
void poison_check(struct campaign_rank *self);

/* recover.c */

/* Collective over the living ranks. It ends the world too. */
void campaign_rank_recover(struct campaign_rank *self);
