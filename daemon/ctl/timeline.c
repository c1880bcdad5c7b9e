/*
 * Aligns the clocks of a job's nodes. In a collective that needs every rank's input, no rank ends before the
 * last has entered, and all end at about the same time. The first fact bounds the offset between two clocks,
 * and the second estimates it.
 */
#include "daemon/ctl/timeline.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "ipc/status_page.h"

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
    unsigned kind = record->kind;
    return record->has_number && record->has_entered && record->has_ended &&
           (kind == OPERATION_ALL_REDUCE || kind == OPERATION_ALL_REDUCE_BIAS ||
            kind == OPERATION_REDUCE_SCATTER || kind == OPERATION_ALL_GATHER || kind == OPERATION_ALL_TO_ALL);
}

static int double_compare(const void *a, const void *b)
{
    return COMPARE(*(const double *)a, *(const double *)b);
}

/* Finds what to add to the row's times. Returns false if it shares no such collective with the reference. */
static bool shift_estimate(const struct job_timeline *timeline, const struct timeline_row *reference,
                           const struct timeline_row *row, double *shift)
{
    double *gaps = zeroed((row->records->n_records + 1) * sizeof *gaps), least = -INFINITY, most = INFINITY;
    size_t count = 0;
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
        gaps[count++] = their_end - ended;
        least = MAX(least, row_time(timeline, reference, theirs->entered) - ended);
        most = MIN(most, their_end - row_time(timeline, row, own->entered));
    }
    qsort(gaps, count, sizeof *gaps, double_compare);
    /* If the clocks have drifted, no offset is within all bounds. */
    if (count)
        *shift = least <= most ? MIN(MAX(gaps[count / 2], least), most) : gaps[count / 2];
    free(gaps);
    return count > 0;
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
    bool found = false;
    const struct timeline_row *reference = NULL;
    for (const struct timeline_row *row = timeline->rows; row < timeline->rows + timeline->row_count; row++) {
        struct timeline_node *node = &timeline->nodes[row->node];
        if (row->rank == row->comm->ranks)
            reference = reference_find(timeline, row);
        if (reference && !node->is_placed && shift_estimate(timeline, reference, row, &node->shift))
            found = node->is_placed = node->is_aligned = timeline->nodes[reference->node].is_aligned = true;
    }
    return found;
}

static void gpu_rows_align(struct job_timeline *timeline)
{
    const struct timeline_row *reference = NULL;
    for (struct timeline_row *row = timeline->rows; row < timeline->rows + timeline->row_count; row++) {
        if (row->rank == row->comm->ranks)
            reference = reference_find(timeline, row);
        if (reference && row != reference && strcmp(row->rank->stored->backend, "host") != 0)
            shift_estimate(timeline, reference, row, &row->shift);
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
