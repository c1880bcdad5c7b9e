/*
 * A rank that waits names one rank that has not answered. It needs all that it waits for, so following those
 * names from any long wait leads to a true cause: a rank that waits for nobody, or a cycle.
 */
#include "daemon/ctl/diagnosis.h"

#include <string.h>

#define ON_THE_WAY (NO_RANK - 1)
#define UNTRACED (NO_RANK - 2)

/* Where a chain of waits ends. */
struct end {
    uint32_t rank;   /* that waits for nobody, or is on the cycle; NO_RANK if things are moving after all */
    uint32_t waiter; /* the last before that rank; NO_RANK for a cycle */
};

struct inquiry {
    const struct scene *scene;
    uint32_t outside_setup; /* a rank that set-up calls lack, or NO_RANK */
    struct end ends[LIMIT_RANKS];
    bool blamed[LIMIT_RANKS];
};

static bool sighting_waits(const struct sighting *sighting)
{
    return sighting->presence == PRESENCE_HERE && !sighting->stopped && sighting->wait.sort != SORT_NONE;
}

bool rank_is_held(const struct scene *scene, uint32_t rank)
{
    return sighting_waits(&scene->ranks[rank]) && scene->ranks[rank].wait.ms >= scene->patience_ms;
}

static bool wait_is_of_all(const struct wait *wait)
{
    return wait->sort == SORT_COLLECTIVE || wait->sort == SORT_SETUP || wait->sort == SORT_JOIN;
}

static bool waits_coincide(const struct wait *a, const struct wait *b)
{
    return wait_is_of_all(a) && a->sort == b->sort && (a->number == b->number || !a->number || !b->number);
}

/* Whether two ranks are in one collective, or at the two ends of one transfer. */
static bool ranks_have_met(const struct scene *scene, uint32_t one, uint32_t other)
{
    const struct wait *a = &scene->ranks[one].wait, *b = &scene->ranks[other].wait;
    bool opposite =
        (a->sort == SORT_SEND && b->sort == SORT_RECV) || (a->sort == SORT_RECV && b->sort == SORT_SEND);
    return opposite ? a->peer == other && b->peer == one : waits_coincide(a, b);
}

/*
 * On `host` an operation runs within its call. A GPU's operations wait their turn in a stream, and a kernel
 * that has begun shows its wait at once. Set-up calls are never enqueued.
 */
bool sighting_is_outside(const struct sighting *sighting, const struct wait *wait)
{
    if (sighting->presence != PRESENCE_HERE || waits_coincide(&sighting->wait, wait))
        return false;
    if (wait->sort == SORT_SETUP || (!sighting->backlog && sighting->wait.sort == SORT_NONE))
        return true;
    return !sighting->stopped && (sighting->on_gpu || sighting->wait.sort != SORT_NONE);
}

/* Chains. */

static uint32_t rank_awaited(const struct inquiry *inquiry, uint32_t rank)
{
    const struct wait *wait = &inquiry->scene->ranks[rank].wait;
    if (wait->peer < inquiry->scene->size)
        return wait->peer;
    return wait->sort == SORT_SETUP ? inquiry->outside_setup : NO_RANK;
}

/* Nodes are not seen at one instant, so a rank may have been seen after the wait for it had ended. */
static bool rank_has_moved_on(const struct sighting *sighting, const struct wait *wait)
{
    return sighting_waits(sighting) && wait->number && sighting->wait.number > wait->number;
}

static bool cycle_is_held(const struct inquiry *inquiry, uint32_t first)
{
    uint32_t rank = first;
    while (rank_is_held(inquiry->scene, rank) && (rank = rank_awaited(inquiry, rank)) != first)
        ;
    return rank == first && rank_is_held(inquiry->scene, first);
}

/* A short wait is followed only within the operation that is held up: any other is that rank's own affair. */
static struct end chain_follow(struct inquiry *inquiry, uint32_t rank)
{
    const struct scene *scene = inquiry->scene;
    for (uint32_t next; inquiry->ends[rank].rank == UNTRACED; rank = next) {
        inquiry->ends[rank].rank = ON_THE_WAY;
        if ((next = rank_awaited(inquiry, rank)) == NO_RANK)
            return (struct end){rank_is_held(scene, rank) ? rank : NO_RANK, NO_RANK};
        if (rank_is_held(scene, next) ||
            (sighting_waits(&scene->ranks[next]) && ranks_have_met(scene, rank, next)))
            continue;
        return (struct end){rank_has_moved_on(&scene->ranks[next], &scene->ranks[rank].wait) ? NO_RANK : next,
                            rank};
    }
    if (inquiry->ends[rank].rank != ON_THE_WAY)
        return inquiry->ends[rank];
    return (struct end){cycle_is_held(inquiry, rank) ? rank : NO_RANK, NO_RANK};
}

/* A set-up call can be several exchanges, so a rank that is stopped in one is missed in the next. */
static uint32_t setup_find_missing(const struct scene *scene)
{
    uint32_t stopped = NO_RANK;
    for (uint32_t rank = 0; rank < scene->size; rank++) {
        if (scene->ranks[rank].wait.sort != SORT_SETUP)
            return rank;
        if (scene->ranks[rank].stopped)
            stopped = rank;
    }
    return stopped;
}

static void chains_trace(struct inquiry *inquiry)
{
    const struct scene *scene = inquiry->scene;
    inquiry->outside_setup = setup_find_missing(scene);
    for (uint32_t rank = 0; rank < scene->size; rank++)
        inquiry->ends[rank] = (struct end){UNTRACED, NO_RANK};
    for (uint32_t first = 0; first < scene->size; first++) {
        if (!rank_is_held(scene, first))
            continue;
        struct end end = chain_follow(inquiry, first);
        for (uint32_t rank = first; rank != NO_RANK && inquiry->ends[rank].rank == ON_THE_WAY;
             rank = rank_awaited(inquiry, rank))
            inquiry->ends[rank] = end;
    }
}

static bool rank_is_stuck(const struct inquiry *inquiry, uint32_t rank)
{
    return rank_is_held(inquiry->scene, rank) && inquiry->ends[rank].rank != NO_RANK;
}

/* A cycle will not end by itself, so it comes before any straggler. Then the longest wait does. */
static uint32_t chain_choose(const struct inquiry *inquiry)
{
    const struct sighting *ranks = inquiry->scene->ranks;
    uint32_t chosen = NO_RANK;
    bool chose_cycle = false;
    for (uint32_t rank = 0; rank < inquiry->scene->size; rank++) {
        if (!rank_is_stuck(inquiry, rank))
            continue;
        bool cycle = inquiry->ends[rank].waiter == NO_RANK;
        if (chosen == NO_RANK ||
            (cycle != chose_cycle ? cycle : ranks[rank].wait.ms > ranks[chosen].wait.ms)) {
            chosen = rank;
            chose_cycle = cycle;
        }
    }
    return chosen;
}

/* Verdicts. */

static void culprit_add(struct inquiry *inquiry, struct diagnosis *diagnosis, uint32_t rank)
{
    inquiry->blamed[rank] = true;
    diagnosis->culprits[diagnosis->culprit_count++] = rank;
}

static void waiter_take(const struct scene *scene, struct diagnosis *diagnosis, uint32_t rank)
{
    diagnosis->waiter = rank;
    diagnosis->wait = scene->ranks[rank].wait;
}

static uint32_t cycle_lowest(const struct inquiry *inquiry, uint32_t first)
{
    uint32_t lowest = first;
    for (uint32_t rank = rank_awaited(inquiry, first); rank != first && rank != NO_RANK;
         rank = rank_awaited(inquiry, rank))
        lowest = rank < lowest ? rank : lowest;
    return lowest;
}

/*
 * Ranks that have met, or that are all in collectives, lack only each other's messages. A set-up call that
 * every rank has entered counts as such a cycle, of one.
 */
static void cycle_judge(struct inquiry *inquiry, struct diagnosis *diagnosis, uint32_t on_it)
{
    const struct scene *scene = inquiry->scene;
    uint32_t first = cycle_lowest(inquiry, on_it), rank = first;
    unsigned sorts = 0;
    bool met = true;

    waiter_take(scene, diagnosis, first);
    do {
        uint32_t next = rank_awaited(inquiry, rank);
        culprit_add(inquiry, diagnosis, rank);
        sorts |= 1u << scene->ranks[rank].wait.sort;
        met &= next == NO_RANK || ranks_have_met(scene, rank, next);
        rank = next;
    } while (rank != first && rank != NO_RANK);

    if (met || sorts == 1u << SORT_COLLECTIVE) {
        diagnosis->verdict = VERDICT_NETWORK;
        diagnosis->culprit_count = 0;
    } else if (sorts == 1u << SORT_SEND) {
        diagnosis->verdict = VERDICT_SEND_CYCLE;
    } else {
        diagnosis->verdict = sorts == 1u << SORT_RECV ? VERDICT_RECV_CYCLE : VERDICT_DEADLOCK;
    }
}

/*
 * No rank ends a collective before all have entered it. So if one has not, then neither has any that is idle.
 * But if that one is inside, the idle ones may have finished.
 */
static void straggler_judge(struct inquiry *inquiry, struct diagnosis *diagnosis, struct end end)
{
    const struct scene *scene = inquiry->scene;
    const struct sighting *named = &scene->ranks[end.rank];
    const struct wait *wait = &diagnosis->wait;

    waiter_take(scene, diagnosis, end.waiter);
    bool has_fellows = wait_is_of_all(wait) && sighting_is_outside(named, wait), all_stopped = true;
    for (uint32_t rank = 0; rank < scene->size; rank++) {
        const struct sighting *sighting = &scene->ranks[rank];
        if (rank != end.rank && (!has_fellows || !sighting_is_outside(sighting, wait) ||
                                 rank_is_held(scene, rank) || rank_has_moved_on(sighting, wait)))
            continue;
        culprit_add(inquiry, diagnosis, rank);
        all_stopped &= sighting->stopped;
    }
    if (named->presence == PRESENCE_SILENT)
        diagnosis->verdict = VERDICT_SILENT;
    else
        diagnosis->verdict = all_stopped ? VERDICT_STOPPED : VERDICT_STRAGGLER;
}

static void waiter_count(struct diagnosis *diagnosis, int64_t ms)
{
    if (diagnosis->waiters++ == 0 || ms < diagnosis->shortest_ms)
        diagnosis->shortest_ms = ms;
    if (ms > diagnosis->longest_ms)
        diagnosis->longest_ms = ms;
}

static void waiters_count(const struct inquiry *inquiry, struct diagnosis *diagnosis)
{
    for (uint32_t rank = 0; rank < inquiry->scene->size; rank++) {
        const struct wait *wait = &inquiry->scene->ranks[rank].wait;
        if (!rank_is_stuck(inquiry, rank))
            continue;
        if (inquiry->blamed[inquiry->ends[rank].rank] || waits_coincide(wait, &diagnosis->wait))
            waiter_count(diagnosis, wait->ms);
        else
            diagnosis->others++;
    }
}

/* Returns whether any rank is held up. */
static bool waits_judge(const struct scene *scene, struct diagnosis *diagnosis)
{
    struct inquiry inquiry;
    inquiry.scene = scene;
    memset(inquiry.blamed, 0, scene->size * sizeof *inquiry.blamed);
    chains_trace(&inquiry);

    uint32_t chosen = chain_choose(&inquiry);
    if (chosen == NO_RANK)
        return false;
    struct end end = inquiry.ends[chosen];
    if (end.waiter == NO_RANK)
        cycle_judge(&inquiry, diagnosis, end.rank);
    else
        straggler_judge(&inquiry, diagnosis, end);
    waiters_count(&inquiry, diagnosis);
    return true;
}

/* Ranks abort or leave because of a failure, so any other cause is the more likely to have been the first. */
static int failure_weight(const struct failure *failure)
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

/* A survivor's error word keeps the first cause that it met, and so outweighs any departure. */
static bool failure_judge(const struct scene *scene, struct diagnosis *diagnosis)
{
    int heaviest = 0;
    for (const struct sighting *sighting = scene->ranks; sighting < scene->ranks + scene->size; sighting++) {
        int weight = failure_weight(&sighting->failure);
        if (weight && sighting->presence == PRESENCE_HERE && sighting->failure.cause != FAILURE_ABORTED &&
            sighting->failure.cause != FAILURE_PEER_ABORTED)
            weight += 4;
        if (weight > heaviest) {
            heaviest = weight;
            diagnosis->failure = sighting->failure;
        }
    }
    if (!heaviest)
        return false;
    diagnosis->verdict = VERDICT_FAILED;
    if (diagnosis->failure.rank < scene->size)
        diagnosis->culprits[diagnosis->culprit_count++] = diagnosis->failure.rank;
    return true;
}

static void forming_judge(const struct scene *scene, struct diagnosis *diagnosis)
{
    diagnosis->verdict = VERDICT_FORMING;
    diagnosis->wait.sort = SORT_JOIN;
    for (uint32_t rank = 0; rank < scene->size; rank++) {
        const struct sighting *sighting = &scene->ranks[rank];
        if (sighting->presence == PRESENCE_ABSENT)
            diagnosis->culprits[diagnosis->culprit_count++] = rank;
        else if (sighting->presence == PRESENCE_HERE)
            waiter_count(diagnosis, sighting->wait.ms);
    }
}

static enum verdict calm_judge(const struct scene *scene)
{
    enum verdict verdict = VERDICT_HEALTHY;
    for (const struct sighting *sighting = scene->ranks; sighting < scene->ranks + scene->size; sighting++) {
        if (sighting->presence == PRESENCE_SILENT)
            return VERDICT_SILENT;
        if (sighting->untimed)
            verdict = VERDICT_UNKNOWN;
    }
    return verdict;
}

void diagnosis_make(const struct scene *scene, struct diagnosis *diagnosis)
{
    memset(diagnosis, 0, offsetof(struct diagnosis, culprits));
    if (!scene->formed)
        forming_judge(scene, diagnosis);
    else if (!failure_judge(scene, diagnosis) && !waits_judge(scene, diagnosis))
        diagnosis->verdict = calm_judge(scene);
}
