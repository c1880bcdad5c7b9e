/* All that a seed decides: the ranks and their nodes, the calls that they make, the fault and the recovery.
 */
#pragma once

#include "tests/support/case.h"

enum { MOST_RANKS = 6, MOST_NODES = 3, MOST_STEPS = 32, MOST_BLOCK_BYTES = 512 << 10 };

/* FERRY_PEER_TIMEOUT and FERRY_CONNECT_TIMEOUT, outside the guests. */
#define PEER_SECONDS 2.0
#define CONNECT_SECONDS 4.0

/* FERRY_PEER_TIMEOUT where a node is silent for up to BRIEF_SECONDS, and must not be given up. */
#define LONG_PEER_SECONDS 10.0
#define BRIEF_SECONDS 3.0

enum fault { FAULT_KILL, FAULT_STOP, FAULT_ABORT, FAULT_DAEMON, FAULT_CUT, FAULTS };

/*
 * What also happens to the daemons, at the fault. It must change nothing for the ranks, though an error may
 * name a daemon that was killed with its rank. With FAULT_DAEMON, TROUBLE_KILL kills those of all nodes.
 */
enum trouble { TROUBLE_NONE, TROUBLE_STOP, TROUBLE_CLEAN_UP, TROUBLE_SIGNALS, TROUBLE_KILL, TROUBLES };

/* No script aims at the last. */
enum phase { PHASE_INIT, PHASE_SPLIT, PHASE_REGISTER, PHASE_OPERATE, PHASE_TEAR_DOWN, PHASE_BETWEEN, PHASES };

enum step_kind {
    STEP_INIT,
    STEP_SPLIT,
    STEP_REGISTER,
    STEP_DEREGISTER,
    STEP_WINDOW,
    STEP_UNWINDOW,
    STEP_OPERATE,
    STEP_FINALIZE,
    STEP_DESTROY,
    STEP_KINDS,
};

/* A rank's communicators: that of all ranks, and the child of its colour. */
enum comm_role { WORLD, CHILD, COMM_ROLES };

/* Where an operation's buffer lies, whether or not that is registered at the time. */
enum store { STORE_PLAIN, STORE_BUFFER, STORE_WINDOW, STORES };

struct step {
    enum step_kind kind;
    enum comm_role role;
    struct test_case test; /* whose root and peer wrap round in a child */
    enum store stores[MOST_RANKS][2];
    int laggard; /* a rank that makes the call late, by `lag` seconds */
    double lag;
};

enum recovery {
    RECOVERY_RESTART, /* abort at once, and meet again under a new id */
    RECOVERY_SHRINK,
    RECOVERY_SHRINK_ABORT,
    RECOVERY_REVOKE, /* and then shrink */
    RECOVERY_GROW,   /* shrink, and take back the ranks that were left out but live */
    RECOVERIES,
};

struct script {
    uint64_t seed;
    int ranks, nodes;
    int node_of[MOST_RANKS], colours[MOST_RANKS];
    bool blocking, striped;
    int step_count;
    struct step steps[MOST_STEPS];

    enum fault fault;
    enum trouble trouble;
    int victim;      /* a rank; it is its node that loses the daemon or the link */
    int trigger;     /* the step from whose call, on the victim, the delay counts */
    double delay;    /* in seconds */
    double duration; /* of a stop, or of a cut; 0 for a cut that lasts until every rank has ended */
    bool brief;      /* the cut is shorter than the timeout, so it must cause no error */
    int far_node;    /* the only one that a cut parts the victim from, or -1 for all */
    enum recovery recovery;
};

extern const char *const fault_names[FAULTS], *const phase_names[PHASES], *const step_names[STEP_KINDS];

/* With `nodes` 0, the seed chooses their number too. */
struct script script_draw(uint64_t seed, int nodes);

/* Whether all its processes are stopped, ranks and daemons. */
static inline bool script_suspends(const struct script *script)
{
    return script->fault == FAULT_STOP && script->trouble == TROUBLE_STOP;
}

static inline bool script_kills_daemon(const struct script *script, int node)
{
    bool is_victims = node == script->node_of[script->victim];
    return script->fault == FAULT_DAEMON ? is_victims || script->trouble == TROUBLE_KILL
                                         : is_victims && script->trouble == TROUBLE_KILL;
}

enum phase step_phase(const struct step *step);

/* One line. */
struct script_name {
    char text[256];
};
struct script_name script_name(const struct script *script);
