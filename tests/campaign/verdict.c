/* Judges a call that failed: its error, and what becomes of its buffers. */
#include "tests/campaign/campaign_rank.h"

#include "tests/support/clock.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { POISON = 0x5e, RETURN_SECONDS = 5 };

static bool step_joins(const struct campaign_rank *self)
{
    const struct step *step = &self->script->steps[self->step];
    return step->kind == STEP_INIT || step->kind == STEP_SPLIT;
}

static bool text_has_process(const struct campaign_rank *self, const char *text, int rank)
{
    char label[64];
    snprintf(label, sizeof(label), " (host node%d, pid %d)", self->script->node_of[rank],
             self->shared->rank_states[rank].pid);
    return strstr(text, label);
}

static bool text_names(const struct campaign_rank *self, const char *text, int rank)
{
    return strstr(text, "rank ") && text_has_process(self, text, rank);
}

static bool role_spans_nodes(const struct campaign_rank *self, enum comm_role role)
{
    const struct script *script = self->script;
    int me = self->rank->index;

    for (int rank = 0; rank < script->ranks; rank++)
        if (script->node_of[rank] != script->node_of[me] &&
            (role == WORLD || script->colours[rank] == script->colours[me]))
            return true;
    return false;
}

/* A cut has two sides, and each loses the other. A node that lost its daemon may name any rank of its own. */
static bool network_explains(const struct campaign_rank *self, ncclResult_t result, const char *text)
{
    const struct step *step = &self->script->steps[self->step];
    bool joins = step_joins(self);

    if (!role_spans_nodes(self, joins ? WORLD : step->role))
        return false;
    if (result == ncclSystemError)
        return joins && strstr(text, "root daemon at");
    if (joins && self->script->fault == FAULT_CUT && strstr(text, "NCCL_SOCKET_IFNAME=wire"))
        return true; /* an interface without a carrier is not offered */
    /* The answer that a rank has missed may be gone with those that had it, and have finished. */
    for (int rank = 0; joins && self->script->fault == FAULT_CUT && rank < self->rank->count; rank++)
        if (text_names(self, text, rank) && self->shared->rank_states[rank].destroys && strstr(text, " left"))
            return result == ncclRemoteError;
    return result == ncclRemoteError &&
           (strstr(text, "daemon") || strstr(text, "cannot be reached") || strstr(text, "is cut off"));
}

/* A rank that has destroyed its communicator leaves its buffered sends with its daemon alone. */
static bool send_was_lost(const struct campaign_rank *self, ncclResult_t result, const char *text)
{
    for (int rank = 0; rank < self->rank->count; rank++)
        if (text_names(self, text, rank) && script_kills_daemon(self->script, self->script->node_of[rank]))
            return result == ncclRemoteError && self->shared->rank_states[rank].destroys;
    return false;
}

bool fault_explains(const struct campaign_rank *self, ncclResult_t result, const char *text)
{
    const struct script *script = self->script;

    if (script->fault == FAULT_DAEMON)
        return send_was_lost(self, result, text);
    if (script->trouble == TROUBLE_KILL && network_explains(self, result, text) &&
        (step_joins(self) || text_names(self, text, script->victim)))
        return true;
    /* A process that dies before it joins has no rank yet. */
    if (script->fault == FAULT_KILL && self->step == 0 && strstr(text, "the process that made the unique id"))
        return result == ncclRemoteError && text_has_process(self, text, script->victim) &&
               strstr(text, "died");
    if (script->fault == FAULT_KILL || script->fault == FAULT_ABORT)
        return result == ncclRemoteError && text_names(self, text, script->victim) &&
               strstr(text, script->fault == FAULT_KILL ? "died" : "aborted");
    return script->fault != FAULT_STOP && !script->brief && network_explains(self, result, text);
}

/* A rank whose init or split fails leaves the new communicator before its call returns. */
static bool rank_state_gives_up(const struct campaign_rank *self, const struct rank_state *rank_state)
{
    double deadline = clock_now() + (step_joins(self) ? RETURN_SECONDS : 0);

    while (!rank_state->leaving && !rank_state->quit_step && clock_now() < deadline)
        clock_sleep(0.001);
    return rank_state->leaving || rank_state->quit_step;
}

/* A survivor that has given up is itself a rank that aborted, or left. */
static bool survivor_explains(const struct campaign_rank *self, ncclResult_t result, const char *text)
{
    for (int rank = 0; rank < self->rank->count; rank++) {
        if (text_names(self, text, rank) && rank_state_gives_up(self, &self->shared->rank_states[rank]))
            return result == ncclRemoteError && !strstr(text, "died");
    }
    return false;
}

void error_judge(struct campaign_rank *self, ncclResult_t result)
{
    struct shared_state *shared = self->shared;
    const struct step *step = &self->script->steps[self->step];
    double now = clock_now(),
           start = shared->injected_at > self->called_at ? shared->injected_at : self->called_at;
    char text[1024];

    snprintf(text, sizeof(text), "%s", ncclGetLastError(NULL));
    if (self->interrupted)
        return;
    bool is_local = step_phase(step) == PHASE_REGISTER && step->kind != STEP_WINDOW;
    CHECKF(shared->injected && !is_local &&
               (fault_explains(self, result, text) || survivor_explains(self, result, text)),
           "step %d (%s) gave %d (%s) %s the fault: %s", self->step, step_names[step->kind], result,
           ncclGetErrorString(result), shared->injected ? "after" : "before", text);
    shared->findings.errors[self->rank->index] = now - start;
}

void pause_note(struct campaign_rank *self)
{
    struct shared_state *shared = self->shared;
    double *longest = &shared->findings.pauses[self->rank->index],
           start = shared->injected_at > self->called_at ? shared->injected_at : self->called_at;

    if (shared->injected && clock_now() - start > *longest)
        *longest = clock_now() - start;
}

/* Peers that still read the input must then fail too, and not take the poison for data. */
void poison_spread(struct campaign_rank *self, struct trial *trial)
{
    for (enum comm_role role = 0; role < COMM_ROLES; role++)
        CHECK_DEVICE(device_stream_synchronize(self->contexts[role].stream));
    for (enum side side = SIDE_INPUT; side <= SIDE_OUTPUT; side++)
        if (trial_buffer(trial, side))
            CHECK_DEVICE(device_memset(trial_buffer(trial, side), POISON, trial_bytes(trial, side)));
    self->failed = trial;
    self->shared->findings.poisonings++;
}

void poison_check(struct campaign_rank *self)
{
    for (enum side side = SIDE_INPUT; self->failed && side <= SIDE_OUTPUT; side++) {
        const void *buffer = trial_buffer(self->failed, side);
        size_t bytes = buffer ? trial_bytes(self->failed, side) : 0;
        unsigned char *copy = malloc(bytes + 1);

        CHECK(copy);
        CHECK_DEVICE(!bytes || device_download(copy, buffer, bytes));
        for (size_t at = 0; at < bytes; at++)
            CHECKF(copy[at] == POISON, "byte %zu of step %d's %s was written after the operation had failed",
                   at, self->step, side == SIDE_INPUT ? "input" : "output");
        free(copy);
    }
}
