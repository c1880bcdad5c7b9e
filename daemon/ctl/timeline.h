/* A job's records on one clock, for `ferryctl trace`. Times are in nanoseconds from the job's `written`. */
#pragma once

#include "daemon/ctl/jobs.h"

struct timeline_node {
    const char *host;
    double shift; /* from its CLOCK_REALTIME to that of the first node */
    bool is_placed;
    bool is_aligned; /* by collectives, and not by its clock alone */
};

/* One rank of one communicator. */
struct timeline_row {
    const struct recorded_comm *comm;
    const struct recorded_rank *rank;
    size_t node;
    Ferry__RankRecords *records;
    double shift; /* beyond its node's, since a GPU's clock is only estimated */
};

struct job_timeline {
    const struct recorded_job *job;
    struct timeline_node *nodes;
    size_t node_count;
    struct timeline_row *rows; /* in the order of the job's communicators and their ranks */
    size_t row_count;
};

/* Its memory is not freed. */
struct job_timeline job_timeline_make(const struct recorded_job *job);

/* These convert a time of the part's links, or of the row's records. */
double node_time(const struct job_timeline *timeline, size_t node, const struct job_part *part, int64_t time);
double row_time(const struct job_timeline *timeline, const struct timeline_row *row, int64_t time);
