/*
 * Aligns the clocks of a job's nodes. In a collective that needs every rank's input, no rank ends before the
 * last has entered, and all end at about the same time. The first fact bounds the offset between two clocks,
 * and the second estimates it.
 */
#include "daemon/ctl/timeline.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

double node_time(const struct job_timeline *timeline, size_t node, const struct job_part *part, int64_t time)
{
    uint64_t since = (uint64_t)part_realtime(part, time) - (uint64_t)timeline->job->written;
    return (double)(int64_t)since + timeline->nodes[node].shift;
}

double row_time(const struct job_timeline *timeline, const struct timeline_row *row, int64_t time)
{
    return node_time(timeline, row->node, row->rank->part, time) + row->shift;
}

static bool record_synchronises(const Ferry__Record *record)
{
    switch (record->kind) {
    case FERRY__RECORD__KIND__AllReduce:
    case FERRY__RECORD__KIND__AllReduceWithBias:
    case FERRY__RECORD__KIND__AllReduceRmsNorm:
    case FERRY__RECORD__KIND__ReduceScatter:
    case FERRY__RECORD__KIND__AllGather:
    case FERRY__RECORD__KIND__AlltoAll:
        return record->has_number && record->has_entered && record->has_ended;
    default:
        return false;
    }
}

static int double_compare(const void *a, const void *b)
{
    return COMPARE(*(const double *)a, *(const double *)b);
}

/* What collectives say of the shift of one clock. */
struct shift_evidence {
    double *gaps;
    size_t count;
    double least, most; /* unless `count` is 0 */
};

static void evidence_add(const struct job_timeline *timeline, const struct timeline_row *reference,
                         const struct timeline_row *row, struct shift_evidence *evidence)
{
    for (size_t at = 0, other = 0; at < row->records->n_records && other < reference->records->n_records;) {
        const Ferry__Record *own = row->records->records[at], *theirs = reference->records->records[other];
        if (!record_synchronises(theirs) || (record_synchronises(own) && theirs->number < own->number)) {
            other++;
            continue;
        }
        at++;
        if (!record_synchronises(own) || own->number != theirs->number ||
            own->operations != theirs->operations)
            continue;
        double ended = row_time(timeline, row, own->ended),
               their_end = row_time(timeline, reference, theirs->ended);
        double least = row_time(timeline, reference, theirs->entered) - ended,
               most = their_end - row_time(timeline, row, own->entered);
        evidence->least = evidence->count ? MAX(evidence->least, least) : least;
        evidence->most = evidence->count ? MIN(evidence->most, most) : most;
        *APPEND(evidence->gaps, evidence->count) = their_end - ended;
    }
}

/* Frees the evidence. Returns false if there was none. */
static bool shift_estimate(struct shift_evidence *evidence, double *shift)
{
    if (!evidence->count)
        return false;
    qsort(evidence->gaps, evidence->count, sizeof *evidence->gaps, double_compare);
    *shift = evidence->gaps[evidence->count / 2];
    /* If the clocks have drifted, no offset is within all bounds. */
    if (evidence->least <= evidence->most)
        *shift = MIN(MAX(*shift, evidence->least), evidence->most);
    free(evidence->gaps);
    return true;
}

/* The communicator's row with the most records, among those whose node is placed; or NULL. */
static const struct timeline_row *reference_find(const struct job_timeline *timeline,
                                                 const struct timeline_row *first)
{
    const struct timeline_row *best = NULL;
    for (const struct timeline_row *row = first; row < first + first->comm->rank_count; row++)
        if (timeline->nodes[row->node].is_placed &&
            (!best || row->records->n_records > best->records->n_records))
            best = row;
    return best;
}

/* Places the nodes that share a collective with one that is placed. Returns whether there were any. */
static bool nodes_align(struct job_timeline *timeline)
{
    struct shift_evidence *evidence = zeroed(timeline->node_count * sizeof *evidence);
    const struct timeline_row *reference = NULL;
    bool found = false;

    for (const struct timeline_row *row = timeline->rows; row < timeline->rows + timeline->row_count; row++) {
        if (row->rank == row->comm->ranks)
            reference = reference_find(timeline, row);
        if (!reference || timeline->nodes[row->node].is_placed)
            continue;
        size_t before = evidence[row->node].count;
        evidence_add(timeline, reference, row, &evidence[row->node]);
        timeline->nodes[reference->node].is_aligned |= evidence[row->node].count > before;
    }
    for (size_t at = 0; at < timeline->node_count; at++)
        if (shift_estimate(&evidence[at], &timeline->nodes[at].shift))
            found = timeline->nodes[at].is_placed = timeline->nodes[at].is_aligned = true;
    free(evidence);
    return found;
}

static void gpu_rows_align(struct job_timeline *timeline)
{
    const struct timeline_row *reference = NULL;
    for (struct timeline_row *row = timeline->rows; row < timeline->rows + timeline->row_count; row++) {
        if (row->rank == row->comm->ranks)
            reference = reference_find(timeline, row);
        struct shift_evidence evidence = {0};
        if (reference && row != reference && strcmp(row->rank->stored->backend, "host") != 0)
            evidence_add(timeline, reference, row, &evidence);
        shift_estimate(&evidence, &row->shift);
    }
}

/* Ranks mostly follow others of their node, so it searches backwards. */
static size_t node_find(struct job_timeline *timeline, const char *host)
{
    for (size_t at = timeline->node_count; at-- > 0;)
        if (strcmp(timeline->nodes[at].host, host) == 0)
            return at;
    APPEND(timeline->nodes, timeline->node_count)->host = host;
    return timeline->node_count - 1;
}

struct job_timeline job_timeline_make(const struct recorded_job *job)
{
    struct job_timeline timeline = {.job = job};
    for (size_t at = 0; at < job->comm_count; at++) {
        const struct recorded_comm *comm = job->comms[at];
        for (const struct recorded_rank *rank = comm->ranks; rank < comm->ranks + comm->rank_count; rank++) {
            size_t node = node_find(&timeline, rank->part->history->host);
            *APPEND(timeline.rows, timeline.row_count) = (struct timeline_row){
                .comm = comm, .rank = rank, .node = node, .records = records_unpack(rank)};
        }
    }
    for (size_t node = 0; node < timeline.node_count; node++) {
        if (timeline.nodes[node].is_placed)
            continue;
        timeline.nodes[node].is_placed = true;
        while (nodes_align(&timeline))
            ;
    }
    gpu_rows_align(&timeline);
    return timeline;
}
