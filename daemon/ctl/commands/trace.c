/*
 * `ferryctl trace`: a job in the Trace Event Format, which Perfetto opens. A node is a process there, a rank
 * of a communicator a thread, and a NIC two counters.
 */
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/ctl/timeline.h"
#include "ipc/hash.h"
#include "ipc/limits.h"
#include "ipc/names.h"
#include "ipc/table.h"

struct trace {
    struct job_timeline timeline;
    struct listing events;
    double origin; /* the earliest time */
};

/* The format counts in microseconds. */
static json_t *microseconds(double ns)
{
    return json_real(round(ns) / 1000);
}

static json_t *event_new(const char *phase, json_t *name, size_t node, json_t *args)
{
    return json_pack("{ss so si so}", "ph", phase, "name", name, "pid", (int)node + 1, "args", args);
}

static void event_add(struct trace *trace, json_t *event, double time, int thread)
{
    json_object_set_new(event, "ts", microseconds(time - trace->origin));
    if (thread)
        json_object_set_new(event, "tid", json_integer(thread));
    listing_add(&trace->events, event);
}

/* Perfetto shows the id after the name, where without brackets it would read as part of a rank. */
static void name_add(struct trace *trace, size_t node, int thread, json_t *name)
{
    json_t *kind = json_string(thread ? "thread_name" : "process_name");
    event_add(
        trace,
        event_new("M", kind, node, json_pack("{so}", "name", text_format("[%s]", json_string_value(name)))),
        trace->origin, thread);
    json_decref(name);
}

/* Ranks. */

/* A launch that has not ended lasts until its records were read. The last replay on a GPU never shows an end,
 * so it counts as unfinished only if its rank is waiting. */
static void launches_add(struct trace *trace, const struct timeline_row *row, int thread)
{
    const Ferry__HistoryRank *rank = row->rank->stored;
    double free_from = trace->origin;
    for (size_t at = 0; at < row->records->n_records; at++) {
        const Ferry__Record *record = row->records->records[at];
        if (!record->has_entered && !record->has_enqueued)
            continue;
        bool is_last = at + 1 == row->records->n_records || !row->records->records[at + 1]->has_entered;
        bool unfinished =
            record->has_entered && !record->has_ended && is_last && (!record->replayed || rank->waiting);
        double begin =
            row_time(&trace->timeline, row, record->has_entered ? record->entered : record->enqueued);
        json_t *args = record_describe(record), *name = json_string(record_kind_name(record));
        if (record->has_entered && record->has_enqueued)
            json_object_set_new(
                args, "queued_us",
                microseconds(MAX(begin - row_time(&trace->timeline, row, record->enqueued), 0)));
        json_object_set_new(args, "state",
                            json_string(!record->has_entered ? "not entered"
                                        : unfinished         ? "unfinished"
                                                             : "ended"));
        json_t *event = event_new(record->has_ended || unfinished ? "X" : "i", name, row->node, args);
        if (record->has_ended || unfinished) {
            /* A row's slices must not overlap, even by a rounding error. */
            begin = MAX(begin, free_from);
            double end = MAX(row_time(&trace->timeline, row, unfinished ? rank->seen : record->ended), begin);
            json_object_set_new(event, "dur", microseconds(end - begin));
            free_from = end + 2;
        }
        event_add(trace, event, begin, thread);
    }
}

/* A process is known by its rank in the job's largest communicator, and its rows are next to each other. */
struct row_place {
    const struct timeline_row *row, *main;
};

static int place_compare(const void *a, const void *b)
{
    const struct row_place *first = a, *second = b;
    return first->main != second->main ? COMPARE(first->main, second->main)
                                       : COMPARE(first->row, second->row);
}

static json_t *row_name(const struct row_place *place)
{
    const Ferry__HistoryComm *comm = place->row->comm->stored;
    uint32_t rank = place->row->rank->stored->rank;
    char id[17];
    snprintf(id, sizeof id, "%016" PRIx64, comm->id);
    if (place->row->comm == place->main->comm)
        return text_format("rank %u%s%s", rank, *comm->name ? " of " : "", comm->name);
    return text_format("rank %u, as %u of %s", place->main->rank->stored->rank, rank,
                       *comm->name ? comm->name : id);
}

/* Perfetto takes a thread whose id is its process's for the main one, so these start above. */
static void rows_add(struct trace *trace)
{
    const struct job_timeline *timeline = &trace->timeline;
    struct row_place *places = zeroed(timeline->row_count * sizeof *places);
    struct table mains = {0};
    for (size_t at = 0; at < timeline->row_count; at++) {
        struct timeline_row *row = &timeline->rows[at];
        const Ferry__HistoryRank *rank = row->rank->stored;
        uint64_t key = rank->pid ? process_key(timeline->nodes[row->node].host, rank->pid) : rank->process;
        const struct timeline_row *main = table_find(&mains, key);
        if (!main)
            table_put(&mains, key, row);
        places[at] = (struct row_place){row, main && main->comm != row->comm ? main : row};
    }
    qsort(places, timeline->row_count, sizeof *places, place_compare);
    for (size_t at = 0; at < timeline->row_count; at++) {
        int thread = (int)(timeline->node_count + 1 + at);
        name_add(trace, places[at].row->node, thread, row_name(&places[at]));
        launches_add(trace, places[at].row, thread);
    }
    table_free(&mains);
    free(places);
}

/* NICs. */

/* At `time`, a NIC's rates, each per nanosecond, change by this much. */
struct rate_step {
    size_t node;
    char nic[LIMIT_NAME_BYTES];
    double time;
    double bytes, timed, delay;
    int links;
};

struct rate_steps {
    struct rate_step *steps;
    size_t count;
};

static void link_steps_add(struct rate_steps *all, const struct job_timeline *timeline,
                           const struct timeline_row *row, const Ferry__LinkReport *link)
{
    for (size_t at = 1; at < link->n_samples; at++) {
        const Ferry__LinkSample *before = link->samples[at - 1], *after = link->samples[at];
        double begin = node_time(timeline, row->node, row->rank->part, before->time),
               end = node_time(timeline, row->node, row->rank->part, after->time);
        for (int sign = -1; end > begin && sign <= 1; sign += 2) {
            struct rate_step *step = APPEND(all->steps, all->count);
            double scale = sign / (end - begin);
            *step = (struct rate_step){.node = row->node,
                                       .time = sign > 0 ? begin : end,
                                       .bytes = scale * (double)(after->bytes - before->bytes),
                                       .timed = scale * (double)(after->timed - before->timed),
                                       .delay = scale * (double)(after->delay - before->delay),
                                       .links = sign};
            snprintf(step->nic, sizeof step->nic, "%s", link->nic);
        }
    }
}

static int step_compare(const void *a, const void *b)
{
    const struct rate_step *first = a, *second = b;
    int order =
        first->node != second->node ? COMPARE(first->node, second->node) : strcmp(first->nic, second->nic);
    return order ? order : COMPARE(first->time, second->time);
}

/* A node's links in a communicator are those of its latest part, which may be an answer that repeats a file.
 */
static struct rate_steps steps_collect(const struct job_timeline *timeline)
{
    struct rate_steps all = {0};
    struct table latest = {0};
    const struct timeline_row *row;
    for (struct timeline_row *each = timeline->rows; each < timeline->rows + timeline->row_count; each++) {
        uint64_t key = hash_word(hash_word(0, each->comm->stored->id), each->node);
        row = table_remove(&latest, key);
        table_put(&latest, key, row && row->rank->part > each->rank->part ? (void *)row : each);
    }
    TABLE_EACH (&latest, row) {
        const ProtobufCBinaryData *packed = &row->rank->comm->links;
        Ferry__HistoryLinks *links = ferry__history_links__unpack(NULL, packed->len, packed->data);
        for (size_t at = 0; links && at < links->n_links; at++)
            link_steps_add(&all, timeline, row, links->links[at]);
        ferry__history_links__free_unpacked(links, NULL);
    }
    table_free(&latest);
    if (all.count)
        qsort(all.steps, all.count, sizeof *all.steps, step_compare);
    return all;
}

static void nics_add(struct trace *trace, const struct rate_steps *all)
{
    struct rate_step sum = {0};
    for (size_t at = 0; at < all->count; at++) {
        const struct rate_step *step = &all->steps[at];
        sum.bytes += step->bytes;
        sum.timed += step->timed;
        sum.delay += step->delay;
        if ((sum.links += step->links) == 0)
            sum = (struct rate_step){0};
        if (at + 1 < all->count && step_compare(step, step + 1) == 0)
            continue;
        json_t *args = json_pack("{sf sf}", "Gb/s", MAX(8 * sum.bytes, 0), "delay in us",
                                 sum.timed > 1e-15 ? MAX(sum.delay / sum.timed / 1000, 0) : 0);
        event_add(trace, event_new("C", text_format("NIC %s", step->nic), step->node, args), step->time, 0);
    }
}

/* The command. */

static double origin_find(const struct job_timeline *timeline, const struct rate_steps *all)
{
    double origin = 0;
    for (size_t at = 0; at < all->count; at++)
        origin = MIN(origin, all->steps[at].time);
    for (const struct timeline_row *row = timeline->rows; row < timeline->rows + timeline->row_count; row++) {
        for (size_t at = 0; at < row->records->n_records; at++) {
            const Ferry__Record *record = row->records->records[at];
            if (record->has_entered || record->has_enqueued)
                origin = MIN(origin, row_time(timeline, row,
                                              record->has_entered ? record->entered : record->enqueued));
        }
    }
    return origin;
}

static void job_trace(const struct recorded_job *job)
{
    static struct trace trace = {.events.json = true};
    trace.timeline = job_timeline_make(job);
    struct rate_steps steps = steps_collect(&trace.timeline);
    trace.origin = origin_find(&trace.timeline, &steps);
    printf("{\"otherData\": {\"job\": \"%016" PRIx64 "\", \"unix_time\": %.6f}, \"traceEvents\": ",
           job->comms[0]->stored->id, ((double)job->written + trace.origin) / 1e9);
    for (size_t at = 0; at < trace.timeline.node_count; at++) {
        const struct timeline_node *node = &trace.timeline.nodes[at];
        bool stands_apart = !node->is_aligned && trace.timeline.node_count > 1;
        name_add(&trace, at, 0, text_format("%s%s", node->host, stands_apart ? " (by its own clock)" : ""));
    }
    rows_add(&trace);
    nics_add(&trace, &steps);
    listing_finish(&trace.events, NULL);
    puts("}");
    free(steps.steps);
}

/* The latest of that name. Without a name, the one that is running, or else the latest of all. */
static const struct recorded_job *job_choose(struct job_parts *parts, const char *name)
{
    static struct recorded_jobs all;
    const struct recorded_job *chosen = NULL;
    jobs_free(&all);
    all = jobs_assemble(parts);
    for (size_t at = 0; at < all.count; at++) {
        const struct recorded_job *job = all.jobs[at];
        if (name && !job_is_named(job, name))
            continue;
        if (!name && chosen && chosen->is_live && job->is_live)
            die("several jobs are running; name one, such as %016" PRIx64 " or %016" PRIx64,
                chosen->comms[0]->stored->id, job->comms[0]->stored->id);
        if (!chosen || !chosen->is_live || job->is_live)
            chosen = job;
    }
    return chosen;
}

static void trace_run(const struct ctl_options *options)
{
    static struct job_parts parts;
    char errmsg[LOCATION_ERROR_BYTES];
    const struct daemon_connection *daemon;
    if (isatty(STDOUT_FILENO))
        die("a trace is for Perfetto to read; send it to a file, as in `ferryctl trace > job.json`");
    job_parts_read_files(&parts);
    const struct recorded_job *job = options->job ? job_choose(&parts, options->job) : NULL;
    if (!job || job->is_running) {
        int result = daemon_try_connect(options, &daemon, errmsg);
        if (result == 0 || options->socket)
            job_parts_ask_daemon(&parts, options);
        else if (result != -ENOENT && result != -ECONNREFUSED)
            warn("%s; using the history alone", errmsg);
        job = job_choose(&parts, options->job);
    }
    if (!job && options->job)
        die("no job `%s` is running or in the history", options->job);
    if (!job)
        die("no job is running, and the history has none");
    job_trace(job);
}

const struct command trace_command = {"trace", "a running or ended job's timeline, for Perfetto",
                                      TAKES_JOB | TEXT_ONLY, trace_run};
