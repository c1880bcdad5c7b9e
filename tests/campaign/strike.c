/* The victim brings the fault itself, from a timer's signal, which comes on time on a crowded machine too. */
#include "tests/campaign/actor.h"

#include "tests/campaign/wiring.h"
#include "tests/support/clock.h"

#include <errno.h>
#include <signal.h>
#include <unistd.h>

static struct actor *victim;
static timer_t timer;

static void fault_bring(struct actor *actor)
{
    switch (actor->script->fault) {
    case FAULT_KILL:
        CHECK(actor->script->trouble != TROUBLE_STOP || !kill(actor->seat->daemon, SIGSTOP));
        actor->seat->quit_step = actor->step + 1;
        job_post(actor->rank->job, EVENT_STRUCK);
        job_kill(actor->rank->job, actor->rank->index);
        break;
    case FAULT_STOP:
        job_post(actor->rank->job, EVENT_STRUCK);
        kill(getpid(), SIGSTOP);
        return;
    case FAULT_ABORT:
        CHECK(actor->script->trouble != TROUBLE_STOP || !kill(actor->seat->daemon, SIGSTOP));
        sem_post(&actor->alarm);
        break;
    case FAULT_DAEMON:
        CHECK(!kill(actor->seat->daemon, SIGKILL));
        break;
    default:
        wiring_cut(actor->wiring);
    }
    job_post(actor->rank->job, EVENT_STRUCK);
}

static void on_timer(int signal)
{
    struct board *board = victim->board;
    int error = errno;

    (void)signal;
    board->findings.phase =
        victim->calling ? step_phase(&victim->script->steps[victim->step]) : PHASE_BETWEEN;
    board->struck_at = clock_now();
    board->struck = true;
    fault_bring(victim);
    errno = error;
}

void strike_arm(struct actor *actor)
{
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGUSR1};
    struct itimerspec delay = {.it_value.tv_nsec = (long)(actor->script->delay * 1e9)};

    if (!actor->is_victim)
        return;
    victim = actor;
    event._sigev_un._tid = gettid();
    CHECK(!sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_timer, .sa_flags = SA_RESTART}, NULL));
    CHECK(!timer_create(CLOCK_MONOTONIC, &event, &timer) && !timer_settime(timer, 0, &delay, NULL));
}

void strike_await(struct actor *actor)
{
    if (!actor->is_victim)
        return;
    CHECK_EVENTUALLY(actor->board->struck, 10);
    timer_delete(timer);
}
