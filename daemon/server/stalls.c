/*
 * While a rank waits for long, one node of its communicator surveys all others every few seconds. Each survey
 * carries the finding of the last, and tells the other nodes not to start their own.
 */
#include "daemon/server/stalls.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/cluster/cluster.h"
#include "daemon/diagnosis/diagnosis.h"
#include "daemon/server/survey.h"
#include "ipc/status_departure.h"
#include "ipc/status_detail.h"

enum {
    POLL_MS = 100,
    LONG_WAIT_MS = 2000,
    SURVEY_MS = 3000,      /* from one to the next, besides 2 ms for each node */
    CLOSE_SURVEY_MS = 800, /* while a new wait may be part of a cycle */
    NEW_WAIT_MS = 15000,
    LEASE_MS = 2500, /* how late the next may be, before another node takes over */
    STAGGER_MS = 150,
};

struct stall_watch {
    LIST_ENTRY(stall_watch) link;
    uint64_t alias;
    enum { ROLE_CANDIDATE, ROLE_LEADER, ROLE_FOLLOWER } role;
    int64_t due; /* of its next survey */

    Ferry__Stall finding; /* points into the next two */
    char sentence[DIAGNOSIS_TEXT_BYTES];
    uint64_t chain[LIMIT_STALL_CHAIN];
    int64_t found_at;

    struct survey survey;
    Ferry__PeerMsg request;
    struct comm_snapshot snapshot;
    struct rank_snapshot *earlier; /* the ranks in the survey before, or NULL */
};

static LIST_HEAD(, stall_watch) watches;

static int64_t executor_waited_ms(const struct local_rank *local_rank)
{
    const struct status_page *page = local_rank->status;
    uint32_t khz = __atomic_load_n(&page->clock_khz, __ATOMIC_RELAXED);
    uint64_t ticks = 0;

    for (enum wait_slot slot = 0; slot < WAIT_SLOTS; slot++)
        ticks = MAX(ticks, WAIT_TICKS(__atomic_load_n(&page->waits[slot], __ATOMIC_RELAXED)));
    return khz && !__atomic_load_n(&page->error, __ATOMIC_RELAXED) ? (int64_t)(ticks / khz) : 0;
}

/* Also in a set-up call, unless that has a warning of its own. */
int64_t rank_waited_ms(const struct local_rank *local_rank)
{
    const struct status_page *page = local_rank->status;
    int64_t ms = (int64_t)(WAIT_TICKS(__atomic_load_n(&page->mapping, __ATOMIC_RELAXED)) / 1000000);

    if (local_rank->contribution && __atomic_load_n(&page->setup, __ATOMIC_RELAXED) != SETUP_OTHER)
        ms = monotonic_ms() - local_rank->since;
    return MAX(ms, executor_waited_ms(local_rank));
}

/* Settings that ask for an early answer shorten the usual times. */
static int64_t time_for(const struct local_rank *local_rank, int64_t usual, int64_t parts)
{
    if (local_rank->deadlock_ms)
        usual = MIN(usual, local_rank->deadlock_ms / parts);
    return local_rank->warning_ms ? MIN(usual, local_rank->warning_ms / parts) : usual;
}

static bool waits_long(const struct local_rank *local_rank)
{
    return rank_waited_ms(local_rank) > time_for(local_rank, LONG_WAIT_MS, 3);
}

static const struct local_rank *waiter_find(const struct comm *comm)
{
    const struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (comm, local_rank)
        if (waits_long(local_rank) && !process_is_stopped(local_rank->client->pid))
            return local_rank;
    return NULL;
}

size_t stalls_chain(const struct local_rank *local_rank, uint64_t *chain)
{
    const struct local_rank *other;

    if (!local_rank->client->long_waits)
        return 0;
    TABLE_EACH (&local_rank->client->local_ranks, other) {
        if (other == local_rank || !other->waits_long || !ranks_share_device(local_rank, other))
            continue;
        const struct stall_watch *watch = other->comm->stall.watch;
        size_t length = watch ? watch->finding.n_chain : 0;
        chain[0] = other->comm->id;
        for (size_t at = 1; at < length; at++)
            chain[at] = watch->chain[at];
        return MAX(length, 1u);
    }
    return 0;
}

/* Leadership. Of any range of nodes, one has the most trailing zeros, and so starts first. */

static uint32_t node_turn(const struct cluster *cluster, uint32_t index)
{
    return index ? (uint32_t)(32 - __builtin_clz(cluster->nodes - 1) - __builtin_ctz(index)) : 0;
}

static int64_t stagger_ms(const struct comm *comm)
{
    return comm->cluster ? (int64_t)node_turn(comm->cluster, comm->cluster->node) * STAGGER_MS : 0;
}

static int64_t survey_ms(const struct comm *comm)
{
    return SURVEY_MS + (comm->cluster ? 2 * (int64_t)comm->cluster->nodes : 0);
}

/* Findings. */

static bool verdict_is_stall(uint32_t verdict)
{
    return verdict != VERDICT_HEALTHY && verdict != VERDICT_FAILED;
}

static void stall_clear(struct comm *comm)
{
    free(comm->stall.sentence);
    comm->stall.sentence = NULL;
    comm->stall.verdict = NULL;
}

/* Every rank has the details before any fails, since errors also travel with the data. */
static void deadlock_apply(const struct comm *comm, const Ferry__Stall *finding)
{
    const struct local_rank *local_rank;

    COMM_EACH_LOCAL_RANK (comm, local_rank) {
        if (finding->deadlock >= FERRY__STALL__DEADLOCK__PROVEN)
            status_detail_write(local_rank->status, finding->sentence);
        if (finding->deadlock == FERRY__STALL__DEADLOCK__FAILING)
            status_set_error(local_rank->status,
                             FAILURE_WORD(FAILURE_DEADLOCK, finding->culprit % comm->ranks));
    }
}

static void finding_apply(struct comm *comm, struct stall_watch *watch, const Ferry__Stall *found)
{
    watch->found_at = monotonic_ms();
    watch->finding = (Ferry__Stall)FERRY__STALL__INIT;
    watch->finding.verdict = found->verdict;
    watch->finding.culprit = found->culprit;
    watch->finding.waited = found->waited;
    watch->finding.warned = found->warned;
    watch->finding.warned_of_cycle = found->warned_of_cycle;
    watch->finding.deadlock = found->deadlock;
    watch->finding.sentence = watch->sentence;
    watch->finding.chain = watch->chain;
    snprintf(watch->sentence, sizeof watch->sentence, "%s", found->sentence);
    for (; watch->finding.n_chain < MIN(found->n_chain, (size_t)LIMIT_STALL_CHAIN); watch->finding.n_chain++)
        watch->chain[watch->finding.n_chain] = found->chain[watch->finding.n_chain];

    if (found->verdict != VERDICT_FAILED)
        stall_clear(comm);
    if (verdict_is_stall(found->verdict)) {
        comm->stall.verdict = verdict_name(found->verdict);
        comm->stall.sentence = must_copy(watch->sentence, sizeof watch->sentence);
        comm->stall.culprit = found->culprit;
    }
    text_make_printable(watch->sentence);
    deadlock_apply(comm, &watch->finding);
}

static void job_tell(const struct local_rank *waiter, const char *sentence)
{
    const struct comm *comm = waiter->comm;
    char *text =
        must_format("communicator %016" PRIx64 "%s%s%s is stalled: %s", comm->id, comm->name ? " (" : "",
                    comm->name ? comm->name : "", comm->name ? ")" : "", sentence);

    text_make_printable(text);
    client_reply(waiter->client, NOTIFICATION(WARNING, warning, text));
    free(text);
}

/* Of a cycle's communicators, the one with the lowest id speaks for all, once it has seen the cycle twice. */
static void warnings_give(const struct stall_watch *watch, const struct local_rank *waiter,
                          const struct diagnosis *diagnosis, Ferry__Stall *found)
{
    bool speaks = true;

    if (!waiter->warning_ms)
        return;
    if (!diagnosis->closes_cycle && !found->warned && found->waited >= waiter->warning_ms) {
        found->warned = true;
        job_tell(waiter, found->sentence);
    } else if (diagnosis->closes_cycle && !found->warned_of_cycle &&
               watch->finding.n_chain == found->n_chain &&
               found->waited >= time_for(waiter, 3 * LONG_WAIT_MS, 1)) {
        for (size_t at = 1; at < found->n_chain; at++)
            speaks &= found->chain[0] < found->chain[at];
        found->warned = found->warned_of_cycle = true;
        if (speaks)
            job_tell(waiter, found->sentence);
    }
}

static bool finding_is_news(const Ferry__Stall *old, const Ferry__Stall *found)
{
    return old->verdict != found->verdict || old->culprit != found->culprit || old->warned != found->warned ||
           old->warned_of_cycle != found->warned_of_cycle || old->deadlock != found->deadlock ||
           old->n_chain != found->n_chain;
}

/* Returns the time until the next survey. */
static int64_t survey_conclude(struct comm *comm, struct stall_watch *watch, const struct local_rank *waiter)
{
    static struct diagnosis diagnosis;
    Ferry__Stall found = FERRY__STALL__INIT;

    snapshot_compare(&watch->snapshot, watch->earlier);
    diagnosis_make(&watch->snapshot, &diagnosis);
    struct diagnosis_text out = diagnosis_format(&watch->snapshot, &diagnosis);
    diagnosis_append_chain(&out, &diagnosis);
    found.verdict =
        diagnosis.waiters || diagnosis.verdict == VERDICT_FAILED ? diagnosis.verdict : VERDICT_HEALTHY;
    found.sentence = out.text;
    found.culprit = diagnosis.culprit_count ? diagnosis.culprits[0] : NO_RANK;
    found.waited = MAX(diagnosis.longest_ms, waiter ? rank_waited_ms(waiter) : 0);
    found.chain = diagnosis.chain;
    found.n_chain = diagnosis.chain_length;
    if (found.verdict != VERDICT_HEALTHY &&
        found.waited >= monotonic_ms() - watch->found_at) { /* the same wait */
        found.warned = watch->finding.warned;
        found.warned_of_cycle = watch->finding.warned_of_cycle;
    }

    int64_t delay = survey_ms(comm);
    if (waiter && found.verdict != VERDICT_HEALTHY) {
        if (waiter->deadlock_ms && deadlock_is_proven(&watch->snapshot, &diagnosis, waiter->deadlock_ms))
            found.deadlock = FERRY__STALL__DEADLOCK__PROVEN;
        else
            warnings_give(watch, waiter, &diagnosis, &found);
        if ((verdict_is_cycle(diagnosis.verdict) || diagnosis.chain_length) &&
            diagnosis.shortest_ms < NEW_WAIT_MS)
            delay += time_for(waiter, CLOSE_SURVEY_MS, 6) - SURVEY_MS;
        if (waiter->warning_ms > found.waited)
            delay = MIN(delay, waiter->warning_ms - found.waited);
    }
    bool is_news = finding_is_news(&watch->finding, &found);
    finding_apply(comm, watch, &found);
    return is_news ? 0 : delay;
}

/* Surveys. */

static void on_piece(void *owner, Ferry__CommReport *piece)
{
    struct stall_watch *watch = owner;
    const struct comm *comm = comm_find(watch->alias);

    for (size_t at = 0; comm && at < piece->n_ranks; at++) {
        uint32_t rank = piece->ranks[at]->rank;
        if (rank < watch->snapshot.size)
            watch->snapshot.ranks[rank] = rank_snapshot_read(piece, piece->ranks[at], NULL);
    }
}

static void survey_begin(const struct comm *comm, struct stall_watch *watch, int64_t stall_ms)
{
    free(watch->earlier);
    watch->earlier = watch->snapshot.ranks;
    watch->snapshot = (struct comm_snapshot){.size = comm->ranks,
                                             .formed = true,
                                             .stall_ms = stall_ms,
                                             .ranks = must_alloc(comm->ranks * sizeof *watch->earlier),
                                             .id = comm->id};
    watch->role = ROLE_LEADER;
    watch->request = *PEER_MSG(STALL, stall, &watch->finding);
    node_report_emit(comm, FERRY__PEER_HELLO__PURPOSE__REQUEST, 0, on_piece, watch);
    survey_start(&watch->survey, comm, FERRY__PEER_HELLO__PURPOSE__REQUEST, &watch->request);
}

/* These names last only as long as the cluster, so a snapshot gets them just before it is used. */
static void hosts_set(const struct comm *comm, struct comm_snapshot *snapshot)
{
    const struct cluster *cluster = comm->cluster;

    for (uint32_t rank = 0; rank < snapshot->size; rank++)
        snapshot->ranks[rank].host = cluster ? cluster->node_info[cluster->node_of[rank]].host : node.host;
}

static void on_batch_ended(void *owner, bool more)
{
    struct stall_watch *watch = owner;
    struct comm *comm = comm_find(watch->alias);

    if (more) {
        survey_continue(&watch->survey);
        return;
    }
    table_free(&watch->survey.silent);
    if (!comm || !comm->present || watch->role != ROLE_LEADER)
        return;
    if (watch->finding.deadlock == FERRY__STALL__DEADLOCK__PROVEN) {
        watch->finding.deadlock = FERRY__STALL__DEADLOCK__FAILING;
        deadlock_apply(comm, &watch->finding);
        survey_begin(comm, watch, watch->snapshot.stall_ms);
        return;
    }
    const struct local_rank *waiter = waiter_find(comm);
    hosts_set(comm, &watch->snapshot);
    int64_t delay = survey_conclude(comm, watch, waiter);
    watch->due = monotonic_ms() + delay;
    if (delay && !waiter)
        watch->role = ROLE_FOLLOWER;
}

/* Watches. */

static struct stall_watch *watch_get(struct comm *comm)
{
    static const struct survey_handlers handlers = {on_piece, on_batch_ended};

    if (comm->stall.watch)
        return comm->stall.watch;
    struct stall_watch *watch = must_alloc(sizeof *watch);
    *watch = (struct stall_watch){
        .alias = comm->alias, .due = monotonic_ms() + stagger_ms(comm), .finding = FERRY__STALL__INIT};
    watch->finding.sentence = watch->sentence;
    watch->finding.culprit = NO_RANK;
    survey_init(&watch->survey, &handlers, watch);
    LIST_INSERT_HEAD(&watches, watch, link);
    return comm->stall.watch = watch;
}

static void watch_free(struct stall_watch *watch)
{
    LIST_REMOVE(watch, link);
    survey_clear(&watch->survey);
    free(watch->snapshot.ranks);
    free(watch->earlier);
    free(watch);
}

void stalls_receive(struct comm *comm, uint32_t sender, const Ferry__Stall *stall)
{
    const struct cluster *cluster = comm->cluster;
    if (!comm->present || sender >= cluster->nodes || stall->verdict >= VERDICT_COUNT)
        return;
    struct stall_watch *watch = watch_get(comm);
    uint32_t own = node_turn(cluster, cluster->node), theirs = node_turn(cluster, sender);

    /* Of two leaders, the one that has found something goes on, or else the one whose turn is first. */
    bool leads = watch->role == ROLE_LEADER, first = own != theirs ? own < theirs : cluster->node < sender;
    if (leads &&
        (watch->finding.deadlock != stall->deadlock ? watch->finding.deadlock > stall->deadlock : first))
        return;
    watch->role = ROLE_FOLLOWER;
    watch->due = monotonic_ms() + survey_ms(comm) + LEASE_MS + stagger_ms(comm);
    if (*stall->sentence)
        finding_apply(comm, watch, stall);
}

static void watch_advance(struct stall_watch *watch, int64_t now)
{
    struct comm *comm = comm_find(watch->alias);
    bool is_current = comm && comm->stall.watch == watch;

    if (survey_is_running(&watch->survey))
        return;
    if (is_current && comm->present) {
        if (now < watch->due)
            return;
        const struct local_rank *waiter = waiter_find(comm);
        if (waiter || watch->role == ROLE_LEADER) {
            survey_begin(comm, watch,
                         waiter ? time_for(waiter, LONG_WAIT_MS, 3) / 2 : watch->snapshot.stall_ms);
            return;
        }
        if (!comm->fail_seq.word)
            stall_clear(comm);
    }
    if (is_current)
        comm->stall.watch = NULL;
    watch_free(watch);
}

static void on_poll(int fd, short what, void *timer)
{
    (void)fd, (void)what;
    struct local_rank *local_rank;

    TAILQ_FOREACH (local_rank, &local_ranks, link)
        local_rank->client->long_waits = false;
    TAILQ_FOREACH (local_rank, &local_ranks, link) {
        bool waits = local_rank->comm->formed && waits_long(local_rank);
        local_rank->comm->stalls += waits && !local_rank->waits_long;
        local_rank->waits_long = waits;
        local_rank->client->long_waits |= waits;
        if (waits)
            watch_get(local_rank->comm);
    }
    for (struct stall_watch *watch = LIST_FIRST(&watches), *next; watch; watch = next) {
        next = LIST_NEXT(watch, link);
        watch_advance(watch, monotonic_ms());
    }
    if (!TAILQ_EMPTY(&local_ranks) || !LIST_EMPTY(&watches))
        event_arm(timer, POLL_MS);
}

void stalls_watch(void)
{
    static struct event *timer;
    timer_ensure(&timer, on_poll, POLL_MS);
}
