/* `ferryctl comms`: each rank's progress, from its status page. */
#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/ctl/ctl.h"
#include "ipc/names.h"
#include "ipc/status_page.h"

struct view {
    struct listing listing;
    const char *host;
};

static const struct column columns[] = {
    {"rank", "RANK", true},           {"pid", "PID", true},
    {"state", "STATE", false},        {"backend", "BACKEND", false},
    {"device", "DEVICE", true},       {"enqueued", "ENQUEUED", true},
    {"completed", "COMPLETED", true}, {"replayed", "REPLAYED", true},
    {"zero_copy", "ZERO-COPY", true}, {"waiting", "WAITING FOR", false},
    {"error", "ERROR", false},        {0},
};

static const char *state_name(const Ferry__CommReport *comm, const Ferry__RankReport *rank)
{
    static const char *const departures[] = {
        [FAILURE_NONE] = "destroyed", [FAILURE_ABORTED] = "aborted", [FAILURE_DIED] = "died"};
    if (rank->state == FERRY__RANK_REPORT__STATE__GONE)
        return NAME_IN(departures, rank->departure);
    if (rank->state == FERRY__RANK_REPORT__STATE__AWAITED)
        return "absent";
    return comm->formed ? "active" : "joining";
}

static json_t *wait_describe(const Ferry__RankReport *rank, const struct status_page *page)
{
    const struct signature *waiting = &page->waiting;
    if (waiting->kind)
        return text_format("rank %u in %s of %" PRIu64 " %s", page->waiting_for,
                           operation_name(waiting->kind), waiting->count, type_name(waiting->type));
    return text_json(rank->exchanging ? "all ranks, in set-up" : NULL);
}

static json_t *error_describe(uint64_t word)
{
    static const char *const deeds[] = {
        [FAILURE_NONE] = "failed",
        [FAILURE_ABORTED] = "aborted",
        [FAILURE_DIED] = "died",
        [FAILURE_MISMATCH] = "found a mismatched call",
        [FAILURE_LEFT] = "left while it was needed",
    };
    if (!word)
        return json_null();
    return text_format("rank %u %s", FAILURE_RANK(word), NAME_IN(deeds, (unsigned)FAILURE_CAUSE(word)));
}

/* Every rank has every member. What is not known is null. */
static json_t *number_if(bool known, uint64_t number)
{
    return known ? json_integer((json_int_t)number) : json_null();
}

static json_t *rank_describe(const Ferry__CommReport *comm, size_t index, const char *host)
{
    const Ferry__RankReport *rank = comm->ranks[index];
    struct status_page page = {0};
    bool present = rank->has_status && rank->status.len;
    if (present)
        memcpy(&page, rank->status.data, MIN(rank->status.len, sizeof page));
    /* clang-format off */
    return json_pack("{si so so so ss so so so so so so so so so so}",
        "rank", (int)index,
        "pid", number_if(rank->pid, (uint64_t)rank->pid),
        "uid", number_if(rank->has_uid, rank->uid),
        "host", text_json(comm->formed || present ? host : NULL),
        "state", state_name(comm, rank),
        "backend", text_json(rank->backend),
        "device", number_if(rank->has_device && rank->device >= 0, (uint64_t)rank->device),
        "bus_id", text_json(rank->bus_id),
        "enqueued", number_if(present, page.enqueued),
        "completed", number_if(present, page.completed),
        "replayed", number_if(present, page.replayed),
        "zero_copy", number_if(present, page.zero_copy),
        "waiting", wait_describe(rank, &page),
        "waiting_for", number_if(page.waiting.kind, page.waiting_for),
        "error", error_describe(page.error));
    /* clang-format on */
}

static void comm_print(const Ferry__CommReport *comm, const json_t *ranks, bool first)
{
    printf("%s%016" PRIx64 "  %zu rank%s%s%s", first ? "" : "\n", comm->id, comm->n_ranks,
           comm->n_ranks == 1 ? "" : "s", comm->formed ? "" : ", forming", *comm->name ? "  " : "");
    text_print(stdout, comm->name);
    putchar('\n');
    table_print(ranks, columns, "  ");
}

static void comm_take(const Ferry__CommReport *comm, struct view *view)
{
    json_t *ranks = json_array();
    for (size_t rank = 0; rank < comm->n_ranks; rank++)
        json_array_append_new(ranks, rank_describe(comm, rank, view->host));
    if (view->listing.json) {
        listing_add(&view->listing,
                    json_pack("{so so ss si so}", "comm", text_format("%016" PRIx64, comm->id), "name",
                              text_json(comm->name), "state", comm->formed ? "formed" : "forming", "nranks",
                              (int)comm->n_ranks, "ranks", ranks));
    } else {
        comm_print(comm, ranks, view->listing.count++ == 0);
        json_decref(ranks);
    }
}

static void comms_take(const Ferry__Report *report, void *view)
{
    for (size_t i = 0; i < report->n_comms; i++)
        comm_take(report->comms[i], view);
}

static void comms_run(const struct options *options)
{
    struct view view = {.listing.json = options->json, .host = daemon_reach(options)->welcome->host};
    daemon_ask(options, FERRY__QUERY__SUBJECT__COMMS, comms_take, &view);
    listing_finish(&view.listing, columns, "No communicators.");
}

const struct command comms_command = {"comms", "communicators, and what each rank is doing", true, comms_run};
