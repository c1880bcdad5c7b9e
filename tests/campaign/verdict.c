/* Judges a call that failed: its error, and what becomes of its buffers. */
#include "tests/campaign/actor.h"

#include "tests/support/clock.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { POISON = 0x5e, RETURN_SECONDS = 5 };

static bool step_joins(const struct actor *actor)
{
    const struct step *step = &actor->script->steps[actor->step];
    return step->kind == STEP_INIT || step->kind == STEP_SPLIT;
}

static bool text_names(const struct actor *actor, const char *text, int rank)
{
    char label[64];
    snprintf(label, sizeof(label), " (host node%d, pid %d)", actor->script->node_of[rank],
             actor->board->seats[rank].pid);
    return strstr(text, "rank ") && strstr(text, label);
}

static bool circle_spans_nodes(const struct actor *actor, enum circle circle)
{
    const struct script *script = actor->script;
    int me = actor->rank->index;

    for (int rank = 0; rank < script->ranks; rank++)
        if (script->node_of[rank] != script->node_of[me] &&
            (circle == WORLD || script->colours[rank] == script->colours[me]))
            return true;
    return false;
}

/* A cut has two sides, and each loses the other. A node that lost its daemon may name any rank of its own. */
static bool network_explains(const struct actor *actor, ncclResult_t result, const char *text)
{
    const struct step *step = &actor->script->steps[actor->step];
    bool joins = step_joins(actor);

    if (!circle_spans_nodes(actor, joins ? WORLD : step->circle))
        return false;
    if (result == ncclSystemError)
        return joins && strstr(text, "root daemon at");
    if (joins && actor->script->fault == FAULT_CUT && strstr(text, "NCCL_SOCKET_IFNAME=wire"))
        return true; /* an interface without a carrier is not offered */
    return result == ncclRemoteError &&
           (strstr(text, "daemon") || strstr(text, "cannot be reached") || strstr(text, "is cut off"));
}

static bool fault_explains(const struct actor *actor, ncclResult_t result, const char *text)
{
    const struct script *script = actor->script;

    if (script->fault == FAULT_KILL || script->fault == FAULT_ABORT)
        return result == ncclRemoteError && text_names(actor, text, script->victim) &&
               strstr(text, script->fault == FAULT_KILL ? "died" : "aborted");
    return script->fault != FAULT_STOP && !script->brief && network_explains(actor, result, text);
}

/* A rank whose init or split fails leaves the new communicator before its call returns. */
static bool seat_gives_up(const struct actor *actor, const struct seat *seat)
{
    double deadline = clock_now() + (step_joins(actor) ? RETURN_SECONDS : 0);

    while (!seat->leaving && !seat->quit_step && clock_now() < deadline)
        clock_sleep(0.001);
    return seat->leaving || seat->quit_step;
}

/* A survivor that has given up is itself a rank that aborted, or left. */
static bool survivor_explains(const struct actor *actor, ncclResult_t result, const char *text)
{
    for (int rank = 0; rank < actor->rank->count; rank++) {
        if (text_names(actor, text, rank) && seat_gives_up(actor, &actor->board->seats[rank]))
            return result == ncclRemoteError && !strstr(text, "died");
    }
    return false;
}

void error_judge(struct actor *actor, ncclResult_t result)
{
    struct board *board = actor->board;
    const struct step *step = &actor->script->steps[actor->step];
    double now = clock_now(),
           start = board->struck_at > actor->called_at ? board->struck_at : actor->called_at;
    char text[1024];

    snprintf(text, sizeof(text), "%s", ncclGetLastError(NULL));
    if (actor->interrupted)
        return;
    bool is_local = step_phase(step) == PHASE_REGISTER && step->kind != STEP_WINDOW;
    CHECKF(board->struck && !is_local &&
               (fault_explains(actor, result, text) || survivor_explains(actor, result, text)),
           "step %d (%s) gave %d (%s) %s the fault: %s", actor->step, step_names[step->kind], result,
           ncclGetErrorString(result), board->struck ? "after" : "before", text);
    board->findings.errors[actor->rank->index] = now - start;
}

/* Peers that still read the input must then fail too, and not take the poison for data. */
void poison_spread(struct actor *actor, struct trial *trial)
{
    for (enum circle circle = 0; circle < CIRCLES; circle++)
        CHECK_DEVICE(device_stream_synchronize(actor->contexts[circle].stream));
    for (enum side side = SIDE_INPUT; side <= SIDE_OUTPUT; side++)
        if (trial_buffer(trial, side))
            CHECK_DEVICE(device_memset(trial_buffer(trial, side), POISON, trial_bytes(trial, side)));
    actor->failed = trial;
    actor->board->findings.poisonings++;
}

void poison_check(struct actor *actor)
{
    for (enum side side = SIDE_INPUT; actor->failed && side <= SIDE_OUTPUT; side++) {
        const void *buffer = trial_buffer(actor->failed, side);
        size_t bytes = buffer ? trial_bytes(actor->failed, side) : 0;
        unsigned char *copy = malloc(bytes + 1);

        CHECK(copy);
        CHECK_DEVICE(!bytes || device_download(copy, buffer, bytes));
        for (size_t at = 0; at < bytes; at++)
            CHECKF(copy[at] == POISON, "byte %zu of step %d's %s was written after the operation had failed",
                   at, actor->step, side == SIDE_INPUT ? "input" : "output");
        free(copy);
    }
}
