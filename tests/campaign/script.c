/* Draws a script from its seed. */
#include "tests/campaign/script.h"

#include "tests/conformance/conformance.h"

const char *const fault_names[FAULTS] = {"kill", "stop", "abort", "daemon", "cut"};
const char *const phase_names[PHASES] = {"init", "split", "register", "operate", "teardown", "between"};
const char *const step_names[STEP_KINDS] = {"init",     "split",     "register", "deregister", "window",
                                            "unwindow", "operation", "finalize", "destroy"};

enum phase step_phase(const struct step *step)
{
    static const enum phase phases[STEP_KINDS] = {PHASE_INIT,     PHASE_SPLIT,     PHASE_REGISTER,
                                                  PHASE_REGISTER, PHASE_REGISTER,  PHASE_REGISTER,
                                                  PHASE_OPERATE,  PHASE_TEAR_DOWN, PHASE_TEAR_DOWN};
    return phases[step->kind];
}

static int draw(struct random *random, int bound)
{
    return (int)random_below(random, (uint64_t)bound);
}

static double seconds_draw(struct random *random, double low, double high)
{
    return (double)random_size(random, (uint64_t)(low * 1e9), (uint64_t)(high * 1e9)) / 1e9;
}

/* Every node gets a rank, and they are dealt in any order. */
static void layout_draw(struct script *script, struct random *random, int nodes)
{
    int least = script->fault == FAULT_CUT || (script->fault == FAULT_DAEMON && draw(random, 2)) ? 2 : 1;

    script->nodes = nodes ? nodes : least + draw(random, MOST_NODES + 1 - least);
    script->ranks = (int)random_between(random, script->nodes > 2 ? 3 : 2, nodes ? 4 : MOST_RANKS);
    for (int rank = 0; rank < script->ranks; rank++) {
        int other = draw(random, rank + 1);
        script->node_of[rank] = script->node_of[other];
        script->node_of[other] = rank < script->nodes ? rank : draw(random, script->nodes);
    }
    bool by_node = draw(random, 3) == 0;
    for (int rank = 0; rank < script->ranks; rank++)
        script->colours[rank] = by_node ? script->node_of[rank] : draw(random, 2);
}

static struct step *step_add(struct script *script, enum step_kind kind, enum comm_role role)
{
    struct step *step = &script->steps[script->step_count++];
    *step = (struct step){.kind = kind, .role = role};
    return step;
}

/* Half are large enough to be read and written in place, where their buffers are registered. */
static void operation_draw(struct script *script, struct random *random, enum comm_role role)
{
    struct step *step = step_add(script, STEP_OPERATE, role);
    size_t bytes = random_size(random, draw(random, 2) ? 1 : 80 * KIB, MOST_BLOCK_BYTES - 8);
    enum collective collective = draw(random, COLLECTIVES);
    unsigned type = (unsigned)draw(random, ncclNumTypes), op = (unsigned)draw(random, ncclNumOps);

    step->test = case_draw(random, script->ranks, collective, type, op, bytes);
    step->test.in_place = step->test.in_place && case_is_defined(&step->test);
    for (int rank = 0; rank < script->ranks; rank++)
        for (int side = 0; side < 2; side++)
            step->stores[rank][side] = draw(random, STORES);
}

static void operations_draw(struct script *script, struct random *random, int most, bool has_child)
{
    for (int left = draw(random, most + 1); left > 0; left--)
        operation_draw(script, random, has_child && draw(random, 3) == 0 ? CHILD : WORLD);
}

static void steps_draw(struct script *script, struct random *random, bool splits)
{
    step_add(script, STEP_INIT, WORLD);
    operations_draw(script, random, 1, false);
    step_add(script, STEP_REGISTER, WORLD);
    operations_draw(script, random, 1, false);
    step_add(script, STEP_WINDOW, WORLD);
    operation_draw(script, random, WORLD);
    if (splits) {
        step_add(script, STEP_SPLIT, CHILD);
        step_add(script, STEP_REGISTER, CHILD);
    }
    operations_draw(script, random, 6, splits);
    if (draw(random, 2))
        step_add(script, STEP_DEREGISTER, WORLD);
    if (draw(random, 2))
        step_add(script, STEP_UNWINDOW, WORLD);
    operations_draw(script, random, 1, splits);
    if (splits)
        step_add(script, STEP_DESTROY, CHILD);
    if (draw(random, 2))
        step_add(script, STEP_FINALIZE, WORLD);
    step_add(script, STEP_DESTROY, WORLD);
}

/* The delays span about as long as each call takes. */
static void moment_draw(struct script *script, struct random *random, enum phase phase)
{
    static const double delays[STEP_KINDS][2] = {
        [STEP_INIT] = {1e-4, 2e-2},    [STEP_SPLIT] = {5e-5, 1e-2},    [STEP_REGISTER] = {5e-6, 3e-4},
        [STEP_WINDOW] = {1e-5, 3e-3},  [STEP_UNWINDOW] = {2e-6, 2e-5}, [STEP_DEREGISTER] = {2e-6, 2e-5},
        [STEP_OPERATE] = {1e-5, 3e-3}, [STEP_FINALIZE] = {2e-6, 2e-5}, [STEP_DESTROY] = {5e-6, 1e-3},
    };

    do
        script->trigger = draw(random, script->step_count);
    while (step_phase(&script->steps[script->trigger]) != phase);
    const double *range = delays[script->steps[script->trigger].kind];
    script->delay = seconds_draw(random, range[0], range[1]);
    if (script->fault == FAULT_STOP || (script->fault == FAULT_CUT && draw(random, 3) == 0))
        script->duration = seconds_draw(random, 0.01, 2 * PEER_SECONDS);
    if (script->brief)
        script->duration = seconds_draw(random, 0.2, BRIEF_SECONDS);
    if (script_suspends(script))
        script->duration = 1.5 * PEER_SECONDS;
}

/* A late rank keeps the others in the middle of their calls. */
static void lags_draw(struct script *script, struct random *random)
{
    for (struct step *step = script->steps; step < script->steps + script->step_count; step++) {
        step->laggard = draw(random, script->ranks);
        step->lag = draw(random, 3) == 0 ? seconds_draw(random, 1e-4, 2e-2) : 0;
    }
}

static enum trouble trouble_choose(const struct script *script, int nodes)
{
    enum trouble trouble =
        nodes || script->fault == FAULT_CUT ? TROUBLE_NONE : script->seed / FAULTS % TROUBLES;

    if (script->fault == FAULT_DAEMON)
        return trouble % 2 ? TROUBLE_KILL : TROUBLE_NONE;
    return trouble == TROUBLE_KILL && script->fault != FAULT_KILL ? TROUBLE_NONE : trouble;
}

/* Any five seeds in a row have every fault. */
struct script script_draw(uint64_t seed, int nodes)
{
    static const enum phase aims[] = {PHASE_INIT,    PHASE_SPLIT,   PHASE_REGISTER,
                                      PHASE_OPERATE, PHASE_OPERATE, PHASE_TEAR_DOWN};
    struct random random = {random_mix(seed)};
    struct script script = {.seed = seed, .fault = seed % FAULTS};
    enum phase phase = aims[draw(&random, LENGTH(aims))];

    script.trouble = trouble_choose(&script, nodes);
    script.brief = !nodes && script.fault == FAULT_CUT && seed / FAULTS % 2;
    if (script.brief && phase == PHASE_INIT)
        phase = PHASE_SPLIT; /* a job's first init needs a working interface */
    /* Only a rank's own node can report its death while its daemon is stopped. */
    layout_draw(&script, &random, script.trouble == TROUBLE_STOP && script.fault == FAULT_KILL ? 1 : nodes);
    script.blocking = draw(&random, 2);
    script.striped = draw(&random, 4) == 0;
    steps_draw(&script, &random, phase == PHASE_SPLIT || draw(&random, 3) == 0);
    script.victim = draw(&random, script.ranks);
    moment_draw(&script, &random, phase);
    script.recovery = draw(&random, 3) == 0 ? RECOVERY_RESTART : 1 + draw(&random, RECOVERIES - 1);
    lags_draw(&script, &random);
    script.far_node = -1;
    if (script.fault == FAULT_CUT && script.nodes == 3 && draw(&random, 2))
        script.far_node = (script.node_of[script.victim] + 1 + draw(&random, 2)) % 3;
    return script;
}

struct script_name script_name(const struct script *script)
{
    static const char *const troubles[TROUBLES] = {"", ", daemon stopped", ", folder removed",
                                                   ", daemons signalled", ", daemons killed"};
    static const char *const recoveries[RECOVERIES] = {"restart", "shrink", "shrink with abort",
                                                       "revoke and shrink", "shrink and grow"};
    char layout[MOST_RANKS + 1] = "";
    struct script_name name;

    for (int rank = 0; rank < script->ranks; rank++)
        layout[rank] = (char)('0' + script->node_of[rank]);
    snprintf(name.text, sizeof(name.text),
             "nodes %s, %sblocking; %s%s%s of rank %d, %.0f us into step %d (%s), for %.2f s%s; then %s",
             layout, script->blocking ? "" : "non-", script->far_node < 0 ? "" : "partial ",
             script->brief ? "brief " : "", fault_names[script->fault], script->victim, script->delay * 1e6,
             script->trigger, step_names[script->steps[script->trigger].kind], script->duration,
             troubles[script->trouble], recoveries[script->recovery]);
    return name;
}
