/* The victim brings the fault itself, from a timer's signal, which comes on time on a crowded machine too. */
#include "tests/campaign/campaign_rank.h"

#include "tests/campaign/wiring.h"
#include "tests/support/clock.h"

#include <errno.h>
#include <signal.h>
#include <unistd.h>

static struct campaign_rank *victim;
static timer_t timer;

/* Ranks of a node name the same daemon, which may be gone by the second. */
static void daemons_kill(const struct campaign_rank *self)
{
    const struct script *script = self->script;
    unsigned done = 0;

    for (int rank = 0; rank < script->ranks; rank++) {
        int node = script->node_of[rank];
        if (script_kills_daemon(script, node) && !(done >> node & 1))
            CHECK(!kill(self->shared->rank_states[rank].daemon, SIGKILL));
        done |= 1u << node;
    }
}

static void fault_bring(struct campaign_rank *self)
{
    daemons_kill(self);
    switch (self->script->fault) {
    case FAULT_KILL:
        CHECK(self->script->trouble != TROUBLE_STOP || !kill(self->rank_state->daemon, SIGSTOP));
        self->rank_state->quit_step = self->step + 1;
        job_post(self->rank->job, EVENT_INJECTED);
        job_kill(self->rank->job, self->rank->index);
        break;
    case FAULT_STOP:
        job_post(self->rank->job, EVENT_INJECTED);
        kill(getpid(), SIGSTOP);
        return;
    case FAULT_ABORT:
        CHECK(self->script->trouble != TROUBLE_STOP || !kill(self->rank_state->daemon, SIGSTOP));
        sem_post(&self->alarm);
        break;
    case FAULT_DAEMON:
        break;
    default:
        wiring_cut(self->wiring);
    }
    job_post(self->rank->job, EVENT_INJECTED);
}

static void on_timer(int signal)
{
    struct shared_state *shared = victim->shared;
    int error = errno;

    (void)signal;
    shared->findings.phase =
        victim->calling ? step_phase(&victim->script->steps[victim->step]) : PHASE_BETWEEN;
    shared->injected_at = clock_now();
    shared->injected = true;
    fault_bring(victim);
    errno = error;
}

void inject_arm(struct campaign_rank *self)
{
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGUSR1};
    struct itimerspec delay = {.it_value.tv_nsec = (long)(self->script->delay * 1e9)};

    if (!self->is_victim)
        return;
    victim = self;
    event._sigev_un._tid = gettid();
    CHECK(!sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_timer, .sa_flags = SA_RESTART}, NULL));
    CHECK(!timer_create(CLOCK_MONOTONIC, &event, &timer) && !timer_settime(timer, 0, &delay, NULL));
}

void inject_await(struct campaign_rank *self)
{
    if (!self->is_victim)
        return;
    CHECK_EVENTUALLY(self->shared->injected, 10);
    timer_delete(timer);
}
