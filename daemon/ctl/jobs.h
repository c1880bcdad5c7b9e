/* Jobs for `history` and `trace`, put together from history files and from what the daemon says now. */
#pragma once

#include "daemon/ctl/ctl.h"
#include "ipc/table.h"
#include "proto/history.pb-c.h"

/* One file, or one node's answer about one communicator. */
struct job_part {
    Ferry__History *history;
    bool is_live;       /* it is an answer */
    bool is_maintained; /* its daemon is running, and will write it again */
    size_t joined;      /* an earlier part of the same job, or this one */
};

/* None of this memory is freed. */
struct job_parts {
    struct job_part *parts;
    size_t count;
};

struct recorded_rank {
    const Ferry__HistoryRank *stored;
    const Ferry__HistoryComm *comm; /* that holds it */
    const struct job_part *part;
    bool has_outlived; /* its process went on under a later daemon */
};

struct recorded_comm {
    const Ferry__HistoryComm *stored; /* in its first part */
    struct recorded_rank *ranks;      /* those that have been seen, ascending */
    size_t rank_count;
    const Ferry__HistoryDiagnosis *stall, *failure;
};

struct recorded_job {
    const struct job_part **parts; /* oldest first */
    size_t part_count;
    struct recorded_comm **comms; /* largest and then oldest first; the first one's id is the job's */
    size_t comm_count;
    const char *program, *scheduler_job, *pod;
    int64_t started, written;
    bool is_live, is_running;
    bool is_unfinished; /* some rank's daemon ended before it */
};

struct recorded_jobs {
    struct recorded_job **jobs; /* by `written` */
    size_t count;
};

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

/* Appends a zeroed element to an array that grows, and gives its address. */
#define APPEND(array, count)                                                                                 \
    ((array) = array_grow(array, count, sizeof(__typeof__(*(array)))), &(array)[(count)++])

/* job_parts.c */

/* These exit if memory is short. */
void *array_grow(void *array, size_t count, size_t size);
void *zeroed(size_t size);
void table_put(struct table *table, uint64_t key, void *value);

/* Adds the files that this user may read. It warns of damaged ones, and leaves them out. */
void job_parts_read_files(struct job_parts *parts);

void job_parts_ask_daemon(struct job_parts *parts, const struct ctl_options *options);

/* A rank's `process` in an answer, which has only its pid. */
uint64_t process_key(const char *host, int pid);

/* jobs.c */

/* The result points into `parts`, until that grows. */
struct recorded_jobs jobs_assemble(struct job_parts *parts);
void jobs_free(struct recorded_jobs *all);

/* Whether `word` is the id of one of its communicators, its scheduler's job or step, or one of its pods. */
bool job_is_named(const struct recorded_job *job, const char *word);

/* Whether the first failure is the likelier cause of the second, which may be NULL. */
bool failure_precedes(const Ferry__HistoryDiagnosis *first, const Ferry__HistoryDiagnosis *second);

/* NULL if that rank has not been seen. */
const struct recorded_rank *recorded_rank_find(const struct recorded_comm *comm, uint32_t rank);

/* Oldest first. The caller frees it with records_free(). */
Ferry__RankRecords *records_unpack(const struct recorded_rank *rank);
void records_free(Ferry__RankRecords *records);

const char *record_kind_name(const Ferry__Record *record);

/* All that a record says, but for its times. */
json_t *record_describe(const Ferry__Record *record);

/* Converts a time of the part's records or links to its node's CLOCK_REALTIME. */
int64_t part_realtime(const struct job_part *part, int64_t time);
