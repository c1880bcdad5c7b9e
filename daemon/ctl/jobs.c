/* Joins parts into jobs. Where two parts have the same rank, as after a daemon's restart, the later wins. */
#include "daemon/ctl/jobs.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "ipc/hash.h"
#include "ipc/names.h"
#include "ipc/table.h"

/* Which parts belong together. */

static size_t part_first(struct job_part *parts, size_t at)
{
    while (parts[at].joined != at)
        at = parts[at].joined = parts[parts[at].joined].joined;
    return at;
}

static void part_join(struct job_part *parts, size_t at, struct table *owners, uint64_t id)
{
    uint64_t key = hash_word(parts[at].history->uid, hash_word(0, id));
    const struct job_part *owner = table_find(owners, key);
    if (!owner) {
        table_put(owners, key, &parts[at]);
        return;
    }
    size_t own = part_first(parts, at), other = part_first(parts, (size_t)(owner - parts));
    parts[MAX(own, other)].joined = MIN(own, other);
}

static void parts_join(struct job_parts *all)
{
    struct table comms = {0}, processes = {0};
    for (size_t at = 0; at < all->count; at++) {
        const Ferry__History *history = all->parts[at].history;
        all->parts[at].joined = at;
        for (size_t index = 0; index < history->n_comms; index++) {
            const Ferry__HistoryComm *comm = history->comms[index];
            if (comm->n_ranks)
                part_join(all->parts, at, &comms, comm->id);
            for (size_t rank = 0; rank < comm->n_ranks; rank++)
                part_join(all->parts, at, &processes, comm->ranks[rank]->process);
        }
    }
    table_free(&comms);
    table_free(&processes);
}

/* One job. */

/* Ranks abort because of other failures. */
bool failure_precedes(const Ferry__HistoryDiagnosis *first, const Ferry__HistoryDiagnosis *second)
{
    return !second || (first->aborted != second->aborted ? second->aborted : first->time < second->time);
}

static void comm_add(struct recorded_comm *comm, const Ferry__HistoryComm *stored,
                     const struct job_part *part)
{
    if (!comm->stored || stored->started < comm->stored->started)
        comm->stored = stored;
    if (stored->stall)
        comm->stall = stored->stall;
    if (stored->failure && failure_precedes(stored->failure, comm->failure))
        comm->failure = stored->failure;
    for (size_t at = 0; at < stored->n_ranks; at++)
        *APPEND(comm->ranks, comm->rank_count) =
            (struct recorded_rank){stored->ranks[at], stored, part, false};
}

static int rank_compare(const void *a, const void *b)
{
    const struct recorded_rank *first = a, *second = b;
    return COMPARE(first->stored->rank, second->stored->rank);
}

static int rank_compare_newest_first(const void *a, const void *b)
{
    const struct recorded_rank *first = a, *second = b;
    int order = rank_compare(a, b);
    return order ? order : COMPARE(second->part, first->part);
}

/* `latest` has each process's last History. */
static void comm_finish(struct recorded_job *job, struct recorded_comm *comm, const struct table *latest)
{
    size_t kept = 0;
    qsort(comm->ranks, comm->rank_count, sizeof *comm->ranks, rank_compare_newest_first);
    for (struct recorded_rank *rank = comm->ranks; rank < comm->ranks + comm->rank_count; rank++) {
        if (kept && rank_compare(rank, &comm->ranks[kept - 1]) == 0)
            continue;
        const Ferry__History *last = table_find(latest, rank->stored->process);
        rank->has_outlived = !rank->part->is_maintained && last->daemon != rank->part->history->daemon;
        if (rank->stored->state == FERRY__HISTORY_RANK__STATE__ACTIVE && !rank->has_outlived)
            *(rank->part->is_maintained ? &job->is_running : &job->is_unfinished) = true;
        comm->ranks[kept++] = *rank;
    }
    comm->rank_count = kept;
    job->started = MIN(job->started, comm->stored->started);
}

static int comm_compare(const void *a, const void *b)
{
    const Ferry__HistoryComm *first = (*(struct recorded_comm *const *)a)->stored,
                             *second = (*(struct recorded_comm *const *)b)->stored;
    return first->size != second->size         ? COMPARE(second->size, first->size)
           : first->started != second->started ? COMPARE(first->started, second->started)
                                               : COMPARE(first->id, second->id);
}

static void job_finish(struct recorded_job *job)
{
    struct table comms = {0}, latest = {0};
    job->started = INT64_MAX;
    for (size_t at = 0; at < job->part_count; at++) {
        const Ferry__History *history = job->parts[at]->history;
        job->program = job->program ? job->program : history->program;
        job->scheduler_job = job->scheduler_job ? job->scheduler_job : history->scheduler_job;
        job->pod = job->pod ? job->pod : history->pod;
        job->written = MAX(job->written, history->written);
        job->is_live |= job->parts[at]->is_live;
        for (size_t index = 0; index < history->n_comms; index++) {
            const Ferry__HistoryComm *stored = history->comms[index];
            struct recorded_comm *comm = table_find(&comms, stored->id);
            if (!stored->n_ranks)
                continue;
            if (!comm)
                table_put(&comms, stored->id,
                          comm = *APPEND(job->comms, job->comm_count) = zeroed(sizeof *comm));
            comm_add(comm, stored, job->parts[at]);
            for (size_t rank = 0; rank < stored->n_ranks; rank++) {
                table_remove(&latest, stored->ranks[rank]->process);
                table_put(&latest, stored->ranks[rank]->process, job->parts[at]->history);
            }
        }
    }
    table_free(&comms);
    for (size_t at = 0; at < job->comm_count; at++)
        comm_finish(job, job->comms[at], &latest);
    table_free(&latest);
    qsort((void *)job->comms, job->comm_count, sizeof(struct recorded_comm *), comm_compare);
}

static int job_compare(const void *a, const void *b)
{
    return COMPARE((*(struct recorded_job *const *)a)->written, (*(struct recorded_job *const *)b)->written);
}

static bool history_has_rank(const Ferry__History *history)
{
    for (size_t at = 0; at < history->n_comms; at++)
        if (history->comms[at]->n_ranks)
            return true;
    return false;
}

struct recorded_jobs jobs_assemble(struct job_parts *parts)
{
    struct recorded_jobs all = {0};
    struct table by_first = {0};
    parts_join(parts);
    for (size_t at = 0; at < parts->count; at++) {
        if (!history_has_rank(parts->parts[at].history))
            continue;
        size_t first = part_first(parts->parts, at);
        struct recorded_job *job = table_find(&by_first, first);
        if (!job)
            table_put(&by_first, first, job = *APPEND(all.jobs, all.count) = zeroed(sizeof *job));
        *APPEND(job->parts, job->part_count) = &parts->parts[at];
    }
    table_free(&by_first);
    for (size_t at = 0; at < all.count; at++)
        job_finish(all.jobs[at]);
    if (all.count)
        qsort((void *)all.jobs, all.count, sizeof(struct recorded_job *), job_compare);
    return all;
}

void jobs_free(struct recorded_jobs *all)
{
    for (size_t at = 0; at < all->count; at++) {
        struct recorded_job *job = all->jobs[at];
        for (size_t index = 0; index < job->comm_count; index++) {
            free(job->comms[index]->ranks);
            free(job->comms[index]);
        }
        free((void *)job->comms);
        free((void *)job->parts);
        free(job);
    }
    free((void *)all->jobs);
}

/* Looking things up. */

bool job_is_named(const struct recorded_job *job, const char *word)
{
    size_t length = strlen(word);
    for (size_t at = 0; at < job->comm_count; at++) {
        char id[17];
        snprintf(id, sizeof id, "%016" PRIx64, job->comms[at]->stored->id);
        if (strcasecmp(id, word) == 0)
            return true;
    }
    for (size_t at = 0; at < job->part_count; at++) {
        const char *step = job->parts[at]->history->scheduler_job, *pod = job->parts[at]->history->pod;
        if ((step && strncmp(step, word, length) == 0 && (!step[length] || step[length] == '.')) ||
            (pod && strcmp(pod, word) == 0))
            return true;
    }
    return false;
}

const struct recorded_rank *recorded_rank_find(const struct recorded_comm *comm, uint32_t rank)
{
    struct recorded_rank sought = {.stored = &(Ferry__HistoryRank){.rank = rank}};
    return bsearch(&sought, comm->ranks, comm->rank_count, sizeof sought, rank_compare);
}

Ferry__RankRecords *records_unpack(const struct recorded_rank *rank)
{
    const ProtobufCBinaryData *packed = &rank->stored->records;
    Ferry__RankRecords *records =
        packed->len ? ferry__rank_records__unpack(NULL, packed->len, packed->data) : NULL;
    if (!records)
        ferry__rank_records__init(records = zeroed(sizeof *records));
    return records;
}

void records_free(Ferry__RankRecords *records)
{
    ferry__rank_records__free_unpacked(records, NULL);
}

const char *record_kind_name(const Ferry__Record *record)
{
    const ProtobufCEnumValue *kind =
        protobuf_c_enum_descriptor_get_value(&ferry__record__kind__descriptor, (int)record->kind);
    return kind ? kind->name : "unknown";
}

json_t *record_describe(const Ferry__Record *record)
{
    /* clang-format off */
    return json_pack("{ss so ss so so so sb}",
        "operation", record_kind_name(record),
        "number", number_if(record->has_number, record->number),
        "type", type_name(record->type),
        "bytes", number_if(true, record->bytes),
        "peer", number_if(record->has_peer, record->peer),
        "calls", number_if(true, record->operations),
        "replayed", record->replayed);
    /* clang-format on */
}

/* A client's records may hold any time, so this wraps. */
int64_t part_realtime(const struct job_part *part, int64_t time)
{
    return (int64_t)((uint64_t)time + (uint64_t)part->history->written - (uint64_t)part->history->monotonic);
}
