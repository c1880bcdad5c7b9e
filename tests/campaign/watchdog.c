/*
 * A rank's second thread. On the victim of an abort, it aborts. Elsewhere it ends only the wait that
 * docs/guide/hangs.md leaves to the application: an init that a rank never joined. Any other wait must end by
 * itself.
 */
#include "tests/campaign/campaign_rank.h"

#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"

#include <string.h>

#define LOOK_SECONDS 0.05
#define WAIT_LIMIT_SECONDS 1.5

static ncclComm_t comm_of(const struct campaign_rank *self, enum comm_role role)
{
    return __atomic_load_n(&self->comms[role], __ATOMIC_RELAXED);
}

/* The handle may be one that the other thread has just aborted or destroyed. */
void campaign_rank_abort(struct campaign_rank *self, enum comm_role role)
{
    double *longest = &self->shared->findings.aborts[self->rank->index], start = clock_now();
    ncclComm_t comm = comm_of(self, role);

    if (!comm)
        return;
    self->rank_state->leaving = true;
    ncclResult_t result = ncclCommAbort(comm);
    double seconds = clock_now() - start;
    CHECKF(!result || (result == ncclInvalidArgument && self->interrupted), "ncclCommAbort gave %d: %s",
           result, ncclGetLastError(NULL));
    if (seconds > *longest)
        *longest = seconds;
}

static void all_abort(struct campaign_rank *self)
{
    while (!comm_of(self, WORLD) && self->step == 0 && !self->dismissed)
        clock_sleep(0.0001);
    self->interrupted = true;
    campaign_rank_abort(self, CHILD);
    campaign_rank_abort(self, WORLD);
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
static bool init_is_deserted(const struct campaign_rank *self)
{
    for (int rank = 0; rank < self->rank->count && self->step == 0 && self->calling; rank++)
        if (self->shared->rank_states[rank].quit_step == 1)
            return true;
    return false;
}

/* Returns whether the alarm rang. */
static bool alarm_await(struct campaign_rank *self)
{
    double until = clock_now() + LOOK_SECONDS;
    return !sem_clockwait(&self->alarm, CLOCK_MONOTONIC,
                          &(struct timespec){(time_t)until, (long)(until * 1e9) % 1000000000});
}

static void *watchdog_run(void *argument)
{
    struct campaign_rank *self = argument;

    for (double since = clock_now(); !alarm_await(self);) {
        if (!init_is_deserted(self)) {
            since = clock_now();
        } else if (clock_now() - since > WAIT_LIMIT_SECONDS && comm_is_forming()) {
            self->shared->findings.unheard++;
            all_abort(self);
            return NULL;
        }
    }
    if (self->is_victim && self->script->fault == FAULT_ABORT)
        all_abort(self);
    return NULL;
}

void watchdog_start(struct campaign_rank *self)
{
    CHECK(!sem_init(&self->alarm, 0, 0) && !pthread_create(&self->watchdog, NULL, watchdog_run, self));
}

void watchdog_dismiss(struct campaign_rank *self)
{
    self->dismissed = true;
    CHECK(!sem_post(&self->alarm) && !pthread_join(self->watchdog, NULL));
}
