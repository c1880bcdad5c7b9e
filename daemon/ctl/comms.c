/* `ferryctl comms`: each rank's progress, from its status page. */
#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/ctl/ctl.h"
#include "ipc/names.h"
#include "ipc/status_page.h"

/* A communicator comes a node at a time. */
struct view {
    struct listing listing;
    json_t *comm, *ranks;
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

/* A status page counts ranks within its node, unless it says otherwise. */
static uint32_t rank_resolve(const Ferry__CommReport *comm, uint32_t rank)
{
    return rank < comm->n_ranks ? comm->ranks[rank]->rank : rank & ~RANK_OF_JOB;
}

static json_t *wait_describe(const Ferry__CommReport *comm, const Ferry__RankReport *rank,
                             const struct status_page *page)
{
    const struct signature *waiting = &page->waiting;
    if (waiting->kind)
        return text_format("rank %u in %s of %" PRIu64 " %s", rank_resolve(comm, page->waiting_for),
                           operation_name(waiting->kind), waiting->count, type_name(waiting->type));
    return text_json(rank->exchanging ? "all ranks, in set-up" : NULL);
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
        [FAILURE_UNSERVED] = "could not serve a one-sided operation",
    };
    if (!word)
        return json_null();
    uint32_t rank = FAILURE_RANK(word) | (FAILURE_CAUSE(word) >= FAILURE_PEER_ABORTED ? RANK_OF_JOB : 0);
    return text_format("rank %u %s", rank_resolve(comm, rank), NAME_IN(deeds, (unsigned)FAILURE_CAUSE(word)));
}

/* Every rank has every member. What is not known is null. */
static json_t *number_if(bool known, uint64_t number)
{
    return known ? json_integer((json_int_t)number) : json_null();
}

static json_t *rank_describe(const Ferry__CommReport *comm, const Ferry__RankReport *rank)
{
    struct status_page page = {0};
    bool present = rank->has_status && rank->status.len;
    if (present)
        memcpy(&page, rank->status.data, MIN(rank->status.len, sizeof page));
    /* clang-format off */
    return json_pack("{si so so so ss so so so so so so so so so so}",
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
        "waiting", wait_describe(comm, rank, &page),
        "waiting_for", number_if(page.waiting.kind, rank_resolve(comm, page.waiting_for)),
        "error", error_describe(comm, page.error));
    /* clang-format on */
}

static void comm_print(const json_t *comm, bool first)
{
    const json_t *ranks = json_object_get(comm, "ranks");
    const char *name = json_string_value(json_object_get(comm, "name"));
    bool forming = strcmp(json_string_value(json_object_get(comm, "state")), "forming") == 0;
    printf("%s%s  %zu rank%s%s%s", first ? "" : "\n", json_string_value(json_object_get(comm, "comm")),
           json_array_size(ranks), json_array_size(ranks) == 1 ? "" : "s", forming ? ", forming" : "",
           name && *name ? "  " : "");
    text_print(stdout, name ? name : "");
    putchar('\n');
    table_print(ranks, columns, "  ");
}

static void comm_start(const Ferry__CommReport *comm, struct view *view)
{
    Ferry__RankReport nobody = FERRY__RANK_REPORT__INIT;
    view->ranks = json_array();
    for (nobody.rank = 0; nobody.rank < comm->size; nobody.rank++)
        json_array_append_new(view->ranks, rank_describe(comm, &nobody));
    view->comm = json_pack("{so so ss si so}", "comm", text_format("%016" PRIx64, comm->id), "name",
                           text_json(comm->name), "state", comm->formed ? "formed" : "forming", "nranks",
                           (int)comm->size, "ranks", view->ranks);
}

/* A daemon of the first protocol version sends all ranks at once, in order. */
static void piece_take(Ferry__CommReport *comm, struct view *view)
{
    for (uint32_t at = 0; !comm->has_size && at < comm->n_ranks; at++)
        comm->ranks[at]->rank = comm->size++;
    if (!view->comm)
        comm_start(comm, view);
    for (size_t at = 0; at < comm->n_ranks; at++)
        json_array_set_new(view->ranks, comm->ranks[at]->rank, rank_describe(comm, comm->ranks[at]));
}

static void comms_take(const Ferry__Report *report, void *context)
{
    struct view *view = context;
    for (size_t i = 0; i < report->n_comms; i++)
        piece_take(report->comms[i], view);
    if (report->more || !view->comm)
        return;
    if (view->listing.json) {
        listing_add(&view->listing, view->comm);
    } else {
        comm_print(view->comm, view->listing.count++ == 0);
        json_decref(view->comm);
    }
    view->comm = NULL;
}

static void comms_run(const struct options *options)
{
    struct view view = {.listing.json = options->json};
    daemon_ask(options, FERRY__QUERY__SUBJECT__COMMS, comms_take, &view);
    listing_finish(&view.listing, "No communicators.");
}

const struct command comms_command = {"comms", "communicators, and what each rank is doing", TAKES_FILTERS,
                                      comms_run};
