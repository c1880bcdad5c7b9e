/* Finds the cause of a stall. Each waiting rank names one peer that it needs, so following those edges from
 * any stalled rank ends at a true cause: a rank that waits for nobody, or a cycle. */
#include "daemon/diagnosis/diagnosis.h"

#include <string.h>
#include <sys/param.h>

#define VISITING (NO_RANK - 1)
#define UNVISITED (NO_RANK - 2)

/* Where a chain of waits ends. */
struct chain_end {
    uint32_t rank;   /* waits for nobody, or is on the cycle; NO_RANK if there is progress after all */
    uint32_t waiter; /* the last before that rank; NO_RANK for a cycle */
};

struct wait_graph {
    const struct comm_snapshot *snapshot;
    uint32_t outside_setup; /* a rank that has not entered the set-up call, or NO_RANK */
    struct chain_end ends[LIMIT_RANKS];
    bool is_culprit[LIMIT_RANKS];
};

static bool rank_waits(const struct rank_snapshot *state)
{
    return state->presence == PRESENCE_HERE && !state->stopped && state->wait.type != WAIT_TYPE_NONE;
}

bool rank_is_stalled(const struct comm_snapshot *snapshot, uint32_t rank)
{
    return rank_waits(&snapshot->ranks[rank]) && snapshot->ranks[rank].wait.ms >= snapshot->stall_ms;
}

static bool wait_is_collective(const struct rank_wait *wait)
{
    return wait->type == WAIT_TYPE_COLLECTIVE || wait->type == WAIT_TYPE_SETUP ||
           wait->type == WAIT_TYPE_JOIN;
}

static bool same_collective(const struct rank_wait *a, const struct rank_wait *b)
{
    return wait_is_collective(a) && a->type == b->type &&
           (a->number == b->number || !a->number || !b->number);
}

/* Whether two ranks are in one collective, or at the two ends of one transfer. */
static bool waits_match(const struct comm_snapshot *snapshot, uint32_t one, uint32_t other)
{
    const struct rank_wait *a = &snapshot->ranks[one].wait, *b = &snapshot->ranks[other].wait;
    bool opposite = (a->type == WAIT_TYPE_SEND && b->type == WAIT_TYPE_RECV) ||
                    (a->type == WAIT_TYPE_RECV && b->type == WAIT_TYPE_SEND);
    return opposite ? a->peer == other && b->peer == one : same_collective(a, b);
}

/* On `host`, an operation runs within its call. On a GPU it queues in a stream, and a kernel that has started
 * shows its wait at once. Set-up calls are never enqueued. */
bool rank_is_outside(const struct rank_snapshot *state, const struct rank_wait *wait)
{
    if (state->presence != PRESENCE_HERE || same_collective(&state->wait, wait))
        return false;
    if (wait->type == WAIT_TYPE_SETUP || (!state->backlog && state->wait.type == WAIT_TYPE_NONE))
        return true;
    return !state->stopped && (state->on_gpu || state->wait.type != WAIT_TYPE_NONE);
}

/* Chains. */

static uint32_t rank_awaited(const struct wait_graph *graph, uint32_t rank)
{
    const struct rank_wait *wait = &graph->snapshot->ranks[rank].wait;
    if (wait->peer < graph->snapshot->size)
        return wait->peer;
    return wait->type == WAIT_TYPE_SETUP ? graph->outside_setup : NO_RANK;
}

/* Nodes are sampled at different times, so a rank may have been sampled after the wait for it ended. */
static bool rank_has_moved_on(const struct rank_snapshot *state, const struct rank_wait *wait)
{
    return rank_waits(state) && wait->number && state->wait.number > wait->number;
}

static bool cycle_is_stalled(const struct wait_graph *graph, uint32_t first)
{
    uint32_t rank = first;
    while (rank_is_stalled(graph->snapshot, rank) && (rank = rank_awaited(graph, rank)) != first)
        ;
    return rank == first && rank_is_stalled(graph->snapshot, first);
}

/* A short wait is followed only if it is in the stalled operation. Any other is unrelated. */
static struct chain_end chain_follow(struct wait_graph *graph, uint32_t rank)
{
    const struct comm_snapshot *snapshot = graph->snapshot;
    for (uint32_t next; graph->ends[rank].rank == UNVISITED; rank = next) {
        graph->ends[rank].rank = VISITING;
        if ((next = rank_awaited(graph, rank)) == NO_RANK)
            return (struct chain_end){rank_is_stalled(snapshot, rank) ? rank : NO_RANK, NO_RANK};
        if (rank_is_stalled(snapshot, next) ||
            (rank_waits(&snapshot->ranks[next]) && waits_match(snapshot, rank, next)))
            continue;
        return (struct chain_end){
            rank_has_moved_on(&snapshot->ranks[next], &snapshot->ranks[rank].wait) ? NO_RANK : next, rank};
    }
    if (graph->ends[rank].rank != VISITING)
        return graph->ends[rank];
    return (struct chain_end){cycle_is_stalled(graph, rank) ? rank : NO_RANK, NO_RANK};
}

/* A set-up call can be several allgathers, so a rank that is stopped in one is missing from the next. */
static uint32_t setup_find_missing(const struct comm_snapshot *snapshot)
{
    uint32_t stopped = NO_RANK;
    for (uint32_t rank = 0; rank < snapshot->size; rank++) {
        if (snapshot->ranks[rank].wait.type != WAIT_TYPE_SETUP)
            return rank;
        if (snapshot->ranks[rank].stopped)
            stopped = rank;
    }
    return stopped;
}

static void chains_trace(struct wait_graph *graph)
{
    const struct comm_snapshot *snapshot = graph->snapshot;
    graph->outside_setup = setup_find_missing(snapshot);
    for (uint32_t rank = 0; rank < snapshot->size; rank++)
        graph->ends[rank] = (struct chain_end){UNVISITED, NO_RANK};
    for (uint32_t first = 0; first < snapshot->size; first++) {
        if (!rank_is_stalled(snapshot, first))
            continue;
        struct chain_end end = chain_follow(graph, first);
        for (uint32_t rank = first; rank != NO_RANK && graph->ends[rank].rank == VISITING;
             rank = rank_awaited(graph, rank))
            graph->ends[rank] = end;
    }
}

static bool rank_is_stuck(const struct wait_graph *graph, uint32_t rank)
{
    return rank_is_stalled(graph->snapshot, rank) && graph->ends[rank].rank != NO_RANK;
}

/* A cycle will not end by itself, so it comes before any straggler. Then the longest wait does. */
static uint32_t chain_choose(const struct wait_graph *graph)
{
    const struct rank_snapshot *ranks = graph->snapshot->ranks;
    uint32_t chosen = NO_RANK;
    bool chose_cycle = false;
    for (uint32_t rank = 0; rank < graph->snapshot->size; rank++) {
        if (!rank_is_stuck(graph, rank))
            continue;
        bool cycle = graph->ends[rank].waiter == NO_RANK;
        if (chosen == NO_RANK ||
            (cycle != chose_cycle ? cycle : ranks[rank].wait.ms > ranks[chosen].wait.ms)) {
            chosen = rank;
            chose_cycle = cycle;
        }
    }
    return chosen;
}

/* Verdicts. */

static void culprit_add(struct wait_graph *graph, struct diagnosis *diagnosis, uint32_t rank)
{
    graph->is_culprit[rank] = true;
    diagnosis->culprits[diagnosis->culprit_count++] = rank;
}

static void waiter_set(const struct comm_snapshot *snapshot, struct diagnosis *diagnosis, uint32_t rank)
{
    diagnosis->waiter = rank;
    diagnosis->wait = snapshot->ranks[rank].wait;
}

static uint32_t cycle_lowest(const struct wait_graph *graph, uint32_t first)
{
    uint32_t lowest = first;
    for (uint32_t rank = rank_awaited(graph, first); rank != first && rank != NO_RANK;
         rank = rank_awaited(graph, rank))
        lowest = rank < lowest ? rank : lowest;
    return lowest;
}

/* If the ranks' waits match, or are all collectives, only messages are missing. A set-up call that every rank
 * has entered counts as such a cycle, of length one. */
static void cycle_classify(struct wait_graph *graph, struct diagnosis *diagnosis, uint32_t on_it)
{
    const struct comm_snapshot *snapshot = graph->snapshot;
    uint32_t first = cycle_lowest(graph, on_it), rank = first;
    unsigned types = 0;
    bool met = true;

    waiter_set(snapshot, diagnosis, first);
    do {
        uint32_t next = rank_awaited(graph, rank);
        culprit_add(graph, diagnosis, rank);
        types |= 1u << snapshot->ranks[rank].wait.type;
        met &= next == NO_RANK || waits_match(snapshot, rank, next);
        rank = next;
    } while (rank != first && rank != NO_RANK);

    if (met || types == 1u << WAIT_TYPE_COLLECTIVE) {
        diagnosis->verdict = VERDICT_NETWORK;
        diagnosis->culprit_count = 0;
    } else if (types == 1u << WAIT_TYPE_SEND) {
        diagnosis->verdict = VERDICT_SEND_CYCLE;
    } else {
        diagnosis->verdict = types == 1u << WAIT_TYPE_RECV ? VERDICT_RECV_CYCLE : VERDICT_DEADLOCK;
    }
}

/* Prefers a straggler through which the waits lead back here. */
static void comms_follow(const struct comm_snapshot *snapshot, struct diagnosis *diagnosis)
{
    for (uint32_t at = 0; at < diagnosis->culprit_count && !diagnosis->closes_cycle; at++) {
        const struct rank_snapshot *state = &snapshot->ranks[diagnosis->culprits[at]];
        uint32_t length = 0;
        while (length < state->chain_length && state->chain[length] != snapshot->id)
            length++;
        diagnosis->closes_cycle = length && length < state->chain_length;
        if (!length || (diagnosis->chain_length && !diagnosis->closes_cycle))
            continue;
        diagnosis->chain_length = MIN(length + 1, (uint32_t)LIMIT_STALL_CHAIN);
        diagnosis->chain[0] = snapshot->id;
        memcpy(diagnosis->chain + 1, state->chain, (diagnosis->chain_length - 1) * sizeof *state->chain);
    }
}

/* No rank completes a collective before all have entered it. So if the named rank has not entered, no idle
 * rank has. If it has entered, the idle ranks may have completed. */
static void straggler_classify(struct wait_graph *graph, struct diagnosis *diagnosis, struct chain_end end)
{
    const struct comm_snapshot *snapshot = graph->snapshot;
    const struct rank_snapshot *named = &snapshot->ranks[end.rank];
    const struct rank_wait *wait = &diagnosis->wait;

    waiter_set(snapshot, diagnosis, end.waiter);
    bool may_have_others = wait_is_collective(wait) && rank_is_outside(named, wait), all_stopped = true;
    for (uint32_t rank = 0; rank < snapshot->size; rank++) {
        const struct rank_snapshot *state = &snapshot->ranks[rank];
        if (rank != end.rank && (!may_have_others || !rank_is_outside(state, wait) ||
                                 rank_is_stalled(snapshot, rank) || rank_has_moved_on(state, wait)))
            continue;
        culprit_add(graph, diagnosis, rank);
        all_stopped &= state->stopped;
    }
    if (named->presence == PRESENCE_SILENT)
        diagnosis->verdict = VERDICT_SILENT;
    else
        diagnosis->verdict = all_stopped ? VERDICT_STOPPED : VERDICT_STRAGGLER;
    if (diagnosis->verdict == VERDICT_STRAGGLER)
        comms_follow(snapshot, diagnosis);
}

static void waiter_count(struct diagnosis *diagnosis, int64_t ms)
{
    if (diagnosis->waiters++ == 0 || ms < diagnosis->shortest_ms)
        diagnosis->shortest_ms = ms;
    if (ms > diagnosis->longest_ms)
        diagnosis->longest_ms = ms;
}

static void waiters_count(const struct wait_graph *graph, struct diagnosis *diagnosis)
{
    for (uint32_t rank = 0; rank < graph->snapshot->size; rank++) {
        const struct rank_wait *wait = &graph->snapshot->ranks[rank].wait;
        if (!rank_is_stuck(graph, rank))
            continue;
        if (graph->is_culprit[graph->ends[rank].rank] || same_collective(wait, &diagnosis->wait))
            waiter_count(diagnosis, wait->ms);
        else
            diagnosis->others++;
    }
}

/* Returns whether any rank is stalled. */
static bool waits_classify(const struct comm_snapshot *snapshot, struct diagnosis *diagnosis)
{
    struct wait_graph graph;
    graph.snapshot = snapshot;
    memset(graph.is_culprit, 0, snapshot->size * sizeof *graph.is_culprit);
    chains_trace(&graph);

    uint32_t chosen = chain_choose(&graph);
    if (chosen == NO_RANK)
        return false;
    struct chain_end end = graph.ends[chosen];
    if (end.waiter == NO_RANK)
        cycle_classify(&graph, diagnosis, end.rank);
    else
        straggler_classify(&graph, diagnosis, end);
    waiters_count(&graph, diagnosis);
    return true;
}

/* Ranks abort or leave because of a failure, so any other cause is the more likely to have been the first. */
static int failure_weight(const struct rank_failure *failure)
{
    switch (failure->cause) {
    case FAILURE_NONE:
        return 0;
    case FAILURE_ABORTED:
    case FAILURE_PEER_ABORTED:
    case FAILURE_LEFT:
    case FAILURE_PEER_LEFT:
        return 1;
    case FAILURE_MISMATCH:
        return failure->peer == NO_RANK ? 3 : 4;
    default:
        return 2;
    }
}

/* A survivor's error word holds the first cause that it saw, and so outweighs any departure. */
static bool failure_classify(const struct comm_snapshot *snapshot, struct diagnosis *diagnosis)
{
    int heaviest = 0;
    for (const struct rank_snapshot *state = snapshot->ranks; state < snapshot->ranks + snapshot->size;
         state++) {
        int weight = failure_weight(&state->failure);
        if (weight && state->presence == PRESENCE_HERE && state->failure.cause != FAILURE_ABORTED &&
            state->failure.cause != FAILURE_PEER_ABORTED)
            weight += 4;
        if (weight > heaviest) {
            heaviest = weight;
            diagnosis->failure = state->failure;
        }
    }
    if (!heaviest)
        return false;
    diagnosis->verdict = VERDICT_FAILED;
    if (diagnosis->failure.rank < snapshot->size)
        diagnosis->culprits[diagnosis->culprit_count++] = diagnosis->failure.rank;
    return true;
}

static void forming_classify(const struct comm_snapshot *snapshot, struct diagnosis *diagnosis)
{
    diagnosis->verdict = VERDICT_FORMING;
    diagnosis->wait.type = WAIT_TYPE_JOIN;
    for (uint32_t rank = 0; rank < snapshot->size; rank++) {
        const struct rank_snapshot *state = &snapshot->ranks[rank];
        if (state->presence == PRESENCE_ABSENT)
            diagnosis->culprits[diagnosis->culprit_count++] = rank;
        else if (state->presence == PRESENCE_HERE)
            waiter_count(diagnosis, state->wait.ms);
    }
}

static enum verdict no_stall_verdict(const struct comm_snapshot *snapshot)
{
    enum verdict verdict = VERDICT_HEALTHY;
    for (const struct rank_snapshot *state = snapshot->ranks; state < snapshot->ranks + snapshot->size;
         state++) {
        if (state->presence == PRESENCE_SILENT)
            return VERDICT_SILENT;
        if (state->untimed)
            verdict = VERDICT_UNKNOWN;
    }
    return verdict;
}

void diagnosis_make(const struct comm_snapshot *snapshot, struct diagnosis *diagnosis)
{
    memset(diagnosis, 0, offsetof(struct diagnosis, culprits));
    if (!snapshot->formed)
        forming_classify(snapshot, diagnosis);
    else if (!failure_classify(snapshot, diagnosis) && !waits_classify(snapshot, diagnosis))
        diagnosis->verdict = no_stall_verdict(snapshot);
}
