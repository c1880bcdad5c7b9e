/* `ferryctl history`: the jobs that have ended, and why. It reads files, and needs no daemon. */
#include <inttypes.h>
#include <pwd.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>

#include "daemon/ctl/jobs.h"
#include "daemon/ctl/slow.h"
#include "ipc/names.h"

enum {
    JSON_OPERATIONS = 16, /* of a rank */
    TEXT_OPERATIONS = 3,
};

static const struct column job_columns[] = {
    {"job", "JOB", false},         {"when", "ENDED", false},         {"user", "USER", false},
    {"program", "PROGRAM", false}, {"where", "STEP OR POD", false},  {"nranks", "RANKS", true},
    {"ending", "ENDING", false},   {"sentence", "DIAGNOSIS", false}, {0},
};

static const struct column rank_columns[] = {
    {"rank", "RANK", true},
    {"host", "HOST", false},
    {"pid", "PID", true},
    {"state", "STATE", false},
    {"wait", "WAITING FOR", false},
    {"last", "LAST OPERATIONS", false},
    {0},
};

/* JSON has UTC, and tables the local time. */
static json_t *time_json(int64_t ns, bool local)
{
    char text[64];
    struct tm parts;
    time_t seconds = ns / 1000000000;
    strftime(text, sizeof text, local ? "%F %T" : "%FT%T",
             (local ? localtime_r : gmtime_r)(&seconds, &parts));
    return local ? json_string(text) : text_format("%s.%06" PRId64 "Z", text, MAX(ns, 0) / 1000 % 1000000);
}

static json_t *id_json(const struct recorded_comm *comm)
{
    return text_format("%016" PRIx64, comm->stored->id);
}

static const char *member_text(const json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key));
}

/* Causes. */

static const struct recorded_comm *first_failure_find(const struct recorded_job *job)
{
    const struct recorded_comm *first = NULL;
    for (size_t at = 0; at < job->comm_count; at++)
        if (job->comms[at]->failure &&
            failure_precedes(job->comms[at]->failure, first ? first->failure : NULL))
            first = job->comms[at];
    return first;
}

static bool culprit_waits_elsewhere(const struct recorded_job *job, const struct recorded_comm *own)
{
    const struct recorded_rank *culprit =
        own->stall->has_culprit ? recorded_rank_find(own, own->stall->culprit) : NULL;
    for (size_t at = 0; culprit && at < job->comm_count; at++) {
        const struct recorded_comm *other = job->comms[at];
        for (size_t rank = 0; other != own && other->stall && rank < other->rank_count; rank++)
            if (other->ranks[rank].stored->waiting &&
                other->ranks[rank].stored->process == culprit->stored->process)
                return true;
    }
    return false;
}

/* Of the stalls that began before any failure, prefers one whose culprit waits for nobody, then the oldest.
 */
static const struct recorded_comm *first_stall_find(const struct recorded_job *job,
                                                    const struct recorded_comm *failed)
{
    const struct recorded_comm *first = NULL;
    bool first_follows = true;
    for (size_t at = 0; at < job->comm_count; at++) {
        const struct recorded_comm *comm = job->comms[at];
        if (!comm->stall || (failed && failed != comm && comm->stall->time > failed->failure->time))
            continue;
        bool follows = culprit_waits_elsewhere(job, comm);
        if (!first || (follows != first_follows ? first_follows : comm->stall->time < first->stall->time)) {
            first = comm;
            first_follows = follows;
        }
    }
    return first;
}

static json_t *diagnosis_describe(const struct recorded_comm *comm, const Ferry__HistoryDiagnosis *diagnosis)
{
    if (!diagnosis)
        return json_null();
    const struct recorded_rank *culprit =
        diagnosis->has_culprit ? recorded_rank_find(comm, diagnosis->culprit) : NULL;
    /* clang-format off */
    return json_pack("{so so so so so so so}",
        "verdict", text_json(diagnosis->verdict),
        "sentence", text_json(diagnosis->sentence),
        "time", time_json(diagnosis->time, false),
        "comm", id_json(comm),
        "rank", number_if(diagnosis->has_culprit, diagnosis->culprit),
        "host", text_json(culprit ? culprit->part->history->host : NULL),
        "pid", number_if(culprit && culprit->stored->pid, culprit ? (uint64_t)culprit->stored->pid : 0));
    /* clang-format on */
}

/* Returns when the latest were read. A part's that are much older may be of another phase of the job. */
static int64_t timings_collect(const struct recorded_job *job, struct timings *timings)
{
    int64_t latest = 0;
    for (size_t at = 0; at < job->part_count; at++)
        latest = MAX(latest, job->parts[at]->history->timed);
    for (size_t at = job->part_count; at-- > 0;) {
        const Ferry__History *history = job->parts[at]->history;
        if (!history->timings.len || history->timed < latest - TIMING_SLICES * TIMING_SLICE_NS)
            continue;
        Ferry__HistoryTimings *stored =
            ferry__history_timings__unpack(NULL, history->timings.len, history->timings.data);
        for (size_t index = 0; stored && index < stored->n_pieces; index++)
            timings_add(timings, stored->pieces[index]);
        ferry__history_timings__free_unpacked(stored, NULL);
    }
    return latest;
}

/* What `ferryctl comms` would have said at the end, of the largest communicator that has the culprit. */
static json_t *slowness_describe(const struct recorded_job *job)
{
    struct timings timings = {0};
    Ferry__HistoryDiagnosis diagnosis = {.time = timings_collect(job, &timings)};
    json_t *described = json_null();
    slow_ranks_find(&timings);
    slow_links_find(&timings);
    for (size_t at = 0; at < job->comm_count && !diagnosis.has_culprit; at++) {
        json_t *live = json_pack("{s[]}", "culprits");
        slow_describe(&timings, job->comms[at]->stored->id, live);
        const json_t *culprit = json_array_get(json_object_get(live, "culprits"), 0);
        if (culprit) {
            diagnosis.has_culprit = true;
            diagnosis.culprit = (uint32_t)json_integer_value(culprit);
            diagnosis.verdict = (char *)member_text(live, "verdict");
            diagnosis.sentence = (char *)member_text(live, "sentence");
            described = diagnosis_describe(job->comms[at], &diagnosis);
            json_object_set(described, "share", json_object_get(live, "share"));
        }
        json_decref(live);
    }
    timings_clear(&timings);
    return described;
}

/* Ranks. */

/* A GPU's queue may hold many that never began, of which the first is enough. */
static json_t *operations_describe(const struct recorded_rank *rank)
{
    Ferry__RankRecords *all = records_unpack(rank);
    json_t *operations = json_array();
    size_t end = all->n_records;
    while (end > 1 && !all->records[end - 1]->has_entered && !all->records[end - 2]->has_entered)
        end--;
    for (size_t at = end - MIN(end, JSON_OPERATIONS); at < end; at++) {
        const Ferry__Record *record = all->records[at];
        json_t *operation = record_describe(record);
        const struct {
            const char *key;
            bool known;
            int64_t time;
        } times[] = {{"enqueued", record->has_enqueued, record->enqueued},
                     {"entered", record->has_entered, record->entered},
                     {"ended", record->has_ended, record->ended}};
        for (size_t index = 0; index < sizeof times / sizeof *times; index++)
            json_object_set_new(operation, times[index].key,
                                times[index].known
                                    ? time_json(part_realtime(rank->part, times[index].time), false)
                                    : json_null());
        json_array_append_new(operations, operation);
    }
    records_free(all);
    return operations;
}

static json_t *rank_describe(const struct recorded_rank *rank)
{
    static const char *const states[] = {"killed", "destroyed", "exited", "aborted", "died", "refused"};
    const Ferry__HistoryRank *stored = rank->stored;
    /* clang-format off */
    return json_pack("{so so so ss so so so so}",
        "rank", number_if(true, stored->rank),
        "host", text_json(rank->part->history->host),
        "pid", number_if(stored->pid, (uint64_t)stored->pid),
        "state", rank->has_outlived && !stored->state ? "unknown" : NAME_IN(states, (unsigned)stored->state),
        "backend", text_json(stored->backend),
        "waiting", text_json(stored->waiting),
        "waiting_for", number_if(stored->has_waiting_for, stored->waiting_for),
        "operations", operations_describe(rank));
    /* clang-format on */
}

static json_t *comms_describe(const struct recorded_job *job)
{
    json_t *comms = json_array();
    for (size_t at = 0; at < job->comm_count; at++) {
        const struct recorded_comm *comm = job->comms[at];
        json_t *ranks = json_array();
        for (size_t rank = 0; rank < comm->rank_count; rank++)
            json_array_append_new(ranks, rank_describe(&comm->ranks[rank]));
        json_array_append_new(comms, json_pack("{so so so so}", "comm", id_json(comm), "name",
                                               text_json(comm->stored->name), "nranks",
                                               number_if(true, comm->stored->size), "ranks", ranks));
    }
    return comms;
}

static json_t *job_describe(const struct recorded_job *job)
{
    const struct recorded_comm *failed = first_failure_find(job),
                               *stalled = failed || job->is_unfinished ? first_stall_find(job, failed) : NULL;
    json_t *failure = diagnosis_describe(failed, failed ? failed->failure : NULL),
           *slow = stalled ? json_null() : slowness_describe(job);
    uid_t uid = job->parts[0]->history->uid;
    const struct passwd *user = getpwuid(uid);
    /* clang-format off */
    return json_pack("{so so so so so so so so so ss so so so}",
        "job", id_json(job->comms[0]),
        "started", time_json(job->started, false),
        "ended", time_json(job->written, false),
        "uid", number_if(true, uid),
        "user", user ? text_json(user->pw_name) : text_format("%u", uid),
        "program", text_json(job->program),
        "scheduler_job", text_json(job->scheduler_job),
        "pod", text_json(job->pod),
        "nranks", number_if(true, job->comms[0]->stored->size),
        "ending", job->is_unfinished ? "killed" : !failed ? "completed" : failed->failure->aborted ? "aborted" : "failed",
        "diagnosis", stalled ? diagnosis_describe(stalled, stalled->stall) : json_incref(failed ? failure : slow),
        "first_failure", failure,
        "slow", slow);
    /* clang-format on */
}

/* Text. */

/* A sentence has the rank numbers of its own communicator, which may not be the job's. */
static json_t *sentence_format(const json_t *row, const char *key)
{
    const json_t *diagnosis = json_object_get(row, key);
    const char *comm = member_text(diagnosis, "comm"), *sentence = member_text(diagnosis, "sentence");
    return comm && strcmp(comm, member_text(row, "job")) != 0 ? text_format("in %s, %s", comm, sentence)
                                                              : text_json(sentence);
}

static void job_add_cells(json_t *row, const struct recorded_job *job)
{
    json_object_set_new(row, "when", time_json(job->written, true));
    json_object_set(row, "where", json_object_get(row, job->scheduler_job ? "scheduler_job" : "pod"));
    json_object_set_new(row, "sentence", sentence_format(row, "diagnosis"));
    json_object_set_new(row, "then", sentence_format(row, "first_failure"));
    json_object_set_new(row, "before", sentence_format(row, "slow"));
}

static json_t *operation_format(const json_t *before, const json_t *operation)
{
    const json_t *number = json_object_get(operation, "number"), *peer = json_object_get(operation, "peer");
    char which[48] = "";
    if (json_is_integer(number))
        snprintf(which, sizeof which, " #%lld", json_integer_value(number));
    else if (json_is_integer(peer))
        snprintf(which, sizeof which, " with rank %lld", json_integer_value(peer));
    bool may_have_ended =
        member_text(operation, "ended") || json_is_true(json_object_get(operation, "replayed"));
    return text_format("%s%s%s%s of %lld B%s", before ? json_string_value(before) : "", before ? ", " : "",
                       member_text(operation, "operation"), which,
                       json_integer_value(json_object_get(operation, "bytes")),
                       may_have_ended                      ? ""
                       : member_text(operation, "entered") ? " (unfinished)"
                                                           : " (not entered)");
}

static void rank_add_cells(json_t *rank)
{
    const json_t *operations = json_object_get(rank, "operations"),
                 *peer = json_object_get(rank, "waiting_for");
    size_t count = json_array_size(operations);
    for (size_t at = count - MIN(count, TEXT_OPERATIONS); at < count; at++)
        json_object_set_new(rank, "last",
                            operation_format(json_object_get(rank, "last"), json_array_get(operations, at)));
    json_object_set_new(rank, "wait",
                        json_is_integer(peer) ? text_format("rank %lld in %s", json_integer_value(peer),
                                                            member_text(rank, "waiting"))
                                              : text_json(member_text(rank, "waiting")));
}

/* Prints a sentence that the table does not have. */
static void sentence_print(const json_t *row, const char *lead, const char *key)
{
    const char *sentence = member_text(row, key);
    if (!sentence || json_equal(json_object_get(row, key), json_object_get(row, "sentence")))
        return;
    fputs(lead, stdout);
    text_print(stdout, sentence);
    putchar('\n');
}

static void job_print(json_t *row, const struct recorded_job *job)
{
    json_t *comms = comms_describe(job), *rows = json_pack("[o]", row), *comm, *rank;
    size_t at, index;
    table_print(rows, job_columns, "");
    sentence_print(row, "Then ", "then");
    sentence_print(row, "Before that: ", "before");
    json_array_foreach(comms, at, comm)
    {
        const char *name = member_text(comm, "name");
        uint32_t size = job->comms[at]->stored->size;
        printf("\n%s  %u rank%s%s", member_text(comm, "comm"), size, size == 1 ? "" : "s", *name ? "  " : "");
        text_print(stdout, name);
        putchar('\n');
        json_array_foreach(json_object_get(comm, "ranks"), index, rank) rank_add_cells(rank);
        table_print(json_object_get(comm, "ranks"), rank_columns, "  ");
    }
    json_decref(comms);
    json_decref(rows);
}

static void history_run(const struct ctl_options *options)
{
    static struct job_parts parts;
    static struct recorded_jobs all;
    struct listing listing = {.json = options->json, .columns = job_columns};
    size_t shown = 0, running = 0;
    job_parts_read_files(&parts);
    all = jobs_assemble(&parts);
    for (size_t at = 0; at < all.count; at++) {
        const struct recorded_job *job = all.jobs[at];
        if (options->job && !job_is_named(job, options->job))
            continue;
        running += job->is_running;
        if (job->is_running)
            continue;
        json_t *row = job_describe(job);
        if (options->json)
            json_object_set_new(row, "comms", comms_describe(job));
        else
            job_add_cells(row, job);
        if (options->json || !options->job) {
            listing_add(&listing, row);
        } else {
            fputs(shown ? "\n" : "", stdout);
            job_print(row, job);
        }
        shown++;
    }
    if (options->job && !shown)
        die(running ? "the job `%s` is still running; see `ferryctl comms`" : "the history has no job `%s`",
            options->job);
    if (options->json || !options->job)
        listing_finish(&listing, "No jobs have ended.");
}

const struct command history_command = {"history", "jobs that have ended, and why; with JOB, its ranks too",
                                        TAKES_JOB | NO_SOCKET, history_run};
