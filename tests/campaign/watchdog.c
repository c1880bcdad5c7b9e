/*
 * A rank's second thread. On the victim of an abort, it aborts. Elsewhere it ends only the wait that
 * docs/guide/hangs.md leaves to the application: an init that a rank never joined. Any other wait must end by
 * itself.
 */
#include "tests/campaign/actor.h"

#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"

#include <string.h>

#define LOOK_SECONDS 0.05
#define PATIENCE_SECONDS 1.5

static ncclComm_t comm_of(const struct actor *actor, enum circle circle)
{
    return __atomic_load_n(&actor->comms[circle], __ATOMIC_RELAXED);
}

/* The handle may be one that the other thread has just aborted or destroyed. */
void actor_abort(struct actor *actor, enum circle circle)
{
    double *longest = &actor->board->findings.aborts[actor->rank->index], start = clock_now();
    ncclComm_t comm = comm_of(actor, circle);

    if (!comm)
        return;
    actor->seat->leaving = true;
    ncclResult_t result = ncclCommAbort(comm);
    double seconds = clock_now() - start;
    CHECKF(!result || (result == ncclInvalidArgument && actor->interrupted), "ncclCommAbort gave %d: %s",
           result, ncclGetLastError(NULL));
    if (seconds > *longest)
        *longest = seconds;
}

static void all_abort(struct actor *actor)
{
    while (!comm_of(actor, WORLD) && actor->step == 0 && !actor->dismissed)
        clock_sleep(0.0001);
    actor->interrupted = true;
    actor_abort(actor, CHILD);
    actor_abort(actor, WORLD);
}

static bool comm_is_forming(void)
{
    json_t *comms = ferryctl_json("comms");
    bool forming = json_array_size(comms) == 1 &&
                   strcmp(json_member_string(json_array_get(comms, 0), "state"), "forming") == 0;
    json_decref(comms);
    return forming;
}

/* Whether this rank is in an init that some other has given up. */
static bool init_is_deserted(const struct actor *actor)
{
    for (int rank = 0; rank < actor->rank->count && actor->step == 0 && actor->calling; rank++)
        if (actor->board->seats[rank].quit_step == 1)
            return true;
    return false;
}

/* Returns whether the alarm rang. */
static bool alarm_await(struct actor *actor)
{
    double until = clock_now() + LOOK_SECONDS;
    return !sem_clockwait(&actor->alarm, CLOCK_MONOTONIC,
                          &(struct timespec){(time_t)until, (long)(until * 1e9) % 1000000000});
}

static void *watchdog_run(void *argument)
{
    struct actor *actor = argument;

    for (double since = clock_now(); !alarm_await(actor);) {
        if (!init_is_deserted(actor)) {
            since = clock_now();
        } else if (clock_now() - since > PATIENCE_SECONDS && comm_is_forming()) {
            actor->board->findings.unheard++;
            all_abort(actor);
            return NULL;
        }
    }
    if (actor->is_victim && actor->script->fault == FAULT_ABORT)
        all_abort(actor);
    return NULL;
}

void watchdog_start(struct actor *actor)
{
    CHECK(!sem_init(&actor->alarm, 0, 0) && !pthread_create(&actor->watchdog, NULL, watchdog_run, actor));
}

void watchdog_dismiss(struct actor *actor)
{
    actor->dismissed = true;
    CHECK(!sem_post(&actor->alarm) && !pthread_join(actor->watchdog, NULL));
}
