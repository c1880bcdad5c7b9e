/* Starts the ranks, undoes a stop or a cut in time, and has the daemons audited. */
#include "tests/campaign/run.h"

#include "tests/campaign/audit.h"
#include "tests/campaign/campaign_rank.h"
#include "tests/campaign/wiring.h"
#include "tests/support/clock.h"
#include "tests/support/machine.h"
#include "tests/support/process.h"
#include "tests/support/sandbox.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { RUN_SECONDS = 90 };

static void variable_put(const char *name, double value)
{
    char text[32];
    snprintf(text, sizeof(text), "%.15g", value);
    CHECK(!setenv(name, text, 1));
}

/* Guests are too slow for short timeouts, and there it is the NIC that notices a cut. */
static void settings_put(const struct script *script)
{
    variable_put("TEST_SEED", (double)script->seed);
    variable_put("FERRY_TCP_STRIPES", script->striped ? 2 : 0);
    if (machine_count() > 1 && script->fault == FAULT_CUT)
        variable_put("FERRY_FAILOVER_TIME", 0);
    variable_put("NCCL_IB_TIMEOUT", 17);
    variable_put("NCCL_IB_RETRY_CNT", 4);
    bool patient = script->brief || (script->fault == FAULT_ABORT && script->trouble == TROUBLE_STOP);
    variable_put("FERRY_PEER_TIMEOUT", machine_count() > 1 ? RUN_SECONDS
                                       : patient           ? LONG_PEER_SECONDS
                                                           : PEER_SECONDS);
    variable_put("FERRY_CONNECT_TIMEOUT", machine_count() == 1 ? CONNECT_SECONDS : RUN_SECONDS);
}

/* The victim has stopped its daemon itself. That lasts for longer than an error may take. */
static void trouble_bring(struct job *job, const struct script *script)
{
    const struct rank_state *rank_states = ((const struct shared_state *)job_shared(job))->rank_states;

    if (script->trouble == TROUBLE_STOP && !script_suspends(script)) {
        clock_sleep(2);
        CHECK(!kill(rank_states[script->victim].daemon, SIGCONT));
    }
    if (script->trouble == TROUBLE_CLEAN_UP)
        sandbox_clean_up();
    for (int rank = 0; script->trouble == TROUBLE_SIGNALS && rank < script->ranks; rank++)
        if (rank_survives(script, rank))
            CHECK(!kill(rank_states[rank].daemon, SIGUSR1) && !kill(rank_states[rank].daemon, SIGTERM));
}

/* One after another, as a scheduler does. */
static void processes_signal(struct job *job, const struct script *script, int signal)
{
    const struct rank_state *rank_states = ((const struct shared_state *)job_shared(job))->rank_states;

    for (int rank = 0; rank < script->ranks; rank++, clock_sleep(0.02))
        CHECK(!kill(rank_states[rank].pid, signal) && !kill(rank_states[rank].daemon, signal));
}

static void fault_undo(struct job *job, const struct rank_arguments *arguments)
{
    const struct script *script = arguments->script;

    if (script->fault == FAULT_STOP)
        CHECK_EVENTUALLY(process_state(job_pid(job, script->victim)) == 'T', RUN_SECONDS);
    if (script_suspends(script))
        processes_signal(job, script, SIGSTOP);
    if (script->duration > 0)
        clock_sleep(script->duration);
    else
        job_await(job, EVENT_SETTLED, living_count(script));
    if (script_suspends(script))
        processes_signal(job, script, SIGCONT);
    else if (script->fault == FAULT_STOP)
        job_continue(job, script->victim);
    else if (arguments->wiring)
        wiring_heal(arguments->wiring);
}

void run_conduct(const struct script *script, struct findings *findings)
{
    struct wiring wiring;
    struct rank_arguments arguments = {script, script->fault == FAULT_CUT ? &wiring : NULL};

    sandbox_open();
    settings_put(script);
    if (arguments.wiring)
        wiring = wiring_open(script);
    struct job *job = job_start(&(struct job_options){.ranks = script->ranks,
                                                      .node_of = script->node_of,
                                                      .body = campaign_rank_run,
                                                      .argument = &arguments,
                                                      .seconds = RUN_SECONDS});
    job_await(job, EVENT_INJECTED, 1);
    trouble_bring(job, script);
    if (job_is_here(job, script->victim))
        fault_undo(job, &arguments);
    job_await(job, EVENT_SETTLED, living_count(script));
    machine_barrier();
    job_post(job, EVENT_HEALED);

    job_await(job, EVENT_IDLE, living_count(script));
    audit_idle(job, script);
    machine_barrier();
    job_post(job, EVENT_AUDITED);
    job_wait(job);
    audit_deserted(job, script);

    memcpy(findings, &((struct shared_state *)job_shared(job))->findings, sizeof(*findings));
    job_free(job);
    if (arguments.wiring)
        wiring_close(&wiring);
    sandbox_close();
}
