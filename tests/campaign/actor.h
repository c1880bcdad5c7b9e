/* One rank of a run. play.c makes the script's calls, strike.c brings the fault, watchdog.c is the rank's
 * second thread, and recover.c is what it does afterwards. */
#pragma once

#include "tests/campaign/board.h"
#include "tests/support/trial.h"

#include <pthread.h>
#include <semaphore.h>

struct actor {
    struct rank *rank;
    const struct script *script;
    const struct wiring *wiring;
    struct board *board;
    struct seat *seat;
    bool is_victim;

    /* The library sets these, also while the watchdog looks. */
    ncclComm_t comms[CIRCLES];
    bool is_open;                     /* the world has formed, and has not been finalized */
    struct context contexts[CIRCLES]; /* whose `comm` is set only around a call */
    char *stores[STORES];             /* NULL for STORE_PLAIN */
    struct allocator allocators[STORES][2];
    void *handles[CIRCLES];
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

/* play.c */

/* A rank's body. Its argument is a struct stage. */
void actor_run(struct rank *rank);

ncclConfig_t actor_config(const struct actor *actor);

/* Waits for a call that gave `result` to end in the background, if it has to. */
ncclResult_t comm_settle(ncclComm_t comm, ncclResult_t result);

/* strike.c. These do nothing but on the victim. */

/* Starts the delay. */
void strike_arm(struct actor *actor);
void strike_await(struct actor *actor);

/* watchdog.c */

void watchdog_start(struct actor *actor);

/* Returns once it has ended, and done any abort that was due. */
void watchdog_dismiss(struct actor *actor);

/* Aborts, if there is such a communicator, and notes how long that took. */
void actor_abort(struct actor *actor, enum circle circle);

/* verdict.c */

/* Fails unless the fault allows the current step to end with this error, and with the last error's words. */
void error_judge(struct actor *actor, ncclResult_t result);

/* Fills the buffers of an operation that has failed, which are the application's again. */
void poison_spread(struct actor *actor, struct trial *trial);
void poison_check(struct actor *actor);

/* recover.c */

/* Collective over the living ranks. It ends the world too. */
void actor_recover(struct actor *actor);
