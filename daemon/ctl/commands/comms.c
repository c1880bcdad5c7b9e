/* `ferryctl comms`: each rank's progress, from its status page, and which ranks stall a communicator. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/ctl/ctl.h"
#include "daemon/ctl/slow.h"
#include "ipc/monotonic.h"
#include "ipc/names.h"

enum { DEFAULT_STALL_MS = 1000, MOST_FORWARDS = 64, FOLLOW_MS = 1000 };

/* One communicator, assembled from its nodes' reports. */
struct comm_entry {
    struct comm_entry *next;
    uint64_t id;
    json_t *comm, *ranks;
    json_t *hosts; /* owns the host names that the snapshot points to */
    struct comm_snapshot snapshot;
};

struct comms_view {
    struct listing listing;
    int64_t stall_ms;
    struct comm_entry *current;
    /* From the first active communicator on, printing waits for the end, since one may explain another. */
    struct comm_entry *kept, **kept_end;
    struct timings timings;
    json_t *diagnoses; /* if not NULL, it collects them by id, and nothing is printed */
};

static const struct column columns[] = {
    {"rank", "RANK", true},
    {"host", "HOST", false},
    {"pid", "PID", true},
    {"state", "STATE", false},
    {"backend", "BACKEND", false},
    {"device", "DEVICE", true},
    {"enqueued", "ENQUEUED", true},
    {"completed", "COMPLETED", true},
    {"replayed", "REPLAYED", true},
    {"zero_copy", "ZERO-COPY", true},
    {"waiting", "WAITING FOR", false},
    {"error", "ERROR", false},
    {0},
};

static const char *state_name(const Ferry__CommReport *comm, const Ferry__RankReport *rank)
{
    static const char *const departures[] = {[FAILURE_NONE] = "destroyed",
                                             [FAILURE_ABORTED] = "aborted",
                                             [FAILURE_DIED] = "died",
                                             [FAILURE_PEER_LEFT] = "destroyed",
                                             [FAILURE_PEER_ABORTED] = "aborted",
                                             [FAILURE_PEER_DIED] = "died",
                                             [FAILURE_UNREACHABLE] = "unreachable",
                                             [FAILURE_DAEMON_LOST] = "lost"};
    if (rank->state == FERRY__RANK_REPORT__STATE__GONE)
        return NAME_IN(departures, rank->departure);
    if (rank->state == FERRY__RANK_REPORT__STATE__AWAITED)
        return comm->rootless ? "unknown" : "absent";
    if (rank->state == FERRY__RANK_REPORT__STATE__UNHEARD)
        return "silent";
    return comm->formed ? "active" : "joining";
}

static bool wait_names_peer(const struct rank_wait *wait)
{
    return wait->type != WAIT_TYPE_NONE && wait->peer != NO_RANK;
}

static json_t *wait_describe(const Ferry__CommReport *comm, const Ferry__RankReport *rank,
                             const struct status_page *page, const struct rank_wait *wait)
{
    const struct signature *waiting = &page->waiting;
    if (waiting->kind)
        return text_format("rank %u in %s of %" PRIu64 " %s", rank_resolve(comm, page->waiting_for),
                           operation_name(waiting->kind), waiting->count, type_name(waiting->type));
    if (rank->in_allgather)
        return text_json("all ranks, in set-up");
    return wait_names_peer(wait) ? text_format("rank %u in %s", wait->peer, wait_name(wait)) : json_null();
}

static json_t *error_describe(const Ferry__CommReport *comm, uint64_t word)
{
    static const char *const verbs[] = {
        [FAILURE_NONE] = "failed",
        [FAILURE_ABORTED] = "aborted",
        [FAILURE_DIED] = "died",
        [FAILURE_MISMATCH] = "found a mismatched call",
        [FAILURE_LEFT] = "left while it was needed",
        [FAILURE_PEER_ABORTED] = "aborted",
        [FAILURE_PEER_DIED] = "died",
        [FAILURE_PEER_LEFT] = "left while it was needed",
        [FAILURE_UNREACHABLE] = "cannot be reached",
        [FAILURE_DAEMON_LOST] = "lost its daemon",
        [FAILURE_DESCRIPTOR] = "wrote a bad descriptor",
        [FAILURE_SKIPPED] = "skipped part of a failed group",
        [FAILURE_UNSERVED] = "could not serve a one-sided operation",
        [FAILURE_DEADLOCK] = "is in a deadlock",
    };
    if (!word)
        return json_null();
    return text_format("rank %u %s", error_rank(comm, word), NAME_IN(verbs, (unsigned)FAILURE_CAUSE(word)));
}

static json_t *seconds_if(bool known, int64_t ms)
{
    return known ? json_integer(ms / 1000) : json_null();
}

static json_t *rank_describe(const Ferry__CommReport *comm, const Ferry__RankReport *rank,
                             const struct rank_wait *wait)
{
    struct status_page page;
    bool present = page_read(rank, &page);
    /* clang-format off */
    return json_pack("{si so so so ss so so so so so so so so so so so so}",
        "rank", (int)rank->rank,
        "pid", number_if(rank->pid, (uint64_t)rank->pid),
        "uid", number_if(rank->has_uid, rank->uid),
        "host", text_json(rank->pid || present ? comm->host : NULL),
        "state", state_name(comm, rank),
        "backend", text_json(rank->backend),
        "device", number_if(rank->has_device && rank->device >= 0, (uint64_t)rank->device),
        "bus_id", text_json(rank->bus_id),
        "enqueued", number_if(present, page.enqueued),
        "completed", number_if(present, page.completed),
        "replayed", number_if(present, page.replayed),
        "zero_copy", number_if(present, page.zero_copy),
        "waiting", wait_describe(comm, rank, &page, wait),
        "waiting_for", number_if(page.waiting.kind || wait_names_peer(wait),
                                 page.waiting.kind ? rank_resolve(comm, page.waiting_for) : wait->peer),
        "error", error_describe(comm, page.error),
        "stopped", rank->has_stopped && rank->pid ? json_boolean(rank->stopped) : json_null(),
        "waited_seconds", seconds_if(wait->type != WAIT_TYPE_NONE && (present || wait->ms), wait->ms));
    /* clang-format on */
}

/* Diagnoses. */

static bool entry_has_long_wait(const struct comm_entry *entry)
{
    for (uint32_t rank = 0; rank < entry->snapshot.size; rank++)
        if (rank_is_stalled(&entry->snapshot, rank))
            return true;
    return false;
}

/* A rank that looks idle is often stuck in another communicator. Pid 0 is any that the daemon cannot see. */
static bool culprit_find_elsewhere(const struct comms_view *view, const struct comm_entry *own,
                                   uint32_t culprit, struct diagnosis_text *out)
{
    const struct rank_snapshot *sought = &own->snapshot.ranks[culprit];
    for (const struct comm_entry *entry = view->kept; entry && sought->pid && sought->host;
         entry = entry->next) {
        for (uint32_t rank = 0; entry != own && rank < entry->snapshot.size; rank++) {
            const struct rank_snapshot *found = &entry->snapshot.ranks[rank];
            if (found->pid == sought->pid && rank_is_stalled(&entry->snapshot, rank) && found->host &&
                strcmp(found->host, sought->host) == 0) {
                diagnosis_append_other_comm(out, culprit, &found->wait, entry->id);
                return true;
            }
        }
    }
    return false;
}

static json_t *culprit_describe(const struct comm_entry *entry, uint32_t rank)
{
    const struct rank_snapshot *state = &entry->snapshot.ranks[rank];
    return cause_describe(entry->id, rank, state->host, state->pid);
}

static json_t *entry_diagnose(const struct comms_view *view, const struct comm_entry *entry)
{
    static struct diagnosis diagnosis;
    diagnosis_make(&entry->snapshot, &diagnosis);
    struct diagnosis_text out = diagnosis_format(&entry->snapshot, &diagnosis);
    if (diagnosis.verdict == VERDICT_STRAGGLER &&
        (!culprit_find_elsewhere(view, entry, diagnosis.culprits[0], &out) || diagnosis.closes_cycle))
        diagnosis_append_chain(&out, &diagnosis);

    json_t *culprits = json_array();
    for (uint32_t at = 0; at < diagnosis.culprit_count; at++)
        json_array_append_new(culprits, json_integer(diagnosis.culprits[at]));
    /* clang-format off */
    json_t *described = json_pack("{ss so so so so si so sn so}",
        "verdict", verdict_name(diagnosis.verdict),
        "sentence", text_json(out.text),
        "culprits", culprits,
        "operation", text_json(wait_name(&diagnosis.wait)),
        "number", number_if(diagnosis.wait.number, diagnosis.wait.number),
        "waiters", (int)diagnosis.waiters,
        "waited_seconds", seconds_if(diagnosis.waiters, diagnosis.longest_ms),
        "share",
        "cause", diagnosis.culprit_count ? culprit_describe(entry, diagnosis.culprits[0]) : json_null());
    /* clang-format on */
    if (diagnosis.verdict == VERDICT_HEALTHY)
        slow_describe(&view->timings, entry->id, described);
    return described;
}

/* Entries. */

static void entry_print(const struct comm_entry *entry, bool first)
{
    const char *name = json_string_value(json_object_get(entry->comm, "name"));
    const struct comm_snapshot *snapshot = &entry->snapshot;
    printf("%s%016" PRIx64 "  %u rank%s%s%s", first ? "" : "\n", entry->id, snapshot->size,
           snapshot->size == 1 ? "" : "s", snapshot->formed ? "" : ", forming", name && *name ? "  " : "");
    text_print(stdout, name ? name : "");
    putchar('\n');
    for (uint32_t rank = 0; rank < snapshot->size; rank++)
        if (snapshot->ranks[rank].stopped)
            json_object_set_new(json_array_get(entry->ranks, rank), "state", json_string("stopped"));
    table_print(entry->ranks, columns, "  ");
    const json_t *detours = json_object_get(entry->comm, "detours");
    json_int_t failovers = json_integer_value(json_object_get(entry->comm, "failovers"));
    if (failovers)
        printf("  Failovers: %lld. Degraded paths: %lld.\n", failovers,
               json_integer_value(json_object_get(entry->comm, "degraded_paths")));
    for (size_t at = 0; at < json_array_size(detours); at++) {
        fputs("    ", stdout);
        text_print(stdout, json_string_value(json_array_get(detours, at)));
        putchar('\n');
    }
    fputs("  ", stdout);
    text_print(stdout,
               json_string_value(json_object_get(json_object_get(entry->comm, "diagnosis"), "sentence")));
    putchar('\n');
}

static void entry_show(struct comms_view *view, const struct comm_entry *entry)
{
    json_t *diagnosis = entry_diagnose(view, entry);
    json_object_set_new(entry->comm, "diagnosis", diagnosis);
    if (view->diagnoses)
        json_object_set(view->diagnoses, json_string_value(json_object_get(entry->comm, "comm")), diagnosis);
    else if (view->listing.json)
        listing_add(&view->listing, json_incref(entry->comm));
    else
        entry_print(entry, view->listing.count++ == 0);
}

static void entry_free(struct comm_entry *entry)
{
    json_decref(entry->comm);
    json_decref(entry->hosts);
    free(entry->snapshot.ranks);
    free(entry);
}

static void entry_note(struct comm_entry *entry, const Ferry__CommReport *comm, const Ferry__RankReport *rank,
                       const char *host)
{
    struct rank_snapshot *state = &entry->snapshot.ranks[rank->rank];
    *state = rank_snapshot_read(comm, rank, host);
    json_array_set_new(entry->ranks, rank->rank, rank_describe(comm, rank, &state->wait));
}

/* Describes the ranks of which nothing is known, as far as `comm` can tell. */
static void entry_note_missing(struct comm_entry *entry, const Ferry__CommReport *comm)
{
    Ferry__RankReport nobody = FERRY__RANK_REPORT__INIT;
    for (nobody.rank = 0; nobody.rank < entry->snapshot.size; nobody.rank++)
        if (entry->snapshot.ranks[nobody.rank].presence == PRESENCE_UNKNOWN)
            entry_note(entry, comm, &nobody, NULL);
}

static struct comm_entry *entry_new(const Ferry__CommReport *comm, int64_t stall_ms)
{
    uint32_t size = MIN(comm->size, LIMIT_RANKS);
    struct comm_entry *entry = malloc(sizeof *entry);
    struct rank_snapshot *states = calloc(size + 1, sizeof *states);
    if (!entry || !states)
        die("out of memory");
    *entry = (struct comm_entry){.id = comm->id,
                                 .ranks = json_array(),
                                 .hosts = json_array(),
                                 .snapshot = {size, comm->formed, stall_ms, states, comm->id}};
    for (uint32_t rank = 0; rank < size; rank++)
        json_array_append_new(entry->ranks, json_null());
    entry_note_missing(entry, comm);
    entry->comm =
        json_pack("{so so ss si so si si s[]}", "comm", text_format("%016" PRIx64, comm->id), "name",
                  text_json(comm->name), "state", comm->formed ? "formed" : "forming", "nranks", (int)size,
                  "ranks", entry->ranks, "failovers", 0, "degraded_paths", 0, "detours");
    return entry;
}

static void entry_add_paths(struct comm_entry *entry, const char *host, const Ferry__PathsReport *paths)
{
    counter_add(entry->comm, "failovers", paths->failovers);
    counter_add(entry->comm, "degraded_paths", paths->degraded);
    for (size_t at = 0; at < paths->n_detours; at++)
        json_array_append_new(json_object_get(entry->comm, "detours"),
                              text_format("host %s, %s", host ? host : "", paths->detours[at]));
}

/* The root's list repeats this node's ranks in less detail. After it ends, unlisted ranks are absent. */
static void entry_add(struct comm_entry *entry, const Ferry__CommReport *comm)
{
    json_t *host = text_json(comm->host);
    json_array_append_new(entry->hosts, host);
    if (comm->paths)
        entry_add_paths(entry, comm->host, comm->paths);
    for (size_t at = 0; at < comm->n_ranks; at++) {
        uint32_t rank = comm->ranks[at]->rank;
        if (rank < entry->snapshot.size &&
            !(comm->partial && entry->snapshot.ranks[rank].presence == PRESENCE_HERE))
            entry_note(entry, comm, comm->ranks[at], json_string_value(host));
    }
    if (!comm->formed && !comm->rootless && !comm->partial)
        entry_note_missing(entry, comm);
}

static void comms_on_page(const Ferry__Report *report, void *context)
{
    struct comms_view *view = context;
    for (size_t i = 0; i < report->n_comms; i++) {
        if (!view->current)
            view->current = entry_new(report->comms[i], view->stall_ms);
        entry_add(view->current, report->comms[i]);
        timings_add(&view->timings, report->comms[i]);
    }
    struct comm_entry *entry = view->current;
    if (report->more || !entry)
        return;
    view->current = NULL;
    if (view->kept || view->timings.devices.count || entry_has_long_wait(entry)) {
        *view->kept_end = entry;
        view->kept_end = &entry->next;
    } else {
        entry_show(view, entry);
        entry_free(entry);
    }
}

static void forwarded_on_page(const Ferry__Report *report, void *timings)
{
    for (size_t i = 0; i < report->n_comms; i++)
        timings_add(timings, report->comms[i]);
}

static void causes_find(struct timings *timings)
{
    slow_ranks_find(timings);
    slow_links_find(timings);
}

/* Sets the query to the communicator that a peer spends most time in, of those not yet seen whole. */
static bool forward_choose(const struct comms_view *view, Ferry__Query *query)
{
    struct timed_comm *chosen = NULL;
    double most = 0;

    for (const struct comm_entry *entry = view->kept; entry; entry = entry->next) {
        const struct timed_comm *comm = table_find(&view->timings.comms, entry->id);
        for (uint32_t at = 0; comm && at < comm->count && !cause_find(&view->timings, entry->id); at++) {
            const struct timed_device *peer = comm->members[at]->device;
            for (const struct timed_member *other = peer->members; other < peer->members + peer->member_count;
                 other++) {
                if (other->comm == comm || other->comm->count == other->comm->size ||
                    other->comm->was_asked_for || slices_mean(other->inside) <= most)
                    continue;
                most = slices_mean(other->inside);
                chosen = other->comm;
                query->comm = entry->id;
                query->forward->rank = comm->members[at]->rank;
                query->forward->comm = chosen->id;
            }
        }
    }
    return chosen && (chosen->was_asked_for = true);
}

/* Peers may be waiting in communicators that this node has no part in. Their own nodes can ask about those.
 */
static void waits_follow(struct comms_view *view, struct ctl_options options)
{
    Ferry__Forward forward = FERRY__FORWARD__INIT;
    int64_t deadline = monotonic_ms() + FOLLOW_MS;

    options.filter.has_comm = true;
    options.filter.forward = &forward;
    for (int asked = 0;
         asked < MOST_FORWARDS && monotonic_ms() < deadline && forward_choose(view, &options.filter); asked++)
        daemon_query(&options, FERRY__QUERY__SUBJECT__COMMS, forwarded_on_page, &view->timings);
    if (forward.comm)
        causes_find(&view->timings);
}

static void comms_show(const struct ctl_options *options, struct comms_view *view)
{
    view->stall_ms = options->patience_ms < 0 ? DEFAULT_STALL_MS : options->patience_ms;
    view->kept_end = &view->kept;
    daemon_query(options, FERRY__QUERY__SUBJECT__COMMS, comms_on_page, view);
    causes_find(&view->timings);
    if (!options->filter.scrapes)
        waits_follow(view, *options);
    for (const struct comm_entry *entry = view->kept; entry; entry = entry->next)
        entry_show(view, entry);
    for (struct comm_entry *entry = view->kept, *next; entry; entry = next) {
        next = entry->next;
        entry_free(entry);
    }
    timings_clear(&view->timings);
}

json_t *diagnoses_get(const struct ctl_options *options)
{
    struct ctl_options scraping = *options;
    struct comms_view view = {.diagnoses = json_object()};
    scraping.filter.has_scrapes = scraping.filter.scrapes = true;
    comms_show(&scraping, &view);
    return view.diagnoses;
}

static void comms_run(const struct ctl_options *options)
{
    struct comms_view view = {.listing.json = options->json};
    comms_show(options, &view);
    listing_finish(&view.listing, "No communicators.");
}

const struct command comms_command = {"comms",
                                      "communicators, what each rank is doing, and who holds them up",
                                      TAKES_FILTERS | TAKES_PATIENCE, comms_run};
