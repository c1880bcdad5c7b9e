/* `ferryctl comms`: each rank's progress, from its status page, and who holds a communicator up. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/ctl/ctl.h"
#include "daemon/ctl/sighting.h"
#include "ipc/names.h"

enum { PATIENCE_MS = 1000 };

/* A communicator comes a node at a time. */
struct sheet {
    struct sheet *next;
    uint64_t id;
    json_t *comm, *ranks;
    json_t *hosts; /* keeps the names that the scene points to */
    struct scene scene;
};

struct view {
    struct listing listing;
    int64_t patience_ms;
    struct sheet *current;
    /* From the first that has a long wait on, all are kept to the end: one may explain another. */
    struct sheet *kept, **kept_end;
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

static bool wait_names_peer(const struct wait *wait)
{
    return wait->sort != SORT_NONE && wait->peer != NO_RANK;
}

static json_t *wait_describe(const Ferry__CommReport *comm, const Ferry__RankReport *rank,
                             const struct status_page *page, const struct wait *wait)
{
    const struct signature *waiting = &page->waiting;
    if (waiting->kind)
        return text_format("rank %u in %s of %" PRIu64 " %s", rank_resolve(comm, page->waiting_for),
                           operation_name(waiting->kind), waiting->count, type_name(waiting->type));
    if (rank->exchanging)
        return text_json("all ranks, in set-up");
    return wait_names_peer(wait) ? text_format("rank %u in %s", wait->peer, wait_name(wait)) : json_null();
}

static json_t *error_describe(const Ferry__CommReport *comm, uint64_t word)
{
    static const char *const deeds[] = {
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
    };
    if (!word)
        return json_null();
    return text_format("rank %u %s", error_rank(comm, word), NAME_IN(deeds, (unsigned)FAILURE_CAUSE(word)));
}

/* Every rank has every member. What is not known is null. */
static json_t *number_if(bool known, uint64_t number)
{
    return known ? json_integer((json_int_t)number) : json_null();
}

static json_t *seconds_if(bool known, int64_t ms)
{
    return known ? json_integer(ms / 1000) : json_null();
}

static json_t *rank_describe(const Ferry__CommReport *comm, const Ferry__RankReport *rank,
                             const struct wait *wait)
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
        "waited_seconds", seconds_if(wait->sort != SORT_NONE && (present || wait->ms), wait->ms));
    /* clang-format on */
}

/* Diagnoses. */

static bool sheet_has_long_wait(const struct sheet *sheet)
{
    for (uint32_t rank = 0; rank < sheet->scene.size; rank++)
        if (rank_is_held(&sheet->scene, rank))
            return true;
    return false;
}

/* A rank that looks idle is often stuck in another communicator. Pid 0 is any that the daemon cannot see. */
static void culprit_seek(const struct view *view, const struct sheet *own, uint32_t culprit,
                         struct sentence *sentence)
{
    const struct sighting *sought = &own->scene.ranks[culprit];
    for (const struct sheet *sheet = view->kept; sheet && sought->pid && sought->host; sheet = sheet->next) {
        for (uint32_t rank = 0; sheet != own && rank < sheet->scene.size; rank++) {
            const struct sighting *found = &sheet->scene.ranks[rank];
            if (found->pid == sought->pid && rank_is_held(&sheet->scene, rank) && found->host &&
                strcmp(found->host, sought->host) == 0) {
                sentence_add_elsewhere(sentence, culprit, &found->wait, sheet->id);
                return;
            }
        }
    }
}

static json_t *sheet_diagnose(const struct view *view, const struct sheet *sheet)
{
    static struct diagnosis diagnosis;
    diagnosis_make(&sheet->scene, &diagnosis);
    struct sentence sentence = diagnosis_sentence(&sheet->scene, &diagnosis);
    if (diagnosis.verdict == VERDICT_STRAGGLER)
        culprit_seek(view, sheet, diagnosis.culprits[0], &sentence);

    json_t *culprits = json_array();
    for (uint32_t at = 0; at < diagnosis.culprit_count; at++)
        json_array_append_new(culprits, json_integer(diagnosis.culprits[at]));
    /* clang-format off */
    return json_pack("{ss so so so so si so}",
        "verdict", verdict_name(diagnosis.verdict),
        "sentence", text_json(sentence.text),
        "culprits", culprits,
        "operation", text_json(wait_name(&diagnosis.wait)),
        "number", number_if(diagnosis.wait.number, diagnosis.wait.number),
        "waiters", (int)diagnosis.waiters,
        "waited_seconds", seconds_if(diagnosis.waiters, diagnosis.longest_ms));
    /* clang-format on */
}

/* Sheets. */

static void sheet_print(const struct sheet *sheet, bool first)
{
    const char *name = json_string_value(json_object_get(sheet->comm, "name"));
    const struct scene *scene = &sheet->scene;
    printf("%s%016" PRIx64 "  %u rank%s%s%s", first ? "" : "\n", sheet->id, scene->size,
           scene->size == 1 ? "" : "s", scene->formed ? "" : ", forming", name && *name ? "  " : "");
    text_print(stdout, name ? name : "");
    putchar('\n');
    for (uint32_t rank = 0; rank < scene->size; rank++)
        if (scene->ranks[rank].stopped)
            json_object_set_new(json_array_get(sheet->ranks, rank), "state", json_string("stopped"));
    table_print(sheet->ranks, columns, "  ");
    fputs("  ", stdout);
    text_print(stdout,
               json_string_value(json_object_get(json_object_get(sheet->comm, "diagnosis"), "sentence")));
    putchar('\n');
}

static void sheet_show(struct view *view, const struct sheet *sheet)
{
    json_object_set_new(sheet->comm, "diagnosis", sheet_diagnose(view, sheet));
    if (view->listing.json)
        listing_add(&view->listing, json_incref(sheet->comm));
    else
        sheet_print(sheet, view->listing.count++ == 0);
}

static void sheet_free(struct sheet *sheet)
{
    json_decref(sheet->comm);
    json_decref(sheet->hosts);
    free(sheet->scene.ranks);
    free(sheet);
}

static void sheet_note(struct sheet *sheet, const Ferry__CommReport *comm, const Ferry__RankReport *rank,
                       const char *host)
{
    struct sighting *sighting = &sheet->scene.ranks[rank->rank];
    *sighting = sighting_read(comm, rank, host);
    json_array_set_new(sheet->ranks, rank->rank, rank_describe(comm, rank, &sighting->wait));
}

/* Describes the ranks of which nothing is known, as far as `comm` can tell. */
static void sheet_note_missing(struct sheet *sheet, const Ferry__CommReport *comm)
{
    Ferry__RankReport nobody = FERRY__RANK_REPORT__INIT;
    for (nobody.rank = 0; nobody.rank < sheet->scene.size; nobody.rank++)
        if (sheet->scene.ranks[nobody.rank].presence == PRESENCE_UNKNOWN)
            sheet_note(sheet, comm, &nobody, NULL);
}

static struct sheet *sheet_new(const Ferry__CommReport *comm, int64_t patience_ms)
{
    uint32_t size = MIN(comm->size, LIMIT_RANKS);
    struct sheet *sheet = malloc(sizeof *sheet);
    struct sighting *sightings = calloc(size + 1, sizeof *sightings);
    if (!sheet || !sightings)
        die("out of memory");
    *sheet = (struct sheet){.id = comm->id,
                            .ranks = json_array(),
                            .hosts = json_array(),
                            .scene = {size, comm->formed, patience_ms, sightings}};
    for (uint32_t rank = 0; rank < size; rank++)
        json_array_append_new(sheet->ranks, json_null());
    sheet_note_missing(sheet, comm);
    sheet->comm = json_pack("{so so ss si so}", "comm", text_format("%016" PRIx64, comm->id), "name",
                            text_json(comm->name), "state", comm->formed ? "formed" : "forming", "nranks",
                            (int)size, "ranks", sheet->ranks);
    return sheet;
}

/* The root's list has this node's ranks too, with less about them. Once it has ended, the rest are absent. */
static void sheet_add(struct sheet *sheet, const Ferry__CommReport *comm)
{
    json_t *host = text_json(comm->host);
    json_array_append_new(sheet->hosts, host);
    for (size_t at = 0; at < comm->n_ranks; at++) {
        uint32_t rank = comm->ranks[at]->rank;
        if (rank < sheet->scene.size &&
            !(comm->partial && sheet->scene.ranks[rank].presence == PRESENCE_HERE))
            sheet_note(sheet, comm, comm->ranks[at], json_string_value(host));
    }
    if (!comm->formed && !comm->rootless && !comm->partial)
        sheet_note_missing(sheet, comm);
}

/* A daemon of the first protocol version sends all ranks at once, in order. */
static void piece_take(Ferry__CommReport *comm, struct view *view)
{
    for (uint32_t at = 0; !comm->has_size && at < comm->n_ranks; at++)
        comm->ranks[at]->rank = comm->size++;
    if (!view->current)
        view->current = sheet_new(comm, view->patience_ms);
    sheet_add(view->current, comm);
}

static void comms_take(const Ferry__Report *report, void *context)
{
    struct view *view = context;
    for (size_t i = 0; i < report->n_comms; i++)
        piece_take(report->comms[i], view);
    struct sheet *sheet = view->current;
    if (report->more || !sheet)
        return;
    view->current = NULL;
    if (view->kept || sheet_has_long_wait(sheet)) {
        *view->kept_end = sheet;
        view->kept_end = &sheet->next;
    } else {
        sheet_show(view, sheet);
        sheet_free(sheet);
    }
}

static void comms_run(const struct options *options)
{
    struct view view = {.listing.json = options->json,
                        .patience_ms = options->patience_ms < 0 ? PATIENCE_MS : options->patience_ms,
                        .kept_end = &view.kept};
    daemon_ask(options, FERRY__QUERY__SUBJECT__COMMS, comms_take, &view);
    for (const struct sheet *sheet = view.kept; sheet; sheet = sheet->next)
        sheet_show(&view, sheet);
    for (struct sheet *sheet = view.kept, *next; sheet; sheet = next) {
        next = sheet->next;
        sheet_free(sheet);
    }
    listing_finish(&view.listing, "No communicators.");
}

const struct command comms_command = {"comms",
                                      "communicators, what each rank is doing, and who holds them up",
                                      TAKES_FILTERS | TAKES_PATIENCE, comms_run};
