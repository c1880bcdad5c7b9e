/*
 * A rank's second thread. On the victim of an abort, it aborts. Elsewhere it ends only the two waits that
 * docs/failures.md leaves to the application: an init that a rank never joined, and a transfer with
 * a survivor which gave up before it and is waiting to shrink. Any other wait must end by itself.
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

/* Whether some rank is never going to make the call of this step. */
static bool step_is_deserted(const struct actor *actor, int step)
{
    for (int rank = 0; rank < actor->rank->count; rank++) {
        const struct seat *seat = &actor->board->seats[rank];
        if (step == 0 ? seat->quit_step == 1 : seat->can_shrink && seat->quit_step && seat->quit_step <= step)
            return true;
    }
    return false;
}

/* Returns whether it has ended the wait. */
static bool wait_end(struct actor *actor, const struct step *step)
{
    if (step->kind == STEP_INIT && comm_is_forming()) {
        actor->board->findings.unheard++;
        all_abort(actor);
    } else if (step->kind == STEP_OPERATE && step->circle == WORLD && step->test.collective >= EXCHANGE) {
        actor->board->findings.stranded++;
        actor->interrupted = actor->seat->leaving = true;
        ncclCommRevoke(comm_of(actor, WORLD), NCCL_REVOKE_DEFAULT);
    }
    return actor->interrupted;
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
    int watched = -1;

    for (double since = 0; !alarm_await(actor);) {
        int step = actor->step;
        if (step != watched || !actor->calling || !step_is_deserted(actor, step))
            since = clock_now();
        else if (clock_now() - since > PATIENCE_SECONDS && wait_end(actor, &actor->script->steps[step]))
            return NULL;
        watched = step;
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
