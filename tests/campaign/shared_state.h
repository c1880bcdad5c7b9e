/* What the ranks of one run share with each other and with the process that runs it. */
#pragma once

#include "tests/campaign/script.h"
#include "tests/support/job.h"

#include <stdatomic.h>

enum {
    EVENT_INJECTED,
    EVENT_SETTLED, /* by each living rank, once it has ended the script or given it up */
    EVENT_HEALED,
    EVENT_INVITED, /* the id for the recovery is in the shared state */
    EVENT_IDLE,    /* by each living rank, once it holds no communicator and no memory */
    EVENT_AUDITED,
};

/* What a run adds to the summary. Times are in seconds, and 0 where nothing was measured. */
struct findings {
    _Atomic enum phase phase;  /* of the victim's call when the fault came */
    double errors[MOST_RANKS]; /* from the fault, or from the call if that was later */
    double pauses[MOST_RANKS]; /* the same for the longest call that succeeded */
    double aborts[MOST_RANKS];
    atomic_int results;    /* that were reported as success, and checked */
    atomic_int poisonings; /* of the buffers of a failed operation */
    atomic_int unheard;    /* inits that had to be aborted, as the fault kept a rank from ever joining */
    atomic_int shrinks, grows;
};

struct rank_state {
    atomic_int pid, daemon;
    atomic_int quit_step;   /* plus one: the step at which it gave up, or was killed */
    atomic_bool leaving;    /* it has begun to abort, revoke or destroy after the fault */
    atomic_bool destroys;   /* it has come to a step that does */
    atomic_bool can_shrink; /* set before EVENT_SETTLED */
};

struct shared_state {
    atomic_bool injected;
    _Atomic double injected_at;
    ncclUniqueId id;
    struct rank_state rank_states[MOST_RANKS];
    struct findings findings;
};

struct wiring;

/* The argument of each rank. */
struct rank_arguments {
    const struct script *script;
    const struct wiring *wiring;
};

static inline bool rank_survives(const struct script *script, int rank)
{
    return script->fault != FAULT_KILL || rank != script->victim;
}

static inline unsigned living_count(const struct script *script)
{
    return (unsigned)script->ranks - (script->fault == FAULT_KILL);
}
